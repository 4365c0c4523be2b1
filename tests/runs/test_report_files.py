"""Tests of regenerating a report after runs were deleted, or after a copy omitted the hidden files."""

import shutil
from pathlib import Path

import pytest

import probing
from tests.helpers.synthetic import make_planted_activations


@pytest.fixture(scope="module")
def saved_sweep(tmp_path_factory):
    results = {
        name: probing.fit_probes(*make_planted_activations(100, seed=seed), dataset={"name": name}, C=1)
        for seed, name in enumerate(["kept", "removed"])
    }
    return probing.compare(results).save(tmp_path_factory.mktemp("saved") / "sweep")


@pytest.mark.parametrize("has_manifest", [True, False])
def test_report_deletes_stale_files_but_not_user_files(saved_sweep, run_command, has_manifest):
    ignore = None if has_manifest else shutil.ignore_patterns(".*")
    sweep = shutil.copytree(saved_sweep, Path("sweep"), ignore=ignore)
    shutil.rmtree(sweep / "removed")
    for name in ("figures/notes.png", "figures/cosines.svg", "figures/cosines.pdf"):
        (sweep / name).write_text("user notes")
    run_command("report", sweep)
    for name in ("cosines.csv", "figures/cosines.png"):
        assert (saved_sweep / name).exists() and not (sweep / name).exists()
    edited_name = "figures/cosines.pdf" if has_manifest else ".concept-depth.replaced/figures/cosines.pdf.old"
    for name in ("figures/notes.png", "figures/cosines.svg", edited_name):
        assert (sweep / name).read_text() == "user notes"


@pytest.mark.drawn
def test_report_accepts_run_without_hidden_files_and_backs_up_edits(saved_sweep, run_command):
    run = shutil.copytree(saved_sweep / "kept", Path("copy"), ignore=shutil.ignore_patterns(".*"))
    (run / "figures/pca.csv").write_text("user notes")
    run_command("report", run)
    assert (run / "figures/pca.csv").read_bytes() == (saved_sweep / "kept/figures/pca.csv").read_bytes()
    assert (run / ".concept-depth.replaced/figures/pca.csv.old").read_text() == "user notes"
