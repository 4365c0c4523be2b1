"""Three equivalent ways to run edited passes, each of which returns the LM head's input at the scored tokens.

`run_with_plain_hooks` works for every model. The other two start each edited pass at its own layer, from a copy of the
unedited hidden states, and are used only if `matches_plain_hooks`.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import torch
from more_itertools import map_reduce
from torch import Tensor

from probing.extraction.execution.equivalence import (
    CHECK_ROW_LENGTH,
    MIN_UNRELATED_ROWS,
    UNSUPPORTED_INPUT_ERRORS,
    are_close,
    get_rounding_tolerance,
)
from probing.extraction.execution.kernels import FastKernels
from probing.interventions.batched_patching import AdditiveIntervention, build_patched_tree, run_tree_layout
from probing.interventions.edits import HiddenStateEdit
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper, StopForward
from probing.runtime.devices import move_to_device
from probing.runtime.errors import ProbingError
from probing.runtime.memory import is_out_of_memory


class ScoredPrompt(NamedTuple):
    """A prompt with the tokens to edit and the tokens at which the loss is measured, as ascending indices."""

    ids: Sequence[int]
    edited_tokens: Sequence[int]
    scored_tokens: Sequence[int]  # None of them precedes the first edited token.
    target_ids: Sequence[int] | None  # One for each scored token. None selects the KL divergence at a single token.


class EditedPass(NamedTuple):
    """One forward pass of `prompt`, in which `edit` replaces the output of block `layer` at the edited tokens."""

    prompt: ScoredPrompt
    layer: int
    edit: HiddenStateEdit | None  # None leaves the pass unedited.

    def to_intervention(self) -> AdditiveIntervention:
        """Return the location of the first edit."""
        return AdditiveIntervention(self.prompt.ids, self.prompt.edited_tokens[0], self.layer)


PassRunner = Callable[[ModelWrapper, Sequence[EditedPass]], Tensor]  # Returns [scored tokens of all passes, features].


def run_with_plain_hooks(wrapper: ModelWrapper, passes: Sequence[EditedPass]) -> Tensor:
    """Run each pass as one row of a batch through all blocks. The prompts must have the same length."""

    def edit_rows(rows: list[int], hidden_states: Tensor) -> Tensor:
        edited = hidden_states.clone(memory_format=torch.contiguous_format)
        row_length = edited.shape[:-1].numel() // len(passes)  # Some models pad their inputs internally.
        _apply_edits(edited, [(passes[row], row * row_length) for row in rows])
        return edited

    with ExitStack() as hooks:
        for layer, rows in map_reduce(range(len(passes)), lambda row: passes[row].layer).items():
            hooks.enter_context(wrapper.register_editor(HookPoint(wrapper.blocks[layer]), partial(edit_rows, rows)))
        return _read_head_inputs(wrapper, [edited.prompt.ids for edited in passes], passes, range(len(passes)))


def run_with_growing_batch(wrapper: ModelWrapper, passes: Sequence[EditedPass]) -> Tensor:
    """Run each distinct prompt as one row, and append one row per pass to the output of that pass's block.

    The prompts must have the same length. The blocks' other arguments, such as masks, must broadcast over the batch.
    """
    prompt_rows: dict[tuple[int, ...], int] = {}
    source_rows = [prompt_rows.setdefault(tuple(edited.prompt.ids), len(prompt_rows)) for edited in passes]
    order = sorted(range(len(passes)), key=lambda index: passes[index].layer)
    rows = {index: row for row, index in enumerate(order, len(prompt_rows))}

    def append_rows(indices: list[int], hidden_states: Tensor) -> Tensor:
        sources = [*range(len(hidden_states)), *(source_rows[index] for index in indices)]
        extended = hidden_states.index_select(0, move_to_device(torch.tensor(sources), hidden_states.device))
        _apply_edits(extended, [(passes[index], rows[index] * extended.shape[1]) for index in indices])
        return extended

    with ExitStack() as hooks:
        for layer, indices in map_reduce(order, lambda index: passes[index].layer).items():
            hooks.enter_context(HookPoint(wrapper.blocks[layer]).register_editor(partial(append_rows, indices)))
        return _read_head_inputs(wrapper, list(prompt_rows), passes, [rows[index] for index in range(len(passes))])


def run_with_prefix_tree(wrapper: ModelWrapper, passes: Sequence[EditedPass]) -> Tensor:
    """Run each pass as a branch of a prefix tree, which also omits the tokens before the first edited one."""
    layout = build_patched_tree([edited.to_intervention() for edited in passes], len(wrapper.blocks))
    # A branch ends at its prompt's last token, so token `t` of a pass is the node `offset + t`.
    offsets = [node + 1 - len(edited.prompt.ids) for edited, (node,) in zip(passes, layout.tree.output_nodes)]
    passes_by_layer = map_reduce(zip(passes, offsets), lambda pair: pair[0].layer)
    output_nodes = [
        [offset + token] for edited, offset in zip(passes, offsets) for token in edited.prompt.scored_tokens
    ]

    def edit_branches(layer: int, hidden_states: Tensor) -> None:
        _apply_edits(hidden_states, passes_by_layer.get(layer, []))

    return run_tree_layout(wrapper, layout, edit_branches, output_nodes)


def _apply_edits(hidden_states: Tensor, passes_with_offsets: Sequence[tuple[EditedPass, int]]) -> None:
    """Edit `hidden_states` [..., features] in place. Token `t` of a pass has the flattened index `offset + t`."""
    flat_states = hidden_states.view(-1, hidden_states.shape[-1])
    for edit, pairs in map_reduce(passes_with_offsets, lambda pair: pair[0].edit).items():
        if edit is not None:
            tokens = [offset + token for edited, offset in pairs for token in edited.prompt.edited_tokens]
            indices = move_to_device(torch.tensor(tokens), hidden_states.device)
            flat_states.index_copy_(0, indices, edit(flat_states.index_select(0, indices)))


def _read_head_inputs(
    wrapper: ModelWrapper, prompts: Sequence[Sequence[int]], passes: Sequence[EditedPass], rows: Sequence[int]
) -> Tensor:
    """Run `prompts` up to the LM head, and return its input at the scored tokens of each pass's row."""
    head_inputs: list[Tensor] = []

    def record_input(hidden_states: Tensor) -> None:
        head_inputs.append(hidden_states.reshape(max(rows) + 1, -1, hidden_states.shape[-1]))
        raise StopForward

    input_ids = move_to_device(torch.tensor([list(ids) for ids in prompts]), wrapper.device)
    with wrapper.get_lm_head_input().register_reader(record_input), FastKernels(None), suppress(StopForward):
        wrapper.call_model(wrapper.model, input_ids=input_ids)
    if not head_inputs:
        raise ProbingError(f"erasure=true does not support {type(wrapper.model).__name__}: it never calls its LM head.")
    indices = torch.tensor([(row, token) for row, edited in zip(rows, passes) for token in edited.prompt.scored_tokens])
    return head_inputs[0][move_to_device(indices, head_inputs[0].device).unbind(1)]


