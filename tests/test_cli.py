"""The command line, as a user types it."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn

from subgraph_extract.cli import main, outputs
from subgraph_extract.cli.images import ImageFolder
from subgraph_extract.extract.block import Block

from .helpers import LAYERS, Small, boundary, close, images, pt2e

ROOT = Path(__file__).parents[1]
SMALL = "tests.helpers:Small --input-shape 1x3x8x8"


def names(report):
    return [row["name"] for row in report["layers"]]


@pytest.fixture
def photos(tmp_path):
    files = {
        "a/1.JPG": "RGB",
        "a/deep/2.png": "L",
        "b/3.jpeg": "CMYK",
        "b/4.PNG": "RGBA",
        "5.gif": "P",
    }
    for number, (name, mode) in enumerate(files.items()):
        path = tmp_path / "photos" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(
            256, size=(9 + number, 20 - number, 3), dtype=np.uint8
        )
        Image.fromarray(pixels).convert(mode).save(path)
    for stray in ("notes.txt", "a/._1.JPG", ".DS_Store"):
        (tmp_path / "photos" / stray).write_text("not an image")
    return tmp_path / "photos"


def test_help_needs_no_torch():
    code = "import sys, subgraph_extract.cli as c\n"
    code += "try: c.main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0 and "examples:" in done.stdout


@pytest.mark.parametrize(
    "model",
    ["timm:test_resnet", "torchvision:squeezenet1_1", "torchvision:lraspp_mobilenet_v3_large"],
)
def test_zoo_models_know_their_input_and_announce_random_weights(run, model):
    assert len(run(f"list {model}")["layers"]) > 5
    assert "random weights" in run.err


def test_a_file_and_an_exported_program(run):
    Path("net.py").write_text(
        "from torch import nn\ndef build():\n    print('noise')\n    return nn.Linear(4, 2)"
    )
    assert run("verify net.py:build --input-shape 3,4")["ok"] is True
    torch.export.save(torch.export.export(Small(), (images(),)), "small.pt2")
    assert names(run("profile small.pt2 --layers res f*")) == ["res.conv1", "res.conv2", "fc"]


def test_a_parity_failure_exits_with_1(run, monkeypatch):
    monkeypatch.setattr(Block, "after_layer", lambda self, y: y)
    assert run(f"verify {SMALL}", 1)["ok"] is False


SAVERS = {
    "bare": lambda state: torch.save(state, "w"),
    "safetensors": lambda state: safetensors.torch.save_file(state, "w"),
    "nested": lambda state: torch.save({"epoch": 3, "ema": state, "optimizer": {"lr": 1}}, "w"),
    "wrapped": lambda state: torch.save(
        {"model": {f"module.{k.replace('res.', 'res._orig_mod.')}": v for k, v in state.items()}},
        "w",
    ),
    "half": lambda state: torch.save({k: v.half() for k, v in state.items()}, "w"),
}


@pytest.mark.parametrize("form", SAVERS)
def test_checkpoints_reach_the_extracted_files(run, form):
    model = Small().half().float()
    SAVERS[form](model.state_dict())
    manifest = run(f"extract {SMALL} --checkpoint w --layers up --batchnorm folded --output out")
    assert (
        manifest == json.loads(Path("out/manifest.json").read_text()) and manifest["version"] == 1
    )
    x, y = boundary(model, images(3), "up", "up_bn")
    close(torch.export.load("out/up.pt2").module()(x), y)


def test_files_load_without_this_library(run):
    run("extract timm:tf_mobilenetv3_small_minimal_100 --layers conv_stem --output out")
    code = "import sys, torch; block = torch.export.load('out/conv_stem.pt2').module();"
    code += "block(torch.ones(1, 3, 224, 224)); assert 'subgraph_extract' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_bad_checkpoints(run):
    state = Small().state_dict()
    torch.save({"state_dict": state, "ema": {"other": torch.ones(1)}}, "both.pt")
    run(f"list {SMALL} --checkpoint both.pt")
    assert "under 'state_dict'" in run.err and "'ema'" in run.err
    message = run(f"list {SMALL} --checkpoint both.pt --checkpoint-key ema", 2)
    assert "Missing keys: 'conv.weight'" in message and "Unexpected keys: 'other'" in message
    Path("cut.pt").write_bytes(Path("both.pt").read_bytes()[:5000])
    assert "cut.pt: it is truncated" in run(f"list {SMALL} --checkpoint cut.pt", 2)
    torch.save(Small(), "whole.pt")
    assert "--allow-pickle" in run(f"list {SMALL} --checkpoint whole.pt", 2)
    assert names(run(f"list {SMALL} --checkpoint whole.pt --allow-pickle")) == LAYERS


@pytest.mark.parametrize("file", ["better.pt", "better.safetensors"])
def test_calibrate_writes_a_checkpoint_that_the_other_commands_read(run, photos, file):
    data = "--data photos --validation-data photos --batch-size 2"
    summary = run(f"calibrate {SMALL} --quantize w4a8 {data} --output {file}")
    assert summary["output_sqnr_after"] > summary["output_sqnr_before"]
    report = run(
        f"compare {SMALL} --quantized {file} --data photos --html page.html --sort isolated_sqnr"
    )
    assert report["output_sqnr"] == pytest.approx(summary["output_sqnr_after"], abs=0.5)
    assert "<svg" in Path("page.html").read_text()
    (row,) = run(f"extract {SMALL} --checkpoint {file} --layers conv --format onnx --output out")[
        "layers"
    ]
    assert row["bits"] == 4 and Path("out", row["file"]).exists()


def test_calibrate_exported_programs(run):
    model, x = Small(), images()
    torch.save(images(8), "data.pt")
    for name, source in {"float": model, "int8": pt2e(model, x)}.items():
        torch.export.save(torch.export.export(source, (x,)), f"{name}.pt2")
    run("calibrate float.pt2 --quantized int8.pt2 --data data.pt --output better.pt2")
    line = [sys.executable, "-m", "subgraph_extract", "list", "better.pt2", "--json"]
    listed = subprocess.check_output(line, env={**os.environ, "PYTHONPATH": str(ROOT)})
    assert {row["bits"] for row in json.loads(listed)["layers"]} == {8}


def test_calibrate_under_torchrun(run):
    torch.save(images(8), "data.pt")
    line = f"calibrate {SMALL} --quantize w4a8 --data data.pt --batch-size 2 --json --output"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 "
    launch += f"--master-port {port} -m subgraph_extract"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        done = subprocess.run(
            [sys.executable, *f"{launch} {line} two.pt".split()], capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["output_sqnr_after"] == pytest.approx(
        run(f"{line} one.pt")["output_sqnr_after"], abs=0.01
    )


def test_image_folders(run, photos):
    assert [x.shape for x in ImageFolder(photos, (3, 8, 6))] == [(3, 8, 6)] * 5
    (photos / "bad.jpg").write_bytes((photos / "a/1.JPG").read_bytes()[:300])
    assert "bad.jpg" in run(f"compare {SMALL} --quantize int8 --data photos", 2)


def test_nothing_is_overwritten_unasked_or_half_written(run, monkeypatch):
    run(f"extract {SMALL} --layers fc --output out")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert "--overwrite" in run(f"extract {SMALL} --output out", 2)
    save, calls = torch.export.save, iter([True, False])

    def interrupted(*args):
        save(*args)
        if not next(calls):
            raise KeyboardInterrupt

    monkeypatch.setattr(torch.export, "save", interrupted)
    assert main(f"extract {SMALL} --output out --overwrite".split()) == 130
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


def awkward_names():
    model = nn.Sequential()
    for name in ("/tmp/x", "a\\b", "A/b"):
        model.add_module(name, nn.Linear(2, 2))
    return model


def test_names_never_leave_the_folder(run):
    rows = run("extract tests.test_cli:awkward_names --input-shape 1x2 --output out")["layers"]
    assert {row["file"] for row in rows} | {outputs.MANIFEST} == {
        path.name for path in Path("out").iterdir()
    }
    assert len({row["file"].lower() for row in rows}) == 3


CONFIG = """\
model:
  type: torch.nn.BatchNorm2d
  num_features: 3
  eps: 1e-3
