"""The causal curve's forward passes against forward hooks, with the same interventions and matrix kernel."""

import inspect
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
import transformers
from more_itertools import chunked
from torch import Tensor

from benchmarks.timing import (
    SMOLLM,
    build_preset_config,
    load_preset,
    print_header,
    print_row,
    run_command,
    time_interleaved,
)
from probing.config.presets import build_config_from_options
from probing.extraction.execution.kernels import FastKernels
from probing.interventions.batched_patching import AdditiveIntervention
from probing.interventions.module import InterventionModule
from probing.models.loading.loader import ModelLoader
from probing.runtime.trainer import create_trainer

_ROW_COUNT = 40
# Uncached hooks are timed on a random sample with as many interventions as this many rows have, then extrapolated.
_SAMPLED_ROW_COUNT = 2

Interventions = Sequence[AdditiveIntervention]
KeysAndValues = list[tuple[Tensor, Tensor]]  # One pair of [batch, heads, tokens, head_dim] tensors per layer.


@contextmanager
def _register_hooks(model: Any, interventions: Interventions, deltas: Tensor, cached_length: int) -> Iterator[None]:
    """Add `deltas[i]` to batch row i as `interventions[i]` specifies. The rows omit `cached_length` leading tokens."""

    def add_deltas(rows: list[int], module: Any, inputs: Any, output: Tensor) -> None:
        output[rows, [interventions[row].token_index - cached_length for row in rows]] += deltas[rows]

    with ExitStack() as stack:
        for layer in {intervention.layer for intervention in interventions}:
            rows = [row for row, intervention in enumerate(interventions) if intervention.layer == layer]
            stack.enter_context(model.model.layers[layer].register_forward_hook(partial(add_deltas, rows)))
        yield


def _iter_batches(
    interventions: Interventions, key: Callable[[AdditiveIntervention], Any], batch_size: int
) -> Iterator[list[int]]:
    """Yield batches of indices of interventions with an equal `key`, so that no batch needs padding."""
    sorted_indices = sorted(range(len(interventions)), key=lambda index: key(interventions[index]))
    for _, group in groupby(sorted_indices, lambda index: key(interventions[index])):
        yield from chunked(group, batch_size)


def run_uncached_hooks(
    model: Any, interventions: Interventions, deltas: Tensor, head_weight: Tensor, batch_size: int
) -> Tensor:
    """Return the next-token logits [interventions, outputs], running the whole prompt for each intervention."""
    logits = torch.empty(len(interventions), len(head_weight), device=model.device)
    for indices in _iter_batches(interventions, lambda intervention: len(intervention.ids), batch_size):
        batch = [interventions[index] for index in indices]
        with _register_hooks(model, batch, deltas[indices], cached_length=0):
            input_ids = torch.tensor([intervention.ids for intervention in batch], device=model.device)
            logits[indices] = (model.model(input_ids, use_cache=False).last_hidden_state[:, -1] @ head_weight.T).float()
    return logits


