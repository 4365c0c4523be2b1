"""Time and memory as functions of the row count, on a tiny random model. Each measurement uses a new process."""

import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import transformers

from benchmarks.timing import SMOLLM, print_header, print_row, time_call
from probing.cli import jobs
from probing.config.presets import build_config

_LAYER_COUNT, _HIDDEN_SIZE = 40, 256  # The activations of 100,000 rows take 4.1 GB.
_WORDS_PER_ROW = 8


def _measure_job(directory: Path, file_name: str, memory_gb: float | None) -> tuple[float, float, float]:
    """Return the job's seconds, excluding imports, and the resident memory in GB after imports and at the peak.

    The job is training if `memory_gb` is set, and otherwise extraction.
    """
    sources = {"model": {"name": f"{directory}/model"}, "dataset": {"path": f"{directory}/{file_name}"}}
    runtime_settings = {"cache_dir": f"{directory}/cache-{file_name}", "trainer": {"accelerator": "cpu"}}
    config = build_config(sources, runtime_settings, {"probe": {"memory_gb": memory_gb}})

    def run_job() -> None:
        if memory_gb:  # A job that is given a sweep directory prints a short summary.
            jobs.run_training_job(config, directory / "run", [], directory / "sweep")
        else:
            jobs.run_extraction_job(config, [])

    initial_bytes = psutil.Process().memory_info().rss
    seconds = time_call(run_job)[0]
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, initial_bytes / 1e9, peak_bytes / 1e9


def run_benchmark(repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, tokenizer = Path(temporary_directory), transformers.AutoTokenizer.from_pretrained(SMOLLM)
        small_sizes = {"num_attention_heads": 1, "head_dim": 16, "intermediate_size": 16, "tie_word_embeddings": True}
        config = transformers.LlamaConfig(
            vocab_size=len(tokenizer), hidden_size=_HIDDEN_SIZE, num_hidden_layers=_LAYER_COUNT, **small_sizes
        )
        transformers.LlamaForCausalLM(config).save_pretrained(directory / "model")
        tokenizer.save_pretrained(directory / "model")
        words = sorted(token[1:] for token in tokenizer.get_vocab() if token[0] == "Ġ" and token[1:].isalpha())[::10]
        word_indices = np.random.default_rng(0).integers(len(words), size=(100_000, _WORDS_PER_ROW))
        table = pd.DataFrame(
            {
                "text": [" ".join(words[index] for index in row) for row in word_indices],
                "label": word_indices[:, -1] % 2,
            }
        )

        table[:10_000].to_csv(directory / "small.csv")
        table.to_csv(directory / "large.csv")
        sentences = pd.DataFrame({"text": table.text.str.split(), "label": (word_indices % 2).tolist()})
        for file_name, word_count in (("small.jsonl", 25_000), ("large.jsonl", 250_000)):
            sentences[: word_count // _WORDS_PER_ROW].to_json(directory / file_name, orient="records", lines=True)

        measurements = {}
        for job_name, size, file_name, memory_gb in (
            ("extract", "10,000", "small.csv", None),
            ("extract", "100,000", "large.csv", None),
            ("train", "100,000", "large.csv", 1.0),
            ("extract", "25,000 words", "small.jsonl", None),
            ("extract", "250,000 words", "large.jsonl", None),
        ):
            with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                measurements[job_name, size] = pool.submit(_measure_job, directory, file_name, memory_gb).result()
    title = f"Scale, {_LAYER_COUNT} layers x {_HIDDEN_SIZE}; train reads the cache with probe.memory_gb=1"
    print_header(title, "Job", "Rows", "Seconds", "Memory after imports (GB)", "Peak memory (GB)")
    for job, values in measurements.items():
        print_row(*job, *values)
