"""Grouped, packed and subclassed weights, from the real toolkits: seen, extracted and stored."""

import pickle

import nncf
import pytest
import torch
from torch import nn
from torchao import quantization as ao
from torchao.quantization import qat
from torchao.utils import TorchAOBaseTensor

import subgraph_extract as se
from subgraph_extract.frontends.rewrites import REWRITES
from subgraph_extract.support.timing import peak_bytes

from .helpers import by_torchao, close, compressed, mlp, sqnr, tokens, unchanged, whole


def int4(mode, form="DQ", **options):
    advanced = nncf.AdvancedCompressionParameters(lora_adapter_rank=4)
    options.update(compression_format=nncf.CompressionFormat[form], advanced_parameters=advanced)
    return lambda model, data: compressed(model, data, mode, all_layers=True, **options)


def torchao(config):
    return lambda model, data: by_torchao(model, config)


def prepared(**configs):
    return torchao(qat.QATConfig(**configs, step="prepare"))


# Name: recipe, bits, group size.
RECIPES = {
    "nncf int8": (lambda model, data: compressed(model, data, "INT8_ASYM"), 8, None),
    "nncf packed": (int4("INT4_SYM", group_size=-1), 4, None),
    "nncf symmetric groups": (int4("INT4_SYM", group_size=32), 4, 32),
    "nncf groups": (int4("INT4_ASYM", group_size=16), 4, 16),
    "nncf fq": (int4("INT4_ASYM", "FQ", group_size=-1), 4, None),
    "nncf lora": (int4("INT4_ASYM", "FQ_LORA", group_size=16), 4, 16),
    "nncf symmetric lora": (int4("INT4_SYM", "FQ_LORA", group_size=16), 4, 16),
    "nncf nls": (int4("INT4_SYM", "FQ_LORA_NLS", group_size=16), 4, 16),
    "torchao int8": (torchao(ao.Int8WeightOnlyConfig(version=2)), 8, None),
    "torchao int4": (torchao(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))), 4, 32),
    "torchao dynamic": (torchao(ao.Int8DynamicActivationInt8WeightConfig(version=2)), 8, None),
    "torchao dynamic int4": (torchao(ao.Int8DynamicActivationIntxWeightConfig(torch.int4)), 4, 32),
    "torchao qat": (
        prepared(weight_config=qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)),
        4,
        32,
    ),
}
every_recipe = pytest.mark.parametrize("name", RECIPES)


def quantized_by(name, dtype=torch.float32):
    model, data = mlp().to(dtype), [tokens().to(dtype) for _ in range(4)]
    return model, RECIPES[name][0](model, data), data


@every_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grids_blocks_and_regions(name, dtype):
    _, quantized, data = quantized_by(name, dtype)
    graph = se.trace(quantized, data[0])
    weights = [q for q in graph.quantizers.values() if q.role == "weight"]
    assert [q.name for q in weights] == ["layers.0.weight", "layers.2.weight"] and str(graph)
    assert {(q.grid.bits, q.grid.group_size) for q in weights} == {RECIPES[name][1:]}
    for block in se.extract_layers(graph).values():
        scale, zero = block.grid.broadcast(block.weight)
        close(
            (block.grid.integers() - zero) * scale,
            block.weight,
            2e-3 if dtype.itemsize > 2 else 1e-2,
        )
        assert b"torchao" not in pickle.dumps(block) and type(block.weight.data) is torch.Tensor
    assert se.verify(quantized, data[1])
    region = pickle.loads(pickle.dumps(whole(graph, None)))
    close(region(data[1]), quantized(data[1]), 1e-4 if dtype.itemsize > 2 else 4e-2)


@every_recipe
def test_calibration_stores_new_integers_as_they_were_stored(name):
    model, quantized, data = quantized_by(name)
    better, unseen = se.calibrate(model, quantized, data, progress=False), [tokens()]
    assert sqnr(better, model, unseen) > sqnr(quantized, model, unseen) + 0.5
    facts = [
        {k: (type(x), x.dtype, x.shape) for k, x in m.state_dict().items()}
        for m in (quantized, better)
    ]
    assert facts[0] == facts[1] and better.calibration_report["layers.0"]["changed"] > 0


