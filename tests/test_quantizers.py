"""Weights and grids through each real toolkit."""

import copy

import nncf
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization import quantize_fx

import subgraph_extract as se

from .helpers import LAYERS, Net, Small, images, nncf_graph, nncf_quantized, pt2e, unchanged


def check(model, x, bits, names=None, example=True, dequantized=torch.float32):
    """Every mode verifies, and each grid has these bits and gives back its block's weight."""
    with unchanged(model):
        for mode in ("frozen", "folded", "omitted"):
            report = se.verify(model, x, batchnorm=mode)
            assert report.ok and len(report), report
        blocks = se.extract_layers(model, x if example else None)
        assert se.verify(model, x, blocks=blocks).ok
    assert names is None or list(blocks) == names
    grids = {name: block.layer.grid for name, block in blocks.items() if block.layer.grid}
    assert {grid.bits for grid in grids.values()} == bits
    for name, grid in grids.items():
        scale, zero = grid.broadcast(blocks[name].weight)
        weight = ((grid.integers() - zero) * scale).to(dequantized).float()
        torch.testing.assert_close(weight, blocks[name].weight.data)
    return blocks


@pytest.mark.parametrize("bits", [8, 4])
def test_nncf_quantize(bits):
    x = images()
    model = nncf_quantized(Small(groups=2), [x], bits, overflow_fix=nncf.OverflowFix.DISABLE)
    blocks = check(model, x, {bits}, LAYERS)
    assert [block.layer.grid.axis for block in blocks.values()] == [0, 0, 0, 1, 0]
    assert all(block.layer.input_grid for block in blocks.values())
    walked = se.extract_layers(se.trace(model, nncf_graph=nncf_graph(model, x)))
    assert list(walked) == LAYERS
    assert se.verify(model, x, blocks=walked).ok


def test_nncf_fx_back_end():
    x = images()
    exported = torch.export.export(Small(), (x,)).module()
    model = nncf.quantize(exported, nncf.Dataset([x]), subset_size=1)
    check(model, x, {8}, LAYERS, example=False)


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"mode": nncf.CompressWeightsMode.INT8_ASYM}, {8}),
        ({"mode": nncf.CompressWeightsMode.INT8_SYM}, {8}),
        ({"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 4, "all_layers": True}, {4, 8}),
        ({"mode": nncf.CompressWeightsMode.INT4_SYM, "group_size": -1, "all_layers": True}, {4, 8}),
    ],
)
def test_nncf_compress_weights(options, bits):
    x = images()
    model = Small()
    model.fc = nn.Linear(8, 6)  # NNCF packs 4-bit integers in pairs.
    model = nncf.compress_weights(model, dataset=nncf.Dataset([x]), **options)
    check(model, x, bits, LAYERS, dequantized=torch.float16)  # The type of its scales.
    assert se.verify(se.trace(model, nncf_graph=nncf_graph(model, x)), x).ok


def test_nncf_strip():
    x = images()
    model = nncf_quantized(Small(), [x], overflow_fix=nncf.OverflowFix.DISABLE)
    stripped = nncf.strip(model, example_input=x)
    check(stripped, x, {8}, LAYERS)


def test_nncf_prune():
    x = images()
    mode = nncf.PruneMode.UNSTRUCTURED_MAGNITUDE_LOCAL
    model = nncf.prune(Small(), mode=mode, ratio=0.5, examples_inputs=x)
    blocks = check(model, x, set(), LAYERS)
    assert 0.45 < (blocks["res.conv1"].weight == 0).float().mean() < 0.55


@pytest.mark.parametrize("qat", [False, True])
@pytest.mark.parametrize("convert", [False, True])
def test_pt2e(qat, convert):
    x = images()
    model = pt2e(Small(), x, qat, convert)
    blocks = check(model, x, {8} if qat or convert else set(), LAYERS, example=False)
    if qat and not convert:
        assert blocks["conv"].layer.has_batchnorm


def conv_bn_relu():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1))


def eager_qat(x):
    model = nn.Sequential(ao.QuantStub(), conv_bn_relu(), ao.DeQuantStub())
    model.qconfig = ao.get_default_qat_qconfig("fbgemm")
    model = ao.prepare_qat(ao.fuse_modules_qat(model, [["1.0", "1.1", "1.2"]]))
    model(x)
    return model


def fx_qat(x):
    model = quantize_fx.prepare_qat_fx(conv_bn_relu(), ao.get_default_qat_qconfig_mapping(), (x,))
    model(x)
    return model


def test_ao_eager_qat_in_training_mode():
    x = images()
    blocks = check(eager_qat(x), 3 * x, {8}, ["1.0", "1.3"])
    assert blocks["1.0"].layer.has_batchnorm


@pytest.mark.parametrize("example", [True, False])
def test_ao_fx_qat(example):
    x = images()
    assert check(fx_qat(x), x, {8}, ["0", "3"], example)["0"].layer.has_batchnorm


@pytest.mark.parametrize("example", [True, False])
def test_ao_reference_model(example):
    x = images()
    check(quantize_fx.convert_to_reference_fx(fx_qat(x).eval()), x, {8}, None, example)


def test_real_int8_kernels_are_skipped_with_a_reason():
    x = images()
    graphs = [
        se.trace(ao.convert(eager_qat(x).eval()), x),
        se.trace(quantize_fx.convert_fx(fx_qat(x).eval())),
        se.trace(ao.quantize_dynamic(nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 2))), x),
    ]
    for graph in graphs:
        assert not graph.layers and len(graph.skipped) == 2
        assert all("int8" in reason for reason in graph.skipped.values())


def test_recurrent_layers_are_skipped_with_a_reason():
    graph = se.trace(nn.Sequential(nn.LSTM(8, 2)), torch.randn(2, 3, 8))
    assert not graph.layers and "fused" in graph.skipped["0"]


def test_lora_is_one_layer():
    def forward(m, x):
        return nn.functional.linear(x, m.fc.weight + m.b(m.a.weight.T).T, m.fc.bias)

    model = Net(forward, fc=nn.Linear(8, 8), a=nn.Linear(8, 2), b=nn.Linear(2, 8))
    check(model, images(), set(), ["fc"])


def test_an_observer_that_never_ran_does_not_zero_the_weight():
    model = nn.Sequential(nn.Conv2d(3, 4, 3))
    model.qconfig = ao.get_default_qat_qconfig("fbgemm")
    model, x = ao.prepare_qat(model), images()
    twin = copy.deepcopy(model)[0]
    assert torch.equal(check(model, x, {8})["0"].weight, twin.weight_fake_quant(twin.weight))


def test_an_observing_quantizer_that_is_called_twice_has_its_grid():
    shared = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
    model = Net(lambda m, x: m.shared(m.conv(m.shared(x))), conv=nn.Conv2d(3, 3, 1), shared=shared)
    model(x := images())
    assert [q.grid for q in se.trace(model, x).quantizers.values()] == [None, None]
    shared.disable_observer()
    (quantizer,) = se.trace(model, x).quantizers.values()
    assert torch.allclose(quantizer.grid.scale, shared.scale[0])
