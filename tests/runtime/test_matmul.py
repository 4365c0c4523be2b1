"""The fallback from torch's private oneDNN operators to its default matmul."""

import pytest
import torch

import probing
from probing.probes.optim import matrices
from probing.runtime import matmul
from tests.helpers import tiny_models
from tests.helpers.synthetic import make_planted_activations


def raise_missing_operator(*args):
    raise AttributeError("'_OpNamespace' 'mkldnn' object has no attribute '_linear_pointwise'")


def compute_incorrect_product(inputs, weight, *args):
    return inputs.new_zeros(len(inputs), len(weight))


def compute_probe_objective():
    return probing.fit_probes(*make_planted_activations(1000, (3,), feature_count=256), C=0.01).layers.objective[0]


@pytest.mark.parametrize("operator", [raise_missing_operator, compute_incorrect_product])
def test_matmul_falls_back_if_onednn_operator_is_missing_or_incorrect(operator, monkeypatch, request):
    monkeypatch.setattr(matrices, "_MIN_PACKED_ELEMENT_COUNT", 2**17)
    expected_objective = compute_probe_objective()
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    matmul._has_onednn.cache_clear()
    request.addfinalizer(matmul._has_onednn.cache_clear)
    model, tokenizer = tiny_models.build_model(), tiny_models.build_tokenizer()
    expected = tiny_models.compute_reference_activations(model, tokenizer(tiny_models.TEXTS).input_ids)
    activations = probing.extract(model, tiny_models.TEXTS, tokenizer=tokenizer)
    assert tiny_models.compute_relative_error(activations, expected) < 1e-4
    assert compute_probe_objective() == pytest.approx(expected_objective, 1e-5)
