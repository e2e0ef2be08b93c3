"""The part of a layer that works on each token alone: one wide network, or a few small ones chosen from many.

Axes: T tokens, W the model's width, F the inner width, k the experts chosen for each token.
"""

from dataclasses import dataclass

from .kernels.operands import Matrix
from .kernels.reference import (
    Array,
    expert_mix,
    expert_projection,
    geglu,
    projection,
    residual,
    router,
    sigmoid_gate,
    swiglu,
)
from .seam import Seam


@dataclass(frozen=True, eq=False)
class FeedForward:
    ffn_gate: Matrix
    ffn_up: Matrix
    ffn_down: Matrix
    gelu: bool  # the gate's curve is GELU, or else SiLU

    def __call__(self, run: Seam, x: Array) -> Array:  # [T, W] -> [T, W]
        gate = run("ffn_gate", projection, x, self.ffn_gate)  # [T, F]
        up = run("ffn_up", projection, x, self.ffn_up)  # [T, F]
        hidden = run("ffn_geglu", geglu, gate, up) if self.gelu else run("ffn_swiglu", swiglu, gate, up)
        return run("ffn_down", projection, hidden, self.ffn_down)


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """An expert that every token visits, with a gate that says how much of it to take."""

    ffn_gate_shexp: Matrix
    ffn_up_shexp: Matrix
    ffn_down_shexp: Matrix
    ffn_gate_inp_shexp: Matrix

    def __call__(self, run: Seam, x: Array) -> Array:  # [T, W] -> [T, W]
        gate = run("ffn_gate_shexp", projection, x, self.ffn_gate_shexp)
        up = run("ffn_up_shexp", projection, x, self.ffn_up_shexp)
        hidden = run("shared_swiglu", swiglu, gate, up)
        output = run("ffn_down_shexp", projection, hidden, self.ffn_down_shexp)
        amount = run("ffn_gate_inp_shexp", projection, x, self.ffn_gate_inp_shexp)  # [T, 1]
        return run("shared_gating", sigmoid_gate, output, amount)


@dataclass(frozen=True, eq=False)
class Experts:
    """A mixture of experts. Those that no token chooses are never read, which is the whole saving."""

    ffn_gate_inp: Matrix
    ffn_gate_exps: Matrix
    ffn_up_exps: Matrix
    ffn_down_exps: Matrix
    shared: SharedExpert | None
    chosen: int

    def __call__(self, run: Seam, x: Array) -> Array:  # [T, W] -> [T, W]
        shares, experts = run("router", router, x, self.ffn_gate_inp, self.chosen)  # [T, k] twice
        for_all = x[:, None]  # [T, 1, W]: a token's experts all get the same input
        gate = run("ffn_gate_exps", expert_projection, for_all, self.ffn_gate_exps, experts)  # [T, k, F]
        up = run("ffn_up_exps", expert_projection, for_all, self.ffn_up_exps, experts)  # [T, k, F]
        hidden = run("expert_swiglu", swiglu, gate, up)
        outputs = run("ffn_down_exps", expert_projection, hidden, self.ffn_down_exps, experts)  # [T, k, W]
        mixed = run("expert_mix", expert_mix, outputs, shares)
        if self.shared is not None:
            mixed = run("shared_add", residual, mixed, self.shared(run, x), 1.0)
        return mixed
