"""Readers for the paper's datasets that are distributed in a custom format."""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Sequence

from probing.config.schema import DatasetConfig
from probing.data.io import tables
from probing.data.io.files import DataFile
from probing.data.io.tables import Record

_IMDB_MEMBER = re.compile(r"aclImdb/test/(?:(?P<label>neg|pos)/(?P<id>\d+)_\d+|urls_(?P<url_label>neg|pos))\.txt")


def read_stsa(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the records of an STSA file, where each line is a label, a space and a text."""
    rows = (line.rstrip("\n").split(" ", 1) for line in file.iter_lines() if line != "\n")
    return tables.iter_mapping_records(str(file), (dict(zip(("label", "text"), cells)) for cells in rows), columns)


def read_strategyqa(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the records of the BIG-bench StrategyQA task. The answer is removed from the start of `facts`."""
    rows = [
        {
            "text": example["input"],
            "label": max(example["target_scores"], key=example["target_scores"].get),
            "facts": re.sub(r"^(Yes|No)\.\s*", "", example["target"]),
        }
        for example in json.loads(file.read_text())["examples"]
    ]
    return tables.iter_mapping_records(str(file), rows, columns)


def read_imdb(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield the test reviews of the IMDb archive, each with the URL of its film.

    The URL for the review `<id>_<rating>.txt` is at the zero-based line index `id` of `urls_<label>.txt`.
    """
    reviews, urls_by_label = [], {}
    with tarfile.open(file.path, "r|gz") as archive:
        for member in archive:
            match = _IMDB_MEMBER.fullmatch(member.name)
            stream = archive.extractfile(member) if match else None
            if match and stream:
                text = stream.read().decode(file.encoding)
                if match["url_label"]:
                    urls_by_label[match["url_label"]] = [line.strip() for line in io.StringIO(text)]
                else:
                    reviews.append((text, match["label"], int(match["id"])))
    rows = [{"text": text, "label": label, "film": urls_by_label[label][index]} for text, label, index in reviews]
    return tables.iter_mapping_records(str(file), rows, columns)
