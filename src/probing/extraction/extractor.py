"""The entry point of extraction: it tokenizes examples, looks up cached activations and computes the missing ones."""

# A finished run is recognized without importing Lightning.
__lazy_modules__ = ["probing.extraction.module", "probing.extraction.token_activations", "probing.runtime.trainer"]

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Self

import torch
import transformers
from torch import Tensor

from probing.config.schema import AlsoReadConfig, Config, is_token_pooled
from probing.config.validation import check_choice
from probing.data.examples import Examples
from probing.data.parsing.conversations import Conversation
from probing.data.prompts import Prompt
from probing.extraction.execution.equivalence import is_causal
from probing.extraction.module import ExtractionModule
from probing.extraction.request import ExtractionRequest, SiteRequest
from probing.extraction.storage.activations import Activations, resolve_layers
from probing.extraction.storage.disk_cache import DiskCache
from probing.extraction.storage.in_memory import InMemoryStore, PoolingStore
from probing.extraction.storage.token_rows import TokenRows
from probing.extraction.token_activations import TokenActivations
from probing.models.loading.loader import ModelLoader
from probing.models.loading.site_layout import estimate_feature_count, load_site_layout
from probing.models.model_info import ModelInfo
from probing.models.projections import HEAD_SITE
from probing.models.sites import SITES
from probing.models.wrapper import LOGITS_SITE, NO_LM_HEAD_MESSAGE
from probing.runtime.console import get_logger
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_json
from probing.runtime.trainer import broadcast_from_rank_zero, create_trainer, is_nonzero_rank
from probing.tokenization.items import ExtractionItem
from probing.tokenization.positions import Position
from probing.tokenization.spec import ExtractionSpec
from probing.tokenization.tokens import TokenizedPrompt, tokenize_prompts

logger = get_logger(__name__)

_CACHE_VERSION = 5  # increment this whenever a code change alters the activations for the same request


