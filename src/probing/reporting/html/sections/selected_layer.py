"""The part of a run's page that follows the selected layer: the PCA, the confusion matrix and the list of errors."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from probing.reporting.figures.charts import HeatMap, ReportFigure, ScatterChart
from probing.reporting.text.class_names import get_class_names
from probing.runs.record import Run

_MAX_CONFUSION_CLASSES = 20  # With more, the least frequent classes are merged.
_MERGED_CLASS_NAME = "(other classes)"
_TEXT_BUDGET = 1_500_000  # The characters of all listed texts. Longer texts are truncated to bound the page's size.
_MIN_TEXT_LENGTH = 300  # No text is truncated to fewer characters, even if that exceeds the budget.
_TEXT_COLUMNS = ("word", "span", "text", "response")


class ErrorList(NamedTuple):
    """The data of errors.js, for the test rows that are misclassified in any layer, or for all rows of a regression."""

    columns: dict[str, object]
    outcomes: bytes  # [layers, rows]: predicted class indices as int16, or residuals as float32.


def build_layer_figures(run: Run) -> list[ReportFigure]:
    return [_build_pca_figure(run), (_build_confusion_figure if run.dataset.classes else _build_prediction_figure)(run)]


def build_error_list(run: Run) -> ErrorList:
    order = run.arrays.rows.argsort(kind="stable")  # `run.predictions` is sorted by row, and the arrays are not.
    table, targets, decisions = run.predictions, run.arrays.targets[order], run.arrays.decisions[:, order]
    classes, confidences = run.dataset.classes, None
    if classes:
        has_error = (decisions != targets).any(0)
        table, targets, outcomes = table[has_error], targets[has_error], decisions[:, has_error].astype("<i2")
        confidences = table["probability"]
        if len(classes) == 2:  # The column holds the probability of the positive class, not of the predicted class.
            confidences = confidences.where(table["prediction"] == classes[1], 1 - confidences)
    else:
        outcomes = (targets - decisions).astype("<f4")
    columns = {
        "classes": get_class_names(run),
        "testCount": len(run.predictions),
        "rows": table["row"].tolist(),
        "targets": targets.tolist(),
        "confidences": None if confidences is None else confidences.round(6).tolist(),
        "confidenceLayers": table["layer"].tolist(),  # Probabilities are stored for one layer of each row.
        "texts": {name.capitalize(): _encode_texts(table[name]) for name in _TEXT_COLUMNS if name in table},
    }
    return ErrorList(columns, outcomes.tobytes())


def _encode_texts(texts: pd.Series) -> dict[str, list]:
    """Return the distinct texts and each row's index among them, because the words of a sentence share its text."""
    indices, values = pd.factorize(texts.fillna("").astype(str))
    if values.str.len().to_numpy().sum() > _TEXT_BUDGET:
        max_length = max(_MIN_TEXT_LENGTH, _TEXT_BUDGET // len(values))
        values = values.where(values.str.len() <= max_length, values.str[:max_length] + "…")
    return {"indices": indices.tolist(), "values": values.tolist()}


def _build_pca_figure(run: Run) -> ReportFigure:
    arrays, names = run.arrays, get_class_names(run)
    categories = arrays.plotted_targets
    if not names:
        edges = np.unique(np.quantile(arrays.plotted_targets, np.linspace(0, 1, 6)))
        categories = np.digitize(arrays.plotted_targets, edges[1:-1])
        bounds = _format_distinctly(edges)
        names = [f"{start} to {end}" for start, end in zip(bounds, bounds[1:] or bounds)]
    components = np.pad(arrays.plane, [(0, 0), (0, 0), (0, 2 - arrays.plane.shape[2])])  # [layers, rows, 2]
    first, second = _round_to_range(components).reshape(-1, 2).T
    table = _build_row_index(run, arrays.plotted_rows)
    chart = ScatterChart(
        table=table.assign(series=np.tile(np.array(names)[categories], len(run.layers)), first=first, second=second),
        title="PCA",
        x="first",
        y="second",
        x_title="First principal component",
        y_title="Second component",
        details=["row"],
        layer=run.best_layer,
        styles={name: index for index, name in enumerate(names)},
        is_ordinal=not run.dataset.classes,
        exports_all_layers=True,
    )
    coloring = "label" if run.dataset.classes else "target quintile"
    return ReportFigure("pca", f"{_describe_sample(run, len(categories))}, colored by {coloring}.", [chart])


def _build_confusion_figure(run: Run) -> ReportFigure:
    names, targets, decisions = get_class_names(run), run.arrays.targets.astype(int), run.arrays.decisions
    if len(names) > _MAX_CONFUSION_CLASSES:
        kept = np.sort(np.argsort(-np.bincount(targets, minlength=len(names)))[: _MAX_CONFUSION_CLASSES - 1])
        new_indices = np.full(len(names), len(kept))
        new_indices[kept] = np.arange(len(kept))
        names = [*(names[index] for index in kept), _MERGED_CLASS_NAME]
        targets, decisions = new_indices[targets], new_indices[decisions]
    counts = [np.bincount(targets * len(names) + row, minlength=len(names) ** 2) for row in decisions]
    index = pd.MultiIndex.from_product([run.probes.layers, names, names], names=["layer", "label", "prediction"])
    table = index.to_frame(index=False).assign(rows=np.concatenate(counts))
    table["fraction"] = (table["rows"] / table.groupby(["layer", "label"])["rows"].transform("sum")).round(4)
    chart = HeatMap(
        table=table,
        title="Confusion matrix",
        x="prediction",
        y="label",
        x_title="Prediction",
        y_title="Label",
        value="fraction",
        value_title="Fraction of the label's rows",
        value_format=".1%",
        limits=(0, 1),
        scheme="Blues",
        text="rows",
        details=["rows"],
        layer=run.best_layer,
    )
    return ReportFigure("confusion", "Counts of test rows.", [chart])


def _build_prediction_figure(run: Run) -> ReportFigure:
    arrays = run.arrays
    indices = np.flatnonzero(np.isin(arrays.rows, arrays.plotted_rows))
    table = _build_row_index(run, arrays.rows[indices]).assign(
        target=np.tile(arrays.targets[indices], len(run.layers)),
        prediction=_round_to_range(arrays.decisions[:, indices]).ravel(),
    )
    chart = ScatterChart(
        table=table,
        title="Predictions",
        x="target",
        y="prediction",
        x_title="Target",
        y_title="Prediction",
        value_format=".6g",
        details=["row"],
        layer=run.best_layer,
    )
    return ReportFigure("predictions", f"{_describe_sample(run, len(indices))}.", [chart])


def _build_row_index(run: Run, rows: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame({"layer": np.repeat(run.probes.layers, len(rows)), "row": np.tile(rows, len(run.layers))})


def _describe_sample(run: Run, row_count: int) -> str:
    return "Test rows" if row_count == len(run.predictions) else f"A sample of {row_count:,} test rows"


def _format_distinctly(values: np.ndarray) -> list[str]:
    """Format the distinct `values` with the fewest significant digits, at least three, that keep them distinct."""
    for digit_count in range(3, 18):
        texts = [np.format_float_positional(value, digit_count, fractional=False, trim="-") for value in values]
        if len(set(texts)) == len(values):
            break
    return texts


def _round_to_range(values: np.ndarray) -> np.ndarray:
    """Round each layer of `values` [layers, ...] to at most a ten-thousandth of its range, to keep the page small."""
    return np.stack([layer.round(4 - int(np.log10(np.ptp(layer) or 1) // 1)) for layer in values.astype(float)])
