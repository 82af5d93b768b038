"""Picks the fastest way to run a block, a region or a model that agrees with it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..deploy.runtimes import NAMES as RUNTIME_NAMES
from ..deploy.runtimes import named
from ..errors import ExtractionError
from ..extract.block import Block
from ..extract.extraction import program_of
from ..extract.place import as_graph
from ..ir.graph_model import GraphModel
from ..ir.node import Depends
from ..report import Report
from ..support.inputs import Inputs, as_arguments
from ..support.memory import ignoring, on_out_of_memory
from ..support.models import as_module, clone, device_of, drop_engine, is_wrapped_by_nncf, set_eval
from ..support.state import grad_mode, keep_rng, no_autocast, under
from ..support.trees import map_tensors, tensors_in
from .choose import ranked, try_each
from .dispatch import OWN_CODE, Dispatcher, set_note
from .engines import Engine, Recipe
from .layers import float_kernels
from .reference import Reference, reference_for
from .watch import ModuleWatch


@on_out_of_memory("the example's batch size")
@under(grad_mode(False), keep_rng, no_autocast)
def accelerate(
    block: nn.Module,
    example_inputs: Inputs,
    *,
    int8: bool = False,
    compile: bool = False,
    runtimes: bool = False,
    frozen: bool = False,
) -> nn.Module:
    """A new module. Its `backend` names the winner, and its `acceleration_report` lists them all.

    `runtimes` lets onnxruntime and OpenVINO compete, and `compile` Inductor. In a region or a
    model, integer kernels always do. For a block they need `int8`, because they round its input
    to `layer.input_grid`. With `frozen`, you promise not to change the result, and a call checks
    only its inputs.
    """
    module = clone(as_module(block))
    drop_engine(module)
    set_eval(list(module.requires_grad_(False).modules()))
    args, kwargs = as_arguments(example_inputs)
    device = device_of(module) or tensors_in((args, kwargs))[0].device
    args, kwargs = map_tensors((args, kwargs), lambda x: x.detach().to(device, copy=True))
    others = _runtimes_on(device) if runtimes else []
    names = _candidates(module, tensors_in((args, kwargs))[0], int8, compile, others)
    with warnings.catch_warnings(action="ignore"):
        return _race(_reference(module, kwargs or args), names, device, frozen)


def _runtimes_on(device: torch.device) -> list[str]:
    """Inputs reach a runtime by way of the host, so only those of the CPU compete."""
    return [name for name in RUNTIME_NAMES if named(name).session.device == device.type == "cpu"]


def _candidates(
    module: nn.Module, x: Tensor, int8: bool, compile: bool, runtimes: list[str]
) -> list[str]:
    names = float_kernels(module, x) if isinstance(module, Block) else ["folded", "kernels"]
    names += ["compiled"] * compile
    if x.is_cuda:
        names += ["cuda_graph", *(f"{name}, cuda_graph" for name in names[1:])]
    names += runtimes
    if int8 and isinstance(module, Block) and x.is_cpu:
        names += ["int8", *(f"{name}, int8" for name in runtimes if module.layer.input_grid)]
    return names


def _reference(module: nn.Module, example: Inputs) -> Reference:
    """A model that would not pickle with its engine gives way to its graph, unless its own code
    is needed: for other branches, or as it cannot be read.
    """
    reference = reference_for(module, example)
    if reference.obstacle or not (is_wrapped_by_nncf(module) or isinstance(module, fx.GraphModule)):
        return reference
    with ignoring(ExtractionError):
        program = program_of(module, example, audited=True)
        if not any(guard.depends is Depends.DATA for guard in program.tape.guards):
            reference.module = as_graph(program, example)
    return reference


def _race(reference: Reference, names: list[str], device: torch.device, frozen: bool) -> nn.Module:
    module, recipes = reference.module, {name: Recipe(name) for name in names}
    report = Report({"name": name, "ms": None, "note": ""} for name in (OWN_CODE, *names))
    note = functools.partial(set_note, report)
    makers = {
        name: functools.partial(Engine, recipe, reference, functools.partial(note, name))
        for name, recipe in recipes.items()
    }
    engines = try_each(makers, note)
    seconds = ranked(
        _works(reference, engines, frozen),
        device,
        patience=0.5 if isinstance(module, Block) else 3.0,
        settle=any(recipe.way in RUNTIME_NAMES for recipe in recipes.values()),
    )
    for name, taken in seconds.items():
        report[name]["ms"] = taken * 1e3
    order = list(seconds)
    report.summary["backend"] = order[0]
    vars(module).update(backend=order[0], acceleration_report=report)
    if faster := [recipes[name] for name in order[: order.index(OWN_CODE)]]:
        dispatcher = Dispatcher(module, faster, reference.example, frozen)
        dispatcher.adopt(engines[order[0]], reference.result)
    return module


def _works(
    reference: Reference, engines: dict[str, Engine], frozen: bool
) -> dict[str, Callable[[], Any]]:
    """One call of each candidate, at what it will cost the user."""
    module = reference.module if isinstance(reference.module, GraphModel) else reference.source
    watch = None if frozen or not engines else ModuleWatch(reference.module)
    args, kwargs = arguments = as_arguments(reference.example)

    def own_code() -> Any:
        if reference.obstacle:  # It may overwrite them.
            copies = map_tensors(arguments, Tensor.clone)
            return module(*copies[0], **copies[1])
        return module(*args, **kwargs)

    def run(engine: Engine) -> Any:
        if watch:
            watch.is_unchanged()
        return engine.run(*reference.subject.inputs)

    return {OWN_CODE: own_code, **{name: functools.partial(run, x) for name, x in engines.items()}}
