"""Functions that modify hidden states, for steering, directional ablation and erasure."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from probing.probes.leace import Eraser

HiddenStateEdit = Callable[[Tensor], Tensor]  # Maps hidden states [..., features] to a tensor of the same shape.


def make_addition(steering_vector: Tensor) -> HiddenStateEdit:
    """Return an edit that adds `steering_vector`, [features], to every hidden state."""
    return lambda hidden_states: hidden_states + steering_vector.to(hidden_states)


def make_ablation(direction: Tensor, mean: Tensor) -> HiddenStateEdit:
    """Return an edit that replaces each hidden state's component along `direction` with the component of `mean`.

    Both arguments are [features]. The edit computes in float32, regardless of the model's dtype and of autocast.
    """
    unit_direction = torch.nn.functional.normalize(direction.double(), dim=0)
    mean_projection, unit_direction = (mean.double() @ unit_direction).item(), unit_direction.float()

    def apply_ablation(hidden_states: Tensor) -> Tensor:
        device_direction = unit_direction.to(hidden_states.device)
        projections = (hidden_states * device_direction).sum(-1, keepdim=True)
        return (hidden_states + (mean_projection - projections) * device_direction).to(hidden_states.dtype)

    return apply_ablation


def make_erasure(eraser: Eraser, layer_index: int) -> HiddenStateEdit:
    """Return an edit that applies the eraser at `layer_index` in float32, whatever the model's dtype and autocast."""

    @cache
    def get_layer_eraser(device: torch.device) -> Eraser:
        with torch.inference_mode(False):  # A later call may need gradients, which inference tensors do not support.
            return eraser.select_layers([layer_index]).to(device)

    def apply_erasure(hidden_states: Tensor) -> Tensor:
        with torch.autocast(hidden_states.device.type, enabled=False):
            erased = get_layer_eraser(hidden_states.device)(hidden_states.reshape(1, -1, hidden_states.shape[-1]))
        return erased.reshape(hidden_states.shape).to(hidden_states.dtype)

    return apply_erasure
