"""Nothing stays behind when a model, a block or a file changes device."""

import pytest
import torch
from torch import nn

import subgraph_extract as se
from examples.reconstruct_block import reconstruct
from subgraph_extract.cli.models import load_program
from subgraph_extract.cli.outputs import write_program
from subgraph_extract.support.devices import widest_float

from .helpers import Net, Small, close, images, mlp, nncf_quantized, rounded, served, sqnr, whole
from .test_onnx import run


@pytest.fixture
def models(device):
    model, x = Small(), images(8)
    quantized = nncf_quantized(model, [x], 4)
    return model.to(device), quantized.to(device), x


def test_grids_follow_their_block(models, device):
    _, quantized, x = models
    block = se.extract_layers(quantized, x)["up"]
    for place in (device, torch.device("cpu")):
        layer = block.to(place).layer
        tensors = layer.grid.scale, layer.grid.integers(), layer.input_grid.zero_point
        assert {tensor.device for tensor in tensors} == {place}


def test_a_quantized_block_exports(models, tmp_path):
    _, quantized, x = models
    block = se.extract_layers(quantized, x, batchnorm="folded")["conv"]
    se.export_onnx(block, x, tmp_path / "block.onnx")
    close(run(tmp_path / "block.onnx", x), block.cpu()(x))


def centred():
    mean = lambda x: torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1).type_as(x)  # noqa: E731
    return Net(
        lambda m, x: m.conv(x - mean(x)) + torch.ones(8, device=x.device), conv=nn.Conv2d(3, 2, 1)
    )


def test_a_region_follows_its_input(device):
    model, x = centred(), images()
    close(whole(model, x).to(device)(x.to(device)).cpu(), model(x))


def test_a_pt2_file_is_saved_for_the_cpu_and_moves(device, tmp_path):
    model, x, path = centred(), images(), tmp_path / "region.pt2"
    expected = model(x)
    write_program(whole(model.to(device), x), x, path)
    close(torch.export.load(path).module()(x), expected)
    close(load_program(path, device)(x.to(device)).cpu(), expected)


def test_a_stored_graph_makes_its_tensors_on_its_device(device, path):
    model = Net(lambda m, x: m.a(x + torch.arange(8, device=x.device)), a=nn.Linear(8, 4))
    data = [torch.randn(8, 8, device=device) for _ in range(4)]
    quantized, options = rounded(model, 7).to(device), {"runtime": "onnxruntime", "progress": False}
    result = se.recover(model.to(device), quantized, data, output_sqnr=20, **options)
    se.save(result, checkpoint := path.with_suffix(".safetensors"))
    close(se.load(model, checkpoint)(data[0]).cpu(), model(data[0]).cpu(), 0.1)
    se.export_onnx(result, data[0], path)
    assert se.verify_onnx(result, data[1], path)


def test_a_device_without_float64(models, monkeypatch):
    model, quantized, x = models
    monkeypatch.setenv("NO_FLOAT64", "1")
    widest_float.cache_clear()
    try:
        assert se.verify(quantized, x, batchnorm="folded").ok
        assert se.compare(model, quantized, [x]).summary["output_sqnr"] > 10
        better = se.calibrate(model, quantized, [x], validation_data=[x], progress=False)
        assert better.calibration_report["conv"]["changed"] > 0
    finally:
        widest_float.cache_clear()


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_model_ships_from_its_device(is_quantized, device, path):
    model, data = Small().to(device), [images(16) for _ in range(12)]
    twin = se.quantize(model, data, runtime="onnxruntime") if is_quantized else None
    report = se.ship(model, data, path, quantized=twin, output_sqnr=20, runtime="onnxruntime")
    assert report.ok and len(report.summary["candidates"]) > 1
    assert sqnr(served(path, "onnxruntime"), model.cpu(), [images(64)]) > 20


def test_weights_in_groups_are_calibrated_on_their_device(device):
    model, data = mlp(256, 256, 8).to(device), [torch.randn(32, 256) for _ in range(4)]
    quantized = se.quantize(model, data, runtime="onnxruntime", weight_bits=4)
    assert sqnr(quantized, model, [x.to(device) for x in data]) > 15


def test_stages_train_on_the_models_device(device):
    model, data = Small().to(device), [images(8).to(device) for _ in range(4)]
    better = reconstruct(model, quantized := rounded(model, 3), data, steps=30)
    assert sqnr(better, model, data) > sqnr(quantized, model, data)
