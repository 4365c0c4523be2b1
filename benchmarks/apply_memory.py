"""The peak memory of `probing-apply` for two file sizes. A tiny model keeps the file's share of it visible."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import transformers

import probing
from benchmarks.timing import SMOLLM, load_preset, print_header, print_row

_ROW_COUNTS = 10_000, 80_000
_MAX_GROWTH = 1.1


def run_benchmark(repeat_count: int) -> None:
    examples = load_preset("geography", 200)[0]
    print_header("probing-apply on JSON Lines", "Rows", "File (MB)", "Peak RSS (MB)")
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        config = transformers.LlamaConfig(
            vocab_size=49152, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
        )
        transformers.LlamaForCausalLM(config).save_pretrained(directory / "model")
        transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(directory / "model")
        result = probing.probe(directory / "model", examples.texts, examples.targets, C=1, cache_dir=directory_name)
        probe_path = result.export_probe(directory / "probe.safetensors")

        peaks = []
        for row_count in _ROW_COUNTS:
            input_path, output_path = directory / f"{row_count}.jsonl", directory / f"{row_count}.csv"
            with input_path.open("w") as file:
                for index in range(row_count):
                    text = f"{examples.texts[index % len(examples)]} ({index})"
                    print(json.dumps({"id": index, "text": text, "notes": "x" * 1000}), file=file)
            arguments = [probe_path, input_path, "--model", directory / "model", "--output", output_path]
            process = subprocess.Popen(
                [Path(sys.executable).with_name("probing-apply"), *arguments], stderr=subprocess.DEVNULL
            )
            peaks.append(_wait_for_peak_megabytes(process))
            scores = pd.read_csv(output_path, usecols=["id", "probability"])
            if scores["id"].tolist() != list(range(row_count)) or scores["probability"].isna().any():
                sys.exit("probing-apply did not score every row in order.")
            print_row(row_count, round(input_path.stat().st_size / 1e6), round(peaks[-1]))
    if peaks[1] > _MAX_GROWTH * peaks[0]:
        sys.exit("The peak memory of probing-apply grew with the file.")


def _wait_for_peak_megabytes(process: subprocess.Popen[bytes]) -> float:
    """Poll the peak RSS of `process` until it exits. `ru_maxrss` would include this process's memory at the fork."""
    peak_kibibytes = 0
    while process.poll() is None:
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                peak_kibibytes = int(line.split()[1])
        time.sleep(0.05)
    return peak_kibibytes * 1024 / 1e6
