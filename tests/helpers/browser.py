"""Functions that open a report page in Playwright and use its controls."""

from pathlib import Path
from urllib.parse import unquote, urlsplit

PHONE_WIDTH, DESKTOP_WIDTH = 390, 1280


def open_page(page, path, width=DESKTOP_WIDTH):
    """Open `path` offline and wait until it is drawn. Return a list that collects messages, errors and requests."""
    url, problems = Path(path).resolve().as_uri(), []
    page.context.set_offline(True)
    page.set_viewport_size({"width": width, "height": 800})
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))
    page.goto(url)
    try:
        page.wait_for_selector("main[aria-busy=false]", timeout=20_000)
    finally:
        assert not problems
    return problems


def get_tooltip(page):
    """Return the text of the tooltip, which must be visible and inside the viewport's width."""
    tooltip = page.evaluate(
        """() => {
            const element = document.getElementById("tooltip"), box = element.getBoundingClientRect();
            return {text: element.innerText, isVisible: box.width > 0 && box.left >= 0 && box.right <= innerWidth};
        }"""
    )
    assert tooltip["isVisible"] and "undefined" not in tooltip["text"].split() and "NaN" not in tooltip["text"]
    return tooltip["text"]


def exercise_controls(page):
    """Use each chart with the pointer and the keyboard, sort each table, and open a definition and a contents link."""
    page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
    for plot in page.locator(".plot").all():
        plot.hover()
        get_tooltip(page)
        plot.press("Home")
        first_text = get_tooltip(page)
        page.keyboard.press("End")
        if get_tooltip(page) == first_text:  # The chart has one value in each line.
            page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        assert get_tooltip(page)
    for table in page.locator("table.sortable").all():
        header = table.locator("th").last
        for order in ("ascending", "descending"):
            header.locator("button").press("Enter")
            assert header.get_attribute("aria-sort") == order
    page.locator("[data-term]").first.focus()
    assert get_tooltip(page) in page.locator(".glossary dd").all_text_contents()
    page.click(".contents a:last-child")
    assert page.url.endswith("#glossary")


def assert_fits_viewport(page):
    """Assert that the page does not scroll sideways, and that no chart is scaled, which would shrink its type."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(
        """[...document.querySelectorAll(".plot > svg")].every(
            (svg) => Math.abs(svg.getBoundingClientRect().width - svg.getAttribute("width")) < 1
        )"""
    )


def assert_links_resolve(page):
    """Assert that each link's file exists, and that each link within the page has exactly one target."""
    for link in map(urlsplit, page.evaluate("[...document.links].map(link => link.href)")):
        assert Path(unquote(link.path)).is_file()
        assert not link.fragment or page.locator(f"[id='{unquote(link.fragment)}']").count() == 1
