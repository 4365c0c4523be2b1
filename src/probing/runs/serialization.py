"""Conversion between a `Run` and the JSON and arrays of its files."""

import math
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import TypeAdapter

from probing.analysis.bootstrap import BootstrapDistribution
from probing.analysis.depth.curve import Curve
from probing.analysis.layers import ADJUSTED_SCORE, LayerResult
from probing.data.scale import TargetScale
from probing.probes.decoding import LabelDecoder
from probing.probes.directions import Directions
from probing.probes.estimators.registry import get_probe_class
from probing.probes.leace import Eraser
from probing.probes.results import LayerProbes
from probing.runs.record import Run, RunSummary, TestSetArrays
from probing.runs.stored import FORMAT_VERSION, Json, StoredRun

_SUMMARY_ADAPTER = TypeAdapter(RunSummary)
_ERASER_TENSORS = {"eraser_basis": "basis", "eraser_dual_basis": "dual_basis", "eraser_mean": "mean"}
# The tensors of probes.safetensors that are not part of the probe's `state_dict`.
_RESERVED_TENSOR_NAMES = {
    "mean_difference",
    "mean",
    "held_out_negatives",
    "rank_targets",
    "rank_scores",
    *_ERASER_TENSORS,
}
# The layers of a regression run have these keys too, with null values.
_CLASSIFICATION_KEYS = (
    "accuracy",
    "accuracy_interval",
    "f1",
    "auc",
    "control_accuracy",
    "recall_at_1pct_fpr",
    "calibration_error",
)
_MODEL_METADATA_KEYS = (
    "revision",
    "adapter",
    "adapter_revision",
    "fingerprint",
    "fingerprint_parts",
    "precision",
    "precision_setting",
)


def serialize_run(run: Run) -> StoredRun:
    """Convert `run` to the content of its files."""
    arrays = dict(vars(run.arrays))
    arrays.update(resampled_scores=run.curve.scores.resamples.numpy(), resampled_peak=run.curve.peak.resamples.numpy())
    return StoredRun(
        serialize_summary(run),
        build_probe_metadata(run),
        serialize_probes(run.probes) | _serialize_eraser(run.eraser),
        arrays,
        run.predictions,
        responses=run.responses,
        subgroups=run.subgroups,
    )


def deserialize_run(stored: StoredRun) -> Run:
    """Rebuild a run from its files. A missing or mistyped entry raises KeyError, TypeError or ValueError."""
    summary, arrays = _parse_summary(stored.results), stored.arrays
    layers = [layer.layer for layer in summary.layers]
    scores = BootstrapDistribution(
        torch.tensor(summary.get_scores(summary.metric)), torch.tensor(arrays["resampled_scores"])
    )
    peak = BootstrapDistribution(
        torch.tensor(summary.peak.value, dtype=torch.float64), torch.tensor(arrays["resampled_peak"])
    )
    return Run(
        **vars(summary),
        spec=stored.parse_spec(),
        probes=parse_probes(stored.metadata, stored.probe_arrays),
        eraser=_parse_eraser(stored.probe_arrays) if summary.erasure else None,
        predictions=stored.predictions,
        responses=stored.responses,
        subgroups=stored.subgroups,
        curve=Curve(scores, peak, summary.chance, layers, summary.model.layers),
        arrays=TestSetArrays(**{field.name: arrays[field.name] for field in fields(TestSetArrays)}),
    )


def serialize_summary(summary: RunSummary) -> Json:
    """Return the content of results.json, with null in place of non-finite numbers."""
    content = {"format_version": FORMAT_VERSION, **_SUMMARY_ADAPTER.dump_python(summary)}
    content["positive_class"] = summary.positive_class
    content["layers"] = [_serialize_layer(layer) for layer in summary.layers]
    return dict(_replace_nan_with_none(content))


def build_probe_metadata(run: Run) -> Json:
    """Return the model, extraction settings and classes of the probes, which make their file self-contained."""
    model, fractions = asdict(run.model), run.probes.decoder.class_fractions
    return {
        "format_version": FORMAT_VERSION,
        "original_format_version": run.original_format_version,
        "model": run.model.name,
        **{name: model[name] for name in _MODEL_METADATA_KEYS},
        **asdict(run.spec),
        "classes": run.dataset.classes,
        "class_shares": list(fractions) if fractions else None,
        "scale": run.scale,
        "kind": run.config.probe.kind,
        "pooling": run.config.probe.pooling if run.spec.is_token_pooled else None,
        "layers": run.probes.layers,
        "best_layer": run.best_layer,
    }


def build_layer_table(summary: RunSummary) -> pd.DataFrame:
    """Return the content of layers.csv: each layer's scores with two columns per interval, and the effect curves."""
    records = [_replace_nan_with_none(_serialize_layer(layer)) for layer in summary.layers]
    table = pd.DataFrame(records).dropna(axis=1, how="all")
    columns = {}
    for name, column in table.items():
        if name.endswith("_interval"):
            metric = name.removesuffix("_interval")
            columns[f"{metric}_low"], columns[f"{metric}_high"] = summary.get_intervals(metric).T
        else:
            columns[name] = column
    if summary.baselines.untrained:
        columns["untrained"] = summary.baselines.untrained
    for position, effects in summary.causal.positions.items() if summary.causal else ():
        columns[f"direction_auc_{position}"], columns[f"effect_{position}"] = effects.auc, effects.effect
        for name, intervals in (
            (f"effect_{position}", effects.effect_interval),
            (f"null_{position}", effects.null_band),
        ):
            columns[f"{name}_low"], columns[f"{name}_high"] = zip(*intervals)
    if erasure := summary.erasure:
        columns["loss_increase"] = erasure.loss_increase
        columns["loss_increase_low"], columns["loss_increase_high"] = zip(*erasure.loss_increase_interval)
        columns["control_band_low"], columns["control_band_high"] = zip(*erasure.control_band)
    return pd.DataFrame(columns)


