"""Extraction of Cities with a hybrid model, which cannot run a prefix tree and reuses the cached common prefix."""

import torch
import transformers

from benchmarks.extraction import compare_extraction
from benchmarks.timing import SMOLLM, load_preset, print_header, print_row


def run_benchmark(repeat_count: int) -> None:
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(SMOLLM), load_preset("cities")[1]
    config = transformers.Lfm2Config(
        vocab_size=len(tokenizer),
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=9,
        num_attention_heads=12,
        num_key_value_heads=4,
        layer_types=["conv", "conv", "full_attention"] * 3,
    )
    torch.manual_seed(0)
    model = transformers.Lfm2ForCausalLM(config).eval()
    seconds = compare_extraction(model, tokenizer, prompts, (16, 32, 64), repeat_count, tolerance=1e-4)
    print_header("Extraction, a random LFM2 on Cities", "probing (s)", "Uncached (s)", "KV cache (s)", "Speedup")
    print_row(*seconds, min(seconds[1:]) / seconds[0])
