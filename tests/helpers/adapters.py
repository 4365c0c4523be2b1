"""Tiny PEFT models with random adapter weights."""

import peft
import torch

from tests.helpers import tiny_models

_OPTIONS_BY_PEFT_TYPE = {
    "ADALORA": {"total_step": 10},
    "IA3": {"feedforward_modules": []},
    "OFT": {"oft_block_size": 8},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
}


def build_peft_model(kind="LORA", seed=1, model=None, **options):
    """Add an adapter to `model`, by default a tiny Llama, and perturb its weights so that it changes the output."""
    defaults = {"peft_type": kind, "target_modules": ["q_proj", "v_proj"]}
    base_model = model or tiny_models.build_model(max_position_embeddings=512)
    config = peft.get_peft_config(defaults | _OPTIONS_BY_PEFT_TYPE.get(kind, {}) | options)
    peft_model = peft.get_peft_model(base_model, config).eval()
    torch.manual_seed(seed)
    for weight in peft_model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return peft_model
