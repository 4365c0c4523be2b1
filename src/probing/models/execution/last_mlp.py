"""Restriction of the last extracted block's MLP to the extracted tokens.

No attention follows that MLP, so its outputs for all other tokens are unused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from probing.models.sites import find_site
from probing.models.wrapper import ModelWrapper
from probing.runtime.devices import move_to_device


def find_dense_mlp(wrapper: ModelWrapper, layer: int) -> nn.Module | None:
    """Return the MLP of block `layer` if it is a single dense module that no other block shares, and otherwise None.

    A mixture of experts is excluded, because an expert capacity limit makes a token's output depend on other tokens.
    """
    input_point, output_point = (find_site(wrapper.blocks[layer], site) for site in ("mlp_input", "mlp_output"))
    if input_point is None or output_point is None or input_point.module is not output_point.module:
        return None
    mlp = output_point.module
    is_dense = all(not list(child.children()) for child in mlp.children())
    is_dense &= all(weight.ndim <= 2 for weight in mlp.parameters())
    use_count = sum(module is mlp for block in wrapper.blocks for module in block.modules())
    return mlp if is_dense and use_count == 1 else None


@contextmanager
def restrict_mlp_tokens(
    mlp: nn.Module | None, token_indices: list[list[int]], input_shape: tuple[int, int], device: torch.device
) -> Iterator[None]:
    """Make `mlp` compute only the extracted tokens, and output zeros for all others.

    This has no effect if `mlp` is None or more than half of the tokens are extracted.

    Args:
        mlp: The module to restrict.
        token_indices: For each row, the indices of its extracted tokens in the flattened input.
        input_shape: The shape `[batch, tokens]` of the input IDs.
        device: The device of the input IDs.
    """
    unique_indices = sorted({index for row_indices in token_indices for index in row_indices})
    token_count = input_shape[0] * input_shape[1]
    if mlp is None or 2 * len(unique_indices) > token_count:
        yield
        return
    indices, is_restricted = move_to_device(torch.tensor(unique_indices), device), False

    def select_tokens(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal is_restricted
        is_restricted = len(args) == 1 and not kwargs and args[0].shape[:-1] == input_shape
        if is_restricted:
            return (args[0].flatten(0, 1).index_select(0, indices.to(args[0].device))[None],), kwargs
        return None

    def restore_shape(_: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        if not is_restricted:
            return output
        full_output = output.new_zeros(token_count, output.shape[-1])
        return full_output.index_copy_(0, indices.to(output.device), output[0]).unflatten(0, input_shape)

    with (
        mlp.register_forward_pre_hook(select_tokens, with_kwargs=True),
        mlp.register_forward_hook(restore_shape, prepend=True),
    ):
        yield
