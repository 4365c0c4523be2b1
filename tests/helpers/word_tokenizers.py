"""Real tokenizers, and Hypothesis strategies for the words that they tokenize."""

from functools import cache

import pytest
import transformers
from hypothesis import strategies as st

_TOKENIZER_NAMES = {
    "BPE": "openai-community/gpt2",
    "BPE with trimmed offsets": "FacebookAI/roberta-base",
    "WordPiece": "google-bert/bert-base-cased",
    "SentencePiece": "google-t5/t5-small",
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}] {{ message.content | trim }}\n{% endfor %}[assistant]"
)

# An independent reference for the token indices that each pooling method selects.
REFERENCE_POOLING = {
    "first": lambda indices: indices[:1],
    "last": lambda indices: indices[-1:],
    "mean": lambda indices: indices,
}
WORDS = st.lists(st.text("abcXYZ09é北京🙂,'-", min_size=1, max_size=7), min_size=1, max_size=8)


@pytest.fixture(scope="module", params=_TOKENIZER_NAMES.values(), ids=_TOKENIZER_NAMES)
def tokenizer(request, download_model):
    return _load_tokenizer(download_model(request.param))


@cache
def _load_tokenizer(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = _CHAT_TEMPLATE
    return tokenizer
