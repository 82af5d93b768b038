"""A model that is its own tape: what holds a placement that its source's toolkit cannot."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, GuardError
from ..released import Versioned
from ..support.inputs import Arguments, portable_specs
from ..support.models import device_of, owner_of
from ..support.signature import Signature
from ..support.trees import map_leaves, map_tensors, tensors_in
from . import allowed, codec
from .interpreter import Cursor, Interpreter, Values, run_node
from .node import Depends, Node, Tape


class GraphModel(Versioned, nn.Module):
    """It takes its source's arguments, gives its kind of result, and holds tensors at its paths.

    Layers and quantizers keep their names, because reading it gives the very tape that it runs.
    """

    def __init__(self, spec: codec.Json, tensors: Mapping[str, Tensor], result: Any) -> None:
        """`spec` has the "tape", the "signature", and the "sizes" that are fixed for each input."""
        super().__init__()
        self._result = map_tensors(result, lambda y: y.new_empty(0))
        self._read(json.dumps(spec))
        for node in self._constants:
            owner, name = self._place_for(node.name)
            if node.parameter:
                owner.register_parameter(name, nn.Parameter(tensors[node.name], False))
            else:
                owner.register_buffer(name, tensors[node.name])
        self.eval()

    @property
    def stored_graph(self) -> codec.Json:
        return json.loads(self._text)

    @property
    def input_signature(self) -> Signature:
        return self._plan.signature

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = iter(self._run(self._plan.tape, self._inputs(args, kwargs), None))
        return map_tensors(self._result, lambda _: next(outputs))

    def recorded(
        self, arguments: Arguments | None, on_value: Callable[[Node, Any], None] | None = None
    ) -> Tape:
        """Its tape, with the shapes that these arguments give. `on_value` sees each tensor."""
        arguments = arguments or self._plan.signature.example(device_of(self))
        inputs = self._inputs(*arguments)
        device = device_of(self) or inputs[0].device
        tape = codec.decode(self.stored_graph["tape"], device)
        written = {base for node in tape.nodes for base in node.writes}

        def note(node: Node, value: Any) -> None:
            if isinstance(value, Tensor):
                node.shape, node.dtype, node.device = tuple(value.shape), value.dtype, value.device
                if on_value:
                    on_value(node, value)
            is_used = any(user.depends is Depends.DATA for user in tape.users[node.index])
            if node.depends is Depends.SIZES or (not node.depends and is_used and node.op):
                node.value = None if node.base in written else value

        with torch.no_grad():
            self._run(tape, [x.detach().to(device) for x in inputs], note)
        for node in self._constants:
            tape.nodes[node.index].value = self._held(node).data
        given = [id(x) for x in tensors_in(arguments)]
        if len(set(given)) == len(inputs):  # Others feed a tape in the order of the arguments.
            order = sorted(range(len(inputs)), key=lambda n: given.index(id(inputs[n])))
            root = tape.calls[""]
            root.input_names = root.input_names and [root.input_names[n] for n in order]
            tape.inputs = [tape.inputs[n] for n in order]
        tape.example = portable_specs(arguments)
        return tape

    def set_argument(self, node: Node, key: str | int, value: Any) -> Callable[[], None]:
        """Changes a plain number in one call. Returns how to change it back."""
        spec, tape = self.stored_graph, codec.decode(self.stored_graph["tape"])
        twin = tape.nodes[node.index]
        if isinstance(key, str):
            twin.kwargs[key] = value
        else:
            twin.args = (*twin.args[:key], value, *twin.args[key + 1 :])
        parts = [twin.args, twin.kwargs, twin.inputs, twin.writes]
        spec["tape"]["nodes"][node.index]["parts"] = codec.encode_value(parts)
        undo = functools.partial(self._read, self._text)
        self._read(json.dumps(spec))
        return undo

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plan": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._read(self._text)

    def _read(self, text: str) -> None:
        self._text, self._plan = text, _Plan(json.loads(text))

    @property
    def _constants(self) -> list[Node]:
        return [x for x in self._plan.tape.nodes if x.kind == "constant" and x.value is None]

    def _place_for(self, path: str) -> tuple[nn.Module, str]:
        """The module that is to hold a tensor, and its name there."""
        owner, name = owner_of(self, path)
        if not isinstance(owner, nn.Module) or hasattr(owner, name):
            raise ExtractionError(f"A tensor cannot be held as {path!r}: that name is taken.")
        return owner, name

    def _held(self, node: Node) -> Tensor:
        return functools.reduce(getattr, node.name.split("."), self)  # type: ignore[return-value]

    def _inputs(self, args: Any, kwargs: Any) -> list[Tensor]:
        inputs = self._plan.signature.tensors(args, kwargs)
        for x, (rank, sizes) in zip(inputs, self._plan.sizes, strict=True):
            if rank not in (None, x.dim()) or any(x.shape[axis] != n for axis, n in sizes):
                raise GuardError(
                    f"The model's code was recorded at other sizes than {tuple(x.shape)}, and has "
                    "fixed some of them. Make it again from data of that shape."
                )
        return inputs

    def _run(
        self, tape: Tape, inputs: list[Tensor], note: Callable[[Node, Any], None] | None
    ) -> list[Tensor]:
        interpreter = (
            self._plan.interpreter if note is None else Interpreter(tape.nodes, tape.outputs)
        )
        given, device = (
            {n.index: x for n, x in zip(tape.inputs, inputs, strict=True)},
            inputs[0].device,
        )

        def on_device(op: Any, *args: Any, **kwargs: Any) -> Any:
            moved = map_leaves(
                (args, kwargs), lambda x: device if isinstance(x, torch.device) else x
            )
            return op(*moved[0], **moved[1])

        def compute(node: Node, values: Values) -> Any:
            if node.op is not None:
                op = functools.partial(on_device, node.op) if node.names_device else None
                value = run_node(node, values, op)
            elif node.kind == "constant" and node.value is not None:
                value = node.value
            else:
                value = given[node.index] if node.kind == "input" else self._held(node)
                value = interpreter.private(node, value)
            if not isinstance(value, Tensor):
                allowed.check_value(node, value)
            if note:
                note(node, value)
            return value

        interpreter.run(cursor := Cursor({}), compute)
        return [cursor.values[node.index] for node in tape.outputs]


class _Plan:
    def __init__(self, spec: codec.Json) -> None:
        try:
            self.tape, self.sizes = codec.decode(spec["tape"]), spec["sizes"]
            self.signature = Signature(*codec.decode_value(spec["signature"]))
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise ExtractionError(f"The stored graph is damaged: {error!r}.") from error
        self.interpreter = Interpreter(self.tape.nodes, self.tape.outputs)
