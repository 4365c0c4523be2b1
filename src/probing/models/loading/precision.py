"""Selection of the precision in which a model is loaded, and detection of its effective precision."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from probing.models.wrapper import ModelWrapper, get_text_config
from probing.runtime.errors import ProbingError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_BYTES_PER_QUANTIZED_WEIGHT = {"int8": 1.1, "nf4": 0.6}  # including the quantization scales
PRECISION_SETTINGS = (*_DTYPES, *_BYTES_PER_QUANTIZED_WEIGHT)


@dataclass(frozen=True)
class Precision:
    """A resolved value of the setting `precision`."""

    setting: str  # the value of `precision=` that loads the model in the same way
    dtype: torch.dtype  # the dtype of the activations

    def build_quantization_config(self) -> BitsAndBytesConfig | None:
        """Return the bitsandbytes config for int8 or nf4, and None for any other setting."""
        if self.setting == "int8":
            return BitsAndBytesConfig(load_in_8bit=True)
        if self.setting == "nf4":
            return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=self.dtype)
        return None


def choose_precision(
    requested: str, config: PreTrainedConfig, device: torch.device, can_fit_in_fp32: Callable[[], bool]
) -> Precision:
    """Resolve the setting `precision=requested` for a checkpoint and a device.

    `auto` avoids rounding the weights where possible, because a model trained in fp16 loses accuracy in bf16.
    """
    quantization = _get_quantization_name(config)
    if quantization and requested in _BYTES_PER_QUANTIZED_WEIGHT and requested != quantization:
        raise ProbingError(
            f"precision={requested} is invalid for a checkpoint that is already quantized as {quantization}. "
            "Omit `precision`."
        )
    if requested in _DTYPES:
        return Precision(requested, _DTYPES[requested])

    checkpoint_dtype = config.dtype or get_text_config(config).dtype
    if device.type != "cuda":  # float32 represents both 16-bit formats exactly, and can be much faster on a CPU
        dtype = torch.float32
    elif checkpoint_dtype == torch.float16:
        dtype = checkpoint_dtype
    elif not torch.cuda.is_bf16_supported(including_emulation=False):
        dtype = torch.float32
    elif checkpoint_dtype == torch.bfloat16 or quantization or requested != "auto" or not can_fit_in_fp32():
        dtype = torch.bfloat16
    else:
        dtype = torch.float32
    return Precision(_DTYPE_NAMES[dtype] if requested == "auto" or quantization else requested, dtype)


def get_loaded_precision(model: PreTrainedModel, requested: str) -> Precision:
    """Return the precision of a preloaded model, or raise `ProbingError` if it conflicts with `requested`."""
    name = _get_quantization_name(model.config) or _DTYPE_NAMES.get(model.dtype, str(model.dtype))
    if requested not in ("auto", name):
        raise ProbingError(
            f"precision={requested} does not match the model, which is loaded in {name}, not {requested}. "
            f"Load it in {requested}, or pass its name instead of the model object."
        )
    return Precision(name if name in PRECISION_SETTINGS else "auto", model.dtype)


def disable_bf16_cpu_kernel(model: nn.Module) -> None:
    """Disable the 4-bit kernel that bitsandbytes selects on a CPU with bf16 instructions.

    That kernel rounds every input to bf16, which makes a row's activations depend on the CPU and on the rest of its
    batch. It also fails for some layer sizes.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]


def get_effective_precision(wrapper: ModelWrapper) -> str:
    """Return the name of the precision in which the blocks run, such as `bf16` or `nf4`.

    A name such as `nf4+bf16` means that many weights remain unquantized, as the experts in a mixture of experts do.
    """
    dtype_name = _DTYPE_NAMES.get(wrapper.backbone.dtype, str(wrapper.backbone.dtype))
    quantization = _get_quantization_name(wrapper.model.config)
    matrices = [tensor for tensor in chain(wrapper.blocks.parameters(), wrapper.blocks.buffers()) if tensor.ndim > 1]
    quantized_bytes = sum(matrix.nbytes for matrix in matrices if _is_quantized(matrix))
    if not quantization or not quantized_bytes:  # `transformers` dequantizes some formats if it has no kernel for them
        return dtype_name
    unquantized_count = sum(matrix.numel() for matrix in matrices if not _is_quantized(matrix))
    return f"{quantization}+{dtype_name}" if unquantized_count > quantized_bytes / 4 else quantization


def estimate_weight_bytes(meta_model: PreTrainedModel, setting: str, dtype: torch.dtype) -> float:
    """Estimate the size of the weights under `precision=setting`.

    bitsandbytes quantizes only the linear layers of the blocks. The remaining weights of a quantized model use `dtype`.
    """
    if _get_quantization_name(meta_model.config):
        return meta_model.num_parameters() * 0.5  # a lower bound
    blocks = ModelWrapper(meta_model).blocks
    linear_count = sum(module.weight.numel() for module in blocks.modules() if isinstance(module, nn.Linear | Conv1D))
    other_count = meta_model.num_parameters() - linear_count
    item_size = _DTYPES.get(setting, dtype).itemsize
    return linear_count * _BYTES_PER_QUANTIZED_WEIGHT.get(setting, item_size) + other_count * item_size


def _get_quantization_name(config: PreTrainedConfig) -> str | None:
    quantization_config = getattr(config, "quantization_config", None) or getattr(
        get_text_config(config), "quantization_config", None
    )
    if not quantization_config:
        return None
    options = quantization_config if isinstance(quantization_config, dict) else quantization_config.to_dict()
    if options.get("load_in_8bit"):
        return "int8"
    if options.get("load_in_4bit"):
        return str(options.get("bnb_4bit_quant_type", "fp4"))
    method = options.get("quant_method", "quantised")  # this spelling of the default is part of the stored format
    return str(getattr(method, "value", method))


def _is_quantized(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_floating_point() or tensor.itemsize == 1
