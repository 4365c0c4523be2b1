"""Tests of the text that summarizes a run."""

import re
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf

import probing
from probing.config.presets import CONFIG_DIRECTORY, build_config, get_preset_overrides
from probing.reporting.html.sections.overview import describe_task
from probing.reporting.html.sweep_page import render_sweep_report
from probing.reporting.text.glossary import define_depth_metrics
from probing.reporting.text.summary import format_run_title
from probing.reporting.text.summary_table import build_summary_rows, format_summary_table
from probing.sweeps.sweep import Sweep
from tests.helpers.synthetic import make_planted_activations


def fit_step_run(concept_layer, layer_count=8, **options):
    """Fit a run whose classes are separable from `concept_layer` on, and indistinguishable before it."""
    shifts = [0] * concept_layer + [3] * (layer_count - concept_layer)
    return probing.fit_probes(*make_planted_activations(row_count=600, shifts=shifts), C=0.01, **options)._run


def test_terminal_and_notebook_show_same_summary_table(train, capsys):
    train("dataset.limit=100")
    result, output = probing.load("run"), capsys.readouterr().out
    assert format_summary_table(result._run) in output and format_summary_table(result._run) in repr(result)
    assert "/?smoothing=0#timeseries&_smoothingWeight=0" in output
    assert "../report.html" not in Path("run/report.html").read_text()


def test_summary_reports_concept_layer_or_its_absence():
    assert build_summary_rows(fit_step_run(2))[0] == ("Concept depth", "layer 2", "2 to 2", "25% depth")
    assert build_summary_rows(fit_step_run(8))[0] == ("Concept depth", "none", "", "")


@pytest.mark.parametrize(("protocol", "reference"), [("standard", "to its plateau"), ("paper", "to its highest")])
def test_summaries_define_concept_depth_by_protocol(protocol, reference):
    run = fit_step_run(2, protocol=protocol)
    page = render_sweep_report(Sweep({"run": run}, {}), "sweep")["report.html"].decode()
    assert reference in define_depth_metrics(run.config.points)["Concept depth"] and reference in page


def test_summary_counts_every_depth_from_layer_zero():
    run = fit_step_run(2)
    matches = [
        match
        for row in build_summary_rows(run)
        if (match := re.match(r"layer (\d+) (\d+)% depth", f"{row.value} {row.note}"))
    ]
    assert run.points.settling_point and len(matches) == 4
    assert all(int(match[2]) == round(int(match[1]) / 8 * 100) for match in matches)


@pytest.mark.parametrize(
    "preset",
    [path for path in sorted(CONFIG_DIRECTORY.glob("dataset/*")) if path.stem != "hub"],
    ids=lambda path: path.stem,
)
def test_get_preset_overrides_lists_only_changed_settings(preset):
    presets = {"dataset": OmegaConf.load(preset), "model": OmegaConf.load(CONFIG_DIRECTORY / "model" / "gpt2.yaml")}
    assert get_preset_overrides(build_config(presets)) == {}
    config = build_config(presets, {"dataset": {"template": "Q: {text}"}})
    assert get_preset_overrides(config) == {"dataset.template": "Q: {text}"}


def test_format_run_title_lists_overrides():
    title = format_run_title(fit_step_run(2, seed=3, test_size=0.3))
    assert title.endswith(" (seed=3, probe.C=[0.01], test_size=0.3)")


@pytest.mark.parametrize(("options", "is_disjoint"), [({}, True), ({"split": ["train", "train", "test"] * 100}, False)])
def test_run_page_states_groups_are_disjoint_only_if_true(options, is_disjoint):
    directory = probing.fit_probes(*make_planted_activations(), np.arange(300) // 3, C=0.01, **options).save("run")
    assert ("in both training and test" in (directory / "report.html").read_text()) == is_disjoint


def test_task_description_lists_layer_subset():
    run = probing.fit_probes(*make_planted_activations(shifts=[0, 3]), layers=[2, 9], depth=12, C=1)._run
    assert "on layers 2, 9" in describe_task(run)


@pytest.mark.parametrize("split", ["holdout", "kfold"])
def test_summary_attributes_peak_to_best_layer_only_if_scores_are_equal(split):
    run = probing.fit_probes(*make_planted_activations(shifts=[0.8] * 8, seed=1), C=0.01, split=split)._run
    peak, best_layer_score = f"{run.peak.value:.3f}", f"{run.get_scores('accuracy')[run.best_layer]:.3f}"
    row = next(row for row in build_summary_rows(run) if row.name == "Peak accuracy")
    assert row.value == peak
    assert (peak == best_layer_score) == (split == "holdout")
    assert ("at the best layer" in row.note) == (peak == best_layer_score)
