"""Parsing of chat message lists, in the OpenAI or ShareGPT format, into conversations."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from probing.data.parsing.cells import format_cell, format_origin, normalize_text
from probing.data.parsing.messages import (
    ROLE_KEYS,
    Message,
    deserialize_value,
    get_function,
    is_sequence,
    parse_message,
    parse_version_1_message,
    serialize_tools,
)
from probing.runtime.errors import ProbingError

# The rules by which conversations are parsed and located in the prompt. Probes keep the version they were trained with.
# Version 1, of release 0.2.0, does not interpret tool calls, tools or reasoning.
CONVERSATION_VERSION = 2
_SERIALIZED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|from|content|value)\1\s*:""")


@dataclass(frozen=True)
class Conversation:
    """An immutable sequence of chat messages, with the schemas of the tools that the assistant may call."""

    messages: tuple[Message, ...]
    tools_json: str = ""  # Empty if there are no tools.
    version: int = CONVERSATION_VERSION

    @property
    def transcript(self) -> str:
        """Return the string used to display or compare this row. It is empty if every message is blank."""
        entries = []
        for message in self.messages:
            entries += [("reasoning", message.reasoning), (message.role, message.content)]
            for function in message.get_functions() if self.version > 1 else ():
                arguments = json.dumps(function.get("arguments", {}), ensure_ascii=False)
                entries.append(("tool_calls", f"{function.get('name', '')} {arguments}"))
        lines = [f"{name}: {text}" for name, text in entries if text.strip()]
        if lines and self.tools_json:
            names = (str(get_function(tool).get("name", "")) for tool in json.loads(self.tools_json))
            lines.insert(0, f"tools: {', '.join(names)}")
        return "\n".join(lines)

    def format_hash_key(self) -> str:
        """Return the string that enters the data hash. It is part of the stored format, so it must not change.

        A conversation of plain messages has the same key in every version.
        """
        keys = ["Turn(role={!r}, content={!r}, rest={!r}, lead={!r})".format(*message) for message in self.messages]
        key = f"({keys[0]},)" if len(keys) == 1 else f"({', '.join(keys)})"
        details = [
            [message.reasoning, message.part_offsets, message.has_null_content, "think>" in message.content]
            for message in self.messages
        ]
        has_details = self.version > 1 and (self.tools_json or any(map(any, details)))
        return key + json.dumps([self.tools_json, details]) if has_details else key

    def strip_contents(self) -> "Conversation":
        return replace(self, messages=tuple(message.strip_content() for message in self.messages))

    def with_message(self, index: int, message: Message) -> "Conversation":
        """Return a copy with `message` at `index`."""
        return replace(self, messages=(*self.messages[:index], message, *self.messages[index + 1 :]))

    def with_noise(self, noise: str) -> "Conversation":
        """Return a copy with `noise` prepended to the first message after the system messages."""
        index = min(self._instruction_count, len(self.messages) - 1)
        return self.with_message(index, self.messages[index].insert_text(0, noise))

    def iter_truncations(self) -> Iterator["Conversation"]:
        """Yield this conversation, then copies with more and more of the oldest messages removed.

        Each copy keeps the leading system messages, and continues with a user message.
        """
        yield self
        for start in range(self._instruction_count + 1, len(self.messages)):
            if self.messages[start].role == "user":
                yield replace(self, messages=self.messages[: self._instruction_count] + self.messages[start:])

    @property
    def _instruction_count(self) -> int:
        """Return the number of leading system or developer messages."""
        indices = (index for index, message in enumerate(self.messages) if not message.is_instruction)
        return next(indices, len(self.messages))


def is_conversation(cell: object) -> bool:
    """Return True if `cell` is a list of messages, or a string that starts like a serialized list of messages."""
    if isinstance(cell, str):
        return bool(_SERIALIZED_MESSAGES.match(cell))
    first_item = cell[0] if isinstance(cell, list | tuple | np.ndarray) and len(cell) else None
    return isinstance(first_item, Mapping) and any(normalize_text(str(key)) in ROLE_KEYS for key in first_item)


