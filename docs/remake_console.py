"""Remakes the console's pictures from live runs. Needs chromium, and a quiet machine.

python docs/remake_console.py
"""

import io
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import httpx
from PIL import Image
from playwright.sync_api import Page, sync_playwright

IMAGES = Path(__file__).resolve().parent / "images"
SMOL = {
    "model": "smollm2-135m",
    "prompt": "Why is the sky blue?",
    "tokens": 40,
    "temperature": 0.7,
    "top_k": 8,
    "top_p": 0.9,
}
POCKET = {"model": "pocket", "prompt": "Mia found a red key. Mia gave the key to Tom. Who has the key?"}


def finished_run(address: str, setup: dict[str, object]) -> str:
    """Its id. The page has no part in it, so that the browser doesn't disturb the timings."""
    with httpx.Client(base_url=f"{address}api/", trust_env=False, timeout=600) as client:
        scene = client.post("runs", json=setup).raise_for_status().json()
        while not scene["finished"]:
            scene = client.post(f"runs/{scene['id']}/advance", json=setup).raise_for_status().json()
    return scene["id"]


def visit(page: Page, address: str, **fields: object) -> None:
    page.goto("about:blank")
    page.goto(f"{address}#{urlencode({'source': 'live'} | fields)}")
    page.wait_for_selector("body[data-settled=true] .view")


def save(image: Image.Image, name: str) -> None:
    image.convert("RGB").quantize(256, Image.Quantize.FASTOCTREE).save(IMAGES / name, optimize=True)


def take_pictures(page: Page, address: str, smol: str, pocket: str) -> None:
    visit(page, address, run=smol, view="system", pick="memory", **{"pass": 20})
    save(Image.open(io.BytesIO(page.screenshot())), "console.png")

    moments = [
        {"run": pocket, "view": "model", "pass": 3, "op": 108, "at": 0.5},
        {"run": smol, "view": "tokens", "token": 42},
        {"run": pocket, "view": "flow", "pass": 0, "op": 103, "at": 0.5},
        {"run": smol, "view": "timeline", "pass": 20, "op": 207, "at": 0.5},
    ]
    views = []
    for moment in moments:
        visit(page, address, **moment)
        views.append(Image.open(io.BytesIO(page.locator("#main").screenshot())))
    width, height = (side + 12 for side in views[0].size)
    sheet = Image.new("RGB", (2 * width + 12, 2 * height + 12), views[0].getpixel((0, 0)))
    for place, view in enumerate(views):
        sheet.paste(view, (12 + place % 2 * width, 12 + place // 2 * height))
    save(sheet, "console-views.png")


def main() -> None:
    command = [sys.executable, "-m", "cutaway.cli", "console", "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, sync_playwright() as driver:
        try:
            assert server.stdout
            address = re.findall(r"http://\S+", server.stdout.readline())[0]
            _, smol, pocket = (finished_run(address, setup) for setup in (SMOL, SMOL, POCKET))  # the first loads it
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1280, "height": 720}, device_scale_factor=1.5)
            take_pictures(page, address, smol, pocket)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
