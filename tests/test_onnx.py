"""Exported files, checked and run."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize

import subgraph_extract as se

from .cases import CASES
from .helpers import Net, Small, close, images, nncf_quantized, pt2e, randomised
from .test_accelerate import favour

INTEGERS = {
    8: {onnx.TensorProto.INT8, onnx.TensorProto.UINT8},
    4: {onnx.TensorProto.INT4, onnx.TensorProto.UINT4},
}


def run(path, *inputs):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def stored_weights(path):
    graph = onnx.load(path).graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    return [
        stored[n.input[0]]
        for n in graph.node
        if n.op_type == "DequantizeLinear" and n.input[0] in stored
    ]


class OnGrid(nn.Module):
    def __init__(self, limits, axis):
        super().__init__()
        self.limits, self.axis, self.zero = limits, axis, 3 if limits[0] == 0 else 0

    def forward(self, weight):
        step = 1 / (self.limits[1] - self.limits[0])
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(weight, step, self.zero, *self.limits)
        scale = step * torch.linspace(0.3, 1, weight.shape[self.axis])
        zero = torch.full_like(scale, self.zero, dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(weight, scale, zero, self.axis, *self.limits)


@pytest.mark.parametrize("mode", ["frozen", "folded"])
@pytest.mark.parametrize(
    ("layer", "limits", "axis"),
    [
        (lambda: nn.Conv2d(4, 4, 3, groups=2), (-128, 127), 0),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), (-8, 7), None),
        (lambda: nn.Conv2d(4, 4, 1, bias=False), (0, 15), 0),
        (lambda: nn.ConvTranspose2d(4, 4, 3, 2), (-8, 7), 1),
        (lambda: nn.ConvTranspose2d(4, 4, 3, 2), (-127, 127), 0),
        (lambda: nn.ConvTranspose2d(4, 4, 3, 2, groups=2), (0, 255), 1),
        (lambda: nn.ConvTranspose2d(4, 4, 3, 2, groups=4), (-8, 7), None),
    ],
)
def test_weights_are_stored_as_integers(layer, limits, axis, mode, path):
    model = randomised(nn.Sequential(layer(), nn.BatchNorm2d(4)))
    nn.utils.parametrize.register_parametrization(model[0], "weight", OnGrid(limits, axis))
    model[1].weight.data = torch.tensor([0.0, -1.3, 0.7, -0.2])
    x = torch.randn(3, 4, 6, 6)
    se.export_onnx(se.extract_layers(model, x, batchnorm=mode)["0"], x[:1], path)
    close(run(path, x), model(x))
    (weight,) = stored_weights(path)
    assert weight.data_type in INTEGERS[(limits[1] - limits[0]).bit_length()]


@pytest.mark.parametrize("shape", [(3, 64), (3, 5, 64)])
@pytest.mark.parametrize(("limits", "axis"), [((-8, 7), 0), ((-128, 127), 0), ((0, 255), None)])
def test_linear(shape, limits, axis, path):
    model, x = nn.Sequential(nn.Linear(64, 32, bias=axis is None)), torch.randn(shape)
    nn.utils.parametrize.register_parametrization(model[0], "weight", OnGrid(limits, axis))
    se.export_onnx(se.extract_layers(model, x)["0"], x[:2], path)
    close(run(path, x), model(x))
    assert len(stored_weights(path)) == 1


@pytest.mark.parametrize(
    "name",
    [
        "timm_conv_same",
        "pad_dynamic_same",
        "pad_same_even",
        "linear_3d",
        "conv3d",
        "unbatched",
        "bn_frozen",
    ],
)
def test_hard_cases(name, path):
    model, x = next(case for case in CASES if case.name == name).make()
    (name, (x, y)), *_ = next(se.capture(model, [x])).items()
    se.export_onnx(se.extract_layers(model, x)[name], x, path)
    close(run(path, x), y)


@pytest.mark.parametrize("toolkit", ["nncf8", "nncf4", "pt2e"])
def test_regions_have_q_dq_pairs(toolkit, path):
    x = images(3)
    model = (
        pt2e(Small(), x) if toolkit == "pt2e" else nncf_quantized(Small(2), [x], int(toolkit[-1]))
    )
    se.export_onnx(
        se.extract_model(model, [""], [""], example_inputs=x, batchnorm="folded"), x, path
    )
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert kinds.count("QuantizeLinear") >= 5 and "Round" not in kinds
    assert len(stored_weights(path)) >= 4
    close(run(path, x), model(x), 0.02)  # The runtime's integer kernels round biases too.
    assert len(run(path, x[:1])) == 1


def test_an_activation_grid_narrower_than_its_type_is_clipped(path):
    quantizer = FakeQuantize(quant_min=-8, quant_max=7, dtype=torch.qint8)
    quantizer(images())
    quantizer.disable_observer()
    model, x = Net(lambda m, x: m.q(x.flip(1)).sin(), q=quantizer), 5 * images()
    se.export_onnx(model, x, path)
    close(run(path, x), model(x))


def test_an_accelerated_block(path, monkeypatch):
    favour(monkeypatch, "channels_last")
    block = se.extract_layers(nncf_quantized(Small(), [x := images()]), x)["conv"]
    se.export_onnx(se.accelerate(block, x), x, path)
    close(run(path, x), block(x))


def test_openvino_runs_a_file(path):
    import openvino

    model = nncf_quantized(Small(2), [x := images()], bits=4)
    x, y = next(se.capture(model, [x], ["up"]))["up"]
    se.export_onnx(se.extract_layers(model, images(), batchnorm="folded")["up"], x, path)
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    close(torch.from_numpy(np.array(compiled(x.numpy())[0])), y)


@pytest.mark.parametrize(
    "middle", [lambda x: x if x.mean() > -9 else -x, lambda x: torch.linalg.eigvals(x).abs()]
)
def test_a_failed_export_keeps_the_old_file(middle, path):
    path.write_text("old")
    with pytest.raises(se.ExtractionError):
        se.export_onnx(Net(lambda m, x: middle(m.a(x)), a=nn.Conv2d(3, 3, 1)), images(), path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]
