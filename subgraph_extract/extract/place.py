"""Turns a placement into a model: the way out of every step, and `place` itself."""

import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import ExtractionError, quoted
from ..frontends import result_of
from ..frontends.sandbox import positional_names
from ..ir.graph_model import GraphModel
from ..ir.grid import Grid
from ..ir.node import Tape
from ..ir.program import Program
from ..ir.rewriter import Rewriter
from ..ir.selection import select
from ..support.data import ordered_inputs
from ..support.inputs import Inputs, Model, Signature, as_arguments
from ..support.memory import ignoring, on_out_of_memory
from ..support.models import EXAMPLE, copy_of, unwrap
from ..support.state import grad_mode, pause_gc, under
from ..support.trees import map_tensors
from .extraction import program_without_branches, source_of
from .placement import Edge, Edit, Entry, History, Placement
from .placing import edited, with_source_paths
from .write_back import write_edits

Examples = Mapping[Program, Inputs]
"""Of one model: each way through it, with the inputs that it was recorded on."""


@on_out_of_memory("the example's batch size")
@under(grad_mode(False), pause_gc)
def place(
    model: Model, example_inputs: Inputs, placement: Mapping[str | tuple[str, ...], Grid | None]
) -> nn.Module:
    """A copy of the model with quantizers switched off, changed or added.

    A key is a quantizer's name or label, or else a module's path or a node's name, for a new
    quantizer on its output. Several keys in a tuple share one quantizer. `None` switches one off.
    """
    if not isinstance(placement, Mapping) or not all(
        isinstance(x, Grid | None) for x in placement.values()
    ):
        raise ExtractionError("placement must be a dict of Grids, or None, by name.")
    program = program_without_branches(source := source_of(model), example_inputs)
    edit = Edit([x for key, grid in placement.items() for x in _entries(program, key, grid)])
    return placed(source, {program: example_inputs}, Placement(History.of(source), (edit,)))


def placed(model: Model, recordings: Examples, placement: Placement) -> Any:
    """Of the model's own kind if its toolkit can store the placement, and otherwise a graph."""
    if not any(edit.needs_a_graph for edit in placement.edits):
        with ignoring(ExtractionError):
            return written_back(model, recordings, placement)
    program, example = next(iter(recordings.items()))
    return as_graph(program_without_branches(program, example), example, placement)


def written_back(model: Model, recordings: Examples, placement: Placement) -> Any:
    """A copy of the model, with the same keys in its `state_dict`."""
    is_exported = isinstance(model, torch.export.ExportedProgram)
    result = copy.deepcopy(model) if is_exported else copy_of(source_of(model))
    left = _stored_edits(placement.edits)
    for number, (program, inputs) in enumerate(recordings.items()):
        names = [name for name in (*program.matches, *program.quantizers) if name in left]
        if edits := {name: left.pop(name) for name in names}:
            write_edits(result, edits, inputs, None if number else program, swaps_modules=False)
    vars(result)[EXAMPLE] = next(iter(recordings)).tape.example
    placement.history.attach_to(result)
    return result


def only_outputs(
    program: Program, example: Inputs, names: list[str]
) -> tuple[GraphModel, list[str]]:
    """A model that computes only these, with `None` for the rest. Also their names, in order."""
    known = list(select(program, [""], [""]).outputs)
    for name in (x for x in names if x not in known):
        raise ExtractionError(f"The model has no output {name!r}. It gives {quoted(known)}.")
    kept = [position for position, name in enumerate(known) if name in names]
    return as_graph(program, example, None, kept), [known[position] for position in kept]


def as_graph(
    program: Program,
    example: Inputs,
    placement: Placement | None = None,
    outputs: list[int] | None = None,
) -> GraphModel:
    """It shares no memory with the program's source. It keeps the `outputs` at these positions."""
    source = source_of(program)
    placement = placement or Placement(History.of(source))
    cut = select(program, [""], [""]).cuts()[0]  # It refuses what cannot be replayed.
    is_ranked = cut.ranked or cut.sizes or any(edit.folded for edit in placement.edits)
    sizes = [(len(x.shape or ()) if is_ranked else None, cut.sizes.get(x, {})) for x in cut.inputs]
    inputs = ordered_inputs(source, example)
    signature = Signature.of(argument_names(source), as_arguments(example), inputs)
    tape = with_source_paths(functools.reduce(edited, placement.edits or [Edit()], program))
    result, positions = result_of(source, example, program.tape), itertools.count()
    if outputs is not None:
        tape = _pruned(tape, outputs)
        result = map_tensors(result, lambda y: y if next(positions) in outputs else None)
    placement.history.attach_to(graph := GraphModel(tape, signature, sizes, result))
    return graph


def _pruned(tape: Tape, outputs: list[int]) -> Tape:
    """It uses `tape` up."""
    root, rewriter = tape.calls[""], Rewriter()
    tape.outputs = [tape.outputs[position] for position in outputs]
    root.outputs = root.outputs and tape.outputs
    root.output_names = root.output_names and [root.output_names[position] for position in outputs]
    for node in tape.nodes:
        rewriter.copy(node)
    return rewriter.tape(tape, keeps_layers=False)


def argument_names(model: nn.Module) -> list[str]:
    if isinstance(inner := unwrap(model), GraphModel):
        return inner.input_signature.names
    return list(positional_names(type(inner).forward))


def _stored_edits(edits: Sequence[Edit]) -> dict[str, Any]:
    """As `write_back` takes them. A block with new scales brings its own grid."""
    merged: dict[str, Any] = {}
    for edit in edits:
        merged |= {entry.name: entry.grid for entry in edit.quantizers} | dict(edit.layers)
        for name in [name for name, block in edit.layers.items() if block.requantized]:
            merged.pop(f"{name}.weight", None)
    return merged


def _entries(program: Program, key: Any, grid: Grid | None) -> list[Entry]:
    """A shared quantizer has the name of the first old one among its places, if there is one."""
    names = key if isinstance(key, tuple) else (key,)
    old = [match for name in names if (match := program.find_quantizer(name))]
    if len(old) == len(names) == 1:
        return [Entry(old[0].name, grid)]
    if grid is None:
        raise ExtractionError(f"There is no quantizer to switch off at {key!r}.")
    if any(match.role != "activation" for match in old):
        raise ExtractionError(f"Only activations can share a quantizer, and {key!r} has a weight.")
    places = [name for name in names if not program.find_quantizer(name)]
    nodes = [site.node for match in old for site in match.sites]
    nodes += [node for name in places for node in program.names.resolve(name).outputs or ()]
    name = old[0].name if old else f"{nodes[0].name}/placed/0"
    shared = Entry(name, grid, tuple(Edge(node.name) for node in nodes))
    return [shared, *(Entry(match.name, None) for match in old[1:])]
