"""Any model as a graph that can be stored, and a stored graph as a model again."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import fx, nn

from ..errors import ExtractionError, first_line
from ..frontends import result_of
from ..frontends.fx_graph import stored_inputs
from ..ir.graph_model import GraphModel
from ..ir.program import Program
from ..support.inputs import Arguments, Inputs, as_inputs, example_of
from ..support.memory import raise_if_out_of_memory
from ..support.models import EXAMPLE, device_of, unwrap
from ..support.trees import map_tensors
from .extraction import program_of, program_without_branches, shapes_last_seen
from .place import as_graph

T = TypeVar("T")
Example = Callable[[], Inputs]
"""Gives the user's inputs, or `None`. It is called only if they are needed."""


def graph_of(model: nn.Module, example: Inputs) -> GraphModel:
    if isinstance(inner := unwrap(model), GraphModel):
        return inner

    def record(inputs: Inputs) -> GraphModel:
        return as_graph(program_without_branches(model, inputs), inputs)

    if example is not None:
        return record(example)
    specs = vars(model).get(EXAMPLE) or shapes_last_seen(model)
    if not specs and isinstance(inner, fx.GraphModule) and (known := stored_inputs(inner)):
        specs = tuple(known), {}
    return _with_inputs(record, specs, device_of(model), lambda: None)


def fit_graph(architecture: nn.Module, graph: GraphModel, example: Example) -> GraphModel:
    """The architecture must have the graph's layers, and shows what kind of result to give."""

    def run_both(inputs: Inputs) -> tuple[Any, Program, Program]:
        program = program_of(architecture, inputs)
        return result_of(architecture, inputs, program.tape), program, program_of(graph, inputs)

    specs, device = graph.input_signature.specs, device_of(architecture)
    result, program, stored = _with_inputs(run_both, specs, device, example)
    ours, theirs = _layers(stored), _layers(program)
    if different := (ours - theirs) + (theirs - ours):
        kind, shape = next(iter(different))
        raise ExtractionError(f"Only one of them has a {kind} with a weight of shape {shape}.")
    if [x.shape for x in stored.tape.outputs] != [x.shape for x in program.tape.outputs]:
        raise ExtractionError("Their outputs differ in number or shape.")
    graph.give_results_like(result)
    return graph


def _with_inputs(
    work: Callable[[Inputs], T],
    specs: Arguments | None,
    device: torch.device | None,
    example: Example,
) -> T:
    """On made-up inputs if the model takes them, and otherwise on the user's example."""
    refusal = "The model has to be run, and its inputs cannot be made up: pass example_inputs."
    for inputs in _stand_ins(specs, device):
        try:
            return work(inputs)
        except ExtractionError as error:
            raise_if_out_of_memory(error)
            refusal = f"{first_line(error)}\nIts inputs were noise. If it needs real ones, "
            refusal += "pass example_inputs."
    if (given := example()) is None:
        raise ExtractionError(refusal)
    return work(given)


def _stand_ins(specs: Arguments | None, device: torch.device | None) -> Iterator[Inputs]:
    """Noise. For a model that checks its range, noise from 0 to 1, and masks that are false."""
    if specs:
        yield (noise := as_inputs(example_of(specs, device)))
        yield map_tensors(noise, lambda x: x.sigmoid() if x.is_floating_point() else x)
        yield map_tensors(noise, lambda x: ~x if x.dtype == torch.bool else x)


def _layers(program: Program) -> Counter[tuple[str, object]]:
    return Counter((match.node.kind, match.weight.shape) for match in program.matches.values())
