"""The record of a request, the formulas that estimate one, and what either costs on a machine."""

from .errors import TraceError
from .estimator import estimate_like, estimate_trace
from .pricing import CostModel, Seconds, Split, price, split, split_by
from .record import Operation, Pass, Round, Routing, Totals, Trace
from .request import Request
from .shape import ModelShape

__all__ = [
    "CostModel",
    "ModelShape",
    "Operation",
    "Pass",
    "Request",
    "Round",
    "Routing",
    "Seconds",
    "Split",
    "Totals",
    "Trace",
    "TraceError",
    "estimate_like",
    "estimate_trace",
    "price",
    "split",
    "split_by",
]
