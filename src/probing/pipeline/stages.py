"""The stages of a run in order, shared by the command line and the Python API.

The stages are load, validate, tokenize, generate, group, split, extract, fit, analyze and save. The first two
(`load_examples`, `validate_data`) and the run identity precede `run_pipeline`, so that they need not import Lightning.
`save_run` follows it, because the Python API saves only on request.
"""

import platform
import time
from dataclasses import replace
from importlib.metadata import version

from probing.analysis.metrics import choose_metric
from probing.analysis.subgroups import score_subgroups
from probing.config.schema import Config
from probing.data.preparation import PreparedData, ValidatedData, prepare_data
from probing.extraction.extractor import ActivationExtractor
from probing.pipeline.covariates import analyze_covariates
from probing.pipeline.erasure import analyze_erasure
from probing.pipeline.extraction import ModelOutputs, extract_model_outputs
from probing.pipeline.fitting import ScoredProbes, fit_and_score
from probing.pipeline.precomputed import PrecomputedActivations
from probing.pipeline.responses import add_responses
from probing.pipeline.sections import analyze_causal_effects, analyze_probes, analyze_transfer, analyze_untrained_model
from probing.pipeline.units import analyze_units, check_site_supported
from probing.probes.estimators.registry import get_estimator_class
from probing.runs.record import DatasetInfo, Run, TestSetArrays, Timings
from probing.runs.response_table import build_response_table

_RECORDED_PACKAGES = ("concept-depth", "torch", "transformers", "lightning", "scikit-learn")


def run_pipeline(
    source: ActivationExtractor | PrecomputedActivations,
    validated_data: ValidatedData,
    config: Config,
    identity: str,
    start_time: float,
) -> Run:
    """Tokenize, group, split, extract, fit and analyze, and assemble the results into a `Run`.

    `start_time` is the `time.perf_counter` value from which `seconds.total` is measured.
    """
    if isinstance(source, ActivationExtractor):
        validated_data = add_responses(source, validated_data, config)
    rows = validated_data.rows
    # These settings are validated here, before any weights are loaded, because their registries import torch.
    get_estimator_class(config.probe.kind)
    check_site_supported(config, is_precomputed=isinstance(source, PrecomputedActivations))
    metric = choose_metric(config.metric, rows.targets, bool(rows.classes), config.protocol)
    data = prepare_data(rows, config, validated_data.transfer_sources, key_source=source)

    if isinstance(source, PrecomputedActivations):
        extractor, outputs = None, source.select_outputs(data, config)
    else:
        extractor, outputs = source, extract_model_outputs(source, data, config)
        outputs = replace(outputs, load_seconds=validated_data.load_seconds + outputs.load_seconds)

    probes = fit_and_score(outputs, data, metric, config)
    return analyze_run(extractor, probes, outputs, data, config, identity, start_time, validated_data.generate_seconds)


def analyze_run(
    extractor: ActivationExtractor | None,
    probes: ScoredProbes,
    outputs: ModelOutputs,
    data: PreparedData,
    config: Config,
    identity: str,
    start_time: float,
    generate_seconds: float = 0.0,
) -> Run:
    """Run the analysis stage on the fitted `probes`, and assemble its sections into a `Run`."""
    evaluation = probes.evaluation
    probe_section = analyze_probes(probes, outputs, data, config)
    units = analyze_units(evaluation, outputs, data, config)
    transfer = analyze_transfer(evaluation, data, config)
    covariates = analyze_covariates(evaluation, outputs, data, config)
    causal = analyze_causal_effects(extractor, evaluation, outputs, data, config)
    erasure = analyze_erasure(extractor, evaluation, outputs, data, config)
    untrained = analyze_untrained_model(extractor, evaluation, outputs, data, config)

    return Run(
        identity=identity,
        config=config,
        versions={"python": platform.python_version(), **{name: version(name) for name in _RECORDED_PACKAGES}},
        model=outputs.model_info,
        cache_hit=outputs.activations.cache_hit,
        dataset=DatasetInfo.from_data(str(config.dataset.name), data, outputs.activations.truncated_count),
        metric=evaluation.metric_name,
        scale=data.scale,
        chance=evaluation.curve.chance,
        best_layer=evaluation.best_layer,
        # The stored format nests the untrained section's values in `peak` and `baselines`.
        peak=replace(probe_section.peak, lead_over_untrained=untrained.peak_margin),
        baselines=replace(probe_section.baselines, untrained=untrained.layer_scores),
        points=probes.depth_metrics,
        layers=covariates.add_to_layers(probe_section.layers),
        transfer=transfer.results,
        near_copies=probe_section.near_duplicates,
        learning_curve=probe_section.learning_curve,
        causal=causal.result,
        erasure=erasure.result,
        heads=units.heads,
        neurons=units.neurons,
        findings=[
            *units.findings,
            *untrained.findings,
            *causal.findings,
            *erasure.findings,
            *probe_section.findings,
            *covariates.findings,
            *transfer.findings,
        ],
        spec=outputs.spec,
        probes=evaluation.fitted.probes,
        eraser=erasure.eraser,
        predictions=evaluation.build_prediction_table(data, config),
        subgroups=score_subgroups(evaluation, config),
        responses=build_response_table(data.rows),
        curve=evaluation.curve,
        arrays=TestSetArrays.from_evaluation(evaluation, data),
        seconds=Timings(
            load_model=outputs.load_seconds,
            generate=generate_seconds,
            extract=outputs.extract_seconds + outputs.deferred_seconds,
            fit=probes.fit_seconds - outputs.deferred_seconds,
            causal=causal.seconds,
            erasure=erasure.seconds,
            total=time.perf_counter() - start_time,
        ),
    )
