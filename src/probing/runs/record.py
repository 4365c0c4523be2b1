"""The record of a finished run. Field names are part of the stored format, which docs/outputs.md describes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from probing.analysis.baselines import Baselines, Peak
from probing.analysis.bootstrap import BootstrapDistribution
from probing.analysis.depth.curve import Curve
from probing.analysis.depth.differences import compute_relative_depth
from probing.analysis.depth.points import DepthEstimate, DepthMetrics
from probing.analysis.diagnostics.findings import Finding
from probing.analysis.diagnostics.near_duplicates import NearDuplicateResult
from probing.analysis.evaluation import Evaluation
from probing.analysis.layers import LayerResult, LearningCurve
from probing.analysis.metrics import get_metric_title
from probing.analysis.transfer import TransferResult
from probing.analysis.units import HeadScores, NeuronWeight
from probing.config.schema import Config
from probing.data.parsing.labels import Label, is_conventional_pair
from probing.data.preparation import PreparedData
from probing.interventions.effects import CausalResult
from probing.interventions.erasure.result import ErasureResult
from probing.models.model_info import ModelInfo
from probing.probes.leace import Eraser
from probing.probes.results import LayerProbes
from probing.runs.stored import FORMAT_VERSION
from probing.runtime.files import hash_json
from probing.tokenization.spec import ExtractionSpec


@dataclass(frozen=True)
class DatasetInfo:
    """The identity and row counts of a run's dataset."""

    name: str
    hash: str
    test_hash: str  # Two runs with the same test hash can be compared with paired statistics.
    classes: list[Label]
    source_rows: int
    unlabelled_rows: int
    rows: int
    train_rows: int
    test_rows: int
    test_groups: int
    truncated_rows: int
    sentences: int | None = None  # The sentence count, if each row is a word.
    has_groups: bool = False  # True if the user supplied groups.

    @classmethod
    def from_data(cls, name: str, data: PreparedData, truncated_count: int) -> Self:
        """Summarize `data`, of which `truncated_count` rows exceeded the token limit."""
        examples, test = data.rows, data.rows.select_rows(data.test_indices)
        return cls(
            name=name,
            hash=examples.content_hash,
            test_hash=hash_json([np.asarray(column).tolist() for column in (test.texts, test.targets, test.groups)]),
            classes=list(examples.classes),
            source_rows=examples.source_row_count,
            unlabelled_rows=examples.unlabelled_count,
            rows=len(examples),
            train_rows=len(data.splits[-1].train),
            test_rows=len(test),
            test_groups=len(np.unique(test.groups)),
            truncated_rows=truncated_count,
            sentences=None if examples.sentence_indices is None else len(np.unique(examples.sentence_indices)),
            has_groups=examples.group_names is not None,
        )


@dataclass(frozen=True)
class Timings:
    """The wall-clock duration of each stage, in seconds."""

    load_model: float = 0.0
    generate: float = 0.0
    extract: float = 0.0
    fit: float = 0.0
    causal: float = 0.0
    erasure: float = 0.0
    total: float = 0.0


