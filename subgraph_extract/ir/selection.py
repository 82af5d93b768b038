"""What lies between some names: its tensors, what they are called, and whether it is one layer."""

from dataclasses import dataclass

from . import cuts
from .cut import Cut, port_names
from .layers import Match
from .node import Call, Node
from .program import Program


@dataclass
class Selection:
    program: Program
    inputs: dict[str, Node]
    outputs: dict[str, Node]
    sized_inputs: dict[str, Node]
    """Arguments that depend only on sizes. A region has them as it was recorded, unless given."""
    start: int
    stop: int

    def single_layer(self) -> Match | None:
        if not len(self.inputs) == len(self.outputs) == 1 or self.sized_inputs:
            return None
        (source,), (target,) = self.inputs.values(), self.outputs.values()
        match = cuts.single_layer(self.program.tape, source, target, self.program.layer_names)
        if match is None or cuts.branches_around(match, source, self.start, self.stop):
            return None
        return match

    def cuts(self) -> list[Cut]:
        """One for the inputs alone, and one with the sized inputs too if there are any."""
        choices = (
            [self.inputs, self.inputs | self.sized_inputs] if self.sized_inputs else [self.inputs]
        )
        found = []
        for inputs in choices:
            ends = list(inputs.values()), list(self.outputs.values())
            found.append(cuts.cut(self.program.tape, *ends, self.start, self.stop))
            found[-1].input_names, found[-1].output_names = list(inputs), list(self.outputs)
        return found


def select(program: Program, input_names: list[str], output_names: list[str]) -> Selection:
    starts, stops = ([program.names.resolve(x) for x in end] for end in (input_names, output_names))
    inputs, outputs = cuts.ends(starts, stops)
    start, stop = min(call.start for call in starts), max(call.stop for call in stops)
    given = port_names("input", [_name_among(starts, node) for node in inputs])
    results = port_names("output", [name for call in stops for name in _output_names(call)])
    sized: dict[str, Node] = {}
    for call in starts:
        for name, node in (call.sized_inputs or {}).items():
            is_used = any(start <= user.index < stop for user in program.tape.users[node.index])
            is_new = node.index < start and node not in sized.values() and name not in given
            if is_used and is_new:
                sized.setdefault(name, node)
    ends = dict(zip(given, inputs, strict=True)), dict(zip(results, outputs, strict=True))
    return Selection(program, *ends, sized, start, stop)


def layer_named(program: Program, name: str) -> Match | None:
    """By its own name, or that of a module or a node that is just it. `None` for other regions."""
    if name in program.matches or not program.names.find(name):
        return program.match(name)
    return select(program, [name], [name]).single_layer()


def _name_among(calls: list[Call], node: Node) -> str:
    for call in calls:
        if call.input_names and call.inputs and node in call.inputs:
            return call.input_names[call.inputs.index(node)]
    return ""


def _output_names(call: Call) -> list[str]:
    return call.output_names or [""] * len(call.outputs or ())
