"""Tests of how a sweep groups, pairs, ranks and tabulates its runs."""

from dataclasses import replace

import numpy as np
import pytest

from probing.analysis.bootstrap import Interval
from probing.config.schema import NoiseConfig
from probing.sweeps.ranking import compute_mean_depths, rank_by_difficulty
from probing.sweeps.seed_groups import build_seed_groups
from probing.sweeps.seed_statistics import compute_error_bar, compute_seed_statistics
from probing.sweeps.significance import DifferenceEstimate
from probing.sweeps.sweep import Sweep
from tests.helpers.synthetic import fit_synthetic_run


def compute_size_differences(variant, baseline):
    """Return the paired differences of a sweep in which `variant` is the larger of two models."""
    runs = {"smaller": baseline, "larger": replace(variant, model=replace(variant.model, parameters=2))}
    return Sweep(runs, {}).sections.sizes.differences


def get_model_labels(groups):
    return [group.labels["model"] for group in groups]


def test_build_seed_groups_merges_only_seeds():
    runs = [
        fit_synthetic_run(),
        fit_synthetic_run(),
        fit_synthetic_run(seed=1),
        fit_synthetic_run(test_size=0.3),
        fit_synthetic_run(limit=200),
    ]
    groups = build_seed_groups(runs)
    assert sorted(len(group.runs) for group in groups) == [1, 1, 2]
    assert len(build_seed_groups([runs[0], fit_synthetic_run(shifts=(0, 1))])) == 2
    assert {group.labels["setting"] for group in groups} == {"test_size=0.4", "test_size=0.3"}
    assert {group.labels["dataset"] for group in groups} == {"d (limit=None)", "d (limit=200)"}


def test_sections_select_panels_and_pairs_by_family_and_size():
    sizes = {"a1": 1, "a7": 7, "b8": 8, "b40": 40}
    runs = {name: fit_synthetic_run(name, name[0], size * 10**9) for name, size in sizes.items()}
    sections = Sweep(runs, {}).sections
    panels = {
        section.name: [get_model_labels(panel.groups) for panel in section.panels]
        for section in sections
        if section.panels
    }
    assert panels == {"rq2": [["a1", "a7"], ["b8", "b40"]], "rq3": [["a7", "b8"]]}
    pairs = {section.name: list(map(get_model_labels, section.pairs)) for section in sections if section.pairs}
    assert pairs == {
        "rq2": [["a7", "a1"], ["b40", "b8"]],
        "rq3": [["b8", "a7"]],
    }


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ((70, 135), "models"),
        ((124, 135), "rq3"),
        ((6700, 8500), "rq3"),
        ((70, 7000), "models"),
        ((None, None), "models"),
    ],
)
def test_families_are_compared_as_one_size_only_if_their_sizes_are_similar(sizes, expected):
    runs = {name: fit_synthetic_run(name, name, size, C=1, resamples=100) for name, size in zip("ab", sizes)}
    (question,) = Sweep(runs, {}).questions
    assert question.name == expected and [(item.variant, item.baseline) for item in question.contrasts] == [("b", "a")]


def test_sweep_omits_questions_without_a_contrast():
    run = fit_synthetic_run(C=1)
    other_test_rows = fit_synthetic_run(C=1, test_size=0.3)
    no_depth = replace(fit_synthetic_run(shifts=(0, 0, 0, 0), C=1, **{"dataset.name": "e"}), model=run.model)
    sweep = Sweep({"run": run, "other_test_rows": other_test_rows, "no_depth": no_depth}, {})
    assert sweep.sections.setting.panels and sweep.sections.datasets.panels
    assert sweep.questions == [] and sweep.jobs_without_signal == ["no_depth"]


def test_size_section_compares_each_model_with_smallest_on_shared_datasets():
    """The largest model has run on only one of the two datasets."""
    runs = {
        f"{size}{dataset}": fit_synthetic_run(f"m{size}", parameter_count=size, **{"dataset.name": dataset})
        for size, dataset in ((1, "a"), (1, "b"), (2, "a"), (2, "b"), (3, "a"))
    }
    contrasts = Sweep(runs, {}).sections.sizes.contrasts
    pair_counts = {(contrast.variant, contrast.baseline): len(contrast.pairs) for contrast in contrasts}
    assert pair_counts == {("m3", "m1"): 1, ("m2", "m1"): 2}


