"""Results for the units inside a layer: the scores of attention heads, and the weights of MLP neurons."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch

from probing.analysis.bootstrap import Interval
from probing.analysis.evaluation import Evaluation
from probing.analysis.metrics import get_task_metrics
from probing.data.parsing.labels import Label
from probing.extraction.storage.activations import Activations
from probing.models.projections import ProjectionShape
from probing.probes.heads import HeadFitResult
from probing.probes.standardization import standardize_rows

_HEADS_PER_CHUNK = 32  # The bootstrap's memory is proportional to this.
_LISTED_NEURON_COUNT = 20


@dataclass(frozen=True)
class HeadScores:
    """The results of each head, as lists that are ordered by layer and head. Field names are keys of results.json."""

    layer: list[int]
    head: list[int]
    size: list[int]  # The number of features of the head.
    cv_loss: list[float]  # The mean cross-validated loss on the training rows, by which heads are selected.
    C: list[float]
    scores: dict[str, list[float]]  # Keyed by metric name.
    intervals: dict[str, list[Interval]]

    @classmethod
    def from_fit(cls, fit: HeadFitResult, shapes: dict[int, ProjectionShape], evaluation: Evaluation) -> Self:
        """Score the heads of the layers in `shapes` with the main metric, the task's first and a ranking metric."""
        has_classes = bool(evaluation.test.classes)
        metrics, scores, intervals = get_task_metrics(has_classes), {}, {}
        for name in dict.fromkeys([evaluation.metric_name, next(iter(metrics)), "auc" if has_classes else "spearman"]):
            chunks = map(evaluation.predictions.with_logits, fit.logits.split(_HEADS_PER_CHUNK))
            values, bounds = zip(
                *(chunk.compute_scores_with_intervals(metrics[name], evaluation.bootstrap) for chunk in chunks)
            )
            scores[name] = torch.cat(values).tolist()
            intervals[name] = [Interval(*head_bounds) for head_bounds in torch.cat(bounds).tolist()]
        heads = [(layer, head, shape.head_size) for layer, shape in shapes.items() for head in range(shape.head_count)]
        layers, indices, sizes = map(list, zip(*heads))
        return cls(layers, indices, sizes, fit.search_loss.tolist(), fit.C.tolist(), scores, intervals)

    def rank_heads(self, layer: int | None = None) -> list[int]:
        """Return the list indices of the heads of `layer`, or of all layers, by increasing `cv_loss`."""
        indices = np.argsort(self.cv_loss, kind="stable").tolist()
        return [index for index in indices if layer in (None, self.layer[index])]

    def get_feature_slice(self, index: int) -> slice:
        """Return the features of the head at the list index `index`, within its layer's activations."""
        return slice(self.head[index] * self.size[index], (self.head[index] + 1) * self.size[index])

    def to_table(self) -> pd.DataFrame:
        """Return the content of heads.csv. `rank` is 1 for the head with the lowest `cv_loss`."""
        table = pd.DataFrame({"layer": self.layer, "head": self.head})
        for name, scores in self.scores.items():
            table[name] = scores
            table[f"{name}_low"], table[f"{name}_high"] = np.transpose(self.intervals[name])
        return table.assign(rank=np.argsort(self.rank_heads()) + 1, cv_loss=self.cv_loss, C=self.C)


@dataclass(frozen=True)
class NeuronWeight:
    """A neuron's weight in the probe of its layer. Field names are keys of results.json."""

    layer: int
    neuron: int
    weight: float  # The change of the probe's output per standard deviation of the neuron over the training rows.
    label: Label | None  # The class that a positive weight favors, or None for regression.


def find_top_neurons(evaluation: Evaluation, activations: Activations, train_indices: np.ndarray) -> list[NeuronWeight]:
    """Return the neurons with the largest absolute standardized weights at the best layer.

    With several classes, a neuron is listed with the class in which its absolute weight is largest. The list is empty
    for a non-linear probe.
    """
    layer, classes, coef = evaluation.best_layer, evaluation.test.classes, evaluation.fitted.probes.probe.get_coef()
    if coef is None:
        return []
    layer_activations = activations.read_layers([layer], torch.device("cpu"))
    centered, _, _ = standardize_rows(layer_activations, torch.as_tensor(train_indices), rescale=False)
    weights = coef[evaluation.best_index] * centered[0].square_().mean(0).sqrt()
    magnitudes, outputs = weights.abs().max(0)
    labels = classes[-len(weights) :] or [None]
    return [
        NeuronWeight(layer, neuron, weights[outputs[neuron], neuron].item(), labels[outputs[neuron]])
        for neuron in magnitudes.argsort(descending=True, stable=True)[:_LISTED_NEURON_COUNT].tolist()
        if magnitudes[neuron] > 0
    ]
