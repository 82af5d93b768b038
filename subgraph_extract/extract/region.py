"""The standalone module for any cut: it replays nodes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from ..errors import ExtractionError, GuardError, suggest
from ..ir import ops
from ..ir.cut import Cut
from ..ir.interpreter import Cursor, Interpreter, Values, evaluate, run_node
from ..ir.node import Depends, Node, ancestors
from ..ir.quantizer_kinds import FORMATS, Format
from ..released import Versioned
from ..support.models import owner_of
from ..support.trees import map_leaves, named_tensors, tensors_in


class Region(Versioned, nn.Module):
    """Holds its tensors under the source's paths. They are frozen until `requires_grad_()`.

    A second cut takes more inputs, and is run when those are given.
    """

    def __init__(self, *cuts: Cut) -> None:
        super().__init__()
        self._held: dict[int, Sequence[str]] = {}
        self._untrainable = ""
        self._cuts = [self._detach(cut) for cut in cuts]
        self._interpreters = [Interpreter(cut.nodes, cut.outputs) for cut in self._cuts]
        floats = (n.dtype for n in cuts[0].inputs if n.dtype and n.dtype.is_floating_point)
        self._dtype = next(floats, None)
        super().train(False)

    @property
    def input_names(self) -> list[str]:
        return list(self._cuts[-1].input_names)

    @property
    def output_names(self) -> list[str]:
        return list(self._cuts[-1].output_names)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        inputs = tuple(self._bind(inputs, named))
        choice = 0 if len(inputs) == len(self._cuts[0].inputs) else -1
        cut, interpreter = self._cuts[choice], self._interpreters[choice]
        _check_shapes(cut, inputs)
        given = zip(cut.inputs, inputs, strict=True)
        cursor = Cursor({node.index: interpreter.private(node, x) for node, x in given})
        interpreter.run(cursor, functools.partial(self._compute, interpreter, inputs[0]))
        results = [cursor.values[node.index] for node in cut.outputs]
        if self._untrainable:
            for result in results:
                if isinstance(result, Tensor) and result.requires_grad:
                    result.register_hook(self._refuse_training)
        return results[0] if len(results) == 1 else tuple(results)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad and self._untrainable:
            self._refuse_training()
        if requires_grad and (node := _integer_barrier(self._cuts[0])):
            raise ExtractionError(
                f"This region cannot be trained: {node.name!r} makes integers, through which no "
                "gradient passes. Extract it from the prepared model, before convert_pt2e."
            )
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad and parameter.is_floating_point())
        return self

    def train(self, mode: bool = True) -> Self:
        """The region computes what the source did in eval mode, whatever its own mode."""
        self.training = mode
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_nodes" in state:  # Version 0 had the parts of one cut.
            parts = [state.pop(f"_{x}") for x in ("nodes", "inputs", "outputs", "sizes", "ranked")]
            parts[3] = dict(zip(parts[1], parts[3], strict=True))
            cut = Cut(*parts)
            state.update(_cuts=[cut], _interpreters=[Interpreter(cut.nodes, cut.outputs)])
            del state["_freed"], state["_written"]
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return f"{self.input_names} -> {self.output_names}"

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The inputs in order. They may come in containers, as the source took them."""
        inputs: list[Any] = []
        names = self.input_names
        for arg in args:
            inputs += [arg] if isinstance(arg, Tensor | fx.Proxy) else tensors_in(arg)
        named = named_tensors(kwargs) if kwargs else {}
        for name in names[len(inputs) :]:
            if name not in named:
                break
            inputs.append(named.pop(name))
        for name in [*named, *(key for key in kwargs if _is_flag(kwargs[key]))]:
            if name not in names:
                raise ExtractionError(f"The region has no input {name!r}. {suggest(name, names)}")
        if named or len(inputs) not in [len(cut.inputs) for cut in self._cuts]:
            choices = " or ".join(str(cut.input_names) for cut in self._cuts)
            raise ExtractionError(
                f"The region takes the tensors {choices}; got {len(inputs) + len(named)}."
            )
        return inputs

    def _compute(self, interpreter: Interpreter, like: Tensor, node: Node, values: Values) -> Any:
        if node.index in self._held:
            held = self._look_up(node)
            if node.kind == "module":
                return run_node(node, values, held)
            if node.op is None:
                return interpreter.private(node, held)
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

    def _refuse_training(self, *_: Any) -> None:
        raise ExtractionError(
            f"This region cannot be trained: {self._untrainable}, so its gradient is unknown. "
            "Train its layers' blocks instead."
        )

    def _detach(self, cut: Cut) -> Cut:
        """Copies of the nodes that point to nothing else on the tape. Tensors go into `self`."""
        listed, given = {node.index: node for node in cut.nodes}, set(cut.inputs)
        needed = ancestors(
            cut.guards + cut.outputs, lambda n: _is_leaf(listed.get(n.index)), listed
        )
        copies: dict[int, Node] = {}
        for node in (*cut.inputs, *(n for n in needed if n not in given)):
            leaf = node in given or _is_leaf(node)
            parts = ((), {}, ()) if leaf else (node.args, node.kwargs, node.inputs)
            args, kwargs, inputs = map_leaves(
                parts, lambda x: copies[x.index] if isinstance(x, Node) else x
            )
            twin = dataclasses.replace(node, args=args, kwargs=kwargs, inputs=inputs, value=None)
            copies[node.index] = twin
            if leaf:
                twin.op, twin.writes = None, ()
            if node not in given:
                self._adopt(node, twin)
        return dataclasses.replace(
            cut,
            nodes=[copies[node.index] for node in needed if node not in given],
            inputs=[copies[node.index] for node in cut.inputs],
            outputs=[copies[node.index] for node in cut.outputs],
            sizes={copies[node.index]: fixed for node, fixed in cut.sizes.items()},
        )

    def _adopt(self, node: Node, twin: Node) -> None:
        is_new = node.index not in self._held
        if node.kind == "module":
            twin.op = None
            if is_new:
                module: Any = copy.deepcopy(node.op)
                self._hold(node, node.call or "layer", module.requires_grad_(False))
        elif _is_leaf(node):
            if not isinstance(value := evaluate(node), Tensor):
                twin.value = value
            elif is_new:
                value = value.detach().clone()
                self._hold(node, node.name, nn.Parameter(value, False) if node.parameter else value)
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
        if not isinstance(owner, nn.Module) or last in dir(type(owner)) or hasattr(owner, last):
            owner, last = self, f"{'_'.join(path)}_{node.index}"
            path = [last]
        if isinstance(value, nn.Module | nn.Parameter):
            setattr(owner, last, value)
        else:
            owner.register_buffer(last, value)
        self._held[node.index] = tuple(path)


