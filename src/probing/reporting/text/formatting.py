"""Formatting of numbers, estimates and labels, shared by the terminal and the pages."""

import math
from collections.abc import Sequence

import numpy as np

from probing.analysis.bootstrap import ScoreWithInterval
from probing.runs.record import RunSummary
from probing.sweeps.seed_statistics import compute_seed_statistics
from probing.tokenization.positions import Position
from probing.tokenization.spec import ExtractionSpec

MISSING_VALUE = "\N{EN DASH}"


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    """Format `value`, or return `MISSING_VALUE` if it is None or NaN."""
    return MISSING_VALUE if value is None or math.isnan(value) else format(value, format_spec)


def format_estimate(value: float | None, interval: Sequence[float] | None, format_spec: str = ".3f") -> str:
    """Format `value`, followed by `interval` in parentheses if both are defined."""
    text = format_number(value, format_spec)
    if not interval or text == MISSING_VALUE:
        return text
    return f"{text} ({format_number(interval[0], format_spec)} to {format_number(interval[1], format_spec)})"


def format_score(score: ScoreWithInterval, format_spec: str = ".3f") -> str:
    return format_estimate(score.value, score.interval, format_spec)


def format_seed_values(values: np.ndarray, format_spec: str = ".3f") -> str:
    """Format the mean and standard deviation of `values` [seeds], and the number of valid values if any is NaN."""
    mean, std, valid_count = compute_seed_statistics(values)
    if not valid_count:
        return "none"
    std_suffix = f" ± {std:{format_spec}}" if valid_count > 1 else ""
    count_suffix = f" in {valid_count} of {len(values)}" if valid_count < len(values) else ""
    return f"{mean:{format_spec}}{std_suffix}{count_suffix}"


def format_row_counts(run: RunSummary) -> str:
    """Format the number of rows that `run` used, and the sizes of its split."""
    dataset = run.dataset
    source_count = f" of {dataset.source_rows:,}" if dataset.rows < dataset.source_rows else ""
    split_sizes = (
        "each tested once"
        if run.config.split == "kfold"
        else f"{dataset.train_rows:,} train, {dataset.test_rows:,} test"
    )
    unit = f"words in {dataset.sentences:,} sentences" if dataset.sentences else "rows"
    return f"{dataset.rows:,}{source_count} {unit}: {split_sizes}"


def describe_position(spec: ExtractionSpec) -> str:
    """Describe the tokens at which activations were extracted, such as "the last token of the prompt"."""
    position = Position.from_spec(spec)
    pooling = position.pooling
    if isinstance(pooling, int):
        return f"the prompt's token {pooling}, counting from {'0' if pooling >= 0 else '-1 at its end'}"
    if position.is_generation_part:
        part = f"the {position.part}"
    elif position.is_message:
        message_part_names = {
            "reasoning": "the reasoning in the assistant's last turn",
            "user_turns": "all of the user's turns",
            "assistant_turns": "all of the assistant's turns",
        }
        part = message_part_names.get(str(position.part), f"the {position.part}'s last turn")
    else:
        part_names = {None: "the prompt", "text": "the text", "span": "the span", "word": "each word"}
        part = part_names.get(position.part, f"{{{position.part}}}")
    tokens = {"mean": "the mean over the tokens", "all": "all tokens"}.get(pooling, f"the {pooling} token")
    return f"{tokens} of {part}"


def format_inline_metric(run: RunSummary) -> str:
    """Return the main metric's title for use inside a sentence: lowercase, unless it is a proper name or a symbol."""
    lowercase_title = run.metric.replace("_", " ")
    return lowercase_title if run.metric_title == lowercase_title.capitalize() else run.metric_title


def truncate_label(label: object, max_length: int = 60) -> str:
    """Collapse whitespace and elide the middle of a long `label`, because labels usually differ at their ends."""
    text = " ".join(str(label).split())
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[-max_length // 2 :]}"
