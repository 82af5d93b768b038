"""Applies one edit of a placement to a tape."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..ir import chain, fake_quant, ops
from ..ir.find_quantizer import unrounded
from ..ir.grid import Grid, fits
from ..ir.interpreter import evaluate
from ..ir.node import Node, Tape, aliased_storages, constants_of
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch
from ..ir.rewriter import Rewriter
from .block import Block
from .placement import Edit, Entry

_STORED = re.compile(r"_quantizers\..*\.value|_rescaled\..*\.(weight|bias)")


def edited(program: Program, edit: Edit) -> Program:
    """It shares its unchanged constants with the old one. Names that the tape lacks are of another
    way through the model, and are passed over.
    """
    return Program.of(_Placer(program, edit).run(), program.source)


def with_source_paths(program: Program) -> Tape:
    """New weights and biases go under their layers' paths, where a training loop looks for them."""
    taken = {node.name for node in program.tape.nodes}
    for name, match in program.matches.items():
        for key, used in {"weight": match.weight, "bias": match.bias}.items():
            if used and "@" not in name and taken.isdisjoint({name, path := f"{name}.{key}"}):
                for node in [x for x in constants_of(used) if _STORED.fullmatch(x.name)][:1]:
                    node.name = path
    return program.tape


def copy_name(tape: Tape, site: Node, source: Node) -> str | None:
    """Of the copy that a quantizer leaves behind, if a later write must not reach its input."""
    is_private = len(tape.readers(source)) == 1 and source.op and source.base == source.index
    is_needed = site.base in tape.overwritten and not (is_private and source not in tape.outputs)
    return f"{site.name}/clone/0" if is_needed else None


def quantizer_tensors(grid: Grid) -> dict[str, Tensor]:
    """What `placed_quantize` takes. They share no memory with the grid."""
    limits = grid.zero_point.new_tensor([grid.qmin, grid.qmax], dtype=torch.int64)
    scale, zero = grid.scale.detach().float().clone(), grid.zero_point.int().clone()
    return {"scale": scale, "zero_point": zero, "limits": limits}


