"""A worked answer to each exercise. Its signature and docstring are the task that the learner is handed."""

import numpy as np


def rms_norm(x: np.ndarray, weight: np.ndarray, epsilon: float) -> np.ndarray:
    """Bring each token's vector to a standard size, then give each of its values a learned weight.

    x       [T, W]  one row for each token
    weight  [W]

    Divide each row by sqrt(the mean of its squares + epsilon), and multiply by weight. Return [T, W].
    """
    mean_square = np.mean(x * x, axis=-1, keepdims=True)
    return x / np.sqrt(mean_square + epsilon) * weight


def rope(x: np.ndarray, positions: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Turn each head's values, two at a time, by an angle that grows with the token's position.

    x            [T, H, D]  T tokens, H heads of D values
    positions    [T]        where each token stands in the text
    frequencies  [D / 2]    radians for each position

    Pair i is a = x[t, h, i] and b = x[t, h, i + D / 2]. With angle = positions[t] * frequencies[i], it becomes
    (a cos - b sin, a sin + b cos). Return [T, H, D].
    """
    angles = positions[:, None, None] * frequencies  # [T, 1, D / 2]: every head turns alike
    a, b = np.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def attention(queries: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Give each new token a blend of the values so far, weighted by how well their keys match its query.

    queries  [T, H, D]  the T new tokens, H heads of D values
    keys     [S, K, D]  all S tokens so far, of which the new ones are the last T; K heads
    values   [S, K, D]

    Query head h uses key-value head h // (H // K). A score is query . key / sqrt(D). A token sees itself and the
    tokens before it. Softmax turns its scores into weights, and the result is the weighted sum of the values.
    Return [T, H, D].
    """
    (T, H, D), (S, K, _) = queries.shape, keys.shape
    visible = np.arange(S) <= np.arange(S - T, S)[:, None]  # [T, S]
    mixed = np.empty_like(queries)
    for head in range(H):
        shared = head // (H // K)
        scores = np.where(visible, queries[:, head] @ keys[:, shared].T / D**0.5, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed[:, head] = weights / weights.sum(axis=-1, keepdims=True) @ values[:, shared]
    return mixed


def route(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose each token's experts, and how much to take of each.

    scores  [T, E]  the router's score for each of E experts

    Softmax turns a token's scores into probabilities. Keep the k largest, best first, and rescale them to add up
    to 1. Return experts [T, k] (whole numbers) and shares [T, k].
    """
    experts = np.argsort(-scores, axis=-1, kind="stable")[:, :k]
    kept = np.take_along_axis(scores, experts, axis=-1)
    shares = np.exp(kept - kept[:, :1])  # the full softmax's denominator would cancel in the rescaling
    return experts, shares / shares.sum(axis=-1, keepdims=True)


def delta_rule(
    state: np.ndarray, query: np.ndarray, key: np.ndarray, value: np.ndarray, decay: float, strength: float
) -> tuple[np.ndarray, np.ndarray]:
    """Let one token edit one head's memory, and read from it.

    state       [A, B]  the memory: key @ state is what it holds for a key
    query, key  [A]     each of length 1
    value       [B]

    1. Fade: multiply the state by decay.
    2. Recall what the faded state holds for the key.
    3. Correct: add the outer product of the key and strength * (value - recalled).
    4. Read what the new state holds for the query, divided by sqrt(A).
    Return output [B] and the new state [A, B].
    """
    state = state * decay
    recalled = key @ state
    state = state + np.outer(key, strength * (value - recalled))
    return query @ state / len(query) ** 0.5, state


def decode_q4_0(blocks: np.ndarray) -> np.ndarray:
    """Unpack blocks of 18 bytes into 32 weights each.

    blocks  uint8 [N, 18]

    Bytes 0 and 1 are a float16 scale: blocks[:, :2].copy().view(np.float16) reads them. Byte 2 + i holds the
    integer q of weight i in its low four bits, and that of weight 16 + i in its high four bits.
    A weight is scale * (q - 8). Return float32 [N, 32].
    """
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)  # [N, 1]
    integers = np.hstack([blocks[:, 2:] & 0x0F, blocks[:, 2:] >> 4])  # [N, 32], from 0 to 15
    return scales * (integers.astype(np.float32) - 8)


def top_p(probabilities: np.ndarray, p: float) -> np.ndarray:
    """Drop the long tail of unlikely tokens.

    probabilities  [V]  one for each token, adding up to 1

    Keep the fewest of the likeliest tokens whose probabilities add up to p or more. Set the others to 0, and
    rescale to add up to 1. Return [V], in the tokens' own order.
    """
    best_first = np.argsort(-probabilities, kind="stable")
    before = np.cumsum(probabilities[best_first]) - probabilities[best_first]  # what the likelier tokens hold
    kept = probabilities.copy()
    kept[best_first[before >= p]] = 0
    return kept / kept.sum()


def judge(token: int, draft: np.ndarray, target: np.ndarray, coin: float) -> np.ndarray:
    """Accept or reject a drafted token, so that the text is just as if the model had written it alone.

    token          the guess, which was drawn from draft
    draft, target  [V]  the drafter's probabilities and the model's
    coin           a random number from 0 up to 1

    Accept if coin < target[token] / draft[token]. Return the probabilities [V] from which to draw the real token.
    Accepted, they are 1 for the guess and 0 elsewhere. Rejected, they are what the drafter gives too little of:
    max(target - draft, 0), rescaled to add up to 1.
    """
    if coin < target[token] / draft[token]:
        return (np.arange(len(target)) == token).astype(target.dtype)
    owed = np.maximum(target - draft, 0)
    return owed / owed.sum()
