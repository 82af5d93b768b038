"""The standalone module for any cut: it replays nodes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, GuardError
from ..graph.cut import Cut
from ..graph.interpreter import Cursor, Interpreter, Values, evaluate, run_node
from ..graph.node import Depends, Node, ancestors
from ..released import Versioned
from ..support.models import owner_of
from ..support.trees import map_leaves

_STANDALONE = ("torch", "_operator", "operator", "builtins", "math", __name__.partition(".")[0])


class Region(Versioned, nn.Module):
    """Holds its tensors under the source's paths. They are frozen until `requires_grad_()`."""

    def __init__(self, cut: Cut) -> None:
        super().__init__()
        self._held: dict[int, list[str]] = {}
        self._untrainable = ""
        self._cut = self._detach(cut)
        self._interpreter = Interpreter(self._cut.nodes, self._cut.outputs)
        floats = (n.dtype for n in cut.inputs if n.dtype and n.dtype.is_floating_point)
        self._dtype = next(floats, None)
        super().train(False)

    def forward(self, *inputs: Tensor) -> Any:
        self._check(inputs)
        given = zip(self._cut.inputs, inputs, strict=True)
        cursor = Cursor({node.index: self._interpreter.private(node, x) for node, x in given})
        self._interpreter.run(cursor, functools.partial(self._compute, inputs[0]))
        results = [cursor.values[node.index] for node in self._cut.outputs]
        if self._untrainable:
            for result in results:
                if isinstance(result, Tensor) and result.requires_grad:
                    result.register_hook(self._refuse_training)
        return results[0] if len(results) == 1 else tuple(results)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and self._untrainable:
            self._refuse_training()
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad and parameter.is_floating_point())
        return self

    def train(self, mode: bool = True) -> Self:
        """The region computes what the source did in eval mode, whatever its own mode."""
        self.training = mode
        return self

    def extra_repr(self) -> str:
        inputs, outputs = (
            [node.name for node in end] for end in (self._cut.inputs, self._cut.outputs)
        )
        return f"{inputs} -> {outputs}"

    def _compute(self, like: Tensor, node: Node, values: Values) -> Any:
        if node.index in self._held:
            held = self._look_up(node)
            if node.kind == "module":
                return run_node(node, values, held)
            return self._interpreter.private(node, held)
        if node.op is None:
            return node.value
        if node.names_device:
            return run_node(node, values, functools.partial(self._follow, node.op, like))
        if node.gradient == "stopped" and torch.is_grad_enabled():
            with torch.no_grad():
                return run_node(node, values)
        return run_node(node, values)

    def _look_up(self, node: Node) -> Any:
        held = self
        for name in self._held[node.index]:
            held = getattr(held, name)
        return held

    def _follow(self, op: Any, like: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call that names a device or a dtype follow the input's, as after `.to()`."""

        def moved(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value == self._dtype and like.is_floating_point():
                return like.dtype
            return like.device if isinstance(value, torch.device) else value

        args, kwargs = map_leaves((args, kwargs), moved)
        return op(*args, **kwargs)

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) != len(self._cut.inputs):
            names = [node.name for node in self._cut.inputs]
            raise ExtractionError(f"The region takes the tensors {names}; got {len(inputs)}.")
        for node, x in zip(self._cut.inputs, inputs, strict=True):
            sizes = self._cut.sizes.get(node, {})
            ranked = (self._cut.ranked or sizes) and node.shape is not None
            wrong_rank = ranked and x.dim() != len(node.shape or ())
            if wrong_rank or any(x.shape[axis] != size for axis, size in sizes.items()):
                raise GuardError(
                    f"The code after {node.name!r} was recorded for shape {node.shape}, and may "
                    f"not hold for {tuple(x.shape)}. Extract from the eager model, with example "
                    "inputs like this one."
                )

    def _refuse_training(self, *_: Any) -> None:
        raise ExtractionError(
            f"This region cannot be trained: {self._untrainable}, so its gradient is unknown. "
            "Train its layers' blocks instead."
        )

    def _detach(self, cut: Cut) -> Cut:
        """Copies of the nodes that point to nothing else on the tape. Tensors go into `self`."""
        listed = {node.index: node for node in cut.nodes}
        ends = cut.guards + cut.outputs
        needed = ancestors(ends, lambda n: _is_leaf(listed.get(n.index)), listed)
        copies: dict[int, Node] = {}
        for node in (*cut.inputs, *(n for n in needed if n not in cut.inputs)):
            leaf = node in cut.inputs or _is_leaf(node)
            parts = ((), {}, ()) if leaf else (node.args, node.kwargs, node.inputs)
            args, kwargs, inputs = map_leaves(
                parts, lambda x: copies[x.index] if isinstance(x, Node) else x
            )
            twin = dataclasses.replace(node, args=args, kwargs=kwargs, inputs=inputs, value=None)
            copies[node.index] = twin
            if leaf:
                twin.op, twin.writes = None, ()
            if node not in cut.inputs:
                self._adopt(node, twin)
        inputs = [copies[node.index] for node in cut.inputs]
        nodes = [node for _, node in sorted(copies.items()) if node not in inputs]
        outputs = [copies[node.index] for node in cut.outputs]
        sizes = {copies[node.index]: fixed for node, fixed in cut.sizes.items()}
        return Cut(nodes, inputs, outputs, sizes, cut.ranked)

    def _adopt(self, node: Node, twin: Node) -> None:
        if node.kind == "module":
            twin.op = None
            self._hold(node, node.call or "layer", copy.deepcopy(node.op).requires_grad_(False))  # type: ignore[union-attr]
        elif _is_leaf(node):
            value = evaluate(node)
            if isinstance(value, Tensor):
                value = value.detach().clone()
                self._hold(node, node.name, nn.Parameter(value, False) if node.parameter else value)
            else:
                twin.value = value
        elif isinstance(node.op, types.MethodDescriptorType | types.WrapperDescriptorType):
            twin.op = _Method(node.op.__name__)
        if node.gradient == "custom":
            self._untrainable = f"{node.name!r} is inside a custom autograd.Function"
        elif node.op is not None and _is_leaf(node):
            self._untrainable = f"{node.name!r} is a toolkit's own call, kept as its value"

    def _hold(self, node: Node, name: str, value: Any) -> None:
        """Register a tensor or module under the source's path, or under a free name."""
        path = name.replace("/", "_").split(".")
        owner, last = owner_of(self, ".".join(path))
        if not isinstance(owner, nn.Module) or hasattr(owner, last):
            owner, last = self, f"{'_'.join(path)}_{node.index}"
            path = [last]
        if isinstance(value, nn.Module | nn.Parameter):
            setattr(owner, last, value)
        else:
            owner.register_buffer(last, value)
        self._held[node.index] = path


def cut_of(region: Region) -> Cut:
    """A copy of the region's nodes, which refer to its tensors and modules again."""
    twin = copy.deepcopy(region._cut, _shared_ops(region._cut))
    for node in twin.nodes:
        if node.kind == "module":
            node.op = region._look_up(node)
        elif node.index in region._held:
            node.value = region._look_up(node).data
    return twin


def _shared_ops(cut: Cut) -> dict[int, Any]:
    return {id(node.op): node.op for node in cut.nodes}


@dataclasses.dataclass(frozen=True)
class _Method:
    """Calls a tensor's method by name. Torch 2.11 cannot compile a call of a stored one."""

    name: str

    def __call__(self, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, self.name)(*args, **kwargs)


def _is_leaf(node: Node | None) -> bool:
    """Whether a node is held, not computed. A toolkit's call on constants is, to stand alone."""
    if node is None or node.op is None:
        return True
    package = (getattr(node.op, "__module__", None) or "torch").partition(".")[0]
    return node.depends is Depends.NOTHING and package not in _STANDALONE and node.shape is not None
