"""What the steps share: the tapes, the split of the data, and the model's history."""

import collections
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import subgraph_extract as se
from benchmarks.models import seven_bit
from subgraph_extract import frontends
from subgraph_extract.analysis.samples import Side
from subgraph_extract.analysis.workspace import Workspace
from subgraph_extract.deploy import runtimes
from subgraph_extract.extract.placement import Edit, Entry, History, Rescaling
from subgraph_extract.optimize.calibrate import calibrated as calibrated_placement
from subgraph_extract.optimize.journal import Journal
from subgraph_extract.optimize.ranges import RangeFitter
from subgraph_extract.optimize.retarget import retargeted

from .helpers import (
    Net,
    Small,
    by_extremes,
    calibrated,
    close,
    images,
    nncf_quantized,
    output,
    randomised,
    rounded,
    sqnr,
)
from .test_cli import SMALL
from .test_placement import placed


def firsts(batches):
    """Each sample is known by its first value."""
    return [value for x in batches for value in x.flatten(1)[:, 0].tolist()]


def split(model, quantized, data, validation=None):
    workspace = Workspace(model, quantized)
    with workspace.loaded(data, validation, None, [Side.JUDGE, Side.CHOOSE]):
        return [firsts(x.load() for x in workspace.samples.on(side)) for side in Side]


@pytest.mark.parametrize("scheme, models", [("int8", 1), ("w4a8", 2)])
def test_ship_records_each_model_at_most_three_times(scheme, models, run, monkeypatch):
    counts, record = collections.Counter(), frontends._run

    def counting(model, *arguments):
        counts[type(model).__name__, len(model.state_dict())] += 1
        return record(model, *arguments)

    monkeypatch.setattr(frontends, "_run", counting)
    np.save("data.npy", images(32).numpy())
    options = "--runtime onnxruntime --output-sqnr 60 --output m.onnx"
    report = run(f"ship {SMALL} --quantize {scheme} --data data.npy {options}")
    assert len(report["candidates"]) > 1
    assert len(counts) == models and max(counts.values()) <= 3, counts


def test_ship_fits_nothing_on_the_samples_that_judge(run, monkeypatch):
    import nncf

    from subgraph_extract.optimize.targets import Target

    fitted, judged, quantize, score = [], [], nncf.quantize, Target.judge

    def quantizing(model, data, **options):
        fitted.extend(firsts(data.get_inference_data()))
        return quantize(model, data, **options)

    def scoring(self, *arguments):
        judged.extend(firsts(x.load() for x in self.workspace.samples.on(Side.JUDGE)))
        return score(self, *arguments)

    monkeypatch.setattr(nncf, "quantize", quantizing)
    monkeypatch.setattr(Target, "judge", scoring)
    np.save("data.npy", images(32).numpy())
    options = "--runtime onnxruntime --output-sqnr 5 --output m.onnx"
    run(f"ship {SMALL} --quantize w4a8 --data data.npy {options}")
    assert fitted and judged and set(fitted).isdisjoint(judged)


@pytest.mark.parametrize("size", [1, 8, 96])
def test_copies_of_a_sample_stay_on_one_side(size):
    model, x = Small(), images(32)
    data = list(torch.cat([x, x.flip(0), x])[torch.randperm(96)].split(size))
    sides = split(model, rounded(model), data)
    assert all(sides) and sum(len(set(x)) for x in sides) == 32
    assert all(len(held_out) == len(set(held_out)) for held_out in sides[1:])


