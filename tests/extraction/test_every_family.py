"""Every causal model type of `transformers`, compared with unoptimized forward passes and with its recorded outcome."""

import json
import tomllib
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

import probing
from probing import ProbingError
from probing.extraction.execution import equivalence
from probing.extraction.execution.equivalence import detect_capabilities
from probing.extraction.execution.forward import run_tree
from probing.extraction.executor import BatchExecutor
from probing.models.hooks import HookPoint
from probing.models.projections import HEAD_SITE, PROJECTION_SITES, find_site_layout
from probing.models.sites import SITES
from probing.models.wrapper import ModelWrapper
from probing.tokenization.items import ExtractionItem
from tests.helpers import model_types, tiny_models
from tests.helpers.projections import compute_projection_error
from tests.helpers.tiny_models import compute_reference_activations, compute_relative_error

pytestmark = [pytest.mark.exhaustive, pytest.mark.filterwarnings("ignore")]

OUTCOMES_PATH = Path(__file__).with_name("model_type_outcomes.toml")
RECORDED = tomllib.loads(OUTCOMES_PATH.read_text("utf-8"))
TEXTS = ["Is it so? " + text for text in tiny_models.GEOGRAPHY.text[:24]] + ["The"]
CHECKED_ROWS = [0, 11, 22, 23, 24]


@torch.no_grad()
def detect_execution_path(model):
    capabilities = detect_capabilities(ModelWrapper(model), 256, 24)
    if capabilities.max_tree_length:
        return "tree"
    if capabilities.max_padded_length:
        return "padded_batches"
    return "unpadded_batches" if capabilities.supports_batching else "unbatched"


def extract_available_sites(model, monkeypatch):
    """Return the activations of each site that the model has. The result is empty if the model is rejected."""
    # The result is the same for all sites.
    detect_cached = cache(lambda *args, **kwargs: detect_capabilities(ModelWrapper(model), *args, **kwargs))
    monkeypatch.setattr(equivalence, "detect_capabilities", lambda _, *args, **kwargs: detect_cached(*args, **kwargs))
    tokenizer, activations = tiny_models.build_tokenizer(), {}
    for site in SITES:
        try:
            activations[site] = probing.extract(model, TEXTS, tokenizer=tokenizer, site=site, token_budget=256)
        except ProbingError as error:
            if site == "block_output":
                assert type(model).__name__ in str(error)
                return {}
    return activations


def verify_head_counts(wrapper):
    """Assert that exactly the layers with softmax attention have heads, and as many as the config states."""
    config, shapes = wrapper.backbone.config, find_site_layout(wrapper, HEAD_SITE).shapes
    layer_types = getattr(config, "layer_types", None) or ["full_attention"] * len(wrapper.blocks)
    head_counts = getattr(config, "num_attention_heads_per_layer", None) or [config.num_attention_heads] * len(
        layer_types
    )
    expected = {
        layer: head_counts[layer] if head_counts else config.num_attention_heads
        for layer, layer_type in enumerate(layer_types)
        if layer_type not in ("linear_attention", "conv", "mlp", "moe")
    }
    assert {layer: shape.head_count for layer, shape in shapes.items()} == expected


def verify_model_type(model_type, monkeypatch):
    """Assert that the activations of a small model are correct, and return its entry for the outcomes file."""
    model = model_types.build_small_model(model_type)
    if model is None:
        assert model_type not in {family_type for family_type, _ in tiny_models.FAMILIES.values()}
        return {"outcome": "not_buildable"}
    activations = extract_available_sites(model, monkeypatch)
    if not activations:
        return {"outcome": "rejected"}

    wrapper, token_ids = ModelWrapper(model), tiny_models.build_tokenizer()(TEXTS).input_ids
    expected = compute_reference_activations(model, [token_ids[row] for row in CHECKED_ROWS], blocks=wrapper.blocks)
    block = activations["block_output"]
    assert compute_relative_error(block[:, CHECKED_ROWS], expected) < 1e-4
    if {"attention_output", "mlp_output"} <= activations.keys():
        attention, mlp = activations["attention_output"], activations["mlp_output"]
        assert compute_relative_error(block[:-1] + attention[1:] + mlp[1:], block[1:]) < 1e-4
    for site in PROJECTION_SITES.keys() & activations.keys():
        checked_ids = [token_ids[row] for row in CHECKED_ROWS]
        assert compute_projection_error(model, site, activations[site][:, CHECKED_ROWS], checked_ids) < 1e-4
    if HEAD_SITE in activations:
        verify_head_counts(wrapper)

    # The model is rebuilt, because a cast would also round the modules that `transformers` keeps in float32.
    bf16_model = type(model)._from_config(model.config, dtype=torch.bfloat16).eval()
    fp32_path = detect_execution_path(model)
    bf16_path = detect_execution_path(bf16_model.bfloat16() if model_type == "xlnet" else bf16_model)
    if bf16_path == "tree":  # the larger tolerance of bf16 must not accept a tree that is incorrect in fp32
        items = [ExtractionItem(ids, [len(ids) - 1]) for ids in token_ids]
        with torch.no_grad():
            tree_activations = run_tree(wrapper, list(map(HookPoint, wrapper.blocks)), items)
        assert compute_relative_error(tree_activations[:, CHECKED_ROWS], expected) < 1e-4
    assert bf16_path != "padded_batches" or fp32_path in ("tree", "padded_batches")
    return {"outcome": fp32_path, "sites": sorted(activations)}


