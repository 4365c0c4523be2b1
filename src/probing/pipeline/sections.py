"""The analysis stage. Each analysis returns its section of the run, which is empty if the analysis is disabled."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from probing.analysis.baselines import Baselines, Peak, score_baselines
from probing.analysis.bootstrap import ScoreWithInterval
from probing.analysis.diagnostics import findings
from probing.analysis.diagnostics.findings import Finding
from probing.analysis.diagnostics.lengths import check_input_lengths
from probing.analysis.diagnostics.near_duplicates import NearDuplicateResult, score_without_near_duplicates
from probing.analysis.diagnostics.responses import check_responses
from probing.analysis.evaluation import Evaluation
from probing.analysis.layers import LayerResult, LearningCurve, compute_layer_results, compute_learning_curve
from probing.analysis.text_baselines import VisibleTexts
from probing.analysis.transfer import TransferResult, score_transfer
from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.extraction.extractor import ActivationExtractor
from probing.extraction.token_activations import TokenActivations
from probing.interventions.causal_curve import compute_causal_curve
from probing.interventions.effects import CausalResult
from probing.pipeline.callbacks import LayerScoringCallback
from probing.pipeline.extraction import ModelOutputs, extract_untrained_activations
from probing.pipeline.fitting import ScoredProbes, run_trainer
from probing.probes.module import ProbeTrainingModule


@dataclass(frozen=True)
class ProbeSection:
    """The per-layer scores, baselines and diagnostics that every run has."""

    layers: list[LayerResult]
    baselines: Baselines
    peak: Peak
    near_duplicates: NearDuplicateResult | None
    learning_curve: LearningCurve | None
    findings: Sequence[Finding]


@dataclass(frozen=True)
class TransferSection:
    """The scores on each dataset in `transfer`."""

    results: list[TransferResult]
    findings: Sequence[Finding]


@dataclass(frozen=True)
class CausalSection:
    """The causal curve, or a finding that explains why it could not be computed."""

    result: CausalResult | None = None
    findings: Sequence[Finding] = ()
    seconds: float = 0.0


@dataclass(frozen=True)
class UntrainedSection:
    """The baseline of probes on the same architecture with random weights."""

    layer_scores: list[float] | None = None
    peak_margin: ScoreWithInterval | None = None  # The trained model's peak minus the untrained model's peak.
    findings: Sequence[Finding] = ()


def analyze_probes(probes: ScoredProbes, outputs: ModelOutputs, data: PreparedData, config: Config) -> ProbeSection:
    """Compare the probes with the control and the baselines, and run the diagnostics."""
    evaluation = probes.evaluation
    layers = compute_layer_results(evaluation, probes.variation_rates, data)
    texts = outputs.visible_texts
    if texts is None and data.rows.texts is not None and not data.rows.by_word:
        texts = VisibleTexts(data.rows.texts)
    baselines, peak, length_score = score_baselines(evaluation, data, texts, outputs.zero_shot_logits)
    near_duplicates = score_without_near_duplicates(evaluation, data, config)
    return ProbeSection(
        layers=layers,
        baselines=baselines,
        peak=peak,
        near_duplicates=near_duplicates,
        learning_curve=compute_learning_curve(evaluation, data.splits),
        findings=[
            *findings.check_peak_significance(evaluation, peak, baselines),
            *check_responses(data.rows),
            *findings.check_length_confound(length_score, peak, evaluation.curve.chance),
            *findings.check_layer_subset(evaluation.curve, probes.depth_metrics.concept_depth, config.layers),
            *findings.check_depth_precision(evaluation, data.rows, probes.depth_metrics.concept_depth),
            *findings.check_data_quality(data, near_duplicates, peak, outputs.activations.truncated_count),
            *findings.check_question_truncation(outputs.zero_shot_logits),
            *findings.check_probe_fit(evaluation, layers, config.probe),
            *findings.check_pooling_direction(evaluation.fitted.probes.probe, data.rows),
            *_check_transfer_lengths(evaluation, outputs, data),
        ],
    )


def _check_transfer_lengths(evaluation: Evaluation, outputs: ModelOutputs, data: PreparedData) -> Iterator[Finding]:
    for transfer, source in zip(data.transfers, outputs.transfer_activations):
        if isinstance(source, TokenActivations):
            token_counts = source.segments.token_counts.tolist()
            yield from check_input_lengths(evaluation.fitted.probes.probe, token_counts, f"rows of {transfer.name}")


def analyze_transfer(evaluation: Evaluation, data: PreparedData, config: Config) -> TransferSection:
    """Score the stored probes on each transfer set."""
    results, has_groups = score_transfer(evaluation, data, config), data.rows.group_names is not None
    transfer_findings = [
        finding
        for transfer, result in zip(data.transfers, results)
        for finding in findings.check_transfer_set(transfer, result.auc, result.spearman, has_groups)
    ]
    return TransferSection(results, transfer_findings)


def analyze_causal_effects(
    extractor: ActivationExtractor | None,
    evaluation: Evaluation,
    outputs: ModelOutputs,
    data: PreparedData,
    config: Config,
) -> CausalSection:
    """Compute the causal curve if `causal=true`."""
    if not (config.causal and extractor and outputs.zero_shot_logits):
        return CausalSection()
    start_time = time.perf_counter()
    result = compute_causal_curve(extractor, data, outputs.zero_shot_logits, evaluation, config)
    seconds = time.perf_counter() - start_time
    if isinstance(result, CausalResult):
        return CausalSection(result, list(findings.check_edited_layers(evaluation.curve)), seconds)
    return CausalSection(findings=[result], seconds=seconds)


def analyze_untrained_model(
    extractor: ActivationExtractor | None,
    evaluation: Evaluation,
    outputs: ModelOutputs,
    data: PreparedData,
    config: Config,
) -> UntrainedSection:
    """Fit probes to a model with random weights if `baselines.untrained=true`, with the same splits and resamples.

    The untrained model evicts the trained model from memory, so this analysis must run last.
    """
    if not (config.baselines.untrained and extractor):
        return UntrainedSection()
    activations, metric = extract_untrained_activations(extractor, data, config), evaluation.metric_name
    data = replace(data, splits=[split.without_prefix_masks() for split in data.splits])
    scoring_callback = LayerScoringCallback(metric, outputs.model_info.layers, config)
    run_trainer(ProbeTrainingModule(data, activations, [], metric, config.probe), outputs.device, [scoring_callback])
    untrained_curve = scoring_callback.evaluation.curve
    peak_margin = (evaluation.curve.peak - untrained_curve.peak).to_score()
    return UntrainedSection(
        layer_scores=untrained_curve.scores.value.tolist(),
        peak_margin=peak_margin,
        findings=list(findings.check_baseline_margin("untrained", untrained_curve.peak.value.item(), peak_margin)),
    )
