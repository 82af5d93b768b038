"""Numbers that remember where they came from, so that `x.shape[-1] % 2` is recorded as such.

They derive from torch's symbolic numbers only because torch's argument parser lets those through.
"""

from __future__ import annotations

import gc
import math
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ..ir import ops
from ..ir.node import Depends, Node
from ..support.trees import is_record
from .builder import Builder


class Symbol:
    def __init__(self, builder: Builder, source: Node, value: Any) -> None:
        self.builder, self.source, self.value = builder, source, value
        if source.depends is not Depends.DATA:
            source.value = value
        builder.symbols.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def pin(self) -> Any:
        """Give up the value as a plain number, and guard it."""
        if self.builder.stack:
            self.builder.require(self.source, self.value, self._described())
            self.builder.bake()
            self.builder.tape.untraced_values |= self.source.depends is Depends.DATA
        return self.value

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not all(isinstance(operand, int | float) for operand in operands):
            if any(isinstance(operand, torch.Tensor) for operand in operands):
                return NotImplemented
            return function(*[self.pin() if x is self else x for x in operands])
        value = function(*map(plain, operands))
        if not self.builder.stack:  # It was kept beyond the recording.
            return value
        args = tuple(x.source if isinstance(x, Symbol) else x for x in operands)
        node = self.builder.add(ops.NormalizedCall("arithmetic", function, args, {}))
        if not isinstance(value, bool):
            return symbol(self.builder, node, value)
        self.builder.require(node, value, f"a test of {self._described()}")
        return value

    def _described(self) -> str:
        return "a tensor's value" if self.source.depends is Depends.DATA else "a size"

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __repr__(self) -> str:
        return format(self, "")

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        text = format(self.value, spec)
        if self.builder.stack:
            self.builder.note_text(text, self.pin)
        return text

    def __getattr__(self, name: str) -> Any:
        """Any other method of a number, such as `bit_length`."""
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(name)
        return getattr(self.pin(), name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.pin(),)

    def __deepcopy__(self, memo: Any) -> Symbol:
        return self


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: self.apply(function, other, self)
    return lambda self, *others: self.apply(function, self, *others)


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift"]:
    setattr(Symbol, f"__{_name}__", _method(getattr(operator, _name)))
    setattr(Symbol, f"__r{_name}__", _method(getattr(operator, _name), reflected=True))
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "and_", "or_", "xor"]:
    setattr(Symbol, f"__{_name.strip('_')}__", _method(getattr(operator, _name)))
for _name in ["ceil", "floor", "trunc", "sym_max", "sym_min", "sym_float"]:
    setattr(Symbol, f"__{_name}__", _method(getattr(torch if "sym" in _name else math, _name)))
Symbol.__round__ = _method(round)  # type: ignore[attr-defined]


class _Integer(Symbol, torch.SymInt):
    def __index__(self) -> int:
        return self.pin()


class _Real(Symbol, torch.SymFloat):
    pass


def symbol(builder: Builder, source: Node, value: int | float) -> Symbol:
    return (_Integer if isinstance(value, int) else _Real)(builder, source, value)


def plain(value: Any) -> Any:
    return value.value if isinstance(value, Symbol) else value


def replace_survivors(builder: Builder) -> None:
    """Put plain numbers wherever the model's code kept a symbol, as in a global list."""
    alive = [symbol for reference in builder.symbols if (symbol := reference()) is not None]
    builder.symbols.clear()
    if alive:
        _swap_everywhere(alive, [symbol.value for symbol in alive])


def _swap_everywhere(old: list[Any], new: list[Any]) -> None:
    """A tuple cannot change, so it is replaced in turn."""
    swaps = dict(zip(map(id, old), new, strict=True))
    tuples, arguments = [], tuple(old)
    for holder in gc.get_referrers(*arguments):
        if holder is arguments:
            continue
        if isinstance(holder, tuple):
            tuples.append(holder)
        elif isinstance(holder, types.CellType):
            holder.cell_contents = swaps[id(holder.cell_contents)]
        elif isinstance(holder, list | deque) and holder is not old:
            for position, item in enumerate(list(holder)):
                holder[position] = swaps.get(id(item), item)
        elif isinstance(holder, set):
            items = [swaps.get(id(item), item) for item in holder]
            holder.clear()
            holder.update(items)
        elif isinstance(holder, dict | torch.nn.Module) or is_record(holder):
            entries = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            for key, item in list(entries.items()):
                if id(key) in swaps:
                    del entries[key]
                if id(key) in swaps or id(item) in swaps:
                    entries[swaps.get(id(key), key)] = swaps.get(id(item), item)
    if tuples:
        rows = [[swaps.get(id(item), item) for item in x] for x in tuples]
        _swap_everywhere(
            tuples, [getattr(x, "_make", type(x))(y) for x, y in zip(tuples, rows, strict=True)]
        )
