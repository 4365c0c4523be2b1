"""The tokenizer hash and the config entries, which with the weight hash make up a model's fingerprint."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import batched

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from probing.models.wrapper import get_context_length, get_text_config
from probing.runtime.files import hash_bytes, hash_json

# Matches config keys that concern only training, generation or metadata, and do not affect activations.
_IGNORED_CONFIG_KEY = re.compile(
    r"^_|^output_|^summary_|drop|token_id$|initializer|init_std|label|classifier|loss|cache|dtype|quantization|"
    r"architectures|auto_map|version|return_dict|problem_type|task|tie_word|checkpointing|is_encoder_decoder"
)
_EDGE_CASE_TEXT = "  Héllo, WORLD's \ufb01ne 12345.6\t\r\n\n 北京 नमस्ते 🙂 e\u0301  "
_tokenizer_hash_cache: dict[tuple[str, bool], str] = {}


def find_changed_entry(stored_entries: Mapping[str, str], current_entries: Mapping[str, str]) -> str | None:
    """Return the first key that two results of `get_config_entries` both contain with different values."""
    return next((key for key, value in stored_entries.items() if current_entries.get(key, value) != value), None)


def get_config_entries(config: PreTrainedConfig) -> dict[str, str]:
    """Return the config entries that affect activations, as a mapping from dotted keys to JSON values."""

    def flatten_entries(entries: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
        for key, value in entries.items():
            if _IGNORED_CONFIG_KEY.search(str(key)):
                continue
            if isinstance(value, Mapping):
                yield from flatten_entries(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", json.dumps(float(value) if type(value) is int else value, default=str)

    # In RoBERTa-style models, `pad_token_id` shifts every position ID. The context length captures that shift.
    implicit_entries = {"is_causal": True, "context_length": get_context_length(config)}
    return dict(sorted(flatten_entries({**implicit_entries, **get_text_config(config).to_dict()})))


def hash_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash the tokenizer's output on texts that contain every token of its vocabulary.

    Unlike a hash of the tokenizer's files, this hash is stable under `save_pretrained` and library upgrades.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return _hash_tokenizer_outputs(tokenizer)
    cache_key = hash_bytes(backend.to_str().encode()), tokenizer.split_special_tokens  # much faster to compute
    if cache_key not in _tokenizer_hash_cache:
        _tokenizer_hash_cache[cache_key] = _hash_tokenizer_outputs(tokenizer)
    return _tokenizer_hash_cache[cache_key]


def _hash_tokenizer_outputs(tokenizer: PreTrainedTokenizerBase) -> str:
    id_chunks = [list(ids) for ids in batched(sorted(tokenizer.get_vocab().values()), 1024)]
    texts = tokenizer.batch_decode(id_chunks, clean_up_tokenization_spaces=False)
    input_ids = tokenizer([_EDGE_CASE_TEXT, *texts], return_attention_mask=False, verbose=False)["input_ids"]
    return hash_json([texts, input_ids])
