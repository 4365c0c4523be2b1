"""Tokenization of a part of a prompt, with the strings of special tokens as plain text."""

from tokenizers import AddedToken, Encoding, Tokenizer

_ANCHOR = "\ue000\uf7a2\ue000"  # Private-use characters that replace the special token before a segment.


class PlainTextEncoder:
    """An encoder for text that follows a special token, and whose own special tokens are plain text.

    SentencePiece tokenizers prepend a space to a string, so a segment that is tokenized alone gains a space. This
    encoder puts an added token, the anchor, before the segment. It uses a copy of the backend.
    """

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = Tokenizer.from_str(backend.to_str())
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        self._backend.encode_special_tokens = True

    def encode_segment(self, text: str) -> tuple[Encoding, int]:
        """Return the encoding of the anchor and `text`, and the shift that makes its offsets relative to `text`."""
        return self._backend.encode(_ANCHOR + text, add_special_tokens=False), -len(_ANCHOR)
