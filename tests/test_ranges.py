"""The ranges that `retarget` and `calibrate` fit, judged by the models' own outputs on new data."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subgraph_extract as se
from subgraph_extract.extract.placement import History
from subgraph_extract.ir.fusion import QuantizerSpec
from subgraph_extract.optimize.histogram import Histogram
from subgraph_extract.optimize.ranges import UNLIMITED

from .helpers import (
    Net,
    Rounder,
    Small,
    by_extremes,
    calibrated,
    images,
    output,
    rounded,
    served,
    sqnr,
)
from .test_placement import placed


def ranges(model, x):
    grids = [q.grid for q in se.trace(model, x).quantizers.values() if q.role == "activation"]
    return [[float((end - g.zero_point) * g.scale) for end in (g.qmin, g.qmax)] for g in grids]


def defects(count):
    x = 0.3 * torch.randn(count, 3, 16, 16)
    x[::8, :, 4:8, 4:8] += 4
    return x


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "tensorrt"])
@pytest.mark.parametrize(
    "decide", [lambda y: y, lambda y: (40 * y).sigmoid() - 0.5, lambda y: (y > 0).long()]
)
def test_what_only_some_samples_have_is_kept(runtime, decide):
    """Where the output saturates or is an integer, no gradient tells of the defects."""
    layers = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1))
    layers[0].weight.data.abs_(), layers[2].weight.data.abs_(), layers[2].bias.data.fill_(-6)
    parts = {"layers": layers, "other": nn.Conv2d(3, 1, 1)}
    model, fresh = Net(lambda m, x: (decide(m.layers(x)), m.other(x).tanh()), **parts), defects(128)
    result = placed(model, rounded(model, 7), list(defects(128).split(32)), runtime)
    found, truth = (output(x, fresh) > 0 for x in (result, model))
    assert (found & truth).sum() >= 0.95 * truth.sum() > 0


def detector():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1)).eval()
    model[0].weight.data.abs_(), model[2].weight.data.abs_(), model[2].bias.data.fill_(-6)
    return model


def finds_the_defects(candidate, model):
    found, truth = (each(fresh) > 0 for fresh in [defects(64)] for each in (candidate, model))
    return (found & truth).sum() >= 0.9 * truth.sum() > 0


@pytest.mark.parametrize("step", ["retarget", "ranges"])
def test_one_defect_is_kept_on_whichever_side_it_falls(step):
    model, said = detector(), []
    for place in range(0, 64, 8):
        x = 0.3 * torch.randn(64, 3, 16, 16)
        x[place, :, 4:8, 4:8] += 4
        if step == "retarget":
            report = (result := placed(model, rounded(model, 7), list(x.split(8)))).retarget_report
        else:
            result = calibrated(model, by_extremes(model, [x]), list(x.split(8)), steps=["ranges"])
            report = result.calibration_report
        assert finds_the_defects(result, model)
        said.append("fitted too" in report.summary["measured_on"])
    assert any(said) and not all(said)


def test_ship_keeps_a_defect_that_two_samples_have(run):
    torch.save((model := detector()).state_dict(), "weights.pt")
    x = 0.3 * torch.randn(64, 3, 16, 16)
    x[::32, :, 4:8, 4:8] += 4
    torch.save(x, "data.pt")
    given = "tests.test_ranges:detector --checkpoint weights.pt --data data.pt --quantize int8"
    run(f"ship {given} --runtime onnxruntime --output-sqnr 10 --output m.onnx")
    assert finds_the_defects(served("m.onnx", "onnxruntime"), model)


class Masked(nn.Module):
    def __init__(self, constant, decide):
        super().__init__()
        self.conv, self.head = nn.Conv2d(8, 16, 1), nn.Conv2d(16, 5, 1)
        self.constant, self.decide = constant, decide

    def forward(self, x, padding):
        y = self.conv(x).relu() + padding * self.constant
        return self.decide(self.head(F.max_pool2d(y, (1, 20))).flatten(1))


def padded(count):
    padding = torch.arange(20) >= torch.randint(5, 21, (count, 1, 1, 1))
    return {"x": torch.randn(count, 8, 1, 20), "padding": padding.float()}


@pytest.mark.parametrize("constant", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_masks_constant_sets_no_range(constant):
    model = Masked(constant, lambda y: y).eval()
    result = placed(model, rounded(model, 7), [padded(16) for _ in range(4)])
    assert sqnr(result, model, [padded(64)]) > 30


def test_a_masks_constant_sets_no_range_where_no_gradient_passes():
    model = Masked(-1e4, lambda y: (y - y.mean(0)).argmax(1)).eval()
    result, fresh = placed(model, rounded(model, 7), [padded(16) for _ in range(4)]), padded(256)
    assert (result(**fresh) == model(**fresh)).float().mean() > 0.85


@pytest.mark.parametrize("decide", [lambda y: y, lambda y: y.argmax(-1)])
def test_padding_sets_no_range(decide):
    def batch():
        mask = (torch.arange(6) < torch.randint(2, 7, (16, 1))).long()
        return {"x": torch.randn(16, 6, 8) * (300 - 299 * mask[..., None]), "attention_mask": mask}

    class Tagger(nn.Linear):
        def forward(self, x, attention_mask):
            return decide(super().forward(x))

    model = Tagger(8, 4).eval()
    ((low, high),) = ranges(placed(model, rounded(model, 7), [batch() for _ in range(4)]), batch())
    assert -7 < low < -2.5 and 2.5 < high < 7


def test_clipping_that_no_gradient_warns_of_is_undone():
    """The first output is flat around the usual values, and around the rare ones."""
    parts = {
        "a": nn.Conv2d(1, 1, 1),
    }
    model = Net(lambda m, x: (((y := m.a(x)) - 10).clamp(0, 1), y.clamp(-1, 1)), **parts)
    model.a.weight.data.fill_(1), model.a.bias.data.zero_()
    x = torch.randn(128, 1, 8, 8)
    x[::4, :, :2] += 30
    result = placed(model, rounded(model, 7), list(x[:64].split(16)))
    assert torch.equal(output(result, x[64:]), output(model, x[64:]))


def test_a_defect_in_one_large_sample_is_kept():
    model, x = nn.Conv2d(1, 1, 1).eval(), torch.randn(40, 1, 400, 400)
    x[::7, 0, 100, 100:104] = 100
    assert sqnr(placed(model, rounded(model, 7), list(x.split(2))), model, [x[:1]]) > 15


def test_outliers_that_the_outputs_do_not_feel_are_clipped():
    layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Conv2d(8, 4, 1))
    layers[0].bias.data[0] = 200
    model, data = layers.eval(), [torch.randn(16, 3, 8, 8) for _ in range(4)]
    assert sqnr(placed(model, rounded(model, 7), data), model, [torch.randn(32, 3, 8, 8)]) > 33


def test_errors_that_a_pool_adds_up_are_not_clipped():
    """A bright sample's clipped values all err one way, so their mean does too."""
    model = Net(lambda m, x: m.conv(x).mean((2, 3)), conv=nn.Conv2d(1, 1, 1, bias=False))
    data = [torch.randn(16, 1, 1, 1) + 0.5 * torch.randn(16, 1, 32, 32) for _ in range(4)]
    quantized = rounded(model, 8)
    quantized.conv = nn.Sequential(Rounder(5.0, -8, 7), quantized.conv).eval()
    better = calibrated(model, quantized, data, steps=["ranges"])
    best = max(
        sqnr(lambda x, scale=scale: model(Rounder(scale, -8, 7)(x)), model, data)
        for scale in torch.linspace(0.2, 1, 17)
    )
    assert sqnr(better, model, data) > best - 2


