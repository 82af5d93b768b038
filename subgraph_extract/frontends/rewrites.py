"""Calls that hide a layer or a quantizer, said again in calls that matching knows.

A rewrite records some helper calls, and returns the last one. The model's code still gets the
result of its own call.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from ..ir import fake_quant, ops
from ..ir.node import Depends

Last = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Helper = Callable[..., Any]
"""Makes and records a call."""
DependsOf = Callable[[Tensor], Depends]


def _product(
    name: str, helper: Helper, depends: DependsOf, *args: Any, **kwargs: Any
) -> Last | None:
    """A constant matrix on either side of an activation."""
    bias, operands = (args[0], args[1:]) if name == "addmm" else (None, args)
    if kwargs or len(operands) != 2 or not all(isinstance(x, Tensor) for x in operands):
        return None
    left, right = operands[::-1] if name == "rmatmul" else operands

    def is_matrix(x: Tensor) -> bool:
        return (
            x.dim() == 2 and x.is_floating_point() and x.layout is torch.strided and not depends(x)
        )

    if is_matrix(right) and depends(left) is Depends.DATA and left.layout is torch.strided:
        if bias is None or (bias.shape == right.shape[1:] and not depends(bias)):
            return F.linear, (left, helper(torch.t, right), bias), {}
    elif is_matrix(left) and depends(right) is Depends.DATA and bias is None:
        if right.dim() == 1:
            return F.linear, (right, left), {}
        if right.dim() <= 3:  # It mixes the channels at each position.
            return F.conv1d, (right, helper(torch.unsqueeze, left, 2)), {}
    return None


def _nncf_lora(
    name: str, helper: Helper, depends: DependsOf, *args: Any, **kwargs: Any
) -> Last | None:
    """NNCF's FQ_LORA: a fake-quantizer on the groups of a weight plus its adapter."""
    weight, grouped_shape, a, b, *learned, level_low, level_high, levels, eps, skip = args
    if skip or kwargs:
        return None
    merged = helper(Tensor.to, helper(torch.add, weight, helper(torch.matmul, b, a)), weight.dtype)
    groups = helper(Tensor.float, helper(torch.reshape, merged, tuple(grouped_shape)))
    given = {"levels": levels, "level_low": level_low, "level_high": level_high, "eps": eps}
    if name == "symmetric_quantize_lora":
        result = helper(fake_quant.signed_scale_quantize, groups, scale=learned[0], **given)
    else:
        low, span = learned
        result = helper(
            fake_quant.asymmetric_quantize, groups, input_low=low, input_range=span, **given
        )
    return Tensor.to, (helper(torch.reshape, result, tuple(weight.shape)), weight.dtype), {}


def _quantized_input(
    name: str, helper: Helper, depends: DependsOf, *args: Any, **kwargs: Any
) -> Last | None:
    """Some of torchao's weights quantize the layer's input too."""
    if len(args) < 2 or type(args[1]) in (Tensor, torch.nn.Parameter):
        return None
    x, weight = args[:2]
    if (gain := getattr(weight, "act_pre_scale", None)) is not None:
        x = helper(torch.mul, x, gain)
    if getattr(weight, "activation_quantization", None) is not None:
        limits, version = torch.finfo(x.dtype), TorchVersion(sys.modules["torchao"].__version__)
        floor = limits.eps if version < "0.18" else limits.smallest_normal  # Its least scale.
        x = helper(fake_quant.dynamic_quantize, x, symmetric=False, per_token=True, floor=floor)
    elif (how := getattr(weight, "act_quant_kwargs", None)) and hasattr(how, "mapping_type"):
        scale, zero = (getattr(weight, f"act_quant_{key}", None) for key in ("scale", "zero_point"))
        bits = 8 - getattr(how, "reduce_range", False)
        if scale is None:
            symmetric, per_token = (
                how.mapping_type.name == "SYMMETRIC",
                "Row" in repr(how.granularity),
            )
            x = helper(
                fake_quant.dynamic_quantize, x, symmetric=symmetric, per_token=per_token, bits=bits
            )
        elif scale.numel() == 1:
            place = float(scale), 0 if zero is None else int(zero)
            x = helper(
                torch.fake_quantize_per_tensor_affine,
                x,
                *place,
                -(2 ** (bits - 1)),
                2 ** (bits - 1) - 1,
            )
    return None if x is args[0] else (getattr(F, name), (x, *args[1:]), kwargs)


REWRITES: dict[str, Callable[..., Last | None]] = {
    **dict.fromkeys(ops.PRODUCTS, _product),
    **dict.fromkeys(["symmetric_quantize_lora", "asymmetric_quantize_lora"], _nncf_lora),
    **dict.fromkeys(["linear", "conv2d"], _quantized_input),
}


@functools.cache
def opened(function: Any) -> Callable[..., Any]:
    """One of torch's Python functions without its hand-over to modes, so that its calls show."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_variadic"), lambda *_: False)
    names = function.__globals__ | checks
    twin = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
