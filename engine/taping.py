"""Decoding from a tape. Each token needs the same kernels as the last, so the layers' Python need only run once.

The first small pass of a size runs as usual while its kernel calls are written down. Later ones play them: the same
operations, each still timed and counted. A hook, a debugger or CUTAWAY_TAPE=0 keeps every pass in Python.
"""

import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import counting
from .attention import Attention
from .deltanet import DeltaState
from .kernels.operands import KVCache
from .recorder import Place
from .seam import Seam
from .transformer import Block, LayerState

Array = np.ndarray
Forward = Callable[[Array], Sequence[Array]]  # from token ids to the results of a pass

MOST_TOKENS = 17  # in a taped pass: one, and the most drafts. In a larger one Python hardly counts.


def _debugging() -> bool:
    monitoring = getattr(sys, "monitoring", None)  # which newer debuggers use instead
    return bool(sys.gettrace() or (monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID)))


class Tapes:
    """A session's tapes, one for each size of pass."""

    def __init__(self, run: Seam, blocks: Sequence[Block]) -> None:
        self.run = run
        mixers = [block.mixer for block in blocks]
        self.rotaries = list(dict.fromkeys(mixer.rotary for mixer in mixers if isinstance(mixer, Attention)))
        self._by_size: dict[Hashable, _TapedPass | None] = {}  # None where no tape is possible
        self._room = 0  # the tokens that the caches held room for, when the last tape was written
        self._seen: Counter[Hashable] = Counter()
        self._allowed = hasattr(run.kernels, "Tape") and os.environ.get("CUTAWAY_TAPE") != "0"

    def make_way(self, length: float = math.inf) -> None:
        """Drop the tapes if the caches must move to hold this many tokens, or they would keep the old ones alive."""
        if length > self._room:
            self._by_size = {size: taped for size, taped in self._by_size.items() if taped is None}

    def __call__(
        self, forward: Forward, ids: Array, position: int, states: list[LayerState], size: Hashable
    ) -> Sequence[Array]:
        """What `forward(ids)` gives, with the same effect on the states and on the record."""
        taped = self._by_size.get(size)
        self._seen[size] += 1
        if len(ids) > 1 and self._seen[size] < 3:  # drafts come in many sizes, and writing costs what a few passes save
            return forward(ids)
        if not self._allowed or _debugging() or len(ids) > MOST_TOKENS or (size in self._by_size and taped is None):
            return forward(ids)
        inputs = [ids, *(each for rotary in self.rotaries for each in rotary.angles(position, len(ids)))]
        if taped and taped.suits(position, states) and self.run.has_counted():
            return taped.play(inputs, position)
        taped = _TapedPass(self.run, position, states)
        results = taped.write(forward, inputs)
        self._by_size[size] = taped if taped.complete else None
        self._room = min((cache.first + cache.capacity for cache, _ in taped.caches), default=sys.maxsize)
        return results


class _Varying(NamedTuple):
    """Operations that are counted again in every pass. Layers with the same operands' sizes share one count."""

    places: list[Place]
    counter: Callable[..., counting.Count]
    operands: tuple[Any, ...]
    route: int  # the number of the router that chose its experts


class _TapedPass:
    def __init__(self, run: Seam, position: int, states: list[LayerState]) -> None:
        self.run, self.position, self.states, self.tape = run, position, list(states), run.kernels.Tape()
        self.memories = [state for state in states if isinstance(state, DeltaState)]
        self.varying: dict[Hashable, _Varying] = {}
        self.router_layers: list[int] = []

    def suits(self, position: int, states: list[LayerState]) -> bool:
        """A cache that has grown lies elsewhere in memory."""
        unmoved = all(cache.keys is keys for cache, keys in self.caches)
        return unmoved and states == self.states and position - self.position in self.tape.shifts

    def _remembered(self) -> list[Array]:
        return [each for state in self.memories for each in (state.recent, state.memory)]

    def write(self, forward: Forward, inputs: list[Array]) -> Sequence[Array]:
        inputs, varying = [*inputs, *self._remembered()], counting.varying(len(inputs[0]))
        routes: list[Array] = []
        as_made: list[tuple[Array, bytes]] = []

        def note(name: str, count: Callable[..., counting.Count], operands: tuple[Any, ...], result: Any) -> None:
            if name == "router":
                routes.extend(result)
                self.router_layers.append(self.run.layer)
            elif count in varying:
                x, other, last = operands
                sizes = (x.shape, other.bytes_per_token, other.window) if name == "attention" else self.tape.marks
                entry = _Varying([], count, (np.empty_like(x), other, last), len(self.router_layers) - 1)
                self.varying.setdefault(sizes, entry).places.append((self.tape.marks, name, self.run.layer))
            if (made := result[0] if isinstance(result, tuple) else result) is not None:
                as_made.append((made, made.tobytes()))
            self.tape.mark()

        with self.tape.writing(), self.run.telling(note):
            results = forward(inputs[0])
        # Someone who has edited a layer may use numpy on its values, which a tape would leave out.
        untouched = all(id(made) in self.tape.made and made.tobytes() == values for made, values in as_made)
        self.complete = untouched and self.tape.finish(inputs, [*results, *self._remembered(), *routes])
        self.caches = [(state, state.keys) for state in self.states if isinstance(state, KVCache)]
        self.results = len(results)
        return results

    def play(self, inputs: list[Array], position: int) -> Sequence[Array]:
        outputs, times = self.tape.play([*inputs, *self._remembered()], position - self.position, self.run.record)
        rest, length = iter(outputs[self.results :]), position + len(inputs[0])
        for state in self.states:
            state.length = length
        for state in self.memories:
            state.recent, state.memory = next(rest), next(rest)
        if self.run.record:
            self.run.add_times(times)
            routes = [(next(rest), next(rest)) for _ in self.router_layers]
            for layer, route in zip(self.router_layers, routes, strict=True):
                self.run.keep_route(layer, *route)
            for places, count, (x, other, last), route in self.varying.values():
                self.run.keep(places, count(x, other, last if count is counting.attention else routes[route][1]))
        return outputs[: self.results]