dataset:
  type: torchvision.datasets.FakeData
  size: 4
  image_size: [3, 8, 8]
  transform: {type: torchvision.transforms.ToTensor}
dataloader: {type: DataLoader, batch_size: 2}
batchnorm: folded
"""


def test_config(run):
    Path("run.yaml").write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    assert run("list --config run.yaml")["layers"] == []
    line = "extract tests.helpers:Small --config run.yaml --layers fc --overwrite --output out"
    assert run(line)["batchnorm"] == "folded"
    assert run(f"{line} --batchnorm omitted")["batchnorm"] == "omitted"
    Path("run.json").write_text(
        json.dumps(
            {"model": {"type": "tests.helpers:Small", "groups": 2}, "input_shape": [1, 3, 8, 8]}
        )
    )
    assert run("list --config run.json")["layers"][3]["parameters"] == 8 * 4 * 9 + 8


BOMB = "a: &a [1, 1]\n" + "".join(
    f"{'a' * (n + 1)}: &{'a' * (n + 1)} [*{'a' * n}, *{'a' * n}]\n" for n in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "devise: cpu", "'devise'.*'device'"),
        (CONFIG.replace("batch_size", "batchsize"), "'batchsize'.*'batch_size'"),
        (CONFIG.replace("folded", "melted"), "choose from"),
        (CONFIG + "batchnorm: frozen", "repeats"),
        ("model: !!python/name:os.getcwd", "constructor"),
        ("- a list", "mapping"),
        pytest.param(BOMB, "limit", id="aliases"),
        pytest.param("#" * 2**21, "limit", id="large"),
    ],
)
def test_bad_configs(run, text, message):
    Path("run.yaml").write_text(text)
    assert re.search(message, run("list --config run.yaml", 2))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("list", "Name a MODEL"),
        ("list resnet18", "timm:NAME"),
        ("list timm:resnet_18", "'resnet18'"),
        ("list missing.py:build", "missing.py"),
        ("list missing.pt2", "missing.pt2"),
        ("list tests.helpers:Small", "--input-shape"),
        ("list tests.helpers:Small --input-shape 1x5x8x8", "channels"),
        ("list tests.helpers:Small --input-shape 99999x3x9999x9999", "67,108,864"),
        (f"list {SMALL} --device cuda:99", "GPU"),
        (f"verify {SMALL} --layers covn", "'conv'"),
        (f"compare {SMALL} --quantize int8", "--data"),
    ],
)
def test_bad_input_exits_with_2(run, line, message):
    assert message in run(line, 2)
