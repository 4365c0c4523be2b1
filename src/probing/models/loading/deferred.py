"""Loading of a checkpoint one module at a time, with the key renaming, conversions and quantization of `transformers`.

`from_pretrained` has no public way to load a part of a model. `DeferredLoader` intercepts the one private method that
reads the weights, and later calls that method again with the tensors of a single module.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils.logging import set_tqdm_hook

from probing.models.loading.precision import disable_bf16_cpu_kernel
from probing.models.loading.weight_files import WeightFiles
from probing.runtime.errors import ProbingError

_load_weights = PreTrainedModel._load_pretrained_model


class DeferredLoader:
    """Makes `from_pretrained` leave some modules on the meta device, and loads copies of them on request."""

    def __init__(self, select_modules: Callable[[PreTrainedModel], list[nn.Module]], device: torch.device) -> None:
        """`select_modules` receives the model before any weight is loaded, and returns the modules to defer."""
        self._select_modules, self._device = select_modules, device
        self.module_names: list[str] = []

    @contextmanager
    def intercept_loading(self) -> Iterator[None]:
        """Defer the selected modules in the `from_pretrained` call inside this context."""
        with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(self._load_other_modules)):
            yield

    def load_module(self, name: str) -> nn.Module:
        """Return a copy of the deferred module `name` with its weights. It is safe to call from one worker thread."""
        template = self._templates[name]
        module = copy_without_tensors(template, self._configs)
        self._staging_model.set_submodule(name, module)
        try:
            tensors = self._files.read_tensors(self._source_keys[name], self._device)
            with hide_progress_bars():
                _load_weights(self._staging_model, tensors, None, self._load_config, expected_keys=[])
            if self._device.type == "cuda":  # A queued conversion may still read `tensors`.
                torch.cuda.current_stream(self._device).record_event().synchronize()
        finally:
            self._staging_model.set_submodule(name, template)
        unloaded = [key for key, weight in module.named_parameters(name) if weight.is_meta]
        if unloaded:
            raise ProbingError(
                f"The weight {unloaded[0]} is missing from the checkpoint, shared with another layer or misshapen."
            )
        disable_bf16_cpu_kernel(module)
        return module

    def _load_other_modules(
        self, model: PreTrainedModel, _: None, checkpoint_files: list[str], load_config: Any, **options: Any
    ) -> tuple[Any, None]:
        names = {module: name for name, module in model.named_modules()}
        self.module_names = [names[module] for module in self._select_modules(model)]
        self._files, self._load_config = WeightFiles(checkpoint_files), load_config
        self._configs = [module.config for module in model.modules() if hasattr(module, "config")]
        self._staging_model = copy_without_tensors(model, self._configs)
        self._templates = {name: self._staging_model.get_submodule(name) for name in self.module_names}

        target_keys = _rename_keys(self._files.keys, model, load_config.weight_mapping or [])
        self._source_keys: dict[str, list[str]] = defaultdict(list)
        for source_key, target_key in target_keys.items():
            self._source_keys[self._find_module_name(target_key)].append(source_key)

        tensors = self._files.read_tensors(self._source_keys[""], torch.device("cpu"))
        loading_info, _ = _load_weights(model, tensors, None, load_config, expected_keys=[])
        # `from_pretrained` would allocate the missing weights, and initialize those that are not marked as loaded.
        loading_info.missing_keys -= {key for key in target_keys.values() if self._find_module_name(key)}
        for key, weight in model.named_parameters(remove_duplicate=False):
            if self._find_module_name(key):
                loading_info.missing_keys.discard(key)
                vars(weight)["_is_hf_initialized"] = True
        return loading_info, None

    def _find_module_name(self, key: str) -> str:
        """Return the name of the deferred module that contains `key`, or "" if there is none."""
        while key and key not in self._templates:
            key = key.rpartition(".")[0]
        return key


def copy_without_tensors[ModuleType: nn.Module](module: ModuleType, shared: Sequence[object]) -> ModuleType:
    """Return a deep copy of `module` that shares its parameters, its buffers and the objects in `shared`."""
    tensors: Iterator[Tensor] = chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(value): value for value in chain(tensors, shared)})


def _rename_keys(source_keys: Sequence[str], model: PreTrainedModel, transforms: Sequence[Any]) -> dict[str, str]:
    """Return the model's name for each key of the checkpoint, by the rule that `from_pretrained` applies."""
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    state_dict, target_keys = model.state_dict(), {}
    for key in source_keys:
        target_key = rename_source_key(key, renamings, converters, model.base_model_prefix, state_dict)[0]
        target_keys[key] = key if target_key not in state_dict and key in state_dict else target_key
    return target_keys


@contextmanager
def hide_progress_bars() -> Iterator[None]:
    """Disable the progress bars of `transformers` inside this context."""
    previous_hook = set_tqdm_hook(lambda tqdm_class, args, kwargs: tqdm_class(*args, **dict(kwargs, disable=True)))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
