"""What the steps share: the tapes, the split of the data, and the model's history."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract import frontends
from subgraph_extract.analysis.samples import Side
from subgraph_extract.analysis.workspace import Workspace
from subgraph_extract.extract.placement import History

from .helpers import Small, by_extremes, calibrated, images, randomised, rounded, sqnr
from .test_cli import SMALL
from .test_placement import placed


def firsts(batches):
    """Each sample is known by its first value."""
    return [value for x in batches for value in x.flatten(1)[:, 0].tolist()]


def split(model, quantized, data, validation=None):
    workspace = Workspace(model, quantized)
    with workspace.loaded(data, validation, None, [Side.JUDGE, Side.CHOOSE]):
        return [firsts(x.load() for x in workspace.samples.on(side)) for side in Side]


def test_ship_records_each_model_at_most_three_times(run, monkeypatch):
    counts, record = collections.Counter(), frontends._run

    def counting(model, *arguments):
        counts[type(model).__name__, len(model.state_dict())] += 1
        return record(model, *arguments)

    monkeypatch.setattr(frontends, "_run", counting)
    np.save("data.npy", images(32).numpy())
    options = "--runtime onnxruntime --output-sqnr 60 --output m.onnx"
    report = run(f"ship {SMALL} --quantize int8 --data data.npy {options}")
    assert report["steps"]["recover"]["calibrations"] > 1
    assert len(counts) == 2 and max(counts.values()) <= 3, counts


def test_ship_fits_nothing_on_the_samples_that_judge(run, monkeypatch):
    import nncf

    from subgraph_extract.optimize.targets import Target

    fitted, judged, quantize, score = [], [], nncf.quantize, Target.score

    def quantizing(model, data, **options):
        fitted.extend(firsts(data.get_inference_data()))
        return quantize(model, data, **options)

    def scoring(self, *arguments):
        judged.extend(firsts(x.load() for x in self.batches))
        return score(self, *arguments)

    monkeypatch.setattr(nncf, "quantize", quantizing)
    monkeypatch.setattr(Target, "score", scoring)
    np.save("data.npy", images(32).numpy())
    options = "--runtime onnxruntime --output-sqnr 5 --output m.onnx"
    run(f"ship {SMALL} --quantize int8 --data data.npy {options}")
    assert fitted and judged and set(fitted).isdisjoint(judged)


@pytest.mark.parametrize("size", [1, 8, 96])
def test_copies_of_a_sample_stay_on_one_side(size):
    model, x = Small(), images(32)
    data = list(torch.cat([x, x.flip(0), x])[torch.randperm(96)].split(size))
    sides = split(model, rounded(model), data)
    assert all(sides) and sum(map(len, sides)) == 96 and sum(len(set(x)) for x in sides) == 32


def test_the_order_of_the_batches_does_not_matter():
    model, data = Small(), [images(4) for _ in range(8)]
    first, second = (list(map(set, split(model, rounded(model), x))) for x in (data, data[::-1]))
    assert first == second


def test_validation_samples_that_are_also_in_the_data_do_not_judge():
    model, data, other = Small(), [images(4) for _ in range(8)], images(4)
    assert split(model, rounded(model), data, [data[0], other])[2] == firsts([other])


@pytest.mark.parametrize("size", [4, 64])
def test_what_an_earlier_call_fitted_does_not_judge(size, tmp_path):
    model, x = Small(), images(64)
    se.save(placed(model, rounded(model, 7), list(x[:48].split(16))), file := tmp_path / "m.pt")
    fitted = split(model, rounded(model), list(x[:48].split(16)))
    judged = split(model, se.load(model, file), list(x.split(size)))[2]
    assert judged and set(judged).isdisjoint(fitted[0] + fitted[1])


def test_a_report_says_when_all_that_judges_was_fitted_before():
    model, data = Small(), [images(8) for _ in range(4)]
    first = calibrated(model, rounded(model, 7), data, validation_data=[images(8)])
    summary = se.recover(model, first, data, output_sqnr=1, progress=False).recovery_report.summary
    assert "an earlier call fitted" in summary["measured_on"]


@pytest.fixture(scope="module")
def rescaled():
    """With channel scales that `retarget` moved into the weights."""
    from benchmarks.models import seven_bit

    torch.manual_seed(0)
    units = [nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16)]
    model = randomised(nn.Sequential(*units, nn.ReLU(), nn.Conv2d(16, 8, 1)))
    model[1].weight.data *= torch.logspace(-1, 0.5, 16)
    data = [images(8) for _ in range(4)]
    return model, placed(model, seven_bit(model, torch.cat(data)), data), data


def test_save_keeps_the_history(rescaled, tmp_path):
    model, result, _ = rescaled
    se.save(result, tmp_path / "m.safetensors")
    kept = History.of(se.load(model, tmp_path / "m.safetensors"))
    assert kept.to_json() == History.of(result).to_json()
    assert kept.runtime == "onnxruntime" and len(kept.fitted_on) == 24
    assert kept.rescalings["0"].outputs.max() > 5


def test_a_weight_is_not_blamed_for_the_scales_that_moved_into_it(rescaled):
    model, result, data = rescaled
    row = se.sensitivity(model, result, data)["0.weight"]
    assert row["output_sqnr"] > sqnr(result, model, data) + 3


def test_no_quantizer_is_blamed_for_more_than_the_whole_error():
    """The second weight's error makes up for that of the first."""
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.Conv2d(3, 3, 1, bias=False)).eval()
    quantized, data = rounded(model, 8), [images(8)]
    for layer, gain in zip(quantized, (1.3, 1 / 1.3), strict=True):
        layer.parametrizations.weight.original.data *= gain
        layer.parametrizations.weight[0].scale *= gain
    for row in se.sensitivity(model, quantized, data):
        assert row["output_sqnr"] >= sqnr(quantized, model, data) - 0.01


def test_export_does_not_advise_retarget_for_what_recover_removed(path):
    model, data = Small(), [images(8) for _ in range(4)]
    result = placed(model, by_extremes(model, data), data)
    first = next(k for k, x in se.trace(result, data[0]).quantizers.items() if x.role != "weight")
    with pytest.warns(UserWarning, match="will run in float") as caught:
        se.export_onnx(
            se.place(result, data[0], {first: None}), data[0], path, runtime="onnxruntime"
        )
    assert not any("retarget" in str(x.message) for x in caught)
