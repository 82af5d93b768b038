"""Exact or refused; the source is untouched; results stand alone; cost is linear."""

import copy
import gc
import io
import math
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn

import subgraph_extract as se

from .cases import CASES, DynamicSamePad, conv, live_observer
from .helpers import LAYERS, Net, Small, close, images, nncf_quantized, randomised, unchanged


class BranchingSamePad(nn.Module):
    """Pads only when it must, by way of plain integers."""

    def __init__(self, kernel):
        super().__init__()
        self.conv, self.kernel = nn.Conv2d(4, 4, kernel, stride=2), kernel

    def forward(self, x):
        h, w = (max(int(np.ceil(n / 2) - 1) * 2 + self.kernel - n, 0) for n in x.shape[2:])
        if h > 0 or w > 0:
            x = F.pad(x, [w // 2, w - w // 2, h // 2, h - h // 2])
        return self.conv(x)


PADDED = {
    "timm": lambda: Conv2dSame(4, 4, 3, stride=2),
    "timm_1x1": lambda: Conv2dSame(4, 4, 1, stride=2),
    "timm_dilated": lambda: Conv2dSame(4, 4, (5, 2), stride=(3, 2), dilation=2),
    "wrapper": lambda: DynamicSamePad(conv(stride=2, padding=0)),
    "branching": lambda: BranchingSamePad(3),
    "branching_unpadded_when_even": lambda: BranchingSamePad(2),
    "reflect": lambda: conv(padding_mode="reflect"),
    "circular": lambda: conv(padding_mode="circular"),
    "two_pads": lambda: nn.Sequential(nn.ZeroPad2d(1), conv(padding_mode="replicate")),
}


@pytest.mark.parametrize("name", PADDED)
@pytest.mark.parametrize("recorded", [8, 9])
def test_padding_is_inside_the_block_and_right_at_other_sizes(name, recorded):
    model = randomised(nn.Sequential(PADDED[name]()))
    (block,) = se.extract_layers(model, torch.randn(2, 4, recorded, recorded)).values()
    for shape in [(1, 4, 8, 8), (3, 4, 9, 12), (5, 4, 13, 7)]:
        x = torch.randn(shape)
        close(block(x), model(x))


def test_symbolic_graph_keeps_a_computed_pad():
    model = randomised(DynamicSamePad(conv(stride=2, padding=0)))
    block = se.extract_layers(torch.fx.symbolic_trace(model))["conv"]
    for x in (torch.randn(1, 4, 8, 9), torch.randn(3, 4, 11, 6)):
        close(block(x), model(x))


def test_a_pad_that_export_baked_in_refuses_other_sizes():
    model, x = nn.Sequential(Conv2dSame(4, 4, 3, stride=2)), torch.randn(2, 4, 9, 9)
    block = se.extract_layers(torch.export.export(model, (x,)))["0"]
    close(block(x[:1]), model(x[:1]))
    with pytest.raises(se.GuardError, match="recorded for shape"):
        block(torch.randn(2, 4, 8, 8))


def test_a_weight_computed_from_sizes_is_guarded():
    model = Net(lambda m, x: F.conv2d(x, m.c.weight / math.sqrt(x.shape[-1])), c=nn.Conv2d(3, 4, 1))
    x = images()
    block = se.extract_layers(model, x)["c"]
    close(block(x[:1]), model(x[:1]))
    with pytest.raises(se.GuardError):
        block(images(size=9))


@torch.jit.script
def scripted_mean(x):
    return x.mean()


@pytest.mark.parametrize(
    "gain",
    [
        lambda x: x.mean().item(),
        lambda x: float(x.mean()),
        lambda x: torch.from_numpy(x.numpy().mean(keepdims=True)),
        lambda x: torch.tensor(x.flatten().tolist()[0]),
        scripted_mean,
        lambda x: torch.rand(()),
    ],
)
def test_a_weight_that_only_looks_constant_is_not_a_layer(gain):
    def forward(m, x):
        return m.plain(F.conv2d(x, m.c.weight * gain(x)))

    graph = se.trace(Net(forward, c=nn.Conv2d(3, 4, 1), plain=conv()), images())
    assert [layer.name for layer in graph.layers] == ["plain"]
    assert len(graph.skipped) == 1


def test_a_global_tensor_is_a_constant():
    kernel = torch.randn(4, 3, 1, 1)
    model, x = Net(lambda m, x: F.conv2d(x, kernel)), images()
    close(se.extract_layers(model, x)["conv2d"](x), model(x))


def test_a_write_through_a_view_breaks_the_match():
    def forward(m, x):
        y = m.conv(x)
        y[:1].mul_(3)
        return m.bn(y)

    model, x = Net(forward, conv=nn.Conv2d(3, 4, 1), bn=nn.BatchNorm2d(4)), images()
    for source in (model, torch.fx.symbolic_trace(model)):
        graph = se.trace(source, x if source is model else None)
        assert not graph.layers[0].has_batchnorm
        close(se.extract_model(graph, ["conv"], ["bn"])(x), model(x))


def test_a_folded_block_refuses_an_input_on_which_the_batch_norm_has_another_axis():
    model = randomised(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
    block = se.extract_layers(model, torch.randn(2, 4), batchnorm="folded")["0"]
    with pytest.raises(se.GuardError, match="frozen"):
        block(torch.randn(2, 4, 4))


def test_verify_fails_on_a_corrupted_block():
    model, x = Small(), images()
    blocks = se.extract_layers(model, x)
    blocks["up"].weight.data *= 1.01
    blocks["fc"].bias.data[0] = math.nan
    report = se.verify(model, x, blocks=blocks)
    assert not report.ok
    assert [row["name"] for row in report if not row["ok"]] == ["up", "fc"]


class Restless(nn.Module):
    """Changes all that it can reach, and may then fail."""

    def __init__(self, fail):
        super().__init__()
        self.big, self.bn, self.fail = nn.Conv2d(3, 200, 3), nn.BatchNorm2d(200), fail
        self.register_buffer("calls", torch.zeros(()))
        self.log, self.closure = [], lambda: self.calls.add_(1)

    def forward(self, x):
        self.big.weight.data.mul_(2)
        self.big.bias.data = self.big.bias.data + 1
        self.log.append(self.closure())
        self.cache = x.add_(torch.rand(()))
        if self.fail:
            raise RuntimeError("out of tea")
        return self.bn(self.big(x))


def test_the_source_and_its_inputs_are_untouched():
    model, x = Restless(fail=False), images()
    before = x.clone()
    with unchanged(model):
        blocks = se.extract_layers(model, x)
        assert se.verify(model, x).ok
    assert not model.log and torch.equal(x, before)
    assert torch.equal(blocks["big"].weight, 2 * model.big.weight)
    assert torch.equal(blocks["big"].bias, model.big.bias + 1)


def test_the_source_is_untouched_when_it_raises():
    model, x = Restless(fail=True), images()
    with unchanged(model), pytest.raises(se.ExtractionError, match="out of tea"):
        se.trace(model, x)


def test_a_graph_is_a_snapshot():
    model, x = Small(), images()
    graph, expected = se.trace(model, x), model.bn(model.conv(x))
    model.conv.weight.data.zero_()
    for twin in (graph, pickle.loads(pickle.dumps(graph))):
        close(se.extract_layers(twin)["conv"](x), expected)


def standalone_modules():
    x = images()
    quantized = nncf_quantized(Small(), [x])
    same = randomised(nn.Sequential(Conv2dSame(3, 4, 3, stride=2), nn.BatchNorm2d(4)))
    observed = randomised(nn.Sequential(nn.Conv2d(3, 4, 1), live_observer()))
    return x, [
        (quantized, se.extract_layers(quantized, x)["conv"]),
        (same, se.extract_layers(same, x, batchnorm="folded")["0"]),
        (quantized, se.extract_model(quantized, ["conv"], ["up_bn"], example_inputs=x)),
        (observed, se.extract_model(observed, ["0"], ["1"], example_inputs=x)),
    ]


def test_results_stand_alone(device):
    x, pairs = standalone_modules()
    for source, module in pairs:
        expected = module(x)
        owned = {t.untyped_storage().data_ptr() for t in source.state_dict().values()}
        state = module.state_dict()
        assert state and not owned & {t.untyped_storage().data_ptr() for t in state.values()}
        assert not any(parameter.requires_grad for parameter in module.parameters())
        twins = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)).train()]
        for twin in (*twins, torch.compile(module, backend="eager", fullgraph=True)):
            assert torch.equal(twin(x), expected)
        if source is not pairs[-1][0]:  # torch cannot export a live observer.
            assert torch.equal(torch.export.export(module, (x,)).module()(x), expected)
            moved = twins[0].to(device, torch.float64)(x.to(device, torch.float64))
            assert moved.dtype == torch.float64
            close(moved.cpu().float(), expected, 0.05 if "Region" in repr(type(module)) else 1e-4)


