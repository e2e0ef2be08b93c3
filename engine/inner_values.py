"""The values inside an operation, worked out again by its reference kernel for the tokens that were asked for."""

from __future__ import annotations

from collections.abc import Collection
from copy import copy
from typing import TYPE_CHECKING

import numpy as np

from .attention import Attention
from .hooks import Step
from .kernels import reference

if TYPE_CHECKING:
    from .model import Model

Values = dict[str, np.ndarray]

INNER_VALUES = reference.INNER_VALUES | {
    "rope": ("angles",),
    "cache_write": ("keys", "values"),
    "delta_rule": (*reference.INNER_VALUES["delta_rule"], "states", "norms"),
}
_ATTENTION_ROWS = 64  # at a time: the reference kernel holds several arrays of [H, T, S]


def inner_values(model: Model, step: Step, names: Collection[str], rows: slice) -> Values:
    if not names:
        return {}
    match step.operation.kind:
        case "attention":
            return _attention(step, names, rows)
        case "delta_rule":
            return _delta_rule(step, names, rows)
        case "cache_write":
            return _cache(step, names)
        case "rope":
            return {"angles": _angles(model, step, rows)}
        case _:
            return {name: step.inner[name][rows].copy() for name in names}


def _attention(step: Step, names: Collection[str], rows: slice) -> Values:
    queries, cache, factor = step.inputs.values()
    count, end = rows.stop - rows.start, step.site.position + rows.stop
    hidden = {"mask": False, "scores": np.float32(-np.inf), "weights": np.float32(0)}
    heads = {name: () if name == "mask" else queries.shape[1:2] for name in names}
    found = {name: np.full((*heads[name], count, end), hidden[name]) for name in names}

    # A function that replaces an inner value expects the whole pass, as it had in the run.
    blocks = [(a, min(a + _ATTENTION_ROWS, rows.stop)) for a in range(rows.start, rows.stop, _ATTENTION_ROWS)]
    for start, stop in [(0, len(queries))] if step.has_replaced_inner else blocks:
        earlier = copy(cache)  # as it was when `stop` tokens of this pass had been written
        earlier.length = step.site.position + stop
        oldest = cache.oldest_visible(step.site.position + start)
        low, high = max(start, rows.start), min(stop, rows.stop)
        for name, value in step.replay(queries[start:stop], earlier, factor):
            if name in found:
                part = value[..., low - start : high - start, : end - oldest]
                found[name][..., low - rows.start : high - rows.start, oldest : oldest + part.shape[-1]] = part
    return found


def _delta_rule(step: Step, names: Collection[str], rows: slice) -> Values:
    *by_token, state = step.inputs.values()
    found: dict[str, list[np.ndarray]] = {name: [] for name in names if name != "state"}
    for token in range(rows.stop):  # one at a time, since each token's state can take megabytes
        values = dict(step.replay(*(operand[token : token + 1] for operand in by_token), state))
        state = values["states"] = values["state"]
        if token >= rows.start:
            values["norms"] = np.linalg.norm(state, axis=(1, 2))
            for name, kept in found.items():
                kept.append(values[name])
    return {name: state if name == "state" else np.stack(found[name]) for name in names}


def _cache(step: Step, names: Collection[str]) -> Values:
    """[K, S, D] after the write. Positions that a sliding window has left behind are NaN."""
    cache = step.inputs["cache"]
    keys, values, _ = cache.read(step.site.tokens)
    before = ((0, 0), (cache.length - keys.shape[1], 0), (0, 0))
    return {name: np.pad(keys if name == "keys" else values, before, constant_values=np.nan) for name in names}


def _angles(model: Model, step: Step, rows: slice) -> np.ndarray:
    """Radians [T, pairs], whole turns included, which the kernel's cosines and sines no longer show."""
    blocks = [*model.transformer.blocks, *([model.mtp.block] if model.mtp else [])]
    mixer = blocks[step.site.layer].mixer
    assert isinstance(mixer, Attention)
    return (step.site.position + np.arange(rows.start, rows.stop))[:, None] * mixer.rotary.frequencies