def format_toml_entry(model_type, entry):
    fields = ", ".join(f"{key} = {json.dumps(value)}" for key, value in entry.items())
    return f"{model_type} = {{ {fields} }}"


@pytest.mark.parametrize("model_type", model_types.MODEL_TYPES)
def test_model_type_matches_reference_and_recorded_outcome(model_type, monkeypatch):
    actual, expected = verify_model_type(model_type, monkeypatch), RECORDED["model_types"].get(model_type)
    entry = format_toml_entry(model_type, actual)
    assert expected is not None, f"{model_type} is missing from {OUTCOMES_PATH.name}. Add this line:\n{entry}"
    assert actual == expected, (
        f"The outcome of {model_type} changed (recorded with transformers {RECORDED['transformers_version']}, running "
        f"{transformers.__version__}). If that is intended, replace its line in {OUTCOMES_PATH.name} with:\n{entry}"
    )


def verify_streaming(model, monkeypatch):
    """Assert that streamed activations equal those of the resident model, and return the streaming outcome."""
    try:
        model.save_pretrained("model")
    except RuntimeError:
        return "not_saveable"
    tiny_models.build_tokenizer().save_pretrained("model")
    chunks, start_pass = [], BatchExecutor._start_pass
    monkeypatch.setattr(BatchExecutor, "_start_pass", lambda *args: chunks.append(args) or start_pass(*args))
    try:
        streamed = probing.extract("model", TEXTS, execution="streamed", token_budget=128, accelerator="cpu")
    except ProbingError:
        return "rejected"
    token_ids = transformers.AutoTokenizer.from_pretrained("model")([TEXTS[row] for row in CHECKED_ROWS]).input_ids
    expected = compute_reference_activations(model, token_ids, blocks=ModelWrapper(model).blocks)
    assert compute_relative_error(streamed[:, CHECKED_ROWS], expected) < 1e-4
    return "layer_major" if chunks else "batch_major"


@pytest.mark.parametrize("model_type", [name for name, entry in RECORDED["model_types"].items() if "sites" in entry])
def test_streamed_model_type_matches_resident_model(model_type, monkeypatch):
    outcome = verify_streaming(model_types.build_small_model(model_type), monkeypatch)
    assert outcome == RECORDED["streaming_exceptions"].get(model_type, "layer_major")


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_streamed_shared_kv_layers_match_resident_model(model_type, monkeypatch):
    model = model_types.build_small_model(model_type, num_kv_shared_layers=2)
    assert model.model.layers[-1].self_attn.is_kv_shared_layer
    assert verify_streaming(model, monkeypatch) == "layer_major"


def test_outcomes_file_matches_installed_transformers():
    removed_types = sorted(RECORDED["model_types"].keys() - set(model_types.MODEL_TYPES))
    assert not removed_types, f"transformers has no model types {removed_types}. Remove them from {OUTCOMES_PATH.name}."
    assert RECORDED["transformers_version"] == transformers.__version__, (
        f"Install the transformers version in constraints.txt. After changing that version, update the outcomes and "
        f"transformers_version in {OUTCOMES_PATH.name}."
    )


def test_probe_uses_all_residual_streams_of_multi_stream_block():
    model, examples = model_types.build_small_model("qwen4_text"), tiny_models.GEOGRAPHY[:40]
    tokenizer = tiny_models.build_tokenizer()
    result = probing.probe(model, examples.text, examples.label, tokenizer=tokenizer, C=1, resamples=100)
    assert len(result.direction()) == 4 * model.config.hidden_size
    expected = pytest.approx(result.predictions.probability.tolist(), abs=1e-3)
    assert result.predict(result.predictions.text).probability.tolist() == expected
