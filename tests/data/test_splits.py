"""Grouped and stratified splits, samples and noise."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probing.config.presets import build_config
from probing.config.schema import NoiseConfig
from probing.data.prompts import draw_noise, render_prompts
from probing.data.splitting.splits import assign_stratified_groups, make_splits
from tests.helpers.datasets import load_dataset
from tests.helpers.tiny_models import GEOGRAPHY


def load_table(table, **dataset):
    table.to_csv("rows.csv", index=False)
    return load_dataset("rows.csv", **dataset)


@given(st.integers(0, 99), st.integers(2, 5), st.integers(1, 6), st.sampled_from([[0.6, 0.4], [1] * 5, [1, 9]]))
def test_assign_stratified_groups_keeps_groups_whole_and_classes_proportional(seed, class_count, group_size, weights):
    rng = np.random.default_rng(seed)
    labels = rng.choice(class_count, 900, p=rng.dirichlet([4] * class_count))
    groups = rng.integers(900 // group_size, size=900)
    partitions = assign_stratified_groups(labels, groups, weights, rng)
    assert pd.Series(partitions).groupby(groups).nunique().max() == 1
    expected_counts = np.outer(np.divide(weights, sum(weights)), np.bincount(labels))
    assert np.abs(pd.crosstab(partitions, labels).to_numpy() - expected_counts).max() <= group_size + 1


@pytest.mark.parametrize("kind", ["holdout", "kfold"])
def test_splits_and_search_folds_do_not_divide_groups(kind):
    rows = load_table(GEOGRAPHY, group="city")
    splits = make_splits(rows, build_config({"split": kind}))
    cities = GEOGRAPHY.city.to_numpy()[rows.source_indices]
    for split in splits:
        assert not set(cities[split.train]) & set(cities[split.test])
        assert pd.Series(split.search_folds).groupby(cities[split.train]).nunique().max() == 1
    test_indices = np.concatenate([split.test for split in splits])
    assert (
        len(test_indices) == len(set(test_indices)) == pytest.approx(len(rows) * (1 if kind == "kfold" else 0.4), abs=2)
    )


def test_duplicate_text_merges_groups():
    table = pd.DataFrame({"text": ["A b", " a  B", "c", "d"], "label": [0, 1, 0, 1], "topic": ["x", "y", "Y ", "z"]})
    rows = load_table(table, group="topic")
    assert rows.groups[rows.source_indices.argsort()].tolist() == [0, 0, 0, 1]


def test_group_names_are_normalized():
    names = ["Zürich", "Zu\u0308rich", "zürich.", "\uff3aürich", "1-2", "12"]
    rows = load_table(pd.DataFrame({"text": list("abcdef"), "label": [0, 1] * 3, "topic": names}), group="topic")
    assert rows.groups.tolist() == [0, 0, 0, 0, 1, 2]


def test_sample_and_split_depend_on_seed_but_not_on_file_order():
    def get_test_texts(table, seed):
        rows = load_table(table, group="city", limit=200)
        assert (len(rows), rows.targets.sum(), len(set(rows.groups))) == (200, 100, 100)
        return rows.texts[make_splits(rows, build_config({"seed": seed}))[0].test].tolist()

    shuffled = GEOGRAPHY.sample(frac=1, random_state=0)
    assert get_test_texts(GEOGRAPHY, 0) == get_test_texts(shuffled, 0) != get_test_texts(GEOGRAPHY, 1)


def test_predefined_split_is_preserved():
    rows = load_table(GEOGRAPHY.assign(part=["Train ", "train", "TEST", "test"] * (len(GEOGRAPHY) // 4)), split="part")
    (split,) = make_splits(rows, build_config())
    assert set(rows.source_indices[split.test] % 4) == {2, 3}


def test_noise_prefixes_text_in_requested_fractions():
    paper_noise = draw_noise(NoiseConfig(fraction=1, strings=["aaa", "bbb"]), 100, seed=0)
    assert Counter(paper_noise) == {"aaa ": 50, "bbb ": 50}
    half_noise = draw_noise(NoiseConfig(fraction=0.5), 100, seed=0)
    assert (half_noise.count(""), len(set(half_noise))) == (50, 51)
    assert half_noise == draw_noise(NoiseConfig(fraction=0.5), 100, 0) != draw_noise(NoiseConfig(fraction=0.5), 100, 1)
    assert render_prompts("Q: {text}?", pd.DataFrame({"text": ["x"]}), ["aaa "])[0].string == "Q: aaa x?"
