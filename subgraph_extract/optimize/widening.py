"""Ranks the ways to give a quantizer more precision, by the error that each removes."""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..analysis.probing import Probe, key_of
from ..analysis.samples import Side, first_samples
from ..analysis.sensitivity import Study
from ..analysis.workspace import Workspace
from ..extract.placement import Edit, Entry, Placement
from ..ir.find_quantizer import unrounded
from ..ir.fusion import INT7_WEIGHTS, Fusion, dependent_layers
from ..ir.quantizers import QuantizerMatch
from ..support import ranks

_RANKED_SAMPLES, _MEASURED_CHANGES = 32, 16
_LEFT_OF_WEIGHTS = 0.2
"""About this share of a weight's error is left after calibration."""


class Change(NamedTuple):
    entry: Entry
    match: QuantizerMatch
    noise: float
    """The part of the output's error that it should remove."""
    layers: frozenset[str]
    """Those that cannot run in integers after it."""

    @property
    def title(self) -> str:
        return f"{self.entry.grid.bits} bits" if self.entry.grid else "switched off"


class Widening:
    """`changes` are the best first, by the error removed for each fusion that is lost."""

    def __init__(self, workspace: Workspace, start: Placement, fusion: Fusion | None) -> None:
        self.workspace, self.start, self.fusion = workspace, start, fusion
        self.program, self.study = workspace.program(start), Study(uncalibrated=True)
        self.probe = self.study.probe(workspace.pair(start, workspace.routes[0]))
        self.needs = dependent_layers(self.program, fusion) if fusion else {}
        self.noises = self._noises()
        changes = [x for name in self.noises for x in self._changes(name)]
        self.noise = sum(change.noise for change in changes)
        self.changes = list(_ranked(changes, len(set().union(*self.needs.values())) // 2))

    def placement(self, count: int) -> Placement:
        return self.start.then(Edit([change.entry for change in self.changes[:count]]))

    def noise_of(self, name: str) -> float:
        """A quantizer's part of the outputs' error, as foreseen after calibration."""
        match = self.program.quantizers[name]
        is_calibrated = match.layers and match.role == "weight"
        return self.noises.get(name, 0.0) * (_LEFT_OF_WEIGHTS if is_calibrated else 1)

    def noises_left(self) -> list[float]:
        """After none of the changes, and after each."""
        removed = itertools.accumulate((x.noise for x in self.changes), initial=0.0)
        return [self.noise - x for x in removed]

    def sqnrs(self, count: int) -> list[float | None]:
        """Before calibration, on held-out samples, as the first changes come in and with all."""
        workspace = self.workspace
        batches = list(first_samples(workspace.samples.validation_batches(), _RANKED_SAMPLES // 2))
        return [
            workspace.score(workspace.replaying(self.placement(number)), batches).sqnr
            if number <= _MEASURED_CHANGES or number == count
            else None
            for number in range(count + 1)
        ]

    def _noises(self) -> dict[str, float]:
        for batch in first_samples(self.workspace.samples.on(Side.FIT), _RANKED_SAMPLES):
            models = self.workspace.pair(self.start, self.workspace.route(batch))
            self.study.add(models, batch.load(), batch.mask, batch.seed)
        total: Any = sum(map(Counter, ranks.gather(dict(self.study.noise))), Counter())
        return {name: min(total[name], 1e30) for name in self.program.quantizers if total[name]}

    def _changes(self, name: str) -> Iterator[Change]:
        """Runtimes have no 16-bit kernels, so for them a quantizer goes."""
        match, layers = self.program.quantizers[name], frozenset(self.needs.get(name, ()))
        grid, cause = match.quantizer.grid, self.study.diagnoses.get(name, ("",))[0]
        noise = self.noise_of(name)
        wider, bits = None, 8 if grid and grid.bits < 8 else 16
        if grid and grid.bits >= 16:
            return
        if grid and (bits == 8 or not self.fusion) and cause != "clipping":
            wider, layers = grid.replace(bits=bits), frozenset()
        if match.role == "activation":
            yield Change(Entry(name, wider), match, noise, layers)
        elif (value := float_value(self.probe, match)) is not None:
            if grid and wider is None and bits == 8 and grid.group_size is None:
                wider, layers = INT7_WEIGHTS.weight_grid(value, grid.axis), frozenset()
            is_kept = _holds(match, value)
            yield Change(Entry(name, wider, value=None if is_kept else value), match, noise, layers)


def _ranked(changes: list[Change], most_lost: int) -> Iterator[Change]:
    """Greedily. A change gets cheaper once others have sent its layers back to float."""
    lost, left, sharing = set[str](), dict(enumerate(changes)), defaultdict(list)
    for number, change in left.items():
        for layer in change.layers:
            sharing[layer].append(number)

    def priority(number: int) -> tuple[float, int]:
        return -changes[number].noise / (0.5 + len(changes[number].layers - lost)), number

    heap = sorted(map(priority, left))
    while heap:
        best = left.pop(heapq.heappop(heap)[1], None)
        if best is not None and len(lost) + len(layers := best.layers - lost) <= most_lost:
            yield best._replace(layers=layers)
            lost |= layers
            for number in {number for layer in layers for number in sharing[layer]}:
                heapq.heappush(heap, priority(number))


def float_value(probe: Probe, match: QuantizerMatch) -> Tensor | None:
    """What the float model has in a constant's place, unless it is used in parts."""
    user, used = match.uses[0]
    key = key_of(user, used)
    return probe.floats[user].get(key) if key is not None and match.tensor is used else None


def _holds(match: QuantizerMatch, value: Tensor) -> bool:
    """Whether the model still has the float values under its quantizer."""
    return unrounded(match.uses[0][1]).allclose(value, 1e-3, 1e-8)
