"""Notices any change to some tensors, at a cost that does not grow with their size."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..frontends.subclasses import is_wrapper

_C: Any = torch._C


class Watch:
    """A version counter misses writes through `.data` and NumPy. Copy-on-write misses none.

    Each tensor shares its memory with a lazy clone, until something asks to write to it.
    """

    def __init__(self, tensors: Iterable[Tensor | None]) -> None:
        self._tensors = list(tensors)
        self._parts = [part for x in self._tensors if x is not None for part in _parts(x)]
        self._clones = list(map(_lazy_clone, self._parts))
        self._addresses = list(map(_C._data_address, self._parts))

    def is_unchanged(self, tensors: Iterable[Tensor | None]) -> bool:
        now = list(tensors)
        same = len(now) == len(self._tensors) and all(map(operator.is_, now, self._tensors))
        return same and list(map(_C._data_address, self._parts)) == self._addresses


def _parts(tensor: Any) -> list[Tensor]:
    """A tensor subclass keeps its values in other tensors."""
    if not is_wrapper(tensor):
        return [tensor]
    return [part for key in tensor.__tensor_flatten__()[0] for part in _parts(getattr(tensor, key))]


def _lazy_clone(tensor: Tensor) -> Tensor:
    try:
        return torch._lazy_clone(tensor.data)
    except RuntimeError:  # Its memory is a file's, or NumPy's.
        tensor.data = tensor.data.clone()
        return torch._lazy_clone(tensor.data)
