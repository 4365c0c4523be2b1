"""The training step in a model's name: step143000, checkpoint-500, ckpt_2k, or a directory named with a number."""

import re
from pathlib import PurePath
from typing import NamedTuple

from probing.runs.record import Run

_NUMBER_PATTERN = r"(?P<digits>\d+(\.\d+)?)(?P<unit>[kmbt](?![a-z]))?"
# In order of precedence, for a name that contains several.
_STEP_KEYWORDS = "step", "iter(ation)?", "checkpoint|ckpt", "epoch", "token"
_KEYWORD_PATTERNS = [rf"(?i)(?<![a-z])({keyword})s?[-_= ]?{_NUMBER_PATTERN}" for keyword in _STEP_KEYWORDS]
_NUMBERED_DIRECTORY_PATTERN = r"(?<=[/\\])(?P<digits>\d+)(?P<unit>)$"
_UNIT_MULTIPLIERS = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


class TrainingStep(NamedTuple):
    number: float
    source_key: str  # The model setting that contains the number: adapter_revision, adapter, revision or name.
    lineage: tuple[str, ...]  # The weight names without the number. Checkpoints of one training run share them.


def get_weight_names(run: Run) -> dict[str, str]:
    """Return the model settings that identify the weights of `run`, the most specific first."""
    keys = ("adapter_revision", "adapter", "revision", "name")
    names = {key: (getattr(run.config.model, key) or "").rstrip("/\\") for key in keys}
    # Releases up to 0.2.0 accepted and ignored the revision of a local directory, whose stored name is absolute.
    for key, source in (("revision", run.model.name), ("adapter_revision", run.model.adapter)):
        if source and PurePath(source).is_absolute():
            names[key] = ""
    return names


def parse_training_step(run: Run) -> TrainingStep | None:
    """Return the step in the most specific weight name of `run` that contains a step, or None if no name does."""
    names = get_weight_names(run)
    for key, name in names.items():
        # Search only the last two components of a path, because parent directories have arbitrary names.
        start = len(name) - len("/".join(re.split(r"[/\\]", name)[-2:]))
        for pattern in (*_KEYWORD_PATTERNS, _NUMBERED_DIRECTORY_PATTERN):
            matches = list(re.compile(pattern).finditer(name, start))
            if matches:
                match = matches[-1]
                number = float(match["digits"]) * _UNIT_MULTIPLIERS.get((match["unit"] or "").lower(), 1)
                # Remove later numbers too, because they can increase with the step, as in stage1-step1000-tokens5B.
                stem = name[: match.start("digits")] + re.sub(r"[\d.]+\w?", "", name[match.end() :])
                return TrainingStep(number, key, tuple({**names, key: stem}.values()))
    return None
