"""Any model as a graph that can be stored, and a stored graph as a model again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, fx, nn

from ..errors import ExtractionError
from ..extraction import program_of, program_without_branches, shapes_last_seen
from ..frontends import result_of
from ..frontends.fx_graph import stored_inputs
from ..graph import codec
from ..graph.graph_model import GraphModel
from ..matching.program import Program
from ..placement.apply import Placement, apply
from ..placement.place import as_model
from ..support.inputs import as_inputs
from ..support.models import EXAMPLE, device_of, unwrap
from ..support.signature import Signature, example_of
from ..support.types import Inputs


def as_graph(model: nn.Module, example: Inputs) -> GraphModel:
    if isinstance(inner := unwrap(model), GraphModel):
        return inner
    if example is None:
        specs = vars(model).get(EXAMPLE) or shapes_last_seen(model)
        if not specs and isinstance(inner, fx.GraphModule) and (known := stored_inputs(inner)):
            specs = tuple(known), {}
        if not specs:
            raise ExtractionError("The model has to be run to be saved: pass example_inputs.")
        example = as_inputs(example_of(specs, device_of(model)))
    program = program_without_branches(model, example)
    return as_model(apply(program, Placement()), program, example)


def restore_graph(
    architecture: nn.Module, spec: codec.Json, tensors: Mapping[str, Tensor]
) -> GraphModel:
    """The architecture must have the graph's layers, and shows what kind of result to give."""
    try:
        signature = Signature(*codec.decode_value(spec["signature"]))
        example = as_inputs(signature.example(device_of(architecture)))
        program = program_of(architecture, example)
        model = GraphModel(spec, tensors, result_of(architecture, example, program.tape))
    except (KeyError, TypeError) as error:
        raise ExtractionError(f"it is damaged: {error!r}") from error
    stored = program_of(model, example)
    ours, theirs = _layers(stored), _layers(program)
    if different := (ours - theirs) + (theirs - ours):
        kind, shape = next(iter(different))
        raise ExtractionError(f"only one of them has a {kind} with a weight of shape {shape}")
    if [x.shape for x in stored.tape.outputs] != [x.shape for x in program.tape.outputs]:
        raise ExtractionError("their outputs differ in number or shape")
    return model


def _layers(program: Program) -> Counter[tuple[str, object]]:
    return Counter((match.node.kind, match.weight.shape) for match in program.matches.values())
