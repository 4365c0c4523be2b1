"""The LightningModule that generates responses under `Trainer.predict`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

from lightning import LightningModule
from torch.utils.data import DataLoader

from probing.data.responses import Response
from probing.extraction.execution.kernels import FastKernels
from probing.extraction.execution.out_of_memory import run_with_batch_halving
from probing.extraction.execution.scheduling import Batch
from probing.generation.cache import ResponseCache
from probing.generation.decoding import decode_with_cache, decode_with_generate
from probing.generation.equivalence import detect_decoding_capabilities
from probing.generation.scheduling import BatchLimits, find_shared_prefix, schedule_requests
from probing.generation.sequences import DecodingRules, GenerationRequest, SequenceBatch
from probing.models.execution.fusion import FusedModules
from probing.models.execution.prefix_cache import PrefixCache
from probing.models.loading.loader import ModelLoader
from probing.models.wrapper import LOGITS_SITE
from probing.runtime.errors import ProbingError
from probing.runtime.trainer import create_index_loader


class GenerationModule(LightningModule):
    """A module that generates the responses that `cache` lacks, and writes each batch to it.

    Args:
        loader: The model. It is not registered as a submodule, because Lightning moves those to the CPU on teardown.
        origins: Every request, mapped to the source row that error messages name for it.
        rules: The token selection and the stop conditions.
        cache: The destination of the responses.
        token_budget: The maximum number of tokens per forward pass. None selects it for the device.
    """

    activity = "Generating"  # the label of the progress bar

    def __init__(
        self,
        loader: ModelLoader,
        origins: Mapping[GenerationRequest, str],
        rules: DecodingRules,
        cache: ResponseCache,
        token_budget: int | None,
    ) -> None:
        super().__init__()
        self.loader, self.origins, self.rules, self.cache = loader, origins, rules, cache
        self.token_budget = token_budget
        self.requests = [request for request in origins if request.key not in cache.responses]

    def setup(self, stage: str) -> None:
        wrapper = self.wrapper = self.loader.load_model(self.trainer.strategy.root_device, LOGITS_SITE)
        # These depend on all requests, so that a resumed run computes what an uninterrupted one would.
        prefix, max_new_tokens = find_shared_prefix(list(self.origins)), self.rules.spec.max_new_tokens
        max_length = max(len(request.prompt_ids) for request in self.origins) + max_new_tokens
        with wrapper.use_eval_mode():
            self.capabilities = detect_decoding_capabilities(wrapper, prefix, max_length)
            prefix = self.capabilities.cached_prefix
            self.prefix_cache = PrefixCache(wrapper, prefix) if prefix else None
        self.fused_modules = FusedModules(wrapper.blocks)
        limits = BatchLimits.from_model(wrapper, self.loader.get_working_bytes(wrapper), self.token_budget)
        self.batches = schedule_requests(self.requests, self.capabilities, limits, max_new_tokens)

    def predict_dataloader(self) -> DataLoader[int]:
        return create_index_loader(range(len(self.batches)))

    def predict_step(self, index: int) -> None:
        with self.wrapper.use_eval_mode():
            self._generate_batch(self.batches[index])

    def _generate_batch(self, batch_indices: list[int]) -> None:
        outputs = run_with_batch_halving(Batch(False, batch_indices), self._decode_batch, self._handle_out_of_memory)
        for indices, responses in outputs:
            requests = [self.requests[index] for index in indices]
            self._check_finite(requests, responses)
            self.cache.write_responses({request.key: response for request, response in zip(requests, responses)})

    def _decode_batch(self, batch: Batch) -> list[Response]:
        sequences = SequenceBatch([self.requests[index] for index in batch.indices], self.rules)
        with self.fused_modules.replace_modules() if self.capabilities.supports_fusion else nullcontext():
            if self.capabilities.supports_cached_batch:
                with FastKernels(None):
                    decode_with_cache(self.wrapper, sequences, self.prefix_cache)
            else:
                decode_with_generate(self.wrapper, sequences, self.rules.spec.max_new_tokens)
        return sequences.get_responses()

    def _check_finite(self, requests: Sequence[GenerationRequest], responses: Sequence[Response]) -> None:
        for request, response in zip(requests, responses):
            if not math.isfinite(sum(response.log_probabilities)):
                raise ProbingError(
                    f"{self.origins[request]}: the logits contain NaN or infinity with "
                    f"precision={self.loader.precision.setting}. Use precision=bf16 or precision=fp32."
                )

    def _handle_out_of_memory(self, batch: Batch, error: Exception) -> None:
        if len(batch.indices) == 1:
            request = self.requests[batch.indices[0]]
            raise ProbingError(
                f"{self.origins[request]}: a prompt of {len(request.prompt_ids):,} tokens and its response do not fit "
                "in memory. Lower max_tokens or generation.max_new_tokens, or use precision=bf16, int8 or nf4."
            ) from error
