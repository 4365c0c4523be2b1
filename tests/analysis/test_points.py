"""The jump, converging and settling points, and the concept depth."""

import numpy as np
import pytest
import torch

import probing
from probing import ProbingError
from probing.analysis.bootstrap import BootstrapDistribution
from probing.analysis.depth.curve import Curve
from probing.analysis.depth.points import locate_concept_layer
from probing.analysis.depth.published import load_published_results
from probing.config.schema import PointsConfig
from probing.reporting.text.summary_table import build_summary_rows
from tests.helpers.paths import ROOT
from tests.helpers.synthetic import make_planted_activations


def test_settling_point_matches_published_depth():
    records = [record for record in load_published_results().values() if record.accuracy]
    assert (len(load_published_results()), len(records)) == (81, 27)
    for record in records:
        depth = probing.depth_points(record.accuracy).settling_point.depth
        assert depth == pytest.approx(record.plotted_converging_depth, abs=1e-4)


def test_depth_points_match_known_curve():
    points = probing.depth_points([0.50, 0.50, 0.55, 0.80, 0.88, 0.90, 0.90, 0.80])
    assert (points.jump_point.layer, points.jump_point.depth) == (2, 0.25), "a variation rate of exactly 1.1 is a jump"
    assert points.converging_point.layer == 6
    assert (points.settling_point.layer, points.settling_point.depth) == (7, 1.0)
    assert points.concept_depth.layer == 4


def test_settling_point_is_censored_only_if_last_layer_changes():
    assert probing.depth_points([0.5, 0.6, 0.7, 0.8]).settling_point.censored
    settled = probing.depth_points([0.5, 0.6, 0.8, 0.8]).settling_point
    assert (settled.layer, settled.censored) == (3, False)
    result = probing.fit_probes(*make_planted_activations(400, (0, 0.5, 2)), resamples=100)
    assert result.summary["points"]["settling_point"]["censored"]
    assert [row.name for row in build_summary_rows(result._run) if "not settled" in row.note] == ["Settling point"]


@pytest.mark.parametrize("run_directory", ["format1/run", "format2/run", "kinds_format2/kfold/run"])
def test_stored_run_has_censoring_flag_of_its_curve_and_no_length_baseline(run_directory):
    result = probing.load(ROOT / "tests" / "stored" / run_directory)
    previous_score, last_score = result.layers[result.summary["metric"]].iloc[-2:]
    assert result.summary["points"]["settling_point"]["censored"] == (abs(last_score / previous_score - 1) >= 0.03)
    assert result.summary["baselines"]["length"] is None and result.summary["peak"]["lead_over_length"] is None


def test_undefined_depth_points_are_none():
    points = probing.depth_points([0.5] * 6)
    assert (points.jump_point, points.concept_depth, points.settling_point.depth) == (None, None, 0.5)
    assert probing.depth_points([0.50, 0.515]).converging_point is None, "a change of exactly 3% has not converged"
    assert probing.depth_points([0.0, 0.0, 0.6]).jump_point.layer == 2


def test_depth_points_accept_jump_and_majority_options():
    curve = [0.70, 0.74, 0.75]
    assert probing.depth_points(curve, jump=1.05).jump_point.layer == 1
    assert probing.depth_points(curve, majority=0.75).concept_depth is None


def test_plateau_ignores_maximum_within_sampling_error():
    curve = [0.5, 0.5, 0.70, 0.71, 0.69, 0.70, 0.75, 0.70]
    assert probing.depth_points(curve).concept_depth.layer == 2
    assert probing.depth_points(curve, test_rows=100_000).concept_depth.layer == 6, "the maximum is significant"
    assert probing.depth_points(curve, plateau=False).concept_depth.layer == 6


@pytest.mark.parametrize("curve_count", [25, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_chance_level_curves_rarely_have_concept_depth(curve_count):
    curves = np.random.default_rng(0).binomial(200, 0.5, (curve_count, 24)) / 200
    assert np.mean([probing.depth_points(curve).concept_depth is not None for curve in curves]) < 0.05


def test_concept_depth_significance_depends_on_test_row_count():
    assert probing.depth_points([0.5, 0.5, 0.54, 0.54]).concept_depth is None
    assert probing.depth_points([0.5, 0.5, 0.54, 0.54], test_rows=5000).concept_depth.layer == 2


@pytest.mark.parametrize("curve", [[], [0.5], [50, 60], [0.5, float("nan")]])
def test_invalid_accuracies_raise(curve):
    with pytest.raises(ProbingError, match=r"\b0\b.*\b1\b"):
        probing.depth_points(curve)


def test_plateau_uses_largest_standard_error():
    """A layer that classifies all rows of a rare class correctly by chance has an underestimated standard error."""
    scores = torch.tensor([0.5, 0.5, 0.85, 0.83, 0.86, 0.84, 0.93], dtype=torch.float64)
    standard_errors = torch.tensor([0.06, 0.06, 0.05, 0.05, 0.05, 0.05, 0.01])
    distribution = BootstrapDistribution(
        scores, scores + standard_errors * torch.randn(500, 7, generator=torch.Generator().manual_seed(0))
    )
    curve = Curve(distribution, distribution[2], 0.5, list(range(7)), 7)
    assert locate_concept_layer(curve, PointsConfig()).value == 2
