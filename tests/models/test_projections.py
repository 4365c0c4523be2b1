"""The sites `attention_heads` and `mlp_hidden`: their layout, their verification and their extraction."""

import pytest
import torch

import probing
from probing import ProbingError
from probing.models.loading.loader import clear_model_cache
from probing.models.projections import HEAD_SITE, NEURON_SITE, find_site_layout
from probing.models.sites import find_hook_points
from probing.models.wrapper import ModelWrapper
from tests.helpers.model_types import build_small_model
from tests.helpers.projections import compute_projection_error
from tests.helpers.tiny_models import TEXTS, build_model, build_tokenizer, compute_relative_error, save_model

TOKEN_IDS = build_tokenizer()(TEXTS).input_ids


@pytest.mark.parametrize("site", [HEAD_SITE, NEURON_SITE])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_activations_reproduce_projection_output(family, site):
    model = build_model(family)
    activations = probing.extract(model, TEXTS, tokenizer=build_tokenizer(), site=site, position="last")
    assert compute_projection_error(model, site, activations, TOKEN_IDS) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("site", [HEAD_SITE, NEURON_SITE])
def test_cuda_activations_reproduce_projection_output(site):
    model = build_model().cuda()
    activations = probing.extract(model, TEXTS, tokenizer=build_tokenizer(), site=site)
    assert compute_projection_error(model, site, activations, TOKEN_IDS) < 1e-4


def test_grouped_query_attention_has_one_slice_per_query_head():
    layout = find_site_layout(ModelWrapper(build_model("qwen3", head_dim=6)), HEAD_SITE)
    assert layout.shapes == dict.fromkeys(range(3), (4, 6))


def test_latent_attention_uses_value_head_size():
    wrapper = ModelWrapper(build_small_model("deepseek_v3", v_head_dim=6))
    assert set(find_site_layout(wrapper, HEAD_SITE).shapes.values()) == {(4, 6)}
    assert len(find_hook_points(wrapper, HEAD_SITE, [0, 3])) == 2
    assert list(find_site_layout(wrapper, NEURON_SITE).shapes) == [0]  # The other layers are mixtures of experts.


@pytest.mark.parametrize("implementation", ["eager", "flex_attention"])
def test_heads_are_verified_with_any_attention_implementation(implementation):
    model = build_model()
    model.set_attn_implementation(implementation)
    (hook_point,) = find_hook_points(ModelWrapper(model), HEAD_SITE, [1])
    assert hook_point.module is model.model.layers[1].self_attn.o_proj
    assert model.config._attn_implementation == implementation


def test_wrong_head_size_is_rejected():
    model = build_model()
    for block in model.model.layers:
        block.self_attn.v_head_dim = 16
    with pytest.raises(ProbingError, match="does not receive a concatenation of 2 heads of size 16"):
        find_hook_points(ModelWrapper(model), HEAD_SITE, [0])


def test_projection_that_is_not_last_is_rejected():
    model = build_model()
    mlp = model.model.layers[0].mlp
    mlp.extra_proj, forward = torch.nn.Linear(32, 32), mlp.forward
    mlp.forward = lambda hidden_states: mlp.extra_proj(forward(hidden_states))
    with pytest.raises(ProbingError, match="is not the last linear layer"):
        find_hook_points(ModelWrapper(model), NEURON_SITE, [0])


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixtral", {"site": NEURON_SITE}, "mixture of experts.* Use site=mlp_output"),
        ("mamba", {"site": HEAD_SITE}, "have no softmax attention"),
        ("lfm2", {"site": HEAD_SITE, "layers": [-1]}, r"does not exist in layer 2.* select from \[0, 1\]"),
    ],
)
def test_missing_site_is_rejected_before_weights_load(family, options, message, loaded_model_names):
    with pytest.raises(ProbingError, match=message):
        probing.extract(save_model("model", family), TEXTS, **options)
    assert not loaded_model_names


@pytest.mark.parametrize("execution", ["resident", pytest.param("streamed", marks=pytest.mark.exhaustive)])
def test_sites_of_different_sizes_share_one_extraction(execution, loaded_model_names):
    """In Gemma 2, `mlp_output` is the difference between two hook points."""
    sites, directory = ["mlp_output", HEAD_SITE, NEURON_SITE], save_model("model", "gemma2", head_dim=6)
    options = {"execution": execution, "accelerator": "cpu", "token_budget": 64}
    probing.extract(directory, TEXTS, also_read={"sites": sites}, **options)
    model = build_model("gemma2", head_dim=6)
    for site in sites:
        clear_model_cache()
        expected = probing.extract(model, TEXTS, tokenizer=build_tokenizer(), site=site)
        assert compute_relative_error(probing.extract(directory, TEXTS, site=site, **options), expected) < 1e-4
    assert len(loaded_model_names) == 1