def _serialize_layer(layer: LayerResult) -> Json:
    content: Json = {"layer": layer.layer, "depth": layer.depth}
    for metric, score in layer.scores.items():
        content[metric] = score
        if metric in layer.intervals:
            content[f"{metric}_interval"] = layer.intervals[metric]
    for metric, score in layer.controls.items():
        content[f"control_{metric}"] = score
    content["selectivity"] = layer.selectivity
    for name in (*_CLASSIFICATION_KEYS, ADJUSTED_SCORE):
        content.setdefault(name, None)
    content.update(description_length=layer.description_length, compression=layer.compression)
    content.update(variation_rate=layer.variation_rate, C=layer.C, objective=layer.objective, converged=layer.converged)
    content["best_head"] = layer.best_head
    return content


def _parse_summary(content: Json) -> RunSummary:
    has_classes = bool(content["dataset"]["classes"])
    parsed = dict(content, layers=[_parse_layer(layer, has_classes) for layer in content["layers"]])
    for name in ("peak", "transfer", "near_copies", "layers", "causal", "learning_curve", "baselines"):
        parsed[name] = _replace_none_with_nan(parsed[name])
    parsed["erasure"] = _replace_none_with_nan(content.get("erasure"))  # Formats 1 and 2 lack this key.
    parsed["heads"] = _replace_none_with_nan(parsed.get("heads"))
    return _SUMMARY_ADAPTER.validate_python(parsed)


def _parse_layer(content: Json, has_classes: bool) -> Json:
    parsed: Json = {"scores": {}, "intervals": {}, "controls": {}}
    field_names = [field.name for field in fields(LayerResult)]
    for name, value in content.items():
        if (name in _CLASSIFICATION_KEYS and not has_classes) or (
            name == ADJUSTED_SCORE and f"{name}_interval" not in content
        ):
            continue
        number = math.nan if value is None else value
        if name == "best_head":
            parsed[name] = value
        elif name in field_names:
            parsed[name] = number
        elif name.endswith("_interval"):
            parsed["intervals"][name.removesuffix("_interval")] = value
        elif name.startswith("control_"):
            parsed["controls"][name.removeprefix("control_")] = number
        else:
            parsed["scores"][name] = number
    return parsed


def serialize_probes(probes: LayerProbes) -> dict[str, np.ndarray]:
    """Return the tensors of probes.safetensors."""
    arrays = {name: tensor.numpy() for name, tensor in probes.probe.state_dict().items()}
    if conflicts := sorted(arrays.keys() & _RESERVED_TENSOR_NAMES):
        raise ValueError(
            f"{type(probes.probe).__name__}.state_dict() uses the tensor names {conflicts}, which are reserved in "
            "probes.safetensors. Rename these fields."
        )
    if probes.directions:
        arrays.update(mean_difference=probes.directions.difference.numpy(), mean=probes.directions.mean.numpy())
    if probes.held_out_negatives is not None:
        arrays["held_out_negatives"] = probes.held_out_negatives.numpy()
    scale = probes.decoder.scale
    if scale.kind == "rank":
        arrays.update(rank_targets=scale.targets, rank_scores=scale.scores)
    return arrays


def parse_probes(metadata: Json, arrays: dict[str, np.ndarray]) -> LayerProbes:
    """Rebuild the probes from the metadata and tensors of probes.safetensors."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    state_dict = {name: tensor for name, tensor in tensors.items() if name not in _RESERVED_TENSOR_NAMES}
    probe = get_probe_class(metadata["kind"], metadata.get("pooling")).from_state_dict(state_dict)
    scale = TargetScale(metadata["scale"] or "linear")
    if scale.kind == "rank":
        scale = TargetScale("rank", arrays["rank_targets"], arrays["rank_scores"])
    class_fractions = tuple(metadata["class_shares"]) if metadata["class_shares"] else None
    decoder = LabelDecoder(tuple(metadata["classes"]), class_fractions, scale)
    directions = Directions(tensors["mean_difference"], tensors["mean"]) if "mean" in tensors else None
    return LayerProbes(probe, metadata["layers"], decoder, directions, tensors.get("held_out_negatives"))


def _serialize_eraser(eraser: Eraser | None) -> dict[str, np.ndarray]:
    return {key: getattr(eraser, name).numpy() for key, name in _ERASER_TENSORS.items()} if eraser else {}


def _parse_eraser(arrays: dict[str, np.ndarray]) -> Eraser:
    return Eraser(**{name: torch.from_numpy(arrays[key]) for key, name in _ERASER_TENSORS.items()})


def _replace_nan_with_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_nan_with_none(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nan_with_none(child) for child in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _replace_none_with_nan(value: Any, is_number: bool = False) -> Any:
    """Replace None with NaN in lists and under the key `value`. Any other None is a missing section, and is kept."""
    if isinstance(value, dict):
        return {key: _replace_none_with_nan(child, key == "value") for key, child in value.items()}
    if isinstance(value, list):
        return [_replace_none_with_nan(child, is_number=True) for child in value]
    return math.nan if value is None and is_number else value
