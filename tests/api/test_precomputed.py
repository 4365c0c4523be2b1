"""The layer order and the identity of runs on precomputed activations."""

import numpy as np
import pytest

import probing
from probing import ProbingError

LABELS = np.arange(100) % 2
# Integer values make every sum exact.
ACTIVATIONS = np.random.default_rng(0).integers(-99, 99, size=(2, 100, 6)).astype(np.float32)
FAST_OPTIONS = {"C": 1, "resamples": 100}


@pytest.mark.parametrize("layers", [[20, 5], [-1, 5], [5, 5, 20]])
def test_fit_probes_rejects_layers_that_are_not_ascending(layers):
    with pytest.raises(ProbingError, match="ascending order"):
        probing.fit_probes(ACTIVATIONS, LABELS, layers=layers, depth=32)


def test_fit_probes_accepts_ascending_negative_layers():
    result = probing.fit_probes(ACTIVATIONS, LABELS, layers=[5, -1], depth=32, **FAST_OPTIONS)
    assert result.layers.layer.tolist() == [5, 31]


def test_identity_covers_every_value_and_depth():
    def compute_identity(activations, depth=32):
        return probing.fit_probes(activations, LABELS, layers=[5, 20], depth=depth, **FAST_OPTIONS).summary["identity"]

    identity = compute_identity(ACTIVATIONS)
    assert identity == compute_identity(np.asfortranarray(ACTIVATIONS))
    assert identity != compute_identity(ACTIVATIONS[..., ::-1])  # Each row has the same sum.
    assert identity != compute_identity(ACTIVATIONS, depth=24)
