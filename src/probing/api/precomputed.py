"""The functions of the Python API that take precomputed activations or accuracies instead of a model."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from probing.analysis.depth import points
from probing.api import inputs
from probing.api.activations import hash_rows, hash_tensor, to_activation_tensor
from probing.api.options import build_api_config
from probing.api.result import Result
from probing.api.types import ActivationsLike, Groups, Labels, Texts
from probing.config.presets import build_config
from probing.data.loading import build_examples
from probing.data.preparation import validate_data
from probing.data.splitting.keys import find_duplicate_ids
from probing.extraction.storage.activations import resolve_layers
from probing.models.model_info import ModelInfo
from probing.pipeline.identity import compute_run_identity
from probing.pipeline.precomputed import PrecomputedActivations
from probing.pipeline.stages import run_pipeline
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.devices import select_device
from probing.runtime.errors import ProbingError
from probing.runtime.files import hash_json


@use_full_precision()
def fit_probes(
    activations: ActivationsLike,
    labels: Labels,
    groups: Groups | None = None,
    *,
    texts: Texts | None = None,
    depth: int | None = None,
    **options: object,
) -> Result:
    """Fit a linear probe to each layer of precomputed activations, and score the probes on held-out rows.

    Args:
        activations: A tensor or array `[layers, rows, features]`, or a list of one `[rows, features]` array per layer.
        labels: One class per row, or one number with `task="regression"`.
        groups: One group ID per row. No split separates rows that have the same ID or equal activations.
        texts: The text of each row. It adds the bag-of-words baseline, and gives the same split as `probe`.
        depth: The model's total number of layers. It is required with the option `layers`.
        **options: The options of `probe` that need no model, such as `task`, `metric`, `split`, `kind`, `C` and
            `seed`. If `activations` covers only a subset of the model's layers, `layers` lists their indices in
            ascending order.

    Returns:
        A `Result`, whose `predict` and `evaluate` take activations instead of texts.

    Raises:
        ProbingError: If the activations are not finite, the shapes do not match, a class is too small to split, or
            an option is invalid or requires the model.
    """
    start_time = time.perf_counter()
    config, tensor = build_api_config("", options), to_activation_tensor(activations)
    needs_model = config.needs_zero_shot_logits or config.erasure or config.baselines.untrained
    if config.transfer or needs_model or config.noise.fraction:
        raise ProbingError(
            "transfer, zero_shot, untrained, causal, erasure and noise require the model. Use probing.probe."
        )
    if config.generates_responses:
        raise ProbingError("generation requires the model. Use probing.probe_responses.")
    if config.layers and not depth:
        raise ProbingError(f"layers={config.layers} requires depth, the model's total number of layers.")
    layer_count, row_count, feature_count = depth or len(tensor), tensor.shape[1], tensor.shape[2]
    layers = resolve_layers(config.layers, layer_count)
    if config.layers and [layer % layer_count for layer in config.layers] != layers:
        # Reordering would be a guess: `extract(layers=[20, 5])` returns layer 5 first, and the caller's code may not.
        raise ProbingError(
            f"layers={config.layers} must be in ascending order without repeats. Pass layers={layers}, with the first "
            "axis of activations in that order, which is the order that probing.extract returns."
        )
    if len(layers) != len(tensor):
        raise ProbingError(
            f"activations has {len(tensor)} layers, but layers and depth select {len(layers)}. "
            "Pass the index of each of its layers in layers=."
        )

    # The activations already exist, so their texts are neither stripped nor inserted into a template.
    dataset = replace(config.dataset, template="{text}", strip=False)
    field_names, fields = ([], pd.DataFrame(index=range(row_count))) if texts is None else (["text"], texts)
    columns = inputs.parse_labelled_columns(fields, labels, groups, field_names, dataset, options)
    if len(columns.examples) != row_count:
        raise ProbingError(f"texts has {len(columns.examples):,} values, but activations has {row_count:,} rows.")
    activation_hashes = hash_rows(tensor)
    activation_ids = find_duplicate_ids(activation_hashes)
    data = validate_data(build_examples(columns, dataset, config, activation_ids if texts is None else None), config)

    # The model is unknown, so a hash of the activations identifies it.
    revision = hash_json([str(tensor.dtype), layer_count, feature_count, *map(hash_tensor, tensor)])
    model_info = ModelInfo(revision=revision, layers=layer_count, width=feature_count)
    accelerator = config.trainer.accelerator
    device = tensor.device if tensor.is_cuda and accelerator == "auto" else select_device(accelerator)
    source = PrecomputedActivations(tensor, layers, activation_ids, activation_hashes, model_info, device)
    return Result(run_pipeline(source, data, config, compute_run_identity(config, data, [revision]), start_time))


@use_full_precision()
def depth_points(
    accuracies: Sequence[float] | np.ndarray | pd.Series,
    majority: float = 0.5,
    *,
    test_rows: int = 200,
    **thresholds: float,
) -> points.DepthMetrics:
    """Compute the depth metrics of any curve of accuracy by layer.

    Args:
        accuracies: One accuracy from 0 to 1 per layer, for at least two layers.
        majority: The accuracy of always predicting the majority class.
        test_rows: The number of rows on which each accuracy was measured. A curve has a concept depth only if it is
            significantly above `majority` for this many rows.
        **thresholds: `jump` (default 1.1), `converge` (0.03) and `concept` (0.9), as in the `points` settings.

    Returns:
        The four depth metrics, as in `Result.points`. Each is None or has the attributes `layer` and `depth`.

    Raises:
        ProbingError: If `accuracies`, `test_rows` or a threshold is out of range.
    """
    config = build_config({"points": thresholds}).points
    curve = torch.tensor(np.asarray(accuracies, float))
    if curve.ndim != 1 or len(curve) < 2 or not ((curve >= 0) & (curve <= 1)).all():
        raise ProbingError("accuracies must be two or more numbers from 0 to 1, one for each layer.")
    if not test_rows >= 1:
        raise ProbingError(f"test_rows={test_rows} must be at least 1.")
    return points.estimate_depths_from_accuracies(curve, majority, test_rows, config)
