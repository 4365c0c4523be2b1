"""Fused modules, attention methods and cached prefixes, compared with plain forward passes."""

import pytest
import torch
from transformers.models.llama import modeling_llama

import probing
from probing.extraction import executor
from probing.extraction.execution import attention
from probing.extraction.execution.attention import AttentionMethod
from probing.extraction.execution.equivalence import detect_capabilities
from probing.extraction.execution.forward import run_tree
from probing.models.execution.fusion import FusedModules
from probing.models.hooks import HookPoint
from probing.models.wrapper import ModelWrapper
from probing.tokenization.items import ExtractionItem
from tests.helpers import tiny_models
from tests.helpers.tiny_models import GEOGRAPHY, compute_reference_activations, compute_relative_error

TOKENIZER = tiny_models.build_tokenizer()
TEXTS = GEOGRAPHY.text[:30].tolist()
IDS = TOKENIZER(TEXTS).input_ids


@pytest.mark.parametrize(("family", "module_count"), [("llama", 9), ("qwen3", 15), ("gemma", 0), ("gpt_neox", 0)])
@torch.no_grad()
def test_fused_modules_match_and_are_restored(family, module_count, device):
    model, rotary = tiny_models.build_model(family).to(device), modeling_llama.apply_rotary_pos_emb
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)  # a norm's weights are initialized to one
    wrapper, expected = ModelWrapper(model), compute_reference_activations(model, IDS[:3])
    with FusedModules(wrapper.blocks).replace_modules():
        assert sum("forward" in vars(module) for module in model.modules()) == module_count
        assert compute_relative_error(compute_reference_activations(model, IDS[:3]), expected) < 1e-5
    assert not wrapper.has_user_code() and modeling_llama.apply_rotary_pos_emb is rotary


def test_fusion_skips_variant_that_differs_only_on_large_inputs(monkeypatch):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp_max(100)) * self.up_proj(x))

    model = tiny_models.build_model("qwen2")
    monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", forward)
    with FusedModules(model.model.layers).replace_modules():
        assert "forward" not in vars(model.model.layers[0].mlp)


@pytest.mark.parametrize(("implementation", "expected"), [("sdpa", "TILED"), ("eager", "DENSE_MASK")])
@torch.no_grad()
def test_only_model_that_reads_its_mask_gets_dense_mask(implementation, expected):
    model = tiny_models.build_model()
    model.set_attn_implementation(implementation)
    assert detect_capabilities(ModelWrapper(model), 256, 24).attention_method.name == expected


@torch.no_grad()
def test_variable_length_attention_gathers_each_branch_path(monkeypatch):
    def attend_by_branch(query, key, value, query_offsets, key_offsets, *_, scale, window_size):
        outputs = []
        for branch in zip(
            *(
                tensor.tensor_split(offsets[1:-1].tolist())
                for tensor, offsets in [(query, query_offsets), (key, key_offsets), (value, key_offsets)]
            )
        ):
            mask = torch.ones(len(branch[0]), len(branch[1]), dtype=torch.bool).tril(len(branch[1]) - len(branch[0]))
            by_head = (tensor.transpose(0, 1) for tensor in branch)
            outputs.append(
                torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=scale).transpose(0, 1)
            )
        return torch.cat(outputs)

    monkeypatch.setattr(attention, "varlen_attn", attend_by_branch)
    model = tiny_models.build_model()
    ids = sorted(TOKENIZER(tiny_models.TEXTS + TEXTS).input_ids)
    items = [ExtractionItem(row, [len(row) - 1]) for row in ids]
    wrapper = ModelWrapper(model)
    activations = run_tree(wrapper, list(map(HookPoint, wrapper.blocks)), items, AttentionMethod.VARIABLE_LENGTH)
    assert compute_relative_error(activations, compute_reference_activations(model, ids)) < 1e-4


@pytest.mark.gpu
@torch.no_grad()
def test_half_precision_gpu_uses_variable_length_attention():
    model = tiny_models.build_model(hidden_size=128, initializer_range=0.02).to("cuda", torch.float16)
    wrapper = ModelWrapper(model)
    capabilities = detect_capabilities(wrapper, 256, 64)
    assert capabilities.attention_method is AttentionMethod.VARIABLE_LENGTH and capabilities.supports_fusion
    texts = [f"{text} {TEXTS[0]} {TEXTS[1]}" for text in TEXTS]
    expected = compute_reference_activations(model, TOKENIZER(texts).input_ids)
    assert compute_relative_error(probing.extract(model, texts, tokenizer=TOKENIZER), expected) < 5e-3


@pytest.mark.parametrize("position", ["last", "text_mean", "mean"])
@pytest.mark.parametrize("family", ["lfm2", "bloom", "falcon_alibi", "mamba"])
def test_cached_prefix_equals_plain_passes(family, position, monkeypatch, device):
    model, cached_lengths, prepare_batch = tiny_models.build_model(family).to(device), [], executor.prepare_batch

    def record_prefix(wrapper, items, prefix_cache):
        cached_lengths.append(prefix_cache.length if prefix_cache else 0)
        return prepare_batch(wrapper, items, prefix_cache)

    options = {"tokenizer": TOKENIZER, "template": "The city of Oslo is in Norway. {text}", "position": position}
    monkeypatch.setattr(executor, "prepare_batch", record_prefix)
    activations = probing.extract(model, TEXTS, **options)
    if family != "mamba" and position != "mean":
        assert min(cached_lengths) >= 8
    model.register_forward_pre_hook(lambda *_: None)  # a user's hook disables every optimization
    assert compute_relative_error(activations, probing.extract(model, TEXTS, **options)) < 1e-4
