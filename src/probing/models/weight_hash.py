"""The hash of every weight on which activations depend. Its value is part of the stored format."""

import copy
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import chain, pairwise
from typing import Any
from weakref import WeakKeyDictionary

import torch
import xxhash
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn

from probing.models.loading.precision import get_effective_precision
from probing.models.model_info import WeightsInfo
from probing.models.wrapper import ModelWrapper

type Part = bytes | Tensor

_COPY_BYTES = 2**25  # the size of each device-to-host copy
_CHECKSUM_WORDS = 2**13  # the number of 32-bit words per checksum value
_CHECKSUM_ROWS = 2**11  # the number of checksum values per kernel, which bounds the temporary memory to 128 MB

_hashers: WeakKeyDictionary[ModelWrapper, "WeightHasher"] = WeakKeyDictionary()
_hashes_by_checksum: dict[str, str] = {}


def get_weights_info(wrapper: ModelWrapper) -> WeightsInfo:
    """Return the model's weight hash, effective precision and parameter count. Each `wrapper` is hashed once."""
    weights_hash = _get_hasher(wrapper).finish_hash()
    return WeightsInfo(weights_hash, get_effective_precision(wrapper), wrapper.model.num_parameters())


def start_hashing(wrapper: ModelWrapper) -> None:
    """Begin the work of `get_weights_info` in the background. Streamed weights are hashed as they are loaded."""
    hasher = _get_hasher(wrapper)
    hasher.submit_loaded_modules()
    if wrapper.stream:
        wrapper.stream.on_load = hasher.submit_loaded_modules


def _get_hasher(wrapper: ModelWrapper) -> "WeightHasher":
    if wrapper not in _hashers:
        _hashers[wrapper] = WeightHasher(wrapper)
    return _hashers[wrapper]


class WeightHasher:
    """One XXH3 hash over the bytes of all weights in module order, computed in a worker thread.

    Parameter names are excluded, so the hash is the same with or without an LM head or a wrapper module.
    """

    def __init__(self, wrapper: ModelWrapper) -> None:
        self._pending, self._stream = deque(wrapper.core_modules.items()), wrapper.stream
        self._module_count, self._inactive_tensor_names = len(self._pending), set[str]()
        self._state, self._executor = xxhash.xxh3_128(), ThreadPoolExecutor(max_workers=1)
        self._job: Future[None] = self._executor.submit(lambda: None)
        self._hash: str | None = None

    def submit_loaded_modules(self) -> None:
        """Hash the modules up to the first one that is not loaded. At most one job keeps released weights alive."""
        self._job.result()
        self._submit_parts(self._collect_parts())

    def finish_hash(self) -> str:
        """Return the hash, loading the streamed modules that have not been hashed."""
        if self._hash is None and len(self._pending) == self._module_count and self._stream is None:
            self._hash = self._hash_resident_model()
        while self._pending:
            if self._stream:
                self._stream.load_weights(self._pending[0][1])
            self.submit_loaded_modules()
        self._job.result()
        self._hash = self._hash or self._state.hexdigest()
        return self._hash

    def _hash_resident_model(self) -> str | None:
        """Copy GPU weights to the host only if their checksum, which the GPU computes, has not been seen before."""
        if not all(_has_stable_tensors(module) for _, module in self._pending):
            return None
        parts = self._collect_parts()
        checksum = compute_checksum(parts) if all(isinstance(part, bytes) or part.is_cuda for part in parts) else None
        if checksum in _hashes_by_checksum:
            return _hashes_by_checksum[checksum]
        self._submit_parts(parts)
        self._job.result()
        if checksum:
            _hashes_by_checksum[checksum] = self._state.hexdigest()
        return self._state.hexdigest()

    def _collect_parts(self) -> list[Part]:
        parts: list[Part] = []
        while self._pending and (self._stream is None or self._stream.is_loaded(self._pending[0][1])):
            name, module = self._pending.popleft()
            with align_module_device(module):
                parts += self._iter_module_parts(name, module)
                if not _has_stable_tensors(module):  # these are temporary copies, which must not accumulate
                    self._submit_parts(parts)
                    self._job.result()
                    parts = []
        return parts

    def _submit_parts(self, parts: Sequence[Part]) -> None:
        for device in {part.device for part in parts if isinstance(part, Tensor) and part.is_cuda}:
            torch.cuda.current_stream(device).synchronize()  # the worker copies on another stream
        self._job = self._executor.submit(self._update_state, parts)

    def _update_state(self, parts: Sequence[Part]) -> None:
        for part in parts:
            for chunk in [part] if isinstance(part, bytes) else _iter_host_chunks(part):
                self._state.update(chunk)

    def _iter_module_parts(self, name: str, module: Any) -> Iterator[Part]:
        is_peft_module = hasattr(module, "adapter_layer_names")
        if is_peft_module and not hasattr(module, "merged"):  # PEFT's wrapper around a fully fine-tuned module
            yield bytes([module.disable_adapters])
        elif is_peft_module:  # a layer that may hold several adapters
            active_adapters = [] if module.disable_adapters or module.merged else module.active_adapters
            self._inactive_tensor_names |= {
                f"{name}.{path}" for path in _list_adapter_tensors(module) if path.split(".")[1] not in active_adapters
            }
            scaling = getattr(module, "scaling", {})
            yield bytes(array("d", [float(scale) for adapter, scale in scaling.items() if adapter in active_adapters]))
        for key, tensor in _get_local_tensors(module).items():
            if f"{name}.{key}" not in self._inactive_tensor_names:
                yield tensor.detach()


