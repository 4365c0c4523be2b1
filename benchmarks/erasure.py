"""The erasure curve's forward passes against batched forward hooks, with the same erasers and matrix kernel."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import transformers
from more_itertools import constrained_batches, map_reduce
from torch import Tensor
from torch.nn import functional

from benchmarks.timing import SMOLLM, build_preset_config, load_preset, print_header, print_row, time_interleaved
from probing.data.preparation import prepare_data
from probing.extraction.execution.kernels import FastKernels
from probing.interventions.edits import make_erasure
from probing.interventions.erasure.forward import EditedPass, ScoredPrompt
from probing.interventions.erasure.module import ErasureModule
from probing.interventions.erasure.plan import plan_erasure
from probing.models.loading.loader import ModelLoader
from probing.pipeline.extraction import create_extractor
from probing.probes.leace import fit_erasers
from probing.runtime.trainer import create_trainer

_BERT = "google-bert/bert-base-uncased"
_BASELINE_TOKEN_BUDGET = 1024
_TOLERANCE = 1e-3  # In nats per token.


def run_batched_hooks(model: Any, blocks: Any, head: Any, passes: Sequence[EditedPass]) -> Tensor:
    """Return each pass's loss increase, from batches of equal length that run through all blocks.

    No row is padded, each prompt runs unedited only once, and the LM head computes only the scored tokens.
    """

    def edit_rows(rows: list[tuple[int, EditedPass]], module: Any, inputs: Any, output: Tensor) -> None:
        for row, (prompt, _, edit) in rows:
            if edit:
                output[row, list(prompt.edited_tokens)] = edit(output[row, list(prompt.edited_tokens)])

    prompts = {id(edited.prompt): edited.prompt for edited in passes}
    all_passes = [*(EditedPass(prompt, 0, None) for prompt in prompts.values()), *passes]
    losses, references = {}, {}
    for length, group in map_reduce(all_passes, lambda edited: len(edited.prompt.ids)).items():
        for batch in constrained_batches(group, max(1, _BASELINE_TOKEN_BUDGET // length), get_len=lambda _: 1):
            with ExitStack() as hooks:
                for layer, rows in map_reduce(enumerate(batch), lambda pair: pair[1].layer).items():
                    hooks.enter_context(blocks[layer].register_forward_hook(partial(edit_rows, rows)))
                input_ids = torch.tensor([list(edited.prompt.ids) for edited in batch], device=model.device)
                hidden_states = model.base_model(input_ids, use_cache=False).last_hidden_state
            scored_states = [states[list(edited.prompt.scored_tokens)] for edited, states in zip(batch, hidden_states)]
            batch_logits = head(torch.cat(scored_states)).split(list(map(len, scored_states)))
            for edited, logits in zip(batch, batch_logits):
                losses[id(edited)] = _compute_loss(edited.prompt, logits, references)
    base_losses = {key: losses[id(edited)] for key, edited in zip(prompts, all_passes)}
    return torch.stack([losses[id(edited)] - base_losses[id(edited.prompt)] for edited in passes]).cpu()


def _compute_loss(prompt: ScoredPrompt, logits: Tensor, references: dict[int, Tensor]) -> Tensor:
    """Return the summed loss. The first call for a prompt stores its reference for the KL divergence."""
    if prompt.target_ids is not None:
        return functional.cross_entropy(logits, torch.tensor(prompt.target_ids, device=logits.device), reduction="sum")
    log_probabilities = logits.log_softmax(1)
    reference = references.setdefault(id(prompt), log_probabilities)
    return functional.kl_div(log_probabilities, reference, reduction="sum", log_target=True)


def run_probing(loader: ModelLoader, passes: Sequence[EditedPass]) -> Tensor:
    """Return the loss increases of `ErasureModule`, which first runs its equivalence checks."""
    module = ErasureModule(loader, passes, None)
    with create_trainer(loader.device) as trainer:
        trainer.predict(module, return_predictions=False)
    return module.outputs[:, 1]


def build_passes(model: Any, dataset_name: str, row_count: int) -> tuple[ModelLoader, list[EditedPass]]:
    """Return the passes of an erasure curve on `row_count` test rows: the concept and a control at every layer."""
    config = build_preset_config(max(3 * row_count, 600), dataset=dataset_name)
    config.erasure_rows = row_count
    loader = ModelLoader(config, model, transformers.AutoTokenizer.from_pretrained(model.name_or_path))
    data = prepare_data(load_preset(dataset_name, config.dataset.limit)[0], config)
    extractor = create_extractor(data, config, loader)
    plan = plan_erasure(extractor, data, config)
    train_rows = data.rows.select_rows(plan.train_indices[0])
    concept = functional.one_hot(torch.tensor(train_rows.targets))
    shuffled = concept[torch.randperm(len(concept), generator=torch.Generator().manual_seed(0))]
    activations = extractor.extract_activations(train_rows).to_tensor()
    erasers = fit_erasers(activations, [concept, shuffled], torch.arange(len(concept)))
    edits = [(layer, make_erasure(eraser, layer)) for layer in extractor.layers for eraser in erasers]
    return loader, [EditedPass(prompt, layer, edit) for prompt in plan.prompts for layer, edit in edits]


def compare_erasure(model: Any, dataset_name: str, row_count: int, repeat_count: int) -> None:
    """Time both implementations, check that their losses agree, and print a table row."""
    loader, passes = build_passes(model, dataset_name, row_count)
    blocks, head = (model.bert.encoder.layer, model.cls) if loader.is_encoder else (model.model.layers, model.lm_head)

    def run_baseline() -> Tensor:
        with torch.inference_mode(), FastKernels(None):
            return run_batched_hooks(model, blocks, head, passes)

    (probing_seconds, actual), (hook_seconds, expected) = time_interleaved(
        repeat_count, partial(run_probing, loader, passes), run_baseline
    )
    token_counts = torch.tensor([len(edited.prompt.scored_tokens) for edited in passes])
    error = ((actual - expected).abs() / token_counts).max()
    if not error < _TOLERANCE:
        raise SystemExit(f"The baseline's losses differ from probing's by {error:.1e} (tolerance={_TOLERANCE}).")
    speedup = hook_seconds / probing_seconds
    print_row(model.name_or_path, dataset_name, row_count, len(passes), hook_seconds, probing_seconds, speedup)


def run_benchmark(repeat_count: int) -> None:
    columns = "Model", "Dataset", "Test rows", "Edited passes", "Batched hooks (s)", "probing (s)", "Speedup"
    print_header("Forward passes of the erasure curve", *columns)
    masked_lm = transformers.AutoModelForMaskedLM.from_pretrained(_BERT, dtype=torch.float32)
    compare_erasure(masked_lm, "ewt", 600, repeat_count)
    decoder = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    compare_erasure(decoder, "ewt", 200, repeat_count)
    compare_erasure(decoder, "geography", 20, repeat_count)
