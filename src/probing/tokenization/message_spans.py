"""Location of each message's content, reasoning and tool calls in a rendered chat."""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from typing import NamedTuple

from probing.data.parsing.messages import Message, get_function
from probing.data.prompts import Span
from probing.runtime.errors import ProbingError
from probing.tokenization.chat_format import CONTENT_PLACEHOLDER, ChatFormat
from probing.tokenization.sequences import get_common_prefix_length

type _Range = tuple[int, int]

# A marker is a region's index between private-use characters. The first character distinguishes start from end.
_START, _END, _MARKER_SUFFIX = "\uf7a2", "\uf7a3", "\uf7a4"
_MARKER = re.compile(f"([{_START}{_END}])([0-9]+){_MARKER_SUFFIX}")
_THINK_START, _THINK_END = "<think>", "</think>"


class _Region(NamedTuple):
    """A piece of a message to locate: a character range without outer whitespace, or one tool call."""

    message_index: int
    field: str  # The message's role, "reasoning" or "tool_calls".
    attribute: str  # The attribute of `Message` that contains the region.
    start: int  # For a tool call, its index in the message.
    end: int = 0


def locate_messages(
    messages: Sequence[Message], chat: str, render: Callable[[Sequence[Message]], str], chat_format: ChatFormat
) -> list[Span]:
    """Return the spans of the non-blank contents, reasoning and tool calls that `chat = render(messages)` contains.

    All regions are enclosed in markers and rendered once, so the time is linear in the length of `chat`.
    """
    regions = [region for index, message in enumerate(messages) for region in _list_regions(index, message)]
    ranges = _find_ranges(messages, regions, chat, render)
    spans: list[Span] = []
    call_starts: dict[int, list[int]] = {}
    for region, chat_range in ranges.items():
        if region.field == "tool_calls":
            call_starts.setdefault(region.message_index, []).append(chat_range[0])
        else:
            spans.append(_build_text_span(messages[region.message_index], region, chat, chat_range, chat_format))
    boundaries = sorted([*(span.start for span in spans), *map(min, call_starts.values()), len(chat)])
    for index, starts in call_starts.items():
        limit = boundaries[min(bisect_right(boundaries, max(starts)), len(boundaries) - 1)]
        end = _find_call_end(messages[index], chat, max(starts), limit, chat_format.tool_call_terminator)
        spans.append(Span("tool_calls", min(starts), end, message_index=index))
    return sorted(spans, key=lambda span: (span.message_index, span.start))


def locate_content(message: Message, chat: str, placeholder_chat: str) -> Span | None:
    """Return the span of the whole content of `message` in `chat`, or None if the template omits it.

    `placeholder_chat` is the same conversation, rendered with `CONTENT_PLACEHOLDER` as the content of `message`.
    """
    chat_range = _find_placeholder_range(chat, placeholder_chat)
    if chat_range is None:
        return None
    segments = _align_text(message.content, message.stripped_prefix_length, chat, *chat_range)
    return Span(message.role, *chat_range, segments)


def has_answer_text(message: Message) -> bool:
    """Return True if the content of `message` has text other than whitespace and inline reasoning."""
    return any(region.field == message.role for region in _list_regions(0, message))


def _list_regions(index: int, message: Message) -> list[_Region]:
    content, answer_start = message.content, 0
    text_ranges = [("reasoning", "reasoning", 0, len(message.reasoning))]
    if message.role == "assistant":
        # The opening tag is absent if it was in the generation prompt, and the closing tag if generation was cut off.
        has_start_tag = content.lstrip().startswith(_THINK_START)
        reasoning_start = content.index(_THINK_START) + len(_THINK_START) if has_start_tag else 0
        reasoning_end = content.find(_THINK_END)
        if reasoning_end >= 0 and (has_start_tag or _THINK_START not in content[:reasoning_end]):
            answer_start = reasoning_end + len(_THINK_END)
            text_ranges.append(("reasoning", "content", reasoning_start, reasoning_end))
        elif has_start_tag:
            answer_start = len(content)
            text_ranges.append(("reasoning", "content", reasoning_start, len(content)))
    text_ranges.append((message.role, "content", answer_start, len(content)))
    regions = []
    for field, attribute, start, end in text_ranges:
        text = getattr(message, attribute)[start:end]
        if text.strip():
            regions.append(_Region(index, field, attribute, end - len(text.lstrip()), start + len(text.rstrip())))
    call_count = len(message.get_functions())
    return regions + [_Region(index, "tool_calls", "extra_json", call_index) for call_index in range(call_count)]