def matches_plain_hooks(wrapper: ModelWrapper, run_passes: PassRunner, prompt_count: int = 1) -> bool:
    """Return whether `run_passes` equals `run_with_plain_hooks` on a batch with `prompt_count` dummy prompts."""
    length, last_layer = 2 * CHECK_ROW_LENGTH, len(wrapper.blocks) - 1
    prompts = [
        ScoredPrompt(ids, [2, 4], [4, length - 1], None)
        for ids in wrapper.make_dummy_input_ids(prompt_count * length).view(prompt_count, -1).tolist()
    ]

    def mix_features(hidden_states: Tensor) -> Tensor:
        return hidden_states + hidden_states.roll(1, -1) / 2

    # A pass that starts just before the last block fails if that block reuses the keys of an earlier one.
    late_layer = max(last_layer - 1, 0)
    passes = [
        EditedPass(prompts[index % prompt_count], layer, mix_features)
        for index, layer in enumerate([0, last_layer // 2, late_layer, last_layer])
    ]
    # These further passes ensure that the earlier blocks of a tree have whole tiles to skip.
    filler_passes = [EditedPass(prompts[-1], late_layer, None)] * MIN_UNRELATED_ROWS
    expected = run_with_plain_hooks(wrapper, passes)
    try:
        actual = run_passes(wrapper, passes + filler_passes)[: len(expected)]
    except UNSUPPORTED_INPUT_ERRORS as error:
        if is_out_of_memory(error):
            raise
        return False
    # The tolerance allows for rounding error that accumulates over all blocks.
    return are_close(actual, expected, max(1e-3, 4 * get_rounding_tolerance(wrapper)))
