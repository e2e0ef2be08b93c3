"""Every operation in a few lines of float32 numpy: what a learner is shown, and what `fast` is tested against.

Axes: T new tokens, S cached positions, W model width, H query heads, K key-value heads, D head size,
E experts, k chosen experts, C channels, L convolution length. DeltaNet has J key heads of size A and V value
heads of size B.

`tap(name, value)` hands an inner value to an observer, who may replace it. Without one it returns the value.
"""

from collections.abc import Callable

import numpy as np

from .operands import PAGE, KVCache, Matrix

Array = np.ndarray
Tap = Callable[[str, Array], Array]

# The inner values that each kernel taps, in the order it makes them.
INNER_VALUES = {
    "attention": ("mask", "scores", "weights"),
    "router": ("scores", "probabilities", "experts"),
    "delta_rule": ("faded", "recalled", "correction", "state"),
}


def untapped(name: str, value: Array) -> Array:
    return value


def softmax(x: Array) -> Array:
    exponentials = np.exp(x - x.max(axis=-1, keepdims=True))  # the shift cancels out, and prevents overflow
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(np.minimum(-x, 88)))  # float32 overflows past exp(88)


def embedding(ids: Array, table: Matrix) -> Array:
    return table.rows(ids)  # [T] -> [T, W]


def scale(x: Array, factor: float) -> Array:
    return x * factor


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    mean_square = np.mean(x * x, axis=-1, keepdims=True)
    return x / np.sqrt(mean_square + epsilon) * weight


def projection(x: Array, weight: Matrix) -> Array:
    y = np.hstack([x @ rows.T for rows in weight.slabs()])  # [T, inputs] -> [T, outputs]
    return y if weight.bias is None else y + weight.bias


def residual(stream: Array, update: Array, factor: float) -> Array:
    return stream + factor * update


def rope(x: Array, cos: Array, sin: Array, adjacent: bool) -> Array:
    pair = np.arange(cos.shape[-1])
    first, second = (2 * pair, 2 * pair + 1) if adjacent else (pair, pair + len(pair))
    cos, sin = cos[:, None], sin[:, None]  # [T, 1, pairs]: every head turns alike
    turned = x.copy()  # [T, H, D]; values beyond the pairs stay as they are
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., first] * sin + x[..., second] * cos
    return turned


def cache_write(keys: Array, values: Array, cache: KVCache) -> None:
    slots = cache.reserve(len(keys)) + np.arange(len(keys))
    cache.keys[:, slots // PAGE, :, slots % PAGE] = keys  # [T, K, D]
    cache.values[:, slots] = values.swapaxes(0, 1)


def attention(queries: Array, cache: KVCache, factor: float, tap: Tap = untapped) -> Array:
    T, H, D = queries.shape
    keys, values, mask = cache.read(T)  # [K, S, D] twice, [T, S]
    K, S, _ = keys.shape
    grouped = queries.swapaxes(0, 1).reshape(K, H // K, T, D)  # H / K query heads share each key head
    scores = (grouped @ keys[:, None].mT * factor).reshape(H, T, S)
    scores = tap("scores", np.where(tap("mask", mask), scores, -np.inf))
    weights = tap("weights", softmax(scores))  # [H, T, S]
    mixed = weights.reshape(K, H // K, T, S) @ values[:, None]
    return mixed.reshape(H, T, D).swapaxes(0, 1).copy()  # [T, H, D]


def sigmoid_gate(x: Array, gate: Array) -> Array:
    return x * sigmoid(gate)


def swiglu(gate: Array, up: Array) -> Array:
    return gate * sigmoid(gate) * up


def geglu(gate: Array, up: Array) -> Array:
    return 0.5 * gate * (1 + np.tanh(0.7978845608 * (gate + 0.044715 * gate**3))) * up  # 0.797... is sqrt(2 / pi)


def router(x: Array, weight: Matrix, k: int, tap: Tap = untapped) -> tuple[Array, Array]:
    scores = tap("scores", projection(x, weight))  # [T, E]
    probabilities = tap("probabilities", softmax(scores))
    best_first = np.argsort(-probabilities, axis=-1, kind="stable")
    experts = tap("experts", best_first[:, :k].astype(np.int32))  # [T, k]
    shares = np.take_along_axis(probabilities, experts, axis=-1)
    return shares / shares.sum(axis=-1, keepdims=True), experts


def expert_projection(x: Array, weight: Matrix, experts: Array) -> Array:
    x = np.broadcast_to(x, (*experts.shape, weight.inputs))  # [T, 1 or k, inputs]
    y = np.empty((*experts.shape, weight.outputs), np.float32)
    for expert in np.unique(experts):  # each is read once, for all of its tokens
        routed = experts == expert
        y[routed] = projection(x[routed], weight.expert(expert))
    return y  # [T, k, outputs]


def expert_mix(outputs: Array, shares: Array) -> Array:
    return (outputs * shares[..., None]).sum(axis=1)  # [T, k, W] -> [T, W]


def convolution(x: Array, weight: Array, recent: Array) -> tuple[Array, Array]:
    T = len(x)
    history = np.vstack([recent, x])  # [L - 1 + T, C]: each channel sees its own last L values
    y = np.sum([history[lag : lag + T] * weight[lag] for lag in range(len(weight))], axis=0)
    return y * sigmoid(y), history[T:].copy()


def unit_norm(x: Array, epsilon: float) -> Array:
    return x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + epsilon)


def decay(alpha: Array, bias: Array, rate: Array) -> Array:
    softplus = np.logaddexp(0, alpha + bias)
    return np.exp(rate * softplus)  # [T, V]; the rate is negative, so this lies between 0 and 1


def delta_rule(
    queries: Array, keys: Array, values: Array, decays: Array, strengths: Array, state: Array, tap: Tap = untapped
) -> tuple[Array, Array]:
    key_head = np.arange(values.shape[1]) % keys.shape[1]  # value heads take turns at the key heads
    output = np.empty_like(values)  # [T, V, B]
    for t in range(len(values)):
        query, key = queries[t, key_head], keys[t, key_head]  # [V, A]
        state = tap("faded", state * decays[t, :, None, None])  # fade [V, A, B]
        recalled = tap("recalled", np.einsum("va,vab->vb", key, state))  # recall
        correction = tap("correction", strengths[t, :, None] * (values[t] - recalled))
        state = tap("state", state + key[:, :, None] * correction[:, None, :])  # correct
        output[t] = np.einsum("va,vab->vb", query, state) / keys.shape[-1] ** 0.5  # read
    return output, state
