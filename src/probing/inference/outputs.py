"""Predictions and evaluation scores of stored probes, shared by `Result` and `probing-apply`."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from probing.data.examples import Examples
from probing.data.parsing.labels import match_labels
from probing.data.transfer import TransferSet
from probing.extraction.extractor import ActivationExtractor
from probing.inference.evaluation import evaluate_logits
from probing.inference.runner import ProbeRunner
from probing.runs.evaluation_result import EvaluationResult
from probing.runs.exported import ExportedProbe, ProbeSource
from probing.runs.record import Run
from probing.runtime.errors import ProbingError


@dataclass(frozen=True)
class ProbeOutputs:
    """The logits of a run's probes on new rows. One extraction serves both `predict` and `evaluate`."""

    run: ProbeSource
    layers: list[int]
    logits: Tensor  # [layers, rows, outputs]
    # Both are None if the logits were computed from the caller's activations.
    runner: ProbeRunner | None = None
    examples: Examples | None = None

    @classmethod
    def from_examples(
        cls, runner: ProbeRunner, examples: Examples, layers: list[int], extractor: ActivationExtractor | None = None
    ) -> Self:
        """Run the model on `examples` and apply the probes of `layers`. Passing their `extractor` reuses its tokens."""
        examples = runner.add_responses(examples)
        return cls(runner.run, layers, runner.compute_logits(examples, layers, extractor), runner, examples)

    @classmethod
    def from_activations(cls, run: ProbeSource, activations: Tensor, layer: int | None = None) -> Self:
        """Apply the probe of `layer`, or by default all probes, to `activations` `[layers, rows, features]`."""
        if run.spec.is_token_pooled:
            raise ProbingError(
                f"The probes were trained with position={run.spec.position}, so they need each row's tokens. "
                "Pass texts instead of activations."
            )
        activations, probes = select_probed_layers(run, activations), run.probes
        if layer is None:
            return cls(run, probes.layers, probes.probe(activations.cpu()))
        layer_activations = activations[probes.layers.index(layer), None]
        return cls(run, [layer], probes.select_layers([layer])(layer_activations.cpu()))

    def predict(self, layer: int, false_positive_rate: float | None = None) -> pd.DataFrame:
        """Return the predictions of the probe of `layer`, preceded by `row` and `word` for word-level examples."""
        logits = self.logits[self.layers.index(layer)]
        predictions = self.run.probes.build_prediction_table(logits, layer, false_positive_rate)
        generation = self.run.spec.generation
        if generation and self.examples is not None and self.examples.responses is not None:
            predictions.insert(0, "response", [response.text for response in self.examples.responses])
            if generation.sample_count > 1:
                predictions.insert(0, "sample", [response.sample_index for response in self.examples.responses])
                predictions.insert(0, "row", np.arange(len(predictions)) // generation.sample_count)
        if self.examples is None or not self.examples.by_word:
            return predictions
        words = pd.DataFrame({"row": self.examples.sentence_indices, "word": self.examples.get_span_texts()})
        return words.join(predictions)

    def evaluate(self, evaluation_set: TransferSet) -> EvaluationResult:
        """Score each layer's logits against `evaluation_set`, which must have been built from the same rows."""
        assert isinstance(self.run, Run)
        return evaluate_logits(self.run, evaluation_set, self.logits, self.layers, self.runner)


def resolve_probe_layer(
    run: ProbeSource, layer: int | None, false_positive_rate: float | None = None, positive: object = None
) -> int:
    """Return `layer`, or the best layer if it is None, after checking that it has a probe.

    `false_positive_rate` and `positive` are validated here too, so that they raise `ProbingError` before a model loads.
    """
    if layer is not None and (np.ndim(layer) or layer not in run.probes.layers):
        raise ProbingError(f"There is no probe for layer {layer}. The run has layers {run.probes.layers}.")
    layer = run.best_layer if layer is None else int(layer)
    if false_positive_rate is not None:
        run.probes.compute_threshold(layer, false_positive_rate)
    _check_positive_class(run, false_positive_rate, positive)
    return layer


def resolve_false_positive_rate(run: ProbeSource, false_positive_rate: float | None) -> float | None:
    """Return `false_positive_rate`, or if it is None, the rate with which the probe was exported, if any."""
    if false_positive_rate is None and isinstance(run, ExportedProbe):
        return run.false_positive_rate
    return false_positive_rate


def _check_positive_class(run: ProbeSource, false_positive_rate: float | None, positive: object) -> None:
    """Raise `ProbingError` if `positive` is not the run's positive class, or a threshold would rely on a guess."""
    classes = list(run.probes.decoder.classes)
    if positive is None:
        if false_positive_rate is not None and run.is_positive_class_guessed:
            raise ProbingError(
                f"false_positive_rate={false_positive_rate:g} depends on the positive class, which this run guessed "
                f"to be {classes[1]!r}. To detect {classes[1]!r}, pass positive={classes[1]!r} (--positive). To detect "
                f"{classes[0]!r}, retrain with positive={classes[0]!r} (dataset.positive)."
            )
        return
    (class_index,) = match_labels([positive], classes)
    if len(classes) != 2 or class_index < 0:
        raise ProbingError(
            f"positive={positive!r} must be one of exactly two classes, but the run has the classes {classes[:9]}."
        )
    if class_index == 0:
        raise ProbingError(
            f"positive={positive!r} differs from the positive class of the probes, {classes[1]!r}. Retrain with "
            f"positive={classes[0]!r} (dataset.positive)."
        )


def select_probed_layers(run: ProbeSource, activations: Tensor) -> Tensor:
    """Return the activations at the layers that have probes, given those at these layers or at all of the model's."""
    layer_count, feature_count = len(run.probes.layers), run.probes.feature_count
    if len(activations) == run.model.layers != layer_count:
        activations = activations[run.probes.layers]
    if (len(activations), activations.shape[2]) != (layer_count, feature_count):
        raise ProbingError(
            f"The probes expect activations of shape [{layer_count}, rows, {feature_count}], got "
            f"{list(activations.shape)}."
        )
    return activations
