"""How data flows through one layer: each step's operands and result, with every axis named, and who reads it last.

A trace says what ran and how large it was. This adds the wiring between operations, as in engine/transformer.py.
"""

from typing import Any

import numpy as np

from ...trace import ModelShape, Pass
from ...trace.names import KIND_OF, NAMES

Json = dict[str, Any]
Axis = tuple[str, int]  # a letter of palette.DIMENSIONS, and a length

STREAM = "stream"  # the residual stream, as it enters the layer
_READERS = {
    STREAM: ("attn_norm", "attn_residual", "hnorm"),
    "attn_norm": ("attn_q", "attn_k", "attn_v", "attn_q_gate", "attn_qkv", "ssm_alpha", "ssm_beta", "attn_gate"),
    "attn_q": ("attn_q_norm", "rope_q", "attention.scores"),
    "attn_k": ("attn_k_norm", "rope_k", "cache_write"),
    "attn_v": ("cache_write",),
    "cache_write": ("attention.scores", "attention"),
    "attention": ("attn_gating", "attn_output"),
    "attn_qkv": ("ssm_conv1d",),
    "ssm_alpha": ("ssm_decay",),
    "ssm_beta": ("ssm_strength",),
    "ssm_conv1d": ("ssm_q_norm", "ssm_k_norm", "delta_rule"),
    **dict.fromkeys(("ssm_q_norm", "ssm_k_norm", "ssm_decay", "ssm_strength"), ("delta_rule",)),
    "ssm_norm": ("ssm_gating",),
    "attn_residual": ("ffn_norm", "ffn_residual"),
    "ffn_norm": (
        *("ffn_gate", "ffn_up", "router", "ffn_gate_exps", "ffn_up_exps"),
        *("ffn_gate_shexp", "ffn_up_shexp", "ffn_gate_inp_shexp"),
    ),
    "ffn_gate": ("ffn_swiglu", "ffn_geglu"),
    "router": ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "expert_mix"),
    "ffn_gate_exps": ("expert_swiglu",),
    "expert_mix": ("shared_add",),
    "ffn_gate_shexp": ("shared_swiglu",),
    "ffn_down_shexp": ("shared_gating",),
    "enorm": ("eh_proj",),
}  # any other result is read by the next step alone
_REFINES = {"attn_q_norm": "attn_q", "rope_q": "attn_q", "attn_k_norm": "attn_k", "rope_k": "attn_k"}

# What the columns of a result are. Those not listed are the model's width.
_COLUMNS = {
    "H": ("attn_q", "attn_q_norm", "rope_q", "attn_q_gate", "attn_gating"),
    "K": ("attn_k", "attn_v", "attn_k_norm", "rope_k", "cache_write"),
    "C": ("attn_qkv", "ssm_conv1d", "ssm_q_norm", "ssm_k_norm", "ssm_norm", "attn_gate", "ssm_gating"),
    "V": ("ssm_alpha", "ssm_beta", "ssm_decay", "ssm_strength"),
    "k": ("ffn_gate_inp_shexp",),
    "F": (
        *("ffn_gate", "ffn_up", "ffn_swiglu", "ffn_geglu", "ffn_gelu", "ffn_gate_exps", "ffn_up_exps"),
        *("expert_swiglu", "ffn_gate_shexp", "ffn_up_shexp", "shared_swiglu"),
    ),
    "E": ("router",),
    "N": ("output", "logit_scale"),
}
_COLUMN_OF = {name: axis for axis, names in _COLUMNS.items() for name in names}
_SHARED = {"attn_output": "H", "ssm_out": "C"} | dict.fromkeys(("ffn_down", "ffn_down_exps", "ffn_down_shexp"), "F")


def _tensor(rows: Axis, columns: Axis, copies: Axis | None = None, holds: str = "activation") -> Json:
    return {"rows": rows, "columns": columns, "copies": copies, "holds": holds}


def _product(rows: Axis, shared: Axis, columns: Axis, holds: str, copies: Axis | None = None) -> Json:
    return {
        "left": _tensor(rows, shared),
        "right": _tensor(shared, columns, holds=holds),
        "result": _tensor(rows, columns, copies),
    }


def _drawn(name: str, rows: int, inner: int, outer: int, shape: ModelShape, this: Pass) -> dict[str, Json]:
    """The steps of one operation. Attention is one operation, but three steps."""
    kind, tokens, columns = KIND_OF[name], ("T", rows), (_COLUMN_OF.get(name, "W"), outer)
    shared = _SHARED.get(name, "W"), inner
    if kind in ("projection", "router"):
        return {name: _product(tokens, shared, columns, "weight")}
    if kind == "expert_projection":
        chosen = "k", shape.active_experts
        return {name: _product(("T", this.tokens), shared, columns, "weight", chosen)}
    if name == "expert_swiglu":
        return {name: {"result": _tensor(tokens, ("F", shape.expert_ffn), ("k", shape.active_experts))}}
    if kind == "attention":
        head, context, heads = ("D", shape.head_size), ("S", inner), ("H", shape.heads)
        masked = {"masked": rows > 1}
        return {
            "attention.scores": _product(tokens, head, context, "cache", heads) | masked,
            "attention.weights": {"result": _tensor(tokens, context, heads)} | masked,
            "attention": _product(tokens, context, head, "cache", heads),
        }
    if kind == "delta_rule":
        sides = ("A", shape.delta_key_size), ("B", shape.delta_value_size)
        return {name: _product(tokens, *sides, "state", ("V", shape.delta_value_heads)) | {"outlives": "state"}}
    if kind == "cache_write":
        return {name: {"result": _tensor(tokens, columns, holds="cache"), "outlives": "cache"}}
    return {name: {"result": _tensor(tokens, columns)} | ({"outlives": "state"} if kind == "convolution" else {})}


def steps(table: np.ndarray, shape: ModelShape, this: Pass) -> list[Json]:
    """For the rows of one layer, or of what comes before or after the layers. `readers` are places in the list."""
    found: list[Json] = []
    part = "mixer"
    for offset, (code, rows, inner, outer) in enumerate(table[["name", "rows", "inner", "outer"]].tolist()):
        part = "feed-forward" if NAMES[code] == "ffn_norm" else part
        for name, drawn in _drawn(NAMES[code], rows, inner, outer, shape, this).items():
            found.append({"name": name, "operation": offset, "part": part, **drawn})

    names: list[str] = [step["name"] for step in found]
    for place, step in enumerate(found):
        family = _REFINES.get(names[place], names[place])
        wanted = _READERS.get(family, names[place + 1 : place + 2])
        readers = [later for later in range(place + 1, len(names)) if names[later] in wanted]
        # These go through steps that a model may lack, and only the first that it has reads them.
        step["readers"] = readers[:1] if family in ("attn_q", "attn_k", "attention") else readers
        step["reads_stream"] = step["name"] in _READERS[STREAM]
    return found
