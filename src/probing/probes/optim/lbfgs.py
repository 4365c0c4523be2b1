"""The L-BFGS approximation of the inverse Hessian, separate for each probe of a batch."""

from collections.abc import Callable

import torch
from torch import Tensor

# The curvature pairs: the step, the gradient change, and the reciprocal of their dot product.
type History = list[tuple[Tensor, ...]]


def append_pair(history: History, step: Tensor, gradient_change: Tensor, max_size: int) -> History:
    """Return the last `max_size` pairs. A probe ignores a pair whose curvature is not positive."""
    curvature = compute_dot(step, gradient_change)
    return [*history[1 - max_size :], (step, gradient_change, torch.where(curvature > 0, 1 / curvature, 0))]


def apply_inverse_hessian(vector: Tensor, history: History, precondition: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply the two-loop recursion (Nocedal and Wright, algorithm 7.4) to `vector`, which is overwritten."""
    alphas = []
    for step, gradient_change, rho in reversed(history):
        alphas.append(rho * compute_dot(step, vector))
        vector.addcmul_(gradient_change, alphas[-1], value=-1)
    vector = precondition(vector)
    for (step, gradient_change, rho), alpha in zip(history, reversed(alphas)):
        vector.addcmul_(step, alpha - rho * compute_dot(gradient_change, vector))
    return vector


def compute_dot(first: Tensor, second: Tensor) -> Tensor:
    """Return each probe's dot product over the last two axes."""
    return (first * second).sum((-2, -1), keepdim=True)
