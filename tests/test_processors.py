"""A file is right where it is served, whichever machine made it."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.deploy import processors
from subgraph_extract.support.devices import may_saturate

from .helpers import Net, Rounder, Small, by_extremes, images, nncf_quantized, rounded, sqnr
from .test_known_bugs import upsampled
from .test_onnx import stored_weights

HASWELL = ["qemu-x86_64", "-cpu", "Haswell"]
SERVE = """
import glob, numpy, onnxruntime, openvino
core = openvino.Core()
for file in glob.glob("*.onnx"):
    feed = {"x": numpy.load(f"{file}.x.npy")}
    numpy.save(f"{file}.onnxruntime", onnxruntime.InferenceSession(file).run(None, feed)[0])
    numpy.save(f"{file}.openvino", core.compile_model(file, "CPU")(feed)[0])
"""


def bright(layer, shape):
    """Large weights of one sign on large inputs, so that each pair of products passes 16 bits."""
    nn.init.uniform_(layer.weight, 0.8, 1)
    x = torch.empty(shape).uniform_(0.8, 1)
    top = Rounder(layer(x).max().item() / 255, 0, 255)
    return rounded(nn.Sequential(Rounder(1 / 255, 0, 255), layer, top), 8), x


def attention():
    ends = {"queries": Rounder(1 / 255, 0, 255), "keys": Rounder(1 / 127)}
    model = Net(lambda m, x: m.queries(x.sqrt()) @ m.keys(x.square()).mT, **ends)
    return model, torch.empty(2, 20, 32).uniform_(0.9, 1)


def with_a_negative_gain():
    """Its lowest integer has no opposite, so the file multiplies the weight by the sign."""
    model, x = bright(nn.Conv2d(16, 4, 3), (2, 16, 6, 6))
    model[1].parametrizations.weight.original.data[:, 0, 0, 0] = -2
    model.insert(2, norm := nn.BatchNorm2d(4).eval())
    norm.weight.data[0], norm.bias.data[0] = -1, 130
    return model, x


def narrow_average():
    grids = [Rounder(1 / 255, 0, 255) for _ in range(3)]
    first, last = (nn.Conv1d(3, count, 1) for count in (3, 8))
    for layer in (first, last):
        nn.init.uniform_(layer.weight, 0, 0.3)
        nn.utils.parametrize.register_parametrization(layer, "weight", Rounder(0.3 / 63, -63, 63))
    model = nn.Sequential(grids[0], first, grids[1], nn.AvgPool1d(4, 2), grids[2], last)
    return model, torch.rand(2, 3, 7)


CASES = {
    "narrow average": narrow_average,
    "convolution": lambda: bright(nn.Conv2d(16, 4, 3), (2, 16, 6, 6)),
    "grouped": lambda: bright(nn.Conv2d(16, 8, 3, groups=2), (2, 16, 6, 6)),
    "depthwise": lambda: bright(nn.Conv2d(16, 16, 3, groups=16), (2, 16, 6, 6)),
    "linear": lambda: bright(nn.Linear(32, 8), (2, 5, 32)),
    "gain": with_a_negative_gain,
    "attention": attention,
    "transposed with one scale": lambda: upsampled(7),
    "transposed with 8 bits": lambda: upsampled(8),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with a default file for each case, and one for VNNI. Also each file's truth."""
    torch.manual_seed(0)
    folder, truths = tmp_path_factory.mktemp("files"), {}
    choices = [(name, {}) for name in CASES] + [("convolution", {"processor": "vnni"})]
    for name, options in choices:
        model, x = CASES[name]()
        name = options.get("processor", name)
        se.export_onnx(model, x, folder / f"{name}.onnx", input_names=["x"], **options)
        np.save(folder / f"{name}.onnx.x", x.numpy())
        truths[name] = model(x).detach()
    return folder, truths


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which(HASWELL[0]), reason="needs x86 and qemu-user"
)
def test_default_files_are_right_without_vnni(files):
    folder, truths = files
    subprocess.run([*HASWELL, sys.executable, "-c", SERVE], cwd=folder, check=True)
    for runtime in ("onnxruntime", "openvino"):
        errors = {}
        for name, truth in truths.items():
            served = torch.tensor(np.load(folder / f"{name}.onnx.{runtime}.npy"))
            errors[name] = float((served - truth).norm() / truth.norm())
        assert errors.pop("vnni") > 0.1, "the emulated processor should saturate"
        assert max(errors.values()) < 0.005, (runtime, errors)


