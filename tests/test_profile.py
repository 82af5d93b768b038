"""`profile` as a gate. The clock is ours, so that nothing depends on the machine."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.support import timing

from .helpers import LAYERS, Small, images, mlp
from .test_cli import SMALL


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """By layer or by the shape of a call's weight, its seconds. "all" multiplies everything."""

    def seconds(work, device, repeats=1):
        called = getattr(work, "func", None)
        layer = getattr(called, "layer", None)
        shape = getattr(layer or called, "weight_shape", None)
        return times["all"] * times.get(layer and layer.name, 1.0) * times.get(shape, 1.0)

    monkeypatch.setattr(timing, "seconds", seconds)
    return (times := {"all": 1e-3})


def test_a_slower_layer_fails_and_a_busy_machine_does_not(clock, tmp_path):
    model, x = Small(), images()
    (file := tmp_path / "base.json").write_text(se.profile(model, x).to_json(), "utf-8-sig")
    baseline = se.Report.load(file)
    assert baseline.ok and [row["name"] for row in baseline] == LAYERS
    assert {"machine", "threads", "versions"} <= baseline.summary.keys()
    clock["all"] *= 1.6
    assert se.profile(model, x, baseline=file).ok
    clock["up"] = 1.5
    report = se.profile(model, x, baseline=baseline)
    assert not report.ok and [row["name"] for row in report if not row["ok"]] == ["up"]
    assert report["up"]["slowdown"] == pytest.approx(1.5)
    baseline.summary["threads"] += 1
    report = se.profile(model, x, baseline=baseline)
    assert (
        report.ok
        and "only parity" in report.summary["baseline"]
        and "threads" in report.summary["baseline"]
    )


def test_a_layer_that_got_faster_raises_no_alarm(clock):
    """In the baseline, both the layer and its bare call waited for memory."""
    model, x = mlp(4, 6, 2), torch.randn(2, 4)
    clock[6, 4], clock["layers.0"] = 20, 0.5
    baseline = se.profile(model, x)
    clock[6, 4], clock["layers.0"] = 1, 1
    assert se.profile(model, x, baseline=baseline).ok


def test_a_layer_that_has_gone_is_named(clock):
    baseline = se.profile(mlp(4, 6, 2), x := torch.randn(2, 4))
    said = se.profile(mlp(4, 6), x, baseline=baseline).summary["baseline"]
    assert "lacks 1 of its layers, such as 'layers.2'" in said


def test_parity_is_part_of_it():
    assert not se.profile(Small(), images(), batchnorm="folded", tolerance=0).ok


def test_the_commands_status(run, clock):
    Path("base.json").write_text(json.dumps(run(f"profile {SMALL}")), "utf-16")
    assert run(f"profile {SMALL} --baseline base.json")["ok"]
    some = run(f"profile {SMALL} --layers fc --baseline base.json")
    assert some["slowdown"] == pytest.approx(1) and "lacks" not in some["baseline"]
    clock["fc"] = 2
    assert not run(f"profile {SMALL} --baseline base.json", 1)["ok"]


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "not a report"),
        ("[]", "not a report"),
        ('{"version": 2, "layers": [], "skipped": {}}', "later"),
    ],
)
def test_what_is_no_report(content, message, tmp_path):
    (file := tmp_path / "a.json").write_text(content)
    with pytest.raises(se.ExtractionError, match=message):
        se.Report.load(file)


def test_a_baseline_is_compared_only_where_it_had_the_same_work():
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1)), torch.randn(1, 3, 8, 8)
    baseline = se.profile(model, x)
    for other in (nn.Sequential(model), x), (model, x[..., :4]):
        with pytest.raises(se.ExtractionError, match="no layer with the name and the input shape"):
            se.profile(*other, baseline=baseline)
    longer = se.profile(model.append(nn.Conv2d(3, 3, 1)), x, baseline=baseline)
    assert "no time for 1 of the layers, such as '1'" in longer.summary["baseline"]
    assert not longer.ok and longer.summary["slowdown"] == pytest.approx(2)
    folded = se.profile(model, x, batchnorm="folded", baseline=baseline)
    assert "only parity" in folded.summary["baseline"] and "frozen" in folded.summary["baseline"]
    wider = se.profile(model.double(), x.double(), baseline=baseline)
    assert "only parity" in wider.summary["baseline"] and "float32" in wider.summary["baseline"]


def test_a_model_with_a_nan_weight_does_not_pass():
    model = mlp(4, 4, 2)
    model.layers[0].weight.data[0, 0] = torch.nan
    report = se.profile(model, torch.randn(2, 4))
    assert not report.ok and [row["ok"] for row in report] == [False, False]


@pytest.mark.parametrize("load_then, load_now", [(1, 1.6), (1.6, 1)])
def test_a_load_on_one_layer_neither_raises_an_alarm_nor_hides_one(load_then, load_now, clock):
    """The load is on the layer and on its bare call, which has a weight of the same shape."""
    model, x = mlp(4, 6, 2), torch.randn(2, 4)
    clock[6, 4] = load_then
    baseline = se.profile(model, x)
    clock[6, 4] = load_now
    assert se.profile(model, x, baseline=baseline).ok
    clock["layers.0"] = 1.5
    assert [row["ok"] for row in se.profile(model, x, baseline=baseline)] == [False, True]


def test_a_bare_call_excuses_neither_a_larger_kernel_nor_any_slowdown(clock):
    def profiled(size, baseline=None):
        model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, size, padding="same"))
        return se.profile(model, images(), baseline=baseline)

    baseline, clock[4, 4, 3, 3] = profiled(1), 1.5
    assert [row["ok"] for row in profiled(3, baseline)] == [True, False]
    clock[4, 3, 1, 1] = 3
    assert [row["ok"] for row in profiled(1, baseline)] == [False, True]
