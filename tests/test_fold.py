"""Whole-model folding, and the switch to and from SyncBatchNorm."""

import dataclasses
import pickle

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import subgraph_extract as se

from .cases import CASES, BatchNormSiLU
from .helpers import (
    Net,
    Small,
    close,
    flat,
    images,
    nncf_quantized,
    pt2e,
    randomised,
    unchanged,
    whole,
)
from .test_cases import INEXPRESSIBLE, decomposed, exported, symbolic

pytestmark = pytest.mark.filterwarnings("ignore:These batch norms")

STAY = {"bn_no_running_stats", "skip_branch", "two_bns", "inplace_relu_between", "linear_3d"}
STAY |= {"input_dependent_weight"}
STAY_IN_EAGER = STAY | {"conv_called_twice", "conv_reused_without_bn", "control_flow"}
SOURCES = {
    None: lambda model, x: model,
    symbolic: lambda model, x: torch.fx.symbolic_trace(model),
    exported: lambda model, x: torch.export.export(model, (x,)).module(),
    decomposed: lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
}


def norms(model):
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("kind", SOURCES, ids=lambda kind: kind.__name__ if kind else "eager")
def test_every_case(case, kind):
    if case.name in INEXPRESSIBLE.get(kind, ()):
        pytest.skip("torch cannot capture this model")
    model, x = case.make()
    source = SOURCES[kind](model, x)
    with unchanged(source):
        folded = se.fold_batchnorm(source, x if kind is None or "linear" in case.name else None)
    left = [row for row in folded.fold_report if not row["folded"]]
    assert bool(left) == (case.name in (STAY if kind else STAY_IN_EAGER)), folded.fold_report
    assert left or not norms(folded)
    assert kind or type(folded) is type(model)
    others = [] if kind in (exported, decomposed) or "linear" in case.name else [x[..., 1:]]
    for y in (x, -x, *others):
        close(flat(folded(y)), flat(case.make()[0](y)), 4e-2 if case.name == "bfloat16" else 1e-4)


@pytest.mark.parametrize("name", ["resnet18", "tf_efficientnet_b0", "mobilenetv3_small_050"])
def test_no_batch_norm_is_left_in_timm(name):
    model = randomised(timm.create_model(name, num_classes=5)).double()
    folded = pickle.loads(pickle.dumps(se.fold_batchnorm(model, images(1, 32).double())))
    assert not norms(folded)
    for x in (images(2, 32).double(), images(1, 37).double()):
        close(folded(x), model(x), 1e-10)


def test_folding_lets_pt2e_quantize_a_grouped_transposed_conv():
    model, x = Small(groups=2), images()
    with pytest.raises(RuntimeError):
        pt2e(model, x)
    for source in (model, torch.export.export(model, (x,))):
        close(pt2e(se.fold_batchnorm(source, x), x)(x), model(x), 0.05)


@dataclasses.dataclass
class Result:
    raw: torch.Tensor
    normed: torch.Tensor


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.bn(m.conv(x)) if x.mean() > 0 else m.conv(x), "branches"),
        (
            lambda m, x: m.bn(m.conv(x)) if m.conv.bias is not None or x else m.conv(x),
            "another way",
        ),
        (lambda m, x: m.bn(m.conv(x)) * m.bn.eps, "needs it"),
        (lambda m, x: m.bn(m.conv(x)) * m.bn.weight.sum(), "also used"),
        (lambda m, x: m.bn(m.conv(x)) + m.bn(x), "something else"),
        (lambda m, x: Result(y := m.conv(x), m.bn(y)), "second consumer"),
    ],
)
def test_what_would_go_wrong_is_left_and_reported(forward, reason):
    model = Net(forward, conv=nn.Conv2d(3, 3, 1), bn=nn.BatchNorm2d(3))
    with pytest.warns(UserWarning, match=reason):
        assert norms(se.fold_batchnorm(model, images().abs()))


def test_a_pair_that_an_outer_branch_takes_apart_is_left():
    head = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    model = Net(lambda m, x: m.head(x) if x.mean() > 0 else m.head[1](x), head=head)
    close(se.fold_batchnorm(model, images() + 5)(x := images() - 5), model(x))


def test_a_modules_own_train_is_called():
    class Merging(nn.Identity):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), Merging()).train()
    assert se.fold_batchnorm(model, images())[2].merged and not model[2].merged


