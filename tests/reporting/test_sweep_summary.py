"""Tests of the tables that summarize a sweep, in the terminal, in files and on its page."""

import re
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probing
from probing.analysis.bootstrap import Interval, ScoreWithInterval
from probing.analysis.diagnostics.findings import Finding
from probing.analysis.transfer import ScoresByLayer, TransferResult
from probing.config.schema import NoiseConfig
from probing.reporting.figures.sweep_figures import build_sweep_figures
from probing.reporting.html import sweep_tables
from probing.reporting.text.sweep_summary import build_mean_cosine_table, format_run_labels, format_sweep_summary
from probing.sweeps.sweep import Sweep
from tests.helpers.paths import ROOT
from tests.helpers.synthetic import make_planted_activations


@cache
def fit_step_run(concept_layer, shift=3, **options):
    """Fit a run of 8 layers whose classes are separable from `concept_layer` on, and indistinguishable before it."""
    shifts = [0] * concept_layer + [shift] * (8 - concept_layer)
    run = probing.fit_probes(*make_planted_activations(shifts=shifts), C=0.01, resamples=200, **options)._run
    return replace(run, model=replace(run.model, revision="shared"))


def rename_dataset(run, name):
    return replace(run, dataset=replace(run.dataset, name=name))


def add_noise(run):
    return replace(run, config=replace(run.config, noise=NoiseConfig("paper", 1.0)))


def split_lines(text):
    return [re.split(" {2,}", line.strip()) for line in text.splitlines()]


@pytest.mark.parametrize(("noisy_layer", "expected"), [(2, "+0% (+0% to +0%)"), (5, "+38% (+38% to +38%) *")])
def test_summary_reports_paired_difference_once(noisy_layer, expected):
    clean, noisy = ([fit_step_run(layer, seed=seed) for seed in (0, 1)] for layer in (2, noisy_layer))
    sweep = Sweep(dict(zip("abcd", [*clean, *map(add_noise, noisy)])), {})
    (row,) = [cells for cells in split_lines(format_sweep_summary(sweep)) if "\N{MINUS SIGN}" in cells[0]]
    assert row[:2] == ["paper \N{MINUS SIGN} none", expected]
    peak_difference = np.mean([first.peak.value - second.peak.value for first, second in zip(noisy, clean)])
    assert float(row[2].split()[0]) == pytest.approx(peak_difference, abs=5e-4)
    assert len(sweep_tables.build_paired_difference_table(sweep).rows) == 2


def test_summary_names_runs_without_signal_first_and_compares_datasets_with_a_depth():
    layers = {"early": 2, "also_early": 2, "late": 5, "never": 8}
    runs = {name: rename_dataset(fit_step_run(layer), name) for name, layer in layers.items()}
    runs["late"] = replace(runs["late"], findings=[Finding("bag_of_words", "")])
    summary = format_sweep_summary(Sweep(runs, {}))
    _, no_signal, _, notes, rq1, *_ = summary.split("\n\n")
    assert no_signal.startswith("No signal in 1 of 4 runs") and no_signal.endswith(":\n  never")
    assert notes == "Positive class: 1\nRuns with findings: not above bag of words (1)"
    assert [(cells[0].split()[::2], cells[1][:4], cells[1][-1]) for cells in split_lines(rq1)[2:]] == [
        (["late", "also_early"], "+38%", "*"),
        (["late", "early"], "+38%", "*"),
        (["also_early", "early"], "+0% ", ")"),
    ]


def test_results_table_has_stored_intervals_for_one_seed_and_pools_several():
    runs = [fit_step_run(2, shift=0.7, seed=0), fit_step_run(5, shift=0.7, seed=1), fit_step_run(8, seed=2)]
    depth, columns = runs[0].points.concept_depth, ["concept_depth", "concept_depth_low", "concept_depth_high"]
    single = Sweep({"a": runs[0]}, {}).results.iloc[0]
    assert single[columns].tolist() == [depth.depth, *depth.interval]
    assert single[["peak_low", "peak_high"]].tolist() == list(runs[0].peak.interval)

    sweep = Sweep(dict(zip("abc", runs)), {})
    (pooled,) = sweep.results.to_dict("records")
    depths = np.concatenate([run.resampled_depth.resamples[index::2] for index, run in enumerate(runs[:2])])
    mean_depth = np.mean([run.points.concept_depth.depth for run in runs[:2]])
    expected = [mean_depth, *np.nanquantile(depths, [0.025, 0.975], method="nearest")]
    assert [pooled[column] for column in columns] == pytest.approx(expected)
    peaks = np.concatenate([run.curve.peak.resamples[index::3] for index, run in enumerate(runs)])
    assert [pooled["peak_low"], pooled["peak_high"]] == pytest.approx(np.quantile(peaks, [0.025, 0.975]))
    assert "in 2 of 3 seeds" in format_sweep_summary(sweep)


