"""Which dimension each axis of each tensor is. "HD" is an axis that holds H heads of size D side by side."""

from ...trace.names import KIND_OF

# A matrix's inputs and outputs.
MATRICES = {
    "attn_q": ("W", "HD"),
    "attn_k": ("W", "KD"),
    "attn_v": ("W", "KD"),
    "attn_q_gate": ("W", "HD"),
    "attn_output": ("HD", "W"),
    "attn_qkv": ("W", "C"),
    "ssm_alpha": ("W", "V"),
    "ssm_beta": ("W", "V"),
    "attn_gate": ("W", "VB"),
    "ssm_out": ("VB", "W"),
    "ffn_gate_inp_shexp": ("W", "1"),
    "router": ("W", "E"),
    "output": ("W", "N"),
    **{f"ffn_{part}{of}": ("W", "F") for part in ("gate", "up") for of in ("", "_exps", "_shexp")},
    **{f"ffn_down{of}": ("F", "W") for of in ("", "_exps", "_shexp")},
}

# The result of an operation that keeps its input's shape, where that is not "T W".
_RESULTS = {
    **dict.fromkeys(("attn_q_norm", "rope_q"), "T H D"),
    **dict.fromkeys(("attn_k_norm", "rope_k"), "T K D"),
    **dict.fromkeys(("ssm_q_norm", "ssm_k_norm"), "T J A"),
    **dict.fromkeys(("ssm_decay", "ssm_strength"), "T V"),
    **dict.fromkeys(("ffn_swiglu", "ffn_geglu", "shared_swiglu"), "T F"),
    "attn_gating": "T HD",
    "ssm_conv1d": "T C",
    "ssm_norm": "T V B",
    "ssm_gating": "T VB",
    "expert_swiglu": "T k F",
    "logit_scale": "T N",
}

# The tensors that a sub-step reads, then the one that it makes, and the dimension that it sums over.
SUB_STEPS = {
    "attention.mask": (("mask",), ""),
    "attention.scores": (("queries", "cache", "scores"), "D"),
    "attention.weights": (("scores", "weights"), "S"),
    "router.scores": (("x", "weight", "scores"), "W"),
    "router.probabilities": (("scores", "probabilities"), "E"),
    "router.experts": (("probabilities", "experts"), ""),
    "delta_rule.faded": (("decays", "faded"), ""),
    "delta_rule.recalled": (("keys", "faded", "recalled"), "A"),
    "delta_rule.correction": (("values", "recalled", "strengths", "correction"), ""),
    "delta_rule.state": (("keys", "correction", "states"), ""),
}
_SUMMED = {"attention": "S", "expert_mix": "k", "convolution": "L", "delta_rule": "A"}


def axes(name: str) -> dict[str, list[str]]:
    """For each of an operation's operands, inner values and "output"."""
    same, (inputs, outputs) = _RESULTS.get(name, "T W"), MATRICES.get(name, ("", ""))
    match KIND_OF[name]:
        case "embedding":
            found = {"ids": "T", "table": "N W", "output": "T W"}
        case "projection":
            found = {"x": f"T {inputs}", "weight": f"{outputs} {inputs}", "output": f"T {outputs}"}
        case "router":
            found = {"x": "T W", "weight": "E W", "scores": "T E", "probabilities": "T E"}
            found |= {"experts": "T k", "output": "T k"}
        case "expert_projection":
            found = {"x": "T k F" if inputs == "F" else "T 1 W", "weight": f"E {outputs} {inputs}"}
            found |= {"experts": "T k", "output": f"T k {outputs}"}
        case "expert_mix":
            found = {"outputs": "T k W", "shares": "T k", "output": "T W"}
        case "cache_write":
            found = {"keys": "T K D", "values": "T K D", "cache": "2 K S D", "output": "T 2 K D"}
        case "attention":
            found = {"queries": "T H D", "cache": "2 K S D", "output": "T H D"}
            found |= {"mask": "T S", "scores": "H T S", "weights": "H T S"}
        case "delta_rule":
            found = dict.fromkeys(("values", "recalled", "correction", "output"), "T V B")
            found |= {"queries": "T J A", "keys": "T J A", "decays": "T V", "strengths": "T V"}
            found |= {"state": "V A B", "faded": "T V A B", "states": "T V A B"}
        case kind:
            found = dict.fromkeys(("x", "stream", "update", "gate", "up", "alpha", "output"), same)
            found |= {"weight": "L C" if kind == "convolution" else same.split()[-1], "recent": "L−1 C"}
            found |= {"cos": "T R", "sin": "T R", "bias": "V", "rate": "V"}
            found |= {"gate": "T 1"} if name == "shared_gating" else {}
    return {tensor: letters.split() for tensor, letters in found.items()}


def summed_over(name: str) -> str:
    """The dimension that a step's operands share and that it adds up along, if any."""
    if name in SUB_STEPS:
        return SUB_STEPS[name][1]
    if name in MATRICES:
        return MATRICES[name][0]
    if KIND_OF[name] in ("rms_norm", "unit_norm"):
        return axes(name)["x"][-1]
    return _SUMMED.get(KIND_OF[name], "")
