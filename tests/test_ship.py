"""`ship` chooses the fastest file that meets a target, and its verdict is of that file.

Tiny models are no faster in integers, so the clock is ours: each integer layer saves time.
"""

import copy
import json

import onnxruntime
import pytest
import torch
from scipy import stats
from torch import nn

import subgraph_extract as se
from subgraph_extract.analysis.samples import Side
from subgraph_extract.analysis.workspace import Workspace
from subgraph_extract.optimize import search, targets
from subgraph_extract.optimize.candidates import Files
from subgraph_extract.optimize.problem import LayerProblem
from subgraph_extract.optimize.ranges import RangeFitter

from .helpers import (
    Net,
    Small,
    by_extremes,
    close,
    images,
    llama,
    mlp,
    output,
    pt2e,
    sentences,
    served,
    sqnr,
    unchanged,
)
from .test_cli_data import Cached


@pytest.fixture(autouse=True)
def gains(monkeypatch):
    """By runtime, the share of the time that a file of integers saves."""

    def time(self, candidates, keeps_first=False):
        for x in candidates:
            x.ms = 1 - found[x.runtime.name] * x.integers

    monkeypatch.setattr(Files, "time", time)
    return (found := {"onnxruntime": 0.5, "openvino": 0.3})


def shipped(model, data, path, runtime="onnxruntime", **options):
    return se.ship(model, data, path, runtime=runtime, progress=False, **options)


def classifier():
    model = mlp(16, 32, 32, 4)
    model.layers[-1].bias.data.zero_()
    return model


def samples(count):
    return list(torch.randn(count, 16).split(32))


def agreement(first, second, data):
    x = torch.cat(data)
    return float((output(first, x).argmax(1) == output(second, x).argmax(1)).float().mean())


def outcomes(report):
    return [(row["name"], row["outcome"]) for row in report.summary["candidates"]]


def test_the_verdict_is_counted_on_the_file_with_samples_that_nothing_saw(path, monkeypatch):
    model, data, held_out, seen = classifier(), samples(128), samples(512), set()
    held_out[3][0] *= 30  # `quantize` would fit so unusual a sample.

    def noting(self, grids, batch, ends, call=RangeFitter._clipping):
        seen.add(batch.side.name)
        return call(self, grids, batch, ends)

    monkeypatch.setattr(RangeFitter, "_clipping", noting)
    with unchanged(model):
        report = shipped(model, data, path, agreement=0.9, validation_data=held_out * 2)
    facts, file = report.summary, served(path, "onnxruntime")
    assert (
        report and facts["verdict"] == "reached" and facts["reached"] and facts["task"] == "classes"
    )
    assert facts["score_after"] == pytest.approx(agreement(file, model, held_out))
    assert facts["samples_scored"] == 512 and seen - {"FIT"} == {"CHOOSE"}
    assert 0.9 < facts["score_at_least"] < agreement(file, model, samples(20000))
    assert facts["integer_layers"] == 3 and facts["speedup"] == 2
    assert json.loads(report.to_json())["bytes"] == path.stat().st_size
    assert len(repr(report).splitlines()) == 7 and [x.name for x in path.parent.iterdir()] == [
        path.name
    ]


@pytest.mark.parametrize("count, judged", [(32, 8), (256, 128), (640, 512)])
def test_few_samples_weaken_the_verdict_and_not_the_file(count, judged, path):
    model = Net(lambda m, x: m.inner(x) + 9 * x[:, :4].sign(), inner=classifier())
    facts = shipped(model, samples(count), path, agreement=0.98, task="labels").summary
    assert facts["samples_scored"] == judged and facts["integer_layers"] == 3 and facts["ok"]
    assert facts["verdict"] == ("reached" if judged > 160 else "likely")
    assert facts["reached"] or facts["samples_needed"] == pytest.approx(160, abs=20)


@pytest.mark.parametrize("seed", range(5))
def test_large_batches_leave_enough_to_fit(seed):
    workspace = Workspace(model := classifier(), model)
    data = torch.randn(513, 16, generator=torch.Generator().manual_seed(seed)).split(128)
    with workspace.loaded(data, None, None, [Side.JUDGE, Side.CHOOSE], for_a_verdict=True):
        assert list(map(workspace.samples.count, Side)) == [96, 32, 385]


