"""Tests of the oneDNN-packed matrix stack against the dense one."""

import pytest
import torch

import probing
from probing.probes.optim import matrices
from probing.runtime import matmul
from tests.helpers.synthetic import make_planted_activations


def test_packed_matrices_give_same_objective_as_dense(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(matmul, "_has_onednn", lambda: True)
    monkeypatch.setattr(matrices, "_MIN_PACKED_ELEMENT_COUNT", 2**17)
    calls, multiply = [], matrices._PackedStack.multiply_left
    monkeypatch.setattr(
        matrices._PackedStack, "multiply_left", lambda *arguments: calls.append(1) or multiply(*arguments)
    )
    activations, labels = make_planted_activations(900, (0.5, 1), feature_count=256)
    packed = probing.fit_probes(activations, labels, C=0.01, accelerator="cpu").layers
    assert len(calls) > 10
    monkeypatch.setattr(matmul, "_has_onednn", lambda: False)
    calls.clear()
    dense = probing.fit_probes(activations, labels, C=0.01, accelerator="cpu").layers
    assert dense.objective.tolist() == pytest.approx(packed.objective, 1e-5)
    assert not calls
