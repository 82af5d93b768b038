"""What people do on a GPU. `make gpu` runs these; without one they are skipped."""

import contextlib
import copy
import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.cli import main
from subgraph_extract.support.state import measuring

from .helpers import (
    Net,
    Small,
    by_torchao,
    calibrated,
    close,
    compressed,
    images,
    llama,
    nncf_quantized,
    output,
    pt2e,
    rounded,
    sentences,
    sqnr,
    whole,
)
from .test_accelerate import favour

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = "cuda"
STEPS = ["ranges", "scales", "rounding", "bias"]


def pictures(count=8, device=GPU):
    return [(images(4, 16) + torch.randn(4, 1, 16, 16)).to(device) for _ in range(count)]


def by_nncf(model, data, bits=8):
    pytest.importorskip("nncf")
    return nncf_quantized(model, data, bits)


@pytest.fixture
def model():
    return Small().to(GPU)


@pytest.mark.parametrize("data_on", ["cpu", GPU])
@pytest.mark.parametrize("float_on", ["cpu", GPU])
def test_the_whole_way(data_on, float_on, model, path):
    quantized, data = by_nncf(model, pictures(), 4), pictures(device=data_on)
    reference = copy.deepcopy(model).to(float_on)
    assert se.sensitivity(reference, quantized, data).rows
    better, unseen = calibrated(reference, quantized, data, steps=STEPS), pictures()
    assert sqnr(better, model, unseen) > sqnr(quantized, model, unseen)
    se.export_onnx(better, data[0], path, int4=False)
    assert se.verify_onnx(better, data[1], path).ok


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_our_copy_of_nncfs_quantizer_rounds_as_its_kernel_does(dtype, bits, model):
    model, data = model.to(dtype), [x.to(dtype) for x in pictures()]
    quantized = by_nncf(model, data, bits)
    assert se.verify(quantized, data[0], batchnorm="folded").ok
    assert measuring(sqnr)(whole(quantized, data[0]), quantized, data) > 50
    assert se.sensitivity(model, quantized, data).rows


def test_weights_that_are_packed_for_tensor_cores():
    config = pytest.importorskip("torchao.quantization").Int4WeightOnlyConfig
    model, (x, other) = nn.Linear(256, 64).to(GPU).bfloat16(), torch.randn(2, 8, 256).to(GPU)
    packed = by_torchao(model, config(64, int4_packing_format="tile_packed_to_4d"))
    assert sqnr(whole(packed, x.bfloat16()), packed, [other.bfloat16()]) > 40


def under_autocast(m, x):
    with torch.autocast(GPU, torch.float16):
        return m.net(x)


def on_a_side_stream(m, x):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        y = m.net(x)
    torch.cuda.current_stream().wait_stream(side)
    return y + 1


def without_cudnn(m, x):
    with torch.backends.cudnn.flags(enabled=False):
        return m.net(x)


def summing_in_any_order(m, x):
    rows = torch.arange(len(x), device=x.device) % 2
    return x.new_zeros(2, 5).index_add(0, rows, m.net(x))


@pytest.mark.parametrize("forward", [on_a_side_stream, without_cudnn, summing_in_any_order])
def test_habits_of_gpu_code(forward, model):
    source, (x, other) = Net(forward, net=model), pictures(2)
    assert se.verify(source, x).ok
    close(whole(source, x)(other), output(source, other), 1e-2)


def test_autocast_inside_forward_is_refused_by_name(model):
    with pytest.raises(se.ExtractionError, match="autocast"):
        whole(Net(under_autocast, net=model), pictures(1)[0])


def test_a_recurrent_layer_has_no_derivative_in_eval_mode_and_is_still_measured():
    parts = {"first": nn.Linear(16, 8), "rnn": nn.LSTM(8, 8), "last": nn.Linear(8, 4)}
    model = Net(lambda m, x: m.last(m.rnn(m.first(x))[0]), **parts).to(GPU)
    report = se.sensitivity(model, rounded(model), [torch.randn(6, 4, 16, device=GPU)])
    assert all(row["share"] > 0 for row in report)


