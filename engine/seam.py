"""The one place that every operation goes through: it runs the kernel, counts it, and lets hooks in."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from ..trace import Operation, Pass, Routing
from ..trace.names import KIND_OF, KINDS, NO_LAYER
from . import counting
from .hooks import Hook, Site, Step, hooked_kernel
from .kernels import reference
from .recorder import Recorder

Operands = ParamSpec("Operands")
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
        self._twins = {
            getattr(reference, kind): (getattr(kernels, kind), getattr(counting, kind))
            for kind in KINDS
            if hasattr(reference, kind)
        }
        self._operations: list[tuple[str, int, counting.Count, float, float]] = []
        self._origin = 0.0

    @contextmanager
    def one_pass(self, planned: Pass) -> Iterator[None]:
        """Group the operations inside into one pass of the record."""
        with KERNEL_LOCK:
            if self.kernels is not reference:
                self.kernels.use_threads(self.threads)
            start = self.recorder.now()
            self._pass, self._operations, self._origin = planned, [], perf_counter() - start
            self.layer = NO_LAYER
            yield
            self.recorder.origin = self._origin
            self.recorder.add_pass(planned, self._operations)
            self.recorder.passes[-1] = replace(planned, start=start, seconds=self.recorder.now() - start)

    def __call__(
        self, name: str, plain: Callable[Operands, Result], *operands: Operands.args, **_: Operands.kwargs
    ) -> Result:
        kernel, count = self._twins[plain]
        if self.hooks:
            return self._with_hooks(name, kernel, count, operands)
        if not self.record:
            return kernel(*operands)
        start = perf_counter()
        result = kernel(*operands)
        seconds = perf_counter() - start
        self._operations.append((name, self.layer, count(*operands), start - self._origin, seconds))
        if plain is reference.router:
            self._keep_routing(*result)
        return result

    def _keep_routing(self, shares: Any, experts: Any) -> None:
        self.recorder.routing[self._pass.index, self.layer] = Routing(experts, shares)

    def _with_hooks(self, name: str, kernel: Callable[..., Any], count: Callable[..., Any], operands: tuple) -> Any:
        current = self._pass
        site = Site(name, self.layer, current.index, current.phase, current.position, current.tokens)
        hooks = [hook for hook in self.hooks if hook.matches(site)]
        if any(hook.skip for hook in hooks):
            return operands[0]
        if any(hook.replace or hook.kernel for hook in hooks):
            kernel = hooked_kernel(kernel, hooks, site)
        start = perf_counter()
        result = kernel(*operands)
        end = perf_counter()
        counted, times = count(*operands), (start - self._origin, end - start)
        self._operations.append((name, self.layer, counted, *times))
        if name == "router":
            self._keep_routing(*result)
        if looks := [hook.look for hook in hooks if hook.look]:
            operation = Operation(current.index, current.phase, self.layer, name, KIND_OF[name], *counted, *times)
            step = Step(site, operation, operands, result, hooks)
            for look in looks:
                look(step)
            self._origin += perf_counter() - end  # the record's clock stands still while someone looks
        return result
