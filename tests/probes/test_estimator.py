"""Tests that a non-linear kind of probe needs only a `Probe`, an `Estimator` and a registry entry."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import log_loss
from torch import Tensor

import probing
from probing import ProbingError
from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import Split
from probing.probes.cross_validation import fit_split
from probing.probes.estimator import BatchFitResult, Estimator
from probing.probes.estimators.logistic import LogisticEstimator
from probing.probes.estimators.registry import ESTIMATORS
from probing.probes.linear import LinearProbe
from probing.probes.optim.losses import create_loss
from probing.probes.probe import Probe
from tests.helpers import tiny_models
from tests.helpers.synthetic import make_planted_activations

HIDDEN_SIZE = 8


@dataclass(frozen=True)
class TanhProbe(Probe):
    """A network with one hidden layer."""

    hidden_weight: Tensor  # [layers, hidden, features]
    hidden_bias: Tensor  # [layers, 1, hidden]
    output_weight: Tensor  # [layers, outputs, hidden]

    @property
    def feature_count(self):
        return self.hidden_weight.shape[-1]

    def compute_scores(self, activations):
        return (activations.float() @ self.hidden_weight.mT + self.hidden_bias).tanh() @ self.output_weight.mT


class TanhEstimator(Estimator):
    """An estimator that trains all layers and probes of a batch together with Adam."""

    probe_class = TanhProbe

    @torch.enable_grad()
    def fit(self, labels, masks, C, warm_start=None):
        data = self.standardized
        features = data.features.matrix.to_dense()
        targets = torch.stack([data.encode_labels(probe_labels) for probe_labels in labels])
        generator = torch.Generator().manual_seed(0)
        shapes = (HIDDEN_SIZE, features.shape[-1]), (1, HIDDEN_SIZE), (targets.shape[1], HIDDEN_SIZE)
        initial_values = [0.1 * torch.randn(shape, generator=generator).to(features) for shape in shapes]
        parameters = [value.repeat(len(features), len(masks), 1, 1).requires_grad_() for value in initial_values]
        optimizer = torch.optim.Adam(parameters, lr=0.1)
        for _ in range(80):
            logits = TanhProbe(*parameters).compute_scores(features[:, None]).mT
            penalty = sum(parameter.square().sum((2, 3)) for parameter in parameters) / (2 * C[:, None])
            objective = (self.loss.compute_loss(logits, targets)[:, :, 0] * masks).sum(-1) + penalty
            optimizer.zero_grad()
            objective.sum().backward()
            optimizer.step()

        probes = []
        for weight, bias, output_weight in zip(*(parameter.detach().unbind(1) for parameter in parameters)):
            raw_weight = weight / data.feature_scale
            probes.append(TanhProbe(raw_weight, bias - data.feature_mean @ raw_weight.mT, output_weight))
        return BatchFitResult(probes, objective.detach(), objective.isfinite())


@pytest.fixture(autouse=True)
def register_tanh_estimator(monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "tanh", TanhEstimator)


def compute_reference_probabilities(tensors, layer, activations):
    """Apply the stored tensors of a binary `TanhProbe` to one layer's activations [rows, features] with NumPy."""
    weight, bias, output_weight = (
        tensors[name][layer].double().numpy() for name in ("hidden_weight", "hidden_bias", "output_weight")
    )
    return 1 / (1 + np.exp(-np.tanh(activations.double().numpy() @ weight.T + bias) @ output_weight[0]))


def test_registered_kind_supports_probe_save_load_predict_evaluate_and_monitor():
    model, tokenizer = tiny_models.build_model(), tiny_models.build_tokenizer()
    train, new = tiny_models.GEOGRAPHY[:60], tiny_models.GEOGRAPHY[60:100]
    options = {"model": model, "tokenizer": tokenizer}
    fitted = probing.probe(model, train.text, train.label, tokenizer=tokenizer, kind="tanh", C=10, resamples=100)
    run_directory = fitted.save("run")
    result, tensors = probing.load(run_directory), load_file(run_directory / "probes.safetensors")
    assert result.card["kind"] == "tanh" and result.summary == fitted.summary and "weight" not in tensors

    activations = probing.extract(model, new.text, tokenizer=tokenizer)
    expected = np.array([compute_reference_probabilities(tensors, *pair) for pair in enumerate(activations)])
    assert expected[1].std() > 0.05
    np.testing.assert_allclose(result.predict(new.text, 1, **options).probability, expected[1], atol=1e-3)
    np.testing.assert_allclose(result.predict(activations, 1).probability, expected[1], atol=1e-3)
    pd.testing.assert_frame_equal(result.predict(activations), fitted.predict(activations))

    accuracies = ((expected > 0.5) == new.label.to_numpy(bool)).mean(1)
    np.testing.assert_allclose(result.evaluate(new.text, new.label, **options).accuracy, accuracies)
    np.testing.assert_allclose(result.evaluate(activations, new.label).accuracy, accuracies)

    inputs = tokenizer(new.text.tolist(), padding=True, padding_side="right", return_tensors="pt")
    with result.monitor(model, 1, tokenizer=tokenizer) as monitor, torch.no_grad():
        model(**inputs)
    last_token_probabilities = monitor.probabilities[torch.arange(len(new)), inputs.attention_mask.sum(1) - 1]
    np.testing.assert_allclose(last_token_probabilities, expected[1], atol=1e-3)

    assert torch.equal(result.direction(1), tensors["mean_difference"][1, 0])
    with pytest.raises(ProbingError, match=r'kind="probe".*TanhProbe'):
        result.direction(kind="probe")


