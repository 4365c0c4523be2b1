"""The objectives, gradients and solutions of token-pooled probes, compared with plain PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from probing.config.schema import ProbeConfig
from probing.extraction.storage.token_rows import Segments, TokenRows
from probing.probes.estimators.pooled import PooledEstimator
from probing.probes.optim.losses import create_loss
from probing.probes.optim.token_matrix import TokenMatrix

ROW_COUNT, TRAIN_COUNT, FEATURE_COUNT = 90, 72, 6
EVERY_OBJECTIVE = pytest.mark.parametrize(
    ("pooling", "class_count"), [(pooling, count) for pooling in ("logmeanexp", "attention") for count in (2, 3, 0)]
)


def create_estimator(pooling, class_count, device="cpu", max_probe_count=5, **settings):
    """Return an estimator on rows of 1 to 11 tokens, of which the last one carries the label."""
    torch.manual_seed(0)
    counts = torch.randint(1, 12, (ROW_COUNT,))
    tokens = torch.randn(int(counts.sum()), FEATURE_COUNT)
    labels = torch.arange(ROW_COUNT) % class_count if class_count else torch.rand(ROW_COUNT).double()
    signal = functional.one_hot(labels)[:, 1:] if class_count else labels[:, None]
    tokens[counts.cumsum(0) - 1, : signal.shape[1]] += 4 * signal.float()
    tokens = tokens * torch.logspace(-1, 1, FEATURE_COUNT) + 3
    rows = TokenRows(tokens[None].to(device), Segments(counts.to(device)))
    return PooledEstimator(
        rows.average_tokens(),
        (labels if class_count else 50 * labels + 1000).to(device),
        torch.randperm(ROW_COUNT)[:TRAIN_COUNT].to(device),
        create_loss(class_count),
        ProbeConfig(pooling=pooling, **settings),
        max_probe_count,
        token_rows=rows,
    )


class Reference:
    """The same problem on padded float64 tensors, with autograd and `torch.optim.LBFGS`."""

    def __init__(self, estimator):
        rows = estimator.token_rows.tokens[0].cpu().double().split(estimator.token_rows.segments.token_counts.tolist())
        rows = [rows[index] for index in estimator.train_indices]
        self.std, self.mean = torch.std_mean(torch.cat(rows), 0, correction=0)
        self.tokens = (torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) - self.mean) / self.std
        self.counts = torch.tensor([len(row) for row in rows])[:, None]
        self.is_padding = (torch.arange(self.tokens.shape[1]) >= self.counts)[..., None]
        self.labels, self.pooling = estimator.labels[estimator.train_indices].cpu(), estimator.config.pooling
        self.output_count = 3 if self.labels.max() == 2 else 1
        self.scale, self.shift = torch.std_mean(self.labels) if self.labels.is_floating_point() else (1, 0)

    def standardize_weights(self, probe):
        bias = (probe.bias[0] + probe.weight[0] @ self.mean - self.shift)[:, None]
        weights = torch.cat([probe.weight[0] * self.std, bias], 1) / self.scale
        if self.pooling == "logmeanexp":
            return weights
        return torch.cat([weights, functional.pad(probe.query[0] * self.std, (0, 1))])

    def compute_logits(self, weights):
        scores, bias = self.tokens @ weights[:, :-1].T, weights[: self.output_count, -1]
        if self.pooling == "logmeanexp":
            return 2 * ((scores / 2).masked_fill(self.is_padding, -torch.inf).logsumexp(1) - self.counts.log()) + bias
        values, keys = scores.chunk(2, -1)
        return (keys.masked_fill(self.is_padding, -torch.inf).softmax(1) * values).sum(1) + bias

    def compute_losses(self, weights):
        logits = self.compute_logits(weights)
        if self.labels.is_floating_point():
            return (logits[:, 0] - (self.labels - self.shift) / self.scale).square() / 2
        if self.output_count == 1:
            return functional.binary_cross_entropy_with_logits(logits[:, 0], self.labels.double(), reduction="none")
        return functional.cross_entropy(logits, self.labels, reduction="none")

    def compute_objective(self, weights, mask, C):
        return self.compute_losses(weights)[mask].sum() + weights[:, :-1].square().sum() / (2 * C)

    def fit_weights(self, mask, C):
        channel_count = self.output_count * (2 if self.pooling == "attention" else 1)
        weights = torch.zeros(channel_count, FEATURE_COUNT + 1, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([weights], max_iter=200, history_size=10, line_search_fn="strong_wolfe")

        def compute_gradient():
            optimizer.zero_grad()
            objective = self.compute_objective(weights, mask, C)
            objective.backward()
            return objective

        optimizer.step(compute_gradient)
        return weights.detach()


@EVERY_OBJECTIVE
def test_objective_and_gradient_match_autograd(pooling, class_count, device):
    estimator = create_estimator(pooling, class_count, device)
    reference, masks = Reference(estimator), torch.rand(2, TRAIN_COUNT) < 0.7
    problem = estimator.build_problem(estimator.labels[estimator.train_indices].expand(2, -1), masks.to(device), 0.5)
    weights = torch.randn(problem.build_initial_weights().shape)
    state = problem.build_state(weights.to(device))
    objectives, gradients = state.objective.flatten().cpu().double(), problem.compute_gradient(state).cpu().double()
    for probe_weights, mask, objective, gradient in zip(weights.double(), masks, objectives, gradients):
        expected = reference.compute_objective(probe_weights.requires_grad_(), mask, 0.5)
        torch.testing.assert_close(objective, expected.detach(), rtol=1e-5, atol=0)
        torch.testing.assert_close(gradient, torch.autograd.grad(expected, probe_weights)[0], rtol=1e-4, atol=1e-4)


@EVERY_OBJECTIVE
def test_fit_is_no_worse_than_torch_lbfgs(pooling, class_count, device):
    estimator, C = create_estimator(pooling, class_count, device), 0.5
    reference, masks = Reference(estimator), torch.arange(TRAIN_COUNT) >= torch.tensor([[0], [15]])
    result = estimator.fit_subsets(masks.to(device), torch.tensor([C]))
    assert result.converged.all()
    for probe, mask, objective in zip(result.probes, masks, result.objective[0].cpu()):
        weights = reference.fit_weights(mask, C)
        assert objective <= (1 + 1e-5) * reference.compute_objective(weights, mask, C) * reference.scale**2
        # The reported objective and the logits belong to the returned probe.
        weights = reference.standardize_weights(probe.to("cpu", torch.float64))
        assert objective.item() == pytest.approx(
            reference.compute_objective(weights, mask, C).item() * float(reference.scale**2), rel=1e-5
        )
        logits = probe.compute_row_logits(estimator.token_rows)[0, estimator.train_indices].cpu()
        expected = reference.compute_logits(weights)
        torch.testing.assert_close((logits - reference.shift) / reference.scale, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("pooling", "max_probe_count"), [("logmeanexp", 3), ("attention", 2)])
def test_search_matches_exhaustive_search(pooling, max_probe_count):
    grid = [0.001, 0.03, 1.0]
    estimator = create_estimator(pooling, 2, max_probe_count=max_probe_count, C=grid)
    reference, masks = Reference(estimator), torch.arange(TRAIN_COUNT) % 3 != torch.arange(3)[:, None]
    losses = [
        sum(reference.compute_losses(reference.fit_weights(mask, C))[~mask].sum() for mask in masks) / TRAIN_COUNT
        for C in grid
    ]
    search = estimator.search_regularization(masks)
    assert search.C.item() == grid[np.argmin(losses)] and search.converged.all()
    assert search.loss.item() == pytest.approx(min(losses).item(), rel=0.01)


@pytest.mark.parametrize(("row_count", "basis_count"), [(4, 1), (4, 2), (20, 2)])
def test_preconditioner_inverts_the_gauss_newton_matrix(row_count, basis_count):
    torch.manual_seed(0)
    tokens, weights = torch.randn(3 * row_count, FEATURE_COUNT), torch.rand(basis_count, 3, 3 * row_count)
    matrix, gradient = TokenMatrix(tokens, Segments(torch.full((row_count,), 3))), torch.randn(2, 3, FEATURE_COUNT + 1)
    sums = (weights[..., None] * functional.pad(tokens, (0, 1), value=1)).unflatten(2, (row_count, 3)).sum(3)
    hessian = sums.mT @ sums + torch.tensor([*[5.0] * FEATURE_COUNT, 1]).diag()
    expected = (hessian.inverse() @ gradient[..., None])[..., 0]
    actual = matrix.build_preconditioner(weights, torch.tensor(5.0))(gradient)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("losses", "expected_C", "expected_count"),
    [([69, 69, 72, 50, 60, 40], 0.1, 5), ([69, 70, 80, 90, 99, 99], 1e-4, 3)],
)
def test_search_stops_at_a_clear_rise_of_the_held_out_loss(losses, expected_C, expected_count, monkeypatch):
    solved_grid, solve_folds = [], PooledEstimator._solve_folds

    def replace_loss(estimator, masks, C, *args):
        solved_grid.append(C)
        return solve_folds(estimator, masks, C, *args)._replace(held_out_loss=losses[len(solved_grid) - 1])

    monkeypatch.setattr(PooledEstimator, "_solve_folds", replace_loss)
    masks = torch.arange(TRAIN_COUNT) % 3 != torch.arange(3)[:, None]
    assert create_estimator("logmeanexp", 2).search_regularization(masks).C.item() == expected_C
    assert len(solved_grid) == expected_count


def test_constant_targets_and_large_logits_stay_finite():
    estimator = create_estimator("logmeanexp", 0, standardize=False)
    estimator.token_rows.tokens.mul_(1000)
    labels = torch.stack([estimator.labels[estimator.train_indices], estimator.labels[:1].expand(TRAIN_COUNT)])
    result = estimator.fit(labels, torch.ones_like(labels, dtype=torch.bool), torch.tensor([1.0]))
    assert result.converged[0, 1] and result.objective.isfinite().all()
    assert torch.allclose(result.probes[1].compute_row_logits(estimator.token_rows), estimator.labels[0])
