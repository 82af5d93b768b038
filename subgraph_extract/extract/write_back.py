"""Stores edited blocks, regions and grids in their source: the one call that changes a model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..frontends.fx_graph import is_exported
from ..ir.grid import Grid, is_same
from ..ir.interpreter import evaluate
from ..ir.node import Node
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch
from ..ir.selection import layer_named
from ..support.inputs import Inputs, Model, sample
from ..support.memory import on_out_of_memory
from ..support.models import EXAMPLE, device_of, unwrap
from ..support.state import Undo, grad_mode, under, undoing
from ..support.tolerances import is_close
from . import holders
from .block import Block
from .extraction import program_of, shapes_last_seen, source_of
from .grid_edits import check_storable, no_place, plan_grid, site_of
from .invert import Edits, invert
from .layer_edits import plan, plan_together
from .model_editor import ModelEditor
from .region import Region, cut_of
from .region_edits import blocks_in, plan_region

Change = Block | Region | Grid | None


@on_out_of_memory("the example's batch size")
@under(grad_mode(False))
def write_back(
    model: Model, blocks: Mapping[str, Any] | Iterable[Block], *, example_inputs: Inputs = None
) -> None:
    """Make the model compute what these edits say, or raise and change nothing.

    A block goes under its layer's name, a region under its module's path, and a grid under its
    quantizer's name or label, where `None` switches that off. The model is run on noise of the
    shapes that it was traced with. Pass `example_inputs` if it needs real ones, to take a branch
    for instance.
    """
    edits = _by_name(blocks)
    if not edits:
        return
    target = model if isinstance(model, torch.export.ExportedProgram) else source_of(model)
    inputs = _stand_in_inputs(model, edits) if example_inputs is None else example_inputs

    write_edits(target, edits, inputs)


def write_edits(
    model: Model,
    edits: Mapping[str, Change],
    inputs: Inputs,
    known: Program | None = None,
    swaps_modules: bool = True,
) -> None:
    """`known` spares a reading: it is of another model, of which this one is an exact copy."""

    def work(undo: Undo) -> None:
        _Writer(model, inputs, edits, undo, known).write(swaps_modules)
        undo.clear()

    undoing(work)


class _Writer:
    """Grids go first, because they decide which values the weights can have."""

    def __init__(
        self,
        model: Model,
        inputs: Any,
        edits: Mapping[str, Change],
        undo: Undo,
        known: Program | None,
    ) -> None:
        self.model, self.inputs, self.editor = model, inputs, ModelEditor(model, undo)
        self.program = known or program_of(model, inputs)
        named = self.program.quantizer
        self.grids = {named(name).name: x for name, x in edits.items() if isinstance(x, Grid)}
        self.off = [named(name).name for name, x in edits.items() if x is None]
        self.regions = {name: x for name, x in edits.items() if isinstance(x, Region)}
        self.blocks = {self._layer_name(k, x): x for k, x in edits.items() if isinstance(x, Block)}
        for region in self.regions.values():
            self.blocks |= blocks_in(region)

    def write(self, swaps_modules: bool) -> None:
        self._replace_holders(swaps_modules)
        values = self._values_to_keep()
        regridded = self._store_grids()
        regions = [plan_region(self.program, *item) for item in self.regions.items()]
        self.editor.tensors(self._merged(regions))
        if regridded or any(regions):
            self._read_again()
        self._check_grids()
        values = {name: self._grid(name).snap(value.float()) for name, value in values.items()}
        requantized = [invert(self._tensor(name), value) for name, value in values.items()]
        if edits := self._merged([*requantized, *self._plan_blocks()]):
            self.editor.tensors(edits)
            self._read_again()
        self._check(values)

    def _replace_holders(self, swaps_modules: bool) -> None:
        """Of the quantizers that go, and of activations whose module cannot take other bits."""
        changes: dict[str, Grid | None] = dict.fromkeys(self.off)
        for name, grid in self.grids.items():
            match = self.program.quantizer(name)
            old = match.quantizer.grid if match.role == "activation" else None
            if old and old.bits != grid.bits:
                try:
                    check_storable(self.program, match, grid)
                except ExtractionError:
                    changes[name] = grid
        for name, new in changes.items():
            holders.replace(self.editor, self.program.quantizer(name), new, swaps_modules)
        if changes:
            self._read_again()
        if left := [name for name in self.off if name in self.program.quantizers]:
            raise ExtractionError(f"After writing, {left[0]!r} was still on, so nothing was kept.")

    def _read_again(self) -> None:
        self.editor.finish()
        del self.program  # Or two sets of dequantized weights would be alive at once.
        self.program = program_of(self.model, self.inputs)

    def _layer_name(self, name: str, block: Block) -> str:
        """A module or a node that is one layer is extracted as a block."""
        is_parent = not name or block.layer.name.startswith(f"{name}.")
        if is_parent and name not in self.program.matches:
            return block.layer.name
        match = layer_named(self.program, name)
        return match.name if match else name

    def _tensor(self, quantizer: str) -> Node:
        tensor = self.program.quantizer(quantizer).tensor
        assert tensor is not None
        return tensor

    def _grid(self, quantizer: str) -> Any:
        match = self.program.quantizer(quantizer)
        return match.sites[0].grid(match.tensor)

    def _values_to_keep(self) -> dict[str, Tensor]:
        """Where only integers are stored, a new grid needs new ones for the same values."""
        values = {}
        for name in self.grids:
            match = self.program.quantizer(name)
            if match.tensor is None or match.sites[0].source or self.blocks.keys() & match.layers:
                continue
            values[name] = evaluate(match.tensor)
        return values

    def _wanted_grids(self) -> list[tuple[QuantizerMatch, Grid, Node | None]]:
        """Each with its quantizer, and with the weight that it describes if it is a block's."""
        wanted: list[tuple[QuantizerMatch, Grid, Node | None]] = [
            (self.program.quantizer(name), grid, None) for name, grid in self.grids.items()
        ]
        for name, block in self.blocks.items():
            layer, grid = self.program.match(name), block.layer.grid
            if block.requantized and grid is not None:
                wanted.append((self.program.weight_quantizer(layer), grid, layer.weight))
        return wanted

    def _store_grids(self) -> bool:
        plans = [(x, plan_grid(x, grid, used)) for x, grid, used in self._wanted_grids()]
        self.editor.tensors(self._merged([found.tensors for _, found in plans]))
        for match, found in plans:
            for setting in found.numbers:
                if not self.editor.number(self.program.tape, setting):
                    raise no_place(match, setting)
        return any(found.tensors or found.numbers for _, found in plans)

    def _plan_blocks(self) -> list[Edits]:
        return plan_together({self.program.match(name): x for name, x in self.blocks.items()})

    def _merged(self, plans: list[Edits]) -> Edits:
        """Two layers may change different parts of one tensor."""
        merged: Edits = {}
        for edits in plans:
            for constant, value in edits.items():
                if (other := merged.get(constant)) is not None:
                    changed = value != constant.value
                    if (changed & (other != constant.value) & (other != value)).any():
                        raise ExtractionError(
                            f"One edit shares {constant.name!r} with another, and they differ. "
                            "Give both the same edit, or untie them."
                        )
                    value = torch.where(changed, value, other)
                merged[constant] = value
        return merged

    def _check_grids(self) -> None:
        """By their parameters alone: stored integers may still be those of the old grid."""
        for match, grid, used in self._wanted_grids():
            found = site_of(match, used).grid(used or match.tensor)
            if found is None or not is_same(found, grid):
                raise ExtractionError(
                    f"After writing, {match.name!r} did not have the new grid, so nothing was "
                    "kept. Its toolkit may fix its zero point, its bits or the sign of its scale, "
                    "or an observer may be on."
                )

    def _check(self, values: dict[str, Tensor]) -> None:
        wrong = [x for x, block in self.blocks.items() if plan(self.program.match(x), block)]
        wrong += [x for x, region in self.regions.items() if plan_region(self.program, x, region)]
        wrong += [
            x for x, value in values.items() if not is_close(evaluate(self._tensor(x)), value)
        ]
        if wrong:
            raise ExtractionError(
                f"After writing, {wrong[0]!r} did not compute what its edit does, so nothing was "
                "kept. If it shares a tensor with another layer, give both the same edit."
            )


def _by_name(edits: Any) -> dict[str, Change]:
    if isinstance(edits, Iterable) and not isinstance(edits, Mapping):
        listed = list(edits)
        if all(isinstance(block, Block) for block in listed):
            return {block.layer.name: block for block in listed}
    if isinstance(edits, Mapping) and all(isinstance(edit, Change) for edit in edits.values()):
        return dict(edits)
    raise ExtractionError(
        "Pass a list of Blocks, or a dict: of Blocks by layer name, of regions by module path, "
        "and of Grids or None by quantizer name."
    )


def _stand_in_inputs(model: Model, edits: dict[str, Change]) -> Any:
    """Blocks, regions and grids remember the shapes of the inputs that they were found with."""
    source = source_of(model)
    found = (cut_of(x) if isinstance(x, Region) else x for x in edits.values())
    known = [x.source_inputs for x in found if x is not None]
    specs = next(filter(None, [*known, vars(source).get(EXAMPLE), shapes_last_seen(source)]), None)
    if specs is None or is_exported(unwrap(source)):
        return None
    args, kwargs = sample(specs, device_of(source))
    return kwargs or args
