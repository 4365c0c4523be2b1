"""Tests of a run's page that need no browser, of its exported data, and of `Result.plot`."""

import io
import re
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from omegaconf import OmegaConf
from sklearn.metrics import confusion_matrix

import probing
from probing.config.presets import CONFIG_DIRECTORY, build_config
from probing.reporting.html.run_page import render_run_report
from probing.reporting.html.sections import overview, selected_layer
from probing.reporting.text.class_names import get_class_names
from probing.reporting.text.summary_table import format_summary_table
from tests.helpers.synthetic import make_planted_activations


@pytest.fixture(scope="module")
def result():
    return probing.fit_probes(*make_planted_activations(), C=0.01, resamples=100)


def test_curve_data_has_scores_control_baselines_and_marked_layers(result):
    files = render_run_report(result._run, in_sweep=False)
    table = pd.read_csv(io.BytesIO(files["figures/curve.csv"])).set_index("series")
    expected = result.layers[["layer", "accuracy", "accuracy_low", "accuracy_high"]]
    np.testing.assert_allclose(table.loc["Probe", ["layer", "score", "low", "high"]], expected)
    np.testing.assert_allclose(table.score["Shuffled-label control"], result.layers.control_accuracy)
    assert table.score["Chance"] == result.summary["chance"]
    assert table.layer["Concept depth"] == result.points.concept_depth.layer
    assert table.layer["Best layer"] == result.best_layer
    assert set(re.findall(r'href="(figures/.*?)"', files["report.html"].decode())) < files.keys()


@pytest.mark.parametrize("class_count", [3, 22])
def test_confusion_matrix_matches_sklearn(class_count):
    activations, labels = make_planted_activations(330, (0, 2), feature_count=22, class_count=class_count)
    result = probing.fit_probes(activations, labels, C=0.01, resamples=100)
    table, test_rows = selected_layer.build_layer_figures(result._run)[1].to_table(), result.predictions.row.tolist()
    names = table.label.unique().tolist()
    assert len(names) == min(class_count, 20)
    for layer in (0, 1):
        pair = labels[test_rows], result.predict(activations[:, test_rows], layer).prediction
        merged_pair = [[str(value) if str(value) in names else names[-1] for value in column] for column in pair]
        assert (
            table[table.layer == layer].rows.tolist() == confusion_matrix(*merged_pair, labels=names).ravel().tolist()
        )


def test_task_description_has_at_most_60_words(result):
    run, many_words = result._run, "a " * 500
    assert "each layer" in overview.describe_task(run)
    for classes in ([0, 1], [many_words, f"{many_words}b"]):
        verbose_run = replace(
            run,
            dataset=replace(run.dataset, classes=classes, has_groups=True),
            model=replace(run.model, name="model"),
            predictions=run.predictions.assign(text=many_words),
        )
        assert len(overview.describe_task(verbose_run).split()) <= 60


def test_long_texts_are_truncated_to_bound_page_size(result):
    texts = [f"{index} {'x' * 100_000}" for index in range(len(result.predictions))]
    run = replace(result._run, predictions=result.predictions.assign(text=texts))
    listed_texts = selected_layer.build_error_list(run).columns["texts"]["Text"]["values"]
    assert sum(map(len, listed_texts)) < 1_501_000 and all(text.endswith("x…") for text in listed_texts)


@pytest.mark.parametrize("preset", sorted(CONFIG_DIRECTORY.glob("dataset/*")), ids=lambda path: path.stem)
def test_presets_with_numeric_labels_have_class_names(result, preset):
    dataset = OmegaConf.load(preset)
    if set(dataset.get("classes", [])) != {"0", "1"}:
        return
    run = replace(result._run, config=build_config({"dataset": dataset}))
    negative, positive = get_class_names(run)
    assert not negative.isdigit() and re.search(rf"Positive class +{positive}\b", format_summary_table(run))
    assert get_class_names(replace(run, dataset=replace(run.dataset, classes=[1, 0]))) == [positive, negative]
    run.config.dataset.url = None  # A user's file with the preset's name.
    assert get_class_names(run) == ["0", "1"]


def test_glossary_has_the_thresholds_of_the_run(result):
    config = replace(result._run.config, points=replace(result._run.config.points, concept=0.75, jump=1.25))
    page = unescape(render_run_report(replace(result._run, config=config), in_sweep=False)["report.html"].decode())
    definitions = dict(re.findall(r"<div><dt>([^<]*)</dt><dd>([^<]*)", page))
    assert "75%" in definitions["Concept depth"] and "1.25" in definitions["Jump point"]
    assert "Chance" in definitions and "Use depth" not in definitions


def test_plot_draws_metric_on_given_axes(result):
    figure = Figure()
    left, right = figure.subplots(1, 2)
    assert result.plot(right, "auc") is figure and not left.lines and len(figure.axes) == 2
    assert right.lines[0].get_ydata().tolist() == result.layers.auc.tolist() and right.get_ylabel() == "AUC"
    assert "Chance" not in right.get_legend_handles_labels()[1], "the baselines are scores of the main metric"
    result.plot(ax=left)
    assert left.lines[0].get_ydata().tolist() == result.layers.accuracy.tolist()
    assert "Chance" in left.get_legend_handles_labels()[1]


def test_plot_rejects_invalid_arguments(result):
    with pytest.raises(probing.ProbingError, match=r"metric='r2'.*accuracy, balanced_accuracy"):
        result.plot(metric="r2")
    with pytest.raises(probing.ProbingError, match="ax must be one matplotlib Axes, got str"):
        result.plot("auc")
