"""Scores of a run's probes on datasets that they were not trained on."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from probing.analysis.bootstrap import Bootstrap, Interval, ScoreWithInterval
from probing.analysis.evaluation import Evaluation
from probing.analysis.metrics import get_task_metrics
from probing.analysis.predictions import Predictions
from probing.config.schema import Config
from probing.data.examples import LabelledExamples
from probing.data.preparation import PreparedData
from probing.probes.decoding import LabelDecoder


@dataclass(frozen=True)
class ScoresByLayer:
    """One metric's value and confidence interval at each layer, and at the run's best layer."""

    at_best_layer: ScoreWithInterval
    scores: list[float]
    intervals: list[Interval]


@dataclass(frozen=True)
class TransferResult(ScoresByLayer):
    """The main metric on a transfer set, and a ranking metric (AUC or Spearman) that reveals an inverted probe."""

    dataset: str
    rows: int  # The number of scored rows.
    rows_left_out: int  # The number of rows excluded because they overlap with the training rows.
    chance: float
    auc: ScoresByLayer | None
    spearman: ScoresByLayer | None


def score_rows(
    logits: Tensor,
    examples: LabelledExamples,
    metric_names: Iterable[str],
    decoder: LabelDecoder,
    best_index: int,
    config: Config,
) -> dict[str, ScoresByLayer]:
    """Compute each named metric from `logits` [layers, rows, outputs], with a bootstrap over `examples.groups`."""
    predictions = Predictions.from_splits(logits, [decoder], [examples.targets])
    bootstrap, metric_scores = Bootstrap(examples.groups, config.resamples, config.seed), {}
    for name in metric_names:
        metric = get_task_metrics(bool(examples.classes))[name]
        scores, bounds = predictions.compute_scores_with_intervals(metric, bootstrap)
        intervals = [Interval(*layer_bounds) for layer_bounds in bounds.tolist()]
        best_score = ScoreWithInterval(scores[best_index].item(), intervals[best_index])
        metric_scores[name] = ScoresByLayer(best_score, scores.tolist(), intervals)
    return metric_scores


def score_transfer(evaluation: Evaluation, data: PreparedData, config: Config) -> list[TransferResult]:
    """Score the saved probes on each of `data.transfers`."""
    decoder, results = evaluation.fitted.probes.decoder, []
    metric_names = dict.fromkeys([evaluation.metric_name, "auc" if data.rows.classes else "spearman"])
    for transfer_set, logits in zip(data.transfers, evaluation.fitted.transfer_logits):
        examples = transfer_set.rows
        predictions = Predictions.from_splits(logits, [decoder], [examples.targets])
        metric_scores = score_rows(logits, examples, metric_names, decoder, evaluation.best_index, config)
        results.append(
            TransferResult(
                **vars(metric_scores[evaluation.metric_name]),
                dataset=transfer_set.name,
                rows=len(examples),
                rows_left_out=int(transfer_set.is_training_overlap.sum()),
                chance=predictions.compute_chance_level(evaluation.metric),
                auc=metric_scores.get("auc"),
                spearman=metric_scores.get("spearman"),
            )
        )
    return results
