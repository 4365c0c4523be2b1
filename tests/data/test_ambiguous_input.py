"""Tests for valid input that resembles invalid input, and for input that has two interpretations."""

import json

import pandas as pd
import pytest

from probing import ProbingError
from tests.helpers.datasets import get_labels, get_texts_and_targets, load_dataset, write_file


def write_labels(*labels):
    return write_file("text,label\n" + "".join(f"text {index},{label}\n" for index, label in enumerate(labels)))


@pytest.mark.parametrize("columns", [["text", "label"], ["label", "text"]])
@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("Posted May 3, 2021\nGreat film", [0, 1]),
        ("Posted May 3,2021\n2022,too", [1, 2, 3, 4, 5]),
        ("Posted May 3, 2021\n2022, too", range(2000, 2030)),
        ("Out of 5, 1\n0, really", [0, 1]),
        ("Well, yes\nno, wait", ["yes", "no"]),
    ],
)
def test_quoted_multiline_cell_with_delimiter_is_one_text(text, labels, columns):
    table = pd.DataFrame([(f"text {index}", labels[index % len(labels)]) for index in range(30)])
    table = table.set_axis(["text", "label"], axis=1)
    table.loc[7, "text"] = text
    name, task = write_file(table[columns].to_csv(index=False)), "regression" if len(labels) > 5 else "classification"
    assert get_texts_and_targets(load_dataset(name, task))[0] == table.text.tolist()


@pytest.mark.parametrize("delimiter", [",", ", "])
def test_stray_quotes_are_detected_among_regression_targets(delimiter):
    texts = {10: '"It began', 13: 'It is 12"'}
    lines = [f"{texts.get(index, 'fine')}{delimiter}{index / 7:.3f}" for index in range(30)]
    with pytest.raises(ProbingError, match=r"row 12: a quote .* row 15"):
        load_dataset(write_file("\n".join(["text,label", *lines])), "regression")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "cp932", "gbk"])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
def test_structure_scan_uses_dataset_encoding(name, encoding):
    """In these encodings, the texts contain the bytes of quotes, backslashes and brackets."""
    texts = [f'{index} "ソ" ボ∥\\ 閲表' if encoding == "cp932" else f'{index} "乗" 丢孛乕' for index in range(120)]
    rows = [{"text": text, "label": index % 2} for index, text in enumerate(texts)]
    content = {
        "rows.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "rows.json": json.dumps(rows, ensure_ascii=False, indent=1),
        "rows.csv": pd.DataFrame(rows).to_csv(index=False),
    }[name]
    examples = load_dataset(write_file(content.encode(encoding), name), encoding=encoding)
    assert get_texts_and_targets(examples) == (texts, [0, 1] * 60)


def test_undecodable_json_lines_error_names_encoding_setting():
    with pytest.raises(ProbingError, match=r"row 1: .*dataset\.encoding"):
        load_dataset(write_file('{"text": "a", "label": 1}\n'.encode("utf-16"), "rows.jsonl"))


@pytest.mark.parametrize("labels", [("5%", "0.07"), ("5 %", "7"), ("5\uff05", "0.07")])
def test_targets_with_and_without_percent_sign_are_rejected(labels):
    with pytest.raises(ProbingError, match=r"row 3: .*fraction or a percentage.*row 2"):
        load_dataset(write_labels(*labels), "regression")


@pytest.mark.parametrize("labels", [("5%", "0", "7 %"), ("$5", "0", "7")])
def test_targets_on_one_scale_are_accepted(labels):
    assert get_texts_and_targets(load_dataset(write_labels(*labels), "regression"))[1] == [5, 0, 7]


def test_labels_with_zero_exponent_are_integers():
    assert get_labels(load_dataset(write_labels("1E+00", "0E+00", "1", "0.0e+00"))) == [1, 0, 1, 0]


def test_ignore_index_among_class_ids_is_missing_label():
    with pytest.raises(ProbingError, match="row 4: the label '-100' looks missing"):
        load_dataset(write_labels(0, 1, -100))
    assert get_labels(load_dataset(write_labels(0, 1, -100), skip_unlabelled=True)) == [0, 1]
    assert get_labels(load_dataset(write_labels(0, 100, -100))) == [0, 100, -100]
