"""A placement, as data: how a model is to differ from the recorded one, and how it came to."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..ir.grid import Grid
from ..support.models import unwrap
from .block import Block

_VERSION, _ATTRIBUTE = 1, "_quantization_history"


class Rescaling(NamedTuple):
    """The quantized layer's weight is the float one's times these, one for each channel."""

    inputs: Tensor | None = None
    outputs: Tensor | None = None

    def then(self, other: "Rescaling") -> "Rescaling":
        pairs = zip(self, other, strict=True)
        return Rescaling(*(b if a is None else a if b is None else a * b.to(a) for a, b in pairs))

    def to(self, device: torch.device | None) -> "Rescaling":
        return Rescaling(*(None if x is None else x.to(device) for x in self))


@dataclass(frozen=True)
class History:
    """What a model's tensors cannot tell of how it was made. It is saved with the model."""

    fitted_on: frozenset[str] = frozenset()
    """The digests of the samples that ranges or integers were fitted on."""
    rescalings: Mapping[str, Rescaling] = field(default_factory=dict)
    """By layer, the channel scales that were moved into it."""
    is_calibrated: bool = False
    """Whether layers make up for the quantizers before them."""
    runtime: str | None = None
    """The one that the quantizers were placed for."""
    processor: str = "any"

    @staticmethod
    def of(model: nn.Module) -> "History":
        text = vars(unwrap(model)).get(_ATTRIBUTE)
        return History() if text is None else History.from_json(json.loads(text))

    def attach_to(self, model: Any) -> None:
        """As text, so that the model pickles as it did."""
        vars(unwrap(model))[_ATTRIBUTE] = json.dumps(self.to_json())

    def to_json(self) -> dict[str, Any]:
        rescalings = {
            name: [None if x is None else x.tolist() for x in sides]
            for name, sides in self.rescalings.items()
        }
        listed = {"fitted_on": sorted(self.fitted_on), "rescalings": rescalings}
        return {"version": _VERSION, **vars(self), **listed}

    @staticmethod
    def from_json(stored: Any) -> "History":
        try:
            if stored["version"] > _VERSION:
                raise ExtractionError(
                    "The model is from a later release. Upgrade subgraph-extract."
                )
            rescalings = {
                name: Rescaling(*(None if x is None else torch.tensor(x) for x in sides))
                for name, sides in stored["rescalings"].items()
            }
            fitted_on = frozenset(map(str, stored["fitted_on"]))
            return History(
                fitted_on,
                rescalings,
                stored["is_calibrated"],
                stored["runtime"],
                stored.get("processor", "any"),
            )
        except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise ExtractionError(f"The model's history is damaged: {error!r}.") from error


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
    is_dynamic: bool = False
    """Whether it needs no grid, as each token gets a scale of its own."""


@dataclass(frozen=True, eq=False)
class Edit:
    """Changes that are made at once. Their names are of the tape that earlier edits gave."""

    quantizers: Sequence[Entry] = ()
    layers: Mapping[str, Block] = field(default_factory=dict)
    """Other integers, scales and biases, by the name of a layer's call."""
    constants: Mapping[tuple[str, str], Tensor] = field(default_factory=dict)
    """Other tensors for some calls, by the node's name and the keyword."""
    decomposed: Collection[str] = ()
    """SiLUs and hardswishes to write out as a gate and a product, so that a quantizer fits."""
    folded: Collection[str] = ()
    """Batch norms and other steps that go, as the layer before them now has their effect."""
    gains: Mapping[str, Tensor] = field(default_factory=dict)
    """By the name of a call, what each channel of its input is first multiplied by."""

    @property
    def needs_a_graph(self) -> bool:
        """Whether it is more than any toolkit's model can store."""
        moves = any(entry.edges or entry.value is not None for entry in self.quantizers)
        return bool(moves or self.constants or self.decomposed or self.folded or self.gains)


@dataclass(frozen=True, eq=False)
class Placement:
    history: History
    edits: tuple[Edit, ...] = ()

    def then(self, edit: Edit, **history: Any) -> "Placement":
        """With one more edit, and these fields of the history changed."""
        edits = (*self.edits, edit) if any(vars(edit).values()) else self.edits
        return Placement(dataclasses.replace(self.history, **history), edits)
