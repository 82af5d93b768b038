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
from ..graph.node import Depends, Node, ancestors, map_leaves
from ..graph.program import evaluate, last_uses, step
from ..matching.regions import Cut

_STANDALONE = ("torch", "_operator", "operator", "builtins", "math", __name__.partition(".")[0])


class Region(nn.Module):
    """Holds its tensors under the source's paths. They are frozen until `requires_grad_()`."""

    def __init__(self, cut: Cut) -> None:
        super().__init__()
        self._held: dict[int, list[str]] = {}
        self._untrainable = ""
        nodes = self._detach(cut)
        given = {node.index for node in cut.inputs}
        # These come first, so that pickle meets each node after those that it points to.
        self._nodes = [node for index, node in nodes.items() if index not in given]
        self._inputs = [nodes[node.index] for node in cut.inputs]
        self._outputs = [nodes[node.index] for node in cut.outputs]
        self._freed = last_uses(self._nodes, self._outputs)
        self._written = {base for node in self._nodes for base in node.writes}
        self._sizes = [cut.sizes.get(node, {}) for node in cut.inputs]
        self._ranked = cut.ranked
        floats = (n.dtype for n in cut.inputs if n.dtype and n.dtype.is_floating_point)
        self._dtype = next(floats, None)
        super().train(False)

    def forward(self, *inputs: Tensor) -> Any:
        self._check(inputs)
        values: dict[int, Any] = {}
        for node, x in zip(self._inputs, inputs, strict=True):
            values[node.index] = x.clone() if node.base in self._written else x
        for node in self._nodes:
            values[node.index] = self._compute(node, values, inputs[0])
            for index in self._freed[node.index]:
                del values[index]
        results = [values[node.index] for node in self._outputs]
        for result in results if self._untrainable else ():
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
        inputs, outputs = ([node.name for node in end] for end in (self._inputs, self._outputs))
        return f"{inputs} -> {outputs}"

    def _compute(self, node: Node, values: dict[int, Any], like: Tensor) -> Any:
        if node.index in self._held:
            held = self._look_up(node)
            if node.kind == "module":
                return step(node, values, held)
            return held.clone() if node.base in self._written else held
        if node.op is None:
            return node.value
        if node.placed:
            return step(node, values, functools.partial(self._follow, node.op, like))
        if node.gradient == "stopped" and torch.is_grad_enabled():
            with torch.no_grad():
                return step(node, values)
        return step(node, values)

    def _look_up(self, node: Node) -> Any:
        held = self
        for name in self._held[node.index]:
            held = getattr(held, name)
        return held

    def _takes_any_size(self) -> bool:
        return not any(self._sizes) and not any(node.kind == "guard" for node in self._nodes)

    def _tests_batch(self) -> bool:
        guards = [node for node in self._nodes if node.kind == "guard"]
        found = ancestors(guards, lambda node: node.depends is Depends.DATA)
        return any(node.kind == "size" and node.args[1:] in ((), (0,)) for node in found)

    def _thaw(self) -> Cut:
        """The region as a cut, with its tensors back in the nodes. That uses the region up."""
        for node in self._nodes:
            if node.kind == "module":
                node.op = self._look_up(node)
            elif node.index in self._held:
                node.value = self._look_up(node).data
        sizes = dict(zip(self._inputs, self._sizes, strict=True))
        return Cut(self._inputs, self._outputs, self._nodes, sizes, self._ranked)

    def _follow(self, op: Any, like: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Make a call that names a device or a dtype follow the input's, as after `.to()`."""

        def moved(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value == self._dtype and like.is_floating_point():
                return like.dtype
            return like.device if isinstance(value, torch.device) else value

        args, kwargs = map_leaves((args, kwargs), moved)
        return op(*args, **kwargs)

    def _check(self, inputs: tuple[Tensor, ...]) -> None:
        if len(inputs) != len(self._inputs):
            names = [node.name for node in self._inputs]
            raise ExtractionError(f"The region takes the tensors {names}; got {len(inputs)}.")
        for node, sizes, x in zip(self._inputs, self._sizes, inputs, strict=True):
            ranked = (self._ranked or sizes) and node.shape is not None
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

    def _detach(self, cut: Cut) -> dict[int, Node]:
        """Copies of the nodes that point to nothing else on the tape. Tensors go into `self`."""
        listed = {node.index: node for node in cut.nodes}
        ends = [node for node in cut.nodes if node.kind == "guard"] + cut.outputs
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
        return dict(sorted(copies.items()))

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
        owner: Any = self
        *parents, last = path = name.replace("/", "_").split(".")
        for part in parents:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        if not isinstance(owner, nn.Module) or hasattr(owner, last):
            owner, last = self, f"{'_'.join(path)}_{node.index}"
            path = [last]
        if isinstance(value, nn.Module | nn.Parameter):
            setattr(owner, last, value)
        else:
            owner.register_buffer(last, value)
        self._held[node.index] = path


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
