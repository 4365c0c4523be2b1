"""Baselines for the probes: the majority class, the text, word identity, covariates and zero-shot answers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from probing.analysis.bootstrap import ScoreWithInterval
from probing.analysis.covariates import predict_from_covariates
from probing.analysis.evaluation import Evaluation
from probing.analysis.metrics import CLASSIFICATION, compute_majority_rate
from probing.analysis.predictions import Predictions
from probing.analysis.text_baselines import (
    VisibleTexts,
    predict_bag_of_words,
    predict_from_features,
    predict_from_length,
)
from probing.data.examples import LabelledExamples
from probing.data.preparation import PreparedData
from probing.data.responses import compute_log_probability_features
from probing.data.splitting.splits import Split

_SMOOTHING_WEIGHT = 1e-6  # The weight of the prior in `predict_word_identity`. A training row has weight 1.
_MIN_STD = 1e-6  # Below this, a feature varies only by rounding.


@dataclass(frozen=True)
class ZeroShotLogits:
    """The model's answer logits for the test rows, with the shape of a probe's logits: [rows, outputs]."""

    max_logits: Tensor  # Of each answer's most probable surface form, which is the one that the model would generate.
    summed_logits: Tensor  # Summed in probability over the surface forms. With two classes, this is the answer score.
    truncated_count: int  # The number of texts that were truncated to fit into the question template.

    @classmethod
    def from_class_logits(cls, max_logits: Tensor, summed_logits: Tensor, truncated_count: int) -> Self:
        """Convert logits of shape [rows, classes]. Two classes become a single output, the log-odds of the second."""
        max_logits, summed_logits = (
            logits.diff() if logits.shape[1] == 2 else logits for logits in (max_logits, summed_logits)
        )
        return cls(max_logits, summed_logits, truncated_count)


@dataclass(frozen=True)
class Baselines:
    """The score of each baseline, or None if the run does not have it. The field names are keys of results.json."""

    majority: float | None
    bag_of_words: float | None
    zero_shot: float | None
    word_identity: float | None = None
    zero_shot_auc: float | None = None
    untrained: list[float] | None = None  # One score per layer.
    length: float | None = None
    log_probability: float | None = None
    covariates: float | None = None


@dataclass(frozen=True)
class Peak(ScoreWithInterval):
    """The main score at the layer selected on the training rows, and its paired margin over each baseline."""

    lead_over_bag_of_words: ScoreWithInterval | None
    lead_over_word_identity: ScoreWithInterval | None = None
    lead_over_untrained: ScoreWithInterval | None = None  # The untrained model's layer is selected separately.
    lead_over_length: ScoreWithInterval | None = None
    lead_over_log_probability: ScoreWithInterval | None = None
    lead_over_covariates: ScoreWithInterval | None = None


def score_baselines(
    evaluation: Evaluation, data: PreparedData, texts: VisibleTexts | None, zero_shot_logits: ZeroShotLogits | None
) -> tuple[Baselines, Peak, ScoreWithInterval | None]:
    """Score the applicable baselines on the test rows, and compute the peak's margin over the text baselines.

    The last result is the length baseline with its interval, which its finding needs.
    """
    examples, predictions, metric, peak = data.rows, evaluation.predictions, evaluation.metric, evaluation.curve.peak
    unthresholded = replace(predictions, thresholds=torch.zeros_like(predictions.thresholds))

    def score_baseline(
        predict_logits: Callable[[Split, np.ndarray], Tensor], template: Predictions
    ) -> tuple[ScoreWithInterval, ScoreWithInterval]:
        """Return a baseline's score and the peak's margin over it, with the targets and thresholds of `template`."""
        split_logits = [
            predict_logits(split, decoder.scale.transform(examples.targets))
            for split, decoder in zip(data.splits, evaluation.fitted.decoders)
            if len(split.test)
        ]
        score = template.with_logits(torch.cat(split_logits)[None]).resample_scores(metric, evaluation.bootstrap)[0]
        return score.to_score(), (peak - score).to_score()

    bag_of_words = bag_of_words_margin = length = length_margin = word_identity = word_identity_margin = None
    if texts is not None:
        has_classes = bool(examples.classes)
        bag_of_words, bag_of_words_margin = score_baseline(
            partial(predict_bag_of_words, texts.texts, has_classes=has_classes, metric_name=evaluation.metric_name),
            predictions,
        )
        length, length_margin = score_baseline(
            partial(predict_from_length, texts.measure_lengths(), has_classes=has_classes), predictions
        )
    if examples.spans is not None:
        word_identity, word_identity_margin = score_baseline(partial(predict_word_identity, examples), unthresholded)
    log_probability = log_probability_margin = None
    if examples.responses is not None:
        log_probability, log_probability_margin = score_baseline(
            partial(predict_from_log_probabilities, examples), predictions
        )
    covariates = covariates_margin = None
    if examples.get_metadata("covariates"):
        covariates, covariates_margin = score_baseline(
            partial(predict_from_covariates, examples, metric_name=evaluation.metric_name), predictions
        )

    majority = compute_majority_rate(predictions.targets) if examples.classes else None
    zero_shot = zero_shot_auc = None
    if zero_shot_logits is not None:
        # The thresholds correct for the class fractions of the training rows, which the model was not trained on.
        zero_shot = unthresholded.with_logits(zero_shot_logits.max_logits[None]).compute_scores(metric).item()
        summed_predictions = unthresholded.with_logits(zero_shot_logits.summed_logits[None])
        zero_shot_auc = summed_predictions.compute_scores(CLASSIFICATION["auc"]).item()
    peak_score = peak.to_score()
    baselines = Baselines(
        majority=majority,
        bag_of_words=bag_of_words.value if bag_of_words else None,
        zero_shot=zero_shot,
        word_identity=word_identity.value if word_identity else None,
        zero_shot_auc=zero_shot_auc,
        length=length.value if length else None,
        log_probability=log_probability.value if log_probability else None,
        covariates=covariates.value if covariates else None,
    )
    peak_with_margins = Peak(
        peak_score.value,
        peak_score.interval,
        bag_of_words_margin,
        word_identity_margin,
        lead_over_length=length_margin,
        lead_over_log_probability=log_probability_margin,
        lead_over_covariates=covariates_margin,
    )
    return baselines, peak_with_margins, length


def predict_from_log_probabilities(examples: LabelledExamples, split: Split, targets: np.ndarray) -> Tensor:
    """Return the test logits [rows, outputs] of a linear model of the first, mean and minimum token log-probability."""
    assert examples.responses is not None
    features = compute_log_probability_features(examples.responses)
    features = (features - features[split.train].mean(0)) / features[split.train].std(0).clip(_MIN_STD)
    # With three features, accuracy often ties across the grid, and would select the strongest penalty.
    return predict_from_features(
        features[split.train], features[split.test], split, targets, bool(examples.classes), "log_loss"
    )


def predict_word_identity(examples: LabelledExamples, split: Split, targets: np.ndarray) -> Tensor:
    """Return test logits [rows, outputs] that predict each word's most frequent training label, or its mean target.

    Each word's statistics are smoothed with the mean of all training rows, which breaks ties and covers unseen words.
    """
    word_ids, class_count = examples.factorize_span_texts()[0], len(examples.classes)
    train_targets = np.eye(class_count)[targets[split.train]] if class_count else targets[split.train, None]
    target_sums = np.tile(_SMOOTHING_WEIGHT * train_targets.mean(0), (word_ids.max() + 1, 1))
    np.add.at(target_sums, word_ids[split.train], train_targets)
    word_counts = _SMOOTHING_WEIGHT + np.bincount(word_ids[split.train], minlength=len(target_sums))
    target_means = torch.tensor((target_sums / word_counts[:, None])[word_ids[split.test]])
    if not class_count:
        return target_means
    return target_means.log().diff() if class_count == 2 else target_means.log()
