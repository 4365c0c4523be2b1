"""The adjusted scores: the probes are fitted again on activations from which the covariates are erased."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import override

import torch
from torch import Tensor

from probing.analysis.bootstrap import BootstrapDistribution, Interval
from probing.analysis.covariates import choose_knot_count, encode_covariates
from probing.analysis.diagnostics.covariates import (
    check_category_coverage,
    check_erased_dimensions,
    check_probe_linearity,
)
from probing.analysis.diagnostics.findings import Finding
from probing.analysis.evaluation import Evaluation
from probing.analysis.layers import ADJUSTED_SCORE, LayerResult
from probing.config.schema import Config
from probing.data.preparation import PreparedData
from probing.extraction.storage.activations import Activations
from probing.models.projections import ProjectionShape
from probing.pipeline.extraction import ModelOutputs
from probing.pipeline.fitting import run_trainer
from probing.probes.leace import fit_eraser
from probing.probes.module import ProbeTrainingModule

# A feature that keeps less of its std has only rounding error left, which still depends on the covariates.
_MIN_REMAINING_STD_FRACTION = 1e-3


@dataclass(frozen=True)
class CovariateSection:
    """The adjusted scores [layers], or None if the run has no covariates."""

    scores: BootstrapDistribution | None = None
    findings: Sequence[Finding] = ()

    def add_to_layers(self, layers: list[LayerResult]) -> list[LayerResult]:
        """Return `layers` with the adjusted score among the scores of each."""
        if self.scores is None:
            return layers
        return [
            replace(
                layer,
                scores={**layer.scores, ADJUSTED_SCORE: score},
                intervals={**layer.intervals, ADJUSTED_SCORE: Interval(*bounds)},
            )
            for layer, score, bounds in zip(layers, self.scores.value.tolist(), self.scores.compute_interval().tolist())
        ]


@dataclass(frozen=True, kw_only=True)
class _ErasedActivations(Activations):
    """Activations that pass through LEACE as they are read. The eraser reads neither labels nor test rows."""

    covariates: Tensor  # [rows, columns]
    train_indices: Tensor

    @override
    def read_layers(self, layers: Sequence[int], device: torch.device) -> Tensor:
        erased = torch.zeros(len(layers), len(self), self.feature_count, device=device)
        train_indices = self.train_indices.to(device)
        for layer, output in zip(layers, erased):
            activations = super().read_layers([layer], device).float()
            # Each head has its own eraser, because an eraser of the whole layer would mix the heads' features.
            shape = self.head_shapes[layer] if self.head_shapes else ProjectionShape(1, self.feature_count)
            heads = shape.view_heads(activations[0])
            shape.view_heads(output).copy_(fit_eraser(heads, self.covariates, train_indices)(heads))
            std, original_std = output[train_indices].std(0), activations[0, train_indices].std(0)
            output.masked_fill_(std <= _MIN_REMAINING_STD_FRACTION * original_std, 0)
        return erased


def analyze_covariates(
    evaluation: Evaluation, outputs: ModelOutputs, data: PreparedData, config: Config
) -> CovariateSection:
    """Score each layer without `dataset.covariates`. Each split fits its own eraser, and selects C again."""
    if not data.rows.get_metadata("covariates"):
        return CovariateSection()
    activations, split_logits = outputs.activations, []
    assert isinstance(activations, Activations)  # The config rejects covariates with a token-pooled position.
    head_sizes = [shape.head_size for shape in (activations.head_shapes or {}).values()]
    feature_count = min(head_sizes, default=activations.feature_count)
    knot_count = choose_knot_count(feature_count)
    for split in data.splits:
        if not len(split.test):
            continue
        erased = _ErasedActivations(
            **{field.name: getattr(activations, field.name) for field in fields(activations)},
            covariates=torch.tensor(encode_covariates(data.rows, split.train, knot_count)),
            train_indices=torch.tensor(split.train),
        )
        split_data = replace(data, splits=[split.without_prefix_masks()])
        module = ProbeTrainingModule(split_data, erased, [], evaluation.metric_name, config.probe)
        run_trainer(module, outputs.device, [])
        split_logits.append(module.collect_results().logits)
    predictions = evaluation.predictions.with_logits(torch.cat(split_logits, 1))
    return CovariateSection(
        predictions.resample_scores(evaluation.metric, evaluation.bootstrap),
        [
            *check_category_coverage(data),
            *check_erased_dimensions(data, feature_count),
            *check_probe_linearity(evaluation.fitted.probes.probe),
        ],
    )
