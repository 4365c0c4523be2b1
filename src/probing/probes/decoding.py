"""Conversion of a probe's logits to the user's labels or target units."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from probing.data.parsing.labels import Label
from probing.data.scale import TargetScale


@dataclass(frozen=True)
class LabelDecoder:
    """The rule that maps logits to predictions. Like the probe, it is fitted on the training rows."""

    classes: tuple[Label, ...]  # Empty for regression.
    # If set, the prediction is the class with the highest ratio of probability to fraction of the training rows.
    class_fractions: tuple[float, ...] | None = None
    scale: TargetScale = field(default_factory=TargetScale)

    @classmethod
    def fit(cls, classes: tuple[Label, ...], train_targets: np.ndarray, metric: str, scale: str | None) -> Self:
        """Fit the class fractions if `metric` is balanced accuracy, and the target scale otherwise."""
        if metric == "balanced_accuracy":
            return cls(classes, _compute_class_fractions(train_targets, len(classes)))
        return cls(classes, scale=TargetScale.fit(scale, train_targets))

    def with_control_fractions(self, train_targets: np.ndarray) -> Self:
        """Return a decoder whose class fractions, if it uses any, are those of a control task's `train_targets`."""
        fractions = self.class_fractions and _compute_class_fractions(train_targets, len(self.classes))
        return replace(self, class_fractions=fractions)

    @property
    def output_count(self) -> int:
        """The number of logits per row, which is 1 for binary labels and for regression."""
        return len(self.classes) if len(self.classes) > 2 else 1

    @property
    def thresholds(self) -> Tensor:
        """The offsets [outputs] that are subtracted from the logits before a class is predicted."""
        if self.class_fractions is None:
            return torch.zeros(self.output_count, dtype=torch.float64)
        log_fractions = torch.tensor(self.class_fractions, dtype=torch.float64).log()
        return log_fractions.diff() if len(log_fractions) == 2 else log_fractions

    def decode_logits(self, logits: Tensor) -> np.ndarray:
        """Convert logits [..., outputs] to class indices, or to regression values in the user's units."""
        if not self.classes:
            return self.scale.inverse_transform(logits[..., 0].numpy())
        return predict_class(logits - self.thresholds).numpy()

    def to_table(self, logits: Tensor) -> pd.DataFrame:
        """Convert logits [rows, outputs] to a table of predictions and probabilities.

        The `probability` column refers to the positive class for binary labels, and to the predicted class otherwise.
        """
        decisions = self.decode_logits(logits)
        if not self.classes:
            return pd.DataFrame({"prediction": decisions})
        columns = {"prediction": np.array(self.classes)[decisions]}
        if len(self.classes) == 2:
            columns["probability"] = logits[:, 0].sigmoid().numpy()
        else:
            probabilities = logits.softmax(-1).numpy()
            columns["probability"] = probabilities[np.arange(len(decisions)), decisions]
            for label, column in zip(self.classes, probabilities.T):
                columns[f"probability_{label}"] = column
        return pd.DataFrame(columns)


def _compute_class_fractions(targets: np.ndarray, class_count: int) -> tuple[float, ...]:
    return tuple((np.bincount(targets, minlength=class_count).clip(1) / len(targets)).tolist())


def predict_class(logits: Tensor) -> Tensor:
    """Convert logits [..., outputs] to class indices. A single output is the logit of the positive class."""
    return (logits[..., 0] > 0).long() if logits.shape[-1] == 1 else logits.argmax(-1)
