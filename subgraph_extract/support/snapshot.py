"""Remembers what containers, helper objects and random generators hold, to put it back."""

import functools
import pickle
import random
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .state import Undo
from .trees import attributes_of, is_record

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_CONTAINERS = frozenset({dict, OrderedDict, set, list})


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    draw: Callable[[], Any]


def _generator(value: Any) -> _Generator | None:
    if type(value) is random.Random or value is random:
        return _Generator(value.getstate, value.setstate, value.random)
    if isinstance(value, np.random.RandomState) or value is np.random:
        return _Generator(value.get_state, value.set_state, value.random)
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _Generator(
            lambda: bits.state, functools.partial(setattr, bits, "state"), value.random
        )
    return None


class Snapshot:
    """It does not look into closures and globals, nor into the standard library's objects."""

    def __init__(self, undo: Undo) -> None:
        self._undo = undo
        self._seen: dict[int, Any] = {}
        self._empty: list[Any] = []
        self._generators: list[_Generator] = []
        self._last_states: list[bytes] = []
        undo.append(self._clear)
        self.take([random, np.random])

    def skip(self, values: Iterable[Any]) -> None:
        self._seen.update((id(value), value) for value in values)

    def take(self, values: Iterable[Any]) -> None:
        pending = [values]
        while pending:
            for value in pending.pop():
                if type(value) is tuple:
                    pending.append(value)
                elif type(value) not in _ATOMS and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    pending.append(self._remember(value))

    def take_attributes(self, attributes: dict[str, Any], skipped: Collection[str]) -> list[Any]:
        """Those of a module, of which a dozen are empty. Returns the named tensors, untaken."""
        tensors, others = [], []
        for key, value in attributes.items():
            if type(value) in _ATOMS or key in skipped:
                continue
            if type(value) in _CONTAINERS and not value:
                self._empty.append(value)
            elif isinstance(value, Tensor):
                tensors.append((key, value))
            else:
                others.append(value)
        self.take(others)
        return tensors

    def drew(self) -> bool:
        """Whether a generator of Python's or NumPy's was used since the last time of asking."""
        before = self._last_states
        self._last_states = [pickle.dumps(generator.get()) for generator in self._generators]
        return before != self._last_states

    def shift_draws(self) -> None:
        """Make the generators give other numbers than they would have."""
        for generator in self._generators:
            generator.draw()

    def _remember(self, value: Any) -> Iterable[Any]:
        """List how to restore one object, and return what it holds."""
        later, held = self._undo.append, list[Any]()
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, Tensor):  # The recorder undoes writes to its memory.
            if type(value) in (Tensor, nn.Parameter):
                later(functools.partial(_repoint, value, value.data))
        elif isinstance(value, dict):
            later(functools.partial(_refill_dict, value, dict(value.items())))
            held = list(value.values())
        elif isinstance(value, list | deque | set | bytearray):
            held = list(value)
            later(functools.partial(_refill, value, list(held)))
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            if not isinstance(value, np.memmap):
                later(functools.partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator):
            later(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, types.MethodType):
            return [value.__self__]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif generator := _generator(value):
            later(functools.partial(generator.set, generator.get()))
            self._generators.append(generator)
            self._last_states.append(pickle.dumps(generator.get()))
        if is_record(value) or isinstance(value, nn.Module):
            attributes = attributes_of(value)
            later(functools.partial(_reassign, value, attributes))
            held += attributes.values()
        return held

    def _clear(self) -> None:
        for container in filter(None, self._empty):
            container.clear()


def _differ(first: Any, second: Any) -> bool:
    return list(map(id, first)) != list(map(id, second))


def _repoint(tensor: Tensor, data: Tensor) -> None:
    if tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_set_to(data):
        tensor.data = data


def _refill_dict(container: dict[Any, Any], items: dict[Any, Any]) -> None:
    if _differ(container, items) or _differ(container.values(), items.values()):
        container.clear()
        for key, item in items.items():
            container[key] = item


def _refill(container: Any, items: list[Any]) -> None:
    if _differ(container, items):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _reassign(record: Any, attributes: dict[str, Any]) -> None:
    """Past the class's own `__setattr__`, which may refuse, or do more."""
    now = attributes_of(record)
    for name in now.keys() - attributes.keys():
        if _is_slot(record, name):
            object.__delattr__(record, name)
        else:
            del vars(record)[name]
    for name, value in attributes.items():
        if name in now and now[name] is value:
            continue
        if _is_slot(record, name):
            object.__setattr__(record, name, value)
        else:
            vars(record)[name] = value


def _is_slot(record: Any, name: str) -> bool:
    return isinstance(getattr(type(record), name, None), types.MemberDescriptorType)
