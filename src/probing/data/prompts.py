"""Prompt templates: parsing, rendering with character spans, whitespace stripping and noise prefixes."""

import string
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from probing.config.schema import NoiseConfig
from probing.data.parsing.cells import format_origin
from probing.runtime.errors import ProbingError

# Unicode whitespace, and the zero-width characters that often occur in pasted text.
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u200e\u200f\u2060\ufeff"
_RANDOM_NOISE_LENGTH = 6


class Span(NamedTuple):
    """The character range of a template field in a rendered prompt."""

    field: str
    start: int
    end: int
    # If a chat template modified the field, its preserved segments as (field offset, prompt offset, length).
    segments: tuple[tuple[int, int, int], ...] = ()
    message_index: int = 0  # In a conversation, the index of the message that the span belongs to.

    def to_prompt_offset(self, field_offset: int) -> int:
        """Convert a character offset in the field to an offset in the prompt."""
        if not self.segments:
            return min(self.start + field_offset, self.end)
        candidates = [
            prompt_start + min(field_offset - field_start, length)
            for field_start, prompt_start, length in self.segments
            if field_start <= field_offset
        ]
        return max(candidates, default=self.start)

    def to_field_offset(self, prompt_offset: int) -> int:
        """Convert a character offset in the prompt to an offset in the field, after clipping it to the span."""
        prompt_offset = min(max(prompt_offset, self.start), self.end)
        if not self.segments:
            return prompt_offset - self.start
        candidates = [
            field_start + min(prompt_offset - prompt_start, length)
            for field_start, prompt_start, length in self.segments
            if prompt_start <= prompt_offset
        ]
        return max([0, *candidates])


class Prompt(NamedTuple):
    """A rendered prompt, with the character spans of its fields and messages."""

    string: str
    spans: tuple[Span, ...]  # All fields, in template order.
    text_spans: tuple[Span, ...]  # The {text} field, or all fields if the template has no {text}.
    message_spans: tuple[Span, ...] = ()  # Each `field` is a message's role, "reasoning" or "tool_calls".
    has_dropped_messages: bool = False  # True if truncation dropped the oldest messages.


def get_field_names(template: str) -> list[str]:
    """Return the distinct field names of `template`, in order of first occurrence."""
    return list(dict.fromkeys(name for _, name in _parse_template(template) if name))


def is_identity_template(template: str) -> bool:
    """Return True if `template` consists of a single field and no literal text."""
    return [literal for literal, _ in _parse_template(template)] == [""]


def join_fields(fields: pd.DataFrame) -> list[str]:
    """Return each row's field values joined by spaces."""
    return [" ".join(cells) for cells in fields.to_numpy()]


def check_not_empty(fields: pd.DataFrame) -> None:
    for origin, text in zip(fields.index, join_fields(fields)):
        if not text.strip(_WHITESPACE):
            raise ProbingError(f"{format_origin(origin)}: the text is empty. Add a text or delete the row.")


def should_strip(fields: pd.DataFrame) -> bool:
    """Return False only if the fields have outer whitespace that is identical in all rows, and so is intentional."""
    patterns_by_field = [set(map(_get_outer_whitespace, fields[name])) for name in fields]
    is_inconsistent = any(len(patterns) > 1 for patterns in patterns_by_field)
    return is_inconsistent or all(patterns == {("", "")} for patterns in patterns_by_field)


def strip_whitespace(text: str) -> str:
    """Remove leading and trailing whitespace and zero-width characters."""
    return text.strip(_WHITESPACE)


def strip_fields(fields: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        [list(map(strip_whitespace, row)) for row in fields.to_numpy()], fields.index, fields.columns, object
    )


def render_prompts(
    template: str, fields: pd.DataFrame, noise: list[str] | None = None, text_column: str = "text"
) -> list[Prompt]:
    """Render one prompt per row, with the row's `noise` string inserted directly before the first field.

    A field named `text_column` is treated like {text}.
    """
    template_parts, field_names = _parse_template(template), get_field_names(template)

    @cache  # All words of a sentence share one prompt.
    def render_prompt(noise_prefix: str, *cells: str) -> Prompt:
        values, rendered, spans = dict(zip(field_names, cells)), "", list[Span]()
        for literal, name in template_parts:
            rendered += literal
            if not name:
                continue
            if not spans:
                rendered += noise_prefix
            spans.append(Span(name, len(rendered), len(rendered) + len(values[name])))
            rendered += values[name]
        text_spans = [span for span in spans if span.field in ("text", text_column)]
        return Prompt(rendered, tuple(spans), tuple(text_spans or spans))

    return list(map(render_prompt, noise or [""] * len(fields), *(fields[name].tolist() for name in field_names)))


def draw_noise(noise: NoiseConfig, row_count: int, seed: int) -> list[str]:
    """Return a noise prefix, possibly empty, for each row. The draw is independent of the texts and labels."""
    rng = np.random.default_rng([seed, *b"noise"])
    prefixes = [""] * row_count
    for draw_index, row in enumerate(rng.permutation(row_count)[: round(noise.fraction * row_count)]):
        if noise.strings:
            prefixes[row] = noise.strings[draw_index % len(noise.strings)] + " "
        else:
            prefixes[row] = "".join(rng.choice(list(string.ascii_lowercase), _RANDOM_NOISE_LENGTH)) + " "
    return prefixes


def _get_outer_whitespace(text: str) -> tuple[str, str]:
    return text[: len(text) - len(text.lstrip(_WHITESPACE))], text[len(text.rstrip(_WHITESPACE)) :]


def _parse_template(template: str) -> list[tuple[str, str | None]]:
    """Return `template` as pairs of a literal string and the name of the field that follows it."""
    remedy = "Use {text} or {COLUMN} for a field, and {{ or }} for a literal brace."
    try:  # A shell passes \n as a backslash and an n.
        parsed = list(string.Formatter().parse(template.replace("\\n", "\n")))
    except ValueError as error:
        raise ProbingError(f"The template {template!r} has a stray brace. {remedy}") from error
    if any(name == "" or format_spec or conversion for _, name, format_spec, conversion in parsed):
        raise ProbingError(f"The template {template!r} has a field that is not a column name. {remedy}")
    if not any(name for _, name, _, _ in parsed):
        raise ProbingError(f"The template {template!r} has no field. {remedy}")
    return [(literal, name) for literal, name, _, _ in parsed]
