"""Whole models as files that load in both runtimes with default options, and their proof."""

import json
import subprocess
import sys
from collections import OrderedDict

import onnx
import pytest
import torch
import transformers
from timm.layers import Conv2dSame
from torch import nn

import subgraph_extract as se
from benchmarks.recipes import pt2e
from examples.models import UNet
from subgraph_extract.cli import main
from subgraph_extract.deploy import onnx_file

from .helpers import (
    LAYERS,
    Net,
    Rounder,
    Small,
    close,
    compressed,
    images,
    llama,
    mlp,
    nncf_quantized,
    output,
    randomised,
    rounded,
    sentences,
    seven_bit,
    tokens,
    whole,
)
from .test_onnx import run, stored_weights

both_runtimes = pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])


def signed_before_a_pool():
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1))
    return Net(lambda m, x: m.layers(x), layers=layers)


MODELS = {
    "unet": lambda x: seven_bit(UNet(4), x),
    "signed": lambda x: seven_bit(signed_before_a_pool(), x),
    "signed, 4 bits": lambda x: nncf_quantized(signed_before_a_pool(), [x], 4),
    "pt2e": lambda x: pt2e(UNet(4).eval(), x, bits=7),
    "same padding": lambda x: seven_bit(
        Net(
            lambda m, x: m.b(m.bn(m.a(x)).sin()),
            a=Conv2dSame(3, 8, 3, 2),
            bn=nn.BatchNorm2d(8),
            b=nn.Conv2d(8, 8, 1),
        ),
        x,
    ),
    "one layer": lambda x: nn.Sequential(Rounder(0.01), nn.Conv2d(3, 4, 1)),
    "two pairs": lambda x: nn.Sequential(
        nn.Conv2d(3, 4, 1), Rounder(0.4), Rounder(0.01), nn.Tanh()
    ),
    "float": lambda x: Small(),
}


@pytest.mark.parametrize("name", MODELS)
def test_files_load_and_are_proved_in_both_runtimes(name, path):
    model = MODELS[name](x := images(2, 16))
    se.export_onnx(model, x, path)
    close(run(path, x), model(x), 0.03)
    report = se.verify_onnx(model, x, path)
    assert report.ok and len(report) == len(se.trace(model, x).layers), report
    report = se.verify_onnx(model, x, path, runtime="openvino")
    assert report.ok, report


@both_runtimes
def test_batch_norms_are_folded_so_that_integer_kernels_run(runtime, path):
    model = seven_bit(Small(), x := images())
    counts = []
    for batchnorm in (None, "frozen"):
        se.export_onnx(model, x, path, batchnorm=batchnorm, signed=False)
        report = se.verify_onnx(model, x, path, runtime=runtime)
        assert report.ok and [row["name"] for row in report] == LAYERS, report
        counts.append(report.summary["integer_layers"])
    assert counts[0] >= max(3, counts[1])


@pytest.mark.parametrize(
    "activation, limits",
    [(nn.ReLU(), (-128, 127)), (nn.ReLU6(), (0, 255)), (nn.ReLU(), (0, 15))],
    ids=["signed", "wider than its clip", "4 bits"],
)
def test_a_clip_before_the_quantizer_does_not_stop_integer_kernels(activation, limits, path):
    layers = Rounder(0.1, 0, 255), nn.Conv2d(3, 8, 3), activation, Rounder(0.07, *limits), nn.Tanh()
    model, x = rounded(nn.Sequential(*layers), 7), 8 * images().abs()
    se.export_onnx(model, x, path, signed=False)
    reports = [se.verify_onnx(model, x, path, runtime=name) for name in ("onnxruntime", "openvino")]
    assert all(reports) and [report.summary["integer_layers"] for report in reports] == [1, 1]
    assert all(report.summary["output_sqnr"] > 50 for report in reports)
    assert (run(path, x) - model(x)).abs().mean() < 1e-3


@pytest.mark.parametrize("signed", [True, False])
def test_every_inner_convolution_of_a_unet_runs_in_integers(signed, path):
    model = seven_bit(UNet(4), x := images(2, 16))
    se.export_onnx(model, x, path, signed=signed)
    report = se.verify_onnx(model, x, path)
    assert report.ok and report.summary["integer_layers"] == 5, report


