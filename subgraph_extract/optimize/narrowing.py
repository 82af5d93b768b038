"""Chooses the weights that get 7 bits, so that no processor saturates on them.

The others keep their eighth bit, and a file stores them as uint8, which is exact but slower.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..analysis.probing import Probe
from ..analysis.samples import Samples
from ..ir import ops
from ..ir.find_quantizer import unrounded
from ..ir.grid import SAFE_PEAK
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.program import Program
from ..support import ranks
from ..support.tolerances import TIES_TOLERANCE
from .weights import symmetric_grid

_JUDGED_SAMPLES = 16


def narrowed_weights(program: Program, samples: Samples) -> set[str]:
    """All that would saturate, but those whose eighth bit halves the outputs' error by itself."""
    layers = {x.name: program.weight_quantizer(x).name for x in _saturating(program)}
    if not layers:
        return set()
    models = next(iter(samples.examples))
    probe = Probe(models)
    for name, match in models.programs[1].matches.items():
        if name in layers and match.node in probe.floats:
            rounding = _narrowed(match) - evaluate(match.weight)
            probe.changes[match.node][layers[name]] = {
                "weight": probe.floats[match.node]["weight"] + rounding
            }
    noises: Any = sum(ranks.gather(_noises(probe, samples)), Counter())
    allowed = max(noises["as given"], noises["signal"] * TIES_TOLERANCE**2)
    return {name for name in layers.values() if noises[name] <= allowed}


def _saturating(program: Program) -> Iterator[Match]:
    for layer in program.matches.values():
        grid, shape = layer.layer.grid, layer.op.weight_shape
        is_depthwise = layer.node.kind in ops.CONVOLUTIONS and shape[1] == 1
        is_depthwise = is_depthwise and layer.node.kwargs["groups"] == shape[0] > 1
        if grid and grid.bits <= 8 and grid.group_size is None and not is_depthwise:
            integers = grid.integers()
            if (integers - grid.broadcast(integers)[1]).abs().max() > SAFE_PEAK:
                yield layer


def _narrowed(layer: Match) -> Tensor:
    value = unrounded(layer.weight)
    return symmetric_grid(value, layer.op.output_axis, SAFE_PEAK - 1).snap(value)


def _noises(probe: Probe, samples: Samples) -> Counter[Any]:
    """In the outputs: of each change, and of the model "as given", beside their "signal"."""
    models, totals, count = next(iter(samples.examples)), Counter[Any](), 0
    for batch in samples.chosen(held_out=False):
        if batch.models is not models or count >= _JUDGED_SAMPLES:
            continue
        count += batch.size
        inputs = models.inputs(samples.inputs(batch))[1]
        outputs, errors = probe.estimate(inputs, batch.mask, batch.seed, activations=False)
        totals.update({name: error or 0.0 for name, error in errors.items()})
        totals["signal"] += probe.signal(outputs, batch.mask)  # type: ignore[assignment]
        totals["as given"] += probe.noise(models.quantized(inputs), outputs, batch.mask)  # type: ignore[assignment]
    return totals
