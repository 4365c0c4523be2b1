"""Browser tests of the sweep's page, with the network off."""

import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import probing
from probing.config.schema import NoiseConfig
from probing.reporting.html.sweep_page import render_sweep_report
from probing.sweeps.sweep import Sweep
from tests.helpers.browser import (
    DESKTOP_WIDTH,
    PHONE_WIDTH,
    assert_fits_viewport,
    assert_links_resolve,
    exercise_controls,
    get_tooltip,
    open_page,
)
from tests.helpers.paths import ROOT
from tests.helpers.synthetic import make_planted_activations

pytestmark = pytest.mark.exhaustive

MARKUP = '</script><img src=x onerror="console.error(1)">'


def build_large_sweep():
    """Return 200 runs: 4 models, 5 datasets, 2 kinds of noise and 5 seeds. The dataset "random" has no signal."""
    curves = {}
    for layer_count, onset in product((8, 12), (0.2, 0.4, 0.6, 1)):
        shifts = 1.5 * np.clip(4 * (np.arange(layer_count) / layer_count - onset), 0, 1)
        activations, labels = make_planted_activations(shifts=shifts, seed=1)
        curves[layer_count, onset] = probing.fit_probes(activations, labels, C=0.1, resamples=200)._run
    models = [("tiny", "a", 70, 8), ("small", "b", 135, 8), ("medium", "b", 360, 12), ("other", "c", 400, 12)]
    onsets = {"syntax": 0.2, "sentiment": 0.2, MARKUP: 0.4, "truth": 0.6, "random": 1}
    runs = {}
    for (model_id, family, size, layer_count), dataset, noise, seed in product(
        models, onsets, [NoiseConfig(), NoiseConfig("paper", 1.0)], range(5)
    ):
        run = curves[layer_count, max(onsets[dataset], 0.4 * noise.fraction)]
        runs[f"job{len(runs)}"] = replace(
            run,
            config=replace(run.config, model=replace(run.config.model, id=model_id), noise=noise, seed=seed),
            model=replace(run.model, family=family, parameters=size * 10**6, revision=model_id),
            dataset=replace(run.dataset, name=dataset),
        )
    return Sweep(runs, {"failed": MARKUP})


@pytest.fixture(scope="module")
def large_sweep_page(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "report.html"
    with pytest.MonkeyPatch.context() as patch:  # The page does not embed the exported figures, which are slow.
        patch.setattr("probing.reporting.html.sweep_page.export_figures", lambda _: {})
        path.write_bytes(render_sweep_report(build_large_sweep(), "sweep")["report.html"])
    return path


def count_curves(page):
    return page.locator("#runs-figure .chart:not([hidden]) [aria-label=line]").count()


@pytest.mark.parametrize("width", [PHONE_WIDTH, DESKTOP_WIDTH])
def test_each_control_works_on_sweep_of_200_runs(large_sweep_page, page, width):
    problems = open_page(page, large_sweep_page, width)
    rows, legend = page.locator("#runs-table tbody tr:not([hidden])"), page.locator("#runs-figure .legend")
    assert large_sweep_page.stat().st_size < 2e6 and rows.count() == 200 and count_curves(page) == 6
    assert "40 of 200" in page.inner_text("#no-signal") and MARKUP in page.inner_text(".failures")
    assert page.locator("#no-signal li").all_text_contents()[:2] == [
        "tiny, random, seed=0,1,2,3,4",
        "tiny, random, noise=paper, seed=0,1,2,3,4",
    ]
    assert page.locator("h3").evaluate_all("items => items.map(({id}) => id)") == [
        "rq1",
        "rq2",
        "rq3",
        "models",
        "noise",
    ]

    page.click("#select-listed")
    assert count_curves(page) == 200
    page.click("#clear-selection")
    assert count_curves(page) == 0 and page.is_visible("#empty-selection")

    for _ in range(2):
        page.click("#runs-table th >> text=Concept depth")
    depths = rows.evaluate_all("rows => rows.map(row => Number(row.cells[2].dataset.sort))")
    assert depths[:160] == sorted(depths[:160], reverse=True) and np.isnan(depths[160:]).all()

    page.fill("#run-filter", "TINY onerror seed=3")
    assert rows.count() == 2
    rows.first.locator("input").check()
    label, peak = rows.first.locator("a").inner_text(), rows.first.locator("td").nth(1).inner_text().split()[0]
    assert count_curves(page) == 1 and MARKUP in label and label in legend.inner_text()
    plot, best_layer = page.locator("#runs-figure .plot"), rows.first.locator("td").nth(3).get_attribute("data-sort")
    for key in ["Home", *["ArrowRight"] * int(best_layer)]:
        plot.press(key)
    assert f": {peak} (" in get_tooltip(page) and MARKUP in get_tooltip(page)
    band = page.locator("#runs-figure [aria-label=area]")
    assert band.is_visible()
    page.uncheck("#show-intervals")
    assert not band.is_visible()
    page.click("#select-listed")
    assert count_curves(page) == 2

    page.fill("#run-filter", "")
    page.click("#rq3-contrasts-table a")
    selected = page.locator("#runs-table tr:has(:checked) a").all_text_contents()
    assert count_curves(page) == len(selected) == 50 and {text.split(",")[0] for text in selected} == {
        "medium",
        "other",
    }

    exercise_controls(page)
    assert_fits_viewport(page)
    assert not problems


def test_print_shows_all_rows_and_hides_controls(large_sweep_page, page):
    problems = open_page(page, large_sweep_page, width=700)
    page.emulate_media(media="print")
    assert page.locator(".table:has(#runs-table)").evaluate(
        "table => table.scrollHeight === table.clientHeight && table.scrollWidth <= innerWidth"
    )
    assert not page.is_visible("#run-filter") and page.is_visible("#runs-figure .plot > svg") and not problems


def test_page_of_runs_in_formats_1_and_2_links_to_each_file(page, run_command):
    for path in ROOT.glob("tests/stored/*format[12]/**/results.json"):
        shutil.copytree(path.parent, Path("sweep", path.parts[-3]))
        run_command("report", Path("sweep", path.parts[-3]))
    run_command("report", "sweep")
    problems = open_page(page, "sweep/report.html", PHONE_WIDTH)
    page.click("#select-listed")
    assert count_curves(page) == 8 and page.locator("#runs-figure .chart").count() > 1  # There are several metrics.
    assert_links_resolve(page)
    exercise_controls(page)
    assert_fits_viewport(page)
    assert "Use depth (95\\% CI)" in Path("sweep/figures/results_table.tex").read_text() and not problems
