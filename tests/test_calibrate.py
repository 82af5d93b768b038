import copy
import os

import nncf
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import subgraph_extract as se
from subgraph_extract.support import store

from .cases import CASES
from .helpers import (
    LAYERS,
    Net,
    Small,
    close,
    flat,
    mlp,
    nncf_quantized,
    pt2e,
    rounded,
    tokens,
    unchanged,
)
from .test_cases import Root
from .test_quantizers import conv_bn_relu, fx_qat


def correlated(count, shape=(4, 3, 8, 8)):
    return [torch.randn(shape).cumsum(-1) / 2 + 0.5 for _ in range(count)]


def error(model, exact, data):
    return sum(
        float((flat(model(x)) - flat(exact(x))).detach().double().square().sum()) for x in data
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.data())
def test_patches_times_the_matrix_is_the_layer(data):
    rank, groups, stride, dilation, kernel = (data.draw(st.integers(1, 3)) for _ in range(5))
    options = {
        "groups": groups,
        "stride": stride,
        "dilation": dilation,
        "padding": data.draw(st.integers(0, 2)),
    }
    if transposed := data.draw(st.booleans()):
        options["output_padding"] = data.draw(st.integers(0, stride - 1))
    elif stride == 1 and data.draw(st.booleans()):
        options["padding"] = "same"
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    model = nn.Sequential(kind(2 * groups, 3 * groups, kernel, bias=False, **options))
    x = torch.randn(2, 2 * groups, *range(7, 7 + rank))
    op, y = se.extract_layers(model, x)["0"].op, model(x).detach()
    rows = op.patches(
        x, y.shape, *torch.unravel_index(torch.arange(y[:, 0].numel()), y.flatten(2)[:, 0].shape)
    )
    matrix = op.matrix(model[0].weight.data)
    close((rows @ matrix.mT).transpose(0, 1).flatten(1), y.movedim(1, -1).flatten(0, -2))
    assert torch.equal(op.weight(matrix), model[0].weight)


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_it_helps_on_unseen_data_and_keeps_the_kind(groups, device):
    model, data, unseen = Small(groups), correlated(8), correlated(4)
    quantized = nncf_quantized(model, data, 4).to(device)
    model, unseen = model.to(device), [x.to(device) for x in unseen]
    with unchanged(model, quantized):
        better = se.calibrate(model, quantized, iter(data))
    assert error(better, model, unseen) < error(quantized, model, unseen) / 4
    assert [row["name"] for row in better.calibration_report] == LAYERS
    assert all("rounding" in better.calibration_report[name]["steps"] for name in LAYERS[:4])
    for old, new in zip(*(se.trace(m, data[0]).layers for m in (quantized, better)), strict=True):
        assert torch.equal(old.grid.scale, new.grid.scale)
    quantized.load_state_dict(better.state_dict())
    assert torch.equal(quantized(unseen[0]), better(unseen[0]))


def test_nncf_strips_the_result():
    model, data = Small(), correlated(4)
    better = se.calibrate(model, nncf_quantized(model, data), data)
    close(nncf.strip(better, example_input=data[0])(data[0]), better(data[0]), 0.01)


def test_each_step_does_its_own_job():
    model, data = Small(), correlated(6)
    quantized = nncf_quantized(model, data, 4)
    shifted = se.calibrate(model, quantized, data, steps=["bias"], validation_data=data)
    assert max(row["mean_shift"] for row in se.compare(model, shifted, data)) < 1e-3
    assert torch.equal(shifted.conv.weight, quantized.conv.weight)
    rounded = se.calibrate(model, quantized, data, steps=["rounding"])
    assert torch.equal(rounded.conv.bias, quantized.conv.bias)
    assert error(rounded, model, data) < error(quantized, model, data) / 2


