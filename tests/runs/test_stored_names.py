"""Identifiers in the source code that are part of the stored format, so that renaming one breaks stored runs.

Field names become JSON keys, tensor names, metadata keys and table columns. Other identifiers are inputs to hashes and
random seeds. These tests repeat the jobs that release 0.2.0 stored and compare the outputs. A later release may add
keys. test_stored_kinds.py pins the columns of `predict`, `evaluate` and `score_tokens`.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import probing
from probing.data import layouts
from tests.runs.stored_runs import (
    KINDS,
    KINDS_DIRECTORY,
    MODEL_DIRECTORY,
    assert_json_subset,
    flatten_json,
    get_run_directory,
    read_evaluation_data,
    read_expected_outputs,
    read_probe_metadata,
    read_results,
)

# Larger than the solver's tolerance and the CPU's rounding error, and smaller than the effect of a different seed.
TOLERANCE = {"rtol": 5e-3, "atol": 5e-3}


@pytest.fixture(scope="module")
def repeated_run_directories():
    return {}


@pytest.fixture
def repeat_run(run_command, repeated_run_directories, monkeypatch):
    """Return a function that repeats a kind's job, once per module, and returns the stored and new run directories."""
    # The stored conversations have tool calls, which enter the transcripts and hashes only from version 2 on.
    monkeypatch.setattr(layouts, "parse_examples", partial(layouts.parse_examples, conversation_version=1))

    def get_run_directories(kind):
        if kind not in repeated_run_directories:
            # The run identity includes `model.name` and `dataset.path`, so both keep their relative paths.
            shutil.copytree(MODEL_DIRECTORY, "model", dirs_exist_ok=True)
            shutil.copytree(KINDS_DIRECTORY / kind, kind, ignore=shutil.ignore_patterns("run"))
            run_command("train", *read_expected_outputs(kind)["overrides"], f"hydra.run.dir={kind}/run")
            repeated_run_directories[kind] = Path(kind, "run").resolve()
        return get_run_directory(kind), repeated_run_directories[kind]

    return get_run_directories


def read_tensors(run_directories, file_name="arrays.safetensors"):
    return [load_file(directory / file_name) for directory in run_directories]


def read_tables(run_directories, file_name):
    return [pd.read_csv(directory / file_name) for directory in run_directories]


@pytest.mark.parametrize("kind", KINDS)
def test_results_json_keeps_keys(kind, repeat_run):
    expected, actual = map(read_results, repeat_run(kind))
    assert {"kind", "text"} <= actual.pop("findings")[0].keys()
    del expected["findings"], expected["model"]["fingerprint_parts"]["config"]
    # Rounding decides whether a depth point exists, so a point may be null in only one of the runs.
    expected_paths = {path[:2] if path[0] == "points" else path for path in flatten_json(expected)}
    actual_paths = {path[:length] for path in flatten_json(actual) for length in range(1, len(path) + 1)}
    assert expected_paths - actual_paths == set()


def test_depth_point_keeps_keys(repeat_run):
    expected, actual = (read_results(directory)["points"]["concept_depth"] for directory in repeat_run("words"))
    assert expected.keys() <= actual.keys()


@pytest.mark.parametrize("kind", KINDS)
def test_results_json_keeps_config(kind, repeat_run):
    expected, actual = map(read_results, repeat_run(kind))
    assert_json_subset(expected["config"], actual["config"])


