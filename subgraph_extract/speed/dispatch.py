"""Sends a module's calls to its engine when that holds for them, and to its own code otherwise.

The module keeps its class, its attributes and its `state_dict`, and its tensors stay the truth.
"""

import functools
import threading
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import GuardError
from ..extract.block import Block
from ..extract.region import Region
from ..frontends.modes import is_traced
from ..released import Versioned, stamped
from ..report import Report
from ..support.inputs import Inputs, as_arguments
from ..support.state import grad_mode, keep_rng, no_autocast, under
from ..support.trees import keyed_leaves, map_tensors, tensors_in
from .choose import reason_for
from .engines import Engine, Recipe
from .reference import engine_inputs, reference_for
from .watch import ModuleWatch

OWN_CODE = "block"
"""The backend's name where no engine runs."""

_rebuilding = threading.RLock()


class Dispatcher(Versioned):
    """Builds the first of its recipes that passes its check, and again when the module changes."""

    frozen = False
    engine: Engine | None = None
    _watch: ModuleWatch | None = None
    _hooks: frozenset[tuple[str, int]] = frozenset()
    """Those that the module came with. An engine holds what they compute."""

    def __init__(
        self, module: nn.Module, recipes: list[Recipe], example: Inputs, frozen: bool = False
    ) -> None:
        """It takes over the module's calls. `example` is in one of the forms of example inputs."""
        self.module, self.recipes, self.example, self.frozen = module, recipes, example, frozen
        self._hooks = _hooks_in(module)
        self._install()

    def adopt(self, engine: Engine | None, result: Any) -> None:
        """An engine for the module as it is now, and what that gives for the example."""
        self._result = map_tensors(result, lambda y: y.new_empty(0))
        vars(self.module)["backend"] = engine.backend if engine else OWN_CODE
        if report := self._report():
            report.summary["backend"] = self.module.backend
        self.engine = engine
        self._watch = ModuleWatch(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_plain_call():
            form, inputs = self._form_of(args, kwargs)
            if form == self._form and (engine := self._current_engine()):
                try:
                    if not self._trains(inputs):
                        return self._packed(_without_gradients(engine, inputs))
                except GuardError:
                    pass
        return self._own_code(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("module", "recipes", "example", "frozen", "_hooks")
        return stamped({key: getattr(self, key) for key in kept})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: x for key, x in state.items() if key != "_form"})
        if "recipe" in state:  # Version 1 kept only the winner's.
            self.recipes = [vars(self).pop("recipe")]
        self._install()  # A module leaves its call out of its own state.

    def _install(self) -> None:
        """This is where `Module.compile` puts its own, so reading the model sees through it."""
        vars(self.module).update(_compiled_call_impl=self, _dispatcher=self)

    def _current_engine(self) -> Engine | None:
        if not self._is_current():
            trains = any(part.training for part in self.module.modules())
            if trains or not _hooks_in(self.module) <= self._hooks:
                return None
            with _rebuilding:
                if not self._is_current():
                    self._rebuild()
        return self.engine

    def _is_current(self) -> bool:
        return self._watch is not None and (self.frozen or self._watch.is_unchanged())

    @under(grad_mode(False), keep_rng, no_autocast)
    def _rebuild(self) -> None:
        """From a copy, as other threads may run the module. No engine may suit it now."""
        self.engine, reference = None, None
        for recipe in self.recipes:
            note = functools.partial(set_note, self._report(), recipe.backend)
            note("")
            try:
                reference = reference or reference_for(self.module, self.example)
                with warnings.catch_warnings(action="ignore"):
                    return self.adopt(Engine(recipe, reference, note), reference.result)
            except Exception as error:  # The caller still gets the right result.
                note(reason_for(error))
        return self.adopt(None, None)

    def _report(self) -> Report | None:
        return vars(self.module).get("acceleration_report")

    def _packed(self, outputs: Any) -> Any:
        """As the module's own code gives them. A block's may stay in channels-last layout."""
        if isinstance(self._result, Tensor):
            y = outputs if isinstance(outputs, Tensor) else outputs[0]
            return y if isinstance(self.module, Block) else y.contiguous()
        remaining = iter(tensors_in(outputs))
        return map_tensors(self._result, lambda _: next(remaining).contiguous())

    def _own_code(self, args: Any, kwargs: Any) -> Any:
        """What it leaves in attributes other than parameters and buffers is taken for a cache."""
        watch = None if self.frozen or is_traced() else self._watch
        watch = watch if watch and watch.has_same_attributes() else None
        result = self.module._call_impl(*args, **kwargs)
        if watch and not watch.has_same_attributes():
            watch.accept_attributes()
        return result

    def _is_plain_call(self) -> bool:
        module = self.module
        hooked = module._forward_hooks or module._forward_pre_hooks
        casts = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        return not (module.training or hooked or casts or is_traced())

    def _trains(self, inputs: list[Tensor]) -> bool:
        if not torch.is_grad_enabled():
            return False
        assert self._watch is not None
        weights_train = not self.frozen and self._watch.needs_gradients()
        return weights_train or any(x.requires_grad for x in inputs)

    @functools.cached_property
    def _form(self) -> Any:
        return self._form_of(*as_arguments(self.example))[0]

    def _form_of(self, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
        """All about a call but its tensors' sizes and values, and those tensors."""
        if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
            return [((0, 0), _kind_of(args[0]))], [args[0]]
        if isinstance(self.module, Region):
            args, kwargs = engine_inputs(self.module, args, kwargs), {}
        found = list(keyed_leaves((args, kwargs)))
        form = [(keys, _kind_of(x) if isinstance(x, Tensor) else repr(x)) for keys, x in found]
        return form, [x for _, x in found if isinstance(x, Tensor)]


def set_note(report: Report | None, backend: str, text: str) -> None:
    """An engine calls this. It must not hold its dispatcher, or it would outlive a rebuild."""
    for row in report.rows if report else ():
        if row["name"] == backend:
            row["note"] = text


def _without_gradients(engine: Engine, inputs: list[Tensor]) -> Any:
    if not torch.is_grad_enabled():
        return engine.run(*inputs)
    with torch.no_grad():
        return engine.run(*inputs)


def _kind_of(x: Tensor) -> tuple[Any, ...]:
    return type(x), x.dtype, x.device, x.dim()


def _hooks_in(module: nn.Module) -> frozenset[tuple[str, int]]:
    parts = module.named_modules()
    return frozenset(
        (path, key) for path, x in parts for key in (*x._forward_pre_hooks, *x._forward_hooks)
    )
