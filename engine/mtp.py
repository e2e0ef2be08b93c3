"""Multi-token prediction: one extra layer that guesses the token after next, cheaply enough to draft with."""

from dataclasses import dataclass

import numpy as np

from ..trace.names import NO_LAYER
from .kernels.operands import Matrix
from .kernels.reference import Array, embedding, projection, rms_norm
from .seam import Seam
from .transformer import Block, LayerState


@dataclass(frozen=True, eq=False)
class MultiTokenBlock:
    token_embd: Matrix
    output_norm: Array  # the model's own
    enorm: Array
    hnorm: Array
    eh_proj: Matrix
    block: Block
    shared_head_norm: Array
    output: Matrix
    layer: int

    def __call__(self, run: Seam, next_ids: Array, hidden: Array, cache: LayerState, from_model: bool) -> Array:
        """Row t joins the state after token t [T, W] with token t + 1 [T], and leads to a guess at token t + 2."""
        epsilon = self.block.epsilon
        embedded = run("token_embd", embedding, next_ids, self.token_embd)
        embedded = run("enorm", rms_norm, embedded, self.enorm, epsilon)
        if from_model:  # the block's own states come from `predict`, already normalised
            hidden = run("output_norm", rms_norm, hidden, self.output_norm, epsilon)
        hidden = run("hnorm", rms_norm, hidden, self.hnorm, epsilon)
        stream = run("eh_proj", projection, np.hstack([embedded, hidden]), self.eh_proj)
        run.layer = self.layer
        stream = self.block(run, stream, cache)
        run.layer = NO_LAYER
        return stream

    def predict(self, run: Seam, stream: Array) -> tuple[Array, Array]:
        """The logits [T, vocabulary], and the state [T, W] from which to guess one token further."""
        hidden = run("shared_head_norm", rms_norm, stream, self.shared_head_norm, self.block.epsilon)
        return run("output", projection, hidden, self.output), hidden
