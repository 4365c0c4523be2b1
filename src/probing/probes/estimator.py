"""The interface that each kind of probe implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from probing.config.schema import ProbeConfig
from probing.probes.optim import solver
from probing.probes.optim.losses import Loss
from probing.probes.optim.search import SearchResult
from probing.probes.probe import Probe
from probing.probes.standardization import StandardizedData


class BatchFitResult(NamedTuple):
    """The output of `Estimator.fit`."""

    probes: list[Probe]  # One per row of `masks`, each covering all layers.
    objective: Tensor  # [layers, probes]: the final value of the training objective.
    converged: Tensor  # [layers, probes], boolean.


@dataclass(frozen=True)
class Estimator(ABC):
    """The training algorithm of one kind of probe, bound to the training rows of one split.

    To add a kind, subclass `Estimator`, set `probe_class`, implement `fit`, and add the subclass to
    `estimators.registry.ESTIMATORS`. The other methods have defaults. Cross-validation folds, the control and the
    description length all reach `fit` as a batch of labels and row masks, so an estimator does not distinguish them.
    """

    probe_class: ClassVar[type[Probe]]

    activations: Tensor  # [layers, rows, features], including rows that are not in `train_indices`.
    labels: Tensor  # [rows]: class indices, or float64 targets for regression.
    train_indices: Tensor  # [training rows]
    loss: Loss
    config: ProbeConfig
    max_probe_count: int  # The largest batch of probes per layer that fits in memory. At least 2.
    train_groups: np.ndarray | None = None  # [training rows]. If None, each row is its own group.
    seed: int = 0

    @abstractmethod
    def fit(self, labels: Tensor, masks: Tensor, C: Tensor, warm_start: Tensor | None = None) -> BatchFitResult:
        """Fit a batch of independent probes at every layer. Autograd is disabled unless the method enables it.

        Args:
            labels: [probes, training rows], the labels of each probe.
            masks: [probes, training rows], True for the rows that each probe trains on.
            C: [layers], the inverse regularization strength.
            warm_start: `SearchResult.warm_start`, with which to initialize the first probe of the batch.
        """

    @classmethod
    def get_regularization_grid(cls, config: ProbeConfig) -> list[float]:
        """Return the candidate values of C, in increasing order."""
        return sorted(set(config.C))

    @classmethod
    def estimate_probe_bytes(cls, output_count: int, row_count: int, feature_count: int) -> int:
        """Estimate the memory that `fit` needs for one probe at one layer. The default is the L-BFGS solver's."""
        return solver.estimate_probe_bytes(output_count, row_count, feature_count)

    @cached_property
    def standardized(self) -> StandardizedData:
        """The training rows, centered, and scaled if `probe.standardize` is set."""
        return StandardizedData.from_activations(
            self.activations, self.labels, self.train_indices, self.loss, self.config.standardize
        )

    def fit_subsets(self, masks: Tensor, C: Tensor) -> BatchFitResult:
        """Fit one probe on the true labels for each of `masks`, in batches of at most `max_probe_count`."""
        labels = self.labels[self.train_indices]
        batches = [self.fit(labels.expand(len(batch), -1), batch, C) for batch in masks.split(self.max_probe_count)]
        return BatchFitResult(
            probes=[probe for batch in batches for probe in batch.probes],
            objective=torch.cat([batch.objective for batch in batches], 1),
            converged=torch.cat([batch.converged for batch in batches], 1),
        )

    def search_regularization(self, fold_masks: Tensor) -> SearchResult:
        """Select each layer's C by its held-out loss, fitting every fold at every candidate.

        `fold_masks` is [folds, training rows], and each row is False in exactly one fold. An estimator may override
        this method with a faster search.
        """
        device, layer_count = self.activations.device, len(self.activations)
        grid = torch.tensor(self.get_regularization_grid(self.config), dtype=torch.float64, device=device)
        targets = self.loss.encode_labels(self.labels[self.train_indices])
        held_out_folds, rows = fold_masks.int().argmin(0), torch.arange(len(self.train_indices), device=device)
        losses, fold_logits, converged = [], [], []
        for C in grid:
            result = self.fit_subsets(fold_masks, C.expand(layer_count))
            logits = torch.stack([probe(self.activations)[:, self.train_indices] for probe in result.probes], 1)
            losses.append(self.loss.compute_loss(logits[:, held_out_folds, rows].mT, targets).mean((1, 2)))
            fold_logits.append(logits[..., 0].clone())
            converged.append(result.converged.all(1))
        best_loss, best_indices = torch.stack(losses).min(0)
        selected = best_indices, torch.arange(layer_count, device=device)
        return SearchResult(
            grid[best_indices], best_loss, torch.stack(fold_logits)[selected], torch.stack(converged)[selected]
        )
