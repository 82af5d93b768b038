"""Puts a model's activation quantizers where a runtime fuses them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from ..analysis.positions import MaskFunction
from ..analysis.samples import Samples
from ..deploy import runtimes
from ..deploy.processors import check_processor
from ..deploy.runtime import Runtime
from ..errors import ExtractionError
from ..extract.extraction import program_without_branches, source_of
from ..extract.place import as_model
from ..extract.placement import Edge, Entry, Placement, aliased_storages, apply, copy_name
from ..ir import ops
from ..ir.fusion import Group, role_of, wanted_groups
from ..ir.grid import Grid, is_signed_symmetric
from ..ir.labels import label_of
from ..ir.layers import Match
from ..ir.node import Depends, Node
from ..ir.program import Program
from ..report import Report, Row
from ..support.data import Transform, batches, inputs_for
from ..support.inputs import Data, Inputs, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from .calibrate import loading, with_progress
from .channel_scales import ChannelScales
from .extremes import Extremes
from .judge import judge
from .narrowing import narrowed_weights
from .speed import speed_of
from .weights import adapted_weights


@on_out_of_memory("the size of each batch")
@measuring
def retarget(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    runtime: str,
    processor: str = "any",
    transform: Transform = None,
    mask: MaskFunction = None,
    progress: bool = True,
    timed: bool = True,
) -> nn.Module:
    """A model whose quantizers are where the runtime fuses them, with a `retarget_report`.

    It keeps the weights' integers where the runtime can take them on that `processor`. New ranges
    come from `data`, of which some is held out to measure the accuracy. With `timed`, its file is
    also timed beside the float one.
    """
    check_processor(processor)
    target, reference = runtimes.named(runtime), source_of(float_model)
    with loading(float_model, quantized_model, mask, 2**31) as samples:
        samples.load(batches(reference, data, transform), None, augment=False)
        example = samples.inputs(samples.batches[0])
        source = program_without_branches(source_of(quantized_model), example)
        saturates = target.saturates(processor)
        plan = _Plan(
            source, target, saturates, narrowed_weights(source, samples) if saturates else ()
        )
        result = plan.model(samples, example, progress)
        before, after, _ = judge(samples, result)
    summary = {"runtime": runtime, "processor": processor}
    summary |= {**before.summary("_before"), **after.summary("_after")}
    summary |= samples.measured_on()
    if timed:
        summary |= speed_of(
            result, reference, source_of(quantized_model), example, target, processor
        )
    vars(result)["retarget_report"] = Report(plan.rows, plan.source.skipped, **summary)
    return result


class _Old(NamedTuple):
    """One of the source's activation quantizers."""

    name: str
    label: str
    grid: Grid | None
    edges: list[Edge]
    """On the tape without quantizers."""
    note: str = ""


