"""Lazy loading of a model from the Hugging Face Hub or a local directory, and wrapping of a preloaded model."""

import gc
import json
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from more_itertools import always_iterable
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from probing.config.schema import Config
from probing.models.fingerprint import get_config_entries, hash_tokenizer
from probing.models.loading.adapters import Adapter, find_adapter, hide_adapter_files, unwrap_peft_model
from probing.models.loading.deferred import DeferredLoader
from probing.models.loading.load_errors import make_memory_error, translate_load_errors
from probing.models.loading.placement import (
    MAX_WEIGHT_MEMORY_FRACTION,
    check_streamed_model,
    count_peak_weight_bytes,
    create_stream,
    get_available_bytes,
    select_streamed_modules,
)
from probing.models.loading.precision import (
    choose_precision,
    disable_bf16_cpu_kernel,
    estimate_weight_bytes,
    get_loaded_precision,
)
from probing.models.loading.repository import Repository
from probing.models.loading.tokenizer import load_tokenizer, unwrap_processor
from probing.models.model_info import Fingerprint, ModelInfo, WeightsInfo
from probing.models.weight_hash import get_weights_info
from probing.models.wrapper import (
    LOGITS_SITE,
    ModelWrapper,
    build_meta_model,
    get_context_length,
    get_text_config,
    unwrap_compiled,
)
from probing.runtime.console import get_logger
from probing.runtime.devices import select_device
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_json, read_cached_text, write_cached_text
from probing.runtime.memory import is_out_of_memory
from probing.tokenization.spec import ExtractionSpec

logger = get_logger(__name__)

# The most recently loaded model and the keys missing from its checkpoint. A sweep's next job usually reuses it.
_model_cache: dict[tuple[object, ...], tuple[ModelWrapper, set[str]]] = {}


