"""The stages of several targets, which share one split, one extraction and one fit."""

from collections.abc import Sequence
from typing import override

from lightning import LightningModule, Trainer

from probing.analysis.metrics import choose_metric
from probing.config.schema import Config
from probing.data.preparation import PreparedData, ValidatedData, prepare_targets
from probing.extraction.extractor import ActivationExtractor
from probing.pipeline.callbacks import DepthMetricsCallback, LayerScoringCallback
from probing.pipeline.extraction import ModelOutputs, extract_model_outputs
from probing.pipeline.fitting import ScoredProbes, fit_and_score, run_trainer
from probing.pipeline.stages import analyze_run, run_pipeline
from probing.pipeline.units import check_site_supported
from probing.probes.estimators.registry import get_estimator_class
from probing.probes.module import ProbeTrainingModule
from probing.probes.shared_module import SharedTrainingModule
from probing.runs.record import Run


def run_target_pipelines(
    extractor: ActivationExtractor,
    validated_targets: Sequence[ValidatedData],
    configs: Sequence[Config],
    identities: Sequence[str],
    start_time: float,
) -> list[Run]:
    """Return the result of `run_pipeline` for each target. The three sequences have one element per target."""
    config = configs[0]
    if not config.dataset.shared_labels:  # A single target also supports generation and token-pooled positions.
        return [run_pipeline(extractor, validated_targets[0], config, identities[0], start_time)]
    get_estimator_class(config.probe.kind)
    check_site_supported(config, is_precomputed=False)
    metrics = [
        choose_metric(config.metric, data.rows.targets, bool(data.rows.classes), config.protocol)
        for data in validated_targets
    ]
    targets = prepare_targets(validated_targets, config, extractor)

    outputs = [extract_model_outputs(extractor, targets[0], config)]
    # A transfer set can have different labelled rows for each target. All other rows are then read from the cache.
    outputs += [
        extract_model_outputs(extractor, data, config) if config.transfer else outputs[0] for data in targets[1:]
    ]

    if _can_share_fit(config):
        probes = fit_and_score_targets(outputs, targets, metrics, config)
    else:
        probes = [fit_and_score(*arguments, config) for arguments in zip(outputs, targets, metrics)]
    return [
        analyze_run(extractor, *arguments, start_time)
        for arguments in zip(probes, outputs, targets, configs, identities)
    ]


class _TargetScoringCallback(LayerScoringCallback):
    """A callback that scores one target's module instead of the module that the Trainer runs."""

    def __init__(self, target: ProbeTrainingModule, metric: str, layer_count: int, config: Config) -> None:
        super().__init__(metric, layer_count, config)
        self.target = target

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, self.target)


def _can_share_fit(config: Config) -> bool:
    """Return whether each target needs only what `SharedTrainingModule` fits: a logistic probe and its control."""
    return config.probe.kind == "logistic" and not config.probe.mdl and config.site != "attention_heads"


def fit_and_score_targets(
    outputs: Sequence[ModelOutputs], targets: Sequence[PreparedData], metrics: Sequence[str], config: Config
) -> list[ScoredProbes]:
    """Return the result of `fit_and_score` for each target, from one call of `Trainer.fit`."""
    modules = [
        ProbeTrainingModule(data, output.activations, output.transfer_activations, metric, config.probe)
        for output, data, metric in zip(outputs, targets, metrics)
    ]
    layer_count = outputs[0].model_info.layers
    scoring_callbacks = [_TargetScoringCallback(*pair, layer_count, config) for pair in zip(modules, metrics)]
    depth_callbacks = [DepthMetricsCallback(callback, config.points) for callback in scoring_callbacks]
    run_trainer(SharedTrainingModule(modules, metrics[0]), outputs[0].device, [*scoring_callbacks, *depth_callbacks])
    fit_seconds = scoring_callbacks[0].fit_seconds  # The later callbacks' timers include the earlier ones' scoring.
    return [
        ScoredProbes(
            callback.scoring_callback.evaluation, callback.depth_metrics, callback.variation_rates, fit_seconds
        )
        for callback in depth_callbacks
    ]
