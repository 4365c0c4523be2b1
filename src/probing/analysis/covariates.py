"""The design matrix of the columns of `dataset.covariates`, and the baseline that predicts the label from it."""

import numpy as np
from torch import Tensor

from probing.analysis.text_baselines import KNOT_COUNT, encode_piecewise_linear, predict_from_features
from probing.data.examples import LabelledExamples
from probing.data.parsing.metadata import MAX_CATEGORY_COUNT
from probing.data.splitting.splits import Split

_FEATURES_PER_KNOT = 64


def choose_knot_count(feature_count: int) -> int:
    """Return the number of knots of a numeric covariate in the erasure, where each knot costs the probe a dimension."""
    return min(KNOT_COUNT, 2 + feature_count // _FEATURES_PER_KNOT)


def encode_covariates(rows: LabelledExamples, train_indices: np.ndarray, knot_count: int = KNOT_COUNT) -> np.ndarray:
    """Return the covariates of `rows` as a matrix [rows, columns], with an encoding that only training rows determine.

    A categorical column is one-hot, and all zeros for a category that the training rows lack. A numeric column is a
    piecewise linear basis with `knot_count` knots, and an indicator of missing values. Two knots make it linear.
    """
    blocks = []
    for column in rows.get_metadata("covariates"):
        values = column.values[rows.source_indices]
        if column.categories:
            blocks.append(values[:, None] == select_encoded_categories(values[train_indices]))
            continue
        is_missing = np.isnan(values)
        blocks.append(is_missing[:, None])
        if not is_missing[train_indices].all():
            blocks.append(np.nan_to_num(encode_piecewise_linear(values, train_indices, knot_count)))
    return np.concatenate(blocks, 1, dtype=np.float64)


def select_encoded_categories(train_values: np.ndarray) -> np.ndarray:
    """Return the most frequent categories among `train_values` [training rows], each of which gets a column."""
    categories, row_counts = np.unique(train_values, return_counts=True)
    return categories[np.argsort(-row_counts, kind="stable")[:MAX_CATEGORY_COUNT]]


def predict_from_covariates(rows: LabelledExamples, split: Split, targets: np.ndarray, metric_name: str) -> Tensor:
    """Return the test logits [rows, outputs] of an additive model of the covariates."""
    features = encode_covariates(rows, split.train)
    return predict_from_features(
        features[split.train], features[split.test], split, targets, bool(rows.classes), metric_name
    )
