"""One layer's log-mean-exp probes as a loop of `torch.optim.LBFGS` fits on unpadded float32 tokens.

The search is the package's: the same warm-started path, early stopping and convergence criterion.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from probing.probes.estimators.pooled import SCORING_TOLERANCE
from probing.probes.optim.pooled_solver import TEMPERATURE
from probing.probes.optim.search import OVERFIT_RATIO
from probing.probes.optim.solver import TOLERANCE


class Documents(NamedTuple):
    tokens: Tensor  # [tokens, features], standardized.
    mask: Tensor  # [rows, max tokens], False for padding.
    labels: Tensor  # [rows]

    def select_rows(self, is_selected: Tensor) -> "Documents":
        is_token_selected = is_selected.repeat_interleave(self.mask.sum(1))
        return Documents(self.tokens[is_token_selected], self.mask[is_selected], self.labels[is_selected])

    def compute_logits(self, weights: Tensor) -> Tensor:
        scores = torch.full(self.mask.shape, -torch.inf).masked_scatter(self.mask, self.tokens @ weights[:-1])
        return TEMPERATURE * ((scores / TEMPERATURE).logsumexp(1) - self.mask.sum(1).log()) + weights[-1]

    def compute_loss(self, logits: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, self.labels.float(), reduction="sum")


class _StopFitting(Exception):
    """Ends `LBFGS.step` from inside its closure, which avoids the extra evaluation that each new step would cost."""


def fit_probe(
    train: Documents, C: float, start: Tensor, tolerance: float, held_out: Documents | None = None, max_loss: float = 0
) -> tuple[Tensor, float]:
    """Return the weights and the objective. The fit stops early once the loss on `held_out` exceeds `max_loss`."""
    weights, objectives = start.clone().requires_grad_(), []
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=2000, tolerance_grad=0, tolerance_change=0, history_size=20, line_search_fn="strong_wolfe"
    )

    def compute_gradient() -> Tensor:
        optimizer.zero_grad()
        logits = train.compute_logits(weights)
        objective = train.compute_loss(logits) + weights[:-1].square().sum() / (2 * C)
        objective.backward()
        objectives.append(objective.item())
        if len(objectives) > 1 and objectives[-1] <= (1 + 1e-6) * min(objectives):
            with torch.no_grad():
                curvature = (logits.sigmoid() * (-logits).sigmoid()).sum()
                gap = (C * weights.grad[:-1].square().sum() + weights.grad[-1].square() / curvature) / 2
                checks_loss = held_out is not None and len(objectives) % 4 == 0
                if gap <= tolerance * objective or (
                    checks_loss and held_out.compute_loss(held_out.compute_logits(weights)) > max_loss
                ):
                    raise _StopFitting
        return objective

    try:
        optimizer.step(compute_gradient)
    except _StopFitting:
        return weights.detach(), objectives[-1]
    return weights.detach(), min(objectives)


def search_and_fit(
    tokens: Tensor, token_counts: Tensor, labels: Tensor, control_labels: Tensor, folds: Tensor, grid: list[float]
) -> tuple[float, float]:
    """Select C, and fit the probe and its control on the training rows. Return C and the probe's objective."""
    centered = tokens - tokens.mean(0)
    mask = torch.arange(int(token_counts.max())) < token_counts[:, None]
    documents = Documents(centered.div_(centered.square().mean(0).sqrt()), mask, labels)
    splits = [(documents.select_rows(folds != fold), documents.select_rows(folds == fold)) for fold in folds.unique()]
    zeros = torch.zeros(tokens.shape[1] + 1)
    weights, best_weights, best_losses, best_C = [zeros] * len(splits), [], [math.inf] * len(splits), grid[0]
    for C in grid:
        weights = [
            fit_probe(train, C, start, SCORING_TOLERANCE, held_out, OVERFIT_RATIO * best_loss)[0]
            for (train, held_out), start, best_loss in zip(splits, weights, best_losses)
        ]
        losses = [rows.compute_loss(rows.compute_logits(fitted)).item() for (_, rows), fitted in zip(splits, weights)]
        if sum(losses) < sum(best_losses):
            best_weights, best_losses, best_C = weights, losses, C
        elif sum(losses) > OVERFIT_RATIO * sum(best_losses):
            break
    fit_probe(documents._replace(labels=control_labels), best_C, zeros, SCORING_TOLERANCE)
    return best_C, fit_probe(documents, best_C, torch.stack(best_weights).mean(0), TOLERANCE)[1]
