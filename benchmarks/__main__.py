"""The entry point of `make bench`. Each part is a module that defines `run_benchmark(repeat_count)`."""

import argparse
from importlib import import_module

import torch
import transformers

CPU_PARTS = [
    "extraction",
    "hybrid",
    "streaming",
    "scan",
    "fitting",
    "targets",
    "covariates",
    "heads",
    "causal",
    "responses",
    "pooled",
    "pooled_controls",
    "erasure",
    "erasure_reference",
    "steering",
    "monitor",
    "apply_memory",
    "job",
    "commands",
    "features",
    "scale",
    "calibration",
    "head_calibration",
    "growth",
    "report",
]
GPU_PARTS = ["gpu", "gpu_checkpoint"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks")
    parser.add_argument(
        "parts", nargs="*", help=f"any of {', '.join(CPU_PARTS + GPU_PARTS)} (default: all that can run)"
    )
    parser.add_argument("--repeats", type=int, default=3, help="repetitions of each timed call (default: 3)")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"torch {torch.__version__} on {torch.get_num_threads()} threads, transformers {transformers.__version__}")
    failures = []
    for part in arguments.parts or CPU_PARTS + GPU_PARTS * torch.cuda.is_available():
        try:
            import_module(f"benchmarks.{part}").run_benchmark(arguments.repeats)
        except SystemExit as error:  # A part's failed check must not skip the remaining parts.
            failures.append(f"{part}: {error}")
    raise SystemExit("\n".join(failures) or None)
