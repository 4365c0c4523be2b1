"""The estimator that projects onto the difference of the class means, and fits only a scale and an intercept."""

from typing import override

import torch
from torch import Tensor

from probing.config.schema import ProbeConfig
from probing.probes.directions import Directions
from probing.probes.estimator import BatchFitResult, Estimator
from probing.probes.estimators.discriminant import fit_discriminant
from probing.probes.linear import LinearProbe
from probing.probes.optim.solver import Problem, solve_problem
from probing.probes.standardization import StandardizedData, standardize_rows

# On a standardized projection, this penalty only keeps the coefficient finite when the training rows are separable.
_C = 1.0
# Each iteration of a softmax regression on one projection per class is quadratic in the class count.
MAX_SOFTMAX_CLASS_COUNT = 64


class MeanDifferenceEstimator(Estimator):
    """An estimator that computes each probe's direction from that probe's own training rows.

    With more than two classes there is one direction per class, and a softmax regression on the projections. Above
    `MAX_SOFTMAX_CLASS_COUNT` classes, linear discriminant analysis of the projections replaces the regression.
    """

    probe_class = LinearProbe

    @override
    @classmethod
    def get_regularization_grid(cls, config: ProbeConfig) -> list[float]:
        return [_C]

    @override
    def fit(self, labels: Tensor, masks: Tensor, C: Tensor, warm_start: Tensor | None = None) -> BatchFitResult:
        results = [
            self._fit_probe(self.labels.index_put((self.train_indices,), probe_labels), self.train_indices[mask], C)
            for probe_labels, mask in zip(labels, masks)
        ]
        probes, objectives, converged = zip(*results)
        return BatchFitResult(list(probes), torch.stack(objectives, 1), torch.stack(converged, 1))

    def _fit_probe(self, labels: Tensor, row_indices: Tensor, C: Tensor) -> tuple[LinearProbe, Tensor, Tensor]:
        """Fit one probe per layer on `row_indices` of the activations and of labels [rows].

        Returns:
            The probe, its objective [layers] in the units of the labels, and its convergence flags [layers].
        """
        activations, loss = self.activations, self.loss
        class_count = 0 if labels.is_floating_point() else max(2, len(loss.encode_labels(labels[:1])))
        directions = Directions.fit(activations, labels.cpu().numpy(), row_indices.cpu().numpy(), class_count)
        difference, mean = directions.difference.to(activations.device), directions.mean.to(activations.device)

        has_many_classes = class_count > MAX_SOFTMAX_CLASS_COUNT
        has_redundant_directions = has_many_classes and class_count > difference.shape[2]
        if has_redundant_directions:
            # The triangular factor gives the standardized projections in an orthonormal basis of their span, which
            # has one dimension per feature instead of one per class.
            _, _, scale = standardize_rows(_project_rows(activations, difference, mean), row_indices, rescale=True)
            difference = torch.linalg.qr(difference.double() / scale.mT).R.float()
        projections = _project_rows(activations, difference, mean)
        data = StandardizedData.from_activations(projections, labels, row_indices, loss, not has_redundant_directions)

        if has_many_classes:
            weights, objective = fit_discriminant(data.features.matrix.to_dense(), data.train_labels, loss, C)
            converged = objective.isfinite()
        else:
            targets, penalty = data.targets[None], (1 / C).float()[:, None, None, None]
            problem = Problem(data.features, loss, targets, torch.ones_like(targets[:, :1]), penalty)
            solution = solve_problem(problem, problem.build_initial_state())
            weights, objective, converged = solution.weights[:, 0], solution.objective[:, 0], solution.converged[:, 0]
        calibration = data.build_linear_probe(weights)
        weight = (calibration.weight.double() @ difference.double()).float()
        probe = LinearProbe(weight, calibration.bias - (weight.double() * mean[:, None]).sum(-1))
        return probe, objective.double() * data.target_scale**2, converged


def _project_rows(activations: Tensor, directions: Tensor, mean: Tensor) -> Tensor:
    """Return the projections [layers, rows, directions] of `activations` minus `mean` [layers, features]."""
    return LinearProbe(directions, -(directions.double() * mean[:, None]).sum(-1))(activations)
