"""Resolution of a `site` to a hook point in each layer.

The sites `attention_output` and `mlp_output` are the sublayers' updates to the residual stream: a block's input plus
both updates equals its output. This identity is verified on a few dummy tokens. In most models, the update is the
sublayer's output. If a norm or a scale factor is applied before the addition (Gemma 2, Granite) or after it (BERT),
the update is computed as the difference between two states of the residual stream.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise

import torch
from torch import Tensor, nn

from probing.models.hooks import HookPoint
from probing.models.projection_checks import verify_projections
from probing.models.projections import PROJECTION_SITES, find_projections, find_site_layout
from probing.models.wrapper import ModelWrapper, unwrap_compiled
from probing.runtime.errors import ProbingError

_MLP_NAMES = ("mlp", "feed_forward", "ffn", "block_sparse_moe", "layer.1.DenseReluDense")
_ATTENTION_NAMES = (
    "self_attn",
    "attn",
    "self_attention",
    "attention.output.dense",
    "attention",
    "layer.0.SelfAttention",
)
# Maps each valid value of `site=` to the candidate names of its submodule within a block, and to
# whether the submodule's input is extracted instead of its output.
SITES: dict[str, tuple[tuple[str, ...], bool]] = {
    "block_output": (("",), False),
    "mlp_input": ((*_MLP_NAMES, "intermediate", "fc1"), True),
    "mlp_output": ((*_MLP_NAMES, "output.dense", "fc2"), False),
    "attention_output": (_ATTENTION_NAMES, False),
    **dict.fromkeys(PROJECTION_SITES, ((), True)),  # `find_projections` locates these.
}
_UPDATE_SITES = ("attention_output", "mlp_output")
_TRACE_TOKEN_COUNT = 4


def find_hook_points(wrapper: ModelWrapper, site: str, layers: Sequence[int]) -> list[HookPoint]:
    """Return the hook point of `site` in each of `layers`, or raise `ProbingError` if a layer has none."""
    if site in PROJECTION_SITES:
        return _find_projection_hook_points(wrapper, site, layers)
    blocks = wrapper.blocks[: max(layers) + 1]
    if site in _UPDATE_SITES:
        points_by_layer = _find_update_hook_points(wrapper, site, len(blocks))
    else:
        points_by_layer = [find_site(block, site) for block in blocks]
    hook_points = []
    for layer in layers:
        hook_point = points_by_layer[layer]
        if hook_point is None:
            raise ProbingError(
                f"Layer {layer} of {type(wrapper.model).__name__} has no site={site}. Use site=block_output."
            )
        hook_points.append(hook_point)
    return hook_points


def find_stackable_hook_points(
    wrapper: ModelWrapper, sites: Sequence[str], layers: Sequence[int]
) -> tuple[list[HookPoint], Sequence[int | None]]:
    """Return the hook points of each of `sites` in each of `layers`, padded to one feature count.

    Returns:
        The hook points, ordered by site, and each site's feature count without that padding, or None if it has none.
    """
    points_by_site = [find_hook_points(wrapper, site, layers) for site in sites]
    if len(sites) == 1 or PROJECTION_SITES.keys().isdisjoint(sites):
        return list(chain(*points_by_site)), [None] * len(sites)
    input_ids = wrapper.make_dummy_input_ids(_TRACE_TOKEN_COUNT)[None].to(wrapper.device)
    with wrapper.use_eval_mode():
        feature_counts = [
            wrapper.run_with_hooks(points[:1], lambda hidden_states: hidden_states[:1], input_ids=input_ids).shape[2]
            for points in points_by_site
        ]
    padded_points = [
        point.add_padding(max(feature_counts) - feature_count)
        for points, feature_count in zip(points_by_site, feature_counts)
        for point in points
    ]
    return padded_points, feature_counts


def find_site(block: nn.Module, site: str) -> HookPoint | None:
    """Return the hook point of the submodule of `block` that `site` names, or None if there is none."""
    candidate_names, reads_input = SITES[site]
    submodules = dict(unwrap_compiled(block).named_modules())
    submodules[""] = block
    module = next((submodules[name] for name in candidate_names if name in submodules), None)
    if module is None:
        return None
    if module is not block and not reads_input and "residual" in inspect.signature(module.forward).parameters:
        # BLOOM adds the residual inside the sublayer, so the update is the output of the sublayer's last projection.
        module = [child for child in module.children() if hasattr(child, "weight")][-1]
    return HookPoint(module, reads_input)


def _find_projection_hook_points(wrapper: ModelWrapper, site: str, layers: Sequence[int]) -> list[HookPoint]:
    layout, projections = find_site_layout(wrapper, site), find_projections(wrapper, site)
    layout.check_layers(list(layers))
    verify_projections(wrapper, site, {layer: projections[layer] for layer in layers})
    return [
        HookPoint(module, reads_input=True, padding=layout.feature_count - shape.feature_count)
        for module, _, shape in map(projections.__getitem__, layers)
    ]


def _find_update_hook_points(wrapper: ModelWrapper, site: str, layer_count: int) -> list[HookPoint | None]:
    with wrapper.use_eval_mode():
        traces = _trace_blocks(wrapper, layer_count)
    if not wrapper.has_user_code() and not all(trace.is_chained_to(previous) for previous, trace in pairwise(traces)):
        return [None] * layer_count  # the model has no single residual stream
    outputs = [find_site(trace.block, site) for trace in traces]
    if all(output is None or trace.is_output_added_unchanged(site) for trace, output in zip(traces, outputs)):
        return outputs
    return [None if output is None else trace.find_residual_difference(site) for trace, output in zip(traces, outputs)]


def _list_norms(block: nn.Module) -> list[nn.Module]:
    return [module for module in block.modules() if "Norm" in type(module).__name__]


@dataclass(frozen=True)
class _BlockTrace:
    """The recorded inputs and outputs of a block and its submodules for a few dummy tokens."""

    block: nn.Module
    hidden_states: dict[HookPoint, Tensor]  # each is [tokens, features]
    epsilon: float  # the machine epsilon of the model's dtype

    @property
    def block_input(self) -> HookPoint:
        return HookPoint(self.block, reads_input=True)

    @property
    def block_output(self) -> HookPoint:
        return HookPoint(self.block)

    def is_chained_to(self, previous: "_BlockTrace") -> bool:
        """Return whether this block's input equals the output of the block `previous`."""
        return self._is_sum(previous.block_output, [self.block_input])

    def is_output_added_unchanged(self, site: str) -> bool:
        """Return whether the output of the sublayer at `site` equals its update to the residual stream."""
        sublayer_outputs = [find_site(self.block, update_site) for update_site in _UPDATE_SITES]
        if self._is_sum(self.block_output, [self.block_input, *sublayer_outputs]):
            return True
        difference = self.find_residual_difference(site)  # a hybrid model's block may have no attention
        return difference is not None and self._is_sum(
            difference._replace(subtrahend=None), [find_site(self.block, site), difference.subtrahend]
        )

    def find_residual_difference(self, site: str) -> HookPoint | None:
        """Return a hook point for the change in the residual stream across the sublayer at `site`, if there is one."""
        residual = self._find_residual_before_mlp()
        if residual is None:
            return None
        if site == "attention_output":
            return residual._replace(subtrahend=self.block_input)
        return HookPoint(self.block, subtrahend=residual)

    def _find_residual_before_mlp(self) -> HookPoint | None:
        """Return the hook point of the residual stream between the attention and the MLP.

        The result is None if the two sublayers run in parallel, or if no recorded hidden state is identifiable as the
        residual stream.
        """
        mlp_input = find_site(self.block, "mlp_input")
        if mlp_input is None or mlp_input not in self.hidden_states or self.block_input not in self.hidden_states:
            return None
        if self._find_source_norm(self.block_output):  # a post-norm block normalizes the residual stream itself
            return mlp_input
        norm = self._find_source_norm(mlp_input)
        if norm is not None:
            residual = HookPoint(norm, reads_input=True)
            return None if torch.equal(self.hidden_states[residual], self.hidden_states[self.block_input]) else residual
        updates = [find_site(self.block, "attention_output"), *map(HookPoint, _list_norms(self.block))]
        return mlp_input if any(self._is_sum(mlp_input, (self.block_input, update)) for update in updates) else None

    def _find_source_norm(self, hook_point: HookPoint) -> nn.Module | None:
        """Return the norm whose output equals the hidden states at `hook_point`, if there is one."""
        for norm in _list_norms(self.block):
            output = self.hidden_states.get(HookPoint(norm))
            has_input = HookPoint(norm, reads_input=True) in self.hidden_states
            if output is not None and has_input and torch.equal(output, self.hidden_states[hook_point]):
                return norm
        return None

    def _is_sum(self, total: HookPoint, terms: Sequence[HookPoint | None]) -> bool:
        """Return whether all `terms` were recorded, and their hidden states sum to those at `total` up to rounding."""
        values = [self.hidden_states[term] for term in terms if term in self.hidden_states]
        if len(values) < len(terms):
            return False
        errors = (self.hidden_states[total] - sum(values)).norm(dim=-1)
        return bool((errors <= 1.5 * self.epsilon * sum(value.norm(dim=-1) for value in values)).all())


