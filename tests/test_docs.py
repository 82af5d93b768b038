"""The manual's examples run, with a tiny untrained model where they would download one."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from PIL import Image

from subgraph_extract.cli import main

from .helpers import Small

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def tiny(text):
    return text.replace("timm:resnet18", "timm:test_resnet").replace("--pretrained", "")


@every_page
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})

    Path("images/class").mkdir(parents=True)
    for number in range(4):
        Image.effect_mandelbrot((32, 32), (-2, -1, 1, number), 9).save(f"images/class/{number}.png")
    Path("net.py").write_text("from tests.helpers import Small as build")
    torch.save(Small().state_dict(), "best.pt")
    Path("run.yaml").write_text(tiny("".join(blocks(page, "yaml"))))
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("subgraph-extract"):
            assert main(shlex.split(tiny(line))[1:]) == 0, line


@every_page
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
