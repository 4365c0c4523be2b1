"""Selection of the tokens that a monitor pools. It sees only token IDs, not the parts of the prompt."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

import torch
from torch import Tensor

from probing.data.prompts import is_identity_template
from probing.runtime.errors import ProbingError
from probing.tokenization.positions import Position
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import get_special_token_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class PooledTokenSelector:
    """The rule that reproduces a token-pooled probe's `position` on a batch of token IDs."""

    position: str
    # Which tokens of the prompt are pooled. None if that cannot be inferred from token IDs.
    prompt_rule: Literal["all", "none"] | None
    pools_generated_tokens: bool
    excludes_first_token: bool
    special_ids: Tensor  # IDs that are never part of a text or a message.
    reasoning_ids: tuple[int, int] | None  # The IDs of <think> and </think>, if the part excludes reasoning.
    token_mask: Tensor | None  # [batch, prompt tokens]: the caller's replacement for `prompt_rule`.

    @classmethod
    def from_spec(
        cls, spec: ExtractionSpec, tokenizer: "PreTrainedTokenizerBase", is_decoder: bool, token_mask: Tensor | None
    ) -> Self:
        position = Position.from_spec(spec, is_decoder)
        part = position.part
        is_plain_text = (
            part is not None
            and not (position.uses_row_span or spec.chat_template or spec.special_tokens == "keep")
            and is_identity_template(spec.template)
        )
        is_assistant = position.is_message and part in ("assistant", "assistant_turns")
        is_response = position.is_generation_part and part == "response"
        prompt_rule: Literal["all", "none"] | None = None
        if is_response or (is_assistant and part == "assistant" and not spec.generation):
            prompt_rule = "none"
        elif part is None or is_plain_text or position.is_generation_part:
            prompt_rule = "all"

        is_text = part is not None and not (position.is_generation_part and part == "prompt")
        special_ids = get_special_token_ids(tokenizer) if is_text else set()
        added_ids = {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items()}
        has_reasoning_tokens = is_assistant and {"<think>", "</think>"} <= added_ids.keys()
        # In a run that generates, every part but "response" is in the prompt.
        continues_text = not spec.generation and (
            is_plain_text or is_assistant or (part == "text" and spec.conversations)
        )
        return cls(
            position=spec.position,
            prompt_rule=prompt_rule,
            pools_generated_tokens=part is None or is_response or continues_text,
            excludes_first_token=position.excludes_first_token,
            special_ids=torch.tensor(sorted(special_ids), dtype=torch.long),
            reasoning_ids=(added_ids["<think>"], added_ids["</think>"]) if has_reasoning_tokens else None,
            token_mask=token_mask,
        )

    def check_prompt_rule(self, has_prompt_length: bool) -> None:
        """Raise `ProbingError` if the pooled tokens are unknown. Only `generate` provides the prompt's length."""
        if self.token_mask is None and (
            self.prompt_rule is None or (self.prompt_rule == "none" and not has_prompt_length)
        ):
            scope = " outside `generate`" if self.prompt_rule else ""
            raise ProbingError(
                f"The tokens of position={self.position} cannot be identified from token IDs{scope}. Pass "
                "token_mask= to `monitor`, with True for each token of the input to pool, or use `predict`."
            )

    def select_tokens(self, input_ids: Tensor, is_token: Tensor, prompt_length: int | None) -> Tensor:
        """Return a mask [batch, tokens] of the tokens to pool.

        Args:
            input_ids: [batch, tokens], with -1 for unknown IDs.
            is_token: [batch, tokens], False for padding.
            prompt_length: The number of tokens that were passed to `generate`, or None for plain forward passes.
        """
        self.check_prompt_rule(prompt_length is not None)
        mask = ~torch.isin(input_ids, self.special_ids.to(input_ids.device))
        if self.reasoning_ids:
            is_start, is_end = (input_ids == token_id for token_id in self.reasoning_ids)
            indices = torch.arange(1, input_ids.shape[1] + 1, device=input_ids.device)
            # A special token ends a message, so an unclosed <think> in an earlier one does not hide the response.
            is_end = is_end | (~mask & ~is_start)
            last_start, last_end = ((indices * is_marker).cummax(1).values for is_marker in (is_start, is_end))
            mask &= (last_start <= last_end) & ~is_end
        if self.token_mask is not None:
            prompt_length = self.token_mask.shape[1]
            if len(self.token_mask) != len(mask):
                raise ProbingError(f"token_mask has {len(self.token_mask)} rows, but the batch has {len(mask)}.")
            mask[:, :prompt_length] = self.token_mask[:, : mask.shape[1]]
        elif self.prompt_rule == "none":
            mask[:, :prompt_length] = False
        if prompt_length is not None and not self.pools_generated_tokens:
            mask[:, prompt_length:] = False
        mask &= is_token
        if self.excludes_first_token:  # As in training, it is pooled only if it is the only token.
            mask &= (is_token.cumsum(1) > 1) | (mask.sum(1, keepdim=True) == 1)
        return mask
