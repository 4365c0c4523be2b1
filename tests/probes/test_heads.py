"""The fit of one probe per head, and the selection of each layer's best head, on synthetic activations."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.preprocessing import StandardScaler

from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import Split
from probing.models.projections import ProjectionShape
from probing.probes.heads import fit_heads
from probing.probes.optim.losses import create_loss

SHAPES = [ProjectionShape(3, 4), ProjectionShape(2, 5)]
LABELS, TRAIN, TEST = np.arange(200) % 2, np.arange(120), np.arange(120, 200)
SPLIT = Split(TRAIN, TEST, TRAIN // 2 % 4, np.random.default_rng(0).permutation(TRAIN))


def make_activations():
    """Return activations in which the labels are in head 1 of layer 0 and in head 0 of layer 1."""
    activations = torch.randn(2, 200, 12, generator=torch.Generator().manual_seed(0))
    activations[1, :, 10:] = 0
    activations[0, :, 4] += 2 * torch.tensor(LABELS)
    activations[1, :, 4] += 2 * torch.tensor(LABELS)
    return activations


def fit_all_heads(activations, max_probe_count=4):
    labels = torch.tensor(LABELS, device=activations.device)
    return fit_heads(activations, SHAPES, labels, SPLIT, create_loss(2), ProbeConfig(C=[0.5]), max_probe_count)


def test_each_head_matches_scikit_learn(device):
    activations = make_activations()
    layer_fit, head_fit = fit_all_heads(activations.to(device))
    heads = [*activations[0].split(4, 1), *activations[1, :, :10].split(5, 1)]
    for head, logits, search_loss in zip(heads, head_fit.logits, head_fit.search_loss, strict=True):
        features = StandardScaler().fit(head[TRAIN].double()).transform(head.double())
        classifier, folds = LogisticRegression(alpha=2, tol=1e-10), PredefinedSplit(SPLIT.search_folds)
        held_out = cross_val_predict(classifier, features[TRAIN], LABELS[TRAIN], cv=folds, method="predict_proba")
        expected_logits = classifier.fit(features[TRAIN], LABELS[TRAIN]).decision_function(features[TEST])
        np.testing.assert_allclose(logits[:, 0], expected_logits, atol=0.02)
        assert search_loss == pytest.approx(log_loss(LABELS[TRAIN], held_out), rel=0.02)
    assert head_fit.best_heads.tolist() == [1, 0]
    layer_logits = layer_fit.probe(activations.to(device))[:, TEST].cpu()
    torch.testing.assert_close(layer_logits, head_fit.logits[[1, 3]], atol=1e-5, rtol=0)


def test_test_rows_do_not_select_head():
    activations = make_activations()
    activations[0, TEST, 4:8] = 0
    activations[0, TEST, 8:] = 10 * torch.tensor(LABELS[TEST, None]).float()
    layer_fit, head_fit = fit_all_heads(activations)
    assert head_fit.best_heads[0] == 1
    assert torch.equal(layer_fit.probe.weight, fit_all_heads(make_activations())[0].probe.weight)


@pytest.mark.parametrize("max_probe_count", [2, 4])
def test_control_selects_its_own_head(max_probe_count):
    activations = make_activations()
    activations[0, TRAIN, 8] += 2 * torch.tensor(LABELS[TRAIN][SPLIT.control_indices])
    layer_fit, _ = fit_all_heads(activations, max_probe_count)
    assert layer_fit.probe.weight[0, 0].nonzero()[:, 0].tolist() == [4, 5, 6, 7]
    assert layer_fit.control.weight[0, 0].nonzero()[:, 0].tolist() == [8, 9, 10, 11]
