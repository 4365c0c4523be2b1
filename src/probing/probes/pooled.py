"""Token-pooled probes, which score every token of a sequence and combine the scores into one logit per output."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import override

import torch
from torch import Tensor

from probing.extraction.storage.token_rows import TokenRows
from probing.probes.linear import LinearProbe
from probing.probes.probe import Probe


@dataclass(frozen=True)
class PooledProbe(LinearProbe):
    """A linear probe on tokens, whose scores are pooled with a softmax over each sequence.

    Calling the probe, or `compute_scores` and `to_logits`, treats each token as a sequence of length 1. The other
    methods take sequences: `scores` [layers, batch, tokens, scores] from `compute_scores`, and a boolean `mask`
    [batch, tokens] that is True for the tokens to pool.

    The state of a sequence is a float32 tensor [layers, batch, outputs, 4] that holds the softmax's maximum input,
    the sum of its unnormalized weights, the weighted sum of the token logits, and the token count.
    """

    max_token_count: Tensor  # [layers]: the number of pooled tokens in the longest training row.

    def compute_state(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Return the state of each sequence, on the device of `scores`."""
        keys, values = self._get_keys_and_values(scores)
        is_pooled = mask[..., None]
        keys = keys.where(is_pooled, -torch.inf)
        max_key = keys.amax(2).clamp(min=torch.finfo(keys.dtype).min)  # A sequence may have no pooled token.
        weights = (keys - max_key[:, :, None]).exp()
        value_sum = (weights * values.where(is_pooled, 0)).sum(2)
        token_count = is_pooled.sum(1).to(keys.dtype).expand_as(max_key)
        return torch.stack([max_key, weights.sum(2), value_sum, token_count], -1)

    @abstractmethod
    def to_sequence_logits(self, state: Tensor) -> Tensor:
        """Convert `state` to float64 logits [layers, batch, outputs], which are NaN for a sequence without tokens."""

    def pool_scores(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Return the float64 logits [layers, batch, outputs] of whole sequences."""
        return self.to_sequence_logits(self.compute_state(scores, mask))

    def compute_row_logits(self, token_rows: TokenRows) -> Tensor:
        """Return the float64 logits [layers, rows, outputs] of unpadded rows of activations."""
        scores, segments = self.compute_scores(token_rows.tokens)[:, None], token_rows.segments
        keys, values = (tensor[:, 0].mT for tensor in self._get_keys_and_values(scores))
        max_key = segments.reduce_tokens(keys, "max")
        weights = (keys - segments.expand_rows(max_key)).exp()
        sums = [segments.reduce_tokens(terms, "sum") for terms in (weights, weights * values, torch.ones_like(keys))]
        return self.to_sequence_logits(torch.stack([max_key, *sums], -1).transpose(1, 2))

    def compute_contributions(self, scores: Tensor, mask: Tensor) -> Tensor:
        """Return the derivative [layers, batch, tokens, outputs] of a sequence's logit by each token's logit.

        The contributions of a sequence's tokens are nonnegative and sum to 1. They are 0 where `mask` is False.
        """
        keys, _ = self._get_keys_and_values(scores)
        is_pooled = mask[..., None]
        return keys.where(is_pooled, -torch.inf).softmax(2).where(is_pooled, 0)

    @abstractmethod
    def _get_keys_and_values(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input of the softmax and the token logits without the bias, [layers, batch, tokens, outputs]."""


@dataclass(frozen=True)
class LogMeanExpProbe(PooledProbe):
    """A smooth maximum of the token scores s: `temperature * log(mean(exp(s / temperature))) + bias`."""

    temperature: Tensor  # [layers], in units of the logits. For regression it scales with the targets' std.

    @override
    def to_sequence_logits(self, state: Tensor) -> Tensor:
        max_key, weight_sum, _, token_count = state.double().unbind(-1)
        return self.temperature[:, None, None] * (max_key + (weight_sum / token_count).log()) + self.bias[:, None]

    @override
    def _get_keys_and_values(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        return scores / self.temperature[:, None, None, None], scores


@dataclass(frozen=True)
class AttentionProbe(PooledProbe):
    """A weighted mean of the token scores s, with one attention head per output: `softmax(query . x) . s + bias`."""

    query: Tensor  # [layers, outputs, features]

    @override
    def compute_scores(self, activations: Tensor) -> Tensor:
        """Return the token scores of all outputs, followed by their attention logits."""
        return LinearProbe(torch.cat([self.weight, self.query], 1), self.bias).compute_scores(activations)

    @override
    def to_logits(self, scores: Tensor) -> Tensor:
        return super().to_logits(scores.chunk(2, -1)[0])

    @override
    def to_sequence_logits(self, state: Tensor) -> Tensor:
        _, weight_sum, value_sum, _ = state.double().unbind(-1)
        return value_sum / weight_sum + self.bias[:, None]

    @override
    def _get_keys_and_values(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        values, keys = scores.chunk(2, -1)
        return keys, values


POOLED_PROBES: dict[str, type[PooledProbe]] = {"logmeanexp": LogMeanExpProbe, "attention": AttentionProbe}


def compute_logits(probe: Probe, inputs: Tensor | TokenRows) -> Tensor:
    """Return the logits [layers, rows, outputs] of any probe, from one activation per row or from each row's tokens."""
    if isinstance(inputs, Tensor):
        return probe(inputs)
    assert isinstance(probe, PooledProbe)
    return probe.compute_row_logits(inputs)
