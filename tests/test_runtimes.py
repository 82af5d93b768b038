"""Files for a runtime that is named, and what the proof says of them."""

import copy
import warnings
from types import SimpleNamespace

import onnx
import pytest
import torch
import transformers
from onnx import numpy_helper
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import subgraph_extract as se
from benchmarks import recipes
from subgraph_extract.cli import main
from subgraph_extract.deploy import runtimes
from subgraph_extract.deploy.runtimes import tensorrt
from subgraph_extract.deploy.runtimes.onnxruntime import Unoptimized

from .helpers import (
    Net,
    Rounder,
    Small,
    by_torchao,
    close,
    compressed,
    images,
    mlp,
    output,
    randomised,
    rounded,
    sentences,
    served,
    seven_bit,
    tokens,
)
from .test_onnx import run, stored_weights
from .test_shipping import both_runtimes


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def zero_points(path, op="QuantizeLinear"):
    graph = onnx.load(path).graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    return [stored[node.input[2]] for node in graph.node if node.op_type == op]


def signed_convs(bits=7):
    layers = Rounder(0.03), nn.Conv2d(3, 8, 3), Rounder(0.02), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)
    return rounded(nn.Sequential(*layers, Rounder(0.02)), bits)


def shipped(model, x, path, runtime, limit=0.03, **options):
    se.export_onnx(model, x, path, **options)
    close(
        runtimes.named(runtime).session(path).run([x])[0].float(), output(model, x).float(), limit
    )
    proof = se.verify_onnx(model, x, path, runtime=runtime)
    assert proof.ok, proof
    return proof


@both_runtimes
def test_a_runtime_chooses_the_types_unless_they_are_given(runtime, path):
    model, x = signed_convs(4), images()
    with warnings.catch_warnings(action="error", category=UserWarning):
        se.export_onnx(model, x, path, runtime=runtime)
    assert {z.dtype.name for z in zero_points(path)} == {"uint8"}
    assert all(row["integer"] for row in se.verify_onnx(model, x, path, runtime=runtime))
    with pytest.warns(UserWarning, match="2 of 2 layers will run in float.*4 bits.*retarget"):
        se.export_onnx(model, x, path, runtime=runtime, int4=True)
    assert {weight.data_type for weight in stored_weights(path)} == {onnx.TensorProto.INT4}
    se.export_onnx(model, x, path, runtime=runtime, signed=True)
    assert {z.dtype.name for z in zero_points(path)} == {"int8"}


def test_tensorrt_outputs_get_the_size_that_the_engine_reports(monkeypatch):
    allocator = tensorrt._allocator(SimpleNamespace(IOutputAllocator=type("Base", (), {})))
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: torch.ones(size, dtype=dtype))
    address = allocator.reallocate_output_async("boxes", 0, 64, 256, 0)
    assert address == allocator.buffers["boxes"].data_ptr()
    for count in (3, 0):
        allocator.notify_shape("boxes", (count, 2))
        assert allocator.array("boxes", "int16").tolist() == [[257, 257]] * count


def test_tensorrt_is_checked_by_its_rules(path):
    se.export_onnx(model := signed_convs(4), x := images(), path, runtime="tensorrt")
    assert not any(z.any() or z.dtype.name != "int8" for z in zero_points(path, "DequantizeLinear"))
    proof = se.verify_onnx(model, x, path, runtime="tensorrt")
    assert proof.ok and proof.summary["integer_layers"] == 2
    model[0] = Rounder(0.03, 0, 255)
    before = path.read_bytes()
    with pytest.raises(se.ExtractionError, match=r"would not load.*uint8.*retarget"):
        se.export_onnx(model, x, path, runtime="tensorrt")
    assert path.read_bytes() == before
    se.export_onnx(model, x, path)
    assert "would not load" in se.verify_onnx(model, x, path, runtime="tensorrt").summary["cause"]