@pytest.mark.parametrize("name", [name for name in RECIPES if "qat" not in name])
def test_new_scales_are_stored(name):
    _, quantized, (x, *_) = quantized_by(name)
    block = se.extract_layers(quantized, x)["layers.2"]
    block.requantize(grid := block.grid.replace(scale=block.grid.scale * 1.5))
    first = se.trace(quantized, x).quantizers["layers.0.weight"].grid
    edits = {"layers.2": block, "layers.0.weight": first.replace(scale=first.scale * 1.25)}
    before = quantized(x)
    se.write_back(quantized, edits)
    assert se.verify(quantized, x, blocks={"layers.2": block})
    found = se.trace(quantized, x).quantizers
    close(found["layers.2.weight"].grid.scale, grid.scale, 1e-3)
    close(found["layers.0.weight"].grid.scale, first.scale * 1.25, 1e-3)
    close(quantized(x), before, 0.5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("torchao qat", {"scale": 0.01}, "computes it"),
        ("torchao qat", {"bits": 3}, "number of bits"),
        ("nncf groups", {"bits": 3}, "bits"),
    ],
)
def test_a_grid_that_has_no_place_is_refused(name, change, message):
    _, quantized, (x, *_) = quantized_by(name)
    grid = se.trace(quantized, x).quantizers["layers.0.weight"].grid
    with unchanged(quantized), pytest.raises(se.ExtractionError, match=message):
        se.write_back(quantized, {"layers.0.weight": grid.replace(**change)})


def test_the_check_can_fail_in_bfloat16():
    _, quantized, (x, *_) = quantized_by("nncf int8", torch.bfloat16)
    block = se.extract_layers(quantized, x)["layers.0"]
    block.weight.mul_(0.77)
    assert block.grid is None
    with pytest.raises(se.ExtractionError, match="off its quantizer's grid"):
        se.write_back(quantized, [block])


def test_groups_survive_folding():
    model, x = mlp(), tokens()
    model.layers[1] = nn.BatchNorm1d(64).eval()
    model.layers[1].weight.data.normal_()
    quantized = RECIPES["nncf groups"][0](model, [x])
    block = se.extract_layers(quantized, x, batchnorm="folded")["layers.0"]
    scale, zero = block.grid.broadcast(block.weight)
    close((block.grid.integers() - zero) * scale, block.weight, 1e-3)
    assert block.grid.scale.shape == (64, 4) and (block.grid.scale > 0).all()


def test_other_formats_extract_without_a_grid_or_are_skipped():
    model, x = mlp(), tokens()
    quantized = by_torchao(model, ao.Float8WeightOnlyConfig())
    assert se.verify(quantized, x)
    assert "Float8Tensor" in se.trace(quantized, x).quantizers["layers.0.weight"].note
    odd = by_torchao(model, ao.Int8DynamicActivationInt8WeightConfig(version=2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(REWRITES, "linear", lambda *_: None)
        assert "Int8Tensor" in se.trace(odd, x).skipped["layers.0"]


class Packed(TorchAOBaseTensor):
    """As torchao's for tensor cores: only a product shows its values."""

    tensor_data_names, tensor_attribute_names = ["mirrored"], []

    def __new__(cls, mirrored):
        return torch.Tensor._make_wrapper_subclass(cls, mirrored.shape)

    def __init__(self, mirrored):
        self.mirrored = mirrored


@Packed.implements_torch_function(nn.functional.linear)
def packed_product(linear, types, args, kwargs):
    return linear(args[0], args[1].mirrored.flip(0), *args[2:])


def test_a_format_that_only_its_kernel_reads_is_extracted():
    model, (x, other) = nn.Linear(16, 4), torch.randn(2, 8, 16)
    model.weight = nn.Parameter(Packed(torch.randn(4, 16)), requires_grad=False)
    close(whole(model, x)(other), model(other))


def test_a_graph_holds_packed_weights_as_they_are_stored():
    data = [tokens(2, 256)]
    model = compressed(mlp(*[256] * 17), data, "INT4_ASYM", all_layers=True, group_size=64)
    assert (
        peak_bytes(lambda: se.trace(model, data[0]), torch.device("cpu")) < 16 * 256 * 256 * 4 / 2
    )
    close(whole(se.trace(model, data[0]), None)(data[0]), model(data[0]), 0)
