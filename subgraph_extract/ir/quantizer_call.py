"""One place on a tape where a quantizer acts, and how its parameters become a `Grid`."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..support.devices import at_least_float32
from . import ops
from .grid import Grid, make_grid, on_device
from .interpreter import evaluate
from .node import Node


class Parameters(NamedTuple):
    """As the toolkit has them: shaped to broadcast against its own view of the tensor."""

    scale: Tensor
    zero: Tensor
    qmin: int
    qmax: int


class Setting(NamedTuple):
    """The value that a call's argument, named or numbered by `key`, has to take."""

    node: Node
    key: str | int
    value: Any

    @property
    def argument(self) -> Any:
        return self.node.args[self.key] if isinstance(self.key, int) else self.node.kwargs[self.key]


@dataclass(eq=False)
class QuantizerCall:
    node: Node
    """Its value is the quantized tensor, as floats."""
    source: Node | None
    """The tensor before quantizing. `None` if only its integers are stored."""
    parameters: Parameters | None
    note: str = ""
    """Why it has no parameters."""
    settings: Callable[[Parameters], list[Setting]] | None = None
    """What gives it other parameters."""
    integers: Node | None = None
    """A node whose value is the integers, if there is one."""
    blocks: tuple[int, ...] | None = None
    """If set, the parameters are repeated so often along each axis, and not broadcast."""
    has_limits: bool = True
    """Whether `settings` can change the number of bits."""
    skips: bool = False
    """Whether it counts in so narrow a type that no input gives some of its integers."""
    identity: Hashable = None
    """Sites that agree in this are one quantizer."""
    name: str = ""
    """Its quantizer's, if it carries that."""

    def __post_init__(self) -> None:
        if self.parameters is None:
            return
        scale, zero, qmin, qmax = self.parameters
        zero = torch.as_tensor(zero).to(scale.device)
        scale, zero = torch.broadcast_tensors(scale.detach(), zero.detach())
        self.parameters = Parameters(scale, zero, int(qmin), int(qmax))
        if not (scale.isfinite() & (scale != 0)).all():
            self.parameters, self.note = None, "a scale is zero or not finite"
        elif zero.is_floating_point() and (zero != zero.round()).any():
            self.parameters, self.note = None, "its zero points are not whole numbers"

    def grid(self, used: Node | None = None) -> Grid | None:
        """As it is on `used`: a constant that has the site's values, rearranged or in part."""
        if self.parameters is None:
            return None
        scale, zero, qmin, qmax = self.parameters
        grid = None
        if self.blocks is None and (
            scale.numel() == 1 or used is None or not moves(used, self.node)
        ):
            grid = make_grid(scale, zero, qmin, qmax, len(self.node.shape or ()))
        if grid is None and (layout := self._layout(used or self.node)):
            positions, axis, group_size = layout
            scale, zero = (t.flatten()[positions] for t in (scale, zero))
            scale = scale.to(at_least_float32(scale.dtype))
            grid = Grid(scale, zero.int(), qmin, qmax, axis, group_size=group_size)
        if grid is None:
            return None
        if self.node.dtype and self.node.dtype.is_floating_point:
            grid = dataclasses.replace(grid, eps=torch.finfo(self.node.dtype).eps)
        return on_device(grid, self.node.device) if self.node.device else grid

    def parameters_for(self, grid: Grid, used: Node | None = None) -> Parameters:
        """The inverse of `grid`. Parameters that `used` does not reach stay as they are."""
        assert self.parameters is not None
        scale, zero = (t.to(grid.scale, copy=True).contiguous() for t in self.parameters[:2])
        positions: Any = slice(None)
        if used is not None and scale.numel() > 1 and (layout := self._layout(used)):
            positions = layout[0].flatten()
        scale.view(-1)[positions] = grid.scale.flatten()
        zero.view(-1)[positions] = grid.zero_point.flatten().to(zero)
        return Parameters(scale, zero, grid.qmin, grid.qmax)

    def _layout(self, used: Node) -> tuple[Tensor, int | None, int | None] | None:
        """Which parameter each of a grid's entries is, with that grid's axis and group size.

        It is found by sending the parameters' numbers the way that the values go.
        """
        assert self.parameters is not None
        scale = self.parameters.scale
        if self.node.depends or self.node.shape is None:
            return None
        numbers = torch.arange(scale.numel(), dtype=torch.int32, device=scale.device).view(
            scale.shape
        )
        for axis, size in enumerate(self.blocks or ()):
            numbers = numbers.repeat_interleave(size, axis) if numbers.shape[axis] > 1 else numbers
        numbers = rearranged(numbers.expand(self.node.shape), self.node, used)
        runs = [_run_length(numbers, axis) for axis in range(numbers.dim())]
        varying = [axis for axis, run in enumerate(runs) if run < numbers.shape[axis]]
        grouped = [axis for axis in varying if runs[axis] > 1]
        if len(varying) <= 1 and not grouped:
            line = tuple(slice(None) if axis in varying else 0 for axis in range(numbers.dim()))
            return numbers[line].long(), (varying[0] if varying else None), None
        grouped = grouped or [axis for axis, run in enumerate(runs) if run > 1][:1]
        if len(grouped) != 1 or numbers.shape[grouped[0]] % runs[grouped[0]]:
            return None
        axis, size = grouped[0], runs[grouped[0]]
        return numbers.unflatten(axis, (-1, size)).select(axis + 1, 0).long(), axis, size


def _run_length(numbers: Tensor, axis: int) -> int:
    line = numbers.movedim(axis, -1)[(0,) * (numbers.dim() - 1)]
    changes = (line != line[0]).nonzero()
    return int(changes[0]) if len(changes) else len(line)


def path_between(start: Node, end: Node) -> list[Node]:
    """The nodes after `start` up to `end`, each of which is the next one's first argument."""
    path = []
    while end is not start:
        path.append(end)
        end = end.args[0]
    return path[::-1]


def moves(end: Node, start: Node) -> bool:
    return any(is_movement(node) for node in path_between(start, end))


def is_movement(node: Node) -> bool:
    """Whether a call only rearranges or selects the elements of its first argument."""
    if node.kind == "getattr":
        return node.args[1] in ("T", "mT")
    if node.kind == "view" and any(isinstance(x, torch.dtype) for x in node.args):
        return False
    return node.kind in ops.RESHAPES | ops.SELECTIONS and node.op is not None


def rearranged(values: Tensor, start: Node, end: Node) -> Tensor:
    """Other values in `start`'s place, moved as its own are on the way to `end`."""
    path = [node for node in path_between(start, end) if is_movement(node)]
    result: Any = values.contiguous() if path else values
    for node in path:
        args, kwargs = evaluate((node.args[1:], node.kwargs))
        assert node.op is not None
        result = result.contiguous() if node.kind in ("view", "unsafe_view") else result
        result = node.op(result, *args, **kwargs)
    return result


def size_of(value: Any) -> int:
    return math.prod(value.shape or ()) if isinstance(value, Node) else 0
