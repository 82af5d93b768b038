"""Plans the changes that give a quantizer another grid."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..frontends.fx_graph import is_exported
from ..ir.graph_model import GraphModel
from ..ir.grid import Grid, is_same, on_device
from ..ir.interpreter import evaluate
from ..ir.node import Node, constants_of
from ..ir.program import Program
from ..ir.quantizer_call import QuantizerCall, Setting
from ..ir.quantizers import QuantizerMatch
from ..support.models import unwrap
from ..support.tolerances import is_close
from .invert import Edits, invert


class GridPlan(NamedTuple):
    tensors: Edits
    numbers: list[Setting]


def plan_grid(match: QuantizerMatch, grid: Grid, used: Node | None = None) -> GridPlan:
    """`grid` describes `used`, or else the quantizer's own tensor. Check the result."""
    plan, used = GridPlan({}, []), used or match.tensor
    old = match.quantizer.grid if used is match.tensor else site_of(match, used).grid(used)
    if old is None:
        raise ExtractionError(f"{match.name!r} has no grid to replace: {match.quantizer.note}.")
    if (old.axis, old.group_size, old.scale.shape) != (
        grid.axis,
        grid.group_size,
        grid.scale.shape,
    ):
        raise ExtractionError(
            f"{match.name!r} has scales of shape {tuple(old.scale.shape)} along axis {old.axis}, "
            "and that cannot change. Make the new grid with replace()."
        )
    if is_same(old, grid):
        return plan
    if (old.qmin, old.qmax) != (grid.qmin, grid.qmax) and not site_of(match, used).has_limits:
        raise cannot_store(match, "its format fixes its number of bits")
    grid = on_device(grid, old.scale.device)
    new = site_of(match, used).parameters_for(grid, used)
    for site in match.sites:
        if site.settings is None:
            raise cannot_store(match, "an observer that is on sets it; turn that off")
        for setting in site.settings(new):
            _add(plan, match, site, setting)
    return plan


def site_of(match: QuantizerMatch, used: Node | None) -> QuantizerCall:
    pairs = zip(match.sites, match.uses, strict=False)
    return next((site for site, (_, argument) in pairs if argument is used), match.sites[0])


def cannot_store(match: QuantizerMatch, reason: str) -> ExtractionError:
    return ExtractionError(f"The grid of {match.name!r} cannot be stored: {reason}.")


def _add(plan: GridPlan, match: QuantizerMatch, site: QuantizerCall, setting: Setting) -> None:
    argument, value = setting.argument, setting.value
    if not isinstance(argument, Node):
        if isinstance(value, Tensor) and (value != value.flatten()[0]).any():
            raise cannot_store(match, f"it has one {setting.key} for all its channels")
        number = value.flatten()[0].item() if isinstance(value, Tensor) else value
        if number != (argument or 0):
            kind = float if isinstance(argument, float) else int
            plan.numbers.append(setting._replace(value=kind(number)))
        return
    old = evaluate(argument)
    if not isinstance(old, Tensor):
        raise cannot_store(match, "the model's code computes it")
    # The model may keep one zero point for all the scales.
    value = value.flatten()[: old.numel()].reshape(old.shape).to(old.device)
    if torch.equal(value.to(old.dtype), old):
        return
    edits = invert(argument, value)
    weights = constants_of(site.source)[:1] if site.source and not site.source.depends else []
    reached = are_named(edits) and is_close(evaluate(argument, edits), value)
    if not reached or edits.keys() & weights:
        raise cannot_store(match, "the model computes it, and does not keep it in a tensor")
    plan.tensors.update(edits)


def are_named(edits: Edits) -> bool:
    """Whether the tensors are attributes of modules. Others have a node's name."""
    return bool(edits) and not any("/constant/" in constant.name for constant in edits)


def check_storable(program: Program, match: QuantizerMatch, grid: Grid) -> None:
    """Raise now what `write_back` would, after the work of choosing a grid like this one."""
    for setting in plan_grid(match, grid).numbers:
        if not has_place(program, setting):
            raise no_place(match, setting)


def no_place(match: QuantizerMatch, setting: Setting) -> ExtractionError:
    what = "scale or zero point" if setting.key in ("scale", "zero_point") else "number of bits"
    return cannot_store(match, f"its toolkit does not keep its {what} with the model")


def has_place(program: Program, setting: Setting) -> bool:
    """Whether a plain number is kept where it is saved with the model: see `ModelEditor.number`."""
    node, key, _ = setting
    if program.source is not None and isinstance(unwrap(program.source), GraphModel):
        return key != "levels"
    if key == "levels" or (node.kind == "dequantize_blocks" and key in ("qmin", "qmax")):
        return True
    return program.source is not None and is_exported(unwrap(program.source))
