"""Takes weights out of a GGUF file by name: checks each shape, and splits fused tensors into their parts."""

import math

import numpy as np

from ..weights import GGUFFile, Tensor
from .errors import EngineError
from .kernels.operands import Matrix

# Vision and audio encoders, and the draft head of older Ollama files, ride along unused.
PASSENGERS = ("v.", "a.", "mm.", "mtp.")


class Tensors:
    def __init__(self, file: GGUFFile) -> None:
        self._tensors = file.tensors
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return f"{name}.weight" in self._tensors

    def _take(self, name: str, shape: tuple[int | None, ...]) -> Tensor:
        """The tensor, whose shape must match but for axes of length 1. None matches any length."""
        if name not in self._tensors:
            raise EngineError(f"The file lacks the tensor {name}. Download or convert the model again.")
        tensor = self._tensors[name]
        found = (1,) * (len(shape) - len(tensor.shape)) + tuple(tensor.shape)
        while len(found) > len(shape) and 1 in found:
            found = found[: found.index(1)] + found[found.index(1) + 1 :]
        if len(found) != len(shape) or any(not a or b not in (None, a) for a, b in zip(found, shape, strict=True)):
            wanted = ", ".join("any" if length is None else str(length) for length in shape)
            raise EngineError(f"The tensor {name} has shape {list(tensor.shape)}, but the header implies [{wanted}].")
        self._taken.add(name)
        return tensor

    def array(self, *spellings: str, shape: tuple[int, ...]) -> np.ndarray:
        """A small tensor as float32, under the first of its spellings that the file has."""
        name = next((name for name in spellings if name in self._tensors), spellings[0])
        return np.array(self._take(name, shape).dequantise(), np.float32).reshape(shape)

    def vector(self, name: str, size: int) -> np.ndarray:
        return self.array(f"{name}.weight", shape=(size,))

    def matrix(
        self, name: str, outputs: int | None, inputs: int, experts: int | None = None, may_have_bias: bool = True
    ) -> Matrix:
        stack = () if experts is None else (experts,)
        tensor = self._take(f"{name}.weight", (*stack, outputs, inputs))
        outputs = tensor.size // math.prod((*stack, inputs))
        has_bias = may_have_bias and not stack and f"{name}.bias" in self._tensors
        bias = self.array(f"{name}.bias", shape=(outputs,)) if has_bias else None
        stored = tensor.data.reshape(*stack, outputs, -1)
        return Matrix(tensor.name, tensor.format, (*stack, outputs, inputs), stored, bias)

    def parts(
        self, prefix: str, fused: str, outputs: dict[str, int], inputs: int, experts: int | None = None
    ) -> list[Matrix]:
        """Several matrices, which the file holds one by one or else stacked by rows under the name `fused`."""
        if prefix + fused not in self:
            return [self.matrix(prefix + name, rows, inputs, experts) for name, rows in outputs.items()]
        whole = self.matrix(prefix + fused, sum(outputs.values()), inputs, experts)
        ends = np.cumsum(list(outputs.values())).tolist()
        return [_rows(whole, end - rows, end) for rows, end in zip(outputs.values(), ends, strict=True)]

    def check_all_taken(self, spare: tuple[str, ...]) -> None:
        """A tensor that nothing uses means arithmetic that is missing, and so answers that are quietly wrong."""
        for name in self._tensors:
            if name not in self._taken and not name.startswith(PASSENGERS + spare):
                raise EngineError(f"The file has a tensor {name}, which this engine doesn't know how to use.")


def _rows(whole: Matrix, start: int, end: int) -> Matrix:
    shape = (*whole.shape[:-2], end - start, whole.inputs)
    bias = None if whole.bias is None else whole.bias[start:end]
    return Matrix(whole.name, whole.format, shape, whole.stored[..., start:end, :], bias)


def alternate_heads(whole: Matrix, head_size: int) -> tuple[Matrix, Matrix]:
    """Split a matrix whose rows hold one head of the first part, one head of the second, and so on."""

    def half(which: int) -> Matrix:
        stored = whole.stored.reshape(-1, 2, head_size, whole.stored.shape[-1])[:, which]
        bias = None if whole.bias is None else whole.bias.reshape(-1, 2, head_size)[:, which].flatten()
        return Matrix(whole.name, whole.format, (whole.outputs // 2, whole.inputs), stored, bias)

    return half(0), half(1)