def test_the_number_of_runs_does_not_grow_with_the_norms_that_are_needed():
    runs = []

    def unit():
        parts = {"conv": nn.Conv2d(3, 3, 1), "bn": nn.BatchNorm2d(3)}
        return Net(lambda m, x: m.bn(m.conv(x)).tanh() / m.bn.num_features, **parts)

    plain = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    model = nn.Sequential(plain, *(unit() for _ in range(30)))
    plain.register_forward_pre_hook(lambda *_: runs.append(1))
    report = se.fold_batchnorm(model, images()).fold_report
    assert [row["name"] for row in report if row["folded"]] == ["0.1"] and len(runs) < 8


def test_shared_heads_tied_weights_and_two_batch_norms_in_a_row():
    head = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.BatchNorm2d(3))
    model = Net(
        lambda m, x: m.head(m.head(x).relu()) + m.tied(x), head=head, tied=nn.Conv2d(3, 3, 1)
    )
    model.tied.weight = head[0].weight
    folded = se.fold_batchnorm(model, x := images())
    assert not norms(folded)
    close(folded(x), model(x))


def test_an_nncf_model_is_left_as_it_is():
    model = nncf_quantized(Small(), [x := images()])
    with pytest.warns(UserWarning, match="fold before you quantize"):
        assert torch.equal(se.fold_batchnorm(model, x)(x), model(x))


def test_a_region_of_an_nncf_model_is_not_taken_for_one():
    model = nncf_quantized(Small(), [x := images()])
    folded = se.fold_batchnorm(whole(model, x), x)
    assert not any("NNCF" in row["note"] for row in folded.fold_report)
    close(folded(x), model(x))


def mixed():
    parts = [
        nn.BatchNorm1d(3),
        nn.BatchNorm2d(3),
        nn.BatchNorm3d(3),
        timm.layers.BatchNormAct2d(3),
        BatchNormSiLU(3),
    ]
    model = randomised(nn.ModuleList(parts))
    model[1].train().weight.requires_grad_(False)
    model[2].qconfig = "marker"
    return model


def outputs(model):
    shapes = [(4, 3), (2, 3, 4, 4), (2, 3, 2, 2, 2), (2, 3, 4, 4), (2, 3, 4, 4)]
    inputs = [torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in shapes]
    return flat([module(x) for module, x in zip(model, inputs, strict=True)])


def test_sync_round_trip():
    model = mixed()
    with unchanged(model):
        synced = pickle.loads(pickle.dumps(se.convert_sync_batchnorm(model)))
        back = se.revert_sync_batchnorm(synced)
    assert all(isinstance(module, nn.SyncBatchNorm) for module in synced)
    assert list(map(type, back)) == list(map(type, model))
    for result in (synced, back):
        assert list(result.state_dict()) == list(model.state_dict())
        assert [m.training for m in result] == [m.training for m in model]
        assert not result[1].weight.requires_grad and result[2].qconfig == "marker"
        close(outputs(result), outputs(model))


def test_revert_what_others_converted():
    model = mixed()
    model[4] = nn.Identity()
    back = se.revert_sync_batchnorm(
        timm.layers.convert_sync_batchnorm(pickle.loads(pickle.dumps(model)))
    )
    assert not any(isinstance(module, nn.SyncBatchNorm) for module in back)
    close(outputs(back.eval()), outputs(model.eval()))


class Towers(nn.Module):
    """It tests a size, reaches its layers by a property, and has no `bn` of its own."""

    def __init__(self):
        super().__init__()
        unit = Net(lambda m, x: m.bn(m.conv(x)), conv=nn.Conv2d(3, 3, 1), bn=nn.BatchNorm2d(3))
        self.units, self.bn, self.standardised = nn.ModuleList([unit]), None, nn.Conv2d(3, 3, 1)

    towers = property(lambda self: self.units)

    def forward(self, x):
        y = self.towers[0](x) if x.shape[-1] > 2 else x
        weight = nn.functional.batch_norm(
            self.standardised.weight.view(1, 3, -1), None, None, training=True
        )
        return nn.functional.conv2d(y if self.bn is None else self.bn(y), weight.view(3, 3, 1, 1))


