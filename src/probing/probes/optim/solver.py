"""Batched preconditioned L-BFGS, in which each probe has its own history, step size and convergence test.

Weights are [layers, probes, outputs, features + 1] and logits are [layers, probes, outputs, rows]. A scalar per probe
is [layers, probes, 1, 1].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from probing.probes.optim.features import FeatureMatrix
from probing.probes.optim.lbfgs import History, append_pair, apply_inverse_hessian, compute_dot
from probing.probes.optim.losses import Loss

TOLERANCE = 1e-5  # The maximum relative difference between a converged probe's objective and the optimum.
_HISTORY_SIZE = 6
_REFRESH_INTERVAL = 32  # The running logits are recomputed after this many iterations, to bound their rounding error.
_MAX_LINE_SEARCH_ITERATIONS = 25
_CPU_CHUNK_LOGIT_COUNT = 2**20
# Nearly every probe converges in float32. Features whose scales differ by many orders of magnitude need float64.
_MAX_ITERATIONS = 1000
_FLOAT64_RANK, _FLOAT64_MAX_ITERATIONS = 1024, 5000


def estimate_probe_bytes(output_count: int, row_count: int, feature_count: int) -> int:
    """Estimate the solver's memory per probe: logit-sized buffers, and the history, which compaction copies once."""
    return 4 * output_count * (12 * row_count + 34 * feature_count)


class SolverState(NamedTuple):
    """The weights of a batch of probes, with their logits."""

    weights: Tensor
    logits: Tensor  # Kept because recomputing them from `weights` costs a pass over the features.

    def select_probes(self, layers: Tensor, probes: Tensor) -> "SolverState":
        """Return a copy of the state for each combination of the indices `layers` and `probes`."""
        return SolverState(*(tensor[layers[:, None], probes] for tensor in self))

    def assign_probes(self, layers: Tensor, probes: Tensor, source: "SolverState") -> None:
        """Overwrite the entries that `select_probes` would return with `source`."""
        for tensor, values in zip(self, source):
            tensor[layers[:, None], probes] = values


