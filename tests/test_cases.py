"""Every hard case, through every front end that can express it, in every batch-norm mode."""

import pytest
import torch
from torch import nn

import subgraph_extract as se

from .cases import CASES
from .helpers import nncf_graph, unchanged

MODES = ["frozen", "folded", "omitted"]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


class Root(nn.Module):
    """NNCF cannot wrap a root `nn.Sequential`."""

    def __init__(self, model):
        super().__init__()
        self.net = model

    def forward(self, x):
        return self.net(x)


def counts(graph):
    return len(graph.layers), sum(layer.has_batchnorm for layer in graph.layers)


@every_case
def test_eager(case, device):
    model, x = case.make()
    if case.name == "data_parallel" and device.type == "cuda":
        model = model.module
    model, x = model.to(device), x.to(device)
    with unchanged(model):
        assert counts(se.trace(model, x)) == (case.layers, case.with_bn)
        for mode in MODES:
            report = se.verify(model, x, batchnorm=mode)
            assert report.ok and len(report) == case.layers, report


def symbolic(model, x):
    return se.trace(torch.fx.symbolic_trace(model))


def exported(model, x):
    return se.trace(torch.export.export(model, (x,)))


def decomposed(model, x):
    return se.trace(torch.export.export(model, (x,)).run_decompositions().module())


def wrapped(model, x):
    from nncf.torch.function_hook import wrap_model

    model = wrap_model(model)
    return se.trace(model, nncf_graph=nncf_graph(model, x))


# What torch itself cannot capture, or keeps as one opaque call.
INEXPRESSIBLE = {
    symbolic: {"control_flow", "fake_quant_live_observer", "bn_subclass"}
    | {"timm_conv_same", "data_parallel"},
    exported: {"control_flow", "fake_quant_live_observer"},
    decomposed: {"control_flow", "fake_quant_live_observer"},
    wrapped: set(),
}


@every_case
@pytest.mark.parametrize("front_end", INEXPRESSIBLE, ids=lambda function: function.__name__)
def test_front_ends_agree_with_the_eager_source(case, front_end):
    if case.name in INEXPRESSIBLE[front_end]:
        pytest.skip("torch cannot capture this model")
    model, x = case.make()
    graph = front_end(Root(case.make()[0]).eval(), x)
    source = Root(model).eval()
    if front_end is wrapped:
        source(x)  # Building NNCF's graph ran the other copy once, which moves a live observer.
    assert counts(graph) == (case.layers, case.with_bn)
    assert [x.name for x in graph.layers] == [x.name for x in se.trace(source, x).layers]
    for mode in MODES:
        blocks = se.extract_layers(graph, batchnorm=mode)
        report = se.verify(source, x, batchnorm=mode, blocks=blocks)
        assert report.ok, report
        assert se.verify(graph, x, batchnorm=mode).ok
