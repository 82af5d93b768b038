"""Small models, and ways to get the truth from a source without this library."""

import contextlib
import copy
import itertools

import torch
from torch import nn

import subgraph_extract as se
from benchmarks import models as benchmark_models
from subgraph_extract.deploy.runtimes.openvino import _core as _openvino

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
    import nncf
    from nncf.quantization.advanced_parameters import QuantizationParameters

    options = {}
    if bits != 8:
        options["target_device"] = nncf.TargetDevice.NPU
        advanced["weights_quantization_params"] = QuantizationParameters(bits, per_channel=True)
    advanced.setdefault("disable_bias_correction", True)
    options["advanced_parameters"] = nncf.AdvancedQuantizationParameters(**advanced)
    return nncf.quantize(copy.deepcopy(model), nncf.Dataset(data), subset_size=len(data), **options)


def seven_bit(model, x):
    """With random statistics, and weights on which no integer kernel saturates."""
    return benchmark_models.seven_bit(randomised(model), x)


def nncf_graph(model, x):
    from nncf.torch.function_hook.nncf_graph.nncf_graph_builder import build_nncf_graph

    return build_nncf_graph(model, x)


def pt2e(model, x, qat=False, convert=True, **options):
    """The model with per-channel int8 weights and per-tensor activations, by torchao."""
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
    from torchao.testing.pt2e._xnnpack_quantizer import (
        XNNPACKQuantizer,
        get_symmetric_quantization_config,
    )

    config = get_symmetric_quantization_config(is_per_channel=True, is_qat=qat)
    exported = torch.export.export(copy.deepcopy(model).train(qat), (x,), **options).module()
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


def calibrated(*arguments, **options):
    return se.calibrate(*arguments, progress=False, **options)


def by_torchao(model, config):
    from torchao.quantization import quantize_

    quantize_(model := copy.deepcopy(model), config)
    return model


def compressed(model, data, mode, **options):
    import nncf

    options.update(mode=nncf.CompressWeightsMode[mode], dataset=nncf.Dataset(data))
    return nncf.compress_weights(copy.deepcopy(model), **options)


def mlp(*widths):
    widths = widths or (64, 64, 32)
    layers = nn.Sequential()
    for pair in itertools.pairwise(widths):
        layers.extend([nn.Linear(*pair), nn.GELU()])
    return Net(lambda m, x: m.layers(x), layers=layers[:-1])


def tokens(count=128, width=64):
    """Features that move together, so that calibration has something to gain."""
    return 0.5 + torch.randn(count, 1) + 0.3 * torch.randn(count, width)


@torch.no_grad()
def output(model, batch):
    result = model(**batch) if isinstance(batch, dict) else model(batch)
    return torch.utils._pytree.tree_leaves(result)[0]


def sqnr(model, reference, data):
    actual, expected = (flat([output(m, x) for x in data]).float() for m in (model, reference))
    actual, expected = actual[expected.isfinite()], expected[expected.isfinite()]
    return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))


RUNTIMES = ("onnxruntime", "openvino")


def served(path, runtime):
    """A file's first output as a function, from the runtime's own session in float32."""
    if runtime == "openvino":
        compiled = _openvino().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        run = compiled.create_infer_request().infer
    else:
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [port.name for port in session.get_inputs()]

        def run(arrays):
            return session.run(None, dict(zip(names, arrays, strict=True)))

    return lambda *args, **named: torch.tensor(
        run([x.numpy() for x in (*args, *named.values())])[0]
    )


def llama(layers=2, **options):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "use_cache": False}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    config = transformers.LlamaConfig(num_hidden_layers=layers, **sizes | heads | options)
    return transformers.LlamaForCausalLM(config).eval()


def sentences(count=2, length=6):
    return {"input_ids": torch.randint(50, (count, length))}


class Rounder(nn.Module):
    """A fixed fake-quantizer, with a scale in all or for each row."""

    def __init__(self, scale, low=-128, high=127):
        super().__init__()
        self.register_buffer("scale", torch.as_tensor(scale).clone())
        self.register_buffer("zero", torch.zeros_like(self.scale, dtype=torch.int32))
        self.limits = low, high

    def forward(self, x):
        if self.scale.dim():
            return torch.fake_quantize_per_channel_affine(x, self.scale, self.zero, 0, *self.limits)
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero, *self.limits)


def rounded(model, bits=4):
    """A copy whose weights have a scale for each row."""
    model, top = copy.deepcopy(model), 2 ** (bits - 1) - 1
    for layer in [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)]:
        scale = layer.weight.detach().abs().flatten(1).amax(1) / top
        nn.utils.parametrize.register_parametrization(
            layer, "weight", Rounder(scale, -top - 1, top)
        )
    return model.eval()


@torch.no_grad()
def by_extremes(model, data, bits=7):
    """A copy with rounded weights, and on each layer's input a quantizer that clips no `data`."""
    result, seen = rounded(model, bits), {}
    layers = [x for x in result.modules() if isinstance(x, nn.Linear | nn.Conv2d)]

    def note(layer, given):
        seen.setdefault(layer, []).extend(map(float, given[0].aminmax()))

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(note))
        for batch in data:
            output(result, batch)
    for layer, ends in seen.items():
        low, high = min(0, *ends), max(1e-6, *ends)
        layer.entry = Rounder(scale := (high - low) / 255, 0, 255)
        layer.entry.zero.fill_(round(-low / scale))
        layer.register_forward_pre_hook(_entering)
    return result


def _entering(layer, given):
    return layer.entry(given[0])
