"""Gated DeltaNet: in place of a cache that grows, a memory of fixed size that every token edits.

For each token the memory fades, recalls what it holds for the token's key, is corrected towards the token's
value, and is read with the token's query. Those four lines are `delta_rule` in kernels/reference.py.

Axes: T new tokens, W the model's width, J key heads of size A, V value heads of size B,
C = 2 J A + V B channels, L the convolution's length.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .kernels.operands import Matrix
from .kernels.reference import Array, convolution, decay, delta_rule, projection, rms_norm, sigmoid, swiglu, unit_norm
from .seam import Seam


class Undo(NamedTuple):
    """The state before a pass, and the pass's inputs. A memory can't forget a token, but it can replay the others."""

    length: int
    recent: Array
    memory: Array
    inputs: tuple[Array, Array, Array]


@dataclass(eq=False)
class DeltaState:
    """Kernels return new arrays and leave these alone, so to keep a state is only to keep a reference."""

    recent: Array  # [L - 1, C]: the convolution's last inputs
    memory: Array  # [V, A, B]
    length: int = 0
    undo: list[Undo] | None = None  # kept only while tokens are tentative

    @property
    def nbytes(self) -> int:
        return self.recent.nbytes + self.memory.nbytes

    def can_rewind(self, length: int) -> bool:
        return self.length <= length or bool(self.undo and self.undo[0].length <= length)


@dataclass(frozen=True, eq=False)
class DeltaNet:
    attn_qkv: Matrix
    ssm_alpha: Matrix
    ssm_beta: Matrix
    ssm_conv1d: Array  # [L, C]
    ssm_dt: Array
    ssm_a: Array
    ssm_norm: Array
    attn_gate: Matrix
    ssm_out: Matrix
    key_heads: int
    key_size: int
    epsilon: float

    def __call__(self, run: Seam, x: Array, state: DeltaState) -> Array:  # [T, W] -> [T, W]
        channels = run("attn_qkv", projection, x, self.attn_qkv)  # [T, C]
        alpha = run("ssm_alpha", projection, x, self.ssm_alpha)  # [T, V]
        beta = run("ssm_beta", projection, x, self.ssm_beta)  # [T, V]
        if state.undo is not None:
            state.undo.append(Undo(state.length, state.recent, state.memory, (channels, alpha, beta)))
        read = self.remember(run, state, channels, alpha, beta)  # [T, V, B]

        read = run("ssm_norm", rms_norm, read, self.ssm_norm, self.epsilon).reshape(len(x), -1)
        gate = run("attn_gate", projection, x, self.attn_gate)
        return run("ssm_out", projection, run("ssm_gating", swiglu, gate, read), self.ssm_out)

    def remember(self, run: Seam, state: DeltaState, channels: Array, alpha: Array, beta: Array) -> Array:
        """Fold T tokens into the state, and return what each of them reads from it."""
        T, V, JA = len(channels), len(self.ssm_a), self.key_heads * self.key_size
        channels, state.recent = run("ssm_conv1d", convolution, channels, self.ssm_conv1d, state.recent)
        queries = channels[:, :JA].reshape(T, self.key_heads, -1)  # [T, J, A]
        keys = channels[:, JA : 2 * JA].reshape(T, self.key_heads, -1)  # [T, J, A]
        values = channels[:, 2 * JA :].reshape(T, V, -1)  # [T, V, B]
        queries = run("ssm_q_norm", unit_norm, queries, self.epsilon)
        keys = run("ssm_k_norm", unit_norm, keys, self.epsilon)
        decays = run("ssm_decay", decay, alpha, self.ssm_dt, self.ssm_a)  # how much of the memory survives
        strengths = run("ssm_strength", sigmoid, beta)  # how much of the error is corrected
        read, state.memory = run("delta_rule", delta_rule, queries, keys, values, decays, strengths, state.memory)
        state.length += T
        return read

    def new_state(self, cache_format: str) -> DeltaState:
        length, channels = self.ssm_conv1d.shape
        memory = np.zeros((len(self.ssm_a), self.key_size, len(self.ssm_norm)), np.float32)
        return DeltaState(np.zeros((length - 1, channels), np.float32), memory)
