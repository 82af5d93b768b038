"""`retarget` gives files whose layers the runtime really runs in integers."""

import pytest
import timm
import torch
from torch import nn

import subgraph_extract as se
from benchmarks import recipes
from subgraph_extract.deploy import runtimes

from .helpers import (
    Net,
    Rounder,
    Small,
    by_extremes,
    close,
    images,
    llama,
    nncf_quantized,
    output,
    pt2e,
    rounded,
    sentences,
    served,
    sqnr,
)
from .test_placement import placed


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    data = [images(4, 32) for _ in range(4)]
    model = recipes.Detector(torch.cat(data))
    return model, recipes.int8_network(model, data), data


@pytest.mark.parametrize("runtime", runtimes.NAMES)
def test_a_detector_is_all_integers_but_for_its_boxes_and_scores(detector, runtime, path):
    model, quantized, data = detector
    result = placed(model, quantized, data, runtime)
    se.export_onnx(result, data[0], path, runtime=runtime)
    proof = se.verify_onnx(result, data[1], path, runtime=runtime)
    assert proof.ok and proof.summary["integer_layers"] == len(proof) == 19
    scores = [output(x, data[1])[:, 4:] for x in (result, model)]
    assert (scores[0] - scores[1]).abs().mean() < 0.02
    assert all(row["reason"] and row["label"] for row in result.retarget_report)


def test_channel_scales_move_into_the_weights(path):
    model = timm.create_model("mobilenetv2_035", num_classes=8).train()
    data = [images(4, 32) for _ in range(4)]
    for _ in range(30):
        output(model, torch.cat(data))
    quantized = recipes.int8_network(model.eval(), data)
    result = placed(model, quantized, data)
    assert any("moved" in row["reason"] for row in result.retarget_report)
    found = se.trace(result, data[0]).quantizers.values()
    assert all(q.grid.axis is None for q in found if q.role == "activation")
    assert sqnr(result, model, data) > sqnr(quantized, model, data) - 4


def test_text_with_padding_at_any_length():
    model, data = llama(1), [sentences(4) for _ in range(4)]
    for batch in data:
        batch["attention_mask"] = (torch.arange(6) < torch.tensor([[6], [5], [3], [6]])).long()
    result = placed(model, recipes.transformer(model, data), data)
    longer = sentences(2, 9) | {"attention_mask": torch.ones(2, 9).long()}
    assert result(**longer).logits.shape == (2, 9, 50) and sqnr(result, model, [longer]) > 15


def test_the_report_has_a_measured_speed():
    model, data = Small(), [images(4) for _ in range(4)]
    result = se.retarget(model, nncf_quantized(model, data), data, runtime="onnxruntime")
    summary = result.retarget_report.summary
    assert summary["speedup"] == pytest.approx(summary["float_ms"] / summary["ms"], rel=1e-12)
    assert ("slower" in summary["speed"]) == (summary["speedup"] < 1)


def test_bad_input():
    model, data = Small(), [images()]
    with pytest.raises(se.ExtractionError, match="onnxruntime"):
        placed(model, model, data, "onnx")
    with pytest.raises(se.ExtractionError, match="float model first"):
        placed(model, model, data)


@pytest.mark.parametrize("end", [nn.Identity, nn.ReLU])
def test_a_feature_map_that_is_an_output_is_not_rescaled(end):
    parts = {"a": nn.Sequential(nn.Conv2d(3, 8, 3), end()), "b": nn.Conv2d(8, 8, 3, groups=8)}
    model, data = Net(lambda m, x: (y := m.a(x), m.b(y)), **parts), [images(8) for _ in range(4)]
    model.a[0].weight.data *= torch.logspace(-1, 0, 8).view(-1, 1, 1, 1)
    assert sqnr(placed(model, nncf_quantized(model, data), data), model, data) > 25


@pytest.mark.parametrize(
    "peak, is_output, moves", [(6, False, True), (6, True, False), (12, False, False)]
)
def test_channel_scales_move_only_where_that_is_exact(peak, is_output, moves):
    def forward(m, x):
        y = m.a(x)
        if m.scales is not None:
            y = torch.fake_quantize_per_channel_affine(y, m.scales, m.zeros, 1, 0, 255)
        return (m.b(y), y) if is_output else m.b(y)

    parts = {"a": nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU6()), "b": nn.Conv2d(8, 8, 3, groups=8)}
    model, data = Net(forward, **parts), [images(8) for _ in range(4)]
    quantized, model.scales = rounded(model, 7), None
    quantized.register_buffer("scales", torch.linspace(2, peak, 8) / 255)
    quantized.register_buffer("zeros", torch.zeros(8).int())
    result = placed(model, quantized, data)
    assert any("moved" in row["reason"] for row in result.retarget_report) == moves
    assert sqnr(result, model, data) > 25