def test_a_tensor_with_few_values_gets_room_for_new_ones():
    model, worst = nn.Linear(2, 2).eval(), []
    for _ in range(6):
        x = torch.randn(16, 2)
        (low, high), *_ = ranges(placed(model, rounded(model, 7), [x]), x)
        worst.append((high - low) / float(x.max() - x.min()))
    assert 1.1 < sum(worst) / len(worst) <= 1.5


def test_a_range_stays_within_its_relus():
    """Or the runtime could not fuse the ReLU."""
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU6(), nn.Conv2d(2, 2, 1)).eval()
    model[0].weight.data.fill_(1.0), model[0].bias.data.zero_()
    x = torch.randn(16, 2, 1, 1)
    x *= 5.5 / x.sum(1).max()
    low, high = ranges(placed(model, rounded(model, 7), [x, x]), x)[1]
    assert low == 0 and high <= 6.0001


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])
def test_a_range_that_training_learnt_stays(runtime):
    """The layers after a quantizer have learnt to rely on its clipping."""
    model, data = nn.Sequential(nn.Identity(), nn.Conv2d(3, 4, 1)), [torch.randn(64, 3, 8, 8)]
    trained = rounded(model, 7)
    trained[0] = Rounder(1 / 1023, -1023, 1023)
    assert sqnr(placed(model, trained, data, runtime), trained, data) > 35


