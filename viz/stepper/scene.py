"""Everything that is known about the step under the cursor."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...trace.captured import Lens, Stored
from ..explain import cost, explain, source
from .axes import SUB_STEPS, axes, summed_over
from .walk import Cursor, Walk


class Tensor(NamedTuple):
    name: str
    axes: list[str]
    shape: tuple[int, ...]
    stored: Stored | None  # a matrix or the cache, whose values are not kept
    values: np.ndarray  # flat, for the cursor's token and head


class Scene:
    def __init__(self, walk: Walk, cursor: Cursor) -> None:
        self.walk, self.cursor, self.name, self.head = walk, cursor, cursor.name, cursor.head
        self.operation = walk.operations(cursor)[cursor.name.partition(".")[0]]
        self.is_sub_step = self.name != self.operation.name
        self.estimated = walk.estimates[self.operation.pass_index, self.operation.layer, self.operation.name]
        self.explanation, self.source = explain(self.name), source(self.name)
        self.cost = cost(self.operation, walk.shape)
        self.axes, self.summed_over = axes(self.operation.name), summed_over(self.name)
        self.page = walk.page(cursor)
        self.captured = self.page.steps[self.operation.name]
        self.position = walk.shown_position(cursor)
        self.row = self.position - self.captured.positions.start

    @cached_property
    def lens(self) -> Lens:
        return self.page.lens(self.position)

    def head_along(self, letter: str) -> int:
        """The head that serves the cursor's: query heads share a key-value head, and value heads a key head."""
        shape = self.walk.shape
        if letter == "K":
            return self.head // (shape.heads // shape.kv_heads)
        return self.head % shape.delta_key_heads if letter == "J" else self.head

    def array(self, name: str) -> np.ndarray:
        """An operand, an inner value or "output", for all the tokens of the page."""
        captured = self.captured
        value = captured.output if name == "output" else captured.inputs.get(name, captured.inner.get(name))
        assert isinstance(value, np.ndarray)
        return value

    def for_head(self, name: str) -> np.ndarray:
        """The same, for the cursor's head alone if it has several. A value for each head stays whole."""
        value, letters = self.array(name), self.axes[name]
        for axis, letter in enumerate(letters):
            if letter in ("H", "K", "J", "V") and axis < len(letters) - 1:
                return value.take(self.head_along(letter), axis)
            if letter in ("HD", "KD", "VB"):
                size = self.walk.shape.delta_value_size if letter == "VB" else self.walk.shape.head_size
                return value[..., self.head_along(letter[0]) * size :][..., :size]
        return value

    @cached_property
    def tensors(self) -> list[Tensor]:
        """What goes in, and last what comes out."""
        if self.is_sub_step:
            return [self._tensor(name) for name in SUB_STEPS[self.name][0]]
        names = list(self.captured.shapes)
        return [self._tensor(name) for name in (names[:-1] if self.name == "cache_write" else names)]

    def _tensor(self, name: str) -> Tensor:
        letters, operand = self.axes[name], self.captured.inputs.get(name)
        if isinstance(operand, Stored):
            return Tensor(name, letters, operand.shape, operand, np.empty(0))
        values = self.for_head(name)
        values = values[self.row] if "T" in letters else values
        if letters[-1] == "V" and self.operation.kind == "delta_rule":
            values = values[self.head]
        if name in self.captured.shapes:
            return Tensor(name, letters, self.captured.shapes[name], None, values.ravel())
        # An inner value was kept for a window of tokens, and is described as the kernel had it.
        sizes = dict(zip(letters, self.array(name).shape, strict=True))
        sizes |= {"T": self.operation.rows, "S": self.operation.inner}
        shape = tuple(sizes[letter] for letter in letters)
        if self.operation.kind == "delta_rule":  # it works on one token at a time
            letters, shape = letters[1:], shape[1:]
        return Tensor("state" if name == "states" else name, letters, shape, None, values.ravel())
