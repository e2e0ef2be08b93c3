"""Made-up operands for the micro-benchmarks. No weight of a real model is ever touched here."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from ..trace.local import Benchmark
from ..weights.formats import FORMATS
from .attention import Attention
from .feed_forward import Experts, FeedForward
from .kernels.operands import KVCache, Matrix
from .rotary import Rotary, frequencies
from .transformer import Block

Operands = tuple[Any, ...]

# Close together at first, where decode and a verifying pass lie and where kernels change their method.
PRODUCT_TOKENS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 128, 512)
EXPERT_TOKENS = (1, 3, 8, 24, 64, 128, 512)
FEW_PRODUCT_TOKENS = (1, 4, 32, 256)
MATRICES = ((128, 2**13), (512, 2**17), (768, 2**20), (1536, 2**22))  # inputs, and bytes
EXPERTS, CHOSEN = 16, 4
ATTENTION_TOKENS, DEPTHS = (1, 4, 16, 128), (0, 192, 768, 2304)
SMALL_TOKENS, WIDTHS = (1, 8, 128, 512), (64, 768, 3072)


class Probe(NamedTuple):
    """One operation to time. Each copy has weights or a cache of its own, so that each can come from memory."""

    benchmark: Benchmark
    tokens: int
    copies: list[Operands]
    activations: tuple[int, ...] = (0,)  # the operands that the operation before would just have written


class Workshop:
    """Makes probes for one kernel set. `sparing` makes fewer and smaller ones, for kernels that are slow."""

    def __init__(self, kernels: ModuleType, adjacent_pairs: bool) -> None:
        self.kernels, self.adjacent_pairs, self.sparing = kernels, adjacent_pairs, False
        self.rng = np.random.default_rng(0)
        self._values = self.rng.standard_normal(2**16 + 1, np.float32)
        # Read as a scale or a weight in any format, these bytes give no NaN, infinity or slow subnormal number.
        self._bytes = self.rng.integers(0x30, 0x3C, 2**16 + 1, np.uint8)
        self.floats = cache(self._floats)

    def _floats(self, *shape: int) -> np.ndarray:
        return np.resize(self._values, shape)

    def matrices(self, format: str, shapes: list[tuple[int, ...]], packed: bool = True) -> list[Matrix]:
        """Laid out as a model's are: read-only, and packed together if the kernel set packs."""
        stored = {shape: np.resize(self._bytes, (*shape[:-1], _row_bytes(format, shape[-1]))) for shape in set(shapes)}
        for array in stored.values():
            array.flags.writeable = False
        made = [Matrix("probe", format, shape, stored[shape]) for shape in shapes]
        if packed and hasattr(self.kernels, "pack"):
            self.kernels.pack(made)
        return made

    def probes(self, benchmark: Benchmark) -> list[Probe]:
        return list(getattr(self, f"_{benchmark.kind}", self._elementwise)(benchmark, *benchmark.dimensions))

    def _copies(self, tokens: int) -> int:
        """Most for one token, where a call is short and decode's estimate rests on it."""
        if tokens == 1:
            return 3 if self.sparing else 8
        return 1 if self.sparing or tokens > 8 else 2

    def _projection(self, benchmark: Benchmark) -> Iterator[Probe]:
        shapes = [matrix_shape(benchmark.format, *each) for each in MATRICES[: 3 if self.sparing else None]]
        wanted = [(T, shape) for T in (FEW_PRODUCT_TOKENS if self.sparing else PRODUCT_TOKENS) for shape in shapes]
        made = iter(self.matrices(benchmark.format, [shape for T, shape in wanted for _ in range(self._copies(T))]))
        for T, (_, inputs) in wanted:
            yield Probe(benchmark, T, [(self.floats(T, inputs), next(made)) for _ in range(self._copies(T))])

    def _expert_projection(self, benchmark: Benchmark) -> Iterator[Probe]:
        sizes = ((128, 2**12), (512, 2**16), (768, 2**18 if self.sparing else 2**20))
        shapes = [(EXPERTS, *matrix_shape(benchmark.format, *each)) for each in sizes]
        counts = FEW_PRODUCT_TOKENS if self.sparing else EXPERT_TOKENS
        stacks = {T: 2 if T == 1 and not self.sparing else 1 for T in counts}
        made = iter(self.matrices(benchmark.format, [s for T in counts for s in shapes for _ in range(stacks[T])]))
        for T in counts:
            # One token leaves most of a stack unread, so the same stack serves again with other experts.
            order = self.rng.random((T, EXPERTS)).argsort(axis=1).astype(np.int32)
            choices = [order[:, i : i + CHOSEN].copy() for i in range(0, EXPERTS if T == 1 else 1, CHOSEN)]
            for *_, inputs in shapes:
                x, own = self.floats(T, CHOSEN, inputs), [next(made) for _ in range(stacks[T])]
                yield Probe(benchmark, T, [(x, stack, experts) for experts in choices for stack in own])

    def _router(self, benchmark: Benchmark, width: int, experts: int, chosen: int) -> Iterator[Probe]:
        for T in SMALL_TOKENS:
            made = self.matrices(benchmark.format, [(experts, width)] * self._copies(T))
            yield Probe(benchmark, T, [(self.floats(T, width), matrix, chosen) for matrix in made])

    def _embedding(self, benchmark: Benchmark) -> Iterator[Probe]:
        for table in self.matrices(benchmark.format, [(1024, 256), (1024, 1024)], packed=False):
            for T in SMALL_TOKENS:
                ids = self.rng.integers(1024, size=(self._copies(T), T), dtype=np.int32)
                yield Probe(benchmark, T, [(each, table) for each in ids], ())

    def _attention(self, benchmark: Benchmark, H: int, K: int, D: int) -> Iterator[Probe]:
        def filled(length: int) -> KVCache:
            cached = KVCache(K, D, benchmark.format)
            self.kernels.cache_write(self.floats(length, K, D), self.floats(length, K, D), cached)
            return cached

        for T in ATTENTION_TOKENS:
            for depth in DEPTHS[: 3 if self.sparing else None]:
                copies = min(self._copies(T), max(2**23 // (4 * K * D * (depth + T)), 1))
                yield Probe(benchmark, T, [(self.floats(T, H, D), filled(depth + T), D**-0.5) for _ in range(copies)])

    def _cache_write(self, benchmark: Benchmark, K: int, D: int) -> Iterator[Probe]:
        for T in SMALL_TOKENS:
            x = self.floats(T, K, D)
            yield Probe(benchmark, T, [(x, x, KVCache(K, D, benchmark.format)) for _ in range(self._copies(T))], (0, 1))

    def _rope(self, benchmark: Benchmark, D: int, turning: int) -> Iterator[Probe]:
        for T in SMALL_TOKENS:
            cos, sin = Rotary(frequencies(turning, 10_000), self.adjacent_pairs).angles(0, T)
            for heads in (1, 4, 16):
                yield Probe(benchmark, T, [(self.floats(T, heads, D), cos, sin, self.adjacent_pairs)] * self._copies(T))

    def _expert_mix(self, benchmark: Benchmark, chosen: int) -> Iterator[Probe]:
        for T in SMALL_TOKENS:
            for width in WIDTHS[:2]:
                yield Probe(benchmark, T, [(self.floats(T, chosen, width), self.floats(T, chosen))] * self._copies(T))

    def _convolution(self, benchmark: Benchmark, L: int, C: int) -> Iterator[Probe]:
        for T in SMALL_TOKENS:
            own = [(self._floats(L, C), self._floats(L - 1, C)) for _ in range(self._copies(T))]
            yield Probe(benchmark, T, [(self.floats(T, C), weight, recent) for weight, recent in own])

    def _delta_rule(self, benchmark: Benchmark, J: int, A: int, V: int, B: int) -> Iterator[Probe]:
        for T in (1, 8) if self.sparing else (1, 8, 128):
            for key_heads, heads in dict.fromkeys([(1, 1), (J, V)]):
                keys, shares = self.floats(T, key_heads, A) / A**0.5, np.full((T, heads), 0.5, np.float32)
                given = keys, keys, self.floats(T, heads, B), shares, shares
                copies = [(*given, self._floats(heads, A, B)) for _ in range(self._copies(T))]
                yield Probe(benchmark, T, copies, (0, 1, 2))

    def _elementwise(self, benchmark: Benchmark) -> Iterator[Probe]:
        others: dict[str, Callable[[np.ndarray], Operands]] = {
            "rms_norm": lambda x: (x[0].copy(), 1e-5),
            "unit_norm": lambda x: (1e-5,),
            "scale": lambda x: (2.0,),
            "residual": lambda x: (x, 1.0),
            "sigmoid": lambda x: (),
            "decay": lambda x: (x[0].copy(), -np.abs(x[0])),
        }
        for T in SMALL_TOKENS:
            for width in (4, 64) if benchmark.kind in ("decay", "sigmoid") else WIDTHS:  # those have a value a head
                x = self.floats(T, 1, width) if benchmark.kind == "unit_norm" else self.floats(T, width)
                copies = [(x, *others.get(benchmark.kind, lambda x: (x,))(x)) for _ in range(self._copies(T))]
                yield Probe(benchmark, T, copies, tuple(i for i, each in enumerate(copies[0]) if each is x))

    def layers(self, count: int, format: str, size: int, mixture: bool, group: int, D: int) -> list[Block]:
        """Layers of roughly `size` bytes, for timing the Python between their operations."""
        width = 512 if size >= 2**20 else 256
        K = FORMATS[format].block_weights // math.gcd(FORMATS[format].block_weights, group * D)
        attention = [(K * group * D, width), (K * D, width), (K * D, width), (width, K * group * D)]
        rotary, norm = Rotary(frequencies(D, 10_000), self.adjacent_pairs), np.full(width, 1e-4, np.float32)
        stack = (CHOSEN,) * mixture  # every expert is chosen, so that all of those bytes are read
        hidden = 256 * max(size // (3 * 256 * math.prod(stack) * _row_bytes(format, width)), 1)
        network = [(*stack, hidden, width), (*stack, hidden, width), (*stack, width, hidden)]

        def layer() -> Block:
            q, k, v, output, gate, up, down, router = self.matrices(format, [*attention, *network, (CHOSEN, width)])
            mixer = Attention(q, k, v, None, None, None, output, rotary, D, D**-0.5, None, 1e-5)
            rest = Experts(router, gate, up, down, None, CHOSEN) if mixture else FeedForward(gate, up, down, gelu=False)
            return Block(norm, mixer, None, norm, rest, None, 1e-5, 1.0)

        return [layer() for _ in range(count)]


def _row_bytes(format: str, inputs: int) -> int:
    return inputs // FORMATS[format].block_weights * FORMATS[format].block_bytes


def matrix_shape(format: str, inputs: int, size: int) -> tuple[int, int]:
    """Of a matrix of about `size` bytes, with as round a number of rows as real ones have."""
    inputs = max(inputs, FORMATS[format].block_weights)
    outputs = size / _row_bytes(format, inputs)
    step = 64 if outputs > 96 else 32
    return step * max(round(outputs / step), 1), inputs