def test_results_run_where_nncf_is_not_imported():
    x, pairs = standalone_modules()
    stream = io.BytesIO()
    torch.save([(module, x, module(x)) for _, module in pairs], stream)
    script = """
import io, sys, torch, subgraph_extract as se
se.trace, se.verify, se.nncf
for module, x, y in torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False):
    assert torch.allclose(module(x), y, atol=1e-5)
assert not {"nncf", "onnx"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], input=stream.getvalue(), check=True)


def test_a_chain_of_three_thousand_layers():
    units = [m for _ in range(3000) for m in (nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU())]
    model, x = nn.Sequential(*units).eval(), torch.randn(1, 2, 3)
    graph = se.trace(model, x)
    assert len(se.extract_layers(graph)) == 3000
    region = se.extract_model(graph, ["0"], ["8998"])
    assert torch.equal(pickle.loads(pickle.dumps(region))(x), model[:-1](x))


@pytest.mark.parametrize("wrapper", ["parallel", "averaged", "compiled", "nested"])
def test_wrappers_leave_no_trace_in_names(wrapper):
    model, x = Small(), images()
    if wrapper == "nested":
        model.res = torch.compile(model.res)
    model = {
        "parallel": nn.DataParallel,
        "averaged": torch.optim.swa_utils.AveragedModel,
        "compiled": torch.compile,
        "nested": lambda m: torch.compile(nn.DataParallel(m)),
    }[wrapper](model)
    report = se.verify(model, x)
    assert report.ok and [row["name"] for row in report] == LAYERS


def test_distributed_data_parallel():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        assert (
            list(se.extract_layers(nn.parallel.DistributedDataParallel(Small()), images()))
            == LAYERS
        )
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    "context", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_matter(context):
    model, x = Small(), images()
    with context():
        blocks = se.extract_layers(model, x.clone())
        assert se.verify(model, x.clone()).ok
    assert se.verify(model, x, blocks=blocks).ok


def test_a_graph_prints_as_a_table():
    model, x = next(case for case in CASES if case.name == "pruned").make()
    graph = se.trace(model, x)
    (row,) = graph.to_dict()["layers"]
    assert (row["parameters"], row["flops"], row["sparsity"]) == (148, 2 * 448 * 36, 0.5)
    assert "2x4x7x8" in repr(graph) and "<table>" in graph._repr_html_()


def test_a_block_keeps_nothing_else_alive():
    model = Small()
    weights = [weakref.ref(p.untyped_storage()) for p in model.parameters()]
    block = se.extract_model(model, ["up"], ["up_bn"], example_inputs=images())
    del model
    gc.collect()
    assert block.weight.any() and not any(weight() for weight in weights)


def test_a_graph_keeps_no_activations():
    sizes = [len(pickle.dumps(se.trace(Small(), images(count)))) for count in (1, 64)]
    assert sizes[1] < sizes[0] + 1000


def test_state_in_a_thread_local_is_put_back():
    class State(threading.local):
        def __init__(self):
            self.calls = 0

    class Counting(nn.Conv2d):
        def forward(self, x):
            self.state.calls, self.state.last = self.state.calls + 1, x
            return super().forward(x)

    model = Counting(3, 4, 1)
    model.state = State()
    assert len(se.trace(model, torch.randn(1, 3, 4, 4)).layers) == 1
    assert vars(model.state) == {"calls": 0}
