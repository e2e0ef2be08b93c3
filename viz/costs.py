"""Each kind of operation's cost formulas, and the same with one operation's numbers filled in."""

import ast
import math
import operator
import re
from typing import NamedTuple

from ..trace import ModelShape, Operation
from ..trace.names import NO_LAYER

# Beside the dimensions in palette.DIMENSIONS.
SYMBOLS = {
    "I": "inputs of the matrix",
    "O": "outputs of the matrix",
    "n": "values in the result",
    "r": "vectors",
    "d": "values in a vector",
    "g": "gate values",
    "b": "bits per weight",
    "c": "bytes per cached value",
    "P": "pairs of token and position that the mask lets through",
    "X": "distinct experts",
}


class Formulas(NamedTuple):
    """As docs/counting.md tabulates them. An empty one is a cost that the kind doesn't have."""

    flops: str = ""
    weights: str = ""  # bytes read
    cache: str = ""  # bytes read, or for a cache write, written


FORMULAS = {
    "embedding": Formulas(weights="T·W·b/8"),
    "scale": Formulas("n"),
    "rms_norm": Formulas("4·n + 3·r", "4·d"),
    "projection": Formulas("2·T·I·O", "I·O·b/8"),
    "rope": Formulas("6·T·H·R"),
    "cache_write": Formulas(cache="2·T·K·D·c"),
    "attention": Formulas("H·P·(4·D + 5)", cache="2·S·K·D·c"),
    "sigmoid_gate": Formulas("4·g + n"),
    "convolution": Formulas("T·C·(2·L + 5)", "4·C·L", "4·C·(L − 1)"),
    "unit_norm": Formulas("3·n + 2·r"),
    "decay": Formulas("6·T·V", "8·V"),
    "sigmoid": Formulas("4·n"),
    "delta_rule": Formulas("T·V·(7·A·B + 3·B)", cache="4·V·A·B"),
    "swiglu": Formulas("6·n"),
    "residual": Formulas("n"),
    "geglu": Formulas("10·n"),
    "gelu": Formulas("9·n"),
    "router": Formulas("T·(2·W·E + 4·E + 2·k)", "W·E·b/8"),
    "expert_projection": Formulas("2·T·k·I·O", "X·I·O·b/8"),
    "expert_mix": Formulas("2·T·k·W"),
}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


class Working(NamedTuple):
    """One formula, worked through. `numbers` is empty if they don't come to the recorded value."""

    formula: str
    numbers: str
    value: int

    def __str__(self) -> str:
        return " = ".join(dict.fromkeys(part for part in (self.formula, self.numbers, f"{self.value:,}") if part))


class Cost(NamedTuple):
    flops: Working | None
    weights: Working | None  # in bytes
    cache: Working | None


def cost(operation: Operation, shape: ModelShape | None = None) -> Cost:
    """The arithmetic behind an operation's counts. Attention, experts and DeltaNet need its model's shape for it."""
    formulas = _formulas(operation)
    sizes = _sizes(operation, shape, formulas)
    cache = operation.written_bytes if operation.kind == "cache_write" else operation.cache_bytes
    values = (operation.flops, operation.weight_bytes, cache)
    return Cost(*(_work(f, sizes, value) if f else None for f, value in zip(formulas, values, strict=True)))


def _formulas(operation: Operation) -> Formulas:
    plain, results = FORMULAS[operation.kind], operation.rows * operation.outer
    if operation.kind == "projection" and operation.flops != 2 * operation.inner * results:  # it adds a bias
        return Formulas(f"{plain.flops} + T·O", f"{plain.weights} + 4·O")
    if operation.kind == "residual" and operation.flops != results:  # it scales the update
        return Formulas("2·n")
    return Formulas("6·T·K·R") if operation.name == "rope_k" else plain


def _sizes(operation: Operation, shape: ModelShape | None, formulas: Formulas) -> dict[str, float]:
    """The value of each letter. docs/counting.md says what rows, inner and outer are for each kind."""
    rows, inner, outer, kind = operation.rows, operation.inner, operation.outer, operation.kind
    sizes: dict[str, float] = {"T": rows, "n": rows * outer, "I": inner, "O": outer, "d": inner, "R": inner // 2}
    sizes |= {"W": inner if kind == "router" else outer, "E": outer, "C": outer, "L": inner, "S": inner, "V": outer}
    sizes |= {"r": rows * outer // max(inner, 1), "g": rows if operation.name == "shared_gating" else rows * outer}
    matrix_bytes = operation.weight_bytes - (4 * outer if formulas.weights.endswith("4·O") else 0)
    sizes["b"] = 8 * matrix_bytes / max((rows if kind == "embedding" else inner) * outer, 1)
    if shape is None:
        return sizes

    sizes |= {"H": shape.heads, "K": shape.kv_heads, "D": shape.head_size, "k": shape.active_experts}
    if kind in ("attention", "cache_write"):
        moved = operation.cache_bytes / inner if kind == "attention" else operation.written_bytes / rows
        sizes["c"] = moved / (2 * shape.kv_heads * shape.head_size)
    if kind == "attention":
        window = shape.window if operation.layer != NO_LAYER and shape.kind(operation.layer) == "S" else inner
        sizes["P"] = sum(min(seen, window) for seen in range(inner - rows + 1, inner + 1))
    if kind == "delta_rule":
        sizes |= {"V": shape.delta_value_heads, "A": inner, "B": shape.delta_value_size}
    if kind == "expert_projection" and (stored := shape.storage.get(f"blk.{operation.layer}.{operation.name}")):
        distinct = 8 * operation.weight_bytes / (inner * outer * stored.bits)
        sizes |= {"T": rows // shape.active_experts, "b": stored.bits, "X": distinct}
    return sizes


def _work(formula: str, sizes: dict[str, float], value: int) -> Working:
    if not all(letter in sizes for letter in re.findall("[A-Za-z]", formula)):
        return Working(formula, "", value)
    numbers = re.sub("[A-Za-z]", lambda letter: f"{sizes[letter[0]]:.4f}".rstrip("0").rstrip("."), formula)
    result = _evaluate(ast.parse(numbers.replace("·", "*").replace("−", "-"), mode="eval").body)
    if not math.isclose(result, value, rel_tol=1e-4):  # an estimate's bits per weight are rounded to show them
        return Working(formula, "", value)
    return Working(formula, "" if numbers.isdecimal() else numbers, value)


def _evaluate(node: ast.expr) -> float:
    if isinstance(node, ast.BinOp):
        return _ARITHMETIC[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    return ast.literal_eval(node)
