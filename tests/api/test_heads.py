"""Runs with `site=attention_heads` and `site=mlp_hidden`, and the use of their stored probes."""

import json
import re
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import probing
from benchmarks.head_calibration import compare_with_reference
from probing import ProbingError
from probing.probes import module as probe_module
from tests.helpers.tiny_models import GEOGRAPHY, build_model, build_tokenizer, save_model

TEXTS = GEOGRAPHY.text[:90].tolist()
IS_TRAIN = np.arange(90) < 60
SPLIT = np.where(IS_TRAIN, "train", "test")
TOKENIZER = build_tokenizer()


@cache
def build_uneven_model():
    """Return a hybrid model with 4 heads of size 8 in layer 0, no attention in layer 1, and 2 heads in layer 2."""
    model = build_model("lfm2", layer_types=["full_attention", "conv", "full_attention"])
    attention = model.model.layers[2].self_attn
    attention.q_proj, attention.k_proj, attention.v_proj = (torch.nn.Linear(32, 16) for _ in range(3))
    attention.out_proj, attention.num_key_value_groups = torch.nn.Linear(16, 32), 1
    return model.eval()


@cache
def extract_activations(site="attention_heads"):
    return probing.extract(build_uneven_model(), TEXTS, tokenizer=TOKENIZER, site=site)


def make_labels(values, class_count=2):
    return pd.qcut(values.numpy(), class_count, labels=False)


def run_probe(labels, **options):
    options = {"site": "attention_heads", "C": 1.0, "split": SPLIT, "resamples": 100, "search_folds": 3} | options
    return probing.probe(build_uneven_model(), TEXTS, labels, tokenizer=TOKENIZER, **options)


@pytest.fixture(scope="module")
def labels():
    """Labels that are a function of head 1 of layer 2."""
    return make_labels(extract_activations()[1, :, 8])


@pytest.fixture(scope="module")
def result(labels):
    return run_probe(labels)


def record_projection_inputs(model):
    """Return the last token's input to the output projection of layers 0 and 2."""
    inputs = []
    projections = [model.model.layers[layer].self_attn.out_proj for layer in (0, 2)]
    handles = [
        module.register_forward_hook(lambda _, args, __: inputs.append(args[0][0, -1])) for module in projections
    ]
    with torch.no_grad():
        model(**TOKENIZER(TEXTS[0], return_tensors="pt"))
    for handle in handles:
        handle.remove()
    return inputs


def test_layer_scores_are_those_of_best_heads(result):
    heads = result.heads
    assert heads[["layer", "head"]].to_numpy().tolist() == [[0, 0], [0, 1], [0, 2], [0, 3], [2, 0], [2, 1]]
    assert heads["rank"].iloc[-1] == 1 and heads.accuracy.iloc[-1] > 0.85 and result.best_layer == 2
    best_heads = heads.loc[heads.groupby("layer").cv_loss.idxmin()].rename(columns={"head": "best_head"})
    columns = ["layer", "best_head", "accuracy", "accuracy_low", "accuracy_high", "auc"]
    np.testing.assert_allclose(result.layers[columns], best_heads[columns], atol=1e-6)


def test_layer_without_attention_is_reported(result):
    (finding,) = (finding for finding in result.summary["findings"] if finding["kind"] == "layers_without_site")
    assert "does not exist in layer 1, where the model has no softmax attention" in finding["text"]


def test_saved_run_keeps_heads_and_stored_names(result):
    directory = result.save("run")
    pd.testing.assert_frame_equal(pd.read_csv(directory / "heads.csv"), result.heads)
    loaded, stored = probing.load(directory), json.loads((directory / "results.json").read_text())
    pd.testing.assert_frame_equal(loaded.heads, result.heads)
    assert loaded.summary == stored and stored["layers"][1]["best_head"] == 1
    assert list(stored["heads"]) == ["layer", "head", "size", "cv_loss", "C", "scores", "intervals"]
    score_columns = [f"{metric}{suffix}" for metric in ("accuracy", "auc") for suffix in ("", "_low", "_high")]
    assert list(result.heads) == ["layer", "head", *score_columns, "rank", "cv_loss", "C"]


