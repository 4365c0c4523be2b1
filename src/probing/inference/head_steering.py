"""Steering of the best attention heads, after Li et al., "Inference-Time Intervention" (2023)."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Integral

import torch
from torch import Tensor

from probing.inference.outputs import resolve_probe_layer
from probing.inference.runner import ProbeRunner
from probing.inference.steering import recreate_runner
from probing.interventions.edits import make_addition
from probing.models.sites import find_hook_points
from probing.models.wrapper import force_eager_mode
from probing.runs.record import Run
from probing.runtime.arithmetic import use_full_precision
from probing.runtime.errors import ProbingError


def get_head_directions(run: Run, head_count: int, layer: int | None, kind: str, label: object) -> dict[int, Tensor]:
    """Return the mean differences toward `label` of the `head_count` best heads in `layer`, or in all layers.

    The ranking, the directions and their norms all come from the training rows.

    Returns:
        For each layer that has a selected head, a vector [features] that is zero in all other heads.
    """
    heads = run.heads
    if heads is None:
        raise ProbingError(
            f'head_count={head_count!r} requires site="attention_heads", but this run has site="{run.spec.site}".'
        )
    if kind != "mean_difference":
        raise ProbingError(
            f'head_count={head_count!r} requires kind="mean_difference", got kind={kind!r}. A run stores the probe '
            "weights of only one head per layer."
        )
    ranking = heads.rank_heads(None if layer is None else resolve_probe_layer(run, layer))
    if isinstance(head_count, bool) or not isinstance(head_count, Integral) or not 1 <= head_count <= len(ranking):
        raise ProbingError(f"head_count={head_count!r} must be an integer from 1 to {len(ranking)}.")
    directions: dict[int, Tensor] = {}
    for index in ranking[:head_count]:
        head_layer, features = heads.layer[index], heads.get_feature_slice(index)
        layer_direction = run.probes.get_direction(head_layer, kind, label)
        directions.setdefault(head_layer, torch.zeros_like(layer_direction))[features] = layer_direction[features]
    return dict(sorted(directions.items()))


@contextmanager
def apply_additions(runner: ProbeRunner, vectors: Mapping[int, Tensor]) -> Iterator[None]:
    """Add each layer's entry of `vectors` to every token at the run's site, in all forward passes of the context."""
    runner = recreate_runner(runner)
    with use_full_precision():
        runner.check_model(None, max(vectors))
        hook_points = find_hook_points(runner.wrapper, runner.run.spec.site, list(vectors))
    with force_eager_mode(), ExitStack() as hooks:
        for hook_point, vector in zip(hook_points, vectors.values()):
            edit = make_addition(vector)
            hooks.enter_context(runner.wrapper.register_editor(hook_point, edit, before_other_hooks=True))
        yield
