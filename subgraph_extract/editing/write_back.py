"""Stores edited blocks in their source: the one call that changes a model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ..errors import ExtractionError
from ..extraction import program_of, source_of
from ..frontends.fx_graph import is_exported
from ..matching.program import Program
from ..modules.block import Block
from ..support.inputs import sample
from ..support.models import device_of, named_modules, unwrap
from .invert import Edits
from .plan import plan, sharers


def write_back(
    model: Any, blocks: Mapping[str, Block] | Iterable[Block], *, example_inputs: Any = None
) -> None:
    """Make the model's layers compute what these blocks do, or raise and change nothing.

    The model is run on noise of the shapes that it was traced with. Pass `example_inputs` if it
    needs real ones, to take a branch for instance.
    """
    named = _by_name(blocks)
    if not named:
        return
    target = model if isinstance(model, torch.export.ExportedProgram) else source_of(model)
    inputs = _stand_in_inputs(source_of(model), named) if example_inputs is None else example_inputs
    edits = _plan_all(program_of(target, inputs), named)
    with contextlib.ExitStack() as undo:
        _store(target, edits, undo)
        after = program_of(target, inputs)
        for name, block in named.items():
            if name not in after.matches or plan(after.matches[name], block):
                raise ExtractionError(
                    f"After writing, {name!r} did not compute what its block does, so nothing was "
                    "kept. If it shares a tensor with another layer, give both the same edit."
                )
        undo.pop_all()


def _by_name(blocks: Any) -> dict[str, Block]:
    if isinstance(blocks, Iterable) and not isinstance(blocks, Mapping):
        blocks = {block.layer.name if isinstance(block, Block) else "": block for block in blocks}
    if isinstance(blocks, Mapping) and all(isinstance(block, Block) for block in blocks.values()):
        return dict(blocks)
    raise ExtractionError(
        "blocks must be a dict of Blocks by layer name, as extract_layers returns, or a list of "
        "Blocks. A region cannot be written back: edit its layers' blocks."
    )


def _stand_in_inputs(model: nn.Module, blocks: dict[str, Block]) -> Any:
    specs = next((block.source_inputs for block in blocks.values() if block.source_inputs), None)
    if specs is None or is_exported(unwrap(model)):
        return None
    args, kwargs = sample(specs, device_of(model))
    return kwargs or args


def _plan_all(program: Program, blocks: dict[str, Block]) -> Edits:
    plans = {}
    for name, block in blocks.items():
        match = program.match(name)
        plans[match] = plan(match, block)
    agreeing = {
        node: edits for match, edits in plans.items() for node in (match.node, *match.chain)
    }
    for match, edits in plans.items():
        for constant, user in sharers(match, edits):
            other = agreeing.get(user, {}).get(constant)
            if other is None or not torch.equal(other, edits[constant]):
                raise ExtractionError(
                    f"{match.name!r} shares {constant.name!r} with {user.call or user.name!r}, "
                    "which would change too. Give both the same edit, or untie them."
                )
    return {constant: value for edits in plans.values() for constant, value in edits.items()}


def _store(model: Any, edits: Edits, undo: contextlib.ExitStack) -> None:
    """An exported model shares memory with the one it came from, so there tensors are replaced."""
    program = isinstance(model, torch.export.ExportedProgram)
    replace = program or is_exported(model)
    owners = {} if program else dict(named_modules(model))  # Inside a wrapper, the inner one.
    for constant, value in edits.items():
        if program:
            name, holders = constant.name, [model.state_dict, model.constants]
        else:
            parent, _, name = constant.name.rpartition(".")
            owner = owners[parent]
            holders = [owner._parameters, owner._buffers, vars(owner)]
        holder = next(holder for holder in holders if name in holder)
        old = holder[name]
        if replace:
            undo.callback(holder.__setitem__, name, old)
            is_parameter = isinstance(old, nn.Parameter)
            holder[name] = nn.Parameter(value, old.requires_grad) if is_parameter else value
        else:
            undo.callback(old.data.copy_, old.data.clone())
            old.data.copy_(value)
