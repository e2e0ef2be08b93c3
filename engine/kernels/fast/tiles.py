"""One tile of a matrix times some tokens: the loop in which a model spends nearly all its time.

A few tokens (decode) wait on memory. Each weight is unpacked in a register and used at once, while the bytes
further on are already being fetched.

Many tokens (prefill) wait on arithmetic. The tile is unpacked once into scratch memory, and each weight that is
loaded from there serves several tokens, whose running sums stay in registers.

Quantised weights meet activations rounded to bytes, since a byte instruction does four times the work of a float one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..simd.control import either, in_steps, loop
from ..simd.instructions import (
    UNSIGNED_WEIGHTS_ONLY,
    ByteDot,
    absolute,
    across,
    lane_sum,
    nearest_integer,
    prefetch,
)
from ..simd.processor import FLOAT_TOKENS, SIMD, TILE
from ..simd.threads import in_parallel
from ..simd.values import Pointer, Value, constant, f32, i8, i32, maximum, running_sum, u8, u32, where
from .formats import FORMATS, SIGNED, Block, Floating, Quantised, weights_of

FEW_TOKENS = 8
BYTE_TOKENS = 4  # each needs two running sums: integers within a group, floats across groups
LOOK_AHEAD = 4096  # bytes; about what memory delivers while one request is on its way
WORTH_SHARING = 2**15  # weight bytes times tokens, below which starting other threads costs more than it saves


def layout_for(format: str) -> Quantised | Floating:
    layout = FORMATS[format]
    if isinstance(layout, Quantised) and layout.largest == SIGNED and UNSIGNED_WEIGHTS_ONLY:
        signed_quad = layout.quad  # flipping the top bit adds 128
        return layout._replace(largest=255, zero_point=128, quad=lambda block, i: signed_quad(block, i) ^ 0x80808080)
    return layout


def prefers_floats(layout: Quantised | Floating) -> bool:
    """Without VNNI, 64 signed bytes take AVX-512 four instructions: as many as floats, which need no scales."""
    return isinstance(layout, Floating) or (SIMD == "avx512" and layout.largest == SIGNED)


def rounded_size(inputs: Value, layout: Quantised) -> Value:
    return inputs // layout.group * (layout.group + 8)


def round_to_bytes(board: Pointer, x: Pointer, rounded: Pointer, layout: Quantised) -> None:
    """Each group of activations becomes its bytes, their step, and what their sum contributes to a product."""
    inputs, group = x.shape[-1], layout.group
    for token, _ in in_parallel(board, x.size // inputs, x.size > 2**14):
        for index in loop(inputs // group):
            values = x.load(token * inputs + index * group, group)
            step = across(maximum, absolute(values)) * (1 / 127) + lane_sum(values * 0)  # a NaN must not get lost
            whole = nearest_integer(values * where(step > 1e-30, 1 / step, 0))
            target = rounded + token * rounded_size(inputs, layout) + index * (group + 8)
            target.view(i8)[0] = whole.to(i8)
            (target + group).view(f32)[0] = step
            if layout.has_minimum:
                (target + group).view(f32)[1] = step * lane_sum(whole).to(f32)
            else:
                (target + group).view(i32)[1] = lane_sum(whole) * -layout.zero_point


def _byte_product(layout: Quantised, tile: Pointer, inputs: Value, rows: Sequence[Pointer], fetch: bool) -> list[Value]:
    sums = [running_sum(TILE) for _ in rows]
    groups = layout.weights // layout.group
    for index in loop(inputs // layout.weights):
        block = Block(tile + index * (layout.size * TILE), TILE)
        for group in range(groups):
            xs = [row + (index * groups + group) * (layout.group + 8) for row in rows]
            starts = [(x + layout.group).view(i32)[1] if layout.zero_point else constant(0, i32) for x in xs]
            dots = [ByteDot(start.spread(TILE), layout.largest) for start in starts]
            for i in range(0, layout.group, 4):
                place = group * layout.group + i
                if fetch:  # this quad's share of the block's cache lines
                    first, end = (-(-layout.size * TILE * p // (64 * layout.weights)) * 64 for p in (place, place + 4))
                    prefetch(block.start, LOOK_AHEAD + first, end - first)
                weights = layout.quad(block, place).view(i8 if layout.largest == SIGNED else u8)
                for dot, x in zip(dots, xs, strict=True):
                    dot.add(weights, (x + i).view(i32)[0].spread(TILE).view(i8))
            scale, least = layout.scales(block, group)
            for total, dot, x in zip(sums, dots, xs, strict=True):
                extras = (x + layout.group).view(f32)
                total.value += dot.total().to(f32) * (scale * extras[0])
                if least is not None:
                    total.value -= least * extras[1]
    return [total.value for total in sums]


def _float_product(layout: Floating, tile: Pointer, inputs: Value, rows: Sequence[Pointer], fetch: bool) -> list[Value]:
    sums = [running_sum(TILE) for _ in rows]
    for first, width in in_steps(inputs, [4]):
        if fetch:
            prefetch(tile + first * (layout.size * TILE), LOOK_AHEAD, width * layout.size * TILE)
        for index in (first + offset for offset in range(width)):
            weights = layout.value(Block(tile + index * (layout.size * TILE), TILE))
            for total, row in zip(sums, rows, strict=True):
                total.value += weights * row[index]
    return [total.value for total in sums]


def _unpack(layout: Quantised | Floating, tile: Pointer, inputs: Value, scratch: Pointer) -> Quantised | Floating:
    """Write the tile to scratch in a format that takes no work to read, and return that format."""
    as_floats = prefers_floats(layout)
    for index in loop(inputs // layout.weights):
        block = Block(tile + index * (layout.size * TILE), TILE)
        prefetch(block.start, LOOK_AHEAD, layout.size * TILE)
        if as_floats or isinstance(layout, Floating):
            for i, weights in enumerate(weights_of(layout, block)):
                scratch.view(f32)[(index * layout.weights + i) * TILE] = weights
            continue
        for group in range(groups := layout.weights // layout.group):
            target = scratch + (index * groups + group) * ((layout.group + 8) * TILE)
            for i in range(0, layout.group, 4):
                (target + i * TILE).view(u32)[0] = layout.quad(block, group * layout.group + i)
            for place, scales in enumerate(layout.scales(block, group)):
                if scales is not None:
                    (target + layout.group * TILE).view(f32)[place * TILE] = scales
    if as_floats or isinstance(layout, Floating):
        return FORMATS["F32"]

    def read_scales(block: Block, group: int) -> tuple[Value, Value | None]:
        least = block.word(layout.group + 4).view(f32) if layout.has_minimum else None
        return block.word(layout.group).view(f32), least

    return layout._replace(weights=layout.group, size=layout.group + 8, quad=Block.word, scales=read_scales)


class Product(NamedTuple):
    """y = x times a matrix's transpose, as pointers."""

    layout: Quantised | Floating
    x: Pointer  # float32 [..., inputs]
    rounded: Pointer  # the same rows as bytes, for quantised weights
    y: Pointer  # float32 [..., outputs]

    def multiply_tile(
        self,
        tile: Pointer,
        first_output: Value,
        tokens: Value,
        rows_of: Callable[[Value], tuple[Value, Value]],
        scratch: Pointer,
    ) -> None:
        """`rows_of(n)` says which row of x the nth token is, and which row of y."""
        inputs = self.x.shape[-1]
        for few in either(tokens <= FEW_TOKENS):
            layout, weights = (self.layout, tile) if few else (_unpack(self.layout, tile, inputs, scratch), scratch)
            widths = (4, 2) if few else (FLOAT_TOKENS, 4) if isinstance(layout, Floating) else (BYTE_TOKENS,)
            for first, width in in_steps(tokens, widths):
                sources, targets = zip(*(rows_of(first + token) for token in range(width)), strict=True)
                if isinstance(layout, Floating):
                    sums = _float_product(layout, weights, inputs, [self.x + row * inputs for row in sources], few)
                else:
                    rows = [self.rounded + row * rounded_size(inputs, layout) for row in sources]
                    sums = _byte_product(layout, weights, inputs, rows, few)
                self._store(sums, targets, first_output)

    def _store(self, sums: Sequence[Value], rows: Sequence[Value], first_output: Value) -> None:
        outputs = self.y.shape[-1]
        for whole in either(first_output + TILE <= outputs):
            for total, row in zip(sums, rows, strict=True):
                target = self.y + row * outputs + first_output
                if whole:
                    target[0] = total
                else:  # the matrix's last tile is padded with rows that don't exist
                    target.store_first(outputs - first_output, total)