def test_data_parallel(model):
    assert se.verify(nn.DataParallel(model), pictures(1)[0], batchnorm="folded").ok


SOURCES = {
    "float": lambda model, data: model,
    "nncf": by_nncf,
    "pt2e": lambda model, data: pytest.importorskip("torchao") and pt2e(model, data[0]),
    "block": lambda model, data: se.extract_layers(model, data[0])["conv"],
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_candidate_runs_and_is_captured(kind, model):
    source = SOURCES[kind](model, data := pictures())
    fast = se.accelerate(source, data[0])
    assert not {row["name"]: row["note"] for row in fast.acceleration_report if row["note"]}
    for twin in (fast, pickle.loads(pickle.dumps(fast))):
        assert sqnr(twin, source, data) > 30


@pytest.mark.parametrize("streams", [False, True])
def test_threads_share_a_graph(streams, model, monkeypatch):
    favour(monkeypatch, "cuda_graph")
    data = pictures(4)
    fast, wanted = se.accelerate(model, data[0]), [output(model, x) for x in data]
    torch.cuda.synchronize()

    def serve(x, expected):
        with torch.cuda.stream(torch.cuda.Stream()) if streams else contextlib.nullcontext():
            close(torch.stack([fast(x) for _ in range(200)]), expected.expand(200, -1, -1), 1e-2)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, data, wanted))


def test_a_failed_capture_leaves_the_stream_and_the_generator_usable(monkeypatch):
    favour(monkeypatch, "cuda_graph")
    model = Net(lambda m, x: m.conv(x)[x > 0].sum(), conv=nn.Conv2d(3, 3, 1)).to(GPU)
    fast = se.accelerate(model, x := pictures(1)[0])
    assert "capture failed" in fast.acceleration_report["cuda_graph"]["note"]
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    close(fast(other := torch.randn_like(x)), model(other), 1e-2)


def test_an_accelerated_model_follows_edits_and_moves(model):
    fast = se.accelerate(model, (data := pictures())[0])
    for twin in (model, fast):
        twin.conv.weight.data.mul_(2)
    assert sqnr(fast, model, data) > 45
    assert sqnr(fast.cpu(), model.cpu(), pictures(device="cpu")) > 45


def test_memory_is_given_back(model):
    quantized, data, held = rounded(model), pictures(), []
    for _ in range(3):
        calibrated(model, quantized, data, steps=STEPS)
        se.sensitivity(model, quantized, data)
        se.accelerate(quantized, data[0])
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # Torch keeps one for each stream.
        held.append(torch.cuda.memory_allocated())
    assert held[2] <= held[0] + 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model_in_int4(dtype):
    pytest.importorskip("nncf")
    model = llama().to(GPU, dtype)
    data = [{"input_ids": sentences(4, 32)["input_ids"].to(GPU)} for _ in range(8)]
    quantized = compressed(model, data[:1], "INT4_ASYM", group_size=16)
    assert se.verify(quantized, data[0]).ok
    summary = calibrated(model, quantized, data, steps=STEPS).calibration_report.summary
    assert summary["kl_after"] < summary["kl_before"]


def test_the_command_line(tmp_path, monkeypatch):
    pytest.importorskip("nncf")
    monkeypatch.chdir(tmp_path)
    torch.save(images(16, 32), "data.pt")
    common = ["timm:test_resnet", "--device", GPU, "--data", "data.pt"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    calibrate = ["calibrate", *common, "--quantize", "w4a8", "--output", "w4.pt"]
    subprocess.run([*torchrun, sys.executable, "-m", "subgraph_extract", *calibrate], check=True)
    assert main(["profile", *common, "--checkpoint", "w4.pt"]) == 0
