"""Escaping of the control characters in user-supplied text, which a terminal would execute as commands."""

# The C0 and C1 control characters and DEL, except tab and line feed.
_ESCAPES = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def escape_control_characters(text: str) -> str:
    r"""Replace each control character in `text` with its Python escape, such as `\x1b`. CRLF becomes a line feed."""
    return text.replace("\r\n", "\n").translate(_ESCAPES)