def test_signed_is_obeyed_or_refused(path):
    with pytest.raises(se.ExtractionError, match="cannot load signed activations"):
        se.export_onnx(signed_convs(4), images(), path, signed=True)
    in_a_row = rounded(nn.Sequential(Rounder(0.4), Rounder(0.01), nn.Conv2d(3, 8, 3)), 7)
    shipped(in_a_row, images(), path, "onnxruntime", 1e-3, signed=True)
    assert [z.dtype.name for z in zero_points(path)] == ["int8"] * 2
    in_a_row[0] = in_a_row[1] = Rounder(1e-4, -(2**15), 2**15 - 1)
    for signed, kind in ((True, "int16"), (False, "uint16")):
        shipped(in_a_row, images(), path, "onnxruntime", 1e-3, signed=signed)
        assert {z.dtype.name for z in zero_points(path)} == {kind}


def test_a_slower_file_is_said_to_be_so_with_its_reasons(path, monkeypatch):
    monkeypatch.setattr("subgraph_extract.deploy.against_float.seconds_of", lambda *_: [2.0, 1.0])
    model = nn.Sequential(*[m for _ in range(2) for m in (nn.Conv2d(3, 3, 3), nn.SiLU())])
    quantized = seven_bit(model, x := images(2, 16))
    with pytest.warns(UserWarning, match="Sigmoid"):
        se.export_onnx(quantized, x, path, runtime="onnxruntime")
    proof = se.verify_onnx(quantized, x, path, float_model=model)
    assert proof.ok and not proof["0"]["integer"] and "Sigmoid" in proof["0"]["note"]
    assert proof.summary["speedup"] == 0.5 and "slower" in proof.summary["speed"]
    assert "Conv (" in proof.summary["speed"]
    truth = 20 * torch.log10(model(x).norm() / (run(path, x) - model(x)).norm())
    assert proof.summary["output_sqnr_vs_float"] == pytest.approx(float(truth), abs=0.01)


@both_runtimes
def test_sixteen_bits_keep_their_clipping(runtime, path):
    ends = [Rounder(1 / 65535, 0, 65535) for _ in range(2)]
    model = rounded(nn.Sequential(ends[0], nn.Conv2d(3, 8, 3), ends[1], nn.Conv2d(8, 4, 1)), 7)
    se.export_onnx(model, x := images(), path)
    close(served(path, runtime)(x), output(model, x), 1e-3)
    assert se.verify_onnx(model, x, path, runtime=runtime)


@both_runtimes
@pytest.mark.parametrize("padding", [0, 1])
def test_an_average_pool_with_ceil_mode(runtime, padding, path):
    model = signed_convs()
    model[3] = nn.Sequential(nn.AvgPool2d(3, 2, padding, ceil_mode=True), Rounder(0.02))
    shipped(model, 2 + 0.3 * images(), path, runtime, 0.05)


def test_a_float16_model_runs_in_integers_and_keeps_its_ports(path):
    model, x = seven_bit(Small(), images()).half(), images().half()
    assert shipped(model, x, path, "onnxruntime").summary["integer_layers"] == 4
    assert run(path, x).dtype == torch.float16


@pytest.mark.parametrize("batchnorm", ["folded", "frozen"])
def test_a_float16_layer_with_a_float32_norm(batchnorm, path):
    model = randomised(nn.Sequential(nn.Conv2d(3, 8, 3).half(), nn.BatchNorm2d(8), nn.ReLU()))
    shipped(model, images().half(), path, "onnxruntime", 5e-3, batchnorm=batchnorm)


def test_int32_weights_have_no_zero_point(path):
    rounder = Rounder(0.4 / 2**17, 0, 2**17 - 1)
    rounder.zero += 2**16
    register_parametrization(model := nn.Conv2d(3, 4, 3), "weight", rounder)
    shipped(model, images(), path, "onnxruntime", 1e-4)
    assert not any(zero.any() for zero in zero_points(path, "DequantizeLinear"))


def test_float8_weights_get_a_warning(path):
    from torchao.quantization import Float8WeightOnlyConfig

    with pytest.warns(UserWarning, match="float8"):
        se.export_onnx(by_torchao(mlp(), Float8WeightOnlyConfig()), tokens(), path)


