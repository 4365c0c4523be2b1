"""Extracted activations of many architectures, compared with unoptimized single-prompt forward passes."""

from itertools import product

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import probing
from probing import ProbingError
from probing.extraction.execution.equivalence import ModelCapabilities, detect_capabilities
from probing.extraction.execution.forward import run_batch, run_tree
from probing.extraction.execution.prefix_tree import build_tree
from probing.extraction.execution.scheduling import schedule_batches
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper
from probing.tokenization.items import ExtractionItem
from tests.helpers.tiny_models import (
    FAMILIES,
    TEXTS,
    build_model,
    build_tokenizer,
    compute_reference_activations,
    compute_relative_error,
    save_model,
)

TOKEN_IDS = build_tokenizer()(TEXTS).input_ids
ENCODER_FAMILIES = ("bert", "longformer", "t5")
FAMILIES_WITHOUT_TREE = ("falcon_alibi", "bloom", "mamba", "lfm2", *ENCODER_FAMILIES)


def extract_activations(model, texts=TEXTS, **options):
    return probing.extract(model, texts, tokenizer=build_tokenizer(), **options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_family_matches_reference(family, device, tmp_path):
    model_directory = save_model(tmp_path / family, family)
    token_ids = AutoTokenizer.from_pretrained(model_directory)(TEXTS).input_ids
    assert max(map(len, token_ids)) > 16, "at least one text must be longer than the sliding windows"
    activations = probing.extract(model_directory, TEXTS, precision="fp32", accelerator=device)
    expected = compute_reference_activations(build_model(family).to(device), token_ids)
    assert compute_relative_error(activations, expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
@torch.no_grad()
def test_detected_capabilities_match_architecture(family, dtype, device):
    capabilities = detect_capabilities(ModelWrapper(build_model(family).to(device, dtype)), 128, 16)
    assert bool(capabilities.max_tree_length) == (family not in FAMILIES_WITHOUT_TREE)
    assert bool(capabilities.max_padded_length) == (family not in ENCODER_FAMILIES)


@pytest.mark.parametrize(
    ("name", "auto_class"),
    [
        ("HuggingFaceTB/SmolLM2-135M", AutoModelForCausalLM),
        ("openai-community/gpt2", AutoModelForCausalLM),
        ("distilbert/distilbert-base-uncased", AutoModel),
    ],
)
def test_pretrained_model_matches_reference(name, auto_class, download_model, device):
    model = auto_class.from_pretrained(download_model(name), dtype=torch.float32).to(device)
    expected = compute_reference_activations(model, AutoTokenizer.from_pretrained(name)(TEXTS).input_ids)
    assert compute_relative_error(probing.extract(name, TEXTS, precision="fp32", accelerator=device), expected) < 1e-4


def test_pythia_matches_reference_in_float64(download_model):
    """Pythia's attention scores are so large that two unoptimized float32 passes already differ by 1e-4."""
    name = download_model("EleutherAI/pythia-70m")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64)
    expected = compute_reference_activations(model, AutoTokenizer.from_pretrained(name)(TEXTS).input_ids)
    torch.testing.assert_close(probing.extract(model, TEXTS), expected, rtol=1e-9, atol=1e-9)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def wrapper(request):
    return ModelWrapper(build_model("qwen2").to(request.param))


@given(st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=40), min_size=1, max_size=12), st.integers(1, 80))
@example([[3, 4], [3, 4], [3, 4, 5], [3], [5] * 40], 8)  # duplicates, a prefix, one token, and a prompt over the budget
def test_prefix_tree_matches_reference_for_arbitrary_prompts(wrapper, token_ids, token_budget):
    items = [ExtractionItem(ids, [len(ids) - 1]) for ids in token_ids]
    capabilities = ModelCapabilities(max_tree_length=999, max_padded_length=999, supports_batching=True)
    batches = schedule_batches(items, range(len(items)), capabilities, token_budget)
    assert sorted(index for batch in batches for index in batch.indices) == list(range(len(items)))
    for batch in batches:
        batch_items = [items[index] for index in batch.indices]
        prefixes = {tuple(item.ids[: end + 1]) for item in batch_items for end in range(len(item.ids))}
        assert len(prefixes) <= token_budget or len(batch_items) == 1
        tree = build_tree(batch_items)
        assert 0 <= len(tree.tokens) - len(prefixes) < tree.tile_size
        with torch.no_grad():
            activations = run_tree(wrapper, list(map(HookPoint, wrapper.blocks)), batch_items)
        expected = compute_reference_activations(wrapper.model, [item.ids for item in batch_items])
        assert compute_relative_error(activations.cpu(), expected) < 1e-4


