"""Keeps what earlier releases pickled loadable. A pickle names modules and fields."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

from .errors import ExtractionError

State = dict[str, Any]
PICKLE_VERSION = 3
"""Release 0.1 wrote no version, and counts as 0."""
_VERSION_KEY = "_pickle_version"

# Each module that a pickle may name and that is gone, and the one that has its names now.
MOVED = {
    "calibration.compare": "analysis.compare",
    "editing.holders": "extract.holders",
    "extraction": "extract.extraction",
    "frontends.inputs": "support.inputs",
    "graph.program": "ir.primitives",
    "graph.quantizers": "ir.fake_quant",
    "parity": "analysis.verify",
    "quantizers.grid": "ir.grid",
    "speed.kernels": "speed.released",
    "speed.standalone": "speed.released",
    "transforms.sync": "extract.sync",
    **{f"graph.{x}": f"ir.{x}" for x in ("cut", "fake_quant", "graph_model", "grid")},
    **{f"graph.{x}": f"ir.{x}" for x in ("interpreter", "node", "primitives")},
    **{f"matching.{x}": f"ir.{x}" for x in ("layers", "quantizers")},
    **{f"modules.{x}": f"extract.{x}" for x in ("affine", "block", "padding", "region")},
}

# By class: the fields of version 0 that have another name now.
RENAMED = {
    "Node": {"placed": "names_device"},
    "Tape": {"leaked": "untraced_values"},
    "Grid": {"_integers": "stored", "_eps": "eps"},
    "Block": {
        "_foldable": "foldable",
        "_normed": "holds_norm",
        "_folded": "folded_gain",
        "_rank": "folded_rank",
        "_example": "source_inputs",
    },
}


def stamped(state: State) -> State:
    return {**state, _VERSION_KEY: PICKLE_VERSION}


def upgraded(owner: object, state: State) -> State:
    """A pickled state as today's class expects it."""
    state = dict(state)
    version = state.pop(_VERSION_KEY, 0)
    if version > PICKLE_VERSION:
        raise ExtractionError(
            f"This {type(owner).__name__} was pickled in format version {version}. "
            "Upgrade subgraph-extract to read it."
        )
    if version == 0:
        for kind in type(owner).__mro__:
            names = RENAMED.get(kind.__name__, {})
            state = {names.get(key, key): value for key, value in state.items()}
    return state


class Versioned:
    """Gives a class's pickled state a version. List it before the other bases."""

    def __getstate__(self) -> State:
        state: Any = super().__getstate__()
        return stamped(state or {})

    def __setstate__(self, state: State) -> None:
        restore = getattr(super(), "__setstate__", vars(self).update)
        restore(upgraded(self, state))


def register_old_modules() -> None:
    """Each is an empty module, which imports its successor only when a name is asked of it."""
    packages = {old.partition(".")[0] for old in MOVED} - {"frontends", "speed"}
    for old in packages | MOVED.keys():
        module = sys.modules[f"{__package__}.{old}"] = ModuleType(f"{__package__}.{old}")
        vars(module)["__getattr__"] = functools.partial(_moved, old)


def _moved(old: str, name: str) -> Any:
    if old not in MOVED or name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(f".{MOVED[old]}", __package__), name)
