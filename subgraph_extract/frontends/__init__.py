"""Lowers any source to a tape. Nothing after this package knows where a tape came from."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

from torch import Tensor, fx, nn

from ..errors import ExtractionError
from ..graph.node import Tape
from ..support.inputs import Arguments, as_arguments, specs_of
from ..support.models import is_a, unwrap
from ..support.trees import map_tensors
from . import eager, fx_graph, nncf2, nncf3, untraced
from .padding import find_same_padding
from .recorder import Recorder


def lower(model: nn.Module, example_inputs: Any = None, nncf_graph: Any = None) -> Tape:
    if nncf_graph is not None:
        return nncf3.walk(unwrap(model), nncf_graph)
    legacy = is_a(unwrap(model), "NNCFNetwork")
    arguments = None if example_inputs is None else as_arguments(example_inputs)
    if legacy and arguments is None:
        arguments = nncf2.stored_inputs(unwrap(model))
    try:
        tape = _run(model, arguments, recorder := Recorder())
    except ExtractionError:  # Some code takes only real numbers for sizes.
        tape = _run(model, arguments, recorder := Recorder(symbolic=False))
    if arguments is not None:
        if tape.untraced_values or recorder.unowned_constants:
            second = None
            with contextlib.suppress(ExtractionError):
                others = map_tensors(arguments, untraced.perturb)
                second = _run(model, others, Recorder(recorder.symbolic))
            untraced.mark_untraced(tape, recorder.unowned_constants, second)
        tape.example = specs_of(arguments)
    find_same_padding(model, tape)
    if legacy:
        nncf2.add_names(unwrap(model), tape)
    return tape


def observe(
    model: nn.Module, inputs: Any, names: Collection[str]
) -> tuple[dict[str, Tensor], Tape]:
    """Run the source itself, and copy out the values of the named nodes as they are made."""
    recorder = Recorder(symbolic=False, wanted=names)
    tape = _run(model, as_arguments(inputs), recorder)
    return recorder.seen, tape


def _run(model: nn.Module, arguments: Arguments | None, recorder: Recorder) -> Tape:
    try:
        if isinstance(inner := unwrap(model), fx.GraphModule):
            return fx_graph.walk(inner, arguments, recorder)
        if arguments is not None:
            return eager.record(model, arguments, recorder)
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
