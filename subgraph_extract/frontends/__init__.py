"""Lowers any source to a tape. Nothing after this package knows where a tape came from."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from torch import Tensor, fx, nn

from ..errors import ExtractionError
from ..graph.node import Node, Tape
from ..support.inputs import Arguments, as_arguments, portable_specs
from ..support.memory import ignoring, raise_if_out_of_memory
from ..support.models import is_a, unwrap
from ..support.trees import map_tensors
from . import audit, eager, fx_graph, nncf2, nncf3, untraced
from .padding import find_same_padding
from .recorder import Recorder
from .sandbox import Conditions


def lower(
    model: nn.Module, example_inputs: Any = None, nncf_graph: Any = None, audited: bool = False
) -> Tape:
    """With `audited`, the tape is checked against a second run, as regions need."""
    if nncf_graph is not None:
        return nncf3.walk(unwrap(model), nncf_graph)
    legacy = is_a(unwrap(model), "NNCFNetwork")
    arguments = None if example_inputs is None else as_arguments(example_inputs)
    if legacy and arguments is None:
        arguments = nncf2.stored_inputs(unwrap(model))
    audited = audited and arguments is not None and not fx_graph.is_exported(unwrap(model))
    try:
        tape = _record(model, arguments, symbolic=True, audited=audited)
    except ExtractionError as error:  # Some code takes only real numbers for sizes.
        raise_if_out_of_memory(error)
        tape = _record(model, arguments, symbolic=False, audited=audited)
    else:
        if tape.disputed:  # The code may have told a symbol from a number.
            plain = _record(model, arguments, symbolic=False, audited=audited)
            tape = plain if len(plain.disputed) < len(tape.disputed) else tape
    tape.example = portable_specs(arguments)
    find_same_padding(model, tape)
    if legacy:
        nncf2.add_names(unwrap(model), tape)
    return tape


def observe(
    model: nn.Module, inputs: Any, names: Collection[str]
) -> tuple[dict[str, Tensor], Tape]:
    """Run the source itself, and copy out the values of the named nodes as they are made."""
    observer = _Observer(names)
    return observer.seen, _run(model, as_arguments(inputs), observer)


class _Observer(Recorder):
    def __init__(self, wanted: Collection[str]) -> None:
        super().__init__(symbolic=False, keeps_dequantized=False)
        self.wanted = wanted
        self.seen: dict[str, Tensor] = {}

    def on_value(self, node: Node, tensor: Tensor) -> None:
        if node.name in self.wanted and node.name not in self.seen:
            self.seen[node.name] = tensor.detach().as_subclass(Tensor).clone()


def _record(model: nn.Module, arguments: Arguments | None, symbolic: bool, audited: bool) -> Tape:
    new_recorder = functools.partial(Recorder, symbolic, keeps_dequantized=not audited)
    tape = _run(model, arguments, recorder := new_recorder())
    if arguments is None:
        return tape
    drew = recorder.drew
    if drew:
        tape = _run(model, arguments, recorder := new_recorder(), Conditions(locate_draws=True))
    if drew or tape.untraced_values or recorder.unowned_constants:
        second, others = None, map_tensors(arguments, untraced.perturb)
        with ignoring(ExtractionError):
            second = _run(model, others, new_recorder(), Conditions(other_draws=True))
        untraced.mark_untraced(tape, recorder.unowned_constants, second)
    if audited:
        trials = [Conditions(grad_enabled=False)]
        if recorder.read_gradient_facts:
            trials.append(Conditions(requires_grad=True))
        for conditions in trials:
            check = audit.Audit(tape)
            with ignoring(ExtractionError):  # It does not run under these conditions.
                _run(model, arguments, check, conditions)
            tape.disputed |= check.disputed
    return tape


def _run(
    model: nn.Module,
    arguments: Arguments | None,
    recorder: Recorder,
    conditions: Conditions | None = None,
) -> Tape:
    try:
        if isinstance(inner := unwrap(model), fx.GraphModule):
            return fx_graph.walk(inner, arguments, recorder, conditions)
        if arguments is not None:
            return eager.record(model, arguments, recorder, conditions)
    except ExtractionError:
        raise
    except Exception as error:
        raise ExtractionError(
            f"The model raised {type(error).__name__} on its inputs: {error}\n"
            "Check that the example inputs have the number, shapes and dtypes that it takes."
        ) from error
    if is_a(model, "ScriptModule"):
        raise ExtractionError("The model is TorchScript. Pass the module that it was made from.")
    raise ExtractionError(
        f"A {type(model).__name__} has no graph to read, so it has to be run: pass example_inputs, "
        "or nncf_graph for a model that NNCF has wrapped."
    )