@pytest.mark.parametrize("file_name", ["arrays.safetensors", "probes.safetensors"])
@pytest.mark.parametrize("kind", KINDS)
def test_safetensors_keep_names_shapes_and_dtypes(kind, file_name, repeat_run):
    """The set `trained` may gain hashes, and test_training_row_hashes_are_unchanged checks that it loses none."""
    expected, actual = (
        {name: (tensor.ndim if name == "trained" else tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        for tensors in read_tensors(repeat_run(kind), file_name)
    )
    assert expected.items() <= actual.items()


@pytest.mark.parametrize("kind", KINDS)
def test_probe_metadata_keeps_keys_and_values(kind, repeat_run):
    expected, actual = map(read_probe_metadata, repeat_run(kind))
    assert expected.keys() <= actual.keys()
    # These depend on the release, the working directory, rounding, or the version of transformers.
    for key in ("format_version", "model", "best_layer", "fingerprint", "fingerprint_parts"):
        del expected[key]
    assert_json_subset(expected, actual)


@pytest.mark.parametrize("file_name", ["layers.csv", "predictions.csv"])
@pytest.mark.parametrize("kind", KINDS)
def test_tables_keep_columns_in_order(kind, file_name, repeat_run):
    expected, actual = read_tables(repeat_run(kind), file_name)
    assert [column for column in actual if column in expected] == list(expected)


@pytest.mark.parametrize("kind", KINDS)
def test_data_hashes_and_run_identity_are_unchanged(kind, repeat_run):
    """For conversations, both include `repr` of the messages, and therefore its class name and field names."""
    expected, actual = map(read_results, repeat_run(kind))
    assert_json_subset(expected["dataset"], actual["dataset"])
    assert actual["identity"] == expected["identity"]


@pytest.mark.parametrize("kind", ["conversations", "text_mean"])
def test_model_fingerprint_is_unchanged(kind, repeat_run):
    """The fingerprint is a hash of `fingerprint_parts`, including its keys."""
    expected, actual = (read_results(directory)["model"] for directory in repeat_run(kind))
    del expected["name"]
    expected_config, actual_config = (model["fingerprint_parts"].pop("config") for model in (expected, actual))
    assert expected_config.keys() & actual_config.keys() >= {"context_length", "is_causal", "hidden_size"}
    assert all(actual_config.get(key, value) == value for key, value in expected_config.items())
    # Another version of transformers may have other config entries, which change the hash.
    if actual_config.keys() != expected_config.keys():
        del expected["fingerprint"]
    assert_json_subset(expected, actual)


@pytest.mark.parametrize("kind", KINDS)
def test_training_row_hashes_are_unchanged(kind, repeat_run):
    """Each hash includes one of the prefixes "text", "copy", "group" and "tokens"."""
    expected, actual = read_tensors(repeat_run(kind))
    assert set(expected["trained"].tolist()) <= set(actual["trained"].tolist())


@pytest.mark.parametrize(
    ("kind", "template", "group_prefix"),
    [
        pytest.param("kfold", "{}", "new ", id="text"),  # dataset.join_copies=false stores no other hash
        pytest.param("regression", '"{}"', "new ", id="copy"),
        pytest.param("regression", "See: {}", "", id="group"),
        pytest.param("regression", "{} This suffix exceeds max_tokens.", "new ", id="tokens"),
    ],
)
def test_evaluate_excludes_rows_that_match_one_stored_hash(kind, template, group_prefix):
    texts, labels, groups = read_evaluation_data(kind)
    texts, groups = [template.format(text) for text in texts], groups and [group_prefix + group for group in groups]
    scores = probing.load(get_run_directory(kind)).evaluate(texts, labels, groups, model=MODEL_DIRECTORY)
    assert scores.attrs["rows_left_out"] == read_expected_outputs(kind)["evaluate"]["rows_left_out"] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_split_and_sample_seeds_select_same_rows(kind, repeat_run):
    """The `text_mean` job sets `dataset.limit`, which uses the "sample" seed."""
    expected, actual = read_tensors(repeat_run(kind))
    for name in ("rows", "targets", "groups", "plotted_rows", "plotted_targets"):
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name)


def test_noise_seed_gives_same_mean_activation(repeat_run):
    """No output file contains the noise strings, but the mean activation of the training rows depends on them."""
    expected, actual = read_tensors(repeat_run("text_mean"), "probes.safetensors")
    np.testing.assert_allclose(actual["mean"], expected["mean"], **TOLERANCE)


def test_search_seed_assigns_same_folds(repeat_run):
    expected, actual = read_tensors(repeat_run("causal"), "probes.safetensors")
    np.testing.assert_allclose(actual["held_out_negatives"], expected["held_out_negatives"], **TOLERANCE)


def test_search_seed_permutes_same_control_labels(repeat_run):
    expected, actual = read_tables(repeat_run("regression"), "layers.csv")
    np.testing.assert_allclose(actual.control_r2, expected.control_r2, **TOLERANCE)


def test_control_task_assigns_same_word_labels(repeat_run):
    expected, actual = read_tables(repeat_run("words"), "layers.csv")
    test_row_count = read_results(get_run_directory("words"))["dataset"]["test_rows"]
    # Rounding may change the prediction for one row.
    np.testing.assert_allclose(actual.control_accuracy, expected.control_accuracy, atol=1.5 / test_row_count)


def test_blocks_seed_gives_same_description_length(repeat_run):
    expected, actual = read_tables(repeat_run("text_mean"), "layers.csv")
    np.testing.assert_allclose(actual.description_length, expected.description_length, **TOLERANCE)


def test_bootstrap_seed_draws_same_resamples(repeat_run):
    expected, actual = read_tensors(repeat_run("regression"))
    np.testing.assert_allclose(actual["resampled_scores"], expected["resampled_scores"], **TOLERANCE)


@pytest.mark.parametrize(
    "key", [pytest.param("effect", id="causal-row-sample"), pytest.param("null_band", id="null-directions")]
)
def test_causal_and_null_seeds_give_same_curve(key, repeat_run):
    expected, actual = (read_results(directory)["causal"]["positions"] for directory in repeat_run("causal"))
    for position in ("text_last", "last"):
        np.testing.assert_allclose(actual[position][key], expected[position][key], **TOLERANCE)
