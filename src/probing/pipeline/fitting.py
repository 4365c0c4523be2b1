"""The fitting stage: `Trainer.fit` solves the probes of all layers, and its callbacks score them."""

from dataclasses import dataclass

import torch
from lightning import Callback
from torch import Tensor

from probing.analysis.depth.points import DepthMetrics
from probing.analysis.evaluation import Evaluation
from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.extraction.token_activations import MEMORY_REMEDY, TokenActivations
from probing.pipeline.callbacks import DepthMetricsCallback, LayerScoringCallback
from probing.pipeline.extraction import ModelOutputs
from probing.probes.module import ProbeTrainingModule
from probing.runtime.errors import ProbingError
from probing.runtime.memory import is_out_of_memory
from probing.runtime.trainer import create_trainer


@dataclass(frozen=True)
class ScoredProbes:
    """The result of the fitting stage."""

    evaluation: Evaluation
    depth_metrics: DepthMetrics
    variation_rates: Tensor | None
    fit_seconds: float


def fit_and_score(outputs: ModelOutputs, data: PreparedData, metric: str, config: Config) -> ScoredProbes:
    """Fit a probe to each layer, score it with `metric`, and compute the depth metrics of the resulting curve."""
    module = ProbeTrainingModule(data, outputs.activations, outputs.transfer_activations, metric, config.probe)
    scoring_callback = LayerScoringCallback(metric, outputs.model_info.layers, config)
    depth_callback = DepthMetricsCallback(scoring_callback, config.points)
    run_trainer(module, outputs.device, [scoring_callback, depth_callback])
    return ScoredProbes(
        evaluation=scoring_callback.evaluation,
        depth_metrics=depth_callback.depth_metrics,
        variation_rates=depth_callback.variation_rates,
        fit_seconds=scoring_callback.fit_seconds,
    )


def run_trainer(module: ProbeTrainingModule, device: torch.device, callbacks: list[Callback]) -> None:
    """Fit `module` on `device` if it is a CUDA device, or else on the CPU, because MPS lacks the solver's float64."""
    with create_trainer(device if device.type == "cuda" else torch.device("cpu"), callbacks=callbacks) as trainer:
        try:
            trainer.fit(module)
        except (RuntimeError, MemoryError) as error:
            if not (is_out_of_memory(error) and isinstance(module.activations, TokenActivations)):
                raise
            raise ProbingError(
                f"Fitting token-pooled probes on {module.activations.token_count:,} tokens ran out of memory. "
                f"{MEMORY_REMEDY} A lower probe.memory_gb solves fewer folds at once."
            ) from error
