"""What differs between devices."""

import functools

import torch
from torch import Tensor


@functools.cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's MPS has no float64."""
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return torch.float32
    return torch.float64


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(widest_float(tensor.device))


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def may_saturate() -> bool:
    """Whether this is an x86 without VNNI, which adds pairs of 8-bit products in 16 bits."""
    facts = torch.cpu.get_capabilities()
    return facts["architecture"] == "x86_64" and not (facts["avx512_vnni"] or facts["avx_vnni"])
