"""The page's data as compact JSON."""

import json
import math
from typing import Any

import numpy as np


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return None if not math.isfinite(value) else int(value) if value.is_integer() else float(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "f":
            return value.tolist()
        digits = 7 if value.dtype == np.float64 else 4  # times need more than a tensor's values do
        return _rounded(value.tolist(), f".{digits}g")
    return _plain(value.item()) if isinstance(value, np.generic) else value


def _rounded(values: Any, style: str) -> Any:
    if isinstance(values, list):
        return [_rounded(each, style) for each in values]
    return _plain(values if values.is_integer() else float(format(values, style)))


def encode(data: Any) -> bytes:
    """Arrays become lists, and numbers that aren't finite become null."""
    return json.dumps(_plain(data), separators=(",", ":")).encode("ascii")
