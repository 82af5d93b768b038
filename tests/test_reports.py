"""Figures that would mislead, and the quantizer to blame. The truth is a run of the models."""

import copy
import math

import nncf
import pytest
import torch
import transformers
from scipy import stats
from torch import nn

import subgraph_extract as se
from subgraph_extract.support.state import measuring

from .helpers import (
    Net,
    Rounder,
    Small,
    calibrated,
    compressed,
    images,
    llama,
    mlp,
    nncf_quantized,
    output,
    rounded,
    sentences,
    sqnr,
    tokens,
    unchanged,
)


def test_smooth_quant_is_allowed_for():
    model, data = (
        mlp(16, 32, 8),
        [tokens(128, 16).view(4, 32, 16) * torch.logspace(-1, 1, 16) for _ in range(5)],
    )
    quantized = nncf.quantize(
        copy.deepcopy(model), nncf.Dataset(data), model_type=nncf.ModelType.TRANSFORMER
    )
    for row in se.compare(model, quantized, data):
        assert min(row[f"{key}_sqnr"] for key in ("weight", "isolated", "accumulated")) > 25
        assert "rescaled" in row["note"]
    assert calibrated(model, quantized, data).calibration_report["layers.0"]["changed"] > 0


def test_awq_is_allowed_for():
    model, data = llama(), [sentences(4, 16) for _ in range(8)]
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data *= torch.logspace(-1, 1, 64)[:, None]
    quantized = compressed(model, data, "INT4_ASYM", group_size=16, awq=True)
    report = se.compare(model, quantized, data)
    assert min(row["isolated_sqnr"] for row in report) > 15 and any(row["note"] for row in report)
    unseen = [sentences(16, 16)]
    assert sqnr(calibrated(model, quantized, data), model, unseen) > sqnr(quantized, model, unseen)


@pytest.mark.parametrize("undone", [True, False])
def test_a_gain_is_allowed_for_only_if_the_next_layer_takes_it_back(undone):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    )
    equalized, (first, second) = copy.deepcopy(model), torch.rand(2, 8, 1, 1, 1) * 4 + 0.2
    for layer, gain in ((equalized[0], first), (equalized[2], second)):
        layer.weight.data *= gain
        layer.bias.data *= gain.flatten()
    if undone:
        equalized[2].weight.data /= first
        equalized[4].weight.data /= second.transpose(0, 1)
    report = se.compare(model, rounded(equalized, 8), [images(8)])
    assert [row["accumulated_sqnr"] > 30 for row in report] == [undone] * 3


def test_padding_does_not_count():
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(vocab_size=50, initializer_range=0.1, **sizes)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    fresh, *tight = [
        sentences(8, 12) | {"attention_mask": torch.ones(8, 12).long()} for _ in range(9)
    ]
    padded = [{key: nn.functional.pad(x, (0, 60)) for key, x in batch.items()} for batch in tight]
    quantized = rounded(model)
    for call, key in ((se.compare, "accumulated_sqnr"), (se.sensitivity, "output_sqnr")):
        first, second = (call(model, quantized, data) for data in (tight, padded))
        assert first.summary["output_sqnr"] == pytest.approx(
            second.summary["output_sqnr"], abs=0.01
        )
        assert all(row[key] == pytest.approx(second[row["name"]][key], abs=1) for row in first)
    everything = se.compare(model, quantized, padded, mask=lambda batch: None)
    assert everything.summary["output_sqnr"] != pytest.approx(
        second.summary["output_sqnr"], abs=0.01
    )
    figures = [sqnr(calibrated(model, quantized, data), model, [fresh]) for data in (tight, padded)]
    assert figures[1] > figures[0] - 0.3


def test_the_summary_is_measured_on_data_that_was_not_fitted():
    model, mix = mlp(256, 256, 256), torch.randn(256, 256) / torch.arange(1, 257)[:, None]
    fresh, data = torch.randn(512, 256) @ mix, [torch.randn(8, 256) @ mix for _ in range(6)]
    better = calibrated(model, rounded(model), data)
    assert better.calibration_report.summary["output_sqnr_after"] < sqnr(better, model, [fresh]) + 2
    better = calibrated(model, rounded(model), data, validation_data=[fresh])
    report = better.calibration_report
    assert report.summary["output_sqnr_after"] == pytest.approx(
        sqnr(better, model, [fresh]), abs=0.01
    )
    assert report["layers.2"]["sqnr_after"] == pytest.approx(
        report.summary["output_sqnr_after"], abs=0.01
    )
    assert (
        "fitted"
        in calibrated(model, rounded(model), [fresh[:2]]).calibration_report.summary["measured_on"]
    )


def test_each_output_has_its_figure_and_the_summary_is_the_worst():
    def forward(m, x):
        scores = m.head(x).sigmoid()
        return {"boxes": m.box(x) + 320, "scores": scores, "labels": scores.argmax(1)}

    model = Net(forward, box=nn.Conv2d(3, 4, 1), head=nn.Conv2d(3, 3, 1))
    quantized, x = rounded(model), images()
    quantized.head.bias.data[0] -= 20
    summary = se.compare(model, quantized, [x]).summary
    assert (
        summary["output_sqnr"]
        == summary["outputs"]["scores"]["sqnr"]
        < 10
        < summary["outputs"]["boxes"]["sqnr"]
    )
    same = (model(x)["labels"] == quantized(x)["labels"]).float().mean()
    labels = summary["outputs"]["labels"]
    assert labels["sqnr"] is None and labels["agreement"] == pytest.approx(float(same))
    assert labels["agreement_count"] == model(x)["labels"].numel()


