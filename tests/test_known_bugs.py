"""What the runtimes do to a right file by default: our files avoid it, and the proof names it."""

import nncf
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subgraph_extract as se
from subgraph_extract.deploy import onnx_file
from subgraph_extract.deploy.onnx_rewrites import spread_transposed_scales
from subgraph_extract.deploy.processors import unsign_weights
from subgraph_extract.deploy.runtimes.onnxruntime import OnnxRuntime
from subgraph_extract.deploy.runtimes.openvino import OpenVINO

from .helpers import Net, Rounder, close, images, rounded, served, sqnr

MOVES = {
    "concatenation": lambda m, y: torch.cat([y, m.again(y.sin())], 2),
    "a quantizer after a concatenation": lambda m, y: m.again(torch.cat([y.cos(), y.sin()], 2)),
    "max pool": lambda m, y: F.max_pool2d(y, 2),
    "average pool": lambda m, y: F.avg_pool2d(y, 2),
    "transpose": lambda m, y: y.mT,
    "pad": lambda m, y: F.pad(y, (1, 0)),
    "expand": lambda m, y: y[..., :1].expand(-1, -1, -1, 3),
}
TRANSPOSES = {
    "before": lambda m, x: m.conv(x.sin().mT),
    "after": lambda m, x: m.conv(x).mT.sin(),
    "around": lambda m, x: m.conv(x.transpose(1, 2)).permute(0, 3, 1, 2).sin(),
    "indexed channels": lambda m, x: m.conv(x[:, [1, 0, 3, 2, 5, 4, 7, 6]]),
    "activations between": lambda m, x: m.conv(x.sin().mT.relu()).relu().mT.sin(),
    "a gain between": lambda m, x: (2 * m.conv(x)).mT.sin(),
}


def moved(move):
    def forward(m, x):
        y = m.conv(move(m, m.first(x)))
        return torch.cat([y, y.sin()], 1)

    parts = {"first": Rounder(0.03), "again": Rounder(0.03), "conv": nn.Conv2d(3, 4, 3)}
    return rounded(Net(forward, **parts), 6), images(2, 16)


def transposed(forward):
    return rounded(Net(forward, conv=nn.Conv2d(8, 8, 1)), 7), torch.randn(2, 8, 8, 8)


def upsampled(bits):
    layer, top = nn.ConvTranspose2d(8, 16, 4, 2, 1), 2 ** (bits - 1) - 1
    rounder = Rounder(layer.weight.detach().abs().max() / top, -top, top)
    nn.utils.parametrize.register_parametrization(layer, "weight", rounder)
    tail = nn.ReLU(), Rounder(0.002, 0, 255), nn.Conv2d(16, 8, 3)
    return rounded(nn.Sequential(Rounder(1 / 255, 0, 255), layer, *tail), 7), torch.rand(2, 8, 6, 6)


def averaged(pool=None):
    first, second, third = (Rounder(0.03) for _ in range(3))
    pooled = nn.Conv2d(3, 8, 1), second, pool or nn.AvgPool2d(3, 2, 1), third, nn.Conv2d(8, 4, 1)
    return rounded(nn.Sequential(first, *pooled), 7), images()


def averaged_without_rounding():
    pooled = nn.Conv2d(3, 8, 1), Rounder(0.1), nn.AvgPool2d(4), nn.Conv2d(8, 4, 1, bias=False)
    return rounded(nn.Sequential(Rounder(0.03), *pooled), 7), images()


def read_twice():
    def forward(m, x):
        y = m.conv(m.first(x))
        return y + m.next(m.second(y))

    layers = {"conv": nn.Conv2d(3, 8, 3, bias=False), "next": nn.Conv2d(8, 8, 1)}
    return rounded(Net(forward, first=Rounder(0.03), second=Rounder(0.02), **layers), 7), images()


def filled(value):
    model = nn.Conv1d(3, 8, 1), Rounder(0.02), nn.ConstantPad1d((1, 2), value), nn.ReLU()
    return nn.Sequential(Rounder(0.03), *model, Rounder(0.01)), torch.randn(2, 3, 7)


def reduced(reduce):
    return Net(lambda m, x: m.last(reduce(x)), last=Rounder(0.03)), torch.randn(4, 9, 48)


def summed(reduce):
    model = nn.Sequential(Rounder(0.03), Net(lambda m, x: reduce(x)), Rounder(0.01))
    return model, torch.randn(64, 32, 16) + torch.randn(64, 1, 1)


