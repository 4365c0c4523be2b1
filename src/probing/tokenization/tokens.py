"""Tokenization of prompts, with character offsets, special-token handling and truncation."""

from array import array
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import batched, dropwhile, pairwise
from operator import or_
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from more_itertools import split_at
from tokenizers import Encoding

from probing.data.parsing.cells import format_origin
from probing.data.parsing.conversations import Conversation
from probing.data.prompts import Prompt, Span
from probing.runtime.errors import ProbingError
from probing.tokenization.chat import ChatDetector, ChatRenderer
from probing.tokenization.escaping import PlainTextEncoder
from probing.tokenization.spec import ExtractionSpec

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# The number of prompts per tokenizer call. It bounds memory: the tokenizer's output is many times the size of the ids.
_BATCH_SIZE = 2048
_NO_OFFSETS_MESSAGE = (
    "The model's tokenizer does not return character offsets, which are required for truncation, for special tokens in "
    "a text and for positions such as text_last. Shorten the texts, and set position to last, first or a token index."
)


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    """A prompt and its token ids. Offsets are [tokens, 2]: each token's start and end in `prompt.string`."""

    prompt: Prompt
    ids: Sequence[int]
    offsets: np.ndarray | None = None  # Offsets are slow to compute, so they are None unless they were needed.
    truncated_offsets: np.ndarray | None = None  # The offsets of the tokens that truncation removed, if any.
    boundary_ids: frozenset[int] = frozenset()  # The tokenizer's ids that mark a word boundary and have no text.
    response_start: int | None = None  # The index of the first generated token, if `ids` ends with a response.

    def append_response(self, response_ids: Sequence[int]) -> "TokenizedPrompt":
        """Return a copy that ends with the generated `response_ids`, which overlap no character of the prompt."""
        offsets = self.offsets
        if offsets is not None:
            offsets = np.pad(offsets, [(0, len(response_ids)), (0, 0)], constant_values=len(self.prompt.string))
        return replace(self, ids=array("i", [*self.ids, *response_ids]), offsets=offsets, response_start=len(self.ids))

    @property
    def is_truncated(self) -> bool:
        return self.truncated_offsets is not None or self.prompt.has_dropped_messages

    def find_overlapping_tokens(self, spans: Sequence[Span]) -> list[int]:
        """Return the indices of the tokens that overlap any of `spans`."""
        if self.offsets is None:
            raise ProbingError(_NO_OFFSETS_MESSAGE)
        return _compute_overlap_mask(self.offsets, spans).nonzero()[0].tolist()

    def drop_leading_boundaries(self, token_indices: Sequence[int]) -> Sequence[int]:
        """Return `token_indices` without leading word-boundary tokens, or unchanged if it has no other token."""
        return list(dropwhile(lambda index: self.ids[index] in self.boundary_ids, token_indices)) or token_indices

    def has_truncated_tokens(self, spans: Sequence[Span]) -> bool:
        """Return True if truncation removed a token that overlaps any of `spans`."""
        return self.truncated_offsets is not None and bool(_compute_overlap_mask(self.truncated_offsets, spans).any())


class _Token(NamedTuple):
    """A token id, with its character offsets in the prompt."""

    id: int
    start: int
    end: int

    def has_overlap(self, span: Span) -> bool:
        return max(self.start, span.start) < min(self.end, span.end)


def tokenize_prompts(
    tokenizer: "PreTrainedTokenizerBase",
    origins: Mapping[Prompt | Conversation, Hashable],
    spec: ExtractionSpec,
    context_length: int,
    with_offsets: bool,
) -> list[TokenizedPrompt]:
    """Apply the chat template if `spec` enables it, then tokenize and truncate each key of `origins`.

    Args:
        tokenizer: The model's tokenizer.
        origins: Each prompt or conversation, mapped to the row that error messages name for it.
        spec: The extraction settings.
        context_length: The maximum number of tokens that the model accepts. `spec.max_tokens` may lower it.
        with_offsets: Whether to compute character offsets for every prompt.
    """
    if spec.generation:
        if spec.generation.max_new_tokens >= context_length:
            raise ProbingError(
                f"generation.max_new_tokens={spec.generation.max_new_tokens} must be less than the model's context "
                f"length, {context_length:,} tokens, which includes the prompt."
            )
        context_length -= spec.generation.max_new_tokens
    max_tokens = min(context_length, spec.max_tokens or context_length)
    renderer = (
        ChatRenderer(tokenizer, spec.chat_date, spec.system_prompt, spec.chat_template_kwargs)
        if spec.chat_template
        else None
    )
    prompts = []
    for source, origin in origins.items():
        try:
            prompt = renderer.render_prompt(source, max_tokens) if renderer else source
            if not isinstance(prompt, Prompt):
                raise ProbingError("got a conversation, but the probes were trained on plain texts. Pass strings.")
        except ProbingError as error:
            raise ProbingError(f"{format_origin(origin)}: {error}") from error
        prompts.append(prompt)
    encoder = _PromptEncoder(tokenizer, spec, max_tokens, with_offsets)
    return [tokenized for batch in batched(prompts, _BATCH_SIZE) for tokenized in encoder.encode_batch(batch)]


