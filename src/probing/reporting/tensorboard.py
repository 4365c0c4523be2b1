"""TensorBoard events for a run's curves, settings, figures and best-layer embedding."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from probing.config.settings import get_settings
from probing.runs.record import Run

_HPARAM_KEYS = (
    "model.id",
    "dataset.name",
    "noise.name",
    "precision",
    "seed",
    "protocol",
    "site",
    "position",
    "split",
    "metric",
)
_MISSING_DEPTH = -1.0


def render_event_files(run: Run, images: dict[str, bytes]) -> dict[str, bytes]:
    """Render the event files of `run` and its PNG `images`, indexed by path relative to the run directory."""
    with TemporaryDirectory() as temporary_directory:
        _write_events(run, images, Path(temporary_directory, "tensorboard"))
        paths = [path for path in Path(temporary_directory).rglob("*") if path.is_file()]
        return {path.relative_to(temporary_directory).as_posix(): path.read_bytes() for path in paths}


def _write_events(run: Run, images: dict[str, bytes], log_directory: Path) -> None:
    with SummaryWriter(str(log_directory), max_queue=10_000) as writer:
        for tag, step, value in _iter_scalars(run):
            if math.isfinite(value):
                writer.add_scalar(tag, value, step)
        _write_hparams(run, writer)

        for name, png in images.items():  # `add_image` would encode the PNG a second time.
            width, height = struct.unpack(">II", png[16:24])
            image = Summary.Image(width=width, height=height, colorspace=4, encoded_image_string=png)
            writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=f"figures/{name}", image=image)]), 0)

        plotted_predictions = run.predictions.drop_duplicates("row").set_index("row").loc[run.arrays.plotted_rows]
        if run.responses is not None:  # The samples of a prompt share its row, but not their labels.
            targets, classes = run.arrays.plotted_targets, run.dataset.classes
            plotted_predictions["label"] = np.array(classes)[targets] if classes else targets
        columns = ["label", *filter(None, [run.span_column]), "text"]
        rows = plotted_predictions[columns].to_numpy()
        metadata = [[" ".join(str(cell).split())[:200] for cell in row] for row in rows]
        components = np.array(run.arrays.best_components)
        writer.add_embedding(components, metadata, metadata_header=columns, tag=f"layer_{run.best_layer}")


def _iter_scalars(run: Run) -> Iterator[tuple[str, int, float]]:
    """Yield (tag, step, value). Each tag names its metric, because TensorBoard overlays all curves with one tag."""
    for layer in run.layers:
        for metric, score in layer.scores.items():
            yield f"by_layer/{metric}", layer.layer, score
        for metric, score in layer.controls.items():
            yield f"by_layer/control_{metric}", layer.layer, score
        yield f"by_layer/selectivity_{run.metric}", layer.layer, layer.selectivity
        yield "by_layer/compression", layer.layer, layer.compression
        yield "by_layer/variation_rate", layer.layer, layer.variation_rate
        # Relative depth aligns models with different layer counts. It is in percent, because steps are integers.
        yield f"by_depth_percent/{run.metric}", round(100 * layer.depth), layer.scores[run.metric]
    if run.heads:
        for head_layer, head, score in zip(run.heads.layer, run.heads.head, run.heads.scores[run.metric]):
            yield f"heads_{run.metric}/head_{head}", head_layer, score
    for layer, score in zip(run.layers, run.baselines.untrained or []):
        yield f"by_layer/untrained_{run.metric}", layer.layer, score
    for position, causal_curve in run.causal.positions.items() if run.causal else ():
        for layer, auc, effect, band in zip(run.layers, causal_curve.auc, causal_curve.effect, causal_curve.null_band):
            for name, value in {"direction_auc": auc, "effect": effect, "null_band_high": band.high}.items():
                yield f"causal/{name}_{position}", layer.layer, value
    if erasure := run.erasure:
        for layer, increase, band in zip(run.layers, erasure.loss_increase, erasure.control_band):
            yield f"erasure/loss_increase_{erasure.loss}", layer.layer, increase
            yield f"erasure/control_band_high_{erasure.loss}", layer.layer, band.high
    for result in run.transfer:
        curves = {"auc": result.auc, "spearman": result.spearman, run.metric: result}
        for metric, transfer_curve in curves.items():
            for layer, score in zip(run.layers, transfer_curve.scores if transfer_curve else []):
                yield f"transfer/{result.dataset}/{metric}", layer.layer, score


def _write_hparams(run: Run, writer: SummaryWriter) -> None:
    """Write the run's row of the HParams table.

    TensorBoard shows the first five hyperparameters, sorted by name, and then the first five metrics. Its plots omit
    each run that lacks a value in any of these columns, so all ten must always be defined.
    """
    settings = dict(get_settings(run.config), precision=run.model.precision or "unknown", metric=run.metric_title)
    concept_depth = run.points.concept_depth
    hyperparameters = {
        # Capitalized names sort first, so these two results are visible without scrolling.
        f"Concept depth ({_MISSING_DEPTH:g} if none)": concept_depth.depth if concept_depth else _MISSING_DEPTH,
        "Peak": run.peak.value,
        **{key: settings[key] for key in _HPARAM_KEYS},
    }
    estimates = {**run.points.to_dict(), "use_depth": run.use_depth}
    metrics = {  # TensorBoard applies any one run's column definitions to all runs, so the keys must be constant.
        "result/peak": run.peak.value,
        "result/peak_low": run.peak.interval.low,
        "result/peak_high": run.peak.interval.high,
        "result/chance": run.chance,
        "result/best_layer": run.best_layer,
        **{f"result/{name}": estimate.depth if estimate else None for name, estimate in estimates.items()},
        "result/loss_increase": run.erasure.peak.value if run.erasure else None,
    }
    assert writer.file_writer is not None
    for summary in hparams(hyperparameters, metrics):
        writer.file_writer.add_summary(summary)
    for tag, value in metrics.items():
        if value is not None:  # NaN cannot be sorted.
            writer.add_scalar(tag, value)