@torch.no_grad()
def test_prefix_tree_differs_from_batch_beyond_sliding_window():
    """This is a negative control. A tree ignores Mistral's window, so longer prompts must be excluded from trees."""
    wrapper = ModelWrapper(build_model("mistral"))
    hook_points, items = list(map(HookPoint, wrapper.blocks)), [ExtractionItem(TOKEN_IDS[5], [len(TOKEN_IDS[5]) - 1])]
    assert compute_relative_error(run_tree(wrapper, hook_points, items), run_batch(wrapper, hook_points, items)) > 1e-2


@pytest.mark.parametrize(
    ("family", "site", "submodule_name"),
    [
        ("llama", "mlp_input", "post_attention_layernorm"),
        ("llama", "mlp_output", "mlp"),
        ("llama", "attention_output", "self_attn"),
        ("gemma2", "mlp_input", "pre_feedforward_layernorm"),
        ("gpt2", "mlp_input", "ln_2"),
        ("opt", "mlp_output", "fc2"),
        ("mixtral", "mlp_output", "mlp"),
        ("bloom", "mlp_output", "mlp.dense_4h_to_h"),
        ("bloom", "attention_output", "self_attention.dense"),
        ("bert", "mlp_input", "attention.output.LayerNorm"),
        ("gemma2", "attention_output", "post_attention_layernorm"),
        ("gemma3", "mlp_output", "post_feedforward_layernorm"),
        ("olmo2", "attention_output", "post_attention_layernorm"),
        ("olmo2", "mlp_output", "post_feedforward_layernorm"),
        ("gpt_neox", "attention_output", "attention"),
        ("lfm2", "mlp_output", "feed_forward"),
    ],
)
def test_site_matches_output_of_expected_submodule(family, site, submodule_name):
    model = build_model(family)
    activations = extract_activations(model, site=site)
    assert compute_relative_error(activations, compute_reference_activations(model, TOKEN_IDS, submodule_name)) < 1e-4


@pytest.mark.parametrize("family", ENCODER_FAMILIES)
def test_encoder_sublayer_updates_sum_to_block_output(family):
    model, sites = build_model(family), ("block_output", "attention_output", "mlp_output")
    block, attention, mlp = (extract_activations(model, site=site) for site in sites)
    assert compute_relative_error(block[:-1] + attention[1:] + mlp[1:], block[1:]) < 1e-4


def test_residual_multiplier_is_detected_in_bf16(device):
    model = build_model("granite").to(device, torch.bfloat16)
    activations = extract_activations(model, site="mlp_output")
    assert compute_relative_error(activations, 0.3 * compute_reference_activations(model, TOKEN_IDS, "mlp")) < 0.1


def test_unavailable_site_raises():
    with pytest.raises(ProbingError, match=r"Layer 0 .*site=attention_output"):
        extract_activations(build_model("mamba"), site="attention_output")


@pytest.mark.parametrize(("template", "has_bos"), [("{text}", True), ("Q: {text}", False), ("\n{text}", False)])
def test_position_before_text_raises_for_causal_model(template, has_bos):
    tokenizer = build_tokenizer()
    if not has_bos:
        tokenizer.backend_tokenizer.post_processor = None
        assert probing.extract(build_model(), TEXTS, tokenizer=tokenizer, position="first").std(1).min() > 0
    with pytest.raises(ProbingError, match=r"position=first .*causal"):
        probing.extract(build_model(), TEXTS, tokenizer=tokenizer, position="first", template=template)


@pytest.mark.parametrize(
    ("family", "position"),
    [*product(["llama", "bloom", "bert"], ["last", "text_last", "text_mean"]), ("bert", "first")],
)
def test_position_selects_expected_tokens(family, position):
    model, tokenizer = build_model(family), build_tokenizer()
    prefix_length, suffix_length = len(tokenizer("Q\n").input_ids), len(tokenizer("\nSay").input_ids) - 1
    pool_tokens = {
        "last": lambda states: states[-1],
        "first": lambda states: states[0],
        "text_last": lambda states: states[-suffix_length - 1],
        "text_mean": lambda states: states[prefix_length:-suffix_length].mean(0),
    }[position]
    token_ids = tokenizer([f"Q\n{text}\nSay" for text in TEXTS]).input_ids
    expected = compute_reference_activations(model, token_ids, pool=pool_tokens)
    activations = extract_activations(model, template="Q\n{text}\nSay", position=position)
    assert compute_relative_error(activations, expected) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_activations_are_independent_of_other_rows(family):
    model = build_model(family)
    expected = extract_activations(model, TEXTS[:1])
    for other_texts in (TEXTS[1:], [TEXTS[0] + "!", "Peru " * 40]):
        assert compute_relative_error(extract_activations(model, [*other_texts, TEXTS[0]])[:, -1:], expected) < 1e-5


