"""Where the tests find their models, and how they run the command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = (sys.executable, "-m", "cutaway.cli")
SHARED = Path(os.environ.get("CUTAWAY_SHARED", ROOT.parent / "shared"))


def shared(relative):
    """A public test file that the repository doesn't carry."""
    if not (SHARED / relative).exists():
        pytest.skip(f"needs {relative} from the shared test files (set CUTAWAY_SHARED)")
    return SHARED / relative


def fixture(name):
    """A tiny model or its expected numbers, such as "llama.gguf" or "llama.npz"."""
    return FIXTURES / name if (FIXTURES / name).exists() else shared(f"fixtures/{name}")


def real_model(name):
    """The file of a catalogue model, fetched if need be."""
    from cutaway import weights

    try:
        return weights.resolve(name)
    except weights.DownloadError as error:
        pytest.skip(f"needs {name}: {error}")


def cutaway(*arguments, check=True, env=None, encoding="utf-8", **options):
    """Run the command as a user would."""
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        encoding=encoding,
        env=os.environ | {"COLUMNS": "120"} | (env or {}),
        timeout=600,
        **({} if "input" in options else {"stdin": subprocess.DEVNULL}) | options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert not check or result.returncode == 0, result.stderr
    return result


def invoke(*arguments, status=0, input=None):
    """The same in this process, which is quicker. Returns what it prints, and lets our own errors through."""
    from typer.testing import CliRunner

    from cutaway.cli.app import build

    result = CliRunner().invoke(build(arguments[0]), list(map(str, arguments)), input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output if status == 2 else result.stdout


def limited(**limits):
    """A `preexec_fn` that sets resource limits, such as AS or CPU."""
    import resource

    return lambda: [resource.setrlimit(getattr(resource, f"RLIMIT_{key}"), (n, n)) for key, n in limits.items()]
