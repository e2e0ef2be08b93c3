"""Races Cutaway against llama.cpp's llama-bench on the same files. docs/performance.md has the method.

python benchmarks/race.py --llama-bench PATH MODEL.gguf ... [--depth 4096]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

PHASES = {"prefill": ("512", "0"), "decode": ("0", "128")}  # prompt tokens, new tokens
Speeds = dict[str, float]


def output_of(*command: object) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def ours(model: Path, options: argparse.Namespace) -> Speeds:
    settings = ["-m", model, "--threads", options.threads, "--depth", options.depth, "--repeat", options.repeat]
    result = json.loads(output_of(sys.executable, "-m", "cutaway.cli", "bench", *settings, "--json"))
    return {phase: result[f"{phase}_tokens_per_s"] for phase in PHASES}


def theirs(model: Path, options: argparse.Namespace, flash_attention: str, phases: list[str]) -> Speeds:
    prompt, new = (max(PHASES[phase][which] for phase in phases) for which in (0, 1))
    settings = ["-m", model, "-t", options.threads, "-d", options.depth, "-r", options.repeat, "-fa", flash_attention]
    tests = json.loads(output_of(options.llama_bench, *settings, "-p", prompt, "-n", new, "-o", "json"))
    return {"prefill" if test["n_prompt"] else "decode": median(test["samples_ts"]) for test in tests}


def race(model: Path, options: argparse.Namespace) -> str:
    """One row of the table. Turns alternate, since the machine drifts; a ratio is taken within each round."""
    contenders = {"on": list(PHASES), "off": list(PHASES)}  # the phases for which each setting may be the peer's best
    rounds: list[tuple[Speeds, Speeds]] = []
    for _ in range(options.rounds):
        mine = ours(model, options)
        tried = {setting: theirs(model, options, setting, phases) for setting, phases in contenders.items() if phases}
        best = {phase: max(speeds.get(phase, 0) for speeds in tried.values()) for phase in PHASES}
        contenders = {key: [p for p, speed in speeds.items() if speed > 0.9 * best[p]] for key, speeds in tried.items()}
        rounds.append((mine, best))
    cells = [model.stem]
    for phase in ("decode", "prefill"):
        ratios = [mine[phase] / best[phase] for mine, best in rounds]
        speeds = " / ".join(f"{median(each[side][phase] for each in rounds):,.0f}" for side in (0, 1))
        cells += [speeds, f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description="Race Cutaway against llama.cpp.")
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", required=True, help="a build for this processor")
    parser.add_argument("--depth", type=int, default=0, help="tokens already in the context")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeat", type=int, default=1, help="timed runs in each turn, after a warm-up")
    options = parser.parse_args()
    print("| File | Decode, ours / llama.cpp | Ratio | Prefill, ours / llama.cpp | Ratio |\n" + "| --- " * 5 + "|")
    for model in options.models:
        print(race(model, options), flush=True)


if __name__ == "__main__":
    main()
