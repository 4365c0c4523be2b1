"""Migration of runs in older formats to the current format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import probing
from tests.runs.stored_runs import (
    KINDS_DIRECTORY,
    MODEL_DIRECTORY,
    read_expected_outputs,
    read_probe_metadata,
    read_results,
)

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("version", [1, 2])
def test_saved_migrated_run_keeps_original_format_and_probes(version):
    source_directory = STORED_DIRECTORY / f"format{version}" / "run"
    saved_directory = probing.load(source_directory).save("migrated")
    for content in (read_results(saved_directory), read_probe_metadata(saved_directory), probing.load("migrated").card):
        assert (content["format_version"], content["original_format_version"]) == (3, version)
    saved_tensors = load_file(saved_directory / "probes.safetensors")
    for name, expected in load_file(source_directory / "probes.safetensors").items():
        np.testing.assert_array_equal(saved_tensors[name], expected, err_msg=name)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_train_neither_reuses_nor_modifies_format_2_run(run_command):
    """The command is the one that wrote the stored run, so its identity is equal."""
    shutil.copytree(MODEL_DIRECTORY, "model")
    shutil.copytree(KINDS_DIRECTORY / "kfold", "kfold")
    probing.load("kfold/run").save("migrated")
    for directory in ("kfold/run", "migrated"):
        original_files = read_files(directory)
        with pytest.raises(SystemExit, match="computed by a release with format 2"):
            run_command("train", *read_expected_outputs("kfold")["overrides"], f"hydra.run.dir={directory}")
        probing.load(directory).save(directory)  # Saving a run to its own directory does nothing.
        assert read_files(directory) == original_files


def test_save_rejects_equal_identity_from_older_format():
    result = probing.fit_probes(np.random.default_rng(0).normal(size=(2, 60, 4)), np.arange(60) % 2, C=1, resamples=100)
    directory = result.save("run")
    (directory / "results.json").write_text(json.dumps(read_results(directory) | {"original_format_version": 2}))
    with pytest.raises(probing.ProbingError, match="format 2"):
        result.save("run")