@dataclass(frozen=True)
class Problem:
    """A batch of L2-regularized linear models that share their features."""

    features: FeatureMatrix
    loss: Loss
    targets: Tensor  # [probes, outputs, rows], or [layers, probes or 1, outputs, rows] if they differ by layer.
    sample_weight: Tensor  # [probes, 1, rows]: 1 for a row that the probe trains on, and 0 for a held-out row.
    penalty: Tensor  # [layers, probes, 1, 1]: 1 / C.
    # [layers, 1, 1, 1]: a layer stops early once the sum of its probes' held-out losses exceeds this value.
    max_held_out_loss: Tensor | None = None

    def select_probes(self, layers: Tensor, probes: Tensor) -> "Problem":
        """Return the subproblem for each combination of the indices `layers` and `probes`."""
        features = self.features if len(layers) == len(self.penalty) else self.features.select_layers(layers)
        penalty = self.penalty[layers][:, probes]
        max_loss = None if self.max_held_out_loss is None else self.max_held_out_loss[layers]
        targets = self.targets[layers] if self.targets.ndim == 4 else self.targets
        targets = targets if targets.shape[-3] == 1 else targets[..., probes, :, :]
        return Problem(features, self.loss, targets, self.sample_weight[probes], penalty, max_loss)

    def to_float64(self) -> "Problem":
        """Return the problem in float64, with a preconditioner of higher rank."""
        features = FeatureMatrix.from_tensor(self.features.matrix.to_dense().double(), _FLOAT64_RANK)
        targets, sample_weight, penalty = self.targets.double(), self.sample_weight.double(), self.penalty.double()
        return Problem(features, self.loss, targets, sample_weight, penalty, self.max_held_out_loss)

    def compute_losses(self, state: SolverState) -> tuple[Tensor, Tensor]:
        """Return each probe's training objective, and its summed loss on the held-out rows."""
        coef, row_losses = state.weights[..., :-1], self.loss.compute_loss(state.logits, self.targets)
        objective = compute_dot(row_losses, self.sample_weight) + self.penalty * compute_dot(coef, coef) / 2
        return objective, compute_dot(row_losses, 1 - self.sample_weight)

    def compute_stopping_threshold(self, state: SolverState, tolerance: float) -> Tensor:
        """Return the optimality gap at which each probe may stop, which is infinite above `max_held_out_loss`."""
        objective, held_out_loss = self.compute_losses(state)
        if self.max_held_out_loss is None:
            return tolerance * objective
        is_overfitting = held_out_loss.sum(1, keepdim=True) > self.max_held_out_loss
        return torch.where(is_overfitting, torch.inf, tolerance * objective)

    def compute_gradient(self, weights: Tensor, predictions: Tensor) -> Tensor:
        """Return the gradient of the objective with respect to `weights`."""
        gradient = self.features.compute_gradient((predictions - self.targets).mul_(self.sample_weight))
        gradient[..., :-1].addcmul_(weights[..., :-1], self.penalty)
        return gradient

    def compute_mean_curvature(self, predictions: Tensor) -> Tensor:
        """Return the mean Hessian diagonal [layers, probes, outputs, 1] over all rows, counting held-out rows as 0."""
        curvature = self.loss.compute_hessian_diagonal(predictions).mul_(self.sample_weight)
        return curvature.mean(-1, keepdim=True).clamp_min(1e-12)

    def estimate_optimality_gap(self, gradient: Tensor, curvature: Tensor) -> Tensor:
        """Estimate the maximum difference between each probe's objective and its optimum.

        The penalty makes the objective 1/C-strongly convex in the coefficients, which bounds their part of the gap by
        `C * |gradient|^2 / 2`. The intercept's part is the decrease that a Newton step predicts.
        """
        coef_gradient, intercept_gradient = gradient[..., :-1], gradient[..., -1:]
        coef_gap = compute_dot(coef_gradient, coef_gradient) / self.penalty
        intercept_gap = compute_dot(intercept_gradient, intercept_gradient / curvature) / self.features.row_count
        return (coef_gap + intercept_gap) / 2

    def build_state(self, weights: Tensor) -> SolverState:
        """Return the solver state at `weights`."""
        return SolverState(weights, self.features.compute_logits(weights))

    def build_initial_state(self) -> SolverState:
        """Return the solver state of the intercept-only model."""
        intercepts = self.loss.fit_intercept_only(self.targets, self.sample_weight)
        intercepts = intercepts.expand(len(self.penalty), -1, -1, -1)
        weights = functional.pad(intercepts, (self.features.feature_count, 0))
        return SolverState(weights, intercepts.repeat(1, 1, 1, self.features.row_count))


class Solution(NamedTuple):
    """The final state of a batch of probes, with their losses and convergence flags."""

    weights: Tensor
    logits: Tensor
    objective: Tensor  # [layers, probes]
    held_out_loss: Tensor  # [layers, probes]
    converged: Tensor  # [layers, probes]. Also True for a layer that stopped at `Problem.max_held_out_loss`.


