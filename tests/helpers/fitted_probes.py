"""Probes fitted on a tiny model that is already loaded."""

import numpy as np

import probing
from tests.helpers import tiny_models

EXAMPLES, TOKENIZER = tiny_models.GEOGRAPHY[:60], tiny_models.build_tokenizer()
SPLIT = np.array(["train"] * 40 + ["test"] * 20)


def fit_tiny_probes(model, labels=EXAMPLES.label, **options):
    """Fit probes for `model` on 60 examples with a fixed split, and return the `Result`."""
    return probing.probe(model, EXAMPLES.text, labels, split=SPLIT, tokenizer=TOKENIZER, C=1, resamples=100, **options)


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())
