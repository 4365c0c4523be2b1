"""Per-layer results: all metrics, the control probe's scores and the learning curve."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from probing.analysis.bootstrap import Interval
from probing.analysis.evaluation import Evaluation
from probing.analysis.metrics import get_task_metrics
from probing.data.preparation import PreparedData
from probing.data.splitting.splits import Split

ADJUSTED_SCORE = "adjusted_score"  # The key in `LayerResult.scores` of the main score with the covariates erased.


@dataclass(frozen=True)
class LayerResult:
    """The results for one layer. The dicts are keyed by metric name, and undefined values are NaN."""

    layer: int
    depth: float  # `layer` divided by the model's layer count.
    scores: dict[str, float]
    intervals: dict[str, Interval]  # Only for metrics that have a weighted form.
    controls: dict[str, float]  # The control probe's scores in the task's first metric and in the main metric.
    selectivity: float
    variation_rate: float
    C: float
    objective: float
    converged: bool
    description_length: float = math.nan  # The code length of the training labels, in bits.
    compression: float = math.nan  # The code length of an intercept-only model, divided by `description_length`.
    best_head: int | None = None  # The head that the layer's probe reads, for site=attention_heads.


@dataclass(frozen=True)
class LearningCurve:
    """The main score on the test rows as a function of the training set size."""

    rows: list[int]  # The training set sizes.
    scores: list[list[float]]  # [layers, sizes]


def compute_layer_results(
    evaluation: Evaluation, variation_rates: Tensor | None, data: PreparedData
) -> list[LayerResult]:
    """Compute every metric of the task for each probed layer."""
    curve, fitted, predictions = evaluation.curve, evaluation.fitted, evaluation.predictions
    main_name, metrics = evaluation.metric_name, get_task_metrics(bool(evaluation.test.classes))
    scores, intervals = {}, {}
    for name, metric in metrics.items():
        if name != main_name and not metric.has_enough(predictions.targets, predictions.logits.shape[-1]):
            scores[name] = torch.full((len(curve.layers),), torch.nan)
            intervals[name] = scores[name][:, None].expand(-1, 2)
        elif metric.weighted is None:
            scores[name] = predictions.compute_scores(metric)
        elif name == main_name:
            scores[name], intervals[name] = curve.scores.value, curve.scores.compute_interval()
        else:
            scores[name], intervals[name] = predictions.compute_scores_with_intervals(metric, evaluation.bootstrap)
    control_scores = {
        name: evaluation.control_predictions.compute_scores(metrics[name]) for name in (next(iter(metrics)), main_name)
    }

    prior_code_bits = _compute_prior_code_bits(data.rows.targets, data.splits[-1], len(data.rows.classes))

    return [
        LayerResult(
            layer=layer,
            depth=layer / curve.layer_count,
            scores={name: float(values[index]) for name, values in scores.items()},
            intervals={name: Interval(*bounds[index].tolist()) for name, bounds in intervals.items()},
            controls={name: float(values[index]) for name, values in control_scores.items()},
            selectivity=float(scores[main_name][index] - control_scores[main_name][index]),
            variation_rate=math.nan if variation_rates is None else float(variation_rates[index]),
            C=float(fitted.C[index, -1]),
            objective=float(fitted.objective[index, -1]),
            converged=bool(fitted.converged[index].all()),
            description_length=float(fitted.code_bits[index]),
            compression=float(prior_code_bits / fitted.code_bits[index]),
            best_head=int(fitted.heads.best_heads[index]) if fitted.heads else None,
        )
        for index, layer in enumerate(curve.layers)
    ]


def _compute_prior_code_bits(targets: np.ndarray, split: Split, class_count: int) -> float:
    """Return the online code length of the training labels under an intercept-only model, or NaN without `probe.mdl`.

    The first block has a uniform code, and each later block uses the class fractions of all earlier blocks.
    """
    if not len(split.prefix_masks):
        return math.nan
    train_targets = targets[split.train]
    bits = split.prefix_masks[0].sum() * math.log2(class_count)
    for mask, next_mask in pairwise([*split.prefix_masks, np.ones(len(train_targets), bool)]):
        class_fractions = np.bincount(train_targets[mask], minlength=class_count) / mask.sum()
        bits -= np.log2(class_fractions[train_targets[next_mask & ~mask]]).sum()
    return float(bits)


def compute_learning_curve(evaluation: Evaluation, splits: Sequence[Split]) -> LearningCurve | None:
    """Score the probes that were fitted on prefixes of the training rows, or return None if there are none."""
    prefix_logits = evaluation.fitted.prefix_logits
    if not prefix_logits.shape[1]:
        return None
    prefix_scores = [
        evaluation.predictions.with_logits(logits).compute_scores(evaluation.metric)
        for logits in prefix_logits.unbind(1)
    ]
    scores = torch.stack([*prefix_scores, evaluation.curve.scores.value], 1)
    train_sizes = [[*split.prefix_masks.sum(1), len(split.train)] for split in splits if len(split.test)]
    return LearningCurve(np.mean(train_sizes, axis=0).round().astype(int).tolist(), scores.tolist())
