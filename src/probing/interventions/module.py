"""The LightningModules that run batches of interventions under `Trainer.predict`."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from probing.extraction.execution.equivalence import ModelCapabilities, detect_capabilities
from probing.extraction.execution.out_of_memory import detect_with_budget_halving, run_with_batch_halving
from probing.extraction.execution.scheduling import Batch, choose_token_budget, pack_batches
from probing.interventions.batched_patching import (
    AdditiveIntervention,
    run_patched_batch,
    run_patched_tree,
    supports_patched_tree,
)
from probing.models.lm_head import RestrictedLMHead
from probing.models.loading.loader import ModelLoader
from probing.models.wrapper import LOGITS_SITE, get_full_attention_length
from probing.runtime.errors import ProbingError
from probing.runtime.trainer import create_index_loader
from probing.tokenization.sequences import get_common_prefix_length

_MAX_TREE_PROMPT_LENGTH = 2048  # In tokens. The size of the attention mask is quadratic in the node count.


class PatchingModule(LightningModule):
    """A base class that runs interventions in batches, and exposes one row of `outputs` for each intervention.

    Args:
        loader: Loads the model.
        interventions: The locations to patch. Interventions on the same prompt must be adjacent.
        token_budget: The maximum number of tokens per batch, or None to choose it for the device.
    """

    activity = "Running interventions"
    prompt_description = "prompt"

    def __init__(
        self, loader: ModelLoader, interventions: Sequence[AdditiveIntervention], token_budget: int | None
    ) -> None:
        super().__init__()
        self.loader, self.interventions, self.token_budget = loader, interventions, token_budget or 0
        self._batch_outputs: list[tuple[list[int], Tensor]] = []

    @property
    def outputs(self) -> Tensor:
        """Return the results of `_compute_outputs` in the order of `interventions`."""
        order = torch.tensor([index for indices, _ in self._batch_outputs for index in indices]).argsort()
        return torch.cat([outputs for _, outputs in self._batch_outputs]).cpu()[order]

    @abstractmethod
    def _compute_outputs(self, batch: Batch) -> Tensor:
        """Return one row for each intervention in `batch`."""

    @abstractmethod
    def _detect_capabilities(self, node_count: int, depth: int) -> ModelCapabilities:
        """Run the equivalence checks for trees of at most `node_count` nodes and `depth` tokens."""

    def setup(self, stage: str) -> None:
        device = self.trainer.strategy.root_device
        self.wrapper = self.loader.load_model(device, LOGITS_SITE)
        if not self.token_budget:
            # The CPU budget is limited by the cache size, and on average a block processes only half of the nodes.
            multiplier = 2 if device.type == "cpu" else 1
            self.token_budget = multiplier * choose_token_budget(
                self.wrapper, self.loader.get_working_bytes(self.wrapper), has_dense_mask=True
            )
        with self.wrapper.use_eval_mode():
            capabilities, self.token_budget = detect_with_budget_halving(
                self._detect_capabilities, self._compute_tree_size, self.token_budget
            )
            self.batches = self._schedule_batches(capabilities)

    def predict_dataloader(self) -> DataLoader[int]:
        return create_index_loader(range(len(self.batches)))

    def predict_step(self, index: int) -> None:
        with self.wrapper.use_eval_mode():
            self._batch_outputs.extend(
                run_with_batch_halving(self.batches[index], self._compute_outputs, self._handle_out_of_memory)
            )

    def _compute_tree_size(self, token_budget: int) -> tuple[int, int]:
        """Return the node count and depth of the largest tree under `token_budget`, or zeros if no prompt qualifies."""
        max_length = min(get_full_attention_length(self.loader.config), _MAX_TREE_PROMPT_LENGTH)
        lengths = (len(intervention.ids) for intervention in self.interventions)
        depth = max((length for length in lengths if length <= max_length), default=0)
        if token_budget < self.token_budget:
            # After an out-of-memory error, long prompts are excluded so that the tree does not exceed the budget.
            depth = min(depth, token_budget // 2)
        return depth and _compute_node_limit(token_budget, depth), depth

    def _schedule_batches(self, capabilities: ModelCapabilities) -> list[Batch]:
        """Pack the interventions into prefix trees where possible, and otherwise into batches of equal length."""
        prompts = [intervention.ids for intervention in self.interventions]
        if not capabilities.supports_batching:
            return [Batch(False, [index]) for index in range(len(prompts))]

        def compute_tree_cost(members: list[int], index: int) -> float:
            """Return the fraction of a tree's node limit that intervention `index` adds to the tree of `members`."""
            ids, token_index, _ = self.interventions[index]
            shared_length = get_common_prefix_length(prompts[members[-1]], ids) if members else 0
            node_limit = _compute_node_limit(self.token_budget, len(prompts[members[0] if members else index]))
            return (2 * len(ids) - shared_length - token_index) / node_limit

        def compute_batch_cost(members: list[int], index: int) -> float:
            """Return the prompt length of intervention `index`, or infinity if `members` have a different length."""
            length = len(prompts[index])
            return length if not members or length == len(prompts[members[0]]) else float("inf")

        tree_indices = [index for index, ids in enumerate(prompts) if len(ids) <= capabilities.max_tree_length]
        batch_indices = [index for index, ids in enumerate(prompts) if len(ids) > capabilities.max_tree_length]
        tree_indices.sort(key=lambda index: prompts[index])  # type: ignore[arg-type, return-value]
        batch_indices.sort(key=lambda index: len(prompts[index]))
        return [
            *(Batch(True, members) for members in pack_batches(tree_indices, compute_tree_cost, 1)),
            *(Batch(False, members) for members in pack_batches(batch_indices, compute_batch_cost, self.token_budget)),
        ]

    def _handle_out_of_memory(self, batch: Batch, error: Exception) -> None:
        if len(batch.indices) == 1 and not batch.is_tree:
            token_count = len(self.interventions[batch.indices[0]].ids)
            raise ProbingError(
                f"A {self.prompt_description} of {token_count:,} tokens does not fit in memory with interventions. "
                "Lower max_tokens."
            ) from error


