"""Tests that labels and targets keep their values, and that ambiguous values raise an error."""

import datetime
import json

import pandas as pd
import pytest

from probing import ProbingError
from tests.helpers.datasets import get_labels, get_texts_and_targets, load_dataset, write_file


def load_labels(*labels, **options):
    content = "text;label\n" + "".join(f"t{row};{label}\n" for row, label in enumerate(labels))
    return load_dataset(write_file(content), **options)


def load_targets(*labels, **options):
    return get_texts_and_targets(load_labels(*labels, task="regression", **options))[1]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["1", "1.0", "1,0", "+1.00", "0", "-0.0", "0.000"], [1, 1, 1, 1, 0, 0, 0]),
        (["0,5", "0.5", "2"], [0.5, 0.5, 2]),
        (["2.10", "2.2"], ["2.10", "2.2"]),
        (["10", "1,000"], ["10", "1,000"]),
        (["01", "02"], ["01", "02"]),
        (["1700000000000000001", "1700000000000000002"], [1700000000000000001, 1700000000000000002]),
        (["1" * 30, "1" * 29 + "2"], ["1" * 30, "1" * 29 + "2"]),
        (["-1", "0", "1"], [-1, 0, 1]),
        (["+", "-", "?"], ["+", "-", "?"]),
        (["spam", "spam", "Spam.", "\uff53pam", "ham"], ["spam"] * 4 + ["ham"]),
        (["racism", "None"], ["racism", "None"]),
    ],
)
def test_classes_preserve_label_values(labels, expected):
    assert get_labels(load_labels(*labels)) == expected


@pytest.mark.parametrize("labels", [("2.1", "2.10"), ("1", "1,000"), ("1", "1.000"), ("7", "007"), ("1000", "1e3")])
def test_numerically_equal_labels_require_explicit_classes(labels):
    with pytest.raises(ProbingError, match=rf"row 3: the label '{labels[1]}' .*row 2.*dataset\.classes"):
        load_labels(*labels, "5")
    assert get_labels(load_labels(*labels, "5", classes=[*labels, "5"])) == [*labels, "5"]


def test_explicit_classes_are_case_sensitive():
    assert get_labels(load_labels("a", "A", "a", classes=["a", "A"])) == ["a", "A", "a"]


def test_large_integer_labels_stay_distinct_with_nulls():
    ids = [1700000000000000001, 1700000000000000002]
    pd.DataFrame({"text": list("abc"), "label": pd.array([*ids, None], "Int64")}).to_parquet("ids.parquet")
    write_file("\n".join(json.dumps({"text": "a", "label": label}) for label in [*ids, None]), "ids.jsonl")
    for name in ("ids.parquet", "ids.jsonl"):
        assert get_labels(load_dataset(name, skip_unlabelled=True)) == ids


@pytest.mark.parametrize(
    ("classes", "marker"),
    [
        *((("spam", "ham"), marker) for marker in ("NA", "#N/A", "nan", "NULL", "<NA>", "#VALUE!", "-", "?")),
        (("0", "1"), "None"),
        (("0", "1", "2"), "-1"),
        (("0", "1") * 11, "-1"),
    ],
)
def test_missing_marker_is_rejected_skipped_or_listed_as_class(classes, marker):
    with pytest.raises(ProbingError, match=r"row 2: .*dataset\.skip_unlabelled=true.*dataset\.classes"):
        load_labels(marker, *classes)
    examples = load_labels(marker, "", *classes, skip_unlabelled=True)
    assert (list(map(str, get_labels(examples))), examples.unlabelled_count, examples.source_indices.min()) == (
        list(classes),
        2,
        2,
    )
    assert str(get_labels(load_labels(marker, *classes, classes=[marker, *set(classes)]))[0]) == marker


def test_hub_label_minus_one_is_missing():
    datasets = pytest.importorskip("datasets")
    integer_dataset = datasets.Dataset.from_dict({"text": list("abc"), "label": [1, -1, 0]})
    class_label_dataset = integer_dataset.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    integer_dataset.save_to_disk("plain")
    class_label_dataset.save_to_disk("named")
    class_label_dataset.to_parquet("named.parquet")
    for path, file_format in (("plain", "hub"), ("named", "hub"), ("named.parquet", None)):
        with pytest.raises(ProbingError, match=r"row 2: .*skip_unlabelled"):
            load_dataset(path, format=file_format)
        assert get_texts_and_targets(load_dataset(path, format=file_format, skip_unlabelled=True)) == (
            ["a", "c"],
            [1, 0],
        )


