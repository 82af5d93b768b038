"""Finds the quantizer that a value comes from."""

import dataclasses

import torch
from torch import Tensor

from . import ops, quantizer_kinds
from .grid import Grid, storage_type, with_integers
from .interpreter import evaluate
from .node import Depends, Node, ancestors
from .quantizer_call import QuantizerCall, is_movement, rearranged
from .toolkits import known_site
from .written_out import arithmetic_site

# Operations whose results stay on the per-tensor grid of their input.
_KEEP_GRID = ops.RESHAPES | {"relu", "max_pool1d", "max_pool2d", "max_pool3d", "getitem"}


def site_at(node: Node) -> QuantizerCall | None:
    """The quantizer whose result this node is."""
    return known_site(node) or arithmetic_site(node)


def constant_site(used: Node) -> QuantizerCall | None:
    """The quantizer of a weight or a bias. If more is done to its result, it has no parameters."""
    node = used
    while _keeps_values(node):
        node = node.args[0]
    if site := site_at(node):
        return site
    for earlier in reversed(ancestors([node], lambda source: source.depends is Depends.DATA)):
        if earlier.kind in ops.CASTS and (float8 := known_site(earlier)):
            return QuantizerCall(node, None, None, float8.note, identity=float8.identity)
        if quantizer_kinds.rounds(earlier):
            note = "its values are rounded, but do not end up as integers times a scale"
            return QuantizerCall(node, None, None, note, identity=earlier)
    return None


def constant_grid(used: Node, site: QuantizerCall | None = None) -> Grid | None:
    """The grid of a weight or a bias, checked by requantizing its value."""
    site = site or constant_site(used)
    grid = site.grid(used) if site else None
    if site is None or grid is None:
        return None
    value = evaluate(used)
    if not value.is_floating_point():
        return None
    if value.dtype.itemsize < 4 and site.integers is not None:  # The value may not tell them.
        integers = evaluate(site.integers).reshape(site.node.shape).to(storage_type(grid))
        grid = dataclasses.replace(grid, stored=rearranged(integers, site.node, used))
    return with_integers(grid, value)


def unrounded(used: Node) -> Tensor:
    """A weight or a bias before its quantizer, if the model keeps that, or else as it is."""
    if (site := constant_site(used)) is None or site.source is None:
        return evaluate(used)
    return evaluate(used, {site.node: evaluate(site.source).reshape(site.node.shape)})


def activation_grid(node: Node) -> Grid | None:
    """The grid that an activation was put on, by its producer or a little before it."""
    direct = True
    while node.kind in _KEEP_GRID or ops.is_identity(node):
        direct &= ops.is_identity(node)
        node = node.args[0]
    site = site_at(node)
    grid = site and site.grid()
    return grid if grid and (direct or grid.axis is None) else None


def _keeps_values(node: Node) -> bool:
    if node.op is None or (node.kind in ops.CASTS and known_site(node)):
        return False
    if node.kind in ("add", "sub") and len(node.args) == 2:  # NNCF's FX back end subtracts zeros.
        return isinstance(node.args[0], Node) and not torch.as_tensor(evaluate(node.args[1])).any()
    return node.kind in ops.CASTS or is_movement(node) or ops.is_identity(node)
