"""The scale on which a regression target is fitted and scored."""

from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Self

import numpy as np

from probing.data.examples import LabelledExamples
from probing.data.parsing.cells import format_origin
from probing.runtime.errors import ProbingError

_TAIL_FRACTION = 0.05  # In a normal sample, the most extreme 5% of the rows account for 28% of the variance.


@dataclass(frozen=True)
class TargetScale:
    """A transform between the user's units and the scale on which the probe is fitted."""

    kind: str = "linear"
    # For "rank": the distinct training targets and their normal scores. Values outside their range are clipped.
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))
    scores: np.ndarray = field(default_factory=lambda: np.empty(0))

    @classmethod
    def fit(cls, kind: str | None, training_targets: np.ndarray) -> Self:
        if kind != "rank":
            return cls(kind or "linear")
        targets, counts = np.unique(training_targets, return_counts=True)
        midranks = np.cumsum(counts) - counts / 2
        quantiles = midranks / len(training_targets)
        return cls(kind, targets, np.array(list(map(NormalDist().inv_cdf, quantiles))))

    def transform(self, targets: np.ndarray) -> np.ndarray:
        """Transform `targets` from the user's units to the probe's scale."""
        if self.kind == "rank":
            return np.interp(targets, self.targets, self.scores)
        return np.log(targets) if self.kind == "log" else targets

    def inverse_transform(self, predictions: np.ndarray) -> np.ndarray:
        """Transform `predictions` from the probe's scale to the user's units."""
        if self.kind == "rank":
            return np.interp(predictions, self.scores, self.targets)
        return np.exp(predictions) if self.kind == "log" else predictions


def choose_scale(requested_scale: str, rows: LabelledExamples) -> str | None:
    """Resolve `dataset.scale`, or return None for classification.

    "auto" selects "rank" if outliers account for more than half of the variance. It uses all rows, because an outlier
    among the test rows would dominate the score too.
    """
    if rows.classes:
        return None
    if requested_scale != "auto":
        return requested_scale
    normalized_targets = rows.targets / np.abs(rows.targets).max()
    squared_deviations = np.sort((normalized_targets - normalized_targets.mean()) ** 2)
    tail = squared_deviations[-int(np.ceil(_TAIL_FRACTION * len(squared_deviations))) :]
    return "rank" if tail.sum() > squared_deviations.sum() / 2 else "linear"


def check_log_targets(rows: LabelledExamples) -> None:
    """Raise `ProbingError` if a target is not positive, as `dataset.scale=log` requires."""
    if rows.targets.min() <= 0:
        raise ProbingError(
            f"{format_origin(rows.fields.index[rows.targets.argmin()])}: {rows.targets.min():g} has no logarithm, "
            "so dataset.scale=log is invalid. Use dataset.scale=rank."
        )
