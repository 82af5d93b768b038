"""What a runtime's module says of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from ..ir.ops import LAYERS
from .session import Session

Pass = Callable[[ir.Graph], bool]
"""Edits a graph, and says whether it changed anything."""


@dataclass(frozen=True)
class KnownBug:
    """A known way in which a runtime gets a right file wrong, and an experiment that shows it.

    It is only named if the runtime agrees with the file after `edit`, or with `settings`.
    """

    cause: str
    """With its remedy."""
    edit: Pass | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Fusion:
    """Where a runtime wants quantizers, in the names of torch's calls. `retarget` reads this."""

    layers: frozenset[str] = frozenset(LAYERS)
    """Those that run in integers, if their input is quantized."""
    gives_integers: frozenset[str] = frozenset()
    """Those whose output must be quantized too."""
    operators: frozenset[str] = frozenset()
    """Others that run in integers, if all their inputs and their output are quantized."""
    keeps: frozenset[str] = frozenset()
    """Others before which a quantizer that is there already may stay."""
    shortcuts: bool = False
    """Whether what is added to a layer's output should be quantized."""
    symmetric: bool = False
    """Whether zero points must be 0."""
    channel_scales: bool = False
    """Whether a depthwise layer's input may have a scale for each channel."""


@dataclass(frozen=True)
class Runtime:
    name: str
    session: type[Session]
    signed: bool
    """Whether it wants activations as signed integers."""
    passes: tuple[Pass, ...]
    """The workarounds and exact rewrites that its files get, in order."""
    why_float: Callable[[ir.Node], str]
    """Why it would run a layer with integer weights in float. Empty if no rule says so."""
    fusion: Fusion
    own_passes: tuple[Pass, ...] = ()
    """Further ones, which a file only gets if it is for this runtime alone."""
    known_bugs: tuple[KnownBug, ...] = ()
    objections: Callable[[ir.Model], list[str]] = lambda model: []
    """Why it would not load a file, as far as that is known without trying."""
    without_vnni: tuple[Pass, ...] = ()
    """What keeps its kernels from saturating on x86 without VNNI. They come before `passes`."""

    def saturates(self, processor: str) -> bool:
        """Whether its kernels may overflow on 8-bit weights, where a file is served."""
        return processor == "any" and bool(self.without_vnni)
