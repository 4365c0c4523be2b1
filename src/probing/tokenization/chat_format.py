"""The form of messages that a chat template expects, which is determined by rendering sample conversations."""

import json
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from itertools import pairwise
from typing import Any

from probing.data.parsing.messages import REASONING_KEYS, Message, get_function
from probing.runtime.errors import ProbingError

type MessageDict = dict[str, Any]

CONTENT_PLACEHOLDER = "\ue000\uf7a1\ue000"  # Private-use characters that are rendered instead of a message's content.
_SAMPLE_FUNCTION_NAME = "sample_function"


class ChatFormat:
    """A converter from `Message` to the dictionaries that one chat template can render."""

    def __init__(self, render: Callable[[list[MessageDict]], str], added_tokens: Iterable[str]) -> None:
        self._render, self._added_tokens = render, tuple(added_tokens)
        self._get_content_types = cache(self._detect_content_types)
        self.get_kept_whitespace = cache(self._detect_kept_whitespace)

    def convert_message(self, message: Message) -> MessageDict:
        """Return `message` with the content type, reasoning keys and argument type that the template reads."""
        fields = json.loads(message.extra_json)
        content = self._convert_content(message.role, message.content, message.part_offsets)
        if calls := fields.get("tool_calls"):
            if message.has_null_content and not message.content and self._accepts_null_content:
                content = None
            for function in map(get_function, calls):
                if isinstance(function.get("arguments"), dict) and self._requires_string_arguments:
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if message.reasoning:  # Each template reads one of these keys.
            fields |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        return {"role": message.role, "content": content, **fields}

    @cached_property
    def tool_call_terminator(self) -> str:
        """The text that ends a message with tool calls, such as `<|im_end|>`, or "" if there is none."""
        arguments = "{}" if self._requires_string_arguments else {}
        call_chat = self._render_call(arguments, has_null_content=self._accepts_null_content).rstrip()
        text_chat = self._render_sample("assistant", self._convert_content("assistant", CONTENT_PLACEHOLDER))
        text_terminator = text_chat.partition(CONTENT_PLACEHOLDER)[2].strip()
        if text_terminator and call_chat.endswith(text_terminator):
            # The end of the chat may have further tokens, such as EOS, that other messages lack.
            return max(filter(text_terminator.startswith, self._added_tokens), key=len, default=text_terminator)
        return max(filter(call_chat.endswith, self._added_tokens), key=len, default=text_terminator)

    def _convert_content(self, role: str, text: str, part_offsets: tuple[int, ...] = ()) -> Any:
        accepts_string, accepts_parts = self._get_content_types(role)
        if not accepts_parts or (accepts_string and not part_offsets):
            return text
        return [{"type": "text", "text": text[start:end]} for start, end in pairwise((0, *part_offsets, len(text)))]

    def _detect_content_types(self, role: str) -> tuple[bool, bool]:
        """Return whether the template renders a string, and a list of parts, as the content for `role`."""
        string_chat = self._render_sample(role, CONTENT_PLACEHOLDER)
        parts_chat = self._render_sample(role, [{"type": "text", "text": CONTENT_PLACEHOLDER}])
        if CONTENT_PLACEHOLDER in string_chat:
            return True, parts_chat == string_chat
        if CONTENT_PLACEHOLDER in parts_chat:
            return False, True
        return (True, False) if role == "user" else self._get_content_types("user")

    def _detect_kept_whitespace(self, role: str) -> tuple[bool, bool]:
        """Return whether the template keeps the leading, and the trailing, whitespace of the content for `role`."""
        chat = self._render_sample(role, self._convert_content(role, f"\t {CONTENT_PLACEHOLDER} \t"))
        return f"\t {CONTENT_PLACEHOLDER}" in chat, f"{CONTENT_PLACEHOLDER} \t" in chat

    @cached_property
    def _requires_string_arguments(self) -> bool:
        def can_render(arguments: object) -> bool:
            return any(_SAMPLE_FUNCTION_NAME in self._render_call(arguments, is_null) for is_null in (False, True))

        return not can_render({"key": "value"}) and can_render('{"key": "value"}')

    @cached_property
    def _accepts_null_content(self) -> bool:
        """Whether the template renders a tool call whose content is None, without printing "None"."""
        arguments = "{}" if self._requires_string_arguments else {}
        null_chat, empty_chat = (self._render_call(arguments, is_null) for is_null in (True, False))
        return _SAMPLE_FUNCTION_NAME in null_chat and null_chat.count("None") <= empty_chat.count("None")

    def _render_call(self, arguments: object, has_null_content: bool) -> str:
        # Mistral's templates require an ID of 9 characters.
        call = {"id": "a" * 9, "type": "function", "function": {"name": _SAMPLE_FUNCTION_NAME, "arguments": arguments}}
        content = None if has_null_content else self._convert_content("assistant", "")
        return self._render_sample("assistant", content, tool_calls=[call])

    def _render_sample(self, role: str, content: object, **fields: object) -> str:
        """Render a minimal conversation with one such message. Return "" if the template raises an error."""
        messages: list[MessageDict] = [{"role": role, "content": content, **fields}]
        if role != "user":
            user_message = {"role": "user", "content": self._convert_content("user", "Hello")}
            messages.insert(int(role in ("system", "developer")), user_message)
        try:
            return self._render(messages)
        except ProbingError:
            return ""
