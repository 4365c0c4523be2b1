"""The LightningModule that extracts activations under `Trainer.predict`, on one device or with DDP."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import DataLoader

from probing.data.parsing.cells import format_origin
from probing.extraction.execution.scheduling import (
    Batch,
    group_by_prompt,
)
from probing.extraction.executor import BatchExecutor, BatchOutput
from probing.extraction.request import ExtractionRequest, SiteRequest
from probing.models.lm_head import RestrictedLMHead
from probing.models.loading.loader import ModelLoader
from probing.models.sites import find_stackable_hook_points
from probing.models.weight_hash import start_hashing
from probing.runtime.errors import ProbingError
from probing.runtime.trainer import create_index_loader


class _PendingHostCopy(NamedTuple):
    """An asynchronous device-to-host copy of one batch's activations."""

    prompt_indices: list[int]
    activations: Tensor  # [hook_points, rows, features]
    is_finite: Tensor  # [hook_points]
    completion_event: torch.cuda.Event | None

    @classmethod
    def start_copy(cls, prompt_indices: list[int], activations: Tensor) -> "_PendingHostCopy":
        is_cuda = activations.is_cuda
        is_finite = activations.sum((1, 2), dtype=torch.float32).isfinite()
        host_activations, host_is_finite = (
            tensor.to("cpu", non_blocking=is_cuda) for tensor in (activations, is_finite)
        )
        event = torch.cuda.current_stream(activations.device).record_event() if is_cuda else None
        return cls(prompt_indices, host_activations, host_is_finite, event)


class ExtractionModule(LightningModule):
    """A module that runs each prompt once, and extracts all of its requested sites and positions.

    The model is not registered as a submodule, because Lightning moves submodules to the CPU on teardown.
    """

    activity = "Extracting"  # the label of the progress bar

    def __init__(
        self,
        loader: ModelLoader,
        request: ExtractionRequest,
        site_requests: Sequence[SiteRequest],
        token_budget: int | None,
        hashes_weights: bool = False,
    ) -> None:
        """With `hashes_weights`, the model's weight hash is computed in the background while it runs."""
        super().__init__()
        self.hashes_weights = hashes_weights
        self.loader, self.request, self.site_requests = loader, request, site_requests
        self.token_budget = token_budget
        self._is_requested = np.zeros((len(site_requests), len(request.items)), bool)  # [sites, rows]
        for site_mask, site_request in zip(self._is_requested, site_requests):
            site_mask[site_request.rows] = True
        self.prompts, rows_by_prompt = group_by_prompt(request.items)
        is_requested_at_any_site = list(np.logical_or.reduce(self._is_requested))
        self._rows_by_prompt = [[row for row in rows if is_requested_at_any_site[row]] for rows in rows_by_prompt]
        self._pending_copies: list[_PendingHostCopy] = []

    def setup(self, stage: str) -> None:
        request, strategy = self.request, self.trainer.strategy
        self.wrapper = self.loader.load_model(strategy.root_device, self.site_requests[0].site)
        if self.hashes_weights and self.trainer.is_global_zero:
            start_hashing(self.wrapper)
        self._feature_counts: Sequence[int | None] = [None]  # of each site, or None if it is not padded
        if request.vocabulary:
            hook_points, hook_layers = [self.wrapper.get_lm_head_input()], None
        else:
            sites = [site_request.site for site_request in self.site_requests]
            hook_points, self._feature_counts = find_stackable_hook_points(self.wrapper, sites, request.layers)
            hook_layers = request.layers * len(sites)
        token_indices = [[request.items[row].token_indices for row in rows] for rows in self._rows_by_prompt]
        self.executor = BatchExecutor(
            self.wrapper,
            hook_points,
            hook_layers,
            self.prompts,
            token_indices,
            self._format_prompt_origin,
            request.averages_tokens,
        )
        with self.wrapper.use_eval_mode():
            self.lm_head = RestrictedLMHead(self.wrapper, request.vocabulary) if request.vocabulary else None
            free_bytes = self.loader.get_working_bytes(self.wrapper)
            # All ranks must schedule the same batches, even if their free memory differs.
            capabilities, token_budget = strategy.broadcast(
                self.executor.detect_capabilities(self.token_budget, free_bytes)
            )
            rank_slice = slice(self.trainer.global_rank, None, self.trainer.world_size)
            self.steps = self.executor.plan_steps(capabilities, token_budget, free_bytes, rank_slice)

    def predict_dataloader(self) -> DataLoader[int]:
        return create_index_loader(range(max(1, len(self.steps))))  # a rank without steps must still reach the barrier

    def predict_step(self, index: int) -> None:
        if self.steps:
            with self.wrapper.use_eval_mode():
                self._copy_outputs(self.steps[index]())

    def on_predict_end(self) -> None:
        with self.wrapper.use_eval_mode():
            self._flush_writers()
        self.trainer.strategy.barrier()

    def _copy_outputs(self, outputs: Iterator[BatchOutput]) -> None:
        batch_count = 0
        for prompt_indices, activations in outputs:
            batch_count += 1
            if self.lm_head:
                activations = self.lm_head(activations[0])[None]
            self._pending_copies.append(_PendingHostCopy.start_copy(prompt_indices, activations))
            # On a GPU, this batch's kernels overlap with writing the previous batch.
            self._process_pending_copies(max_pending=int(activations.is_cuda))
            del activations  # frees device memory before the next half of the batch runs
        if batch_count > 1:  # A layer-major chunk has ended, and the next write may be minutes away.
            self._flush_writers()

    def _flush_writers(self) -> None:
        self._process_pending_copies(max_pending=0)
        for site_request in self.site_requests:
            site_request.writer.flush()

    def _process_pending_copies(self, max_pending: int) -> None:
        """Wait for the oldest copies, and validate and write them, until at most `max_pending` remain."""
        while len(self._pending_copies) > max_pending:
            prompt_indices, activations, is_finite, completion_event = self._pending_copies.pop(0)
            if completion_event is not None:
                completion_event.synchronize()
            if is_finite.all():
                rows = np.concatenate([self._rows_by_prompt[index] for index in prompt_indices])
                self._write_activations(rows, activations)
            elif len(prompt_indices) > 1:  # one prompt's overflow can propagate through a batch, so each is rerun alone
                for index in prompt_indices:
                    self._copy_outputs(self.executor.run_batch(Batch(False, [index])))
            else:
                layer = self.request.layers[int(is_finite.int().argmin()) % len(self.request.layers)]
                raise ProbingError(
                    f"{self._format_prompt_origin(prompt_indices[0])}: layer {layer} produces NaN or infinity with "
                    f"precision={self.loader.precision.setting}. Use precision=bf16 or precision=fp32."
                )

    def _write_activations(self, rows: np.ndarray, activations: Tensor) -> None:
        """Split `activations`, `[sites * layers, rows, features]`, by site, and write each site's requested rows."""
        chunks = activations.chunk(len(self.site_requests))
        activations_by_site = [chunk[..., :count] for chunk, count in zip(chunks, self._feature_counts)]
        for (_, _, writer), mask, chunk in zip(self.site_requests, self._is_requested[:, rows], activations_by_site):
            if mask.any():
                writer.write_rows(rows[mask].tolist(), chunk if mask.all() else chunk[:, mask])

    def _format_prompt_origin(self, prompt_index: int) -> str:
        return format_origin(self.request.origins[self._rows_by_prompt[prompt_index][0]])