def solve_problem(problem: Problem, start: SolverState, tolerance: float = TOLERANCE) -> Solution:
    """Minimize each probe's objective from `start`, to within a relative `tolerance` of its optimum.

    On a CPU, a large problem is solved in chunks of layers, so that the elementwise operations stay in the CPU cache.
    """
    layers, probes = (torch.arange(size, device=start.weights.device) for size in start.weights.shape[:2])
    chunk_size = max(1, _CPU_CHUNK_LOGIT_COUNT // start.logits[0].numel())
    if not start.logits.is_cpu or chunk_size >= len(layers):
        return _solve_with_retries(problem, start, tolerance)
    solutions = [
        _solve_with_retries(problem.select_probes(chunk, probes), start.select_probes(chunk, probes), tolerance)
        for chunk in layers.split(chunk_size)
    ]
    return Solution(*map(torch.cat, zip(*solutions)))


def _solve_with_retries(problem: Problem, start: SolverState, tolerance: float) -> Solution:
    """Solve in the dtype of the features, then continue in float64 for the probes that did not converge."""
    solution = _solve_and_verify(problem, start, tolerance, _MAX_ITERATIONS)
    if not solution.converged.all():  # Usually a probe missed the tolerance narrowly, and a short restart suffices.
        restart = SolverState(solution.weights, solution.logits)
        solution = _solve_and_verify(problem, restart, tolerance, min(_MAX_ITERATIONS, _REFRESH_INTERVAL))
    unconverged_layers = (~solution.converged).any(1).nonzero()[:, 0]
    chunk_size = max(1, len(start.weights) // 8)  # The float64 problem needs more memory per layer.
    for layers in unconverged_layers.split(chunk_size) if len(unconverged_layers) else ():
        probes = (~solution.converged[layers]).any(0).nonzero()[:, 0]
        float64_problem, index = problem.select_probes(layers, probes).to_float64(), (layers[:, None], probes)
        restart = float64_problem.build_state(solution.weights[index].double().nan_to_num(0, 0, 0))
        float64_solution = _solve_and_verify(float64_problem, restart, tolerance, _FLOAT64_MAX_ITERATIONS)
        for tensor, values in zip(solution, float64_solution):
            tensor[index] = values.to(tensor.dtype)
    return solution


def _solve_and_verify(problem: Problem, start: SolverState, tolerance: float, max_iterations: int) -> Solution:
    """Run L-BFGS. At a tight tolerance, test convergence on recomputed logits, as the running ones drift."""
    state, converged = _run_lbfgs(problem, start, 0.8 * tolerance, max_iterations)
    is_tight = tolerance <= TOLERANCE
    if is_tight:
        state = problem.build_state(state.weights)
    objective, held_out_loss = problem.compute_losses(state)
    if is_tight:
        predictions = problem.loss.predict(state.logits)
        gradient = problem.compute_gradient(state.weights, predictions)
        gap = problem.estimate_optimality_gap(gradient, problem.compute_mean_curvature(predictions))
        converged = gap <= tolerance * objective
    return Solution(*state, objective[..., 0, 0], held_out_loss[..., 0, 0], converged[..., 0, 0])


def _run_lbfgs(
    problem: Problem, start: SolverState, tolerance: float, max_iterations: int
) -> tuple[SolverState, Tensor]:
    """Return the final state, and a mask of the probes that reached `tolerance`."""
    final_state = SolverState(*map(torch.empty_like, start))
    converged = torch.zeros_like(problem.penalty, dtype=torch.bool)
    layers, probes = (torch.arange(size, device=converged.device) for size in converged.shape[:2])
    weights, logits, stalled = start.weights.clone(), start.logits, converged.clone()
    history: History = []

    for iteration in range(max_iterations):
        if iteration % _REFRESH_INTERVAL == 0:
            logits = problem.features.compute_logits(weights) if iteration else logits
            predictions = problem.loss.predict(logits)
            gradient = problem.compute_gradient(weights, predictions)
        if iteration % 4 == 0 or iteration < 4:  # Both values change slowly after the first iterations.
            curvature = problem.compute_mean_curvature(predictions)
            threshold = problem.compute_stopping_threshold(SolverState(weights, logits), tolerance)
        is_within_threshold = problem.estimate_optimality_gap(gradient, curvature) <= threshold
        converged[layers[:, None], probes] = is_within_threshold
        done = is_within_threshold | stalled
        active = ~done[..., 0, 0].cpu()
        if not active.any():
            break
        active_layers, active_probes = (active.any(axis).nonzero()[:, 0].to(done.device) for axis in (1, 0))
        # Compact the batch once enough probes are done for the smaller problem to outweigh the copy.
        if len(active_layers) * len(active_probes) <= 0.85 * active.numel():
            final_state.assign_probes(layers, probes, SolverState(weights, logits))
            problem = problem.select_probes(active_layers, active_probes)
            layers, probes = layers[active_layers], probes[active_probes]
            index = active_layers[:, None], active_probes
            weights, logits, predictions, gradient, curvature, threshold, stalled, done = (
                tensor[index]
                for tensor in (weights, logits, predictions, gradient, curvature, threshold, stalled, done)
            )
            history = [tuple(tensor[index] for tensor in pair) for pair in history]

        direction = _compute_direction(problem, gradient, curvature, history).masked_fill_(done, 0)
        step_size, logits, predictions, failed = _run_line_search(problem, logits, predictions, direction, gradient)
        stalled |= failed
        step = direction.mul_(step_size)
        weights += step
        previous_gradient, gradient = gradient, problem.compute_gradient(weights, predictions)
        history = append_pair(history, step, gradient - previous_gradient, _HISTORY_SIZE)

    final_state.assign_probes(layers, probes, SolverState(weights, logits))
    return final_state, converged


def _compute_direction(problem: Problem, gradient: Tensor, curvature: Tensor, history: History) -> Tensor:
    """Return the L-BFGS direction, whose initial inverse Hessian is the features' preconditioner."""

    def precondition(vector: Tensor) -> Tensor:
        vector = problem.features.precondition_gradient(vector, curvature, problem.penalty)
        # Softmax is invariant to a shift of all classes' weights, so the penalized optimum has zero mean over classes.
        return vector.sub_(vector.mean(-2, keepdim=True)) if vector.shape[-2] > 1 else vector

    return apply_inverse_hessian(-gradient, history, precondition)


def _run_line_search(
    problem: Problem, logits: Tensor, predictions: Tensor, direction: Tensor, gradient: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Find each probe's step size by Newton's method within a bracket. Its iterations use logits, not the features.

    Returns:
        The step size, the logits and predictions at that step, and a mask of the probes for which rounding error
        prevents progress.
    """
    loss, logit_direction = problem.loss, problem.features.compute_logits(direction)
    weighted_direction, coef_direction = logit_direction * problem.sample_weight, direction[..., :-1]
    penalty_curvature = problem.penalty * compute_dot(coef_direction, coef_direction)
    initial_slope, initial_predictions = compute_dot(gradient, direction), predictions
    step_size, low = torch.zeros_like(initial_slope), torch.zeros_like(initial_slope)
    high = torch.full_like(initial_slope, torch.inf)
    slope, is_ascent = initial_slope, ~(initial_slope < 0)
    done = is_ascent
    for iteration in range(_MAX_LINE_SEARCH_ITERATIONS):
        loss_curvature = compute_dot(loss.compute_hessian_product(predictions, logit_direction), weighted_direction)
        newton_size = step_size - slope / (loss_curvature + penalty_curvature)
        bisection_size = torch.where(high.isinf(), 2 * low + 1, (low + high) / 2)
        # Newton steps alone can cycle, so after the first two they alternate with bisection.
        use_newton = (low < newton_size) & (newton_size < high) & (iteration < 2 or iteration % 2 == 1)
        step_size = torch.where(done, step_size, torch.where(use_newton, newton_size, bisection_size))
        new_logits = torch.addcmul(logits, logit_direction, step_size)
        predictions = loss.predict(new_logits)
        loss_slope_change = compute_dot(predictions - initial_predictions, weighted_direction)
        slope = initial_slope + loss_slope_change + step_size * penalty_curvature
        done = done | ((slope >= 0.6 * initial_slope) & (slope <= -0.3 * initial_slope))
        if done.all():
            break
        low, high = torch.where(slope < 0, step_size, low), torch.where(slope < 0, high, step_size)
    return step_size, new_logits, predictions, is_ascent | ~done
