"""`result.subgroups` against scikit-learn on each subgroup's rows."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr
from sklearn import metrics

import probing
from tests.helpers.synthetic import make_planted_activations

SOURCES = np.array(["=web", "books", "NA", None], object)[np.arange(300) % 4]


def iter_subgroup_predictions(result, column_name, values):
    """Yield each subgroup's scores at the best layer, and the predictions of the test rows with its value."""
    table, predictions = result.subgroups, result.predictions
    table = table[(table.column == column_name) & (table.layer == result.best_layer)]
    assert table.rows.sum() == len(predictions)
    for scores in table.itertuples():
        yield scores, predictions[np.asarray(values)[predictions.row] == scores.value]


@pytest.mark.parametrize("class_count", [2, 3])
def test_class_scores_equal_scikit_learn(class_count, device):
    activations, labels = make_planted_activations(shifts=(0, 0.8), class_count=class_count)
    result = probing.fit_probes(activations, labels, subgroups={"source": SOURCES}, resamples=100, accelerator=device)
    for scores, rows in iter_subgroup_predictions(result, "source", [source or "(missing)" for source in SOURCES]):
        probabilities = rows.probability if class_count == 2 else rows.filter(like="probability_")
        expected = {
            "rows": len(rows),
            "accuracy": metrics.accuracy_score(rows.label, rows.prediction),
            "balanced_accuracy": metrics.balanced_accuracy_score(rows.label, rows.prediction),
            "f1": metrics.f1_score(rows.label, rows.prediction, average="binary" if class_count == 2 else "macro"),
            "auc": metrics.roc_auc_score(rows.label, probabilities, multi_class="ovr"),
        }
        assert {name: getattr(scores, name) for name in expected} == pytest.approx(expected, abs=1e-6)
        standard_error = np.sqrt(scores.accuracy * (1 - scores.accuracy) / len(rows))
        assert scores.accuracy_high - scores.accuracy_low == pytest.approx(3.92 * standard_error, rel=0.35)


def test_numeric_column_is_divided_into_quartiles():
    activations, _ = make_planted_activations(shifts=(0, 0))
    targets = (activations[1, :, 0] + activations[0, :, 0]).numpy()
    ages = pd.Series([*range(1, 281), *[None] * 20], name="age")
    result = probing.fit_probes(activations, targets, subgroups=ages, task="regression", resamples=100)
    names = np.repeat(["[1, 70]", "(70, 140]", "(140, 210]", "(210, 280]", "(missing)"], [70, 70, 70, 70, 20])
    for scores, rows in iter_subgroup_predictions(result, "age", names):
        assert scores.r2 == pytest.approx(metrics.r2_score(rows.label, rows.prediction), abs=1e-6)
        assert scores.spearman == pytest.approx(spearmanr(rows.label, rows.prediction).statistic, abs=1e-6)


def test_degenerate_subgroups_have_no_ranking_score_or_interval_and_are_stored():
    activations, labels = make_planted_activations(shifts=(0, 0.8))
    subgroups = pd.DataFrame({"class": labels, "rare": ["yes"] * 3 + ["no"] * 297, "source": SOURCES})
    result = probing.fit_probes(activations, labels, subgroups=subgroups, split="kfold", folds=2, resamples=100)
    table = result.subgroups
    assert table[table.column == "class"].auc.isna().all()
    rare = table[table.value == "yes"]
    assert rare.rows.tolist() == [3, 3] and rare.accuracy.notna().all() and rare.accuracy_low.isna().all()
    loaded = probing.load(result.save("run"))
    pd.testing.assert_frame_equal(loaded.subgroups, table, check_dtype=False)
    assert list(table)[:8] == [
        "column",
        "value",
        "layer",
        "rows",
        "chance",
        "accuracy",
        "accuracy_low",
        "accuracy_high",
    ]