def get_special_token_ids(tokenizer: "PreTrainedTokenizerBase") -> set[int]:
    """Return the IDs that never represent text. The unknown token does, unless it is also the EOS token."""
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    if tokenizer.unk_token_id != tokenizer.eos_token_id:
        special_ids.discard(tokenizer.unk_token_id)
    return special_ids


class _PromptEncoder:
    """A tokenizer wrapper that applies `spec.special_tokens` and truncates each prompt to `max_tokens`."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", spec: ExtractionSpec, max_tokens: int, with_offsets: bool
    ) -> None:
        self.tokenizer, self.spec, self.max_tokens, self.with_offsets = tokenizer, spec, max_tokens, with_offsets
        self.special_ids = get_special_token_ids(tokenizer)

    def encode_batch(self, prompts: Sequence[Prompt]) -> list[TokenizedPrompt]:
        results: dict[int, TokenizedPrompt] = {}
        flags = [not self._has_added_special_tokens(prompt) for prompt in prompts]
        for add_special_tokens in set(flags):
            indices = [index for index, flag in enumerate(flags) if flag == add_special_tokens]
            strings = [prompts[index].string for index in indices]
            encoded = self.tokenizer(
                strings, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
            )
            encodings = encoded.encodings or [None] * len(indices)
            for index, ids, encoding in zip(indices, encoded["input_ids"], encodings):
                results[index] = self._build_tokenized_prompt(prompts[index], ids, encoding)
        return [results[index] for index in range(len(prompts))]

    @cached_property
    def _chat_detector(self) -> ChatDetector:
        return ChatDetector(self.tokenizer, self.spec.chat_date)

    @cached_property
    def _bos_token(self) -> str | None:
        return self.tokenizer.bos_token

    @cached_property
    def _boundary_ids(self) -> frozenset[int]:
        """The ids of the bare space in SentencePiece and byte-level BPE. In other vocabularies, "Ġ" is a letter."""
        token_ids = [self.tokenizer.backend_tokenizer.token_to_id(token) for token in "▁Ġ"]
        return frozenset(
            token_id
            for token_id in token_ids
            if token_id is not None and not self.tokenizer.backend_tokenizer.decode([token_id], False).strip(" ▁")
        )

    def _has_added_special_tokens(self, prompt: Prompt) -> bool:
        """Return True if `prompt` already contains the special tokens that the tokenizer would add, such as BOS."""
        if self.spec.chat_template:
            return True
        keep_special_tokens = self.spec.special_tokens == "keep"
        prefix = prompt.string if keep_special_tokens else prompt.string[: prompt.spans[0].start]
        starts_with_bos = bool(self._bos_token and prefix.startswith(self._bos_token))
        return starts_with_bos or (keep_special_tokens and self._chat_detector.is_chat(prompt.string))

    def _build_tokenized_prompt(self, prompt: Prompt, ids: list[int], encoding: Encoding | None) -> TokenizedPrompt:
        needs_splitting = self._should_split_special_tokens(prompt, ids)
        if not (needs_splitting or len(ids) > self.max_tokens or (self.with_offsets and encoding is not None)):
            return TokenizedPrompt(prompt, array("i", ids))
        tokens = _attach_offsets(ids, encoding)
        if needs_splitting:
            tokens = self._split_special_tokens(prompt, tokens)
        table = np.array(tokens, np.int32).reshape(-1, 3)  # The columns are id, start and end.
        truncated_offsets = None
        if len(tokens) > self.max_tokens:
            dropped_indices = self._select_tokens_to_drop(prompt, tokens)
            table, truncated_offsets = np.delete(table, dropped_indices, axis=0), table[dropped_indices, 1:]
        token_ids = array("i", table[:, 0].tolist())
        return TokenizedPrompt(prompt, token_ids, table[:, 1:], truncated_offsets, self._boundary_ids)

    def _should_split_special_tokens(self, prompt: Prompt, ids: list[int]) -> bool:
        """Return True if a field of `prompt` contains a special token's string that must be tokenized as plain text.

        With special_tokens="auto", raise `ProbingError` if a field is also a rendered chat.
        """
        if self.spec.special_tokens == "keep":
            return False
        texts = [prompt.string[span.start : span.end] for span in prompt.spans]
        special_tokens = self.tokenizer.convert_ids_to_tokens(list(self.special_ids.intersection(ids)))
        special_token = next((token for token in special_tokens if any(token in text for text in texts)), None)
        if special_token and self.spec.special_tokens == "auto" and any(map(self._chat_detector.is_chat, texts)):
            raise ProbingError(
                f"{' '.join(texts)[:60]!r} looks like a rendered chat. Set dataset.special_tokens=keep to tokenize "
                f"strings such as {special_token} as special tokens, or dataset.special_tokens=text to tokenize them "
                "as plain text. Alternatively, pass only the user message and set model.chat_template=true."
            )
        return special_token is not None

    def _split_special_tokens(self, prompt: Prompt, tokens: list[_Token]) -> list[_Token]:
        """Retokenize the special tokens in the fields of `prompt` as plain text, and keep those of the template."""
        template_special_indices = [
            index
            for index, token in enumerate(tokens)
            if token.id in self.special_ids and not any(map(token.has_overlap, prompt.spans))
        ]
        retokenized: list[_Token] = []
        for left, right in pairwise([-1, *template_special_indices, len(tokens)]):
            segment = tokens[left + 1 : right]
            if any(token.id in self.special_ids for token in segment):
                start, end = tokens[left].end if left >= 0 else 0, segment[-1].end
                segment = self._encode_as_plain_text(prompt.string[start:end], start)
            retokenized += segment + tokens[right : right + 1]
        return retokenized

    @cached_property
    def _plain_text_encoder(self) -> PlainTextEncoder:
        return PlainTextEncoder(self.tokenizer.backend_tokenizer)

    def _encode_as_plain_text(self, text: str, start: int) -> list[_Token]:
        """Tokenize `text`, which is at offset `start` of a prompt, without special tokens."""
        if start and self.spec.escapes_in_context:
            encoding, offset_shift = self._plain_text_encoder.encode_segment(text)
            return _attach_offsets(encoding.ids, encoding, start + offset_shift)[1:]  # Without the anchor.
        encoded = self.tokenizer(text, add_special_tokens=False, split_special_tokens=True)
        return _attach_offsets(encoded.input_ids, encoded.encodings[0], start)

    def _select_tokens_to_drop(self, prompt: Prompt, tokens: list[_Token]) -> list[int]:
        """Return the indices to drop to reach `max_tokens`, taking the last token of the longest field each time.

        Special tokens split a field into segments, so that in a rendered chat the longest message is truncated.
        """
        segments: list[list[int]] = []
        for span in prompt.spans:
            field_indices = [index for index, token in enumerate(tokens) if token.has_overlap(span)]
            segments += split_at(field_indices, lambda index: tokens[index].id in self.special_ids)
        dropped_indices: set[int] = set()
        while len(tokens) - len(dropped_indices) > self.max_tokens:
            longest_segment = max(segments, key=len)
            if len(longest_segment) <= 1:
                raise ProbingError(
                    f"The prompt exceeds {self.max_tokens} tokens even with each field truncated to one token. "
                    "Increase max_tokens or shorten the template."
                )
            dropped_indices.add(longest_segment.pop())
        return sorted(dropped_indices)


def _compute_overlap_mask(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Return a mask [tokens] that is True where a token's `offsets` [tokens, 2] overlap any of `spans`."""
    starts, ends = offsets.T
    return reduce(or_, (np.maximum(starts, span.start) < np.minimum(ends, span.end) for span in spans))


def _attach_offsets(ids: list[int], encoding: Encoding | None, base_offset: int = 0) -> list[_Token]:
    """Pair each token id with its character offsets in `encoding`, shifted by `base_offset`."""
    if encoding is None:
        raise ProbingError(_NO_OFFSETS_MESSAGE)
    tokens, previous_end = [], 0
    for token_id, (start, end) in zip(ids, encoding.offsets):
        if start == end > previous_end:  # RoBERTa's offsets exclude spaces, so a token of only spaces has length 0.
            start = previous_end
        tokens.append(_Token(token_id, base_offset + start, base_offset + end))
        previous_end = end
    return tokens
