"""The vocabulary that the engine and the estimator share, and the only thing that they share.

An operation's *name* says where in the model it stands, and is its weight's GGUF name when it has one.
Its *kind* says what arithmetic it does, and is the name of the kernel that does it.
"""

KIND_OF = {
    "token_embd": "embedding",
    "embedding_scale": "scale",
    "attn_norm": "rms_norm",
    # Attention
    "attn_q": "projection",
    "attn_k": "projection",
    "attn_v": "projection",
    "attn_q_norm": "rms_norm",
    "attn_k_norm": "rms_norm",
    "rope_q": "rope",
    "rope_k": "rope",
    "cache_write": "cache_write",
    "attention": "attention",
    "attn_q_gate": "projection",
    "attn_gating": "sigmoid_gate",
    "attn_output": "projection",
    # DeltaNet
    "attn_qkv": "projection",
    "ssm_alpha": "projection",
    "ssm_beta": "projection",
    "ssm_conv1d": "convolution",
    "ssm_q_norm": "unit_norm",
    "ssm_k_norm": "unit_norm",
    "ssm_decay": "decay",
    "ssm_strength": "sigmoid",
    "delta_rule": "delta_rule",
    "ssm_norm": "rms_norm",
    "attn_gate": "projection",
    "ssm_gating": "swiglu",
    "ssm_out": "projection",
    # After either mixer
    "post_attention_norm": "rms_norm",
    "attn_residual": "residual",
    "ffn_norm": "rms_norm",
    # Dense feed-forward
    "ffn_gate": "projection",
    "ffn_up": "projection",
    "ffn_swiglu": "swiglu",
    "ffn_geglu": "geglu",
    "ffn_gelu": "gelu",  # GPT-style models, which are estimated but not run
    "ffn_down": "projection",
    # Experts
    "router": "router",
    "ffn_gate_exps": "expert_projection",
    "ffn_up_exps": "expert_projection",
    "expert_swiglu": "swiglu",
    "ffn_down_exps": "expert_projection",
    "expert_mix": "expert_mix",
    "ffn_gate_shexp": "projection",
    "ffn_up_shexp": "projection",
    "shared_swiglu": "swiglu",
    "ffn_down_shexp": "projection",
    "ffn_gate_inp_shexp": "projection",
    "shared_gating": "sigmoid_gate",
    "shared_add": "residual",
    # After either feed-forward part
    "post_ffw_norm": "rms_norm",
    "ffn_residual": "residual",
    # Output head
    "output_norm": "rms_norm",
    "output": "projection",
    "logit_scale": "scale",
    # Multi-token prediction
    "enorm": "rms_norm",
    "hnorm": "rms_norm",
    "eh_proj": "projection",
    "shared_head_norm": "rms_norm",
}
NAMES = tuple(KIND_OF)
KINDS = tuple(dict.fromkeys(KIND_OF.values()))

# "draft" and "verify" take the place of "decode" under speculation. "rollback" replays the accepted tokens
# into DeltaNet's state after a rejection.
PHASES = ("prefill", "decode", "draft", "verify", "rollback")

NO_LAYER = -1  # the embedding and the output head stand outside the layers
