"""The one way to run an audited tape: whole, or a stretch at a time, with any overrides."""

import copy
import dataclasses
import functools
from collections import ChainMap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor, nn

from ..errors import ExtractionError
from ..extract.extraction import source_of
from ..frontends import call
from ..ir.interpreter import Cursor, Interpreter, Values, evaluate, run_node
from ..ir.node import Node, ancestors
from ..ir.program import Program
from ..support.data import inputs_for
from ..support.inputs import Inputs
from .outputs import outputs_of

Arguments = dict[int | str, Any]
"""Values for some of a call's constant arguments, by position or name."""
OnActivation = Callable[[str, Tensor, Callable[[], Tensor]], Tensor]
"""From a quantizer's name, its input and a way to run it, the tensor that goes on."""
OnCall = Callable[[Node, Callable[[Arguments], Any], Values], Any]
"""From a node, a way to run it with further arguments, and the run's values: what goes on."""


@dataclass
class Overrides:
    arguments: dict[Node, Arguments] = field(default_factory=dict)
    on_activation: OnActivation | None = None
    on_call: OnCall | None = None
    """For the nodes that have other `arguments`."""
    keeps_gradients: bool = False
    """Whether they pass a `detach`, which says how to train and not how errors spread."""


class Replay:
    """Many batches can wait at one of `layers`, each with a cursor of its own."""

    def __init__(self, program: Program, layers: Iterable[Node] = ()) -> None:
        self.program, self.tape = program, (tape := program.tape)
        if not tape.audited:
            raise AssertionError("Only an audited tape may be replayed.")
        self.outputs, self.overrides = outputs_of(tape), Overrides()
        self._sites = {
            site.node.index: (match.name, site.source)
            for match in program.quantizers.values()
            for site in match.sites
            if match.role == "activation" and site.source is not None
        }
        written = {base for node in tape.nodes if node.depends for base in node.writes}
        results = [output.node for output in self.outputs.values()]
        needed = ancestors([*results, *layers], lambda n: not n.depends and n.base not in written)
        for node in (*needed, *tape.guards):
            if reason := node.opaque or tape.disputed.get(node.index):
                raise ExtractionError(f"{node.name!r} cannot be replayed: {reason}.")
        self.constants = {
            n.index: evaluate(n) for n in needed if not n.depends and n.base not in written
        }
        live = [n for n in needed if n.kind != "input" and n.index not in self.constants]
        self.interpreter = Interpreter(list(map(self._holding_source, live)), results)

    def overridden(self, *args: Any, **kwargs: Any) -> Self:
        """The same tape with these `Overrides`, and no others."""
        twin = copy.copy(self)
        twin.overrides = Overrides(*args, **kwargs)
        return twin

    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        cursor = self.start(inputs)
        self.interpreter.run(cursor, self._compute)
        return [cursor.values[output.node.index] for output in self.outputs.values()]

    def inputs(self, batch: Inputs) -> list[Tensor]:
        return inputs_for(source_of(self.program), batch)

    def run(self, batch: Inputs) -> list[Tensor]:
        return self(self.inputs(batch))

    def call(self, batch: Inputs, model: nn.Module) -> list[Tensor]:
        """The same outputs, from the model itself or its like. Another branch may give others."""
        tensors = call(model, batch, self.tape)
        if len(tensors) != len(self.tape.outputs):
            return tensors
        return [tensors[output.position] for output in self.outputs.values()]

    def start(self, inputs: list[Tensor]) -> Cursor:
        pairs = zip(self.tape.inputs, inputs, strict=True)
        return Cursor({node.index: x.detach().clone() for node, x in pairs})

    def run_to(self, cursor: Cursor, index: int) -> Any:
        """Up to the node that has this index. Returns the last value computed."""
        return self.interpreter.run(cursor, self._compute, index)

    def input(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run up to a layer, and return what it is about to get. `None` if it is not next."""
        self.run_to(cursor, layer.index)
        if not self.interpreter.is_next(layer, cursor):
            return None
        return ChainMap(cursor.values, self.constants)[layer.args[0].index]

    def output(self, cursor: Cursor, layer: Node) -> Tensor | None:
        """Run a layer, and return its result before any batch norm."""
        if self.input(cursor, layer) is None:
            return None
        return self.run_to(cursor, layer.index + 1)

    def peek(self, cursor: Cursor, layer: Node) -> Tensor:
        """The result of the layer that is next. It is kept for when the run goes on."""
        if layer.index not in cursor.values:
            cursor.values[layer.index] = self._compute(layer, cursor.values)
        return cursor.values[layer.index]

    def _compute(self, node: Node, live: Values) -> Any:
        if node.index in live:
            return live[node.index]
        values: Any = ChainMap(live, self.constants)
        node, overrides = self.tape.nodes[node.index], self.overrides  # See `_holding_source`.
        if node.op is None:
            return node.value.clone()
        if node in overrides.arguments:
            make = functools.partial(_call, node, values, overrides.arguments[node])
            return overrides.on_call(node, make, values) if overrides.on_call else make({})
        if overrides.on_activation is not None and node.index in self._sites:
            name, source = self._sites[node.index]
            quantize = functools.partial(run_node, node, values)
            return overrides.on_activation(name, values[source.index], quantize)
        if overrides.keeps_gradients and node.kind == "detach":
            return values[node.args[0].index]
        return run_node(node, values)

    def _holding_source(self, node: Node) -> Node:
        """A quantizer's input stays alive until its last call, for `on_activation`."""
        if node.index not in self._sites:
            return node
        return dataclasses.replace(node, inputs=(*node.inputs, self._sites[node.index][1]))


def _call(node: Node, values: Values, arguments: Arguments, further: Arguments) -> Any:
    given = arguments | further

    def op(*args: Any, **kwargs: Any) -> Any:
        assert node.op is not None
        named = {key: x for key, x in given.items() if isinstance(key, str)}
        return node.op(*(given.get(i, x) for i, x in enumerate(args)), **kwargs | named)

    return run_node(node, values, op)


def unquantized(name: str, x: Tensor, run: Callable[[], Tensor]) -> Tensor:
    """An `OnActivation` that turns each quantizer off."""
    return x.clone()
