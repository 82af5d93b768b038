"""Sends a model's calls to its engine when that holds for them, and to its own code otherwise.

The model keeps its class, its attributes and its `state_dict`, and its tensors stay the truth.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, GuardError
from ..export.subject import Subject, subject_of
from ..frontends.modes import is_traced
from ..modules.block import Block
from ..modules.region import Region, bound_inputs
from ..modules.snap import OnItsGrid
from ..released import Versioned, stamped
from ..support.inputs import as_arguments
from ..support.models import clone
from ..support.state import grad_mode, keep_rng, no_autocast, under
from ..support.trees import keyed_leaves, map_tensors, tensors_in
from .engines import Engine, Recipe
from .rehearsal import rehearse
from .standalone import Standalone
from .watch import ModuleWatch

_rebuilding = threading.RLock()


class Dispatcher(Versioned):
    _engine: Engine | None = None
    _watch: ModuleWatch | None = None
    _hooks: frozenset[tuple[str, int]] = frozenset()
    """Those that the model came with. An engine holds what they compute."""

    def __init__(
        self, module: nn.Module, recipe: Recipe, example: Any, result: Any, engine: Engine
    ) -> None:
        """`example` is in one of the forms of example inputs, and `result` what it gives."""
        self.module, self.recipe, self.example = module, recipe, example
        self._hooks, self._form = _hooks_in(module), self._form_of(*as_arguments(example))[0]
        self._engine, self.result = engine, _emptied(result)

    def install(self, **attributes: Any) -> None:
        """This is where `Module.compile` puts its own, so reading the model sees through it."""
        vars(self.module).update(attributes, _compiled_call_impl=self, _dispatcher=self)
        if self._engine is not None:
            self._watch = ModuleWatch(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs) if self._is_plain_call() else None
        if inputs is not None and (engine := self._current_engine()) and not self._trains(inputs):
            with contextlib.suppress(GuardError), torch.no_grad():
                outputs = iter(tensors_in(engine(*inputs)))
                return map_tensors(self.result, lambda _: next(outputs).contiguous())
        return self._own_code(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("module", "recipe", "example", "_form", "_hooks")
        return stamped({key: getattr(self, key) for key in kept})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.install()  # A module leaves that attribute out of its own state.

    def _current_engine(self) -> Engine | None:
        if not self._is_current():
            trains = any(part.training for part in self.module.modules())
            if trains or not _hooks_in(self.module) <= self._hooks:
                return None
            with _rebuilding:
                if not self._is_current():
                    self._rebuild()
        return self._engine

    def _is_current(self) -> bool:
        return self._watch is not None and self._watch.is_unchanged()

    @under(grad_mode(False), keep_rng, no_autocast)
    def _rebuild(self) -> None:
        """From a copy, as other threads may run the model. No engine may suit it now."""
        self._engine = None
        with contextlib.suppress(ExtractionError, RuntimeError):
            result, obstacle = rehearse(self.module, self.example)
            if not obstacle:
                self.result = _emptied(result)
                self._engine = self.recipe.build(subject_for(clone(self.module), self.example))
        self._watch = ModuleWatch(self.module)

    def _own_code(self, args: Any, kwargs: Any) -> Any:
        """What it leaves in attributes other than parameters and buffers is taken for a cache."""
        watch = self._watch if self._watch and self._watch.has_same_attributes() else None
        result = self.module._call_impl(*args, **kwargs)
        if watch and not watch.has_same_attributes():
            watch.accept_attributes()
        return result

    def _is_plain_call(self) -> bool:
        module = self.module
        hooked = module._forward_hooks or module._forward_pre_hooks
        special = is_traced() or any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        return not (module.training or hooked or special)

    def _trains(self, inputs: list[Tensor]) -> bool:
        if not torch.is_grad_enabled():
            return False
        assert self._watch is not None
        return any(x.requires_grad for x in inputs) or self._watch.needs_gradients()

    def _inputs(self, args: Any, kwargs: Any) -> list[Tensor] | None:
        form, tensors = self._form_of(args, kwargs)
        return tensors if form == self._form else None

    def _form_of(self, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
        """All about a call but its tensors' sizes and values, and those tensors."""
        if isinstance(self.module, Region | Standalone):
            args, kwargs = engine_inputs(self.module, args, kwargs), {}
        found = list(keyed_leaves((args, kwargs)))
        form = [
            (k, (type(x), x.dtype, x.device, x.dim()) if isinstance(x, Tensor) else repr(x))
            for k, x in found
        ]
        return form, [x for _, x in found if isinstance(x, Tensor)]


def _emptied(result: Any) -> Any:
    return map_tensors(result, lambda y: y.new_empty(0))


def _hooks_in(module: nn.Module) -> frozenset[tuple[str, int]]:
    parts = module.named_modules()
    return frozenset(
        (path, key) for path, x in parts for key in (*x._forward_pre_hooks, *x._forward_hooks)
    )


def engine_inputs(module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    if isinstance(module, Standalone):
        return list(module.inputs(args, kwargs))
    return tensors_in(bound_inputs(module, args, kwargs))


def subject_for(module: nn.Module, example: Any) -> Subject:
    """Where a module that holds blocks is a model of the user's, it is read like any other."""
    if isinstance(module, Standalone):
        return subject_of(module.region, module.inputs(*as_arguments(example)), "folded")
    return subject_of(module, example, "folded", as_model=not isinstance(module, Block | OnItsGrid))
