"""The memory that stepping one layer of a long prompt takes, above a plain run. The target is under 1 GB.

    python benchmarks/capture_memory.py [MODEL] [--tokens 2000] [--layer 0]

Each command runs in a process of its own, and its peak resident memory is read from the system (Linux or macOS).
"""

import argparse
import os
import subprocess
import sys

from cutaway import engine

LIMIT = 1e9
SENTENCE = "Mia found a red key. Tom went to the garden. "


def peak_bytes(*arguments: str) -> int:
    process = subprocess.Popen(
        [sys.executable, "-m", "cutaway.cli", *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"cutaway {arguments[0]} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="smollm2-135m")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--layer", default="0")
    settings = parser.parse_args()

    tokenizer = engine.load_tokenizer(settings.model)
    prompt = tokenizer.decode(tokenizer.encode(SENTENCE * settings.tokens)[: settings.tokens])
    model = ["-m", settings.model, "--raw", "-n", "1"]
    peak_bytes("step", "Hello", *model, "--json")  # compiling and calibrating happen once, and are not looking
    plain = peak_bytes("run", prompt, *model, "--json")
    stepping = peak_bytes("step", prompt, *model, "--layer", settings.layer)

    print(f"{settings.model}, {len(tokenizer.encode(prompt)):,} tokens, layer {settings.layer}. Measured peaks:")
    print(f"run {plain / 1e6:,.0f} MB, step {stepping / 1e6:,.0f} MB: {(stepping - plain) / 1e6:+,.0f} MB")
    if stepping - plain > LIMIT:
        sys.exit(f"That is over the target of {LIMIT / 1e6:,.0f} MB.")


if __name__ == "__main__":
    main()
