"""The estimator's formulas: the bytes and FLOPs of each operation, from a model's shape alone.

docs/counting.md tabulates them. Token counts are arrays with an entry for each pass, so that one call works out an
operation for every pass of a request.
"""

from typing import NamedTuple

import numpy as np

from .errors import TraceError
from .names import NO_LAYER
from .shape import Matrix, ModelShape

Count = int | np.ndarray

FLOAT = 4  # bytes of an activation, a norm weight, a token id or a value of DeltaNet's state
CACHE_BYTES = {"F32": 4.0, "F16": 2.0, "Q8_0": 34 / 32, "Q4_0": 18 / 32}  # of one cached key or value


class Step(NamedTuple):
    """One operation, in every pass at once."""

    name: str
    rows: Count
    inner: Count
    outer: Count
    flops: Count = 0
    weight_bytes: Count = 0
    cache_bytes: Count = 0
    activation_bytes: Count = 0
    written_bytes: Count = 0
    format: str = ""


def expected_experts(experts: int, active: int, tokens: Count) -> np.ndarray:
    """How many distinct experts some tokens reach, if each token picks evenly and independently."""
    return experts * (1 - np.power(1 - active / experts, tokens))


def _whole(size: np.ndarray) -> np.ndarray:
    return np.rint(size).astype(np.int64)