def test_a_sample_is_the_same_at_any_padding():
    class Tagger(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    def padded(x, length):
        mask = (torch.arange(length) < 3).long().expand(len(x), -1)
        return {"x": torch.cat([x, torch.randn(len(x), length - 3, 4)], 1), "attention_mask": mask}

    x, workspace = torch.randn(32, 3, 4), Workspace(model := Tagger(4, 2), rounded(model))
    data = [padded(part, n) for n in (4, 6) for part in x[torch.randperm(32)].split(4)]
    with workspace.loaded(data, None, None, [Side.JUDGE]):
        sides = [set(firsts(b.load()["x"] for b in workspace.samples.on(side))) for side in Side]
    assert sides[2] and sum(map(len, sides)) == 32


def test_copies_stay_together_where_batches_cannot_be_cut():
    model, x = Net(lambda m, x: m.a(x.view(4, 3, 8, 8)), a=Small()), images(64)
    data = [*x.split(4), *x[2:34].split(4)]
    assert sum(len(set(side)) for side in split(model, rounded(model), data)) == 64


def test_the_order_of_the_batches_does_not_matter():
    model, data = Small(), [images(4) for _ in range(8)]
    first, second = (list(map(set, split(model, rounded(model), x))) for x in (data, data[::-1]))
    assert first == second


def test_validation_samples_that_are_also_in_the_data_do_not_judge():
    model, data, other = Small(), [images(4) for _ in range(8)], images(4)
    assert split(model, rounded(model), data, [*data, other])[2] == firsts([other])


@pytest.mark.parametrize("size", [4, 64])
def test_what_an_earlier_call_fitted_does_not_judge(size, tmp_path):
    model, x = Small(), images(64)
    se.save(placed(model, rounded(model, 7), list(x[:48].split(16))), file := tmp_path / "m.pt")
    fitted = split(model, rounded(model), list(x[:48].split(16)))
    judged = split(model, se.load(model, file), list(x.split(size)))[2]
    assert judged and set(judged).isdisjoint(fitted[0] + fitted[1])


def test_a_report_says_when_validation_data_was_fitted():
    model, data = Small(), [images(8) for _ in range(4)]
    summary = calibrated(
        model, rounded(model), data, validation_data=data
    ).calibration_report.summary
    assert "has no others" in summary["measured_on"] and summary["samples_measured"] == 32


def test_a_report_says_when_all_that_judges_was_fitted_before():
    model, data = Small(), [images(8) for _ in range(4)]
    first = calibrated(model, rounded(model, 7), data, validation_data=[images(8)])
    summary = se.recover(model, first, data, output_sqnr=1, progress=False).recovery_report.summary
    assert "an earlier call fitted" in summary["measured_on"]


def test_samples_that_were_fitted_before_show_no_target_reached():
    model, data = Small(), [images(32) for _ in range(8)]
    fresh = rounded(model, 7)
    fitted = calibrated(model, fresh, data, validation_data=[images(8)])
    results = [se.recover(model, x, data, output_sqnr=1, progress=False) for x in (fresh, fitted)]
    assert [x.recovery_report.summary["verdict"] for x in results] == ["reached", "likely"]


@pytest.fixture(scope="module")
def rescaled():
    """With channel scales that `retarget` moved into the weights."""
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


def test_the_next_step_on_a_workspace_knows_of_moved_scales(rescaled):
    model, _, data = rescaled
    workspace = Workspace(model, seven_bit(model, torch.cat(data)), without_branches=True)
    with torch.no_grad(), workspace.loaded(data, None, None, [Side.JUDGE]):
        fusion = runtimes.named("onnxruntime").fusion
        first, _ = retargeted(workspace, workspace.start, "onnxruntime", fusion, False)
        second, _ = calibrated_placement(
            workspace, first, ["bias", "rounding"], None, Journal(None, workspace), False
        )
        before, after = (sqnr(workspace.model(x), model, data) for x in (first, second))
    assert after > before


def test_a_second_retarget_adds_to_the_history():
    model, first, second = Small(), [images(16)], [images(16)]
    once = placed(model, rounded(model, 7), first)
    assert (
        History.of(placed(model, once, second, "openvino")).fitted_on > History.of(once).fitted_on
    )


def test_scales_that_move_twice_multiply():
    moved = Rescaling(None, torch.tensor([2.0])).then(Rescaling(*torch.tensor([[5.0], [3.0]])))
    assert [float(x) for x in moved] == [5, 6]


def test_a_weight_is_not_blamed_for_the_scales_that_moved_into_it(rescaled):
    model, result, data = rescaled
    row = se.sensitivity(model, result, data)["0.weight"]
    assert row["output_sqnr"] > sqnr(result, model, data) + 3


def test_no_quantizer_is_blamed_for_more_than_the_whole_error():
    """The two weights' errors cancel."""
    parts = {name: nn.Conv2d(3, 3, 1, bias=False) for name in "abc"}
    model, data = Net(lambda m, x: m.a(x) - m.b(x) + m.c(x), **parts), [images(8)]
    model.b.load_state_dict(model.a.state_dict())
    quantized = rounded(model, 3)
    quantized.c = rounded(model.c, 8)
    for row in se.sensitivity(model, quantized, data):
        assert row["output_sqnr"] >= sqnr(quantized, model, data) - 0.01
        assert ("cancel" in row["note"]) == (row["name"] != "c.weight")


def test_a_batch_that_takes_another_branch_is_recorded():
    parts = {name: nn.Conv2d(3, 3, 1) for name in "ab"}
    model = Net(lambda m, x: m.a(x) if x.mean() > 0 else m.b(x), **parts)
    report = se.compare(model, rounded(model), [images() + 1, images() - 1])
    assert [row["name"] for row in report] == ["a", "b"]


def test_export_does_not_advise_retarget_for_what_recover_removed(path):
    model, data = Small(), [images(8) for _ in range(4)]
    result = placed(model, by_extremes(model, data), data)
    first = next(k for k, x in se.trace(result, data[0]).quantizers.items() if x.role != "weight")
    with pytest.warns(UserWarning, match="will run in float") as caught:
        se.export_onnx(
            se.place(result, data[0], {first: None}), data[0], path, runtime="onnxruntime"
        )
    assert not any("retarget" in str(x.message) for x in caught)


def test_quantizers_that_no_gradient_reaches_are_told_apart():
    def forward(m, x):
        return m.main(x) + m.coarse(x).sign() + m.fine(x).sign()

    model = Net(forward, **{name: nn.Conv2d(3, 3, 1) for name in ("main", "coarse", "fine")})
    quantized = rounded(model, 8)
    quantized.coarse = rounded(model.coarse, 2)
    report = se.sensitivity(model, quantized, [images(64)])
    assert report["coarse.weight"]["share"] > 10 * report["fine.weight"]["share"] > 0


def test_a_new_calibration_step_is_one_file(tmp_path):
    package = shutil.copytree(Path(se.__file__).parent, tmp_path / "subgraph_extract")
    bias = (package / "optimize" / "step_bias.py").read_text()
    (package / "optimize" / "step_shift.py").write_text(bias.replace('"bias"', '"shift"'))
    code = (
        "import subgraph_extract as se; from tests.helpers import *; model = Small()\n"
        "better = calibrated(model, rounded(model), [images(16)], steps=['shift'])\n"
        "assert 'shift' in {row['steps'] for row in better.calibration_report}"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path, env=environment)


def test_a_batch_is_not_cut_into_parts_that_need_another_tape():
    """One file has to serve all the parts."""
    model = Net(lambda m, x: m.a(x) * (2 if x.size(0) < 16 else 1), a=nn.Conv2d(3, 3, 1))
    workspace = Workspace(model, rounded(model), without_branches=True)
    with workspace.loaded([images(16), images(16)], None, None, [Side.JUDGE]):
        assert len(workspace.routes) == 1 and workspace.samples.count(Side.JUDGE) == 16


def test_a_verdict_lends_none_of_its_samples_to_a_step():
    model, sides = Small(), []
    for for_a_verdict in (False, True):
        workspace = Workspace(model, rounded(model))
        with workspace.loaded([images(32)], None, None, [Side.JUDGE], for_a_verdict):
            sides.append(workspace.samples.nearest(Side.CHOOSE))
    assert sides == [Side.JUDGE, Side.FIT]


def test_the_history_keeps_the_processor(tmp_path):
    model, data = Small(), [images(16)]
    made = se.quantize(model, data, runtime="onnxruntime", processor="vnni", progress=False)
    se.save(made, tmp_path / "m.safetensors")
    assert History.of(se.load(model, tmp_path / "m.safetensors")).processor == "vnni"


def test_a_layer_that_reads_moved_scales_compares_with_its_float_twin(rescaled):
    model, result, data = rescaled
    assert se.sensitivity(model, result, data)["3.weight"]["output_sqnr"] > sqnr(
        result, model, data
    )
    made, read = (History.of(result).rescalings[name] for name in "03")
    assert torch.allclose(made.outputs * read.inputs, torch.ones(16))


def test_new_scales_win_over_an_earlier_edit_of_the_same_weight():
    model, data = Small(), [images(8) for _ in range(4)]
    workspace = Workspace(model, nncf_quantized(model, data, 4))
    with torch.no_grad(), workspace.loaded(data, None, None, [Side.JUDGE]):
        grid = workspace.program(workspace.start).quantizers["res.conv1.weight"].quantizer.grid
        wide = Entry("res.conv1.weight", grid.replace(scale=2 * grid.scale))
        given = workspace.start.then(Edit([wide])), ["scales", "rounding"], None
        best, _ = calibrated_placement(workspace, *given, Journal(None, workspace), False)
        result, batch = workspace.model(best, keeps_kind=True), workspace.samples.batches[0]
        close(output(result, batch.load()), workspace.replaying(best)(batch)[0])


def test_a_batch_of_another_rank_is_recorded_again():
    model = Net(lambda m, x: m.a(x) * x.dim(), a=nn.Linear(4, 4))
    workspace = Workspace(model, quantized := rounded(model))
    for batch in workspace.stream([torch.randn(2, 4), torch.randn(2, 3, 4)], None):
        close(workspace.replaying(workspace.start)(batch)[0], quantized(batch.load()))


def test_an_unusual_sample_that_is_fitted_is_checked_for_clipping_too(monkeypatch):
    sides, surprises = set(), RangeFitter._surprises

    def noting(self, grids):
        sides.update(batch.side for batch in self.batches)
        return surprises(self, grids)

    monkeypatch.setattr(RangeFitter, "_surprises", noting)
    model, x = Net(lambda m, x: m.a(x), a=nn.Linear(16, 4)), torch.randn(64, 16)
    for row in range(len(x)):  # Until the split holds it out.
        (data := x.clone())[row] *= 30
        result = se.quantize(model, [data], runtime="onnxruntime", progress=False)
        if "unusual" in result.quantization_report.summary["measured_on"]:
            break
    assert Side.JUDGE in sides
