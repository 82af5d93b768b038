"""An accelerated model does what its source would, whatever is done to it and whatever it does."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.utils.prune
from torch import nn
from torch.ao.quantization import FakeQuantize, MinMaxObserver

import subgraph_extract as se

from .helpers import close, images, llama, sentences
from .test_accelerate import favour


class Model(nn.Module):
    def __init__(self, then=None):
        super().__init__()
        self.conv, self.bn, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
        self.tail, self.then = nn.Sequential(), then
        self.gain, self.shifts, self.settings = torch.tensor([2.0]), [torch.ones(1)], {"power": 1}
        self.anchors = np.ones(1, np.float32)
        self.register_buffer("mean", torch.zeros(()))
        self.eval()

    def forward(self, x, learn=False):
        y = self.head(self.bn(self.conv(x)).relu()) * self.gain + self.shifts[0] - self.mean
        y = self.tail(y ** self.settings["power"]) * torch.tensor(self.anchors)
        if learn:
            self.mean.copy_(y.mean())
        return self.then(self, x, y) if self.then else y


@pytest.fixture(autouse=True)
def kernels_win(monkeypatch):
    favour(monkeypatch, "kernels")


def count_calls(fast):
    """Of the model's own code."""
    calls, own_code = [], fast._dispatcher._own_code
    fast._dispatcher._own_code = lambda *given: calls.append(given) or own_code(*given)
    return calls


REBUILT = {
    "a new child": lambda m: setattr(m, "head", nn.Conv2d(4, 5, 1).eval()),
    "one more child": lambda m: m.tail.append(nn.Tanh().eval()),
    "a write to a plain tensor": lambda m: m.gain.mul_(2),
    "a new plain tensor": lambda m: setattr(m, "gain", torch.tensor([5.0])),
    "a tensor in a list": lambda m: m.shifts[0].add_(1),
    "a write to an array": lambda m: m.anchors.fill(3),
    "a setting": lambda m: m.settings.update(power=2),
    "eps": lambda m: setattr(m.bn, "eps", 1.0),
    "another view": lambda m: setattr(m.conv.weight, "data", m.conv.weight.data.mT),
    "its own code": lambda m: m(images(), learn=True),
}
OWN_CODE = {
    "a part that trains": lambda m: m.bn.train(),
    "a new hook": lambda m: m.conv.register_forward_hook(lambda _, x, y: 2 * y),
    "pruning": lambda m: nn.utils.prune.l1_unstructured(m.conv, "weight", 0.5),
}


@torch.no_grad()
@pytest.mark.parametrize("name", REBUILT | OWN_CODE)
def test_any_change_shows(name):
    model, x = Model(), images()
    fast = se.accelerate(model, x)
    before = fast(x)
    for twin in (model, fast):
        torch.manual_seed(1)
        (REBUILT | OWN_CODE)[name](twin)
    calls = count_calls(fast)
    close(after := fast(x), model(x))
    assert not torch.equal(after, before) and len(calls) == (name in OWN_CODE)


def test_the_engine_is_kept_when_nothing_has_changed():
    fast = se.accelerate(Model(), x := images())
    engine = fast._dispatcher.engine
    fast.conv.weight.data_ptr()
    fast.conv.register_forward_hook(print).remove()
    fast.train().eval()(x.clone().requires_grad_())
    calls = count_calls(fast)
    fast(x)
    assert fast._dispatcher.engine is engine and not calls


def test_threads_share_one_rebuild():
    model, x = Model(), images()
    fast = copy.deepcopy(se.accelerate(model, x))
    builds, build = [], fast._dispatcher._rebuild
    fast._dispatcher._rebuild = lambda: builds.append(build())
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(fast, [x] * 8):
            close(y, model(x))
    assert len(builds) == 1 and fast._dispatcher.engine is not None


def test_a_view_that_numpy_kept_cannot_part_the_engine_from_the_state_dict():
    model, x = Model(), images()
    fast = se.accelerate(model, x)
    view = fast.conv.weight.numpy()
    fast(x)
    view *= 2
    model.load_state_dict(fast.state_dict())
    close(fast(x), model(x))


def averages(model, x, y):
    model.mean.lerp_(y.mean(), 1e-7)
    return y


def remembers(model, x, y):
    model.features = y
    return y


def overwrites(model, x, y):
    x.relu_()
    return y


EFFECTS = {
    "changes 'mean'": averages,
    "keeps values of its input": remembers,
    "changes its arguments": overwrites,
    "returns Python numbers": lambda model, x, y: (y, x.shape[-1], y.argmax().item()),
}


@torch.no_grad()
@pytest.mark.parametrize("reason", EFFECTS)
def test_a_model_that_does_more_than_give_tensors_keeps_its_own_code(reason):
    model, x = Model(EFFECTS[reason]), images(2, 11)
    fast = se.accelerate(model, images().abs())
    assert fast.backend == "block" and reason in fast.acceleration_report["kernels"]["note"]
    ours, theirs = x.clone(), x.clone()
    torch.testing.assert_close(fast(ours), model(theirs))
    assert torch.equal(ours, theirs) and torch.equal(fast.mean, model.mean)


def test_an_observer_that_has_seen_all_of_the_range_still_counts():
    model = nn.Sequential(FakeQuantize(MinMaxObserver), nn.Conv2d(3, 2, 1)).eval()
    model(10 * images())
    assert "changes" in se.accelerate(model, images()).acceleration_report["kernels"]["note"]
    model[0].disable_observer()
    fast = se.accelerate(model, images())
    assert fast.backend == "kernels"
    for twin in (model, fast):
        twin[0].enable_observer()
        twin(torch.full((1, 3, 8, 8), 100.0))
    assert torch.equal(fast[0].scale, model[0].scale)


@torch.no_grad()
def test_a_cache_that_is_passed_in_is_filled():
    model, ids = llama(1), sentences()["input_ids"]
    cache = model(ids[:, :3], use_cache=True).past_key_values
    fast = se.accelerate(model, {"input_ids": ids[:, 3:4], "past_key_values": cache})
    ours = copy.deepcopy(cache)
    fast(input_ids=ids[:, 3:4], past_key_values=ours)
    assert (cache.get_seq_length(), ours.get_seq_length()) == (3, 4)


def test_constant_results_are_the_callers_own():
    model, x = Model(lambda model, x, y: (y, 2 * model.gain, 7)), images()
    fast = se.accelerate(model, x)
    fast(x)[1].zero_()
    assert fast.backend == "kernels"
    torch.testing.assert_close(fast(x), model(x))


def test_tracers_and_transforms_see_the_models_own_code(monkeypatch):
    favour(monkeypatch, "onnxruntime")
    monkeypatch.setattr("subgraph_extract.speed.accelerate._runtimes_on", lambda _: ["onnxruntime"])
    model, x, other = Model(), images(), images()
    fast = se.accelerate(model, x, runtimes=True)
    assert fast.backend == "onnxruntime"
    close(torch.jit.trace(fast, x)(other), model(other))
    close(torch.vmap(fast)(other[:, None])[:, 0], model(other))
