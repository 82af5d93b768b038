"""Each refusal names its cause and a remedy, and leaves the source as it was."""

import pytest
import torch
from nncf.torch.function_hook import register_post_function_hook, wrap_model
from torch import nn

import subgraph_extract as se

from .helpers import Net, Residual, Small, images, nncf_graph, unchanged


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        (["res.conv3"], ["fc"], "Did you mean.*'res.conv2'"),
        (["conv1"], ["fc"], "'res.conv1'"),
        ("conv", ["bn"], r"not a string: pass \['conv'\]"),
        ([], ["bn"], "one or more names"),
        (["up"], ["conv"], "not reached from"),
    ],
)
def test_bad_names(inputs, outputs, message):
    model, x = Small(), images()
    with unchanged(model), pytest.raises(se.ExtractionError, match=message):
        se.extract_model(model, inputs, outputs, example_inputs=x)


def test_ambiguous_names():
    model = Net(
        lambda m, x: m.relu(m.b(m.a(x)).relu()), a=Residual(3), b=Residual(3), relu=nn.ReLU()
    )
    with pytest.raises(se.ExtractionError, match=r"ambiguous.*'[ab].conv1'"):
        se.extract_model(model, ["conv1"], ["b"], example_inputs=images())
    with pytest.raises(se.ExtractionError, match=r"ambiguous.*relu@0"):
        se.extract_model(torch.fx.symbolic_trace(model), ["a"], ["relu"])


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (None, "pass example_inputs"),
        (torch.zeros(1, 5, 8, 8), "raised RuntimeError.*channels"),
        ((images(), images()), "raised TypeError"),
        ({"image": images()}, "image"),
        ([images()], "tuple"),
        ((1, 3, 8, 8), "tensor"),
    ],
)
def test_bad_example_inputs(example, message):
    model = Small()
    with unchanged(model), pytest.raises(se.ExtractionError, match=message):
        se.extract_layers(model, example)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.jit.script(Small()), "TorchScript"),
        (lambda: nn.Sequential(torch.jit.trace(Small(), images())), "'0' is TorchScript"),
        (lambda: Small().to("meta"), "meta device"),
        (lambda: nn.Sequential(nn.LazyConv2d(4, 3)), "uninitialised"),
        (lambda: torch.export.export(Small().train(), (images(),)), "training mode"),
        (
            lambda: torch.export.export(Small().train(), (images(),)).run_decompositions(),
            "training",
        ),
        (lambda: torch.export.export(Small(), (images(size=9),)), "exported for"),
        (lambda: Small().state_dict(), "load it into its model"),
    ],
)
def test_bad_models(make, message):
    with pytest.raises(se.ExtractionError, match=message):
        se.trace(make(), images())


def test_bad_batchnorm_mode():
    with pytest.raises(se.ExtractionError, match="'frozen', 'folded', 'omitted'"):
        se.extract_layers(Small(), images(), batchnorm="fused")


@pytest.mark.parametrize("target", ["conv.weight", "bn/batch_norm/0"])
def test_a_stale_nncf_graph(target):
    model = wrap_model(Small())
    before = nncf_graph(model, images())
    handle = register_post_function_hook(model, target, 0, nn.Tanh())
    with pytest.raises(se.ExtractionError, match=r"stale.*build_nncf_graph"):
        se.trace(model, nncf_graph=before)
    hooked = nncf_graph(model, images())
    handle.remove()
    with pytest.raises(se.ExtractionError, match="stale"):
        se.trace(model, nncf_graph=hooked)
