"""Reading a Hugging Face checkpoint: its JSON files, and its safetensors as views of a memory map."""

import json
import math
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .errors import WeightsError
from .formats import FORMATS
from .gguf_file import Tensor

_LONGEST_HEADER = 100_000_000  # the format's own limit


class Checkpoint:
    """`find` gives a file's path, or None. It may download, so each file is asked for only when it is needed."""

    def __init__(self, name: str, find: Callable[[str], Path | None]) -> None:
        self.name, self.find = name, find

    @classmethod
    def in_folder(cls, folder: Path) -> "Checkpoint":
        return cls(folder.resolve().name, lambda name: folder / name if (folder / name).is_file() else None)

    def json(self, filename: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if (path := self.find(filename)) is None:
            return {}
        try:
            contents = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise WeightsError(f"{filename} is not JSON ({error}). Download it again.") from None
        if not isinstance(contents, dict):
            raise WeightsError(f"{filename} is not a JSON object. Download it again.")
        return contents

    def tensors(self) -> dict[str, Tensor]:
        if path := self.find("model.safetensors"):
            return read_safetensors(path)
        names = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        if not names:
            raise WeightsError("it has no model.safetensors. Save it in that format: pickled weights are not read.")
        tensors = {}
        for name in names:
            if Path(name).name != name or (path := self.find(name)) is None:
                raise WeightsError(f"its index lists {name}, which is not beside it. Download every shard.")
            tensors |= read_safetensors(path)
        return tensors


def read_safetensors(path: Path) -> dict[str, Tensor]:
    """The file is the length of a JSON table, the table, and the tensors' bytes."""
    with path.open("rb") as file:
        start = file.read(9)
        if start.startswith(b"version h"):
            raise WeightsError(f"{path.name} is a Git LFS pointer. Run `git lfs pull`.")
        length = int.from_bytes(start[:8], "little")
        if start[8:] != b"{" or length > _LONGEST_HEADER:
            raise WeightsError(f"{path.name} is not a safetensors file. Download it again.")
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(buffer, np.uint8)[8 + length :]
    damaged = WeightsError(f"{path.name} is truncated or damaged. Download it again.")
    try:
        table = json.loads(buffer[8 : 8 + length])
    except (ValueError, RecursionError):
        raise damaged from None

    tensors = {}
    for name, entry in table.items():
        if name == "__metadata__":
            continue
        format, shape, (low, high) = entry["dtype"], tuple(entry["shape"]) or (1,), entry["data_offsets"]
        if format not in ("F32", "F16", "BF16"):
            raise WeightsError(f"{name} is stored as {format}. Use the model's F32, F16 or BF16 weights.")
        stored_shape = (*shape[:-1], shape[-1] * FORMATS[format].block_bytes)
        if not 0 <= low <= high <= len(data) or high - low != math.prod(stored_shape):
            raise damaged
        tensors[name] = Tensor(name, format, shape, data[low:high].reshape(stored_shape))
    return tensors
