"""A placement, and the one function that applies it to a tape."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..ir import fake_quant
from ..ir.find_quantizer import unrounded
from ..ir.grid import Grid, fits
from ..ir.node import Node, Tape
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch
from .editor import TapeEditor


class Edge(NamedTuple):
    """A tensor, by its node's name, on its way to one reader or to all."""

    source: str
    reader: str | None = None


class Entry(NamedTuple):
    """One quantizer. If the model has one of that name, this takes its place."""

    name: str
    grid: Grid | None
    """`None` switches it off."""
    edges: tuple[Edge, ...] = ()
    """By default, where it is now."""
    value: Tensor | None = None
    """For a weight, other values to quantize than those that it has."""


@dataclass
class Placement:
    entries: list[Entry] = field(default_factory=list)
    tensors: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    """Other constants for some calls, by the node's name and the keyword."""
    opened: set[str] = field(default_factory=set)
    """The SiLUs to write out as a sigmoid and a product, so that a quantizer fits between."""


def apply(program: Program, placement: Placement) -> Tape:
    """A new tape, which shares its unchanged constants with the old one."""
    return _Placer(program, placement).run()


def aliased_storages(tape: Tape) -> set[int]:
    """The memory that is written through one tensor, and then read through another."""
    return {node.base for node in tape.nodes if node.kind == "after"}


def copy_name(tape: Tape, site: Node, source: Node) -> str | None:
    """Of the copy that a quantizer leaves behind, if a later write must not reach its input."""
    is_private = len(tape.readers(source)) == 1 and source.op and source.base == source.index
    is_written = any(site.base in node.writes for node in tape.nodes[site.index :])
    return (
        f"{site.name}/clone/0"
        if is_written and not (is_private and source not in tape.outputs)
        else None
    )


class _Placer:
    def __init__(self, program: Program, placement: Placement) -> None:
        self.tape, self.placement, self.editor = program.tape, placement, TapeEditor(program.tape)
        self.nodes = {node.name: node for node in self.tape.nodes}
        self.aliased = aliased_storages(self.tape)
        self.sites: dict[Node, tuple[Node, Entry | None]] = {}
        """Each old quantizer that goes: what it quantized, and what takes its place."""
        self.after: dict[Node, Entry] = {}
        self.before: dict[Node, dict[Node, Entry]] = defaultdict(dict)
        """By reader, and then by what that reads."""
        self.values: dict[Node, Tensor] = {}
        self._made: dict[Any, Any] = {}
        for entry in placement.entries:
            self._plan(entry, program.quantizers.get(entry.name))

    def run(self) -> Tape:
        editor = self.editor
        for node in self.tape.nodes:
            if node in self.sites:
                source, entry = self.sites[node]
                editor.new[node] = self._quantized(node, editor.new[source], entry)
            elif node.name in self.placement.opened:
                self._open(node)
            else:
                swaps = {
                    x: self._entering(node, x, e) for x, e in self.before.get(node, {}).items()
                }
                editor.copy(node, swaps, **self._other_tensors(node))
            if node in self.after:
                editor.new[node] = self._quantized(node, editor.new[node], self.after[node])
        return editor.finish()

    def _plan(self, entry: Entry, old: QuantizerMatch | None) -> None:
        if old is not None and old.role != "activation":
            for user, used in old.uses:
                self.before[user][used] = entry
                self.values[used] = unrounded(used) if entry.value is None else entry.value
            return
        for site in old.sites if old else ():
            assert site.source is not None
            self.sites[site.node] = site.source, None if entry.edges else entry
        for source, reader in entry.edges:
            node = self.nodes[source]
            if reader is not None:
                self.before[self.nodes[reader]][node] = entry
            elif node.base in self.aliased:
                raise ExtractionError(
                    f"{source!r} is written to through another view, so a quantizer cannot take "
                    "its place. Put it on what is computed from that."
                )
            else:
                self.after[node] = entry

    def _entering(self, reader: Node, old: Node, entry: Entry) -> Node:
        """Readers share one quantizer of a tensor, unless one of them overwrites it."""
        key = entry.name, old, old.base in reader.writes and reader
        if key not in self._made:
            source = self.editor.new[old]
            if old in self.values:
                source = self._stored(reader, entry, old)
            self._made[key] = self._quantized(reader, source, entry, like=old)
        return self._made[key]

    def _stored(self, reader: Node, entry: Entry, used: Node) -> Node:
        """A weight's own tensor. All the calls of one layer share it."""
        value = self.values[used].detach().to(used.device, used.dtype).contiguous()
        stored = self._made.setdefault((entry.name, "value"), [])
        if not any(torch.equal(node.value, value) for node in stored):
            stored.append(self.editor.constant(reader, self._path(entry, "value"), value, True))
        return next(node for node in stored if torch.equal(node.value, value))

    def _quantized(self, at: Node, x: Node, entry: Entry | None, like: Node | None = None) -> Node:
        editor, grid = self.editor, entry and entry.grid
        if entry is None or grid is None:
            if like is None and (name := copy_name(self.tape, at, self.sites[at][0])):
                return editor.call(at, x, name, torch.clone, x)
            return x
        if not fits(grid, x.shape or ()):
            raise ExtractionError(
                f"The grid of {entry.name!r} does not fit a tensor of shape {x.shape}."
            )
        is_first = entry.name not in self._made
        if is_first:
            parts = {
                "scale": grid.scale.float(),
                "zero_point": grid.zero_point.int(),
                "limits": torch.tensor([grid.qmin, grid.qmax]),
            }
            self._made[entry.name] = {
                key: editor.constant(at, self._path(entry, key), value.to(x.device, copy=True))
                for key, value in parts.items()
            }
        name = entry.name if is_first and x.depends else editor.free(f"{entry.name}/placed/0")
        given = {"axis": grid.axis, "group_size": grid.group_size, "name": entry.name}
        return editor.call(
            at, x, name, fake_quant.placed_quantize, x, **self._made[entry.name], **given
        )

    def _path(self, entry: Entry, key: str) -> str:
        return f"_quantizers.{entry.name.replace('.', ':')}.{key}"

    def _other_tensors(self, node: Node) -> dict[str, Node]:
        given = {key: self.placement.tensors.get((node.name, key)) for key in node.kwargs}
        return {
            key: self.editor.constant(
                node, f"_rescaled.{node.name.replace('.', ':')}.{key}", x, True
            )
            for key, x in given.items()
            if x is not None
        }

    def _open(self, silu: Node) -> None:
        editor, x = self.editor, self.editor.new[silu.args[0]]
        gate = editor.call(silu, silu, editor.free(f"{silu.name}/sigmoid/0"), torch.sigmoid, x)
        editor.new[silu] = editor.call(silu, silu, silu.name, torch.mul, x, gate)
