"""Measures prefill and decode speed the way llama-bench does: on random tokens, without sampling."""

from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from .errors import EngineError
from .model import Model
from .session import Session


class Speeds(NamedTuple):
    """Tokens per second, one for each repeat."""

    prefill: list[float]
    decode: list[float]


def random_ids(model: Model, count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(model.vocabulary, size=count).tolist()


def measure_speeds(
    model: Model, prompt_tokens: int, new_tokens: int, depth: int = 0, repeat: int = 3, **session_options: Any
) -> Speeds:
    """Both tests start with `depth` tokens in the context. A test of 0 tokens is left out."""
    longest = depth + max(prompt_tokens, new_tokens)
    if longest > model.context:
        raise EngineError(f"The test needs {longest:,} tokens, but {model.name}'s context holds {model.context:,}.")
    ids, session = random_ids(model, longest), Session(model, **session_options)
    if depth:
        session.read(ids[:depth], logits=0, checkpoint_at=depth)

    def prefill(count: int) -> None:
        session.read(ids[: depth + count])

    def decode(count: int) -> None:
        for token in ids[depth : depth + count]:
            session.feed([token])

    speeds = Speeds([], [])
    for test, count, results in ((prefill, prompt_tokens, speeds.prefill), (decode, new_tokens, speeds.decode)):
        for tokens in [count if test is prefill else 1, *[count] * repeat] if count else []:
            session.rewind(depth)
            session.record_afresh()
            start = perf_counter()
            test(tokens)
            results.append(tokens / (perf_counter() - start))
        del results[:1]  # the first run only warms up
    return speeds
