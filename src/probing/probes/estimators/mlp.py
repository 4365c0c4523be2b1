"""A probe with one hidden layer, which tests whether a concept is present but not linearly readable."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import assign_stratified_groups
from probing.probes.estimator import BatchFitResult, Estimator
from probing.probes.optim.losses import Loss
from probing.probes.probe import Probe

_HIDDEN_SIZE = 32
_DEFAULT_C = 0.1
_BATCH_SIZE = 256
_LEARNING_RATE = 1e-2
_VALIDATION_FRACTION = 0.2
# The validation loss is computed once per epoch, but after at least 5 and at most 100 steps.
_STEPS_PER_VALIDATION = 5, 100
_MAX_VALIDATION_COUNT = 300
# A probe stops after this many validations in which its mean loss has not decreased by `_MIN_IMPROVEMENT`.
_MAX_VALIDATIONS_WITHOUT_IMPROVEMENT = 10
_MIN_IMPROVEMENT = 1e-3


@dataclass(frozen=True)
class MLPProbe(Probe):
    """One network with a hidden layer of ReLU units per layer, in the raw activation space."""

    input_weight_name = "hidden_weight"

    hidden_weight: Tensor  # [layers, hidden, features]
    hidden_bias: Tensor  # [layers, 1, hidden]
    output_weight: Tensor  # [layers, outputs, hidden]
    output_bias: Tensor  # [layers, 1, outputs], in float64 because it includes the mean of regression targets.

    @property
    def feature_count(self) -> int:
        return self.hidden_weight.shape[-1]

    def compute_scores(self, activations: Tensor) -> Tensor:
        hidden = torch.stack([layer.float() @ weight.T for layer, weight in zip(activations, self.hidden_weight)])
        return hidden.add_(self.hidden_bias).relu_() @ self.output_weight.mT

    def to_logits(self, scores: Tensor) -> Tensor:
        return scores + self.output_bias


class _Networks(NamedTuple):
    """The parameters of a batch of independent networks on standardized features."""

    hidden_weight: Tensor  # [layers, probes, hidden, features]
    hidden_bias: Tensor  # [layers, probes, hidden, 1]
    output_weight: Tensor  # [layers, probes, outputs, hidden]
    output_bias: Tensor  # [layers, probes, outputs, 1]

    def compute_logits(self, features: Tensor) -> Tensor:
        """Map features [layers, rows, features] to logits [layers, probes, outputs, rows]."""
        # The probes of a layer share their input, so their hidden layers are one matrix product.
        hidden = (self.hidden_weight.flatten(1, 2) @ features.mT).unflatten(1, self.hidden_weight.shape[1:3])
        return self.output_weight @ (hidden + self.hidden_bias).relu_() + self.output_bias


@dataclass(frozen=True)
class _TrainingData:
    """The rows of a batch of probes. Each probe has its own labels, training rows and validation rows."""

    features: Tensor  # [layers, rows, features]
    feature_rms: Tensor  # [layers, 1, 1]. Dividing by it keeps the learning rate valid with probe.standardize=false.
    targets: Tensor  # [probes, outputs, rows]
    train_masks: Tensor  # [probes, rows]
    validation_masks: Tensor  # [probes, rows]
    loss: Loss

    def compute_row_losses(self, networks: _Networks, layers: Tensor, rows: Tensor, probes: slice) -> Tensor:
        """Return the losses [layers, probes, rows] of `networks`, whose first axis corresponds to `layers`."""
        features = self.features[layers[:, None], rows].div_(self.feature_rms[layers])
        logits = _Networks(*(parameter[:, probes] for parameter in networks)).compute_logits(features)
        return self.loss.compute_loss(logits, self.targets[probes, :, rows])[:, :, 0]

    def sum_losses(self, networks: _Networks, layers: Tensor, masks: Tensor) -> Tensor:
        """Return each probe's total loss [layers, probes] on its own rows in `masks` [probes, rows]."""
        totals = self.features.new_zeros(len(layers), len(masks))
        for index, mask in enumerate(masks):
            for rows in mask.nonzero()[:, 0].split(_BATCH_SIZE):
                totals[:, index] += self.compute_row_losses(networks, layers, rows, slice(index, index + 1)).sum((1, 2))
        return totals


