"""Walks nested values: the arguments of a call, and a user's inputs and outputs."""

import argparse
import copy
import dataclasses
import enum
import functools
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

_CALL_CONTAINERS = (list, tuple, dict, slice)
_SEQUENCES = (list, tuple, deque)
_MAPPINGS = (dict, types.MappingProxyType)
_STANDARD_RECORDS = (types.SimpleNamespace, argparse.Namespace, UserDict, UserList, ChainMap)
_NEVER_RECORDS = (Tensor, type, enum.Enum, types.ModuleType, types.FunctionType)
_CLOSED_PACKAGES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", __name__.partition(".")[0]}
_HEAP_TYPE = 1 << 9
Keys = tuple[Any, ...]


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to everything inside the containers that torch's calls take."""
    if not isinstance(value, _CALL_CONTAINERS):
        return function(value)
    if isinstance(value, dict):
        return dict(zip(value, _mapped(value.values(), function), strict=True))
    if isinstance(value, slice):
        return slice(*_mapped((value.start, value.stop, value.step), function))
    items = _mapped(value, function)
    return items if isinstance(value, list) else tuple(items)


def _mapped(items: Iterable[Any], function: Callable[[Any], Any]) -> list[Any]:
    return [
        map_leaves(x, function) if isinstance(x, _CALL_CONTAINERS) else function(x) for x in items
    ]


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _collect((value,), found)
    return found


def _collect(items: Iterable[Any], found: list[Any]) -> None:
    for item in items:
        if not isinstance(item, _CALL_CONTAINERS):
            found.append(item)
        elif isinstance(item, slice):
            _collect((item.start, item.stop, item.step), found)
        elif item:
            _collect(item.values() if isinstance(item, dict) else item, found)


def is_record(value: object) -> bool:
    """Whether an object's attributes are a user's data. Those of a lock or a logger are not."""
    return _is_record_type(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=4096)
def _is_record_type(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    if issubclass(kind, _NEVER_RECORDS) or package == __name__.partition(".")[0]:
        return False
    if dataclasses.is_dataclass(kind) or issubclass(kind, _STANDARD_RECORDS):
        return True
    made_by_exec = package == "builtins" and bool(kind.__flags__ & _HEAP_TYPE)
    return made_by_exec or package not in _CLOSED_PACKAGES


def attributes_of(record: Any) -> dict[str, Any]:
    """A new dict, which has those in slots too."""
    state = object.__getstate__(record) if hasattr(type(record), "__slots__") else None
    slots = state[1] if isinstance(state, tuple) else {}
    return {**getattr(record, "__dict__", {}), **slots}


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, _MAPPINGS):
        return dict(value.items())
    if is_record(value) and not isinstance(value, nn.Module):
        return attributes_of(value) or None
    return None


def _rebuilt(value: Any, children: dict[Any, Any]) -> Any:
    if isinstance(value, deque):
        return type(value)(children.values(), value.maxlen)
    if isinstance(value, _SEQUENCES):
        return getattr(value, "_make", type(value))(list(children.values()))
    if type(value) in _MAPPINGS:
        return type(value)(children)
    twin = copy.copy(value)
    for key, child in children.items():
        if isinstance(value, dict):
            twin[key] = child
        if not isinstance(value, dict) or key in getattr(twin, "__dict__", ()):
            object.__setattr__(twin, key, child)
    return twin


def keyed_leaves(value: Any, keys: Keys = (), outer: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """All that is in a user's containers and objects, each with the keys that lead to it."""
    children = None if isinstance(value, Tensor) else _children(value)
    if children is None:
        yield keys, value
    elif id(value) not in outer:
        for key, child in children.items():
            yield from keyed_leaves(child, (*keys, key), (*outer, id(value)))


def map_tensors(
    value: Any, function: Callable[[Any], Any], kind: Any = Tensor, outer: Keys = ()
) -> Any:
    """A copy of a user's containers and objects, with the tensors replaced."""
    if isinstance(value, kind):
        return function(value)
    children = _children(value)
    if children is None or id(value) in outer:
        return value
    outer = (*outer, id(value))
    return _rebuilt(value, {k: map_tensors(x, function, kind, outer) for k, x in children.items()})


def named_tensors(value: Any, kind: Any = Tensor) -> dict[str, Any]:
    """By names such as "mask" and "features.0", in the order in which a recording numbers them."""
    if isinstance(value, kind):  # What most modules give, and take, needs no walk.
        return {"": value}
    only = next(iter(value.values())) if type(value) is dict and len(value) == 1 else None
    if isinstance(only, kind):
        return {str(next(iter(value))): only}
    found = keyed_leaves(value)
    return {".".join(map(str, keys)): leaf for keys, leaf in found if isinstance(leaf, kind)}


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for _, leaf in keyed_leaves(value) if isinstance(leaf, Tensor)]
