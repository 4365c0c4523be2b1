"""Construction of `Examples` from columns of texts, word lists or conversations."""

from collections.abc import Sequence

import pandas as pd

from probing.data.examples import Examples
from probing.data.parsing import words
from probing.data.parsing.cells import format_text_column
from probing.data.parsing.conversations import CONVERSATION_VERSION, contains_conversations, parse_conversations
from probing.data.parsing.spans import find_spans
from probing.runtime.errors import ProbingError

# Conventional column names, which are used if the data has no column named "text".
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
WORD_COLUMNS = ("tokens", "words")


def parse_examples(
    table: pd.DataFrame,
    field_names: Sequence[str],
    text_column: str,
    span_table: pd.DataFrame | None,
    by_word: bool | None,
    tools: pd.Series | None = None,
    conversation_version: int = CONVERSATION_VERSION,
) -> Examples:
    """Convert a table of raw cell values to `Examples`.

    Args:
        table: One column for each of `field_names`, in the same order.
        field_names: The names of the template's fields.
        text_column: The value of `dataset.text`. A field with this name is treated like the field "text".
        span_table: The columns that `dataset.span` names, or None if there are no spans.
        by_word: True to create one example per word. If None, this is done when a field contains word lists.
        tools: The tool schemas of each conversation, or None.
        conversation_version: The version of the rules by which conversations are parsed.
    """
    columns = {name: table.iloc[:, index] for index, name in enumerate(field_names)}
    if len(field_names) == 1 and contains_conversations(columns[field_names[0]]):
        if span_table is not None:
            raise ProbingError(
                "dataset.span is not supported for conversations. Omit it, and set a position such as assistant_last."
            )
        conversations = parse_conversations(columns[field_names[0]], tools, conversation_version)
        transcripts = pd.Series([conversation.transcript for conversation in conversations], table.index, object)
        return Examples(fields=format_text_column(transcripts).to_frame(field_names[0]), conversations=conversations)

    text_fields = [name for name in field_names if name in ("text", text_column)] or list(field_names)
    list_fields = [name for name in field_names if words.contains_word_lists(columns[name])]
    if by_word or (by_word is None and list_fields and not words.contains_phrases(columns[list_fields[0]])):
        if span_table is not None:
            raise ProbingError("dataset.span is not supported for word lists, where each word is a span. Omit it.")
        return words.build_word_examples(columns, (list_fields or text_fields)[0])

    fields = pd.DataFrame({name: format_text_column(column) for name, column in columns.items()}, table.index)
    if span_table is None:
        return Examples(fields=fields)
    if len(text_fields) > 1:
        raise ProbingError(
            f"dataset.span must refer to one field, but the template has the fields {text_fields}. Set dataset.text "
            "to the field that contains the span."
        )
    return Examples(fields=fields, spans=find_spans(fields[text_fields[0]], span_table), span_field=text_fields[0])


def has_word_labels(table: pd.DataFrame, labels: pd.Series) -> bool:
    """Return True if `labels` contains lists and a column of `table` contains word lists."""
    return any(map(words.is_list, labels)) and any(words.contains_word_lists(column) for _, column in table.items())
