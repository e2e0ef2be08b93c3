"""The speed-up that drafting really gives SmolLM2-360M, from alternating runs.

python benchmarks/speculation.py
"""

from statistics import median
from time import perf_counter

from cutaway import engine

CODE = """def mean_and_spread(values):
    count = len(values)
    mean = sum(values) / count
    spread = (sum((value - mean) ** 2 for value in values) / count) ** 0.5
    return {"count": count, "mean": mean, "spread": spread}"""
PROMPTS = {
    "an edit": f"Rename the function to summarise, and change nothing else:\n```python\n{CODE}\n```",
    "a list": "Count from 1 to 40, separated by commas.",
    "an explanation": "Why is the sky blue?",
}


def seconds_per_token(model: engine.Model, prompt: str, draft: engine.Model | str | None) -> float:
    answer = model.stream(prompt, 80, draft=draft, draft_tokens=5 if draft == "ngram" else 3)
    next(iter(answer))
    start = perf_counter()
    answer.finish()
    return (perf_counter() - start) / (len(answer.ids) - 1)


def main() -> None:
    model = engine.load("smollm2-360m", threads=2)
    drafts = {"ngram": "ngram", "smollm2-135m": engine.load("smollm2-135m", threads=2)}
    for label, prompt in PROMPTS.items():
        rounds = [[seconds_per_token(model, prompt, draft) for draft in (None, *drafts.values())] for _ in range(3)]
        ratios = [f"{name} {median(each[0] / each[i] for each in rounds):.2f}x" for i, name in enumerate(drafts, 1)]
        print(f"{label}: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()
