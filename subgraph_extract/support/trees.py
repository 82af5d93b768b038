"""Walks nested values: the arguments of a call, and a user's inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CONTAINERS = (list, tuple, dict, slice)


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to everything inside the containers that calls take."""
    if not isinstance(value, _CONTAINERS):
        return function(value)
    if isinstance(value, list):
        return [map_leaves(item, function) for item in value]
    if isinstance(value, tuple):
        return tuple([map_leaves(item, function) for item in value])
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    return slice(*map_leaves([value.start, value.stop, value.step], function))


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def map_tensors(value: Any, function: Callable[[Any], Any], kind: type = Tensor) -> Any:
    """Replace the tensors in a user's containers, keeping the containers' types."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: map_tensors(item, function, kind) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(item, function, kind) for item in value]
        return getattr(value, "_make", type(value))(items)
    return torch.utils._pytree.tree_map_only(kind, function, value)


def tensors_in(value: Any) -> list[Tensor]:
    """In the order in which a recording numbers its inputs."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, collect)
    return found
