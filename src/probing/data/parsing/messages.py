"""Parsing of one chat message, with its content parts, reasoning and tool calls, and of tool schemas."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from probing.data.parsing.cells import format_cell, normalize_text
from probing.data.parsing.labels import normalize_label
from probing.data.prompts import strip_whitespace
from probing.runtime.errors import ProbingError

ROLE_KEYS = ("role", "from")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_KEYS = ("content", "value")
_CANONICAL_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", "function_call"), "assistant"),
    "observation": "tool",
}
_REASONING_PART_TYPES = ("reasoning", "thinking", "reasoning_text")
_PART_TEXT_KEYS = ("text", "value", "refusal", "thinking", "reasoning")
_MEDIA_TYPE_NAMES = ("image", "audio", "video", "file", "document")
_NULLABLE_SCHEMA_KEYS = ("default", "const")  # The JSON Schema keywords for which null is a value.
_MESSAGE_REMEDY = 'Write each message as {"role": "user", "content": "..."}.'
_NON_TEXT_PART_MESSAGE = "a message has a content part other than text, such as an image. Remove that part."


class JsonNumber(str):
    """The surface form of a number in a JSON file. Labels use the string, and tool calls use the numeric value."""

    __slots__ = ()


class Message(NamedTuple):
    """One chat message, with its role converted to the OpenAI name."""

    role: str
    content: str
    extra_json: str = "{}"  # The message's other keys, such as tool_calls, serialized as JSON.
    stripped_prefix_length: int = 0  # The number of characters stripped from the start of `content`.
    reasoning: str = ""  # From a reasoning key or part. An inline <think> block stays in `content`.
    part_offsets: tuple[int, ...] = ()  # The offset in `content` of each text part after the first.
    has_null_content: bool = False  # True if the source has no content. Some templates distinguish null from "".

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")

    def get_functions(self) -> list[dict[str, Any]]:
        """Return the function, with its `name` and `arguments`, of each tool call."""
        return [get_function(call) for call in json.loads(self.extra_json).get("tool_calls", ())]

    def strip_content(self) -> "Message":
        content = strip_whitespace(self.content)
        prefix_length = self.content.find(content)
        offsets = (offset - prefix_length for offset in self.part_offsets)
        return self._replace(
            content=content,
            stripped_prefix_length=self.stripped_prefix_length + prefix_length,
            part_offsets=tuple(offset for offset in offsets if 0 < offset < len(content)),
        )

    def insert_text(self, offset: int, text: str, in_previous_part: bool = False) -> "Message":
        """Return a copy with `text` at `offset` of the content. `in_previous_part` applies at a part boundary."""
        return self._replace(
            content=self.content[:offset] + text + self.content[offset:],
            part_offsets=tuple(start + len(text) * (start + in_previous_part > offset) for start in self.part_offsets),
        )


def get_function(item: dict[str, Any]) -> dict[str, Any]:
    """Return the function of a tool call or tool schema, which is either under the key `function` or `item` itself."""
    return item["function"] if isinstance(item.get("function"), dict) else item


def is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def deserialize_value(text: str, description: str) -> Any:
    """Parse `text` as JSON, or as the Python literal that pandas writes. `description` names it in the error."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text.strip())
    raise ProbingError(
        f"the serialized {description} are neither valid JSON nor a Python literal. Save the data as JSON Lines or "
        "Parquet."
    )


def parse_message(message: object, has_null_padding: bool = False) -> Message:
    """Convert a message in the OpenAI, ShareGPT or `transformers` format.

    With `has_null_padding`, null values in tool calls are the keys that Arrow added from other rows, and are removed.
    """
    source_role, content, fields = _split_message(message)
    role = _CANONICAL_ROLES[source_role]
    fields = to_json_value(fields, drop_nulls=has_null_padding)
    calls = _pop_tool_calls(fields)
    if source_role == "function_call" and not calls and (calls := _parse_sharegpt_calls(content)):
        content = None
    if calls:
        fields["tool_calls"] = calls
    refusal = fields.pop("refusal", None)
    reasoning_values = [fields.pop(key) for key in REASONING_KEYS if isinstance(fields.get(key), str)]
    texts, reasoning_texts = _parse_parts(content)
    reasoning = "".join(reasoning_texts) or next(filter(None, reasoning_values), "")
    if refusal and not texts:
        texts = [format_cell(refusal)]
    if content is None and not (texts or calls or reasoning):
        raise ProbingError(f"a message with role {source_role!r} has no content. {_MESSAGE_REMEDY}")
    return Message(
        "tool" if role == "function" else role,
        "".join(texts),
        json.dumps(fields),
        reasoning=reasoning,
        part_offsets=tuple(accumulate(map(len, texts[:-1]))),
        has_null_content=content is None and not texts,
    )


def parse_version_1_message(message: object) -> Message:
    """Convert a message as release 0.2.0 did: parts are concatenated, and other keys are not normalized."""
    source_role, content, fields = _split_message(message)
    if content is None and "tool_calls" not in fields:
        raise ProbingError(f"a message with role {source_role!r} has no content. {_MESSAGE_REMEDY}")
    parts = content if is_sequence(content) else [content]
    texts = [part["text"] if isinstance(part, Mapping) and part.get("text") is not None else part for part in parts]
    if any(np.iterable(text) and not isinstance(text, str) for text in texts):
        raise ProbingError(_NON_TEXT_PART_MESSAGE)
    extra_json = json.dumps(fields, default=lambda item: item.tolist() if isinstance(item, np.ndarray) else str(item))
    return Message(_CANONICAL_ROLES[source_role], "".join(map(format_cell, texts)), extra_json)


