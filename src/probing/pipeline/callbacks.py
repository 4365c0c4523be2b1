"""The Lightning callbacks that score every layer after fitting and compute the depth metrics."""

import time
from dataclasses import replace
from typing import cast

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from probing.analysis.depth import points
from probing.analysis.evaluation import Evaluation, evaluate_probes
from probing.config.schema import Config, PointsConfig
from probing.probes.module import ProbeTrainingModule


class LayerScoringCallback(Callback):
    """A callback that scores each layer's probe on the test rows and on their bootstrap resamples."""

    evaluation: Evaluation
    fit_seconds: float

    def __init__(self, metric: str, layer_count: int, config: Config) -> None:
        self.metric, self.layer_count, self.config = metric, layer_count, config

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.fit_seconds = time.perf_counter() - self._start_time
        module = cast(ProbeTrainingModule, pl_module)
        self.evaluation = evaluate_probes(
            module.collect_results(), module.data, self.metric, self.layer_count, self.config, module.device
        )


class DepthMetricsCallback(Callback):
    """A callback that computes the variation rates, the paper's jump and converging points, and the concept depth."""

    depth_metrics: points.DepthMetrics
    variation_rates: Tensor | None

    def __init__(self, scoring_callback: LayerScoringCallback, config: PointsConfig) -> None:
        self.scoring_callback, self.config = scoring_callback, config

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        evaluation = self.scoring_callback.evaluation
        curve = evaluation.curve
        # The variation rate compares adjacent layers, so it requires classification and a score for every layer.
        has_rates = bool(evaluation.test.classes) and len(curve.layers) == curve.layer_count > 1
        self.variation_rates = points.compute_variation_rates(curve.scores.value) if has_rates else None
        paper_metrics = points.compute_paper_points(curve.scores, self.config) if has_rates else points.DepthMetrics()
        concept_depth = points.estimate_onset_depth(points.locate_concept_layer(curve, self.config), curve)
        self.depth_metrics = replace(paper_metrics, concept_depth=concept_depth)
