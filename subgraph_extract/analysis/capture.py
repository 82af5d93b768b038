"""Streams what enters and leaves each layer of the source."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..errors import check_choice, check_names
from ..extract.build import BATCHNORM_MODES
from ..extract.extraction import program_of, source_of
from ..ir.program import Program
from ..support.data import Transform, batches
from ..support.inputs import Data, Inputs, Model
from ..support.memory import on_out_of_memory
from ..support.models import named_modules
from .taps import Tapped, Taps


def capture(
    model: Model,
    data: Data,
    layers: list[str] | None = None,
    *,
    batchnorm: str = "frozen",
    transform: Transform = None,
) -> Iterator[Tapped]:
    """For each batch, `{name: (input, output)}`: copies of the tensors at each block's edges.

    A name may be a module's path. Its input is a tuple if its region takes several.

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
    paths = {path for path, _ in named_modules(source_of(program))}
    entered = {path.rsplit(".", n)[0] for path in program.tape.calls for n in range(3)}
    idle = paths - entered
    order = {name: position for position, name in enumerate(program.matches)}
    running = [name for name in names if name in order or name not in idle]
    return sorted(running, key=lambda name: order.get(name, len(order)))
