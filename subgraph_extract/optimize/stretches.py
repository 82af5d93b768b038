"""Which layers to take back to float, for the least time lost. They go in whole stretches.

A float layer among integer ones costs conversions and changes of layout. So for each price of
error, the cheapest way through the layers is found, with a cost for each change between the two.
"""

import bisect
import math
from collections import defaultdict

import numpy as np

from ..analysis.workspace import Workspace
from ..extract.placement import Edit, Entry, Placement
from ..ir.fusion import Fusion
from ..ir.layers import Match
from .widening import Widening, float_value

_CHANGE, _PASS = 150, 20
"""In the time that integers save on one multiplication: what an element costs to convert and lay
out anew, and what it costs to be a float, through its activation.
"""
_PRICES = np.geomspace(1e-3, 1e3, 60)


class Stretches:
    """`rungs` are sets of layers in float, from none. Each has less error than the one before."""

    def __init__(self, workspace: Workspace, start: Placement, fusion: Fusion) -> None:
        self.start, self.fusion = start, fusion
        self.widening = Widening(workspace, start, fusion)
        program = self.widening.program
        self.layers = [x for x in program.matches.values() if x.layer.grid is not None]
        self.owners = {name: self._owners(name) for name in program.quantizers}
        noises = defaultdict[str, float](float)
        for name, owners in self.owners.items():
            for layer in owners:
                noises[layer] += self.widening.noise_of(name) / len(owners)
        self.noises = dict(noises)
        self.rungs = [frozenset[str]()]
        for floats in map(self._cheapest, _PRICES if sum(noises.values()) else ()):
            if self.noise(floats) < 0.9 * self.noise(self.rungs[-1]) and len(floats) < len(
                self.layers
            ):
                self.rungs.append(floats)

    def noise(self, floats: frozenset[str]) -> float:
        return sum(noise for name, noise in self.noises.items() if name not in floats)

    def placement(self, floats: frozenset[str]) -> Placement:
        """A quantizer goes once all the layers that it serves are float."""
        entries = []
        for name, match in self.widening.program.quantizers.items():
            if self.owners[name] and self.owners[name] <= floats:
                value = float_value(self.widening.probe, match) if match.uses else None
                entries.append(Entry(name, None, value=value))
        return self.start.then(Edit(entries))

    def _owners(self, name: str) -> set[str]:
        """The layers that need it. One between layers, as on a gate, goes with the one before."""
        match = self.widening.program.quantizers[name]
        if match.role != "activation":
            return set(match.layers)
        if needing := self.widening.needs.get(name):
            return needing
        before = bisect.bisect(self.layers, match.sites[0].node.index, key=lambda x: x.node.index)
        return {x.name for x in self.layers[max(before - 1, 0) :][:1]}

    def _cheapest(self, price: float) -> frozenset[str]:
        """By Viterbi's algorithm. At a price of 1, all the error costs what all float would."""
        price *= sum(map(_saving, self.layers)) / sum(self.noises.values())
        in_integers: tuple[float, tuple[str, ...]] = 0.0, ()
        in_float, earlier = in_integers, self.layers[0]
        for layer in self.layers:
            change = self._change(earlier, layer)
            (cost, floats), (other, others) = in_integers, in_float
            cost, floats = min(in_integers, (other + change, others))
            other, others = min(in_float, (in_integers[0] + change, in_integers[1]))
            in_integers = cost + price * self.noises.get(layer.name, 0.0), floats
            in_float, earlier = (other + _saving(layer), (*others, layer.name)), layer
        return frozenset(min(in_integers, in_float)[1])

    def _change(self, earlier: Match, layer: Match) -> float:
        """Linear layers give floats in any case, and have one layout."""
        is_free = earlier is layer or not (earlier.op.kernel and layer.op.kernel)
        return 0.0 if is_free else _CHANGE * math.prod(layer.input.shape or ())


def _saving(layer: Match) -> float:
    elements = math.prod(layer.node.shape or ()) if layer.op.kernel else 0
    return (layer.layer.flops or 2) / 2 + _PASS * elements
