"""The batched fit of several targets, against a separate fit of each."""

import numpy as np
import pandas as pd
import pytest
import torch

from probing.config.presets import build_config
from probing.config.targets import expand_targets
from probing.data.loading import load_examples
from probing.data.preparation import prepare_targets, validate_data
from probing.extraction.storage.activations import Activations
from probing.extraction.storage.in_memory import InMemoryStore
from probing.pipeline.fitting import run_trainer
from probing.probes.module import ProbeTrainingModule
from probing.probes.shared_module import SharedTrainingModule


@pytest.mark.parametrize(
    ("settings", "metric"),
    [
        ({"probe": {"search_folds": 3}}, "accuracy"),
        pytest.param(
            {"task": "regression", "split": "kfold", "folds": 2, "probe": {"search_folds": 3, "memory_gb": 0.001}},
            "r2",
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["classes", "kfold_regression_in_steps"],
)
def test_each_target_equals_its_separate_fit(settings, metric, device):
    rng = np.random.default_rng(0)
    tensor = torch.tensor(rng.normal(size=(3, 200, 100))).float()
    labels = pd.DataFrame(
        {"early": tensor[0, :, :30].sum(1), "late": 50 * tensor[2, :, 0], "noise": rng.normal(size=200)}
    )
    if metric == "accuracy":
        labels = (labels > 0).astype(int).assign(late=np.digitize(labels.late, [-20, 20]))
    labels.assign(text=[f"text {index}" for index in range(200)]).to_csv("data.csv")
    config = expand_targets(build_config({"dataset": {"path": "data.csv", "label": list(labels)}}, settings))[0]
    rows = load_examples(config.dataset, config)
    targets = prepare_targets([validate_data(target, config) for target in rows.list_targets()], config, None)
    activations = Activations(InMemoryStore([0, 1, 2], 200, tensor), torch.tensor(rows.source_indices))
    shared, separate = (
        [ProbeTrainingModule(data, activations, [activations], metric, config.probe) for data in targets]
        for _ in range(2)
    )
    for module in (SharedTrainingModule(shared, metric), *separate):
        run_trainer(module, torch.device(device, 0) if device == "cuda" else torch.device(device), [])

    assert (len(shared[0].step_outputs) > 1) == (metric == "r2")
    results = [(first.collect_results(), second.collect_results()) for first, second in zip(shared, separate)]
    assert len({tuple(actual.C[:, -1].tolist()) for actual, _ in results}) == 3
    for actual, expected in results:
        assert actual.converged.all() and torch.equal(actual.C, expected.C)
        torch.testing.assert_close(actual.objective, expected.objective, rtol=2e-5, atol=0)
        torch.testing.assert_close(vars(actual.probes.directions), vars(expected.probes.directions))
        for name in ("logits", "control_logits", "transfer_logits", "components"):
            torch.testing.assert_close(
                getattr(actual, name), getattr(expected, name), rtol=0, atol=0.01 * float(expected.logits.std()) + 0.01
            )