def compute_checksum(parts: Sequence[Part]) -> str:
    """Return a checksum of all bytes, of which only a 64-bit value per 32 KB leaves the tensors' device.

    Each value is the dot product of 32-bit words with random 64-bit multipliers. This is a universal hash: any change
    goes undetected with a probability below 2**-32, and a change of a single word is always detected.
    """
    state, device_values = xxhash.xxh3_128(), []
    for part in parts:
        if isinstance(part, bytes):
            state.update(part)
            continue
        data = _view_as_bytes(part)
        state.update(f"[{len(data)}]".encode())
        padding = -len(data) % (4 * _CHECKSUM_WORDS)
        if padding or data.storage_offset() % 4:
            data = torch.cat([data, data.new_zeros(padding)])
        for words in data.view(torch.int32).view(-1, _CHECKSUM_WORDS).split(_CHECKSUM_ROWS):
            device_values.append((words * _get_multipliers(data.device)).sum(1))
    if device_values:
        state.update(torch.cat([values.to(device_values[0].device) for values in device_values]).cpu().numpy().data)
    return state.hexdigest()


@cache
def _get_multipliers(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_CHECKSUM_WORDS,), generator=generator).bitwise_or_(1).to(device)


def _view_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


def _iter_host_chunks(tensor: Tensor) -> Iterator[memoryview]:
    """Yield the bytes of `tensor`. A GPU copies the next chunk into pinned memory while the caller reads this one."""
    if not tensor.is_cuda:
        yield _view_as_bytes(tensor.cpu()).numpy().data
        return
    stream = _get_copy_stream(tensor.device)
    with torch.cuda.stream(stream):
        chunks = _view_as_bytes(tensor).split(_COPY_BYTES)
        copies = ((chunk.to("cpu", non_blocking=True), stream.record_event()) for chunk in chunks)
        for (host_chunk, event), _ in pairwise(chain(copies, [(tensor, torch.cuda.Event())])):  # one copy ahead
            event.synchronize()
            yield host_chunk.numpy().data


@cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _has_stable_tensors(module: nn.Module) -> bool:
    """Return whether the module's hashed tensors are its own, and no forward pass modifies them."""
    if has_offloaded_params(module) or (hasattr(module, "support_avx512bf16_for_cpu") and not module.weight.is_cuda):
        return False
    return not any(hasattr(weight, "__tensor_flatten__") for weight in module.parameters(recurse=False))


def _list_adapter_tensors(layer: nn.Module) -> list[str]:
    """Return the names of a PEFT layer's adapter tensors, whose second component is the adapter name."""
    paths = [path for path, _ in (*layer.named_parameters(), *layer.named_buffers())]
    return [path for path in paths if "." in path and not path.startswith("base_layer.")]


def _get_local_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the module's state dict, excluding those of its submodules."""
    if getattr(getattr(module, "weight", None), "quant_state", None) and not any(module.children()):
        return _get_4bit_tensors(module)
    state_dict: dict[str, Tensor] = {}
    module._save_to_state_dict(state_dict, "", keep_vars=False)
    return {
        key: tensor.dequantize() if hasattr(tensor, "__tensor_flatten__") else tensor
        for key, tensor in state_dict.items()
        if isinstance(tensor, Tensor)
    }


def _get_4bit_tensors(layer: Any) -> dict[str, Tensor]:
    """Return the tensors of a 4-bit layer in a form that a forward pass does not change.

    On some CPUs, the first forward pass of bitsandbytes repacks the weights, and rounds and transposes their scales.
    """
    from bitsandbytes.functional import dequantize_blockwise

    state = layer.weight.quant_state
    scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    if getattr(state, "packing_format_for_cpu", False):
        scales, layer = scales.T, copy.deepcopy(layer)  # `state_dict` reverts the packing in place
    state_dict = layer.state_dict()
    return {"scales": scales.bfloat16(), **{key: state_dict[key] for key in ("weight", "bias") if key in state_dict}}