def serialize_tools(cell: object, has_null_padding: bool) -> str:
    """Return the tool schemas in `cell` as JSON, or "" if there are none. `cell` may be serialized already."""
    if not is_sequence(cell) and not isinstance(cell, Mapping):
        text = format_cell(cell)
        cell = deserialize_value(text, "tools") if text.strip() else None
    if cell is None:
        return ""
    items = to_json_value(cell if is_sequence(cell) else [cell], drop_nulls=False)
    tools = [deserialize_value(item, "tools") if isinstance(item, str) else item for item in items]
    if not all(isinstance(tool, dict) for tool in tools):
        raise ProbingError(
            f"expected a list of tool schemas, got {cell!r:.60}. Correct the row, or set dataset.tools=null."
        )
    return json.dumps(to_json_value(tools, has_null_padding or _has_invalid_null(tools))) if tools else ""


def _split_message(message: object) -> tuple[str, Any, dict[str, Any]]:
    """Return the normalized source role of `message`, its content or None, and its other non-null keys."""
    if not isinstance(message, Mapping):
        raise ProbingError(f"a message is of type {type(message).__name__}. {_MESSAGE_REMEDY}")
    fields = {normalize_text(str(key)): value for key, value in message.items() if value is not None}
    role = next((format_cell(fields[key]) for key in ROLE_KEYS if key in fields), "")
    if normalize_label(role) not in _CANONICAL_ROLES:
        raise ProbingError(f"a message has the unknown role {role[:40]!r}. Use system, user, assistant or tool.")
    content = next((fields[key] for key in _CONTENT_KEYS if key in fields), None)
    extra_fields = {key: value for key, value in fields.items() if key not in (*ROLE_KEYS, *_CONTENT_KEYS)}
    return normalize_label(role), content, extra_fields


def _parse_parts(content: Any) -> tuple[list[str], list[str]]:
    """Return the non-empty text parts and the reasoning parts of a message's `content`."""
    texts: list[str] = []
    reasoning_texts: list[str] = []
    for part in content if is_sequence(content) else [content]:
        if not isinstance(part, Mapping):
            if np.iterable(part) and not isinstance(part, str):
                raise ProbingError(_NON_TEXT_PART_MESSAGE)
            texts.append(format_cell(part))
            continue
        part_type = format_cell(part.get("type"))
        value = next((part[key] for key in _PART_TEXT_KEYS if part.get(key) is not None), None)
        if value is None or any(name in part_type for name in _MEDIA_TYPE_NAMES):
            raise ProbingError(_NON_TEXT_PART_MESSAGE)
        # Mistral's format nests a list of text parts in a reasoning part.
        (reasoning_texts if part_type in _REASONING_PART_TYPES else texts).extend(_parse_parts(value)[0])
    return list(filter(None, texts)), reasoning_texts


def _pop_tool_calls(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove `tool_calls` and the legacy `function_call` from `fields`, and return them as normalized tool calls."""
    calls, legacy_call = fields.pop("tool_calls", None), fields.pop("function_call", None)
    value = calls or legacy_call or []
    value = deserialize_value(value, "tool calls") if isinstance(value, str) else value
    items = value if isinstance(value, list) else [value] * (value is not None)
    if not all(isinstance(item, dict) for item in items):
        raise ProbingError(
            f"expected a list of tool calls, got {value!r:.60}. Write each call as "
            '{"type": "function", "function": {"name": ..., "arguments": {...}}}.'
        )
    return [_decode_arguments(item if calls else {"type": "function", "function": item}) for item in items]


def _parse_sharegpt_calls(content: object) -> list[dict[str, Any]]:
    """Return the calls in the JSON `content` of a ShareGPT `function_call` message, or [] if it is other text."""
    with suppress(ProbingError):
        calls = _pop_tool_calls({"function_call": to_json_value(content, drop_nulls=False)})
        if all("name" in call["function"] for call in calls):
            return calls
    return []


def _decode_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Replace OpenAI's JSON string of arguments with a mapping, in place. A malformed string is kept."""
    function = get_function(call)
    if isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(function["arguments"].strip() or "{}")
            if isinstance(arguments, dict):
                function["arguments"] = arguments
    return call


def to_json_value(value: Any, drop_nulls: bool) -> Any:
    """Convert `value` recursively to JSON types. With `drop_nulls`, remove the keys whose value is None."""
    if isinstance(value, JsonNumber):
        return json.loads(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        items = ((key, item) for key, item in value.items() if item is not None or not drop_nulls)
        return {str(key): to_json_value(item, drop_nulls) for key, item in items}
    if isinstance(value, list | tuple):
        return [to_json_value(item, drop_nulls) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)


def _has_invalid_null(schema: object) -> bool:
    """Return True if `schema` has a null that JSON Schema does not allow, which indicates Arrow's padding."""
    if isinstance(schema, dict):
        return any(
            item is None or _has_invalid_null(item) for key, item in schema.items() if key not in _NULLABLE_SCHEMA_KEYS
        )
    return isinstance(schema, list) and any(map(_has_invalid_null, schema))
