"""The overlap check, the options and the positive class of `evaluate` and `predict`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probing
from probing import ProbingError
from tests.helpers import tiny_models
from tests.runs.stored_runs import MODEL_DIRECTORY, get_run_directory, read_evaluation_data

FAST_OPTIONS = {"C": 1, "resamples": 100}
CITIES = list(tiny_models.GEOGRAPHY.city.unique()[:60])
CITY_LABELS = np.arange(60) % 2


def generate_activations(class_indices, seed=0):
    """Return Gaussian activations [2, rows, 8] whose first feature is shifted by the class index."""
    activations = np.random.default_rng(seed).normal(size=(2, len(class_indices), 8)).astype(np.float32)
    activations[..., 0] += class_indices
    return activations


def fit_binary_probes(negative, positive_label, **options):
    class_indices = np.arange(400) % 2
    labels = np.where(class_indices, positive_label, negative)
    return probing.fit_probes(generate_activations(class_indices), labels, **FAST_OPTIONS, **options)


@pytest.fixture(scope="module")
def city_result(llama, tmp_path_factory):
    """Return a run on spans, whose transfer set differs from its rows only after the span."""
    directory = tmp_path_factory.mktemp("cities")
    texts = [f"We flew to {city} by night." for city in CITIES]
    pd.DataFrame({"text": texts, "label": CITY_LABELS, "span": CITIES}).to_csv(directory / "other.csv")
    texts = [f"We flew to {city} last May." for city in CITIES]
    options = {"transfer": [str(directory / "other.csv")], "cache_dir": directory / "cache", **FAST_OPTIONS}
    return probing.probe(llama, texts, CITY_LABELS, span=CITIES, **options)


def test_transfer_and_evaluate_exclude_rows_with_training_activation(city_result):
    expected_count = city_result.summary["dataset"]["train_rows"]
    assert city_result.summary["transfer"][0]["rows_left_out"] == expected_count
    table = city_result.evaluate([f"We flew to {city} again." for city in CITIES], CITY_LABELS, span=CITIES)
    assert table.attrs["rows_left_out"] == expected_count
    assert table.accuracy.tolist() == pytest.approx(city_result.layers.accuracy.tolist())
    table = city_result.evaluate([f"They left {city} last May." for city in CITIES], CITY_LABELS, span=CITIES)
    assert table.attrs["rows_left_out"] == 0


@pytest.mark.parametrize("texts", [None, [f"row {index}" for index in range(200)]], ids=["no-texts", "texts"])
def test_evaluate_excludes_training_activations_of_fit_probes(texts):
    labels = np.arange(200) % 2
    activations = generate_activations(labels)
    result = probing.load(probing.fit_probes(activations, labels, texts=texts, **FAST_OPTIONS).save("run"))
    table = result.evaluate(activations[:, ::-1].astype(np.float64), labels[::-1])
    assert table.attrs["rows_left_out"] == result.summary["dataset"]["train_rows"]
    assert table.accuracy.tolist() == pytest.approx(result.layers.accuracy.tolist())


@pytest.mark.parametrize(("kind", "is_expected"), [("text_mean", True), ("words", False)])
def test_evaluate_reports_missing_activation_hashes_of_format_2(kind, is_expected):
    table = probing.load(get_run_directory(kind)).evaluate(*read_evaluation_data(kind), model=MODEL_DIRECTORY)
    assert any(finding["kind"] == "trained_unknown" for finding in table.attrs["findings"]) == is_expected


@pytest.mark.parametrize(
    "options", [{"seed": 0}, {"limit": 10}, {"layers": [1]}, {"metric": "auc"}, {"probe": {"C": 1}}], ids=str
)
def test_training_options_are_rejected(city_result, options):
    (name,) = options
    with pytest.raises(ProbingError, match=f"{name}.*no effect"):
        city_result.evaluate(["To Oslo.", "To Rome."], [0, 1], span=["Oslo", "Rome"], **options)
    with pytest.raises(ProbingError, match=f"{name}.*no effect"):
        city_result.predict(["To Oslo."], span=["Oslo"], **options)


@pytest.mark.parametrize("options", [{"model": "gpt2"}, {"token_budget": 64}, {"postive": 1}], ids=str)
def test_model_options_are_rejected_with_activations(options):
    result, labels, (name,) = fit_binary_probes(0, 1), np.arange(20) % 2, options
    with pytest.raises(ProbingError, match=f"{name}.*no effect"):
        result.evaluate(generate_activations(labels, seed=1), labels, **options)
    with pytest.raises(ProbingError, match=f"{name}.*no effect"):
        result.predict(generate_activations(labels, seed=1), **options)


def test_evaluate_selects_rows_by_classes_option():
    labels = np.arange(90) % 3
    result = probing.fit_probes(generate_activations(labels), labels, **FAST_OPTIONS)
    assert result.evaluate(generate_activations(labels, seed=1), labels, classes=[0, 2]).attrs["rows"] == 60


@pytest.mark.parametrize("classes", [("safe", "unsafe"), ("honest", "deceptive"), ("not hate", "hate"), (1, 2)])
def test_threshold_rejects_guessed_positive_class(classes):
    result, activations = fit_binary_probes(*classes), generate_activations(np.zeros(5))
    negative, positive = result.card["classes"]
    assert "guessed" in repr(result)
    with pytest.raises(ProbingError, match=f"guessed to be {positive!r}"):
        result.predict(activations, false_positive_rate=0.05)
    with pytest.raises(ProbingError, match=f"Retrain with positive={negative!r}"):
        result.predict(activations, false_positive_rate=0.05, positive=negative)
    with pytest.raises(ProbingError, match="must be one of"):
        result.predict(activations, false_positive_rate=0.05, positive="other")
    assert "threshold" in result.predict(activations, false_positive_rate=0.05, positive=positive)


def test_evaluate_does_not_match_other_labels_to_guessed_positive_class():
    labels = np.arange(90) % 2
    activations = generate_activations(labels, seed=1)
    with pytest.raises(ProbingError, match=r"dataset\.positive"):
        fit_binary_probes("safe", "unsafe").evaluate(activations, labels)
    assert fit_binary_probes("safe", "unsafe", positive="unsafe").evaluate(activations, labels).auc.min() > 0.5


@pytest.mark.parametrize(
    ("classes", "options"),
    [(("safe", "unsafe"), {"positive": "unsafe"}), (("No", "Yes"), {}), ((-1, 1), {}), ((False, True), {})],
)
def test_threshold_flags_named_positive_class(classes, options):
    result = probing.load(fit_binary_probes(*classes, **options).save("run"))
    predictions = result.predict(generate_activations(np.zeros(4000), seed=1), false_positive_rate=0.05)
    assert 0.01 < (predictions.prediction == classes[1]).mean() < 0.1
    table = result.evaluate(generate_activations(np.arange(20) % 2, seed=2), list(classes) * 10)
    assert result.summary["positive_class"] == table.attrs["positive_class"] == classes[1]
    assert f"Positive class {classes[1]}" in " ".join(repr(result).split()) and "guessed" not in repr(result)


def test_commands_name_and_confirm_positive_class(llama, run_command, capsys):
    rows = tiny_models.GEOGRAPHY[:160].assign(label=["safe", "unsafe"] * 80)
    rows[:120].to_csv("train.csv")
    rows[120:].to_csv("new.csv")
    overrides = [f"model.name={llama}", "dataset=file", "dataset.path=train.csv", "probe.C=1", "resamples=100"]
    run_command("train", "-m", *overrides, "hydra.sweep.dir=sweep")
    assert "Positive class: safe (guessed)" in capsys.readouterr().out
    assert pd.read_csv("sweep/summary.csv").positive_class.tolist() == ["safe"]
    assert "safe <small>guessed" in Path("sweep/report.html").read_text()

    arguments = [next(Path("sweep").glob("*/results.json")).parent, "new.csv", "--false-positive-rate", 0.1]
    with pytest.raises(SystemExit, match="--positive"):
        run_command("apply", *arguments)
    run_command("apply", *arguments, "--positive", "safe", "-o", "scores.csv")
    assert "The positive class is safe." in capsys.readouterr().out and "threshold" in pd.read_csv("scores.csv")


@pytest.mark.parametrize(
    "classes", [list(range(30)), list(range(100, 130)), ["NA", "EU", "AS"], ["2.1", "2.10", "3"], ["a", "A", "b"]]
)
def test_evaluate_accepts_every_class_of_run(classes):
    class_indices = np.arange(300) % len(classes)
    labels = np.array(classes)[class_indices]
    result = probing.fit_probes(generate_activations(class_indices), labels, classes=classes, **FAST_OPTIONS)
    activations = generate_activations(class_indices[:45], seed=1)
    table = result.evaluate(activations, labels[:45])
    assert table.attrs["rows"] == 45
    assert table.accuracy[0] == pytest.approx((result.predict(activations, 0).prediction == labels[:45]).mean())
