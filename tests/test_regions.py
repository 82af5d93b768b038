"""Regions, against the tensors that the source itself makes."""

import copy
import pickle
import random

import networkx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subgraph_extract as se

from .cases import RoundSTE
from .helpers import (
    Net,
    Small,
    boundary,
    close,
    images,
    nncf_graph,
    nncf_quantized,
    pt2e,
    unchanged,
)


def wrapped(model, x):
    from nncf.torch.function_hook import wrap_model

    model = wrap_model(copy.deepcopy(model))
    return se.trace(model, nncf_graph=nncf_graph(model, x))


FRONT_ENDS = {
    "eager": se.trace,
    "symbolic": lambda model, x: se.trace(torch.fx.symbolic_trace(model)),
    "exported": lambda model, x: se.trace(torch.export.export(model, (x,))),
    "decomposed": lambda model, x: se.trace(torch.export.export(model, (x,)).run_decompositions()),
    "nncf": wrapped,
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
@pytest.mark.parametrize("mode", ["frozen", "folded"])
@pytest.mark.parametrize(
    ("first", "last"), [("res", "res"), ("conv", "up_bn"), ("res.conv2", "res")]
)
def test_regions_by_module_path(front_end, mode, first, last):
    model, x = Small(groups=2), images()
    graph = FRONT_ENDS[front_end](model, x)
    if first == "res.conv2":
        with pytest.raises(se.ExtractionError, match="also needs"):
            se.extract_model(graph, [first], [last])
        return
    region = se.extract_model(graph, [first], [last], batchnorm=mode)
    entering, leaving = boundary(model, images(3, 11), first, last)
    close(pickle.loads(pickle.dumps(region))(entering), leaving)


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_transformer_mlp(front_end):
    from timm.layers import Mlp

    model = Net(lambda m, x: x + m.mlp(m.norm(x)), norm=nn.LayerNorm(8), mlp=Mlp(8, 16, drop=0.1))
    x = torch.randn(2, 5, 8)
    region = se.extract_model(FRONT_ENDS[front_end](model, x), ["norm"], ["mlp"])
    close(region(x), model.mlp(model.norm(x)))


class Tangle(nn.Module):
    """A random graph, whose steps are modules, so that hooks can see every tensor."""

    def __init__(self, rng):
        super().__init__()
        makers = [
            lambda: nn.Conv2d(3, 3, 3, padding=1),
            lambda: nn.ConvTranspose2d(3, 3, 3, padding=1, groups=3),
            lambda: nn.BatchNorm2d(3),
            nn.Tanh,
            lambda: Join(torch.add),
            lambda: Join(torch.mul),
            lambda: Join(through_view),
        ]
        self.wiring = []
        for number in range(9):
            step = rng.choice(makers)()
            self.add_module(f"s{number}", step)
            recent = range(max(0, number - 2), number + 1)
            self.wiring.append(rng.choices(recent, k=2 if isinstance(step, Join) else 1))

    def forward(self, x):
        values = [x]
        for number, sources in enumerate(self.wiring):
            values.append(getattr(self, f"s{number}")(*(values[i] for i in sources)))
        return tuple(values[1:])


class Join(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, a, b):
        return self.function(a, b)


def through_view(a, b):
    y = a - b
    y[:, :2].mul_(3)
    return y


@pytest.mark.parametrize("seed", range(12))
def test_random_regions_of_random_graphs(seed):
    rng, x = random.Random(seed), images()
    model = Net(lambda m, x: m.t(x), t=Tangle(rng))
    wiring, values = model.t.wiring, [x, *model(x)]
    graphs = [FRONT_ENDS[name](model, x) for name in ("eager", "symbolic", "exported", "nncf")]
    for _ in range(5):
        first = rng.randrange(9)
        lasts = rng.choices(range(first, 9), k=2)
        inside, pending = set(), list(lasts)
        while pending:
            inside.add(step := pending.pop())
            pending += [source - 1 for source in wiring[step] if source > first]
        starts = [step for step in sorted(inside) if min(wiring[step]) <= first]
        entering = dict.fromkeys(i for step in starts for i in wiring[step] if i <= first)
        for graph in graphs:
            names = ([f"t.s{step}" for step in end] for end in (starts, lasts))
            region = se.extract_model(graph, *names, batchnorm=rng.choice(["frozen", "folded"]))
            for actual, last in zip(region(*(values[i] for i in entering)), lasts, strict=True):
                close(actual, values[last + 1])


def test_one_error_lists_every_missing_tensor():
    parts = {name: nn.Conv2d(3, 3, 1) for name in "abcd"}
    model = Net(lambda m, x: m.d(m.a(x.relu()) * m.b(x) + m.c(x)), **parts)
    with pytest.raises(se.ExtractionError, match=r"b/conv2d/0.*c/conv2d/0"):
        se.extract_model(model, ["a"], ["d"], example_inputs=images())


@pytest.mark.parametrize("source", ["recorded", "walked"])
def test_quantizers_inside_stay_inside_and_pass_gradients(source):
    x = images()
    model = nncf_quantized(Small(), [x], bits=4)
    graph = (
        se.trace(model, x)
        if source == "recorded"
        else se.trace(model, nncf_graph=nncf_graph(model, x))
    )
    region = se.extract_model(graph, [""], [""]).requires_grad_().train()
    close(region(x), model(x))
    region(x).square().sum().backward()
    model(x).square().sum().backward()
    theirs = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    ours = dict(region.named_parameters())
    assert len(theirs) > 20
    for name, gradient in theirs.items():
        torch.testing.assert_close(
            ours[name.replace("/", "_")].grad, gradient, rtol=1e-3, atol=1e-5
        )


@pytest.mark.parametrize("qat", [False, True])
def test_pt2e_region(qat):
    x = images()
    model = pt2e(Small(), x, qat, convert=not qat)
    with unchanged(model):
        actual = se.extract_model(model, [""], [""])(x)
    close(actual, model(x))


def test_a_residual_block_of_a_converted_model_has_one_input():
    model = pt2e(Small(), x := images())
    entering, _ = next(se.capture(model, [x]))["res.conv1"]
    rest = se.extract_model(model, ["res"], [""])
    close(rest(entering), model(x))


def test_training_through_a_custom_function_is_refused():
    model = Net(lambda m, x: m.b(RoundSTE.apply(m.a(x))), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    region = se.extract_model(model, ["a"], ["b"], example_inputs=(x := images()))
    close(region(x), model(x))
    with pytest.raises(se.ExtractionError, match=r"autograd\.Function"):
        region.requires_grad_()


def assigns(y):
    out = torch.zeros_like(y)
    out[:, 1] = y[:, 0]
    y[:, 2] += 1
    return out + y


def aliases(y):
    view = y.flatten(2)
    F.relu(y, inplace=True)
    return view.view_as(y)


def accumulates(y):
    total = torch.zeros(y.shape)
    for part in y.chunk(3, 1):
        total += part
    return total


@pytest.mark.parametrize("middle", [assigns, aliases, accumulates])
def test_writes_are_reproduced(middle):
    model = Net(lambda m, x: m.b(middle(m.a(x))), a=nn.Conv2d(3, 3, 1), b=nn.Conv2d(3, 3, 1))
    region = se.extract_model(model, ["a"], ["b"], example_inputs=images())
    for x in (images(), images(3, 5)):
        close(region(x), model(x))


@pytest.mark.parametrize(
    ("test", "other"),
    [
        (lambda y: y.mean() > 0, -100 * torch.ones(2, 3, 8, 8)),
        (lambda y: y.shape[-1] > 6, torch.ones(2, 3, 4, 4)),
    ],
)
def test_branches_are_guarded(test, other):
    model = Net(lambda m, x: m.b(y if test(y := m.a(x)) else -y), a=nn.Tanh(), b=nn.Conv2d(3, 3, 1))
    region = se.extract_model(model, ["a"], ["b"], example_inputs=(x := images().abs()))
    close(region(2 * x), model(2 * x))
    with pytest.raises(se.GuardError):
        region(other)


def test_nncf_node_names_work_on_a_recording():
    model, x = Small(), images()
    region = se.extract_model(
        model, ["res/conv1/conv2d/0"], ["res/bn2/batch_norm/0"], example_inputs=x
    )
    entering, leaving = boundary(model, x, "res.conv1", "res.bn2")
    close(region(entering), leaving)


def test_to_networkx():
    graph = se.trace(Small(), images()).to_networkx()
    assert networkx.is_directed_acyclic_graph(graph)
    assert networkx.has_path(graph, "conv.weight", "fc/linear/0")
    assert graph.nodes["up/conv_transpose2d/0"]["shape"] == (2, 8, 15, 15)


@pytest.mark.parametrize("taken", [int, lambda size: size])
def test_a_size_from_before_a_region_fixes_its_input(taken):
    class Scaled(nn.Linear):
        def forward(self, y, length):
            return super().forward(y).relu() / length

    inner = Scaled(4, 4)
    model = Net(lambda m, x: m.inner(m.a(x), taken(x.size(1))), a=nn.Linear(4, 4), inner=inner)
    region = se.extract_model(model, ["inner"], ["inner"], example_inputs=torch.randn(2, 5, 4))
    close(region(y := torch.randn(2, 5, 4)), inner(y, 5))
    with pytest.raises(se.GuardError):
        region(torch.randn(2, 7, 4))


def test_a_size_that_an_export_took_as_a_number_stays_fixed():
    model, x = Net(lambda m, x: m.a(x).relu() / x.size(1), a=nn.Linear(4, 4)), torch.randn(2, 5, 4)
    region = se.extract_model(torch.export.export(model, (x,)), [""], [""])
    close(region(x), model(x))
    with pytest.raises(se.GuardError):
        region(torch.randn(2, 7, 4))