def contains_conversations(column: pd.Series) -> bool:
    """Return True if `column` must be parsed as conversations.

    A CSV file can store messages only as strings, so a column of strings qualifies if every non-blank cell is a
    serialized list of messages. Among ordinary texts, such a string is treated as a text.
    """
    non_blank_cells = [cell for cell in column if not isinstance(cell, str) or cell.strip()]
    if all(isinstance(cell, str) for cell in non_blank_cells):
        return bool(non_blank_cells) and all(map(is_conversation, non_blank_cells))
    return any(is_conversation(cell) for cell in non_blank_cells if not isinstance(cell, str))


def parse_conversations(
    column: pd.Series, tools: pd.Series | None = None, version: int = CONVERSATION_VERSION
) -> np.ndarray:
    """Parse each cell of `column` and of `tools`, and return an object array of `Conversation` with shape [rows]."""
    conversations = np.empty(len(column), object)
    for index, (origin, cell) in enumerate(column.items()):
        try:
            conversations[index] = _parse_conversation(cell, None if tools is None else tools.iloc[index], version)
        except ProbingError as error:
            raise ProbingError(f"{format_origin(origin)}: {error}") from None
    return conversations


def is_message(cell: object) -> bool:
    """Return True if `cell` is a single message, or a string that starts like a serialized one."""
    return is_conversation(f"[{cell}" if isinstance(cell, str) else [cell])


def join_preference_messages(shared_cell: Any, response_cell: Any) -> list[Any]:
    """Return the messages of one side of a preference pair.

    Args:
        shared_cell: The messages that both sides share, or the user's prompt as a string.
        response_cell: The assistant's text, one message or a list of messages. A list that starts with a system or
            user message already contains the prompt, and is returned without `shared_cell`, unless it continues a
            `shared_cell` that it does not repeat.
    """
    shared, responses = _to_messages(shared_cell, "user"), _to_messages(response_cell, "assistant")
    if not responses:
        raise ProbingError("a response of the pair is empty. Add the response or delete the row.")
    first_response = parse_message(responses[0])
    is_complete = first_response.role in ("system", "developer", "user") and (
        not (is_conversation(shared_cell) and shared) or parse_message(shared[0])[:2] == first_response[:2]
    )
    return responses if is_complete else shared + responses


def _to_messages(cell: Any, role: str) -> list[Any]:
    """Convert `cell` to a list of messages. A plain text becomes one message with `role`."""
    if isinstance(cell, str) and (is_conversation(cell) or is_message(cell)):
        cell = deserialize_value(cell, "messages")
    if is_sequence(cell):
        return list(cell)
    if isinstance(cell, Mapping):
        return [cell]
    return [{"role": role, "content": cell}] if format_cell(cell).strip() else []


def _parse_conversation(cell: Any, tools_cell: object, version: int) -> Conversation:
    messages = deserialize_value(cell, "messages") if isinstance(cell, str) and is_conversation(cell) else cell
    if not is_conversation(messages):
        raise ProbingError(
            f"expected a list of messages as in the other rows, got {messages!r:.60}. Correct or delete the row."
        )
    if version == 1:
        return Conversation(tuple(map(parse_version_1_message, messages)), version=version)
    has_null_padding = any(map(_has_null_padding, messages))
    parsed_messages = tuple(parse_message(message, has_null_padding) for message in messages)
    return Conversation(parsed_messages, serialize_tools(tools_cell, has_null_padding))


def _has_null_padding(message: object) -> bool:
    """Return True if `message` shows that its conversation was stored in an Arrow table.

    Arrow gives every struct the keys of all others, with the value None, so even a user's message has the key of tool
    calls. The padding persists in a DataFrame or a JSON file that is created from the table.
    """
    if not isinstance(message, Mapping) or all(message.get(key) not in ("user", "human") for key in ROLE_KEYS):
        return False
    return any(key in message and message[key] is None for key in ("tool_calls", "function_call"))
