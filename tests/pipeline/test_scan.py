"""Several positions and sites from one forward pass, in the Python API and in sweeps."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probing
from probing import ProbingError
from probing.extraction import executor
from tests.helpers import tiny_models

ROWS, TEMPLATE = tiny_models.GEOGRAPHY[:60], "The city of {city} is in {country}."
OPTIONS = {"groups": ROWS.city, "template": TEMPLATE, "C": 1, "resamples": 100}


@pytest.fixture
def prompt_counts(monkeypatch):
    """Record the number of distinct prompts in each forward pass."""
    counts = []
    for name in ("prepare_tree", "prepare_batch"):

        def count_prompts(wrapper, items, option, prepare_inputs=getattr(executor, name)):  # noqa: B008
            counts.append(len({bytes(item.ids) for item in items}))
            return prepare_inputs(wrapper, items, option)

        monkeypatch.setattr(executor, name, count_prompts)
    return counts


@pytest.mark.parametrize(("family", "is_preloaded"), [("gemma2", True), ("bert", False)])
@pytest.mark.exhaustive
def test_scan_matches_separate_runs_with_one_forward_pass(prompt_counts, family, is_preloaded):
    model = tiny_models.build_model(family) if is_preloaded else tiny_models.save_model("model", family)
    options = {**OPTIONS, "tokenizer": tiny_models.build_tokenizer()}
    positions = ["last", "country_mean", -2 if is_preloaded else "first"]
    comparison = probing.scan(
        model, ROWS, ROWS.label, position=positions, site=["mlp_output", "block_output"], **options
    )
    assert sum(prompt_counts) == len(ROWS)
    assert Path("cache").exists() != is_preloaded
    assert len(comparison.results) == len(comparison.table) == 6
    for index in (0, 3, 4):
        result, table_row = comparison.results[index], comparison.table.iloc[index]
        expected = probing.probe(
            model, ROWS, ROWS.label, position=table_row.position, site=table_row.site, cache_dir="x", **options
        )
        assert result.summary["identity"] == expected.summary["identity"]
        np.testing.assert_allclose(result.layers.objective, expected.layers.objective, rtol=1e-4)
        assert table_row.peak == expected.summary["peak"]["value"]

    panel = comparison.plot().axes[0]
    expected_labels = ["country_mean", "-2", "last"] if is_preloaded else ["first", "country_mean", "last"]
    assert [label.get_text() for label in panel.get_yticklabels()] == expected_labels
    assert "block_output" in panel.get_title("left")
    assert panel.images[0].get_array()[-1].tolist() == comparison.results[1].layers.accuracy.tolist()


@pytest.mark.exhaustive
def test_sweep_extracts_each_prompt_once_and_isolates_failed_jobs(run_command, llama, prompt_counts):
    sweep_overrides = "position=city_last,-1,first,river_last", "site=block_output,mlp_input"
    arguments = f"model.name={llama}", f"dataset.template={TEMPLATE}", "dataset.limit=60", "probe.C=1", "layers=[1]"
    with pytest.raises(SystemExit, match="4 of 8 jobs failed"):
        run_command("train", "-m", *arguments, *sweep_overrides, "hydra.sweep.dir=sweep")
    assert sum(prompt_counts) == 60
    table = pd.read_csv("sweep/summary.csv").dropna(subset="peak")
    assert len(set(zip(table.position, table.site))) == 4 and Path("sweep/figures/map.png").exists()

    comparison = probing.compare("sweep")
    assert comparison.table.peak.tolist() == pytest.approx(table.peak.tolist())
    comparison.save("saved")
    assert Path("saved/figures/map.png").exists() and "city_last" in Path("saved/report.html").read_text()
    assert comparison.plot().axes[0].images[0].get_array().shape == (2, 1)
    assert len(list(Path("saved").glob("*/results.json"))) == 4


def test_compare_accepts_lists_and_mappings_of_results():
    activations = np.random.default_rng(0).normal(size=(2, 60, 4))
    results = [probing.fit_probes(activations, labels, C=1) for labels in (ROWS.label, ROWS.city.str.len() > 7)]
    comparison = probing.compare(results)
    assert comparison.results == results
    assert comparison.table.peak.tolist() == [result.summary["peak"]["value"] for result in results]
    assert probing.compare(dict(zip(["base", "tuned"], results))).table.run.tolist() == ["base", "tuned"]
    assert comparison.plot().axes and "peak" in repr(comparison)
    with pytest.raises(ProbingError, match="ndarray"):
        probing.compare([activations])
    with pytest.raises(ProbingError, match="empty"):
        probing.compare([])


def test_scan_validates_positions_before_loading_weights(llama, loaded_model_names):
    with pytest.raises(ProbingError, match="position=99"):
        probing.scan(llama, ROWS, ROWS.label, position=["last", 99], **OPTIONS)
    with pytest.raises(ProbingError, match=r"probing\.scan"):
        probing.probe(llama, ROWS, ROWS.label, position=["last", 99], **OPTIONS)
    assert not loaded_model_names
