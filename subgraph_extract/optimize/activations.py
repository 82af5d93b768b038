"""Puts a quantizer on each activation that a runtime wants as integers, and fits its range."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..analysis.parts import parts_by_peaks
from ..analysis.workspace import Workspace
from ..errors import ExtractionError
from ..extract.placement import Edge, Edit, Entry, Placement
from ..extract.placing import copy_name
from ..ir import ops
from ..ir.fusion import Fusion, Group, QuantizerSpec, data_inputs, role_of, wanted_groups
from ..ir.grid import Grid, range_of
from ..ir.names import label_of
from ..ir.node import Depends, Node, aliased_storages
from ..ir.quantizers import QuantizerMatch
from ..report import Row
from ..support import ranks
from .channel_scales import ChannelScales
from .dynamic import can_be_dynamic, made_dynamic, worth_dynamic
from .histogram import Histogram
from .ranges import UNLIMITED, RangeFitter
from .weights import adapted_weights


class _Old(NamedTuple):
    """One of the source's activation quantizers."""

    match: QuantizerMatch
    grid: Grid | None
    edges: list[Edge]
    """On the tape without quantizers."""
    note: str = ""


class ActivationPlan:
    def __init__(
        self,
        workspace: Workspace,
        placement: Placement,
        runtime: str,
        fusion: Fusion,
        from_float: bool = False,
    ) -> None:
        """With `from_float`, the weights are yet to be calibrated, and every range is trainable."""
        self.workspace, self.runtime, self.fusion = workspace, runtime, fusion
        self.from_float = from_float
        self.source, self.rows, weights = workspace.program(placement), dict[str, Row](), {}
        self.histograms: dict[str, Histogram] = {}
        if not any(map(fusion.takes, self.source.matches.values())):
            raise ExtractionError(
                f"No layer has a weight that {runtime} multiplies in integers: those have at "
                "most 8 bits, and no groups. Export a model with weights in groups as it is. "
                "Otherwise pass the float model first, then the quantized one."
            )
        for entry, reason in adapted_weights(workspace, placement, fusion):
            weights[entry.name] = entry
            if reason:
                self._note(
                    entry.name, self.source.quantizers[entry.name].label, "requantized", reason
                )
        scales = ChannelScales(self.source, weights)
        self.old = self._old_quantizers(scales)
        self.is_trainable = from_float or any(old.match.is_trainable for old in self.old)
        self.old_of: dict[str, list[_Old]] = defaultdict(list)
        """By the tensor that they quantize."""
        for old in self.old:
            for source in {edge.source for edge in old.edges}:
                self.old_of[source].append(old)
        entries = [*weights.values(), *(Entry(old.match.name, None) for old in self.old)]
        pairs = workspace.pair(placement, workspace.routes[0]).pairs
        moved = {name: pairs[name].rescaling.then(x) for name, x in scales.rescalings.items()}
        self.bare = placement.then(
            Edit(entries, {}, scales.tensors, self._decomposed()),
            rescalings={**placement.history.rescalings, **moved},
            runtime=runtime,
            processor=fusion.processor,
        )
        self.program = workspace.program(self.bare)

    def run(self, progress: bool) -> Placement:
        entries = {entry.name: entry for entry in self._kept_in_place()}
        covered = {edge for entry in entries.values() for edge in entry.edges}
        groups = [x for x in wanted_groups(self.program, self.fusion) if _trim(x, covered)]
        group_of = {}
        for group in groups:
            entry = self._entry(group, entries)
            entries[entry.name], group_of[entry.name] = entry, group
        last = {name for name, group in group_of.items() if group.is_last}
        grids, mixed = self._fitted(Edit(list(entries.values())), last, progress)
        for name in mixed:
            del entries[name]
            self.rows[name] |= {"change": "left float", "reason": "its parts differ in scale"}
        for match in (old.match for old in self.old if old.match.name not in entries):
            if match.name not in mixed:
                why = f"{self.runtime} fuses nothing with it"
                self._note(match.name, match.label, "removed", why)
        placed = [x._replace(grid=grids.get(name, x.grid)) for name, x in entries.items()]
        for name in (dynamic := worth_dynamic(self.workspace, self.bare, placed, self.histograms)):
            self.rows[name] |= {
                "change": "dynamic",
                "reason": "no fixed range suits all its tokens",
            }
        placed = [made_dynamic(x) if x.name in dynamic else x for x in placed]
        fitted_on = self.bare.history.fitted_on | self.workspace.samples.fitted()
        return self.bare.then(Edit(placed), fitted_on=fitted_on)

    def _fitted(self, edit: Edit, last: set[str], shown: bool) -> tuple[dict[str, Grid], set[str]]:
        """The new grids, and those of the `last` quantizers whose parts no one grid can serve."""
        mixed = set()

        def observe(name: str, x: Tensor) -> None:
            if name in last and parts_by_peaks(x):
                mixed.add(name)

        if not self.histograms:
            return {}, set()
        fitter = RangeFitter(self.workspace, self.bare.then(edit), self.histograms, self.from_float)
        return fitter.fit(False, shown, observe), set().union(*ranks.gather(mixed))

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
            if grid and grid.axis is not None and not self._spec_for(match).per_channel:
                grid = scales.move(match)
                moved, lost = "its scales moved into the weights", "it had a scale for each channel"
                note = moved if grid else lost
            found.append(_Old(match, grid, edges, note))
        return found

    def _spec_for(self, match: QuantizerMatch) -> QuantizerSpec:
        readers = (x for site in match.sites for x in self.source.tape.readers(site.node))
        layers = (x for x in readers if x in self.source.layer_names)
        is_depthwise = all(layer.kwargs["weight"].shape[1] == 1 for layer in layers)
        return (is_depthwise and self.fusion.depthwise_inputs) or self.fusion.activations

    def _decomposed(self) -> set[str]:
        """The activations whose gate the runtime can run in integers."""
        tape, aliased = self.source.tape, aliased_storages(self.source.tape)
        kinds = {kind for kind, gate in ops.GATES.items() if gate.__name__ in self.fusion.operators}
        gated = (x for x in tape.nodes if x.kind in kinds and x.depends is Depends.DATA)
        return {x.name for x in gated if x.base not in aliased}

    def _kept_in_place(self) -> Iterator[Entry]:
        """For a runtime that takes quantizers almost anywhere: those that feed integer work."""
        tape = self.program.tape
        nodes: dict[str | None, Node] = {node.name: node for node in tape.nodes}
        for old in self.old if self.fusion.keeps else ():
            edges = tuple(x for x in old.edges if x.source in nodes and x.reader in nodes)
            is_fed = any(self.fusion.is_fed_integers(tape, nodes[x.reader]) for x in edges)
            if is_fed and self._spec_for(old.match).admits(old.grid):
                yield self._kept(old, edges)

    def _kept(self, old: _Old, edges: tuple[Edge, ...]) -> Entry:
        if old.note:
            self._note(old.match.name, old.match.label, "one scale", old.note)
        match = old.match
        return Entry(match.name, old.grid, edges, None, match.is_trainable, match.is_per_token)

    def _entry(self, group: Group, taken: Collection[str]) -> Entry:
        """It keeps the name of an old quantizer of the same tensor, and if it can, the grid."""
        edges = tuple(Edge(x.name, reader.name if reader else None) for x, reader in group.edges)
        made = [x for x in group.sources if not _only_moves(x, group.sources)]
        same = [old for source in group.sources for old in self._old_before(source)]
        same.sort(key=lambda old: old.match.sites[0].node.index)
        old = next((old for old in same if old.match.name not in taken), None)
        is_shared = all(self._old_before(x) for x in made) and all(x is old for x in same)
        if old and (len(made) == 1 or is_shared) and self.fusion.activations.admits(old.grid):
            return self._kept(old, edges)
        if old and old.match.is_per_token and can_be_dynamic(self.program, edges):
            return self._kept(old, edges)
        name = old.match.name if old else f"{group.sources[0].name}/placed/0"
        reason = f"{len(made)} tensors that are joined share its grid" if made[1:] else group.reason
        if old is not None and not made[1:]:
            reason = old.note or f"{self.runtime} does not take its kind of grid"
        label = label_of(self.program.tape, group.sources[0])
        self._note(name, label, "refitted" if old else "added", reason)
        spec = self.fusion.activations
        grid, (lows, highs) = (
            spec.blank_grid(made[0].device),
            zip(*map(self._limits, made), strict=True),
        )
        self.histograms[name] = Histogram(grid, not spec.symmetric, (max(lows), max(highs)))
        return Entry(name, grid, edges, None, self.is_trainable)

    def _limits(self, node: Node) -> tuple[float, float]:
        """How far a range may go: to what training learnt, and to a ReLU's, which it must imply."""
        grids, limits = (
            [x.grid or x.match.quantizer.grid for x in self._old_before(node)],
            UNLIMITED,
        )
        if grids and all(grids):
            lows, highs = zip(*map(range_of, filter(None, grids)), strict=True)
            limits = -min(lows), max(highs)
        while ops.is_identity(node):
            node = node.args[0]
        bounds = (0, 1) if node.kind == "hardsigmoid" else ops.clip_bounds(node)
        low, high = bounds or (-math.inf, math.inf)
        return max(min(limits[0], -low), 0.0), max(min(limits[1], high), 0.0)

    def _old_before(self, node: Node) -> list[_Old]:
        """The old quantizers of a tensor, and of those before it whose values it only moves."""
        moves = role_of(node) == "move" and isinstance(node.args[0], Node)
        return self.old_of[node.name] + (self._old_before(node.args[0]) if moves else [])

    def _note(self, name: str, label: str, change: str, reason: str) -> None:
        self.rows[name] = {"name": name, "label": label, "change": change, "reason": reason}


def _trim(group: Group, covered: set[Edge]) -> bool:
    """Leaves out what a kept quantizer serves. Returns whether anything is left."""

    def is_served(source: Node, reader: Node | None) -> bool:
        if reader is not None and Edge(source.name, reader.name) in covered:
            return True
        moves = role_of(source) == "move" or bool(ops.clip_bounds(source))
        return moves and all(is_served(x, source) for x in data_inputs(source))

    group.edges = [edge for edge in group.edges if not (covered and is_served(*edge))]
    return bool(group.edges)


def _only_moves(node: Node, sources: list[Node]) -> bool:
    """Whether it has no values but those of these others."""
    is_known = (x in sources or _only_moves(x, sources) for x in data_inputs(node))
    return role_of(node) == "move" and all(is_known)