# Their weight cannot be given a quantizer, or already has one.
COMPUTED = {"pruned", "weight_norm", "weight_standardised"}
COMPUTED |= {"fake_quant_ste", "fake_quant_live_observer"}


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.name not in COMPUTED], ids=lambda case: case.name
)
def test_every_case_gets_better(case):
    model, quantized = (Root(case.make()[0]).eval() for _ in range(2))
    data = [x.to(case.dtype) for x in correlated(6 if case.shape[1:] else 40, case.shape)]
    for module in quantized.modules():
        if isinstance(module, nn.modules.conv._ConvNd | nn.Linear):
            nn.utils.parametrize.register_parametrization(module, "weight", Coarse())
    data += [-x for x in data]
    better = se.calibrate(model, quantized, data, progress=False)
    unseen = [x.to(case.dtype) for x in correlated(len(data) // 2, case.shape)]
    assert error(better, model, unseen) < error(quantized, model, unseen)
    assert not any("undone" in row["note"] for row in better.calibration_report)


class Coarse(nn.Module):
    def forward(self, weight):
        return torch.fake_quantize_per_tensor_affine(weight, 0.05, 0, -16, 15)


@pytest.mark.parametrize("program", [False, True])
def test_pt2e(program):
    model, data = Small(), correlated(6)
    quantized = pt2e(model, data[0])
    source = torch.export.export(quantized, (data[0],)) if program else quantized
    with unchanged(quantized):
        better = se.calibrate(model, source, data)
    assert isinstance(better, torch.export.ExportedProgram if program else torch.fx.GraphModule)
    assert error(better.module() if program else better, model, data) < error(
        quantized, model, data
    )


def test_qat_with_its_observers_still_on():
    data = correlated(6)
    with torch.random.fork_rng():
        model = conv_bn_relu().eval()
    quantized = fx_qat(data[0]).eval()  # From the same random weights.
    report = se.calibrate(model, quantized, data).calibration_report
    assert report["0"]["steps"] == "rounding, bias", report


def test_pruned_weights_stay_zero():
    model, data = Small(), correlated(6)
    prune.remove(prune.l1_unstructured(model.res.conv2, "weight", 0.5), "weight")
    better = se.calibrate(model, nncf_quantized(model, data, 4), data)
    weight = se.extract_layers(better, data[0])["res.conv2"].weight
    assert better.calibration_report["res.conv2"]["changed"] > 0
    assert not weight[model.res.conv2.weight == 0].any()


@pytest.mark.parametrize("count", [1, 3])
def test_dead_channels_and_few_samples(count):
    model = Net(
        lambda m, x: m.b(m.bn(m.a(x)).relu()),
        a=nn.Linear(64, 32),
        bn=nn.BatchNorm1d(32),
        b=nn.Linear(32, 4),
    )
    model.bn.weight.data[:4], model.bn.bias.data[:8] = 0, -50
    data = [torch.randn(count, 64)]
    quantized = nncf_quantized(model, data, 4)
    assert error(se.calibrate(model, quantized, data), model, data) < error(quantized, model, data)


def test_the_budget_does_not_change_the_result(monkeypatch):
    spilt, write = [], store.write_whole
    monkeypatch.setattr(store, "write_whole", lambda *given: spilt.append(1) or write(*given))
    model, data = Small(), [*correlated(3), *correlated(1, (1, 3, 10, 9))]
    quantized = nncf_quantized(model, data[:3], 4)
    first = se.calibrate(model, quantized, data, memory_budget=2**30).state_dict()
    assert not spilt
    second = se.calibrate(model, quantized, data, memory_budget=0).state_dict()
    assert len(spilt) > len(data) * len(LAYERS)
    assert not all(torch.equal(x, quantized.state_dict()[name]) for name, x in first.items())
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_the_models_run_a_fixed_number_of_times():
    runs = []
    for depth in (2, 12):
        model, data = mlp(*[8] * depth), [tokens(8, 8) for _ in range(10)]
        runs.append([])
        model.register_forward_hook(lambda *_: runs[-1].append(1))
        se.calibrate(model, rounded(model), data)
    assert len(runs[0]) == len(runs[1]) <= 2 * 2 + 2 + 3 * 3  # Read, write, judge.


def test_bad_input_is_refused():
    model, data = Small(), correlated(2)
    quantized, other = nncf_quantized(model, data), nn.Sequential(nn.Conv2d(3, 8, 3))
    trials = [
        ((model, quantized, []), "empty"),
        ((model, quantized, [data[0], data[1] * torch.nan]), "Batch 1 holds NaN"),
        ((other, quantized, data), "do not correspond"),
        ((Small(), quantized, data), "unrelated"),
        ((model, copy.deepcopy(model), data), "Nothing is quantized"),
        ((quantized, model, data), "float model first"),
    ]
    for arguments, message in trials:
        with unchanged(model, quantized), pytest.raises(se.ExtractionError, match=message):
            se.calibrate(*arguments)


def distributed_problem():
    torch.manual_seed(0)
    model = Small(2)
    quantized = copy.deepcopy(model)
    for name in LAYERS:
        nn.utils.parametrize.register_parametrization(
            quantized.get_submodule(name), "weight", Coarse()
        )
    return model, quantized, correlated(5)


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if os.uname().sysname == "Darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    model, quantized, data = distributed_problem()
    results = [se.calibrate(model, quantized, part).state_dict() for part in (data, data[rank::2])]
    with pytest.raises(se.ExtractionError, match="NaN"):
        se.calibrate(model, quantized, [data[rank], data[2] * (torch.nan if rank else 1)])
    with pytest.raises((ZeroDivisionError, se.ExtractionError), match="division"):
        se.calibrate(model, quantized, (x * (1 / (rank or n < 2)) for n, x in enumerate(data)))
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_processes_match_one(tmp_path):
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    expected = se.calibrate(*distributed_problem()).state_dict()
    for rank in range(2):
        for state in torch.load(tmp_path / f"{rank}.pt"):
            torch.testing.assert_close(state, expected)


def test_everything_is_undone_if_the_output_gets_worse():
    """The two layers' errors cancel, and only the first can be changed."""
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4, bias=False)}
    model = Net(lambda m, x: m.a(x) - m.b(x) + x, **parts)
    model.b.weight.data = model.a.weight.data.clone()
    quantized = copy.deepcopy(model)
    for layer in (quantized.a, quantized.b):
        nn.utils.parametrize.register_parametrization(layer, "weight", Coarse())
    better = se.calibrate(model, quantized, correlated(8, (16, 4)), steps=["bias"])
    torch.testing.assert_close(better.state_dict(), quantized.state_dict(), rtol=0, atol=0)
    assert "undone" in better.calibration_report["a"]["note"]
