"""Makes a float model ready for the weights of one of NNCF's checkpoints."""

from typing import Any

from torch import Tensor, nn

from ..errors import ExtractionError
from ..support.models import clone
from ..support.trees import keyed_leaves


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


def with_quantizers(model: nn.Module, config: Any) -> nn.Module:
    """A config names the modules to import, and not every release of NNCF checks them."""
    from nncf.torch import load_from_config

    for keys, path in keyed_leaves(config):
        if keys[-1:] == ("module_path",) and not path.startswith("nncf."):
            raise ExtractionError(f"It would import {path!r}, which is no part of NNCF.")
    return load_from_config(wrappable(model), config)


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
