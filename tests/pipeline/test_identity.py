"""The run identity recognizes a finished run across releases, and distinguishes it from other runs."""

import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from probing.config import settings
from probing.config.schema import PointsConfig
from probing.config.settings import flatten_settings
from tests.helpers.paths import ROOT


@pytest.fixture
def run_sweep(run_command, llama):
    def run_and_read_results():
        run_command("train", "-m", f"model.name={llama}", "dataset.limit=60", "seed=1", "hydra.sweep.dir=sweep")
        return {path: path.read_bytes() for path in Path("sweep").glob("*/results.json")}

    return run_and_read_results


def test_identity_recognizes_run_after_new_setting_is_added(run_sweep, monkeypatch, capsys):
    def flatten_without_chat_date(nested):
        return {key: value for key, value in flatten_settings(nested).items() if key != "model.chat_date"}

    with monkeypatch.context() as patch:
        patch.setattr(settings, "flatten_settings", flatten_without_chat_date)
        patch.setattr("probing.cli.train.flatten_settings", flatten_without_chat_date)
        (path,) = run_sweep()
    results = json.loads(path.read_text())
    del results["config"]["model"]["chat_date"]
    path.write_text(json.dumps(results))
    assert run_sweep() == {path: json.dumps(results).encode()}
    assert "already finished" in capsys.readouterr().err


def test_run_with_other_default_value_is_not_reused(run_sweep, capsys):
    (path,) = run_sweep()
    results = json.loads(path.read_text())
    assert results["config"]["points"] == asdict(PointsConfig())
    results["config"]["points"]["concept"] = 0.8
    path.write_text(json.dumps(results))
    with pytest.raises(SystemExit):
        run_sweep()
    assert "different run" in capsys.readouterr().err


def test_finished_format_1_run_is_not_overwritten(run_command):
    stored = shutil.copytree(ROOT / "tests/stored/format1", Path("stored"))
    original_files = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    with pytest.raises(SystemExit, match="different run"):
        run_command("train", "model.name=stored/model", "dataset.limit=60", "hydra.run.dir=stored/run")
    assert {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()} == original_files


@pytest.mark.exhaustive
def test_identity_and_finished_run_lookup_do_not_import_lightning():
    script = (
        "import sys\n"
        "from probing.pipeline.identity import compute_run_identity\n"
        "from probing.runs.directory import find_finished_run\n"
        "print('lightning' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
