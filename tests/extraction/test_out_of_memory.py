"""Batch halving and budget halving after out-of-memory errors."""

import weakref

import pytest
import torch

from probing.extraction.execution.equivalence import ModelCapabilities
from probing.extraction.execution.out_of_memory import detect_with_budget_halving, run_with_batch_halving
from probing.extraction.execution.scheduling import Batch


def collect_outputs(batch, run_forward):
    """Return the indices and output of each successful batch, and the batches that ran out of memory."""
    failed_batches = []
    results = run_with_batch_halving(batch, run_forward, lambda failed_batch, _: failed_batches.append(failed_batch))
    return [(indices, output.tolist()) for indices, output in results], failed_batches


def raise_out_of_memory(*args):
    raise torch.OutOfMemoryError


def test_batch_halving_runs_every_index_once_in_order():
    def run_forward(batch):
        return 10 * torch.tensor(batch.indices) if len(batch.indices) <= 2 else raise_out_of_memory()

    outputs, failed_batches = collect_outputs(Batch(True, [4, 3, 2, 1, 0]), run_forward)
    assert outputs == [([4, 3], [40, 30]), ([2], [20]), ([1, 0], [10, 0])]
    assert failed_batches == [Batch(True, [4, 3, 2, 1, 0]), Batch(True, [4, 3, 2])]


def test_batch_halving_retries_single_index_tree_as_plain_batch():
    def run_forward(batch):
        return raise_out_of_memory() if batch.is_tree else torch.tensor(batch.indices)

    assert collect_outputs(Batch(True, [7]), run_forward) == ([([7], [7])], [Batch(True, [7])])


def test_batch_halving_splits_skipped_batch_without_reporting_failure():
    def run_forward(batch):
        return torch.tensor(batch.indices) if len(batch.indices) == 1 else None

    assert collect_outputs(Batch(False, [0, 1]), run_forward) == ([([0], [0]), ([1], [1])], [])


def test_batch_halving_frees_failed_attempt_before_retry():
    references = []

    def run_forward(batch):
        assert all(reference() is None for reference in references)
        if len(batch.indices) == 1:
            return torch.tensor(batch.indices)
        intermediate = torch.zeros(1)
        references.append(weakref.ref(intermediate))
        raise torch.OutOfMemoryError

    outputs, _ = collect_outputs(Batch(False, [0, 1]), run_forward)
    assert len(outputs) == 2 and len(references) == 1


def test_batch_halving_raises_when_single_index_does_not_fit():
    with pytest.raises(torch.OutOfMemoryError):
        collect_outputs(Batch(True, [0, 1]), raise_out_of_memory)


def test_budget_halving_starts_from_smaller_of_budget_and_node_count():
    node_counts = []

    def detect_capabilities(node_count, depth):
        node_counts.append(node_count)
        return ModelCapabilities(max_tree_length=depth) if node_count <= 100 else raise_out_of_memory()

    result = detect_with_budget_halving(detect_capabilities, lambda budget: (min(budget, 320), 9), 8192)
    assert result == (ModelCapabilities(max_tree_length=9), 80)
    assert node_counts == [320, 160, 80]


def test_budget_halving_raises_when_no_tree_remains():
    with pytest.raises(torch.OutOfMemoryError):
        detect_with_budget_halving(raise_out_of_memory, lambda budget: (budget, 9) if budget > 8 else (0, 0), 64)


def test_unrelated_errors_are_not_retried():
    calls = []

    def raise_shape_error(*args):
        calls.append(args)
        raise RuntimeError("shape mismatch")

    with pytest.raises(RuntimeError, match="shape mismatch"):
        collect_outputs(Batch(False, [0, 1]), raise_shape_error)
    with pytest.raises(RuntimeError, match="shape mismatch"):
        detect_with_budget_halving(raise_shape_error, lambda budget: (budget, 9), 64)
    assert len(calls) == 2
