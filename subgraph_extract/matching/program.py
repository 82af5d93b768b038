"""All that is known of one reading of a model. `Graph` is its public face."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from torch import nn

from ..errors import ExtractionError, suggest
from ..graph.node import Tape
from .layers import Match, find_layers
from .names import Names


@dataclass(eq=False)
class Program:
    tape: Tape
    source: nn.Module | None
    matches: dict[str, Match]
    """The layers by name, in execution order."""
    skipped: dict[str, str]

    @staticmethod
    def of(tape: Tape, source: nn.Module | None) -> Program:
        return Program(tape, source, *find_layers(tape))

    @functools.cached_property
    def names(self) -> Names:
        return Names(self.tape, self.matches)

    def match(self, name: str) -> Match:
        if name in self.skipped:
            raise ExtractionError(f"{name!r} is not a layer: {self.skipped[name]}.")
        if name not in self.matches:
            raise ExtractionError(
                f"No layer {name!r} runs on these inputs. {suggest(name, self.matches)} If it is "
                "in a branch, pass inputs that take it."
            )
        return self.matches[name]
