"""What a runtime's module says of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from .session import Session

Pass = Callable[[ir.Graph], bool]
"""Edits a graph, and says whether it changed anything."""


@dataclass(frozen=True)
class Trap:
    """A known way in which a runtime gets a right file wrong, and an experiment that shows it.

    It is only named if the runtime agrees with the file after `edit`, or with `settings`.
    """

    cause: str
    """With its remedy."""
    edit: Pass | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Runtime:
    name: str
    session: type[Session]
    signed: bool
    """Whether it wants activations as signed integers."""
    passes: tuple[Pass, ...]
    """The shields and exact rewrites that its files get, in order."""
    why_float: Callable[[ir.Node], str]
    """Why it would run a layer with integer weights in float. Empty if no rule says so."""
    traps: tuple[Trap, ...] = ()
    objections: Callable[[ir.Model], list[str]] = lambda model: []
    """Why it would not load a file, as far as that is known without trying."""
    saturates: Callable[[], bool] = lambda: False
    """Whether its kernels overflow on 8-bit weights, on this processor."""
