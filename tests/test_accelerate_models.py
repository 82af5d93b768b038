"""Regions and whole models. Which engine wins is up to the clock, so each is made to."""

import copy
import pickle
import time

import pytest
import torch
from torch import nn

import subgraph_extract as se
from subgraph_extract.deploy import runtimes
from subgraph_extract.speed import engines
from subgraph_extract.speed.integers import IntegerAdd, IntegerLayer
from subgraph_extract.support.devices import may_saturate

from .helpers import (
    Rounder,
    Small,
    close,
    images,
    llama,
    pt2e,
    rounded,
    sentences,
    seven_bit,
    sqnr,
    unchanged,
    whole,
)
from .test_accelerate import favour, on_x86

SOURCES = {
    "float": lambda x: Small(),
    "nncf": lambda x: seven_bit(Small(), x),
    "region": lambda x: whole(seven_bit(Small(), x), x, batchnorm="folded"),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("backend", ["folded", "kernels", "onnxruntime", "openvino"])
def test_each_engine_is_right_at_other_shapes_and_pickles(source, backend, monkeypatch):
    favour(monkeypatch, backend)
    monkeypatch.setattr("subgraph_extract.speed.accelerate._runtimes_on", lambda _: [backend])
    model = SOURCES[source](x := images(4))
    with unchanged(model):
        fast = se.accelerate(model, x, runtimes=backend.startswith("o"))
    assert fast.backend == backend, fast.acceleration_report
    if source != "nncf":
        assert type(fast) is type(model) and list(fast.state_dict()) == list(model.state_dict())
    for twin in (fast, pickle.loads(pickle.dumps(fast))):
        for other in (x, images(1), images(3, 11)):
            assert sqnr(twin, model, [other]) > (90 if source == "float" else 35)


def test_on_any_device(device, monkeypatch):
    favour(monkeypatch, backend := "cuda_graph" if device.type == "cuda" else "kernels")
    model, x = Small().to(device), images().to(device)
    fast = se.accelerate(model, x)
    assert fast.backend == backend
    close(fast(2 * x), model(2 * x), 1e-2 if device.type == "cuda" else 1e-4)


@on_x86
def test_activations_stay_bytes_between_integer_kernels(monkeypatch):
    favour(monkeypatch, "kernels")
    fast = se.accelerate(seven_bit(Small(), x := images()), x)
    parts = list(fast._dispatcher.engine.run.__self__.modules())
    assert sum(isinstance(part, IntegerLayer) and part.leaving is not None for part in parts) == 3
    assert any(isinstance(part, IntegerAdd) for part in parts)


@on_x86
@pytest.mark.parametrize("pool", [nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)])
def test_large_images_are_pooled_as_bytes(pool, monkeypatch):
    favour(monkeypatch, "kernels")
    layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), pool, nn.Conv2d(8, 4, 1))
    model = seven_bit(layers, x := images(2, 41))
    fast = se.accelerate(model, x)
    assert fast.backend == "kernels", fast.acceleration_report
    assert sqnr(fast, model, [x, images(1, 30)]) > 35


def test_an_exported_model(monkeypatch):
    favour(monkeypatch, "kernels")
    model = pt2e(Small(), x := images())
    fast = copy.deepcopy(se.accelerate(model, x))
    assert fast.backend == "kernels" and sqnr(fast, model, [x]) > 35


def test_it_never_runs_on_stale_weights(monkeypatch):
    favour(monkeypatch, "kernels")
    model, other, x = Small(), Small(), images()
    fast = se.accelerate(model, x)
    for twin in (model, fast):
        twin.conv.weight.data.mul_(2)
    close(fast(x), model(x))
    fast.load_state_dict(other.state_dict())
    close(fast(x), other(x))
    close(fast.double()(x.double()), other.double()(x.double()))


def test_other_branches_flags_and_gradients_go_to_the_models_own_code(monkeypatch):
    class Flagged(nn.Conv2d):
        def forward(self, x, raw=False):
            y = super().forward(x)
            return y if raw or x.mean() < 0 else y.sin()

    favour(monkeypatch, "kernels")
    model, x = Flagged(3, 3, 1), images() + 3
    fast = se.accelerate(model, x)
    assert fast.backend == "kernels"
    close(fast(-x), model(-x))
    close(fast(x, raw=True), model(x, raw=True))
    fast(x.requires_grad_()).sum().backward()
    assert x.grad is not None


def test_a_language_model_keeps_its_kind_of_output(monkeypatch):
    favour(monkeypatch, "kernels")
    model, other = llama(1), sentences(3, 9)
    fast = se.accelerate(model, sentences())
    assert fast.backend == "kernels"
    close(fast(**other).logits, model(**other).logits)


