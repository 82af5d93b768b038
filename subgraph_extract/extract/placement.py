"""A placement: how a model is to differ from the one that was recorded, as data."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ..ir.grid import Grid
from .block import Block
from .history import History


class Edge(NamedTuple):
    """A tensor, by its node's name, on its way to one reader or to all."""

    source: str
    reader: str | None = None


class Entry(NamedTuple):
    """One quantizer. If the model has one of that name, this takes its place."""

    name: str
    grid: Grid | None
    """`None` switches it off."""
    edges: tuple[Edge, ...] = ()
    """By default, where it is now."""
    value: Tensor | None = None
    """For a weight, other values to quantize than those that it has."""
    is_trainable: bool | None = None
    """Whether its scale is a parameter. By default, if that of the old one was."""


@dataclass(frozen=True, eq=False)
class Edit:
    """Changes that are made at once. Their names are of the tape that earlier edits gave."""

    quantizers: Sequence[Entry] = ()
    layers: Mapping[str, Block] = field(default_factory=dict)
    """Other integers, scales and biases, by the name of a layer's call."""
    constants: Mapping[tuple[str, str], Tensor] = field(default_factory=dict)
    """Other tensors for some calls, by the node's name and the keyword."""
    decomposed_silus: Collection[str] = ()
    """Those to write out as a sigmoid and a product, so that a quantizer fits between."""

    @property
    def needs_a_graph(self) -> bool:
        """Whether it is more than any toolkit's model can store."""
        moves = any(entry.edges or entry.value is not None for entry in self.quantizers)
        return bool(moves or self.constants or self.decomposed_silus)


@dataclass(frozen=True, eq=False)
class Placement:
    history: History
    edits: tuple[Edit, ...] = ()

    def then(self, edit: Edit, **history: Any) -> "Placement":
        """With one more edit, and these fields of the history changed."""
        edits = (*self.edits, edit) if any(vars(edit).values()) else self.edits
        return Placement(dataclasses.replace(self.history, **history), edits)
