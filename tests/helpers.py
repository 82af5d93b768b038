"""Small models, and ways to get the truth from a source without this library."""

import contextlib

import torch
from torch import nn

import subgraph_extract as se

from .cases import _randomise


def randomised(model):
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            _randomise(module)
    return model.eval()


class Net(nn.Module):
    """A module from a function and its parts: `Net(lambda m, x: m.conv(x), conv=...)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)
        randomised(self)

    def forward(self, x):
        return self.function(self, x)


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.act = nn.ReLU(inplace=True)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(channels)

    def forward(self, x):
        y = self.bn2(self.conv2(self.act(self.bn1(self.conv1(x)))))
        y += x
        return y.relu()


class Small(nn.Module):
    """Five layers, of which four have a batch norm."""

    def __init__(self, groups=1):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.bn = nn.BatchNorm2d(8)
        self.res = Residual(8)
        self.up = nn.ConvTranspose2d(8, 8, 3, stride=2, padding=1, groups=groups)
        self.up_bn = nn.BatchNorm2d(8)
        self.fc = nn.Linear(8, 5)
        randomised(self)

    def forward(self, x):
        y = self.res(self.bn(self.conv(x)).relu())
        return self.fc(self.up_bn(self.up(y)).relu().mean((2, 3)))


LAYERS = ["conv", "res.conv1", "res.conv2", "up", "fc"]


def images(count=2, size=8):
    return torch.randn(count, 3, size, size)


def nncf_quantized(model, data, bits=8, **advanced):
    import copy

    import nncf
    from nncf.quantization.advanced_parameters import QuantizationParameters

    options = {}
    if bits != 8:
        options["target_device"] = nncf.TargetDevice.NPU
        advanced["weights_quantization_params"] = QuantizationParameters(bits, per_channel=True)
    advanced.setdefault("disable_bias_correction", True)
    options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(**advanced)
    return nncf.quantize(copy.deepcopy(model), nncf.Dataset(data), subset_size=len(data), **options)


def nncf_graph(model, x):
    from nncf.torch.function_hook.nncf_graph.nncf_graph_builder import build_nncf_graph

    return build_nncf_graph(model, x)


def pt2e(model, x, qat=False, convert=True):
    """The model with per-channel int8 weights and per-tensor activations, by torchao."""
    import copy

    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
    from torchao.testing.pt2e._xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )

    config = get_symmetric_quantization_config(is_per_channel=True, is_qat=qat)
    exported = torch.export.export(copy.deepcopy(model).train(qat), (x,)).module()
    prepare = quantize_pt2e.prepare_qat_pt2e if qat else quantize_pt2e.prepare_pt2e
    prepared = prepare(exported, XNNPACKQuantizer().set_global(config))
    prepared(x)
    result = quantize_pt2e.convert_pt2e(prepared) if convert else prepared
    return move_exported_model_to_eval(result)


def boundary(model, x, first, last):
    """The input of one submodule and the output of another, by forward hooks."""
    seen = {}
    hooks = [
        model.get_submodule(first).register_forward_pre_hook(
            lambda _, args: seen.update(x=seen.get("x", args[0].clone()))
        ),
        model.get_submodule(last).register_forward_hook(
            lambda _, args, y: seen.update(y=seen.get("y", y.clone()))
        ),
    ]
    with torch.no_grad():
        model(x)
    for hook in hooks:
        hook.remove()
    return seen["x"], seen["y"]


def flat(result):
    return torch.cat([y.flatten() for y in torch.utils._pytree.tree_leaves(result)])


def close(actual, expected, tolerance=1e-4):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@contextlib.contextmanager
def unchanged(*models):
    def state():
        modules = [module for model in models for module in model.modules()]
        stored = [t for model in models for t in model.state_dict().values()]
        tensors = [t.clone() for t in stored if isinstance(t, torch.Tensor)]
        facts = [
            (m.training, {k: id(v) for k, v in vars(m).items()}, len(m._forward_hooks))
            for m in modules
        ]
        flags = [(id(p), p.requires_grad) for model in models for p in model.parameters()]
        return [*tensors, torch.get_rng_state()], facts, flags

    tensors, *rest = state()
    yield
    now, *rest_now = state()
    assert rest_now == rest
    assert all(torch.equal(a, b) for a, b in zip(tensors, now, strict=True))


def whole(model, inputs, **options):
    return se.extract_model(model, [""], [""], example_inputs=inputs, **options)