def _find_ranges(
    messages: Sequence[Message], regions: Sequence[_Region], chat: str, render: Callable[[Sequence[Message]], str]
) -> dict[_Region, _Range]:
    """Return the range in `chat` of each of `regions` that the template renders. A tool call's range is its start.

    Markers can change the output of a template that inspects a text. Bisection isolates such regions, which are then
    located by rendering a placeholder.
    """
    marked_messages = list(messages)
    for region_index, region in reversed(list(enumerate(regions))):  # Later insertions keep earlier offsets valid.
        index = region.message_index
        marked_messages[index] = _mark_region(marked_messages[index], region, region_index)
    with suppress(ProbingError):
        if (ranges := _parse_markers(render(marked_messages), regions, chat)) is not None:
            return ranges
    if len(regions) > 1:
        halves = regions[: len(regions) // 2], regions[len(regions) // 2 :]
        return _find_ranges(messages, halves[0], chat, render) | _find_ranges(messages, halves[1], chat, render)
    if not regions:
        return {}
    (region,) = regions
    index, message = region.message_index, messages[region.message_index]
    if region.field == "tool_calls":
        marked_chat = render(marked_messages)
        return {} if marked_chat == chat else {region: (get_common_prefix_length(chat, marked_chat),) * 2}
    text = getattr(message, region.attribute)
    replaced_text = text[: region.start] + CONTENT_PLACEHOLDER + text[region.end :]
    marked_messages[index] = message._replace(part_offsets=(), **{region.attribute: replaced_text})
    chat_range = _find_placeholder_range(chat, render(marked_messages))
    if chat_range is None:
        return {}
    # The range may include text that the template adds because of the region's content.
    start = chat.find(text[region.start : region.end], *chat_range)
    return {region: chat_range if start < 0 else (start, start + region.end - region.start)}


def _mark_region(message: Message, region: _Region, region_index: int) -> Message:
    start_marker, end_marker = (f"{kind}{region_index}{_MARKER_SUFFIX}" for kind in (_START, _END))
    if region.attribute == "content":
        message = message.insert_text(region.end, end_marker, in_previous_part=True)
        return message.insert_text(region.start, start_marker)
    if region.attribute == "reasoning":
        text, start, end = message.reasoning, region.start, region.end
        return message._replace(reasoning=text[:start] + start_marker + text[start:end] + end_marker + text[end:])
    fields = json.loads(message.extra_json)
    function = get_function(fields["tool_calls"][region.start])
    if next(iter(function), None) == "arguments" and isinstance(function["arguments"], dict):
        # A template that serializes the whole function then renders the arguments before the name.
        function["arguments"] = {start_marker + key: value for key, value in function["arguments"].items()}
    if isinstance(function.get("name"), str):
        function["name"] = start_marker + function["name"]
    return message._replace(extra_json=json.dumps(fields))


def _parse_markers(marked_chat: str, regions: Sequence[_Region], chat: str) -> dict[_Region, _Range] | None:
    """Return the ranges that the markers enclose, or None if they changed the rendering or one of a pair is missing."""
    if _MARKER.sub("", marked_chat) != chat:
        return None
    offsets: dict[tuple[str, int], int] = {}
    marker_length_sum = 0
    for match in _MARKER.finditer(marked_chat):
        offsets.setdefault((match[1], int(match[2])), match.start() - marker_length_sum)
        marker_length_sum += len(match[0])
    ranges = {}
    for index, region in enumerate(regions):
        start = offsets.get((_START, index))
        end = start if region.field == "tool_calls" else offsets.get((_END, index))
        if start is not None and end is not None:
            ranges[region] = start, end
        elif start != end:
            return None
    return ranges


def _find_placeholder_range(chat: str, placeholder_chat: str) -> _Range | None:
    prefix, placeholder, suffix = placeholder_chat.partition(CONTENT_PLACEHOLDER)
    if not placeholder:
        return None
    start = get_common_prefix_length(chat, prefix)
    return start, len(chat) - get_common_prefix_length(chat[start:][::-1], suffix[::-1])


def _build_text_span(message: Message, region: _Region, chat: str, chat_range: _Range, chat_format: ChatFormat) -> Span:
    """Return the span of `region`, with the content's outer whitespace if the template keeps it.

    Whitespace next to reasoning is excluded, so that the span does not depend on how the reasoning is stored.
    """
    text, (start, end) = getattr(message, region.attribute), chat_range
    text_start, text_end = region.start, region.end
    if region.field != "reasoning" and (text_start, text_end) != (0, len(text)):
        keeps_leading, keeps_trailing = chat_format.get_kept_whitespace(message.role)
        prefix, suffix = text[:text_start], text[text_end:]
        if keeps_leading and prefix.isspace() and not message.reasoning and chat.endswith(prefix, 0, start):
            start, text_start = start - len(prefix), 0
        if keeps_trailing and chat.startswith(suffix, end):
            end, text_end = end + len(suffix), len(text)
    base_offset = text_start + (message.stripped_prefix_length if region.attribute == "content" else 0)
    segments = _align_text(text[text_start:text_end], base_offset, chat, start, end)
    return Span(region.field, start, end, segments, region.message_index)


def _align_text(text: str, base_offset: int, chat: str, start: int, end: int) -> tuple[tuple[int, int, int], ...]:
    """Return the `Span.segments` of `text`, which is at `base_offset` in its field and rendered at `start:end`."""
    rendered_text = chat[start:end]
    if rendered_text in text:
        matches = [(text.index(rendered_text), 0, len(rendered_text))]
    else:
        matches = [*SequenceMatcher(None, text, rendered_text, autojunk=False).get_matching_blocks()]
    return tuple((base_offset + text_offset, start + offset, length) for text_offset, offset, length in matches)


def _find_call_end(message: Message, chat: str, start: int, limit: int, terminator: str) -> int:
    """Return the offset of the `terminator` after the last tool call of `message`, or `limit` if there is none."""
    if not terminator:
        return limit
    # The arguments themselves may contain the terminator.
    inner_count = json.dumps(message.get_functions()[-1], ensure_ascii=False).count(terminator)
    pieces = chat[start:limit].split(terminator)
    return start + len(terminator.join(pieces[: inner_count + 1]).rstrip())
