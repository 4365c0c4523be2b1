"""Browser tests of the page of each kind of run."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import probing
from probing.pipeline.saving import save_run, write_run_report
from tests.helpers import tiny_models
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

MARKUP_TEXT = '=</script><img src="x" onerror="console.error(1)"> <!-- {{ 7 * 7 }}'
ROWS = tiny_models.GEOGRAPHY[:120]
OPTIONS = {"C": 0.01, "resamples": 100}


def probe_markup(llama):
    """Probe texts and labels that contain HTML, with every optional analysis that needs no question."""
    data = ROWS.assign(text=MARKUP_TEXT + ROWS.text, label=[MARKUP_TEXT, "__proto__"] * 60)
    data.assign(text=data.text + "!").to_csv("transfer.csv")
    options = {"model.id": MARKUP_TEXT, "probe.mdl": True, "transfer": ["transfer.csv"]}
    return probing.probe(llama, data.text, data.label, **OPTIONS, **options)


def probe_sampled_responses(llama):
    """Probe two responses to each prompt, so that row numbers repeat."""
    options = {"generation": "sample", "generation.max_new_tokens": 3, "generation.sample_count": 2}
    return probing.probe(llama, ROWS.text[:60], ROWS.label[:60], **OPTIONS, **options)


def probe_with_erasure_and_covariates(llama):
    columns = ROWS.assign(length=ROWS.text.str.len(), part=[MARKUP_TEXT, "a", "b"] * 40)
    options = {"erasure": True, "covariates": columns["length"], "subgroups": columns["part"]}
    return probing.probe(llama, ROWS.text, ROWS.label, **OPTIONS, **options)


def load_stored_run(path):
    return probing.load(ROOT / "tests" / "stored" / path / "run")


# Each function takes the directory of a tiny model, and returns a `Result`.
RUN_BUILDERS = {
    "binary": probe_markup,
    "multi-class": lambda _: probing.fit_probes(*make_planted_activations(class_count=4), **OPTIONS),
    "heads": lambda llama: probing.probe(llama, ROWS.text, ROWS.label, site="attention_heads", **OPTIONS),
    "neurons": lambda llama: probing.probe(llama, ROWS.text, ROWS.label, site="mlp_hidden", **OPTIONS),
    "pooled": lambda llama: probing.probe(llama, ROWS.text, ROWS.label, position="all", layers=[2], **OPTIONS),
    "responses": probe_sampled_responses,
    "erasure and covariates": probe_with_erasure_and_covariates,
    "regression": lambda _: load_stored_run("kinds_format2/regression"),
    "k-fold": lambda _: load_stored_run("kinds_format2/kfold"),
    "word": lambda _: load_stored_run("kinds_format2/words"),
    "causal": lambda _: load_stored_run("kinds_format2/causal"),
    "format 1": lambda _: load_stored_run("format1"),
}


def get_error_column(page, title):
    index = page.locator("#errors th").all_inner_texts().index(title)
    return page.locator(f"#errors td:nth-child({index + 1})").all_text_contents()


@pytest.mark.parametrize("kind", RUN_BUILDERS)
def test_controls_work_offline_on_phone_and_desktop(kind, llama, page):
    result = RUN_BUILDERS[kind](llama)
    problems, layers = open_page(page, result.save("run") / "report.html"), result.layers.layer.unique().tolist()
    assert len(page.inner_text("#task").split()) <= 60
    assert_links_resolve(page)
    if kind == "responses":
        errors = result.predictions.query("prediction != label")
        listed_errors = zip(map(int, get_error_column(page, "Row")), get_error_column(page, "Response"))
        assert set() < set(listed_errors) <= set(zip(errors.row, errors.response))
    for width in (DESKTOP_WIDTH, PHONE_WIDTH):
        page.set_viewport_size({"width": width, "height": 800})
        exercise_controls(page)
        for key, layer in (("End", layers[-1]), ("Home", layers[0])):
            page.press("#layer", key)
            assert f"at layer {layer}" in page.inner_text("#error-count")
        page.fill("#errors input", "no such text")
        assert not page.locator("#errors td").count()
        page.fill("#errors input", "")
        if page.is_visible("#errors button"):
            page.click("#errors button")
            assert page.locator("#errors tbody tr").count() > 10
        assert_fits_viewport(page)
    assert not problems and not page.locator("img").count()
    assert kind != "binary" or all(text.startswith(MARKUP_TEXT) for text in get_error_column(page, "Text"))


def test_tapping_a_layer_updates_pca_confusion_matrix_and_errors(page):
    activations, labels = make_planted_activations(shifts=(0, 0.3, 0.8))
    result = probing.fit_probes(activations, labels, **OPTIONS)
    page = page.context.browser.new_page(has_touch=True)
    problems = open_page(page, result.save("run") / "report.html", PHONE_WIDTH)
    errors = result.predictions.query("prediction != label")
    expected = errors.row[(errors.probability - 0.5).abs().nlargest(10).index]
    assert list(map(int, get_error_column(page, "Row"))) == expected.tolist()

    initial_pca = page.inner_html("#pca-figure .plot")
    page.tap("#curve-figure .plot", position={"x": 55, "y": 100})
    scores = result.layers.iloc[0]
    assert f"{scores.accuracy:.3f} ({scores.accuracy_low:.3f} to {scores.accuracy_high:.3f})" in get_tooltip(page)
    assert page.inner_text("output") == "0" and page.inner_html("#pca-figure .plot") != initial_pca
    rows = result.predictions.row.to_numpy(copy=True)
    predictions = result.predict(activations[:, rows], 0).prediction.to_numpy()
    counts = page.locator("#confusion-figure [aria-label=text] text").all_text_contents()
    assert list(map(int, counts)) == np.bincount(2 * labels[rows] + predictions).tolist()
    expected = rows[predictions != labels[rows]].tolist()
    assert page.inner_text("#error-count").startswith(f"{len(expected)} errors in {len(rows)} test rows at layer 0")
    page.tap("#errors button")
    assert sorted(map(int, get_error_column(page, "Row"))) == expected
    page.fill("#errors input", str(expected[-1]))
    assert get_error_column(page, "Row") == [str(expected[-1])]

    page.tap(".key-numbers [data-term=Peak]")
    assert "best layer" in get_tooltip(page) and not problems


def test_regression_lists_largest_residuals(page):
    shutil.copytree(ROOT / "tests/stored/kinds_format2/regression/run", "run")
    write_run_report(Path("run"))
    open_page(page, "run/report.html")
    table = probing.load("run").predictions
    expected = table.loc[(table.label - table.prediction).abs().nlargest(10).index]
    assert get_error_column(page, "Text") == expected.text.tolist()
    assert list(map(float, get_error_column(page, "Prediction"))) == pytest.approx(expected.prediction, rel=1e-4)


def test_page_of_100000_test_rows_has_every_error_and_few_elements(page):
    run, copy_count = probing.fit_probes(*make_planted_activations(500), **OPTIONS)._run, 500
    order, arrays = run.arrays.rows.argsort(), run.arrays
    predictions = run.predictions.loc[np.tile(run.predictions.index, copy_count)].reset_index(drop=True)
    predictions = predictions.assign(row=predictions.index, text=[f"Text <{index}>" for index in predictions.index])
    targets, decisions = np.tile(arrays.targets[order], copy_count), np.tile(arrays.decisions[:, order], copy_count)
    arrays = replace(arrays, rows=predictions.row.to_numpy(), targets=targets, decisions=decisions)
    save_run(replace(run, predictions=predictions, arrays=arrays), Path("run"))
    problems = open_page(page, "run/report.html")
    errors = predictions.query("prediction != label")
    assert page.inner_text("#error-count").startswith(f"{len(errors):,} errors in 100,000 test rows")
    assert page.locator("*").count() < 3000
    page.fill("#errors input", errors.text.iloc[-1].upper())
    assert get_error_column(page, "Text") == [errors.text.iloc[-1]] and not problems


def test_printing_redraws_charts_and_keeps_shading_and_type_sizes(page):
    open_page(page, probing.fit_probes(*make_planted_activations(), **OPTIONS).save("run") / "report.html")
    get_styles = """["body", ".highlighted td", ".key-numbers div", ".plot text"].map((selector) => {
        const {fontSize, backgroundColor, printColorAdjust} = getComputedStyle(document.querySelector(selector));
        return [fontSize, backgroundColor, printColorAdjust];
    })"""
    screen_styles = page.evaluate(get_styles)
    page.evaluate("addEventListener('beforeprint', () => (window.printed = document.querySelector('.plot').innerHTML))")
    assert page.pdf().startswith(b"%PDF")
    assert re.search(r'width="(\d+)"', page.evaluate("printed"))[1] == "672"
    page.emulate_media(media="print")
    assert page.evaluate(get_styles) == screen_styles and screen_styles[1][2] == "exact"


def test_table_header_stays_in_view(page):
    result = probing.fit_probes(*make_planted_activations(100, [1] * 30), **OPTIONS)
    open_page(page, result.save("run") / "report.html", PHONE_WIDTH)
    container = page.locator(".table:has(#layers-table)")
    assert container.evaluate("element => (element.scrollIntoView(), element.scrollTo(9999, 9999), element.scrollTop)")
    assert page.locator("#layers-table th").last.evaluate(
        """(header) => {
            const {x, y, width, height} = header.getBoundingClientRect();
            return header.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )
