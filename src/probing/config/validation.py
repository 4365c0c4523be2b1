"""Validation of individual settings and of their combinations."""

import math
from collections.abc import Collection
from datetime import date
from operator import attrgetter
from pathlib import Path

from probing.config.schema import (
    CUSTOM_GRADER,
    Config,
    DatasetConfig,
    GenerationConfig,
    ProbeConfig,
    as_list,
    is_token_pooled,
)
from probing.runtime.errors import ProbingError

# Sites, positions, metrics, probe kinds and file formats are validated by the modules that define them.
CHOICES = {
    "precision": ("auto", "fp32", "bf16", "fp16", "int8", "nf4"),
    "task": ("classification", "regression"),
    "split": ("holdout", "kfold", "paper"),
    "dataset.scale": ("auto", "linear", "log", "rank"),
    "dataset.strip": ("auto", True, False),
    "dataset.special_tokens": ("auto", "keep", "text"),
    "dataset.word_spacing": ("surface", "spaces"),
    "probe.pooling": ("logmeanexp", "attention"),
    "generation.name": ("none", "greedy", "sample"),
    "generation.grader": ("contains", "exact", "numeric", CUSTOM_GRADER),
    "trainer.accelerator": ("auto", "cpu", "cuda", "mps"),
    "model.execution": ("auto", "resident", "streamed"),
    "model.device_map": (None, "auto", "balanced", "sequential"),
}

# Inclusive bounds.
RANGES = {
    "dataset.limit": (10, math.inf),
    "dataset.per_class": (3, math.inf),
    "noise.fraction": (0, 1),
    "generation.max_new_tokens": (1, math.inf),
    "generation.temperature": (0.001, math.inf),
    "generation.sample_count": (1, math.inf),
    "probe.search_folds": (2, 20),
    "model.max_memory_gb": (1e-6, math.inf),
    "probe.memory_gb": (0.001, math.inf),
    "points.jump": (1, math.inf),
    "points.converge": (0, 1),
    "points.concept": (0, 1),
    "trainer.devices": (1, math.inf),
    "max_tokens": (1, math.inf),
    "token_budget": (1, math.inf),
    "causal_rows": (10, math.inf),
    "erasure_rows": (10, math.inf),
    "test_size": (0.01, 0.99),
    "folds": (2, 100),
    "resamples": (100, 100_000),
    "seed": (0, 2**32 - 1),
}


def validate_config(config: Config) -> None:
    """Raise `ProbingError` for invalid or conflicting settings, and normalize `probe.C` to a sorted list in place."""
    for key, choices in CHOICES.items():
        check_choice(key, attrgetter(key)(config), choices)
    for key, (low, high) in RANGES.items():
        number = attrgetter(key)(config)
        if number is not None and not (low <= number <= high and math.isfinite(number)):
            allowed = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
            raise ProbingError(f"{key}={number} is out of range: it must be {allowed}.")

    grid = config.probe.C if isinstance(config.probe.C, list) else [config.probe.C]
    if not grid or not all(isinstance(C, int | float) and 0 < C < math.inf for C in grid):
        raise ProbingError(
            f"probe.C={config.probe.C} must be a positive number, or a list of positive numbers to search."
        )
    config.probe.C = sorted({float(C) for C in grid})

    dataset = config.dataset
    _validate_dataset_layout(config)
    _validate_revisions(config)
    _validate_generation(config)
    _validate_erasure(config)
    _validate_pooling(config)
    try:
        date.fromisoformat(config.model.chat_date)
    except ValueError as error:
        raise ProbingError(f"model.chat_date={config.model.chat_date} must be a date such as 2025-01-31.") from error
    if config.model.device_map and (config.model.execution == "streamed" or config.model.max_memory_gb):
        raise ProbingError(
            f"model.device_map={config.model.device_map} keeps all weights resident on several devices, so it "
            "cannot be combined with model.execution=streamed or model.max_memory_gb."
        )
    if config.layers == []:
        raise ProbingError("layers=[] selects no layer. List at least one layer, or omit layers to select all.")
    if config.noise.name == "none" and config.noise.strings and not config.noise.fraction:
        raise ProbingError("noise.strings is set, but noise.fraction is 0: add noise=paper or noise.fraction=1.")
    if config.task != "regression" and dataset.scale in ("log", "rank"):
        raise ProbingError(f"dataset.scale={dataset.scale} requires numeric targets: add task=regression.")
    if config.task == "regression" and (dataset.classes or dataset.per_class or config.needs_zero_shot_logits):
        raise ProbingError(
            "task=regression has no classes: remove dataset.classes, per_class, baselines.zero_shot and causal."
        )
    if config.task == "regression" and config.probe.mdl:
        raise ProbingError("probe.mdl=true requires class labels, but task=regression has none. Remove probe.mdl.")
    if config.needs_zero_shot_logits and not (dataset.question and dataset.answers):
        raise ProbingError(
            f"{'causal' if config.causal else 'baselines.zero_shot'}=true needs dataset.question, which the model "
            "answers with its next token, and one entry of dataset.answers per class. A small model needs a few-shot "
            "prompt, as in: dataset.question='I loved it. The review is good.\\nIt was dull. The review is bad.\\n"
            "{text} The review is' dataset.classes=[pos,neg] dataset.answers=[good,bad]"
        )
    if config.needs_zero_shot_logits and dataset.classes and len(dataset.answers or []) != len(dataset.classes):
        raise ProbingError(f"dataset.answers={dataset.answers} needs one word per class in {dataset.classes}.")


def check_choice(key: str, value: object, choices: Collection[object]) -> None:
    """Raise `ProbingError` unless `value`, the value of the setting `key`, is in `choices`."""
    if value not in choices:
        names = [str(choice).lower() for choice in choices if choice is not None]
        raise ProbingError(f"{key}={value} is not one of {', '.join(names)}.")


def is_local_directory(name: object) -> bool:
    """Return whether the model or adapter `name` is a local directory, and so not a Hub repository ID."""
    return bool(name) and Path(str(name)).expanduser().is_dir()


def _validate_pooling(config: Config) -> None:
    probe, position = config.probe, config.position
    if not is_token_pooled(position) and probe.pooling != ProbeConfig.pooling:
        raise ProbingError(
            f"probe.pooling={probe.pooling} combines the scores of several tokens, but position={position} gives one "
            "activation per row. Set position=all or position=NAME_all, or omit probe.pooling."
        )
    if is_token_pooled(position) and config.site == "attention_heads":
        raise ProbingError(
            f"site=attention_heads needs one activation per row, but position={position} keeps every token. Use "
            f"position={position.removesuffix('all')}mean, or site=attention_output."
        )
    if is_token_pooled(position) and probe.kind != "logistic":
        raise ProbingError(
            f"position={position} requires probe.kind=logistic, got probe.kind={probe.kind}. Omit probe.kind, or use "
            f"position={position.removesuffix('all')}mean."
        )


def _validate_erasure(config: Config) -> None:
    if config.erasure and config.site != "block_output":
        raise ProbingError(
            f"erasure=true edits the residual stream, but site={config.site} is inside a block. Use site=block_output."
        )
    if config.erasure and is_token_pooled(config.position):
        raise ProbingError(
            f"erasure=true requires one activation per row, but position={config.position} has one per token. Use "
            f"position={config.position.removesuffix('all')}mean, which edits the same tokens."
        )


def _validate_generation(config: Config) -> None:
    """Raise `ProbingError` for conflicts with `generation`, and normalize `generation.stop` to a list in place."""
    generation, dataset = config.generation, config.dataset
    changed_names = [name for name, value in vars(generation).items() if value != getattr(GenerationConfig, name)]
    if not config.generates_responses:
        if changed_names:
            raise ProbingError(f"generation.{changed_names[0]} requires generation=greedy or generation=sample.")
        return
    for name in ("temperature", "sample_count"):
        if generation.name == "greedy" and name in changed_names:
            raise ProbingError(f"generation.{name}={getattr(generation, name)} requires generation=sample.")
    if generation.stop is not None:
        stop_strings = generation.stop if isinstance(generation.stop, list) else [generation.stop]
        if not all(isinstance(string, str) and string for string in stop_strings):
            raise ProbingError(f"generation.stop={generation.stop!r} must be a non-empty string, or a list of them.")
        generation.stop = [string.replace("\\n", "\n") for string in stop_strings]  # As in a template.
    if "grader" in changed_names and not config.grades_responses:
        raise ProbingError(f"generation.grader={generation.grader} requires dataset.reference, the correct answers.")
    if config.grades_responses and generation.grader != CUSTOM_GRADER and config.task == "regression":
        raise ProbingError(
            f"generation.grader={generation.grader} gives the labels true and false, but task=regression needs numbers."
        )
    if config.grades_responses and (dataset.pair or dataset.label != DatasetConfig.label):
        raise ProbingError("Grading provides the labels. Remove dataset.label and dataset.pair, or dataset.reference.")
    conflicts = {
        "noise": config.noise.fraction,
        "causal": config.causal,
        "baselines.zero_shot": config.baselines.zero_shot,
    }
    if conflict := next((key for key, value in conflicts.items() if value), None):
        raise ProbingError(f"generation={generation.name} cannot be combined with {conflict}. Remove one of them.")


def _validate_revisions(config: Config) -> None:
    for name_key, revision_key in (("model.name", "model.revision"), ("model.adapter", "model.adapter_revision")):
        name, revision = attrgetter(name_key, revision_key)(config)
        if revision not in (None, "main") and is_local_directory(name):
            raise ProbingError(
                f"{revision_key}={revision} selects a commit on the Hugging Face Hub, but {name_key}={name} is a local "
                f"directory. Omit {revision_key}, and set {name_key} to the directory of the checkpoint."
            )


def _validate_dataset_layout(config: Config) -> None:
    dataset = config.dataset
    split_sources = {"dataset.split": dataset.split, "dataset.test_path": dataset.test_path}
    active_sources = [name for name, value in split_sources.items() if value]
    if config.split == "kfold":
        active_sources.append("split=kfold")
    if len(active_sources) > 1:
        raise ProbingError(
            f"{active_sources[0]} and {active_sources[1]} both choose the test rows. Set only one of them."
        )
    if dataset.pair is not None and not len(dataset.pair) == len(set(dataset.pair)) == 2:
        raise ProbingError(f"dataset.pair={dataset.pair} must name two columns, as in [POSITIVE,NEGATIVE].")
    if len(as_list(dataset.span)) > 2:
        raise ProbingError(f"dataset.span={dataset.span} must name one column of substrings, or two: [START,END].")
    if dataset.pair and config.task == "regression":
        raise ProbingError("dataset.pair defines two classes, so it is incompatible with task=regression.")
    try:
        "".encode(dataset.encoding)
    except LookupError as error:
        raise ProbingError(f"dataset.encoding={dataset.encoding} is not a known Python text encoding.") from error