def test_narrowing_keeps_the_range_that_training_learnt():
    model, data = Small(), [images(8) for _ in range(4)]
    trained = by_extremes(model, data, 8)
    trained.res.conv1.parametrizations.weight.original.data[:, 0, 0, 0] = 0.5
    layers = [
        se.extract_layers(x, data[0])["res.conv1"] for x in (trained, placed(model, trained, data))
    ]
    assert layers[1].grid.qmax == 63
    close(layers[1].weight, layers[0].weight, 0.02)


def test_a_depthwise_layer_keeps_its_eight_bits():
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)).eval()
    result = placed(model, by_extremes(model, data := [images(32)], 8), data)
    assert [x.grid.qmax for x in se.extract_layers(result, data[0]).values()] == [63, 127]


def test_python_numbers_in_a_result_follow_the_input(tmp_path):
    model = Net(
        lambda m, x: {"n": x.shape[0], "y": m.a(x), "half": x.shape[2] / 2, "k": 7}, a=Small()
    )
    se.save(result := placed(model, rounded(model, 7), [images(8)] * 2), tmp_path / "m.pt")
    for each in (result, se.load(model, tmp_path / "m.pt")):
        assert each(images(3, 10)) | {"y": None} == {"n": 3, "y": None, "half": 5.0, "k": 7}


@pytest.mark.parametrize(
    "stop", [torch.no_grad()(lambda y: y.abs().amax()), lambda y: y.detach().max()]
)
def test_a_placed_model_has_its_sources_gradients(stop):
    model = Net(lambda m, x: (y := m.a(x)) / stop(y), a=nn.Conv2d(3, 4, 1))
    grid = se.trace(Rounder(2e-4, -32768, 32767), x := images(4)).quantizers.popitem()[1].grid
    result = se.place(model, x, {"a": grid})
    x.requires_grad_()
    close(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (result, model)), 0.01)


def test_ranges_that_were_parameters_can_be_trained():
    model, data = Small(), [images(8) for _ in range(4)]
    learnt = placed(model, nncf_quantized(model, data), data).requires_grad_()
    learnt(data[0]).square().sum().backward()
    scales = {k: x.grad for k, x in learnt.named_parameters() if k.endswith(".range")}
    assert len(scales) == len(se.trace(learnt, data[0]).quantizers)
    assert all(x is not None and x.any() for x in scales.values())
    fixed = placed(model, by_extremes(model, data), data)
    assert not any(name.endswith(".range") for name, _ in fixed.named_parameters())


def test_a_layer_whose_weight_is_borrowed_keeps_its_name():
    model = Net(lambda m, x: nn.functional.conv2d(x, m.inner.weight), inner=nn.Conv2d(3, 4, 1))
    result = placed(model, rounded(model, 7), [images(8)])
    assert list(se.extract_layers(result, images())) == ["inner"]


def test_an_answer_about_a_size_is_not_frozen():
    model = Net(lambda m, x: (m.a(x), x.shape[2] > 8), a=Small())
    result = placed(model, rounded(model, 7), [images(8)] * 2)
    assert result(images(3, 6))[1] is False
    with pytest.raises(se.GuardError):
        result(images(3, 13))


def test_a_second_retarget_keeps_every_grid(detector):
    model, quantized, data = detector
    once = placed(model, quantized, data)
    assert not placed(model, once, [2 * x for x in data]).retarget_report.rows


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.attention = nn.Linear(8, 8), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.first(x)
        return self.attention(x, x, x, need_weights=False)[0][:, :1].squeeze(1)


def test_an_exported_graph_keeps_its_dynamic_axes_and_no_others(tmp_path):
    model, data, x = Attending().eval(), list(torch.randn(37, 3, 8).split(8)), torch.randn(99, 3, 8)
    source = pt2e(model, data[0], dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    result = se.retarget(model, source, data, runtime="onnxruntime", timed=False)
    se.save(result, tmp_path / "a.pt")
    se.export_onnx(source, data[0], tmp_path / "a.onnx", runtime="onnxruntime")
    loaded = se.load(model, tmp_path / "a.pt")
    assert sqnr(result, model, [x]) > sqnr(source, model, [x]) - 3
    assert torch.equal(loaded(x), result(x))
    assert sqnr(served(tmp_path / "a.onnx", "onnxruntime"), source, [x]) > 35
    for module in (result, loaded):
        with pytest.raises(se.GuardError, match="recorded for shape"):
            module(torch.randn(8, 4, 8))
