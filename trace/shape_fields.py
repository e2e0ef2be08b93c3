"""A model's shape from a table of settings, and back. The shipped catalogue and users' files have this form."""

from dataclasses import replace
from typing import Any

from .names import KIND_OF
from .shape import ModelShape
from .storage import plain
from .user_files import Fields

_FLAGS = ("tied", "attention_gate", "qk_norm", "post_norms", "embedding_scale", "residual_scale", "logit_scale", "mtp")
_DELTANET = ("delta_key_heads", "delta_value_heads", "delta_key_size", "delta_value_size", "conv_length")
_SIZES = ("width", "vocab", "max_context", "heads", "kv_heads", "head_size", "rope_size", "window", "ffn")
_EXPERTS = ("experts", "active_experts", "expert_ffn", "shared_ffn", "dense_layers")
_DIMENSIONS = ("layers", "layer_kinds", *_SIZES, *_DELTANET, *_EXPERTS, "activation", *_FLAGS, "biases")
FIELDS = ("version", "name", "architecture", "source", *_DIMENSIONS, "expert_format", "quant", "files")
_MOST_HEADS, _MOST_WIDTH = 2**10, 2**18  # far beyond any model, and small enough for 64-bit counts


def shape_from(fields: Fields, name: str) -> ModelShape:
    """The dimensions alone: the result has no formats until trace.storage gives it some."""
    fields.allow_only(FIELDS)
    layers, pattern = fields.count("layers", most=2048), fields.text("layer_kinds", "A")
    if not pattern or set(pattern) - set("ASD"):
        raise fields.fault("layer_kinds", f'must be a pattern of A, S and D, such as "DDDA", not {pattern!r}')
    width, heads = fields.count("width", most=_MOST_WIDTH), fields.count("heads", most=_MOST_HEADS)
    head_size = fields.count("head_size", None if width % heads else width // heads, most=4096)
    experts = fields.count("experts", 0, least=0, most=2**16)

    def needed_if(condition: object, key: str, most: int = _MOST_WIDTH) -> int:
        return fields.count(key, most=most) if condition else fields.count(key, 0, least=0, most=most)

    dense_layers = fields.count("dense_layers", 0, least=0, most=layers - 1)
    activation: Any = fields.text("activation", "swiglu", choices=("swiglu", "geglu", "gelu"))
    if experts and activation == "gelu":
        raise fields.fault("activation", "must be gated (swiglu or geglu) in a model with experts")
    if not experts and "active_experts" in fields:
        raise fields.fault("experts", "is missing; give how many experts a layer stores")
    biases = tuple(fields.items("biases", str))
    if any(KIND_OF.get(bias) != "projection" for bias in biases):
        raise fields.fault("biases", 'must name projections, such as "attn_q"')
    sizes: dict[str, Any] = {key: needed_if("D" in pattern, key, _MOST_HEADS) for key in _DELTANET}
    sizes |= {key: fields.flag(key) for key in _FLAGS}
    shape = ModelShape(
        name=fields.text("name", name),
        architecture=fields.text("architecture", "custom"),
        source=fields.text("source", fields.where),
        layer_kinds=(pattern * layers)[:layers],
        width=width,
        vocab=fields.count("vocab", most=2**22),
        max_context=fields.count("max_context", 131_072, most=2**30),
        heads=heads,
        kv_heads=fields.count("kv_heads", heads, most=heads),
        head_size=head_size,
        rope_size=fields.count("rope_size", head_size, least=0, most=head_size),
        window=needed_if("S" in pattern, "window", 2**24),
        ffn=needed_if(not experts or dense_layers, "ffn"),
        activation=activation,
        experts=experts,
        active_experts=needed_if(experts, "active_experts", min(experts, 256)),
        expert_ffn=needed_if(experts, "expert_ffn"),
        shared_ffn=needed_if(False, "shared_ffn"),
        dense_layers=dense_layers,
        biases=biases,
        **sizes,
    )
    if "expert_format" in fields:
        stored = plain(fields.text("expert_format", choices=("MXFP4",)))
        shape = replace(shape, storage={matrix.key: stored for matrix in shape.matrices() if matrix.copies > 1})
    return shape


def fields_of(shape: ModelShape) -> dict[str, Any]:
    """The table from which `shape_from` makes these dimensions."""
    values = {key: getattr(shape, key) for key in ("name", "architecture", *_DIMENSIONS)}
    kinds = shape.layer_kinds
    period = next(size for size in range(1, len(kinds) + 1) if (kinds[:size] * len(kinds)).startswith(kinds))
    values |= {"layer_kinds": kinds[:period], "biases": list(shape.biases)}
    if any(stored.format == "MXFP4" for key, stored in shape.storage.items() if "_exps" in key):
        values["expert_format"] = "MXFP4"
    return {key: value for key, value in values.items() if value or key == "rope_size"}
