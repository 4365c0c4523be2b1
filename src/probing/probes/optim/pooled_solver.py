"""Batched L-BFGS for the token-pooled probes of one layer, whose objectives are not convex.

Both pooling functions commute with adding a constant, so the intercept is part of the token logits. An iteration reads
the tokens twice for all probes together, and its line search uses only the token logits. The curvature depends on
which tokens a probe attends to, so the preconditioner is a Gauss-Newton matrix that is rebuilt as the weights change.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from probing.extraction.storage.token_rows import Segments
from probing.probes.optim.lbfgs import History, append_pair, apply_inverse_hessian, compute_dot
from probing.probes.optim.losses import Loss
from probing.probes.optim.token_matrix import TokenMatrix

# Of log-mean-exp pooling, chosen on validation documents. A higher value gives outlying tokens less weight.
TEMPERATURE = 2.0
_HISTORY_SIZE = 20
_PRECONDITIONER_INTERVAL = 10
_MAX_ITERATIONS = 2000
_REFRESH_INTERVAL = 32  # The running logits are recomputed after this many iterations, to bound their rounding error.
_MAX_LINE_SEARCH_ITERATIONS = 25
_ROUNDING_TOLERANCE = 1e-6  # A smaller relative increase of the objective is float32 rounding error.

# Maps token logits [..., channels, tokens] to row logits [..., outputs, rows], and returns the backward function too.
type Pooling = Callable[[Tensor, Segments], tuple[Tensor, Callable[[Tensor], Tensor]]]


def estimate_pooled_probe_bytes(output_count: int, token_count: int) -> int:
    """Estimate the solver's memory per probe, which consists of buffers of the size of the token logits."""
    return 4 * 20 * output_count * token_count


def pool_log_mean_exp(token_logits: Tensor, segments: Segments) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Pool one channel per output."""
    maxima, weights, weight_sums = _exponentiate(token_logits / TEMPERATURE, segments)
    logits = TEMPERATURE * (maxima + (weight_sums / segments.token_counts).log())
    return logits, lambda residuals: segments.expand_rows(residuals / weight_sums).mul_(weights)


def pool_attention(token_logits: Tensor, segments: Segments) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Pool two channels per output: all outputs' values, followed by their attention logits."""
    values, keys = token_logits.chunk(2, -2)
    _, weights, weight_sums = _exponentiate(keys, segments)
    logits = segments.reduce_tokens(weights * values, "sum") / weight_sums

    def backpropagate(residuals: Tensor) -> Tensor:
        value_gradient = segments.expand_rows(residuals / weight_sums).mul_(weights)
        return torch.cat([value_gradient, (values - segments.expand_rows(logits)).mul_(value_gradient)], -2)

    return logits, backpropagate


