"""The part of the analysis stage for the sites that consist of units: attention heads and MLP neurons."""

from collections.abc import Sequence
from dataclasses import dataclass

from probing.analysis.diagnostics.findings import Finding, format_layer_ranges
from probing.analysis.evaluation import Evaluation
from probing.analysis.units import HeadScores, NeuronWeight, find_top_neurons
from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.extraction.storage.activations import Activations
from probing.models.projections import HEAD_SITE, NEURON_SITE, PROJECTION_SITES
from probing.pipeline.extraction import ModelOutputs
from probing.probes.estimators.registry import get_estimator_class
from probing.runtime.errors import ProbingError


@dataclass(frozen=True)
class UnitSection:
    """The scores of the heads or the weights of the neurons, and a finding for the layers that lack the site."""

    heads: HeadScores | None = None
    neurons: list[NeuronWeight] | None = None
    findings: Sequence[Finding] = ()


def check_site_supported(config: Config, is_precomputed: bool) -> None:
    """Raise `ProbingError` if `site=attention_heads` is set for activations or probes that cannot be split by head."""
    if config.site != HEAD_SITE:
        return
    if is_precomputed:
        raise ProbingError(f"site={HEAD_SITE} reads the head sizes from the model. Use probing.probe, not fit_probes.")
    if get_estimator_class(config.probe.kind).probe_class.input_weight_name is None:
        raise ProbingError(
            f"site={HEAD_SITE} does not support probe.kind={config.probe.kind}, whose probe class sets no "
            "`input_weight_name`. Use probe.kind=logistic."
        )


def analyze_units(evaluation: Evaluation, outputs: ModelOutputs, data: PreparedData, config: Config) -> UnitSection:
    """Score each head if `site=attention_heads`, and list the neurons with the largest weights if `site=mlp_hidden`."""
    if config.site not in PROJECTION_SITES:
        return UnitSection()
    curve, findings = evaluation.curve, []
    skipped_layers = [layer for layer in range(curve.layer_count) if layer not in curve.layers]
    if skipped_layers and not config.layers:
        text = (
            f"site={config.site} does not exist in {format_layer_ranges(skipped_layers)}, where the model has "
            f"{PROJECTION_SITES[config.site]}. The scores and the concept depth describe only the other layers."
        )
        findings.append(Finding("layers_without_site", text))
    if config.site == NEURON_SITE:
        if not isinstance(outputs.activations, Activations):  # A token-pooled run does not keep its activations.
            return UnitSection(findings=findings)
        neurons = find_top_neurons(evaluation, outputs.activations, data.splits[-1].train)
        return UnitSection(neurons=neurons, findings=findings)
    head_fit, head_shapes = evaluation.fitted.heads, outputs.activations.head_shapes
    assert head_fit and head_shapes
    return UnitSection(heads=HeadScores.from_fit(head_fit, head_shapes, evaluation), findings=findings)
