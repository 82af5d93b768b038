"""Code that the recorder has no rule for is still exact or refused, and leaves nothing behind."""

import _thread
import collections
import contextlib
import dataclasses
import gc
import random
import subprocess
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from torch import nn

import subgraph_extract as se

from .helpers import Net, Small, close, flat, images, unchanged, whole


def after_conv(function, **parts):
    return Net(lambda m, x: function(m.conv(x)).sin(), conv=nn.Conv2d(3, 3, 1), **parts)


@torch.jit.script
def scripted_write(y):
    return y.mul_(y.sigmoid())


@torch.jit.script
def scripted_range(y):
    return torch.arange(y.size(3))


def in_a_thread(y):
    thread = threading.Thread(target=y.mul_, args=(2,))
    thread.start(), thread.join()
    return y


def sets_real(y):
    z = torch.complex(y, y)
    z.real = y.cos()
    return z.abs()


EXACT = {
    "nn.init": lambda y: (nn.init.constant_(y[:, 0], 1), y)[1],
    "assertion with a size": lambda y: (torch._assert(y.dim() == 4, f"got {y.shape}"), y)[1],
}
GUARDED = {
    "parts": lambda y: sum(p.mean(2) for p in y.tensor_split(y.shape[2] // 4, 2)),
    "size as text": lambda y: y * len(f"{y.shape[2]}"),
    "shape as text": lambda y: y * len(str(y.shape)),
    "value as text": lambda y: y * len(f"{y.sum():.0f}"),
    "strides": lambda y: y.as_strided(y.shape, y.stride()),
    "bytes": lambda y: y * y.nbytes / 1e3,
    "type of a size": lambda y: y * (2 if type(y.shape[2]) is int else 3) * y.shape[2],
}
REFUSED = {
    "TorchScript writes": scripted_write,
    "TorchScript measures": lambda y: y + scripted_range(y),
    "another thread writes": in_a_thread,
    "an attribute's setter writes": sets_real,
    "vmap": torch.vmap(torch.cos),
    "a list of values": lambda y: y * y.flatten().tolist()[0],
    "grad mode": lambda y: y * (2 if torch.is_grad_enabled() else 3),
    "requires_grad": lambda y: y * (2 if y.requires_grad else 3),
    "random": lambda y: y * random.random(),
    "a rare coin": lambda y: -y if np.random.rand() < 1e-3 else y,
    "a fresh generator": lambda y: y * np.random.default_rng().random(),
    "the clock": lambda y: y * (time.perf_counter() * 1e3 % 1),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_at_any_size(name):
    model, other = after_conv(EXACT[name]), images(3, 12)
    close(whole(model, images())(other), model(other))


@pytest.mark.parametrize("name", GUARDED)
def test_exact_until_a_guard_fails(name):
    model, x = after_conv(GUARDED[name]), images()
    region = whole(model, x)
    close(region(x), model(x))
    with pytest.raises(se.GuardError):
        region(images(2, 12) + 100)


@pytest.mark.parametrize("name", REFUSED)
def test_refused_while_its_layers_still_extract(name):
    model, x = after_conv(REFUSED[name]), images()
    states = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    for source in (model, se.trace(model, x)):
        with pytest.raises(se.ExtractionError, match="cannot be extracted"):
            whole(source, x)
        close(se.extract_layers(source, x)["conv"](x), model.conv(x))
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    first: object
    second: object


def test_tensors_in_any_container_are_inputs_and_outputs():
    def forward(m, batch):
        y = m.conv(batch.first) + batch.second["deep"][0].shift
        return Pair(collections.UserDict(y=y), [torch.arange(y.shape[2]), m.conv.bias])

    def packed(x, shift):
        extra = types.MappingProxyType({"deep": [types.SimpleNamespace(shift=shift)]})
        return Pair(x, extra)

    model = Net(forward, conv=nn.Conv2d(3, 3, 1))
    region = whole(model, (packed(images(), images()),))
    inputs = images(1, 5), images(1, 5)
    truth = model(packed(*inputs))
    close(flat(region(*inputs)), flat([truth.first["y"], *truth.second]))


def test_nested_state_hooks_and_inputs_are_untouched():
    def forward(m, given):
        given.seen.append(1)
        m.log["sizes"].append(given.x.shape[2])
        m.helper.calls += 1
        m.helper.table.add_(m.helper.rng.random())
        m.helper.counts += 1
        torch.rand(1, generator=m.generator)
        return m.conv(given.x) + m.bag(torch.tensor([[1]])).sum()

    helper = types.SimpleNamespace(calls=0, table=torch.zeros(9000), counts=np.zeros(1))
    helper.rng, generator = random.Random(0), torch.Generator()
    parts = {"conv": nn.Conv2d(3, 3, 1), "bag": nn.EmbeddingBag(100, 100, max_norm=1)}
    model = Net(forward, log={"sizes": []}, helper=helper, generator=generator, **parts)
    once = model.conv.register_forward_hook(lambda *_: once.remove())
    given, state = types.SimpleNamespace(x=images(), seen=[]), generator.get_state()
    with unchanged(model):
        se.trace(model, (given,))
    assert not (given.seen or model.log["sizes"] or helper.calls or helper.table.any())
    assert not helper.counts.any() and helper.rng.random() == random.Random(0).random()
    assert torch.equal(generator.get_state(), state)


def test_no_symbol_is_left_in_a_users_object():
    kept = {"list": [], "object": types.SimpleNamespace()}

    def forward(m, x):
        kept["list"].append((x.shape, x.shape[2]))
        kept["object"].size = x.size(0)
        return m.conv(x)

    se.extract_layers(Net(forward, conv=nn.Conv2d(3, 3, 1)), images())
    ((shape, size),) = kept["list"]
    assert {type(n) for n in (*shape, size, kept["object"].size)} == {int}
    assert type(shape) is torch.Size


@pytest.mark.parametrize("call", [se.accelerate, se.export_onnx])
def test_calls_that_run_their_argument_leave_it_alone(call, tmp_path):
    block = se.extract_layers(Small(), images())["conv"]
    model, x = nn.Sequential(nn.ReLU(inplace=True), block, nn.BatchNorm2d(8)), images()
    with unchanged(model):
        call(model, x, *[tmp_path / "file.onnx"] * (call is se.export_onnx))
    assert x.min() < 0


def global_state():
    import torch._dynamo

    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    flags = torch.is_grad_enabled(), gc.isenabled(), torch._C._is_torch_function_enabled()
    return torch._dynamo.eval_frame._stance.stance, modes, flags


def test_two_threads_leave_global_state_as_it_was():
    before, barrier, done = global_state(), threading.Barrier(2), threading.Event()

    def first():
        se.extract_layers(after_conv(lambda y: (barrier.wait(20), y)[1]), images())
        done.set()

    thread = threading.Thread(target=first)
    thread.start()
    se.extract_layers(after_conv(lambda y: (barrier.wait(20), done.wait(20), y)[2]), images())
    thread.join()
    assert global_state() == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment_leaves_nothing_behind():
    model, x, before, rng = Small().train(), images(), global_state(), random.Random(0)
    for _ in range(100):
        timer = threading.Timer(rng.uniform(0, 0.03), _thread.interrupt_main)
        with unchanged(model):
            with contextlib.suppress(KeyboardInterrupt):
                timer.start()
                se.verify(model, x)
                timer.join()
                time.sleep(0.001)
            timer.join()
        assert global_state() == before


def test_precision_switches_come_back_and_still_inherit():
    code = """
import torch, subgraph_extract as se
model, x, seen = torch.nn.Conv2d(2, 2, 1), torch.randn(1, 2, 4, 4), []
model.register_forward_hook(lambda *_: seen.append(torch.backends.mkldnn.matmul.fp32_precision))
torch.set_float32_matmul_precision("medium")
se.verify(model, x)
assert set(seen) == {"ieee"} and torch.get_float32_matmul_precision() == "medium"
torch.backends.fp32_precision = "ieee"
assert torch.backends.cudnn.conv.fp32_precision == "ieee" or torch.__version__ < "2.12"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_check_that_failed_or_checked_nothing_is_false():
    model, x = Small(), images()
    blocks = se.extract_layers(model, x)
    assert se.verify(model, x, blocks=blocks)
    blocks["fc"].bias.add_(1)
    assert not se.verify(model, x, blocks=blocks)
    assert not se.verify(nn.LSTM(4, 4), torch.randn(3, 2, 4)).ok


def test_a_guarded_region_survives_export():
    model, x = after_conv(lambda y: y if y.mean() > -9 else -y), images()
    close(torch.export.export(whole(model, x), (x,)).module()(x), model(x))


def test_what_the_second_run_could_not_check_is_refused(monkeypatch):
    monkeypatch.setattr("subgraph_extract.frontends.audit._is_plain", lambda *_: 1 / 0)
    with pytest.raises(se.ExtractionError, match=r"could not be compared.*ZeroDivisionError"):
        whole(Small(), images())