@dataclass(frozen=True)
class ActivationExtractor:
    """A model together with the settings that determine which of its activations are extracted."""

    loader: ModelLoader
    spec: ExtractionSpec
    layers: list[int]
    cache_dir: Path | None  # None keeps the activations in memory
    token_budget: int | None  # the maximum number of tokens per batch; None selects it for the device
    device_count: int
    also_read: AlsoReadConfig  # further positions and sites to cache from the same forward passes, for other runs
    _tokenization_cache: dict[Prompt | Conversation, TokenizedPrompt] = field(
        default_factory=dict, init=False, repr=False
    )

    @classmethod
    def from_config(cls, loader: ModelLoader, spec: ExtractionSpec, config: Config) -> Self:
        """Validate the site, position and layers, and create an extractor. A preloaded model uses no disk cache."""
        check_choice("site", spec.site, SITES)
        Position.from_spec(spec)
        layers = resolve_layers(config.layers, loader.layer_count)
        if layout := load_site_layout(loader, spec.site):
            layers = layers if config.layers else list(layout.shapes)
            layout.check_layers(layers)
        cache_dir = None if loader.preloaded_model else Path(config.cache_dir).expanduser()
        return cls(loader, spec, layers, cache_dir, config.token_budget, config.trainer.devices, config.also_read)

    def extract_activations(self, examples: Examples) -> Activations:
        """Return the activations of `examples` at `spec.position`."""
        return self._extract_positions(examples, [self.spec.position])[0]

    def extract_probe_inputs(self, examples: Examples) -> Activations | TokenActivations:
        """Return the activations of `examples`, or for a token-pooled position a source that computes them later."""
        if not self.spec.is_token_pooled:
            return self.extract_activations(examples)
        if self.device_count > 1:
            raise ProbingError(
                f"position={self.spec.position} fits each layer while the model runs, which requires "
                f"trainer.devices=1, got {self.device_count}. To use several GPUs, set model.device_map=auto."
            )
        items, origins = self.build_items(examples, self.spec.position), examples.fields.index
        truncated_count = self._report_truncation(self.tokenize_examples(examples))
        return TokenActivations(
            self.loader, self.spec.site, self.layers, items, origins, self.token_budget, truncated_count
        )

    def extract_pooled(self, examples: Examples, pool_rows: Callable[[TokenRows], Tensor]) -> Tensor:
        """Apply `pool_rows` to each batch's tokens at `spec.position`, and return `[layers, rows, outputs]`."""
        request = ExtractionRequest.from_items(
            [self.build_items(examples, self.spec.position)], examples.fields.index, self.layers
        )
        self._report_truncation(self.tokenize_examples(examples))
        store = PoolingStore(self.layers, torch.tensor([len(item.token_indices) for item in request.items]), pool_rows)
        site_request = SiteRequest(self.spec.site, list(range(len(request.items))), store)
        self._run_trainer(replace(request, averages_tokens=False), [site_request])
        return Activations(store, request.item_indices[0]).to_tensor()

    def extract_transformed(self, examples: Examples, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply `transform` to each batch of activations, and return the results, `[layers, rows, outputs]`.

        The activations, `[layers, rows, features]`, are neither cached nor all held in memory at once.
        """
        request = ExtractionRequest.from_items(
            [self.build_items(examples, self.spec.position)], examples.fields.index, self.layers
        )
        self._report_truncation(self.tokenize_examples(examples))
        return self._extract_to_tensor(request, transform)

    def extract_all_tokens(self, examples: Examples, transform: Callable[[Tensor], Tensor]) -> Tensor:
        """Transform the activations of every token batch by batch, and return `[layers, tokens, outputs]`.

        The tokens of all prompts are concatenated in the order of `examples`.
        """
        prompts = self.tokenize_examples(examples)
        items = [ExtractionItem(prompt.ids, [index]) for prompt in prompts for index in range(len(prompt.ids))]
        origins = examples.fields.index.repeat([len(prompt.ids) for prompt in prompts])
        self._report_truncation(prompts)
        return self._extract_to_tensor(ExtractionRequest.from_items([items], origins, self.layers), transform)

    def extract_at_positions(self, examples: Examples, positions: Sequence[str]) -> list[Activations]:
        """Return the activations at each of `positions`, from a single forward pass per prompt.

        `spec.position`, not `positions`, determines whether tokenization computes character offsets.
        """
        return self._extract_positions(examples, positions)

    def with_question_template(self, question: str) -> Self:
        """Return an extractor of block outputs at `position=text_last`, with `question` as its template."""
        spec = replace(self.spec, template=question, site="block_output", position="text_last")
        return replace(self, spec=spec, also_read=AlsoReadConfig())

    def extract_next_token_logits(self, examples: Examples, vocabulary: Sequence[int]) -> Activations:
        """Return the next-token logits of the token IDs in `vocabulary`, as activations `[1, rows, vocabulary]`."""
        if self.loader.is_encoder:
            raise ProbingError(NO_LM_HEAD_MESSAGE)
        spec = replace(self.spec, site=LOGITS_SITE, position="last")
        logit_extractor = replace(self, spec=spec, layers=[self.loader.layer_count - 1])
        return logit_extractor._extract_positions(examples, ["last"], vocabulary)[0]

    def build_items(self, examples: Examples, position: str) -> list[ExtractionItem]:
        """Return each example's token IDs and the token indices of `position`, without loading the weights.

        Raises:
            ProbingError: If an example has no token at `position`. The message names its row.
        """
        return self._parse_position(position).build_items(
            self._strip_examples(examples), self.tokenize_examples(examples)
        )

    def count_selected_tokens(self, examples: Examples) -> list[int]:
        """Return the number of tokens that `spec.position` selects in each example, without loading the weights."""
        return [len(item.token_indices) for item in self.build_items(examples, self.spec.position)]

    def compute_prompt_keys(self, examples: Examples) -> list[bytes]:
        """Return a hash of each example's token IDs, without those of a response. No weights are loaded."""
        return [
            ExtractionItem(prompt.ids[: prompt.response_start], []).prompt_key
            for prompt in self.tokenize_examples(examples)
        ]

    def compute_activation_keys(self, examples: Examples) -> list[bytes] | None:
        """Return keys that are equal for examples with the same tokens up to the last extracted one.

        A causal model gives such examples identical activations. The result is None for encoders, word-level examples
        and `position=last`.
        """
        if self.spec.position == "last" or self.spec.by_word or self.loader.is_encoder:
            return None
        return [item.trim_suffix().key for item in self.build_items(examples, self.spec.position)]

    def tokenize_examples(self, examples: Examples) -> list[TokenizedPrompt]:
        """Return each example's tokenized prompt, followed by its response. Each distinct prompt is tokenized once."""
        prompts = self._strip_examples(examples).render_prompts(self.spec.template, self.spec.text_column)
        new_prompt_origins: dict[Prompt | Conversation, Hashable] = {}
        for prompt, origin in zip(prompts, examples.fields.index):
            if prompt not in self._tokenization_cache:
                new_prompt_origins.setdefault(prompt, origin)
        if new_prompt_origins:
            needs_offsets = Position.from_spec(self.spec).needs_offsets or bool(self.also_read.positions)
            tokenized_prompts = tokenize_prompts(
                self.loader.tokenizer, new_prompt_origins, self.spec, self.loader.context_length, needs_offsets
            )
            self._tokenization_cache.update(zip(new_prompt_origins, tokenized_prompts))
        if examples.responses is None:
            return [self._tokenization_cache[prompt] for prompt in prompts]
        pairs = zip(prompts, examples.responses)
        return [self._tokenization_cache[prompt].append_response(response.ids) for prompt, response in pairs]

    def with_template(self, template: str) -> Self:
        """Return an extractor with the same settings and the prompt template `template`."""
        return self if template == self.spec.template else replace(self, spec=replace(self.spec, template=template))

    def describe_model(self) -> ModelInfo:
        """Return the model's metadata. The weights are loaded only if their hash is not in the disk cache."""
        return self.loader.build_model_info(self.loader.get_weights_info(), self.spec)

    def _strip_examples(self, examples: Examples) -> Examples:
        return examples.strip_whitespace() if self.spec.strip else examples

    def _parse_position(self, name: str) -> Position:
        return Position.from_spec(replace(self.spec, position=name), is_decoder=not self.loader.is_encoder)

    def _extract_positions(
        self, examples: Examples, position_names: Sequence[str], vocabulary: Sequence[int] = ()
    ) -> list[Activations]:
        for name in filter(is_token_pooled, position_names):
            raise ProbingError(
                f"position={name} selects every token, and these are neither stored nor cached. Use it to train "
                f"probes, or extract position={name.removesuffix('all')}mean."
            )
        prompts, examples = self.tokenize_examples(examples), self._strip_examples(examples)
        positions = [self._parse_position(name) for name in position_names]
        items_by_position = [position.build_items(examples, prompts) for position in positions]
        truncated_count = self._report_truncation(prompts)
        if not self.loader.is_encoder and positions[0].is_before_text(prompts, items_by_position[0]):
            self._require_bidirectional_model()
        request = ExtractionRequest.from_items(items_by_position, examples.fields.index, self.layers, vocabulary)
        layout = load_site_layout(self.loader, HEAD_SITE) if self.spec.site == HEAD_SITE else None
        head_shapes = {layer: layout.shapes[layer] for layer in self.layers} if layout else None
        create_view = partial(Activations, truncated_count=truncated_count, head_shapes=head_shapes)
        if self.cache_dir is None:
            store = self._extract_to_memory(request)
            return [create_view(store, indices) for indices in request.item_indices]

        cache = self._open_cache(request, self.spec.site)
        cache_hit = not broadcast_from_rank_zero(cache.find_missing_rows(), self.device_count)
        if not cache_hit:
            if self.also_read != AlsoReadConfig():
                with suppress(ProbingError):  # the run that requests an invalid site or position reports the error
                    self._prefetch_activations(examples, prompts)
            self._fill_caches(request, {self.spec.site: cache})
        return [create_view(cache, indices, cache_hit=cache_hit) for indices in request.item_indices]

    def _require_bidirectional_model(self) -> None:
        wrapper = self.loader.load_model(self.loader.device, self.spec.site)
        with wrapper.use_eval_mode():
            if is_causal(wrapper):
                raise ProbingError(
                    f"position={self.spec.position} selects a token before your text, and the model is causal, so "
                    "every row would have the same activations. Use position=last, text_last or text_mean."
                )

    def _report_truncation(self, prompts: list[TokenizedPrompt]) -> int:
        """Return the number of truncated prompts, and log it if it is nonzero."""
        truncated_count = sum(prompt.is_truncated for prompt in prompts)
        if truncated_count:
            max_length = max(len(prompt.ids) for prompt in prompts)
            self._log_on_rank_zero(f"{truncated_count:,} texts are truncated to fit in {max_length:,} tokens")
        return truncated_count

    def _extract_to_tensor(self, request: ExtractionRequest, transform: Callable[[Tensor], Tensor]) -> Tensor:
        return Activations(self._extract_to_memory(request, transform), request.item_indices[0]).to_tensor()

    def _prefetch_activations(self, examples: Examples, prompts: list[TokenizedPrompt]) -> None:
        """Cache all combinations of the positions and sites in `spec` and `also_read`, in one pass per prompt."""
        items_by_position = []
        for name in filterfalse(is_token_pooled, dict.fromkeys([self.spec.position, *self.also_read.positions])):
            with suppress(ProbingError):
                items_by_position.append(self._parse_position(name).build_items(examples, prompts))
        request = ExtractionRequest.from_items(items_by_position, examples.fields.index, self.layers)
        # Sorting makes all processes acquire the caches' locks in the same order, which prevents deadlocks.
        sites = sorted(filter(self._has_same_layers, SITES.keys() & {self.spec.site, *self.also_read.sites}))
        self._fill_caches(request, {site: self._open_cache(request, site) for site in sites})

    def _has_same_layers(self, site: str) -> bool:
        """Return whether `site` exists in the same layers as `spec.site`. If not, its run needs its own pass."""
        try:
            layouts = [load_site_layout(self.loader, name) for name in (site, self.spec.site)]
        except ProbingError:
            return False
        return len({tuple(layout.shapes if layout else range(self.loader.layer_count)) for layout in layouts}) == 1

    def _open_cache(self, request: ExtractionRequest, site: str) -> DiskCache:
        """Return the disk cache for this model and `site`.

        The rest of `spec` is covered by each row's key, which hashes its token IDs and extracted token indices.
        """
        assert self.cache_dir is not None
        # A release of `transformers` can change a model's activations, for example by changing its GELU variant.
        versions = [_CACHE_VERSION, transformers.__version__]
        directory = self.cache_dir / hash_json([*versions, *self.loader.weights_key, site, *request.vocabulary])
        return DiskCache(directory, request.keys, self.layers)

    def _fill_caches(self, request: ExtractionRequest, caches: Mapping[str, DiskCache]) -> None:
        """Extract the rows that are missing from `caches`, which maps each site to its cache."""
        with ExitStack() as claims:
            site_requests = []
            for site, cache in caches.items():
                if not is_nonzero_rank(self.device_count) and cache.find_missing_rows():
                    claims.enter_context(cache.claim_missing_rows())
                    cache.refresh_index()  # another process may have written rows while the claim was waiting
                    feature_count = len(request.vocabulary) or estimate_feature_count(self.loader, site)
                    bytes_per_row = len(self.layers) * feature_count * self.loader.precision.dtype.itemsize
                    cache.check_free_space(len(caches) * bytes_per_row)
                missing_rows = broadcast_from_rank_zero(cache.find_missing_rows(), self.device_count)
                if missing_rows:
                    site_requests.append(SiteRequest(site, missing_rows, cache))
            if site_requests:
                missing_items = (request.items[row] for site_request in site_requests for row in site_request.rows)
                missing_count = len({item.prompt_key for item in missing_items})
                prompt_count = len({item.prompt_key for item in request.items})
                self._log_on_rank_zero(
                    f"Extracting {missing_count:,} of {prompt_count:,} distinct prompts on {self.loader.device.type}"
                )
                hashes_weights = not is_nonzero_rank(self.device_count) and self.loader.needs_weight_hash()
                self._run_trainer(request, site_requests, hashes_weights)
                if hashes_weights:
                    self.loader.get_weights_info()  # caches the hash, so that a later run loads no weights
        for cache in caches.values():
            cache.refresh_index()  # indexes the shards that other ranks wrote

    def _extract_to_memory(
        self, request: ExtractionRequest, transform: Callable[[Tensor], Tensor] | None = None
    ) -> InMemoryStore:
        store = InMemoryStore(self.layers, len(request.items), transform=transform)
        self._run_trainer(request, [SiteRequest(self.spec.site, list(range(len(request.items))), store)])
        return store

    def _run_trainer(
        self, request: ExtractionRequest, site_requests: list[SiteRequest], hashes_weights: bool = False
    ) -> None:
        module = ExtractionModule(self.loader, request, site_requests, self.token_budget, hashes_weights)
        try:
            with create_trainer(self.loader.device, self.device_count) as trainer:
                trainer.predict(module, return_predictions=False)
        except KeyboardInterrupt:
            for site_request in site_requests:
                site_request.writer.flush()
            raise

    def _log_on_rank_zero(self, message: str) -> None:
        if not is_nonzero_rank(self.device_count):
            logger.info(message)