def test_calibration_clips_by_the_outputs_and_not_by_the_tensor():
    """The large channel is most of the tensor, and nothing to the outputs."""
    model, gains = nn.Sequential(nn.Conv2d(2, 4, 1)).eval(), torch.tensor([100.0, 1]).view(2, 1, 1)
    model[0].weight.data[:, 0] *= 1e-5
    *data, fresh = (gains * torch.randn(16, 2, 8, 8) for _ in range(5))
    better = calibrated(model, quantized := by_extremes(model, data, 8), data, steps=["ranges"])
    assert sqnr(better, model, [fresh]) > sqnr(quantized, model, [fresh]) + 15


def test_a_new_range_is_for_what_a_kept_quantizer_lets_through():
    model, data = nn.Sequential(nn.Identity(), nn.Conv2d(3, 4, 1)), [10 * torch.randn(64, 3, 8, 8)]
    trained = rounded(model, 7)
    trained[0] = Rounder(1 / 127)
    assert sqnr(placed(model, trained, data), trained, data) > 40


def test_a_range_that_is_as_good_as_the_best_stays():
    model, data = Small(), [images(8) for _ in range(4)]
    first = calibrated(model, by_extremes(model, data), data, steps=["ranges"])
    found = [x for x in se.trace(first, data[0]).quantizers.values() if x.role == "activation"]
    se.write_back(first, {x.name: x.grid.replace(scale=1.002 * x.grid.scale) for x in found})
    report = calibrated(model, first, data, steps=["ranges"]).calibration_report
    assert {row["note"] for row in report} == {"ranges: it has the best one"}


def test_values_whose_errors_add_up_are_clipped_less():
    def scale(gradient):
        histogram = Histogram(QuantizerSpec(-8, 7).blank_grid(None), False, UNLIMITED)
        histogram.add(x, len(x))(gradient)
        histogram.close(1.0)
        return float(histogram.best_grid(keeps_old=False).scale)

    x = torch.randn(32, 4096).abs()
    assert scale(torch.ones_like(x)) > 1.1 * scale(torch.randn_like(x).sign())


def test_a_held_out_defect_that_was_fitted_is_in_the_history():
    model, counts = detector(), set()
    for place in range(0, 64, 8):
        x = 0.3 * torch.randn(64, 3, 16, 16)
        x[place, :, 4:8, 4:8] += 4
        result = placed(model, rounded(model, 7), list(x.split(8)))
        is_fitted = "fitted too" in result.retarget_report.summary["measured_on"]
        counts.add((is_fitted, len(History.of(result).fitted_on)))
    assert counts == {(False, 48), (True, 56)}


def test_clipping_that_a_greater_harm_hid_is_undone_too():
    def flat_around_both(y, gain):
        return gain * (y - 10).clamp(0, 1) + y.clamp(-1, 1)

    parts = {name: nn.Conv2d(1, 1, 1, bias=False) for name in "ab"}
    model = Net(
        lambda m, x: flat_around_both(m.a(x[:, :1]), 100) + flat_around_both(m.b(x[:, 1:]), 20),
        **parts,
    )
    model.a.weight.data.fill_(1), model.b.weight.data.fill_(1)
    x = torch.randn(128, 2, 8, 8)
    x[::4, :, :2] += 30
    assert sqnr(placed(model, rounded(model, 7), list(x[:64].split(16))), model, [x[64:]]) > 30
