"""GPU jobs that start from a 14B checkpoint on disk: the whole command, streamed weights and quantization."""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers

import probing
from benchmarks import baseline, random_checkpoint, solvers
from benchmarks.extraction import compare_extraction
from benchmarks.timing import load_preset, print_header, print_row, time_call, time_interleaved
from probing.config.presets import build_config
from probing.data.splitting.splits import make_splits
from probing.models.loading.loader import clear_model_cache

_MEMORY_GB = 8
_BATCH_SIZE = 128
_OFFLOAD_SAMPLE_STEP = 8  # The offloading baseline runs on every eighth row, and its time is multiplied.
_REPOSITORY = Path(__file__).parents[1]


def time_command(snapshot: Path, directory: Path, repeat_count: int) -> None:
    """Time `train.py model=qwen14b dataset=coinflip` and the baseline script, each in a new process."""
    examples, prompts = load_preset("coinflip")
    (split,) = make_splits(examples, build_config())
    folds = np.full(len(examples), -1)
    folds[split.train] = split.search_folds
    table_path = directory / "rows.csv"
    columns = {"prompt": prompts, "label": examples.targets, "group": examples.groups, "fold": folds}
    pd.DataFrame(columns).to_csv(table_path)

    # The baseline gets the fastest scikit-learn settings that reach the same result on a sample of the layers.
    activations = (
        probing.extract(snapshot, prompts, cache_dir=directory / "tuning")[10::20, split.train].float().numpy()
    )
    clear_model_cache()
    labels = examples.targets[split.train]
    expected_C = solvers.select_reference_C(activations, labels, split.search_folds)
    search = solvers.find_fastest_search(activations, labels, split.search_folds, expected_C, min_agreement=1.0)
    refit = solvers.find_fastest_fit(activations, labels, expected_C)

    def run_python(*arguments: object) -> bytes:
        environment = {**os.environ, "HF_HUB_CACHE": str(directory), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment, cwd=_REPOSITORY).stdout

    def run_probing(*overrides: str) -> dict:
        output = directory / uuid.uuid4().hex
        paths = f"cache_dir={output}/cache", f"hydra.run.dir={output}"
        run_python("train.py", "model=qwen14b", "dataset=coinflip", *overrides, *paths)
        return json.loads((output / "results.json").read_text())

    def run_baseline() -> list[float]:
        options = json.dumps(search.options), json.dumps(refit.options), search.thread_count
        name = random_checkpoint.MODEL_NAME
        return json.loads(run_python("-m", "benchmarks.baseline", name, table_path, _BATCH_SIZE, *options))

    (hub_seconds, summary), (local_seconds, _), (baseline_seconds, accuracy) = time_interleaved(
        repeat_count, run_probing, partial(run_probing, f"model.name={snapshot}"), run_baseline
    )
    difference = np.abs([layer["accuracy"] for layer in summary["layers"]] - np.array(accuracy)).mean()
    columns = "Script (s)", "probing (s)", "Speedup", "probing, local directory (s)", "Mean accuracy difference"
    print_header("model=qwen14b dataset=coinflip, with an empty cache", *columns)
    print_row(baseline_seconds, hub_seconds, baseline_seconds / hub_seconds, local_seconds, float(difference))
    print(f"\nSeconds by stage: {summary['seconds']}. The script's search uses {search}")


def time_streaming(snapshot: Path, directory: Path) -> None:
    """Time the extraction of STSA, including the model load, with and without a memory limit."""
    prompts = load_preset("stsa")[1]

    def extract_activations(**options: float) -> torch.Tensor:
        clear_model_cache()
        return probing.extract(snapshot, prompts, cache_dir=directory / "stsa", **options)

    def time_extraction(**options: float) -> tuple[float, torch.Tensor]:
        for path in (directory / "stsa").glob("*/*"):  # The hashes of the checkpoint's files stay.
            if path.parent.name != "weights":
                path.unlink()
        return time_call(partial(extract_activations, **options))

    probing.extract(snapshot, prompts[:2], cache_dir=directory / "stsa")
    resident_seconds, resident = time_extraction()
    clear_model_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(_MEMORY_GB * 1e9 / torch.cuda.mem_get_info()[1])
    streamed_seconds, streamed = time_extraction(max_memory_gb=_MEMORY_GB)
    peak_gb = torch.cuda.max_memory_allocated() / 1e9
    error = max(((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in zip(streamed, resident))
    clear_model_cache()

    max_memory = {0: f"{_MEMORY_GB // 2}GB", "cpu": "100GB"}  # The other half is for the batch.
    load_seconds, model = time_call(
        partial(transformers.AutoModel.from_pretrained, snapshot, device_map="auto", max_memory=max_memory)
    )
    tokenizer, sample = transformers.AutoTokenizer.from_pretrained(snapshot), prompts[::_OFFLOAD_SAMPLE_STEP]
    sample_seconds, _ = time_call(partial(baseline.extract_activations, model, tokenizer, sample, _BATCH_SIZE))
    offload_seconds = load_seconds + sample_seconds * len(prompts) / len(sample)
    torch.cuda.set_per_process_memory_fraction(1.0)

    columns = "Resident (s)", "Streamed (s)", "accelerate offload (s)", "Streamed peak (GB)", "Relative error"
    print_header(f"STSA, {len(prompts):,} rows, with {_MEMORY_GB} GB of GPU memory", *columns)
    print_row(resident_seconds, streamed_seconds, offload_seconds, peak_gb, error)


def time_quantized(snapshot: Path, repeat_count: int) -> None:
    """Time extraction on a loaded model. With int8, both sides run one row per batch, because rows interact."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(snapshot)
    nf4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
    print_header("Quantized extraction of Cities", "Precision", "Rows", "Faster baseline (s)", "probing (s)", "Speedup")
    for name, options, limit, batch_sizes in ("nf4", nf4, None, (128, 256)), ("int8", {"load_in_8bit": True}, 20, (1,)):
        quantization = transformers.BitsAndBytesConfig(**options)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            snapshot, quantization_config=quantization, device_map="cuda"
        )
        prompts = load_preset("cities", limit)[1]
        # A KV cache changes the outlier columns of int8, so its activations have a larger error.
        seconds, *baseline_seconds = compare_extraction(
            model, tokenizer, prompts, batch_sizes, repeat_count, tolerance=0.1 if name == "nf4" else 0.5
        )
        print_row(name, len(prompts), min(baseline_seconds), seconds, min(baseline_seconds) / seconds)


def save_checkpoint(directory: Path) -> Path:
    prompts = [prompt for name in ("cities", "coinflip", "stsa") for prompt in load_preset(name)[1]]
    tokenizer = random_checkpoint.train_tokenizer(prompts, 30_000)
    return random_checkpoint.save_to_hub_cache(random_checkpoint.build_model(), tokenizer, directory)


def run_benchmark(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        snapshot = save_checkpoint(Path(name))
        time_command(snapshot, Path(name), repeat_count)
        time_streaming(snapshot, Path(name))
        time_quantized(snapshot, repeat_count)