def test_data_without_objects_shows_nothing(path):
    model = Net(
        lambda m, x: (m.inner(x).view(-1, 2, 2) - 9, x.view(-1, 4, 4)[:, :2]), inner=classifier()
    )
    with pytest.raises(se.ExtractionError, match="no object"):
        shipped(model, samples(64), path, agreement=0.9, task="detections")
    assert targets.Ratio.mean([], 0.0).least(0.05) == 0


def test_a_runtime_that_cannot_load_the_model_does_not_compete(path, gains):
    model = Net(lambda m, x: m.inner(x).squeeze(), inner=mlp(16, 1))
    assert (
        shipped(model, samples(64), path, None, output_sqnr=10).summary["runtime"] == "onnxruntime"
    )
    gains["onnxruntime"] = 0
    assert shipped(model, samples(64), path, output_sqnr=10)


def test_a_prepared_model_needs_its_observers_off(path):
    from torchao.quantization.pt2e import disable_observer

    model = pt2e(Small(), x := images(32), qat=True, convert=False)
    with pytest.raises(se.ExtractionError, match="disable_observer"):
        shipped(model, [x], path, output_sqnr=20)
    assert shipped(model.apply(disable_observer), [x], path, output_sqnr=20).summary[
        "integer_layers"
    ]


def fragile():
    """Its middle layer's result is a small difference of large inputs."""
    parts = {"first": nn.Linear(16, 64), "middle": nn.Linear(16, 4), "last": nn.Linear(64, 4)}
    parts["middle"].weight.data -= parts["middle"].weight.data.mean(1, keepdim=True)
    return Net(lambda m, x: m.last(m.first(x).relu()) + m.middle(x + 60 * x[:, :1]), **parts)


def test_only_what_the_target_needs_goes_back_to_float(path):
    report = shipped(model := fragile(), samples(256), path, output_sqnr=30)
    assert [row["name"] for row in report if row["change"] == "back to float"] == ["middle"]
    assert report.summary["integer_layers"] == 2 and report.summary["proved"]
    assert sqnr(served(path, "onnxruntime"), model, samples(512)) > 30
    html = report.to_html()
    assert (
        html.count("<circle") == 3
        and "(chosen)" in html
        and html.count("has an integer kernel") == 1
    )


def test_after_a_miss_a_safer_file_is_judged_with_less_risk(path, monkeypatch):
    risks, least = [], targets.Ratio.least
    monkeypatch.setattr(targets.Target, "expect", lambda *_: 99.0)
    monkeypatch.setattr(targets.Ratio, "least", lambda x, *y: risks.append(y[0]) or least(x, *y))
    report = shipped(fragile(), samples(640), path, output_sqnr=30)
    assert outcomes(report)[1:] == [
        ("integers", "missed the target"),
        ("1 layer in float", "chosen"),
    ]
    assert report.summary["reached"] and sum(set(risks)) <= 0.05


def test_a_file_that_fails_its_proof_gives_way(path, monkeypatch):
    def failing(source, *others, prove=search.prove):
        proof = prove(source, *others)
        proof.summary |= {"ok": False, "cause": "a test"} if source.program.quantizers else {}
        return proof

    monkeypatch.setattr(search, "prove", failing)
    report = shipped(classifier(), samples(64), path, output_sqnr=10)
    assert report and outcomes(report)[:2] == [
        ("float", "chosen"),
        ("integers", "failed its proof"),
    ]


def test_when_float_wins_the_advice_holds(path, gains):
    model, data = mlp(16, 4), samples(256)
    gains["openvino"] = 0
    report = shipped(model, data, path, output_sqnr=70)
    assert report and not report.summary["integer_layers"] and "FLOAT" in repr(report)
    allowed = int(report.summary["speed"].split("output_sqnr of ")[1].split()[0])
    assert shipped(model, data, path, output_sqnr=allowed).summary["integer_layers"]
    gains |= {"onnxruntime": 0.02, "openvino": 0.3}
    assert "In openvino" in shipped(model, data, path, output_sqnr=20).summary["speed"]
    assert shipped(model, data, path, None, output_sqnr=20).summary["runtime"] == "openvino"
    gains["openvino"] = -1
    assert "at best" in shipped(model, data, path, output_sqnr=20).summary["speed"]


def test_a_target_that_nothing_meets(path):
    report = shipped(model := classifier(), samples(64), path, output_sqnr=250)
    assert not report and report.summary["verdict"] == "missed" and "MISSED" in repr(report)
    close(served(path, "onnxruntime")(x := torch.randn(3, 16)), model(x))


