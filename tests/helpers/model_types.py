"""A small random model of each causal type in `transformers`, built by overriding common size parameters."""

import copy

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_LAYER_COUNT, _HIDDEN_SIZE, _VOCAB_SIZE = 4, 32, 400

# Each value, with the space-separated names of the config parameters that are set to it.
_NAMES_BY_VALUE = {
    _HIDDEN_SIZE: "hidden_size d_model n_embd dim embed_dim emb_dim word_embed_proj_dim embedding_size lru_width "
    "embedding_dim output_embedding_size input_embedding_size",
    _VOCAB_SIZE: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff n_inner d_inner dim_ff ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank mamba_chunk_size chunk_size",
    8: "head_dim d_head dim_head kv_channels v_head_dim global_head_dim qk_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim "
    "mamba_n_heads mamba_num_heads hidden_size_per_layer_input laurel_rank index_head_dim swa_head_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim "
    "qk_nope_head_dim rotary_dim linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts attn_layer_period",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset pad_token_id eos_token_id",
    0: "bos_token_id num_kv_shared_layers",
    0.2: "initializer_range",
}
_LAYER_COUNT_NAMES = "num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers"
_COMMON_OVERRIDES = dict.fromkeys(_LAYER_COUNT_NAMES, _LAYER_COUNT) | {
    name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()
}
_OVERRIDES_BY_TYPE = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 64},
    "lfm2": {"layer_types": ["full_attention", "conv"] * 2},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"] * 2},
    "granitemoehybrid": {"layer_types": ["attention", "mamba"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "rwkv": {"attention_hidden_size": _HIDDEN_SIZE},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}


def _build_overrides(defaults):
    """Return the overrides that shrink the config dictionary `defaults`, including its nested configs."""
    overrides = {name: value for name, value in _COMMON_OVERRIDES.items() if name in defaults}
    default_layer_count = defaults.get("num_hidden_layers")
    for name, value in defaults.items():
        if isinstance(value, list) and len(value) == default_layer_count:  # Keep each distinct layer type.
            layer_types = list(dict.fromkeys(value))
            overrides[name] = [
                overrides.get(name, layer_type)
                for layer_type in (layer_types * _LAYER_COUNT)[: _LAYER_COUNT - 1] + layer_types[-1:]
            ]
        elif isinstance(value, dict) and name.endswith("_config") and _COMMON_OVERRIDES.keys() & value.keys():
            overrides[name] = value | _build_overrides(value)
            overrides[name].pop("per_layer_config", None)
    if defaults.get("qk_rope_head_dim") and "head_dim" in overrides:
        overrides["head_dim"] = overrides["qk_rope_head_dim"]
    return overrides | ({"is_decoder": True} if "is_decoder" in defaults else {})


def build_small_model(model_type, **config_options):
    """Return a random model of `model_type`, or None if the overrides do not give a small one with finite logits."""
    try:
        overrides = _build_overrides(transformers.AutoConfig.for_model(model_type).to_dict()) | _OVERRIDES_BY_TYPE.get(
            model_type, {}
        )
        config = transformers.AutoConfig.for_model(model_type, **overrides | config_options)
        with torch.device("meta"):
            if transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters() > 2e7:
                return None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        with torch.no_grad():
            is_finite = model(input_ids=torch.arange(50, 70)[None], use_cache=False).logits.isfinite().all()
    except Exception:
        return None
    return model if is_finite else None
