"""Logits paired with their targets, and the computation of metrics from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from probing.analysis.bootstrap import Bootstrap, BootstrapDistribution
from probing.analysis.metrics import Metric
from probing.probes.decoding import LabelDecoder


@dataclass(frozen=True)
class Predictions:
    """The logits of a probe or a baseline for a set of rows, with the targets and decision thresholds."""

    logits: Tensor  # [layers, rows, outputs]
    targets: Tensor  # [rows], on the scale that the probes were fitted on.
    thresholds: Tensor  # [rows, outputs], subtracted from the logits before a class is predicted.

    @classmethod
    def from_splits(cls, logits: Tensor, decoders: Sequence[LabelDecoder], split_targets: Sequence[np.ndarray]) -> Self:
        """Combine `logits`, whose rows are concatenated in split order, with each split's decoder and targets."""
        scaled_targets = [decoder.scale.transform(targets) for decoder, targets in zip(decoders, split_targets)]
        thresholds = [decoder.thresholds.expand(len(targets), -1) for decoder, targets in zip(decoders, split_targets)]
        return cls(logits, torch.tensor(np.concatenate(scaled_targets)), torch.cat(thresholds))

    def compute_scores(self, metric: Metric) -> Tensor:
        """Return the value of `metric` for each layer, [layers]."""
        return torch.stack([metric.value(logits, self.targets) for logits in self._get_metric_logits(metric)]).double()

    def compute_batched_scores(self, metric: Metric) -> Tensor:
        """Return the result of `compute_scores` from the metric's weighted form, which scores all layers at once."""
        assert metric.weighted is not None
        return metric.weighted(self._get_metric_logits(metric), self.targets, torch.ones(1, len(self.targets)))[
            0
        ].double()

    def resample_scores(
        self, metric: Metric, bootstrap: Bootstrap, scores: Tensor | None = None
    ) -> BootstrapDistribution:
        """Return the bootstrap distribution of `metric`, which must have a weighted form, for each layer.

        `scores` are the observed values [layers], if they are already known.
        """
        weighted_metric = metric.weighted
        assert weighted_metric is not None
        logits, targets = self._get_metric_logits(metric).to(bootstrap.device), self.targets.to(bootstrap.device)
        resamples = bootstrap(lambda sample_weight: weighted_metric(logits, targets, sample_weight))
        return BootstrapDistribution(self.compute_scores(metric) if scores is None else scores, resamples)

    def compute_scores_with_intervals(self, metric: Metric, bootstrap: Bootstrap) -> tuple[Tensor, Tensor]:
        """Return the value of `metric` [layers] and its 95% interval [layers, 2]."""
        scores, deviation = self.resample_scores(metric, bootstrap), metric.deviation
        if deviation is None:
            return scores.value, scores.compute_interval()
        # Resampling adds to the upward bias of a norm, so only the upper percentile is a valid bound. By the triangle
        # inequality, the observed norm exceeds the true one by at most the norm of the sampling error.
        errors = self.resample_scores(metric._replace(weighted=deviation), bootstrap)
        low = (scores.value - errors.compute_interval()[:, 1]).clamp_min(0)
        return scores.value, torch.stack([low, scores.compute_interval()[:, 1].maximum(scores.value)], 1)

    def compute_chance_level(self, metric: Metric) -> float:
        """Return the value of `metric` that an uninformed predictor reaches on these targets."""
        assert metric.chance is not None
        return metric.chance(self.targets)

    def with_logits(self, logits: Tensor) -> Self:
        """Return a copy with other `logits` for the same rows."""
        return replace(self, logits=logits)

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return the predictions for the rows at `indices`."""
        return type(self)(self.logits[:, indices], self.targets[indices], self.thresholds[indices])

    def _get_metric_logits(self, metric: Metric) -> Tensor:
        return self.logits - self.thresholds if metric.of_decisions else self.logits
