"""Timers, Markdown table output and the datasets that the benchmarks share."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from probing.config.presets import CONFIG_DIRECTORY, build_config
from probing.config.schema import Config
from probing.data.examples import LabelledExamples
from probing.data.loading import load_examples
from probing.data.preparation import prepare_data
from probing.data.prompts import render_prompts
from probing.data.splitting.splits import Split
from probing.pipeline.extraction import create_extractor

SMOLLM, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the wall time of `function` in seconds, including the CUDA work that it queues, and its result."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def time_interleaved(repeat_count: int, *functions: Callable[[], Any]) -> list[tuple[float, Any]]:
    """Return the median time in seconds and the last result of each function.

    The calls are interleaved, so that a temporary load on the machine affects all functions equally.
    """
    durations: list[list[float]] = [[] for _ in functions]
    results: list[Any] = [None] * len(functions)
    for _ in range(repeat_count):
        for index, function in enumerate(functions):
            results[index] = None  # Free the previous result before the next one is allocated.
            seconds, results[index] = time_call(function)
            durations[index].append(seconds)
    return list(zip(map(statistics.median, durations), results))


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(title: str, *column_names: str) -> None:
    print(f"\n{title}\n")
    print_row(*column_names)
    print_row(*["---"] * len(column_names))


def build_preset_config(limit: int | None = None, **presets: str) -> Config:
    """Build a config from one preset name per config group, such as dataset="cities". `limit` sets dataset.limit."""
    groups = {group: OmegaConf.load(CONFIG_DIRECTORY / group / f"{name}.yaml") for group, name in presets.items()}
    return build_config(groups, {"dataset": {"limit": limit}})


def load_preset(dataset_name: str, limit: int | None = None) -> tuple[LabelledExamples, list[str]]:
    """Return at most `limit` examples of a dataset preset, and their rendered prompts."""
    config = build_preset_config(limit, dataset=dataset_name)
    examples = load_examples(config.dataset, config)
    return examples, [prompt.string for prompt in render_prompts(config.dataset.template, examples.fields)]


def load_cached_activations(model_name: str, dataset_name: str) -> tuple[torch.Tensor, np.ndarray, Split]:
    """Return the activations [layers, rows, features], labels and default split for a model and a dataset preset."""
    config = build_preset_config(model=model_name, dataset=dataset_name)
    data = prepare_data(load_examples(config.dataset, config), config, [])
    return create_extractor(data, config).extract_activations(data.rows).to_tensor(), data.rows.targets, data.splits[0]


def run_command(name: str, *arguments: object) -> None:
    """Run the console script `probing-{name}` in a new process."""
    script = Path(sys.executable).with_name(f"probing-{name}")
    subprocess.run([script, *map(str, arguments)], capture_output=True, check=True)
