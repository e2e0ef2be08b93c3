"""How long the console takes to open and to zoom its largest preset, and the size of an export. Needs chromium.

python benchmarks/console.py
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter

from playwright.sync_api import sync_playwright

CONSOLE = [sys.executable, "-m", "cutaway.cli", "console"]
# A notch of the wheel in every frame, from the whole request down to a matrix's rows.
ZOOM = """async () => {
  const canvas = document.querySelector("canvas");
  const { left, top, width } = canvas.getBoundingClientRect();
  const times = [];
  for (let frame = 0; frame < 160; frame += 1) {
    canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: -30, clientX: left + 0.9 * width, clientY: top + 100 }));
    times.push(await new Promise(requestAnimationFrame));
  }
  return times.slice(1).map((time, place) => time - times[place]);
}"""


def open_and_zoom(address: str) -> None:
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        waits = []
        for _ in range(5):
            page.goto("about:blank")
            start = perf_counter()
            page.goto(f"{address}#source=what-if&view=timeline")
            page.wait_for_selector("body[data-settled=true] canvas")
            waits.append(perf_counter() - start)
        print(f"6,500 + 300 tokens on Qwen3.6 35B opens in {waits[0]:.2f} s, and then {median(waits[1:]):.2f} s")
        frames = page.evaluate(ZOOM)
        print(f"Zooming: a frame takes {median(frames):.0f} ms, and 95% under {quantiles(frames, n=20)[-1]:.0f} ms")


def main() -> None:
    with subprocess.Popen([*CONSOLE, "-m", "pocket", "--no-browser", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            open_and_zoom(re.findall(r"http://\S+", server.stdout.readline().decode())[0])
        finally:
            server.terminate()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.html"
        prompt = "Write a long story about a lighthouse."
        subprocess.run([*CONSOLE, prompt, "-m", "smollm2-135m", "-n", "64", "--export", path], check=True)
        print(f"An export of 64 tokens from SmolLM2-135M is {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
