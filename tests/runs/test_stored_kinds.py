"""Each kind of run that release 0.2.0 stored can be loaded, reported on and applied to new data."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import probing
from tests.runs.stored_runs import (
    KINDS,
    MODEL_DIRECTORY,
    assert_json_subset,
    get_run_directory,
    read_evaluation_data,
    read_expected_outputs,
    read_probe_metadata,
    read_results,
)

pytestmark = pytest.mark.parametrize("kind", KINDS)


def assert_columns_close(table, expected_columns):
    """Assert that `table` has each column of the dict `expected_columns`, up to rounding error."""
    expected = pd.DataFrame(expected_columns)
    pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False, rtol=1e-3, atol=1e-4)


def test_load_preserves_results_and_probe_metadata(kind):
    run_directory = get_run_directory(kind)
    result = probing.load(run_directory)
    for stored, loaded in (
        (read_results(run_directory), result.summary),
        (read_probe_metadata(run_directory), result.card),
    ):
        del stored["format_version"]
        assert_json_subset(stored, loaded)


def test_load_preserves_tables(kind):
    run_directory = get_run_directory(kind)
    result = probing.load(run_directory)
    for file_name, table in (("layers.csv", result.layers), ("predictions.csv", result.predictions)):
        expected = pd.read_csv(run_directory / file_name)
        pd.testing.assert_frame_equal(table[expected.columns], expected, check_dtype=False)


def test_report_shows_peak_score(kind, run_command):
    run_directory = shutil.copytree(get_run_directory(kind), Path("run"))
    run_command("report", run_directory)
    assert f"{read_results(run_directory)['peak']['value']:.3f}" in (run_directory / "report.html").read_text()


def test_predict_matches_recorded_output(kind):
    texts, _, _ = read_evaluation_data(kind)
    predictions = probing.load(get_run_directory(kind)).predict(texts[:4], model=MODEL_DIRECTORY)
    assert_columns_close(predictions, read_expected_outputs(kind)["predict"])


def test_evaluate_matches_recorded_output(kind):
    result, expected = probing.load(get_run_directory(kind)), read_expected_outputs(kind)["evaluate"]
    scores = result.evaluate(*read_evaluation_data(kind), model=MODEL_DIRECTORY)
    assert set(expected["columns"]) <= set(scores.columns)
    assert (scores.attrs["rows"], scores.attrs["rows_left_out"]) == (expected["rows"], expected["rows_left_out"])
    assert set(expected["finding_kinds"]) <= {finding["kind"] for finding in scores.attrs["findings"]}
    assert_columns_close(scores, {result.summary["metric"]: expected["scores"]})


def test_score_tokens_matches_recorded_output(kind):
    texts, _, _ = read_evaluation_data(kind)
    token_scores = probing.load(get_run_directory(kind)).score_tokens(texts[:1], model=MODEL_DIRECTORY)
    assert_columns_close(token_scores, read_expected_outputs(kind)["score_tokens"])
