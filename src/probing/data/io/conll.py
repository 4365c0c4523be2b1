"""The reader for CoNLL column files, which have one word and its tags per line, and a blank line after a sentence."""

import re
from collections.abc import Iterator, Sequence

from more_itertools import split_at

from probing.config.schema import DatasetConfig
from probing.data.io.files import DataFile
from probing.data.io.tables import MissingColumnError, Record
from probing.data.parsing.cells import normalize_text
from probing.data.parsing.words import derive_document_id
from probing.runtime.errors import ProbingError

_DOCUMENT_MARKER = "-DOCSTART-"
# "#" and "#hashtag" are words, so only these forms are comments, and only before the first word of a sentence.
_COMMENT = re.compile(r"# *(new(doc|par)\b|id |[^\s=][^\t=]* = )")
_NEW_DOCUMENT_COMMENT = re.compile(r"# *newdoc\b")

type _Sentence = list[list[str]]  # [words, columns]


def read_conll(file: DataFile, columns: Sequence[str], dataset: DatasetConfig) -> Iterator[Record]:
    """Yield one record per sentence, in which a numbered column is a list with one value per word.

    The column "text" is the first column, "label" is the last, and "document" is an ID of the sentence's document.
    """
    index_by_column: dict[str, int] = {}
    document_id = None
    for line_number, starts_document, sentence in _iter_sentences(file):
        if document_id is None:
            index_by_column = _find_column_indices(file, sentence, columns, dataset)
        word_index = index_by_column.get(dataset.text, 0)
        if starts_document or document_id is None:
            document_id = derive_document_id([fields[word_index] for fields in sentence])
        values = {
            column: [None if fields[index] == "_" and index != word_index else fields[index] for fields in sentence]
            for column, index in index_by_column.items()
        }
        yield line_number, [values.get(column, document_id) for column in columns]


def _iter_sentences(file: DataFile) -> Iterator[tuple[int, bool, _Sentence]]:
    """Yield the number of each sentence's first line, whether the sentence starts a document, and its fields."""
    numbered_lines = enumerate((line.strip(" \t\n") for line in file.iter_lines()), 1)
    column_count, starts_document = 0, False
    for block in split_at(numbered_lines, lambda numbered_line: not numbered_line[1].strip()):
        sentence: _Sentence = []
        for line_number, line in block:
            if line.startswith(_DOCUMENT_MARKER) and sentence:
                raise ProbingError(f"{file}, line {line_number}: insert a blank line before {_DOCUMENT_MARKER}.")
            if line.startswith(_DOCUMENT_MARKER) or (not sentence and _COMMENT.match(line)):
                starts_document |= line.startswith(_DOCUMENT_MARKER) or bool(_NEW_DOCUMENT_COMMENT.match(line))
                continue
            fields = re.split(r" *\t *" if "\t" in line else " +", line)
            column_count = column_count or len(fields)
            if len(fields) != column_count:
                raise ProbingError(
                    f"{file}, line {line_number}: expected {column_count} fields as in the first word's line, got "
                    f"{len(fields)}. Write _ for an empty field, and separate the fields with tabs if a word contains "
                    "a space."
                )
            sentence.append(fields)
        if sentence:
            yield block[0][0], starts_document, sentence
            starts_document = False


def _find_column_indices(
    file: DataFile, first_sentence: _Sentence, columns: Sequence[str], dataset: DatasetConfig
) -> dict[str, int]:
    """Return the field index of each of `columns` except "document"."""
    column_count = len(first_sentence[0])
    index_by_name = {str(index + 1): index for index in range(column_count)} | {DatasetConfig.text: 0}
    if column_count > 1:
        index_by_name[DatasetConfig.label] = column_count - 1
    index_by_column = {}
    for column in columns:
        if normalize_text(column) in index_by_name:
            index_by_column[column] = index_by_name[normalize_text(column)]
        elif normalize_text(column) != "document":
            raise MissingColumnError(str(file), column, [*index_by_name, "document"])

    has_word_ids = all(
        fields[0] == str(word_id)
        for word_id, fields in enumerate((fields for fields in first_sentence if "-" not in fields[0]), 1)
    )
    if DatasetConfig.text in columns and column_count > 2 and first_sentence[0][0][:1] == "1" and has_word_ids:
        raise ProbingError(
            f"{file}: column 1 appears to contain word IDs. Select the columns by number, as in dataset.text=2 "
            "dataset.label=3, or set dataset.format=conllu for a CoNLL-U file."
        )
    if dataset.label in index_by_column and index_by_column[dataset.label] == index_by_column.get(dataset.text):
        raise ProbingError(
            f"{file}: dataset.text={dataset.text} and dataset.label={dataset.label} select the same column. Select "
            "the column of tags by number, as in dataset.label=1."
        )
    return index_by_column
