"""`recover` reaches a target on new data, and a stopped run goes on to the same result."""

import copy

import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.optimize.problem import LayerProblem
from subgraph_extract.optimize.targets import Target

from .helpers import (
    Rounder,
    Small,
    calibrated,
    images,
    mlp,
    nncf_quantized,
    output,
    pt2e,
    rounded,
    sqnr,
    unchanged,
)
from .test_placement import placed


def samples(batches):
    return [torch.randn(32, 16) for _ in range(batches)]


@pytest.fixture(scope="module")
def damaged():
    """Of its three activation quantizers, only the middle one is far too coarse."""
    torch.manual_seed(0)
    model = mlp(16, 32, 32, 32, 10)
    model.layers[-1].bias.data.zero_()
    quantized = rounded(model, 8)
    for index, scale in ((1, 0.03), (3, 0.4), (5, 0.004)):
        quantized.layers[index] = nn.Sequential(nn.GELU(), Rounder(scale)).eval()
    return model, quantized, samples(8)


def recovered(*arguments, **options):
    return se.recover(*arguments, progress=False, **options)


def agreement(first, second, data):
    x = torch.cat(data)
    return float((output(first, x).argmax(1) == output(second, x).argmax(1)).float().mean())


def test_it_widens_only_the_culprit(damaged):
    model, quantized, data = damaged
    with unchanged(model, quantized):
        result = recovered(model, quantized, data, agreement=0.93)
    report, unseen = result.recovery_report, samples(64)
    assert agreement(quantized, model, unseen) < 0.93 <= agreement(result, model, unseen)
    assert report.summary["reached"] and [row["change"] for row in report] == [
        "16 bits",
        "calibrated",
    ]
    assert "layers.3" in report.rows[0]["label"] and report.rows[0]["gain"] > 6
    assert abs(report.summary["score_after"] - agreement(result, model, unseen)) < 0.03


def test_a_model_that_is_good_enough_stays_as_it_is(damaged):
    model, quantized, data = damaged
    result = recovered(model, quantized, data, output_sqnr=0)
    assert result is not quantized and not result.recovery_report.rows
    assert torch.equal(output(result, data[0]), output(quantized, data[0]))


def test_a_metric_is_called_few_times(damaged):
    model, quantized, data = damaged
    unseen, calls = samples(16), []

    def metric(candidate):
        calls.append(candidate)
        return agreement(candidate, model, unseen)

    result = recovered(model, quantized, data, metric=metric, max_drop=0.07)
    assert result.recovery_report.summary["metric_calls"] == len(calls) <= 8
    assert result.recovery_report.summary["reached"] and metric(result) >= 0.93


@pytest.mark.parametrize(
    "target, why", [({"output_sqnr": 200}, "every"), ({"agreement": 1}, "no number")]
)
def test_out_of_reach_and_already_calibrated(damaged, target, why):
    model, quantized, data = damaged
    source, unseen = calibrated(model, quantized, data), samples(8)
    result = recovered(model, source, data, **target)
    summary = result.recovery_report.summary
    assert not summary["reached"] and why in summary["obstacle"]
    assert sqnr(result, model, unseen) > sqnr(source, model, unseen)


@pytest.mark.parametrize("toolkit", ["nncf", "pt2e"])
def test_other_toolkits_low_bits_and_saving(toolkit, tmp_path):
    model, data = Small(), [images(4) for _ in range(8)]
    quantized = nncf_quantized(model, data, 4) if toolkit == "nncf" else pt2e(model, data[0])
    goal = sqnr(calibrated(model, quantized, data), model, data) + 6
    result = recovered(model, quantized, data, output_sqnr=goal)
    assert result.recovery_report.summary["verdict"] == "likely"
    assert sqnr(result, model, [images(4) for _ in range(16)]) > goal - 1
    se.save(result, tmp_path / "model")
    assert torch.equal(
        output(se.load(Small(), tmp_path / "model"), data[0]), output(result, data[0])
    )


