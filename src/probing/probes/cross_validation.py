"""The fits that one train/test split requires, for any kind of probe."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from probing.config.schema import ProbeConfig
from probing.data.splitting.splits import Split
from probing.extraction.storage.token_rows import TokenRows
from probing.probes.estimator import Estimator
from probing.probes.estimators.pooled import PooledEstimator
from probing.probes.estimators.registry import get_estimator_class
from probing.probes.linear import LinearProbe
from probing.probes.optim.losses import Loss
from probing.probes.pooled import compute_logits
from probing.probes.probe import Probe


@dataclass(frozen=True)
class SplitFitResult:
    """The probes that were fitted on the training rows of one split."""

    probe: Probe
    control: Probe  # The same kind of probe, trained on the control labels.
    pca_projection: LinearProbe  # Projects onto the leading principal components of the training rows.
    fold_logits: Tensor  # [layers, folds, training rows]: the first output of the probe that held out each fold.
    prefix_probes: list[Probe]  # One for each of `Split.prefix_masks`, for the description length.

    # Each of these is [layers].
    C: Tensor
    search_loss: Tensor  # The mean loss on held-out training rows at the selected C.
    objective: Tensor
    converged: Tensor
    control_search_loss: Tensor | None = None  # `search_loss` for the control labels, if it was requested.


def fit_split(
    activations: Tensor,
    labels: Tensor,
    split: Split,
    loss: Loss,
    config: ProbeConfig,
    max_probe_count: int,
    token_rows: TokenRows | None = None,
    cross_validates_control: bool = False,
) -> SplitFitResult:
    """Select C by cross-validation, then fit the probe, its control and the description length's probes.

    Args:
        activations: [layers, rows, features]. Only the rows in `split.train` are used.
        labels: [rows], class indices or regression targets.
        split: The training rows, with their folds, control labels and prefixes.
        loss: The loss of the task.
        config: The probe settings. `config.kind` selects the estimator.
        max_probe_count: The maximum number of probes per layer in one batch.
        token_rows: For a token-pooled position, the tokens of a single layer, whose row means are `activations`.
        cross_validates_control: Whether to compute `control_search_loss`, at the C that the true labels selected.
    """
    train_indices, folds, control_indices, prefix_masks = (
        torch.as_tensor(array, device=activations.device)
        for array in (split.train, split.search_folds, split.control_indices, split.prefix_masks)
    )
    create_estimator = (
        partial(PooledEstimator, token_rows=token_rows) if token_rows else get_estimator_class(config.kind)
    )
    estimator = create_estimator(
        activations, labels, train_indices, loss, config, max_probe_count, split.train_groups, split.seed
    )

    fold_masks = folds != torch.arange(int(split.search_folds.max()) + 1, device=folds.device)[:, None]
    search = estimator.search_regularization(fold_masks)

    train_labels = labels[train_indices]
    batch_labels = torch.stack([train_labels, train_labels[control_indices]])
    final = estimator.fit(batch_labels, torch.ones_like(batch_labels, dtype=torch.bool), search.C, search.warm_start)
    converged = search.converged & final.converged.all(1)

    prefix_probes: list[Probe] = []
    if len(prefix_masks):
        prefix_probes, _, prefix_converged = estimator.fit_subsets(prefix_masks, search.C)
        converged &= prefix_converged.all(1)

    control_search_loss = None
    if cross_validates_control:
        control_search_loss = _compute_held_out_loss(estimator, batch_labels[1], fold_masks, search.C)

    return SplitFitResult(
        probe=final.probes[0],
        control=final.probes[1],
        pca_projection=estimator.standardized.build_pca_projection(),
        fold_logits=search.fold_logits,
        prefix_probes=prefix_probes,
        C=search.C,
        search_loss=search.loss,
        objective=final.objective[:, 0],
        converged=converged,
        control_search_loss=control_search_loss,
    )


def _compute_held_out_loss(estimator: Estimator, labels: Tensor, fold_masks: Tensor, C: Tensor) -> Tensor:
    """Return the mean cross-validated loss [layers] of probes that are fitted on `labels` [training rows]."""
    total_loss = torch.zeros_like(C)
    for masks in fold_masks.split(estimator.max_probe_count):
        for probe, mask in zip(estimator.fit(labels.expand(len(masks), -1), masks, C).probes, masks):
            logits = probe(estimator.activations[:, estimator.train_indices[~mask]])
            total_loss += estimator.loss.compute_loss(logits.mT, estimator.loss.encode_labels(labels[~mask])).sum(
                (1, 2)
            )
    return total_loss / len(labels)


def evaluate_prefix_probes(
    probes: list[Probe], inputs: Tensor | TokenRows, labels: Tensor, split: Split, loss: Loss, class_count: int
) -> tuple[Tensor, Tensor]:
    """Compute the learning curve's logits and the online code length of the training labels.

    The first block of training rows is encoded with a uniform code, and each later block with the probe that was
    trained on all earlier blocks (Voita and Titov 2020).

    Returns:
        The test rows' logits [layers, prefixes, test rows, outputs], and the code length in bits [layers].
    """
    first_block_nats = int(split.prefix_masks[0].sum()) * math.log(class_count)
    block_nats = []
    next_masks = [*split.prefix_masks[1:], np.ones(len(split.train), bool)]
    test_logits = []
    for probe, mask, next_mask in zip(probes, split.prefix_masks, next_masks):
        logits, block_indices = compute_logits(probe, inputs), split.train[next_mask & ~mask]
        test_logits.append(logits[:, split.test].float())
        targets = loss.encode_labels(labels[block_indices])
        block_nats.append(loss.compute_loss(logits[:, block_indices].mT, targets).sum((1, 2)))
    return torch.stack(test_logits, 1), (first_block_nats + torch.stack(block_nats).sum(0)) / math.log(2)
