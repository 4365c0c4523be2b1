"""The activation extractor: its in-memory store, the work that it shares, and its site and pooling registries."""

import numpy as np
import pandas as pd
import pytest
import torch

import probing
from probing.config.presets import build_config_from_options
from probing.data.examples import Examples
from probing.data.parsing.cells import build_origin_index
from probing.extraction import extractor as extractor_module
from probing.extraction.execution.attention import TiledAttention
from probing.extraction.extractor import ActivationExtractor
from probing.extraction.storage.in_memory import InMemoryStore
from probing.models.loading.loader import ModelLoader
from probing.models.sites import SITES
from probing.models.wrapper import ModelWrapper
from probing.tokenization.positions import POOLING_METHODS
from probing.tokenization.spec import ExtractionSpec
from tests.helpers.tiny_models import (
    GEOGRAPHY,
    TEXTS,
    build_model,
    build_tokenizer,
    compute_reference_activations,
    compute_relative_error,
)

TOKEN_IDS = build_tokenizer()(TEXTS).input_ids


@pytest.mark.parametrize("layers", [[0, 3], [3, 0], [2, 3], [5], [0, 2, 3, 5]])
def test_in_memory_store_returns_requested_layers(layers):
    store = InMemoryStore([0, 2, 3, 5], 1, torch.tensor([0, 2, 3, 5]).view(4, 1, 1))
    assert store.read_rows(layers, torch.arange(1), torch.device("cpu")).flatten().tolist() == layers


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_spans_of_same_prompt_share_forward_pass(family, monkeypatch):
    model, tokenizer, text = build_model(family), build_tokenizer(), TEXTS[5]
    encoding = tokenizer(f"Q:\n{text}", return_offsets_mapping=True)
    token_indices = [8, 20, len(encoding.input_ids) - 1]
    spans = np.array([encoding.offset_mapping[index] for index in token_indices]) - len("Q:\n")
    examples = Examples(fields=pd.DataFrame({"text": [text] * 3}, build_origin_index("test", range(3))), spans=spans)
    config = build_config_from_options("", {"template": "Q:\n{text}", "span": "span"})
    spec = ExtractionSpec.from_config(config, examples, strip=True)
    extractor = ActivationExtractor.from_config(ModelLoader(config, model, tokenizer), spec, config)
    input_batches, run_with_hooks = [], ModelWrapper.run_with_hooks

    def record_inputs(*args, **inputs):
        input_batches.append(inputs["input_ids"])
        return run_with_hooks(*args, **inputs)

    monkeypatch.setattr(ModelWrapper, "run_with_hooks", record_inputs)
    expected = compute_reference_activations(model, [encoding.input_ids], pool=lambda states: states[token_indices])
    assert compute_relative_error(extractor.extract_activations(examples).to_tensor(), expected[:, 0]) < 1e-4
    assert input_batches[-1].shape[0] == 1
    assert input_batches[-1][0, : token_indices[-1] + 1].tolist() == encoding.input_ids


def test_probe_tokenizes_examples_once(llama, monkeypatch):
    calls, tokenize_prompts = [], extractor_module.tokenize_prompts
    monkeypatch.setattr(extractor_module, "tokenize_prompts", lambda *args: calls.append(1) or tokenize_prompts(*args))
    probing.probe(llama, GEOGRAPHY.text[:60], GEOGRAPHY.label[:60])
    assert len(calls) == 1


def test_every_layer_of_tree_uses_tiled_attention(monkeypatch):
    """If `FastKernels` did not recognize the mask, the activations would be correct but slow to compute."""
    attention_calls, compute_attention = [], TiledAttention.__call__

    def record_call(attention, *args, **kwargs):
        attention_calls.append(attention)
        return compute_attention(attention, *args, **kwargs)

    monkeypatch.setattr(TiledAttention, "__call__", record_call)
    texts = ["Decide whether this is true. " + text for text in GEOGRAPHY.text[:30]]
    probing.extract(build_model(), texts, tokenizer=build_tokenizer())
    last_attention = attention_calls[-1]
    assert attention_calls.count(last_attention) == 3
    assert last_attention.tile_mask.numel() < last_attention.full_mask.numel() / 2


def test_new_site_needs_only_registry_entry(llama, monkeypatch):
    monkeypatch.setitem(SITES, "attention_input", (("input_layernorm",), False))
    activations = probing.extract(llama, TEXTS, site="attention_input", precision="fp32")
    expected = compute_reference_activations(build_model(), TOKEN_IDS, "input_layernorm")
    assert compute_relative_error(activations, expected) < 1e-4


def test_new_pooling_method_needs_only_registry_entry(llama, monkeypatch):
    monkeypatch.setitem(POOLING_METHODS, "even", lambda token_indices: token_indices[::2])
    activations = probing.extract(llama, TEXTS, position="even", precision="fp32")
    expected = compute_reference_activations(build_model(), TOKEN_IDS, pool=lambda states: states[::2].mean(0))
    assert compute_relative_error(activations, expected) < 1e-4