def test_reports_show_heads(result):
    saved_directory = result.save("run")
    assert re.search(r"Best head +1 +of layer 2; 6 heads probed", repr(result))
    heat_map = pd.read_csv(saved_directory / "figures/heads.csv")
    np.testing.assert_allclose(heat_map.score, result.heads.accuracy)
    assert heat_map["head"][heat_map.marked].tolist() == result.layers.best_head.tolist()
    events = EventAccumulator(str(saved_directory / "tensorboard")).Reload().Scalars("heads_accuracy/head_1")
    assert [event.step for event in events] == [0, 2]
    assert [event.value for event in events] == pytest.approx(result.heads.query("head == 1").accuracy.tolist())
    assert probing.compare([result]).table.best_head.tolist() == [1]


def test_stored_probe_reproduces_test_predictions(result, labels):
    model, expected = build_uneven_model(), result.predictions.probability
    np.testing.assert_allclose(result.predict(TEXTS[60:]).probability, expected, atol=1e-4)
    np.testing.assert_allclose(result.predict(extract_activations()[:, 60:]).probability, expected, atol=1e-4)
    np.testing.assert_allclose(result.evaluate(TEXTS[60:], labels[60:]).accuracy, result.layers.accuracy)
    with result.monitor(model) as monitor:
        model(**TOKENIZER(TEXTS[60], return_tensors="pt"))
    assert monitor.probabilities[0, -1].item() == pytest.approx(expected[0], abs=1e-4)


