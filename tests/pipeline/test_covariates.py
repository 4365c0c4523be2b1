"""The covariates baseline and the adjusted scores, on activations with a known dependence on a covariate."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import probing

FAST_OPTIONS = {"resamples": 100, "search_folds": 3}


def make_confounded_activations(row_count, feature_count, covariate, signal):
    """Return activations [2, rows, features]. Both layers encode `covariate`, and only the second encodes `signal`."""
    rng = np.random.default_rng(1)
    covariate_direction, signal_direction = np.linalg.qr(rng.normal(size=(feature_count, 2)))[0].T
    activations = rng.normal(size=(2, row_count, feature_count)) + 6 * np.outer(covariate, covariate_direction)
    activations[1] += 6 * np.outer(signal, signal_direction)
    return activations.astype(np.float32)


def get_finding_kinds(result):
    return [finding["kind"] for finding in result.summary["findings"]]


@pytest.mark.parametrize(("row_count", "feature_count"), [(600, 32), (400, 400)], ids=["more_rows", "more_features"])
@pytest.mark.parametrize("is_categorical", [False, True], ids=["numeric", "categorical"])
def test_confounded_layer_falls_to_chance_and_independent_signal_survives(
    row_count, feature_count, is_categorical, device
):
    covariate, signal = np.random.default_rng(0).normal(size=(2, row_count))
    covariate = np.sign(covariate) if is_categorical else covariate
    activations = make_confounded_activations(row_count, feature_count, covariate, signal)
    column = np.where(covariate > 0, "news", "fiction") if is_categorical else covariate
    result = probing.fit_probes(
        activations, covariate + signal > 0, covariates=column, metric="auc", accelerator=device, **FAST_OPTIONS
    )
    layers = result.layers
    assert layers.auc[0] > 0.75 and layers.adjusted_score_low[0] < 0.5 < layers.adjusted_score_high[0]
    test_rows = result.predictions
    # Erasure also removes the part of the signal that covaries with the covariate in the training rows by chance.
    slope = np.polyfit(np.delete(covariate, test_rows.row), np.delete(signal, test_rows.row), 1)[0]
    expected = roc_auc_score(test_rows.label, (signal - slope * covariate)[test_rows.row])
    assert layers.adjusted_score_low[1] > 0.5 and layers.adjusted_score[1] == pytest.approx(expected, abs=0.06)
    assert result.summary["baselines"]["covariates"] == pytest.approx(0.83, abs=0.07)
    assert "covariates" not in get_finding_kinds(result)


def test_label_that_a_covariate_determines_gets_a_finding_and_is_stored():
    """Every feature is an exact function of the covariate, so erasure leaves only rounding error."""
    rng = np.random.default_rng(0)
    topics = np.arange(200) % 4
    activations = rng.normal(size=(4, 24)).astype(np.float32)[topics][None]
    covariates = pd.DataFrame({"topic": topics})
    result = probing.fit_probes(
        activations,
        topics % 2,
        texts=[f"text {index}" for index in range(200)],
        covariates=covariates,
        join_copies=False,
        **FAST_OPTIONS,
    )
    summary = probing.load(result.save("run")).summary
    assert summary == result.summary and summary["config"]["dataset"]["covariates"] == ["topic"]
    assert summary["layers"][0]["accuracy"] == summary["baselines"]["covariates"] == 1
    assert summary["layers"][0]["adjusted_score"] == 0.5 and summary["layers"][0]["adjusted_score_interval"][1] > 0.5
    assert summary["peak"]["lead_over_covariates"]["value"] == 0 and "covariates" in get_finding_kinds(result)


def test_regression_under_kfold_with_missing_values():
    covariate, signal = np.random.default_rng(0).normal(size=(2, 400))
    covariate[:20] = 0
    activations = make_confounded_activations(400, 32, covariate, signal)
    result = probing.fit_probes(
        activations,
        covariate + signal,
        covariates={"length": [None] * 20 + list(map(str, covariate[20:]))},
        **{"task": "regression", "split": "kfold", "folds": 2, **FAST_OPTIONS},
    )
    assert result.layers.r2.tolist() == pytest.approx([0.5, 0.97], abs=0.08)
    assert result.layers.adjusted_score.tolist() == pytest.approx([0, 0.5], abs=0.08)


def test_covariates_of_test_rows_change_only_the_baseline_and_the_identity():
    covariate, signal = np.random.default_rng(0).normal(size=(2, 200))
    activations, is_test = make_confounded_activations(200, 16, covariate, signal), np.arange(200) >= 120
    topics = np.where(covariate > 0, "news", "fiction")
    seen, unseen = (
        probing.fit_probes(
            activations, covariate > 0, covariates=column, split=np.where(is_test, "test", "train"), **FAST_OPTIONS
        )
        for column in (topics, np.where(is_test, "poetry", topics))
    )
    assert seen.layers.adjusted_score.tolist() == unseen.layers.adjusted_score.tolist()
    assert seen.summary["baselines"]["covariates"] == 1 and unseen.summary["baselines"]["covariates"] < 0.65
    assert "covariate_coverage" in set(get_finding_kinds(unseen)) - set(get_finding_kinds(seen))
    assert seen.summary["identity"] != unseen.summary["identity"]


def test_many_categories_get_a_finding():
    rng = np.random.default_rng(0)
    activations, labels = rng.normal(size=(1, 200, 16)), np.arange(200) % 2
    result = probing.fit_probes(
        activations, labels, covariates=pd.Series(np.arange(200) // 10, dtype="category"), **FAST_OPTIONS
    )
    assert "covariate_rank" in get_finding_kinds(result)


@pytest.mark.parametrize("kind", ["logistic", "mlp"])
def test_only_a_non_linear_probe_gets_a_finding_about_linear_erasure(kind):
    covariate, signal = np.random.default_rng(0).normal(size=(2, 100))
    activations = make_confounded_activations(100, 8, covariate, signal)[:1]
    result = probing.fit_probes(activations, signal > 0, covariates=covariate, kind=kind, **FAST_OPTIONS)
    assert ("covariate_nonlinear" in get_finding_kinds(result)) == (kind == "mlp")


def test_column_named_label_or_text_is_rejected_only_if_it_is_the_target():
    covariate, signal = np.random.default_rng(0).normal(size=(2, 100))
    activations = make_confounded_activations(100, 8, covariate, signal)
    columns = pd.DataFrame({"label": covariate > 0, "text": np.arange(100) % 2})
    result = probing.fit_probes(activations, signal > 0, covariates=columns, subgroups=columns, C=1, **FAST_OPTIONS)
    assert result.layers.adjusted_score.notna().all() and set(result.subgroups["column"]) == {"label", "text"}
    with pytest.raises(probing.ProbingError, match="includes the label column 'label'"):
        probing.fit_probes(activations, columns.label, covariates=columns)
