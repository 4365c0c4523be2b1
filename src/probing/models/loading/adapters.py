"""Discovery, validation and loading of PEFT adapters."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from probing.config.schema import ModelConfig
from probing.models.loading.adapter_layout import (
    get_embedding_names,
    infer_vocabulary_size,
    resize_vocabulary,
    select_adapter_target,
)
from probing.models.loading.repository import Repository
from probing.models.loading.weight_files import WeightFiles
from probing.runtime.errors import ProbingError

_ADAPTER_CONFIG_FILE = "adapter_config.json"
# These types modify layers in place. Other types add virtual tokens, or depend on `PeftModel.forward`, which
# extraction bypasses.
SUPPORTED_ADAPTER_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA", "LN_TUNING")
_UNSUPPORTED_OPTIONS = {"alora_invocation_tokens": "activated LoRA", "layer_replication": "LoRA with layer_replication"}


@dataclass(frozen=True)
class Adapter:
    """The files of a PEFT adapter, and their resolved revision."""

    repository: Repository
    revision: str
    config: Mapping[str, object]

    def load_into(self, model: PreTrainedModel, is_streamed: bool = False) -> None:
        """Inject the adapter into `model` in place. The `PeftModel` wrapper is needed only for loading."""
        from peft import PeftConfig, PeftModel

        name, directory = self.repository.name, str(self._weights_path.parent)
        config = PeftConfig.from_pretrained(directory)
        initialization = getattr(config, "init_lora_weights", True)
        if is_streamed and initialization not in (True, False, "gaussian", "eva", "orthogonal"):
            raise ProbingError(
                f"init_lora_weights={initialization!r} of model.adapter={name} modifies the base weights."
            )
        if vocabulary_size := self.get_vocabulary_size(model):
            resize_vocabulary(model, vocabulary_size)
        with select_adapter_target(model, self._map_weights()) as target:
            # Keys have the base model prefix only with a task head. The adapter and `target` may differ in having one.
            prefix = target.base_model_prefix
            child_pattern = "|".join(child_name for child_name, _ in target.base_model.named_children())
            key_mapping = (
                {rf"^{prefix}\.": ""} if target.base_model is target else {rf"^({child_pattern})\.": rf"{prefix}.\1."}
            )
            load_result = PeftModel(target, config).load_adapter(directory, "default", key_mapping=key_mapping)
        model.eval()
        # Missing or unused keys leave part of the model unadapted. Only a task head's keys, which have no layer index,
        # may be unused.
        unused_keys = [key for key in load_result.unexpected_keys if any(part.isdigit() for part in key.split("."))]
        if load_result.missing_keys or unused_keys:
            raise ProbingError(
                f"model.adapter={name} does not match the model: the weight "
                f"{min(load_result.missing_keys or unused_keys)} exists in only one of them. "
                "Set model.name to the adapter's base model."
            )

    def get_vocabulary_size(self, model: PreTrainedModel) -> int | None:
        """Return the adapter's number of embedding rows, or None if it equals that of the base model `model`."""
        return infer_vocabulary_size(model, self._map_weights(), self.config.get("trainable_token_indices"))

    def modifies_embeddings(self, model: PreTrainedModel) -> bool:
        """Return whether the adapter has tensors for the input embedding or the LM head of `model`."""
        names = set(get_embedding_names(model))
        return any(names.intersection(key.split(".")) for key in self._map_weights())

    def has_tokenizer(self) -> bool:
        return self.repository.find_file("tokenizer_config.json") is not None

    @cached_property
    def _weights_path(self) -> Path:
        repository = self.repository
        path = repository.find_optional_file("adapter_model.safetensors") or repository.find_file("adapter_model.bin")
        if path is None:
            raise ProbingError(
                f"model.adapter={repository.name} has neither adapter_model.safetensors nor adapter_model.bin."
            )
        return path

    def _map_weights(self) -> dict[str, Tensor]:
        """Return the adapter's tensors, memory-mapped."""
        files = WeightFiles([str(self._weights_path)])
        return files.read_tensors(files.keys, torch.device("cpu"))


def find_adapter(model_repository: Repository, options: ModelConfig, cache_dir: Path) -> Adapter | None:
    """Return the adapter that `model.adapter` names, or the adapter that is saved in `model_repository`, if any."""
    model_name = model_repository.name
    bundled_config_path = model_repository.find_optional_file(_ADAPTER_CONFIG_FILE)
    if bundled_config_path and not model_repository.has_model_weights():
        base_name = _read_adapter_config(bundled_config_path).get("base_model_name_or_path") or "ITS_BASE_MODEL"
        raise ProbingError(f"{model_name} is an adapter. Use model.name={base_name} model.adapter={model_name}")
    if not options.adapter and not bundled_config_path:
        return None
    repository = (
        Repository.from_name(options.adapter, options.adapter_revision) if options.adapter else model_repository
    )
    if bundled_config_path and repository != model_repository:
        raise ProbingError(
            f"model.name={model_name} already contains an adapter, so model.adapter={options.adapter} cannot be added. "
            "Omit model.adapter."
        )
    config_path = repository.find_file(_ADAPTER_CONFIG_FILE)
    if config_path is None:
        raise ProbingError(
            f"model.adapter={repository.name} has no {_ADAPTER_CONFIG_FILE}, so it is not a PEFT adapter."
        )
    config = _read_adapter_config(config_path)
    _validate_adapter_type(config)
    if find_spec("peft") is None:
        raise ProbingError(
            f"{repository.name} contains an adapter, which requires the optional dependency peft: pip install '.[peft]'"
        )
    return Adapter(repository.pin_revision(config_path), repository.resolve_revision(config_path, cache_dir), config)


@contextmanager
def hide_adapter_files(repository: Repository) -> Iterator[str]:
    """Yield a name for `from_pretrained` under which `repository` has no adapter files.

    Otherwise `transformers` would load an adapter in the same directory, partially and without validation.
    """
    if not repository.is_local or repository.find_file(_ADAPTER_CONFIG_FILE) is None:
        yield repository.name
        return
    with TemporaryDirectory() as symlink_directory:
        for path in Path(repository.name).iterdir():
            if not path.name.startswith("adapter_"):
                Path(symlink_directory, path.name).symlink_to(path)
        yield symlink_directory


def unwrap_peft_model(model: nn.Module) -> nn.Module:
    """Return the `transformers` model inside a `PeftModel`, with its adapted layers. Other models are unchanged."""
    for config in getattr(model, "peft_config", {}).values():
        _validate_adapter_type(config.to_dict())
    if not hasattr(model, "peft_config"):
        return model
    return next(module for module in model.modules() if isinstance(module, PreTrainedModel))


def _read_adapter_config(path: Path) -> Mapping[str, object]:
    return dict(json.loads(path.read_text("utf-8")))


def _validate_adapter_type(config: Mapping[str, object]) -> None:
    peft_type = str(getattr(config.get("peft_type"), "value", config.get("peft_type")))
    adapter_type = next((name for option, name in _UNSUPPORTED_OPTIONS.items() if config.get(option)), peft_type)
    if adapter_type not in SUPPORTED_ADAPTER_TYPES:
        raise ProbingError(
            f"The adapter type {adapter_type} is not supported. Use one of {', '.join(SUPPORTED_ADAPTER_TYPES)}, or "
            "merge the adapter into the model's weights with PEFT."
        )
