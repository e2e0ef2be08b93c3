"""The forward pass against transformers' numbers, for every architecture, layout and format."""

import numpy as np
import pytest
from fixture_models import FAMILIES, MANIFEST, RUNNABLE, assert_within_tolerance, expected, load, path_of

from cutaway import engine

both_kernel_sets = pytest.mark.parametrize("kernels", ["reference", "fast"])


@both_kernel_sets
@pytest.mark.parametrize("name", RUNNABLE)
def test_logits_in_one_pass_and_token_by_token(name, kernels):
    model, wanted = load(name, kernels), expected(name)
    assert_within_tolerance(name, kernels, model.logits(wanted["tokens"]), wanted["logits"])
    session = engine.Session(model)
    stepwise = np.vstack([session.feed([token]) for token in wanted["tokens"]])
    assert_within_tolerance(name, kernels, stepwise, wanted["logits"])


@both_kernel_sets
@pytest.mark.parametrize("name", [*FAMILIES, "qwen3-yarn", "llama256-q4_k_m"])
@pytest.mark.parametrize("seed", range(3))
def test_any_chunking_gives_the_same_logits(name, kernels, seed):
    wanted, session = expected(name), engine.Session(load(name, kernels))
    cuts = np.sort(np.random.default_rng(seed).choice(np.arange(1, 96), 4 + 6 * seed, replace=False))
    logits = [session.feed(chunk, logits=len(chunk)) for chunk in np.split(wanted["tokens"], cuts)]
    assert_within_tolerance(name, kernels, np.vstack(logits), wanted["logits"])


@both_kernel_sets
@pytest.mark.parametrize("name", [name for name in RUNNABLE if "moe" in name and "256" not in name])
def test_the_trace_keeps_each_tokens_experts(name, kernels):
    wanted, session = expected(name), engine.Session(load(name, kernels))
    session.feed(wanted["tokens"])
    routing = session.run.recorder.trace().routing
    for layer, experts in enumerate(wanted["experts"]):
        # Only the last place is clear of a near tie, so compare the sets.
        assert np.array_equal(np.sort(routing[0, layer].experts), np.sort(experts))
        assert np.allclose(routing[0, layer].weights.sum(axis=1), 1)


@both_kernel_sets
@pytest.mark.parametrize("name", [name for name in RUNNABLE if name.endswith("-mtp")])
def test_the_draft_block(name, kernels):
    model, wanted = load(name, kernels), expected(name)
    session = engine.Session(model)
    cache = model.mtp.block.mixer.new_state(session.cache_format)
    with session.one_pass("draft", 0, wanted["tokens"][1:], 95, "mtp"):
        stream = model.mtp(session.run, wanted["tokens"][1:], wanted["hidden"][-1][:-1], cache, from_model=True)
        logits, _ = model.mtp.predict(session.run, stream)
    assert_within_tolerance(name, kernels, logits, wanted["mtp_logits_postnorm"])


@pytest.mark.parametrize("name", FAMILIES)
def test_the_number_of_threads_changes_no_result(name):
    tokens = expected(name)["tokens"]
    first, *others = (engine.load(path_of(name), threads=threads).logits(tokens) for threads in (1, 2, 5))
    assert all(np.array_equal(first, other) for other in others)


def test_gpt2_is_refused_by_name():
    assert MANIFEST["gpt2"]["architecture"] == "gpt2"
    with pytest.raises(engine.EngineError, match=r"(?s)gpt2.*llama"):
        engine.load(path_of("gpt2"))


@pytest.mark.parametrize(
    ("ids", "message"),
    [([], "empty"), ([512], "not a token id"), ([-1], "not a token id"), ([0.5], "whole"), ([0] * 10**6, "context")],
)
def test_bad_ids_are_refused(ids, message):
    with pytest.raises(engine.EngineError, match=message):
        load("llama").logits(ids)
