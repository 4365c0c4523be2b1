"""Covariates and subgroups in a run's summary and on its page."""

import numpy as np
import pandas as pd

import probing
from tests.helpers.synthetic import make_planted_activations


def test_summary_and_page_show_adjusted_scores_and_subgroups():
    activations, labels = make_planted_activations(shifts=(0, 1.5))
    columns = pd.DataFrame({"source": np.where(np.arange(300) % 3, "web", "<b>noisy")})
    activations[1, ::3] = activations[0, ::3]
    result = probing.fit_probes(activations, labels, covariates=columns, subgroups=columns, resamples=100)
    directory = result.save("run")

    lines = {line.split("  ")[0]: line for line in repr(probing.load(directory)).splitlines()}
    assert f"{result.layers.adjusted_score[1]:.3f}" in lines["Adjusted score"]
    assert f"{result.summary['baselines']['covariates']:.3f}" in lines["Covariates"]
    assert "source: <b>noisy" in lines["Lowest subgroup"]
    page = (directory / "report.html").read_text()
    assert 'id="covariates-figure"' in page and 'id="subgroups-table"' in page and "<b>noisy" not in page
    curves = pd.read_csv(directory / "figures/covariates.csv")
    np.testing.assert_allclose(curves[curves.series == "Adjusted score"].score, result.layers.adjusted_score, atol=1e-4)
