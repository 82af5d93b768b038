"""Checkpoints, images, arrays and configs as people have them, and disks that fill up."""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image

import subgraph_extract as se
from subgraph_extract.cli import main, outputs
from subgraph_extract.cli.arguments import parse
from subgraph_extract.cli.images import ImageFolder
from subgraph_extract.cli.job import Job

from .helpers import Small, close, images, nncf_quantized

MODEL = ["tests.helpers:Small", "--input-shape", "2x3x8x8"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.chdir(tmp_path)


def job(*arguments):
    return Job(parse(["list", *arguments]))


def sharded(state):
    Path("weights").mkdir()
    homes = {key: f"part-{number % 2}.safetensors" for number, key in enumerate(state)}
    for home in set(homes.values()):
        shard = {key: state[key] for key in state if homes[key] == home}
        safetensors.torch.save_file(shard, f"weights/{home}")
    Path("weights/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def beside(**extras):
    return lambda state: torch.save({"state_dict": state, **extras}, "weights")


SAVERS = {
    "prefix": lambda state: beside()({f"net.model.{key}": x for key, x in state.items()}),
    "namespace": beside(args=argparse.Namespace(lr=0.1)),
    "numpy": beside(meta={"best": np.float64(0.7), "counts": np.arange(3), "name": np.str_("a")}),
    "sharded": sharded,
}


@pytest.mark.parametrize("kind", SAVERS)
def test_checkpoints(kind):
    model, x = Small(), images()
    SAVERS[kind](model.state_dict())
    close(job(*MODEL, "--checkpoint", "weights").model(x), model(x))


def test_other_objects_still_need_allow_pickle():
    beside(args=argparse.Namespace(parser=argparse.FileType()))(Small().state_dict())
    with pytest.raises(se.ExtractionError, match="--allow-pickle"):
        assert job(*MODEL, "--checkpoint", "weights").model


def test_nncfs_own_checkpoint():
    import nncf.torch

    quantized = nncf_quantized(Small(), [x := images()])
    beside(config=nncf.torch.get_config(quantized))(quantized.state_dict())
    close(job(*MODEL, "--checkpoint", "weights").model(x), quantized(x))


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_model_that_checks_the_version_of_its_state(save):
    save(state := torchvision.models.mnasnet0_5().state_dict(), "weights")
    loaded = job("torchvision:mnasnet0_5", "--checkpoint", "weights").model
    torch.testing.assert_close(loaded.state_dict(), state)


def test_names_and_paths_in_yaml_keep_their_text():
    text = (
        "model: a:b\nlayers: [1.10, no, 007]\noutput: 2024_01\ndataset: {type: images, root: 1e3}"
    )
    Path("run.yaml").write_text(text)
    options = parse(["extract", "--config", "run.yaml"])
    assert options.layers == ["1.10", "no", "007"] and options.output == Path("2024_01")
    assert options.sections["dataset"]["root"] == "1e3"


GREY = np.random.default_rng(0).integers(256, size=(40, 52), dtype=np.uint8)


def picture(path, pixels=GREY):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return ImageFolder(Path(path).parts[0], (3, 8, 8))


def test_deep_tiffs_are_converted_or_refused():
    close(picture("floats/a.tif", GREY / np.float32(255))[0], picture("plain/a.png")[0])
    for number, pixels in enumerate([GREY.astype("f4"), GREY.astype("i4")]):
        with pytest.raises(se.ExtractionError, match=r"a\.tif"):
            picture(f"{number}/a.tif", pixels)[0]


def test_linked_folders_are_followed_once():
    picture("elsewhere/a.png"), picture("root/own/b.png")
    Path("root/linked").symlink_to(Path("elsewhere").resolve())
    Path("root/own/loop").symlink_to(Path("root").resolve())
    assert [path.name for path in ImageFolder("root").paths] == ["a.png", "b.png"]


def test_images_get_the_models_own_preprocessing():
    picture("images/a.png")
    image = Image.open("images/a.png").convert("RGB")
    transform = timm.data.create_transform(
        **timm.data.resolve_model_data_config(timm.create_model("resnet18"))
    )
    close(job("timm:resnet18", "--data", "images").example[0], transform(image))
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    close(job("torchvision:squeezenet1_1", "--data", "images").example[0], transform(image))
    pixels = job("torchvision:ssdlite320_mobilenet_v3_large", "--data", "images").example
    assert pixels.min() >= 0 and pixels.max() <= 1


def test_arrays_with_channels_last_or_of_bytes():
    pixels = np.stack([GREY[:8, :8], GREY[8:16, :8], GREY[:8, 8:16]], -1)
    np.save("bytes.npy", pixels[None])
    close(job(*MODEL, "--data", "bytes.npy").example[0], picture("images/a.png", pixels)[0])


@pytest.mark.parametrize(
    "command",
    [
        ["extract", "--output", "out"],
        ["calibrate", "--quantize", "int8", "--data", "data.pt", "--output", "out/model.pt"],
    ],
    ids=lambda command: command[0],
)
def test_a_full_disk(command):
    torch.save(images(), "data.pt")
    code = (
        "import resource, signal, sys, nncf.torch.quantization.extensions as extensions\n"
        "from subgraph_extract.cli import main\n"
        "extensions.QuantizedFunctionsCPU.get('Quantize_forward')\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))\n"
        "sys.exit(main())"
    )
    line = [sys.executable, "-c", code, command[0], *MODEL, *command[1:]]
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 2 and "Cannot write" in result.stderr, result.stderr
    assert not list(Path("out").iterdir())


def test_sigterm_leaves_no_partial_files(monkeypatch):
    monkeypatch.setattr(outputs, "write_program", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert main(["extract", *MODEL, "--output", "out"]) == 143
    assert not list(Path("out").iterdir())


def test_files_get_the_usual_permissions():
    torch.save(images(), "data.pt")
    flags = ["--quantize", "int8", "--data", "data.pt", "--output", "model.safetensors"]
    assert main(["calibrate", *MODEL, *flags]) == 0
    assert os.stat("model.safetensors").st_mode == os.stat("data.pt").st_mode  # noqa: PTH116