@pytest.mark.parametrize(
    "between, integer_layers",
    [
        (nn.ReflectionPad2d(1), 1),
        (nn.Upsample(scale_factor=2), 1),
        (nn.Upsample(scale_factor=2, mode="bilinear"), 0),
        (nn.ConstantPad2d(1, 0.33), 0),
    ],
)
def test_a_quantizer_is_only_repeated_on_values_of_its_grid(between, integer_layers, path):
    layers = Rounder(0.5, 0, 255), between, nn.Conv2d(3, 8, 3), Rounder(0.02), nn.Tanh()
    model, x = rounded(nn.Sequential(*layers), 7), images().abs()
    se.export_onnx(model, x, path, signed=False)
    report = se.verify_onnx(model, x, path)
    assert report.ok and report.summary["integer_layers"] == integer_layers, report


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d, nn.Linear])
def test_a_float_weight_between_quantizers_stays_float(kind, path, monkeypatch):
    layer, x = (kind(3, 8), torch.rand(9, 3)) if kind is nn.Linear else (kind(3, 8, 3), images())
    layer.weight.data[0, 0] = 50
    model = nn.Sequential(Rounder(0.02, 0, 255), layer, Rounder(0.01, 0, 255), nn.Tanh())
    se.export_onnx(model, x, path)
    assert se.verify_onnx(model, x, path) and se.verify_onnx(model, x, path, runtime="openvino")
    monkeypatch.setattr(onnx_file, "_passes_for", lambda *_: [])
    se.export_onnx(model, x, path)
    assert "float weight" in se.verify_onnx(model, x, path).summary["cause"]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("after", [[], [nn.Unflatten(2, (3, 2, 2)), nn.Tanh()], [Rounder(0.02)]])
def test_linear_layers_run_in_integers_whatever_follows(bias, after, path):
    model = rounded(nn.Sequential(Rounder(0.03), nn.Linear(8, 12, bias=bias), *after), 7)
    se.export_onnx(model, x := torch.randn(2, 20, 8), path, signed=False)
    for runtime in ("onnxruntime", "openvino"):
        report = se.verify_onnx(model, x, path, runtime=runtime)
        assert report.ok and report.summary["integer_layers"] == 1, report


def test_a_folded_region_and_a_block_are_proved(path):
    model = seven_bit(Small(), x := images())
    for module in (whole(model, x, batchnorm="folded"), se.extract_layers(model, x)["conv"]):
        se.export_onnx(module, x, path)
        assert se.verify_onnx(module, x, path)


def test_only_the_layer_with_other_weights_is_blamed(path):
    model = seven_bit(Small(), x := images())
    se.export_onnx(model, x, path)
    model.res.conv1.weight.data[0] *= -1
    report = se.verify_onnx(model, x, path)
    assert not report and [row["name"] for row in report if not row["ok"]] == ["res.conv1"]
    assert "other weights" in report.summary["cause"]


def test_a_file_from_another_exporter_and_its_merged_quantizers(path):
    model, x = MODELS["two pairs"](None).eval(), images()
    torch.onnx.export(model, (x,), path, dynamo=False)
    report = se.verify_onnx(model, x, path)
    assert not report and "merged" in report.summary["cause"], report


def test_a_missing_runtime_and_a_broken_file(path, monkeypatch):
    path.write_text("no")
    with pytest.raises(se.ExtractionError, match="not ONNX"):
        se.verify_onnx(Small(), images(), path)
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(se.ExtractionError, match=r"\[runtimes\]"):
        se.verify_onnx(Small(), images(), path, runtime="openvino")


def test_names_and_dynamic_axes(path):
    model, x = Small(), images()
    se.export_onnx(model, x, path)
    graph = onnx.load(path).graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["inputs_0", "linear"]
    names = {"input_names": ["image"], "output_names": ["logits"]}
    se.export_onnx(model, x, path, **names, dynamic_axes={"image": {2: "height", 3: "width"}})
    graph = onnx.load(path).graph
    assert [axis.dim_param for axis in graph.input[0].type.tensor_type.shape.dim] == [
        "batch",
        "",
        "height",
        "width",
    ]
    assert graph.output[0].name == "logits"
    close(run(path, other := torch.randn(3, 3, 11, 6)), model(other))
    with pytest.raises(se.ExtractionError, match="Did you mean 'image'"):
        se.export_onnx(model, x, path, **names, dynamic_axes={"imag": [2]})
    with pytest.raises(se.ExtractionError, match="fixes a size"):
        se.export_onnx(
            torch.export.export(mlp(), (tokens(),)), tokens(), path, dynamic_axes={"x": [1]}
        )


@pytest.mark.parametrize("mode", ["INT4_SYM", "INT4_ASYM"])
def test_a_language_model_with_grouped_weights(mode, path):
    model = compressed(llama(1, hidden_size=64), [ids := sentences()], mode, group_size=32)
    se.export_onnx(model, ids, path, dynamic_axes={"input_ids": {0: "batch", 1: "sequence"}})
    close(run(path, *(other := sentences(3, 9)).values()), output(model, other), 2e-3)
    graph = onnx.load(path).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    blocked = [
        node for node in graph.node if any(a.name == "block_size" and a.i for a in node.attribute)
    ]
    assert len(blocked) == 7 and all((stored[node.input[1]] > 0).all() for node in blocked)
    assert all(stored[node.input[2]].astype(int).any() == (mode == "INT4_ASYM") for node in blocked)
    assert all(
        se.verify_onnx(model, ids, path, runtime=name) for name in ("onnxruntime", "openvino")
    )


