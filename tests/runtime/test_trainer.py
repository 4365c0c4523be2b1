"""The isolation of the Lightning Trainer from the caller's working directory and grad mode."""

from pathlib import Path

import torch

import probing
from tests.helpers import tiny_models
from tests.helpers.synthetic import make_planted_activations


def test_trainer_ignores_slurm_checkpoint_in_working_directory(llama, monkeypatch):
    for name, value in {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "probe", "SLURM_JOB_ID": "7"}.items():
        monkeypatch.setenv(name, value)
    Path("hpc_ckpt_1.ckpt").write_text("unrelated checkpoint")
    assert len(probing.probe(llama, tiny_models.GEOGRAPHY.text[:60], tiny_models.GEOGRAPHY.label[:60]).layers) == 3


def test_fit_preserves_disabled_grad_mode():
    with torch.no_grad():
        probing.fit_probes(*make_planted_activations(60), C=1, resamples=100)
        assert not torch.is_grad_enabled()
