"""The fast twin of every kernel in reference.py: numba, with explicit vectors, on the weights as they are stored."""

import numpy as np

from ..simd.processor import SIMD
from ..simd.tape import Tape, compile_player
from ..simd.threads import TEAM
from .attention import attention, cache_write
from .elementwise import expert_mix, geglu, residual, rms_norm, rope, scale, sigmoid, sigmoid_gate, swiglu, unit_norm
from .experts import expert_projection, router
from .packing import embedding, pack
from .projection import projection
from .recurrent import convolution, decay, delta_rule

__all__ = [
    "SIMD",
    "Tape",
    "attention",
    "cache_write",
    "compile_player",
    "convolution",
    "decay",
    "delta_rule",
    "embedding",
    "expert_mix",
    "expert_projection",
    "geglu",
    "pack",
    "projection",
    "residual",
    "rms_norm",
    "rope",
    "router",
    "scale",
    "sigmoid",
    "sigmoid_gate",
    "swiglu",
    "unit_norm",
    "use_threads",
]

use_threads = TEAM.use

# Having freed one block this large, glibc keeps smaller ones for reuse. Otherwise it hands each of prefill's
# activations back to the system, and every operation waits for fresh pages.
np.empty(30 * 2**20, np.uint8)
