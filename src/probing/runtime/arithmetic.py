"""Floating-point arithmetic that is independent of the caller's global torch settings."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# The objects that have an `fp32_precision` setting. A backend inherits it from `torch.backends` until it is set.
_FP32_BACKENDS: list[object] = [
    torch.backends,
    torch.backends.cuda.matmul,
    torch.backends.cudnn.conv,  # type: ignore[attr-defined]
    torch.backends.mkldnn.matmul,  # type: ignore[attr-defined]
    torch.backends.mkldnn.conv,  # type: ignore[attr-defined]
]


@contextmanager
def use_full_precision() -> Iterator[None]:
    """Disable autocast and reduced-precision float32 matmuls, and reset the default dtype and device.

    The caller's settings are restored on exit.
    """
    with ExitStack() as exit_stack:
        _reset_matmul_precision(exit_stack)
        for backend in _FP32_BACKENDS:
            _override_setting(backend, "fp32_precision", ("ieee", "none"), exit_stack)
        _override_setting(torch.backends.cuda.matmul, "allow_fp16_accumulation", (False,), exit_stack)
        exit_stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            exit_stack.enter_context(torch.device("cpu"))
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                exit_stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def _reset_matmul_precision(exit_stack: ExitStack) -> None:
    """Reset the legacy `float32_matmul_precision` setting, because torch raises if it contradicts `fp32_precision`."""
    try:
        previous_precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # The caller has set `fp32_precision` instead.
        return
    if previous_precision != "highest":
        exit_stack.callback(torch.set_float32_matmul_precision, previous_precision)
        torch.set_float32_matmul_precision("highest")


def _override_setting(backend: object, name: str, allowed_values: tuple[object, ...], exit_stack: ExitStack) -> None:
    """Set the attribute `name` of `backend` to `allowed_values[0]` until `exit_stack` closes.

    An attribute that already has an allowed value is not assigned, because assignment stops it from inheriting.
    """
    previous_value = getattr(backend, name)
    if previous_value not in allowed_values:
        exit_stack.callback(setattr, backend, name, previous_value)
        setattr(backend, name, allowed_values[0])
