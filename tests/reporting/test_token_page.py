"""Tests of the page that colors each token."""

import re
from pathlib import Path

import pandas as pd
import pytest

import probing
from tests.helpers import tiny_models
from tests.helpers.browser import DESKTOP_WIDTH, PHONE_WIDTH, assert_fits_viewport, get_tooltip, open_page

MARKUP_TEXT = '</script><img src="x" onerror="console.error(1)">'
ROWS = tiny_models.GEOGRAPHY[:90]
TEXTS = [f"{MARKUP_TEXT} Oslo", "Oslo"]
OPTIONS = {"C": 1, "resamples": 100}

# The smallest WCAG contrast ratio between a token's text and its background.
GET_MIN_CONTRAST = """Math.min(...[...document.querySelectorAll("[data-token]")].map((token) => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const [text, background] = ["color", "backgroundColor"].map((name) => {
        context.fillStyle = getComputedStyle(token)[name];
        context.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    });
    return background / text;
}))"""


def write_token_page(result, run_command):
    result.save("run #1")
    pd.DataFrame({"text": TEXTS}).to_csv("new.csv")
    Path("pages").mkdir()
    run_command("apply", "run #1", "new.csv", "--tokens", "--layer", 1, "-o", "pages/tokens.html")
    return Path("pages/tokens.html")


@pytest.mark.parametrize(("position", "token_index", "marked_text_count"), [("last", -1, 2), ("6", 6, 1)])
def test_token_page_marks_probed_token_of_texts_that_have_it(
    llama, run_command, position, token_index, marked_text_count
):
    result = probing.probe(llama, ROWS.text + " It is so, or it is not.", ROWS.label, position=position, **OPTIONS)
    html = write_token_page(result, run_command).read_text()
    token_counts = result.score_tokens(TEXTS).groupby("row").size().tolist()
    indices = [range(token_counts[0]), range(token_counts[0], sum(token_counts))][:marked_text_count]
    marked_indices = re.findall(r'data-token="(\d+)" class="[^"]*probed"', html)
    assert list(map(int, marked_indices)) == [text_indices[token_index] for text_indices in indices]
    assert 'href="../run%20%231/report.html"' in html


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([f"{index % 2}{MARKUP_TEXT}" for index in range(90)], {"position": "text_all"}),
        ([f"{index % 3}{MARKUP_TEXT}" for index in range(90)], {"position": "text_mean"}),
        (list(range(90)), {"task": "regression"}),
    ],
    ids=["pooled", "multi-class", "regression"],
)
def test_token_page_shows_each_layer_and_keeps_text_as_text(llama, run_command, page, labels, options):
    result = probing.probe(llama, ROWS.text, labels, **OPTIONS, **options)
    problems, styles = open_page(page, write_token_page(result, run_command)), set()
    assert page.locator(".prompt p").all_text_contents() == [f"<s>{text}" for text in TEXTS]
    for layer, width in ((1, DESKTOP_WIDTH), (2, PHONE_WIDTH)):
        page.set_viewport_size({"width": width, "height": 800})
        table = result.score_tokens(TEXTS, layer)
        values = table.get("probability", table.prediction).tolist()
        page.locator("[data-token]").last.click()
        for expected in (values[-1], values[-2]):
            value = float(get_tooltip(page).splitlines()[0].rpartition(": ")[2])
            assert value == pytest.approx(expected, abs=1e-3, rel=1e-3)
            page.keyboard.press("ArrowLeft")
        assert page.evaluate(GET_MIN_CONTRAST) >= 7
        assert_fits_viewport(page)
        styles.add(
            tuple(page.locator("[data-token]").evaluate_all("tokens => tokens.map(token => token.style.cssText)"))
        )
        if "contribution" in table:
            score = float(page.locator(".sequence-score").last.inner_text().rpartition(": ")[2])
            assert score == pytest.approx(table.sequence_probability.iloc[-1], abs=1e-3)
            page.click("#show-contributions")
            assert page.inner_text("#scale-title").startswith("Probability" if layer == 1 else "Pooling weight")
        page.press("#layer", "ArrowRight")
    assert len(styles) == 2 and not problems and not page.locator("img").count()
    page.click("nav a")
    page.wait_for_selector("#errors")
