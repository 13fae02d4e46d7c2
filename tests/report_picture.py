"""`make report-picture`: draws the top of the page of GPT-2's training step in a budget, for the README."""

import io
import sys
import tempfile
from pathlib import Path

import torch
from PIL import Image
from transformers import GPT2Config, GPT2LMHeadModel

import scheduler
from tests.support import browser

BATCH, TOKENS, BUDGET = 4, 512, "1950MiB"
WIDTH, HEIGHT, SCALE, MARGIN = 1280, 1000, 1, 10
MOST_BYTES = 80_000


def training_plan() -> scheduler.Plan:
    """The weights are random, which changes nothing on the page."""
    model, ids = GPT2LMHeadModel(GPT2Config()).train(), torch.zeros(BATCH, TOKENS, dtype=torch.int64)
    kwargs = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    program = scheduler.from_torch(model, kwargs=kwargs, optimizer=torch.optim.AdamW(model.parameters()))
    return scheduler.compile(program, memory_budget=BUDGET)


def draw(page: Path, target: Path) -> None:
    with browser.started() as chromium:
        browser.show(chromium, page, WIDTH, HEIGHT, scale=SCALE)
        # A click from a script does not scroll to the row.
        chromium.execute_script(
            "[...document.querySelectorAll('#peak tr')].find(row => row.querySelector('.backward')).click()"
        )
        browser.wait_for_paint(chromium)
        chart = chromium.find_element("id", "chart").rect
        screen = Image.open(io.BytesIO(chromium.get_screenshot_as_png())).convert("RGB")
    box = (0, 0, WIDTH, chart["y"] + chart["height"] + MARGIN)
    picture = screen.crop([round(SCALE * edge) for edge in box])
    picture.quantize(64, Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE).save(target, optimize=True)
    if (size := target.stat().st_size) > MOST_BYTES:
        sys.exit(f"{target} has {size} bytes, but should have at most {MOST_BYTES}")


def main(target: Path) -> None:
    if reason := browser.why_no_browser():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder:
        training_plan().report(page := Path(folder) / "plan.html")
        draw(page, target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
