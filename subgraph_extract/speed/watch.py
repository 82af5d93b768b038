"""Notices any change to tensors and modules, at a cost that does not grow with a tensor's size."""

import contextlib
import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..frontends.memory import is_dense
from ..frontends.subclasses import plain_parts
from ..support.trees import is_record

_C: Any = torch._C
_all_in = itertools.chain.from_iterable
_OF_ANY_MODULE = vars(nn.Module()).keys()
_UNWATCHED = _OF_ANY_MODULE - {"_modules", "_forward_hooks", "_forward_pre_hooks"}


class Watch:
    """A version counter misses writes through `.data` and NumPy. Copy-on-write misses none.

    Each tensor shares its memory with a lazy clone, until something asks to write to it. NumPy
    has nothing like it, so arrays are compared. Any other value only has to stay the same object.
    """

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = list(values)
        self._tensors = [x for x in self._values if isinstance(x, Tensor)]
        self._parts = [part for x in self._tensors for part in plain_parts(x) if is_dense(part)]
        self._arrays = [(x, x.tobytes()) for x in self._values if isinstance(x, np.ndarray)]
        self._share()

    def is_unchanged(self, values: Iterable[Any]) -> bool:
        now = list(values)
        if len(now) != len(self._values) or not all(map(operator.is_, now, self._values)):
            return False
        if any(array.tobytes() != before for array, before in self._arrays):
            return False
        if _places(self._parts) == self._places:
            return True
        # A kernel may ask for write access that it does not use.
        in_place = _places(self._parts) == _places(self._aliases)
        if is_same := in_place and all(map(torch.equal, self._parts, self._clones)):
            self._share()
        return is_same

    def needs_gradients(self) -> bool:
        return any(map(operator.attrgetter("requires_grad"), self._tensors))

    def _share(self) -> None:
        self._clones = list(map(_lazy_clone, self._parts))
        self._aliases = [part.data for part in self._parts]
        self._places = _places(self._parts)


class ModuleWatch:
    """Of a module and all inside it: weights, children, hooks, flags and other attributes."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        slots = (slot for part in module.modules() for slot in (part._parameters, part._buffers))
        self._slots = [slot.values() for slot in slots if slot]
        self._weights = Watch(_all_in(self._slots))
        self.accept_attributes()

    def accept_attributes(self) -> None:
        """From now on, all but parameters and buffers are compared with what they are now."""
        found = list(_containers(self._module))
        self._full, self._empty = [x for x in found if x], [x for x in found if not x]
        self._attributes = Watch(_all_in(self._full))

    def has_same_attributes(self) -> bool:
        return not any(self._empty) and self._attributes.is_unchanged(_all_in(self._full))

    def is_unchanged(self) -> bool:
        return self.has_same_attributes() and self._weights.is_unchanged(_all_in(self._slots))

    def needs_gradients(self) -> bool:
        return self._weights.needs_gradients() or self._attributes.needs_gradients()


def held_tensors(module: nn.Module) -> list[Tensor]:
    held = itertools.chain(module.parameters(), module.buffers(), *_containers(module))
    return [x for x in held if isinstance(x, Tensor)]


def _containers(root: nn.Module) -> Iterator[Collection[Any]]:
    """Live views of what each module, helper object and container holds."""
    pending: list[Any] = [root]
    seen: set[int] = set()
    while pending:
        if id(value := pending.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, dict | list | deque | set):
            yield (held := value.values() if isinstance(value, dict) and value else value)
            pending += held
        elif isinstance(value, tuple):
            pending += value
        elif type(value) is nn.Module and vars(value).keys() == _OF_ANY_MODULE:
            # It only gives tensors a path, as in a region.
            pending += [value._modules] if value._modules else []
        elif isinstance(value, nn.Module):
            yield vars(value).values()
            pending += [x for name, x in vars(value).items() if name not in _UNWATCHED]
        elif is_record(value):
            pending.append(getattr(value, "__dict__", None))


def _places(tensors: list[Tensor]) -> list[list[Any]]:
    facts: Any = _C._data_address, Tensor.storage_offset, Tensor.size, Tensor.stride
    return [list(map(fact, tensors)) for fact in facts]


def _lazy_clone(tensor: Tensor) -> Tensor:
    """Memory that NumPy, a file or another process can write to is left for a copy."""
    if tensor.untyped_storage().resizable():
        with contextlib.suppress(RuntimeError):
            return torch._lazy_clone(tensor.data)
    tensor.data = tensor.data.clone()
    return torch._lazy_clone(tensor.data)
