"""Decision thresholds for a target false-positive rate, estimated from cross-validated logits of the training rows."""

import math

import numpy as np
import torch
from torch import Tensor

from probing.runtime.errors import ProbingError


def compute_held_out_logits(fold_logits: Tensor, final_logits: Tensor, folds: np.ndarray) -> Tensor:
    """Return each row's logit under the fold probe that held it out, rescaled to match the final probe.

    The final probe trains on more rows, so its penalty has relatively less weight and its logits have a larger std.
    Each fold's logits are therefore matched to its mean and std on the rows that both probes trained on.

    Args:
        fold_logits: [layers, folds, training rows].
        final_logits: [layers, training rows], which is also the shape of the result.
        folds: [training rows], the index of the fold that holds out each row.
    """
    held_out_logits = torch.empty_like(final_logits)
    for fold, logits in enumerate(fold_logits.double().unbind(1)):
        is_held_out = torch.as_tensor(folds == fold, device=logits.device)
        fold_std, fold_mean = torch.std_mean(logits[:, ~is_held_out], 1, keepdim=True)
        final_std, final_mean = torch.std_mean(final_logits[:, ~is_held_out], 1, keepdim=True)
        scale = (final_std / fold_std).nan_to_num(0, 0)
        held_out_logits[:, is_held_out] = (logits[:, is_held_out] - fold_mean) * scale + final_mean
    return held_out_logits


def estimate_logit_threshold(negative_logits: Tensor, false_positive_rate: float) -> float:
    """Return the logit that new negative rows are expected to exceed at `false_positive_rate`.

    `negative_logits` is [rows], and comes from probes that did not train on those rows.
    """
    if not isinstance(false_positive_rate, float | np.floating) or not 0 < false_positive_rate < 1:
        raise ProbingError(
            f"false_positive_rate={false_positive_rate!r} must be a float between 0 and 1, such as 0.01 for 1%."
        )
    required_count = math.ceil(round(1 / false_positive_rate, 6)) - 1
    if len(negative_logits) < required_count:
        raise ProbingError(
            f"false_positive_rate={false_positive_rate:g} needs {required_count:,} negative training rows, but this "
            f"run has {len(negative_logits):,}. Increase `false_positive_rate`, or train on more rows."
        )
    # A new row is equally likely to fall into each of the n + 1 intervals, which is what the Weibull quantile assumes.
    return float(np.quantile(negative_logits.double().numpy(), 1 - false_positive_rate, method="weibull"))