def pooled_over_time(pool, samples=64):
    norm = nn.BatchNorm1d(32).eval()
    norm.weight.data.uniform_(0.5, 1.5)
    layers = Rounder(0.03), nn.Conv1d(8, 32, 3), nn.ReLU(), norm, Net(lambda m, x: pool(x))
    return rounded(nn.Sequential(*layers), 7), torch.randn(samples, 8, 20)


def squeezed_and_excited():
    def forward(m, x):
        return x * m.gate(m.means(x.mean(2, keepdim=True) * m.gains)).sigmoid()

    model = Net(forward, means=Rounder(0.01), gate=nn.Conv1d(32, 32, 1))
    model.register_buffer("gains", torch.linspace(1, 2, 32)[:, None])
    return rounded(model, 7), torch.randn(64, 32, 20)


def summed_along_rows():
    layers = nn.Conv2d(3, 16, 1), Rounder(0.03), Net(lambda m, x: x.sum(3, True)), Rounder(0.1)
    return rounded(nn.Sequential(Rounder(0.03), *layers), 7), images()


def with_a_token(quantized=True):
    def forward(m, x):
        y = m.next(m.second(m.conv(m.first(x)).relu()))
        return torch.cat([y, m.token.expand(x.size(0), -1, -1, -1)], 2)

    layers = {"conv": nn.Conv2d(3, 8, 1), "next": nn.Conv2d(8, 8, 1)}
    model = Net(forward, first=Rounder(0.03), second=Rounder(0.01, 0, 255), **layers)
    model.register_buffer("token", torch.randn(1, 8, 1, 8) / 10)
    return rounded(model, 7) if quantized else model, images()


def scaled_mean(x):
    return x.mean(1) * torch.linspace(1, 4, 48)


def in_openvino(path, x):
    return OpenVINO(path, full_precision=True).run([x])[0]


@pytest.mark.parametrize("name", MOVES)
def test_signed_values_keep_their_fractions_when_they_are_moved(name, path):
    model, x = moved(MOVES[name])
    se.export_onnx(model, x, path, signed=True)
    close(in_openvino(path, x), model(x), 0.01)


@pytest.mark.parametrize("name", TRANSPOSES)
def test_a_transpose_beside_a_pointwise_convolution_is_kept(name, path):
    model, x = transposed(TRANSPOSES[name])
    se.export_onnx(model, x, path)
    close(in_openvino(path, x), model(x))


@pytest.mark.parametrize("runtime", [None, "openvino"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: upsampled(7),
        lambda: upsampled(8),
        averaged,
        read_twice,
        lambda: filled(0),
        lambda: filled(0.5),
        lambda: reduced(scaled_mean),
        lambda: reduced(lambda x: x.amax(1, keepdim=True)),
        lambda: summed(lambda x: x.mean(1)),
        lambda: pooled_over_time(lambda x: x.mean(2)),
        lambda: pooled_over_time(lambda x: x.std(2)),
        lambda: summed(lambda x: x.sin().mean(2, True).relu() * torch.linspace(1, 2, 32)[:, None]),
        squeezed_and_excited,
        lambda: pooled_over_time(lambda x: x.amax(2)),
        lambda: summed(lambda x: x.sum(2) / 16),
        lambda: summed(lambda x: F.adaptive_avg_pool1d(x, 1)),
        summed_along_rows,
        with_a_token,
        lambda: with_a_token(quantized=False),
        averaged_without_rounding,
        lambda: averaged(nn.Sequential(nn.ZeroPad2d(1), nn.AvgPool2d(3))),
        lambda: averaged(nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(2))),
    ],
)
@pytest.mark.filterwarnings("ignore:.*will run in float")
def test_openvinos_integer_kernels_get_what_they_compute_right(make, runtime, path):
    model, x = make()
    se.export_onnx(model, x, path, runtime=runtime)
    close(in_openvino(path, x), model(x), 0.02)


def test_a_convolution_keeps_its_bias_beside_an_equal_dynamic_shape(path):
    def forward(m, x):
        y = m.second(m.conv(m.first(x)).relu())
        return torch.cat([y, F.interpolate(y.mean((2, 3), keepdim=True), y.shape[2:])], 1)

    grids = {"first": Rounder(0.03), "second": Rounder(0.01, 0, 255)}
    model = rounded(Net(forward, conv=nn.Conv2d(3, 8, 3, padding=1), **grids), 7)
    se.export_onnx(model, images(), path, input_names=["x"], dynamic_axes={"x": [2, 3]})
    close(in_openvino(path, x := images(3, 11)), model(x), 0.02)
    assert se.verify_onnx(model, x, path)
    assert se.verify_onnx(model, x, path, runtime="openvino")["conv"]["integer"]