class _Placer:
    def __init__(self, program: Program, edit: Edit) -> None:
        self.program, self.tape, self.edit, self.new = program, program.tape, edit, Rewriter()
        self.nodes = {node.name: node for node in self.tape.nodes}
        self.aliased = aliased_storages(self.tape)
        self.sites: dict[Node, tuple[Node, Entry | None]] = {}
        """Each old quantizer that goes: what it quantized, and what takes its place."""
        self.after: dict[Node, Entry] = {}
        self.before: dict[Node, dict[Node, Entry]] = defaultdict(dict)
        """By reader, and then by what that reads."""
        self.constants = dict(edit.constants)
        self._made: dict[Any, Any] = {}
        for entry in edit.quantizers:
            self._plan(entry, program.quantizers.get(entry.name))
        for name in edit.layers.keys() & program.matches.keys():
            self._plan_layer(name, edit.layers[name])

    def run(self) -> Tape:
        new = self.new
        for node in self.tape.nodes:
            if node in self.sites:
                new[node] = self._in_place_of(node, *self.sites[node])
            elif node.name in self.edit.decomposed:
                x, op = new[node.args[0]], ops.GATES[node.kind]
                gate = new.add_call(node, node, f"{node.name}/{op.__name__}/0", op, x)
                new[node] = new.add_call(node, node, node.name, torch.mul, x, gate)
            elif node.name in self.edit.folded:
                new[node] = new.mapped(chain.activation_of(node))
            elif not node.depends and node.op is not None and ops.is_foreign(node):
                new.freeze(node, evaluate(node))  # The result has to run without the toolkit.
            else:
                self._copy(node)
            if node in self.after:
                new[node] = self._quantized(node, new[node], self.after[node])
        return new.tape(self.tape)

    def _plan(self, entry: Entry, old: QuantizerMatch | None) -> None:
        if entry.is_trainable is None:
            entry = entry._replace(is_trainable=old is not None and old.is_trainable)
        if old is not None and old.role != "activation":
            for user, used in old.uses:
                value = unrounded(used) if entry.value is None else entry.value
                self.before[user][used] = entry._replace(value=value)
            return
        for site in old.sites if old else ():
            assert site.source is not None
            self.sites[site.node] = site.source, None if entry.edges else entry
        for source, reader in entry.edges:
            if (node := self.nodes.get(source)) is None:
                continue
            if reader in self.nodes:
                self.before[self.nodes[reader]][node] = entry
            elif reader is None and node.base in self.aliased:
                raise ExtractionError(
                    f"{source!r} is written to through another view, so a quantizer cannot take "
                    "its place. Put it on what is computed from that."
                )
            elif reader is None:
                self.after[node] = entry

    def _plan_layer(self, name: str, block: Block) -> None:
        layer = self.program.matches[name]
        if block.bias is not None:
            self.constants[layer.node.name, "bias"] = block.bias.data
        if block.layer.grid is not None:
            old = self.program.weight_quantizer(layer)
            is_part = old.tensor is not old.uses[0][1]
            own = f"{name}.weight" if is_part else old.name
            entry = Entry(own, block.layer.grid, (), block.weight.data, old.is_trainable)
            self.before[layer.node][layer.weight] = entry

    def _copy(self, node: Node) -> None:
        swaps = {x: self._entering(node, x, e) for x, e in self.before.get(node, {}).items()}
        if node.name in self.edit.gains:
            swaps[node.args[0]] = self._amplified(node, self.edit.gains[node.name])
        kwargs = self.new.mapped(node.kwargs, swaps)
        for key in [key for key in kwargs if (node.name, key) in self.constants]:
            path = f"_rescaled.{node.name.replace('.', ':')}.{key}"
            kwargs[key] = self.new.add_constant(node, path, self.constants[node.name, key], True)
        self.new.copy(node, swaps, kwargs=kwargs)

    def _amplified(self, reader: Node, gains: Tensor) -> Node:
        """Readers with the same gains share the product."""
        if (key := (gains, x := self.new[reader.args[0]])) not in self._made:
            path = f"_rescaled.{reader.name.replace('.', ':')}.input"
            held = self.new.add_constant(reader, path, gains.to(x.device, x.dtype))
            self._made[key] = self.new.add_call(
                reader, x, f"{reader.name}/mul/0", torch.mul, x, held
            )
        return self._made[key]

    def _in_place_of(self, site: Node, source: Node, entry: Entry | None) -> Node:
        x = self.new[source]
        if entry is not None and entry.grid is not None:
            return self._quantized(site, x, entry)
        name = copy_name(self.tape, site, source)
        return self.new.add_call(site, x, name, torch.clone, x) if name else x

    def _entering(self, reader: Node, old: Node, entry: Entry) -> Node:
        """Readers share one quantizer of a tensor."""
        if (key := (entry.name, old)) not in self._made:
            x = self.new[old] if entry.value is None else self._stored(reader, entry, old)
            self._made[key] = self._quantized(reader, x, entry)
        return self._made[key]

    def _stored(self, reader: Node, entry: Entry, used: Node) -> Node:
        """A weight's own tensor. All the calls of one layer share it."""
        assert entry.value is not None
        # With the strides that a checkpoint gives it, as those choose among torch's kernels.
        value = entry.value.detach().to(used.device, used.dtype).flatten().view(entry.value.shape)
        stored = self._made.setdefault((entry.name, "value"), [])
        if not any(torch.equal(node.value, value) for node in stored):
            stored.append(self.new.add_constant(reader, _path(entry, "value"), value, True))
        return next(node for node in stored if torch.equal(node.value, value))

    def _quantized(self, at: Node, x: Node, entry: Entry) -> Node:
        if entry.is_dynamic:
            return self.new.add_call(
                at, x, entry.name, fake_quant.token_quantize, x, name=entry.name
            )
        if (grid := entry.grid) is None:
            return x
        if not fits(grid, x.shape or ()):
            raise ExtractionError(
                f"The grid of {entry.name!r} does not fit a tensor of shape {x.shape}."
            )
        name = (
            entry.name if x.depends and entry.name not in self._made else f"{entry.name}/placed/0"
        )
        if entry.name not in self._made:
            self._made[entry.name] = {
                key: self._held(at, entry, key, t.to(x.device), 2**grid.bits)
                for key, t in quantizer_tensors(grid).items()
            }
        given = {"axis": grid.axis, "group_size": grid.group_size, "name": entry.name}
        given |= self._made[entry.name]
        return self.new.add_call(at, x, name, fake_quant.placed_quantize, x, **given)

    def _held(self, at: Node, entry: Entry, key: str, value: Tensor, levels: int) -> Node:
        """What trains is the range. A scale is so small that one step of Adam would ruin it."""
        if key != "scale" or not entry.is_trainable:
            return self.new.add_constant(at, _path(entry, key), value)
        span = self.new.add_constant(at, _path(entry, "range"), value * levels, parameter=True)
        return self.new.add_call(at, span, f"{entry.name}/scale/0", torch.div, span, levels)


def _path(entry: Entry, key: str) -> str:
    return f"_quantizers.{entry.name.replace('.', ':')}.{key}"
