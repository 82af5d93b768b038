"""Each figure is one that calling the real models gives, and each quantizer is read as it is."""

import copy
import itertools

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import subgraph_extract as se
from subgraph_extract.analysis.parts import parts_of
from subgraph_extract.analysis.replay import Replay
from subgraph_extract.cli import main
from subgraph_extract.cli.models import known_inputs
from subgraph_extract.extract.extraction import program_of
from subgraph_extract.optimize import STEPS

from .helpers import (
    Net,
    Rounder,
    by_torchao,
    calibrated,
    close,
    compressed,
    images,
    mlp,
    nncf_quantized,
    output,
    rounded,
    sqnr,
    tokens,
    unchanged,
    whole,
)

CALLS = {"compare": se.compare, "sensitivity": se.sensitivity, "calibrate": calibrated}
every_call = pytest.mark.parametrize("call", CALLS)


def ending_in(function):
    return Net(lambda m, x: function(m.inner(x)), inner=mlp(16, 16, 8))


@every_call
def test_a_tape_that_the_audit_disputes_is_not_replayed(call):
    model = ending_in(lambda y: y + 100 if torch.is_grad_enabled() else y)
    with pytest.raises(se.ExtractionError, match="second run"):
        CALLS[call](model, rounded(model), [tokens(16, 16)])


def test_extraction_pays_for_no_audit_and_its_tape_cannot_be_replayed():
    model, runs = mlp(16, 8), []
    model.register_forward_hook(lambda *_: runs.append(1))
    se.extract_layers(model, x := tokens(4, 16))
    assert len(runs) == 1
    with pytest.raises(AssertionError, match="audited"):
        Replay(program_of(model, x))


WITHOUT_GRADIENTS = {
    "another value": lambda y: y.softmax(1),
    "a write": lambda y: y.mul_(2),
    "one more output": lambda y: (y, 2 * y),
}


@pytest.mark.parametrize("change", WITHOUT_GRADIENTS)
def test_the_audit_judges_a_tensor_again_where_it_leaves_the_model(change):
    model = ending_in(lambda y: y if torch.is_grad_enabled() else WITHOUT_GRADIENTS[change](y))
    with pytest.raises(se.ExtractionError, match="second run"):
        whole(model, tokens(4, 16))