class MLPEstimator(Estimator):
    """An estimator that trains the networks of all layers and probes together with Adam, and stops each one early.

    Each probe holds out whole groups of its own training rows, and keeps the weights with the lowest loss on them.
    """

    probe_class = MLPProbe

    @override
    @classmethod
    def get_regularization_grid(cls, config: ProbeConfig) -> list[float]:
        """Replace the default grid, whose small values drive a network to zero. Early stopping regularizes instead."""
        return [_DEFAULT_C] if config.C == ProbeConfig().C else super().get_regularization_grid(config)

    @override
    @classmethod
    def estimate_probe_bytes(cls, output_count: int, row_count: int, feature_count: int) -> int:
        parameter_count = _HIDDEN_SIZE * (feature_count + output_count)
        return 4 * (
            8 * parameter_count + 4 * output_count * row_count + (_HIDDEN_SIZE + feature_count) * row_count // 2
        )

    @override
    def fit(self, labels: Tensor, masks: Tensor, C: Tensor, warm_start: Tensor | None = None) -> BatchFitResult:
        standardized = self.standardized
        features = standardized.features.matrix.to_dense()
        rms = torch.linalg.vector_norm(features, dim=2).square().mean(1).div(features.shape[2]).sqrt()
        validation_masks = torch.stack(list(map(self._select_validation_rows, labels, masks)))
        data = _TrainingData(
            features=features,
            feature_rms=rms.where(rms > 0, 1)[:, None, None],
            targets=torch.stack([standardized.encode_labels(probe_labels) for probe_labels in labels]),
            train_masks=masks & ~validation_masks,
            validation_masks=validation_masks,
            loss=self.loss,
        )
        networks, has_stopped = _train_networks(data, C.float(), torch.Generator().manual_seed(self.seed))

        squared_norm = networks.hidden_weight.square().sum((2, 3)) + networks.output_weight.square().sum((2, 3))
        losses = data.sum_losses(networks, torch.arange(len(features), device=features.device), data.train_masks)
        objective = (losses + squared_norm / (2 * C[:, None])).double() * standardized.target_scale**2
        probes: list[Probe] = []
        for hidden_weight, hidden_bias, output_weight, output_bias in zip(*(tensor.unbind(1) for tensor in networks)):
            raw_weight = hidden_weight / (standardized.feature_scale * data.feature_rms)
            raw_bias = hidden_bias.mT - standardized.feature_mean.double() @ raw_weight.mT.double()
            scale, mean = standardized.target_scale, standardized.target_mean
            scaled_weight, scaled_bias = output_weight.double() * scale, output_bias.mT.double() * scale + mean
            probes.append(MLPProbe(raw_weight, raw_bias.float(), scaled_weight.float(), scaled_bias))
        return BatchFitResult(probes, objective, has_stopped)

    def _select_validation_rows(self, labels: Tensor, mask: Tensor) -> Tensor:
        """Return a mask [training rows] of whole groups within `mask`, stratified by `labels` if they are classes."""
        rows = np.flatnonzero(mask.cpu())
        strata = np.zeros(len(rows), int) if labels.is_floating_point() else labels.cpu().numpy()[rows]
        groups = rows if self.train_groups is None else self.train_groups[rows]
        rng = np.random.default_rng([self.seed, *b"validation"])
        partitions = assign_stratified_groups(strata, groups, [1 - _VALIDATION_FRACTION, _VALIDATION_FRACTION], rng)
        return torch.zeros_like(mask).masked_scatter(mask, torch.as_tensor(partitions == 1, device=mask.device))


