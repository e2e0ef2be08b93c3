"""The forward pass. Start reading here.

Axes: T new tokens, W the model's width. `run` executes one operation and records it: see seam.py.
If you add a print here, set CUTAWAY_TAPE=0 to see it for every token: taping.py says why.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..trace.names import NO_LAYER
from .attention import Attention
from .deltanet import DeltaNet, DeltaState
from .feed_forward import Experts, FeedForward
from .kernels.operands import KVCache, Matrix
from .kernels.reference import Array, embedding, projection, residual, rms_norm, scale
from .seam import Seam

LayerState = KVCache | DeltaState


@dataclass(frozen=True, eq=False)
class Block:
    """One layer: the mixer moves information between tokens, then the feed-forward part works on each alone."""

    attn_norm: Array
    mixer: Attention | DeltaNet
    post_attention_norm: Array | None
    ffn_norm: Array
    feed_forward: FeedForward | Experts
    post_ffw_norm: Array | None
    epsilon: float
    residual_scale: float

    def __call__(self, run: Seam, stream: Array, state: LayerState) -> Array:  # [T, W] -> [T, W]
        x = run("attn_norm", rms_norm, stream, self.attn_norm, self.epsilon)
        update = self.mixer(run, x, state)  # pyright: ignore[reportArgumentType]
        if self.post_attention_norm is not None:
            update = run("post_attention_norm", rms_norm, update, self.post_attention_norm, self.epsilon)
        stream = run("attn_residual", residual, stream, update, self.residual_scale)

        x = run("ffn_norm", rms_norm, stream, self.ffn_norm, self.epsilon)
        update = self.feed_forward(run, x)
        if self.post_ffw_norm is not None:
            update = run("post_ffw_norm", rms_norm, update, self.post_ffw_norm, self.epsilon)
        return run("ffn_residual", residual, stream, update, self.residual_scale)


@dataclass(frozen=True, eq=False)
class Transformer:
    token_embd: Matrix
    blocks: Sequence[Block]
    output_norm: Array
    output: Matrix  # often the embedding table again
    epsilon: float
    embedding_scale: float
    logit_scale: float

    def __call__(self, run: Seam, ids: Array, states: Sequence[LayerState], skip: Collection[int] = ()) -> Array:
        """Token ids [T] to the residual stream after the last layer [T, W]."""
        stream = run("token_embd", embedding, ids, self.token_embd)
        if self.embedding_scale != 1:
            stream = run("embedding_scale", scale, stream, self.embedding_scale)
        for layer, block in enumerate(self.blocks):
            if layer not in skip:
                run.layer = layer
                stream = block(run, stream, states[layer])
        run.layer = NO_LAYER
        return stream

    def predict(self, run: Seam, stream: Array) -> Array:
        """The residual stream [T, W] to a score for every token that could come next [T, vocabulary]."""
        x = run("output_norm", rms_norm, stream, self.output_norm, self.epsilon)
        logits = run("output", projection, x, self.output)
        if self.logit_scale != 1:
            logits = run("logit_scale", scale, logits, self.logit_scale)
        return logits
