"""Post-training quantization by NNCF, in the settings that the command line offers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..errors import ExtractionError
from ..support.models import clone


def quantize(
    model: nn.Module, batches: Any, scheme: str, model_type: Any = None, **settings: Any
) -> nn.Module:
    """A copy with 8-bit activations, and weights of 8 bits ("int8") or 4 ("w4a8") per channel."""
    import nncf
    from nncf.quantization.advanced_parameters import QuantizationParameters

    defaults = {"disable_bias_correction": True, "batchwise_statistics": False}
    advanced = nncf.AdvancedQuantizationParameters(**defaults | settings)
    device = nncf.TargetDevice.ANY
    if scheme == "w4a8":
        advanced.weights_quantization_params = QuantizationParameters(num_bits=4, per_channel=True)
        device = nncf.TargetDevice.NPU
    options = {
        "subset_size": len(batches),
        "target_device": device,
        "model_type": model_type,
        "advanced_parameters": advanced,
    }
    try:
        return nncf.quantize(wrappable(clone(model)), nncf.Dataset(batches), **options)
    except Exception as error:
        raise ExtractionError(f"NNCF cannot quantize this model: {error!r}") from error


def compress(model: nn.Module, example: Any, group_size: int) -> nn.Module:
    """A copy with packed int4 weights in groups. As NNCF has it, some stay at 8 bits."""
    import nncf

    fallback = nncf.GroupSizeFallbackMode.ADJUST  # For a width that the group does not divide.
    try:
        return nncf.compress_weights(
            wrappable(clone(model)),
            dataset=nncf.Dataset([example]),
            mode=nncf.CompressWeightsMode.INT4_ASYM,
            group_size=group_size,
            advanced_parameters=nncf.AdvancedCompressionParameters(
                group_size_fallback_mode=fallback
            ),
        )
    except Exception as error:
        raise ExtractionError(f"NNCF cannot compress this model: {error!r}") from error


def wrappable(model: nn.Module) -> nn.Module:
    """NNCF adds its hooks as a child, which a `Sequential` would call as its last layer."""
    return _Chain(model) if type(model).forward is nn.Sequential.forward else model


class _Chain(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self._modules.update(layers._modules)
        self._order, self.training = list(layers._modules), layers.training

    def forward(self, x: Tensor) -> Tensor:
        for name in self._order:
            x = getattr(self, name)(x)
        return x
