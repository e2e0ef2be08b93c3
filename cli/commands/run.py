"""`cutaway run`."""

import json

from .. import options

PANEL = "Run"


def command(
    prompt: options.Prompt = None,
    model: options.Model = None,
    tokens: options.NewTokens = 128,
    raw: options.Raw = False,
    temperature: options.Temperature = 0.0,
    top_k: options.TopK = 0,
    top_p: options.TopP = 1.0,
    min_p: options.MinP = 0.0,
    repetition_penalty: options.RepetitionPenalty = 1.0,
    seed: options.Seed = None,
    draft: options.Draft = None,
    draft_tokens: options.DraftTokens = 4,
    kernels: options.Kernels = "fast",
    threads: options.Threads = None,
    chunk: options.Chunk = 512,
    cache: options.CacheFormat = None,
    save_trace: options.SaveTrace = None,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt."""
    from ...engine import Sampling
    from ..answering import answer_data, report_speed, stream_answer
    from ..loading import choose_prompt, load_model

    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    loaded = load_model(model, kernels, threads)
    answer = loaded.stream(
        choose_prompt(prompt, loaded),
        tokens,
        sampling,
        raw=raw,
        seed=seed,
        draft=draft,
        draft_tokens=draft_tokens,
        chunk=chunk,
        cache_format=cache,
    )
    if as_json:
        print(json.dumps(answer_data(answer.finish())))
    else:
        stream_answer(answer)
        report_speed(answer)
    if save_trace:
        answer.trace.save(save_trace)
