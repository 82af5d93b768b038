"""Picks the fastest way to run a block, a region or a model that agrees with it."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..analysis.spread import Allowance
from ..errors import ExtractionError, GuardError
from ..export.program import check_runs
from ..export.subject import Subject
from ..extraction import program_of
from ..graph.node import Depends
from ..matching.selection import select
from ..modules.block import Block, folded
from ..modules.region import Region
from ..modules.snap import OnItsGrid
from ..modules.whole import program_of_region
from ..support.inputs import as_arguments
from ..support.models import as_module, clone, device_of, drop_engine, is_wrapped_by_nncf, set_eval
from ..support.state import grad_mode, keep_rng, measuring, no_autocast, under
from ..support.trees import map_tensors, tensors_in
from . import kernels
from .choose import SATURATION, Outcome, best_of, block_objection
from .dispatch import Dispatcher, engine_inputs, subject_for
from .engines import Recipe
from .rehearsal import rehearse, with_noise
from .standalone import Standalone
from .watch import ModuleWatch

_RUNTIMES = ["onnxruntime", "openvino"]


@under(grad_mode(False), keep_rng, no_autocast)
def accelerate(
    block: nn.Module,
    example_inputs: Any,
    *,
    int8: bool = False,
    compile: bool = False,
    runtimes: bool = False,
) -> nn.Module:
    """A new module. Its `backend` names the winner, and its `acceleration_report` lists them all.

    `runtimes` lets onnxruntime and OpenVINO compete, and `compile` Inductor. In a region or a
    model, integer kernels always do. For a block they need `int8`, because they round its input
    to `layer.input_grid`.
    """
    module = clone(as_module(block))
    drop_engine(module)
    set_eval(list(module.requires_grad_(False).modules()))
    args, kwargs = as_arguments(example_inputs)
    device = device_of(module) or tensors_in((args, kwargs))[0].device
    args, kwargs = map_tensors((args, kwargs), lambda x: x.detach().to(device, copy=True))
    others = _RUNTIMES * (runtimes and device.type == "cpu") + ["compiled"] * compile
    with warnings.catch_warnings(action="ignore"):
        if isinstance(module, Block):
            outcome = _race_block(module, (*args, *kwargs.values()), int8, others)
        else:
            outcome = _ModelRace(module, args, kwargs).run(others, device)
    facts = {"backend": outcome.name, "acceleration_report": outcome.report}
    if dispatcher := vars(outcome.winner).get("_dispatcher"):
        dispatcher.install(**facts)
    else:
        vars(outcome.winner).update(facts)
    return outcome.winner


def _race_block(block: Block, inputs: tuple[Tensor, ...], int8: bool, others: list[str]) -> Outcome:
    check_runs(block, inputs)
    (x,) = inputs

    def compiled() -> nn.Module:
        module = folded(copy.deepcopy(block))
        module.compile()
        return module

    def in_runtime(name: str, on_grid: bool) -> nn.Module:
        module: Any = OnItsGrid(copy.deepcopy(block)) if on_grid else copy.deepcopy(block)
        if on_grid not in subjects:
            subjects[on_grid] = subject_for(module, x)
        recipe = Recipe(name)
        Dispatcher(module.eval(), recipe, x, x, recipe.build(subjects[on_grid])).install()
        return module

    subjects: dict[bool, Subject] = {}
    makers: dict[str, Callable[[], Any]] = {"block": lambda: block}
    for name in kernels.suited(block, x):
        if int8 or name != "int8":
            makers[name] = functools.partial(kernels.made, name, block, x)
    for name in others:
        makers[name] = (
            compiled if name == "compiled" else functools.partial(in_runtime, name, False)
        )
        if int8 and name != "compiled" and block.layer.input_grid:
            makers[f"{name}, int8"] = functools.partial(in_runtime, name, True)
    objection = functools.partial(block_objection, block, x)
    return best_of(makers, objection, lambda m: m(x), x.device, settle=_has_runtime(others))


def _has_runtime(names: list[str]) -> bool:
    return any(name in _RUNTIMES for name in names)


class _ModelRace:
    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.module, self.source = module, clone(module)  # Running a model may change it.
        self.args, self.kwargs, self.example = args, kwargs, kwargs or args
        self.recipes: dict[str, Recipe] = {}

    def run(self, others: list[str], device: torch.device) -> Outcome:
        self.result, self.obstacle = rehearse(self.module, self.example)
        pickles = not (is_wrapped_by_nncf(self.source) or isinstance(self.source, fx.GraphModule))
        if not (pickles or self.obstacle):
            self._stand_alone()
        names = ["folded", "kernels", *["cuda_graph"] * (device.type == "cuda"), *others]
        makers = {name: functools.partial(self._build, name) for name in names}
        timing = {"patience": 3.0, "settle": _has_runtime(others)}
        outcome = best_of(
            {"block": lambda: None, **makers}, self._objection, self._work, device, **timing
        )
        if saturating := "kernels" in self.recipes and self.recipes["kernels"].notes:
            note = (
                f"{len(saturating)} layers, such as {saturating[0]!r}, run in float: {SATURATION}"
            )
            outcome.report["kernels"]["note"] = outcome.report["kernels"]["note"] or note
        if outcome.winner is not None:
            recipe = self.recipes[outcome.name]
            Dispatcher(self.module, recipe, self.example, self.result, outcome.winner).install()
        return outcome._replace(winner=self.module)

    def _stand_alone(self) -> None:
        """Unless the model's own code is needed: for other branches, or as it cannot be read."""
        with contextlib.suppress(ExtractionError):
            program = program_of(self.source, self.example, audited=True)
            cuts = select(program, [""], [""]).cuts()
            if not any(guard.depends is Depends.DATA for guard in cuts[0].guards):
                self.module = Standalone(self.source, Region(*cuts), self.example, self.result)

    @functools.cached_property
    def _subject(self) -> Subject:
        return subject_for(self.module, self.example)

    @functools.cached_property
    def _watch(self) -> ModuleWatch:
        return ModuleWatch(self.module)

    @functools.cached_property
    def _trials(self) -> list[tuple[list[Tensor], list[Tensor], Allowance]]:
        """The example, and noise like it: an example of zeros would hide any wrong weight."""
        found = []
        region = self._subject.module
        assert isinstance(region, Region)
        program, _ = program_of_region(region, len(self._subject.inputs))
        given = self.args, self.kwargs
        for args, kwargs in (given, with_noise(given, 0.5)):
            inputs = engine_inputs(self.module, args, kwargs)
            found.append(
                (inputs, tensors_in(self._source(args, kwargs)), Allowance(program, inputs))
            )
        return found

    def _build(self, name: str) -> Any:
        if self.obstacle:
            raise ExtractionError(self.obstacle)
        self.recipes[name] = Recipe(name)
        return self.recipes[name].build(self._subject)

    def _source(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_tensors((args, kwargs), Tensor.clone)
        return self.source(*args, **kwargs)

    def _work(self, engine: Any) -> Any:
        if engine is not None:
            self._watch.is_unchanged()  # Each call will pay for that too.
            return engine(*self._subject.inputs)
        if isinstance(self.module, Standalone):
            return self.module(*self.args, **self.kwargs)
        return self._source(self.args, self.kwargs)

    @measuring
    def _objection(self, name: str, engine: Any) -> str:
        for number, (inputs, expected, allowance) in enumerate(self._trials):
            try:
                error = allowance.excess(tensors_in(engine(*inputs)), expected)
            except GuardError:
                if not number:
                    raise
                continue  # The noise takes another branch.
            if error is not None:
                blame = name in _RUNTIMES and allowance.rounds and self.recipes["kernels"].notes
                return (
                    f"dropped: it differs from the source by {error:.1e}"
                    + f": {SATURATION}" * bool(blame)
                )
        return ""
