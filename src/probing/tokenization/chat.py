"""Rendering with the model's chat template, and detection of texts that are already rendered chats."""

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError

from probing.data.parsing.conversations import Conversation
from probing.data.parsing.messages import Message
from probing.data.prompts import Prompt, Span
from probing.runtime.errors import ProbingError
from probing.tokenization.chat_format import CONTENT_PLACEHOLDER, ChatFormat, MessageDict
from probing.tokenization.message_spans import has_answer_text, locate_content, locate_messages

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_RESERVED_KWARGS = {
    *("conversation", "conversations", "messages", "chat_template", "fixed_date", "tokenize", "tokenizer_kwargs"),
    *("add_generation_prompt", "continue_final_message", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}
_STRFTIME_CODES = [f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"]
# A function cannot be passed to a chat template, so this macro shadows the `strftime_now` that `transformers` defines.
_FIXED_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}{% for code, value in fixed_date.items() %}"
    "{% set date.text = date.text.replace(code, value).replace('%-' + code[1], value.lstrip('0')) %}"
    "{% endfor %}{{ date.text }}{% endmacro +%}"
)


class ChatRenderer:
    """A renderer that applies the tokenizer's chat template and tracks the character span of each message.

    A template that calls `strftime_now` receives `date` instead of the current date. `template_kwargs` are further
    variables for the template, such as `enable_thinking`.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        date: str,
        system_prompt: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise ProbingError(
                "The model's tokenizer has no chat template, which conversations, model.system_prompt and "
                "model.chat_template=true require. Use a chat-tuned model."
            )
        self._tokenizer = tokenizer
        self._template_kwargs = dict(template_kwargs or {})
        if reserved_names := _RESERVED_KWARGS.intersection(self._template_kwargs):
            raise ProbingError(
                f"model.chat_template_kwargs has {min(reserved_names)!r}, which is an option of apply_chat_template "
                "and not a template variable. Remove it."
            )
        self._formats: dict[bool, ChatFormat] = {}  # A tokenizer may have a separate template for tool use.
        self._date_values = {code: datetime.fromisoformat(date).strftime(code) for code in _STRFTIME_CODES}
        self._system_messages = () if system_prompt is None else (Message("system", system_prompt),)
        if self._system_messages and CONTENT_PLACEHOLDER not in ChatRenderer(
            tokenizer, date, template_kwargs=template_kwargs
        ).render_messages([Message("system", CONTENT_PLACEHOLDER), Message("user", "Hello")]):
            raise ProbingError("The model's chat template omits system messages. Remove model.system_prompt.")

    def render_messages(self, messages: Sequence[Message], tools_json: str = "") -> str:
        """Render `messages`, and append the generation prompt unless the last message is the assistant's."""
        message_dicts = map(self._get_format(tools_json).convert_message, self._add_system_messages(messages))
        return self._apply_template(list(message_dicts), tools_json)

    def render_prompt(self, source: Prompt | Conversation, max_tokens: int) -> Prompt:
        """Render a prompt as one user message, or a conversation without the oldest messages beyond `max_tokens`."""
        if isinstance(source, Prompt):
            return self._render_as_user_message(source)
        return self._render_conversation(source, max_tokens)

    def _add_system_messages(self, messages: Sequence[Message]) -> list[Message]:
        if self._system_messages and messages[0].is_instruction:
            raise ProbingError(
                "the conversation has a system message, and model.system_prompt is also set. Remove one of them."
            )
        return [*self._system_messages, *messages]

    def _get_format(self, tools_json: str) -> ChatFormat:
        has_tools = bool(tools_json)
        if has_tools not in self._formats:
            render = partial(self._apply_template, tools_json=tools_json)
            self._formats[has_tools] = ChatFormat(render, self._tokenizer.get_added_vocab())
        return self._formats[has_tools]

    def _apply_template(self, message_dicts: list[MessageDict], tools_json: str) -> str:
        kwargs = self._template_kwargs | ({"tools": json.loads(tools_json)} if tools_json else {})
        try:
            return self._tokenizer.apply_chat_template(
                message_dicts,
                chat_template=_FIXED_DATE_MACRO + self._tokenizer.get_chat_template(tools=kwargs.get("tools")),
                fixed_date=self._date_values,
                tokenize=False,
                add_generation_prompt=message_dicts[-1]["role"] != "assistant",
                **kwargs,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise ProbingError(f"the model's chat template cannot render these messages: {error}") from error

    def _render_chat(self, conversation: Conversation) -> str:
        if conversation.version > 1:
            return self.render_messages(conversation.messages, conversation.tools_json)
        message_dicts = [
            {"role": message.role, "content": message.content, **json.loads(message.extra_json)}
            for message in self._add_system_messages(conversation.messages)
        ]
        return self._apply_template(message_dicts, "")

    @cached_property
    def _placeholder_chat(self) -> str:
        return self.render_messages([Message("user", CONTENT_PLACEHOLDER)])

    def _render_as_user_message(self, prompt: Prompt) -> Prompt:
        message = Message("user", prompt.string)
        chat = self.render_messages([message])
        message_span = locate_content(message, chat, self._placeholder_chat)
        if message_span is None:
            raise ProbingError("the model's chat template omits the user message. Set model.chat_template=false.")
        field_spans, text_spans = (
            tuple(_map_span_to_chat(span, message_span) for span in spans)
            for spans in (prompt.spans, prompt.text_spans)
        )
        return Prompt(chat, field_spans, text_spans, (message_span,))

    def _render_conversation(self, conversation: Conversation, max_tokens: int) -> Prompt:
        truncated = self._truncate_conversation(conversation, max_tokens)
        messages, chat = truncated.messages, self._render_chat(truncated)
        if all(message.is_instruction for message in messages):
            raise ProbingError("the conversation has only system messages. Add a user message or delete the row.")
        message_spans = self._locate_messages(truncated, chat)
        rendered_indices = {span.message_index for span in message_spans}
        for index, message in enumerate(messages):
            if index in rendered_indices:
                continue
            is_plain = message.role in ("system", "user", "assistant") and message.extra_json == "{}"
            if is_plain and has_answer_text(message):
                raise ProbingError(
                    f"the model's chat template omits a message with role {message.role!r}. Remove that message."
                )
        text_spans = tuple(span for span in message_spans if not messages[span.message_index].is_instruction)
        if not text_spans:
            raise ProbingError("the model's chat template renders no text of this conversation. Delete the row.")
        # Tool calls contain the template's special tokens, which must be neither escaped nor truncated.
        field_spans = tuple(span for span in message_spans if span.field != "tool_calls")
        if truncated.version > 1:  # An empty span per message lets a position identify the last message of a role.
            message_spans += [Span(message.role, 0, 0, message_index=index) for index, message in enumerate(messages)]
        return Prompt(chat, field_spans, text_spans, tuple(message_spans), truncated != conversation)

    def _locate_messages(self, conversation: Conversation, chat: str) -> list[Span]:
        if conversation.version > 1:
            render = partial(self.render_messages, tools_json=conversation.tools_json)
            return locate_messages(conversation.messages, chat, render, self._get_format(conversation.tools_json))
        spans = []
        for index, message in enumerate(conversation.messages):
            placeholder_conversation = conversation.with_message(index, message._replace(content=CONTENT_PLACEHOLDER))
            if span := locate_content(message, chat, self._render_chat(placeholder_conversation)):
                spans.append(span._replace(message_index=index))
        return spans

    def _truncate_conversation(self, conversation: Conversation, max_tokens: int) -> Conversation:
        """Return the longest truncation of `conversation` within `max_tokens`, or the shortest if none is."""

        def is_within_limit(candidate: Conversation) -> bool:
            chat = self._render_chat(candidate)
            return len(self._tokenizer(chat, add_special_tokens=False, verbose=False).input_ids) <= max_tokens

        if is_within_limit(conversation):
            return conversation
        candidates = list(conversation.iter_truncations())
        return candidates[bisect_left(candidates, True, hi=len(candidates) - 1, key=is_within_limit)]


def render_user_messages(tokenizer: "PreTrainedTokenizerBase", texts: Sequence[str], date: str) -> list[str]:
    """Render each of `texts` as a conversation that consists of one user message."""
    renderer = ChatRenderer(tokenizer, date)
    return [renderer.render_messages([Message("user", text)]) for text in texts]


def _map_span_to_chat(span: Span, message_span: Span) -> Span:
    """Convert a field's `span` in a prompt to its span in the chat, where the prompt is rendered at `message_span`."""
    segments = tuple(
        (content_offset - span.start, chat_offset, length)
        for content_offset, chat_offset, length in message_span.segments
    )
    return Span(
        span.field, message_span.to_prompt_offset(span.start), message_span.to_prompt_offset(span.end), segments
    )


class ChatDetector:
    """A test that distinguishes a rendered chat from a text that contains a special token, such as HTML's </s>."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", date: str) -> None:
        self._bos_token = tokenizer.bos_token or ""
        special_tokens = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        standard_tokens = {getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "unk", "pad", "sep", "mask")}
        self._chat_tokens = tuple(special_tokens - standard_tokens)
        self._message_delimiters: set[str] = set()  # The text that the template puts before and after a user message.
        with suppress(ProbingError):  # A base model has no chat template.
            (placeholder_chat,) = render_user_messages(tokenizer, [CONTENT_PLACEHOLDER], date)
            prefix, _, suffix = placeholder_chat.partition(CONTENT_PLACEHOLDER)
            last_special_offset = max(map(prefix.rfind, special_tokens), default=0)
            delimiters = {prefix[max(last_special_offset, 0) :].strip(), suffix.strip()}
            self._message_delimiters = delimiters - {"", *standard_tokens}

    def is_chat(self, text: str) -> bool:
        """Return True if `text` starts with a chat-specific special token or contains a message delimiter."""
        starts_with_chat_token = text.removeprefix(self._bos_token).lstrip().startswith(self._chat_tokens)
        return starts_with_chat_token or any(delimiter in text for delimiter in self._message_delimiters)
