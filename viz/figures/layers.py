"""Figures of the values inside a layer: attention's weights, the router's choices, and DeltaNet's memory."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from ...trace import Trace, TraceError
from ...trace.captured import Capture
from .canvas import (
    MOST_TOKEN_LABELS,
    SIGNED,
    choose,
    heat_map,
    label,
    model_name,
    page,
    shape_of,
    styled,
    token_axis,
    whole_numbers,
)

MOST_MAPS = 16
MOST_STATES = 4


def _layer(capture: Capture, name: str, wanted: int | None) -> int:
    if not capture.layers(name):
        raise TraceError(f"This figure needs {name!r}. Add it to the names that you capture.")
    return choose("layer", wanted, capture.layers(name))


def _heads(wanted: Sequence[int] | None, count: int, most: int) -> tuple[list[int], str]:
    """The heads to draw, and a remark if some had to be left out."""
    if wanted:
        return [choose("head", head, range(count)) for head in dict.fromkeys(wanted)], ""
    return list(range(min(count, most))), f" These are the first {most} of {count} heads." * (count > most)


def _token_title(tokens: Sequence[str], role: str) -> str:
    return f"{role} token" if len(tokens) <= MOST_TOKEN_LABELS else f"{role} position (tokens)"


@styled
def plot_attention(capture: Capture, layer: int | None = None, heads: Sequence[int] | None = None) -> Figure:
    """A map for each head, from a capture of "attention.weights". If that holds one position, a row for each head."""
    layer, shape = _layer(capture, "attention.weights", layer), shape_of(capture.trace)
    weights, rows = capture["attention.weights", layer], np.array(capture.positions)  # [H, T, S], [T]
    heads, remark = _heads(heads, shape.heads, MOST_MAPS if len(rows) > 1 else shape.heads)
    distance = rows[:, None] - np.arange(weights.shape[-1])
    visible = (distance >= 0) & (distance < (shape.window if shape.kind(layer) == "S" else np.inf))
    weights = np.where(visible, weights[heads], np.nan)
    queries, keys = [capture.tokens[row] for row in rows], capture.tokens[: weights.shape[-1]]
    group, scale = shape.heads // shape.kv_heads, PowerNorm(0.5, 0, 1)
    names = [f"head {head} (KV head {head // group})" for head in heads]
    if 1 < len(rows) < len(capture.tokens):
        remark += f" The rows are positions {rows[0]:,} to {rows[-1]:,}."
    title = f"Attention in layer {layer} of {model_name(capture.trace)}"
    note = f"Measured in this run. Each row adds up to 1.{' Grey is masked.' * (not visible.all())}{remark}"

    def inches(tokens: Sequence[str], each: float) -> float:
        return max(1.6, each * len(tokens)) if len(tokens) <= MOST_TOKEN_LABELS else 3.0

    if len(rows) == 1:
        title += f", from “{label(queries[0])}” at position {rows[0]}"
        figure = page(max(7.5, 3 + inches(keys, 0.14)), max(2.4, 1.3 + 0.22 * len(heads)), title, note)
        axes = figure.subplots()
        image, panels = heat_map(axes, weights[:, 0], norm=scale), [axes]
        axes.set_yticks(range(len(heads)), names)
        axes.set_xlabel(_token_title(keys, "Key"))
        token_axis(axes.xaxis, keys, size=8)
    else:
        across = min(len(heads), group if 3 <= group <= 4 else 2 if len(heads) <= 4 else 4)
        down = math.ceil(len(heads) / across)
        width, height = across * (0.15 + inches(keys, 0.105)), down * (0.35 + inches(queries, 0.105))
        figure = page(max(6, width + 2), height + 1.1, title, note)
        panels = [figure.add_subplot(down, across, place + 1) for place in range(len(heads))]
        images = [heat_map(axes, each, top=rows[0], norm=scale) for axes, each in zip(panels, weights, strict=True)]
        for place, axes in enumerate(panels):
            axes.set(title=names[place], xticks=[], yticks=[])
            if place + across >= len(heads):
                axes.set_xlabel(_token_title(keys, "Key"))
                token_axis(axes.xaxis, keys, size=6.5)
            if place % across == 0:
                axes.set_ylabel(_token_title(queries, "Query"))
                token_axis(axes.yaxis, queries, rows[0], size=6.5)
        image = images[0]
    ticks, aspect = [0, 0.05, 0.25, 0.5, 1], 5 * figure.get_figheight()
    figure.colorbar(image, ax=panels, label="Weight (0 to 1)", ticks=ticks, aspect=aspect, pad=0.02)
    return figure


@styled
def plot_experts(trace: Trace, layer: int | None = None) -> Figure:
    """How often each expert was chosen in each layer, and token by token in one layer."""
    passes = [each for each in trace.passes if each.model == "target"]
    own = {each.index for each in passes}
    layers = sorted({layer for index, layer in trace.routing if index in own})
    if not layers:
        raise TraceError("No tokens were routed in this trace. It takes a real run of a model with experts.")
    layer, shape = choose("layer", layer, layers), shape_of(trace)

    def routed(layer: int) -> list[np.ndarray]:  # experts and shares, [tokens, k]
        found = [trace.routing[key] for each in passes if (key := (each.index, layer)) in trace.routing]
        return [np.concatenate(parts) for parts in zip(*found, strict=True)]

    chosen = [routed(each)[0] for each in layers]
    use = np.array([100 * np.bincount(each.ravel(), minlength=shape.experts) / len(each) for each in chosen])
    ids = [token for each in passes if (each.index, layer) in trace.routing for token in each.ids]
    experts, shares = (each[-MOST_TOKEN_LABELS:] for each in routed(layer))
    by_token = np.zeros((len(experts), shape.experts))
    np.put_along_axis(by_token, experts, shares, axis=1)

    heights = [float(np.clip(0.13 * len(layers), 0.9, 4)), float(np.clip(0.1 * shape.experts, 1.4, 4.5))]
    note = f"Counted over {len(ids):,} tokens. Each chooses {shape.active_experts} of {shape.experts} experts, "
    note += f"so an even spread would be {shape.active_experts / shape.experts:.0%}."
    figure = page(max(7.5, 1.8 + 0.14 * len(experts)), sum(heights) + 2.2, f"Expert use: {model_name(trace)}", note)
    above, below = figure.subplots(2, height_ratios=heights)
    image = heat_map(above, use, vmax=use.max())
    figure.colorbar(image, label="Tokens (%)", pad=0.02, aspect=7 * heights[0])
    above.set(title="Tokens that chose each expert", xlabel="Expert", ylabel="Layer")
    above.invert_yaxis()
    whole_numbers(above.xaxis, range(shape.experts))
    whole_numbers(above.yaxis, layers, 8)
    image = heat_map(below, by_token.T, vmax=by_token.max())
    figure.colorbar(image, label="Share (0 to 1)", pad=0.02, aspect=7 * heights[1])
    which = "each token" if len(ids) == len(experts) else f"the last {len(experts)} tokens"
    below.set(title=f"The experts of {which} in layer {layer}", xlabel="Token", ylabel="Expert")
    token_axis(below.xaxis, [trace.pieces.get(token, "") for token in ids[-len(experts) :]])
    whole_numbers(below.yaxis, range(shape.experts), 8)
    return figure


@styled
def plot_deltanet(capture: Capture, layer: int | None = None, heads: Sequence[int] | None = None) -> Figure:
    """Some heads' memories, and how each token fades and edits them.

    It takes a capture of "delta_rule.state", "ssm_decay" and "ssm_strength".
    """
    layer = _layer(capture, "delta_rule.state", layer)
    states, rows = capture["delta_rule.state", layer], capture.positions  # [V, A, B]
    heads, remark = _heads(heads, len(states), MOST_STATES)
    tokens, down = [capture.tokens[row] for row in rows], math.ceil(len(heads) / MOST_STATES)
    gates = {"ssm_decay": "Decay: how much of the memory survives each token"}
    gates["ssm_strength"] = "Strength: how hard each token writes"
    width = max(8.5, 1.8 + 0.14 * len(tokens)) if len(tokens) <= MOST_TOKEN_LABELS else 9
    heights = [2.3 * down, 2 + 2 * float(np.clip(0.09 * len(states), 0.7, 2))]
    note = (
        f"Measured in this run. Each memory is shown after {rows[-1] + 1:,} tokens, and its size never changes.{remark}"
    )
    figure = page(width, sum(heights), f"DeltaNet in layer {layer} of {model_name(capture.trace)}", note)
    above, below = figure.subfigures(2, height_ratios=heights)  # pyright: ignore[reportGeneralTypeIssues]

    for place, head in enumerate(heads):
        axes = above.add_subplot(down, min(len(heads), MOST_STATES), place + 1)
        largest = float(np.abs(np.nan_to_num(states[head])).max()) or 1.0
        image = heat_map(axes, states[head] / largest, cmap=SIGNED, vmin=-1, aspect="equal")
        axes.set(title=f"head {head}: ±{largest:.2g}", xlabel="Value index")
        axes.set_ylabel("" if place % MOST_STATES else "Key index")
        whole_numbers(axes.xaxis, range(states.shape[2]), 4)
        whole_numbers(axes.yaxis, range(states.shape[1]), 4)
        if place == len(heads) - 1:
            above.colorbar(image, ax=above.axes, label="Share of the largest", pad=0.02, aspect=14 * down)

    panels = below.subplots(2, sharex=True)
    images = []
    for axes, (name, title) in zip(panels, gates.items(), strict=True):
        images.append(heat_map(axes, capture[name, _layer(capture, name, layer)].T, left=rows[0]))
        axes.set(title=title, ylabel="Head")
        whole_numbers(axes.yaxis, range(len(states)), 4)
    token_axis(panels[1].xaxis, tokens, rows[0])
    panels[0].tick_params(bottom=False)
    panels[1].set_xlabel("Token" if len(tokens) <= MOST_TOKEN_LABELS else "Position (tokens)")
    below.colorbar(images[0], ax=panels, label="Fraction (0 to 1)", pad=0.02)
    return figure