@pytest.mark.parametrize(
    "make, passes, named",
    [
        (read_twice, [], "without a bias"),
        (lambda: reduced(scaled_mean), [], "after a reduction"),
        (lambda: upsampled(8), [unsign_weights, spread_transposed_scales], "unsigned weights"),
        (lambda: pooled_over_time(lambda x: x.mean(2)), [], "three axes"),
        (lambda: pooled_over_time(lambda x: x.mean(2), 1), [], "on a larger batch"),
        (summed_along_rows, [], "sum of integers"),
        (with_a_token, [], "first convolution"),
        (averaged, [], "padded average"),
        (averaged_without_rounding, [], "no quantizer between"),
    ],
)
def test_a_wrong_integer_kernel_is_named(make, passes, named, path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_passes_for", lambda *_: passes)
    model, x = make()
    se.export_onnx(model, x, path)
    assert named in se.verify_onnx(model, x, path, runtime="openvino").summary["cause"]


@pytest.mark.parametrize(
    "make, named",
    [
        (lambda: moved(MOVES["concatenation"]), "whole numbers"),
        (lambda: transposed(TRANSPOSES["after"]), "channels last"),
    ],
)
def test_a_file_without_the_workarounds_is_told_why(make, named, path, monkeypatch):
    monkeypatch.setattr(onnx_file, "_passes_for", lambda *_: [])
    model, x = make()
    se.export_onnx(model, x, path, signed=True)
    is_wrong = sqnr(served(path, "openvino"), model, [x]) < 35  # With AMX, one fault is absent.
    cause = se.verify_onnx(model, x, path, runtime="openvino").summary["cause"]
    assert named in cause if is_wrong else not cause
    assert se.verify_onnx(model, x, path)


@pytest.fixture
def in_bfloat16(monkeypatch):
    """On any processor, a runtime that rounds what it takes and gives unless it is told not to."""

    def lowering(self, inputs, run=OnnxRuntime.run):
        if self.full_precision or not self.optimized:
            return run(self, inputs)
        return [y.bfloat16().float() for y in run(self, [x.bfloat16().float() for x in inputs])]

    monkeypatch.setattr(OnnxRuntime, "run", lowering)


def test_a_lower_precision_is_noted_and_hides_no_fault(in_bfloat16, path):
    se.export_onnx(model := nn.Sequential(nn.Linear(8, 8)), x := torch.randn(9, 8), path)
    report = se.verify_onnx(model, x, path)
    assert report.ok and "lowers" in report["0"]["note"], report
    assert report.summary["least_sqnr"] == pytest.approx(35) and report.summary["output_sqnr"] < 70
    model[0].weight.data *= 1.001
    assert "other weights" in se.verify_onnx(model, x, path).summary["cause"]


@pytest.mark.parametrize("in_layer", [True, False])
def test_a_lower_precision_that_hurts_fails(in_layer, in_bfloat16, path):
    layer, x = nn.Linear(2, 1, bias=False), 1000 + torch.randn(9, 2)
    layer.weight.data = torch.tensor([[1.0, -1.0]])
    model = Net(lambda m, x: m.layer(x if in_layer else (x - 1000).sin()), layer=layer)
    se.export_onnx(model, x, path)
    report = se.verify_onnx(model, x, path)
    assert not report and "PRECISION_HINT" in report.summary["cause"], report
    assert report["layer"]["ok"] != in_layer


@pytest.mark.parametrize("mix", [lambda x: x.cumsum(0), lambda x: x.sum(0), lambda x: x.softmax(0)])
def test_a_model_that_mixes_its_samples_is_still_proved(mix, path):
    model, x = pooled_over_time(mix, 3)
    se.export_onnx(model, x, path)
    assert se.verify_onnx(model, x, path, runtime="openvino")


def test_nncfs_squeeze_and_excitation_of_a_sequence_holds_in_a_large_batch(path):
    def forward(m, x):
        y = m.norm(m.conv(x).relu())
        return m.last(y * m.gate(y.mean(2, keepdim=True)).sigmoid())

    layers = {
        "conv": nn.Conv1d(8, 32, 3),
        "gate": nn.Conv1d(32, 32, 1),
        "last": nn.Conv1d(32, 8, 1),
    }
    norm, x = nn.BatchNorm1d(32), torch.randn(100, 8, 40) + torch.randn(100, 1, 1)
    norm.bias.data.normal_()
    model = nncf.quantize(Net(forward, norm=norm, **layers).eval(), nncf.Dataset([x]))
    se.export_onnx(model, x[:2], path, runtime="openvino")
    assert sqnr(lambda x: in_openvino(path, x), model, [x]) > 35
