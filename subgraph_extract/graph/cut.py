"""A part of a tape that can be run by itself."""

from __future__ import annotations

from dataclasses import dataclass, field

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

    @property
    def guards(self) -> list[Node]:
        return [node for node in self.nodes if node.kind == "guard"]

    def takes_any_size(self) -> bool:
        return not self.guards and not any(self.sizes.values())

    def tests_batch(self) -> bool:
        """Whether a guard reads the size of a first axis, or a number of elements."""
        found = ancestors(self.guards, lambda node: node.depends is Depends.DATA)
        return any(node.kind == "size" and node.args[1:] in ((), (0,)) for node in found)
