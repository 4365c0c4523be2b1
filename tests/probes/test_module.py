"""Tests that test rows never influence a probe, and that the memory budget does not change the results."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import probing
from probing.probes import module
from tests.helpers.synthetic import make_planted_activations


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.slow
def test_fit_ignores_test_rows_for_probes_c_and_best_layer(task):
    activations, labels = make_planted_activations(shifts=(0.8, 0.9, 1.0))
    labels = labels + activations[0, :, 1].numpy() * (task == "regression")
    split = np.where(np.arange(300) % 5 < 2, "test", "train")
    is_test, groups = split == "test", np.arange(300) // 10 * 2 + (split == "test")

    def fit_and_read_probes(name, activations, labels):
        result = probing.fit_probes(activations, labels, groups, split=split, task=task)
        stored = load_file(result.save(name) / "probes.safetensors")
        return stored["weight"].tolist(), stored["bias"].tolist(), result.layers.C.tolist(), result.best_layer

    expected = fit_and_read_probes("first", activations, labels)
    assert fit_and_read_probes("labels", activations, np.where(is_test, 1 - labels, labels)) == expected
    assert (
        fit_and_read_probes(
            "activations", torch.where(torch.tensor(is_test)[:, None], 50 * activations.flip(0), activations), labels
        )
        == expected
    )
    assert fit_and_read_probes("control", activations, np.where(is_test, labels, 1 - labels)) != expected


def test_kfold_predicts_each_row_once_without_label_leakage():
    # There are enough features to memorize any leaked label.
    activations, labels = make_planted_activations(row_count=200, shifts=[0] * 8, feature_count=300)
    result = probing.fit_probes(activations, labels, np.arange(200) // 4, split="kfold", C=10)
    assert result.predictions.row.tolist() == list(range(200))
    assert result.predictions.label.tolist() == labels.tolist()
    assert result.layers.accuracy.max() < 0.62
    assert result.predictions.layer.nunique() > 1, "Each fold must select its layer independently."
    assert (result.predict(activations).prediction == labels).all(), "The final probes must train on every row."


def test_chunked_fit_matches_unchunked_fit(monkeypatch, device):
    activations, labels = make_planted_activations(shifts=(0, 0.5, 1, 1.5, 2), class_count=3)
    layer_counts, fit_split = [], module.fit_split
    monkeypatch.setattr(
        module,
        "fit_split",
        lambda activations, *arguments: layer_counts.append(len(activations)) or fit_split(activations, *arguments),
    )
    unchunked, chunked = (
        probing.fit_probes(activations, labels, accelerator=device, memory_gb=memory_gb) for memory_gb in (None, 0.001)
    )
    assert layer_counts == [5, 3, 2]
    assert unchunked.layers.C.equals(chunked.layers.C) and unchunked.layers.accuracy.equals(chunked.layers.accuracy)
    np.testing.assert_allclose(unchunked.layers.objective, chunked.layers.objective, rtol=1e-5)


def test_split_keeps_duplicate_activations_together():
    activations, labels = make_planted_activations(row_count=100, shifts=[0], feature_count=200)
    result = probing.fit_probes(activations.repeat(1, 2, 1), np.tile(labels, 2))
    assert (result.predictions.row % 100).value_counts().eq(2).all()
    assert result.points.concept_depth is None
