"""A model that is its own tape: what holds a placement that its source's toolkit cannot."""

import functools
import itertools
import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import ExtractionError
from ..support.inputs import Arguments, Signature, portable_specs
from ..support.models import device_of, owner_of
from ..support.trees import map_leaves, map_tensors, tensors_in
from . import allowed, codec
from .cut import Cut
from .node import Depends, Node, Tape
from .rewriter import Rewriter
from .tape_module import OnValue, TapeModule

Sizes = list[tuple[int | None, dict[int, int]]]
"""For each input: the rank that it must have, if any, and its fixed sizes by axis."""
_NEVER_CALLED = (
    "This hook will never fire: the model is a recording, whose inner modules only hold tensors. "
    "Read activations with capture, or train against them with blockwise."
)


class Holder(nn.Module):
    """It has the path and the tensors of one of the source's modules, and is never called.

    A hook is not refused, as exporters and profilers put one on every module.
    """

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        warnings.warn(_NEVER_CALLED, stacklevel=2)
        return super().register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        warnings.warn(_NEVER_CALLED, stacklevel=2)
        return super().register_forward_pre_hook(*args, **kwargs)


class GraphModel(TapeModule):
    """It takes its source's arguments, and gives its kind of result.

    Layers and quantizers keep their names, because reading it gives the very tape that it runs.
    """

    def __init__(self, tape: Tape, signature: Signature, sizes: Sizes, result: Any) -> None:
        """It uses `tape` up, and shares no memory with that."""
        super().__init__()
        self.give_results_like(result)
        for node in tape.nodes:
            if node.op is None and isinstance(node.value, Tensor):
                self._hold(node, node.value.detach().as_subclass(Tensor).clone())
            if node.op is not None or node.index in self._held:
                node.value = None
        self._adopt(tape, signature, sizes)

    @classmethod
    def from_json(cls, spec: codec.Json, tensors: Mapping[str, Tensor]) -> Self:
        tape, signature, sizes = _decoded(spec)
        for node in _stored_constants(tape):
            node.value = tensors[node.name]
            node.dtype = node.value.dtype
        return cls(tape, signature, sizes, None)

    def to_json(self) -> codec.Json:
        """The tensors are in the `state_dict`."""
        sizes = [(rank, list(fixed.items())) for rank, fixed in self._sizes]
        signature = codec.encode_value(tuple(self.input_signature))
        return {"tape": codec.encode(self._tape), "signature": signature, "sizes": sizes}

    def give_results_like(self, result: Any) -> None:
        self._result = map_tensors(result, lambda y: y.new_empty(0))

    def result_maker(self) -> Callable[[Iterable[Tensor]], Any]:
        """Puts any tensors into its kind of result. It keeps nothing else of the model."""
        return functools.partial(_filled, self._result)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._run(self.input_signature.tensors(args, kwargs), _check_value)
        count, result = len(self._tape.outputs), _filled(self._result, outputs)
        if not (numbers := dict(zip(self._tape.numbers, outputs[count:], strict=True))):
            return result
        positions = itertools.count()
        return map_tensors(result, lambda x: numbers.get(next(positions), x), (int, float))

    def recorded(self, arguments: Arguments | None, on_value: OnValue | None = None) -> Tape:
        """A copy of its tape, with the shapes that these arguments give."""
        arguments = arguments or self.input_signature.example(device_of(self))
        inputs = self.input_signature.tensors(*arguments)
        device, rewriter = device_of(self) or inputs[0].device, Rewriter()
        for node in self._tape.nodes:
            twin = rewriter.copy(node)
            if node.index in self._held:
                twin.value = self.look_up(node).data
            elif node.names_device:
                twin.args, twin.kwargs = map_leaves(
                    (twin.args, twin.kwargs), lambda x: device if type(x) is torch.device else x
                )

        def note(node: Node, value: Any) -> None:
            _check_value(node, value)
            twin = rewriter[node]
            if isinstance(value, Tensor):
                twin.shape, twin.dtype, twin.device = tuple(value.shape), value.dtype, value.device
                if on_value:
                    on_value(twin, value)
            is_used = any(user.depends is Depends.DATA for user in self._tape.users[node.index])
            if node.depends is Depends.SIZES or (not node.depends and is_used and node.op):
                twin.value = None if node.base in self._interpreters[0].written else value

        moved = [x.detach().to(device) for x in inputs]
        for node, x in zip(self._tape.inputs, moved, strict=True):
            note(node, x)
        with torch.no_grad():
            self._run(moved, note)
        tape, given = rewriter.tape(self._tape), [id(x) for x in tensors_in(arguments)]
        if len(set(given)) == len(inputs):  # Others feed a tape in the order of the arguments.
            order = sorted(range(len(inputs)), key=lambda n: given.index(id(inputs[n])))
            root = tape.calls[""]
            root.input_names = root.input_names and [root.input_names[n] for n in order]
            tape.inputs = [tape.inputs[n] for n in order]
        tape.example = portable_specs(arguments)
        return tape

    def set_argument(self, node: Node, key: str | int, value: Any) -> Callable[[], None]:
        """Changes a plain number in one call. Returns how to change it back."""
        twin = self._tape.nodes[node.index]
        undo = functools.partial(vars(twin).update, args=twin.args, kwargs=twin.kwargs)
        if isinstance(key, str):
            twin.kwargs = twin.kwargs | {key: value}
        else:
            twin.args = (*twin.args[:key], value, *twin.args[key + 1 :])
        return undo

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_text" in state:  # Version 2 kept the graph as JSON.
            tape, signature, sizes = _decoded(json.loads(vars(self).pop("_text")))
            self._held = {x.index: x.name.split(".") for x in _stored_constants(tape)}
            self._untrainable = ""
            self._adopt(tape, signature, sizes)

    def _adopt(self, tape: Tape, signature: Signature, sizes: Sizes) -> None:
        self._tape, self.input_signature, self._sizes = tape, signature, sizes
        nodes = [node for node in tape.nodes if node.kind != "input"]
        cut = Cut(nodes, tape.inputs, [*tape.outputs, *tape.numbers.values()])
        for node, (rank, fixed) in zip(tape.inputs, sizes, strict=True):
            if rank is not None:
                node.shape = tuple(fixed.get(axis, -1) for axis in range(rank))
                cut.sizes[node], cut.ranked = fixed, True
        self._take([cut])

    def _hold(self, node: Node, tensor: Tensor) -> None:
        owner, name = owner_of(self, node.name, Holder)
        if not isinstance(owner, nn.Module) or hasattr(owner, name):
            raise ExtractionError(f"A tensor cannot be held as {node.name!r}: that name is taken.")
        if node.parameter:
            owner.register_parameter(name, nn.Parameter(tensor, False))
        else:
            owner.register_buffer(name, tensor)
        self._held[node.index] = node.name.split(".")


def _filled(result: Any, outputs: Iterable[Tensor]) -> Any:
    tensors = iter(outputs)
    return map_tensors(result, lambda _: next(tensors))


def _decoded(spec: codec.Json) -> tuple[Tape, Signature, Sizes]:
    try:
        sizes = [(rank, dict(fixed)) for rank, fixed in spec["sizes"]]
        return codec.decode(spec["tape"]), Signature(*codec.decode_value(spec["signature"])), sizes
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        raise ExtractionError(f"The stored graph is damaged: {error!r}.") from error


def _stored_constants(tape: Tape) -> list[Node]:
    return [node for node in tape.nodes if node.kind == "constant" and node.value is None]


def _check_value(node: Node, value: Any) -> None:
    if not isinstance(value, Tensor):
        allowed.check_value(node, value)
