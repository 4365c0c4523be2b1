"""Each metric's value and weighted form, compared with scikit-learn and SciPy on explicitly repeated rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from scipy.stats import spearmanr
from sklearn import metrics as sklearn_metrics
from sklearn.calibration import calibration_curve

import probing
from probing.analysis import metrics
from probing.analysis.monitor_metrics import compute_calibration_curve, compute_precision_recall_curve
from tests.helpers.synthetic import make_planted_activations


def compute_reference_metrics(logits, targets, class_count):
    if not class_count:
        return {
            "r2": sklearn_metrics.r2_score(targets, logits[:, 0]),
            "spearman": spearmanr(targets, logits[:, 0]).statistic,
        }
    predictions = (logits[:, 0] > 0).astype(int) if class_count == 2 else logits.argmax(1)
    scores = logits[:, 0] if class_count == 2 else softmax(logits, 1)
    return {
        "accuracy": sklearn_metrics.accuracy_score(targets, predictions),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(targets, predictions),
        "f1": sklearn_metrics.f1_score(targets, predictions, average="binary" if class_count == 2 else "macro"),
        "auc": sklearn_metrics.roc_auc_score(targets, scores, multi_class="ovr"),
        "average_precision": sklearn_metrics.average_precision_score(targets, scores),
    }


@pytest.mark.parametrize("class_count", [2, 4, 0])
def test_metrics_match_reference(class_count, device):
    rng = np.random.default_rng(0)
    targets = rng.integers(class_count, size=90) if class_count else rng.normal(size=90).round(1) + 1e6
    logits = rng.normal(size=(2, 90, class_count if class_count > 2 else 1))
    if class_count <= 2:  # Create ties, and logits whose probabilities round to 1.
        logits = logits.round(1) * (60 if class_count else 1) + targets[:, None] * (30 if class_count else 1)
    sample_weight = np.vstack([np.ones(90, int), rng.multinomial(90, [1 / 90] * 90, 3)])
    tensors = [torch.tensor(array, device=device) for array in (logits, targets, sample_weight.astype(np.float32))]
    task_metrics = {
        name: metrics.get_task_metrics(bool(class_count))[name]
        for name in compute_reference_metrics(logits[0], targets, class_count)
    }
    weighted_values = {name: metric.weighted(*tensors) for name, metric in task_metrics.items()}

    for layer in range(2):
        for name, metric in task_metrics.items():
            value = metric.value(torch.tensor(logits[layer]), torch.tensor(targets)).item()
            assert value == pytest.approx(
                compute_reference_metrics(logits[layer], targets, class_count)[name], abs=1e-6
            )
        for resample, row_counts in enumerate(sample_weight):
            expected = compute_reference_metrics(
                logits[layer].repeat(row_counts, 0), targets.repeat(row_counts), class_count
            )
            for name, values in weighted_values.items():
                assert values[resample, layer].item() == pytest.approx(expected[name], abs=1e-6)


def test_r2_is_accurate_for_small_targets():
    targets = torch.linspace(0, 1e-6, 50, dtype=torch.float64)
    predictions = (0.9 * targets)[:, None]
    assert metrics.REGRESSION["r2"].value(predictions, targets) == pytest.approx(
        sklearn_metrics.r2_score(targets.numpy(), predictions.numpy())
    )


def compute_reference_monitor_metrics(logits, targets):
    false_positive_rates, recalls, _ = sklearn_metrics.roc_curve(targets, logits, drop_intermediate=False)
    binned_residuals = pd.Series(targets - expit(logits)).groupby(np.minimum(expit(logits) * 10 // 1, 9))
    return {
        "recall_at_1pct_fpr": recalls[false_positive_rates <= 0.01].max(),
        "calibration_error": binned_residuals.sum().abs().sum() / len(targets),
    }


@pytest.mark.parametrize("scale", [1, 30])
def test_monitor_metrics_match_reference(device, scale):
    rng = np.random.default_rng(0)
    targets = (np.arange(500) < 100).astype(int)
    logits = ((rng.normal(size=500) + 2 * targets).round(1) - 1.03) * scale
    sample_weight = np.vstack([np.ones(500, int), rng.multinomial(500, [1 / 500] * 500, 5)])
    tensors = [
        torch.tensor(array, device=device)
        for array in (logits[None, :, None], targets, sample_weight.astype(np.float32))
    ]
    for name, expected in compute_reference_monitor_metrics(logits, targets).items():
        metric = metrics.CLASSIFICATION[name]
        assert metric.value(tensors[0][0], tensors[1]).item() == pytest.approx(expected, abs=1e-6)
        expected_resamples = [
            compute_reference_monitor_metrics(logits.repeat(row_counts), targets.repeat(row_counts))[name]
            for row_counts in sample_weight
        ]
        assert metric.weighted(*tensors)[:, 0].tolist() == pytest.approx(expected_resamples, abs=1e-6)


@pytest.mark.parametrize(
    ("row_count", "positive_period", "class_count", "expected_defined"),
    [
        (600, 2, 2, [True] * 3),
        (300, 2, 2, [True, False, True]),
        (100, 12, 2, [False] * 3),
        (600, 1, 3, [True, False, False]),
    ],
)
def test_monitor_metrics_are_null_for_few_rows_or_multiclass(row_count, positive_period, class_count, expected_defined):
    activations, labels = make_planted_activations(row_count, shifts=(1,), class_count=class_count)
    labels = labels if class_count > 2 else np.arange(row_count) % positive_period == 0
    (layer,) = probing.fit_probes(activations, labels, C=1, resamples=100).summary["layers"]
    assert [
        layer[name] is not None for name in ("average_precision", "recall_at_1pct_fpr", "calibration_error")
    ] == expected_defined


def test_precision_recall_curve_integrates_to_average_precision():
    rng = np.random.default_rng(0)
    is_positive = rng.random(300) < 0.2
    probabilities = (rng.random(300) + 0.4 * is_positive).round(1)
    recall, precision = compute_precision_recall_curve(is_positive, probabilities)
    assert np.diff(recall) @ precision[1:] == pytest.approx(
        sklearn_metrics.average_precision_score(is_positive, probabilities)
    )


def test_calibration_curve_matches_sklearn():
    rng = np.random.default_rng(0)
    probabilities = np.r_[0, 1, rng.uniform(0.4, 1, 200)]  # Bins 1 to 3 are empty.
    is_positive = rng.random(len(probabilities)) < probabilities
    mean_probabilities, positive_fractions, row_counts = compute_calibration_curve(is_positive, probabilities)
    expected_fractions, expected_probabilities = calibration_curve(
        is_positive, probabilities, n_bins=10, strategy="uniform"
    )
    np.testing.assert_allclose(mean_probabilities, expected_probabilities)
    np.testing.assert_allclose(positive_fractions, expected_fractions)
    assert row_counts.tolist() == [count for count in np.histogram(probabilities, 10, (0, 1))[0] if count]


@pytest.mark.parametrize(("name", "label"), [("auc", 0), ("auc", 1), ("average_precision", 0)])
def test_ranking_metrics_are_nan_for_single_class(name, label):
    logits, targets = torch.arange(6.0).view(1, 6, 1), torch.full((6,), label)
    assert metrics.CLASSIFICATION[name].weighted(logits, targets, torch.ones(3, 6)).isnan().all()