@pytest.mark.parametrize("mode", ["INT8_SYM", "INT8_ASYM"])
def test_an_embedding_gathers_integers_and_its_whole_table_is_proved(mode, path):
    parts = {"table": nn.Embedding(50, 16), "fc": nn.Linear(16, 4)}
    model, ids = Net(lambda m, x: m.fc(m.table(x)), **parts), torch.randint(40, (2, 6))
    shipped(quantized := compressed(model, [ids], mode), ids, path, "onnxruntime", 1e-3)
    assert operators(path)[0] == "Gather"
    quantized.table.weight.data[45, 3] //= 2
    assert se.verify_onnx(quantized, ids, path).summary["cause"].startswith("table: its table")


def test_onnxruntime_fuses_gelu_at_opset_19(path):
    model = rounded(nn.Sequential(Rounder(0.03), nn.Linear(8, 8), nn.GELU()), 7)
    shipped(model, torch.randn(2, 5, 8), path, "onnxruntime", signed=True)
    session = runtimes.named("onnxruntime").session(path, profiled=True)
    session.run([torch.randn(2, 5, 8)])
    assert "Erf" in operators(path) and "Erf" not in session.costs()


def test_a_text_model_is_proved(path):
    sizes = {"dim": 16, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(vocab_size=50, **sizes)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    x = sentences() | {"attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}
    se.export_onnx(quantized := recipes.transformer(model, [x]), x, path, runtime="onnxruntime")
    assert se.verify_onnx(quantized, x, path).ok


def test_a_layer_may_run_twice_on_one_input(path):
    model = Net(lambda m, x: m.conv(x).sin() + m.conv(x).cos(), conv=nn.Conv2d(3, 4, 1))
    assert len(shipped(model, images(), path, "onnxruntime")) == 2


@both_runtimes
def test_ties_in_a_sort_are_no_fault(runtime, path):
    def forward(m, x):
        y = m.coarse(m.conv(x)).flatten(1)
        return x.flatten(1).gather(1, y.topk(20).indices), y.sort(1)[1]

    model = Net(forward, conv=nn.Conv2d(3, 3, 1), coarse=Rounder(0.5, -2, 1))
    se.export_onnx(model, x := images(), path)
    assert (proof := se.verify_onnx(model, x, path, runtime=runtime)), proof


@pytest.mark.parametrize("other", ["a layer less", "an output more", "a quantizer more"])
def test_a_file_that_cannot_be_mapped_is_not_proved(other, path):
    model, x = signed_convs(), images()
    written = {
        "a layer less": model[:4],
        "an output more": Net(lambda m, x: (m.inner(x), -x), inner=model),
        "a quantizer more": nn.Sequential(
            *copy.deepcopy(model), nn.Tanh(), Rounder(1e-4, -(2**15), 2**15 - 1)
        ),
    }[other]
    se.export_onnx(written, x, path)
    proof = se.verify_onnx(model, x, path)
    notes = [proof.summary["cause"], *(row["note"] for row in proof)]
    assert not proof and any(note.startswith("not proved") for note in notes)


def test_without_onnxruntime_the_reference_evaluator_reads_the_file(path, monkeypatch):
    monkeypatch.setattr(Unoptimized, "is_available", lambda: False)
    shipped(signed_convs(), images(), path, "openvino", signed=False)


def test_the_command_line_writes_for_the_runtime_that_it_proves_in(tmp_path):
    torch.save(images(8), data := tmp_path / "data.pt")
    given = ["export", "tests.helpers:Small", "--quantize", "w4a8", "--data", str(data)]
    for runtime, kind in (([], "INT4"), (["--runtime", "openvino"], "INT8")):
        assert main([*given, *runtime, "--output", str(path := tmp_path / f"{kind}.onnx")]) == 0
        assert {x.data_type for x in stored_weights(path)} == {getattr(onnx.TensorProto, kind)}
