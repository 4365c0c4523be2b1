"""Adaptation of a base model to the vocabulary size and the model class with which an adapter was trained."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from probing.models.wrapper import ModelWrapper, build_meta_model, get_text_config
from probing.runtime.errors import ProbingError


def get_embedding_names(model: PreTrainedModel) -> list[str]:
    """Return the attribute name of the input embedding, followed by that of the LM head if `model` has one."""
    modules = ModelWrapper(model).backbone.get_input_embeddings(), model.get_output_embeddings()
    return [_get_module_path(model, module).rpartition(".")[2] for module in modules if module is not None]


def infer_vocabulary_size(
    model: PreTrainedModel, weights: Mapping[str, Tensor], trainable_token_indices: object
) -> int | None:
    """Return the number of embedding rows with which an adapter was trained, or None if it equals that of `model`.

    The tokenizer's length does not determine it, because embeddings are often padded to a multiple of 64.

    Args:
        model: The base model, which may be on the meta device.
        weights: The adapter's saved tensors.
        trainable_token_indices: That entry of the adapter's config: a list, lists by module name, or None.

    Raises:
        ProbingError: If the adapter adds tokens, but does not contain their input embeddings.
    """
    base_size = len(ModelWrapper(model).backbone.get_input_embeddings().weight)
    names = get_embedding_names(model)
    pattern = re.compile(rf"\.({'|'.join(names)})(\.token_adapter)?(\.base_layer)?\.weight$")
    saved_sizes = {match[1]: len(weight) for key, weight in weights.items() if (match := pattern.search(key))}
    if names[0] in saved_sizes:
        return None if saved_sizes[names[0]] == base_size else saved_sizes[names[0]]
    indices = trainable_token_indices
    if isinstance(indices, Mapping):
        indices = [index for path, values in indices.items() if path.endswith(names[0]) for index in values]
    trained_ids = set(indices) if isinstance(indices, list) else set()
    size = max(max(saved_sizes.values(), default=base_size), max(trained_ids, default=0) + 1)
    if missing_ids := set(range(base_size, size)) - trained_ids:
        raise ProbingError(
            f"model.adapter extends the vocabulary from {base_size} to {size} tokens, but has no input embedding for "
            f"token ID {min(missing_ids)}. Save the adapter with save_embedding_layers=True."
        )
    return None if size == base_size else size


@torch.no_grad()
def resize_vocabulary(model: PreTrainedModel, vocabulary_size: int) -> None:
    """Resize the input embedding and the LM head. New rows are zero, so that the weight hash is deterministic."""
    base_size = len(model.get_input_embeddings().weight)
    model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    for module in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for parameter in module.parameters():
            parameter[base_size:] = 0


@contextmanager
def select_adapter_target(model: PreTrainedModel, keys: Collection[str]) -> Iterator[PreTrainedModel]:
    """Yield the model into which to inject an adapter whose tensors are named `keys`.

    That is `model`, unless the adapter was trained on the text-only class of a multimodal checkpoint. It is then an
    instance of that class that shares its modules with `model`, so that `target_modules` matches the names that it
    matched in training, and does not match the vision tower.
    """
    text_config, backbone = get_text_config(model.config), ModelWrapper(model).backbone
    root_names = {re.sub(r"^base_model\.(model\.)*", "", key).partition(".")[0] for key in keys}
    is_text_only = not root_names.isdisjoint(dict(backbone.named_children()))
    if text_config is model.config or backbone is model.base_model or not is_text_only:
        yield model
    elif type(text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING or model.get_output_embeddings() is None:
        yield backbone
    else:
        text_model = build_meta_model(AutoModelForCausalLM, text_config)
        text_model.set_submodule(_get_module_path(text_model, ModelWrapper(text_model).backbone), backbone)
        text_model.set_output_embeddings(model.get_output_embeddings())
        for name in ("is_loaded_in_4bit", "is_loaded_in_8bit", "hf_quantizer"):  # PEFT selects layer types by these.
            if hasattr(model, name):
                setattr(text_model, name, getattr(model, name))
        yield text_model
        model.set_output_embeddings(text_model.get_output_embeddings())  # PEFT may have wrapped it.


def _get_module_path(model: nn.Module, module: nn.Module) -> str:
    return next(path for path, candidate in model.named_modules() if candidate is module)
