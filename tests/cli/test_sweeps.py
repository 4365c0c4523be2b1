"""Sweeps, launchers and DDP."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from hydra.plugins.sweeper import Sweeper

import probing
from probing.cli import jobs
from probing.models.loading import loader
from tests.helpers import tiny_models
from tests.helpers.paths import ROOT
from tests.helpers.processes import get_loopback_environment


def read_sweep_results(directory):
    return {path.parent.name: json.loads(path.read_text()) for path in Path(directory).glob("*/results.json")}


def test_sweep_loads_each_model_once_regardless_of_override_order(run_command, llama, loaded_model_names):
    gpt2 = tiny_models.save_model(Path("gpt2").resolve(), "gpt2")
    grid = "noise=none,paper", "model=hf", f"model.name={llama},{gpt2}"
    run_command("train", "-m", *grid, "dataset.limit=100", "hydra.sweep.dir=sweep")
    assert loaded_model_names == [llama, gpt2]
    assert len(loader._model_cache) == 1
    assert len(read_sweep_results("sweep")) == len(pd.read_csv("sweep/summary.csv")) == 4
    page = Path("sweep/report.html").read_text()
    assert "paper \N{MINUS SIGN} none" in page, "noise does not change the split, so the contrast is paired"
    Path("sweep/report.html").unlink()
    run_command("report", "sweep")
    assert Path("sweep/report.html").read_text() == page


@pytest.mark.exhaustive
def test_sweep_reports_failed_job_and_retries_only_that_job(run_command, llama):
    tiny_models.GEOGRAPHY[:60].to_csv("good.csv")
    arguments = "-m", "model=hf", f"model.name={llama}", "dataset=file", "dataset.path=late.csv,good.csv"
    with pytest.raises(SystemExit, match="1 of 2"):
        run_command("train", *arguments, "hydra.sweep.dir=sweep")
    assert str(Path("late.csv").resolve()) in Path("sweep/report.html").read_text()
    assert pd.read_csv("sweep/summary.csv").error.str.contains("late.csv").sum() == 1
    finished = read_sweep_results("sweep")
    assert len(finished) == 1

    tiny_models.GEOGRAPHY[60:120].to_csv("late.csv")
    run_command("train", *arguments, "hydra.sweep.dir=sweep")
    assert len(read_sweep_results("sweep")) == 2 and all(
        read_sweep_results("sweep")[name] == finished[name] for name in finished
    )
    assert str(Path("late.csv").resolve()) not in Path("sweep/report.html").read_text()
    assert pd.read_csv("sweep/summary.csv").error.isna().all()

    tiny_models.GEOGRAPHY[:80].to_csv("good.csv")
    with pytest.raises(SystemExit, match="1 of 2"):
        run_command("train", *arguments, "hydra.sweep.dir=sweep")
    page = Path("sweep/report.html").read_text()
    assert "different run" in page
    run_command("report", "sweep")
    assert Path("sweep/report.html").read_text() == page

    tiny_models.GEOGRAPHY[:60].to_csv("good.csv")
    run_command("train", *arguments, "hydra.sweep.dir=sweep")
    assert not list(Path("sweep").glob("*.refused"))


@pytest.mark.exhaustive
def test_sweep_resumes_after_interrupt(run_command, llama, monkeypatch):
    arguments = "-m", "model=hf", f"model.name={llama}", "dataset.limit=60", "seed=0,1,2", "hydra.sweep.dir=sweep"
    seeds, run_pipeline = [], jobs.run_pipeline

    def interrupt_second_job(extractor, data, config, *args):
        seeds.append(config.seed)
        if seeds == [0, 1]:
            raise KeyboardInterrupt
        return run_pipeline(extractor, data, config, *args)

    monkeypatch.setattr(jobs, "run_pipeline", interrupt_second_job)
    with pytest.raises(SystemExit):
        run_command("train", *arguments)
    run_command("report", "sweep")
    assert "was killed" in Path("sweep/report.html").read_text()
    run_command("train", *arguments)
    assert seeds == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("name", "job_count"),
    {"rq1": 27, "rq2": 81, "rq3": 63, "noise": 18, "precision": 27, "laptop": 20, "smollm": 38}.items(),
)
@pytest.mark.exhaustive
def test_experiment_expands_to_valid_jobs_grouped_by_model(run_command, monkeypatch, name, job_count):
    """Composing a job takes 0.25 s, so only the first job with each override is composed."""
    all_jobs, configs, validate = [], [], Sweeper.validate_batch_is_legal

    def validate_subset(sweeper, batch):
        all_jobs.extend(batch)
        first_job_by_override = {override: job for job in reversed(batch) for override in job}
        batch[:] = [job for job in batch if job in first_job_by_override.values()]
        validate(sweeper, batch)

    monkeypatch.setattr(Sweeper, "validate_batch_is_legal", validate_subset)
    monkeypatch.setattr("probing.cli.jobs.run_training_job", lambda config, *_: configs.append(config))
    run_command("train", f"experiment={name}", "hydra.sweeper.report=false")
    assert len(all_jobs) == job_count and len({config.dataset.name for config in configs}) > 1
    models = [tuple(item for item in job if item.startswith(("model=", "precision="))) for job in all_jobs]
    assert sum(first != second for first, second in zip(models, [None, *models])) == len(set(models))


@pytest.mark.drawn
@pytest.mark.exhaustive
def test_submitit_launcher_matches_basic_launcher(run_command, llama):
    pytest.importorskip("submitit")
    arguments = [
        "-m",
        "model=hf",
        f"model.name={llama}",
        "dataset.limit=60",
        "noise=none,paper",
        "trainer.accelerator=cpu",
    ]
    run_command("train", *arguments, "hydra.sweep.dir=basic/sweep")
    Path("cache").rename("old_cache")
    launcher = ["hydra/launcher=submitit_local", "hydra.sweep.dir=launched/sweep"]
    subprocess.run([sys.executable, ROOT / "train.py", *arguments, *launcher], check=True)
    basic, launched = read_sweep_results("basic/sweep"), read_sweep_results("launched/sweep")
    assert {name: run["layers"] for name, run in basic.items()} == {
        name: run["layers"] for name, run in launched.items()
    }
    assert Path("basic/sweep/report.html").read_text() == Path("launched/sweep/report.html").read_text()


@pytest.mark.parametrize(("row_count", "execution"), [(1, "auto"), (7, "auto"), (300, "auto"), (300, "streamed")])
@pytest.mark.exhaustive
def test_ddp_extraction_matches_reference_activations(llama, loaded_model_names, row_count, execution):
    tiny_models.GEOGRAPHY[:row_count].to_csv("rows.csv")
    arguments = ["model=hf", f"model.name={llama}", "dataset=file", "dataset.path=rows.csv", "token_budget=24"]
    ranks = ["trainer.accelerator=cpu", "trainer.devices=2", f"model.execution={execution}"]
    subprocess.run(
        [sys.executable, ROOT / "extract.py", *arguments, *ranks],
        check=True,
        timeout=200,
        env=get_loopback_environment(),
    )
    assert len(list(Path("cache").rglob("*.safetensors"))) == min(row_count, 2), "one shard per rank with rows"
    texts = tiny_models.GEOGRAPHY.text[:row_count]
    cached = probing.extract(llama, texts, accelerator="cpu")
    assert not loaded_model_names
    input_ids = tiny_models.build_tokenizer()(list(texts)).input_ids
    expected = tiny_models.compute_reference_activations(tiny_models.build_model(), input_ids)
    assert tiny_models.compute_relative_error(cached, expected) < 1e-5


@pytest.mark.exhaustive
def test_ddp_ranks_complete_several_extractions_with_trailing_flag(llama, train, loaded_model_names):
    Path("presets").mkdir()
    options = ["dataset.limit=60", "baselines.zero_shot=true", "transfer=[geography]", "trainer.accelerator=cpu"]
    arguments = [f"model.name={llama}", *options, "trainer.devices=2", "--config-dir", "presets"]
    subprocess.run(
        [sys.executable, ROOT / "extract.py", *arguments], check=True, timeout=200, env=get_loopback_environment()
    )
    assert train(*options)["baselines"]["zero_shot"] is not None
    assert not loaded_model_names


def test_sweep_rejects_ddp(run_command, capsys):
    with pytest.raises(SystemExit):
        run_command("extract", "-m", "seed=0,1", "trainer.devices=2")
    assert "submitit_slurm" in capsys.readouterr().err


def test_slurm_preset_requests_one_gpu_per_job(run_command, capsys):
    pytest.importorskip("submitit")
    run_command("train", "hydra/launcher=submitit_slurm", "--cfg", "hydra", "--package", "hydra.launcher")
    printed = capsys.readouterr().out
    assert "SlurmLauncher" in printed and "gres: gpu:1" in printed


@pytest.mark.parametrize(("has_slurm", "message"), [(False, "submitit_slurm.*sbatch"), (True, "invalid partition")])
def test_missing_or_failing_sbatch_exits_with_error_message(run_command, monkeypatch, tmp_path, has_slurm, message):
    pytest.importorskip("submitit")
    for name in ("sbatch", "srun") if has_slurm else ():
        Path(name).write_text("#!/bin/sh\necho 'sbatch: error: invalid partition' >&2; exit 1\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match=f"^Error: .*{message}"):
        run_command("train", "-m", "seed=0,1", "hydra/launcher=submitit_slurm")
