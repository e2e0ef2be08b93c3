"""The trace file: a zip of numpy arrays and one JSON header, with nothing in it that can run."""

import json
import math
import os
import zipfile
import zlib
from dataclasses import asdict
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from .errors import TraceError
from .files import replacing
from .names import NAMES, PHASES
from .record import ROW, Pass, Round, Routing, Trace
from .request import MODELS
from .shape import ModelShape

FORMAT = "cutaway-trace"
VERSION = 1


def save(trace: Trace, path: str | os.PathLike[str]) -> None:
    routes = trace.routing.values()
    header = {
        "format": FORMAT,
        "version": VERSION,
        "source": trace.source,
        "names": NAMES,  # so that the file survives additions to them
        "formats": trace.formats,
        "passes": [
            vars(each) | {"start": _known(each.start), "seconds": _known(each.seconds)} for each in trace.passes
        ],
        "shape": trace.shape and trace.shape.to_json(),
        "draft_shape": trace.draft_shape and trace.draft_shape.to_json(),
        "rounds": [asdict(each) for each in trace.rounds],
        "pieces": {str(token): piece for token, piece in trace.pieces.items()},
        "notes": trace.notes,
    }
    arrays = {
        "table": trace.table,
        "routes": np.array([(*key, *route.experts.shape) for key, route in trace.routing.items()], "<i4").reshape(
            -1, 4
        ),
        "experts": np.concatenate([np.empty(0), *(route.experts.ravel() for route in routes)]).astype("<i4"),
        "weights": np.concatenate([np.empty(0), *(route.weights.ravel() for route in routes)]).astype("<f4"),
    }
    text = json.dumps(header, default=_plain)
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("header.json", text)
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: str | os.PathLike[str]) -> Trace:
    path = Path(path).expanduser()
    if not path.is_file():
        raise TraceError(f"There is no trace file at {path}. Make one with --save-trace.")
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise TraceError(f"{path} is not a Cutaway trace. Make one with --save-trace.")
        try:
            with zipfile.ZipFile(file) as archive:
                header = json.loads(archive.read("header.json")) if "header.json" in archive.namelist() else {}
                _check_version(header, path)
                arrays = [_array(archive, name) for name in ("table", "routes", "experts", "weights")]
            return _trace(header, *arrays)
        except TraceError:
            raise
        except (
            *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError),
            *(ValueError, LookupError, TypeError, AttributeError, OverflowError),
        ) as error:
            raise TraceError(f"{path} is damaged or cut short ({error}). Save the trace again.") from error


def _check_version(header: dict[str, Any], path: Path) -> None:
    if header.get("format") != FORMAT:
        raise TraceError(f"{path} is not a Cutaway trace. Make one with --save-trace.")
    if header["version"] > VERSION:
        raise TraceError(
            f"{path} is a version {header['version']} trace, and this Cutaway reads up to {VERSION}. Upgrade Cutaway."
        )


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Reading the member whole checks its CRC before numpy believes the sizes in it.
    return np.lib.format.read_array(BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def _trace(
    header: dict[str, Any], table: np.ndarray, routes: np.ndarray, experts: np.ndarray, weights: np.ndarray
) -> Trace:
    passes = tuple(_pass(**each) for each in header["passes"])
    indices = [each.index for each in passes]
    if table.dtype != ROW or table.ndim != 1 or header["source"] not in ("counted", "estimated"):
        raise ValueError("its table has the wrong layout")
    if indices != sorted(set(indices)) or not np.isin(table["pass_index"], indices).all():
        raise ValueError("its table and its passes disagree")
    if (table["format"] >= len(header["formats"])).any():
        raise ValueError("its table names a format that it doesn't list")
    codes = np.array([NAMES.index(name) if name in NAMES else -1 for name in header["names"]])[table["name"]]
    if (codes < 0).any():
        unknown = header["names"][table["name"][codes.argmin()]]
        raise TraceError(f"This trace has an operation, {unknown!r}, that this Cutaway doesn't know. Upgrade Cutaway.")
    table["name"] = codes

    routing, start = {}, 0
    for pass_index, layer, tokens, active in routes.tolist():
        part = slice(start, start := start + tokens * active)
        routing[pass_index, layer] = Routing(
            experts[part].reshape(tokens, active), weights[part].reshape(tokens, active)
        )
    return Trace(
        header["source"],
        table,
        passes,
        tuple(map(str, header["formats"])),
        _shape(header["shape"]),
        _shape(header["draft_shape"]),
        routing,
        tuple(Round(**each | {"drafted": tuple(each["drafted"])}) for each in header["rounds"]),
        {int(token): str(piece) for token, piece in header["pieces"].items()},
        dict(header["notes"]),
    )


def _shape(values: dict[str, Any] | None) -> ModelShape | None:
    try:
        return None if values is None else ModelShape.from_json(values)
    except TraceError as error:  # so that the complaint names the file
        raise ValueError(f"in its model's shape, {error.__cause__}") from error


def _pass(*, phase: str, ids: list[int], start: float | None, seconds: float | None, **rest: Any) -> Pass:
    if phase not in PHASES:
        raise ValueError(f"it has a phase called {phase!r}")
    if rest["model"] not in MODELS:
        raise ValueError(f"it has a pass through {rest['model']!r}")
    start, seconds = (math.nan if time is None else float(time) for time in (start, seconds))
    counts = {key: int(rest.pop(key)) for key in ("index", "position", "tokens", "logits")}
    return Pass(phase=phase, ids=tuple(map(int, ids)), start=start, seconds=seconds, **counts, **rest)


def _known(seconds: float) -> float | None:
    return None if math.isnan(seconds) else seconds  # JSON has no NaN


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TraceError(f"A trace's notes must be JSON values, and one is a {type(value).__name__}.")
