"""The one module that runs a tape. A region and a whole model differ in how they are called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, GuardError
from ..released import Versioned
from ..support.trees import map_leaves
from .cut import Cut
from .interpreter import Cursor, Interpreter, Values, run_node
from .node import Node, ancestors
from .quantizer_kinds import FORMATS, Format

OnValue = Callable[[Node, Any], None]


class TapeModule(Versioned, nn.Module):
    """Holds its tensors under the source's paths. They are frozen until `requires_grad_()`."""

    _dtype: torch.dtype | None = None
    """A call that names this type gets the input's instead."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int, Sequence[str]] = {}
        """By a node's index, the path of the tensor or module that it stands for."""
        self._untrainable = ""

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and self._untrainable:
            self._refuse_training()
        if requires_grad and (node := _integer_barrier(self._cuts[0])):
            raise ExtractionError(
                f"This module cannot be trained: {node.name!r} makes integers, through which no "
                "gradient passes. Make it from the prepared model, before convert_pt2e."
            )
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad and parameter.is_floating_point())
        return self

    def train(self, mode: bool = True) -> Self:
        """It computes what the source did in eval mode, whatever its own mode."""
        self.training = mode
        return self

    def _take(self, cuts: list[Cut]) -> None:
        """Once their tensors are held. Each takes another number of inputs."""
        self._cuts = cuts
        self._interpreters = [Interpreter(cut.nodes, cut.outputs) for cut in cuts]
        for node in (node for cut in cuts for node in cut.nodes if node.gradient == "custom"):
            self._untrainable = f"{node.name!r} is inside a custom autograd.Function"
        super().train(False)

    def _run(self, inputs: Sequence[Tensor], on_value: OnValue | None = None) -> list[Any]:
        choice = 0 if len(inputs) == len(self._cuts[0].inputs) else -1
        cut, interpreter = self._cuts[choice], self._interpreters[choice]
        _check_shapes(cut, inputs)

        def compute(node: Node, values: Values) -> Any:
            value = self._compute(interpreter, inputs[0], node, values)
            if on_value is not None:
                on_value(node, value)
            return value

        given = zip(cut.inputs, inputs, strict=True)
        cursor = Cursor({node.index: interpreter.private(node, x) for node, x in given})
        interpreter.run(cursor, compute)
        results = [cursor.values[node.index] for node in cut.outputs]
        for result in results if self._untrainable else ():
            if isinstance(result, Tensor) and result.requires_grad:
                result.register_hook(self._refuse_training)
        return results

    def _compute(self, interpreter: Interpreter, like: Tensor, node: Node, values: Values) -> Any:
        if node.index in self._held:
            held = self.look_up(node)
            if node.kind == "module":
                return run_node(node, values, held)
            return interpreter.private(node, held)
        if node.op is None:
            return node.value
        op = functools.partial(self._follow, node.op, like) if node.names_device else None
        if node.gradient == "stopped" and torch.is_grad_enabled():
            with torch.no_grad():
                return run_node(node, values, op)
        return run_node(node, values, op)

    def look_up(self, node: Node) -> Any:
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

    def _refuse_training(self, *_: Any) -> None:
        raise ExtractionError(
            f"This module cannot be trained: {self._untrainable}, so its gradient is unknown. "
            "Train its layers' blocks instead."
        )


def _integer_barrier(cut: Cut) -> Node | None:
    """A real quantizer that cuts a parameter off from the outputs, or leaves none to train."""

    def has_parameters(nodes: list[Node]) -> bool:
        return any(x.parameter and x.dtype and x.dtype.is_floating_point for x in nodes)

    real = [x for x in cut.nodes if FORMATS.get(x.kind) is Format.TO_INTEGERS and x.depends]
    is_cut_off = has_parameters(ancestors(real, lambda _: False)) or not has_parameters(cut.nodes)
    return real[-1] if real and is_cut_off else None


def _check_shapes(cut: Cut, inputs: Sequence[Tensor]) -> None:
    for node, x in zip(cut.inputs, inputs, strict=True):
        sizes = cut.sizes.get(node, {})
        ranked = (cut.ranked or sizes) and node.shape is not None
        wrong_rank = ranked and x.dim() != len(node.shape or ())
        if wrong_rank or any(x.shape[axis] != size for axis, size in sizes.items()):
            raise GuardError(
                f"The code after {node.name!r} was recorded for shape {node.shape}, and may not "
                f"hold for {tuple(x.shape)}. Pass all of a region's input_names, or make it again "
                "from the eager model, with inputs like this one."
            )
