"""Next-token logits for a few answer words, computed without the rest of the vocabulary."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from probing.models.wrapper import ModelWrapper
from probing.runtime.errors import ProbingError


def get_answer_token_ids(tokenizer: PreTrainedTokenizerBase, answers: Sequence[str]) -> list[list[int]]:
    """Return, for each answer, the IDs of the first tokens of its surface forms.

    The surface forms are the answer itself, its lowercase form and its capitalized form, each with and without a
    leading space. Whitespace tokens and tokens that two answers share are excluded.
    """
    newline_ids = tokenizer("\n", add_special_tokens=False)["input_ids"]
    first_token_sets = []
    for answer in answers:
        forms = [prefix + form for form in {answer, answer.lower(), answer.capitalize()} for prefix in ("", " ")]
        first_tokens = {ids[0] for ids in tokenizer(forms, add_special_tokens=False)["input_ids"] if ids}
        # SentencePiece tokenizers prepend a space to a string, so a form without one occurs only after other text.
        for ids in tokenizer([f"\n{form}" for form in forms], add_special_tokens=False)["input_ids"]:
            if ids[: len(newline_ids)] == newline_ids:
                first_tokens.update(ids[len(newline_ids) :][:1])
        first_token_sets.append({token for token in first_tokens if tokenizer.decode(token).strip()})
    answer_token_ids = [
        sorted(tokens.difference(*(other for other in first_token_sets if other is not tokens)))
        for tokens in first_token_sets
    ]
    if not all(answer_token_ids):
        raise ProbingError(f"dataset.answers={list(answers)} must begin with different tokens. Choose other words.")
    return answer_token_ids


def aggregate_answer_logits(logits: Tensor, answer_token_ids: Sequence[Sequence[int]], summed: bool = True) -> Tensor:
    """Reduce token logits `[..., tokens]` to answer logits `[..., answers]`.

    The results are log-probabilities up to the softmax normalizer, which cancels in a difference between two answers.

    Args:
        logits: The logits of the concatenated `answer_token_ids`.
        answer_token_ids: For each answer, the token IDs of its surface forms.
        summed: If True, sum the probabilities of an answer's surface forms. If False, take their maximum.
    """
    logits_by_answer = logits.double().split(list(map(len, answer_token_ids)), -1)
    return torch.stack([chunk.logsumexp(-1) if summed else chunk.amax(-1) for chunk in logits_by_answer], -1)


class RestrictedLMHead:
    """An LM head that computes only the logits of the token IDs in `vocabulary`.

    Construct and call it inside `wrapper.use_eval_mode()`.
    """

    def __init__(self, wrapper: ModelWrapper, vocabulary: Sequence[int]) -> None:
        self.wrapper, self.vocabulary, self.hook_point = wrapper, list(vocabulary), wrapper.get_lm_head_input()
        lm_head = self.hook_point.module
        if wrapper.stream:
            wrapper.stream.load_weights(lm_head)
        self._weight_and_bias: tuple[Tensor, Tensor | None] | None = None
        if (
            type(lm_head) is nn.Linear
            and not lm_head.weight.is_meta
            and not wrapper.has_user_code()
            and type(lm_head.weight) is nn.Parameter
            and self._matches_model_logits(lm_head)
        ):
            bias = None if lm_head.bias is None else lm_head.bias[self.vocabulary].float()
            self._weight_and_bias = lm_head.weight[self.vocabulary].float(), bias

    def __call__(self, hidden_states: Tensor) -> Tensor:
        """Map LM head inputs `[rows, features]` to float32 logits `[rows, vocabulary]`."""
        if self._weight_and_bias is not None:
            weight, bias = self._weight_and_bias
            return nn.functional.linear(hidden_states.to(weight), weight, bias)
        return torch.cat(
            [self.wrapper.compute_logits(chunk)[:, self.vocabulary].float() for chunk in hidden_states.split(128)]
        )

    def _matches_model_logits(self, lm_head: nn.Linear) -> bool:
        """Return whether the model's logits equal the output of `lm_head`, which some models soft-cap or scale."""
        hidden_states = torch.linspace(-50, 50, lm_head.in_features)[None].to(lm_head.weight)
        head_logits, model_logits = lm_head(hidden_states[None])[0], self.wrapper.compute_logits(hidden_states)
        return torch.equal(model_logits[:, self.vocabulary].to(head_logits), head_logits[:, self.vocabulary])
