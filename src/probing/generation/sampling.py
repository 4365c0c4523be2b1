"""Selection of the next token, with random numbers that depend only on the row's seed, the step and the token."""

import torch
from torch import Tensor

# The constants of the SplitMix64 generator, as signed 64-bit integers.
_INCREMENT, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def sample_tokens(logits: Tensor, temperature: float, seeds: Tensor, step: int) -> Tensor:
    """Draw a token ID [rows] from softmax(`logits` / `temperature`), [rows, vocabulary], with the Gumbel-max trick.

    A stateful generator would make a row's draw depend on the other rows and on the device. Inverting the cumulative
    distribution would make it sensitive to rounding, because a small error moves the boundaries of many rare tokens.
    """
    uniforms = draw_uniforms(seeds, step * logits.shape[1], logits.shape[1])
    log_exponentials = uniforms.neg_().log1p_().neg_().log_()
    return (logits / temperature).sub_(log_exponentials).argmax(1)


def draw_uniforms(seeds: Tensor, start: int, count: int) -> Tensor:
    """Return outputs `start` to `start + count` of SplitMix64 for each of `seeds`, as [rows, count] in (0, 1)."""
    states = seeds[:, None] + torch.arange(start + 1, start + count + 1, device=seeds.device) * _INCREMENT
    states.bitwise_xor_(_shift_right(states, 30)).mul_(_FIRST_MULTIPLIER)
    states.bitwise_xor_(_shift_right(states, 27)).mul_(_SECOND_MULTIPLIER)
    states.bitwise_xor_(_shift_right(states, 31))
    return _shift_right(states, 11).float().mul_(2.0**-53).clamp_(2.0**-54, 1 - 2.0**-24)


def _shift_right(values: Tensor, bit_count: int) -> Tensor:
    """Shift without sign extension, which torch does not offer for int64."""
    return (values >> bit_count).bitwise_and_(2 ** (64 - bit_count) - 1)
