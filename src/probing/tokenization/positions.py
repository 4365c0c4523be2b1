"""The `position` setting, which selects the tokens of a prompt whose hidden states form an example's activation."""

import re
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Self

from probing.data.examples import Examples
from probing.data.parsing.cells import format_origin
from probing.data.prompts import Prompt, Span, get_field_names
from probing.runtime.errors import ProbingError
from probing.tokenization.items import ExtractionItem
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import TokenizedPrompt

# Maps each part of a chat to the role of its messages, and to the `Span.field` values that it selects in them.
_MESSAGE_PARTS = {
    "user": ("user", {"user"}),
    "assistant": ("assistant", {"assistant", "tool_calls"}),
    "reasoning": ("assistant", {"reasoning"}),
    "user_turns": ("user", {"user"}),
    "assistant_turns": ("assistant", {"assistant", "tool_calls"}),
}
_GENERATION_PARTS = ("prompt", "response")
# Each method maps the token indices of a part to those that are averaged. Each key is a valid suffix of `position`.
POOLING_METHODS: dict[str, Callable[[Sequence[int]], Sequence[int]]] = {
    "first": lambda token_indices: token_indices[:1],
    "last": lambda token_indices: token_indices[-1:],
    "mean": lambda token_indices: token_indices,
    "all": lambda token_indices: token_indices,  # Not averaged: a token-pooled probe receives each token.
}


