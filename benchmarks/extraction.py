"""`probing.extract` against length-sorted batches, with and without a KV cache, on a model that is already loaded."""

import statistics
from functools import partial
from typing import Any

import torch
import transformers

import probing
from benchmarks import baseline
from benchmarks.timing import PYTHIA, SMOLLM, load_preset, print_header, print_row, time_call, time_interleaved
from probing.models.execution.fusion import FusedModules
from probing.runtime import matmul

# Large datasets are sampled. A sample shares fewer prefixes than the full dataset, which favors the baseline.
ROW_LIMITS = {
    "cities": None,
    "commonclaim": 400,
    "counterfact": 400,
    "stsa": 160,
    "imdb": 40,
    "sarcasm": 160,
    "strategyqa": 120,
    "coinflip": 120,
}


def run_baseline(
    base_model: Any, tokenizer: Any, prompts: list[str], batch_size: int, reuse_prefix: bool
) -> torch.Tensor:
    with baseline.use_matching_kernel(base_model):
        return baseline.extract_activations(base_model, tokenizer, prompts, batch_size, reuse_prefix)


def find_fastest_batch_size(
    base_model: Any, tokenizer: Any, prompts: list[str], batch_sizes: tuple[int, ...], reuse_prefix: bool
) -> int:
    def time_baseline(batch_size: int) -> float:
        return time_call(partial(run_baseline, base_model, tokenizer, prompts, batch_size, reuse_prefix))[0]

    return min(batch_sizes, key=time_baseline)


def compare_extraction(
    model: Any,
    tokenizer: Any,
    prompts: list[str],
    batch_sizes: tuple[int, ...],
    repeat_count: int,
    tolerance: float,
    includes_fused: bool = False,
) -> list[float]:
    """Return the seconds of `probing`, of the uncached baseline and, if the prompts share a prefix, of the cached one.

    With `includes_fused`, the last baseline is timed once more with the fused modules of `probing`.
    Exit if the relative error between the activations of `probing` and of a baseline reaches `tolerance` in any layer.
    """
    base_model, tuning_prompts = model.base_model, prompts[:: 1 + len(prompts) // 500]
    calls = [partial(probing.extract, model, prompts, tokenizer=tokenizer)]
    for reuse_prefix in (False, True) if baseline.count_prefix_tokens(tokenizer(prompts)["input_ids"]) else (False,):
        batch_size = find_fastest_batch_size(base_model, tokenizer, tuning_prompts, batch_sizes, reuse_prefix)
        calls.append(partial(run_baseline, base_model, tokenizer, prompts, batch_size, reuse_prefix))
    if includes_fused:
        calls.append(FusedModules(base_model.layers).replace_modules()(calls[-1]))
    seconds, (activations, *references) = zip(*time_interleaved(repeat_count, *calls))
    error = max(
        (actual.float() - expected.float()).norm() / expected.float().norm()
        for reference in references
        for actual, expected in zip(activations, reference)
    )
    if not error < tolerance:
        raise SystemExit(f"The baseline's activations differ from probing's by {error:.1e} (tolerance={tolerance}).")
    return list(seconds)


def count_required_flops(model: Any, tokenizer: Any, prompts: list[str]) -> int:
    """Return the FLOPs of the blocks' matrix products, including attention, counting each distinct prefix once."""
    prefixes = {tuple(ids[: index + 1]) for ids in tokenizer(prompts)["input_ids"] for index in range(len(ids))}
    blocks = model.base_model.layers
    linear_flops = 2 * len(prefixes) * sum(weight.numel() for weight in blocks.parameters() if weight.ndim == 2)
    return linear_flops + 4 * model.config.hidden_size * len(blocks) * sum(map(len, prefixes))


def measure_peak_throughput() -> float:
    """Return the FLOP/s of a large matrix product with the fastest available kernel."""
    size = 2048
    left, right = torch.randn(2, size, size)
    kernels = [torch.mm, *[matmul.apply_onednn_linear] * matmul.supports_onednn(left)]
    timings = time_interleaved(15, *(partial(kernel, left, right) for kernel in kernels))
    return 2 * size**3 / min(seconds for seconds, _ in timings)


def run_benchmark(repeat_count: int) -> None:
    # Pythia's attention scores are so large that two ordinary float32 forward passes differ by 1e-4.
    for model_name, tolerance in ((SMOLLM, 1e-4), (PYTHIA, 1e-3)):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
        probing.extract(model, ["warm up"], tokenizer=tokenizer)
        columns = "Uncached (s)", "KV cache (s)", "probing (s)", "Speedup", "Fraction of peak throughput"
        print_header(f"Extraction, {model_name}", "Dataset", "Rows", *columns)
        speedups, peak_throughputs = [], [measure_peak_throughput()]
        for dataset_name, limit in ROW_LIMITS.items():
            prompts = load_preset(dataset_name, limit)[1]
            batch_sizes = (1, 2, 4) if dataset_name == "imdb" else (16, 32, 64)
            probing_seconds, *baseline_seconds = compare_extraction(
                model, tokenizer, prompts, batch_sizes, repeat_count, tolerance
            )
            speedups.append(min(baseline_seconds) / probing_seconds)
            peak_throughputs.append(measure_peak_throughput())
            throughput = count_required_flops(model, tokenizer, prompts) / probing_seconds
            utilization = throughput / statistics.mean(peak_throughputs[-2:])
            baseline_cells = [*baseline_seconds, ""][:2]
            print_row(dataset_name, len(prompts), *baseline_cells, probing_seconds, speedups[-1], f"{utilization:.0%}")
        print_row("geometric mean", "", "", "", "", statistics.geometric_mean(speedups), "")
        print(f"\nPeak throughput: {statistics.median(peak_throughputs) / 1e9:.0f} GFLOP/s")
