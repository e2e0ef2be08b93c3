"""What kernels work on besides plain arrays: weight matrices, and the cache of keys and values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...weights import dequantise

PAGE = 32  # positions in one page of cached keys
UNDO = 32  # tokens that a sliding window can always take back


def aligned_zeros(shape: tuple[int, ...], dtype: type | np.dtype = np.float32) -> np.ndarray:
    """An array that starts on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class Matrix:
    """Weights [outputs, inputs], or a stack of experts [E, outputs, inputs], still in the file's format."""

    def __init__(
        self, name: str, format: str, shape: tuple[int, ...], stored: np.ndarray, bias: np.ndarray | None = None
    ) -> None:
        self.name = name  # of the tensor that it comes from, which may be a fused one
        self.format = format
        self.shape = shape
        self.outputs, self.inputs = shape[-2:]
        self.stored = stored  # uint8 [..., bytes of a row]: a view of the file
        self.bias = bias
        self.nbytes = stored.nbytes
        self.packed: Any = None  # the same bytes, rearranged for the fast kernels

    def __repr__(self) -> str:
        return f"Matrix({self.name}, {self.format}, {list(self.shape)})"

    def row_bytes(self, rows: np.ndarray | int) -> np.ndarray:
        """The stored bytes of some rows. An expert's rows are numbered after those of the experts before it."""
        return self.stored[np.unravel_index(rows, self.stored.shape[:-1])]

    def rows(self, rows: np.ndarray) -> np.ndarray:
        """Some rows as float32 [len(rows), inputs]."""
        return dequantise(self.row_bytes(rows), self.format)

    def slabs(self) -> Iterator[np.ndarray]:
        """All rows as float32, a few megabytes at a time: a whole output head would take gigabytes."""
        step = max(1, 2**20 // self.inputs)
        for first in range(0, self.outputs, step):
            yield self.rows(np.arange(first, min(first + step, self.outputs)))

    def expert(self, index: int) -> Matrix:
        return Matrix(self.name, self.format, self.shape[1:], self.stored[index])


class KVCache:
    """One layer's keys and values for the tokens so far. It grows with them, up to the window if there is one.

    A value is a row. A key is a column in a page of 32, so that one vector instruction scores many positions.
    """

    def __init__(self, heads: int, head_size: int, format: str, window: int | None = None) -> None:
        self.heads, self.head_size, self.format, self.window = heads, head_size, format, window
        self.dtype = np.dtype({"F16": np.float16, "F32": np.float32}[format])
        self.bytes_per_token = 2 * heads * head_size * self.dtype.itemsize
        self.length = 0  # tokens seen
        self.first = 0  # the position in slot 0: a sliding window has dropped those before it
        self._allocate(0)

    def _allocate(self, pages: int) -> None:
        self.capacity = pages * PAGE
        self.keys = aligned_zeros((self.heads, pages, self.head_size, PAGE), self.dtype)
        self.values = aligned_zeros((self.heads, self.capacity, self.head_size), self.dtype)
        # numba takes no float16 arrays, so the fast kernels get the same memory as bytes.
        self.key_bytes, self.value_bytes = self.keys.view(np.uint8), self.values.view(np.uint8)

    @property
    def nbytes(self) -> int:
        return self.capacity * self.bytes_per_token

    def oldest_visible(self, position: int) -> int:
        """The first position that the token at `position` may attend to."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def reserve(self, count: int) -> int:
        """Make room for more tokens, and return the slot of the first."""
        if self.length + count - self.first > self.capacity:
            keys, values = self.keys, self.values
            dropped = max(0, self.oldest_visible(self.length - UNDO) - self.first) // PAGE
            self.first += dropped * PAGE
            kept = math.ceil((self.length - self.first) / PAGE)
            self._allocate(kept + math.ceil(count / PAGE) + max(kept // 4, 8))
            self.keys[:, :kept] = keys[:, dropped : dropped + kept]
            self.values[:, : kept * PAGE] = values[:, dropped * PAGE : (dropped + kept) * PAGE]
        self.length += count
        return self.length - count - self.first

    def read(self, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What the last `count` tokens can see: float32 keys and values [K, S, D], and the mask [T, S]."""
        positions = np.arange(self.oldest_visible(self.length - count), self.length)
        slots = positions - self.first
        keys = self.keys[:, slots // PAGE, :, slots % PAGE].swapaxes(0, 1)
        distance = np.arange(self.length - count, self.length)[:, None] - positions
        mask = (distance >= 0) & (distance < (self.window or self.length))
        return keys.astype(np.float32), self.values[:, slots].astype(np.float32), mask

    def can_rewind(self, length: int) -> bool:
        return self.oldest_visible(length) >= self.first
