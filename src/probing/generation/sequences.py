"""The state of a batch of sequences during decoding: token selection, stop conditions and the resulting responses."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import xxhash
from torch import Tensor

from probing.data.responses import Response
from probing.generation.sampling import sample_tokens
from probing.tokenization.spec import GenerationSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class GenerationRequest(NamedTuple):
    """One response to generate."""

    prompt_ids: tuple[int, ...]
    sample_index: int

    @property
    def key(self) -> str:
        """The hash that identifies the response in the cache."""
        return xxhash.xxh3_128_hexdigest(self._to_bytes())

    def derive_seed(self, run_seed: int) -> int:
        """Return the seed of this response's samples, which does not depend on the other prompts."""
        return xxhash.xxh3_64_intdigest(self._to_bytes(), run_seed) >> 1

    def _to_bytes(self) -> bytes:
        return array("i", [self.sample_index, *self.prompt_ids]).tobytes()


@dataclass(frozen=True)
class DecodingRules:
    """Everything that determines a response, apart from the model's logits."""

    spec: GenerationSpec
    tokenizer: "PreTrainedTokenizerBase"
    eos_token_ids: Sequence[int]

    def find_finish_reason(self, prompt_ids: Sequence[int], ids: list[int]) -> str | None:
        """Return why the last of the generated `ids` ends the response, or None if it does not."""
        if ids[-1] in self.eos_token_ids:
            return "eos"
        if self.spec.stop:
            # A stop string that ends in the last token starts at most one token per byte earlier.
            start = max(0, len(ids) - max(len(string.encode()) for string in self.spec.stop))
            recent_text = self.decode_continuation(ids[start - 1] if start else prompt_ids[-1], ids[start:])
            if any(string in recent_text for string in self.spec.stop):
                return "stop"
        return "length" if len(ids) == self.spec.max_new_tokens else None

    def build_response(
        self, request: GenerationRequest, ids: list[int], log_probabilities: list[float], finish_reason: str
    ) -> Response:
        """Remove the ending from the generated `ids`. A token that starts before the stop string is kept."""
        previous_id, token_count = request.prompt_ids[-1], len(ids) - (finish_reason == "eos")
        text = self.decode_continuation(previous_id, ids[:token_count])
        if finish_reason == "stop":
            text = text[: min((text.find(string) for string in self.spec.stop if string in text), default=None)]
            while token_count > 1 and self.decode_continuation(previous_id, ids[: token_count - 1]).startswith(text):
                token_count -= 1
        token_count = max(token_count, 1)
        return Response(text, ids[:token_count], log_probabilities[:token_count], finish_reason, request.sample_index)

    def decode_continuation(self, previous_id: int, ids: list[int]) -> str:
        """Decode `ids` after the token `previous_id`, because SentencePiece drops a space at the start of a text."""
        previous_text, text = (
            self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
            for token_ids in ([previous_id], [previous_id, *ids])
        )
        # If the first of `ids` completes a character, the placeholder at the end of `previous_text` is replaced.
        return text[len(previous_text if text.startswith(previous_text) else previous_text[:-1]) :]


class SequenceBatch:
    """The responses to `requests` so far.

    Attributes:
        active_rows: The indices of the unfinished requests, in ascending order.
    """

    def __init__(self, requests: Sequence[GenerationRequest], rules: DecodingRules) -> None:
        self.requests, self._rules = requests, rules
        self.active_rows = list(range(len(requests)))
        self._ids: list[list[int]] = [[] for _ in requests]
        self._log_probabilities: list[list[float]] = [[] for _ in requests]
        self._responses: dict[int, Response] = {}
        self._seeds = torch.tensor([request.derive_seed(rules.spec.seed) for request in requests])
        self._step = 0

    def append_tokens(self, logits: Tensor) -> tuple[Tensor, list[int]]:
        """Extend each active row by one token, given its next-token `logits` [active rows, vocabulary].

        Returns:
            The token IDs [active rows], and the indices into them of the rows that are still active.
        """
        logits, temperature = logits.float(), self._rules.spec.temperature
        if temperature:
            tokens = sample_tokens(logits, temperature, self._seeds[self.active_rows].to(logits.device), self._step)
        else:
            tokens = logits.argmax(1)
        log_probabilities = logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]
        for row, token_id, log_probability in zip(self.active_rows, tokens.tolist(), log_probabilities.tolist()):
            request, ids = self.requests[row], self._ids[row]
            ids.append(token_id)
            self._log_probabilities[row].append(log_probability)
            if finish_reason := self._rules.find_finish_reason(request.prompt_ids, ids):
                self._responses[row] = self._rules.build_response(
                    request, ids, self._log_probabilities[row], finish_reason
                )
        remaining_indices = [index for index, row in enumerate(self.active_rows) if row not in self._responses]
        self.active_rows = [self.active_rows[index] for index in remaining_indices]
        self._step += 1
        return tokens, remaining_indices

    def get_responses(self) -> list[Response]:
        """Return one response per request, after all rows have finished."""
        return [self._responses[row] for row in range(len(self.requests))]