class _Plan:
    """First all activation quantizers go, and the weights are adapted. Then the new ones come."""

    def __init__(
        self, source: Program, runtime: Runtime, saturates: bool, narrowed: Collection[str]
    ) -> None:
        self.source, self.runtime, self.fusion = source, runtime, runtime.fusion
        self.saturates = saturates
        self.rows: list[Row] = []
        weights = {}
        for entry, reason in adapted_weights(source, runtime, narrowed):
            weights[entry.name] = entry
            if reason:
                self._note(entry.name, source.quantizers[entry.name].label, "requantized", reason)
        scales = ChannelScales(source, weights)
        self.old = self._old_quantizers(scales)
        entries = [*weights.values(), *(Entry(old.name, None) for old in self.old)]
        self.bare = Program.of(
            apply(source, Placement(entries, scales.tensors, self._silus())), None
        )
        self.nodes = {node.name: node for node in self.bare.tape.nodes}
        self.layers = [x for x in self.bare.matches.values() if self._takes_integers(x)]
        if not self.layers:
            raise ExtractionError(
                f"No layer has a weight that {runtime.name} multiplies in integers: those have at "
                "most 8 bits, and no groups. Pass the float model first, then the quantized one."
            )

    def model(self, samples: Samples, example: Inputs, progress: bool) -> nn.Module:
        kept = self._kept_in_place()
        covered = {edge for entry in kept for edge in entry.edges}
        groups = [
            x for x in wanted_groups(self.bare, self.fusion, self.layers) if self._trim(x, covered)
        ]
        last = [node for group in groups if group.is_last for node in group.sources]
        extremes = Extremes(self.bare, [node for x in groups for node in x.sources], last)
        for batch in with_progress(
            samples.chosen(held_out=False), "Fitting ranges", progress, "batch"
        ):
            extremes.add(inputs_for(source_of(self.source), samples.inputs(batch)), batch.mask)
        entries = list(kept)
        for group in groups:
            if extremes.mixed.isdisjoint(group.sources):
                entries.append(self._entry(group, extremes, {entry.name for entry in entries}))
            else:
                label = label_of(self.bare.tape, group.sources[0])
                self._note(group.sources[0].name, label, "left float", "its parts differ in scale")
        names = {entry.name for entry in entries}
        for old in (old for old in self.old if old.name not in names):
            self._note(old.name, old.label, "removed", f"{self.runtime.name} fuses nothing with it")
        return as_model(apply(self.bare, Placement(entries)), self.source, example)

    def _old_quantizers(self, scales: ChannelScales) -> list[_Old]:
        tape, found = self.source.tape, list[_Old]()
        matches = [x for x in self.source.quantizers.values() if x.role == "activation"]
        sources: Any = {site.node: site.source for match in matches for site in match.sites}
        for match in matches:
            edges, grid, note = [], match.quantizer.grid, ""
            for site in match.sites:
                node: Any = site.node
                while node in sources and not (copy := copy_name(tape, node, sources[node])):
                    node = sources[node]
                name = copy if node in sources else node.name
                edges += [Edge(name or "", reader.name) for reader in tape.readers(site.node)]
            if grid and grid.axis is not None and not self._takes_channel_scales(edges):
                grid = scales.move(match)
                note = (
                    "its scales moved into the weights"
                    if grid
                    else "it had a scale for each channel"
                )
            found.append(_Old(match.name, match.label, grid, edges, note))
        return found

    def _takes_channel_scales(self, edges: list[Edge]) -> bool:
        layers = {match.node.name: match for match in self.source.matches.values()}
        readers = [layers[edge.reader] for edge in edges if edge.reader in layers]
        return self.fusion.channel_scales and all(x.op.weight_shape[1] == 1 for x in readers)

    def _silus(self) -> set[str]:
        aliased = aliased_storages(self.source.tape)
        silus = (
            x for x in self.source.tape.nodes if x.kind == "silu" and x.depends is Depends.DATA
        )
        return {
            x.name for x in silus if "sigmoid" in self.fusion.operators and x.base not in aliased
        }

    def _takes_integers(self, layer: Match) -> bool:
        grid = layer.layer.grid
        is_bytes = grid is not None and grid.bits <= 8 and grid.group_size is None
        return is_bytes and layer.node.kind in self.fusion.layers

    def _suits(self, grid: Grid | None) -> bool:
        if grid is None or grid.bits > 8:
            return False
        is_centred = is_signed_symmetric(grid) or (grid.qmax < 128 and not grid.zero_point.any())
        return is_centred or not self.fusion.symmetric

    def _kept_in_place(self) -> list[Entry]:
        """For a runtime that takes quantizers almost anywhere: those that feed integer work."""
        entries = []
        for old in self.old if self.fusion.keeps else ():
            edges = [x for x in old.edges if x.source in self.nodes and x.reader in self.nodes]
            readers = [self.nodes[edge.reader or ""] for edge in edges]
            if self._suits(old.grid) and any(map(self._is_fed_integers, readers)):
                entries.append(Entry(old.name, old.grid, tuple(edges)))
                if old.note:
                    self._note(old.name, old.label, "one scale", old.note)
        return entries

    def _is_fed_integers(self, node: Node) -> bool:
        role = role_of(node)
        if role == "move" or ops.clip_bounds(node):
            return any(map(self._is_fed_integers, self.bare.tape.readers(node)))
        if role in ("matmul", "bmm", "scaled_dot_product_attention") and self.saturates:
            return False
        return role in self.fusion.layers | self.fusion.keeps

    def _trim(self, group: Group, covered: set[Edge]) -> bool:
        """Leaves out what a kept quantizer serves. Returns whether anything is left."""

        def is_served(source: Node, reader: Node | None) -> bool:
            if reader is not None and Edge(source.name, reader.name) in covered:
                return True
            moves = role_of(source) == "move" or bool(ops.clip_bounds(source))
            return moves and all(
                is_served(x, source) for x in source.inputs if x.depends is Depends.DATA
            )

        group.edges = [edge for edge in group.edges if not (covered and is_served(*edge))]
        return bool(group.edges)

    def _entry(self, group: Group, extremes: Extremes, taken: set[str]) -> Entry:
        """It keeps the name of an old quantizer of the same tensor, and if it can, the grid."""
        edges = tuple(
            Edge(source.name, reader.name if reader else None) for source, reader in group.edges
        )
        made = [
            x
            for x in group.sources
            if not (role_of(x) == "move" and x.args and self._is_within(x, group))
        ]
        names = {x.name for source in group.sources for x in self._with_copies(source)}
        same = [old for old in self.old if any(x.source in names for x in old.edges)]
        old = next((old for old in same if old.name not in taken), None)
        if old is not None and len(made) == 1 and self._suits(old.grid) and old.grid.axis is None:  # type: ignore[union-attr]
            if old.note:
                self._note(old.name, old.label, "one scale", old.note)
            return Entry(old.name, old.grid, edges)
        name = old.name if old else f"{group.sources[0].name}/placed/0"
        reason = f"{len(made)} tensors that are joined share its grid" if made[1:] else group.reason
        if old is not None and not made[1:]:
            reason = old.note or f"{self.runtime.name} does not take its kind of grid"
        label = label_of(self.bare.tape, group.sources[0])
        self._note(name, label, "refitted" if old else "added", reason)
        return Entry(name, extremes.grid(made, self.fusion.symmetric), edges)

    def _is_within(self, move: Node, group: Group) -> bool:
        """Whether it only has values that the group's grid is on already."""
        sources = [x for x in move.inputs if x.depends is Depends.DATA]
        return all(
            x in group.sources or (role_of(x) == "move" and self._is_within(x, group))
            for x in sources
        )

    def _with_copies(self, node: Node) -> list[Node]:
        """It, and the tensors before it whose values it only moves."""
        found = [node]
        while role_of(found[-1]) == "move" and isinstance(found[-1].args[0], Node):
            found.append(found[-1].args[0])
        return found

    def _note(self, name: str, label: str, change: str, reason: str) -> None:
        self.rows.append({"name": name, "label": label, "change": change, "reason": reason})