def _trace_blocks(wrapper: ModelWrapper, layer_count: int) -> list[_BlockTrace]:
    """Run dummy tokens through the first `layer_count` blocks, and record their hidden states."""
    recorded_states: dict[HookPoint, Tensor] = {}
    blocks = wrapper.blocks[:layer_count]

    def record_states(hook_point: HookPoint, hidden_states: Tensor) -> None:
        with suppress(ProbingError):  # a per-head norm does not have one hidden state per token
            flat_states = wrapper.flatten_tokens(hidden_states, 1, _TRACE_TOKEN_COUNT)
            if flat_states.shape[1] == wrapper.hidden_size:
                recorded_states.setdefault(hook_point, flat_states.to("cpu", torch.float64, copy=True))

    with ExitStack() as hooks:
        for block in blocks:
            modules = (block, *_list_norms(block))
            module_points = [HookPoint(module, reads_input) for module in modules for reads_input in (True, False)]
            site_points = [find_site(block, site) for site in ("mlp_input", *_UPDATE_SITES)]
            for hook_point in filter(None, [*module_points, *site_points]):
                callback = partial(record_states, hook_point)
                hooks.enter_context(hook_point.register_reader(callback, before_other_hooks=hook_point.module is block))
        input_ids = wrapper.make_dummy_input_ids(_TRACE_TOKEN_COUNT)[None].to(wrapper.device)
        wrapper.run_with_hooks([HookPoint(blocks[-1])], lambda hidden_states: hidden_states[:1], input_ids=input_ids)
    return [_BlockTrace(block, recorded_states, torch.finfo(wrapper.backbone.dtype).eps) for block in blocks]
