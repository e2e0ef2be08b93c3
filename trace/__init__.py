"""The record of a request, the formulas that estimate one, and what either costs on a machine."""

from .captured import Capture, Lens
from .comparison import Comparison, compare
from .errors import TraceError
from .estimator import estimate_like, estimate_trace
from .forecast import Estimate, estimate
from .machine import Machine
from .machines import find_machine
from .models import find_shape
from .pricing import CostModel, Seconds, Split, price, split, split_by
from .record import Operation, Pass, Round, Routing, Totals, Trace
from .request import Request
from .shape import ModelShape
from .survey import fits

__all__ = [
    "Capture",
    "Comparison",
    "CostModel",
    "Estimate",
    "Lens",
    "Machine",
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
    "compare",
    "estimate",
    "estimate_like",
    "estimate_trace",
    "find_machine",
    "find_shape",
    "fits",
    "price",
    "split",
    "split_by",
]
