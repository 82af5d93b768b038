"""`quantize`: from a float model to a proved file of integer layers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subgraph_extract as se
from subgraph_extract.deploy.runtimes.onnxruntime import OnnxRuntime

from .helpers import (
    RUNTIMES,
    Net,
    Small,
    by_extremes,
    close,
    images,
    llama,
    mlp,
    sentences,
    served,
    sqnr,
    tokens,
    unchanged,
)
from .test_cli import SMALL

pytestmark = pytest.mark.filterwarnings("ignore:Too few samples", "ignore:.*will run in float")


def quantized(model, data, runtime="onnxruntime", **options):
    return se.quantize(model, data, runtime=runtime, progress=False, **options)


def pictures(size=8):
    return [images(8, size) for _ in range(4)]


def proved(model, x, path, runtime="onnxruntime", **options):
    se.export_onnx(model, x, path, runtime=runtime, **options)
    proof = se.verify_onnx(model, x, path, runtime=runtime)
    assert proof.ok, proof.summary["cause"]
    return proof


def kernels(path, *inputs):
    """The operators that onnxruntime runs."""
    (session := OnnxRuntime(path, profiled=True)).run(inputs)
    return set(session.costs())


def damaged(path, is_chosen, change):
    model = onnx.load(path)
    for tensor in filter(lambda x: is_chosen(x.name), model.graph.initializer):
        values = change(onnx.numpy_helper.to_array(tensor).copy())
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(values), tensor.name))
    onnx.save(model, path)


@pytest.mark.parametrize("runtime", [*RUNTIMES, "tensorrt"])
def test_a_network_is_folded_quantized_and_proved(runtime, path):
    model, data, fresh = Small(), [images(64) for _ in range(4)], [images(64)]
    with unchanged(model):
        result = quantized(model, data, runtime)
    report, graph = result.quantization_report, se.trace(result, data[0])
    assert report.summary["measured_on"] == "samples held out"
    assert report.summary["output_sqnr"] == pytest.approx(sqnr(result, model, fresh), abs=2)
    assert sqnr(result, model, fresh) > 30
    integers = {row["name"] for row in report if row["integer"]}
    assert {
        row["name"] for row in proved(result, fresh[0], path, runtime) if row["integer"]
    } == integers
    assert len(integers) == (4 if runtime == "onnxruntime" else 5)
    assert not any(layer.has_batchnorm for layer in graph.layers if layer.name in integers)
    assert all(row["reason"] and row["bits"] is None for row in report if not row["integer"])


@pytest.mark.parametrize("processor, bits", [("any", 7), ("vnni", 8), ("arm", 8)])
def test_only_weights_that_would_saturate_lose_a_bit(processor, bits):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, groups=8))
    report = quantized(model, pictures(), processor=processor).quantization_report
    assert [row["bits"] for row in report] == [bits, 8]


def test_it_imports_no_toolkit():
    code = (
        "import sys, torch, subgraph_extract as se\n"
        "se.quantize(torch.nn.Linear(4, 4), [torch.randn(8, 4)], runtime='openvino')\n"
        "assert not {'nncf', 'torchao'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(se.__file__).parents[1])


CHAINS = {
    "two norms": lambda m, x: m.second(m.bn(m.conv(x))),
    "a second reader": lambda m, x: m.bn(y := m.conv(x)) + y,
    "two calls": lambda m, x: m.bn(m.conv(x)) + m.second(m.conv(x.flip(2))),
    "an output before the norm": lambda m, x: (m.bn(y := m.conv(x)), y),
    "in place": lambda m, x: m.bn(m.conv(x).mul_(2)).relu_(),
}


@pytest.mark.parametrize("name", CHAINS)
def test_only_what_nothing_else_needs_is_folded(name, path):
    norms = {"bn": nn.BatchNorm2d(8), "second": nn.BatchNorm2d(8)}
    model, data = Net(CHAINS[name], conv=nn.Conv2d(3, 8, 3), **norms), pictures()
    result = quantized(model, data, "openvino")
    assert sqnr(result, model, pictures()) > 30
    proved(result, data[0], path, "openvino")


def excited(activation):
    def forward(m, x):
        y = activation(m.first(x))
        y = y * F.hardsigmoid(m.wide(m.narrow(y.mean((2, 3), keepdim=True)).relu()))
        return m.last(y)

    shapes = {"first": (3, 16), "narrow": (16, 8), "wide": (8, 16), "last": (16, 8)}
    model = Net(forward, **{name: nn.Conv2d(*sizes, 1) for name, sizes in shapes.items()})
    model.first.weight.data *= 5
    model.wide.weight.data *= 20
    return model


@pytest.mark.parametrize("retargets", [False, True])
@pytest.mark.parametrize("activation", [nn.Hardswish(), nn.Hardswish(True), nn.SiLU()])
def test_hard_gates_stay_in_integers(activation, retargets, path):
    model, data, fresh = excited(activation), pictures(), pictures()
    if retargets:
        result = se.retarget(
            model, by_extremes(model, data), data, runtime="onnxruntime", timed=False
        )
    else:
        result = quantized(model, data)
    proved(result, fresh[0], path)
    floats = {x for x in kernels(path, fresh[0]) if "Linear" not in x}
    assert floats <= {"Transpose"}
    assert sqnr(served(path, "onnxruntime"), model, fresh) > 27
    damaged(path, lambda name: name.endswith("three.scale"), lambda x: x * np.float32(1.1))
    assert not se.verify_onnx(result, fresh[0], path)


def with_outlier_channels():
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    model[0].weight.data[::11] = 60
    model[1].weight.data[:, ::11] /= 60
    return model


def test_smoothing_and_biases_cost_no_operator(path):
    model, data = with_outlier_channels(), [torch.randn(4, 9, 32) for _ in range(8)]
    result, fresh = quantized(model, data), [torch.randn(4, 9, 32)]
    assert result.quantization_report["1"]["smoothed"] and sqnr(result, model, fresh) > 33
    proved(result, fresh[0], path)
    assert not kernels(path, fresh[0]) & {"Mul", "Add", "Gemm"}
    assert se.compare(model, result, fresh)["1"]["weight_sqnr"] > 30


def test_smoothing_that_measures_worse_is_dropped(monkeypatch):
    harmful = {"1": torch.logspace(-2, 2, 32)}
    monkeypatch.setattr("subgraph_extract.optimize.quantize.smoothing_gains", lambda *_: harmful)
    model, data = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), [torch.randn(32, 9, 32)]
    result = quantized(model, data)
    assert not result.quantization_report["1"]["smoothed"] and sqnr(result, model, data) > 33


def uneven_tokens():
    """A few are far larger than the others, and all count alike for the output."""
    x = torch.randn(4, 12, 32)
    x[:, 0] *= 200
    return x


def normed():
    parts = {"a": nn.Linear(32, 16), "b": nn.Linear(32, 16, bias=False)}
    return Net(lambda m, x: F.layer_norm(m.a(x) + m.b(x), [16]), **parts)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_tokens_that_differ_too_much_get_their_own_ranges(runtime, path):
    model, data, x = normed(), [uneven_tokens() for _ in range(8)], uneven_tokens()
    result = quantized(model, data, runtime)
    assert [row["input"] for row in result.quantization_report] == ["dynamic"] * 2
    proof = proved(result, x, path, runtime, input_names=["x"], dynamic_axes={"x": [1]})
    assert proof.summary["integer_layers"] == 2
    run = served(path, runtime)
    assert sqnr(run, model, [x]) > 30
    padded = torch.cat([x, 1e4 * torch.randn(4, 5, 32)], 1)
    close(run(padded)[:1, :12], run(x[:1]), 1e-5)
    assert run(torch.zeros(1, 3, 32)).isfinite().all()
    damaged(path, lambda name: name.endswith("bias"), lambda x: x + np.float32(0.05))
    assert not se.verify_onnx(result, x, path, runtime=runtime)


def test_dynamic_ranges_are_proved_in_a_file_for_no_runtime(path):
    result, x = quantized(normed(), [uneven_tokens() for _ in range(8)]), uneven_tokens()
    se.export_onnx(result, x, path)
    assert se.verify_onnx(result, x, path)
    damaged(path, lambda name: name.endswith("bias"), lambda x: x + np.float32(0.05))
    assert not se.verify_onnx(result, x, path)


def test_only_a_faint_bias_may_stand_before_the_tokens_scales(path):
    result, x = quantized(normed(), [uneven_tokens() for _ in range(8)]), uneven_tokens()
    se.export_onnx(result, x, path)
    damaged(path, lambda name: name.endswith("linear.bias"), lambda x: x + np.float32(1e-3))
    assert not se.verify_onnx(result, x, path)


def test_a_position_embedding_is_no_bias(path):
    model = Net(
        lambda m, x: m.b((m.a(x) + m.places).relu()), a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(8, 4, 1)
    )
    model.register_buffer("places", torch.randn(1, 8, 8, 8))
    se.export_onnx(model, x := torch.randn(2, 3, 8, 8), path)
    assert se.verify_onnx(model, x, path)
    damaged(path, lambda name: name == "places", lambda x: x + np.float32(0.05))
    assert not se.verify_onnx(model, x, path)


def test_even_tokens_keep_one_range():
    report = quantized(normed(), [torch.randn(4, 12, 32) for _ in range(8)]).quantization_report
    assert [row["input"] for row in report] == ["static"] * 2


@pytest.mark.parametrize("kernel", [(2, 2), (3, 1), (1, 1)])
def test_a_transposed_convolution_that_tiles_runs_in_integers(kernel, path):
    up = nn.ConvTranspose2d(8, 6, kernel, kernel)
    layers = nn.Conv2d(3, 8, 1), up, nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 4, 1)
    model, data = Net(lambda m, x: m.all(x), all=nn.Sequential(*layers)), pictures()
    result, x = quantized(model, data), torch.randn(3, 3, 5, 7)
    proof = proved(result, data[0], path, input_names=["x"], dynamic_axes={"x": [2, 3]})
    assert proof.summary["integer_layers"] == 3
    assert sqnr(served(path, "onnxruntime"), model, [x]) > 28
    damaged(path, lambda name: name.endswith("tiled.integers"), lambda x: x[::-1])
    assert "other weights" in se.verify_onnx(result, x, path).summary["cause"]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_four_bit_weights_are_in_groups(runtime, path):
    model, data = mlp(128, 96, 40, 8), [tokens(64, 128) for _ in range(4)]
    result = quantized(model, data, runtime, weight_bits=4)
    grids = [layer.grid for layer in se.trace(result, data[0]).layers]
    assert [(x.bits, x.group_size) for x in grids] == [(4, 64), (4, 32), (7, None)]
    proved(result, data[0], path, runtime)
    assert sqnr(served(path, runtime), model, [fresh := tokens(8, 128)]) > 20
    assert runtime == "openvino" or "MatMulNBits" in kernels(path, fresh)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(
    "bits, dtype", [(4, torch.float32), (4, torch.float16), (8, torch.float32)]
)
@pytest.mark.parametrize("shape, bias", [((8, 64), True), ((4, 3, 64), False)])
def test_linear_layers_around_a_relu_are_all_kernels(shape, bias, bits, dtype, runtime, path):
    model = nn.Sequential(nn.Linear(64, 64, bias), nn.ReLU(), nn.Linear(64, 64, bias)).to(dtype)
    result = quantized(model, data := [torch.randn(shape, dtype=dtype)], runtime, weight_bits=bits)
    assert proved(result, data[0], path, runtime).summary["integer_layers"] == 2
    assert sqnr(served(path, runtime), result, data) > 35


def test_a_decoder_that_saw_batches_of_two_takes_one(path):
    result = quantized(model := llama(1), [sentences() for _ in range(4)])
    proved(result, sentences(), path)
    assert sqnr(served(path, "onnxruntime"), model, [sentences(1)]) > 20


def test_an_export_for_another_processor_says_so(path, tmp_path):
    se.save(quantized(Small(), pictures(), processor="vnni"), tmp_path / "a.pt")
    with pytest.warns(UserWarning, match="quantized for processor='vnni'"):
        se.export_onnx(se.load(Small(), tmp_path / "a.pt"), images(), path, runtime="onnxruntime")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_with_a_padding_mask_is_loaded(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    batch = {"src": torch.randn(4, 5, 16), "src_key_padding_mask": torch.arange(5).expand(4, 5) > 3}
    se.save(result := quantized(model, [batch]), tmp_path / "a.pt")
    assert torch.equal(se.load(model, tmp_path / "a.pt")(**batch), result(**batch))


def test_a_language_model_with_padding(path):
    def batch(length):
        mask = torch.arange(length) < torch.randint(2, length + 1, (4, 1))
        return sentences(4, length) | {"attention_mask": mask.long()}

    model, data = llama(1), [batch(length) for length in (6, 9, 12, 7, 8, 5)]
    result = quantized(model, data)
    axes = {name: {0: "batch", 1: "length"} for name in data[0]}
    proof = proved(result, data[1], path, input_names=list(axes), dynamic_axes=axes)
    assert proof.summary["integer_layers"] == 8 and sqnr(result, model, [batch(10)]) > 22
    assert "IsNaN" not in kernels(path, *data[0].values())
    assert any("two activations" in row["reason"] for row in result.quantization_report)


def test_a_large_table_is_quantized_and_recurrent_weights_have_a_row(path):
    parts = {"table": nn.Embedding(500, 16), "rnn": nn.GRU(16, 16), "head": nn.Linear(16, 4)}
    model = Net(lambda m, x: m.head(m.rnn(m.table(x))[0]), **parts)
    result = quantized(model, data := [torch.randint(500, (6, 4)) for _ in range(6)])
    assert "gru" in result.quantization_report["rnn"]["reason"]
    proved(result, data[0], path)
    assert path.stat().st_size < 0.8 * model.table.weight.nbytes


@pytest.mark.parametrize("make, draw", [(Small, lambda: images(8)), (normed, uneven_tokens)])
def test_every_call_takes_the_result(make, draw, tmp_path):
    model, data = make(), [draw() for _ in range(6)]
    result, x = quantized(model, data), draw()
    se.save(result, tmp_path / "a.safetensors")
    assert torch.equal(se.load(make(), tmp_path / "a.safetensors")(x), result(x))
    assert (
        se.verify(result, x)
        and se.compare(model, result, data)
        and se.sensitivity(model, result, data)
    )
    given, least = (model, result, data), sqnr(result, model, [x]) - 3
    first = next(q for q in se.trace(result, x).quantizers.values() if q.role == "activation")
    for other in (
        se.calibrate(*given, steps=["ranges", "scales", "rounding", "bias"]),
        se.retarget(*given, runtime="openvino", timed=False),
        se.retarget(*given, runtime="onnxruntime", timed=False),
        se.recover(*given, output_sqnr=least + 6, runtime="onnxruntime"),
        se.place(result, x, {first.name: None}),
        se.accelerate(result, x),
    ):
        assert sqnr(other, model, [x]) > least


def test_its_ranges_and_weights_train():
    model, data = Small(), pictures()
    result = quantized(model, data).requires_grad_()
    (result(data[0]) - model(data[0]).detach()).square().sum().backward()
    moved = {name for name, x in result.named_parameters() if x.grad is not None and x.grad.any()}
    assert any(x.endswith(".range") for x in moved) and {"conv.weight", "fc.weight"} <= moved


@pytest.mark.parametrize(
    "model, data, options, message",
    [
        (Small, list, {}, "empty"),
        (Small, lambda: [torch.ones(4, 3, 8, 8)] * 3, {}, "constant"),
        (Small, lambda: [images(), images() / 0 * 0], {}, "NaN"),
        (Small, pictures, {"weight_bits": 3}, "weight_bits"),
        (Small, pictures, {"weight_bits": 4}, "multiple of 32"),
        (Small, pictures, {"processor": "avx"}, "processor"),
        (Small, pictures, {"runtime": "tvm"}, "runtime"),
        (nn.ReLU, pictures, {}, "nothing to quantize"),
        (lambda: nn.ConvTranspose2d(3, 3, 3), pictures, {}, "nothing to quantize"),
        (lambda: by_extremes(Small(), pictures()), pictures, {}, "quantized already"),
    ],
)
def test_bad_input_is_refused_before_any_work(model, data, options, message, monkeypatch):
    monkeypatch.setattr("subgraph_extract.optimize.quantize.Quantization.run", pytest.fail)
    with pytest.raises(se.ExtractionError, match=message):
        quantized(model(), data(), **options)


def test_the_commands_need_no_toolkit(run, monkeypatch):
    monkeypatch.setattr("nncf.quantize", lambda *_, **__: pytest.fail("It used NNCF."))
    np.save("data.npy", images(32).numpy())
    torch.save(Small().state_dict(), "best.pt")
    given = f"{SMALL} --checkpoint best.pt --data data.npy --runtime onnxruntime"
    assert run(f"quantize {given} --output a.safetensors")["integer_layers"] == 4
    assert run(f"export {given} --quantized a.safetensors --output a.onnx")["integer_layers"] == 4
    assert run(f"export {given} --quantize int8 --output b.onnx")["integer_layers"] == 4
    assert "checkpoint" in run(f"quantize {given} --output c.onnx", 2)
    assert "--data" in run(f"quantize {SMALL} --runtime openvino --output c.pt", 2)


def test_ranges_survive_adam_at_its_usual_rate():
    """Each step of Adam moves a parameter by about its rate, which is more than these scales."""
    model, (*data, unseen) = Small(), [0.02 * images(32) for _ in range(9)]
    quantized = se.quantize(model, data, runtime="onnxruntime").requires_grad_()

    def scales():
        found = se.trace(quantized, unseen).quantizers.values()
        return torch.stack([x.grid.scale for x in found if x.role == "activation"])

    before, optimizer = scales(), torch.optim.Adam(quantized.parameters(), 1e-3)
    for x in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(quantized(x), torch.arange(32) % 5).backward()
        optimizer.step()
    assert 0 < (scales() / before).log().abs().max() < 0.2


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_that_cannot_fire_is_named(register):
    layer = quantized(Small(), pictures()).get_submodule("conv")
    with pytest.warns(UserWarning, match="never fire"):
        getattr(layer, register)(print).remove()
