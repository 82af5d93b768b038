"""What a trained region changes in its model."""

import torch
from torch import Tensor, nn

from ..errors import ExtractionError, suggest
from ..ir.interpreter import evaluate
from ..ir.layers import consumers
from ..ir.node import Call, Depends, Node, constants_of
from ..ir.program import Program
from .block import Block
from .grid_edits import are_named
from .invert import Edits
from .region import Region, cut_of, held_by


def blocks_in(region: Region) -> dict[str, Block]:
    """A folded region has its layers as blocks."""
    return {held.layer.name: held for _, held in held_by(region) if isinstance(held, Block)}


def plan_region(program: Program, path: str, region: Region) -> Edits:
    """Its tensors that differ from the model's, which have the same names."""
    if path not in program.tape.calls:
        known = suggest(path, program.tape.calls)
        raise ExtractionError(
            f"A region goes under its module's path, and {path!r} is none. {known}"
        )
    call, nodes = program.tape.calls[path], {node.name: node for node in program.tape.nodes}
    for node in cut_of(region).nodes:
        twin = nodes.get(node.name)
        if node.depends is Depends.DATA and node.shape and (twin is None or twin not in call):
            raise ExtractionError(f"The region is not that of {path!r}: it has {node.name!r}.")
    _check_sharing(program, call, edits := region_edits(nodes, region))
    return edits


def region_edits(nodes: dict[str, Node], region: Region) -> Edits:
    """`nodes` are the model's, by name."""
    edits: Edits = {}
    for node, held in held_by(region):
        twin = nodes.get(node.name)
        if isinstance(held, Block) or (twin is not None and twin.depends is Depends.SIZES):
            continue
        if isinstance(held, nn.Module):
            edits |= _module_edits(nodes, node, held)
        elif twin is None or twin.shape != tuple(held.shape):
            raise ExtractionError(f"The model has no {node.name!r} of shape {tuple(held.shape)}.")
        else:
            edits |= _edit(twin, held)
    return edits


def _module_edits(nodes: dict[str, Node], node: Node, module: nn.Module) -> Edits:
    """A symbolic graph that was read without inputs keeps some modules whole."""
    prefix = node.call.partition("@")[0]
    named = {f"{prefix}.{key}": tensor for key, tensor in module.state_dict().items()}
    return {n: x for key in named.keys() & nodes for n, x in _edit(nodes[key], named[key]).items()}


def _edit(constant: Node, tensor: Tensor) -> Edits:
    old = evaluate(constant)
    new = tensor.detach().to(old, copy=True)
    if torch.equal(new, old):
        return {}
    if not new.isfinite().all():
        raise ExtractionError(f"The region's {constant.name!r} holds NaN or infinity.")
    if constant.kind != "constant" or not are_named({constant: new}):
        raise ExtractionError(f"{constant.name!r} was edited, but the model does not store it.")
    return {constant: new}


def _check_sharing(program: Program, call: Call, edits: Edits) -> None:
    """A quantizer of activations is edited as one, and so is a module that is called again."""
    activations = (m for m in program.quantizers.values() if m.role == "activation")
    sites = [site.node for match in activations for site in match.sites]
    ranges = {c for node in sites for x in node.inputs if not x.depends for c in constants_of(x)}
    for constant in edits.keys() - ranges:
        for user in consumers(program.tape, constant):
            if not any(outer.path == call.path for outer in program.tape.enclosing(user)):
                raise ExtractionError(
                    f"{call.name!r} shares {constant.name!r} with {user.call or user.name!r}, "
                    "which would change too. Keep that tensor frozen, or untie them."
                )
