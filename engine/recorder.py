"""Collects operations and passes as they run, and hands them over as a Trace."""

import struct
from collections.abc import Iterable
from time import perf_counter
from typing import Literal

import numpy as np

from ..trace import Pass, Round, Routing, Trace
from ..trace.names import NAMES
from ..trace.record import ROW
from .counting import Count

ModelRole = Literal["target", "draft", "mtp"]

_ROW = struct.Struct("<ihBBiiiqqqqqdd")  # the layout of trace.record.ROW
_NAME_INDEX = {name: index for index, name in enumerate(NAMES)}


class _Numbering(dict[str, int]):
    def __missing__(self, key: str) -> int:
        return self.setdefault(key, len(self))


class Recorder:
    """The record so far. A target and its drafter share one, so that their passes stand in one table."""

    def __init__(self) -> None:
        self.origin: float | None = None  # the clock's reading at time 0
        self.passes: list[Pass] = []
        self.routing: dict[tuple[int, int], Routing] = {}
        self.rounds: list[Round] = []
        self._rows: list[bytes] = []  # one item for each pass
        self._formats = _Numbering({"": 0})

    def now(self) -> float:
        if self.origin is None:
            self.origin = perf_counter()
        return perf_counter() - self.origin

    def add_pass(self, finished: Pass, operations: Iterable[tuple[str, int, Count, float, float]]) -> None:
        """Keep a pass, with the name, layer, count, start and duration of each of its operations."""
        pack, formats, index = _ROW.pack, self._formats, finished.index
        rows = [
            pack(index, layer, _NAME_INDEX[name], formats[count[0]], *count[1:], start, seconds)
            for name, layer, count, start, seconds in operations
        ]
        self._rows.append(b"".join(rows))
        self.passes.append(finished)

    def trace(self, first_pass: int = 0, end_pass: int | None = None) -> Trace:
        """A copy of the record, or of a run of its passes."""
        passes = tuple(self.passes[first_pass:end_pass])
        wanted = range(first_pass, first_pass + len(passes))
        table = np.frombuffer(bytearray().join(self._rows[wanted.start : wanted.stop]), ROW)
        routing = {key: value for key, value in self.routing.copy().items() if key[0] in wanted}
        rounds = tuple(each for each in self.rounds if each.verify_pass in wanted)
        return Trace("counted", table, passes, tuple(self._formats), routing=routing, rounds=rounds)