@dataclass(frozen=True)
class Position:
    """A parsed `position` setting, such as "last", "text_mean" or "-2".

    A token belongs to a part of the prompt if their character ranges overlap, even partially.
    """

    name: str
    part: str | None  # A template field, a message role, "text", "span" or "word". None selects the whole prompt.
    pooling: str | int  # A key of `POOLING_METHODS`, or a token index.
    uses_row_span: bool = False  # True if the part is the character span that each example specifies.
    is_message: bool = False  # True if the part is a key of `_MESSAGE_PARTS`.
    is_generation_part: bool = False  # True if the part is the whole prompt or the response of a run that generates.
    excludes_first_token: bool = False  # True if the prompt's first token is omitted, unless the part has no other.
    skips_boundary_tokens: bool = False  # True if bare word-boundary tokens at the start of the part are omitted.

    @classmethod
    def from_spec(cls, spec: ExtractionSpec, is_decoder: bool = False) -> Self:
        """Parse `spec.position`, and raise `ProbingError` if it is invalid for the other settings in `spec`.

        With `is_decoder`, "mean" and "all" exclude the first token, the attention sink, which would dominate them.
        """
        name = spec.position
        part, _, pooling = name.rpartition("_")
        excludes_first_token = is_decoder and pooling in ("mean", "all") and not spec.pools_attention_sink
        skips_boundary_tokens = pooling == "first" and spec.skips_boundary_tokens
        if spec.by_word:
            if pooling not in POOLING_METHODS or part not in ("", "word", "span", "text"):
                raise ProbingError(
                    f"position={name} is invalid for word labels. Use one of {', '.join(POOLING_METHODS)}, which "
                    "select among the tokens of each word."
                )
            return cls(
                name,
                "word",
                pooling,
                uses_row_span=True,
                excludes_first_token=excludes_first_token,
                skips_boundary_tokens=skips_boundary_tokens,
            )
        if re.fullmatch(r"[+-]?[0-9]+", name):
            return cls(name, None, int(name))
        if spec.generation and part in _GENERATION_PARTS and pooling in POOLING_METHODS:
            return cls(name, part, pooling, is_generation_part=True, excludes_first_token=excludes_first_token)
        fields = get_field_names(spec.template)
        valid_parts = dict.fromkeys(
            ["text", *fields, *["span"] * bool(spec.span), *[*_MESSAGE_PARTS] * spec.chat_template]
        )
        valid_parts |= dict.fromkeys(_GENERATION_PARTS if spec.generation else ())
        if pooling not in POOLING_METHODS or (part and part not in valid_parts) or name.startswith("_"):
            raise ProbingError(
                f"position={name} is not one of {', '.join(POOLING_METHODS)}, a token index, or "
                f"NAME_{', NAME_'.join(POOLING_METHODS)}, "
                f"where NAME is {' or '.join(valid_parts)}. {_format_unknown_part_hint(part, pooling)}".strip()
            )
        if part == spec.text_column and part in fields and part != "span":
            part = "text"
        return cls(
            name,
            part or None,
            pooling,
            uses_row_span=part == "span" and bool(spec.span),
            is_message=part in _MESSAGE_PARTS and part not in fields,
            excludes_first_token=excludes_first_token,
            skips_boundary_tokens=skips_boundary_tokens,
        )

    @property
    def is_absolute(self) -> bool:
        """Return True if the position is a token index counted from the start of the prompt."""
        return self.part is None and (self.pooling == "first" or (isinstance(self.pooling, int) and self.pooling >= 0))

    @property
    def needs_offsets(self) -> bool:
        """Return True if selecting or validating the tokens requires their character offsets."""
        return (self.part is not None and not self.is_generation_part) or self.is_absolute

    def build_items(self, examples: Examples, tokenized_prompts: Sequence[TokenizedPrompt]) -> list[ExtractionItem]:
        """Return one extraction item per example. `tokenized_prompts` has one entry per example, in the same order."""
        items = []
        for index, tokenized in enumerate(tokenized_prompts):
            row_span = None if examples.spans is None else Span(examples.span_field, *examples.spans[index].tolist())
            try:
                items.append(ExtractionItem(tokenized.ids, array("i", self._select_tokens(tokenized, row_span))))
            except ProbingError as error:
                raise ProbingError(f"{format_origin(examples.fields.index[index])}: {error}") from None
        return items

    def is_before_text(self, tokenized_prompts: Sequence[TokenizedPrompt], items: Sequence[ExtractionItem]) -> bool:
        """Return True if the selected token precedes the first token of any template field, in every prompt."""
        return self.is_absolute and all(
            tokenized.offsets is not None
            and item.token_indices[-1] < min(tokenized.find_overlapping_tokens(tokenized.prompt.spans), default=0)
            for tokenized, item in zip(tokenized_prompts, items)
        )

    def _select_tokens(self, tokenized: TokenizedPrompt, row_span: Span | None) -> Sequence[int]:
        """Return the indices of the tokens to average. The offsets of `row_span` are relative to its field."""
        token_indices: Sequence[int] = range(len(tokenized.ids))
        if isinstance(self.pooling, int):
            token_count = len(token_indices)
            if not -token_count <= self.pooling < token_count:
                raise ProbingError(
                    f"the prompt has {token_count} tokens, so there is no position={self.name}. "
                    f"Use an index from {-token_count} to {token_count - 1}."
                )
            return [token_indices[self.pooling]]
        spans: Sequence[Span] = tokenized.prompt.text_spans
        if self.is_generation_part:
            start = tokenized.response_start
            if start is None and self.part == "response":
                raise ProbingError(f"position={self.name} requires a generated response. Use predict or monitor.")
            token_indices = token_indices[:start] if self.part == "prompt" else token_indices[start:]
        elif self.part is not None:
            spans = self._find_part_spans(tokenized.prompt, row_span)
            token_indices = tokenized.find_overlapping_tokens(spans)
            if self.skips_boundary_tokens:
                token_indices = tokenized.drop_leading_boundaries(token_indices)
            self._check_not_truncated(tokenized, spans, has_tokens=bool(token_indices))
        if not token_indices:
            text = tokenized.prompt.string[spans[0].start : spans[-1].end]
            raise ProbingError(
                f"the tokenizer produces no token for the {self.part or 'text'} {text[:80]!r}. Correct the row."
            )
        if self.excludes_first_token and token_indices[0] == 0 and len(token_indices) > 1:
            token_indices = token_indices[1:]
        return POOLING_METHODS[self.pooling](token_indices)

    def _find_part_spans(self, prompt: Prompt, row_span: Span | None) -> Sequence[Span]:
        """Return the character spans of `self.part` in `prompt`."""
        if self.part == "text":
            return prompt.text_spans
        if self.is_message:
            return self._find_message_spans(prompt)
        field = row_span.field if row_span and self.uses_row_span else self.part
        field_spans = [span for span in prompt.spans if span.field == field]
        if not field_spans:
            raise ProbingError(f"position={self.name} requires the field {{{field}}}, which a conversation lacks.")
        if len(field_spans) > 1:
            raise ProbingError(
                f"position={self.name} is ambiguous, because {{{field}}} occurs more than once in the template."
            )
        if row_span and self.uses_row_span:
            start, end = map(field_spans[0].to_prompt_offset, (row_span.start, row_span.end))
            return [Span(row_span.field, start, end)]
        return field_spans

    def _find_message_spans(self, prompt: Prompt) -> Sequence[Span]:
        """Return the spans of `self.part` in the last message of its role, or in all of them for a part ROLE_turns."""
        assert self.part is not None
        role, span_fields = _MESSAGE_PARTS[self.part]
        message_indices = {span.message_index for span in prompt.message_spans if span.field == role}
        if not message_indices:
            cause = (
                "none remains after the oldest messages were truncated to fit max_tokens"
                if prompt.has_dropped_messages
                else "the prompt has none"
            )
            raise ProbingError(f"position={self.name} requires a message with role {role!r}, but {cause}.")
        if not self.part.endswith("_turns"):
            message_indices = {max(message_indices)}
        spans = [
            span for span in prompt.message_spans if span.field in span_fields and span.message_index in message_indices
        ]
        if not spans:
            raise ProbingError(
                f"position={self.name} requires reasoning in the last assistant message, but the message has none or "
                "the model's chat template omits it. Delete the row, or use position=assistant_last."
            )
        return spans

    def _check_not_truncated(self, tokenized: TokenizedPrompt, spans: Sequence[Span], has_tokens: bool) -> None:
        """Raise `ProbingError` if truncation changed which tokens are selected. Only the part "text" is exempt."""
        is_unaffected = has_tokens and self.pooling == "first"
        if self.part != "text" and tokenized.has_truncated_tokens(spans) and not is_unaffected:
            raise ProbingError(
                f"the tokens that position={self.name} selects were truncated to fit the prompt in "
                f"{len(tokenized.ids):,} tokens. Increase max_tokens if the model allows it, or shorten the text."
            )


