"""The LightningModule that measures the loss of edited passes under `Trainer.predict`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from more_itertools import split_when
from torch import Tensor

from probing.extraction.execution.equivalence import ModelCapabilities, detect_capabilities
from probing.extraction.execution.scheduling import Batch
from probing.interventions.erasure.forward import (
    EditedPass,
    matches_plain_hooks,
    run_with_growing_batch,
    run_with_plain_hooks,
    run_with_prefix_tree,
)
from probing.interventions.erasure.losses import FullLMHead, compute_losses
from probing.interventions.module import PatchingModule
from probing.models.execution.fusion import FusedModules
from probing.models.loading.loader import ModelLoader
from probing.models.wrapper import get_full_attention_length


class ErasureModule(PatchingModule):
    """A module whose `outputs`, [passes, 2], are each pass's unedited loss and the increase that its edit causes.

    Both are in nats, summed over the scored tokens.

    Args:
        loader: Loads the model with its LM head.
        passes: The edited passes. Passes of the same prompt must be adjacent.
        token_budget: The maximum number of tokens per batch, or None to choose it for the device.
    """

    activity = "Erasing the concept"

    def __init__(self, loader: ModelLoader, passes: Sequence[EditedPass], token_budget: int | None) -> None:
        super().__init__(loader, [edited.to_intervention() for edited in passes], token_budget)
        self.passes = passes

    def setup(self, stage: str) -> None:
        super().setup(stage)
        wrapper = self.wrapper
        with wrapper.use_eval_mode():
            self._lm_head, self._fused_modules = FullLMHead(wrapper), FusedModules(wrapper.blocks)
            # The number of distinct prompts with which a growing batch is exact. 2 stands for any number.
            self._growing_prompt_count = 0
            if self.capabilities.supports_batching and not all(batch.is_tree for batch in self.batches):
                counts = (count for count in (2, 1) if matches_plain_hooks(wrapper, run_with_growing_batch, count))
                self._growing_prompt_count = next(counts, 0)

    def _detect_capabilities(self, node_count: int, depth: int) -> ModelCapabilities:
        self.capabilities = detect_capabilities(self.wrapper, node_count, depth)
        if self.capabilities.max_tree_length and not matches_plain_hooks(self.wrapper, run_with_prefix_tree):
            self.capabilities = replace(self.capabilities, max_tree_length=0)
        # Passes that must run one at a time are scheduled in batches too, so that they share their unedited pass.
        return replace(self.capabilities, supports_batching=True)

    def _compute_outputs(self, batch: Batch) -> Tensor:
        passes = [self.passes[index] for index in batch.indices]
        # Each prompt's unedited pass is in the same batch as its edited ones, so it has the same rounding error.
        groups = [
            [EditedPass(group[0].prompt, len(self.wrapper.blocks) - 1, None), *group]
            for group in split_when(passes, lambda first, second: first.prompt is not second.prompt)
        ]
        with self._fused_modules.replace_modules() if self.capabilities.supports_fusion else nullcontext():
            head_inputs = self._run_passes(groups, batch.is_tree)
        prompts = [group[0].prompt for group in groups]
        chunks = head_inputs.split([len(group) * len(prompt.scored_tokens) for group, prompt in zip(groups, prompts)])
        prompt_inputs = [chunk.unflatten(0, (len(group), -1)) for group, chunk in zip(groups, chunks)]
        return torch.cat(
            [
                torch.stack([losses[0].expand(len(losses) - 1), losses[1:] - losses[0]], 1)
                for losses in compute_losses(self._lm_head, prompts, prompt_inputs)
            ]
        )

    def _run_passes(self, groups: list[list[EditedPass]], is_tree: bool) -> Tensor:
        """Return the LM head's inputs for `groups`, each of which has one prompt, by the fastest exact method."""
        wrapper, passes = self.wrapper, [edited for group in groups for edited in group]
        if is_tree:
            return run_with_prefix_tree(wrapper, passes)
        if not self.capabilities.supports_batching:
            return torch.cat([run_with_plain_hooks(wrapper, [edited]) for edited in passes])
        if not self._growing_prompt_count:
            return run_with_plain_hooks(wrapper, passes)
        # From the size of a sliding window on, a model builds a mask with one row per prompt, which cannot broadcast.
        has_window_mask = len(passes[0].prompt.ids) >= get_full_attention_length(wrapper.model.config)
        if self._growing_prompt_count == 1 or has_window_mask:
            return torch.cat([run_with_growing_batch(wrapper, group) for group in groups])
        return run_with_growing_batch(wrapper, passes)
