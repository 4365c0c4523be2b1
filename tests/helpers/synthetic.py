"""Synthetic activations with a known class separation, and runs that are fitted on them."""

from dataclasses import replace

import numpy as np
import torch

import probing


def make_planted_activations(row_count=300, shifts=(0, 0, 1.5, 1.5), feature_count=12, class_count=2, seed=0):
    """Return Gaussian activations [layers, rows, features] with one layer per entry of `shifts`, and their labels.

    Each class mean is at distance `shift` from the origin. With two classes, the Bayes accuracy is Phi(shift).
    """
    rng = np.random.default_rng(seed)
    labels = rng.permutation(row_count) % class_count
    activations = rng.normal(size=(len(shifts), row_count, feature_count))
    means = np.eye(feature_count)[labels] if class_count > 2 else np.outer(2 * labels - 1, np.eye(feature_count)[0])
    return torch.tensor(activations + np.multiply.outer(shifts, means)).float(), labels


def fit_synthetic_run(model="m", family="f", parameter_count=1, shifts=(0, 0, 1.2, 1.2), **options):
    """Fit probes on planted activations, and return the run record with the specified model metadata."""
    run = probing.fit_probes(
        *make_planted_activations(shifts=shifts), **{"model.id": model, "dataset.name": "d"} | options
    )._run
    return replace(run, model=replace(run.model, family=family, parameters=parameter_count, precision="fp32"))
