"""The standalone module for any cut: it replays nodes."""

import copy
import dataclasses
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx, nn

from ..errors import ExtractionError, suggest
from ..ir import ops
from ..ir.cut import Cut
from ..ir.interpreter import Interpreter, evaluate
from ..ir.node import Depends, Node, ancestors
from ..ir.rewriter import Rewriter
from ..ir.tape_module import TapeModule
from ..support.models import owner_of
from ..support.trees import named_tensors, tensors_in


class Region(TapeModule):
    """A second cut takes more inputs, and is run when those are given."""

    def __init__(self, *cuts: Cut) -> None:
        super().__init__()
        rewriter, paths = Rewriter(), dict[int, Sequence[str]]()
        self._take([self._detach(cut, rewriter, paths) for cut in cuts])
        floats = (n.dtype for n in cuts[0].inputs if n.dtype and n.dtype.is_floating_point)
        self._dtype = next(floats, None)

    @property
    def input_names(self) -> list[str]:
        return list(self._cuts[-1].input_names)

    @property
    def output_names(self) -> list[str]:
        return list(self._cuts[-1].output_names)

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        results = self._run(self._bind(inputs, named))
        return results[0] if len(results) == 1 else tuple(results)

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

    def _detach(self, cut: Cut, rewriter: Rewriter, paths: dict[int, Sequence[str]]) -> Cut:
        """A copy that points to nothing on the tape. `paths` has where old nodes' tensors went."""
        listed = {node.index: node for node in cut.nodes}
        for node in cut.inputs:
            rewriter.copy(node, kind="input", op=None, writes=(), value=None)
        for node in ancestors(
            cut.guards + cut.outputs, lambda n: _is_leaf(listed.get(n.index)), listed
        ):
            if node in cut.inputs:
                continue
            if not _is_leaf(node):
                twin, held = rewriter.copy(node, value=None), node.op
            else:
                twin, held = rewriter.copy(node, op=None, writes=(), value=None), evaluate(node)
                if node.op is not None:
                    self._untrainable = f"{node.name!r} is a toolkit's own call, kept as its value"
            if isinstance(held, Tensor | nn.Module):
                paths[node.index] = paths.get(node.index) or self._hold(node, held)
                twin.op, self._held[twin.index] = None, paths[node.index]
            elif twin.op is None:
                twin.value = held
            elif isinstance(held, types.MethodDescriptorType | types.WrapperDescriptorType):
                twin.op = _Method(held.__name__)
        return rewriter.cut(cut)

    def _hold(self, node: Node, value: Tensor | nn.Module) -> Sequence[str]:
        """Registers a copy under the source's path, or under a free name."""
        name = node.name if isinstance(value, Tensor) else node.call or "layer"
        path = name.replace("/", "_").split(".")
        owner, last = owner_of(self, ".".join(path))
        if not isinstance(owner, nn.Module) or last in dir(type(owner)) or hasattr(owner, last):
            owner, last = self, f"{'_'.join(path)}_{node.index}"
            path = [last]
        if isinstance(value, nn.Module):
            setattr(owner, last, copy.deepcopy(value).requires_grad_(False))
        elif node.parameter:
            setattr(owner, last, nn.Parameter(value.detach().clone(), False))
        else:
            owner.register_buffer(last, value.detach().clone())
        return tuple(path)


def cut_of(region: Region, inputs: int | None = None) -> Cut:
    """A copy of the nodes that run on so many inputs. They refer to the region's tensors again."""
    cut = next((cut for cut in region._cuts if len(cut.inputs) == inputs), region._cuts[0])
    twin = copy.deepcopy(cut, {id(node.op): node.op for node in cut.nodes})
    for node in twin.nodes:
        if node.kind == "module":
            node.op = region.look_up(node)
        elif node.index in region._held and node.op is None:
            node.value = region.look_up(node).data
    return twin


def held_by(region: Region) -> Iterator[tuple[Node, Any]]:
    """Each of its tensors and modules, with the node that it stands for."""
    nodes = {node.index: node for cut in region._cuts for node in cut.nodes if node.op is None}
    return ((nodes[index], region.look_up(nodes[index])) for index in region._held)


def bound_inputs(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Keywords as positional arguments. For any module but a region, in the order given."""
    if isinstance(module, Region):
        return tuple(module._bind(args, kwargs))
    return (*args, *kwargs.values())


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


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