def test_a_detector_that_finds_nothing_is_not_comparable_and_is_mended():
    def forward(m, x):
        scores = m.head(m.stem(x).relu()).sigmoid().flatten()
        return scores[scores > 0.3]

    model, data = Net(forward, stem=nn.Conv2d(3, 8, 3), head=nn.Conv2d(8, 1, 1)), [images(8)]
    quantized = rounded(model)
    quantized.head.bias.data -= 20
    report = se.compare(model, quantized, data)
    assert report.summary["output_sqnr"] is None and "not comparable" in repr(report)
    assert len(output(calibrated(model, quantized, data), data[0]))


def test_logits_get_agreement_and_divergence_even_with_infinities():
    model = Net(lambda m, x: m.mlp(x).masked_fill(torch.arange(8) == 0, -math.inf), mlp=mlp(64, 8))
    quantized, x = rounded(model, 2), tokens()
    summary = se.compare(model, quantized, [x]).summary
    ours, theirs = (output(m, x)[:, 1:].log_softmax(1) for m in (quantized, model))
    assert summary["output_sqnr"] == pytest.approx(sqnr(quantized, model, [x]), abs=0.01)
    assert summary["agreement"] == (ours.argmax(1) == theirs.argmax(1)).float().mean()
    assert summary["kl"] == pytest.approx(
        float((theirs.exp() * (theirs - ours)).sum(1).mean()), 1e-3
    )


@pytest.mark.parametrize("skips_idle_experts", [False, True])
def test_a_gate_that_sends_a_token_to_another_expert(skips_idle_experts):
    def forward(m, x):
        choice, y = m.gate(x).argmax(1), torch.zeros_like(x)
        for number, expert in enumerate(m.experts):
            rows = (choice == number).nonzero()[:, 0]
            if not skips_idle_experts or len(rows):
                y = y.index_add(0, rows, expert(x[rows]))
        return y

    model = Net(
        forward, gate=nn.Linear(16, 3), experts=nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
    )
    quantized, data = rounded(model), [torch.randn(64, 16) for _ in range(4)]
    assert any((model.gate(x).argmax(1) != quantized.gate(x).argmax(1)).any() for x in data)
    report = se.compare(model, quantized, data)
    assert report.summary["output_sqnr"] == pytest.approx(sqnr(quantized, model, data), abs=0.01)
    assert (
        report["experts.0"]["isolated_sqnr"] > 15
        and "not comparable" in report["experts.0"]["note"]
    )
    assert (
        sqnr(calibrated(model, quantized, data), model, data) > sqnr(quantized, model, data) - 0.5
    )
    assert se.sensitivity(model, quantized, data)["gate.weight"]["note"] == "toggled"


def test_a_step_that_is_left_out_says_why():
    model = nn.Sequential(nn.Linear(64, 8, bias=False), nn.Linear(8, 4))
    quantized = nn.Sequential(rounded(model[0]), copy.deepcopy(model[1]))
    report = calibrated(model, quantized, [tokens()]).calibration_report
    assert "bias: it has no bias" in report["0"]["note"]
    assert "rounding: its weight is not quantized" in report["1"]["note"]


def test_sensitivity_agrees_with_turning_quantizers_on_one_at_a_time(device):
    from benchmarks.sensitivity import nncf_quantizers

    model, data = Small(), [images(16).to(device) for _ in range(4)]
    quantized = nncf_quantized(model, [x.cpu() for x in data]).to(device)
    with unchanged(model.to(device), quantized):
        report = se.sensitivity(model, quantized, data)
    switches, truth = nncf_quantizers(quantized, data[0]), {}
    for name in switches:
        for other, module in switches.items():
            module.enable_quantization() if other == name else module.disable_quantization()
        truth[name] = measuring(sqnr)(quantized, model, data)  # Without TF32.
    assert all(report[name]["output_sqnr"] == pytest.approx(truth[name], abs=2) for name in truth)
    assert (
        stats.spearmanr([report[name]["share"] for name in truth], list(truth.values()))[0] < -0.9
    )
    assert sum(row["share"] for row in report) == pytest.approx(1) and len(report) == len(truth)


OUTLIERS = torch.tensor([1.0] * 63 + [100.0])


@pytest.mark.parametrize(
    ("scale", "gain", "cause", "remedy"),
    [
        (0.002, 1, "clipping", "ranges"),
        (5.0, 1, "far too wide", "ranges"),
        (3.5, OUTLIERS, "outlier channels", "SmoothQuant"),
    ],
)
def test_the_cause_is_named(scale, gain, cause, remedy):
    model = nn.Sequential(nn.Identity(), mlp(), nn.LayerNorm(32))
    model[1].layers[0].weight.data /= gain
    quantized = rounded(model, 8)
    quantized[0] = Rounder(scale)
    worst = se.sensitivity(model, quantized, [tokens() * gain]).rows[0]
    assert worst["role"] == "activation" and cause in worst["cause"] and remedy in worst["remedy"]


def test_a_shifted_mean_is_named():
    model = mlp(64, 32)
    worst = se.sensitivity(model, rounded(model), [torch.randn(64, 64) + 9]).rows[0]
    assert worst["cause"] == "a shifted mean" and "bias" in worst["remedy"]


def test_packed_weights_and_embeddings_have_their_share():
    model, data = llama(1), [sentences(8, 8)]
    report = se.sensitivity(model, compressed(model, data, "INT4_ASYM", group_size=16), data)
    assert all(row["share"] > 0 for row in report) and report.rows[0]["bits"] == 4
    assert report["model.embed_tokens.weight"]["output_sqnr"] > report.rows[0]["output_sqnr"]
