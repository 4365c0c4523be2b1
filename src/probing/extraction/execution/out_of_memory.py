"""Recovery from out-of-memory errors, by halving a batch or the token budget."""

from collections.abc import Callable, Iterator

from more_itertools import divide

from probing.extraction.execution.equivalence import ModelCapabilities
from probing.extraction.execution.scheduling import Batch
from probing.runtime.memory import is_out_of_memory


def run_with_batch_halving[Output](
    batch: Batch,
    run: Callable[[Batch], Output | None],
    on_out_of_memory: Callable[[Batch, Exception], None],
) -> Iterator[tuple[list[int], Output]]:
    """Run `batch`, halving it recursively while it does not fit in memory.

    A prefix tree with a single index is retried as a plain batch. A plain batch with a single index cannot be
    reduced, so its out-of-memory error propagates.

    Args:
        batch: The batch to run. An empty batch yields nothing.
        run: Computes the output of a batch. It may return None to have a batch of several indices halved without an
            attempt.
        on_out_of_memory: Called with each batch that runs out of memory, and with the error. It may raise a more
            specific error, which ends the retries.

    Yields:
        The indices and the output of each batch that succeeds, in the order of `batch.indices`.
    """
    if not batch.indices:
        return
    try:
        output = run(batch)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        on_out_of_memory(batch, error)
        if len(batch.indices) == 1 and not batch.is_tree:
            raise
        output = None
    if output is not None:
        yield batch.indices, output
        return
    # The retries are outside the `except` block, because the traceback keeps the failed batch's tensors allocated.
    is_tree = batch.is_tree and len(batch.indices) > 1
    for half in divide(2, batch.indices):
        yield from run_with_batch_halving(Batch(is_tree, list(half)), run, on_out_of_memory)


def detect_with_budget_halving(
    detect: Callable[[int, int], ModelCapabilities],
    get_tree_size: Callable[[int], tuple[int, int]],
    token_budget: int,
) -> tuple[ModelCapabilities, int]:
    """Detect a model's capabilities, halving `token_budget` while the detection runs out of memory.

    The equivalence check of the prefix tree is as large as a real batch, so it can be the first forward pass to run
    out of memory. If no tree is checked, a smaller budget saves nothing, and the error propagates.

    Args:
        detect: Returns the capabilities for a tree's node count and depth.
        get_tree_size: Returns the node count and depth of the largest tree under a token budget, or zeros for no tree.
        token_budget: The initial maximum number of tokens per batch.

    Returns:
        The capabilities, and the token budget at which their detection succeeded.
    """
    while True:
        node_count, depth = get_tree_size(token_budget)
        try:
            return detect(node_count, depth), token_budget
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or not node_count:
                raise
            token_budget = min(token_budget, node_count) // 2
