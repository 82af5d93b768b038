"""What is exported: a model, a region or a block, as a module that takes tensors in order."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..extract.block import Block
from ..extract.extraction import program_without_branches, source_of
from ..extract.region import Region, bound_inputs
from ..extract.whole import program_of_region, with_every_block
from ..ir.cut import Cut
from ..ir.selection import select
from ..support.data import inputs_for
from ..support.inputs import Inputs, Model, as_arguments
from ..support.models import clone, drop_engine, set_eval


@dataclass
class Subject:
    module: nn.Module
    """It runs, and is ours to run."""
    inputs: tuple[Any, ...]
    input_names: list[str]
    output_names: list[str]
    """The source's own, where it has them."""
    cut: Cut | None = None
    """For a model or a region."""
    is_one_layer: bool = False
    float8: list[str] = field(default_factory=list)
    """The quantizers that are in that type."""


def subject_of(
    model: Model, example_inputs: Inputs, batchnorm: str | None, as_model: bool = False
) -> Subject:
    """By default a whole model's batch norms are folded, and any others stay as they are.

    A module that holds blocks or regions keeps them, unless it is read `as_model`.
    """
    args, kwargs = as_arguments(example_inputs)
    module = source_of(model)
    if isinstance(module, Region):
        inputs = bound_inputs(module, args, kwargs)
        cut = with_every_block(*program_of_region(module, len(inputs)), batchnorm or "frozen")
        return Subject(Region(cut), inputs, cut.input_names, cut.output_names, cut)
    if not as_model and any(isinstance(part, Block | Region) for part in module.modules()):
        module = clone(module).apply(drop_engine)
        set_eval(list(module.modules()))
        return Subject(module, bound_inputs(module, args, kwargs), list(kwargs), [])
    inputs = tuple(inputs_for(module, example_inputs))
    program = program_without_branches(model, example_inputs)
    whole = select(program, [""], [""])
    cut = with_every_block(program, whole.cuts()[0], batchnorm or "folded")
    notes = {name: match.sites[0].note for name, match in program.quantizers.items()}
    float8 = [name for name, note in notes.items() if "float8" in note.lower()]
    facts: Any = cut, bool(whole.single_layer()), float8
    return Subject(Region(cut), inputs, cut.input_names, cut.output_names, *facts)
