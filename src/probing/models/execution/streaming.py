"""A model whose large modules hold their weights only while they run."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from probing.runtime.memory import release_free_heap

_MAX_LOADED_BLOCKS = 2  # The equivalence checks alternate between the first two blocks.
# Hooks and children belong to the module in the model, and never come from a loaded copy.
_STRUCTURE_ATTRIBUTES = vars(nn.Module()).keys() - {"_parameters", "_buffers"} | {"forward"}


class WeightStream:
    """Loads a streamed module's weights when it is called, and releases those of the least recently used block.

    Any forward pass therefore works, but reads every weight again. Layer-major execution avoids that by running all
    batches through a block before the next one. Released weights are replaced by placeholders of the same shape, dtype
    and device. Placeholders take no memory and hold NaN, so that a use outside their module's call cannot go unnoticed.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        blocks: nn.ModuleList,
        load_module: Callable[[str], nn.Module],
        device: torch.device,
    ) -> None:
        """`modules` are the streamed modules by name. `load_module` returns a copy of one with its weights."""
        self._names = {module: name for name, module in modules.items()}
        self._blocks, self._load_module, self._device = set(blocks), load_module, device
        # Recorded now, because an adapter will wrap some of these submodules and so change their names.
        self._submodules = {module: dict(module.named_modules()) for module in self._names}
        self._owners = {child: module for module, children in self._submodules.items() for child in children.values()}
        self._loaded: list[nn.Module] = []
        self._unloaded_states: dict[nn.Module, dict[str, Any]] = {}
        self._prefetched: dict[nn.Module, Future[nn.Module]] = {}
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._is_paused = False
        self.on_load: Callable[[], None] | None = None
        for module in self._names:
            module.register_forward_pre_hook(self.load_before_forward)
        for child in self._owners:
            self._unloaded_states[child] = {key: _copy_state(value) for key, value in _get_state(child).items()}
            self._release_tensors(child)

    def is_streamed(self, module: nn.Module) -> bool:
        return module in self._owners

    def is_loaded(self, module: nn.Module) -> bool:
        """Return whether the weights of `module`, which may be any module of the model, are in memory."""
        return module not in self._owners or self._owners[module] in self._loaded

    def load_weights(self, module: nn.Module) -> None:
        """Load the streamed module that contains `module`, unless it is loaded."""
        owner = self._owners.get(module)
        if owner is None:
            return
        if owner in self._loaded:
            self._loaded.append(self._loaded.pop(self._loaded.index(owner)))
            return
        loaded_blocks = [other for other in self._loaded if other in self._blocks]
        for block in loaded_blocks[: max(0, len(loaded_blocks) + 1 - _MAX_LOADED_BLOCKS)]:
            self._release_module(block)
        source = (self._prefetched.pop(owner, None) or self._submit_load(owner)).result()
        for name, child in self._submodules[owner].items():
            state = _get_state(source.get_submodule(name))
            # Buffers that are not in the checkpoint were initialized in the model, and never released.
            state["_buffers"] = {
                key: child._buffers[key] if buffer is not None and buffer.is_meta else buffer
                for key, buffer in state["_buffers"].items()
            }
            vars(child).update(state)
        self._loaded.append(owner)
        if self.on_load:
            self.on_load()

    def switch_block(self, block: nn.Module, next_block: nn.Module | None) -> None:
        """Load `block` and release all else. A GPU then loads `next_block` while it computes."""
        for module in [module for module in self._loaded if module is not block and module is not next_block]:
            self._release_module(module)
        self.load_weights(block)
        self._prefetched.clear()
        if next_block is not None and self._device.type == "cuda" and not self.is_loaded(next_block):
            self._prefetched[next_block] = self._submit_load(next_block)

    def load_before_forward(self, module: nn.Module, _: tuple[Any, ...]) -> None:
        if not (self._is_paused and module in self._blocks):
            self.load_weights(module)

    @contextmanager
    def skip_block_loading(self) -> Iterator[None]:
        """Do not load blocks when they are called, for a pass in which their `forward` is replaced."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _submit_load(self, module: nn.Module) -> Future[nn.Module]:
        """Load in the worker thread, where the caller's torch function modes do not apply."""
        return self._executor.submit(self._load_module, self._names[module])

    def _release_module(self, module: nn.Module) -> None:
        if self._device.type == "cuda":  # The copy stream may reuse the memory at once.
            torch.cuda.synchronize(self._device)
        self._loaded.remove(module)
        for child in self._submodules[module].values():
            self._release_tensors(child)
        if self._device.type == "cpu":
            release_free_heap()

    def _release_tensors(self, module: nn.Module) -> None:
        """Restore the state of `module` before loading, which drops a quantizer's tensors too."""
        unloaded = self._unloaded_states[module]
        tensors = {
            kind: {
                key: self._make_placeholder(vars(module)[kind][key], tensor)
                if tensor is not None and tensor.is_meta
                else tensor
                for key, tensor in unloaded[kind].items()
            }
            for kind in ("_parameters", "_buffers")
        }
        for key in _get_state(module).keys() - unloaded.keys():
            del vars(module)[key]
        vars(module).update(unloaded | tensors)

    def _make_placeholder(self, tensor: Tensor, meta_tensor: Tensor) -> Tensor:
        """Return a stand-in with the shape and dtype of `tensor`, and the class and attributes of `meta_tensor`."""
        value = torch.nan if tensor.is_floating_point() else 0
        data = torch.full((), value, dtype=tensor.dtype, device=self._device).expand(tensor.shape)
        placeholder = Tensor._make_subclass(type(meta_tensor), data)
        vars(placeholder).update(vars(meta_tensor))
        return placeholder


def _get_state(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in vars(module).items() if key not in _STRUCTURE_ATTRIBUTES}


def _copy_state(value: Any) -> Any:
    return value.copy() if isinstance(value, dict) else value
