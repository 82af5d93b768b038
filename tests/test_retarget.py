"""`retarget` gives files whose layers the runtime really runs in integers."""

import pytest
import timm
import torch

import subgraph_extract as se
from benchmarks import recipes
from subgraph_extract.deploy import runtimes

from .helpers import Small, images, llama, nncf_quantized, output, sentences, sqnr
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
