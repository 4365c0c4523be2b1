"""How running time grows with the number of classes, evaluated rows and conversation messages."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import transformers

import probing
from benchmarks.timing import SMOLLM, print_header, print_row, time_interleaved
from probing.data.parsing.conversations import Conversation, Message
from probing.tokenization.chat import ChatRenderer


def generate_activations(row_count: int, class_count: int, feature_count: int, seed: int) -> tuple[np.ndarray, ...]:
    """Return Gaussian activations [2 layers, rows, features] and their labels. `seed` does not affect the means."""
    labels = np.arange(row_count) % class_count
    means = np.random.default_rng(0).normal(size=(class_count, feature_count)) * 4 / math.sqrt(feature_count)
    noise = np.random.default_rng([1, seed]).normal(size=(2, row_count, feature_count))
    return (noise + means[labels]).astype(np.float32), labels


def prepare_mean_difference(class_count: int) -> Callable[[], object]:
    return partial(probing.fit_probes, *generate_activations(6000, class_count, 512, 0), kind="mean_difference")


def prepare_evaluate(row_count: int) -> Callable[[], object]:
    result = probing.fit_probes(*generate_activations(1000, 2, 16, 0))
    return partial(result.evaluate, *generate_activations(row_count, 2, 16, 1))


def prepare_rendering(message_count: int) -> Callable[[], object]:
    renderer = ChatRenderer(transformers.AutoTokenizer.from_pretrained(f"{SMOLLM}-Instruct"), "2025-01-01")
    messages = [Message(("user", "assistant")[index % 2], f"Message {index}.") for index in range(message_count)]
    return partial(renderer.render_prompt, Conversation(tuple(messages)), 10**6)


# The name, the function that returns the timed call for a size, and the two sizes.
CASES = [
    ("mean_difference, classes", prepare_mean_difference, 16, 64),
    ("mean_difference, classes", prepare_mean_difference, 100, 400),
    ("evaluate, rows", prepare_evaluate, 10_000, 100_000),
    ("conversation rendering, messages", prepare_rendering, 250, 1000),
]


def run_benchmark(repeat_count: int) -> None:
    columns = "Case", "Small", "Large", "Small (s)", "Large (s)", "Size ratio", "Time ratio"
    print_header("Growth of running time. It is linear if the two ratios are equal", *columns)
    for name, prepare_call, small_size, large_size in CASES:
        calls = prepare_call(small_size), prepare_call(large_size)
        calls[0]()  # Excludes lazy imports and template compilation from the timing.
        (small_seconds, _), (large_seconds, _) = time_interleaved(repeat_count, *calls)
        ratios = large_size // small_size, large_seconds / small_seconds
        print_row(name, small_size, large_size, small_seconds, large_seconds, *ratios)