def test_forward_pass_stops_after_last_requested_layer():
    model, executed_modules = build_model(num_hidden_layers=4), []
    expected = compute_reference_activations(model, TOKEN_IDS)[[0, 2]]
    for module in (model.model.layers[3], model.lm_head):
        module.register_forward_pre_hook(lambda module, _: executed_modules.append(module))
    assert compute_relative_error(extract_activations(model, layers=[0, -2]), expected) < 1e-4
    assert not executed_modules


def test_extraction_preserves_state_of_preloaded_model(device):
    model = build_model("gpt2").to(device)
    expected = compute_reference_activations(model, TOKEN_IDS)
    original_weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    model.train().transformer.h[0].eval()

    def capture_state():
        return (
            [
                (module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
                for module in model.modules()
            ],
            [(parameter.requires_grad, parameter.device) for parameter in model.parameters()],
            torch.get_rng_state().tolist(),
        )

    original_state = capture_state()
    assert compute_relative_error(extract_activations(model), expected) < 1e-4, "dropout must be disabled"
    assert capture_state() == original_state
    assert all(torch.equal(original_weights[name], weight) for name, weight in model.state_dict().items())


def test_precisions_are_distinct_and_batch_independent_on_cpu(download_model):
    check_precisions(download_model("HuggingFaceTB/SmolLM2-135M"), "cpu")


@pytest.mark.gpu
def test_precisions_are_distinct_and_batch_independent_on_cuda(tmp_path):
    pytest.importorskip("bitsandbytes")
    model_directory = save_model(tmp_path / "model", hidden_size=128, intermediate_size=256, initializer_range=0.05)
    check_precisions(model_directory, "cuda")


def check_precisions(model_name, device):
    # nf4 computes in fp32 on a CPU, and in bf16 on a GPU.
    tolerances = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 1e-2, "int8": 0, "nf4": 1e-4 if device == "cpu" else 5e-2}
    previous_results = []
    for precision, tolerance in tolerances.items():
        options = {"precision": precision, "accelerator": device}
        batched = probing.extract(model_name, TEXTS[:4], **options)[:, :1]
        unbatched = probing.extract(model_name, TEXTS[:1], cache_dir="unbatched", **options)
        assert compute_relative_error(batched, unbatched) <= tolerance, precision
        assert all(1e-4 < compute_relative_error(unbatched, previous) < 1 for previous in previous_results), precision
        previous_results.append(unbatched)


@pytest.mark.parametrize("compile_target", ["model", "in place", "forward", "blocks"])
@pytest.mark.slow
def test_compiled_model_matches_reference(compile_target):
    model = build_model()
    expected = compute_reference_activations(model, TOKEN_IDS, "mlp")
    if compile_target == "model":
        model = torch.compile(model, backend="eager")
    elif compile_target == "in place":
        model.model.compile(backend="eager")
    elif compile_target == "forward":
        model.model.forward = torch.compile(model.model.forward, backend="eager")
    else:
        model.model.layers = torch.nn.ModuleList(torch.compile(block, backend="eager") for block in model.model.layers)
    assert compute_relative_error(extract_activations(model, site="mlp_output"), expected) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "options", "context_length"),
    [
        ("mpt", {"max_seq_len": 20}, 20),
        ("roberta", {"max_position_embeddings": 22}, 20),
        ("mpnet", {"max_position_embeddings": 22}, 20),
        ("bert", {"max_position_embeddings": 22}, 22),
        ("xlnet", {"d_head": 8}, len(TOKEN_IDS[5])),
    ],
)
def test_long_text_is_truncated_to_context_length(model_type, options, context_length):
    sizes = {"vocab_size": 400, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 1}
    model = AutoModel.from_config(AutoConfig.for_model(model_type, **sizes, **options)).eval()
    expected = compute_reference_activations(model, [TOKEN_IDS[5][:context_length]], blocks=ModelWrapper(model).blocks)
    assert len(TOKEN_IDS[5]) > 22
    assert compute_relative_error(extract_activations(model, TEXTS[5:6]), expected) < 1e-4


def test_model_with_shared_block_is_rejected():
    model = build_model()
    model.model.layers[1] = model.model.layers[0]
    with pytest.raises(ProbingError, match=r"LlamaForCausalLM .*twice"):
        extract_activations(model)
