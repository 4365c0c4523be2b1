"""Tiny random models of real `transformers` classes, and an unbatched reference implementation of extraction."""

from functools import cache
from importlib.resources import files

import pandas as pd
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from tokenizers.processors import TemplateProcessing

GEOGRAPHY = pd.read_csv(files("probing.data") / "geography.csv")
TEXTS = [
    "The city of Paris is in France.",
    "The city of Paris is in Peru.",
    "The city of Paris is in France.",
    "The city of Paris",
    "The",
    "The city of Oslo is in Norway, and the city of Lima is in Peru, and the city of Rome is in Italy.",
    "The city of Osaka is in Japan.",
    "Nothing here is shared.",
]

_COMMON_OPTIONS = {"vocab_size": 400, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "initializer_range": 0.2}
_ATTENTION_OPTIONS = _COMMON_OPTIONS | {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_TRANSFORMER_OPTIONS = _ATTENTION_OPTIONS | {"intermediate_size": 48, "max_position_embeddings": 128}
_LLAMA = _TRANSFORMER_OPTIONS | {"num_key_value_heads": 2}
_GEMMA = _LLAMA | {"head_dim": 8}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
# Each family's model type and config options.
FAMILIES = {
    "llama": ("llama", _LLAMA),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _GEMMA),
    "gemma": ("gemma", _GEMMA),
    "gemma2": ("gemma2", _GEMMA | {"sliding_window": 16, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"sliding_window": 16}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 16}),
    "phi3": ("phi3", _LLAMA | {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 16}),
    "olmo2": ("olmo2", _LLAMA),
    "granite": ("granite", _LLAMA | {"residual_multiplier": 0.3}),
    "gpt2": ("gpt2", _ATTENTION_OPTIONS | {"n_positions": 128}),
    "gpt_neox": ("gpt_neox", _TRANSFORMER_OPTIONS),
    "opt": ("opt", _TRANSFORMER_OPTIONS | {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "falcon": ("falcon", _ATTENTION_OPTIONS),
    "falcon_alibi": ("falcon", _ATTENTION_OPTIONS | {"alibi": True}),
    "bloom": ("bloom", _ATTENTION_OPTIONS),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4}),
    "mamba": ("mamba", _COMMON_OPTIONS | {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4}),
    "lfm2": ("lfm2", _LLAMA | {"layer_types": ["full_attention", "full_attention", "conv"]}),
    "bert": ("bert", _TRANSFORMER_OPTIONS),
    "longformer": ("longformer", _TRANSFORMER_OPTIONS | {"attention_window": 8}),
    "t5": ("t5", _COMMON_OPTIONS | {"d_model": 32, "num_layers": 3, "num_heads": 4, "d_kv": 8, "d_ff": 48}),
    "llava": (
        "llava",
        {
            "text_config": _LLAMA | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
        },
    ),
}
_AUTO_CLASSES = {
    "bert": transformers.AutoModelForMaskedLM,
    "longformer": transformers.AutoModel,
    "t5": transformers.AutoModel,
    "llava": transformers.AutoModelForImageTextToText,
}
# The path of the list of blocks, for the model types where it is not "model.layers".
BLOCK_PATHS = {
    "gpt2": "transformer.h",
    "falcon": "transformer.h",
    "bloom": "transformer.h",
    "gpt_neox": "gpt_neox.layers",
    "opt": "model.decoder.layers",
    "mamba": "backbone.layers",
    "bert": "bert.encoder.layer",
    "longformer": "encoder.layer",
    "distilbert": "transformer.layer",
    "t5": "encoder.block",
    "llava": "model.language_model.layers",
}


@cache
def _train_bpe():
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(GEOGRAPHY.text, 400, special_tokens=["<s>", "</s>", "<user>"], show_progress=False)
    bpe.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return bpe._tokenizer


def build_tokenizer():
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=_train_bpe(), bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def build_model(family="llama", seed=0, **overrides):
    model_type, options = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **options | overrides)
    return _AUTO_CLASSES.get(family, transformers.AutoModelForCausalLM).from_config(config).eval()


def save_model(directory, family="llama", seed=0, **overrides):
    build_model(family, seed, **overrides).save_pretrained(directory)
    build_tokenizer().save_pretrained(directory)
    return str(directory)


@torch.no_grad()
def compute_reference_activations(model, input_ids, submodule_name="", pool=lambda hidden: hidden[-1], blocks=None):
    """Return the outputs [layers, rows, features] of each block, with one forward pass per row of `input_ids`.

    The hook is on the block's named submodule, if one is specified. The pooling function reduces [tokens, features].
    """
    outputs = []

    def record_output(module, args, output):
        hidden = output[0] if isinstance(output, tuple | list) else output
        outputs.append(pool(hidden.flatten(0, -2)[: len(ids)]).cpu())

    blocks = blocks or model.get_submodule(BLOCK_PATHS.get(model.config.model_type, "model.layers"))
    handles = [block.get_submodule(submodule_name).register_forward_hook(record_output) for block in blocks]
    for ids in input_ids:
        forward = model.encoder if model.config.is_encoder_decoder else model
        forward(input_ids=torch.tensor([list(ids)], device=model.device), use_cache=False)
    for handle in handles:
        handle.remove()
    return torch.stack(outputs).unflatten(0, (len(input_ids), -1)).transpose(0, 1)


def compute_relative_error(actual, expected):
    """Return the maximum relative L2 error along the last axis."""
    assert actual.shape == expected.shape
    return ((actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)).max().item()
