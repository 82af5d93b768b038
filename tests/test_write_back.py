import copy

import nncf
import pytest
import torch
from torch import nn
from torch.ao import quantization as ao

import subgraph_extract as se
from subgraph_extract.ir import fake_quant

from .cases import CASES
from .helpers import Net, Small, images, mlp, nncf_graph, nncf_quantized, pt2e, unchanged
from .test_quantizers import eager_qat, fx_qat

CANNOT_SCALE = {"weight_standardised", "fake_quant_live_observer", "fake_quant_ste"}
SHARED = {"conv_called_twice", "conv_reused_without_bn"}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("mode", ["frozen", "folded", "omitted"])
def test_every_case_takes_an_edit_or_refuses_it(case, mode):
    model, x = case.make()
    blocks = se.extract_layers(model, x, batchnorm=mode)
    with unchanged(model):
        se.write_back(model, blocks, example_inputs=x)
    name, block = next(iter(blocks.items()))
    block.weight.mul_(1 + torch.rand_like(block.weight))
    if block.bias is not None and mode != "omitted":
        block.bias.add_(0.5)
    if case.name in CANNOT_SCALE | SHARED:
        with unchanged(model), pytest.raises(se.ExtractionError, match=repr(name)):
            se.write_back(model, {name: block})
        return
    se.write_back(model, {name: block}, example_inputs=x if case.name == "control_flow" else None)
    fresh = case.make()[0]
    fresh.load_state_dict(model.state_dict())
    assert se.verify(fresh, x, batchnorm=mode, blocks={name: block}).ok


def frozen(model):
    return model.apply(ao.disable_observer).eval()


SOURCES = {
    "nncf": lambda x: nncf_quantized(Small(2), [x], 4),
    "stripped": lambda x: nncf.strip(nncf_quantized(Small(2), [x]), example_input=x),
    "compressed": lambda x: nncf.compress_weights(Small(), dataset=nncf.Dataset([x])),
    "nncf_fx": lambda x: nncf.quantize(
        torch.export.export(Small(), (x,)).module(), nncf.Dataset([x])
    ),
    "pt2e": lambda x: pt2e(Small(), x),
    "pt2e_program": lambda x: torch.export.export(pt2e(Small(), x), (x,)),
    "eager_qat": lambda x: frozen(eager_qat(x)),
    "fx_qat": lambda x: frozen(fx_qat(x)),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("mode", ["frozen", "folded"])
def test_through_quantizers(source, mode):
    model = SOURCES[source](x := images())
    blocks = se.extract_layers(model, x, batchnorm=mode)
    for block in blocks.values():
        block.weight.copy_(block.weight.flip(-1) if block.weight.dim() > 2 else block.weight)
        if block.bias is not None:
            block.bias.add_(0.25)
    assert not se.verify(model, x, batchnorm=mode, blocks=blocks).ok
    se.write_back(model, blocks)
    assert se.verify(model, x, batchnorm=mode, blocks=blocks).ok


def test_it_is_all_or_none_and_says_how_to_get_on_the_grid():
    model = nncf_quantized(Small(), [x := images()])
    blocks = se.extract_layers(se.trace(model, nncf_graph=nncf_graph(model, x)))
    blocks["conv"].bias.add_(1)
    block = blocks["fc"]
    block.weight.mul_(0.77)
    with unchanged(model), pytest.raises(se.ExtractionError, match=r"'fc' is off .*snap"):
        se.write_back(model, blocks)
    block.weight.copy_(block.layer.grid.snap(block.weight))
    se.write_back(model, blocks.values())
    assert se.verify(model, x, blocks=blocks).ok


def test_a_write_that_does_not_take_is_rolled_back():
    model = Net(
        lambda m, x: nn.functional.linear(x, m.w * m.w.sum().item()),
        w=nn.Parameter(torch.rand(2, 8)),
    )
    (block,) = se.extract_layers(model, images()).values()
    block.weight.mul_(2)
    with unchanged(model), pytest.raises(se.ExtractionError, match="nothing was kept"):
        se.write_back(model, [block])


def test_tied_weights_take_the_same_edit_only():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    blocks = se.extract_layers(model, x := images())
    blocks["0"].weight.add_(1)
    with pytest.raises(se.ExtractionError, match=r"shares '0\.weight'"):
        se.write_back(model, blocks)
    blocks["1"].weight.add_(1)
    se.write_back(model, blocks)
    assert model[1].weight is model[0].weight and se.verify(model, x, blocks=blocks).ok


def test_a_missing_bias_is_refused():
    model = nn.Sequential(nn.Linear(8, 2, bias=False))
    blocks = se.extract_layers(model, images())
    blocks["0"].bias = nn.Parameter(torch.ones(2))
    with pytest.raises(se.ExtractionError, match="'0' has no bias"):
        se.write_back(model, blocks)


@pytest.mark.parametrize("unlift", [True, False])
def test_the_model_that_was_exported_stays(unlift):
    model, x = Small(), images()
    program = torch.export.export(model, (x,))
    target = program.module() if unlift else program
    blocks = copy.deepcopy(se.extract_layers(target))
    blocks["up"].weight.mul_(2)
    with unchanged(model):
        se.write_back(target, blocks)
    assert se.verify(target, x, blocks=blocks).ok


def test_a_block_goes_back_under_the_nodes_name_that_extracted_it():
    model, x, name = (
        nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh()),
        torch.randn(2, 3, 4, 4),
        "0/conv2d/0",
    )
    block = se.extract_model(model, [name], [name], example_inputs=x)
    block.weight.data.mul_(2)
    se.write_back(model, {name: block})
    assert torch.equal(model(x), block(x).tanh())


def test_a_weight_on_a_tie_that_the_toolkits_kernel_rounds_otherwise(monkeypatch):
    """On CUDA, NNCF's kernel may fuse a product and a sum that our copy of it rounds apart."""
    quantized = nncf_quantized(mlp(4, 2), [x := torch.randn(8, 4)])
    grid = se.trace(quantized, x).quantizers["layers.0.weight"].grid
    quantized.layers[0].weight.data[:, 0] = grid.scale * 2.499
    monkeypatch.setattr(fake_quant, "nearest", lambda steps, _=False: (steps + 0.01).round())
    block = se.extract_layers(quantized, x)["layers.0"]
    block.weight[:, 1] = 0
    se.write_back(quantized, [block])
    assert se.verify(quantized, x, blocks={"layers.0": block}).ok
