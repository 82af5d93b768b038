"""Notices any change to some tensors, at a cost that does not grow with their size."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


class Watch:
    """A version counter misses writes through `.data` and NumPy. Copy-on-write misses none.

    Each tensor shares its memory with a lazy clone, until something asks to write to it.
    """

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        self._tensors = list(tensors)
        self._clones = [None if x is None else _lazy_clone(x) for x in self._tensors]

    def is_unchanged(self, tensors: Iterable[Tensor | None]) -> bool:
        now = list(tensors)
        if len(now) != len(self._tensors):
            return False
        for tensor, old, clone in zip(now, self._tensors, self._clones, strict=True):
            if tensor is not old:
                return False
            if clone is not None and _C._data_address(tensor) != _C._data_address(clone):
                return False
        return True


def _lazy_clone(tensor: Tensor) -> Tensor:
    try:
        return torch._lazy_clone(tensor.data)
    except RuntimeError:  # Its memory is a file's, or NumPy's.
        tensor.data = tensor.data.clone()
        return torch._lazy_clone(tensor.data)
