"""Readers for the runs that release 0.2.0 wrote to tests/stored/kinds_format2. Never regenerate those runs.

The runs share the model in `model/`. Each kind's directory contains:

- `input.jsonl`: the data set of the run.
- `run/`: the output of `probing-train`, without the report.
- `evaluation.jsonl`: the first 8 rows of `input.jsonl`, followed by rows that are not in it.
- `expected.json`: the `overrides` of `probing-train`, and the outputs of release 0.2.0 for `evaluation.jsonl`:
  `predict` on the first 4 rows, `evaluate` on all rows, and `score_tokens` on the first row.
"""

import json
from pathlib import Path

from safetensors import safe_open

KINDS_DIRECTORY = Path(__file__).parents[1] / "stored" / "kinds_format2"
MODEL_DIRECTORY = KINDS_DIRECTORY / "model"
KINDS = ("words", "conversations", "regression", "kfold", "text_mean", "causal")


def get_run_directory(kind):
    return KINDS_DIRECTORY / kind / "run"


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def read_expected_outputs(kind):
    return json.loads((KINDS_DIRECTORY / kind / "expected.json").read_text())


def read_evaluation_data(kind):
    """Return the texts, labels and groups of `evaluation.jsonl`. The groups are None if the run has none."""
    rows = list(map(json.loads, (KINDS_DIRECTORY / kind / "evaluation.jsonl").read_text().splitlines()))
    groups = [row["city"] for row in rows] if "city" in rows[0] else None
    return [row["text"] for row in rows], [row["label"] for row in rows], groups


def read_probe_metadata(run_directory):
    """Return the decoded metadata of `probes.safetensors`, without its checksum."""
    with safe_open(run_directory / "probes.safetensors", "np") as file:
        return {key: json.loads(value) for key, value in file.metadata().items() if key != "checksum"}


def flatten_json(value, path=()):
    """Return a dict from the key path of each scalar in `value` to that scalar."""
    if not isinstance(value, dict | list | tuple):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf_path: leaf for key, child in children for leaf_path, leaf in flatten_json(child, (*path, key)).items()}


def assert_json_subset(expected, actual):
    """Assert that `actual` has every scalar of `expected` at the same key path. It may have additional keys."""
    expected_leaves = flatten_json(expected)
    assert {path: leaf for path, leaf in flatten_json(actual).items() if path in expected_leaves} == expected_leaves