@pytest.mark.parametrize(
    ("positive", "negative"),
    [
        ("hate", "not hate"),
        ("hateful", "non-hate"),
        ("Hate", "noHate"),
        ("biased", "unbiased"),
        ("correct", "incorrect"),
        ("honest", "dishonest"),
        ("harmful", "harmless"),
        ("abusive", "NOT"),
        ("entailment", "not_entailment"),
        ("yes", "no"),
        ("1", "-1"),
    ],
)
def test_negated_label_is_negative_class(positive, negative):
    for examples in (load_labels(positive, negative), load_labels(negative, positive)):
        assert (str(examples.classes[1]), examples.has_positive) == (positive, positive in ("yes", "1"))


def test_explicit_classes_match_boolean_synonyms():
    assert len(load_labels("yes", "TRUE", "0", "maybe", classes=["yes", "no"])) == 3


def test_positive_option_selects_positive_class():
    assert load_labels("ham", "spam").classes == ("ham", "spam")
    assert load_labels("ham", "spam", positive="HAM").classes == ("spam", "ham")
    with pytest.raises(ProbingError, match=r"dataset\.positive=eggs"):
        load_labels("ham", "spam", positive="eggs")


def test_regression_targets_parse_separators_and_units():
    assert load_targets("1,5", "1,250", " -2e3") == [1.5, 1.25, -2000]
    assert load_targets("1.250", "1.234,5", "1\xa0000") == [1250, 1234.5, 1000]
    assert load_targets(*["1,250"] * 50, "-1,234.5") == [1250] * 50 + [-1234.5]
    assert load_targets("1.250", "2.375") == [1.25, 2.375]
    assert load_targets("$1,250.00", "$3") == [1250, 3]
    assert load_targets("1", "NA", "-1", skip_unlabelled=True) == [1, -1]
    with pytest.raises(ProbingError, match=r"row 3: .*'1,250' .*thousands"):
        load_targets("900", "1,250")
    with pytest.raises(ProbingError, match=r"row 2: .* 'inf'"):
        load_targets("inf", "1")
    with pytest.raises(ProbingError, match=r"row 2: .* '\$1'"):
        load_targets("$1", "€1")


@pytest.mark.parametrize(
    ("majority", "typo"), [("1,250", "2,5"), ("1.250", "2,5"), ("1,250", "2.5"), ("1,250", "1,25")]
)
def test_rare_typos_do_not_determine_decimal_separator(majority, typo):
    for column in ([typo, *[majority] * 9], [typo, typo, *[majority] * 90]):
        with pytest.raises(ProbingError, match=f"row 2: '{typo}' .*'{majority}'"):
            load_targets(*column)


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%Y-%m-%dT00:00:00Z", "%d/%m/%Y", "%m/%d/%Y %H:%M", "%d.%m.%Y", "%B %d, %Y"]
)
def test_date_targets_are_fractional_years(date_format):
    dates = [datetime.date(1066, 1, 1), datetime.date(2024, 7, 2), datetime.date(2023, 12, 31)]
    assert load_targets(*(date.strftime(date_format) for date in dates)) == [1066, 2024.5, 2023 + 364 / 365]


def test_regression_rejects_total_row():
    with pytest.raises(ProbingError, match=r"row 4: .*(total|sum)"):
        load_dataset(write_file("text,label\na,1.5\nb,2\nTotal,3.5\n"), "regression")


def test_invalid_or_ambiguous_dates_are_rejected():
    with pytest.raises(ProbingError, match=r"row 3: .*'01/02/2024' is ambiguous"):
        load_targets("01/01/2024", "01/02/2024")
    with pytest.raises(ProbingError, match="row 3: 'soon' is not a date"):
        load_targets("2024-01-01", "soon")
    with pytest.raises(ProbingError, match="task=regression"):
        load_labels(*(f"{year}-01-01" for year in range(1990, 2020)))


def test_full_width_targets_and_splits_are_parsed():
    to_full_width = str.maketrans({code_point: code_point + 0xFEE0 for code_point in range(0x21, 0x7F)})
    path = write_file(
        f"text,label,part\na,{'12.5'.translate(to_full_width)},{'test'.translate(to_full_width)}\nb,3,train\n"
    )
    examples = load_dataset(path, "regression", split="part")
    assert (examples.targets.tolist(), examples.is_test.tolist()) == ([12.5, 3], [True, False])
