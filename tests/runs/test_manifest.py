"""Tests that only tracked files are overwritten, and that corrupted files are detected."""

import re
import shutil
from pathlib import Path

import pytest

import probing
from probing import ProbingError
from probing.runs.directory import INTERRUPTED_WRITE_REASON
from tests.helpers.synthetic import make_planted_activations


@pytest.fixture(scope="module")
def saved_project(tmp_path_factory):
    return probing.fit_probes(*make_planted_activations(100)).save(tmp_path_factory.mktemp("project") / "run").parent


@pytest.fixture
def project(saved_project):
    return shutil.copytree(saved_project, Path("project"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def convert_to_format_1(directory):
    """Delete the manifest and the figures' CSV files, and list each figure's file in its caption, as format 1 did."""
    for path in [*directory.rglob(".*written"), *directory.rglob("figures/*.csv")]:
        path.unlink()
    for report_path in directory.rglob("report.html"):
        report_path.write_text(
            re.sub(r'<a href="(figures/\w+\.pdf)">PDF</a>', r'<span class="file">\1</span>', report_path.read_text())
        )


@pytest.mark.parametrize("was_tracked", [False, True])
@pytest.mark.parametrize("name", ["summary.csv", "report.html", "figures/rest.png", "run/report.html"])
@pytest.mark.exhaustive
def test_report_does_not_overwrite_untracked_or_modified_file(project, run_command, name, was_tracked):
    directory = project / "run" if name.startswith("run/") else project
    if was_tracked:
        run_command("report", directory)
    (project / name).parent.mkdir(exist_ok=True)
    with (project / name).open("a") as file:
        file.write("user notes")
    before = read_files(project)
    with pytest.raises(SystemExit, match=re.escape(name)):
        run_command("report", directory)
    assert read_files(project) == before


@pytest.mark.parametrize("has_manifest", [True, False])
def test_report_overwrites_tracked_files_and_backs_up_format_1_files(project, run_command, has_manifest):
    run_command("report", project)
    if not has_manifest:
        convert_to_format_1(project)
    shutil.copytree(project / "run", project / "copy")
    run_command("report", project)
    run_command("report", project / "run")
    assert "copy" in (project / "summary.csv").read_text()
    backup_names = {path.name for path in project.glob(".*replaced/*.old")}
    assert backup_names == (set() if has_manifest else {"report.html.old", "summary.csv.old"})


def test_load_detects_truncated_predictions(project):
    path = project / "run" / "predictions.csv"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:6]))
    with pytest.raises(ProbingError, match=r"predictions\.csv.* 5 of 40"):
        probing.load(project / "run")


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "multirun.yaml"])
def test_sweep_rejects_untracked_file_before_loading_model(run_command, llama, loaded_model_names, name):
    Path(name).write_text("text,label\n")
    with pytest.raises(SystemExit, match=re.escape(name)):
        run_command("train", "-m", f"model.name={llama}", "seed=0,1", "hydra.sweep.dir=.")
    assert Path(name).read_text() == "text,label\n" and not loaded_model_names


@pytest.mark.parametrize("name", ["unfinished.txt", "layers.csv", "tensorboard/notes"])
@pytest.mark.slow
def test_save_replaces_interrupted_run_but_not_user_files(project, name):
    run, result = project / "run", probing.fit_probes(*make_planted_activations(100), seed=1)
    (run / "results.json").unlink()
    (run / "unfinished.txt").write_bytes(INTERRUPTED_WRITE_REASON)
    result.save(shutil.copytree(run, Path("untouched")))
    assert len(list(Path("untouched/tensorboard").glob("events*"))) == len(list(run.glob("tensorboard/events*")))
    (run / name).write_text("user notes\n")
    with pytest.raises(ProbingError, match=re.escape(name)):
        result.save(run)
    assert (run / name).read_text() == "user notes\n"


def test_save_rejects_untracked_unfinished_file():
    Path("unfinished.txt").write_text("user notes\n")
    with pytest.raises(ProbingError, match=r"unfinished\.txt"):
        probing.fit_probes(*make_planted_activations(100)).save(".")


@pytest.mark.parametrize("name", ["probes.safetensors", "arrays.safetensors"])
def test_load_detects_bit_flips_in_safetensors(project, name):
    path = project / "run" / name
    content = path.read_bytes()
    for offset in range(0, len(content), len(content) // 40):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(ProbingError, match="is corrupted"):
            probing.load(project / "run")


def test_read_only_directory_is_rejected_before_loading_model(
    train, run_command, loaded_model_names, make_read_only, project
):
    Path("run").mkdir()
    make_read_only("run")
    with pytest.raises(SystemExit, match="--output"):
        run_command("apply", project / "run", "texts.csv", "-o", "run/scores.csv")
    with pytest.raises(SystemExit, match=r"hydra\.run\.dir"):
        train()
    assert not loaded_model_names
