"""The one place that every operation goes through: it runs the kernel, counts it, and lets hooks in."""

import threading
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter_ns
from types import ModuleType
from typing import Any, TypeVar, TypeVarTuple

import numpy as np

from ..trace import Operation, Pass, Routing
from ..trace.names import KIND_OF, KINDS, NO_LAYER
from . import counting
from .hooks import Hook, Site, Step, hooked_kernel
from .kernels import reference
from .recorder import Counted, Place, Recorder

Operands = TypeVarTuple("Operands")
Result = TypeVar("Result")

KERNEL_LOCK = threading.RLock()  # the fast kernels share their threads and scratch memory


class Seam:
    """A layer writes `run("attn_q", projection, x, weight)`: the operation's name, its reference kernel, its operands.

    What runs is the kernel of that name in the chosen set.
    """

    def __init__(
        self, kernels: ModuleType, threads: int, recorder: Recorder, hooks: Sequence[Hook] = (), record: bool = True
    ) -> None:
        self.kernels, self.threads, self.recorder, self.hooks, self.record = kernels, threads, recorder, hooks, record
        self.layer = NO_LAYER
        self._listener: Callable[..., None] | None = None
        self._twins = {
            getattr(reference, kind): (getattr(kernels, kind), getattr(counting, kind))
            for kind in KINDS
            if hasattr(reference, kind)
        }
        self._counts = {count for _, count in self._twins.values()}

    @contextmanager
    def one_pass(self, planned: Pass, size: Hashable = None) -> Iterator[None]:
        """Group the operations inside into one pass of the record.

        Passes that give the same `size` hand the same shapes to the same operations. Counting those again for
        every token would slow a small model, so only those that can still vary are.
        """
        with KERNEL_LOCK:
            if self.kernels is not reference:
                self.kernels.use_threads(self.threads)
            size = size if self.record and not self.hooks else None
            self._to_count = counting.varying(planned.tokens) if self.recorder.has_counted(size) else self._counts
            self._counted: list[Counted] = []
            self._clock = array("q")  # each operation's start and end, in nanoseconds
            start = self.recorder.now()
            self._pass, self._paused, self.layer, self.tape = planned, 0, NO_LAYER, ""
            yield
            seconds = self.recorder.now() - start - self._paused / 1e9
            finished = Pass(**vars(planned) | {"start": start, "seconds": seconds, "tape": self.tape})
            self.recorder.add_pass(finished, self._counted, self._clock, size)
            self.recorder.origin += self._paused / 1e9

    def __call__(self, name: str, plain: Callable[[*Operands], Result], *operands: *Operands) -> Result:
        kernel, count = self._twins[plain]
        if self.hooks:
            return self._with_hooks(name, kernel, count, operands)
        start = perf_counter_ns()
        result = kernel(*operands)
        if self.record:
            self._clock.extend((start, perf_counter_ns()))
            if count in self._to_count:
                self._keep_latest(name, count(*operands), result)
        if self._listener:
            self._listener(name, count, operands, result)
        return result

    def _keep_latest(self, name: str, count: counting.Count, result: Any) -> None:
        self.keep([(len(self._clock) // 2 - 1, name, self.layer)], count)
        if name == "router":
            self.keep_route(self.layer, *result)

    def keep(self, places: Sequence[Place], count: counting.Count) -> None:
        self._counted.append((places, count))

    def keep_route(self, layer: int, shares: np.ndarray, experts: np.ndarray) -> None:
        self.recorder.routing[self._pass.index, layer] = Routing(experts, shares)

    # A tape (taping.py) listens to one pass, and then runs and times later ones itself.

    @contextmanager
    def telling(self, listener: Callable[..., None]) -> Iterator[None]:
        self._listener, self.tape = listener, "written"
        try:
            yield
        finally:
            self._listener = None

    def has_counted(self) -> bool:
        """Whether this pass needs only its varying operations counted."""
        return not self.record or self._to_count is not self._counts

    def add_times(self, starts_and_ends: memoryview) -> None:
        self.tape = "played"
        self._clock.frombytes(starts_and_ends.tobytes())

    def _with_hooks(self, name: str, kernel: Callable[..., Any], count: Callable[..., Any], operands: tuple) -> Any:
        current = self._pass
        site = Site(name, self.layer, current.index, current.phase, current.position, current.tokens)
        hooks = [hook for hook in self.hooks if hook.matches(site)]
        if any(hook.skip for hook in hooks):
            return operands[0]
        if any(hook.replace or hook.kernel for hook in hooks):
            kernel = hooked_kernel(kernel, hooks, site)
        start = perf_counter_ns()
        result = kernel(*operands)
        end = perf_counter_ns()
        self._clock.extend((start - self._paused, end - self._paused))
        counted = count(*operands)
        self._keep_latest(name, counted, result)
        if looks := [hook.look for hook in hooks if hook.look]:
            times = ((start - self._paused) / 1e9 - self.recorder.origin, (end - start) / 1e9)
            fields = (current.index, current.phase, self.layer, name, KIND_OF[name], *counted, *times)
            step = Step(site, Operation._make(fields), operands, result, hooks)
            for look in looks:
                look(step)
            self._paused += perf_counter_ns() - end  # the record's clock stands still while someone looks
        return result