def test_paired_difference_interval_is_narrower_than_peak_interval():
    baseline, variant = fit_synthetic_run(shifts=(0, 0, 1.2, 0)), fit_synthetic_run(shifts=(0, 0, 1.0, 0))
    peak = compute_size_differences(variant, baseline)[0].peak
    row_differences = np.subtract(
        *((run.predictions.prediction == run.predictions.label) * 1 for run in (variant, baseline))
    )
    assert peak.value == pytest.approx(row_differences.mean())
    assert np.ptp(peak.interval) == pytest.approx(2 * 1.96 * row_differences.sem(), rel=0.2)
    assert np.ptp(peak.interval) < np.ptp(baseline.peak.interval)
    depth = compute_size_differences(fit_synthetic_run(shifts=(0, 0, 0, 1.2)), baseline)[0].concept_depth
    assert (depth.value, depth.interval) == (0.25, (0.25, 0.25))


def test_differences_skip_runs_with_different_test_rows():
    split = ["test", "train"] * 150
    assert not compute_size_differences(fit_synthetic_run("n", split=split), fit_synthetic_run(split=split[::-1]))
    section = Sweep({"a": fit_synthetic_run(), "b": fit_synthetic_run(test_size=0.3)}, {}).sections.setting
    assert len(section.pairs) == 1 and not section.differences


def test_is_significant_ignores_rounding_error_at_zero():
    assert not DifferenceEstimate(0.1, Interval(0.1 + 0.2 - 0.3, 0.2), p_value=0.01).is_significant
    assert DifferenceEstimate(0.1, Interval(0.001, 0.2), p_value=0.01).is_significant


def test_seed_statistics_ignore_missing_values():
    values = np.array([1, np.nan, 3, 8])
    assert compute_seed_statistics(values) == pytest.approx((4, 13**0.5, 3))
    assert compute_error_bar(values, interval=(0, 2)) == (4, 1, 8)
    assert compute_error_bar(values[:1], interval=(0, 2)) == (1, 0, 2)
    assert np.isnan(compute_error_bar(values[1:2], interval=None)).all()


def test_rank_by_difficulty_uses_zero_shot_scores_if_all_datasets_have_them():
    easy = fit_synthetic_run(**{"dataset.name": "easy"})
    hard = replace(fit_synthetic_run(shifts=(0, 0, 0.4, 0.4), **{"dataset.name": "hard"}), model=easy.model)

    def rank_datasets(*accuracies, aucs=(None, None)):
        runs = [
            replace(run, baselines=replace(run.baselines, zero_shot=accuracy, zero_shot_auc=auc))
            for run, accuracy, auc in zip((easy, hard), accuracies, aucs)
        ]
        return [dataset.name for dataset in rank_by_difficulty(build_seed_groups(runs)).datasets]

    assert rank_datasets(0.5, None) == ["easy", "hard"]
    assert rank_datasets(0.5, 0.9) == ["hard", "easy"]
    assert rank_datasets(0.6, 0.5, aucs=(0.6, 0.9)) == ["hard", "easy"]


def test_compute_mean_depths_excludes_unstable_depth():
    stable = fit_synthetic_run(shifts=(0, 0, 3, 3), C=0.01, **{"dataset.name": "stable"})
    unstable = fit_synthetic_run(shifts=(3, 3, 3, 3), C=0.01, **{"dataset.name": "unstable"})
    points = replace(unstable.points, concept_depth=replace(unstable.points.concept_depth, absent=0.48))
    groups = build_seed_groups([replace(unstable, points=points, model=stable.model), stable])
    assert compute_mean_depths(groups) == {"stable": 0.5}


def test_reference_group_has_no_noise_and_highest_precision():
    clean = fit_synthetic_run()
    noisy = replace(clean, config=replace(clean.config, noise=NoiseConfig("aaa", 1.0)))
    low_precision = replace(clean, model=replace(clean.model, precision="bf16"))
    sweep = Sweep({"a": noisy, "b": low_precision, "c": clean}, {})
    assert [group.first_run is clean for group in sweep.reference_groups] == [True]
    differences = sweep.sections.precision.differences
    assert [(difference.variant, difference.baseline) for difference in differences] == [("bf16", "fp32")]


def test_summary_table_has_run_results_and_failure_reasons():
    run = fit_synthetic_run()
    table = Sweep({"job": run}, {"failed": "reason"}).build_summary_table().set_index("run")
    assert table.loc["job", ["peak_low", "peak", "peak_high"]].tolist() == sorted([run.peak.value, *run.peak.interval])
    assert table.loc["job", ["concept_depth", "majority"]].tolist() == [0.5, run.baselines.majority]
    assert table.loc["failed", "error"] == "reason"
