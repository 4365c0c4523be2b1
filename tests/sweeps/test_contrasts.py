"""Tests of the corrected contrasts."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import probing
from probing.analysis.bootstrap import BootstrapDistribution
from probing.analysis.evaluation import evaluate_probes
from probing.pipeline import stages
from probing.pipeline.fitting import fit_and_score
from probing.sweeps.cosines import compute_mean_cosines
from probing.sweeps.significance import adjust_p_values, compute_p_value
from probing.sweeps.sweep import Sweep
from tests.helpers import tiny_models
from tests.helpers.synthetic import fit_synthetic_run, make_planted_activations

LABELS = np.arange(400) % 2
TEXTS = [f"row {index}" for index in range(len(LABELS))]


def make_activations(shifts, noise_seed):
    """Return activations for `LABELS`, with noise that depends on `noise_seed`."""
    activations = np.random.default_rng(noise_seed).normal(size=(len(shifts), len(LABELS), 8))
    activations[..., 0] += np.outer(shifts, 2 * LABELS - 1)
    return torch.tensor(activations).float()


def fit_result(shifts, noise_seed, **options):
    return probing.fit_probes(make_activations(shifts, noise_seed), LABELS, texts=TEXTS, C=1, **options)


def make_distribution(value, resamples):
    return BootstrapDistribution(torch.tensor(value).double(), torch.tensor(resamples).double())


def test_adjust_p_values_follows_holm():
    assert adjust_p_values([0.04, 0.005, 0.03, 0.01], 4) == pytest.approx([0.06, 0.02, 0.06, 0.03])
    assert adjust_p_values([0.2, 0.001], 10) == pytest.approx([1, 0.01])
    assert adjust_p_values([], 0) == []


@pytest.mark.parametrize("z_score", [0.5, -2.0, 2.5, -4.5])
def test_p_value_of_normal_resamples_matches_z_test(z_score):
    resamples = stats.norm.ppf((np.arange(10_000) + 0.5) / 10_000, loc=z_score)
    expected = 2 * stats.norm.sf(abs(z_score))
    assert compute_p_value(make_distribution(z_score, resamples)) == pytest.approx(expected, rel=0.03)


def test_p_value_counts_ties_and_rounding_error_as_zero_and_ignores_nan():
    assert compute_p_value(make_distribution(0.0, [0.0] * 99)) == 1
    assert compute_p_value(make_distribution(0.25, [0.25] * 99)) == 0
    resamples = [0.25] * 90 + [0.1 + 0.2 - 0.3] * 9 + [np.nan] * 50
    assert compute_p_value(make_distribution(0.25, resamples)) == pytest.approx(0.2)


def test_contrasts_table_finds_planted_difference_and_is_saved():
    shifts = {"a": [0, 0, 0.6], "b": [0, 0, 0.6], "c": [0, 3, 3]}
    results = {name: fit_result(shifts[name], index, id=name) for index, name in enumerate(shifts)}
    comparison = probing.compare(results)
    table = comparison.contrasts.set_index(["variant", "quantity"])
    assert set(table.baseline) == {"a"} and set(table.axis) == {"model"}
    assert table.index[table.significant].tolist() == [("c", "peak"), ("c", "concept_depth")]
    expected = [results["c"]._run.peak.value - results["a"]._run.peak.value, -1 / 3]
    assert table.difference["c"].tolist() == pytest.approx(expected)
    directory = comparison.save("sweep")
    pd.testing.assert_frame_equal(pd.read_csv(directory / "contrasts.csv", keep_default_na=False), comparison.contrasts)
    assert (directory / "report.html").read_text().count(" * <small>") == 2


@pytest.mark.exhaustive
def test_at_most_7_percent_of_null_sweeps_have_a_significant_contrast():
    """All six runs of a sweep have the same distribution, so every significant contrast is a false positive."""
    shifts = [0, 0.5, 0.9, 1.0]
    template = fit_result(shifts, noise_seed=0)._run
    activations = make_activations(6 * shifts, noise_seed=0)
    with patch.object(stages, "fit_and_score", wraps=fit_and_score) as spy:
        probing.fit_probes(activations, LABELS, texts=TEXTS, C=1)
    outputs, data, metric, config = spy.call_args.args

    def fit_runs(noise_seeds):
        """Fit the layers of all runs in one batch. Contrasts depend only on the curves, so other stages are skipped."""
        activations.copy_(torch.cat([make_activations(shifts, seed) for seed in noise_seeds.values()]))
        fitted = fit_and_score(outputs, data, metric, config).evaluation.fitted
        for name, logits, search_loss in zip(noise_seeds, fitted.logits.chunk(6), fitted.search_loss.chunk(6)):
            run_probes = replace(fitted, logits=logits, search_loss=search_loss)
            curve = evaluate_probes(run_probes, data, metric, len(shifts), config, outputs.device).curve
            run_config = replace(config, model=replace(config.model, id=name))
            yield name, replace(template, curve=replace(curve, layers=template.curve.layers), config=run_config)

    corrected_count = uncorrected_count = 0
    for sweep_index in range(200):
        noise_seeds = {f"m{index}": 6 * sweep_index + index for index in range(6)}
        contrasts = Sweep(dict(fit_runs(noise_seeds)), {}).contrasts
        if sweep_index < 2:
            results = [fit_result(shifts, seed, id=name) for name, seed in noise_seeds.items()]
            pd.testing.assert_frame_equal(contrasts, probing.compare(results).contrasts)
        assert len(contrasts) == 10
        corrected_count += contrasts.significant.any()
        uncorrected_count += ((contrasts.difference_low > 1e-9) | (contrasts.difference_high < -1e-9)).any()
    print(f"Of 200 null sweeps, {corrected_count} have a significant contrast ({uncorrected_count} uncorrected).")
    assert corrected_count <= 14 < uncorrected_count


def test_prompts_are_compared_in_every_pair():
    run = fit_synthetic_run()
    runs = {
        name: replace(run, config=replace(run.config, dataset=replace(run.config.dataset, template=name)))
        for name in "abc"
    }
    table = Sweep(runs, {}).contrasts
    assert {baseline[-1] + variant[-1] for baseline, variant in zip(table.baseline, table.variant)} == {
        "ab",
        "ac",
        "bc",
    }


def test_scan_compares_each_position_once_with_the_earliest():
    shifts = {"first": [0, 0, 0, 3], "last": [0, 3, 3, 3], "mean": [0, 3, 3, 3]}
    runs = {position: fit_result(shifts[position], index)._run for index, position in enumerate(shifts)}
    for position, run in runs.items():
        run.config.position = position
        runs[position] = replace(run, spec=replace(run.spec, position=position), model=runs["first"].model)
    table = Sweep(runs, {}).contrasts
    assert set(table.question) == {"map"} and set(table.baseline) == {"mean"}
    depths = table[table.quantity == "concept_depth"][["variant", "difference", "significant"]]
    assert depths.to_numpy().tolist() == [["last", 0, False], ["first", 0.5, True]]


@pytest.mark.parametrize("last_shift", [3, 0])
def test_mean_cosine_ignores_layers_at_chance(last_shift):
    runs = {
        name: fit_result([0] * 7 + [shift], index, dataset={"name": name})._run
        for index, (name, shift) in enumerate({"d": 3, "e": last_shift}.items())
    }
    sweep = Sweep(runs, {})
    expected = [(sweep.cosines.cosine.iloc[-1], 1)] if last_shift else []
    assert [(mean.value, mean.layer_count) for mean in compute_mean_cosines(sweep.cosines)] == expected
    assert sweep.cosines.above_chance.tolist() == [False] * 7 + [bool(last_shift)]
    assert abs(sweep.cosines.cosine.mean()) < 0.7


def test_runs_with_equal_settings_and_different_scores_are_both_kept():
    plain, edited = fit_synthetic_run(), fit_synthetic_run(shifts=(0, 0, 0, 0.5))
    edited = replace(edited, model=plain.model, dataset=plain.dataset)
    sweep = Sweep({"plain": plain, "copy": plain, "edited": edited}, {})
    assert [group.labels["model"] for group in sweep.groups] == ["m (run=copy)", "m (run=edited)"]
    assert sweep.contrasts.difference[0] == pytest.approx(edited.peak.value - plain.peak.value)


def test_run_under_hooks_is_not_another_seed_of_plain_run():
    model, examples = tiny_models.build_model(), tiny_models.GEOGRAPHY[:60]
    options = {"tokenizer": tiny_models.build_tokenizer(), "C": 1, "resamples": 100}
    plain = probing.probe(model, examples.text, examples.label, seed=0, **options)
    with model.model.layers[0].register_forward_hook(lambda _, __, output: 2 * output):
        edited = probing.probe(model, examples.text, examples.label, seed=1, **options)
    groups = Sweep({"plain": plain._run, "edited": edited._run}, {}).groups
    assert [group.labels["model"].partition(" ")[2] for group in groups] == ["(has_hooks=False)", "(has_hooks=True)"]


def test_stored_revisions_of_a_local_directory_are_not_training_steps(tmp_path):
    run = probing.fit_probes(*make_planted_activations(100), C=1)._run
    run = replace(run, model=replace(run.model, name=str(tmp_path)))
    runs = {
        revision: replace(run, config=replace(run.config, model=replace(run.config.model, revision=revision)))
        for revision in ("step1", "step512")
    }
    sweep = Sweep(runs, {})
    assert len(sweep.groups) == 1 and not sweep.checkpoint_series
