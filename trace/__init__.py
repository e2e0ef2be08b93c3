"""The record of a request, the formulas that estimate one, and what either costs on a machine."""

from .errors import TraceError
from .record import Operation, Pass, Round, Routing, Totals, Trace

__all__ = ["Operation", "Pass", "Round", "Routing", "Totals", "Trace", "TraceError"]
