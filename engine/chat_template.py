"""Turning a conversation into the text that a model was trained on, with the Jinja template in its file.

The template is a stranger's program. Jinja's sandbox keeps it from Python's objects; the limits here stop one that
loops or grows without end. Otherwise it is run as transformers runs it, since that is what its authors tested.
"""

import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from .errors import EngineError

_MOST_STEPS = 1_000_000  # turns of loops, and calls
_MOST_CHARACTERS = 2**25
_MOST_BITS = 256


class _RefusalError(Exception):
    """The template itself objects to the conversation."""


def _raise_exception(message: str) -> NoReturn:
    raise _RefusalError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _check_length(length: int) -> None:
    if length > _MOST_CHARACTERS:
        raise OverflowError("it makes too much text")


class _GenerationTag(Extension):
    """`{% generation %}` marks the replies for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _AddLimits(NodeTransformer):
    """Sends each loop's items, and each value that may have grown, through one of the sandbox's checks."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "_counted", [], [], None, None, lineno=node.lineno)
        if isinstance(node, nodes.Concat | nodes.Add | nodes.Filter):
            return nodes.Filter(node, "_bounded", [], [], None, None, lineno=node.lineno)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        extensions = [loopcontrols, _GenerationTag]
        # The optimiser would run the checks on constants once, while compiling, and then drop them.
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.steps = 0
        self.filters.update(tojson=_to_json, _counted=self._counted, _bounded=self._bounded)
        functions: dict[str, Any] = {
            "raise_exception": _raise_exception,
            "strftime_now": lambda format: datetime.now().strftime(format),
        }
        self.globals.update(functions)
        del self.globals["lipsum"]

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MOST_STEPS:
            raise OverflowError("it runs for too long")

    def _counted(self, items: Iterable[Any]) -> list[Any]:
        items = list(items)
        self._spend(len(items))
        return items

    def _bounded(self, value: Any) -> Any:
        if isinstance(value, str | list | tuple):
            _check_length(len(value))
            self._spend(len(value) // 10_000)
        return value

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._spend(5)
        return self._bounded(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise OverflowError("it makes too large a number")
        for sequence, count in ((left, right), (right, left)):
            if isinstance(sequence, str | list | tuple) and isinstance(count, int):
                _check_length(len(sequence) * count)
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    def __init__(self, source: str) -> None:
        self._source = source
        self._sandbox = _Sandbox()
        self._template: jinja2.Template | None = None

    def render(self, variables: Mapping[str, Any]) -> str:
        self._sandbox.steps = 0
        parts, length = [], 0
        try:
            if self._template is None:
                self._template = self._sandbox.from_string(_AddLimits().visit(self._sandbox.parse(self._source)))
            for part in self._template.generate(variables):
                parts.append(part)
                _check_length(length := length + len(part))
        except _RefusalError as error:
            raise EngineError(f"The model's chat template refuses this conversation: {str(error)[:300]}") from None
        except Exception as error:  # a program can fail in any way at all
            reason = str(error)[:300].rstrip(".") or type(error).__name__
            raise EngineError(f"The model's chat template failed: {reason}. Use --raw to send plain text.") from None
        return "".join(parts)
