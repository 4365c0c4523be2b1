"""Tests that serialization round-trips a run, and that invalid files are rejected."""

import json
from pathlib import Path

import numpy as np
import pytest

import probing
from probing import ProbingError
from probing.runs.serialization import deserialize_run, serialize_run, serialize_summary
from tests.helpers.synthetic import make_planted_activations


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_undefined_values_round_trip_as_null(task):
    activations, labels = make_planted_activations()
    activations[0] = 0  # A constant layer has no rank correlation, and the first layer has no variation rate.
    run = probing.fit_probes(activations, labels, task=task)._run
    stored = serialize_run(run)
    layer = json.loads(json.dumps(stored.results, allow_nan=False))["layers"][0]
    assert layer["variation_rate"] is None and (task == "classification" or layer["spearman_interval"] == [None, None])
    restored = deserialize_run(stored)
    assert serialize_summary(restored) == stored.results
    assert (restored.config, restored.model, restored.spec, restored.points) == (
        run.config,
        run.model,
        run.spec,
        run.points,
    )
    np.testing.assert_array_equal(restored.curve.scores.resamples, run.curve.scores.resamples)


@pytest.mark.parametrize("override", [{"peak": None}, {"layers": [{}]}, {"dataset": {}}, {"chance": "high"}])
@pytest.mark.slow
def test_load_rejects_invalid_results_entry(override):
    path = probing.fit_probes(*make_planted_activations(100)).save("run") / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | override))
    with pytest.raises(ProbingError, match="is corrupted"):
        probing.load(Path("run"))
