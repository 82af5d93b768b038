"""Layers and habits that are common in models: each is exported right, and its file is proved."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subgraph_extract as se

from .helpers import (
    RUNTIMES,
    Net,
    Rounder,
    calibrated,
    close,
    images,
    output,
    randomised,
    rounded,
    served,
    sqnr,
)

ANY_LENGTH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
RECURRENT = {
    "lstm": lambda: nn.LSTM(4, 5, batch_first=True),
    "deep lstm": lambda: nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True),
    "lstm with time first": lambda: nn.LSTM(4, 5, bias=False),
    "gru": lambda: nn.GRU(4, 5, 2, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(4, 5, batch_first=True),
    "relu rnn": lambda: nn.RNN(4, 5, nonlinearity="relu", bidirectional=True),
}
POOLS = {
    "max": nn.MaxPool2d(2, 2, 1, ceil_mode=True),
    "counted": nn.AvgPool2d(2, 2, 1, ceil_mode=True),
    "uncounted": nn.AvgPool2d(2, 2, 1, ceil_mode=True, count_include_pad=False),
    "wide": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "sparse": nn.AvgPool2d(2, 3, ceil_mode=True),
}


RESAMPLINGS = {
    "average": nn.AdaptiveAvgPool2d(2),
    "maximum": nn.AdaptiveMaxPool2d((3, 2)),
    "rows alone": nn.AdaptiveAvgPool2d((1, None)),
    "area": lambda x: F.interpolate(x, scale_factor=0.5, mode="area"),
    "bilinear": lambda x: F.interpolate(x, (5, 6), mode="bilinear", antialias=True),
    "bicubic": lambda x: F.interpolate(x, scale_factor=0.3, mode="bicubic", antialias=True),
    "corners": lambda x: F.interpolate(x, 5, mode="bilinear", align_corners=True, antialias=True),
}


def outputs_and_states(m, x):
    y, states = m.layer(x)
    return torch.cat([y.flatten(), *(state.flatten() for state in states)])


def assert_proved(model, inputs, path, runtime="onnxruntime"):
    proof = se.verify_onnx(model, inputs, path, runtime=runtime)
    assert proof.ok, proof.summary["cause"]
    return proof


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_takes_any_batch_and_length(name, path):
    model = Net(outputs_and_states, layer=RECURRENT[name]())
    se.export_onnx(model, torch.randn(2, 3, 4), path, **ANY_LENGTH)
    for runtime in RUNTIMES:
        for x in (torch.randn(1, 1, 4), torch.randn(5, 9, 4)):
            close(served(path, runtime)(x), output(model, x))
        assert_proved(model, x, path, runtime)


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_that_rounds_up_has_torchs_windows_at_any_size(name, path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), POOLS[name]).eval()
    se.export_onnx(model, images(2, 7), path, input_names=["x"], dynamic_axes={"x": [2, 3]})
    for runtime in RUNTIMES:
        for x in (images(1, size) for size in range(6, 10)):
            close(served(path, runtime)(x), output(model, x))


@pytest.mark.parametrize("name", RESAMPLINGS)
def test_windows_that_depend_on_the_size_hold_at_any(name, path):
    model = Net(lambda m, x: RESAMPLINGS[name](m.conv(x)), conv=nn.Conv2d(3, 4, 1))
    se.export_onnx(model, images(2, 8), path, input_names=["x"], dynamic_axes={"x": [2, 3]})
    for runtime in RUNTIMES:
        for size in ((8, 8), (4, 11), (10, 7), (37, 16)):
            close(served(path, runtime)(x := torch.randn(3, 3, *size)), output(model, x))
        assert_proved(model, x, path, runtime)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_circular_padding_runs_in_integers(runtime, path):
    layer = nn.Conv2d(3, 8, (3, 5), padding=(1, 2), padding_mode="circular")
    (first := Rounder(0.03, 0, 255)).zero.fill_(100)
    model = rounded(nn.Sequential(first, layer, Rounder(0.02)), 7)
    se.export_onnx(model, images(), path, runtime=runtime)
    assert sqnr(served(path, runtime), model, [images(3)]) > 45
    assert assert_proved(model, images(), path, runtime)["1"]["integer"]


def test_float16_layers_with_float32_norms(path):
    model = randomised(nn.Sequential(nn.Conv2d(3, 4, 1).half(), nn.BatchNorm2d(4)))
    model[1].running_var.fill_(1e6)  # Past float16's range.
    model[1].bias.data.zero_()
    se.export_onnx(model, x := 300 * images().half(), path, batchnorm="frozen")
    close(served(path, "onnxruntime")(x), output(model, x), 5e-3)


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, left, right):
        return self.layer(left) - right


def test_a_vector_with_a_value_for_each_sample_has_a_free_batch(path):
    model = Difference()
    model.forward = lambda left, right: torch.cat([model.layer(left), right[:, None]], 1)
    se.export_onnx(model, (torch.randn(1, 4), torch.randn(1)), path)
    inputs = {"left": torch.randn(5, 4), "right": torch.randn(5)}
    close(served(path, "onnxruntime")(**inputs), output(model, inputs))


def test_keywords_are_proved_in_any_order(path):
    model, left, right = Difference(), torch.randn(3, 4), torch.randn(3, 4)
    se.export_onnx(model, {"left": left, "right": right}, path)
    assert_proved(model, {"right": right, "left": left}, path)


SHAPES_OF_CODE = {
    "twice on one input": lambda m, x: (m.a(x) + m.b(x), m.b(x)),
    "learned queries": lambda m, x: m.a(m.queries.weight) @ m.b(x).mT,
    "hard activations": lambda m, x: F.hardsigmoid(m.b(F.hardswish(m.a(x)))),
}


@pytest.mark.parametrize("name", SHAPES_OF_CODE)
def test_a_retargeted_model_is_proved(name, path):
    parts = {"a": nn.Linear(64, 64), "b": nn.Linear(64, 64), "queries": nn.Embedding(5, 64)}
    model, data = Net(SHAPES_OF_CODE[name], **parts), list(torch.rand(4, 16, 64) - 0.5)
    options = {"runtime": "onnxruntime", "timed": False, "progress": False}
    placed = se.retarget(model, rounded(model, 7), data, **options)
    se.export_onnx(placed, data[0], path, runtime="onnxruntime")
    assert sqnr(served(path, "onnxruntime"), model, data) > 25
    assert_proved(placed, data[1], path)


def test_a_file_with_its_weights_beside_it_is_proved(path):
    model = nn.Sequential(nn.Conv2d(3, 64, 3)).eval()
    torch.onnx.export(model, (x := images(),), path, external_data=True, verbose=False)
    assert len(list(path.parent.iterdir())) == 2
    assert_proved(model, x, path)


def test_integer_outputs_are_proved_exactly_but_for_ties(path):
    def classes(first):
        return Net(lambda m, x: m.a(x).argmax(1) + first, a=layer)

    layer, x = nn.Conv2d(3, 4, 1), images()
    se.export_onnx(classes(5000), x, path)
    assert_proved(classes(5000), x, path)
    assert not se.verify_onnx(classes(5001), x, path)


class WrittenOutNorm(nn.Module):
    """As in DETR's backbone, where the shift is computed from the gain."""

    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "mean", "variance"):
            self.register_buffer(name, 0.5 + torch.rand(channels))

    def forward(self, x):
        parts = self.weight, self.bias, self.mean, self.variance
        weight, bias, mean, variance = (part.view(-1, 1, 1) for part in parts)
        gain = weight * variance.rsqrt()
        shift = bias - mean * gain
        return x * gain + shift


