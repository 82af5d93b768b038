"""The one table of the calls that quantize. `quantizers/formats.py` reads each format."""

from enum import Enum, auto

import torch

from .node import Node


class Format(Enum):
    PLACED = auto()
    PER_TOKEN = auto()
    NNCF = auto()
    FAKE_QUANTIZE = auto()
    LEARNABLE = auto()
    OBSERVING = auto()
    DYNAMIC = auto()
    TO_INTEGERS = auto()
    """The first of a pair of calls. The second is the quantizer."""
    FROM_INTEGERS = auto()
    BLOCKS = auto()
    UNKNOWN = auto()


FORMATS = {
    "placed_quantize": Format.PLACED,
    "token_quantize": Format.PER_TOKEN,
    "symmetric_quantize": Format.NNCF,
    "asymmetric_quantize": Format.NNCF,
    "signed_scale_quantize": Format.NNCF,
    "fake_quantize_per_tensor_affine": Format.FAKE_QUANTIZE,
    "fake_quantize_per_channel_affine": Format.FAKE_QUANTIZE,
    "fake_quantize_learnable_per_tensor_affine": Format.LEARNABLE,
    "fake_quantize_learnable_per_channel_affine": Format.LEARNABLE,
    "fused_moving_avg_obs_fake_quant": Format.OBSERVING,
    "dynamic_quantize": Format.DYNAMIC,
    "quantize": Format.TO_INTEGERS,
    "quantize_per_tensor": Format.TO_INTEGERS,
    "quantize_per_channel": Format.TO_INTEGERS,
    "dequantize": Format.FROM_INTEGERS,
    "dequantize_blocks": Format.BLOCKS,
    "dequantized_copy": Format.UNKNOWN,
}
"""By a node's kind."""


def is_float8(dtype: torch.dtype | None) -> bool:
    return dtype is not None and dtype.is_floating_point and dtype.itemsize == 1


def rounds(node: Node) -> bool:
    """Whether a call is part of a quantizer: a known one, or one that a model writes out."""
    return node.kind in FORMATS or node.kind == "round" or is_float8(node.dtype)
