"""Streams what enters and leaves each layer of the source."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ..errors import check_choice, check_names
from ..extract.build import BATCHNORM_MODES
from ..extract.extraction import program_of, source_of
from ..frontends import observe
from ..ir.node import Depends
from ..ir.program import Program
from ..ir.selection import layer_named, select
from ..support.data import Transform, batches
from ..support.inputs import Data, Inputs, Model
from ..support.memory import on_out_of_memory
from ..support.models import named_modules

Tensors = Tensor | tuple[Tensor, ...]
Tapped = dict[str, tuple[Tensors, Tensors]]


class Taps:
    """A name is a layer's. Any other has the inputs and outputs of its region."""

    def __init__(self, program: Program, names: Iterable[str], batchnorm: str) -> None:
        self.edges = {name: _edges(program, name, batchnorm) for name in names}

    def run(self, source: nn.Module, inputs: Any) -> tuple[Tapped, list[str]]:
        """What entered and left each one that ran, and the route: all the activations' names."""
        wanted = {name for edges in self.edges.values() for edge in edges for name in edge}
        seen, tape = observe(source, inputs, wanted)

        def tensors(edge: list[str]) -> Tensors:
            return seen[edge[0]] if len(edge) == 1 else tuple(seen[name] for name in edge)

        tapped = {
            name: (tensors(entering), tensors(leaving))
            for name, (entering, leaving) in self.edges.items()
            if seen.keys() >= {*entering, *leaving}
        }
        return tapped, [node.name for node in tape.nodes if node.depends is Depends.DATA]


def _edges(program: Program, name: str, batchnorm: str) -> tuple[list[str], list[str]]:
    """The names of the nodes."""
    if match := layer_named(program, name):
        return [match.input.name], [match.output(batchnorm).name]
    selection = select(program, [name], [name])
    inputs = (selection.inputs | selection.sized_inputs).values()
    return [node.name for node in inputs], [node.name for node in selection.outputs.values()]


def capture(
    model: Model,
    data: Data,
    layers: list[str] | None = None,
    *,
    batchnorm: str = "frozen",
    transform: Transform = None,
) -> Iterator[Tapped]:
    """For each batch, `{name: (input, output)}`: copies of the tensors at each block's edges.

    A name may be a glob, or any that `extract_model` takes. A region's several inputs are a tuple.

    `transform` turns an item of `data` into the model's inputs. A layer in a branch that a batch
    does not take is absent from that batch's dict.
    """
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    names = None if layers is None else check_names("layers", layers)
    source = source_of(model)
    return _stream(source, batches(source, data, transform), names, batchnorm)


def _stream(
    model: nn.Module, data: Iterator[Any], names: list[str] | None, batchnorm: str
) -> Iterator[Tapped]:
    """The model is read again only for a batch that takes another route than the last."""
    taps, known_route = None, None

    @on_out_of_memory("the size of each batch")
    def capture(batch: Inputs) -> Tapped:
        nonlocal taps, known_route
        if taps is not None:
            tapped, route = taps.run(model, batch)
        if taps is None or route != known_route:
            program = program_of(model, batch)
            taps = Taps(program, _running(program, names), batchnorm)
            tapped, known_route = taps.run(model, batch)
        return tapped

    return (capture(batch) for batch in data)


def _running(program: Program, names: list[str] | None) -> list[str]:
    """The layers, without those in a branch that was not taken."""
    if names is None:
        return list(program.matches)
    names = [name for pattern in names for name in program.names.matching(pattern)]
    paths = {path for path, _ in named_modules(source_of(program))}
    entered = {path.rsplit(".", n)[0] for path in program.tape.calls for n in range(3)}
    idle = paths - entered
    order = {name: position for position, name in enumerate(program.matches)}
    running = [name for name in names if name in order or name not in idle]
    return sorted(running, key=lambda name: order.get(name, len(order)))