def test_an_audit_that_raises_has_not_passed():
    calls = itertools.count()
    with pytest.raises(se.ExtractionError, match=r"second run.*ZeroDivision"):
        whole(ending_in(lambda y: y + 1 // max(1 - next(calls), 0)), tokens(4, 16))


def test_a_model_that_needs_gradients_is_audited_with_them():
    def needing(y):
        (torch.ones(1, requires_grad=True) * 1).retain_grad()
        return y

    calls, x = itertools.count(1), tokens(4, 16)
    close(whole(model := ending_in(needing), x)(x), model(x))
    with pytest.raises(se.ExtractionError, match="second run"):
        whole(ending_in(lambda y: needing(y) * next(calls)), x)


def test_calibrate_measures_the_branches_that_its_result_takes():
    model, data = ending_in(lambda y: y), [tokens(16, 16) for _ in range(16)]
    edge = float(torch.stack([output(model, x).mean() for x in data]).median()) - 1e-4
    model.function = ending_in(lambda y: y + 100 if y.mean() > edge else y).function
    quantized = rounded(model, 2)
    better = calibrated(model, quantized, data, validation_data=data)
    summary = better.calibration_report.summary
    assert summary["output_sqnr_before"] == pytest.approx(sqnr(quantized, model, data), abs=0.01)
    assert summary["output_sqnr_after"] == pytest.approx(sqnr(better, model, data), abs=0.01)


def test_a_real_run_leaves_the_model_as_it_was():
    def forward(m, x):
        m.large.data.add_(1).sub_(0.5)
        return m.inner(x)

    model = Net(forward, inner=mlp(16, 8), large=nn.Parameter(torch.zeros(10_000)))
    data = [tokens(8, 16)]
    with unchanged(model.train()):
        se.compare(model, rounded(model), data)


def in_place(y):
    y = y.mT.clone()
    y[..., :4] *= 640
    return y


LAYOUTS = {
    "joined": lambda y: torch.cat([640 * y[:, :4], y[:, 4:]], 1),
    "scaled in place, channels last": in_place,
}


def detector(layout, first=None, last=None):
    """Boxes in pixels and scores from 0 to 1, in one tensor."""
    torch.manual_seed(1)
    parts = {"head": nn.Conv2d(3, 7, 1), "first": first or nn.Identity()}

    def forward(m, x):
        return m.last(LAYOUTS[layout](m.head(m.first(x)).flatten(2).sigmoid()))

    return Net(forward, last=last or nn.Identity(), **parts)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_that_are_lost_beside_boxes_show_everywhere(layout):
    model, data = detector(layout), [images(4)]
    quantized = detector(layout, Rounder(0.2), Rounder(640 / 255, 0, 255))
    report, blame = se.compare(model, quantized, data), se.sensitivity(model, quantized, data)
    assert report.summary["output_sqnr"] > 30
    assert report.summary["worst_part_sqnr"] == blame.summary["worst_part_sqnr"] == 0
    assert blame.rows[0]["name"].startswith("last") and blame.rows[0]["share"] > 0.99
    assert "is far from" in report.to_html()


def test_calibrate_does_not_trade_scores_for_boxes():
    """The quantizer clips the boxes. A range that holds them would round all scores to zero."""
    model, data = detector("joined"), [images(4) for _ in range(4)]
    quantized = detector("joined", last=Rounder(1 / 8, 0, 255))
    better, x = calibrated(model, quantized, data, steps=["ranges"]), images(16)

    def of_part(candidate, part):
        return sqnr(lambda x: candidate(x)[:, part], lambda x: model(x)[:, part], [x])

    def worst_part(candidate):
        return min(of_part(candidate, slice(4)), of_part(candidate, slice(4, None)))

    assert worst_part(better) >= worst_part(quantized) > 0


def test_ordinary_outputs_are_one_part():
    features = torch.randn(8, 32, 4, 4).relu()
    features[:, 0] = 0
    features[0, 0, 0, 0] = 1e-3
    for y in (torch.randn(8, 1000), (8 * torch.randn(8, 10)).softmax(1), features):
        assert not parts_of(y)


@pytest.mark.parametrize(("step", "verdict"), [(1e-3, "is close to"), (0.03, "differs noticeably")])
def test_the_verdict_follows_the_figures(step, verdict):
    model = Net(
        lambda m, x: m.last(m.conv(x).sigmoid() / 4), conv=nn.Conv2d(3, 4, 1), last=nn.Identity()
    )
    (quantized := copy.deepcopy(model)).last = Rounder(step, 0, 255)
    assert f"The quantized model {verdict}" in se.compare(model, quantized, [images()]).to_html()


@every_call
def test_an_empty_batch_is_left_out(call):
    model, data = mlp(16, 16, 8), [tokens(n, 16) for n in (32, 0, 32)]
    with pytest.warns(UserWarning, match="Batch 1 is empty"):
        found = CALLS[call](model, rounded(model), data)
    clean = CALLS[call](model, rounded(model), data[::2])
    found, clean = (getattr(x, "calibration_report", x).summary for x in (found, clean))
    assert found == clean


@every_call
@pytest.mark.parametrize("place", [0, 7])
def test_a_sample_that_overflows_is_named(call, place):
    model, data = mlp(32, 32, 8), [tokens(16, 32).half() for _ in range(8)]
    model.layers[0].weight.data *= 8
    quantized = compressed(model.half(), data, "INT4_SYM", group_size=-1, all_layers=True)
    data[place][5] = 6e4
    with pytest.raises(se.ExtractionError, match=f"Sample 5 of batch {place} .* overflow float16"):
        CALLS[call](model, quantized, data)


class Float8(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, x):
        if self.scale is None:
            return x.to(torch.float8_e5m2).float()
        return (x / self.scale).to(torch.float8_e4m3fn).float() * self.scale


@pytest.mark.parametrize("scale", [None, 0.01])
def test_float8_is_a_quantizer(scale):
    model = Net(
        lambda m, x: m.b(m.q(m.a(x))), a=nn.Linear(16, 16), q=nn.Identity(), b=nn.Linear(16, 8)
    )
    quantized, data = copy.deepcopy(model), [tokens(64, 16)]
    register_parametrization(quantized.a, "weight", Float8(scale))
    quantized.q = Float8(scale)
    weight, activation = se.trace(quantized, data[0]).quantizers.values()
    assert (weight.name, activation.layers) == ("a.weight", ["b"]) and "float8" in weight.note
    assert all(row["share"] > 0.01 for row in se.sensitivity(model, quantized, data))
    assert "float8" in calibrated(model, quantized, data).calibration_report["a"]["note"]


class Learnable(Rounder):
    def forward(self, x):
        parameters = self.scale.view(1), self.zero.float().view(1), *self.limits
        return torch._fake_quantize_learnable_per_tensor_affine(x, *parameters, 1.0)


def test_a_learnable_quantizer_is_one_everywhere():
    layers = nn.Linear(4, 4), Learnable(0.04), nn.Tanh(), Learnable(0.01), nn.Linear(4, 4)
    model, x = nn.Sequential(*layers), torch.randn(8, 4)
    assert [q.layers for q in se.trace(model, x).quantizers.values()] == [[], ["4"]]
    assert isinstance(se.extract_model(model, ["0"], ["1"], example_inputs=x), se.Block)


def test_torchaos_reduced_range():
    from torchao import quantization as ao

    if "reduce_range" not in ao.Int8DynamicActivationInt8WeightConfig.__dataclass_fields__:
        pytest.skip("this torchao has no reduce_range")
    model, data = mlp(32, 32, 8), [tokens(64, 32) for _ in range(4)]
    config = ao.Int8DynamicActivationInt8WeightConfig(version=2, reduce_range=True)
    quantized = by_torchao(model, config)
    close(whole(quantized, data[0])(data[1]), output(quantized, data[1]), 1e-5)
    integers = calibrated(model, quantized, data, steps=STEPS).layers[0].weight.qdata
    assert -64 <= integers.min() < -50 and 50 < integers.max() <= 63


def test_torchaos_activations_near_zero():
    from torchao import quantization as ao

    model = Net(lambda m, x: -m.fc(x), fc=nn.Linear(32, 8, bias=False))
    quantized, x = by_torchao(model, ao.Int8DynamicActivationIntxWeightConfig()), tokens(4, 32)
    close(whole(quantized, x)(1e-6 * x), output(quantized, 1e-6 * x))


def test_a_16_bit_grid_snaps_float16_values():
    model, x = nn.Sequential(nn.Identity(), Rounder(2 / 65535, 0, 65535)), 3 * images()
    (quantizer,) = se.trace(model, x).quantizers.values()
    close(quantizer.grid.snap(x.half()).float(), model(x.half().float()), 1e-3)


def pyramid(depth, own_norms):
    """A head of `depth` layers on three levels."""

    def forward(m, x):
        results = []
        for level, y in enumerate((x, x[..., ::2, ::2], 2 * x[..., ::3, ::3])):
            for number, conv in enumerate(m.convs):
                y = m.norms[number][level * own_norms](conv(y)).relu()
            results.append(y.flatten(2))
        return torch.cat(results, 2)

    convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=not own_norms) for _ in range(depth))
    norms = nn.ModuleList(nn.ModuleList(nn.BatchNorm2d(8) for _ in range(3)) for _ in range(depth))
    return Net(forward, convs=convs, norms=norms)


