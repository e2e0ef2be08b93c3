"""Lays the formulas out as a trace: every operation of every pass, in the order that an engine runs them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .errors import TraceError
from .formulas import Formulas, Step
from .names import NAMES, NO_LAYER, PHASES
from .record import COUNTS, ROW, Pass, Trace
from .request import MODELS, Request, schedule, schedule_of
from .shape import ModelShape

MOST_ROWS = 12_000_000  # about 1 GB


class Part(NamedTuple):
    """Some consecutive operations, which are the same in each of `layers`."""

    layers: list[int]
    steps: list[Step]


def estimate_trace(shape: ModelShape, request: Request) -> Trace:
    """What a request would do, from formulas. It has no times until it is priced."""
    passes = schedule(shape, request)
    if len(passes) * 12 * shape.layers > MOST_ROWS:
        raise TraceError(
            f"A trace of {len(passes):,} passes through {shape.layers} layers is too large to build. "
            "Ask for fewer new tokens or larger chunks; a depth gives the same long context without them."
        )
    table, formats = _table(shape, request.draft_shape, passes, request.cache_format)
    return Trace(
        "estimated",
        table,
        tuple(
            Pass(index, PHASES[phase], position, tokens, logits, MODELS[model])
            for index, (phase, model, position, tokens, logits) in enumerate(passes.tolist())
        ),
        formats,
        shape,
        request.draft_shape,
        notes={"model": shape.name, "chunk": request.chunk, "cache_format": request.cache_format},
    )


def estimate_like(trace: Trace) -> Trace:
    """The estimate that lines up row for row with a real run. Of the run it takes only the sizes of the passes."""
    if trace.shape is None:
        raise TraceError("This trace doesn't say what shape its model has, so it can't be estimated.")
    cache_format = str(trace.notes.get("cache_format", "F16"))
    table, formats = _table(trace.shape, trace.draft_shape, schedule_of(trace.passes), cache_format)
    table["pass_index"] = np.array([each.index for each in trace.passes], np.int32)[table["pass_index"]]
    passes = tuple(replace(each, ids=(), start=float("nan"), seconds=float("nan")) for each in trace.passes)
    notes = {key: trace.notes[key] for key in ("model", "chunk", "kernels", "threads") if key in trace.notes}
    notes["cache_format"] = cache_format
    return Trace("estimated", table, passes, formats, trace.shape, trace.draft_shape, notes=notes)


def alike_passes(passes: np.ndarray) -> Iterator[tuple[np.ndarray, bool]]:
    """Groups of passes that run the same operations: their indices, and whether their MTP states are the target's."""
    drafted = (passes["model"] == MODELS.index("mtp")) & (passes["logits"] > 0)
    from_target = (passes["model"] == MODELS.index("mtp")) & ~np.concatenate([[False], drafted])[:-1]
    routes = ((passes["phase"] * len(MODELS) + passes["model"]) * 2 + (passes["logits"] > 0)) * 2 + from_target
    for route in np.flatnonzero(np.bincount(routes)):
        yield np.flatnonzero(routes == route), bool(route % 2)


def alike_layers(shape: ModelShape) -> list[list[int]]:
    """The layers, grouped by their parts and formats, so that each group's formulas are worked out once."""
    stored: dict[str, list[tuple[str, str, float]]] = {}
    for key, storage in shape.storage.items():
        layer, _, name = key.rpartition(".")
        stored.setdefault(layer, []).append((name, storage.format, storage.bits))
    groups: dict[tuple[object, ...], list[int]] = {}
    for layer, kind in enumerate(shape.layer_kinds):
        groups.setdefault((kind, *stored[f"blk.{layer}"]), []).append(layer)
    return list(groups.values())


def shape_of(model: str, shape: ModelShape, draft: ModelShape | None) -> ModelShape:
    if model == "draft" and draft is None:
        raise TraceError("This trace has passes through a draft model, but not that model's shape.")
    if model == "mtp" and not shape.mtp:
        raise TraceError(f"{shape.name} has no multi-token-prediction block.")
    return draft if draft and model == "draft" else shape


def parts(shape: ModelShape, groups: list[list[int]], passes: np.ndarray, from_target: bool, cache: str) -> list[Part]:
    """What some alike passes run. The first part comes before the layers, and the last after them."""
    formulas = Formulas(shape, passes["tokens"], passes["position"], cache)
    mtp = MODELS[passes["model"][0]] == "mtp"
    if PHASES[passes["phase"][0]] == "rollback":
        start = []
        body = [Part([layer for layer, kind in enumerate(shape.layer_kinds) if kind == "D"], formulas.recurrence())]
    elif mtp:
        start = [step for step in formulas.mtp_start() if from_target or step.name != "output_norm"]
        body = [Part([shape.layers], formulas.layer(shape.layers))]
    else:
        start = formulas.start()
        body = [Part(layers, formulas.layer(layers[0])) for layers in groups]
    head = Formulas(shape, passes["logits"], passes["position"], cache).head(mtp=mtp) if passes["logits"][0] else []
    return [Part([NO_LAYER], start), *body, Part([NO_LAYER], head)]


def rows_of(steps: list[Step], passes: int, formats: dict[str, int]) -> np.ndarray:
    """Steps as a [passes, steps] array of ROW. Formats that are new are added to `formats`."""
    rows = np.zeros((passes, len(steps)), ROW)
    rows["name"] = [NAMES.index(step.name) for step in steps]
    rows["format"] = [formats.setdefault(step.format, len(formats)) for step in steps]
    rows["start"] = rows["seconds"] = np.nan
    for field in ("rows", "inner", "outer", *COUNTS):
        column = rows[field]
        for index, step in enumerate(steps):
            column[:, index] = getattr(step, field)
    return rows


def _table(
    shape: ModelShape, draft: ModelShape | None, passes: np.ndarray, cache_format: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    formats, blocks = {"": 0}, []
    lengths = np.zeros(len(passes), np.int64)
    for indices, from_target in alike_passes(passes):
        model = shape_of(MODELS[passes["model"][indices[0]]], shape, draft)
        found = parts(model, alike_layers(model), passes[indices], from_target, cache_format)
        firsts = np.cumsum([0, *(len(part.steps) for part in found)])
        body = sorted((layer, place) for place in range(1, len(found) - 1) for layer in found[place].layers)
        order = [(NO_LAYER, 0), *body, (NO_LAYER, len(found) - 1)]
        columns = np.concatenate([np.arange(firsts[place], firsts[place + 1]) for _, place in order])
        layers = np.repeat([layer for layer, _ in order], [len(found[place].steps) for _, place in order])
        rows = rows_of([step for part in found for step in part.steps], len(indices), formats)
        blocks.append((indices, rows, columns, layers))
        lengths[indices] = len(columns)

    table = np.empty(lengths.sum(), ROW)
    opaque = np.dtype((np.void, ROW.itemsize))  # numpy copies records much faster when it can't see their fields
    starts = np.cumsum(lengths) - lengths
    for indices, rows, columns, layers in blocks:
        for start, of_pass in zip(starts[indices].tolist(), rows.view(opaque), strict=True):
            table.view(opaque)[start : start + len(columns)] = of_pass[columns]
            table["layer"][start : start + len(columns)] = layers
    table["pass_index"] = np.repeat(np.arange(len(passes)), lengths)
    return table, tuple(formats)
