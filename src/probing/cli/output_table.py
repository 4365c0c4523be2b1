"""The table that `probing-apply` writes: the input's columns, followed by the predictions."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from probing.cli.input_file import InputFile
from probing.config.schema import as_list
from probing.data.examples import Examples
from probing.data.io.sources import TableChunk
from probing.data.parsing.cells import format_cell, normalize_text
from probing.data.parsing.messages import to_json_value


class ParsedChunk(NamedTuple):
    """A chunk of the input, divided into the rows that can be scored and those that cannot."""

    chunk: TableChunk
    start_index: int  # The number of rows in earlier chunks.
    valid_indices: np.ndarray
    examples: Examples | None  # Parsed from the rows at `valid_indices`. None if there are none.
    errors: Mapping[int, str]  # Keyed by the row's index in the chunk.


def build_output_table(input_file: InputFile, parsed: ParsedChunk, predictions: pd.DataFrame) -> pd.DataFrame:
    """Combine the input cells with `predictions`, which has one row per example. An invalid row has only an error."""
    examples, valid_indices = parsed.examples, parsed.valid_indices
    if examples is not None and examples.sentence_indices is not None:
        valid_indices = valid_indices[examples.sentence_indices]
    if generation := input_file.spec.generation:  # Each sample repeats the cells of its input row.
        valid_indices = valid_indices.repeat(generation.sample_count)
        predictions = predictions.drop(columns="row", errors="ignore")
    # The object dtype keeps integer classes from becoming floats next to a missing value.
    outputs = predictions.astype(object).set_axis(valid_indices)
    errors = pd.DataFrame({"error": list(parsed.errors.values())}, np.array(list(parsed.errors), int), dtype=object)
    outputs = pd.concat([outputs, errors]).sort_index(kind="stable")
    if "row" in outputs:
        outputs["row"] = outputs.index + parsed.start_index

    inputs = _build_input_table(input_file, parsed.chunk, outputs.index.to_numpy(), is_by_word="row" in outputs)
    if examples is not None:  # A conversation is shown as its transcript, and a list of words as its sentence.
        for column, (_, texts) in zip(input_file.field_columns, examples.fields.items()):
            inputs.loc[outputs["error"].isna().to_numpy(), column] = texts.to_numpy().repeat(
                len(valid_indices) // len(texts)
            )
    for name in [name for name in inputs if name in outputs]:
        new_name = f"{name}_input"
        while new_name in inputs or new_name in outputs:
            new_name += "_input"
        inputs = inputs.rename(columns={name: new_name})
    return inputs.join(outputs.reset_index(drop=True))


def _build_input_table(input_file: InputFile, chunk: TableChunk, indices: np.ndarray, is_by_word: bool) -> pd.DataFrame:
    """Format the rows at `indices`, in which a sentence's index occurs once per word if `is_by_word`."""
    word_counts = np.bincount(indices)
    word_indices = np.arange(len(indices)) - np.searchsorted(indices, indices)

    def format_column(cells: list[object]) -> pd.Series:
        selected = [cells[index] for index in indices]
        if is_by_word:  # A list with one item per word, such as the tags, is divided among the words' rows.
            selected = [
                cell[word_index] if isinstance(cell, list) and len(cell) == word_count else cell
                for cell, word_index, word_count in zip(selected, word_indices, word_counts[indices])
            ]
        return pd.Series(list(map(_format_input_cell, selected)), dtype=object)

    text_columns = [*input_file.field_columns, *as_list(input_file.dataset.span)]
    requested_names = {normalize_text(name): name for name in text_columns}
    columns = {
        requested_names.get(normalize_text(name), name): [row.get(name) for row in chunk.rows]
        for name in input_file.scan.all_columns
    }
    columns.update({name: chunk.table[name].tolist() for name in text_columns})
    return pd.DataFrame({name: format_column(cells) for name, cells in columns.items()})


def _format_input_cell(cell: object) -> str:
    is_nested = isinstance(cell, list | tuple | Mapping)
    text = json.dumps(to_json_value(cell, drop_nulls=False), ensure_ascii=False) if is_nested else format_cell(cell)
    return text.encode(errors="backslashreplace").decode()  # JSON can contain lone surrogates.
