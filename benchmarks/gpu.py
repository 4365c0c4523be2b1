"""Qwen1.5-14B's architecture on a GPU, with random weights and synthetic activations, so no model is downloaded."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import probing
from benchmarks import causal, extraction
from benchmarks.fitting import make_synthetic_activations
from benchmarks.random_checkpoint import build_model, train_tokenizer
from benchmarks.timing import load_preset, print_header, print_row, time_call, time_interleaved
from probing.models.hooks import HookPoint
from probing.models.weight_hash import get_weights_info
from probing.models.wrapper import ModelWrapper

# The row limit, the tokenizer's vocabulary size and the baselines' candidate batch sizes. Each vocabulary splits its
# dataset into about as many tokens as SmolLM2's does.
_DATASETS = {
    "cities": (None, 1000, (64, 128, 256)),
    "stsa": (1000, 10_000, (64, 128)),
    "imdb": (200, 10_000, (4, 8)),
}


def _count_synchronizations(function: Callable[[], object]) -> int:
    """Return the number of times that the host waits for the device during `function`."""
    with warnings.catch_warnings(record=True) as recorded_warnings:
        torch.cuda.set_sync_debug_mode("warn")
        recorded_warnings.clear()
        warnings.simplefilter("always")
        function()
    torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in recorded_warnings)


def _time_word_labels(model: Any, tokenizer: Any) -> None:
    """Time `probing.probe` with one label per word, from extraction to findings."""
    examples = load_preset("cities")[0]
    sentences = [text.split() for text in examples.texts]
    labels = [[len(word) % 17 for word in sentence] for sentence in sentences]
    total_seconds, result = time_call(partial(probing.probe, model, sentences, labels, tokenizer=tokenizer))
    print_header("One label per word of Cities", "Words", "Classes", "Extraction (s)", "Fit (s)", "Total (s)")
    dataset_info, timings = result.summary["dataset"], result.summary["seconds"]
    print_row(dataset_info["rows"], len(dataset_info["classes"]), timings["extract"], timings["fit"], total_seconds)


def _measure_sustained_throughput() -> float:
    """Return the FLOP/s of the MLP's matrix product over about three seconds, in which the power limit takes effect."""
    inputs, weight = (torch.randn(row_count, 5120, device="cuda").bfloat16() for row_count in (8192, 13696))

    def multiply_repeatedly(count: int) -> None:
        for _ in range(count):
            inputs @ weight.T

    multiply_repeatedly(10)
    return 1600 * 2 * len(inputs) * weight.numel() / time_call(partial(multiply_repeatedly, 1600))[0]


def time_extraction(model: Any, repeat_count: int) -> None:
    peak_throughput = _measure_sustained_throughput()
    columns = "Dataset", "Tokens", "Uncached (s)", "KV cache (s)", "Faster one, fused (s)", "probing (s)", "Speedup"
    title = f"Extraction in bf16, {torch.cuda.get_device_name()}, {peak_throughput / 1e12:.0f} TFLOP/s sustained"
    print_header(title, *columns, "Speedup over fused", "Fraction of sustained throughput")
    for name, (limit, vocabulary_size, batch_sizes) in _DATASETS.items():
        tokenizer, prompts = train_tokenizer(load_preset(name)[1], vocabulary_size), load_preset(name, limit)[1]
        probing.extract(model, prompts[:8], tokenizer=tokenizer)
        # The tolerance allows for bf16 rounding error accumulated over 40 random layers.
        seconds, *baseline_seconds, fused_seconds = extraction.compare_extraction(
            model, tokenizer, prompts, batch_sizes, repeat_count, tolerance=0.1, includes_fused=True
        )
        utilization = extraction.count_required_flops(model, tokenizer, prompts) / seconds / peak_throughput
        token_count, speedups = sum(map(len, tokenizer(prompts)["input_ids"])), (min(baseline_seconds), fused_seconds)
        cells = token_count, *[*baseline_seconds, ""][:2], fused_seconds, seconds
        print_row(name, *cells, *(other / seconds for other in speedups), f"{utilization:.0%}")


def time_fingerprint(model: Any) -> None:
    seconds = [time_call(partial(get_weights_info, ModelWrapper(model)))[0] for _ in range(2)]
    print("\nFingerprint of the loaded model: {:.2f} s at the first call, and {:.2f} s at the next".format(*seconds))


def _print_synchronization_counts(model: Any) -> None:
    wrapper, input_ids = ModelWrapper(model), torch.ones(1, 32, dtype=torch.long, device="cuda")
    counts = []
    for block_count in (1, 40):
        hook_points = list(map(HookPoint, wrapper.blocks[:block_count]))
        forward = partial(wrapper.run_with_hooks, hook_points, lambda hidden: hidden[:1], input_ids=input_ids)
        counts.append(_count_synchronizations(forward))
    print("\nHost-device synchronizations in a forward pass through 1 block, and through 40:", *counts)


def _time_fitting(repeat_count: int) -> None:
    activations, labels = make_synthetic_activations(40, 6920, 5120, "cuda")
    activations = activations.bfloat16()
    print_header("Fitting 40 layers x 6,920 rows x 5,120", "Protocol", "Fit (s)", "With the analysis (s)", "Converged")
    for protocol in ("standard", "paper"):
        ((seconds, result),) = time_interleaved(
            repeat_count, partial(probing.fit_probes, activations, labels, protocol=protocol)
        )
        print_row(protocol, result.summary["seconds"]["fit"], seconds, result.layers.converged.all())


@torch.no_grad()
def run_benchmark(repeat_count: int) -> None:
    model, tokenizer = build_model(), train_tokenizer(load_preset("cities")[1], 1000)
    time_extraction(model, repeat_count)
    time_fingerprint(model)
    _print_synchronization_counts(model)
    causal.print_comparison_header()
    # The tolerance is for bf16 logits after 40 random layers.
    causal.compare_interventions(model, tokenizer, "cities", repeat_count, tolerance=2.0)
    _time_word_labels(model, tokenizer)
    del model
    _time_fitting(repeat_count)