def test_steering_adds_training_mean_difference_to_best_heads(result, labels):
    model, activations = build_uneven_model(), extract_activations()
    difference = activations[:, IS_TRAIN & (labels == 1)].mean(1) - activations[:, IS_TRAIN & (labels == 0)].mean(1)
    original = record_projection_inputs(model)
    for options in ({}, {"head_count": 1}):
        with result.steer(model, 2.0, **options):
            first, last = record_projection_inputs(model)
        assert torch.equal(first, original[0])
        torch.testing.assert_close(last - original[1], 2 * difference[1, :16] * (torch.arange(16) >= 8))

    best_heads = result.heads.query("layer == 0").nsmallest(2, "cv_loss")["head"].tolist()
    with result.steer(model, -1.0, layer=0, head_count=2):
        first, _ = record_projection_inputs(model)
    is_selected = torch.isin(torch.arange(32) // 8, torch.tensor(best_heads))
    torch.testing.assert_close(first - original[0], -difference[0] * is_selected)

    with result.steer(model, head_count=6):
        first, _ = record_projection_inputs(model)
        steered = probing.extract(model, TEXTS[:1], tokenizer=TOKENIZER, site="attention_heads")
    torch.testing.assert_close(first - original[0], difference[0])
    torch.testing.assert_close(steered[0, 0], first)
    assert torch.equal(record_projection_inputs(model)[1], original[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_count": 7}, "from 1 to 6"),
        ({"head_count": 3, "layer": 2}, "from 1 to 2"),
        ({"head_count": 1.0}, "must be an integer"),
        ({"head_count": 1, "layer": 1}, "no probe for layer 1"),
        ({"head_count": 1, "kind": "probe"}, "mean_difference"),
    ],
)
def test_invalid_steering_is_rejected(result, options, message):
    with pytest.raises(ProbingError, match=message):
        result.steer(build_uneven_model(), **options)


def test_each_fold_selects_head_on_its_own_training_rows(monkeypatch):
    head_fits, fit_heads = [], probe_module.fit_heads

    def record_fit(*arguments):
        fit, head_fit = fit_heads(*arguments)
        head_fits.append(head_fit)
        return fit, head_fit

    monkeypatch.setattr(probe_module, "fit_heads", record_fit)
    result = run_probe(np.random.default_rng(0).integers(2, size=90), split="kfold", folds=4, layers=[0])
    assert len({int(fit.best_heads[0]) for fit in head_fits}) > 1
    expected = torch.cat([fit.logits[fit.search_loss.argmin(), :, 0] for fit in head_fits]).sigmoid()
    np.testing.assert_allclose(sorted(result.predictions.probability), expected.sort().values, atol=1e-5)
    assert result.layers.best_head[0] == head_fits[-1].best_heads[0]


@pytest.mark.parametrize(
    ("class_count", "options"),
    [
        (0, {"task": "regression", "memory_gb": 0.001}),
        (3, {"mdl": True}),
        (2, {"kind": "mean_difference"}),
        pytest.param(2, {"kind": "mlp"}, marks=pytest.mark.exhaustive),
    ],
)
def test_other_tasks_and_kinds_find_planted_head(class_count, options):
    values = extract_activations()[0, :, 16]
    result = run_probe(make_labels(values, class_count) if class_count else values.numpy(), **options)
    assert (result.best_layer, result.layers.best_head[0]) == (0, 2)
    assert result.predict(TEXTS[60:]).prediction.tolist() == pytest.approx(result.predictions.prediction, abs=1e-4)


def test_covariate_is_erased_from_each_head(labels):
    result = run_probe(labels, covariates=pd.DataFrame({"copy": np.where(labels, "a", "b")}), layers=[2])
    assert result.layers.accuracy[0] > 0.85 > 0.65 > result.layers.adjusted_score[0]


@pytest.mark.exhaustive
def test_sweep_compares_sites_with_different_layers(labels):
    sites, model = ["attention_heads", "block_output"], save_model("model", "lfm2")
    comparison = probing.scan(model, TEXTS, labels, site=sites, C=1.0, resamples=100)
    heat_maps = pd.read_csv(comparison.save("sweep") / "figures/map.csv")
    assert heat_maps.layer.tolist() == [0, 1, 0, 1, 2]
    assert comparison.table.best_head.isna().tolist() == [False, True]


def test_unsupported_combinations_are_rejected(labels):
    with pytest.raises(ProbingError, match="not fit_probes"):
        probing.fit_probes(extract_activations(), labels, site="attention_heads")
    with pytest.raises(ProbingError, match="needs one activation per row"):
        run_probe(labels, position="all")


def test_neurons_are_ranked_by_standardized_weight():
    activations = extract_activations("mlp_hidden")[1].double()
    labels = make_labels(activations[:, 5])
    result = run_probe(labels, site="mlp_hidden", layers=[1])
    features = StandardScaler().fit_transform(activations[IS_TRAIN])
    (coef,) = LogisticRegression(alpha=1.0, tol=1e-10).fit(features, labels[IS_TRAIN]).coef_
    neurons = pd.DataFrame(probing.load(result.save("run")).summary["neurons"])
    assert "Top neurons" in repr(result) and 'id="neurons-table"' in Path("run/report.html").read_text()
    assert list(neurons) == ["layer", "neuron", "weight", "label"] and len(neurons) == 20
    assert neurons.iloc[0][["layer", "neuron", "label"]].tolist() == [1, 5, 1]
    np.testing.assert_allclose(neurons.weight, coef[neurons.neuron], atol=0.01)
    np.testing.assert_allclose(neurons.weight.abs(), np.sort(np.abs(coef))[::-1][:20], atol=0.01)
    with pytest.raises(ProbingError, match='requires site="attention_heads"'):
        result.heads  # noqa: B018
    with pytest.raises(ProbingError, match='requires site="attention_heads"'):
        result.steer(build_uneven_model(), head_count=1)


def test_head_accuracies_match_reference(download_model, find_paper_data, shared_cache):
    """`make bench ARGS=head_calibration` compares all 30 layers."""
    download_model("HuggingFaceTB/SmolLM2-135M")
    row_differences = compare_with_reference(Path(find_paper_data("cities.csv"), "cities.csv"), layers=[0, 6])
    assert len(row_differences) == 18 and row_differences.max() <= 2
