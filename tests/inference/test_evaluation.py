"""Evaluation of stored probes on new labelled rows and on other weights."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score

import probing
from probing import ProbingError
from tests.helpers import tiny_models
from tests.helpers.paths import ROOT
from tests.helpers.synthetic import make_planted_activations

DATA = tiny_models.GEOGRAPHY[:120]
NEW_DATA = tiny_models.GEOGRAPHY[80:240].assign(text=lambda rows: rows.text.str.replace(".", "!"))


def get_finding_kinds(table):
    return [finding["kind"] for finding in table.attrs["findings"]]


@pytest.fixture(scope="module")
def output_directory(llama, tmp_path_factory):
    """Return a directory with a saved run in run/, and its transfer set in other.csv."""
    output_directory = tmp_path_factory.mktemp("evaluate")
    NEW_DATA.to_csv(output_directory / "other.csv")
    options = {
        "transfer": [str(output_directory / "other.csv")],
        "cache_dir": output_directory / "cache",
        "C": 1,
        "resamples": 200,
    }
    probing.probe(llama, DATA.text, DATA.label, DATA.city, **options).save(output_directory / "run")
    return output_directory


def test_evaluate_matches_transfer_and_scikit_learn(output_directory):
    result = probing.load(output_directory / "run")
    table = result.evaluate(NEW_DATA.text, NEW_DATA.label.map({True: "yes", False: "no"}), NEW_DATA.city)
    (transfer,) = result.summary["transfer"]
    assert table.attrs["rows_left_out"] == transfer["rows_left_out"] > 0 and get_finding_kinds(table) == ["trained_on"]
    np.testing.assert_allclose(table[["accuracy_low", "accuracy_high"]], transfer["intervals"])
    np.testing.assert_allclose(table.auc, transfer["auc"]["scores"], atol=1e-3)

    unseen = NEW_DATA[~NEW_DATA.city.isin(set(DATA.city) - set(DATA.city[result.predictions.row]))]
    layer_predictions = [result.predict(unseen.text, layer) for layer in range(3)]
    expected_accuracies = [accuracy_score(unseen.label, predictions.prediction) for predictions in layer_predictions]
    expected_aucs = [roc_auc_score(unseen.label, predictions.probability) for predictions in layer_predictions]
    assert table.accuracy.tolist() == pytest.approx(expected_accuracies)
    assert table.auc.tolist() == pytest.approx(expected_aucs, abs=1e-3)
    assert table.recall_at_1pct_fpr.isna().all() and not table.other_weights.any()

    negatives = result.evaluate(unseen.text[~unseen.label], unseen.label[~unseen.label])
    assert (
        negatives.auc.isna().all() and negatives.accuracy[0] == (~layer_predictions[0].prediction[~unseen.label]).mean()
    )
    assert "transfer_ungrouped" in get_finding_kinds(negatives)


def test_evaluate_requires_and_reports_other_weights_option(output_directory):
    result, tuned_model, rows = (
        probing.load(output_directory / "run"),
        tiny_models.save_model("tuned", seed=1),
        NEW_DATA[60:],
    )
    with pytest.raises(ProbingError, match="other_weights=True"):
        result.evaluate(rows.text, rows.label, model=tuned_model)
    table = result.evaluate(rows.text, rows.label, rows.city, model=tuned_model, other_weights=True)
    assert table.other_weights.all() and "other_weights" in get_finding_kinds(table)
    activation_table = result.evaluate(probing.extract(tuned_model, rows.text), rows.label, rows.city)
    np.testing.assert_allclose(table.auc, activation_table.auc, atol=1e-3)
    with pytest.raises(ProbingError, match=r"3 layers.*\b32\b"):
        result.evaluate(
            rows.text, rows.label, model=tiny_models.save_model("deep", num_hidden_layers=4), other_weights=True
        )


def test_apply_command_prints_scores_for_labelled_file(output_directory, run_command, capsys):
    run_directory = output_directory / "run"
    result = probing.load(run_directory)
    table = result.evaluate(NEW_DATA.text, NEW_DATA.label, NEW_DATA.city)
    capsys.readouterr()
    run_command(
        "apply",
        run_directory,
        output_directory / "other.csv",
        "--group",
        "city",
        "-o",
        "scores.csv",
        "--false-positive-rate",
        0.1,
    )
    assert f"2      {table.accuracy[2]:.3f} ({table.accuracy_low[2]:.3f} to" in capsys.readouterr().out
    expected = result.predict(NEW_DATA.text, false_positive_rate=0.1)
    assert pd.read_csv("scores.csv").prediction.tolist() == expected.prediction.tolist()

    run_command(
        "apply",
        run_directory,
        output_directory / "other.csv",
        "--model",
        tiny_models.save_model("tuned", seed=1),
        "--other-weights",
    )
    captured = capsys.readouterr()
    assert len(captured.out.splitlines()) == 1 + len(NEW_DATA) and "without refitting" in captured.err

    NEW_DATA.assign(label=["cat", "dog"] * 80).to_csv("pets.csv")
    run_command("apply", run_directory, "pets.csv", "-o", "pets_scored.csv")
    assert "'cat', 'dog'" in capsys.readouterr().err and len(pd.read_csv("pets_scored.csv")) == len(NEW_DATA)
    with pytest.raises(SystemExit, match="'cat', 'dog'"):
        run_command("apply", run_directory, "pets.csv", "--label", "label")


def test_evaluate_scores_regression_probes_on_activations():
    activations, labels = make_planted_activations(400)
    result = probing.fit_probes(activations[:, :200], 5.0 * labels[:200], task="regression", resamples=100)
    table = result.evaluate(activations[:, 200:], 5.0 - 5 * labels[200:])
    assert table.spearman[3] < -0.7 and get_finding_kinds(table) == ["inverted", "trained_unknown"]


def test_evaluate_reports_unknown_overlap_for_format_1_run():
    result = probing.load(ROOT / "tests/stored/format1/run")
    layer_count, feature_count = (result.summary["model"][name] for name in ("layers", "width"))
    activations = np.random.default_rng(0).normal(size=(layer_count, 20, feature_count))
    assert "trained_unknown" in get_finding_kinds(result.evaluate(activations, result.card["classes"] * 10))


def test_cities_probes_are_inverted_on_negated_statements(download_model, find_paper_data):
    model_name, cities = (
        download_model("HuggingFaceTB/SmolLM2-135M"),
        pd.read_csv(Path(find_paper_data("cities.csv"), "cities.csv")),
    )
    training_rows, new_rows = cities[:300], cities[300:400]
    for kind in ("logistic", "mean_difference"):
        result = probing.probe(
            model_name, training_rows.statement, training_rows.label, training_rows.city, kind=kind, layers=[14]
        )
        table = result.evaluate(
            new_rows.statement.str.replace(" is in ", " is not in "), 1 - new_rows.label, new_rows.city
        )
        assert get_finding_kinds(table) == ["inverted"] and table.auc[0] < 0.3 < 0.8 < result.layers.auc[0]
