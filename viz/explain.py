"""What an operation means, for the terminal, the figures and the console alike.

The words are in explanations.py, the cost formulas in costs.py, and the source is read from the engine's own file.
"""

import ast
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..trace import TraceError
from ..trace.names import KIND_OF
from .costs import FORMULAS, SYMBOLS, Cost, Working, cost
from .explanations import KINDS, OPERATIONS, SUB_STEPS, Place

__all__ = ["SYMBOLS", "Cost", "Explanation", "Source", "Working", "cost", "explain", "source", "sub_steps"]

_REFERENCE = "engine/kernels/reference.py"


class Explanation(NamedTuple):
    name: str
    kind: str
    title: str
    sentence: str
    equation: str
    flops: str  # the cost formulas, which `cost` fills in; a sub-step has those of its whole operation
    bytes: str  # of weights and cache
    why: str  # why it matters
    change: str  # what would change its cost


class Source(NamedTuple):
    """The reference kernel, as it stands in the installed package."""

    path: str
    first_line: int
    text: str
    marked: tuple[int, ...]  # the numbers of the lines that make a sub-step's value


def explain(name: str) -> Explanation:
    """`name` is an operation ("attn_q"), a kind ("projection") or a sub-step ("attention.weights")."""
    place = OPERATIONS.get(name) or SUB_STEPS.get(name) or (Place("", "") if name in KINDS else None)
    if place is None:
        raise TraceError(f"There is no operation {name!r}. There are: {', '.join([*OPERATIONS, *SUB_STEPS])}.")
    kind = KIND_OF.get(name.partition(".")[0], name)
    general, formulas = KINDS[kind], FORMULAS[kind]
    return Explanation(
        name,
        kind,
        place.title or general.title,
        place.sentence or general.sentence,
        place.equation or general.equation,
        formulas.flops or "0",
        " + ".join(filter(None, (formulas.weights, formulas.cache))) or "0",
        place.why or general.why,
        general.change,
    )


def sub_steps(name: str) -> tuple[str, ...]:
    """The steps inside an operation, in order. Most have none."""
    return tuple(each for each in SUB_STEPS if each.startswith(f"{name}."))


@cache
def source(name: str) -> Source:
    lines, functions = _reference()
    if (kind := explain(name).kind) == "gelu":
        return Source(_REFERENCE, 0, "# No kernel: models with a plain GELU are estimated, and never run.", ())
    function = functions[kind]
    marked = [
        line
        for node in ast.walk(function)
        if isinstance(node, ast.Call) and ast.unparse(node).startswith(f"tap({name.partition('.')[2]!r},")
        for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)
    ]
    if name == "attention.scores":  # the product stands on the line before its tap
        marked.insert(0, marked[0] - 1)
    return Source(_REFERENCE, function.lineno, "\n".join(lines[function.lineno - 1 : function.end_lineno]), (*marked,))


@cache
def _reference() -> tuple[list[str], dict[str, ast.FunctionDef]]:
    """Read as text, since the views never import the engine."""
    text = (Path(__file__).parent.parent / _REFERENCE).read_text(encoding="utf-8")
    return text.splitlines(), {node.name: node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}
