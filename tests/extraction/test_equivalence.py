"""Batching, the prefix tree and the restricted last MLP are used only where they leave the activations unchanged."""

import pytest
import torch
import transformers
from torch.nn.functional import pad

import probing
from probing.extraction import executor
from probing.extraction import module as extraction_module
from probing.extraction.execution.equivalence import detect_capabilities
from probing.models.wrapper import ModelWrapper
from tests.helpers.tiny_models import (
    GEOGRAPHY,
    build_model,
    build_tokenizer,
    compute_reference_activations,
    compute_relative_error,
)

TEXTS = ["Decide whether this statement is true or false. " + text for text in GEOGRAPHY.text[:40]]
TOKEN_IDS = build_tokenizer()(TEXTS).input_ids


@pytest.fixture
def tree_depths(monkeypatch):
    """A list that receives the length of the longest prompt in each prefix tree that extraction runs."""
    depths, prepare_tree = [], executor.prepare_tree

    def record_depth(wrapper, items, method):
        depths.append(max(len(item.ids) for item in items))
        return prepare_tree(wrapper, items, method)

    monkeypatch.setattr(executor, "prepare_tree", record_depth)
    return depths


def extract_activations(model, texts=TEXTS, **options):
    return probing.extract(model, texts, tokenizer=build_tokenizer(), **options)


@pytest.mark.parametrize("token_budget", [256, 8192])
@pytest.mark.parametrize("attention_types", [["global", "local"] * 2, ["global"] * 3 + ["local"]])
@pytest.mark.slow
def test_extraction_is_exact_with_window_based_on_sequence_index(attention_types, token_budget):
    sizes = {"vocab_size": 400, "hidden_size": 32, "num_layers": 4, "num_heads": 4, "max_position_embeddings": 512}
    config = transformers.GPTNeoConfig(
        attention_types=[[attention_types, 1]], window_size=64, initializer_range=0.2, **sizes
    )
    model = transformers.GPTNeoForCausalLM(config).eval()
    expected = compute_reference_activations(model, TOKEN_IDS, blocks=model.transformer.h)
    assert compute_relative_error(extract_activations(model, token_budget=token_budget), expected) < 1e-4


def test_extraction_is_exact_with_window_missing_from_config(monkeypatch):
    monkeypatch.setattr(executor, "get_full_attention_length", lambda config: 999)
    model = build_model("mistral")
    assert compute_relative_error(extract_activations(model), compute_reference_activations(model, TOKEN_IDS)) < 1e-4


@torch.no_grad()
def test_tree_check_detects_leak_below_bf16_rounding_error(device):
    model = build_model("lfm2")
    model.model.layers[2].conv.out_proj.weight *= 0.01
    capabilities = detect_capabilities(ModelWrapper(model.to(device, torch.bfloat16)), 128, 16)
    assert capabilities.max_padded_length and not capabilities.max_tree_length


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "EleutherAI/pythia-70m"])
def test_pretrained_models_use_prefix_tree(name, download_model, tree_depths):
    probing.extract(download_model(name), TEXTS, layers=[0])
    assert tree_depths


def shift_last_token(hidden_states):
    """Add a constant to the last token, in a way that is correct only for a batch with a single prompt."""
    return torch.cat([hidden_states[:1, :-1], hidden_states[:1, -1:] + 3], 1)


class SteeredBlock(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return shift_last_token(self.block(*args, **kwargs))


@pytest.mark.parametrize(
    "user_code",
    [
        "hook",
        "pre-hook",
        "global hook",
        "patched forward",
        "wrapper",
        pytest.param("compiled", marks=pytest.mark.exhaustive),
        "outer hook",
    ],
)
@pytest.mark.exhaustive
def test_extraction_with_user_code_matches_unbatched_reference(user_code, request):
    model = build_model()
    blocks = model.model.layers
    extract_activations(model)  # capabilities that are detected before the change must not be reused
    if user_code == "hook":
        blocks[1].mlp.register_forward_hook(lambda _, args, output: shift_last_token(output))
    elif user_code == "pre-hook":
        blocks[1].register_forward_pre_hook(lambda _, args: (shift_last_token(args[0]),))
    elif user_code == "global hook":
        handle = torch.nn.modules.module.register_module_forward_hook(
            lambda module, _, output: shift_last_token(output) if module is blocks[1] else None
        )
        request.addfinalizer(handle.remove)
    elif user_code == "compiled":
        blocks[1] = torch.compile(blocks[1], backend="eager")
        blocks[1].register_forward_hook(lambda _, args, output: shift_last_token(output))
    elif user_code == "outer hook":
        model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"input_ids": kwargs["input_ids"] + 1}), with_kwargs=True
        )
    elif user_code == "patched forward":
        forward = blocks[1].forward
        blocks[1].forward = lambda *args, **kwargs: shift_last_token(forward(*args, **kwargs))
    else:
        blocks[1] = SteeredBlock(blocks[1])
    assert compute_relative_error(extract_activations(model), compute_reference_activations(model, TOKEN_IDS)) < 1e-5

    activations = extract_activations(model, template="{text}\nSay", position="text_last")
    token_ids = build_tokenizer()([f"{text}\nSay" for text in TEXTS]).input_ids
    suffix_length = len(token_ids[0]) - len(TOKEN_IDS[0])
    expected = compute_reference_activations(model, token_ids, pool=lambda states: states[-suffix_length - 1])
    assert compute_relative_error(activations, expected) < 1e-5


