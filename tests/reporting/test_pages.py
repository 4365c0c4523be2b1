"""Tests of the report pages, their figures and tables, and the TensorBoard events."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import probing
from probing.pipeline.saving import save_run, write_sweep_report
from probing.reporting.figures import fonts
from probing.reporting.figures.drawing import plot_figure
from probing.reporting.html.run_page import render_run_report
from probing.reporting.html.sections.selected_layer import build_layer_figures
from tests.helpers import tiny_models
from tests.helpers.synthetic import fit_synthetic_run, make_planted_activations

MARKUP_TEXT = '=1+1 <img src="x" onerror="console.error(1)"> $\\frac$ {{ 7 * 7 }}'


@pytest.mark.drawn
def test_tensorboard_events_contain_scalars_images_hparams_and_embedding():
    result = probing.fit_probes(*make_planted_activations())
    events = EventAccumulator(str(result.save("run") / "tensorboard")).Reload()
    for name in ("accuracy", "f1", "auc", "variation_rate"):
        expected = result.layers[name].dropna()
        logged = {event.step: event.value for event in events.Scalars(f"by_layer/{name}")}
        assert logged == pytest.approx(expected.to_dict())
    assert [event.step for event in events.Scalars("by_depth_percent/accuracy")] == [0, 25, 50, 75]
    assert events.Scalars("result/concept_depth")[0].value == result.points.concept_depth.depth
    assert "result/use_depth" not in events.Tags()["scalars"], "a missing depth must not be logged as NaN"
    assert events.Images("figures/pca")[0].encoded_image_string == Path("run/figures/pca.png").read_bytes()
    assert f"layer_{result.best_layer}" in Path("run/tensorboard/projector_config.pbtxt").read_text()


def test_run_page_shows_published_result():
    runs = {}
    for dataset, auc in {"cities": 0.7, "d": 0.9}.items():
        run = fit_synthetic_run("gemma2b", C=0.01, **{"dataset.name": dataset})
        runs[dataset] = replace(run, baselines=replace(run.baselines, zero_shot=0.6, zero_shot_auc=auc))
    run_page = render_run_report(runs["cities"], in_sweep=True)["report.html"].decode()
    assert re.findall(r"<td>([^<]*)</td></tr>", run_page.partition('"published-table"')[2])[:2] == ["0.993", "39%"]


def test_plotted_components_match_sklearn_pca():
    from sklearn.decomposition import PCA
    from sklearn.preprocessing import StandardScaler

    activations, labels = make_planted_activations(feature_count=200)
    activations = activations @ (activations[0, :200] / torch.arange(1, 201)[:, None])
    run = probing.fit_probes(activations, labels)._run
    train_activations = np.delete(activations[3].numpy(), run.arrays.rows, 0)
    scaler = StandardScaler().fit(train_activations)
    expected = (
        PCA(2)
        .fit(scaler.transform(train_activations))
        .transform(scaler.transform(activations[3, run.arrays.plotted_rows]))
    )
    np.testing.assert_allclose(np.abs(run.arrays.plane[3]), np.abs(expected), atol=1e-2)


def save_markup_sweep(directory, model, jobs):
    """Save a sweep whose texts, labels and names contain HTML, spreadsheet formulas, mathtext and Jinja syntax."""
    data = tiny_models.GEOGRAPHY[:80].assign(
        text=lambda table: MARKUP_TEXT + table.text, label=[MARKUP_TEXT, "@other"] * 40
    )
    data.to_csv(directory / "transfer.csv")
    options = {"model.id": MARKUP_TEXT, "cache_dir": directory / "cache", "transfer": [str(directory / "transfer.csv")]}
    for index, (dataset, noise, seed) in enumerate(jobs):
        options["dataset.name"] = dataset
        result = probing.probe(model, data.text, data.label, noise=noise, seed=seed, **options)
        save_run(result._run, directory / f"run #{index}", in_sweep=True)
    assert write_sweep_report(directory).failures == {}
    return directory


@pytest.fixture(scope="module")
def markup_sweep(tmp_path_factory, llama):
    jobs = [(MARKUP_TEXT, "none", 0), (MARKUP_TEXT, "none", 1), (MARKUP_TEXT, "paper", 0), ("b", "none", 0)]
    return save_markup_sweep(tmp_path_factory.mktemp("sweep"), llama, jobs)


def test_csv_files_escape_spreadsheet_formulas(tmp_path, llama):
    directory = save_markup_sweep(tmp_path, llama, jobs=[(MARKUP_TEXT, "none", 0)])
    assert pd.read_csv(directory / "summary.csv").model.eq(f"'{MARKUP_TEXT}").all()
    cells = pd.read_csv(directory / "run #0" / "predictions.csv")[["text", "label", "prediction"]]
    assert cells.stack().str.startswith("'").all()
    assert probing.load(directory / "run #0").predictions.text.str.startswith(MARKUP_TEXT).all()


@pytest.mark.exhaustive
def test_pages_load_offline_without_errors(markup_sweep, page):
    errors, requests = [], []
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def assert_page_shows(*phrases):
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 500)")
        assert all(phrase in page.inner_text("body") for phrase in phrases)

    page.goto((markup_sweep / "report.html").as_uri())
    assert_page_shows("noise prefix", "Trained on", " ± ", MARKUP_TEXT[:25])
    page.click("a[href^='run%20%230']")
    page.wait_for_selector("#errors td")
    assert_page_shows("Selected layer", MARKUP_TEXT)
    assert not errors
    assert len([url for url in requests if not url.startswith("data:")]) == 2
    assert (markup_sweep / "figures" / "rq1.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("width", "media"), [(390, "screen"), (1280, "screen"), (700, "print")])
def test_pages_fit_viewport_and_links_resolve(markup_sweep, page, width, media):
    page.set_viewport_size({"width": width, "height": 800})
    page.emulate_media(media=media)
    for path in (markup_sweep / "report.html", markup_sweep / "run #0" / "report.html"):
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        links = [urlsplit(link) for link in page.evaluate("[...document.links].map(link => link.href)")]
        assert len(links) > 2 * page.locator("figure").count() > 0
        for link in links:
            assert Path(unquote(link.path)).is_file()
            assert not link.fragment or page.locator(f"#{link.fragment}").count() == 1
    assert markup_sweep / "report.html" in [Path(unquote(link.path)) for link in links]


def test_figure_label_without_font_is_transliterated(monkeypatch):
    installed_fonts = [
        font
        for font in font_manager.fontManager.ttflist
        if font.name in ("DejaVu Sans", "STIXGeneral") or "Last" in font.name
    ]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", installed_fonts)
    fonts._find_font.cache_clear()
    activations, labels = make_planted_activations(class_count=3)
    run = probing.fit_probes(activations, np.array(["正面", "नमक", "é⨌⩕"])[labels])._run
    figure = plot_figure(build_layer_figures(run)[0])
    fonts._find_font.cache_clear()
    families = {text.get_text(): text.get_fontfamily() for text in figure.axes[0].get_legend().get_texts()}
    assert families.keys() == {"ZhengMian", "nmk", "é⨌⩕"} and families["é⨌⩕"] == ["DejaVu Sans", "STIXGeneral"]
    with warnings.catch_warnings(action="error"):
        FigureCanvasAgg(figure).draw()
