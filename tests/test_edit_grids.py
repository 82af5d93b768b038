"""Quantizers are listed once, and take new grids; trained regions go back."""

import copy

import nncf.torch
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import subgraph_extract as se

from .helpers import LAYERS, Net, Small, close, images, nncf_quantized, pt2e, unchanged
from .test_calibrate import Coarse
from .test_quantizers import fx_qat
from .test_write_back import SOURCES


@pytest.mark.parametrize("source", [name for name in SOURCES if name != "compressed"])
def test_scales_and_zero_points(source):
    model = SOURCES[source](x := images())
    quantizers = se.trace(model, x).quantizers
    assert {q.role for q in quantizers.values()} == {"weight", "activation"}
    edits = {name: q.grid.replace(scale=q.grid.scale * 1.5) for name, q in quantizers.items()}
    name = next(name for name, q in quantizers.items() if q.role == "activation")
    if edits[name].zero_point:
        edits[name] = edits[name].replace(zero_point=edits[name].zero_point + 3)
    se.write_back(model, edits)
    for key, quantizer in se.trace(model, x).quantizers.items():
        close(quantizer.grid.scale, edits[key].scale, 1e-3)
        assert torch.equal(quantizer.grid.zero_point, edits[key].zero_point)
    first = quantizers[name].layers[0]
    close(next(se.capture(model, [x]))[first][0], edits[name].snap(x))


def test_nncf_saves_new_bits_by_its_own_means():
    model = nncf_quantized(Small(), [x := images()])
    quantizers = se.trace(model, x).quantizers
    se.write_back(model, {name: q.grid.replace(bits=3) for name, q in quantizers.items()})
    loaded = nncf.torch.load_from_config(Small(), nncf.torch.get_config(model))
    loaded.load_state_dict(model.state_dict())
    assert torch.equal(loaded(x), model(x))
    for name, quantizer in se.trace(loaded, x).quantizers.items():
        old, new = quantizers[name].grid, quantizer.grid
        close(new.scale * (new.qmax - new.zero_point), old.scale * (old.qmax - old.zero_point), 0.2)
        assert new.bits == 3


def test_pt2e_saves_new_bits_by_its_own_means(tmp_path):
    model = pt2e(Small(), x := images())
    grid = se.trace(model).quantizers["conv.weight"].grid.replace(bits=4)
    se.write_back(model, {"conv.weight": grid})
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    loaded = se.trace(torch.export.load(tmp_path / "model.pt2")).layers[0].grid
    assert loaded.bits == 4 and loaded.integers().abs().max() == 7


def test_what_cannot_be_stored_is_refused_and_nothing_changes():
    x = images()
    observing, frozen = fx_qat(x).eval(), fx_qat(x).apply(ao.disable_observer).eval()
    symmetric = nncf_quantized(Small(), [x])
    trials = [
        (observing, "0.weight", {"scale": 0.1}, "observer"),
        (frozen, "0.weight", {"bits": 4}, "number of bits"),
        (symmetric, "fc.weight", {"zero_point": 2}, "zero point"),
    ]
    for model, name, change, message in trials:
        quantizers = se.trace(model, x).quantizers
        edits = {name: quantizers[name].grid.replace(**change)}
        with unchanged(model), pytest.raises(se.ExtractionError, match=message):
            se.write_back(model, edits)
    for change in ({"scale": 0}, {"scale": torch.ones(3)}, {"zero_point": 0.5}, {"bits": 1}):
        with pytest.raises(se.ExtractionError):
            quantizers[name].grid.replace(**change)


def test_a_quantizer_in_several_places_is_one():
    shared = ao.FakeQuantize()
    shared(x := images())
    parts = {
        "a": nn.Conv2d(3, 3, 1),
        "b": nn.Conv2d(3, 3, 1),
        "q": shared.apply(ao.disable_observer),
    }
    model = Net(lambda m, x: m.b(m.q(m.a(m.q(x)))), **parts)
    ((name, quantizer),) = se.trace(model, x).quantizers.items()
    assert quantizer.layers == ["a", "b"]
    se.write_back(model, {name: quantizer.grid.replace(scale=0.25)})
    assert shared.scale == 0.25
    shared.enable_observer()
    assert all("observer" in q.note for q in se.trace(model, x).quantizers.values())


@pytest.mark.parametrize("mode", ["frozen", "folded"])
def test_a_requantized_block_goes_back(mode):
    model = Small()
    model.bn.weight.data[::2] *= -1
    model = nncf_quantized(model, [x := images()], 4)
    blocks = se.extract_layers(model, x, batchnorm=mode)
    for block in blocks.values():
        block.requantize(grid := block.grid.replace(scale=block.grid.scale * 1.3))
        close(block.grid.scale, grid.scale)
    se.write_back(model, blocks)
    assert list(blocks) == LAYERS and se.verify(model, x, batchnorm=mode, blocks=blocks)


def test_a_trained_region_goes_back_with_its_scales():
    model = nncf_quantized(Small(), [x := images()], 4)
    region = se.extract_model(model, ["res"], ["res"], example_inputs=x).requires_grad_()
    entering, before = next(se.capture(model, [x], ["res"]))["res"]
    region(entering).square().sum().backward()
    torch.optim.Adam(region.parameters(), 1e-2).step()
    scale = se.trace(model, x).quantizers["res.conv1.weight"].grid.scale
    with unchanged(model), pytest.raises(se.ExtractionError, match="not that of"):
        se.write_back(model, {"up": region})
    se.write_back(model, {"res": region})
    entering, after = next(se.capture(model, [x], ["res"]))["res"]
    close(after, region(entering))
    assert not torch.allclose(after, before)
    assert not torch.equal(se.trace(model, x).quantizers["res.conv1.weight"].grid.scale, scale)


class Fine(nn.Module):
    def forward(self, bias):
        return torch.fake_quantize_per_tensor_affine(bias, 2**-10, 0, -(2**31), 2**31 - 1)


def test_a_quantized_bias_is_corrected_on_its_grid():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3)), images(16) + 2
    quantized = copy.deepcopy(model)
    nn.utils.parametrize.register_parametrization(quantized[0], "bias", Fine())
    nn.utils.parametrize.register_parametrization(quantized[0], "weight", Coarse())
    assert se.trace(quantized, x).quantizers["0.bias"].grid.bits == 32
    better = se.calibrate(model, quantized, [x], steps=["bias"], validation_data=[x])
    assert (better(x) - model(x)).mean((0, 2, 3)).abs().max() < 2**-9
