"""The locking and the fallbacks of CUDA graphs, and what else a GPU needs, without one."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.ir import fake_quant, rounding

from .fake_cuda import FakeCuda
from .helpers import Net, Small, close, images, nncf_quantized, pt2e, rounded, sqnr
from .test_accelerate import favour


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def graphed(cuda, monkeypatch):
    def accelerate(model, x, backend="cuda_graph"):
        favour(monkeypatch, backend)
        monkeypatch.setattr("subgraph_extract.speed.accelerate._candidates", lambda *_: [backend])
        return se.accelerate(model, x)

    return accelerate


def replays(cuda):
    return sum(entry[0] == "replay" for entry in cuda.log)


def test_a_capture_shares_no_cublas_workspace(cuda, graphed):
    graphed(Small(), images())
    assert len(cuda.workspaces_dropped) >= 2 and not any(cuda.workspaces_dropped)


SOURCES = {
    "float": lambda x: Small(),
    "nncf": lambda x: nncf_quantized(Small(), [x]),
    "pt2e": lambda x: pt2e(Small(), x),
    "block": lambda x: se.extract_layers(Small(), x)["conv"],
}


@pytest.mark.parametrize("source", SOURCES)
def test_any_source_is_captured(source, cuda, graphed):
    model = SOURCES[source](x := images())
    fast = graphed(model, x)
    assert fast.acceleration_report["cuda_graph"]["note"] == ""
    cuda.log.clear()
    assert sqnr(fast, model, [images(), images()]) > 35 and replays(cuda) == 2


@pytest.mark.parametrize("backend", ["kernels, cuda_graph", "channels_last, cuda_graph"])
def test_a_graph_wraps_any_engine(backend, cuda, graphed):
    model = SOURCES["float" if "kernels" in backend else "block"](x := images())
    fast = graphed(model, x, backend)
    cuda.log.clear()
    for other in (2 * x, images(3, 11)):
        close(fast(other), model(other))
    assert fast.backend == backend and replays(cuda) == 1


def test_threads_get_their_own_results(graphed):
    model, data = Small(), [images() for _ in range(24)]
    fast = graphed(model, data[0])
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(data, pool.map(fast, data), strict=True):
            close(y, model(x))


def test_a_stream_waits_for_the_last_one_that_used_the_buffers(cuda, graphed):
    fast, first, second = graphed(Small(), x := images()), torch.cuda.Stream(), torch.cuda.Stream()
    for stream in (first, second):
        with torch.cuda.stream(stream):
            fast(x)
    assert cuda.log[-2:] == [("wait", second, first), ("replay", second)]


@pytest.mark.parametrize("when", ["at first", "in a rebuild", "at another precision"])
def test_a_capture_that_fails_falls_back_and_says_so(when, cuda, graphed, monkeypatch):
    model, x = Small(), images()
    cuda.refuses = when == "at first"
    fast = graphed(model, x)
    cuda.refuses = True
    if when == "in a rebuild":
        fast.load_state_dict((model := Small()).state_dict())
    elif when == "at another precision":
        monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision="tf32"))
    close(fast(x), model(x))
    assert "capture failed" in fast.acceleration_report["cuda_graph"]["note"]
    assert torch.cuda.current_stream() is cuda.default
    assert not cuda.capturing and not cuda.generator_is_stuck


def test_a_branch_on_a_value_is_not_captured(graphed):
    model = Net(lambda m, x: m.conv(x) if x.sum() > 0 else x, conv=nn.Conv2d(3, 3, 1))
    assert "branch" in graphed(model, images().abs()).acceleration_report["cuda_graph"]["note"]


def test_a_rebuild_waits_for_the_old_graph_before_it_frees_its_weights(cuda, graphed):
    fast = graphed(Small(), x := images())
    gc.collect()
    cuda.log.clear()
    region = fast._dispatcher.engine.run._function.__self__
    weakref.finalize(region, cuda.log.append, ("freed",))
    del region
    fast.load_state_dict(Small().state_dict())
    fast(x)
    gc.collect()
    assert cuda.log.index(("synchronize",)) < cuda.log.index(("freed",))


def test_nncfs_ties_round_away_from_zero_on_cuda(monkeypatch):
    x = torch.tensor([-2.5, -0.5, 0.5, 0.49999997, 1.5, 2.5])
    assert rounding.nearest(x, ties_away=True).tolist() == [-3, -1, 1, 0, 2, 3]
    x, limits = x[[0, 1, 2, 4, 5]], (255, -127, 127, torch.tensor(127.0), 0.0)
    assert fake_quant.symmetric_quantize(x, *limits).tolist() == [-2, 0, 0, 2, 2]
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    assert fake_quant.symmetric_quantize(x, *limits).tolist() == [-3, -1, 1, 2, 3]


def exhausted(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("place", "call"),
    [
        ("torch.autograd.grad", lambda *given: se.sensitivity(*given)),
        ("torch.autograd.grad", lambda *given: se.allocate_bits(*given, average_bits=4)),
        ("torch.linalg.cholesky_ex", lambda *given: se.calibrate(*given)),
        ("subgraph_extract.frontends.audit.run_node", lambda _, q, data: se.trace(q, data[0])),
        ("subgraph_extract.speed.fusion.frozen", lambda _, q, data: se.accelerate(q, data[0])),
    ],
)
def test_a_lack_of_memory_says_what_to_lower(place, call, monkeypatch):
    quantized = nncf_quantized(model := Small(), data := [images(4)])
    monkeypatch.setattr(place, exhausted)
    with pytest.raises(se.ExtractionError, match=r"out of memory\. Lower .*batch") as caught:
        call(model, quantized, data)
    assert isinstance(caught.value, torch.OutOfMemoryError)


def test_a_model_that_runs_out_of_memory_is_not_blamed_on_its_inputs():
    model = Net(lambda m, x: m.conv(x) + x.new_empty(2**50).sum(), conv=nn.Conv2d(3, 3, 1))
    with pytest.raises(se.ExtractionError, match="Lower the size of each batch"):
        se.compare(model, rounded(model), [images()])


def test_a_model_may_read_and_set_the_older_tf32_switches():
    code = """
import torch, subgraph_extract as se
from torch.backends import cuda, cudnn
from subgraph_extract.support.state import measuring

def read():
    return cuda.matmul.allow_tf32, cudnn.allow_tf32, torch.get_float32_matmul_precision()

@measuring
def model():
    assert read() == (False, False, "highest") and cudnn.conv.fp32_precision != "tf32"
    with cudnn.flags(enabled=False):
        pass
    cuda.matmul.allow_tf32 = True

torch.cuda.is_initialized = lambda: True
torch.cuda.get_rng_state_all, torch.cuda.set_rng_state_all = list, list
for setting in ("pass", "cuda.matmul.allow_tf32 = True", "cudnn.allow_tf32 = False"):
    exec(setting)
    before = read()
    model()
    assert read() == before, setting
"""
    subprocess.run([sys.executable, "-c", code], check=True)
