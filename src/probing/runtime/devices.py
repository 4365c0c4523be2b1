"""Device selection and host-to-device copies."""

import torch

from probing.runtime.errors import ProbingError


def select_device(accelerator: str) -> torch.device:
    """Return the device for the `trainer.accelerator` setting. "auto" prefers CUDA, then MPS, then the CPU."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if accelerator == "auto":
        accelerator = next(name for name in is_available if is_available[name])
    if not is_available[accelerator]:
        raise ProbingError(
            f"trainer.accelerator={accelerator}, but torch cannot use that device. Set it to auto or cpu."
        )
    if accelerator == "cpu":
        return torch.device("cpu")
    return torch.device(accelerator, torch.cuda.current_device() if accelerator == "cuda" else 0)


def move_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a CPU tensor to `device`. On CUDA, the copy does not wait for queued kernels."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
