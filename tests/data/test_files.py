"""Tests that each file variant yields the same rows as a canonical file, or an error that names the cause."""

import bz2
import csv
import datetime
import gzip
import json
import lzma
import re
from zipfile import ZipFile

import openpyxl
import pandas as pd
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from probing import ProbingError
from probing.config.presets import build_config
from probing.config.schema import DatasetConfig
from probing.data import prompts
from probing.data.io import files, tables
from probing.data.io.sources import read_table
from probing.data.parsing import cells, labels
from probing.data.splitting.splits import make_splits
from tests.helpers.datasets import get_texts_and_targets, load_dataset, write_file

TEXTS = ["NA", "null", "007", "{braces}", 'a "quote", a comma; more', "two\nlines", "é\u0085 e", "=1+1"]
TABLE = pd.DataFrame({"text": TEXTS, "label": [1, 0] * 4})
CSV = TABLE.to_csv(index=False)


def build_csv_with_labels(*label_values):
    return TABLE.assign(label=label_values * (8 // len(label_values))).to_csv(index=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CSV),
        ("bom.csv", "\ufeff" + CSV),
        ("crlf.csv", CSV.replace("\n", "\r\n")),
        ("semicolons.CSV", TABLE.astype({"label": float}).to_csv(index=False, sep=";", decimal=",")),
        ("blank.csv", "\n" + CSV.replace("null,0\n", "null,0\n\n,\n") + " , \n"),
        ("title.csv", 'My "data; 2027,\nText\n\n' + CSV),
        ("sep.csv", "sep=;\n" + TABLE.to_csv(index=False, sep=";")),
        ("header.csv", CSV.replace("text,label", " Text ,LABEL ")),
        ("index.csv", TABLE.to_csv()),
        ("yes.csv", build_csv_with_labels("yes", "no", " YES", "No ")),
        ("true.csv", build_csv_with_labels("TRUE", "FALSE")),
        ("mixed.csv", build_csv_with_labels("1.0", "0", "yes", "False")),
        ("words.csv", build_csv_with_labels("Positive", "negative", "positive ", "NEGATIVE")),
        ("tabs.tsv", TABLE.to_csv(index=False, sep="\t")),
        ("quoted.tsv", TABLE.to_csv(index=False, sep="\t", quoting=csv.QUOTE_ALL)),
        ("label-first.tsv", TABLE[["label", "text"]].to_csv(index=False, sep="\t")),
        ("rows.csv.gz", gzip.compress(CSV.encode())),
        ("rows[1].csv.gz", gzip.compress(CSV.encode())),
        ("rows.CSV.BZ2", bz2.compress(CSV.encode())),
        ("rows.json.xz", lzma.compress(TABLE.to_json().encode())),
        (
            "rows.csv.zst",
            pyarrow.compress(CSV[:30].encode(), "zstd", True) + pyarrow.compress(CSV[30:].encode(), "zstd", True),
        ),
        ("rows.parquet.gz", gzip.compress(TABLE.to_parquet())),
        ("index.json", TABLE.to_json(orient="index")),
        ("split.json", TABLE.to_json(orient="split")),
        ("pretty.jsonl", "\n".join(json.dumps(row, indent=1) for row in TABLE.to_dict("records"))),
        ("windows.jsonl", TABLE.to_json(orient="records", lines=True).replace("\\n", "\\r\\n")),
        ("records.json", TABLE.to_json(orient="records", indent=2)),
        ("columns.json", TABLE.to_json()),
        ("wrapped.json", json.dumps({"tags": ["a"], "data": TABLE.to_dict("records")})),
        ("lines.jsonl", TABLE.to_json(orient="records", lines=True, force_ascii=False) + "\n\n"),
        ("table.parquet", TABLE.to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_readers_return_same_rows_for_every_file_variant(name, content):
    assert get_texts_and_targets(load_dataset(write_file(content, name))) == (TEXTS, [1, 0] * 4)


def test_workbook_reader_skips_title_and_selects_sheet():
    table = TABLE.assign(text=[*TEXTS[:-1], 12], label=[True, False] * 4)
    with pd.ExcelWriter("book.xlsx") as workbook:
        pd.DataFrame({"Notes": ["none"]}).to_excel(workbook, sheet_name="About")
        table.to_excel(workbook, sheet_name="Rows", startrow=3, startcol=1, index=False)
        workbook.sheets["Rows"]["A1"] = "My data"
    assert get_texts_and_targets(load_dataset("book.xlsx")) == ([*TEXTS[:-1], "12"], [1, 0] * 4)
    with pd.ExcelWriter("book.xlsx", mode="a") as workbook:
        table[:4].to_excel(workbook, sheet_name="More")
    with pytest.raises(ProbingError, match=r"dataset\.sheet"):
        load_dataset("book.xlsx")
    assert len(load_dataset("book.xlsx", sheet="More")) == 4


def test_zip_archive_requires_single_member():
    with ZipFile("download.zip", "w") as archive:
        archive.writestr("data/rows.csv", CSV)
        archive.writestr("__MACOSX/data/._rows.csv", "junk")
    assert get_texts_and_targets(load_dataset("download.zip"))[0] == TEXTS
    with ZipFile("download.zip", "a") as archive:
        archive.writestr("more.csv", CSV)
    with pytest.raises(ProbingError, match="2 files"):
        load_dataset("download.zip")


@pytest.mark.parametrize("line_format", ["{text}\t{label}\n", "{label}\t{text}\n"])
@given(
    texts=st.lists(st.sampled_from(['"Open', "plain", 'close"', '"Title"', '"So" he said', '"a" or "b"']), min_size=2)
)
@pytest.mark.exhaustive
def test_unquoted_tsv_rows_are_parsed_independently(line_format, texts):
    rows = [line_format.format(text=text, label=row % 2) for row, text in enumerate(texts)]
    content = line_format.format(text="text", label="label") + "".join(rows)
    assert get_texts_and_targets(load_dataset(write_file(content, "data.tsv")))[0] == texts


def test_tsv_reader_unquotes_row_next_to_stray_quote():
    content = 'text\tlabel\n"They said ""go"""\t1\n"Open\t0\nplain\t1\n'
    assert get_texts_and_targets(load_dataset(write_file(content, "data.tsv")))[0] == [
        'They said "go"',
        '"Open',
        "plain",
    ]


@pytest.mark.parametrize("delimiter", [",", "\t", ";"])
@given(texts=st.lists(st.text('ab",;\t\n', min_size=1).map("x{}y".format), min_size=2, max_size=6))
@pytest.mark.exhaustive
def test_delimited_reader_round_trips_csv_writer_output(delimiter, texts):
    # Remove tabs from multiline texts, whose lines would be valid rows of an unquoted TSV file.
    texts = [text.replace("\t", "") if "\n" in text else text for text in texts]
    content = pd.DataFrame({"text": texts, "label": [row % 2 for row in range(len(texts))]})
    assert get_texts_and_targets(load_dataset(write_file(content.to_csv(index=False, sep=delimiter))))[0] == texts


@pytest.mark.parametrize("line_format", ["{text},{label}", "{label};{text}", "{row},{text},{label},more"])
@pytest.mark.parametrize("closing_index", [11, 60])
def test_csv_reader_reports_rows_of_stray_quotes(line_format, closing_index):
    texts = {10: '"It began well', closing_index: 'The screen is 12"'}
    lines = [
        line_format.format(row=row, text=texts.get(row, "fine"), label=("cat", "dog")[row % 2]) for row in range(90)
    ]
    with pytest.raises(ProbingError, match=f"row 12: a quote .* row {closing_index + 2}"):
        load_dataset(write_file("\n".join([line_format.format(row="id", text="text", label="label"), *lines])))


def test_csv_reader_detects_stray_quotes_without_labels():
    name = write_file('text\n"It began\n' + "plain\n" * 9 + 'It is 12"\nlast\n')
    with pytest.raises(ProbingError, match=r"row 2: a quote .* row 12"):
        read_table(name, ["text"], DatasetConfig(), ".")


def test_cell_values_format_identically_across_formats():
    values = ["one\r\ntwo", 12, 0.1, datetime.datetime(2024, 5, 6)]
    expected = ["one\ntwo", "12", "0.1", "2024-05-06"]
    workbook = openpyxl.Workbook()
    for row in [("text", "label"), ("one_x000D_\ntwo", 0), *zip(values[1:], [1, 0, 1])]:
        workbook.active.append(row)
    workbook.save("book.xlsx")
    assert get_texts_and_targets(load_dataset("book.xlsx"))[0] == expected
    for value, text, dtype in zip(values, expected, [None, "Int64", "float32", None]):
        pd.DataFrame({"text": pd.Series([value] * 2, dtype=dtype), "label": [0, 1]}).to_parquet("cell.parquet")
        assert get_texts_and_targets(load_dataset("cell.parquet"))[0] == [text] * 2


@pytest.mark.parametrize(("stored_value", "expects_error"), [("", True), ("0", True), ("7", False)])
def test_workbook_reader_requires_stored_formula_value(stored_value, expects_error):
    workbook = openpyxl.Workbook()
    for row in [("text", "label", "unused"), ("a", 1, "=1"), ("b", 0), ("=3+4", 1)]:
        workbook.active.append(row)
    workbook.save("blank.xlsx")
    with ZipFile("blank.xlsx") as blank, ZipFile("book.xlsx", "w") as filled:
        for name in blank.namelist():
            xml = blank.read(name).decode()
            filled.writestr(name, re.sub(r"3\+4</f><v( ?/|></v)>", f"3+4</f><v>{stored_value}</v>", xml))
    if expects_error:
        with pytest.raises(ProbingError, match=r"row 4: A4 .*formula"):
            load_dataset("book.xlsx")
    else:
        assert get_texts_and_targets(load_dataset("book.xlsx"))[0] == ["a", "b", "7"]


@pytest.mark.parametrize("member", ["xl/workbook.xml", "xl/worksheets/sheet1.xml", "xl/styles.xml"])
@pytest.mark.parametrize("corrupt", [lambda data: data[:200], lambda data: b"<a><b/></a>", lambda data: b""])
def test_corrupt_workbook_is_read_or_raises_probing_error(member, corrupt):
    TABLE[:4].to_excel("intact.xlsx", index=False)
    with ZipFile("intact.xlsx") as intact, ZipFile("book.xlsx", "w") as corrupted:
        for name in intact.namelist():
            corrupted.writestr(name, corrupt(intact.read(name)) if name == member else intact.read(name))
    try:
        assert get_texts_and_targets(load_dataset("book.xlsx"))[0] == TEXTS[:4]
    except ProbingError as error:
        assert "book.xlsx" in str(error)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.csv.gz", gzip.compress(CSV.encode())[:-20], "cannot be read"),
        ("not.csv.zst", CSV, "cannot be read"),
        ("cut.csv.zst", pyarrow.compress(CSV.encode(), "zstd", True)[:-20], "cannot be read"),
        ("not.csv.bz2", CSV, "cannot be read"),
        ("not.csv.xz", CSV, "cannot be read"),
        ("not.zip", CSV, "cannot be read"),
        ("not.xlsx", CSV, "cannot be read"),
        ("cut.parquet", TABLE.to_parquet()[:-20], "cannot be read"),
        ("deep.json", "[" * 200_000, "100 .*nesting"),
        ("deep.jsonl", '{"a": 1}\n' + '{"a":' * 5000, "100 .*nesting"),
        ("half.jsonl", '{"text": "a", "label": 1}\n{"text": "b \\ud83d", "label": 0}', "row 2: .* lone surrogate"),
        ("bad.jsonl", '{"text": "a", "label": 1}\n\n{"text": b, "label": 0}', "line 3: .*JSON"),
        ("ids.jsonl", '{"text": [5, 6], "label": 1}\n' * 2, "row 1: the text is a list"),
        ("ids.parquet", TABLE.assign(text=[[5, 6]] * 8).to_parquet(), r"row 1: .* token ids.*tokenizer\.decode"),
        ("bytes.parquet", TABLE.assign(text=b"a").to_parquet(), "row 1: the text is bytes"),
        ("keys.json", '[{"text": {"stem": "a", "id": 1}, "label": 1}]', r"row 1: .*: text\.stem, text\.id"),
        ("words.json", '[{"text": ["a", "b"], "label": 1}]', "row 1: the text is a list.* a list of labels"),
        ("many.json", '[{"text": "a", "label": ["x", "y"]}]', "row 1: the label is a list"),
        ("inner.json", '[{"item": {"stem": "a"}, "label": 1}]', r"no column 'text'.*item\.stem"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 14 else "",
)
def test_unreadable_file_error_names_file_and_cause(name, content, message):
    with pytest.raises(ProbingError, match=f"{name}.*{message}"):
        load_dataset(write_file(content, name))


@pytest.mark.parametrize("name", ["nested.jsonl", "nested.parquet"])
def test_dotted_column_selects_nested_keys_and_indices(name):
    nested = pd.DataFrame({"item": [{"stem": text, "choices": ["no", text]} for text in TEXTS], "a.b": TABLE.label})
    write_file(nested.to_parquet() if "parquet" in name else nested.to_json(orient="records", lines=True), name)
    for column in ("item.stem", "Item.choices.1", "item.choices.-1"):
        assert get_texts_and_targets(load_dataset(name, text=column, label="a.b")) == (TEXTS, [1, 0] * 4)


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "rows.jsonl", "rows.json", "wrapped.json", "rows.parquet"])
def test_row_limit_is_checked_before_parsing(name, monkeypatch):
    def write_rows(row_count):
        table = pd.concat([TABLE.assign(text=TABLE.text + '\\"\n{[\\')] * (row_count // 8))
        json_lines, json_array = table.to_json(orient="records", lines=True), table.to_json(orient="records")
        content_by_name = {
            "rows.jsonl": json_lines,
            "rows.json": json_array,
            "wrapped.json": f'{{"data": {json_array}}}',
        }
        if "csv" in name:
            return table.to_csv(name) or name
        return write_file(content_by_name.get(name) or table.to_parquet(), name)

    monkeypatch.setattr(tables, "MAX_ROWS", 200)
    monkeypatch.setattr(files, "_BLOCK_SIZE", 7)
    assert len(load_dataset(write_rows(200))) == 200
    monkeypatch.setattr(cells, "check_length", lambda *_: pytest.fail("a row was parsed"))
    with pytest.raises(ProbingError, match=r"rows.* 200"):
        load_dataset(write_rows(400))


def test_memory_error_becomes_probing_error(monkeypatch):
    monkeypatch.setattr(cells, "check_length", lambda *_: bytearray(2**60))
    with pytest.raises(ProbingError, match=r"mine\.csv is too large"):
        load_dataset(write_file(CSV))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("text,label\n", "has 0 rows"),
        ("sentence;label\na;1\n", r"no column 'text'; its columns are \['sentence', 'label'\].*dataset\.text"),
        ("text,label,Label\na,1,0\n", "2 columns named 'label'"),
        ('Title\ntext,label\n"a\nb",1\nc,\n', "row 5: .*label.* empty"),
        ("text,label\na,1\n ,0\n", "row 3: .*text.* empty"),
        ("text,label\na,1\nb,NA\nc,0\n", "row 3: .*'NA'.*skip_unlabelled"),
        ("text,label\na,1\nb,1.0\n", "class"),
        ("text,label\na,1\nb, c,0\n", "row 3: .*3 cells.*2 columns"),
        ('text,label\na,1\n"b,0\nc,1\n', "row 3: a quote"),
        ("text,label\na,1\ntext,label\nb,0\n", "row 3: .*header"),
        (b"text,label\na,1\ncaf\xe9,0\n", r"row 3: .*utf-8.*dataset\.encoding"),
        ("text,label\n" + "".join(f"t{index},{index / 7}\n" for index in range(50)), "50 .*task=regression"),
    ],
    ids=range(13),
)
def test_invalid_csv_error_names_file_and_row(content, message):
    with pytest.raises(ProbingError, match=rf"mine\.csv.*{message}"):
        make_splits(load_dataset(write_file(content)), build_config())


def test_undersized_class_error_names_class_and_row():
    examples = load_dataset(write_file(CSV + "odd one,ture\n"))
    with pytest.raises(ProbingError, match=r"mine\.csv, row 11: .*'ture'"):
        make_splits(examples, build_config())


def test_encoding_option_decodes_utf16():
    assert get_texts_and_targets(load_dataset(write_file(CSV.encode("utf-16")), encoding="utf-16"))[0] == TEXTS


def test_template_accepts_multiple_columns_and_rejects_label():
    name = write_file("First one,second,label\n{a},b,1\nc,d,0\n")
    template = r"{First one}\n{{so}} {second}?"
    rendered = prompts.render_prompts(template, load_dataset(name, template=template).fields)
    assert {prompt.string for prompt in rendered} == {"{a}\n{so} b?", "c\n{so} d?"}
    with pytest.raises(ProbingError, match="label column 'label'"):
        load_dataset(name, template="{second} {label}")


@pytest.mark.parametrize(
    ("module", "limit"), [(tables, "MAX_ROWS"), (cells, "MAX_CHARACTERS"), (labels, "MAX_CLASSES")]
)
def test_limit_errors_state_the_limit(module, limit, monkeypatch):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(ProbingError, match=r"limit is 3\b"):
        load_dataset(write_file(build_csv_with_labels(*"abcd")))


def test_hub_reader_loads_local_directory():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_pandas(TABLE).cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    datasets.DatasetDict(train=dataset).save_to_disk("saved")
    dataset.to_parquet("repository/train.parquet")
    for directory in ("saved", "repository"):
        examples = load_dataset(directory, format="hub")
        assert (get_texts_and_targets(examples), examples.classes) == ((TEXTS, [1, 0] * 4), ("neg", "pos"))
    with pytest.raises(ProbingError, match="hub_split"):
        load_dataset("saved", format="hub", hub_split="test")
