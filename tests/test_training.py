"""PT2E's models in the middle of quantization-aware training, and layers with odd weights."""

import copy

import pytest
import torch
from torch import nn
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig
from torchao.quantization.pt2e import disable_observer
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import subgraph_extract as se

from .helpers import (
    Net,
    Residual,
    Small,
    by_torchao,
    calibrated,
    close,
    images,
    output,
    pt2e,
    rounded,
)


@pytest.fixture(scope="module")
def prepared():
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8))
    model, x = Net(lambda m, x: m.res(m.stem(x)), stem=stem, res=Residual(8)), images()
    return pt2e(model, x, qat=True, convert=False).apply(disable_observer), x


def test_regions_by_module_path_make_up_the_model_and_train(prepared):
    model, x = prepared
    first = se.extract_model(model, [""], ["stem"], example_inputs=x)
    second = se.extract_model(model, ["res"], ["res"], example_inputs=x).requires_grad_()
    close(second(first(x)), output(model, x), 0.05)
    second(first(x)).square().sum().backward()
    assert second.res.conv1.weight.grad.any() and second.res.bn2.weight.grad.any()


def test_folding_keeps_the_weight_quantizers(prepared):
    model, x = prepared
    folded = se.fold_batchnorm(model, x)
    assert [row["folded"] for row in folded.fold_report] == [True] * 3
    close(output(folded, x), output(model, x), 0.02)
    converted = convert_pt2e(folded)
    assert [layer.grid.bits for layer in se.trace(converted, x).layers] == [8] * 3
    close(output(converted, x), output(model, x), 0.02)


def test_a_converted_region_says_why_it_cannot_train(prepared):
    model, x = prepared
    region = se.extract_model(
        convert_pt2e(copy.deepcopy(model)), ["res"], ["res"], example_inputs=x
    )
    with pytest.raises(se.ExtractionError, match="prepared model"):
        region.requires_grad_()


@pytest.mark.parametrize(
    "quantize, steps, note",
    [
        (lambda model: by_torchao(model, Int8WeightOnlyConfig(version=2)), "rounding", ""),
        (lambda model: by_torchao(model, Float8WeightOnlyConfig()), "none", "not integers"),
        (rounded, "none", "shares 'words.weight'"),
    ],
)
def test_a_tied_head_is_calibrated_or_says_why_not(quantize, steps, note):
    parts = {"words": nn.Embedding(64, 32), "head": nn.Linear(32, 64, bias=False)}
    model = Net(lambda m, x: m.head(m.words(x).cumsum(1)), **parts)
    model.head.weight = model.words.weight
    model.words.weight.data += torch.randn(64, 1) * 3
    data = [torch.randint(64, (8, 16)) for _ in range(4)]
    result = calibrated(model, quantize(model), data, steps=["rounding"])
    row = result.calibration_report["head"]
    assert row["steps"] == steps and note in row["note"]
    assert torch.equal(result.words.weight, model.words.weight)


def test_a_layers_weight_and_bias_are_under_its_own_path():
    """Or a loop that trains `model.fc.parameters()` would leave the weight out."""
    model, data = Small(), [images(8)]
    quantized = se.quantize(model, data, runtime="onnxruntime", progress=False)
    for layer in ("conv", "res.conv1", "fc"):
        assert dict(quantized.get_submodule(layer).named_parameters()).keys() == {"weight", "bias"}
    quantized.fc.weight.data.zero_()
    close(quantized(data[0]), quantized.fc.bias.expand(8, -1))
