"""The output projections of the attention and the MLP, whose inputs are the sites `attention_heads` and `mlp_hidden`.

`find_projections` uses only the module tree, so it works on the meta device, before any weights are loaded.
`projection_checks.py` verifies its result on the loaded model.
"""

# Loading a finished run needs `ProjectionShape`, but not `transformers`.
__lazy_modules__ = ["probing.models.wrapper"]

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor, nn

from probing.models.wrapper import ModelWrapper, unwrap_compiled
from probing.runtime.errors import ProbingError

HEAD_SITE, NEURON_SITE = "attention_heads", "mlp_hidden"
# For each site, the phrase that completes "The layer has ..." if the layer lacks the site.
PROJECTION_SITES = {
    HEAD_SITE: "no softmax attention",
    NEURON_SITE: "no dense MLP (in a mixture of experts, each token activates the neurons of different experts)",
}

_ATTENTION_CLASS = re.compile("Attention|Attn|MLA")
_LINEAR_ATTENTION_CLASS = re.compile("Lightning|Delta|Rwkv")  # In addition to the config's `layer_types`.
_ATTENTION_PROJECTION_NAMES = (
    "o_proj",
    "out_proj",
    "c_proj",
    "dense",
    "output.dense",
    "o",
    "Wo",
    "out_lin",
    "o_proj.linear",
)
_HEAD_SIZE_NAMES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_MLP_PROJECTION_PATH = re.compile(
    r"(.*\.)?(mlp|shared_mlp|mlp_block|mixer|feed_forward|ffn|DenseReluDense)"
    r"\.(down_proj|c_proj|dense_4h_to_h|fc2|fc_out|w2|wo|Wo|lin2|output_linear|proj_down|output\.dense|2)"
    r"|fc2|output\.dense|ff\.layer_2"
)


class ProjectionShape(NamedTuple):
    """The layout of a projection's input, in which head `h` has the features from `h * head_size` on."""

    head_count: int  # The number of query heads. It is 1 for an MLP.
    head_size: int

    @property
    def feature_count(self) -> int:
        return self.head_count * self.head_size

    def view_heads(self, activations: Tensor) -> Tensor:
        """Return a view [heads, rows, head size] of `activations` [rows, features], which may have padding."""
        return activations[:, : self.feature_count].unflatten(1, self).transpose(0, 1)

    def get_head_slice(self, head: int) -> slice:
        """Return the features of `head`."""
        return slice(head * self.head_size, (head + 1) * self.head_size)


class Projection(NamedTuple):
    """An output projection, and the module that contains it."""

    module: nn.Module
    parent: nn.Module
    shape: ProjectionShape


@dataclass(frozen=True)
class SiteLayout:
    """The shape of a projection site in each layer that has it."""

    site: str
    shapes: dict[int, ProjectionShape]

    @property
    def feature_count(self) -> int:
        """The size of the widest layer. The activations of the other layers are padded with zeros to this size."""
        return max(shape.feature_count for shape in self.shapes.values())

    def check_layers(self, layers: list[int]) -> None:
        """Raise `ProbingError` if any of `layers` lacks the site."""
        if missing_layers := [layer for layer in layers if layer not in self.shapes]:
            raise ProbingError(
                f"site={self.site} does not exist in layer {missing_layers[0]}, which has "
                f"{PROJECTION_SITES[self.site]}. Omit `layers`, or select from {list(self.shapes)}."
            )


def find_site_layout(wrapper: ModelWrapper, site: str) -> SiteLayout:
    """Return the layout of the projection site `site`, or raise `ProbingError` if no layer has it."""
    return SiteLayout(site, {layer: projection.shape for layer, projection in find_projections(wrapper, site).items()})


def find_projections(wrapper: ModelWrapper, site: str) -> dict[int, Projection]:
    """Return the projection of each layer that has `site`, or raise `ProbingError` if there is none."""
    find_projection = _find_attention_projection if site == HEAD_SITE else _find_mlp_projection
    candidates = (find_projection(wrapper, layer) for layer in range(len(wrapper.blocks)))
    projections = {layer: projection for layer, projection in enumerate(candidates) if projection}
    if not projections and site == NEURON_SITE and not _has_experts(wrapper.blocks):
        raise make_unsupported_error(wrapper, site, "its blocks have no MLP output projection of a known name")
    if not projections:
        alternative = "block_output" if site == HEAD_SITE else "mlp_output or site=block_output"
        raise ProbingError(
            f"site={site} does not exist in {type(wrapper.model).__name__}, whose layers have "
            f"{PROJECTION_SITES[site]}. Use site={alternative}."
        )
    if max(Counter(projection.module for projection in projections.values()).values()) > 1:
        raise make_unsupported_error(wrapper, site, "several layers share one output projection")
    return projections


def make_unsupported_error(wrapper: ModelWrapper, site: str, reason: str) -> ProbingError:
    """Return the error for a model that has the sublayer of `site`, but in a form that cannot be verified."""
    return ProbingError(
        f"site={site} is not supported for {type(wrapper.model).__name__}: {reason}. Use site=block_output."
    )


def get_input_size(module: nn.Module | None) -> int | None:
    """Return the input size of a linear layer, which may be quantized, adapted or a GPT-2 `Conv1D`, or else None."""
    return getattr(module, "in_features", None) or getattr(module, "nx", None)


def _find_attention_projection(wrapper: ModelWrapper, layer: int) -> Projection | None:
    """Return the projection of the block's first attention module. Cross-attention follows self-attention."""
    config, modules = wrapper.backbone.config, list(wrapper.blocks[layer].modules())
    attention_modules = [module for module in modules if _ATTENTION_CLASS.search(type(module).__name__)]
    is_linear = any(_LINEAR_ATTENTION_CLASS.search(type(module).__name__) for module in modules)
    layer_types = getattr(config, "layer_types", None)
    if not attention_modules or is_linear or (layer_types and layer_types[layer] == "linear_attention"):
        return None
    for attention in attention_modules:
        children = dict(attention.named_modules())
        for projection in map(children.get, _ATTENTION_PROJECTION_NAMES):
            if projection is not None and (input_size := get_input_size(projection)):
                sizes = (getattr(child, name, None) for child in children.values() for name in _HEAD_SIZE_NAMES)
                head_size = next(filter(None, sizes), None) or input_size // config.num_attention_heads
                return Projection(projection, attention, ProjectionShape(input_size // head_size, head_size))
    raise make_unsupported_error(wrapper, HEAD_SITE, "its attention has no linear output projection of a known name")


def _find_mlp_projection(wrapper: ModelWrapper, layer: int) -> Projection | None:
    block = unwrap_compiled(wrapper.blocks[layer])
    if _has_experts(block):
        return None
    modules = dict(block.named_modules())
    for path, module in modules.items():
        if _MLP_PROJECTION_PATH.fullmatch(path) and (input_size := get_input_size(module)):
            return Projection(module, modules[path.rpartition(".")[0]], ProjectionShape(1, input_size))
    return None


def _has_experts(module: nn.Module) -> bool:
    return any(path.rpartition(".")[2] in ("experts", "router") for path, _ in module.named_modules())
