"""`place`: a copy of a model with other quantizers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..errors import ExtractionError
from ..frontends import result_of
from ..frontends.sandbox import positional_names
from ..ir import codec
from ..ir.graph_model import GraphModel
from ..ir.grid import Grid
from ..ir.node import Tape
from ..ir.program import Program
from ..ir.selection import select
from ..support.data import ordered_inputs
from ..support.inputs import Inputs, Model, as_arguments
from ..support.memory import ignoring, on_out_of_memory
from ..support.models import EXAMPLE, copy_of, unwrap
from ..support.signature import Signature
from ..support.state import grad_mode, under
from .extraction import program_without_branches, source_of
from .placement import Edge, Entry, Placement, apply
from .write_back import write_edits


@on_out_of_memory("the example's batch size")
@under(grad_mode(False))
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
    program = program_without_branches(source_of(model), example_inputs)
    entries = [x for key, grid in placement.items() for x in _entries(program, key, grid)]
    return placed(program, Placement(entries), example_inputs)


def placed(program: Program, placement: Placement, example: Inputs) -> nn.Module:
    """In the source's own kind if its toolkit can hold that, and otherwise as a `GraphModel`."""
    only_grids = all(not x.edges and x.value is None for x in placement.entries)
    if only_grids and not (placement.tensors or placement.opened):
        with ignoring(ExtractionError):
            edits = {entry.name: entry.grid for entry in placement.entries}
            write_edits(result := copy_of(source_of(program)), edits, example, swaps_modules=False)
            vars(result)[EXAMPLE] = program.tape.example
            return result
    return as_model(apply(program, placement), program, example)


def as_model(tape: Tape, origin: Program, example: Inputs) -> GraphModel:
    """`tape` was made from `origin`'s. The result shares no memory with it."""
    source, arguments = source_of(origin), as_arguments(example)
    cut = select(origin, [""], [""]).cuts()[0]  # It refuses what cannot be replayed.
    names, inputs = positional_names(type(inner := unwrap(source)).forward), origin.tape.inputs
    ranks = [len(node.shape or ()) if cut.ranked or cut.sizes else None for node in inputs]
    fixed = [list(cut.sizes.get(node, {}).items()) for node in inputs]
    if isinstance(inner, GraphModel):
        names = inner.input_signature.names
    signature = Signature.of(list(names), arguments, ordered_inputs(source, example))
    graph, tensors = codec.encode(tape)
    spec = {
        "tape": graph,
        "signature": codec.encode_value(tuple(signature)),
        "sizes": list(zip(ranks, fixed, strict=True)),
    }
    copies = {name: x.detach().as_subclass(Tensor).clone() for name, x in tensors.items()}
    return GraphModel(spec, copies, result_of(source, example, origin.tape))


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
    first = Entry(
        old[0].name if old else f"{nodes[0].name}/placed/0",
        grid,
        tuple(Edge(x.name) for x in nodes),
    )
    return [first, *(Entry(match.name, None) for match in old[1:])]
