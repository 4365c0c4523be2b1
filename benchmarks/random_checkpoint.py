"""Qwen1.5-14B's architecture with random weights, so that the GPU benchmarks download no model."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

MODEL_NAME = "Qwen/Qwen1.5-14B"
_SIZES = {"hidden_size": 5120, "intermediate_size": 13696, "num_attention_heads": 40, "num_key_value_heads": 40}
_COMMIT = "0" * 40


def build_model() -> Any:
    """Return the model in bf16 on the GPU."""
    torch.manual_seed(0)
    config = transformers.Qwen2Config(num_hidden_layers=40, vocab_size=152064, **_SIZES)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def train_tokenizer(prompts: list[str], vocabulary_size: int) -> Any:
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(prompts, vocabulary_size, show_progress=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer)


def save_to_hub_cache(model: Any, tokenizer: Any, hub_cache: Path) -> Path:
    """Save the checkpoint in 4 GB shards, where `HF_HUB_CACHE=hub_cache` finds it as `MODEL_NAME`."""
    repository = hub_cache / f"models--{MODEL_NAME.replace('/', '--')}"
    snapshot = repository / "snapshots" / _COMMIT
    model.save_pretrained(snapshot, max_shard_size="4GB")
    tokenizer.save_pretrained(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(_COMMIT)
    return snapshot
