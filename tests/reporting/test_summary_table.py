"""Tests of the table that summarizes a run in the terminal and in a notebook."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

import probing
from probing.analysis.diagnostics.findings import Finding
from probing.reporting.terminal import print_run
from probing.reporting.text.summary_table import build_summary_rows, format_summary_table
from tests.helpers.paths import ROOT
from tests.helpers.synthetic import make_planted_activations


def fit_result(shifts, **options):
    return probing.fit_probes(*make_planted_activations(shifts=shifts, seed=1), C=0.01, resamples=100, **options)


def get_rows(run):
    return {row.name: row for row in build_summary_rows(run)}


def test_terminal_prints_curve_table_and_findings_once(capsys):
    result = fit_result([0, 0, 1.5, 1.5])
    run = replace(result._run, findings=[Finding("example", "An example finding.")])
    print_run(run, Path("run"))
    output, table = capsys.readouterr().out, format_summary_table(run)
    assert output.index("█") < output.index(table) < output.index("! An example finding.") and table in repr(result)
    interval = "{:.3f} to {:.3f}".format(*run.peak.interval)
    for text in ("Concept depth", "Peak", interval, "Chance", "Positive class", "An example finding."):
        assert output.count(text) == 1
    assert re.search(r"Concept depth +layer 2 +2 to 3 +50% depth\n", output)
    assert re.search(rf"Peak accuracy +{run.peak.value:.3f} +{interval}", output)
    assert max(map(len, output.splitlines())) <= 100


def test_run_without_signal_has_no_concept_depth():
    assert get_rows(fit_result([0, 0])._run)["Concept depth"][1:4] == ("none", "", "")


def test_best_layer_row_lists_layer_subset():
    assert "layers 2, 9" in get_rows(fit_result([0, 3], layers=[2, 9], depth=12)._run)["Best layer"].note


@pytest.mark.parametrize("split", ["holdout", "kfold"])
def test_peak_is_attributed_to_best_layer_only_for_holdout(split):
    run = fit_result([0.8] * 8, split=split)._run
    assert ("best layer" in get_rows(run)["Peak accuracy"].note) == (split == "holdout")


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/stored/**/results.json")), ids=lambda path: path.parts[-3])
def test_stored_runs_have_unique_rows(path):
    run = probing.load(path.parent)._run
    rows = build_summary_rows(run)
    assert len(get_rows(run)) == len(rows) and all(row.value for row in rows)
    assert ("Use depth" in get_rows(run)) == run.config.causal
    assert ("Positive class" in get_rows(run)) == (len(run.dataset.classes) == 2)
