"""The base class of fitted probes, which inference and serialization use for every kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Probe(ABC):
    """One fitted probe per layer, which maps raw activations to logits.

    A subclass is a frozen dataclass whose fields are tensors with `layers` as their first axis. The field names are the
    tensor names in probes.safetensors.

    Logits are computed in two steps. `compute_scores` reduces each activation to a few float32 values on its own
    device, so that a monitor can call it during generation without synchronizing. `to_logits` does the remaining work,
    and may use float64, which MPS lacks.
    """

    # The only field whose last axis is the input features, if there is one. `site=attention_heads` requires it.
    input_weight_name: ClassVar[str | None] = None

    @property
    @abstractmethod
    def feature_count(self) -> int:
        """The size of the last axis of the input activations."""

    @abstractmethod
    def compute_scores(self, activations: Tensor) -> Tensor:
        """Map activations [layers, rows, features] of any floating dtype to float32 scores [layers, rows, scores]."""

    def to_logits(self, scores: Tensor) -> Tensor:
        """Convert the output of `compute_scores` to float64 logits [layers, rows, outputs]."""
        return scores.double()

    def __call__(self, activations: Tensor) -> Tensor:
        """Map activations [layers, rows, features] to float64 logits [layers, rows, outputs]."""
        return self.to_logits(self.compute_scores(activations))

    def get_coef(self) -> Tensor | None:
        """Return each output's direction [layers, outputs, features], or None if the probe is not linear."""
        return None

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors that define the probe, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_state_dict(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """Rebuild a probe from the output of `state_dict`."""
        return cls(**state_dict)

    @classmethod
    def concatenate_layers(cls, probes: Sequence[Self]) -> Self:
        """Concatenate `probes` along the layer axis."""
        states = [probe.state_dict() for probe in probes]
        return cls.from_state_dict({name: torch.cat([state[name] for state in states]) for name in states[0]})

    def select_layers(self, indices: list[int]) -> Self:
        """Return the probes at `indices` of the layer axis."""
        return self.from_state_dict({name: tensor[indices] for name, tensor in self.state_dict().items()})

    def widen_inputs(self, slices: Sequence[slice], feature_count: int) -> Self:
        """Return probes that take `feature_count` features, and read only each layer's entry of `slices`."""
        assert self.input_weight_name is not None
        weight = getattr(self, self.input_weight_name)
        wide_weight = weight.new_zeros(*weight.shape[:-1], feature_count)
        for wide_layer, layer, features in zip(wide_weight, weight, slices):
            wide_layer[..., features] = layer[..., : features.stop - features.start]
        return self.from_state_dict(self.state_dict() | {self.input_weight_name: wide_weight})

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """Return the probe on `device`. As in `nn.Module.to`, `dtype` applies only to floating-point tensors."""
        return self.from_state_dict(
            {
                name: tensor.to(device, dtype if tensor.is_floating_point() else None)
                for name, tensor in self.state_dict().items()
            }
        )