def _exponentiate(keys: Tensor, segments: Segments) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's maximum, `exp(keys - maximum)`, and each row's sum of these weights."""
    maxima = segments.reduce_tokens(keys, "max")
    # The lower bound keeps the gradient free of subnormal numbers, which slow a CPU's matrix product down greatly.
    weights = (keys - segments.expand_rows(maxima)).clamp_min_(-30).exp_()
    return maxima, weights, segments.reduce_tokens(weights, "sum")


class PooledState(NamedTuple):
    """A batch of probes with the values that the solver needs at their weights."""

    weights: Tensor  # [probes, channels, features + 1]
    token_logits: Tensor  # [probes, channels, tokens]
    token_gradient: Tensor  # The gradient of the training loss with respect to `token_logits`.
    logits: Tensor  # [probes, outputs, rows]
    objective: Tensor  # [probes, 1, 1]


@dataclass(frozen=True)
class PooledProblem:
    """A batch of token-pooled probes that share their features and their penalty."""

    features: TokenMatrix
    pooling: Pooling
    loss: Loss
    targets: Tensor  # [probes, outputs, rows]
    sample_weight: Tensor  # [probes, 1, rows]: 1 for a row that the probe trains on, and 0 for a held-out row.
    penalty: Tensor  # 1 / C, a scalar.
    shares_preconditioner: bool = False  # True for similar probes, such as the folds of one task.

    def build_initial_weights(self) -> Tensor:
        """Return the weights of the intercept-only model, with uniform attention."""
        intercepts = self.loss.fit_intercept_only(self.targets, self.sample_weight)
        query_count = intercepts.shape[-2] * (self.pooling is pool_attention)
        return functional.pad(intercepts, (self.features.tokens.shape[1], 0, 0, query_count))

    def build_state(self, weights: Tensor, token_logits: Tensor | None = None) -> PooledState:
        """Evaluate the objective at `weights`. Passing their `token_logits` saves a pass over the features."""
        if token_logits is None:
            token_logits = self.features.compute_logits(weights)
        logits, backpropagate = self.pooling(token_logits, self.features.segments)
        residuals = (self.loss.predict(logits) - self.targets).mul_(self.sample_weight)
        coef, row_losses = weights[..., :-1], self.loss.compute_loss(logits, self.targets)
        objective = compute_dot(row_losses, self.sample_weight) + self.penalty * compute_dot(coef, coef) / 2
        return PooledState(weights, token_logits, backpropagate(residuals), logits, objective)

    def compute_gradient(self, state: PooledState) -> Tensor:
        """Return the gradient of the objective with respect to the weights."""
        gradient = self.features.compute_gradient(state.token_gradient)
        gradient[..., :-1].addcmul_(state.weights[..., :-1], self.penalty)
        return gradient

    def compute_held_out_loss(self, state: PooledState) -> Tensor:
        """Return the loss of all probes on their held-out rows, summed to a scalar."""
        return (self.loss.compute_loss(state.logits, self.targets) * (1 - self.sample_weight)).sum()

    def compute_total_curvature(self, state: PooledState) -> Tensor:
        """Return the second derivative [probes, 1, 1] of the objective by an intercept, averaged over outputs."""
        curvature = self.loss.compute_hessian_diagonal(self.loss.predict(state.logits))
        return (compute_dot(curvature, self.sample_weight) / curvature.shape[-2]).clamp_min(1e-12)

    def build_preconditioner(self, state: PooledState) -> Callable[[Tensor], Tensor]:
        """Return the multiplication by the inverse of the objective's Gauss-Newton matrix at `state`."""
        if not state.weights[..., :-1].any():
            # No probe attends to any token yet, so that matrix would not describe the curvature after the first step.
            curvature = self.compute_total_curvature(state)
            diagonal = (curvature + self.penalty).repeat(1, 1, state.weights.shape[-1])
            diagonal[..., -1:] = curvature
            return lambda gradient: gradient / diagonal
        _, backpropagate = self.pooling(state.token_logits, self.features.segments)
        curvature = self.loss.compute_hessian_diagonal(self.loss.predict(state.logits)).mul_(self.sample_weight)
        if not self.shares_preconditioner:
            return self.features.build_preconditioner(backpropagate(curvature.sqrt()), self.penalty)
        token_weights = backpropagate(curvature.mean(0).sqrt().expand_as(curvature)).mean(0, keepdim=True)
        return self.features.build_preconditioner(token_weights, self.penalty)


