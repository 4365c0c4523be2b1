"""The results of probe training: the final probes, and their logits on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch import Tensor

from probing.config.validation import check_choice
from probing.data.parsing.labels import match_labels
from probing.probes.decoding import LabelDecoder
from probing.probes.directions import Directions
from probing.probes.heads import HeadFitResult
from probing.probes.probe import Probe
from probing.probes.thresholds import estimate_logit_threshold
from probing.runtime.errors import ProbingError


@dataclass(frozen=True)
class LayerProbes:
    """A run's final probes with the statistics that inference needs. Methods take the model's layer numbers."""

    probe: Probe
    layers: list[int]  # The model's layer number for each index of the tensors' layer axis.
    decoder: LabelDecoder
    directions: Directions | None  # None for a run in format 1.
    held_out_negatives: Tensor | None  # [layers, negative training rows]: held-out logits, for binary labels only.

    @property
    def feature_count(self) -> int:
        """The size of the last axis of the input activations."""
        return self.probe.feature_count

    def select_layers(self, layers: Sequence[int]) -> Probe:
        """Return the probes of `layers`, in that order."""
        return self.probe.select_layers([self.layers.index(layer) for layer in layers])

    def build_prediction_table(
        self, logits: Tensor, layer: int, false_positive_rate: float | None = None
    ) -> pd.DataFrame:
        """Convert one layer's logits [rows, outputs] to predictions, thresholded at `false_positive_rate` if set."""
        table = self.decoder.to_table(logits)
        if false_positive_rate is None:
            return table
        threshold = self.compute_threshold(layer, false_positive_rate)
        class_indices = (logits[:, 0] > threshold).long().numpy()
        probability = logits.new_tensor(threshold).sigmoid().item()
        return table.assign(prediction=np.array(self.decoder.classes)[class_indices], threshold=probability)

    def get_direction(self, layer: int, kind: str, label: object = None) -> Tensor:
        """Return the direction [features] toward `label`, which defaults to the positive class or to higher targets."""
        check_choice("kind", kind, ("mean_difference", "probe"))
        all_directions = self.probe.get_coef() if kind == "probe" else self._require_directions().difference
        if all_directions is None:
            raise ProbingError(
                f'kind="probe" requires a linear probe, and {type(self.probe).__name__} has no single direction. '
                'Use kind="mean_difference".'
            )
        directions, classes = all_directions[self.layers.index(layer)], self.decoder.classes
        if label is None and len(classes) <= 2:
            return directions[0].clone()
        if not classes:
            raise ProbingError(
                f"label={label!r} is invalid for task=regression, which has a single direction. Omit `label`."
            )
        (class_index,) = match_labels([label], classes)
        if label is None or class_index < 0:
            raise ProbingError(f"label={label!r} does not select a class. Pass label= one of {list(classes[:20])}.")
        return directions[class_index].clone() if len(classes) > 2 else directions[0] * (2 * class_index - 1)

    def get_mean(self, layer: int) -> Tensor:
        """Return the mean activation [features] of the training rows."""
        return self._require_directions().mean[self.layers.index(layer)]

    def compute_threshold(self, layer: int, false_positive_rate: float) -> float:
        """Return the logit that new negative rows are expected to exceed at `false_positive_rate`."""
        if len(self.decoder.classes) != 2:
            raise ProbingError(
                f"false_positive_rate={false_positive_rate!r} needs two classes, but this run has "
                f"{len(self.decoder.classes) or 'numeric targets'}. Omit `false_positive_rate`."
            )
        if self.held_out_negatives is None:
            raise ProbingError(
                f"false_positive_rate={false_positive_rate!r} needs held-out logits, which release 0.1.0 did not "
                "store for this run. Retrain the probes."
            )
        return estimate_logit_threshold(self.held_out_negatives[self.layers.index(layer)], false_positive_rate)

    def _require_directions(self) -> Directions:
        if self.directions is None:
            raise ProbingError(
                "This run is from release 0.1.0, which stored no mean activations. Retrain the probes, or pass "
                'kind="probe" to `direction` and `steer`.'
            )
        return self.directions


@dataclass(frozen=True)
class FittedProbes:
    """The output of probe training for all layers and splits."""

    probes: LayerProbes  # Fitted on the last split.
    decoders: list[LabelDecoder]  # One per split.

    # Each is [layers, rows, outputs]. The test rows of all splits are concatenated in split order.
    logits: Tensor
    control_logits: Tensor
    transfer_logits: list[Tensor]

    # Without `probe.mdl`, these are empty and NaN.
    prefix_logits: Tensor  # [layers, prefixes, test rows, outputs]
    code_bits: Tensor  # [layers]: the description length of the last split's training labels.

    # Each is [layers, splits].
    search_loss: Tensor
    C: Tensor
    objective: Tensor
    converged: Tensor

    plotted_indices: np.ndarray  # A sample of the test rows.
    components: Tensor  # [layers, plotted rows, principal components]

    heads: HeadFitResult | None = None  # Only for site=attention_heads.
