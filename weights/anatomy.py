"""One weight, from its bits in the file to its value, and from there back up to the size of the file."""

import difflib
import math
import re
from typing import Any

import numpy as np

from .block_layouts import IQ4_TABLE, Field, layout_of
from .errors import WeightsError
from .formats import FORMATS, dequantise
from .gguf_file import GGUFFile, Tensor


def find_tensor(file: GGUFFile, name: str) -> Tensor:
    """By its name in the file, where ".weight" may be left off."""
    for candidate in (name, f"{name}.weight"):
        if candidate in file.tensors:
            return file.tensors[candidate]
    if not file.tensors:
        raise WeightsError(f"{file.path} holds no tensors. Name a model's file.")
    patterns = dict.fromkeys(re.sub(r"^blk\.\d+\.", "blk.N.", each).removesuffix(".weight") for each in file.tensors)
    layers = [int(match[1]) for each in file.tensors if (match := re.match(r"blk\.(\d{1,9})\.", each))]
    near = difflib.get_close_matches(name, [each.removesuffix(".weight") for each in file.tensors], n=1)
    raise WeightsError(
        f"There is no tensor {name!r}. {f'Did you mean {near[0]}? ' if near else ''}"
        f"This file has {', '.join(list(patterns)[:60])}{f', with N from 0 to {max(layers)}' if layers else ''}."
    )


def weight_anatomy(file: GGUFFile, tensor: str, row: int = 0, column: int = 0, expert: int = 0) -> dict[str, Any]:
    """One weight's bits, its block, the arithmetic that decodes it and the sizes above it, as plain JSON data.

    `expert` picks a matrix from a stack of them. Where a format isn't taken apart, `fields` is empty and `formula` and
    `arithmetic` are None. A value that isn't finite is None.
    """
    found = find_tensor(file, tensor)
    matrices, (rows, columns) = math.prod(found.shape[:-2]), (1, *found.shape)[-2:]
    for axis, index, size in (("expert", expert, matrices), ("row", row, rows), ("column", column, columns)):
        if not 0 <= index < size:
            raise WeightsError(f"{found.name} is {list(found.shape)}, so its {axis} is 0 to {size - 1}, not {index}.")

    _, block_weights, block_bytes = FORMATS[found.format]
    index, place = divmod(column, block_weights)
    stored = found.data.reshape(matrices, rows, -1, block_bytes)[expert, row, index]
    block, layout = stored.tobytes(), layout_of(found.format, stored.tobytes())
    with np.errstate(all="ignore"):
        values = dequantise(stored, found.format).tolist()
    result = {
        "tensor": found.name,
        "format": found.format,
        "shape": list(found.shape),
        "expert": expert if len(found.shape) > 2 else None,
        "row": row,
        "column": column,
        "value": _finite(values[place]),
        "bits_per_weight": 8 * block_bytes / block_weights,
        "block": {
            "index": index,  # in the row
            "place": place,  # of this weight in the block
            "contents": layout.contents if layout else None,
            "bytes": list(block),
            "values": [_finite(value) for value in values],
        },
        "fields": [],
        "formula": None,
        "arithmetic": None,
        "table": list(IQ4_TABLE) if found.format.startswith("IQ4") else None,
        "sizes": _sizes(file, found),
    }
    if layout is None:
        return result

    fields = layout.fields(place)
    bits, numbers = zip(*(_read(field, block) for field in fields), strict=True)
    written = {
        f.name: f"({number:.7g})" if number < 0 else f"{number:.7g}" for f, number in zip(fields, numbers, strict=True)
    }
    with np.errstate(all="ignore"):
        value = float(np.float32(layout.decode(*numbers)))
    return result | {
        "value": _finite(value),
        "fields": [
            {
                "name": field.name,
                "meaning": field.meaning,
                "kind": field.kind,
                "bits": field_bits,
                "value": _finite(number),
                "parts": [{"byte": byte, "lowest_bit": low, "bits": width} for byte, low, width in field.parts],
            }
            for field, field_bits, number in zip(fields, bits, numbers, strict=True)
        ],
        "formula": layout.formula.format_map({field.name: field.name for field in fields}),
        "arithmetic": layout.formula.format_map(written),
    }


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _read(field: Field, block: bytes) -> tuple[str, Any]:
    bits = "".join(f"{block[byte] >> low & (1 << width) - 1:0{width}b}" for byte, low, width in field.parts)
    number = int(bits, 2)
    if field.kind == "float16":
        return bits, float(np.uint16(number).view(np.float16))
    return bits, number - 2 ** len(bits) if field.kind == "signed" and bits[0] == "1" else number


def _sizes(file: GGUFFile, tensor: Tensor) -> list[dict[str, Any]]:
    """Block, row, matrix, layer and file, each counted from the tensor table."""
    _, weights, size = FORMATS[tensor.format]
    levels = [("block" if weights > 1 else "weight", "", weights, size)]
    counts = [tensor.shape[-1] // weights, *tensor.shape[-2:-1]]
    counts += [math.prod(tensor.shape[:-2])] if len(tensor.shape) > 2 else []
    for level, count in zip(("row", "matrix", "stack"), counts, strict=False):
        below, _, weights, size = levels[-1]
        plural = "matrices" if below == "matrix" else f"{below}s"
        levels.append(
            (level, f"{count:,} {below if count == 1 else plural} × {size:,} B", weights * count, size * count)
        )

    if layer := re.match(r"blk\.(\d+)\.", tensor.name):
        members = [each for name, each in file.tensors.items() if name.startswith(layer[0])]
        totals = sum(each.size for each in members), sum(each.nbytes for each in members)
        levels.append((f"layer {layer[1]}", f"{len(members)} tensors", *totals))
    everything = sum(each.size for each in file.tensors.values())
    levels.append(("file", f"{len(file.tensors):,} tensors and a header", everything, file.file_bytes))
    return [dict(zip(("level", "made_of", "weights", "bytes"), level, strict=True)) for level in levels]
