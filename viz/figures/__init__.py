"""matplotlib figures. Each function takes recorded data and returns a Figure; `viz` exports them all."""

from .cost import plot_roofline, plot_timeline, plot_times
from .layers import plot_attention, plot_deltanet, plot_experts
from .memory import plot_grid, plot_memory
from .predictions import plot_logit_lens, plot_sampling, plot_speculation, plot_top_tokens

__all__ = [
    "plot_attention",
    "plot_deltanet",
    "plot_experts",
    "plot_grid",
    "plot_logit_lens",
    "plot_memory",
    "plot_roofline",
    "plot_sampling",
    "plot_speculation",
    "plot_timeline",
    "plot_times",
    "plot_top_tokens",
]
