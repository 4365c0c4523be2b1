"""`probe.kind=mlp`: what it can and cannot learn, and the independence of the networks in a batch."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import probing
from probing.config.schema import ProbeConfig
from probing.probes.estimators.mlp import MLPEstimator
from probing.probes.optim.losses import create_loss


def make_xor_activations(row_count, feature_count=16):
    """Return activations [2, rows, features] and labels. Layer 0 is noise, and layer 1 has a rotated XOR."""
    generator = torch.Generator().manual_seed(0)
    activations = torch.randn(2, row_count, feature_count, generator=generator)
    bits = torch.randint(2, (row_count, 2), generator=generator)
    activations[1, :, :2] += 2.5 * (2 * bits - 1)
    rotation = torch.linalg.qr(torch.randn(feature_count, feature_count, generator=generator)).Q
    return 30 * activations @ rotation + 200, bits[:, 0] ^ bits[:, 1]


def create_estimator(activations, labels, groups=None):
    return MLPEstimator(
        activations,
        labels,
        torch.arange(len(labels), device=labels.device),
        create_loss(2),
        ProbeConfig("mlp"),
        2,
        groups,
    )


def test_mlp_solves_xor_and_stays_at_chance_on_noise():
    activations, labels = make_xor_activations(600)
    linear = probing.fit_probes(activations, labels.numpy(), resamples=100).layers
    result = probing.fit_probes(activations, labels.numpy(), kind="mlp", search_folds=2, resamples=100)
    noise_layer, xor_layer = result.layers.itertuples()
    assert linear.accuracy.max() < 0.65 and xor_layer.accuracy > 0.93 and result.best_layer == 1
    assert noise_layer.auc_low < 0.5 < noise_layer.auc_high and xor_layer.control_accuracy < 0.65
    assert result.layers.converged.all()

    tensors = load_file(result.save("run") / "probes.safetensors")
    network = nn.Sequential(
        nn.Linear(16, len(tensors["hidden_weight"][1])), nn.ReLU(), nn.Linear(len(tensors["hidden_weight"][1]), 1)
    )
    for module, name in ((network[0], "hidden"), (network[2], "output")):
        module.load_state_dict({"weight": tensors[f"{name}_weight"][1], "bias": tensors[f"{name}_bias"][1, 0]})
    predictions = probing.load("run").predict(activations)
    np.testing.assert_allclose(predictions.probability, network(activations[1]).sigmoid().detach()[:, 0], atol=1e-4)


@torch.no_grad()
def test_probe_is_independent_of_other_layers_probes_and_masked_rows(device):
    activations, labels = (tensor.to(device) for tensor in make_xor_activations(200))
    mask, C = torch.arange(200, device=device) < 150, torch.ones(2, dtype=torch.float64, device=device)
    masks = torch.stack([torch.ones_like(mask), mask])
    batch = create_estimator(activations, labels).fit(torch.stack([labels.flip(0), labels]), masks, C)
    single = create_estimator(activations[1:], labels).fit(labels.where(mask, 1 - labels)[None], mask[None], C[:1])
    expected = single.probes[0](activations[1:])[0]
    assert expected.std() > 1
    torch.testing.assert_close(batch.probes[1](activations)[1], expected, atol=0.05, rtol=0)


@torch.no_grad()
def test_early_stopping_holds_out_whole_groups():
    """Each noise row occurs four times, so validation rows that split a group would reward memorization."""
    activations, labels = make_xor_activations(60, feature_count=64)
    activations, labels = activations[:1].repeat(1, 4, 1), labels.repeat(4)
    accuracies = []
    for groups in (np.arange(240) % 60, None):
        result = create_estimator(activations, labels, groups).fit(
            labels[None], torch.ones(1, 240).bool(), torch.ones(1)
        )
        probabilities = result.probes[0](activations)[0, :, 0].sigmoid()
        accuracies.append(probabilities.where(labels == 1, 1 - probabilities).mean())
    assert accuracies[0] < 0.7 and accuracies[1] > 0.9


@pytest.mark.exhaustive
def test_mlp_supports_regression_classes_folds_description_length_and_threshold():
    activations, labels = make_xor_activations(4600, feature_count=6)
    train, options = activations[:, :600], {"kind": "mlp", "resamples": 100}
    centered = (train[1] - 200) / 30
    targets = 1e4 + 50 * centered[:, 0].abs().double().numpy()
    regression = probing.fit_probes(train, targets, task="regression", standardize=False, search_folds=2, **options)
    assert regression.layers.r2[0] < 0.05 and regression.layers.r2[1] > 0.9

    classes = np.digitize(targets, np.quantile(targets, [1 / 3, 2 / 3]))
    result = probing.fit_probes(train, classes, split="kfold", folds=2, search_folds=2, mdl=True, **options)
    assert result.layers.accuracy[0] < 0.42 and result.layers.accuracy[1] > 0.75
    assert result.layers.compression[0] < 1.02 and result.layers.compression[1] > 1.2

    binary = probing.fit_probes(train, labels[:600].numpy(), **options)
    for layer in (0, 1):
        flagged = binary.predict(activations[:, 600:], layer, false_positive_rate=0.1).prediction
        assert flagged[labels[600:].numpy() == 0].mean() == pytest.approx(0.1, abs=0.06)
