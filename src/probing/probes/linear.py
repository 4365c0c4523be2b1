"""The affine probe that the logistic and mean-difference estimators return."""

from dataclasses import dataclass

import torch
from torch import Tensor

from probing.probes.probe import Probe


@dataclass(frozen=True)
class LinearProbe(Probe):
    """One affine map per layer, in the raw activation space."""

    input_weight_name = "weight"

    weight: Tensor  # [layers, outputs, features]
    bias: Tensor  # [layers, outputs], in float64 because it can be very large and nearly cancel the matrix product.

    @property
    def feature_count(self) -> int:
        return self.weight.shape[-1]

    def compute_scores(self, activations: Tensor) -> Tensor:
        return torch.stack([layer.float() @ weight.T for layer, weight in zip(activations, self.weight)])

    def to_logits(self, scores: Tensor) -> Tensor:
        return scores + self.bias[:, None]

    def get_coef(self) -> Tensor:
        return self.weight
