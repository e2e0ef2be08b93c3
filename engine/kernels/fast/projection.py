"""A matrix times every token. Threads share out the tiles, so each weight is fetched by one core only."""

import numpy as np

from .. import reference
from ..operands import Matrix
from ..simd.compiler import kernel_family
from ..simd.control import when
from ..simd.processor import TILE
from ..simd.threads import BOARD, in_parallel
from ..simd.values import Pointer, ceil_divide, constant, flag, minimum
from .formats import Quantised
from .tiles import FEW_TOKENS, WORTH_SHARING, Product, layout_for, prefers_floats, round_to_bytes

BATCH = 132  # tokens that visit every tile before the next ones start, so that their activations stay in the L2 cache


class Spare:
    """Memory for activations rounded to bytes, kept from one operation to the next."""

    memory = np.empty(0, np.uint8)

    @classmethod
    def for_rounding(cls, x: np.ndarray) -> np.ndarray:
        if len(cls.memory) < 2 * x.size:
            cls.memory = np.empty(2 * x.size, np.uint8)
        return cls.memory


@kernel_family
def _projection(board: Pointer, tiles: Pointer, x: Pointer, rounded: Pointer, y: Pointer, *, format: str) -> None:
    layout, tokens, (tile_count, tile_bytes) = layout_for(format), x.shape[0], tiles.shape
    last_batch = (tokens - 1) % BATCH + 1
    if isinstance(layout, Quantised):
        with when(last_batch <= FEW_TOKENS if prefers_floats(layout) else constant(1, flag)):
            round_to_bytes(board, x, rounded, layout)
    items = ceil_divide(tokens, BATCH) * tile_count
    for item, scratch in in_parallel(board, items, tiles.size * tokens > WORTH_SHARING):
        first, tile = item // tile_count * BATCH, item % tile_count
        Product(layout, x, rounded, y).multiply_tile(
            tiles + tile * tile_bytes,
            tile * TILE,
            minimum(tokens - first, BATCH),
            lambda token, first=first: (first + token, first + token),
            scratch,
        )


def projection(x: np.ndarray, weight: Matrix) -> np.ndarray:
    if weight.packed is None:
        return reference.projection(x, weight)
    y = np.empty((len(x), weight.outputs), np.float32)
    _projection(weight.format)(BOARD, weight.packed, x, Spare.for_rounding(x), y)
    if weight.bias is not None:
        y += weight.bias
    return y