class ModelLoader:
    """A model's config, tokenizer, revision and precision. The weights are loaded only by `load_model`.

    Args:
        config: The run configuration.
        model: A preloaded model to use instead of `config.model.name`.
        tokenizer: A tokenizer or processor to use instead of the tokenizer that is saved with the model or its adapter.
    """

    def __init__(
        self, config: Config, model: torch.nn.Module | None = None, tokenizer: PreTrainedTokenizerBase | None = None
    ) -> None:
        self.options, self.cache_dir = config.model, Path(config.cache_dir).expanduser()
        self.repository = Repository.from_name(self.options.name, self.options.revision)
        self.name = self.repository.name
        self.preloaded_model = None if model is None else ModelWrapper(unwrap_peft_model(unwrap_compiled(model)))
        self.revision: str | None = None
        self.adapter: Adapter | None = None
        self.load_seconds = 0.0
        with translate_load_errors(self.repository, self.options.adapter):
            if self.preloaded_model:
                self._init_from_model(self.preloaded_model, config)
            else:
                self._init_from_repository(config)
            self.tokenizer = self._load_tokenizer() if tokenizer is None else unwrap_processor(tokenizer)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ProbingError(
                f"model.name={self.name} has no tokenizer. Save one in that directory with tokenizer.save_pretrained()."
            )
        self.layer_count: int = get_text_config(self.config).num_hidden_layers
        self.hidden_size: int = get_text_config(self.config).hidden_size

    @property
    def weights_key(self) -> list[str | None]:
        """A key that is equal for two loaders that load the same weights in the same precision."""
        return [self.revision, self.adapter_revision, self.precision.setting, str(self.precision.dtype)]

    @property
    def adapter_revision(self) -> str | None:
        return self.adapter.revision if self.adapter else None

    @property
    def is_encoder(self) -> bool:
        return _is_encoder(self.config)

    @property
    def auto_class(self) -> Any:
        return get_auto_class(self.config)

    @cached_property
    def context_length(self) -> int:
        return get_context_length(self.config)

    @cached_property
    def tokenizer_hash(self) -> str:
        return hash_tokenizer(self.tokenizer)

    @cached_property
    def eos_token_ids(self) -> list[int]:
        """The tokens that end a response: the tokenizer's, and those at which the model's `generate` stops."""
        token_ids = getattr(get_text_config(self.config), "eos_token_id", None)
        if self.preloaded_model and hasattr(self.preloaded_model.model, "generation_config"):
            token_ids = self.preloaded_model.model.generation_config.eos_token_id
        elif not self.preloaded_model:
            with translate_load_errors(self.repository, self.options.adapter):
                if path := self._pinned_repository.find_optional_file("generation_config.json"):
                    token_ids = json.loads(path.read_bytes()).get("eos_token_id")
        return sorted({*always_iterable(token_ids), *always_iterable(self.tokenizer.eos_token_id)})

    @cached_property
    def config_entries(self) -> dict[str, str]:
        return get_config_entries(self.config)

    def hash_chat_template(self, spec: ExtractionSpec) -> str | None:
        """Return the hash of the tokenizer's chat template, or None if `spec` does not use it."""
        return hash_json(self.tokenizer.chat_template) if spec.chat_template else None

    def build_model_info(self, weights_info: WeightsInfo, spec: ExtractionSpec) -> ModelInfo:
        """Build the model metadata that a run stores."""
        fingerprint = Fingerprint(
            weights_info.hash, self.tokenizer_hash, self.hash_chat_template(spec), self.config_entries
        )
        return ModelInfo(
            name=self.name,
            revision=self.revision,
            adapter=self.adapter.repository.name if self.adapter else None,
            adapter_revision=self.adapter_revision,
            fingerprint=fingerprint.hash,
            fingerprint_parts=fingerprint,
            precision=weights_info.precision,
            precision_setting=self.precision.setting,
            has_hooks=self.preloaded_model is not None and self.preloaded_model.has_user_code(),
            family=self.options.family or self.config.model_type,
            parameters=weights_info.parameters,
            layers=self.layer_count,
            width=self.hidden_size,
        )

    def needs_weight_hash(self) -> bool:
        """Return whether `get_weights_info` would compute a hash that it can cache on disk."""
        return self.preloaded_model is None and read_cached_text(self._weights_info_path) is None

    def get_weights_info(self) -> WeightsInfo:
        """Return the weights' hash, precision and count. A model that is loaded by name is hashed once per cache."""
        if self.preloaded_model:
            return get_weights_info(self.preloaded_model)
        if cached_json := read_cached_text(self._weights_info_path):
            return WeightsInfo(**json.loads(cached_json))
        weights_info = get_weights_info(self.load_model(self.device, "block_output"))
        write_cached_text(self._weights_info_path, json.dumps(vars(weights_info)))
        return weights_info

    @property
    def _weights_info_path(self) -> Path:
        return self.cache_dir / "weights" / hash_json([transformers.__version__, *self.weights_key])

    def get_working_bytes(self, wrapper: ModelWrapper) -> int:
        """Return the device memory that batches may use beside the weights of `wrapper`."""
        return get_available_bytes(self.options, wrapper.device, count_peak_weight_bytes(wrapper))

    def load_model(self, device: torch.device, site: str) -> ModelWrapper:
        """Return the preloaded or cached model, or load it onto `device`.

        Raises:
            ProbingError: If the model cannot be loaded, or its checkpoint lacks a weight on which `site` depends.
        """
        if self.preloaded_model:
            return self.preloaded_model
        options = self.options
        cache_key = (self.name, *self.weights_key, device, options.device_map, options.execution, options.max_memory_gb)
        if cache_key not in _model_cache:
            clear_model_cache()
            start_time = time.perf_counter()
            with translate_load_errors(self.repository, self.options.adapter):
                _model_cache[cache_key] = self._load_weights(device, site)
            self.load_seconds += time.perf_counter() - start_time
        wrapper, missing_keys = _model_cache[cache_key]
        # `transformers` initializes a missing weight randomly, and only logs a warning.
        required_modules = list(wrapper.core_modules.values())
        if site == LOGITS_SITE:
            required_modules.append(wrapper.get_lm_head_input().module)
        required_ids = {id(weight) for module in required_modules for weight in module.parameters(recurse=False)}
        for name, weight in wrapper.model.named_parameters():
            if name in missing_keys and id(weight) in required_ids:
                raise ProbingError(
                    f"model.name={self.name} lacks the weight {name}. Save the complete model, with any adapter merged."
                )
        return wrapper

    def _init_from_model(self, wrapper: ModelWrapper, config: Config) -> None:
        if self.options.adapter:
            raise ProbingError(
                f"adapter={self.options.adapter} requires a model name, but a model object was passed. "
                "Load the adapter into the model, and omit `adapter`."
            )
        if self.options.execution == "streamed":
            raise ProbingError(
                'execution="streamed" reads the weights from disk, so it requires a model name or directory.'
            )
        self.device, self.config = wrapper.device, wrapper.model.config
        self.precision = get_loaded_precision(wrapper.model, config.precision)

    def _init_from_repository(self, config: Config) -> None:
        if not self.name:
            raise ProbingError("model.name is not set. Add model.name=HUB_NAME_OR_DIRECTORY.")
        config_path = self.repository.find_file("config.json")
        self.adapter = find_adapter(self.repository.pin_revision(config_path), self.options, self.cache_dir)
        if config_path is None:
            raise ProbingError(
                f"model.name={self.name} has no config.json, so `transformers` cannot load it. Use the directory that "
                "save_pretrained wrote, not its parent directory or a GGUF or ONNX export."
            )
        self.revision = self.repository.resolve_revision(config_path, self.cache_dir)
        self.config = transformers.AutoConfig.from_pretrained(self.name, **self._get_pretrained_kwargs())
        if self.adapter and (vocabulary_size := self.adapter.get_vocabulary_size(self.meta_model)):
            get_text_config(self.config).vocab_size = vocabulary_size
            del self.meta_model
        self.device = select_device(config.trainer.accelerator)
        self.precision = choose_precision(config.precision, self.config, self.device, self._can_fit_in_fp32)

    def _can_fit_in_fp32(self) -> bool:
        """Compare the weights with total GPU memory, not free memory, so that `precision=auto` is reproducible."""
        gpu_indices = range(torch.cuda.device_count()) if self.options.device_map else [self.device.index]
        total_bytes = sum(torch.cuda.get_device_properties(index).total_memory for index in gpu_indices)
        return 4 * self.meta_model.num_parameters() < MAX_WEIGHT_MEMORY_FRACTION * total_bytes

    @property
    def _pinned_repository(self) -> Repository:
        """The model's repository, at the resolved Hub commit if there is one."""
        is_resolved = self.revision is not None and not self.repository.is_local
        return replace(self.repository, requested_revision=self.revision) if is_resolved else self.repository

    def _load_tokenizer(self) -> PreTrainedTokenizerBase:
        if not self.name:
            raise ProbingError("The model has no name from which to load its tokenizer. Pass tokenizer=.")
        repositories = [self._pinned_repository]
        # Fine-tuning often adds a chat template or new tokens, so the adapter's tokenizer takes precedence.
        if self.adapter and self.adapter.has_tokenizer():
            repositories.insert(0, self.adapter.repository)
        is_multimodal = get_text_config(self.config) is not self.config
        return load_tokenizer(repositories, is_multimodal, self.options.trust_remote_code)

    @cached_property
    def meta_model(self) -> PreTrainedModel:
        """The model's architecture without weights."""
        return build_meta_model(self.auto_class, self.config, self.options.trust_remote_code)

    def _load_weights(self, device: torch.device, site: str) -> tuple[ModelWrapper, set[str]]:
        """Load the model, and return it with the keys that are missing from its checkpoint."""
        if site == LOGITS_SITE:  # a model without an LM head is rejected before its weights are downloaded
            ModelWrapper(self.meta_model).get_lm_head_input()
        options, free_bytes = self.options, get_available_bytes(self.options, device)
        required_bytes = estimate_weight_bytes(self.meta_model, self.precision.setting, self.precision.dtype)
        can_stream = options.execution != "resident" and not options.device_map
        fits = required_bytes <= free_bytes * (MAX_WEIGHT_MEMORY_FRACTION if can_stream else 1)
        if options.execution != "streamed" and (fits or options.device_map):
            try:
                return self._call_from_pretrained(device, None)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
        if not can_stream:
            raise make_memory_error(self.name, self.meta_model, self.precision, free_bytes)
        # A streamed module is read from the base checkpoint again, which would discard the adapter's embeddings.
        streams_embeddings = not (self.adapter and self.adapter.modifies_embeddings(self.meta_model))
        deferred = DeferredLoader(partial(select_streamed_modules, streams_embeddings=streams_embeddings), device)
        try:
            wrapper, missing_keys = self._call_from_pretrained(device, deferred)
            check_streamed_model(wrapper)
        except (ProbingError, RuntimeError, MemoryError) as error:
            if not isinstance(error, ProbingError) and not is_out_of_memory(error):
                raise
            cause = f"Streaming its weights failed: {str(error).splitlines()[0]}"
        else:
            peak_bytes = count_peak_weight_bytes(wrapper)
            if peak_bytes <= free_bytes:
                return wrapper, missing_keys
            cause = f"Streaming its weights requires {peak_bytes / 1e9:.2g} GB."
        if options.execution == "auto" and required_bytes <= free_bytes:
            return self._call_from_pretrained(device, None)
        if required_bytes <= free_bytes:
            raise ProbingError(f"model.name={self.name} does not support model.execution=streamed. {cause}")
        memory_error = make_memory_error(self.name, self.meta_model, self.precision, free_bytes)
        raise ProbingError(f"{memory_error} {cause}")

    def _call_from_pretrained(
        self, device: torch.device, deferred: DeferredLoader | None
    ) -> tuple[ModelWrapper, set[str]]:
        """Load the model with resident weights, or with streamed ones if `deferred` is set."""
        logger.info(f"Loading {self.name} in {self.precision.setting}" + (", one block at a time" if deferred else ""))
        self._pinned_repository.find_weights_file()  # `from_pretrained` reports a failed request as a missing file.
        quantization_config = self.precision.build_quantization_config()
        with hide_adapter_files(self.repository) as name, deferred.intercept_loading() if deferred else nullcontext():
            model, loading_info = self.auto_class.from_pretrained(
                name,
                dtype=self.precision.dtype,
                device_map=self.options.device_map or device,
                output_loading_info=True,
                use_kernels=False,  # The default downloads kernels from the Hub and replaces layers with them.
                **({"quantization_config": quantization_config} if quantization_config else {}),
                **self._get_pretrained_kwargs(),
            )
        disable_bf16_cpu_kernel(model)
        stream = create_stream(model, deferred, device) if deferred else None
        if self.adapter:
            self.adapter.load_into(model, is_streamed=stream is not None)
        return ModelWrapper(model, stream), set(loading_info["missing_keys"])

    def _get_pretrained_kwargs(self) -> dict[str, str | bool | None]:
        return {
            "revision": self._pinned_repository.requested_revision,
            "trust_remote_code": self.options.trust_remote_code,
        }


def clear_model_cache() -> None:
    """Release the cached model and its device memory."""
    if _model_cache:
        _model_cache.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _is_encoder(config: transformers.PreTrainedConfig) -> bool:
    is_masked_lm = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return is_masked_lm or config.is_encoder_decoder


def get_auto_class(config: transformers.PreTrainedConfig) -> Any:
    """Return the `transformers` auto class for `config`. The class includes the LM head if the model is a decoder."""
    if _is_encoder(config):
        return transformers.AutoModel
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    is_remote_causal_lm = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal_lm = is_remote_causal_lm or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModel
