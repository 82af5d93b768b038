"""The steps "scales" and "ranges", `layers=`, the memory budget, and `allocate_bits`."""

import copy

import pytest
import torch
from torch import nn

import subgraph_extract as se
from examples.models import encoder_decoder
from subgraph_extract.optimize import STEPS, hessian
from subgraph_extract.optimize.objective import Objective

from .helpers import (
    LAYERS,
    Net,
    Rounder,
    Small,
    calibrated,
    compressed,
    images,
    llama,
    mlp,
    nncf_quantized,
    pt2e,
    rounded,
    sentences,
    seven_bit,
    sqnr,
    tokens,
    unchanged,
)
from .test_calibrate import correlated
from .test_weight_formats import RECIPES, quantized_by


def with_bits(quantized, x, **bits):
    quantizers = se.trace(quantized, x).quantizers.items()
    se.write_back(quantized, {name: q.grid.replace(bits=bits[q.role]) for name, q in quantizers})
    return quantized


def test_all_four_steps_beat_the_default_two(device):
    model, data, unseen = encoder_decoder(8), correlated(16), correlated(8)
    quantized = with_bits(nncf_quantized(model, data), data[0], weight=2, activation=4).to(device)
    model, unseen = model.to(device), [x.to(device) for x in unseen]
    with unchanged(model, quantized):
        two, four = (
            calibrated(model, quantized, data, steps=steps) for steps in (STEPS[2:], STEPS)
        )
    assert sqnr(four, model, unseen) > sqnr(two, model, unseen) + 1
    assert {row["steps"] for row in four.calibration_report} >= {"ranges", "scales, rounding, bias"}


@pytest.mark.parametrize("name", [name for name in RECIPES if "qat" not in name])
def test_scales_in_each_weight_format(name):
    model, quantized, data = quantized_by(name)
    better, unseen = calibrated(model, quantized, data, steps=STEPS), [tokens()]
    assert sqnr(better, model, unseen) > sqnr(quantized, model, unseen) + 0.5
    old, new = (se.trace(m, data[0]).layers[0].grid for m in (quantized, better))
    assert not torch.equal(old.scale, new.scale) and (old.bits, old.group_size) == (
        new.bits,
        new.group_size,
    )


def test_scales_that_cannot_be_stored_are_left_with_a_note():
    model, quantized, data = quantized_by("torchao qat")
    row = calibrated(model, quantized, data, steps=STEPS).calibration_report["layers.0"]
    assert row["steps"] == "rounding, bias" and "scales: " in row["note"]


@pytest.mark.parametrize("toolkit", ["nncf", "pt2e", "torch.ao"])
def test_ranges_mend_a_quantizer_that_is_far_too_wide(toolkit):
    model, data = (
        Net(lambda m, x: m.b(m.a(x).relu()), a=nn.Conv2d(3, 8, 3), b=nn.Conv2d(8, 4, 1)),
        correlated(8),
    )
    if toolkit == "torch.ao":
        quantized = nn.Sequential(Rounder(4.0), copy.deepcopy(model))
        model = nn.Sequential(nn.Identity(), model)
    else:
        quantized = (
            nncf_quantized(model, data) if toolkit == "nncf" else pt2e(model, torch.cat(data)[:4])
        )
        name, first = next(iter(se.trace(quantized, data[0]).quantizers.items()))
        se.write_back(quantized, {name: first.grid.replace(scale=first.grid.scale * 200)})
    better, unseen = calibrated(model, quantized, data, steps=["ranges"]), correlated(4)
    assert sqnr(better, model, unseen) > sqnr(quantized, model, unseen) + 15


def test_only_the_named_layers_change():
    model, data = Small(), correlated(6)
    quantized = nncf_quantized(model, data, 4)
    better = calibrated(model, quantized, data, steps=STEPS[1:], layers=["res.*", "fc"])
    old, new = (se.extract_layers(m, data[0], batchnorm="folded") for m in (quantized, better))
    assert [name for name in LAYERS if torch.equal(old[name].weight, new[name].weight)] == [
        "conv",
        "up",
    ]
    with pytest.raises(se.ExtractionError, match="No layer matches 'head'"):
        calibrated(model, quantized, data, layers=["head"])


def test_a_tied_head_is_not_solved(monkeypatch):
    model, fitted, fit = llama(1, tie_word_embeddings=True), [], Objective.fit
    monkeypatch.setattr(
        Objective, "fit", lambda self, x: (fitted.append(self.block.layer.name), fit(self, x))[1]
    )
    data = [sentences(4, 16) for _ in range(4)]
    report = calibrated(
        model, compressed(model, data, "INT4_ASYM", group_size=16), data, steps=STEPS
    ).calibration_report
    assert "shares" in report["lm_head"]["note"] and len(fitted) == 7


def test_a_hessian_that_does_not_fit_is_cut_into_blocks_or_refused(monkeypatch):
    monkeypatch.setattr(hessian, "_LEAST_BUDGET", 0)
    model = nn.Sequential(nn.Conv2d(128, 8, 3))
    quantized, (unseen, *data) = (
        rounded(model),
        [x + x[:, :1] for x in correlated(9, (4, 128, 8, 8))],
    )
    better = calibrated(model, quantized, data, steps=STEPS, memory_budget=2**24)
    assert "4 blocks" in better.calibration_report["0"]["note"]
    assert sqnr(better, model, [unseen]) > sqnr(quantized, model, [unseen]) + 3
    with pytest.raises(se.ExtractionError, match="needs a memory_budget of"):
        calibrated(model, quantized, data, memory_budget=2**20)


def test_allocated_bits_keep_the_budget_and_beat_uniform_ones(device):
    model, (unseen, *data) = mlp(64, 16, 256, 256, 8), [torch.randn(256, 64) for _ in range(5)]
    quantized = with_bits(nncf_quantized(model, data), data[0], weight=3, activation=8).to(device)
    model, unseen = model.to(device), unseen.to(device)
    with unchanged(model, quantized):
        mixed = se.allocate_bits(model, quantized, data, average_bits=3, progress=False)
    layers = se.trace(mixed, unseen).layers
    sizes = [layer.grid.integers().numel() for layer in layers]
    assert [row["bits"] for row in mixed.allocation_report] == [layer.grid.bits for layer in layers]
    assert sum(n * layer.grid.bits for n, layer in zip(sizes, layers, strict=True)) <= 3 * sum(
        sizes
    )
    scores = [
        sqnr(calibrated(model, m, data, steps=STEPS), model, [unseen]) for m in (quantized, mixed)
    ]
    assert scores[1] > scores[0] + 0.5


def test_bits_that_cannot_be_allocated_are_refused():
    model, packed, data = quantized_by("nncf groups")
    trials = [
        (packed, 4, "can take other bits"),
        (nncf_quantized(model, data), 1.5, "at least 2"),
        (packed, "4", "number"),
    ]
    for quantized, average, message in trials:
        with pytest.raises(se.ExtractionError, match=message):
            se.allocate_bits(model, quantized, data, average_bits=average, progress=False)


@pytest.mark.parametrize("steps", [["rounding"], ["scales"], ["scales", "rounding", "bias"]])
def test_seven_bit_weights_keep_their_headroom(steps):
    model, x = Small(), images(16)
    better = se.calibrate(model, seven_bit(model, x), [x], steps=steps, validation_data=[x])
    assert any(row["changed"] for row in better.calibration_report)
    for layer in se.trace(better, x).layers:
        assert layer.grid.bits == 8 and layer.grid.integers().abs().max() <= 64


def test_both_branches_before_a_shared_head_are_calibrated():
    def forward(m, x):
        return m.head((m.a(x) if x.mean() > 0 else m.b(x)).relu())

    model = Net(forward, a=nn.Linear(64, 64), b=nn.Linear(64, 64), head=nn.Linear(64, 8))
    data = [sign * tokens() for sign in [1, -1] * 8]
    report = calibrated(model, rounded(model), data).calibration_report
    assert [row["name"] for row in report] == ["a", "b", "head"]
    assert all("rounding" in row["steps"] for row in report), report


def test_sparse_activations_are_not_shrunk_away():
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
    model[0].bias.data.fill_(-0.6)
    unseen, *data = (torch.randn(1024, 64) for _ in range(5))
    better = calibrated(model, rounded(model, 2), data, steps=STEPS[1:])
    assert 0.95 < better(unseen).mean() / model(unseen).mean() < 1.05


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_nncfs_quantizers_are_calibrated_in_half_precision(dtype, bits, device):
    model = mlp(*[64] * 5).to(device, dtype)
    *data, unseen = (torch.randn(9, 64, 16) @ torch.randn(16, 64) / 4).to(device, dtype)
    quantized = nncf_quantized(model, data, bits)
    better = calibrated(model, quantized, data, steps=list(STEPS))
    assert all(layer.grid for layer in se.trace(better, unseen).layers)
    gain = sqnr(better, model, [unseen]) - sqnr(quantized, model, [unseen])
    assert gain > (2 if bits == 4 else -0.5)
