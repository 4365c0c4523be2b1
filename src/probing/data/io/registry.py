"""The registry of file readers, keyed by file extension or by the value of `dataset.format`.

A reader takes a `DataFile`, the requested column names and the dataset config. It yields one `Record` per row: the row
number, and the row's values in the requested columns. Yielding avoids holding all columns of a large file in memory.
"""

from collections.abc import Callable, Iterator, Sequence

from probing.config.schema import DatasetConfig
from probing.data.io import arrow, conll, conllu, delimited, json_records, paper_datasets, workbook
from probing.data.io.files import DataFile
from probing.data.io.tables import Record

Reader = Callable[[DataFile, Sequence[str], DatasetConfig], Iterator[Record]]

READERS: dict[str, Reader] = {
    "csv": delimited.read_delimited,
    "tsv": delimited.read_delimited,
    "txt": delimited.read_delimited,
    "json": json_records.read_json,
    "jsonl": json_records.read_json,
    "ndjson": json_records.read_json,
    "parquet": arrow.read_parquet,
    "xlsx": workbook.read_workbook,
    "conll": conll.read_conll,
    "conllu": conllu.read_conllu,
    "imdb": paper_datasets.read_imdb,
    "strategyqa": paper_datasets.read_strategyqa,
    "stsa": paper_datasets.read_stsa,
}