def test_a_metric_gets_the_file_a_few_times(path):
    model, fresh, kinds = Net(lambda m, x: {"y": m.inner(x)}, inner=fragile()), samples(256), []

    def metric(candidate):
        kinds.append(type(candidate).__name__)
        assert next(candidate.parameters()).is_cpu
        return -float(
            (candidate.eval()(x=torch.cat(fresh))["y"] - model(torch.cat(fresh))["y"]).abs().mean()
        )

    facts = shipped(model, samples(128), path, metric=metric, max_drop=0.01).summary
    assert (
        facts["reached"] and facts["metric_calls"] == len(kinds) <= 8 and set(kinds[1:]) == {"File"}
    )
    assert facts["integer_layers"] == 2 and facts["score_after"] >= -0.01


def test_with_labels_the_drop_is_of_accuracy(path):
    model, (data, held_out) = classifier(), (samples(128), samples(512))

    def labelled(batches):
        return [[x, output(model, x + 0.3 * torch.randn_like(x)).argmax(1)] for x in batches]

    pairs = labelled(held_out)
    facts = shipped(model, labelled(data), path, max_drop=0.05, validation_data=pairs).summary
    x, labels = map(torch.cat, zip(*pairs, strict=True))
    for key, each in (("float_accuracy", model), ("score_after", served(path, "onnxruntime"))):
        assert facts[key] == pytest.approx(
            float((output(each, x).argmax(1) == labels).float().mean())
        )
    assert facts["reached"] and facts["integer_layers"] == 3
    assert facts["float_accuracy"] - facts["score_after"] < facts["drop_at_most"] <= 0.05
    hits = round(facts["score_after"] * len(x))
    assert facts["score_at_least"] < stats.beta.ppf(0.05, hits, len(x) - hits + 1)
    with pytest.raises(se.ExtractionError, match="chance"):
        shipped(model, [(x, (y + 1) % 4) for x, y in pairs], path, max_drop=0.05)


def test_a_task_of_ones_own(path):
    def near(expected, actual):
        return (expected - actual).abs().amax(1) < 0.004

    model, held_out = classifier(), samples(64)
    facts = shipped(
        model, samples(64), path, agreement=0.3, task=near, validation_data=held_out
    ).summary
    x = torch.cat(held_out)
    assert facts["task"] == "near"
    assert facts["score_after"] == float(
        near(output(model, x), served(path, "onnxruntime")(x)).float().mean()
    )


@pytest.mark.parametrize("with_twin", [False, True])
def test_heads_that_are_not_served_are_dropped(with_twin, path):
    model = Net(
        lambda m, x: {"aux": m.aux(x), "logits": m.inner(x)}, inner=classifier(), aux=fragile()
    )
    twin, data = by_extremes(model, samples(64)) if with_twin else None, samples(64)
    report = shipped(model, data, path, output_sqnr=15, outputs=["logits"], quantized=twin)
    assert [x.name for x in onnxruntime.InferenceSession(path).get_outputs()] == ["logits"]
    assert report.summary["integer_layers"] == 3 == len(report.summary["steps"]["proof"]["layers"])
    assert sqnr(served(path, "onnxruntime"), model.inner, data) > 15


def test_a_model_that_fixes_its_batch_gets_a_batch_of_one(path):
    def metric(candidate):
        return float(candidate(torch.zeros(5, 64)).shape == (5, 64))

    report = shipped(Cached(), list(torch.rand(21, 64).split(8)), path, metric=metric, max_drop=0)
    assert report and "only takes a batch of 1" in str(report)
    assert onnxruntime.InferenceSession(path).get_inputs()[0].shape == [1, 64]


def test_sizes_that_vary_in_the_data_are_free(path):
    data = [sentences(4, n) | {"attention_mask": torch.ones(4, n).long()} for n in range(4, 12)]
    facts = shipped(llama(1), data, path, agreement=0.9, task="embeddings").summary
    assert facts["ok"] and facts["integer_layers"] == 8 and facts["batch"] is None
    assert served(path, "onnxruntime")(*[torch.ones(3, 17).long()] * 2).shape == (3, 17, 50)