def test_an_encoder_with_a_mask_of_ones_still_takes_padding(path):
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    batch = sentences() | {"attention_mask": torch.ones(2, 6).long()}
    se.export_onnx(model, batch, path)
    batch["attention_mask"][0, 3:] = 0
    close(run(path, *batch.values()), output(model, batch))


def test_four_bits_stored_as_int8_run_in_integers(path):
    model = Small()
    model.bn.weight.data[::2] *= -1
    model = nncf_quantized(model, [x := images()], 4)
    se.export_onnx(model, x, path, int4=False)
    assert {weight.data_type for weight in stored_weights(path)} == {onnx.TensorProto.INT8}
    report = se.verify_onnx(model, x, path)
    assert report.ok and report.summary["integer_layers"] > 0


@pytest.mark.parametrize("gamma", [0.0, 1e-6, -1e-12])
def test_a_faded_channel_keeps_its_bias(gamma, path):
    ends = Rounder(0.03, 0, 255), Rounder(0.05, 0, 255)
    model = rounded(
        randomised(
            nn.Sequential(ends[0], nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), ends[1], nn.Tanh())
        ),
        7,
    )
    model[2].weight.data[0], model[2].bias.data[0] = gamma, 2.0
    se.export_onnx(model, x := images(), path)
    close(run(path, x), model(x), 0.06)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_and_mixed_types(dtype, path):
    parts = {
        "a": nn.Conv2d(3, 4, 1).to(dtype),
        "bn": nn.BatchNorm2d(4),
        "b": nn.Conv2d(4, 2, 1).to(dtype),
    }
    model, x = Net(lambda m, x: m.b(m.bn(m.a(x).float()).to(x.dtype)), **parts), images().to(dtype)
    se.export_onnx(model, x, path)
    assert se.verify_onnx(model, x, path)


def test_large_models_get_external_data(path, monkeypatch):
    monkeypatch.setattr(onnx_file, "LARGEST_FILE", 1000)
    se.export_onnx(model := mlp(), x := tokens(), path)
    assert sorted(file.name for file in path.parent.iterdir()) == [path.name, f"{path.name}.data"]
    assert path.stat().st_size < 4000 and se.verify_onnx(model, x, path)


@pytest.mark.parametrize(
    ("middle", "named"),
    [
        (lambda m, y: y if y.mean() > -9 else -y, "branches"),
        (lambda m, y: torch.linalg.eigvals(y).abs(), "linalg_eigvals"),
    ],
)
def test_a_refusal_names_the_call_and_its_module(middle, named, path):
    model = nn.Sequential(OrderedDict(conv=nn.Conv2d(3, 3, 1), head=Net(middle)))
    with pytest.raises(se.ExtractionError, match=f"{named}.*'head'|'head'.*{named}"):
        se.export_onnx(model, images(), path)


def test_the_whole_way_on_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save(images(16), "data.pt")
    given = ["tests.helpers:Small", "--data", "data.pt", "--json"]
    assert main(["sensitivity", *given, "--quantize", "w4a8", "--html", "blame.html"]) == 0
    assert json.loads(capsys.readouterr().out)["layers"][0]["remedy"]
    steps = [
        "--steps",
        "ranges",
        "scales",
        "rounding",
        "bias",
        "--average-bits",
        "3.5",
        "--bit-choices",
        "3",
        "4",
    ]
    assert (
        main(
            [
                "calibrate",
                *given,
                "--quantize",
                "w4a8",
                *steps,
                "--validation-data",
                "data.pt",
                "--output",
                "q.pt",
            ]
        )
        == 0
    )
    assert 3 < json.loads(capsys.readouterr().out)["average_bits"] <= 3.5
    export = ["export", *given, "--checkpoint", "q.pt", "--output", "model.onnx", "--overwrite"]
    assert main([*export, "--dynamic-axes", "2:height", "3:width", "--no-int4"]) == 0
    assert onnx.load("model.onnx").graph.input[0].name == "x"
    monkeypatch.setattr(onnx_file, "export_onnx", lambda *_, **__: None)
    assert main([arg for arg in export if arg not in ("--checkpoint", "q.pt")]) == 1


def test_signals_are_handled_after_openvino_sessions_end_out_of_order(path):
    se.export_onnx(nn.Linear(2, 2), torch.ones(1, 2), path)
    code = (
        "import signal, sys\n"
        "from subgraph_extract.deploy.runtimes.openvino import OpenVINO\n"
        "first, second = OpenVINO(sys.argv[1]), OpenVINO(sys.argv[1])\n"
        "del first, second\n"
        "signal.signal(signal.SIGINT, lambda *_: print('handled'))\n"
        "signal.raise_signal(signal.SIGINT)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True) == "handled\n"
