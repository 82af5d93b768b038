"""Ranks the ways to give a quantizer more precision, by the error that each removes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ..analysis.outputs import OutputMeter
from ..analysis.probing import Probe, key_of
from ..analysis.samples import Samples
from ..analysis.sensitivity import Study
from ..deploy.runtime import Fusion
from ..extract.placement import Entry
from ..ir import ops
from ..ir.find_quantizer import unrounded
from ..ir.fusion import data_inputs, role_of
from ..ir.grid import Grid
from ..ir.node import Node
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch
from ..support import ranks
from .weights import symmetric_grid

_RANKED_SAMPLES = 32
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

    def __init__(self, samples: Samples, fusion: Fusion | None) -> None:
        self.samples, self.fusion = samples, fusion
        self.models = next(iter(samples.examples))
        self.program, self.study = self.models.programs[1], Study(uncalibrated=True)
        self.probe = self.study.probe(self.models)
        self.needs = _needs(self.program, fusion) if fusion else {}
        integer_layers = {name for names in self.needs.values() for name in names}
        self.noises = self._noises()
        left = [x for name, noise in self.noises.items() for x in self._changes(name, noise)]
        self.noise, self.changes, lost = sum(x.noise for x in left), list[Change](), set[str]()
        while left:
            best = max(left, key=lambda x: x.noise / (0.5 + len(x.layers - lost)))
            left = [x for x in left if x is not best]
            if 2 * len(lost | best.layers) <= len(integer_layers):
                self.changes.append(best._replace(layers=best.layers - lost))
                lost |= best.layers

    def noise_after(self, count: int) -> float:
        left = self.noise - sum(x.noise for x in self.changes[:count])
        return max(left, self.noise * 1e-6, 1e-30)

    def sqnrs(self, count: int) -> list[float | None]:
        """Of the uncalibrated model, on held-out samples, as the changes come in one by one."""
        meters = [OutputMeter() for _ in range(count + 1)]
        batches = [x for x in self.samples.judges() if x.models is self.models]
        for batch in _first(batches, _RANKED_SAMPLES // 2):
            inputs = self.samples.inputs(batch)
            expected = self.models.float_outputs(inputs, batch.label)
            for number, meter in enumerate(meters):
                actual = self._replay(self.changes[:number])(self.models.inputs(inputs)[1])
                meter.add(self.models.reference.outputs, actual, expected, batch.mask)
        return [OutputMeter(ranks.gather(meter)).sqnr for meter in meters]

    def _noises(self) -> dict[str, float]:
        for batch in _first(self.samples.chosen(held_out=False), _RANKED_SAMPLES):
            self.study.add(batch.models, self.samples.inputs(batch), batch.mask, batch.seed)
        total: Any = sum(map(Counter, ranks.gather(dict(self.study.noise))), Counter())
        return {name: min(total[name], 1e30) for name in self.program.quantizers if total[name]}

    def _changes(self, name: str, noise: float) -> Iterator[Change]:
        """Runtimes have no 16-bit kernels, so for them a quantizer goes."""
        match, layers = self.program.quantizers[name], frozenset(self.needs.get(name, ()))
        grid, cause = match.quantizer.grid, self.study.diagnoses.get(name, ("",))[0]
        noise *= _LEFT_OF_WEIGHTS if match.layers and match.role == "weight" else 1
        wider, bits = None, 8 if grid and grid.bits < 8 else 16
        if grid and grid.bits >= 16:
            return
        if grid and (bits == 8 or not self.fusion) and cause != "clipping":
            wider, layers = grid.replace(bits=bits), frozenset()
        if match.role == "activation":
            yield Change(Entry(name, wider), match, noise, layers)
        elif (value := _float_value(self.probe, match)) is not None:
            if grid and wider is None and bits == 8 and grid.group_size is None:
                wider, layers = symmetric_grid(value, grid.axis, 63), frozenset()
            is_kept = _holds(match, value)
            yield Change(Entry(name, wider, value=None if is_kept else value), match, noise, layers)

    def _replay(self, changes: list[Change]) -> Callable[[list[Tensor]], list[Tensor]]:
        grids = {x.entry.name: x.entry.grid for x in changes}
        arguments: Any = defaultdict(dict)
        for node, by_name in self.probe.changes.items():
            for name, given in by_name.items():
                for key, rounded in given.items():
                    value = self.probe.floats[node][key]
                    is_own = key != "bias" or len(given) == 1
                    widened = name in grids and is_own
                    arguments[node][key] = _on(grids[name], value) if widened else rounded  # type: ignore[index]

        def on_activation(name: str, x: Tensor, quantize: Callable[[], Tensor]) -> Tensor:
            return _on(grids[name], x) if name in grids else quantize()

        return self.models.quantized.overridden(dict(arguments), on_activation)


def _on(grid: Grid | None, x: Tensor) -> Tensor:
    return grid.snap(x) if grid else x.clone()


def _first(batches: list[Any], samples: int) -> Iterator[Any]:
    for batch in batches:
        if samples > 0:
            yield batch
        samples -= batch.size


def _float_value(probe: Probe, match: QuantizerMatch) -> Tensor | None:
    """What the float model has in a constant's place, unless it is used in parts."""
    user, used = match.uses[0]
    key = key_of(user, used)
    return probe.floats[user].get(key) if key is not None and match.tensor is used else None


def _holds(match: QuantizerMatch, value: Tensor) -> bool:
    """Whether the model still has the float values under its quantizer."""
    return unrounded(match.uses[0][1]).allclose(value, 1e-3, 1e-8)


def _needs(program: Program, fusion: Fusion) -> dict[str, set[str]]:
    """For each quantizer, the layers that need it to run in integers."""
    tape, needs = program.tape, defaultdict[str, set[str]](set)
    bytewide = {
        site.node: name
        for name, match in program.quantizers.items()
        if match.role == "activation" and (grid := match.quantizer.grid) and grid.bits <= 8
        for site in match.sites
    }

    def before(node: Node) -> str | None:
        while node not in bytewide and role_of(node) == "move":
            node = data_inputs(node)[0]
        return bytewide.get(node)

    def after(node: Node) -> str | None:
        while node not in bytewide and len(readers := tape.readers(node)) == 1:
            node = readers[0]
            if not (ops.is_identity(node) or ops.clip_bounds(node) or node.kind in ops.QUANTIZERS):
                break
        return bytewide.get(node)

    for name, layer in program.matches.items():
        if layer.layer.grid and layer.layer.grid.bits <= 8 and layer.node.kind in fusion.layers:
            names = [program.weight_quantizer(layer).name, before(layer.node.args[0])]
            names += [after(layer.output())] if layer.node.kind in fusion.gives_integers else []
            for quantizer in names if all(names) else ():
                needs[quantizer or ""].add(name)
    return needs
