"""Evens out the channels of a linear layer's input, at the cost of its weight's.

This is SmoothQuant (Xiao et al., 2023, arXiv:2211.10438). Each input gets the strength for which
the rounding of both is foreseen to cost the layers' outputs least.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..analysis.positions import counted
from ..analysis.workspace import Workspace
from ..ir import chain, ops
from ..ir.fusion import Fusion
from ..ir.interpreter import Values, evaluate
from ..ir.layers import Match
from ..ir.node import Node
from ..support import ranks

_SAMPLES, _STRENGTHS, _WIDEST = 32, (0.25, 0.5, 0.75, 1.0), 1e3
_GAIN_IF_FREE, _GAIN_OTHERWISE = 1.2, 2.0
"""How many times less error it must give. It is free where a norm's weight can take the gains."""


def smoothing_gains(
    workspace: Workspace, layers: Iterable[Match], fusion: Fusion
) -> dict[str, Tensor]:
    """By layer, for each channel of its input. Layers that read one tensor share them."""
    readers: dict[Node, list[Match]] = {}
    for layer in layers:
        if layer.node.kind == "linear" and not _follows_a_layer(layer.node.args[0]):
            readers.setdefault(layer.node.args[0], []).append(layer)
    found = _statistics(workspace, [group[0].node for group in readers.values()])
    gains: dict[str, Tensor] = {}
    for source, group in readers.items():
        weight = torch.cat([evaluate(layer.weight).float() for layer in group])
        is_free = len(group[0].tape.readers(source)) == len(group) and _is_a_norm(source)
        least = _GAIN_IF_FREE if is_free else _GAIN_OTHERWISE
        if (seen := found.get(group[0].node.name)) is not None:
            best = _best_gains(seen.to(weight), weight, fusion, least)
            gains |= {} if best is None else {layer.name: best for layer in group}
    return gains


def _best_gains(seen: Tensor, weight: Tensor, fusion: Fusion, least: float) -> Tensor | None:
    """`seen` has each channel's reach below zero, above zero, and its mean square."""
    (below, above, power), sizes = seen, weight.abs()
    activations, columns = fusion.activations, weight.square().sum(0)

    def noise(gains: Tensor) -> float:
        ends = torch.stack([(below * gains).max(), (above * gains).max()])
        step = (2 * ends.max() if activations.symmetric else ends.sum()) / 2**activations.bits
        steps = (sizes / gains).amax(1) / fusion.fast_weights.qmax
        of_inputs = step.square() * (columns / gains.square()).sum()
        return float(of_inputs + steps.square().sum() * (power * gains.square()).sum())

    peaks, heights = (x.clamp(min=x.max() / _WIDEST) for x in (below.maximum(above), sizes.amax(0)))
    candidates = [heights ** (1 - strength) / peaks**strength for strength in _STRENGTHS]
    best = min((x / x.median() for x in candidates), key=noise)
    return best if least * noise(best) < noise(torch.ones_like(best)) else None


def _statistics(workspace: Workspace, layers: list[Node]) -> dict[str, Tensor]:
    """Of each layer's input in the float model, by the name of its node."""
    route, seen = workspace.routes[0], dict[str, list[Tensor]]()

    def note(node: Node, call: Callable[[Any], Tensor], values: Values) -> Tensor:
        if len(x := counted(values[node.args[0].index], batch.mask).float()):
            row = torch.stack([-x.amin(0), x.amax(0), x.square().mean(0)])
            seen.setdefault(node.name, []).append(row.relu().cpu())
        return call({})

    replay = route.reference.overridden({node: {} for node in layers}, on_call=note)
    for batch in workspace.first_to_fit(_SAMPLES, route) if layers else ():
        replay.run(batch.load())
    everyones = ranks.gather(seen)
    names = (name for each in everyones for name in each)
    rows = {
        name: torch.stack([x for each in everyones for x in each.get(name, ())]) for name in names
    }
    return {name: torch.cat([x[:, :2].amax(0), x[:, 2:].mean(0)]) for name, x in rows.items()}


def _is_a_norm(node: Node) -> bool:
    """One that is written out ends in a product with its weight."""
    return node.kind in ("layer_norm", "rms_norm") or (
        node.kind == "mul" and any(x.parameter for x in node.inputs)
    )


def _follows_a_layer(node: Node | None) -> bool:
    """Then the gains would be taken for a step of that layer."""
    while node is not None and (node.kind in chain.ARITHMETIC or ops.is_identity(node)):
        node = chain.activation_of(node)
    return node is not None and node.kind in ops.LAYERS
