"""The manual's Python runs, each page from top to bottom, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support.arrays import SCALE

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)
DOWNLOAD = re.compile(r"^[^#\n]*from_pretrained", re.MULTILINE)  # Such a block is too slow for every run.


def with_code():
    for page in PAGES:
        if BLOCK.search(page.read_text()):
            yield pytest.param(page, id=page.name, marks=[pytest.mark.gpu] * (page.name == "gpu.md"))


@pytest.mark.parametrize("page", list(with_code()))
def test_the_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "manual"}
    for block in BLOCK.finditer(text):
        if DOWNLOAD.search(block[1]) and SCALE < 2:
            continue
        exec(compile("\n" * text.count("\n", 0, block.start(1)) + block[1], page, "exec"), names)
        printed = capsys.readouterr().out
        assert block[2] is None or printed.strip() == block[2].strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]
