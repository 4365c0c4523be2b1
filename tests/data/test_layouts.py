"""Tests that every layout of a dataset across columns and files yields the same examples."""

import json

import pandas as pd
import pytest

import probing
from probing import ProbingError
from probing.data.io import tables
from probing.data.io.registry import READERS
from tests.helpers.datasets import get_labels, get_texts_and_targets, load_dataset, sort_by_source_index, write_file
from tests.helpers.tiny_models import GEOGRAPHY

TABLE = GEOGRAPHY[:6]
TEXTS, TARGETS = TABLE.text.tolist(), TABLE.label.astype(int).tolist()


@pytest.mark.parametrize(
    ("column", "split_values"),
    [
        ("part", ["tr", "va", "te"]),
        ("part", ["Train", "dev", "TEST "]),
        ("part", ["train", "train", "validation"]),
        ("is_test", [False, False, True]),
        ("isTest", [0, 0, 1]),
        ("in_train", ["yes", "yes", "no"]),
    ],
)
def test_split_column_selects_test_rows(column, split_values):
    examples = load_dataset(write_file(TABLE.assign(**{column: split_values * 2}).to_csv()), split=column)
    assert sort_by_source_index(examples).is_test.tolist() == [False, False, True] * 2


@pytest.mark.parametrize(("split_values", "message"), [([0, 1], "is_test"), (["train", "x"], "row 3: .* 'x'")])
def test_ambiguous_split_column_is_rejected(split_values, message):
    with pytest.raises(ProbingError, match=message):
        load_dataset(write_file(TABLE.assign(split=split_values * 3).to_csv()), split="split")


def test_test_path_accepts_other_format_and_appears_in_errors():
    train_path, test_path = write_file(TABLE[:4].to_csv()), write_file(TABLE[4:].to_json(orient="records"), "test.json")
    examples = load_dataset(train_path, test_path=test_path)
    assert (get_texts_and_targets(examples), sort_by_source_index(examples).is_test.tolist()) == (
        (TEXTS, TARGETS),
        [False] * 4 + [True] * 2,
    )
    with pytest.raises(ProbingError, match=r"^test\.csv, row 3: .*text.* empty"):
        load_dataset(train_path, test_path=write_file("text,label\na,true\n,false", "test.csv"))
    with pytest.raises(ProbingError, match=r"dataset\.split"):
        load_dataset(train_path, test_path=test_path, split="city")


def test_file_names_become_classes():
    harmful = write_file(json.dumps([{"text": "a", "category": None}, {"text": "b"}]), "harmful.json")
    harmless = write_file(json.dumps(["c", "d"]), "harmless.json")
    examples = load_dataset([harmful, harmless])
    assert (examples.classes, get_texts_and_targets(examples)) == (
        ("harmless", "harmful"),
        (list("abcd"), [1, 1, 0, 0]),
    )

    text_paths = [write_file('"Well, yes\nno; "never"\n', f"{name}/lines.txt") for name in ("cat", "dog")]
    examples = load_dataset(text_paths, header=False)
    assert (get_labels(examples), get_texts_and_targets(examples)[0]) == (
        ["cat", "cat", "dog", "dog"],
        ['"Well, yes', 'no; "never"'] * 2,
    )

    train_path, test_path = (
        [write_file("text\nx", f"{name}_{part}.csv") for name in "ab"] for part in ("train", "test")
    )
    assert get_labels(load_dataset(train_path, test_path=test_path[::-1])) == ["a", "b", "b", "a"]


def test_labelled_files_are_concatenated():
    paths = [write_file(TABLE[:2].to_csv(), "a.csv"), write_file(TABLE[2:].to_csv(), "b.csv")]
    assert get_texts_and_targets(load_dataset(paths)) == (TEXTS, TARGETS)
    with pytest.raises(ProbingError, match=r"c\.csv has no column 'label'.*label column"):
        load_dataset([*paths, write_file("text\nx", "c.csv")])


def test_paired_texts_share_group():
    name = write_file("good,bad,topic\nHe runs.,He run.,x\nThey run.,They runs.,x\n")
    examples = sort_by_source_index(load_dataset(name, pair=["good", "bad"], template="{topic}: {text}"))
    assert (examples.classes, examples.targets.tolist()) == (("bad", "good"), [1, 0, 1, 0])
    assert examples.fields.text.tolist() == ["He runs.", "He run.", "They run.", "They runs."]
    assert examples.groups.tolist() == [0, 0, 1, 1]
    assert set(load_dataset(name, pair=["good", "bad"], group="topic").groups) == {0}


@pytest.mark.parametrize("name", ["bare.csv", "bare.tsv", "semicolons.txt", "bare.xlsx"])
def test_headerless_file_uses_column_numbers(name):
    table = TABLE.assign(text=TABLE.text + " Or, is it?")[["label", "text"]]
    if name.endswith("xlsx"):
        table.to_excel(name, index=False, header=False)
    else:
        table.to_csv(name, index=False, header=False, sep={"csv": ",", "tsv": "\t", "txt": ";"}[name[-3:]])
    assert get_texts_and_targets(load_dataset(name, header=False, text="2", label="1")) == (
        table.text.tolist(),
        TARGETS,
    )
    with pytest.raises(ProbingError, match=r"dataset\.header=false"):
        load_dataset(name)


@pytest.mark.exhaustive
def test_layouts_work_in_cli_and_sweeps(train, run_command, llama):
    data = GEOGRAPHY[:80]
    data[data.label].text.to_csv("true.csv.gz")
    data[~data.label].text.to_csv("false.csv.gz")
    summary = train("dataset=file", "dataset.path=[true.csv.gz,false.csv.gz]", directory="files")
    assert (summary["dataset"]["name"], summary["dataset"]["classes"]) == ("true+false", [False, True])

    data.pivot(index="city", columns="label", values="text").to_csv("pairs.csv", header=False)
    overrides = "dataset=file", "dataset.path=pairs.csv", "dataset.header=false", "dataset.pair=[3,2]"
    run_command("train", "-m", f"model.name={llama}", *overrides, "seed=0,1", "hydra.sweep.dir=sweep")
    for name in pd.read_csv("sweep/summary.csv").run:
        assert (probing.load(f"sweep/{name}").predictions.row // 2).value_counts().eq(2).all()
    run_command("apply", "files", "pairs.csv", "--no-header", "--text", "3", "-o", "scores.csv")
    assert len(pd.read_csv("scores.csv")) == 40


def test_registered_reader_handles_new_extension(monkeypatch):
    def read_stata(file, columns, dataset):
        return tables.iter_mapping_records(str(file), pd.read_stata(file.path).to_dict("records"), columns)

    monkeypatch.setitem(READERS, "dta", read_stata)
    pd.DataFrame({"Text": ["a", "b"], "label": [1, 0]}).to_stata("mine.dta")
    assert get_texts_and_targets(load_dataset("mine.dta")) == (["a", "b"], [1, 0])
