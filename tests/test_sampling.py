"""The sampler's shortcuts against a full sort."""

import numpy as np
import pytest
from fixture_models import load, log_softmax
from scipy.stats import chisquare

from cutaway.engine import EngineError, Sampling


def by_full_sort(logits, sampling):
    order = np.argsort(-logits, kind="stable")[: sampling.top_k or None]
    shares = np.exp(log_softmax(logits[order] / sampling.temperature))
    kept = (np.cumsum(shares) - shares < sampling.top_p) & (shares >= sampling.min_p * shares[0])
    return order[kept], shares[kept] / shares[kept].sum()


@pytest.mark.parametrize("seed", range(60))
def test_the_stages_keep_what_a_full_sort_keeps(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, rng.choice([2, 5]), rng.choice([5, 300, 20_000])).astype(np.float32)
    sampling = Sampling(
        rng.uniform(0.3, 1.3), int(rng.choice([0, 1, 40, 10**6])), rng.choice([0.1, 0.9, 1]), rng.choice([0, 0.05])
    )
    ids, shares = by_full_sort(logits, sampling)
    candidates, wanted = sampling.candidates(logits), np.zeros(len(logits))
    wanted[ids] = shares
    assert np.allclose(candidates.probabilities, wanted[candidates.ids], atol=1e-5)
    assert sampling.top_p == 1 or set(candidates.ids.tolist()) == set(ids.tolist())
    assert wanted[candidates.ids].sum() == pytest.approx(1)


def test_stages_come_in_order_and_only_drop():
    stages = dict(Sampling(0.8, 50, 0.9, 0.1, 1.2).stages(np.linspace(-9, 9, 100, dtype=np.float32), [99]))
    assert list(stages) == ["softmax", "repetition penalty", "temperature", "top-k", "top-p", "min-p"]
    kept = [set(each.ids.tolist()) for each in stages.values()]
    assert all(after <= before for before, after in zip(kept, kept[1:], strict=False))  # noqa: RUF007


def test_a_repeat_is_made_less_likely_whatever_its_sign():
    candidates = Sampling(1, repetition_penalty=2).candidates(np.array([4, -4, 1], np.float32), [0, 1, 1])
    assert candidates.logits.tolist() == [2, -8, 1]


@pytest.mark.parametrize("size", [6, 10_000])
def test_draws_follow_the_probabilities(size):
    logits, places, shares = np.full(size, -50, np.float32), [0, size // 2, size - 1], [0.6, 0.1, 0.3]
    logits[places] = np.log(shares)
    candidates, rng = Sampling(1).candidates(logits), np.random.default_rng(0)
    draws = [candidates.draw(rng) for _ in range(3000)]
    assert chisquare([draws.count(place) for place in places], 3000 * np.array(shares)).pvalue > 0.01


@pytest.mark.parametrize("seed", range(3))
def test_top_p_without_sorting_draws_the_same_distribution(seed):
    rng, logits = np.random.default_rng(seed), np.full(5000, -9, np.float32)
    logits[rng.choice(5000, 12, replace=False)] = rng.integers(1, 4, 12)  # with ties at the edge
    sampling = Sampling(0.9, top_p=[0.55, 0.8, 0.93][seed])
    ids, shares = by_full_sort(logits, sampling)
    draws = [sampling.choose(logits, (), rng) for _ in range(3000)]
    assert set(draws) == set(ids.tolist())
    assert chisquare([draws.count(token) for token in ids], 3000 * shares).pvalue > 0.01


def test_a_seed_repeats_an_answer():
    first, again, other = (load("llama").generate([1], 20, Sampling(1.0), seed=seed).ids for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "setting", [{"temperature": -1}, {"temperature": np.nan}, {"top_k": -1}, {"top_p": 0}, {"top_p": 2}, {"min_p": 2}]
)
def test_a_setting_out_of_range_is_named(setting):
    with pytest.raises(EngineError, match=next(iter(setting)).replace("_", "-")):
        Sampling(**setting)
