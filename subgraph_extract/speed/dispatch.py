"""Sends a model's calls to its engine when that holds for them, and to its own code otherwise.

The model keeps its class, its attributes and its `state_dict`, and its tensors stay the truth.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, GuardError
from ..export.subject import Subject, subject_of
from ..modules.block import Block
from ..modules.region import Region, bound_inputs
from ..modules.snap import OnItsGrid
from ..released import Versioned, stamped
from ..support.inputs import as_arguments
from ..support.state import grad_mode, keep_rng, no_autocast, under
from ..support.trees import keyed_leaves, map_tensors, tensors_in
from .engines import Engine, Recipe
from .standalone import Standalone
from .watch import Watch


class Dispatcher(Versioned):
    _engine: Engine | None
    _watch: Watch | None

    def __init__(
        self, module: nn.Module, recipe: Recipe, example: Any, result: Any, engine: Engine
    ) -> None:
        """`example` is in one of the forms of example inputs, and `result` what it gives."""
        self.module, self.recipe, self.example = module, recipe, example
        self.result = map_tensors(result, lambda y: y.new_empty(0))
        self._ready(engine)

    def install(self) -> None:
        """This is where `Module.compile` puts its own, so reading the model sees through it."""
        vars(self.module).update(_compiled_call_impl=self, _dispatcher=self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_plain_call() and (inputs := self._inputs(args, kwargs)) is not None:
            if self._watch is None or not self._watch.is_unchanged(self._tensors()):
                self._ready(self._rebuilt())
            if self._engine is not None and not (torch.is_grad_enabled() and self._trains(inputs)):
                try:
                    with torch.no_grad():
                        outputs = iter(tensors_in(self._engine(*inputs)))
                    return map_tensors(self.result, lambda _: next(outputs).contiguous())
                except GuardError:
                    pass
        return self._own_code(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("module", "recipe", "example", "result", "_form")
        return stamped({key: vars(self)[key] for key in kept})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._engine, self._watch = None, None
        self.install()  # A module leaves that attribute out of its own state.

    def _ready(self, engine: Engine | None) -> None:
        self._engine = engine
        self._form = self._form_of(*as_arguments(self.example))[0]
        self._slots = [
            part for m in self.module.modules() for part in (m._parameters, m._buffers) if part
        ]
        self._watch = Watch(self._tensors())

    @under(grad_mode(False), keep_rng, no_autocast)
    def _rebuilt(self) -> Engine | None:
        """`None` if the model was moved or changed so that its engine no longer suits it."""
        try:
            return self.recipe.build(subject_for(self.module, self.example))
        except (ExtractionError, RuntimeError):
            return None

    def _own_code(self, args: Any, kwargs: Any) -> Any:
        """A kernel may ask for write access that it does not use. That is no change of weights."""
        quiet = self._is_plain_call() and self._watch and self._watch.is_unchanged(self._tensors())
        result = self.module._call_impl(*args, **kwargs)
        if quiet:
            self._watch = Watch(self._tensors())
        return result

    def _tensors(self) -> list[Tensor | None]:
        return [tensor for slot in self._slots for tensor in slot.values()]

    def _is_plain_call(self) -> bool:
        module = self.module
        hooked = module._forward_hooks or module._forward_pre_hooks
        special = (
            torch.compiler.is_compiling()
            or torch.is_autocast_enabled("cpu")
            or torch.is_autocast_enabled("cuda")
        )
        return not (module.training or hooked or special)

    def _trains(self, inputs: list[Tensor]) -> bool:
        return any(x is not None and x.requires_grad for x in (*inputs, *self._tensors()))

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


def engine_inputs(module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    if isinstance(module, Standalone):
        return list(module.inputs(args, kwargs))
    return tensors_in(bound_inputs(module, args, kwargs))


def subject_for(module: nn.Module, example: Any) -> Subject:
    """Where a module that holds blocks is a model of the user's, it is read like any other."""
    if isinstance(module, Standalone):
        return subject_of(module.region, module.inputs(*as_arguments(example)), "folded")
    return subject_of(module, example, "folded", as_model=not isinstance(module, Block | OnItsGrid))
