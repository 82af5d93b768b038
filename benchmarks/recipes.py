"""The quantized models and the scores behind the accuracy figures."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from subgraph_extract.cli.quantize import quantize

# The bits of inner weights, of the ReLUs' outputs, and of the first and last weights.
LOW_BITS = {"w4a8": (4, 8, 4), "w3a8": (3, 8, 8), "w2a8": (2, 8, 8), "w4a4": (4, 4, 8)}
TOKENS = 256
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Logits(nn.Module):
    """A transformers model as one that takes a tensor and gives a tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def from_hub(name: str, **options: Any) -> nn.Module:
    from subgraph_extract.cli import hugging_face

    return hugging_face.load(name, **options).eval()


def four_bit(model: nn.Module, data: list[Tensor], **options: Any) -> nn.Module:
    """Uncorrected, with ranges from one image at a time."""
    return quantize(model, list(torch.cat(data).split(1)), "w4a8", **options)


def low_bit_resnet(quantized: nn.Module, setting: str) -> nn.Module:
    """NNCF offers 4 and 8 bits, so others are set afterwards, on a copy."""
    from nncf.torch.function_hook.wrapper import get_hook_storage

    inner, activations, ends = LOW_BITS[setting]
    result = copy.deepcopy(quantized)
    for name, quantizer in get_hook_storage(result).named_hooks():
        if name.startswith("pre_hooks"):
            quantizer.num_bits = inner if "layer" in name else ends
        elif "relu" in name and "layer4/1/act2" not in name:  # The last one feeds the pool.
            quantizer.num_bits = activations
    return result


def int8_network(model: nn.Module, data: list[Tensor]) -> nn.Module:
    """NNCF's int8 with 7-bit weights, and activations that are asymmetric where that helps."""
    import nncf

    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE, disable_bias_correction=True
    )
    options = {"preset": nncf.QuantizationPreset.MIXED, "advanced_parameters": advanced}
    return nncf.quantize(copy.deepcopy(model), nncf.Dataset(data), subset_size=len(data), **options)


def _unit(entering: int, leaving: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(entering, leaving, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(leaving, momentum=None), nn.SiLU())


class _Stage(nn.Module):
    def __init__(self, entering: int, width: int) -> None:
        super().__init__()
        half = width // 2
        self.down, self.join = _unit(entering, width, 3, 2), _unit(3 * half, width)
        self.inner = nn.Sequential(_unit(half, half, 3), _unit(half, half, 3))

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.down(x).chunk(2, 1)
        return self.join(torch.cat([first, second, second + self.inner(second)], 1))


class Detector(nn.Module):
    """Untrained, with a YOLO's habits: SiLU, splits, one head on two levels, and boxes and scores
    in one tensor. Its batch norms take their statistics from `images`.
    """

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.fine = nn.Sequential(_unit(3, 16, 3, 2), _Stage(16, 32), _Stage(32, 64))
        self.coarse, self.narrow, self.merge = _Stage(64, 128), _unit(128, 64), _unit(128, 64, 3)
        self.head = nn.Sequential(_unit(64, 64, 3), nn.Conv2d(64, 4 + 20, 1))
        for norm in (part for part in self.modules() if isinstance(part, nn.BatchNorm2d)):
            norm.weight.data.uniform_(0.4, 0.8)
            norm.bias.data.normal_(0.6, 0.2)
        with torch.no_grad():
            self(images)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        fine = self.fine(x)
        coarse = self.narrow(self.coarse(fine))
        fine = self.merge(torch.cat([fine, nn.functional.interpolate(coarse, scale_factor=2.0)], 1))
        y = torch.cat([self.head(level).flatten(2) for level in (fine, coarse)], 2).sigmoid()
        return torch.cat([640 * y[:, :4], y[:, 4:]], 1)


def transformer(model: nn.Module, data: list[Any], bits: int = 8) -> nn.Module:
    """NNCF's recipe for transformers, with SmoothQuant."""
    import nncf

    scheme, kind = "int8" if bits == 8 else "w4a8", nncf.ModelType.TRANSFORMER
    return quantize(model, data, scheme, model_type=kind)


def int4_weights(model: nn.Module, data: list[Any], **options: Any) -> nn.Module:
    import nncf

    options = {"mode": nncf.CompressWeightsMode.INT4_ASYM, "group_size": 64, **options}
    return nncf.compress_weights(copy.deepcopy(model), dataset=nncf.Dataset(data), **options)


def int8_weights(model: nn.Module, data: list[Any]) -> nn.Module:
    import nncf

    return nncf.compress_weights(copy.deepcopy(model), dataset=nncf.Dataset(data))


def pt2e(model: nn.Module, x: Tensor, bits: int) -> nn.Module:
    """By torchao's XNNPACK quantizer, with weights of so many bits."""
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    top = 2 ** (bits - 1) - 1
    config = xnnpack.get_symmetric_quantization_config(
        is_per_channel=True, weight_qmin=-top, weight_qmax=top
    )
    exported = torch.export.export(copy.deepcopy(model), (x,)).module()
    prepared = quantize_pt2e.prepare_pt2e(exported, xnnpack.XNNPACKQuantizer().set_global(config))
    prepared(x)
    return move_exported_model_to_eval(quantize_pt2e.convert_pt2e(prepared))


def centred_sqnr(actual: Tensor, expected: Tensor) -> float:
    """Of logits without each sample's mean, which says nothing about the class."""
    if actual.dim() == 2:
        actual, expected = (y - y.mean(1, keepdim=True) for y in (actual, expected))
    return float(10 * (expected.square().sum() / (actual - expected).square().sum()).log10())
