"""Loading of a tokenizer and its chat template, from a repository or a multimodal processor."""

import copy
import json
from collections.abc import Sequence
from functools import lru_cache

import transformers
from transformers import PreTrainedTokenizerBase

from probing.models.loading.repository import Repository
from probing.runtime.errors import ProbingError

# `AutoTokenizer` treats a failed request for one of these files as a missing file, and loads a different tokenizer.
_OPTIONAL_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(
    repositories: Sequence[Repository], is_multimodal: bool, trust_remote_code: bool
) -> PreTrainedTokenizerBase:
    """Load the tokenizer of the first of `repositories`.

    If it has no chat template, it gets the first one that a processor saved in `repositories` as chat_template.json.
    The Hub is queried for that file only if `is_multimodal`.
    """
    load = _load_pinned_tokenizer if repositories[0].is_pinned else _load_from_repository
    tokenizer = load(repositories[0], trust_remote_code)
    if tokenizer.chat_template:
        return tokenizer
    for repository in repositories:
        if (repository.is_local or is_multimodal) and (path := repository.find_optional_file("chat_template.json")):
            return _copy_with_chat_template(tokenizer, json.loads(path.read_text("utf-8"))["chat_template"])
    return tokenizer


def unwrap_processor(tokenizer: object) -> PreTrainedTokenizerBase:
    """Return the tokenizer of a processor, with the processor's chat template. A tokenizer is returned unchanged."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    inner_tokenizer = getattr(tokenizer, "tokenizer", None)
    if not isinstance(inner_tokenizer, PreTrainedTokenizerBase):
        raise ProbingError(
            f"tokenizer must be a transformers tokenizer or a processor that has one, got {type(tokenizer).__name__}."
        )
    chat_template = getattr(tokenizer, "chat_template", None)
    return _copy_with_chat_template(inner_tokenizer, chat_template) if chat_template else inner_tokenizer


def _copy_with_chat_template(tokenizer: PreTrainedTokenizerBase, chat_template: str) -> PreTrainedTokenizerBase:
    """Return a shallow copy, because `tokenizer` may be cached or belong to the caller."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = chat_template
    return tokenizer


def _load_from_repository(repository: Repository, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    for filename in _OPTIONAL_FILES:
        repository.find_optional_file(filename)
    return transformers.AutoTokenizer.from_pretrained(
        repository.name, revision=repository.requested_revision, trust_remote_code=trust_remote_code
    )


_load_pinned_tokenizer = lru_cache(maxsize=1)(_load_from_repository)
