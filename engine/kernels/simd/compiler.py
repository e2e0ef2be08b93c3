"""`@kernel`: has numba compile a function written with stand-ins, and keeps the machine code for next time."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache, partial, reduce
from inspect import Parameter, signature
from pathlib import Path
from typing import Any

import numba
from numba.core import event, types
from numba.extending import intrinsic

from .processor import SIMD
from .values import Pointer, Scope, Value, f32, i32, i64, u8

_KINDS = {types.float32: f32, types.int64: i64, types.int32: i32, types.uint8: u8}
_BODIES: dict[str, Callable[..., None]] = {}
_log = logging.getLogger("cutaway.compile")


def _stand_in(context: Any, builder: Any, numba_type: Any, value: Any) -> Value | Pointer:
    if isinstance(numba_type, types.Array):
        if numba_type.layout != "C" or numba_type.dtype not in _KINDS:
            raise TypeError(f"A kernel takes contiguous arrays of {list(_KINDS)}, not {numba_type}.")
        array = context.make_array(numba_type)(context, builder, value)
        pointer = Pointer(array.data, _KINDS[numba_type.dtype])
        pointer.shape = [Value(builder.extract_value(array.shape, axis), i64) for axis in range(numba_type.ndim)]
        pointer.size = reduce(lambda size, length: size * length, pointer.shape)
        return pointer
    scalar = types.float32 if isinstance(numba_type, types.Float) else types.int64
    return Value(context.cast(builder, value, numba_type, scalar), _KINDS[scalar])


@intrinsic(prefer_literal=True)
def _write_body(typing_context: Any, name: Any, arguments: Any) -> Any:
    def write(context: Any, builder: Any, call: Any, values: Any) -> Any:
        with Scope(builder):
            given = [builder.extract_value(values[1], place) for place in range(len(arguments))]
            _BODIES[name.literal_value](*map(partial(_stand_in, context, builder), arguments, given))
        return context.get_dummy_value()

    return types.void(name, arguments), write


@cache
def _source_digest() -> str:
    """numba notices a change only in a function's own file, so every kernel's name carries a digest of them all."""
    sources = sorted(Path(__file__).parent.parent.glob("*/*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


def _compiled(body: Callable[..., None], settings: dict[str, Any]) -> Callable[..., None]:
    label = " ".join([body.__name__.strip("_").replace("_", " "), *map(str, settings.values())])
    name = "_".join([label, SIMD, _source_digest()]).replace(" ", "_").replace("-", "_")
    _BODIES[name] = partial(body, **settings)
    # numba dispatches on named arguments several times faster than on *args, so spell them out.
    arguments = ", ".join(p.name for p in signature(body).parameters.values() if p.kind != Parameter.KEYWORD_ONLY)
    source = f"def {name}({arguments}): _write_body({name!r}, ({arguments},))"
    namespace: dict[str, Any] = {"_write_body": _write_body, "__name__": __name__}
    exec(compile(source, __file__, "exec"), namespace)
    namespace[name].__doc__ = label
    # Kernels allocate nothing, so they can do without numba's reference counting (_nrt).
    options: dict[str, Any] = {"nopython": True, "nogil": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher: Any = numba.jit(**options)(namespace[name])
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # nowhere to write: compile at every start
        return dispatcher
    dispatcher.compile = partial(_one_process_at_a_time, dispatcher.compile, Path(dispatcher.stats.cache_path))
    return dispatcher


def _one_process_at_a_time(compile_for: Callable[[Any], Any], folder: Path, argument_types: Any) -> Any:
    """Two processes that add to one function's cache at once can get each other's files."""
    from filelock import FileLock

    with FileLock(folder / "kernels.lock"):
        return compile_for(argument_types)


def kernel(body: Callable[..., None]) -> Callable[..., None]:
    """Compile on first use. Arrays arrive as Pointers and numbers as Values."""
    return _compiled(body, {})


def kernel_family(body: Callable[..., None]) -> Callable[..., Callable[..., None]]:
    """A kernel with keyword-only settings. `family(*settings)` is the kernel compiled for those."""
    names = [p.name for p in signature(body).parameters.values() if p.kind == Parameter.KEYWORD_ONLY]
    return cache(lambda *settings: _compiled(body, dict(zip(names, settings, strict=True))))


class _Progress(event.Listener):
    def on_start(self, event: Any) -> None:
        function = event.data["dispatcher"].py_func
        if function.__name__ in _BODIES:
            _log.info("Compiling a kernel, once for this machine: %s", function.__doc__)

    def on_end(self, event: Any) -> None:
        pass


event.register("numba:compile", _Progress())