def solve_pooled_problem(
    problem: PooledProblem, weights: Tensor, tolerance: Tensor | float, max_held_out_loss: float = torch.inf
) -> tuple[PooledState, Tensor]:
    """Minimize each probe's objective from `weights`, until its gradient is small.

    The criterion is that of solver.py, which would bound the relative optimality gap by `tolerance` if the objective
    were convex. `tolerance` is a scalar or [probes, 1, 1]. All probes stop early once their summed held-out loss
    exceeds `max_held_out_loss`.

    Returns:
        The final state, and a mask [probes] of the probes that met the criterion or stopped early.
    """
    state = problem.build_state(weights)
    gradient = problem.compute_gradient(state)
    stalled = torch.zeros_like(state.objective, dtype=torch.bool)
    history: History = []
    for iteration in range(1, _MAX_ITERATIONS + 1):
        curvature = problem.compute_total_curvature(state)
        coef_gradient, intercept_gradient = gradient[..., :-1], gradient[..., -1:]
        gap = compute_dot(coef_gradient, coef_gradient) / problem.penalty
        gap += compute_dot(intercept_gradient, intercept_gradient) / curvature
        # With a small C even zero weights meet the criterion, but their constant logits would not rank the rows.
        converged = (gap / 2 <= tolerance * state.objective) & (iteration > 1)
        if iteration % 4 == 0 and problem.compute_held_out_loss(state) > max_held_out_loss:
            converged.fill_(True)
        if (converged | stalled).all():
            break
        if iteration % _PRECONDITIONER_INTERVAL == 1:
            precondition = problem.build_preconditioner(state)
        direction = _compute_direction(gradient, history, precondition).masked_fill_(converged | stalled, 0)
        previous_weights, previous_gradient = state.weights, gradient
        state, failed = _run_line_search(problem, state, direction, gradient)
        stalled |= failed & ~converged
        if iteration % _REFRESH_INTERVAL == 0:
            state = problem.build_state(state.weights)
        gradient = problem.compute_gradient(state)
        history = append_pair(history, state.weights - previous_weights, gradient - previous_gradient, _HISTORY_SIZE)
    return state, converged.flatten()


def _compute_direction(gradient: Tensor, history: History, precondition: Callable[[Tensor], Tensor]) -> Tensor:
    """Return the L-BFGS direction, with the preconditioner scaled to the curvature along the last step."""
    if not history:
        return -precondition(gradient)
    _, gradient_change, rho = history[-1]
    scale = torch.where(rho > 0, 1 / (rho * compute_dot(gradient_change, precondition(gradient_change))), 1)
    return apply_inverse_hessian(-gradient, history, lambda vector: scale * precondition(vector))


def _run_line_search(
    problem: PooledProblem, start: PooledState, direction: Tensor, gradient: Tensor
) -> tuple[PooledState, Tensor]:
    """Find a step for each probe that meets the approximate Wolfe conditions (Hager and Zhang 2005).

    Returns:
        The state after the step, and a mask of the probes that found no such step and keep their weights.
    """
    logit_direction, initial_slope = problem.features.compute_logits(direction), compute_dot(gradient, direction)
    failed = ~(initial_slope < 0)
    low, high = torch.zeros_like(initial_slope), torch.full_like(initial_slope, torch.inf)
    step_size, done = (~failed).to(direction.dtype), failed

    def take_step(step_size: Tensor) -> PooledState:
        weights = start.weights.addcmul(direction, step_size)
        return problem.build_state(weights, start.token_logits.addcmul(logit_direction, step_size))

    for _ in range(_MAX_LINE_SEARCH_ITERATIONS):
        state = take_step(step_size)
        slope = compute_dot(state.token_gradient, logit_direction)
        slope += problem.penalty * compute_dot(state.weights[..., :-1], direction[..., :-1])
        is_lower = state.objective <= (1 + _ROUNDING_TOLERANCE) * start.objective
        done = done | (is_lower & (slope.abs() <= -0.8 * initial_slope))
        if done.all():
            return state, failed
        is_too_short = is_lower & (slope < 0)
        low, high = torch.where(is_too_short, step_size, low), torch.where(is_too_short, high, step_size)
        # The zero of the slope's secant, kept away from the ends of the bracket.
        secant_size = (step_size * initial_slope / (initial_slope - slope)).nan_to_num(0)
        inner_size = secant_size.clamp(low.lerp(high, 0.1), low.lerp(high, 0.7))
        step_size = torch.where(done, step_size, torch.where(high.isinf(), 4 * low, inner_size))
    return take_step(step_size * done), failed | ~done