def test_a_candidate_that_saturates_is_dropped_with_the_reason():
    model = nn.Sequential(
        Rounder(1 / 255, 0, 255), nn.Conv2d(16, 4, 1), Rounder(0.1, 0, 255), nn.Tanh()
    )
    nn.init.constant_(model[1].weight, 0.1)
    model, x = rounded(model, 8), torch.ones(1, 16, 4, 4)
    fast = se.accelerate(model, x, runtimes=True)
    close(fast(x), model(x))
    assert ("saturate" in fast.acceleration_report["kernels"]["note"]) == may_saturate()
    assert "saturate" not in fast.acceleration_report["onnxruntime"]["note"]


def threads_of(session):
    """As the runtime itself reports them."""
    if session.package == "openvino":
        return session._compiled.get_property("INFERENCE_NUM_THREADS")
    return session._session.get_session_options().intra_op_num_threads


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino, int8"])
def test_a_block_in_a_runtime_follows_torchs_threads_and_leaves_none_spinning(backend, monkeypatch):
    favour(monkeypatch, backend)
    model = seven_bit(Small(), x := images())
    entering, leaving = next(se.capture(model, [x]))["res.conv1"]
    fast = se.accelerate(
        se.extract_layers(model, x)["res.conv1"], entering, int8=True, runtimes=True
    )
    assert fast.backend == backend, fast.acceleration_report
    used, kind = [], runtimes.named(backend.partition(",")[0]).session
    monkeypatch.setattr(kind, "run", lambda s, x, run=kind.run: used.append(s) or run(s, x))
    for count in (1, 2):
        torch.set_num_threads(count)
        close(fast(entering), leaving, 1e-3)
        assert threads_of(used.pop()) == count
    twin = pickle.loads(pickle.dumps(fast))
    close(twin(entering), leaving, 1e-3)
    assert twin._dispatcher.engine is not None
    time.sleep(0.1)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.15


def two_layers(scale=0.02):
    layers = [x for _ in range(2) for x in (Rounder(scale), nn.Conv2d(3, 3, 3, padding=1))]
    return rounded(nn.Sequential(*layers), 7)


@on_x86
def test_integer_kernels_clip_huge_values(monkeypatch):
    favour(monkeypatch, "kernels")
    fast = se.accelerate(model := two_layers(), x := images())
    x[:, 0], x[:, 1] = 1e9, -1e9
    assert fast.backend == "kernels" and sqnr(fast, model, [x]) > 35


def damage(monkeypatch, fault):
    """Makes the engines in torch compute on `fault(x)`."""
    build = engines._build

    def damaged(*given):
        run = build(*given)
        return lambda x: run(fault(x))

    monkeypatch.setattr(engines, "_build", damaged)


@pytest.mark.parametrize("kind", ["model", "block"])
def test_an_example_of_zeros_does_not_hide_a_wrong_engine(kind, monkeypatch):
    damage(monkeypatch, torch.neg)
    model = Small() if kind == "model" else se.extract_layers(Small(), images())["conv"]
    fast = se.accelerate(model, torch.zeros(1, 3, 8, 8))
    assert fast.backend == "block" and "dropped" in fast.acceleration_report["folded"]["note"]


def test_a_dark_example_does_not_hide_saturation(monkeypatch):
    damage(monkeypatch, lambda x: x.clamp(-100, 100))
    fast = se.accelerate(two_layers(scale=2.0), images())
    assert "dropped" in fast.acceleration_report["kernels"]["note"]


@pytest.mark.parametrize("kind", ["model", "block"])
def test_an_engine_that_is_built_again_is_checked_again(kind, monkeypatch):
    favour(monkeypatch, "folded")
    x, models = images(), [Small(), Small()]
    first, second = models if kind == "model" else (se.extract_layers(m, x)["conv"] for m in models)
    fast = se.accelerate(first, x)
    with monkeypatch.context() as patch:
        damage(patch, torch.neg)
        fast.load_state_dict(second.state_dict())
        close(fast(x), second(x))
    assert fast.backend == "block" and "dropped" in fast.acceleration_report["folded"]["note"]
    fast.load_state_dict(first.state_dict())
    close(fast(x), first(x))
    assert fast.backend == "folded" and not fast.acceleration_report["folded"]["note"]


def test_a_frozen_model_checks_only_its_inputs(monkeypatch):
    favour(monkeypatch, "kernels")
    model, x = Small(), images()
    fast = se.accelerate(model, x, frozen=True)
    monkeypatch.setattr("subgraph_extract.speed.watch.Watch.is_unchanged", None)
    for twin in (fast, pickle.loads(pickle.dumps(fast))):
        close(twin(x), model(x))
        assert twin._dispatcher.engine.backend == "kernels"
    fast(x.requires_grad_()).sum().backward()
    assert x.grad is not None
