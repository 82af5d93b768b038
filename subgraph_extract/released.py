"""Keeps what earlier releases pickled loadable. A pickle names modules and fields."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .errors import ExtractionError

State = dict[str, Any]
PICKLE_VERSION = 2
"""Release 0.1 wrote no version, and counts as 0."""
_VERSION_KEY = "_pickle_version"

# Each module that is gone, and the modules that hold its names now.
MOVED = {
    "calibration.compare": ["analysis.compare"],
    "frontends.inputs": ["support.inputs"],
    "graph.grid": ["quantizers.grid"],
    "graph.program": ["graph.primitives"],
    "graph.quantizers": ["graph.fake_quant"],
    "parity": ["analysis.verify"],
    "speed.kernels": ["speed.released_kernels"],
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


def _region(state: State) -> None:
    from .graph.cut import Cut
    from .graph.interpreter import Interpreter

    inputs = state.pop("_inputs")
    sizes = dict(zip(inputs, state.pop("_sizes"), strict=True))
    cut = Cut(state.pop("_nodes"), inputs, state.pop("_outputs"), sizes, state.pop("_ranked"))
    state.update(_cuts=[cut], _interpreters=[Interpreter(cut.nodes, cut.outputs)])
    del state["_freed"], state["_written"]


# By class: what else turns a state of version 0 into today's.
RESHAPED: dict[str, Callable[[State], None]] = {
    "Region": _region,
    "Tape": lambda state: state.update(disputed={}),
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
            if kind.__name__ in RESHAPED:
                RESHAPED[kind.__name__](state)
    return state


class Versioned:
    """Gives a class's pickled state a version. List it before the other bases."""

    def __getstate__(self) -> State:
        state: Any = super().__getstate__()
        return stamped(state or {})

    def __setstate__(self, state: State) -> None:
        restore = getattr(super(), "__setstate__", vars(self).update)
        restore(upgraded(self, state))


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        package, _, old = name.partition(".")
        if package == __package__ and old in MOVED:
            return importlib.machinery.ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        for home in MOVED[module.__name__.partition(".")[2]]:
            names = vars(importlib.import_module(f".{home}", __package__))
            vars(module).update({k: v for k, v in names.items() if not k.startswith("__")})


def answer_to_old_paths() -> None:
    sys.meta_path.append(_MovedModules())
