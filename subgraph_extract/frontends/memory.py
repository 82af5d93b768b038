"""Which node each tensor object stands for, and the undoing of writes to the model's tensors."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.node import Node
from .modes import version_of
from .subclasses import is_wrapper


class Binding(NamedTuple):
    tensor: weakref.ref[Tensor]
    node: Node
    version: int
    position: int
    """The length of the tape when the tensor had that version."""


class Memory:
    def __init__(self) -> None:
        self._bindings: dict[int, Binding] = {}
        self._views: weakref.WeakKeyDictionary[Any, list[tuple[Any, Node]]] = (
            weakref.WeakKeyDictionary()
        )
        self._journal: dict[int, tuple[Tensor, Tensor]] = {}

    def look_up(self, tensor: Tensor) -> Binding | None:
        binding = self._bindings.get(id(tensor))
        return binding if binding and binding.tensor() is tensor else None

    def point(self, tensor: Tensor, node: Node, position: int) -> None:
        self._bindings[id(tensor)] = Binding(
            weakref.ref(tensor), node, version_of(tensor), position
        )

    def add_view(self, tensor: Tensor, node: Node) -> None:
        """Note where a node's values lie. Its base is that of the first node in this memory."""
        if is_dense(tensor):
            views = self._views.setdefault(tensor.untyped_storage(), [])
            node.base = views[0][1].base if views else node.base
            views.append((_geometry(tensor), node))

    def sharers(self, tensor: Tensor) -> list[tuple[bool, Node]]:
        """The nodes in a tensor's memory, latest first, each with whether it is the same view."""
        views = self._views.get(tensor.untyped_storage(), []) if is_dense(tensor) else []
        return [(geometry == _geometry(tensor), node) for geometry, node in reversed(views)]

    def back_up(self, constant: Node) -> bool:
        """Returns whether this is the first copy."""
        is_first = constant.index not in self._journal
        if is_first:
            self._journal[constant.index] = constant.value, constant.value.clone()
        return is_first

    def release_unchanged(self, constant: Node) -> None:
        if torch.equal(*self._journal[constant.index]):
            del self._journal[constant.index]

    def undo_writes(self) -> None:
        for tensor, saved in self._journal.values():
            if not torch.equal(tensor, saved):
                tensor.copy_(saved)
        self._journal.clear()


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or is_wrapper(tensor))


def _geometry(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
