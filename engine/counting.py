"""What each operation costs, counted from the operands that its kernel is handed. docs/counting.md has the rules.

Each function has its kernel's name and arguments, and is called just after it. It returns

    format, rows, inner, outer, weight bytes, cache bytes, activation bytes, written bytes, FLOPs

as a plain tuple, since a pass makes hundreds of them.
"""

from collections.abc import Callable

import numpy as np

from .kernels.operands import KVCache, Matrix

Array = np.ndarray
Count = tuple[str, int, int, int, int, int, int, int, int]


def _elementwise(x: Array, flops: int, read: int, inner: int = 0, weight_bytes: int = 0) -> Count:
    """An operation whose result has the shape of x."""
    return "", len(x), inner, x.size // len(x), weight_bytes, 0, read, x.nbytes, flops


def embedding(ids: Array, table: Matrix) -> Count:
    rows_read = len(ids) * table.stored.shape[-1]
    return table.format, len(ids), 0, table.inputs, rows_read, 0, ids.nbytes, 4 * len(ids) * table.inputs, 0


def scale(x: Array, factor: float) -> Count:
    return _elementwise(x, x.size, x.nbytes)


def rms_norm(x: Array, weight: Array, epsilon: float) -> Count:
    return _elementwise(x, 4 * x.size + 3 * (x.size // weight.size), x.nbytes, weight.size, weight.nbytes)


def projection(x: Array, weight: Matrix) -> Count:
    tokens, inputs = x.shape
    results = tokens * weight.outputs
    weight_bytes, flops = weight.nbytes, 2 * inputs * results
    if weight.bias is not None:
        weight_bytes += weight.bias.nbytes
        flops += results
    return weight.format, tokens, inputs, weight.outputs, weight_bytes, 0, x.nbytes, 4 * results, flops


def residual(stream: Array, update: Array, factor: float) -> Count:
    return _elementwise(stream, stream.size if factor == 1 else 2 * stream.size, stream.nbytes + update.nbytes)


def rope(x: Array, cos: Array, sin: Array, adjacent: bool) -> Count:
    return _elementwise(x, 6 * cos.size * x.shape[1], x.nbytes + cos.nbytes + sin.nbytes, 2 * cos.shape[1])


def cache_write(keys: Array, values: Array, cache: KVCache) -> Count:
    tokens, size = len(keys), keys.size + values.size
    return cache.format, tokens, 0, size // tokens, 0, 0, 4 * size, tokens * cache.bytes_per_token, 0


def attention(queries: Array, cache: KVCache, factor: float) -> Count:
    tokens, heads, head_size = queries.shape
    position = cache.length - tokens
    rows = pairs = cache.length - cache.oldest_visible(position)
    if tokens > 1:
        seen = np.arange(position + 1, cache.length + 1)
        pairs = int(np.minimum(seen, cache.window or cache.length).sum())
    size, flops = queries.nbytes, heads * pairs * (4 * head_size + 5)
    return cache.format, tokens, rows, heads * head_size, 0, rows * cache.bytes_per_token, size, size, flops


def sigmoid(x: Array) -> Count:
    return _elementwise(x, 4 * x.size, x.nbytes)


def sigmoid_gate(x: Array, gate: Array) -> Count:
    return _elementwise(x, 4 * gate.size + x.size, x.nbytes + gate.nbytes)


def swiglu(gate: Array, up: Array) -> Count:
    return _elementwise(up, 6 * up.size, gate.nbytes + up.nbytes)


def geglu(gate: Array, up: Array) -> Count:
    return _elementwise(up, 10 * up.size, gate.nbytes + up.nbytes)


def router(x: Array, weight: Matrix, k: int) -> Count:
    tokens, width = x.shape
    flops = 2 * x.size * weight.outputs + tokens * (4 * weight.outputs + 2 * k)
    return weight.format, tokens, width, weight.outputs, weight.nbytes, 0, x.nbytes, 8 * tokens * k, flops


def expert_projection(x: Array, weight: Matrix, experts: Array) -> Count:
    weight_bytes = len(set(experts.ravel().tolist())) * (weight.nbytes // weight.shape[0])
    results, read = experts.size * weight.outputs, x.nbytes + experts.nbytes
    flops = 2 * weight.inputs * results
    return weight.format, experts.size, weight.inputs, weight.outputs, weight_bytes, 0, read, 4 * results, flops


def expert_mix(outputs: Array, shares: Array) -> Count:
    tokens, k, width = outputs.shape
    return "", tokens, k, width, 0, 0, outputs.nbytes + shares.nbytes, 4 * tokens * width, 2 * outputs.size


def convolution(x: Array, weight: Array, recent: Array) -> Count:
    length, channels = weight.shape
    flops = x.size * (2 * length + 5)
    return "", len(x), length, channels, weight.nbytes, recent.nbytes, x.nbytes, x.nbytes + recent.nbytes, flops


def unit_norm(x: Array, epsilon: float) -> Count:
    return _elementwise(x, 3 * x.size + 2 * (x.size // x.shape[-1]), x.nbytes, x.shape[-1])


def decay(alpha: Array, bias: Array, rate: Array) -> Count:
    return _elementwise(alpha, 6 * alpha.size, alpha.nbytes, 0, bias.nbytes + rate.nbytes)


def delta_rule(queries: Array, keys: Array, values: Array, decays: Array, strengths: Array, state: Array) -> Count:
    tokens = len(values)
    read = queries.nbytes + keys.nbytes + values.nbytes + decays.nbytes + strengths.nbytes
    flops = 7 * tokens * state.size + 3 * values.size
    return "", tokens, keys.shape[-1], values.size // tokens, 0, state.nbytes, read, values.nbytes + state.nbytes, flops


def varying(tokens: int) -> set[Callable[..., Count]]:
    """The operations that depend on more than a pass's size: on the cache's length, or on the experts chosen."""
    return {attention, router} if tokens == 1 else {attention, router, expert_projection}  # one token reads k experts
