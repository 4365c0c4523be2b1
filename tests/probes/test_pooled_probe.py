"""Fitted token-pooled probes, compared with their formulas in plain PyTorch."""

import pytest
import torch

from probing.probes.pooled import POOLED_PROBES, AttentionProbe, LogMeanExpProbe

pytestmark = pytest.mark.parametrize("pooling", POOLED_PROBES)

MASK = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1, 1, 0, 0, 1, 1, 0], [0, 0, 0, 0, 0, 0, 1]]).bool()


def make_probe(pooling):
    torch.manual_seed(0)
    shared = torch.randn(2, 3, 5), torch.randn(2, 3).double(), torch.tensor([7, 7])
    if pooling == "attention":
        return AttentionProbe(*shared, query=torch.randn(2, 3, 5))
    return LogMeanExpProbe(*shared, temperature=torch.tensor([1.0, 2.5]))


def pool_with_formula(probe, tokens, token_scores):
    if isinstance(probe, AttentionProbe):
        return ((tokens @ probe.query.mT).softmax(1) * token_scores).sum(1) + probe.bias
    temperature = probe.temperature[:, None]
    return temperature * (token_scores / temperature[..., None]).exp().mean(1).log() + probe.bias


def test_logits_and_contributions_match_the_formula(pooling):
    probe, activations = make_probe(pooling), torch.randn(2, 3, 7, 5)
    scores = probe.compute_scores(activations.flatten(1, 2)).unflatten(1, MASK.shape)
    logits, contributions = probe.pool_scores(scores, MASK), probe.compute_contributions(scores, MASK)
    for row, mask in enumerate(MASK):
        tokens = activations[:, row, mask]
        token_scores = (tokens @ probe.weight.mT).requires_grad_()
        expected = pool_with_formula(probe, tokens, token_scores)
        torch.testing.assert_close(logits[:, row], expected, atol=1e-5, rtol=0)
        torch.testing.assert_close(contributions[:, row, mask], torch.autograd.grad(expected.sum(), token_scores)[0])
    assert not contributions[:, ~MASK].any()
    torch.testing.assert_close(probe(activations[:, 2, -1:])[:, 0], logits[:, 2], atol=1e-5, rtol=0)


def test_each_prefix_ignores_padding_and_is_nan_only_without_tokens(pooling):
    probe = make_probe(pooling)
    scores = probe.compute_scores(100 * torch.randn(2, 21, 5)).unflatten(1, MASK.shape)
    scores[:, ~MASK] = torch.nan  # Some attention kernels return NaN for padding tokens.
    for end in range(1, 8):
        logits = probe.pool_scores(scores[:, :, :end], MASK[:, :end])
        for row, mask in enumerate(MASK[:, :end]):
            if mask.any():
                expected = probe.pool_scores(scores[:, row, :end][:, None, mask], mask[mask][None])
                torch.testing.assert_close(logits[:, row], expected[:, 0], atol=1e-3, rtol=0)
            else:
                assert logits[:, row].isnan().all()
        assert torch.equal(logits.isfinite().all(2).all(0), MASK[:, :end].any(1))