def test_comparison_uses_callers_names_also_after_saving(run_command, capsys):
    names = ["base 5% | x_1", "base 5% & x_1"]  # Their sanitized directory names are equal.
    comparison = probing.compare(
        {name: probing.Result(run) for name, run in zip(names, [fit_step_run(2), add_noise(fit_step_run(5))])}
    )
    assert comparison.table.run.tolist() == names
    assert comparison.contrasts[["baseline", "variant"]].to_numpy().tolist() == [names] * 2
    assert comparison.cosines[["first", "second"]].iloc[0].tolist() == names
    assert comparison.plot().axes[0].get_legend_handles_labels()[1] == [*names, "Chance"]

    run_command("report", comparison.save("sweep"))
    assert repr(comparison) in capsys.readouterr().out
    assert sorted(pd.read_csv("sweep/summary.csv").run) == sorted(names)
    table = pd.read_csv("sweep/figures/results_table.csv")
    assert table[["name", "concept_depth_low"]].to_numpy().tolist() == [[names[0], 0.25], [names[1], 0.625]]
    assert re.search(r"base 5% \\\| x_1 .* 25% \(25% to 25%\)", Path("sweep/figures/results_table.md").read_text())
    assert re.search(r"base 5\\% \\& x\\_1 .* 62\\% \(62\\%", Path("sweep/figures/results_table.tex").read_text())


def test_invalid_names_file_raises_probing_error():
    shutil.copytree(ROOT / "tests/stored/format2/run", "sweep/run")
    Path("sweep/run_names.json").write_text("[]")
    with pytest.raises(probing.ProbingError, match=r"run_names\.json"):
        Sweep.from_directory(Path("sweep"))


def test_run_labels_are_unique_after_truncation():
    runs = {name: rename_dataset(fit_step_run(2), "x" * 50 + name + "x" * 50) for name in "ab"}
    assert len(set(format_run_labels(Sweep(runs, {})).values())) == 2


@pytest.mark.parametrize("degrees", [10, 60, 170])
def test_mean_cosine_follows_angle_between_directions_and_excludes_ablations(degrees):
    activations, labels = make_planted_activations(shifts=(8, 8))
    rotated, angle = activations.clone(), np.radians(degrees)
    rotated[..., 0] = np.cos(angle) * activations[..., 0] - np.sin(angle) * activations[..., 1]
    rotated[..., 1] = np.sin(angle) * activations[..., 0] + np.cos(angle) * activations[..., 1]
    runs = {}
    for name, features in {"d": activations, "e": rotated, "noisy": 2 * activations}.items():
        run = probing.fit_probes(features, labels, C=0.01, resamples=100)._run
        runs[name] = rename_dataset(replace(run, model=replace(run.model, revision="shared")), name)
    runs["noisy"] = add_noise(replace(runs["noisy"], dataset=runs["d"].dataset))
    ((first, second, _, cosine, layer_count),) = build_mean_cosine_table(Sweep(runs, {})).rows
    assert (first, second, layer_count) == ("d", "e", "2") and float(cosine) == pytest.approx(np.cos(angle), abs=0.02)


def test_summary_ranks_transfer_scores_by_auc():
    def make_transfer_result(dataset, auc):
        curve = ScoresByLayer(ScoreWithInterval(auc, Interval(auc - 0.1, auc + 0.1)), [], [])
        return TransferResult(
            **vars(curve), dataset=dataset, rows=9, rows_left_out=0, chance=0.8, auc=curve, spearman=None
        )

    run = replace(fit_step_run(2), transfer=[make_transfer_result("negated", 0.1), make_transfer_result("same", 0.9)])
    assert [cells[1:] for cells in split_lines(format_sweep_summary(Sweep({"run": run}, {})))[-2:]] == [
        ["same", "AUC", "0.500", "0.900 (0.800 to 1.000)"],
        ["negated", "AUC", "0.500", "0.100 (0.000 to 0.200)"],
    ]


def test_tables_show_published_result_and_zero_shot_ranking():
    runs = {}
    for dataset, auc in {"cities": 0.7, "d": 0.9}.items():
        run = fit_step_run(2, **{"model.id": "gemma2b", "dataset.name": dataset})
        runs[dataset] = replace(run, baselines=replace(run.baselines, zero_shot=0.6, zero_shot_auc=auc))
    sweep = Sweep(runs, {})
    (row,) = sweep_tables.build_published_table(sweep).rows
    assert (row["Published peak"].text, row["Published settling point"].text) == ("0.993", "39%")
    (ranking,) = sweep_tables.build_difficulty_tables(sweep)
    assert [row["Zero-shot AUC"].text for row in ranking.rows] == ["0.900", "0.700"]


def test_charts_do_not_mix_metrics():
    runs = {
        name + metric: rename_dataset(fit_step_run(2, metric=metric), name)
        for metric, names in {"auc": "abc", "accuracy": "ab", "balanced_accuracy": "c"}.items()
        for name in names
    }
    figures = build_sweep_figures(Sweep(runs, {}))
    charts = [*figures["rq1"].charts, *figures["rest"].charts]
    series_counts = {chart.y_title: chart.table.series.nunique() for chart in charts}
    assert len(charts) == 3 and series_counts == {"AUC": 3, "Accuracy": 2, "Balanced accuracy": 1}
    assert len(figures["peaks"].charts) == 4
