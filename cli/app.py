"""The `cutaway` command: finds the subcommands, and turns a user's mistake into one message."""

import atexit
import gc
import importlib
import io
import logging
import os
import pkgutil
import sys

import typer

from ..viz.text import printable
from . import commands

PANELS = ("Run", "Look inside", "Cost", "Models", "Learn")


def build(only: str | None = None) -> typer.Typer:
    """The application. Naming the command about to run saves importing the others."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Run a real language model on your CPU, and see what every step does and costs.")(lambda: None)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    modules = {name: importlib.import_module(f".{name}", commands.__name__) for name in names if only in (name, None)}
    if not modules:
        return build()
    for name, module in sorted(modules.items(), key=lambda item: PANELS.index(item[1].PANEL)):
        app.command(name, rich_help_panel=module.PANEL)(module.command)
    return app


class _Notices(logging.Handler):
    """Progress and warnings, on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        print(printable(self.format(record)), file=sys.stderr)


def _is_users_mistake(error: Exception) -> bool:
    from ..engine import EngineError
    from ..trace import TraceError
    from ..weights import WeightsError

    return isinstance(error, EngineError | TraceError | WeightsError | OSError | MemoryError)


def main() -> None:
    # Importing makes many objects and no garbage, so looking for some at start and at exit is time lost.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # OpenBLAS's idle threads spin, and would take the cores from our own.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a model may write what the terminal's encoding lacks
    logging.basicConfig(format="%(message)s", handlers=[_Notices()])
    logging.getLogger("cutaway").setLevel(logging.INFO)
    try:
        build(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="cutaway")
    except Exception as error:
        if not _is_users_mistake(error):
            raise
        print(f"Error: {printable(str(error)) or 'out of memory.'}", file=sys.stderr)
        sys.exit(1)
