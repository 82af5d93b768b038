"""Which node each tensor object stands for, and the undoing of writes to the model's tensors."""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..ir.node import Node
from .modes import version_of
from .subclasses import is_wrapper

Binding = tuple[weakref.ref[Tensor], Node, int, int]
"""A tensor, its node, its version, and the length of the tape when it had that version."""


class Memory:
    def __init__(self) -> None:
        self._bindings: dict[int, Binding] = {}
        self._views: dict[int, tuple[weakref.ref[Any], list[tuple[Any, Node]]]] = {}
        self._journal: dict[int, tuple[Tensor, Tensor]] = {}

    def look_up(self, tensor: Tensor) -> Binding | None:
        binding = self._bindings.get(id(tensor))
        return binding if binding and binding[0]() is tensor else None

    def point(self, tensor: Tensor, node: Node, position: int) -> None:
        self._bindings[id(tensor)] = weakref.ref(tensor), node, version_of(tensor), position

    def add_view(self, tensor: Tensor, node: Node) -> None:
        """Note where a node's values lie. Its base is that of the first node in this memory."""
        if not is_dense(tensor):
            return
        storage = tensor.untyped_storage()
        entry = self._views.get(id(storage))
        if entry is None or entry[0]() is not storage:
            self._views[id(storage)] = weakref.ref(storage), [(_geometry(tensor), node)]
        else:
            node.base = entry[1][0][1].base
            entry[1].append((_geometry(tensor), node))

    def sharers(self, tensor: Tensor) -> list[tuple[bool, Node]]:
        """The nodes in a tensor's memory, latest first, each with whether it is the same view."""
        entry = self._views.get(id(tensor.untyped_storage())) if is_dense(tensor) else None
        if entry is None or entry[0]() is not tensor.untyped_storage():
            return []
        return [(geometry == _geometry(tensor), node) for geometry, node in reversed(entry[1])]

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