@dataclass(frozen=True)
class TestSetArrays:
    """The arrays from which reports are drawn. Rows are identified by their index in the source data."""

    rows: np.ndarray
    targets: np.ndarray
    groups: np.ndarray
    decisions: np.ndarray  # [layers, rows]

    # A sample of the test rows, projected onto the principal components of the training rows.
    plotted_rows: np.ndarray
    plotted_targets: np.ndarray
    plane: np.ndarray  # [layers, plotted rows, 2]
    best_components: np.ndarray  # [plotted rows, components], at the best layer.

    trained: np.ndarray  # Hashes that identify the training rows in new data.

    @classmethod
    def from_evaluation(cls, evaluation: Evaluation, data: PreparedData) -> Self:
        """Collect the arrays of the test rows in `evaluation`."""
        test, fitted = evaluation.test, evaluation.fitted
        return cls(
            rows=test.source_indices,
            targets=test.targets,
            groups=test.groups,
            decisions=evaluation.compute_decisions(),
            plotted_rows=data.rows.source_indices[fitted.plotted_indices],
            plotted_targets=data.rows.targets[fitted.plotted_indices],
            plane=fitted.components[..., :2].numpy(),
            best_components=fitted.components[evaluation.best_index].numpy(),
            trained=data.training_hashes,
        )


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """The content of results.json."""

    # The format of the release that computed the run. Saving a migrated run changes only `format_version`.
    original_format_version: int = FORMAT_VERSION
    identity: str
    config: Config
    versions: dict[str, str]
    model: ModelInfo
    cache_hit: bool
    dataset: DatasetInfo
    metric: str
    scale: str | None
    chance: float
    best_layer: int
    peak: Peak
    points: DepthMetrics
    baselines: Baselines
    layers: list[LayerResult]
    transfer: list[TransferResult]
    near_copies: NearDuplicateResult | None
    learning_curve: LearningCurve | None = None
    causal: CausalResult | None = None
    erasure: ErasureResult | None = None
    heads: HeadScores | None = None  # Only for site=attention_heads.
    neurons: list[NeuronWeight] | None = None  # Only for site=mlp_hidden.
    seconds: Timings
    findings: list[Finding]

    @property
    def metric_title(self) -> str:
        """The display name of the main score. Runs are comparable only if this name is the same."""
        scale_suffix = {"log": " of logarithms", "rank": " of ranks"}.get(str(self.scale), "")
        return get_metric_title(self.metric) + (scale_suffix if self.metric == "r2" else "")

    @property
    def positive_class(self) -> Label | None:
        """The class that probabilities, F1 and recall refer to, or None unless there are two classes."""
        return self.dataset.classes[1] if len(self.dataset.classes) == 2 else None

    @property
    def is_positive_class_guessed(self) -> bool:
        """Whether neither the settings nor a convention such as 0/1 or no/yes determines the positive class."""
        dataset = self.config.dataset
        if self.positive_class is None or dataset.positive is not None or dataset.pair:
            return False
        return not is_conventional_pair(*self.dataset.classes)

    @property
    def best_head(self) -> int | None:
        """The head that the probe of `best_layer` reads, or None unless the site is `attention_heads`."""
        return next(layer.best_head for layer in self.layers if layer.layer == self.best_layer)

    @property
    def use_depth(self) -> DepthEstimate | None:
        """The depth at which the model uses the concept, if the causal curve located it."""
        return self.causal.use_depth if self.causal else None

    @property
    def untrained_peak(self) -> float | None:
        """The peak score of the untrained-model baseline, if it was computed."""
        margin = self.peak.lead_over_untrained
        return None if margin is None else self.peak.value - margin.value

    def get_scores(self, metric: str) -> np.ndarray:
        """Return the scores [layers] of `metric`, with NaN for missing values."""
        return np.array([layer.scores.get(metric, math.nan) for layer in self.layers])

    def get_intervals(self, metric: str) -> np.ndarray:
        """Return the confidence intervals [layers, 2] of `metric`, with NaN for missing values."""
        return np.array([layer.intervals.get(metric, (math.nan, math.nan)) for layer in self.layers])


@dataclass(frozen=True, kw_only=True)
class Run(RunSummary):
    """A run summary together with the content of the other files in the output directory."""

    spec: ExtractionSpec
    probes: LayerProbes
    eraser: Eraser | None = None  # One per probed layer. Only runs with `erasure=true` have it.
    predictions: pd.DataFrame
    curve: Curve  # Includes the bootstrap samples, for paired differences.
    arrays: TestSetArrays
    responses: pd.DataFrame | None = None
    subgroups: pd.DataFrame | None = None

    @cached_property
    def resampled_depth(self) -> BootstrapDistribution:
        """The bootstrap distribution of the concept depth, as a fraction of the model's layers."""
        return compute_relative_depth(self.curve, self.config.points, self.identity)

    @property
    def span_column(self) -> str | None:
        """The column of `predictions` with each row's word or span, or None if rows are whole texts."""
        return next((name for name in ("word", "span") if name in self.predictions), None)
