"""Which candidate wins is up to the clock, so each is also tested by itself."""

import copy
import pickle

import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.speed import layers
from subgraph_extract.support.timing import Timing, peak_bytes

from .cases import CASES
from .helpers import Small, close, images, nncf_quantized, randomised

on_x86 = pytest.mark.skipif(
    "AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs oneDNN on x86"
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_case_agrees_at_other_shapes(case, device):
    model, x = case.make()
    for name, block in se.extract_layers(model, x).items():
        entering, leaving = next(se.capture(model, [x]))[name]
        fast = se.accelerate(block.to(device), entering)
        assert fast.backend == fast.acceleration_report.summary["backend"]
        first = fast(entering.to(device))
        fast(2 * entering.to(device))
        limit = 4e-2 if case.name == "bfloat16" else 1e-2 if device.type == "cuda" else 1e-4
        close(first.cpu(), leaving, limit)
        other = torch.cat([x, x[..., :3]], -1)
        if "linear" in case.name:
            other = torch.atleast_2d(x).repeat_interleave(3, 0)
        entering, leaving = next(se.capture(model, [other]))[name]
        close(fast(entering.to(device)).cpu(), leaving, limit)


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(4, 4, 3, 2), (2, 4, 9)),
    "conv2d": (
        lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2, padding_mode="reflect"),
        (2, 4, 8, 8),
    ),
    "conv3d": (lambda: nn.Conv3d(4, 4, 2), (2, 4, 4, 4, 4)),
    "pointwise": (lambda: nn.Conv2d(4, 4, 1, 2), (2, 4, 8, 8)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2), (2, 4, 8, 8)),
    "linear": (lambda: nn.Linear(4, 4), (2, 4)),
}


@pytest.mark.parametrize(
    ("backend", "layer"),
    [
        *(pytest.param("prepacked", layer, marks=on_x86) for layer in LAYERS if layer != "conv1d"),
        *(("cuda_graph", layer) for layer in LAYERS),
        ("matmul", "pointwise"),
        ("channels_last", "transposed"),
    ],
)
def test_each_kernel_holds_at_other_shapes_and_survives_copying(
    backend, layer, device, monkeypatch
):
    needs = {"prepacked": "cpu", "cuda_graph": "cuda"}.get(backend, device.type)
    favour(monkeypatch, backend := backend if device.type == needs else "folded")
    make, shape = LAYERS[layer]
    model, x = (
        randomised(nn.Sequential(make(), nn.SyncBatchNorm(4))).to(device),
        torch.randn(shape, device=device),
    )
    fast = se.accelerate(se.extract_layers(model, x)["0"], x)
    assert fast.backend == backend and type(fast) is se.Block
    limit = 1e-4 if device.type == "cpu" else 1e-2  # TF32 is on by default.
    for other in (x, x[:1], torch.randn(3, 4, *(size + 3 for size in shape[2:]), device=device)):
        close(fast(other), model(other), limit)
    close(pickle.loads(pickle.dumps(fast))(x), model(x), limit)
    close(torch.export.export(fast, (x,)).module()(x), model(x), limit)
    close(torch.compile(fast, backend="eager", fullgraph=True)(x), model(x), limit)
    torch.compiler.reset()
    close(copy.deepcopy(fast).double()(x.double()), copy.deepcopy(model).double()(x.double()))
    for tensor in (fast.weight, fast.weight.data, fast.bias.data):
        tensor.mul_(2)
        close(fast(x), fast.forward(x), limit)
    fast(x.requires_grad_()).sum().backward()
    assert x.grad is not None


@on_x86
@pytest.mark.parametrize("name", ["conv", "res.conv2", "fc"])
def test_int8_agrees_on_the_quantized_models_own_inputs(name, monkeypatch):
    favour(monkeypatch, "int8")
    model = nncf_quantized(Small(), [x := images()], 4)
    block = se.extract_layers(model, x)[name]
    entering, leaving = next(se.capture(model, [images(3, 11)]))[name]
    fast = se.accelerate(block, entering[:1], int8=True)
    assert fast.backend == "int8"
    close(fast(entering), leaving, 1e-3)
    huge = 1e12 * entering.sign()
    close(fast(huge), block(block.layer.input_grid.snap(huge)), 1e-3)
    assert "int8" not in [row["name"] for row in se.accelerate(block, entering).acceleration_report]


def test_wrong_and_missing_candidates_are_dropped(monkeypatch):
    monkeypatch.setattr(
        layers.ChannelsLast,
        "run",
        lambda self, block, x: block.op(x, -block.weight, block.bias),
    )
    monkeypatch.setattr(layers.Prepacked, "run", lambda *_: torch.ops.mkldnn.no_such_call())
    block = se.extract_layers(Small(), images())["conv"]
    report = se.accelerate(block, torch.zeros(1, 3, 8, 8)).acceleration_report
    assert "dropped" in report["channels_last"]["note"] and "skipped" in report["prepacked"]["note"]


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_module_competes_and_agrees(whole, monkeypatch):
    favour(monkeypatch, "compiled")
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh()), images()
    source = model if whole else model[0]
    module = se.extract_model(model, ["0"], ["1" if whole else "0"], example_inputs=x)
    fast = se.accelerate(module, x, compile=True)
    assert fast.backend == "compiled"
    close(fast(x), source(x))


def favour(monkeypatch, winner):
    """Take the clock out of the race."""

    def race(works, *_, **__):
        return {name: Timing(1.0 if name == winner else 2.0, 0.0) for name in works}

    monkeypatch.setattr("subgraph_extract.speed.choose.race", race)


def test_peak_bytes_counts_what_is_alive_at_once(device):
    x = torch.ones(2**16, device=device)
    assert peak_bytes(lambda: x.view(-1).sin().cos().exp(), device) == 2 * x.nbytes
