"""The LightningModule that fits the logistic or ridge probes of several targets in one batch."""

from collections.abc import Sequence
from typing import override

import torch
from more_itertools import map_reduce
from torch import Tensor, nn

from probing.probes.cross_validation import SplitFitResult
from probing.probes.directions import Directions
from probing.probes.linear import LinearProbe
from probing.probes.module import ProbeTrainingModule
from probing.probes.probe import Probe
from probing.probes.shared_fit import fit_shared_split, standardize_for_targets


class SharedTrainingModule(ProbeTrainingModule):
    """A module that computes the step outputs of `targets`, which have the same activations and splits."""

    def __init__(self, targets: Sequence[ProbeTrainingModule], metric: str) -> None:
        first = targets[0]
        super().__init__(first.data, first.activations, first.transfer_activations, metric, first.config)
        self.targets = list(targets)
        self._children = nn.ModuleList(targets)  # Registering them makes their `device` follow this module's.

    @override
    def estimate_probe_bytes(self, row_count: int, feature_count: int) -> int:
        return sum(target.estimate_probe_bytes(row_count, feature_count) for target in self.targets)

    @override
    @torch.no_grad()
    def training_step(self, start_index: int) -> None:
        layers, splits = self.activations.layers[start_index : start_index + self._layers_per_step], self.data.splits
        activations = self.activations.read_layers(layers, self.device)
        assert isinstance(activations, Tensor)
        target_fits = list(zip(*(self._fit_split(activations, index) for index in range(len(splits)))))

        # One product gives the logits of all probes and controls, ordered by target and then by split.
        logits = iter(
            _apply_probes(
                [probe for fits in target_fits for fit in fits for probe in (fit.probe, fit.control)], activations
            )
        )
        components = target_fits[0][-1].pca_projection(activations[:, self.plotted_indices]).float().cpu()
        target_directions = Directions.fit_targets(
            activations,
            [_get_labels(target, -1).cpu().numpy() for target in self.targets],
            splits[-1].train,
            [len(target.data.rows.classes) for target in self.targets],
        )
        del activations  # Free the memory for the activations of the transfer sets.

        for target, fits, directions in zip(self.targets, target_fits, target_directions):
            probe_logits, control_logits = zip(*((next(logits), next(logits)) for _ in splits))
            control_test_logits = [tensor[:, split.test] for tensor, split in zip(control_logits, splits)]
            target.record_step(layers, fits, probe_logits, control_test_logits, components, directions)

    def _fit_split(self, activations: Tensor, split_index: int) -> list[SplitFitResult]:
        """Standardize the training rows once, and fit one batch for each class count."""
        train_indices = torch.as_tensor(self.data.splits[split_index].train, device=self.device)
        standardized = standardize_for_targets(activations, train_indices, len(self.targets), self.config.standardize)
        fit_by_target: dict[ProbeTrainingModule, SplitFitResult] = {}
        for batch in map_reduce(self.targets, lambda target: len(target.data.rows.classes)).values():
            data = [
                standardized.with_labels(_get_labels(target, split_index)[train_indices], target.loss)
                for target in batch
            ]
            splits = [target.data.splits[split_index] for target in batch]
            fit_by_target.update(zip(batch, fit_shared_split(data, splits, self.config, self._max_probe_count)))
        return [fit_by_target[target] for target in self.targets]


def _get_labels(module: ProbeTrainingModule, split_index: int) -> Tensor:
    """Return the labels [rows] on the scale that the split at `split_index` is fitted on."""
    return torch.tensor(module.decoders[split_index].scale.transform(module.data.rows.targets), device=module.device)


def _apply_probes(probes: Sequence[Probe], activations: Tensor) -> Sequence[Tensor]:
    """Return the logits [layers, rows, outputs] of each linear probe, reading `activations` once."""
    states = [probe.state_dict() for probe in probes]
    combined = LinearProbe(*(torch.cat([state[name] for state in states], 1) for name in ("weight", "bias")))
    return combined(activations).split([state["bias"].shape[1] for state in states], 2)
