"""Comparison of two sequences of tokens or characters."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne


def get_common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix of `first` and `second`."""
    if first is second:
        return len(first)
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))