def test_registered_kind_gets_search_control_description_length_and_threshold():
    activations = torch.randn(2, 1600, 3, generator=torch.Generator().manual_seed(0))
    labels = (activations[1, :, 0] * activations[1, :, 1] > 0).long().numpy()  # XOR, in layer 1 only.
    train, new = slice(600), slice(600, None)
    linear = probing.fit_probes(activations[:, train], labels[train], C=1, resamples=100)
    result = probing.fit_probes(activations[:, train], labels[train], kind="tanh", C=[1e-3, 1], mdl=True, resamples=100)
    noise_layer, xor_layer = result.layers.itertuples()
    assert linear.layers.accuracy[1] < 0.65 and noise_layer.accuracy < 0.6 and xor_layer.accuracy > 0.9
    assert result.best_layer == 1 and xor_layer.C == 1
    assert xor_layer.control_accuracy < 0.65
    assert noise_layer.compression < 1.05 and xor_layer.compression > 1.5
    predictions = result.predict(activations[:, new], false_positive_rate=0.2).prediction
    assert predictions[labels[new] == 0].mean() == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize("class_count", [2, 3])
def test_default_search_matches_warm_started_search(monkeypatch, class_count):
    class GridSearchEstimator(LogisticEstimator):
        search_regularization = Estimator.search_regularization

    monkeypatch.setitem(ESTIMATORS, "grid_search", GridSearchEstimator)
    activations, labels = make_planted_activations(shifts=(0.3, 2), class_count=class_count)
    indices, loss = np.arange(300), create_loss(class_count)
    split = Split(indices, indices[:0], indices % 5, indices[::-1].copy())
    expected, actual = (
        fit_split(activations, torch.tensor(labels), split, loss, ProbeConfig(kind, C=[1e-4, 1e-2, 1.0]), 2)
        for kind in ("logistic", "grid_search")
    )
    assert actual.C.tolist() == expected.C.tolist() and actual.C[0] < actual.C[1] and actual.converged.all()
    np.testing.assert_allclose(actual.search_loss, expected.search_loss, rtol=0.02)
    np.testing.assert_allclose(actual.objective, expected.objective, rtol=2e-5)
    if class_count == 2:
        held_out_probabilities = actual.fold_logits[:, split.search_folds, indices].sigmoid().numpy()
        np.testing.assert_allclose(actual.search_loss, [log_loss(labels, row) for row in held_out_probabilities])


def test_unknown_kind_lists_registered_kinds_before_model_runs():
    model, data, forward_calls = tiny_models.build_model(), tiny_models.GEOGRAPHY[:60], []
    model.get_input_embeddings().register_forward_hook(lambda *_: forward_calls.append(1))
    with pytest.raises(ProbingError, match=r"probe\.kind=.?svm.*logistic.*mean_difference.*tanh"):
        probing.probe(model, data.text, data.label, tokenizer=tiny_models.build_tokenizer(), kind="svm")
    assert not forward_calls


def test_load_rejects_unregistered_kind(monkeypatch):
    probing.fit_probes(*make_planted_activations(100, [1]), kind="tanh", C=1, resamples=100).save("run")
    monkeypatch.delitem(ESTIMATORS, "tanh")
    with pytest.raises(ProbingError, match=r"^probe\.kind=.?tanh"):
        probing.load("run")


def test_save_rejects_reserved_tensor_name(monkeypatch):
    result = probing.fit_probes(*make_planted_activations(100, [1]), C=1, resamples=100)
    monkeypatch.setattr(LinearProbe, "state_dict", lambda probe: {"weight": probe.weight, "mean": probe.bias})
    with pytest.raises(ValueError, match=r"LinearProbe.*\['mean'\]"):
        result.save("run")