def test_a_written_out_batch_norm_takes_a_shift_and_keeps_its_gain():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), WrittenOutNorm(8), nn.ReLU()).eval()
    quantized, data = rounded(model, 3), [2 + images(8) for _ in range(5)]
    result = calibrated(model, quantized, data[:4], steps=["bias"])
    assert torch.equal(result[1].weight, model[1].weight)
    assert sqnr(result, model, data[4:]) > sqnr(quantized, model, data[4:]) + 3


def test_tensorrt_files_dequantize_a_table_before_they_look_it_up(path):
    model = nn.Sequential(nn.Embedding(50, 32), Rounder(0.03), nn.Linear(32, 8))
    nn.utils.parametrize.register_parametrization(model[0], "weight", Rounder(0.04))
    se.export_onnx(rounded(model, 8), torch.randint(50, (2, 6)), path, runtime="tensorrt")
    graph = onnx.load(path).graph
    stored = {x.name for x in graph.initializer if onnx.numpy_helper.to_array(x).dtype == np.int8}
    readers = {node.op_type for node in graph.node if stored & set(node.input[:1])}
    assert readers == {"DequantizeLinear"}


def test_export_under_torchs_newer_precision_switches(path):
    code = f"""
import torch, subgraph_extract as se
backends = torch.backends
for switch in (backends, backends.cudnn, backends.cudnn.conv):
    switch.fp32_precision = "ieee"
    se.export_onnx(torch.nn.Conv2d(3, 4, 3).eval(), torch.randn(2, 3, 8, 8), {str(path)!r})
    assert switch.fp32_precision == "ieee"
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
