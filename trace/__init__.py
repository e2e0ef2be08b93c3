"""The record of a request, the formulas that estimate one, and what either costs on a machine."""

from .errors import TraceError
from .record import Operation, Pass, Round, Routing, Totals, Trace
from .shape import ModelShape

__all__ = ["ModelShape", "Operation", "Pass", "Round", "Routing", "Totals", "Trace", "TraceError"]
