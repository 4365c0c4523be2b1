"""The caller's global torch settings affect neither the cached activations nor the probes, and are restored."""

from contextlib import contextmanager
from functools import partial

import pandas as pd
import pytest
import torch

import probing
from probing.models.wrapper import ModelWrapper
from tests.helpers import tiny_models

DATA = tiny_models.GEOGRAPHY[:80]


@contextmanager
def override_setting(value, getter, setter):
    """Apply a global setting, and assert on exit that the code under test has left it unchanged."""
    previous_value = getter()
    setter(value)
    try:
        yield
        assert getter() == value
    finally:
        setter(previous_value)


def override_fp32_precision(backend, value):
    return override_setting(value, lambda: backend.fp32_precision, partial(setattr, backend, "fp32_precision"))


CALLER_SETTINGS = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "matmul": lambda _: override_setting(
        "medium", torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    "mkldnn": lambda _: override_fp32_precision(torch.backends.mkldnn.matmul, "bf16"),
    "tf32": lambda _: override_fp32_precision(torch.backends.cuda.matmul, "tf32"),
    "all backends": lambda _: override_fp32_precision(torch.backends, "tf32"),
    "dtype": lambda _: override_setting(torch.bfloat16, torch.get_default_dtype, torch.set_default_dtype),
    "device": lambda _: torch.device("meta"),
    "inference": lambda _: torch.inference_mode(),
}


@pytest.mark.parametrize("setting", CALLER_SETTINGS)
@pytest.mark.exhaustive
def test_results_are_independent_of_caller_setting(llama, device, setting, monkeypatch):
    def compute_outputs(cache_dir):
        options = {"accelerator": device, "precision": "fp32", "cache_dir": cache_dir}
        result = probing.probe(llama, DATA.text, DATA.label, **options)
        return probing.extract(llama, DATA.text, **options), result.layers, result.predict(DATA.text[:5])

    # Reduced-precision matmuls have no effect on some processors, so the settings are also checked directly.
    def record_precisions(*args, **inputs):
        precisions.update([torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision])
        return run_with_hooks(*args, **inputs)

    expected_activations, expected_layers, expected_predictions = compute_outputs("default_cache")
    precisions, run_with_hooks = set(), ModelWrapper.run_with_hooks
    monkeypatch.setattr(ModelWrapper, "run_with_hooks", record_precisions)
    with CALLER_SETTINGS[setting](device):
        activations, layers, predictions = compute_outputs("overridden_cache")
    assert precisions and precisions <= {"ieee", "none"}
    assert torch.equal(activations, expected_activations)
    pd.testing.assert_frame_equal(layers, expected_layers, check_exact=True)
    pd.testing.assert_frame_equal(predictions, expected_predictions, check_exact=True)
