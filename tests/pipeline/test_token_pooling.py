"""Runs with `position=all` and `position=NAME_all`, from the labels to stored probes on new texts."""

import numpy as np
import pandas as pd
import pytest
import torch

import probing
from probing import ProbingError
from tests.helpers import tiny_models

WORDS = ["city", "of", "is", "in", "The", "China", "Japan"]
OPTIONS = {"position": "all", "C": [0.1, 1], "search_folds": 2, "resamples": 100, "layers": [0, 2]}


def make_documents(marker_words, word_count=6, row_count=90, seed=0):
    """Return texts of random words, in which row i contains `marker_words[i % len(marker_words)]` once."""
    generator, labels = np.random.default_rng(seed), np.arange(row_count) % len(marker_words)
    words = generator.choice(WORDS[:5], (row_count, word_count)).astype(object)
    words[np.arange(row_count), generator.integers(word_count, size=row_count)] = np.array(marker_words)[labels]
    return [" ".join(row) for row in words], labels


def get_finding_kinds(findings):
    return [finding["kind"] for finding in findings]


@pytest.fixture(scope="module")
def result(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pooled")
    for name, word_count in (("short", 6), ("long", 40)):
        texts, labels = make_documents(["of", "China"], word_count, row_count=20, seed=1)
        pd.DataFrame({"text": texts, "label": labels}).to_csv(directory / f"{name}.csv", index=False)
    options = {"transfer": [directory / "short.csv", directory / "long.csv"], "cache_dir": directory, "mdl": True}
    return probing.probe(llama, *make_documents(["of", "China"]), untrained=True, **OPTIONS | options)


def test_run_finds_the_marker_and_reports_every_section(result):
    summary = result.summary
    assert result.layers.auc[0] > 0.95 and result.layers.converged.all() and result.layers.compression[0] > 1
    assert result.layers.control_accuracy.max() < 0.8 and len(summary["baselines"]["untrained"]) == 2
    assert summary["seconds"]["extract"] > 0 and summary["seconds"]["fit"] > 0
    (finding,) = [finding["text"] for finding in summary["findings"] if finding["kind"] == "longer_inputs"]
    assert finding.startswith("20 of 20 rows of long ")


def test_stored_probe_predicts_the_log_mean_exp_of_a_plain_pass(result):
    result.save("run")
    loaded, texts = probing.load("run"), result.predictions.text.tolist()
    probe, model = loaded._run.probes.select_layers([loaded.best_layer]), tiny_models.build_model()
    expected = []
    for ids in tiny_models.build_tokenizer()(texts).input_ids:
        tokens = tiny_models.compute_reference_activations(model, [ids], pool=lambda hidden: hidden[1:])
        scores = tokens[loaded.best_layer, 0] @ probe.weight[0, 0]
        expected.append((2 * (scores / 2).exp().mean().log() + probe.bias[0, 0]).sigmoid().item())
    np.testing.assert_allclose(loaded.predict(texts).probability, expected, atol=1e-4)
    np.testing.assert_allclose(result.predictions.probability, expected, atol=1e-4)
    assert loaded.card["pooling"] == "logmeanexp"
    assert probe.state_dict().keys() == {"weight", "bias", "max_token_count", "temperature"}


def test_threshold_holds_on_new_rows(result):
    texts, labels = make_documents(["of", "China"], row_count=300, seed=2)
    predictions = result.predict(texts, false_positive_rate=0.2).prediction
    assert 0.05 < predictions[labels == 0].mean() < 0.4 and predictions[labels == 1].mean() > 0.9


@pytest.mark.parametrize(("word_count", "is_long"), [(6, False), (40, True)])
def test_only_far_longer_inputs_get_the_finding(result, word_count, is_long, capsys):
    texts, labels = make_documents(["of", "China"], word_count, row_count=12, seed=3)
    result.predict(texts)
    assert ("longest training row" in " ".join(capsys.readouterr().err.split())) == is_long
    assert ("longer_inputs" in get_finding_kinds(result.evaluate(texts, labels).attrs["findings"])) == is_long


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("pooling", "task", "split"), [("attention", "classification", "kfold"), ("logmeanexp", "regression", "holdout")]
)
def test_three_labels_in_a_part(llama, pooling, task, split, device):
    texts, labels = make_documents(["of", "China", "Japan"], row_count=240)
    options = {"template": "Read: {text} Done", "position": "text_all", "layers": [0], "accelerator": device, "C": 10}
    result = probing.probe(
        llama, texts, 10 * labels, pooling=pooling, task=task, split=split, folds=2, **OPTIONS | options
    )
    assert result.summary["peak"]["value"] > 0.7
    if split == "holdout":
        predictions = result.predictions
        np.testing.assert_allclose(result.predict(predictions.text).prediction, predictions.prediction, atol=1e-2)
    else:
        assert (result.predict(texts).prediction == 10 * labels).mean() > 0.9


