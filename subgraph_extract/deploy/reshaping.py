"""Splits, slices and squeezes of a dynamic axis. The exporter assumes that they go as they did on
the example, and a file would not say so.
"""

import functools
import itertools
import sys
from typing import Any

import torch
from torch import SymInt, Tensor, nn
from torch.overrides import TorchFunctionMode

from ..ir import ops
from ..ir.node import Node

_EVEN_SPLITS = frozenset({"split", "unsafe_split", "chunk", "unsafe_chunk"})
_PLAIN_BOUNDS = None, -1, 0, 1, sys.maxsize
"""Any axis that is not empty holds these."""


def for_any_size(module: nn.Module, checks_splits: bool) -> nn.Module:
    """Unless the module checks its splits' numbers of parts, they fix the size of their axis."""

    @functools.wraps(forward := module.forward)
    def adapted(*args: Any, **kwargs: Any) -> Any:
        with _AnySize(checks_splits):
            return forward(*args, **kwargs)

    module.forward = adapted
    return module


class _AnySize(TorchFunctionMode):
    def __init__(self, checks_splits: bool) -> None:
        super().__init__()
        self._checks_splits = checks_splits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = ops.raw_name(func), kwargs or {}
        if name in ("__getitem__", "__setitem__"):
            return _index(func, *args)
        if func is torch.ops.aten.slice.Tensor:
            return _slice(*args, **kwargs)
        if name == "squeeze" and len(args) == 1 and not kwargs:
            return _squeeze(*args)
        if name in (*_EVEN_SPLITS, "tensor_split") and args:
            return self._parts(name, *args, **kwargs) or func(*args, **kwargs)
        return func(*args, **kwargs)

    def _parts(self, kind: str, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """As slices, or none where the exporter's own are right."""
        number, dim = _arguments(*args, **kwargs)
        if not isinstance(size := x.size(dim), SymInt) or isinstance(number, Tensor):
            return ()
        if not isinstance(number, int | SymInt):
            if kind in _EVEN_SPLITS:
                return ()
            cuts = list(number)
        elif kind == "tensor_split":
            cuts = [
                n * (size // number) + torch.sym_min(n, size % number) for n in range(1, number)
            ]
        else:
            size = size if self._checks_splits else int(size)
            step = _part_size(kind, size, number)
            cuts = [n * step for n in range(1, int(_rounded_up(size, step)))]
        return tuple(_slice(x, dim, *pair) for pair in itertools.pairwise([None, *cuts, None]))


def splits_evenly(node: Any) -> bool:
    """Whether its number of parts follows from the size. A list of sizes fixes that."""
    if not (isinstance(node, Node) and node.kind in _EVEN_SPLITS):
        return False
    number, _ = _arguments(*node.args[1:], **node.kwargs)
    return isinstance(number.value if isinstance(number, Node) else number, int)


def part_count(kind: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of an even split, as arithmetic on sizes, which a file can check."""
    number, dim = _arguments(*args, **kwargs)
    return _rounded_up(x.size(dim), _part_size(kind, x.size(dim), number))


def _index(op: Any, x: Tensor, key: Any, *value: Any) -> Any:
    """A slice is a view, so it can be taken first."""
    items = list(key) if isinstance(key, tuple) else [key]
    counts = list(map(_axes_indexed, items))
    for n, item in enumerate(items):
        axis = -sum(counts[n:]) if any(y is ... for y in items[:n]) else sum(counts[:n])
        if _may_overshoot(item) and isinstance(x.size(axis), SymInt):
            x, items[n] = _slice(x, axis, item.start, item.stop, item.step or 1), slice(None)
            key = tuple(items)
    return op(x, key, *value)


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Tensor:
    """With `x[:512]` of a shorter example, the exporter would leave the slice out."""

    def within(bound: Any) -> Any:
        if not isinstance(size := x.size(dim), SymInt) or _is_plain(bound):
            return bound
        if isinstance(bound, int):
            return torch.sym_max(size + bound, 0) if bound < 0 else torch.sym_min(size, bound)
        # At another size, it may have another sign.
        is_negative = torch.sym_min(torch.sym_max(-bound, 0), 1)
        return torch.sym_min(size, torch.sym_max(bound + is_negative * size, 0))

    return torch.ops.aten.slice.Tensor(x, dim, within(start), within(end), step)


def _squeeze(x: Tensor) -> Tensor:
    """A dynamic axis stays, also at a size of 1."""
    axes = [n for n, size in enumerate(x.shape) if not isinstance(size, SymInt) and size == 1]
    return x.squeeze(axes) if axes else x


def _may_overshoot(item: Any) -> bool:
    """A slice with a tensor for a bound is left to the exporter."""
    bounds = (item.start, item.stop) if isinstance(item, slice) else ()
    return not all(map(_is_plain, bounds)) and not any(isinstance(x, Tensor) for x in bounds)


def _is_plain(bound: Any) -> bool:
    return isinstance(bound, int | None) and bound in _PLAIN_BOUNDS


def _axes_indexed(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.dim()
    return int(not (item is None or item is ... or isinstance(item, bool)))


def _arguments(number: Any = None, dim: int = 0, **named: Any) -> tuple[Any, int]:
    """Each spelling of a split has its own name for the number."""
    return next(iter(named.values()), number), dim


def _part_size(kind: str, size: Any, number: Any) -> Any:
    """Of each part but the last."""
    return _rounded_up(size, number) if "chunk" in kind else number


def _rounded_up(size: Any, divisor: Any) -> Any:
    return (size + divisor - 1) // divisor