class InterventionModule(PatchingModule):
    """A module that computes the next-token logits after each intervention, and exposes them as `logits`.

    Args:
        loader: Loads the model.
        interventions: The locations to patch. Interventions on the same prompt must be adjacent.
        get_steering_vector: Returns the vector for an index into `interventions`. Vectors are requested per batch,
            because all of them together may not fit in memory.
        answer_token_ids: The tokens whose logits are computed.
        token_budget: The maximum number of tokens per batch, or None to choose it for the device.
    """

    prompt_description = "dataset.question prompt"

    def __init__(
        self,
        loader: ModelLoader,
        interventions: Sequence[AdditiveIntervention],
        get_steering_vector: Callable[[int], Tensor],
        answer_token_ids: Sequence[int],
        token_budget: int | None,
    ) -> None:
        super().__init__(loader, interventions, token_budget)
        self.get_steering_vector, self.answer_token_ids = get_steering_vector, answer_token_ids

    @property
    def logits(self) -> Tensor:
        """Return the logits, [interventions, answer tokens], in the order of `interventions`."""
        return self.outputs

    def setup(self, stage: str) -> None:
        super().setup(stage)
        with self.wrapper.use_eval_mode():
            self.lm_head = RestrictedLMHead(self.wrapper, self.answer_token_ids)

    def _detect_capabilities(self, node_count: int, depth: int) -> ModelCapabilities:
        capabilities = detect_capabilities(self.wrapper, node_count, depth)
        if capabilities.max_tree_length and not supports_patched_tree(self.wrapper):
            return ModelCapabilities(supports_batching=True)
        return capabilities

    def _compute_outputs(self, batch: Batch) -> Tensor:
        interventions = [self.interventions[index] for index in batch.indices]
        steering_vectors = torch.stack([self.get_steering_vector(index) for index in batch.indices])
        run_forward = run_patched_tree if batch.is_tree else run_patched_batch
        return self.lm_head(run_forward(self.wrapper, interventions, steering_vectors))


def _compute_node_limit(token_budget: int, prompt_length: int) -> int:
    """Return the maximum node count of a tree that contains a prompt of `prompt_length` tokens.

    A long prompt may exceed `token_budget`, because without nodes for its branches it would be recomputed for each one.
    """
    return max(token_budget, 2 * prompt_length)
