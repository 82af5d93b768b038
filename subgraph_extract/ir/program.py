"""All that is known of one reading of a model. `Graph` is its public face."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import nn

from ..errors import ExtractionError, suggest
from .layers import Match, find_layers
from .names import Names
from .node import Node, Tape
from .quantizers import QuantizerMatch, find_quantizers


@dataclass(eq=False)
class Program:
    tape: Tape
    source: nn.Module | None
    matches: dict[str, Match]
    """The layers by name, in execution order."""
    skipped: dict[str, str]
    is_without_branches: bool = False
    """Whether it was freed of the guards that make no difference."""

    @staticmethod
    def of(tape: Tape, source: nn.Module | None) -> Program:
        return Program(tape, source, *find_layers(tape))

    @functools.cached_property
    def names(self) -> Names:
        return Names(self.tape, self.matches)

    @functools.cached_property
    def layer_names(self) -> dict[Node, str]:
        return {match.node: name for name, match in self.matches.items()}

    @functools.cached_property
    def quantizers(self) -> dict[str, QuantizerMatch]:
        return find_quantizers(self.tape, self.matches)

    @functools.cached_property
    def _quantizers_by_use(self) -> dict[tuple[Node, Node], QuantizerMatch]:
        return {use: match for match in self.quantizers.values() for use in match.uses}

    @functools.cached_property
    def _quantizers_by_label(self) -> dict[str, QuantizerMatch]:
        return {match.label: match for match in self.quantizers.values()}

    def quantizer(self, name: str) -> QuantizerMatch:
        if (match := self.find_quantizer(name)) is None:
            known = [x for match in self.quantizers.values() for x in (match.name, match.label)]
            raise ExtractionError(f"No quantizer is named {name!r}. {suggest(name, known)}")
        return match

    def find_quantizer(self, name: str) -> QuantizerMatch | None:
        """By its name or its label."""
        return self.quantizers.get(name) or self._quantizers_by_label.get(name)

    def weight_quantizer(self, layer: Match) -> QuantizerMatch:
        if (layer.node, layer.weight) not in self._quantizers_by_use:
            raise ExtractionError(f"The weight of {layer.name!r} has no quantizer to take a grid.")
        return self._quantizers_by_use[layer.node, layer.weight]

    def match(self, name: str) -> Match:
        if name in self.skipped:
            raise ExtractionError(f"{name!r} is not a layer: {self.skipped[name]}.")
        if name not in self.matches:
            known = suggest(name, filter(None, self.matches | self.tape.calls))
            raise ExtractionError(
                f"No layer {name!r} runs on these inputs. {known} If it is "
                "in a branch, pass inputs that take it."
            )
        return self.matches[name]
