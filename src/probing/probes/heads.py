"""One probe per attention head, and the selection of each layer's best head on the training rows.

The heads of all layers are fitted as one batch, in which they take the role of layers. The selected probes are then
widened to the layer's features with zero weights, so that storage and inference treat them like any other probe.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import Split
from probing.models.projections import ProjectionShape
from probing.probes.cross_validation import SplitFitResult, fit_split
from probing.probes.optim.losses import Loss
from probing.probes.probe import Probe


@dataclass(frozen=True)
class HeadFitResult:
    """The results of every head. The first axis is the heads of all layers, ordered by layer."""

    logits: Tensor  # [heads, test rows, outputs], with the test rows of all splits concatenated.
    # Each of these is [heads], and belongs to the last split.
    search_loss: Tensor
    C: Tensor
    objective: Tensor
    best_heads: Tensor  # [layers]: the index of each layer's selected head within that layer.

    @classmethod
    def concatenate_splits(cls, results: Sequence[Self]) -> Self:
        """Combine the results of the same heads for each split."""
        return replace(results[-1], logits=torch.cat([result.logits for result in results], 1))

    @classmethod
    def concatenate_layers(cls, results: Sequence[Self]) -> Self:
        """Concatenate `results` along the head axis."""
        return cls(*(torch.cat([getattr(result, field.name) for result in results]) for field in fields(cls)))


def fit_heads(
    activations: Tensor,
    shapes: Sequence[ProjectionShape],
    labels: Tensor,
    split: Split,
    loss: Loss,
    config: ProbeConfig,
    max_probe_count: int,
) -> tuple[SplitFitResult, HeadFitResult]:
    """Fit every head as `fit_split` fits a layer, and select each layer's head with the lowest cross-validated loss.

    The control selects its own head, by its loss on the control labels. `shapes` has the heads of each layer of
    `activations` [layers, rows, features]. The other arguments are those of `fit_split`.

    Returns:
        The fit of each layer's best head, whose probes take the layer's activations, and the results of all heads.
    """
    head_activations = split_heads(activations, shapes)
    fit = fit_split(head_activations, labels, split, loss, config, max_probe_count, cross_validates_control=True)
    assert fit.control_search_loss is not None
    head_counts = [shape.head_count for shape in shapes]
    offsets = [0, *accumulate(head_counts[:-1])]

    def select_heads(losses: Tensor) -> list[int]:
        return [offset + int(layer.argmin()) for offset, layer in zip(offsets, losses.cpu().split(head_counts))]

    def widen_probe[ProbeType: Probe](probe: ProbeType, indices: list[int]) -> ProbeType:
        slices = [shape.get_head_slice(index - offset) for index, offset, shape in zip(indices, offsets, shapes)]
        return probe.select_layers(indices).widen_inputs(slices, activations.shape[2])

    best_indices = select_heads(fit.search_loss)
    layer_fit = SplitFitResult(
        probe=widen_probe(fit.probe, best_indices),
        control=widen_probe(fit.control, select_heads(fit.control_search_loss)),
        pca_projection=widen_probe(fit.pca_projection, best_indices),
        fold_logits=fit.fold_logits[best_indices],
        prefix_probes=[widen_probe(probe, best_indices) for probe in fit.prefix_probes],
        C=fit.C[best_indices],
        search_loss=fit.search_loss[best_indices],
        objective=fit.objective[best_indices],
        converged=torch.stack([layer.all() for layer in fit.converged.split(head_counts)]),
    )
    return layer_fit, HeadFitResult(
        logits=fit.probe(head_activations)[:, split.test].cpu(),
        search_loss=fit.search_loss.cpu(),
        C=fit.C.cpu(),
        objective=fit.objective.cpu(),
        best_heads=torch.tensor(best_indices) - torch.tensor(offsets),
    )


def split_heads(activations: Tensor, shapes: Sequence[ProjectionShape]) -> Tensor:
    """Convert activations [layers, rows, features] to [heads, rows, head size]. Smaller heads are padded with zeros."""
    head_counts, max_head_size = [shape.head_count for shape in shapes], max(shape.head_size for shape in shapes)
    heads = activations.new_zeros(sum(head_counts), activations.shape[1], max_head_size)
    for layer_heads, layer, shape in zip(heads.split(head_counts), activations, shapes):
        layer_heads[..., : shape.head_size] = shape.view_heads(layer)
    return heads
