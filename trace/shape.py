"""A model's shape: everything that its cost depends on, and none of its values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .errors import TraceError
from .names import NO_LAYER

if TYPE_CHECKING:
    from .shape_gguf import StoredTensor

_LARGEST = {"file_bytes": 2**90, "max_context": 2**63, "window": 2**63}  # other sizes are multiplied in 64 bits


class Storage(NamedTuple):
    """How a matrix is stored."""

    format: str
    bits: float  # for each weight, with its share of the block's scales


class Matrix(NamedTuple):
    """The weights of one operation: `copies` matrices (one for each expert) of `inputs` by `outputs`."""

    layer: int
    name: str
    inputs: int
    outputs: int
    copies: int = 1

    @property
    def key(self) -> str:
        return self.name if self.layer == NO_LAYER else f"blk.{self.layer}.{self.name}"

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.copies


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The dimensions and parts of a model, and the format of each of its matrices."""

    name: str
    architecture: str
    layer_kinds: str  # a letter for each layer: A full attention, S sliding window, D Gated DeltaNet
    width: int
    vocab: int
    max_context: int
    tied: bool = False  # the embedding table is also the output head

    heads: int
    kv_heads: int
    head_size: int
    rope_size: int  # how many of a head's values turn; 0 with learned positions
    window: int = 0  # positions that an S layer sees, the token's own included
    attention_gate: bool = False
    qk_norm: bool = False

    delta_key_heads: int = 0
    delta_value_heads: int = 0
    delta_key_size: int = 0
    delta_value_size: int = 0
    conv_length: int = 0

    ffn: int = 0
    activation: Literal["swiglu", "geglu", "gelu"] = "swiglu"  # gelu has no gate matrix
    experts: int = 0
    active_experts: int = 0
    expert_ffn: int = 0
    shared_ffn: int = 0
    dense_layers: int = 0  # leading layers of a mixture that have no experts

    post_norms: bool = False  # a norm after each half of a layer, as well as before
    embedding_scale: bool = False
    residual_scale: bool = False
    logit_scale: bool = False
    biases: tuple[str, ...] = ()  # the projections that add one
    mtp: bool = False  # has a multi-token-prediction block, numbered after the last layer

    quant: str = ""  # a label for the mix of formats
    file_bytes: int = 0  # all the tensors in the file
    storage: dict[str, Storage] = field(default_factory=dict, hash=False, repr=False)  # by Matrix.key
    source: str = ""

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any], tensors: Mapping[str, StoredTensor], name: str = "") -> ModelShape:
        """From a GGUF header, with the real format of every matrix."""
        from .shape_gguf import read_shape

        return read_shape(metadata, tensors, name)

    def to_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return values | {"biases": list(self.biases), "storage": {k: list(v) for k, v in self.storage.items()}}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> ModelShape:
        try:
            storage = {key: Storage(str(format), float(bits)) for key, (format, bits) in values["storage"].items()}
            shape = cls(**{**values, "biases": tuple(values["biases"]), "storage": storage})
            for each in fields(cls):
                value, kind = getattr(shape, each.name), {"int": int, "bool": bool, "str": str}.get(str(each.type))
                if kind and (not isinstance(value, kind) or (isinstance(value, int) and value < 0)):
                    raise ValueError(f"its {each.name} is {value!r}")
                if kind is int and value > _LARGEST.get(each.name, 2**24):
                    raise ValueError(f"its {each.name} is {value:,}, which no model has")
            for matrix in shape.matrices():
                if max(matrix.inputs, matrix.outputs) > 2**26 or shape.stored_bytes(matrix) > 2**60:
                    raise ValueError(f"its {matrix.key} is larger than any model's")
        except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
            raise TraceError(f"This is not a model's shape: {error}.") from error
        return shape

    @property
    def layers(self) -> int:
        return len(self.layer_kinds)

    @property
    def conv_channels(self) -> int:
        """DeltaNet's queries, keys and values, side by side."""
        return 2 * self.delta_key_heads * self.delta_key_size + self.delta_value_heads * self.delta_value_size

    @property
    def parameters(self) -> int:
        """The weights in matrices, which leaves out norms and biases."""
        return sum(matrix.parameters for matrix in self.matrices())

    def kind(self, layer: int) -> str:
        return self.layer_kinds[layer] if layer < self.layers else "A"

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer >= self.dense_layers

    def stored_bytes(self, matrix: Matrix) -> int:
        return round(matrix.parameters * self.storage[matrix.key].bits / 8)

    def matrices(self) -> Iterator[Matrix]:
        """Every matrix in the model, with fused tensors as their parts."""
        yield Matrix(NO_LAYER, "token_embd", self.width, self.vocab)
        for layer in range(self.layers + self.mtp):
            yield from self.layer_matrices(layer)
        if not self.tied:
            yield Matrix(NO_LAYER, "output", self.width, self.vocab)

    def layer_matrices(self, layer: int) -> list[Matrix]:
        width = self.width
        sizes: dict[str, tuple[int, ...]] = {"eh_proj": (2 * width, width)} if layer == self.layers else {}
        if self.kind(layer) == "D":
            heads, values = self.delta_value_heads, self.delta_value_heads * self.delta_value_size
            sizes |= {"attn_qkv": (width, self.conv_channels), "attn_gate": (width, values), "ssm_out": (values, width)}
            sizes |= {"ssm_alpha": (width, heads), "ssm_beta": (width, heads)}
        else:
            queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
            sizes |= {"attn_q": (width, queries), "attn_k": (width, keys), "attn_v": (width, keys)}
            sizes |= {"attn_q_gate": (width, queries)} if self.attention_gate else {}
            sizes |= {"attn_output": (queries, width)}

        def feed_forward(suffix: str, hidden: int, copies: int = 1) -> None:
            if self.activation != "gelu":
                sizes[f"ffn_gate{suffix}"] = (width, hidden, copies)
            sizes[f"ffn_up{suffix}"] = (width, hidden, copies)
            sizes[f"ffn_down{suffix}"] = (hidden, width, copies)

        if self.has_experts(layer):
            sizes["router"] = (width, self.experts)
            feed_forward("_exps", self.expert_ffn, self.experts)
            if self.shared_ffn:
                feed_forward("_shexp", self.shared_ffn)
                sizes["ffn_gate_inp_shexp"] = (width, 1)
        else:
            feed_forward("", self.ffn)
        return [Matrix(layer, name, *size) for name, size in sizes.items()]
