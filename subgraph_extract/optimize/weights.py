"""Gives each weight a grid that a runtime's kernels take, and keeps its integers if they can.

Those that would saturate get 7 bits, unless accuracy needs the eighth. A file stores such a weight
as uint8, which is exact but slower.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..analysis.probing import Probe
from ..analysis.workspace import Workspace
from ..extract.block import foldable_steps
from ..extract.build import bare_block
from ..extract.placement import Entry, Placement
from ..ir.find_quantizer import unrounded
from ..ir.fusion import Fusion, QuantizerSpec
from ..ir.grid import Grid, clipped
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.node import Node
from ..ir.quantizers import QuantizerMatch
from ..support import ranks
from ..support.tolerances import TIES_TOLERANCE

_PROBED_SAMPLES = 16


def adapted_weights(
    workspace: Workspace, placement: Placement, fusion: Fusion
) -> Iterator[tuple[Entry, str]]:
    """Each with why its integers changed, if they did.

    Biases become floats: a runtime rounds them by itself, to suit the new scales.
    """
    program = workspace.program(placement)
    narrowed = _narrowed_weights(workspace, placement, fusion)
    for name, match in program.quantizers.items():
        if match.role == "activation" or (grid := match.quantizer.grid) is None:
            continue
        if any(used.shape != grid.integers().shape for _, used in match.uses):
            continue  # Layers use it in parts.
        if match.role == "bias":
            yield Entry(name, None, value=evaluate(match.tensor)), ""
        elif grid.group_size is None and grid.bits <= fusion.weights.bits:
            layer = program.matches[match.layers[0]] if match.layers else None
            if layer is not None or fusion.activations.symmetric:  # Then no table has a zero point.
                yield _adapted(match, grid, layer, fusion, name in narrowed)


def _adapted(
    match: QuantizerMatch, grid: Grid, layer: Match | None, fusion: Fusion, is_narrowed: bool
) -> tuple[Entry, str]:
    value, spec, reason = evaluate(match.tensor), fusion.weights, ""
    steps, axis = _steps(grid), layer.op.output_axis if layer else grid.axis
    if is_narrowed:
        spec = fusion.fast_weights
        reason = f"narrowed to {spec.bits} bits, as its kernels would saturate on x86 without VNNI"
    elif grid.axis not in (None, axis):
        reason = "requantized with a scale for each output channel, as its kernels need"
    elif not _fits(steps, spec):
        reason = "requantized without a zero point, as its kernels need"
    elif _has_no_opposite(steps, grid, layer, spec):
        reason = f"requantized within {spec.qmax}, so that a negative gain can go into its integers"
    if reason:
        grid, value = _requantized(match.uses[0][1], grid, spec, axis)
    elif grid.zero_point.any():  # The same steps, which fit a signed type.
        limits: Any = {"qmin": min(int(steps.min()), -1), "qmax": max(int(steps.max()), 1)}
        grid = dataclasses.replace(grid, zero_point=0 * grid.zero_point, **limits)
    return Entry(match.name, dataclasses.replace(grid, stored=None), value=value), reason


def _requantized(
    weight: Node, old: Any, spec: QuantizerSpec, axis: int | None
) -> tuple[Grid, Tensor]:
    """From its float values. Training may have left some beyond the range, which stay clipped."""
    value = clipped(old, unrounded(weight))
    return (grid := spec.weight_grid(value, axis)), grid.snap(value)


def _steps(grid: Grid) -> Tensor:
    return (integers := grid.integers()) - grid.broadcast(integers)[1]


def _fits(steps: Tensor, spec: QuantizerSpec) -> bool:
    """Its type has room for one more below."""
    return bool(spec.qmin - 1 <= steps.min() and steps.max() <= spec.qmax)


def _has_no_opposite(steps: Tensor, grid: Grid, layer: Match | None, spec: QuantizerSpec) -> bool:
    """Folding mirrors the integers where a scale or a gain is negative, and -128 cannot be."""
    if steps.min() >= spec.qmin:
        return False
    sign = grid.broadcast(steps)[0].sign()
    if layer is not None and layer.chain:
        gain = foldable_steps(bare_block(layer, "frozen", layer.layer)).gain
        sign = sign * layer.op.spread(gain.sign())
    return bool((steps * sign).max() > spec.qmax)


def _narrowed_weights(workspace: Workspace, placement: Placement, fusion: Fusion) -> set[str]:
    """All that would saturate, but those whose eighth bit halves the outputs' error by itself."""
    route = workspace.routes[0]
    program = workspace.program(placement)
    if not (layers := [x for x in program.matches.values() if _would_saturate(x, fusion)]):
        return set()
    probe, noises = Probe(models := workspace.pair(placement, route)), Counter[Any]()
    for layer in (x for x in layers if x.node in probe.floats):
        match = program.weight_quantizer(layer)
        narrow = _requantized(
            layer.weight, layer.layer.grid, fusion.fast_weights, layer.op.output_axis
        )[1]
        weight = probe.floats[layer.node]["weight"] + (narrow - evaluate(layer.weight))
        probe.changes[layer.node][match.name] = {"weight": weight}
    for batch in workspace.first_to_fit(_PROBED_SAMPLES, route):
        inputs = models.quantized.inputs(batch.load())
        outputs, errors = probe.estimate(inputs, batch.mask, batch.seed, activations=False)
        errors["signal"] = probe.signal(outputs, batch.mask)
        errors["as given"] = probe.noise(models.quantized(inputs), outputs, batch.mask)
        noises.update({name: error or 0.0 for name, error in errors.items()})
    total = sum(ranks.gather(noises), Counter[Any]())
    allowed = total["as given"]
    if all(x.role != "activation" for x in program.quantizers.values()):  # Their error is to come.
        allowed = max(allowed, total["signal"] * TIES_TOLERANCE**2)
    names = (program.weight_quantizer(layer).name for layer in layers)
    return {name for name in names if total[name] <= allowed}


def _would_saturate(layer: Match, fusion: Fusion) -> bool:
    grid, spec = layer.layer.grid, fusion.fastest_weights(layer.op)
    if spec == fusion.weights or grid is None or grid.group_size is not None:
        return False
    return grid.bits <= fusion.weights.bits and bool(_steps(grid).abs().max() > spec.qmax + 1)
