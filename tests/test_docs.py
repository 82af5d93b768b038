"""The manual's examples run, with a tiny untrained model where they would download one."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from subgraph_extract.cli import main

from .helpers import Small

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def tiny(text):
    text = re.sub("timm:(resnet18|mobilenetv2_100|mobilenetv3_large_100)", "timm:test_resnet", text)
    text = re.sub("((ship|export) .*)--pretrained", r"\1--random-weights", text)
    return text.replace("--pretrained", "").replace("--agreement 0.93", "--agreement 0.5")


@pytest.fixture
def hub(monkeypatch):
    sizes = {"dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 1, "initializer_range": 0.2}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "dull", "not", "good"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    for kind, made in (("AutoModelForSequenceClassification", model), ("AutoTokenizer", tokenizer)):
        monkeypatch.setattr(getattr(transformers, kind), "from_pretrained", lambda _, x=made: x)


@every_page
def test_examples(page, tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})

    Path("model.onnx").unlink(missing_ok=True)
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
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        text = (page.parent / name if name else page).read_text("utf-8")
        titles = {x.lower().replace(" ", "-") for x in re.findall("^#+ (.*)", text, re.M)}
        assert not anchor or anchor in {x.replace(",", "") for x in titles}, (name, anchor)
