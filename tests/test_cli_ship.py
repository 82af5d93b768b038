"""`ship`, `retarget`, and ordinary accidents on the command line."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import subgraph_extract as se
from subgraph_extract.cli import main
from subgraph_extract.cli.images import ImageFolder
from subgraph_extract.report import Report

from .helpers import Small, images, pt2e
from .test_cli import SMALL

INT8 = f"{SMALL} --quantize int8 --data data.npy"
SHIP = f"ship {INT8} --runtime onnxruntime"


@pytest.fixture
def cli(run):
    np.save("data.npy", images(32).numpy())
    return run


def test_ship(cli, capsys):
    report = cli(f"{SHIP} --agreement 80% --output out/m.onnx --html page.html --resume work")
    assert report["verdict"] == "likely" and report["proved"] and report["agreement_count"] == 8
    assert report["bytes"] == Path("out/m.onnx").stat().st_size and report["speedup"] > 0
    assert "proved in onnxruntime" in Path("page.html").read_text()
    assert main(f"{SHIP} --output-sqnr 200 --output best.onnx".split()) == 1
    verdict = capsys.readouterr().out
    assert "MISSED" in verdict and len(verdict.splitlines()) == 7 and Path("best.onnx").exists()


@pytest.mark.parametrize("form", ["folders", "file"])
def test_ship_with_labels(form, cli):
    Path("net.py").write_text(
        "import torch\n"
        "def build():\n"
        "    conv = torch.nn.Conv2d(3, 3, 1, bias=False)\n"
        "    conv.weight.data = torch.eye(3)[..., None, None]\n"
        "    return torch.nn.Sequential(conv, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())"
    )
    labels = torch.arange(24) % 3
    torch.save({"x": images(24) + 3 * torch.eye(3)[labels][..., None, None], "y": labels}, "file")
    for number, label in enumerate(labels.tolist()):
        (folder := Path("folders", "abc"[label])).mkdir(parents=True, exist_ok=True)
        colour = tuple(200 + number if channel == label else 0 for channel in range(3))
        Image.new("RGB", (8, 8), colour).save(folder / f"{number}.png")
    line = "ship net.py:build --input-shape 1x3x8x8 --max-drop 1% --output m.onnx --data"
    report = cli(f"{line} {form}")
    assert report["float_accuracy"] == report["score_after"] == 1
    assert {row["runtime"] for row in report["candidates"]} == {"onnxruntime", "openvino"}
    assert "needs labels" in cli(f"{line} data.npy --overwrite", 2)


def test_commands_and_python_read_the_same_checkpoints(cli):
    torch.save((model := Small()).state_dict(), "best.pt")
    given = f"{SMALL} --checkpoint best.pt --data data.npy"
    se.save(pt2e(model, images(8)), "pt2e.pt")
    cli(f"retarget {given} --quantized pt2e.pt --runtime onnxruntime --output a.safetensors")
    cli(f"calibrate {given} --quantized a.safetensors --output b.pt --resume work")
    assert se.load(Small(), "b.pt")(images(8)).shape == (8, 5)
    proof = cli(f"export {given} --quantized b.pt --runtime onnxruntime --output m.onnx")
    assert proof["integer_layers"] >= 3


@pytest.mark.parametrize(
    "line, message",
    [
        (f"{SHIP} --output m.onnx", "one target"),
        (f"{SHIP} --agreement 95 --output m.onnx", "0.95"),
        (f"{SHIP} --agreement 0.9 --output m.pt", "ONNX"),
        (f"{SHIP} --agreement 0.9 --output m.onnx --html m.onnx", "two outputs"),
        (f"{SHIP} --agreement 0.9 --output m.onnx --validation-data no", "does not exist"),
        (f"calibrate {INT8} --output=", "empty"),
        (f"calibrate {INT8} --output data.npy --overwrite", "is an input"),
        (f"calibrate {INT8} --output link --overwrite", "is an input"),
        (f"calibrate {INT8} --output=~/data.npy --overwrite", "is an input"),
        (f"export {INT8} --output folder.onnx --overwrite", "is a folder"),
        (f"export {INT8} --output m.onnx --data nan.npy", "NaN"),
        (f"list {SMALL} --data wide.npy", "--input-shape says"),
        ("list tests.helpers:Small --data wide.npy", "data does not fit"),
        (f"list {SMALL} --data pickled.pt --allow-pickle", "plain tensors"),
        (f"list {SMALL} --config crop.yaml", "squash"),
        (f"list {SMALL} --config huge.yaml", "limit"),
    ],
)
def test_accidents_are_refused_before_any_work(cli, line, message, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.setattr("nncf.quantize", lambda *_, **__: pytest.fail("It started work."))
    Path("link").symlink_to("data.npy")
    Path("folder.onnx").mkdir()
    np.save("nan.npy", np.full((2, 3, 8, 8), np.nan))
    np.save("wide.npy", np.zeros((2, 5, 8, 8)))
    torch.save(torch.utils.data.TensorDataset(images()), "pickled.pt")
    Path("crop.yaml").write_text("dataset: {type: images, root: ., crop_mode: sqash}")
    Path("huge.yaml").write_text("[" * 500_000)
    assert message in cli(line, 2)


def test_a_turned_tiff_and_a_broken_link(tmp_path):
    picture, exif = Image.effect_mandelbrot((24, 16), (-2, -1, 1, 1), 9), Image.Exif()
    exif[274] = 6
    picture.save(tmp_path / "a.tif")
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.tif", exif=exif)
    (tmp_path / "c.png").symlink_to(tmp_path / "gone")
    with pytest.warns(UserWarning, match="c.png is a broken link"):
        folder = ImageFolder(tmp_path, (1, 8, 8))
    assert torch.equal(folder[0], folder[1])


def test_tables_print_where_stdout_is_not_utf8(monkeypatch):
    monkeypatch.setattr("subgraph_extract.cli.commands.run", lambda _: Report([{"name": "\u5377"}]))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252"))
    assert main(["list", "model"]) == 0 and b"\\u5377" in written.getvalue()
