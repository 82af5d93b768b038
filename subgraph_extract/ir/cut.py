"""A part of a tape that can be run by itself."""

from dataclasses import dataclass, field
from typing import Any

from . import quantizer_kinds
from .node import Depends, Node, ancestors


@dataclass
class Cut:
    nodes: list[Node]
    """In execution order, without the inputs. Listed first, so that pickle does not recurse."""
    inputs: list[Node]
    outputs: list[Node]
    sizes: dict[Node, dict[int, int]] = field(default_factory=dict)
    """For an input whose sizes went into plain numbers, those sizes by axis."""
    ranked: bool = False
    """Whether the code asked for a tensor's rank, so that the inputs' ranks must stay."""

    input_names: list[str] = field(default_factory=list)
    output_names: list[str] = field(default_factory=list)
    source_inputs: Any = None
    """The shapes of the whole model's inputs, with which `write_back` runs it."""

    def __post_init__(self) -> None:
        self.input_names = self.input_names or [node.name for node in self.inputs]
        self.output_names = self.output_names or [node.name for node in self.outputs]

    @property
    def guards(self) -> list[Node]:
        return [node for node in self.nodes if node.kind == "guard"]

    def takes_any_size(self) -> bool:
        return not self.guards and not any(self.sizes.values())

    def rounds(self) -> bool:
        """Whether it quantizes activations."""
        activations = (node for node in self.nodes if node.depends is Depends.DATA)
        return any(map(quantizer_kinds.rounds, activations))


def tests_batch(guards: list[Node]) -> bool:
    """Whether a guard reads the size of a first axis, or a number of elements."""
    found = ancestors(guards, lambda node: node.depends is Depends.DATA)
    sizes = (node.args for node in found if node.kind == "size")
    return any(not axis or axis[0] in (0, -len(x.shape or ())) for x, *axis in sizes)


def port_names(stem: str, names: list[str]) -> list[str]:
    """Where the source has no name, or has one twice, the position is added."""
    result = []
    for position, name in enumerate(names):
        if not name or name[0].isdigit():
            name = stem if len(names) == 1 else f"{stem}_{position}"
        result.append(f"{name}_{position}" if names.count(name) > 1 else name)
    return result
