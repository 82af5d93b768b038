"""What a runtime's module says of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from ..ir.fusion import ACTIVATION_PRODUCTS, INT7_WEIGHTS, Fusion
from .session import Session

Pass = Callable[[ir.Graph], bool]
"""Edits a graph, and says whether it changed anything."""


@dataclass(frozen=True)
class KnownBug:
    """How a runtime gets a right file wrong. The proof names it if the workaround helps."""

    cause: str
    workaround: Pass
    remedy: str = "write the file with export_onnx, for this runtime"


@dataclass(frozen=True)
class Runtime:
    name: str
    session: type[Session]
    fusion: Fusion
    why_float: Callable[[ir.Node], str]
    """Why it would run a layer with integer weights in float. Empty if no rule says so."""
    passes: tuple[Pass | KnownBug, ...] = ()
    """The exact rewrites and the workarounds that its files get, in order."""
    own_passes: tuple[Pass, ...] = ()
    """Those that a file gets before them, if it is for this runtime alone."""
    other_bugs: tuple[KnownBug, ...] = ()
    """Those that only files of other exporters meet, or files with settings of the user's."""
    without_vnni: tuple[KnownBug, ...] = ()
    """Where its kernels saturate on x86 without VNNI. These workarounds come first."""
    objections: Callable[[ir.Model], list[str]] = lambda model: []
    """Why it would not load a file, as far as that is known without trying."""

    @property
    def signed(self) -> bool:
        """Whether it wants activations as signed integers."""
        return self.fusion.activations.qmin < 0

    @property
    def known_bugs(self) -> list[KnownBug]:
        listed = (*self.passes, *self.other_bugs, *self.without_vnni)
        return [bug for bug in listed if isinstance(bug, KnownBug)]

    def saturations(self, processor: str) -> tuple[KnownBug, ...]:
        """The ways in which its kernels may overflow, where a file is served."""
        return self.without_vnni if processor == "any" else ()

    def fusion_on(self, processor: str) -> Fusion:
        if not self.saturations(processor):
            return replace(self.fusion, processor=processor)
        keeps = self.fusion.keeps - ACTIVATION_PRODUCTS
        return replace(self.fusion, fast_weights=INT7_WEIGHTS, keeps=keeps)