class Formulas:
    """The operations of passes that carry `tokens` new tokens after `position` cached ones."""

    def __init__(self, shape: ModelShape, tokens: np.ndarray, position: np.ndarray, cache_format: str) -> None:
        if cache_format not in CACHE_BYTES:
            raise TraceError(f"There is no cache format {cache_format!r}. Use one of {', '.join(CACHE_BYTES)}.")
        self.shape, self.tokens, self.position, self.cache_format = shape, tokens, position, cache_format

    # The parts of a pass, in the order that they run.

    def start(self) -> list[Step]:
        steps = [self.embedding(NO_LAYER)]
        if self.shape.embedding_scale:
            steps.append(self.elementwise("embedding_scale", self.shape.width, flops_each=1))
        return steps

    def layer(self, layer: int) -> list[Step]:
        shape = self.shape
        matrices = {matrix.name: matrix for matrix in shape.layer_matrices(layer)}
        mixer = self.deltanet(matrices) if shape.kind(layer) == "D" else self.attention_mixer(matrices, layer)
        feed_forward = self.experts(matrices) if shape.has_experts(layer) else self.dense(matrices)
        add_flops = 2 if shape.residual_scale else 1
        return [
            self.rms_norm("attn_norm", shape.width),
            *mixer,
            *([self.rms_norm("post_attention_norm", shape.width)] if shape.post_norms else []),
            self.elementwise("attn_residual", shape.width, add_flops, operands=2),
            self.rms_norm("ffn_norm", shape.width),
            *feed_forward,
            *([self.rms_norm("post_ffw_norm", shape.width)] if shape.post_norms else []),
            self.elementwise("ffn_residual", shape.width, add_flops, operands=2),
        ]

    def head(self, *, mtp: bool) -> list[Step]:
        """The output head; `tokens` is here the positions whose logits are needed."""
        shape = self.shape
        table = Matrix(shape.layers if mtp else NO_LAYER, "output", shape.width, shape.vocab)
        if table.key not in shape.storage:
            table = table._replace(layer=NO_LAYER, name="token_embd" if shape.tied else "output")
        return [
            self.rms_norm("shared_head_norm" if mtp else "output_norm", shape.width),
            self.projection(table)._replace(name="output"),
            *([self.elementwise("logit_scale", shape.vocab, flops_each=1)] if shape.logit_scale and not mtp else []),
        ]

    def mtp_start(self) -> list[Step]:
        """Joins the next token's embedding to a state. `output_norm` applies only to states from the model itself."""
        width, block = self.shape.width, self.shape.layers
        norms = [self.rms_norm(name, width) for name in ("enorm", "output_norm", "hnorm")]
        return [self.embedding(block), *norms, self.projection(Matrix(block, "eh_proj", 2 * width, width))]

    def attention_mixer(self, matrices: dict[str, Matrix], layer: int) -> list[Step]:
        shape = self.shape
        both = (("q", shape.heads), ("k", shape.kv_heads))
        steps = [self.projection(matrices[name]) for name in ("attn_q", "attn_k", "attn_v")]
        if shape.qk_norm:
            steps += [self.rms_norm(f"attn_{side}_norm", shape.head_size, heads) for side, heads in both]
        if shape.rope_size:
            steps += [self.rope(f"rope_{side}", heads) for side, heads in both]
        steps += [self.cache_write(), self.attention(layer)]
        if shape.attention_gate:
            size = shape.heads * shape.head_size
            steps += [self.projection(matrices["attn_q_gate"]), self.sigmoid_gate("attn_gating", size, gates=size)]
        return [*steps, self.projection(matrices["attn_output"])]

    def deltanet(self, matrices: dict[str, Matrix]) -> list[Step]:
        heads, size = self.shape.delta_value_heads, self.shape.delta_value_size
        return [
            *(self.projection(matrices[name]) for name in ("attn_qkv", "ssm_alpha", "ssm_beta")),
            *self.recurrence(),
            self.rms_norm("ssm_norm", size, heads),
            self.projection(matrices["attn_gate"]),
            self.activation("ssm_gating", heads * size, "swiglu"),
            self.projection(matrices["ssm_out"]),
        ]

    def recurrence(self) -> list[Step]:
        """The part of DeltaNet that changes its state, which is also what a rollback replays."""
        heads = self.shape.delta_value_heads
        return [
            self.convolution(),
            self.unit_norm("ssm_q_norm"),
            self.unit_norm("ssm_k_norm"),
            self.elementwise("ssm_decay", heads, flops_each=6)._replace(weight_bytes=2 * FLOAT * heads),
            self.elementwise("ssm_strength", heads, flops_each=4),
            self.delta_rule(),
        ]

    def dense(self, matrices: dict[str, Matrix]) -> list[Step]:
        shape = self.shape
        return [
            *(self.projection(matrices[name]) for name in ("ffn_gate", "ffn_up") if name in matrices),
            self.activation(f"ffn_{shape.activation}", shape.ffn, shape.activation),
            self.projection(matrices["ffn_down"]),
        ]

    def experts(self, matrices: dict[str, Matrix]) -> list[Step]:
        shape = self.shape
        steps = [
            self.router(matrices["router"]),
            self.expert_projection(matrices["ffn_gate_exps"], inputs_per_token=1),
            self.expert_projection(matrices["ffn_up_exps"], inputs_per_token=1),
            self.activation("expert_swiglu", shape.active_experts * shape.expert_ffn, "swiglu"),
            self.expert_projection(matrices["ffn_down_exps"], inputs_per_token=shape.active_experts),
            self.expert_mix(),
        ]
        if shape.shared_ffn:
            steps += [
                self.projection(matrices["ffn_gate_shexp"]),
                self.projection(matrices["ffn_up_shexp"]),
                self.activation("shared_swiglu", shape.shared_ffn, "swiglu"),
                self.projection(matrices["ffn_down_shexp"]),
                self.projection(matrices["ffn_gate_inp_shexp"]),
                self.sigmoid_gate("shared_gating", shape.width, gates=1),
                self.elementwise("shared_add", shape.width, flops_each=1, operands=2),
            ]
        return steps

    # One formula for each kind of operation.

    def elementwise(self, name: str, size: int, flops_each: int, operands: int = 1) -> Step:
        """Reads `operands` arrays of [tokens, size] and writes one. Other formulas say how they differ from it."""
        values = self.tokens * size
        read, written = operands * FLOAT * values, FLOAT * values
        return Step(name, self.tokens, 0, size, flops_each * values, activation_bytes=read, written_bytes=written)

    def activation(self, name: str, size: int, function: str) -> Step:
        flops_each, operands = {"swiglu": (6, 2), "geglu": (10, 2), "gelu": (9, 1)}[function]
        return self.elementwise(name, size, flops_each, operands)

    def embedding(self, layer: int) -> Step:
        width, storage = self.shape.width, self.shape.storage
        stored = storage.get(f"blk.{layer}.token_embd", storage["token_embd"])
        return self.elementwise("token_embd", width, flops_each=0)._replace(
            weight_bytes=self.tokens * round(width * stored.bits / 8),
            activation_bytes=FLOAT * self.tokens,
            format=stored.format,
        )

    def rms_norm(self, name: str, size: int, vectors: int = 1) -> Step:
        return self.elementwise(name, vectors * size, flops_each=0)._replace(
            inner=size, flops=self.tokens * vectors * (4 * size + 3), weight_bytes=FLOAT * size
        )

    def unit_norm(self, name: str) -> Step:
        vectors, size = self.shape.delta_key_heads, self.shape.delta_key_size
        return self.elementwise(name, vectors * size, flops_each=0)._replace(
            inner=size, flops=self.tokens * vectors * (3 * size + 2)
        )

    def projection(self, matrix: Matrix) -> Step:
        bias = matrix.name in self.shape.biases
        return self.elementwise(matrix.name, matrix.outputs, flops_each=2 * matrix.inputs + bias)._replace(
            inner=matrix.inputs,
            weight_bytes=self.shape.stored_bytes(matrix) + bias * FLOAT * matrix.outputs,
            activation_bytes=FLOAT * self.tokens * matrix.inputs,
            format=self.shape.storage[matrix.key].format,
        )

    def rope(self, name: str, heads: int) -> Step:
        turning, size = self.shape.rope_size, heads * self.shape.head_size
        return self.elementwise(name, size, flops_each=0)._replace(
            inner=turning,
            flops=3 * turning * heads * self.tokens,
            activation_bytes=FLOAT * self.tokens * (size + turning),
        )

    def cache_write(self) -> Step:
        size = 2 * self.shape.kv_heads * self.shape.head_size
        return self.elementwise("cache_write", size, flops_each=0)._replace(
            written_bytes=_whole(self.tokens * size * CACHE_BYTES[self.cache_format]), format=self.cache_format
        )

    def attention(self, layer: int) -> Step:
        """The only operation whose cost depends on the position."""
        shape, tokens, position = self.shape, self.tokens, self.position
        window = shape.window if shape.kind(layer) == "S" else position + tokens
        visible = np.minimum(position, window - 1) + tokens
        # The first tokens each see one position more than the last; once the window is full, each sees a whole window.
        growing = np.clip(window - position, 0, tokens)
        pairs = growing * position + growing * (growing + 1) // 2 + (tokens - growing) * window
        return self.elementwise("attention", shape.heads * shape.head_size, flops_each=0)._replace(
            inner=visible,
            flops=shape.heads * pairs * (4 * shape.head_size + 5),
            cache_bytes=_whole(2 * visible * shape.kv_heads * shape.head_size * CACHE_BYTES[self.cache_format]),
            format=self.cache_format,
        )

    def sigmoid_gate(self, name: str, size: int, gates: int) -> Step:
        return self.elementwise(name, size, flops_each=0)._replace(
            flops=self.tokens * (4 * gates + size), activation_bytes=FLOAT * self.tokens * (size + gates)
        )

    def router(self, matrix: Matrix) -> Step:
        width, experts, active = self.shape.width, self.shape.experts, self.shape.active_experts
        return self.projection(matrix)._replace(
            flops=self.tokens * (2 * width * experts + 4 * experts + 2 * active),
            written_bytes=2 * FLOAT * self.tokens * active,
        )

    def expert_projection(self, matrix: Matrix, inputs_per_token: int) -> Step:
        shape = self.shape
        rows = self.tokens * shape.active_experts
        distinct = expected_experts(shape.experts, shape.active_experts, self.tokens)
        return Step(
            matrix.name,
            rows,
            matrix.inputs,
            matrix.outputs,
            flops=2 * rows * matrix.inputs * matrix.outputs,
            weight_bytes=_whole(distinct * shape.stored_bytes(matrix._replace(copies=1))),
            activation_bytes=FLOAT * (self.tokens * inputs_per_token * matrix.inputs + rows),
            written_bytes=FLOAT * rows * matrix.outputs,
            format=shape.storage[matrix.key].format,
        )

    def expert_mix(self) -> Step:
        width, active = self.shape.width, self.shape.active_experts
        return self.elementwise("expert_mix", width, flops_each=2 * active)._replace(
            inner=active, activation_bytes=FLOAT * self.tokens * active * (width + 1)
        )

    def convolution(self) -> Step:
        channels, length = self.shape.conv_channels, self.shape.conv_length
        state = FLOAT * channels * (length - 1)
        return self.elementwise("ssm_conv1d", channels, flops_each=2 * length + 5)._replace(
            inner=length,
            weight_bytes=FLOAT * channels * length,
            cache_bytes=state,
            written_bytes=FLOAT * self.tokens * channels + state,
        )

    def delta_rule(self) -> Step:
        shape = self.shape
        key_size, values = shape.delta_key_size, shape.delta_value_heads * shape.delta_value_size
        state = FLOAT * key_size * values
        return self.elementwise("delta_rule", values, flops_each=7 * key_size + 3)._replace(
            inner=key_size,
            cache_bytes=state,
            activation_bytes=FLOAT * self.tokens * (shape.conv_channels + 2 * shape.delta_value_heads),
            written_bytes=FLOAT * self.tokens * values + state,
        )