@pytest.mark.parametrize("runtime", ["onnxruntime", "tensorrt"])
def test_with_a_runtime_lost_fusions_are_counted(runtime, path):
    model, data = Small(), [images(4) for _ in range(4)]
    source, counts = placed(model, nncf_quantized(model, data), data, runtime), []
    result = recovered(model, source, data, output_sqnr=200, runtime=runtime)
    for each in (source, result):
        se.export_onnx(each, data[0], path, runtime=runtime)
        proof = se.verify_onnx(each, data[1], path, runtime=runtime)
        assert proof.ok
        counts.append(proof.summary["integer_layers"])
    assert counts[0] - counts[1] == sum(row["lost_fusions"] for row in result.recovery_report)
    assert 2 * counts[1] >= counts[0] and "float" in result.recovery_report.summary["obstacle"]


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "one target"),
        ({"agreement": 0.9, "output_sqnr": 9}, "one target"),
        ({"agreement": 95}, "0.95"),
        ({"metric": len}, "max_drop"),
        ({"metric": lambda model: None, "max_drop": 1}, "one number"),
        ({"agreement": 0.9, "runtime": "onnx"}, "onnxruntime"),
    ],
)
def test_bad_targets(damaged, options, message):
    with pytest.raises(se.ExtractionError, match=message):
        recovered(*damaged, **options)


def test_few_samples_get_a_count_an_interval_and_a_warning(damaged):
    model, _, data = damaged
    with pytest.warns(UserWarning, match="Too few samples"):
        summary = se.compare(model, model, [data[0][:16]]).summary
    assert (summary["agreement"], summary["agreement_count"]) == (1, 16)
    assert summary["agreement_interval"] == pytest.approx([0.806, 1], abs=1e-3)


def test_advice_was_tried(damaged):
    model, quantized, data = damaged
    report = se.sensitivity(model, quantized, data[:1])
    worst = report.rows[0]
    mended = se.place(quantized, data[0], {worst["label"]: None})
    gain = sqnr(mended, model, data[:1]) - sqnr(quantized, model, data[:1])
    assert worst["gain"] == pytest.approx(gain, abs=0.01) and f"{gain:.1f} dB" in report.to_html()
    assert "note" not in report.summary
    assert "do not add up" in se.sensitivity(model, calibrated(*damaged), data).to_html()


CALLS = {
    "calibrate": lambda *x, **k: calibrated(
        *x, steps=["ranges", "scales", "rounding", "bias"], **k
    ),
    "recover": lambda *x, **k: recovered(*x, agreement=0.93, **k),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_stopped_run_goes_on_to_the_same_result(damaged, call, tmp_path, monkeypatch):
    solved, solve, data = [], LayerProblem.solve, damaged[2]

    def stopping(self, *arguments):
        if len(solved) == stop:
            raise KeyboardInterrupt
        solved.append(self.match.name)
        return solve(self, *arguments)

    monkeypatch.setattr(LayerProblem, "solve", stopping)
    stop = None
    expected, total = call(*damaged), len(solved)
    solved.clear()
    for stop in (1, total - 1):  # noqa: B007
        with pytest.raises(KeyboardInterrupt):
            call(*damaged, resume=tmp_path / "work")
    stop = None
    result = call(*damaged, resume=tmp_path / "work")
    assert len(solved) == total and torch.equal(output(result, data[0]), output(expected, data[0]))
    assert result.calibration_report.rows == expected.calibration_report.rows


def test_the_folder_of_another_run_is_refused(damaged, tmp_path):
    model, quantized, data = damaged
    calibrated(*damaged, resume=(folder := tmp_path / "work"))
    other = copy.deepcopy(quantized)
    other.layers[1][1].scale *= 2
    for message, arguments, options in [
        ("other data", (model, quantized, data[1:]), {}),
        ("another model", (model, other, data), {}),
        ("other options", damaged, {"steps": ["bias"]}),
    ]:
        with pytest.raises(se.ExtractionError, match=message):
            calibrated(*arguments, resume=folder, **options)
    with pytest.raises(se.ExtractionError, match="something else"):
        calibrated(*damaged, resume=tmp_path)


def test_after_a_missed_verdict_a_safer_model_is_judged(damaged, monkeypatch):
    first = recovered(*damaged, output_sqnr=20).recovery_report.summary
    judge, words = Target.judge, iter(["missed"])

    def strict_at_first(self, subject):
        verdict = judge(self, subject)
        return verdict._replace(word=next(words, verdict.word))

    monkeypatch.setattr(Target, "judge", strict_at_first)
    second = recovered(*damaged, output_sqnr=20).recovery_report.summary
    assert second["verdict"] != "missed" and second["widened"] > first["widened"]