def _train_networks(data: _TrainingData, C: Tensor, generator: torch.Generator) -> tuple[_Networks, Tensor]:
    """Return each probe's weights at its lowest validation loss, and whether it stopped early, [layers, probes].

    A layer leaves the batch when all of its probes have stopped. No probe depends on the others in the batch.
    """
    layer_count, row_count, _ = data.features.shape
    networks = _initialize_networks(data, generator)
    best_networks = _Networks(*(parameter.detach().clone() for parameter in networks))
    optimizer = torch.optim.Adam(networks, _LEARNING_RATE, fused=True)
    best_losses = data.features.new_full((layer_count, len(data.targets)), torch.inf)
    remaining_counts = torch.full_like(best_losses, _MAX_VALIDATIONS_WITHOUT_IMPROVEMENT, dtype=torch.long)
    validation_counts = data.validation_masks.sum(1).clamp_min(1)

    active_layers = torch.arange(layer_count, device=C.device)
    batches = _iter_batches(row_count, generator, C.device)
    step_count = int(np.clip(math.ceil(row_count / _BATCH_SIZE), *_STEPS_PER_VALIDATION))
    for _ in range(_MAX_VALIDATION_COUNT):
        for rows in islice(batches, step_count):
            _compute_gradients(networks, data, active_layers, rows, C[active_layers])
            optimizer.step()

        losses = data.sum_losses(networks, active_layers, data.validation_masks) / validation_counts
        is_running = remaining_counts[active_layers] > 0
        is_improved = is_running & (losses < best_losses[active_layers] - _MIN_IMPROVEMENT)
        indices, probes = is_improved.nonzero(as_tuple=True)
        for best, current in zip((best_losses, *best_networks), (losses, *networks)):
            best[active_layers[indices], probes] = current.detach()[indices, probes]
        remaining_counts[active_layers] -= 1
        remaining_counts[active_layers[indices], probes] = _MAX_VALIDATIONS_WITHOUT_IMPROVEMENT

        is_active = (remaining_counts[active_layers] > 0).any(1)
        if not is_active.any():
            break
        if not is_active.all():
            active_layers = active_layers[is_active]
            _select_optimizer_layers(optimizer, is_active)
    return best_networks, remaining_counts <= 0


def _initialize_networks(data: _TrainingData, generator: torch.Generator) -> _Networks:
    """Return the same small random weights for every layer and probe, with the intercept-only model as the bias."""
    (layer_count, _, feature_count), (probe_count, output_count, _) = data.features.shape, data.targets.shape
    initial_values = (
        torch.randn(_HIDDEN_SIZE, feature_count, generator=generator) * 0.1 / math.sqrt(feature_count),
        torch.zeros(_HIDDEN_SIZE, 1),
        torch.randn(output_count, _HIDDEN_SIZE, generator=generator) / math.sqrt(_HIDDEN_SIZE),
        data.loss.fit_intercept_only(data.targets, data.train_masks[:, None].float()),
    )
    return _Networks(
        *(
            value.to(data.features).expand(layer_count, probe_count, -1, -1).clone().requires_grad_()
            for value in initial_values
        )
    )


def _iter_batches(row_count: int, generator: torch.Generator, device: torch.device) -> Iterator[Tensor]:
    """Yield the row indices of shuffled minibatches of nearly equal size, for an unlimited number of epochs."""
    while True:
        permutation = torch.randperm(row_count, generator=generator).to(device)
        yield from permutation.tensor_split(math.ceil(row_count / _BATCH_SIZE))


def _compute_gradients(networks: _Networks, data: _TrainingData, layers: Tensor, rows: Tensor, C: Tensor) -> None:
    """Set each `grad` to a minibatch estimate for the objective `sum of row losses + |weights|^2 / (2 * C)`."""
    sample_weight = data.train_masks[:, rows] * (data.features.shape[1] / len(rows))
    with torch.enable_grad():
        loss = (data.compute_row_losses(networks, layers, rows, slice(None)) * sample_weight).sum()
    for parameter, gradient in zip(networks, torch.autograd.grad(loss, networks)):
        if parameter is networks.hidden_weight or parameter is networks.output_weight:
            gradient.addcdiv_(parameter.detach(), C[:, None, None, None])
        parameter.grad = gradient.contiguous()


def _select_optimizer_layers(optimizer: torch.optim.Adam, mask: Tensor) -> None:
    """Keep only the layers in `mask` of the optimizer's parameters and moment estimates."""
    for parameter, state in optimizer.state.items():
        parameter.data, parameter.grad = parameter.data[mask], None
        state.update({name: state[name][mask] for name in ("exp_avg", "exp_avg_sq")})
