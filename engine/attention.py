"""Attention: each token looks back at the keys of the tokens so far, and takes a blend of their values.

Axes: T new tokens, W the model's width, H query heads, K key-value heads, D the head size.
"""

from dataclasses import dataclass

from .kernels.operands import KVCache, Matrix
from .kernels.reference import Array, attention, cache_write, projection, rms_norm, rope, sigmoid_gate
from .rotary import Rotary
from .seam import Seam


@dataclass(frozen=True, eq=False)
class Attention:
    attn_q: Matrix
    attn_k: Matrix
    attn_v: Matrix
    attn_q_norm: Array | None
    attn_k_norm: Array | None
    attn_q_gate: Matrix | None
    attn_output: Matrix
    rotary: Rotary
    head_size: int
    score_scale: float
    window: int | None  # how many tokens each can see, itself included
    epsilon: float

    def __call__(self, run: Seam, x: Array, cache: KVCache) -> Array:  # [T, W] -> [T, W]
        T, D = len(x), self.head_size
        queries = run("attn_q", projection, x, self.attn_q).reshape(T, -1, D)  # [T, H, D]
        keys = run("attn_k", projection, x, self.attn_k).reshape(T, -1, D)  # [T, K, D]
        values = run("attn_v", projection, x, self.attn_v).reshape(T, -1, D)  # [T, K, D]
        if self.attn_q_norm is not None and self.attn_k_norm is not None:
            queries = run("attn_q_norm", rms_norm, queries, self.attn_q_norm, self.epsilon)
            keys = run("attn_k_norm", rms_norm, keys, self.attn_k_norm, self.epsilon)

        # Both turn by their position, so a score depends only on how far apart two tokens are.
        cos, sin = self.rotary.angles(cache.length, T)
        queries = run("rope_q", rope, queries, cos, sin, self.rotary.adjacent)
        keys = run("rope_k", rope, keys, cos, sin, self.rotary.adjacent)

        run("cache_write", cache_write, keys, values, cache)
        mixed = run("attention", attention, queries, cache, self.score_scale).reshape(T, -1)  # [T, H * D]
        if self.attn_q_gate is not None:
            gate = run("attn_q_gate", projection, x, self.attn_q_gate)
            mixed = run("attn_gating", sigmoid_gate, mixed, gate)
        return run("attn_output", projection, mixed, self.attn_output)

    def new_state(self, cache_format: str) -> KVCache:
        return KVCache(self.attn_k.outputs // self.head_size, self.head_size, cache_format, self.window)
