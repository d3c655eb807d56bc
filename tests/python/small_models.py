"""Builds a small, seeded model of any causal language model type of transformers."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 20_000_000

_SIZES = {
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_dim embedding_size hidden_dim "
    "word_embed_proj_dim lru_width attention_hidden_size intermediate_size ffn_dim d_ff n_inner "
    "dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dense_intermediate_size "
    "intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "q_lora_rank kv_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim mamba_d_head "
    "mamba_head_dim index_head_dim",
    16: "head_dim d_head v_head_dim global_head_dim swa_head_dim attention_head_dim kv_channels "
    "mamba_d_state ssm_state_size state_size hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers "
    "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads linear_num_value_heads mamba_n_heads mamba_num_heads index_n_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "linear_num_key_heads num_experts_per_tok moe_topk moe_k o_groups eos_token_id",
    1: "n_group topk_group n_groups mamba_n_groups bos_token_id",
    0: "pad_token_id",
    200: "vocab_size vocab_size_per_layer_input",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}

_LATENT = {"head_dim": 8}
_ROUTED = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
# For types whose sizes depend on each other, or that lack a default.
_OWN = {
    **dict.fromkeys(["axk1", "deepseek_v3", "longcat_flash", "youtu"], _LATENT),
    **{key: {"head_dim": 16} for key in ["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "deepseek_v2": _LATENT | _ROUTED,
    "dots1": _ROUTED,
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_d_head": 32},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"head_dim": 48, "num_key_value_heads": 2},
    "nemotron": {"num_key_value_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 12, "attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {
        "layers_block_type": ["mamba", "hybrid"] * 2,
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def _changes(config):
    defaults = vars(config)
    changes = {key: _SMALL[key] for key in _SMALL if isinstance(defaults.get(key), int)}
    for key in getattr(config, "sub_configs", {}):
        if isinstance(defaults.get(key), transformers.PreTrainedConfig):
            inner = defaults[key]
            changes[key] = {"model_type": inner.model_type, **_changes(inner)}
    return changes


@torch.no_grad()
def build(model_type, device):
    """With its logits for `tokens`, or None if it cannot be built so small or does not run."""
    tokens = torch.randint(3, 200, (2, 7), generator=torch.Generator().manual_seed(0)).to(device)
    try:
        kind = transformers.CONFIG_MAPPING[model_type]
        config = kind(**_changes(kind()) | _OWN.get(model_type, {}))
        with torch.device("meta"):
            size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        if size > MOST_PARAMETERS:
            return None
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        # Norms start as constants, which would hide a mistake.
        for weight in model.parameters():
            if weight.dim() == 1 and weight.is_floating_point():
                weight += 0.1 * torch.randn_like(weight)
        logits = model.to(device)(input_ids=tokens, use_cache=False).logits
    except Exception:
        return None
    return (model, tokens, logits) if logits.isfinite().all() else None