def test_only_weights_that_would_saturate_are_unsigned_and_the_choice_is_recorded(files):
    signed, unsigned = onnx.TensorProto.INT8, onnx.TensorProto.UINT8
    expected = {"convolution": (unsigned, "any"), "depthwise": (signed, "any")}
    for name, (kind, choice) in (expected | {"vnni": (signed, "vnni")}).items():
        path = files[0] / f"{name}.onnx"
        assert [weight.data_type for weight in stored_weights(path)] == [kind]
        metadata = {x.key: x.value for x in onnx.load(path).metadata_props}
        assert metadata[processors.PROCESSOR] == choice


@pytest.mark.parametrize(
    "name, runtime, named",
    [("convolution", "onnxruntime", "8-bit weights"), ("attention", "openvino", "attention")],
)
def test_the_proof_names_saturation_where_there_is_any(name, runtime, named, path):
    model, x = CASES[name]()
    se.export_onnx(model, x, path, processor="vnni")
    proof = se.verify_onnx(model, x, path, runtime=runtime)
    assert named in proof.summary["cause"] if may_saturate() else proof.ok


def test_a_file_for_another_processor_is_not_judged_on_this_one(path):
    other = "vnni" if processors.this_processor() != "vnni" else "arm"
    model, x = CASES["convolution"]()
    se.export_onnx(model, x, path, processor=other)
    proof = se.verify_onnx(model, x, path, processor=other)
    assert proof.ok and "by its rules alone" in proof.summary["runtime"]
    with pytest.raises(se.ExtractionError, match="'any'"):
        se.export_onnx(model, x, path, processor="x86")


def test_the_processor_is_known_whatever_torch_is_told():
    code = "from subgraph_extract.support.devices import may_saturate; print(may_saturate())"
    env = os.environ | {"ATEN_CPU_CAPABILITY": "default"}
    said = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert said.strip() == str(may_saturate())


def peaks(model, x):
    return [int(layer.grid.integers().abs().max()) for layer in se.trace(model, x).layers]


def retargeted(model, quantized, data, **options):
    options |= {"runtime": "onnxruntime", "progress": False, "timed": False}
    return se.retarget(model, quantized, data, **options)


def test_retarget_narrows_weights_for_any_processor_alone():
    model, data = Small(), [images(4) for _ in range(4)]
    quantized = nncf_quantized(model, data)
    result = retargeted(model, quantized, data)
    *convolutions, head = peaks(result, data[0])
    assert max(convolutions) <= 64 < head  # Pooling hides their errors, so most are the head's.
    assert any("7 bits" in row["reason"] for row in result.retarget_report)
    result = retargeted(model, quantized, data, processor="vnni")
    old, new = (se.trace(x, data[0]).layers[1].grid for x in (quantized, result))
    assert torch.equal(old.integers(), new.integers())


def test_a_very_accurate_model_keeps_the_eighth_bit_that_makes_it_so():
    """Its weights are exact with 8 bits. With 7 they would still be within 35 dB."""
    model = nn.Sequential(nn.Linear(64, 16, bias=False)).eval()
    model[0].weight.data = (
        torch.randint(-127, 128, (16, 64)).index_fill(1, torch.tensor(0), 127) / 127
    )
    data, unseen = ([torch.rand(64, 64) - 0.5 for _ in range(4)] for _ in range(2))
    quantized = by_extremes(model, data, 8)
    result = retargeted(model, quantized, data)
    assert peaks(result, data[0]) == [127]
    assert sqnr(result, model, unseen) > sqnr(quantized, model, unseen) - 4


def test_a_weight_keeps_its_eighth_bit_where_accuracy_needs_it():
    """One huge weight on a silent input sets the scale, and the rest are one step of 8 bits."""
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Tanh(), nn.Linear(16, 4)).eval()
    model[0].weight.data = 0.1 * torch.randn(16, 16).sign()
    model[0].weight.data[:, 0] = 12.7
    data = [torch.randn(32, 16).index_fill(1, torch.tensor(0), 0) for _ in range(4)]
    result = retargeted(model, rounded(model, 8), data)
    assert peaks(result, data[0]) == [127, 63]
