"""The probes' predictions for the test rows, and the resulting main score of each layer."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from probing.analysis.bootstrap import Bootstrap
from probing.analysis.depth.curve import Curve
from probing.analysis.metrics import Metric, get_task_metrics
from probing.analysis.predictions import Predictions
from probing.config.schema import Config
from probing.data.examples import LabelledExamples
from probing.data.preparation import PreparedData
from probing.probes.results import FittedProbes


@dataclass(frozen=True)
class Evaluation:
    """The test predictions and scores of a run. The test rows of all splits are concatenated in split order."""

    fitted: FittedProbes
    test: LabelledExamples
    split_sizes: list[int]  # The number of test rows in each split.
    metric_name: str
    metric: Metric
    bootstrap: Bootstrap  # Resamples of the test groups, shared by all scores.
    predictions: Predictions  # For every probed layer.
    control_predictions: Predictions
    best_layer_predictions: Predictions  # For each row, at its entry of `selected_layers`.
    selected_layers: np.ndarray  # For each row, the layer that its split selected.
    best_index: int  # The index in `curve.layers` selected by the last split, whose probes are saved.
    curve: Curve

    @property
    def best_layer(self) -> int:
        return self.curve.layers[self.best_index]

    def build_prediction_table(self, data: PreparedData, config: Config) -> pd.DataFrame:
        """Return the contents of predictions.csv: each test row's label, and its prediction at the selected layer."""
        examples = data.rows.with_noise(config.noise, config.seed).select_rows(data.test_indices)
        split_logits = self.best_layer_predictions.logits[0].split(self.split_sizes)
        texts = examples.texts
        if examples.noise is not None and examples.conversations is not None:
            pairs = zip(examples.conversations, examples.noise)
            texts = np.array([conversation.with_noise(noise).transcript for conversation, noise in pairs], object)
        elif examples.noise is not None:
            texts = examples.noise + texts
        labels = np.array(examples.classes)[examples.targets] if examples.classes else examples.targets
        table = pd.DataFrame(
            {"row": examples.source_indices, "text": texts, "label": labels, "layer": self.selected_layers}
        )
        if examples.spans is not None:
            table.insert(2, "word" if examples.by_word else "span", examples.get_span_texts())
        if examples.responses is not None:
            table.insert(2, "response", [response.text for response in examples.responses])
        split_tables = [decoder.to_table(logits) for decoder, logits in zip(self.fitted.decoders, split_logits)]
        return table.join(pd.concat(split_tables, ignore_index=True)).sort_values(
            "row", kind="stable", ignore_index=True
        )

    def compute_decisions(self) -> np.ndarray:
        """Return the predicted class indices, or the predicted targets in their original units, as [layers, rows]."""
        split_logits = self.fitted.logits.split(self.split_sizes, 1)
        decisions = [decoder.decode_logits(logits) for decoder, logits in zip(self.fitted.decoders, split_logits)]
        return np.concatenate(decisions, 1).astype(np.int16 if self.test.classes else np.float64)


def evaluate_probes(
    fitted: FittedProbes, data: PreparedData, metric_name: str, layer_count: int, config: Config, device: torch.device
) -> Evaluation:
    """Score the probes on the test rows. `layer_count` counts all of the model's layers, including unprobed ones."""
    test_examples, layers = data.rows.select_rows(data.test_indices), fitted.probes.layers
    metric = get_task_metrics(bool(test_examples.classes))[metric_name]
    bootstrap = Bootstrap(test_examples.groups, config.resamples, config.seed, device)
    split_sizes = [len(split.test) for split in data.splits]
    split_targets = [data.rows.targets[split.test] for split in data.splits]
    predictions = Predictions.from_splits(fitted.logits, fitted.decoders, split_targets)

    # Each split selects a layer on its training rows, so that no test row influences the layer at which it is scored.
    split_layer_indices = fitted.search_loss.argmin(0).numpy()
    row_layer_indices = np.repeat(split_layer_indices, split_sizes)
    best_layer_logits = fitted.logits[torch.as_tensor(row_layer_indices), torch.arange(len(test_examples))]
    best_layer_predictions = predictions.with_logits(best_layer_logits[None])

    scores = predictions.resample_scores(metric, bootstrap)
    peak = best_layer_predictions.resample_scores(metric, bootstrap)[0]
    return Evaluation(
        fitted=fitted,
        test=test_examples,
        split_sizes=split_sizes,
        metric_name=metric_name,
        metric=metric,
        bootstrap=bootstrap,
        predictions=predictions,
        control_predictions=_build_control_predictions(fitted, data),
        best_layer_predictions=best_layer_predictions,
        selected_layers=np.array(layers)[row_layer_indices],
        best_index=int(split_layer_indices[-1]),
        curve=Curve(scores, peak, predictions.compute_chance_level(metric), layers, layer_count),
    )


def _build_control_predictions(fitted: FittedProbes, data: PreparedData) -> Predictions:
    """Pair the control probes' logits with their targets.

    A control trained on shuffled labels is scored against the true labels. A control task is scored against the labels
    that it assigns to the test rows.
    """
    decoders, split_targets = [], []
    for decoder, split in zip(fitted.decoders, data.splits):
        train_targets = data.rows.targets[split.train]
        decoders.append(decoder.with_control_fractions(train_targets[split.control_indices]))
        if split.test_control_indices is None:
            split_targets.append(data.rows.targets[split.test])
        else:
            split_targets.append(train_targets[split.test_control_indices])
    return Predictions.from_splits(fitted.control_logits, decoders, split_targets)