def _format_unknown_part_hint(part: str, pooling: str) -> str:
    """Return a sentence that names the setting that would make `part` valid, or "" if there is none."""
    if not part or pooling not in POOLING_METHODS:
        return ""
    if part in _MESSAGE_PARTS:
        return "Message roles require conversations or model.chat_template=true."
    if part in _GENERATION_PARTS:
        return f"Add generation=greedy, or add {{{part}}} to the template."
    if part == "span":
        return "Set dataset.span to the column that defines the span."
    return f"Add {{{part}}} to the template. For a substring, use dataset.span={part} position=span_{pooling}."


def can_pool_first_token(spec: ExtractionSpec) -> bool:
    """Return True if `spec.position` is a mean over a part that can contain the prompt's first token.

    The tokenizer is not consulted, so the result is also True if it prepends a BOS token to such a part.
    """
    position = Position.from_spec(spec)
    if position.pooling != "mean" or position.part is None:
        return position.pooling == "mean"
    if spec.chat_template:
        return False
    part_names = {"text", spec.text_column} if position.part == "text" else {position.part}
    is_field = not position.uses_row_span and not part_names.isdisjoint(get_field_names(spec.template))
    prefix = ""
    for literal, field_name, _, _ in Formatter().parse(spec.template):
        prefix += literal
        if field_name is not None and (field_name in part_names or not is_field):
            break
        prefix += "field" * (field_name is not None)
    return not re.search(r"\S\s|\w\W", prefix)  # A word boundary in the prefix ends the first token.


def get_span_columns(spec: ExtractionSpec) -> list[str]:
    """Return the span columns that new examples must provide, which is none unless `spec.position` uses the span."""
    return spec.span if Position.from_spec(spec).uses_row_span else []
