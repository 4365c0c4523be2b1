"""The probes' test scores within each value of the columns of `dataset.subgroups`."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from probing.analysis.bootstrap import Bootstrap
from probing.analysis.evaluation import Evaluation
from probing.analysis.metrics import Metric, get_task_metrics
from probing.analysis.predictions import Predictions
from probing.config.schema import Config
from probing.data.parsing.metadata import MAX_CATEGORY_COUNT, MISSING_CATEGORY, MetadataColumn

SUBGROUP_KEY_COLUMNS = ["column", "value", "layer", "rows"]
_OTHER_CATEGORY = "(other)"
_BIN_COUNT = 4
_MIN_INTERVAL_GROUP_COUNT = 5  # With fewer groups, a percentile interval is far too narrow.


def score_subgroups(evaluation: Evaluation, config: Config) -> pd.DataFrame | None:
    """Return the content of subgroups.csv, with a row per subgroup and layer, or None if there are no subgroups."""
    test = evaluation.test
    tables = [
        _score_subgroup(evaluation, np.flatnonzero(mask), config).assign(column=column.name, value=value)
        for column in test.get_metadata("subgroups")
        for value, mask in _iter_subgroups(column, test.source_indices)
        if mask.any()
    ]
    if not tables:
        return None
    table = pd.concat(tables, ignore_index=True)
    return table[[*SUBGROUP_KEY_COLUMNS, *table.columns.drop(SUBGROUP_KEY_COLUMNS)]]


def _iter_subgroups(column: MetadataColumn, source_indices: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each subgroup's name, and its mask of the rows at `source_indices`.

    The subgroups are defined on all of the dataset's rows, so that they are the same for every seed.
    """
    values = column.values[source_indices]
    if column.categories:
        row_counts = np.bincount(column.values[column.values >= 0])
        frequent_indices = np.sort(np.argsort(-row_counts, kind="stable")[:MAX_CATEGORY_COUNT])
        yield from ((column.categories[index], values == index) for index in frequent_indices)
        yield _OTHER_CATEGORY, ~np.isin(values, frequent_indices)
        return
    minimum, *quantiles = np.nanquantile(column.values, np.linspace(0, 1, _BIN_COUNT + 1), method="inverted_cdf")
    upper_bounds = np.unique(quantiles)
    yield f"[{minimum:.10g}, {upper_bounds[0]:.10g}]", values <= upper_bounds[0]
    for low, high in pairwise(upper_bounds):
        yield f"({low:.10g}, {high:.10g}]", (low < values) & (values <= high)
    yield MISSING_CATEGORY, np.isnan(values)


def _score_subgroup(evaluation: Evaluation, indices: np.ndarray, config: Config) -> pd.DataFrame:
    """Return each layer's scores on the test rows at `indices`, with a bootstrap over the groups of those rows."""
    predictions, groups = evaluation.predictions.select_rows(indices), evaluation.test.groups[indices]
    bootstrap = None
    if len(np.unique(groups)) >= _MIN_INTERVAL_GROUP_COUNT:
        bootstrap = Bootstrap(groups, config.resamples, config.seed, evaluation.bootstrap.device)
    columns = {"layer": evaluation.curve.layers, "rows": len(indices)}
    columns["chance"] = predictions.compute_chance_level(evaluation.metric)
    has_distinct_targets = len(predictions.targets.unique()) > 1
    for name, metric in get_task_metrics(bool(evaluation.test.classes)).items():
        if metric.weighted is None or metric.deviation:
            continue
        estimates = torch.full((3, len(predictions.logits)), torch.nan, dtype=torch.float64)
        has_enough_rows = metric.has_enough(predictions.targets, predictions.logits.shape[-1])
        if (has_enough_rows or name == evaluation.metric_name) and (has_distinct_targets or metric.of_decisions):
            estimates = _estimate_score(predictions, metric, bootstrap)
        columns[name], columns[f"{name}_low"], columns[f"{name}_high"] = estimates.numpy()
    return pd.DataFrame(columns)


def _estimate_score(predictions: Predictions, metric: Metric, bootstrap: Bootstrap | None) -> Tensor:
    """Return the value of `metric` and the bounds of its interval, [3, layers]. The bounds need `bootstrap`."""
    scores = predictions.compute_batched_scores(metric)
    if bootstrap is None:
        return torch.stack([scores, *torch.full((2, len(scores)), torch.nan)])
    return torch.stack([scores, *predictions.resample_scores(metric, bootstrap, scores).compute_interval().T])