def features():
    return [torch.randn(8, 1, 9, 9) + 0.3 * torch.randn(8, 8, 9, 9) for _ in range(4)]


@pytest.mark.parametrize("own_norms", [False, True])
@pytest.mark.parametrize("toolkit", ["rounded", "nncf"])
def test_a_head_is_calibrated_on_all_its_levels(own_norms, toolkit):
    model, data, unseen = pyramid(2, own_norms), features(), features()
    quantized = rounded(model) if toolkit == "rounded" else nncf_quantized(model, data, 4)
    better = calibrated(model, quantized, data, steps=STEPS)
    assert sqnr(better, model, unseen) > sqnr(quantized, model, unseen) + 3
    assert "rounding" in better.calibration_report["convs.1@2"]["steps"]


def test_a_recurrent_layer_is_calibrated():
    def forward(m, x):
        for _ in range(3):
            x = x + m.b(m.a(x).relu())
        return x

    model, data = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16)), [tokens(256, 16)]
    quantized, unseen = rounded(model), [tokens(64, 16)]
    assert (
        sqnr(calibrated(model, quantized, data), model, unseen) > sqnr(quantized, model, unseen) + 2
    )


def test_the_work_grows_in_step_with_a_shared_heads_depth(monkeypatch):
    counts, compute = [], Replay._compute
    monkeypatch.setattr(Replay, "_compute", lambda *given: counts.append(1) or compute(*given))
    totals = []
    for depth in (3, 12):
        calibrated(model := pyramid(depth, False), rounded(model), features())
        totals.append(len(counts) - sum(totals))
    assert totals[1] < 5 * totals[0]


def test_the_command_line_reads_a_list_of_images_and_knows_a_checkpoint(tmp_path, capsys):
    torch.save(list(images(16)), data := tmp_path / "list.pt")
    assert main(["compare", "tests.helpers:Small", "--quantize", "int8", "--data", str(data)]) == 0
    assert main(["list", str(data)]) == 2 and "--checkpoint" in capsys.readouterr().err


def test_a_model_that_moves_pixels_into_channels_gets_its_own_input():
    assert known_inputs(timm.create_model("tresnet_m"))[0].shape == (1, 3, 224, 224)


def test_a_logit_near_zero_is_no_part_but_a_small_quantity_is():
    noise = 0.01 * torch.randn(16, 2)
    assert not parts_of(torch.tensor([0.0, 0.5]) + noise)
    assert len(parts_of(torch.tensor([0.01, 500]) * (1 + noise))) == 2
    assert len(parts_of(torch.tensor([0.0, 500]) + noise * torch.tensor([1, 0]))) == 2
