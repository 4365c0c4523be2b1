"""Tests of the chart descriptions: their tables, their exported figures and their interactive form."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from probing.reporting.figures.charts import DotChart, HeatMap, LineChart, ReportFigure, ScatterChart
from probing.reporting.figures.drawing import plot_figure
from probing.reporting.figures.export import export_figures
from probing.reporting.html import rendering
from probing.reporting.html.components import Cell, PageSection, Table
from tests.helpers.browser import PHONE_WIDTH, assert_fits_viewport, exercise_controls, get_tooltip, open_page

MARKUP_TEXT = '=</script><img src="x"> $\\frac$'
SCORES = pd.DataFrame(
    {"series": ["Probe"] * 3 + [MARKUP_TEXT] * 3, "layer": [0, 2, 4] * 2, "score": [0.5, 0.7, 0.9, 0.4, np.nan, 0.6]}
).assign(low=lambda table: table.score - 0.05, high=lambda table: table.score + 0.1)
CURVES = LineChart(
    table=SCORES,
    y_title="Accuracy",
    baselines={"Chance": 0.5},
    marked_lines={"Concept depth": 2},
    marked_points={"Best layer": 4},
)
HEAT_MAP = HeatMap(
    table=SCORES.assign(marked=SCORES.score > 0.8), y="series", y_title="Name", value_title="Score", mark_title="Best"
)
FIGURES = [
    ReportFigure("curves", "Curves.", [CURVES]),
    ReportFigure("map", "A heat map.", [HEAT_MAP]),
    ReportFigure(
        "points",
        "Dots and points.",
        [
            DotChart(table=SCORES, y="series", x_title="Accuracy", baselines={"Chance": 0.5}, layer=4),
            ScatterChart(table=SCORES.dropna(), x="low", x_title="Low", y_title="Score"),
        ],
    ),
]


def test_exported_data_has_curves_baselines_and_marks():
    table = pd.read_csv(io.BytesIO(export_figures(FIGURES)["figures/curves.csv"]))
    assert table.kind.tolist() == ["data"] * 6 + ["baseline", "mark", "mark"]
    assert table.series[5:].tolist() == [f"'{MARKUP_TEXT}", "Chance", "Concept depth", "Best layer"]
    assert table.score[6] == 0.5 and table.layer[7:].tolist() == [2, 4]
    pd.testing.assert_frame_equal(table[["score", "low", "high"]][:6], SCORES[["score", "low", "high"]])


def test_exported_figures_draw_the_table():
    lines = plot_figure(FIGURES[0]).axes[0].lines
    assert lines[0].get_xydata().tolist() == [[0, 0.5], [2, 0.7], [4, 0.9]]
    assert lines[-1].get_xydata().tolist() == [[4, 0.9]]
    cells = plot_figure(FIGURES[1]).axes[0].images[0].get_array()
    np.testing.assert_array_equal(cells.filled(np.nan), SCORES.score.to_numpy().reshape(2, 3))


@pytest.mark.exhaustive
def test_charts_show_values_and_select_layers(page):
    rows = [{"Name": MARKUP_TEXT, "AUC": Cell.from_number(value)} for value in (10, None, 9)]
    template = rendering._environment.from_string(
        """{% import "base.html" as base %}{% call base.render_layout("Charts") %}
        {{ base.render_contents(["All"]) }}{{ base.render_layer_control([0, 2, 4], 4) }}
        {{ base.render_section(section) }}{% endcall %}"""
    )
    Path("page.html").write_text(template.render(section=PageSection("All", [*FIGURES, Table("scores", rows)])))
    problems = open_page(page, "page.html", PHONE_WIDTH)

    page.locator("#curves-figure .plot").focus()
    assert get_tooltip(page).splitlines() == [
        "Layer 4",
        "Probe: 0.900 (0.850 to 1.000)",
        f"{MARKUP_TEXT}: 0.600 (0.550 to 0.700)",
    ]
    page.locator("#map-figure .plot rect").first.click(force=True)
    assert "Score: 0.500 (0.450 to 0.600)" in get_tooltip(page) and page.inner_text("output") == "0"
    page.locator("#points-figure .plot").first.focus()
    assert "0.500 (0.450 to 0.600)" in get_tooltip(page), "the chart follows the selected layer"

    for expected in (["9.000", "10.000", "\N{EN DASH}"], ["10.000", "9.000", "\N{EN DASH}"]):
        page.click("th:last-child button")
        assert page.locator("td:last-child").all_inner_texts() == expected
    page.click("th:first-child button")
    exercise_controls(page)
    assert_fits_viewport(page)
    assert not problems and not page.locator("img").count()
