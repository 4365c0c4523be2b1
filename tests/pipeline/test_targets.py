"""Several targets with one split, one extraction and one fit."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import probing
from probing.config.presets import build_config
from probing.config.targets import expand_targets
from probing.data.loading import load_examples
from probing.data.preparation import prepare_data, prepare_targets, validate_data
from tests.helpers import tiny_models

FAST_OVERRIDES = ("probe.search_folds=2", "resamples=100", "layers=[0,1]")


@pytest.fixture
def table():
    table = tiny_models.GEOGRAPHY[:90].copy()
    table = table.assign(
        is_long=table.text.str.len() > table.text.str.len().median(), initial=table.country.str[0].map(ord) % 3
    )
    table.to_csv("data.csv", index=False)
    return table


def prepare_each_target(path, label_names, **dataset):
    configs = expand_targets(build_config({"dataset": {"path": path, "label": label_names, **dataset}}))
    validated_targets = [validate_data(load_examples(config.dataset, config), config) for config in configs]
    return configs, validated_targets, prepare_targets(validated_targets, configs[0], None)


def test_split_is_stratified_on_every_target_and_reproducible_alone():
    rng, names = np.random.default_rng(0), list("abcdefghij")
    labels = pd.DataFrame(rng.random((300, 10)) < np.linspace(0.04, 0.5, 10), columns=names).astype(object)
    labels.loc[:9, "c"] = None
    labels.assign(text=[f"text {index}" for index in range(300)]).to_csv("data.csv")
    configs, validated_targets, targets = prepare_each_target("data.csv", names, skip_unlabelled=True, limit=250)
    for name, data in zip(names, targets):
        rows, (split,) = data.rows, data.splits
        assert rows.targets.tolist() == labels[name][rows.source_indices].tolist() and rows.source_indices.min() >= 10
        assert abs(rows.targets[split.test].sum() - 0.4 * rows.targets.sum()) < 3
    alone = prepare_data(validated_targets[3].rows, configs[3])
    assert len({tuple(data.rows.source_indices[data.test_indices]) for data in [alone, *targets]}) == 1
    assert len({data.rows.content_hash for data in targets}) == 10


def test_rare_word_class_is_dropped_for_all_targets():
    records = [
        {"text": ["a", "b", f"w{index}"], "first": ["x", "y", "y"], "second": ["p", "p", "q"]} for index in range(20)
    ]
    records[0]["second"][0] = "odd"
    pd.DataFrame(records).to_json("data.jsonl", orient="records", lines=True)
    first, second = prepare_each_target("data.jsonl", ["first", "second"])[2]
    assert len(first.rows) == len(second.rows) == 59
    assert second.rows.classes == ("p", "q") and second.rows.rare_class_counts == {"odd": 1}
    assert second.rows.targets.tolist() == [word not in "ab" for word in second.rows.get_span_texts()]


def test_error_names_the_target(table):
    table.assign(is_long=[None, *table.is_long[1:]]).to_csv("data.csv")
    with pytest.raises(probing.ProbingError, match=r"Target 'is_long': .*row 2: the label is empty"):
        prepare_each_target("data.csv", ["label", "is_long"])


@pytest.mark.exhaustive
def test_command_saves_runs_that_equal_single_target_runs(table, run_command, llama, loaded_model_names):
    overrides = (f"model.name={llama}", "dataset.path=data.csv", "dataset.group=city", *FAST_OVERRIDES)
    for _ in range(2):
        run_command("train", *overrides, "dataset.label=[label,is_long,initial]", "hydra.run.dir=all")
    assert len(loaded_model_names) == 1
    assert sorted(pd.read_csv("all/summary.csv").run) == ["initial", "is_long", "label"]
    shared_labels = "dataset.shared_labels=[label,is_long,initial]"
    run_command("train", *overrides, "dataset.label=is_long", shared_labels, "hydra.run.dir=one")
    shared, alone = probing.load("all/is_long"), probing.load("one")
    assert shared.summary["identity"] == alone.summary["identity"]
    assert shared.layers.C.tolist() == alone.layers.C.tolist()
    pd.testing.assert_frame_equal(shared.predictions, alone.predictions, atol=5e-3)
    run_command("apply", "all/initial", "data.csv", "--output", "scores.csv")
    assert set(pd.read_csv("scores.csv").prediction) <= {0, 1, 2}


@pytest.mark.exhaustive
def test_sweep_of_several_targets_with_covariates_and_subgroups(table, run_command, llama):
    overrides = (
        "dataset.label=[label,initial]",
        "dataset.covariates=is_long",
        "dataset.subgroups=[is_long]",
        "seed=0,1",
    )
    run_command(
        "train",
        "-m",
        f"model.name={llama}",
        "dataset.path=data.csv",
        *overrides,
        *FAST_OVERRIDES,
        "hydra.sweep.dir=sweep",
    )
    summary = pd.read_csv("sweep/summary.csv")
    assert (
        len(summary) == 4
        and summary.error.isna().all()
        and summary[["covariates", "adjusted_score"]].notna().all(axis=None)
    )
    assert len(list(Path("sweep").glob("*/*/subgroups.csv"))) == 4 and not list(Path("sweep").rglob("unfinished.txt"))


def test_probe_targets_shares_test_rows_and_keeps_each_scale(table, llama):
    lengths = table.text.str.len()
    targets = {"length": lengths, "skewed": np.exp(lengths)}
    comparison = probing.probe_targets(llama, table.text, targets, table.city, task="regression", resamples=100)
    length, skewed = comparison.results
    assert comparison.table.run.tolist() == ["length", "skewed"] and comparison.table.scale.tolist() == [
        "linear",
        "rank",
    ]
    assert length.predictions.row.tolist() == skewed.predictions.row.tolist()
    assert skewed.predictions.label.tolist() == pytest.approx(np.exp(length.predictions.label).tolist())
    loaded = probing.load(comparison.save("targets") / "length")
    predictions = loaded.predict(length.predictions.text).prediction
    assert predictions.tolist() == pytest.approx(length.predictions.prediction.tolist(), abs=1e-2)


@pytest.mark.parametrize(
    "options", [{"generation": "greedy", "max_new_tokens": 2}, {"position": "all"}], ids=["generation", "token_pooled"]
)
def test_probe_targets_with_one_column_equals_probe(table, llama, options):
    options = {"C": 1, "search_folds": 2, "resamples": 100, "layers": [1], **options}
    (actual,) = probing.probe_targets(llama, table.text, table[["is_long"]], **options).results
    expected = probing.probe(llama, table.text, table.is_long, **options)
    pd.testing.assert_frame_equal(actual.predictions, expected.predictions, atol=1e-3)


@pytest.mark.parametrize("label_names", [["is_long"], ["is_long", "label"]])
def test_probe_targets_rejects_references(table, llama, label_names):
    with pytest.raises(probing.ProbingError, match="label_frame cannot be combined with references"):
        probing.probe_targets(llama, table.text, table[label_names], references=table.country)
