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
