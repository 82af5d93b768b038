"""What calibration needs of `torch.distributed`. With one process, each call does nothing."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor


def size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if size() > 1 else 0


def gather(value: Any) -> list[Any]:
    """Every rank's value."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def add_up(*tensors: Tensor) -> None:
    for tensor in tensors if size() > 1 else ():
        dist.all_reduce(tensor)