def run_cached_hooks(
    model: Any, interventions: Interventions, deltas: Tensor, head_weight: Tensor, batch_size: int
) -> Tensor:
    """Return the next-token logits [interventions, outputs], reusing the KV cache.

    Each prompt runs once without intervention, from the cache of the common prefix. Each intervention then runs only
    the tokens from its own token onward.
    """
    cache_keyword = "cache" if "cache" in inspect.signature(model.model.forward).parameters else "past_key_values"

    def run_from_cache(states: KeysAndValues, rows: list[int], cached_length: int, prompts: list[Sequence[int]]) -> Any:
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(states):
            prefixes = [tensor[:, :, :cached_length] for tensor in pair]
            is_single_row = len(set(rows)) == 1  # A single row is expanded, which avoids a copy per batch row.
            keys, values = (
                prefix[rows[:1]].expand(len(rows), -1, -1, -1) if is_single_row else prefix[rows] for prefix in prefixes
            )
            cache.update(keys[:, :, :0], values[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        input_ids = torch.tensor([prompt[cached_length:] for prompt in prompts], device=model.device)
        return model.model(input_ids, **{cache_keyword: cache})

    def get_states(output: Any) -> KeysAndValues:
        return [(layer.keys, layer.values) for layer in output.past_key_values.layers]

    prompts = sorted({tuple(intervention.ids) for intervention in interventions})
    prefix_length = next(index for index, (first, last) in enumerate(zip(prompts[0], prompts[-1])) if first != last)
    prefix_states = get_states(model.model(torch.tensor([prompts[0][:prefix_length]], device=model.device)))
    logits = torch.empty(len(interventions), len(head_weight), device=model.device)
    for length, group in groupby(sorted(prompts, key=len), len):
        prompt_rows = {prompt: row for row, prompt in enumerate(group)}
        states = get_states(run_from_cache(prefix_states, [0] * len(prompt_rows), prefix_length, list(prompt_rows)))
        group_indices = [index for index, intervention in enumerate(interventions) if len(intervention.ids) == length]
        group_interventions = [interventions[index] for index in group_indices]
        for local_indices in _iter_batches(
            group_interventions, lambda intervention: intervention.token_index, batch_size
        ):
            indices = [group_indices[index] for index in local_indices]
            batch = [interventions[index] for index in indices]
            cached_length, batch_ids = batch[0].token_index, [intervention.ids for intervention in batch]
            with _register_hooks(model, batch, deltas[indices], cached_length):
                rows = [prompt_rows[tuple(ids)] for ids in batch_ids]
                output = run_from_cache(states, rows, cached_length, batch_ids)
            logits[indices] = (output.last_hidden_state[:, -1] @ head_weight.T).float()
    return logits


def run_probing(loader: ModelLoader, interventions: Interventions, deltas: Tensor, answer_ids: list[int]) -> Tensor:
    """Return the logits [interventions, outputs] of `InterventionModule`, which first runs its equivalence checks."""
    module = InterventionModule(loader, interventions, deltas.__getitem__, answer_ids, None)
    with create_trainer(loader.device) as trainer:
        trainer.predict(module, return_predictions=False)
    return module.logits


def compare_interventions(model: Any, tokenizer: Any, dataset_name: str, repeat_count: int, tolerance: float) -> None:
    """Time `probing` and both baselines, check that their logits agree within `tolerance`, and print a table row."""
    question = build_preset_config(dataset=dataset_name).dataset.question
    examples = load_preset(dataset_name, _ROW_COUNT)[0]
    interventions, layers = [], range(model.config.num_hidden_layers)
    for text in examples.texts:
        encoded = tokenizer(question.format(text=text))
        last_text_token = encoded.char_to_token(question.index("{text}") + len(text) - 1)
        for token in (last_text_token, len(encoded.input_ids) - 1):
            # Each layer has two interventions: along a direction, and orthogonal to it.
            interventions += [
                AdditiveIntervention(encoded.input_ids, token, layer) for layer in layers for _ in range(2)
            ]
    deltas, answer_ids = torch.randn(len(interventions), model.config.hidden_size), [300, 301]
    device_deltas, head_weight = deltas.to(model.device, model.dtype), model.lm_head.weight[answer_ids]
    sample_size = len(interventions) * _SAMPLED_ROW_COUNT // _ROW_COUNT
    sample_indices = torch.randperm(len(interventions), generator=torch.Generator().manual_seed(0))[:sample_size]
    sample = [interventions[index] for index in sample_indices]

    def run_baseline(function: Any, interventions: Interventions, deltas: Tensor, batch_size: int) -> Tensor:
        with torch.inference_mode(), FastKernels(None):
            return function(model, interventions, deltas, head_weight, batch_size).cpu()

    uncached_calls = [
        partial(run_baseline, run_uncached_hooks, sample, device_deltas[sample_indices], batch_size)
        for batch_size in (16, 64)
    ]
    cached_calls = [
        partial(run_baseline, run_cached_hooks, interventions, device_deltas, batch_size)
        for batch_size in (2 * len(layers), 8 * len(layers))
    ]
    loader = ModelLoader(build_config_from_options("", {}), model, tokenizer)
    (probing_seconds, expected), *baseline_timings = time_interleaved(
        repeat_count, partial(run_probing, loader, interventions, deltas, answer_ids), *uncached_calls, *cached_calls
    )
    for index, (_, logits) in enumerate(baseline_timings):
        error = (logits - (expected[sample_indices] if index < len(uncached_calls) else expected)).abs().max()
        if not error < tolerance:
            raise SystemExit(f"The baseline's logits differ from probing's by {error:.1e} (tolerance={tolerance}).")
    baseline_seconds = [seconds for seconds, _ in baseline_timings]
    uncached_seconds = min(baseline_seconds[: len(uncached_calls)]) * len(interventions) / len(sample)
    cached_seconds = min(baseline_seconds[len(uncached_calls) :])
    speedups = uncached_seconds / probing_seconds, cached_seconds / probing_seconds
    print_row(
        dataset_name, len(examples), len(interventions), uncached_seconds, cached_seconds, probing_seconds, *speedups
    )


def print_comparison_header() -> None:
    columns = "Hooks (s)", "KV cache (s)", "probing (s)", "Speedup over hooks", "Speedup over the KV cache"
    print_header("Forward passes of the causal curve", "Dataset", "Rows", "Interventions", *columns)


def run_benchmark(repeat_count: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    print_comparison_header()
    for dataset_name in ("geography", "stsa"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        compare_interventions(model, tokenizer, dataset_name, repeat_count, tolerance=1e-3)

    def run_job(causal: bool) -> None:
        with tempfile.TemporaryDirectory() as directory:
            overrides = f"cache_dir={directory}/cache", f"hydra.run.dir={directory}/run"
            run_command("train", f"causal={causal}", "trainer.accelerator=cpu", *overrides)

    (default_seconds, _), (causal_seconds, _) = time_interleaved(
        repeat_count, partial(run_job, False), partial(run_job, True)
    )
    print_header("The default run, with an empty cache", "causal=false (s)", "causal=true (s)", "Ratio")
    print_row(default_seconds, causal_seconds, causal_seconds / default_seconds)
