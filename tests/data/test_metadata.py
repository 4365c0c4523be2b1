"""The columns of `dataset.covariates` and `dataset.subgroups`, in the forms in which users save them."""

import numpy as np
import pandas as pd
import pytest

from probing import ProbingError
from probing.config.presets import build_config
from probing.data.loading import load_examples

ROW_COUNT = 60
NUMBERS = np.arange(ROW_COUNT) * 250.5


def load_column(cells, setting="covariates", **dataset):
    """Save `cells` as the column `z` of a CSV file, and return the parsed column."""
    table = pd.DataFrame({"text": [f"text {index}" for index in range(ROW_COUNT)], "label": [0, 1] * 30, "z": cells})
    table.to_csv("data.csv", index=False)
    config = build_config({"dataset": {"path": "data.csv", setting: "z", **dataset}})
    (column,) = load_examples(config.dataset, config).get_metadata(setting)
    return column


@pytest.mark.parametrize(
    "format_number",
    [str, " {:,.2f} ".format, "${:.2f}".format, lambda number: f"{number:.1f}".replace(".", ",")],
    ids=["plain", "thousands", "currency", "decimal_comma"],
)
@pytest.mark.parametrize("marker", ["", "NA", "#N/A", "None", "-"])
def test_numbers_stored_as_text_are_numeric(format_number, marker):
    column = load_column([marker, *map(format_number, NUMBERS[1:])])
    assert not column.categories
    np.testing.assert_array_equal(column.values, [np.nan, *NUMBERS[1:]])


def test_dates_are_fractional_years():
    column = load_column([f"{1950 + index}-01-01" for index in range(ROW_COUNT)])
    assert column.values.tolist() == list(range(1950, 2010))


@pytest.mark.parametrize(
    ("cells", "expected_categories", "expected_indices"),
    [
        (["web", " Web", "web", "NA", "", "null"], ("NA", "web", "(missing)"), [1, 1, 1, 0, 2, 2]),
        (["10", "2", "2.0", "2", "NA", "-1"], ("-1", "2", "10", "(missing)"), [2, 1, 1, 1, 3, 0]),
        ([f"{code:05}" for code in range(12)], tuple(f"{code:05}" for code in range(12)), list(range(12))),
    ],
    ids=["words", "few_numbers", "zero_padded_codes"],
)
def test_categories_merge_surface_forms(cells, expected_categories, expected_indices):
    column = load_column(cells * (ROW_COUNT // len(cells)))
    assert column.categories == expected_categories and column.values[: len(cells)].tolist() == expected_indices


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"id-{index}" for index in range(ROW_COUNT)], "'z' of dataset.covariates resembles an ID"),
        ([*NUMBERS[:-1], "unknown"], "row 61: a numeric column requires numbers.*'unknown'.*'z' of dataset.covariates"),
        ([""] * ROW_COUNT, "has no values"),
        (["web"] * ROW_COUNT, "same value in every row"),
    ],
    ids=["id", "text_among_numbers", "empty", "constant"],
)
def test_unusable_column_raises(cells, message):
    with pytest.raises(ProbingError, match=message):
        load_column(cells)


def test_word_rows_take_sentence_values_or_word_values():
    records = [
        {"text": ["a", f"w{index}"], "label": ["x", "y"], "genre": "pq"[index % 2], "tag": ["s", "t"]}
        for index in range(6)
    ]
    pd.DataFrame(records).to_json("data.jsonl", orient="records", lines=True)
    config = build_config({"dataset": {"path": "data.jsonl", "subgroups": ["genre", "tag"]}})
    genre, tag = load_examples(config.dataset, config).metadata
    assert genre.values.tolist() == [0, 0, 1, 1] * 3 and tag.values.tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": {"path": "data.csv", "covariates": ["Label"]}}, "includes the label column"),
        ({"dataset": {"subgroups": ["a", "A"]}}, "lists a column twice"),
        ({"dataset": {"covariates": "a"}, "position": "all"}, "position=mean"),
        ({"dataset": {"label": []}}, "must be a column name"),
        ({"dataset": {"label": ["a", "b"], "per_class": 5}}, "per_class requires a single label column"),
        ({"dataset": {"label": "c", "shared_labels": ["a", "b"]}}, "must include dataset.label=c"),
    ],
)
def test_conflicting_settings_raise(settings, message):
    with pytest.raises(ProbingError, match=message):
        build_config(settings)