@pytest.mark.slow
def test_steered_run_has_different_identity_from_unsteered_run():
    model, labels = build_model(), GEOGRAPHY.label[:40]
    probing.probe(model, TEXTS, labels, tokenizer=build_tokenizer()).save("run")
    model.model.layers[1].register_forward_hook(lambda _, args, output: shift_last_token(output))
    with pytest.raises(probing.ProbingError, match="different run"):
        probing.probe(model, TEXTS, labels, tokenizer=build_tokenizer()).save("run")


def test_library_hooks_do_not_disable_prefix_tree(tree_depths):
    from accelerate.hooks import ModelHook, add_hook_to_module

    model = build_model()
    model(torch.tensor(TOKEN_IDS[:1]), output_hidden_states=True)  # `transformers` registers hooks for this option
    add_hook_to_module(model.model.layers[0], ModelHook())
    extract_activations(model)
    assert tree_depths


def test_prompt_longer_than_token_budget_is_excluded_from_tree(tree_depths):
    model, texts = build_model(max_position_embeddings=2048), [*TEXTS, "The city of Paris. " * 60]
    activations = extract_activations(model, texts, token_budget=256)
    assert 0 < max(tree_depths) < 100
    expected = compute_reference_activations(model, build_tokenizer()(texts).input_ids)
    assert compute_relative_error(activations, expected) < 1e-4


def extract_and_count_mlp_tokens(model, monkeypatch, **options):
    """Return the activations, and each MLP's maximum token count per batch, excluding the equivalence checks."""
    projections, max_token_counts = [block.mlp.down_proj for block in model.model.layers], {}
    linear_forward, predict_step = torch.nn.Linear.forward, extraction_module.ExtractionModule.predict_step

    def count_tokens(linear, hidden_states):
        if linear in projections:
            max_token_counts[linear] = max(max_token_counts.get(linear, 0), hidden_states.shape[:-1].numel())
        return linear_forward(linear, hidden_states)

    def predict_with_counting(module, index):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.Linear, "forward", count_tokens)
            predict_step(module, index)

    monkeypatch.setattr(extraction_module.ExtractionModule, "predict_step", predict_with_counting)
    return extract_activations(model, **options), list(max_token_counts.values())


@pytest.mark.parametrize("layers", [[0, 1], None])
def test_last_mlp_computes_only_extracted_tokens(layers, monkeypatch, device):
    model = build_model()
    expected = compute_reference_activations(model, TOKEN_IDS)[layers or slice(None)]
    activations, token_counts = extract_and_count_mlp_tokens(model.to(device), monkeypatch, layers=layers)
    assert compute_relative_error(activations, expected) < 1e-4
    assert len(token_counts) == len(expected)
    assert token_counts[-1] == len(TEXTS) < token_counts[0]


def test_last_mlp_that_mixes_tokens_is_not_restricted(monkeypatch):
    model = build_model()
    mlp_class = type(model.model.layers[0].mlp)
    forward = mlp_class.forward
    monkeypatch.setattr(mlp_class, "forward", lambda mlp, states: forward(mlp, states + pad(states, (0, 0, 1, -1))))
    expected = compute_reference_activations(model, TOKEN_IDS)
    activations, token_counts = extract_and_count_mlp_tokens(model, monkeypatch)
    assert compute_relative_error(activations, expected) < 1e-4
    assert token_counts[-1] == token_counts[0]