def trained_with_quantizers(bits):
    model, data = classifier(), samples(256)
    twin, x = by_extremes(model, data, bits), torch.cat(data)
    optimizer = torch.optim.Adam(twin.parameters(), 3e-3)
    for _ in range(60):
        nn.functional.cross_entropy(twin(x), x[:, :4].argmax(1)).backward()
        optimizer.step(), optimizer.zero_grad()
    return model, twin, data


@pytest.mark.parametrize("bits", [2, 8])
def test_a_trained_model_is_its_own_truth(bits, path):
    model, trained, data = trained_with_quantizers(bits)
    assert shipped(trained, data, path, agreement=0.97).summary["integer_layers"] == 3
    assert agreement(served(path, "onnxruntime"), trained, samples(2048)) > 0.97
    with pytest.raises(se.ExtractionError, match="its own truth"):
        shipped(model, data, path, agreement=0.9, quantized=trained)


def test_a_calibrated_twin_is_a_twin(path):
    model, data = classifier(), samples(128)
    twin = se.calibrate(model, by_extremes(model, data, 2), data, progress=False)
    assert shipped(model, data, path, output_sqnr=3, quantized=twin)


def test_a_runtime_that_is_not_here(path, monkeypatch):
    monkeypatch.undo()
    facts = shipped(classifier(), samples(64), path, "tensorrt", output_sqnr=20).summary
    assert facts["ok"] and facts["integer_layers"] == 3 and facts["speedup"] is None
    assert "not in tensorrt" in facts["measured_on"] and "not measured" in facts["speed"]


def test_a_stopped_run_goes_on(path, tmp_path, monkeypatch):
    given = copy.deepcopy(classifier()), samples(64), path
    first = shipped(*given, output_sqnr=20, resume=tmp_path / "work").summary
    monkeypatch.setattr(LayerProblem, "solve", pytest.fail)
    assert shipped(*given, output_sqnr=20, resume=tmp_path / "work").summary == first


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "one target"),
        ({"agreement": 0.9, "task": "boxes"}, "detections"),
        ({"agreement": 0.9, "task": "pixels"}, "each position"),
        ({"agreement": 0.9, "task": "detections"}, "DETR"),
        ({"output_sqnr": 9, "task": "classes"}, "what agreement means"),
        ({"max_drop": 0.01}, "label"),
        ({"max_drop": 2}, "0.01"),
        ({"agreement": 0.9, "outputs": ["logit"]}, "'output'"),
        ({"agreement": 0.9, "dynamic_axes": {"y": [1]}}, "no input"),
        ({"agreement": 0.9, "runtime": "tvm"}, "openvino"),
        ({"agreement": 0.9, "path": "no/such/folder.onnx"}, "Cannot write"),
        ({"agreement": 0.9, "data": [torch.ones(8, 16)]}, "constant"),
    ],
)
def test_bad_input_is_refused_before_any_work(options, message, path, monkeypatch):
    monkeypatch.setattr(search.Search, "_climb", pytest.fail)
    with pytest.raises(se.ExtractionError, match=message):
        shipped(**{"model": classifier(), "data": samples(32), "path": path} | options)
    assert not path.exists()


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.log_softmax(1)], ids=["bare", "axis"])
def test_a_model_that_squeezes_one_sample_away_is_shipped(finish, path):
    model = Net(lambda m, x: finish(m.a(x[..., None].squeeze())), a=classifier())
    report = shipped(model, list(torch.randn(258, 16).split(43)), path, agreement=0.8)
    assert report and report.summary["batch"] is None and "on one batch" in report.summary["speed"]
    assert agreement(served(path, "onnxruntime"), model, samples(256)) > 0.8


@pytest.mark.parametrize("steps", [8, 12])
@pytest.mark.parametrize("pool", [lambda y: y, lambda y: y[-1]], ids=["steps", "last"])
def test_steps_of_time_are_not_counted_as_samples(pool, steps, path):
    model = Net(lambda m, x: m.b(pool(m.a(x)[0])), a=nn.LSTM(4, 6), b=nn.Linear(6, 3))
    with pytest.raises(se.ExtractionError, match="along its second axis"):
        shipped(model, list(torch.randn(4, steps, 8, 4)), path, output_sqnr=20)


def test_a_model_that_mixes_its_samples_is_shipped(path):
    model = Net(lambda m, x: m.a(x - x.mean(0)), a=classifier())
    assert shipped(model, samples(256), path, output_sqnr=20)