def cut_of(region: Region, inputs: int | None = None) -> Cut:
    """A copy of the nodes that run on so many inputs. They refer to the region's tensors again."""
    cut = next((cut for cut in region._cuts if len(cut.inputs) == inputs), region._cuts[0])
    twin = copy.deepcopy(cut, {id(node.op): node.op for node in cut.nodes})
    for node in twin.nodes:
        if node.kind == "module":
            node.op = region._look_up(node)
        elif node.index in region._held and node.op is None:
            node.value = region._look_up(node).data
    return twin


def held_by(region: Region) -> Iterator[tuple[Node, Any]]:
    """Each of its tensors and modules, with the node that it stands for."""
    nodes = {node.index: node for cut in region._cuts for node in cut.nodes if node.op is None}
    return ((nodes[index], region._look_up(nodes[index])) for index in region._held)


def bound_inputs(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Keywords as positional arguments. For any module but a region, in the order given."""
    if isinstance(module, Region):
        return tuple(module._bind(args, kwargs))
    return (*args, *kwargs.values())


def _integer_barrier(cut: Cut) -> Node | None:
    """A real quantizer that cuts a parameter off from the outputs, or leaves none to train."""

    def has_parameters(nodes: list[Node]) -> bool:
        return any(x.parameter and x.dtype and x.dtype.is_floating_point for x in nodes)

    real = [x for x in cut.nodes if FORMATS.get(x.kind) is Format.TO_INTEGERS and x.depends]
    is_cut_off = has_parameters(ancestors(real, _is_leaf)) or not has_parameters(cut.nodes)
    return real[-1] if real and is_cut_off else None


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


def _check_shapes(cut: Cut, inputs: Sequence[Tensor]) -> None:
    for node, x in zip(cut.inputs, inputs, strict=True):
        sizes = cut.sizes.get(node, {})
        ranked = (cut.ranked or sizes) and node.shape is not None
        wrong_rank = ranked and x.dim() != len(node.shape or ())
        if wrong_rank or any(x.shape[axis] != size for axis, size in sizes.items()):
            raise GuardError(
                f"The code after {node.name!r} was recorded for shape {node.shape}, and may "
                f"not hold for {tuple(x.shape)}. Pass all of the region's input_names, or extract "
                "from the eager model with example inputs like this one."
            )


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
    if node.depends is not Depends.NOTHING or node.shape is None:
        return False
    return ops.is_foreign(node)