def test_a_pair_that_is_only_called_whole_is_folded():
    folded = se.fold_batchnorm(model := Towers().eval(), x := torch.randn(2, 3, 4, 4))
    assert [row["folded"] for row in folded.fold_report] == [True]
    close(folded(x), model(x))


class Levels(nn.Module):
    """`other` runs for an input whose mean is below zero."""

    def __init__(self, other):
        super().__init__()
        pairs = (nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in range(2))
        self.levels, self.other = nn.ModuleList(pairs), other

    def forward(self, x):
        return self.levels[1](self.levels[0](x)) if x.mean() > 0 else self.other(self, x)


def whole_by_loop(model, x):
    for number, (level, gain) in enumerate(zip(model.levels, (1, 2), strict=True)):
        x = level(x) * gain + number / len(model.levels)
    return x


def whole_by_name(model, x):
    last = model.levels[-1]
    return x if last is None else last(x)


def part_by_index(model, x):
    return model.levels[0][0](x)


def part_by_slice(model, x):
    return model.levels[0][:1](x)


def part_by_loop(model, x):
    return sum(layer(x) for _, level in enumerate(model.levels) for layer in level)


def part_by_name(model, x):
    level = model.levels[0]
    level = level[0]
    return level(x)


def part_by_unpacking(model, x):
    for conv, _ in model.levels:
        x = conv(x)
    return x


def part_by_helper(model, x):
    return next(model.levels[0].children())(x)


WAYS = [x for name, x in list(globals().items()) if name.startswith(("whole_by_", "part_by_"))]


@pytest.mark.parametrize("other", WAYS)
def test_pairs_in_a_list_are_folded_if_no_branch_takes_them_apart(other):
    model, x = randomised(Levels(other)), images().abs()
    folded = se.fold_batchnorm(model, x)
    assert {row["folded"] for row in folded.fold_report} == {other.__name__.startswith("whole")}
    for given in (x, -x):
        close(folded(given), model(given), 1e-5)


def padded_for(x, conv):
    return F.pad(x, [conv.kernel_size[0] // 2] * 4) if x.shape[-1] % conv.stride[0] else x


def applied(x, conv):
    return conv(x)


def together_nested(self, x, flag=False):
    return self.bn(self.conv(x)) * (2 if flag else 1)


def together_in_turn(self, x, flag=False):
    x = self.conv(padded_for(-x if flag else x, self.conv))
    if self.bn is not None:
        x = self.bn(x)
    return x / self.conv.groups


def apart_by_a_test(self, x, flag=False):
    x = self.conv(x)
    if not flag:
        x = self.bn(x)
    return x


def apart_by_a_variable(self, x, flag=False):
    y = self.conv(x)
    x = self.bn(y)
    return y if flag else x


def apart_by_two_variables(self, x, flag=False):
    x = y = self.conv(x)
    x = self.bn(x)
    return y if flag else x


def apart_by_a_helper(self, x, flag=False):
    return applied(x, self.conv) if flag else self.bn(self.conv(x))


def apart_by_a_weight(self, x, flag=False):
    return F.conv2d(x, self.conv.weight) if flag else self.bn(self.conv(x))


def apart_by_the_norm(self, x, flag=False):
    return self.bn(x) if flag else self.bn(self.conv(x))


FORWARDS = [x for name, x in list(globals().items()) if name.startswith(("together_", "apart_"))]


@pytest.mark.parametrize("forward", FORWARDS)
def test_code_with_a_flag_is_folded_if_it_keeps_the_pair_together(forward):
    model, x = type("Flagged", (nn.Module,), {"forward": forward})(), images()
    model.conv, model.bn = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
    folded = se.fold_batchnorm(model := randomised(model), x)
    assert folded.fold_report["bn"]["folded"] == forward.__name__.startswith("together")
    for flag in (False, True):
        close(folded(x, flag), model(x, flag), 1e-5)


@pytest.mark.parametrize("trains", [True, False])
def test_a_layer_with_a_computed_weight_trains_as_it_did(trains):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3)).requires_grad_(trains)
    folded = se.fold_batchnorm(nn.Sequential(layer, nn.BatchNorm2d(4)).eval(), images())
    assert [x.requires_grad for x in folded.parameters()] == [trains, trains]
    assert folded(images()).requires_grad == trains