def test_label_that_depends_only_on_length_gets_the_length_finding(llama):
    texts = make_documents(["of"], 4, row_count=45)[0] + make_documents(["of"], 12, row_count=45)[0]
    result = probing.probe(llama, texts, np.arange(90) // 45, **OPTIONS | {"layers": [0]})
    assert "length" in get_finding_kinds(result.summary["findings"])


def test_scan_combines_pooled_and_cached_positions(llama):
    options = OPTIONS | {"position": ["last", "all"], "layers": [0]}
    comparison = probing.scan(llama, *make_documents(["of", "China"]), **options)
    assert comparison.table.set_index("position").peak.idxmax() == "all"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position": "last", "pooling": "attention"}, "Set position=all"),
        ({"pooling": "max"}, "probe.pooling=max is not one of logmeanexp, attention"),
        ({"kind": "mean_difference"}, "requires probe.kind=logistic"),
        ({"devices": 2}, "devices"),
    ],
)
def test_invalid_combination_raises_before_weights_load(llama, loaded_model_names, options, message):
    with pytest.raises(ProbingError, match=message):
        probing.probe(llama, *make_documents(["of", "China"]), **OPTIONS | options)
    assert not loaded_model_names


def test_one_activation_per_row_is_rejected(llama, result):
    texts, labels = make_documents(["of", "China"])
    with pytest.raises(ProbingError, match="extract position=text_mean"):
        probing.extract(llama, texts, position="text_all")
    with pytest.raises(ProbingError, match="fit_probes takes one activation per row"):
        probing.fit_probes(torch.randn(1, 90, 4), labels, position="all")
    with pytest.raises(ProbingError, match="Pass texts instead of activations"):
        result.predict(torch.randn(3, 5, 32))


def test_only_a_guessed_positive_class_gets_a_finding(llama, result):
    texts, labels = make_documents(["of", "China"], row_count=40)
    guessed = probing.probe(llama, texts, np.array(["safe", "unsafe"])[labels], **OPTIONS | {"layers": [0], "C": 1})
    assert "guessed_positive" in get_finding_kinds(guessed.summary["findings"])
    assert "guessed_positive" not in get_finding_kinds(result.summary["findings"])


def test_out_of_memory_in_the_solver_names_a_remedy(llama, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr("probing.probes.module.fit_split", raise_out_of_memory)
    with pytest.raises(ProbingError, match=r"ran out of memory.*dataset\.limit.*probe\.memory_gb"):
        probing.probe(llama, *make_documents(["of", "China"], row_count=40), **OPTIONS)


def test_memory_check_includes_the_transfer_sets(llama, monkeypatch):
    texts, labels = make_documents(["of", "China"], row_count=40)
    transfer_texts, transfer_labels = make_documents(["of", "China"], row_count=20, seed=1)
    pd.DataFrame({"text": transfer_texts, "label": transfer_labels}).to_csv("transfer.csv", index=False)
    token_count = sum(len(ids) - 1 for ids in tiny_models.build_tokenizer()(texts).input_ids)
    free_bytes = 3 * token_count * 32 * 4  # Three float32 copies of one layer, which suffice without the transfer set.
    monkeypatch.setattr("probing.extraction.token_activations.get_free_bytes", lambda device: free_bytes)
    with pytest.raises(ProbingError, match="including those of the transfer sets"):
        probing.probe(llama, texts, labels, transfer=["transfer.csv"], precision="fp32", **OPTIONS)
