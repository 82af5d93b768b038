"""Moves an activation's scales for each channel into the weights on either side of it.

If channel `c` is multiplied by `g[c]` where it is made, and the weights that read it are divided by
that, one scale serves all the channels and gives the same integers.
"""

import dataclasses
import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ..extract.block import foldable_steps
from ..extract.build import bare_block
from ..extract.placement import Entry, Rescaling
from ..ir import chain, ops
from ..ir.grid import Grid
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.node import Node
from ..ir.program import Program
from ..ir.quantizers import QuantizerMatch


class ChannelScales:
    """It edits `weights`, `tensors` and `rescalings`, which go into a placement."""

    def __init__(self, program: Program, weights: dict[str, Entry]) -> None:
        self.program, self.tape, self.weights = program, program.tape, weights
        self.tensors: dict[tuple[str, str], Tensor] = {}
        self.rescalings: dict[str, Rescaling] = defaultdict(Rescaling)
        self._producers = {match.output(): match for match in program.matches.values()}

    def move(self, match: QuantizerMatch) -> Grid | None:
        """The one scale that then serves, or `None` if that would not be exact."""
        grid, (site, *others) = match.quantizer.grid, match.sites
        assert grid is not None and site.source is not None
        producer, ceiling = self._producer(site.source)
        consumers = self._consumers(site.node)
        if others or not producer or not self._has_axis(producer, grid) or (grid.scale <= 0).any():
            return None
        # After a ReLU, no zero point leaves room that is used. A dead channel's is arbitrary.
        zero = grid.zero_point.min()
        if ceiling is None and (grid.zero_point != zero).any():
            return None
        peak, ceiling = (grid.scale * (grid.qmax - grid.zero_point)).max(), ceiling or math.inf
        if not consumers or not all(map(self._is_depthwise, consumers)) or peak > ceiling * 1.01:
            return None
        scale = grid.scale.max().clamp(max=ceiling / max(grid.qmax - int(zero), 1))
        gains = scale / torch.maximum(grid.scale, self._bias_steps(producer).to(scale)).clamp(
            scale * 1e-4, scale
        )
        self._amplify(producer, gains)
        self._note(producer, Rescaling(outputs=gains))
        for consumer in filter(None, consumers):
            per_output = gains.repeat_interleave(consumer.op.channels // len(gains))
            self._scale_weight(consumer, 1 / per_output)
            self._note(consumer, Rescaling(inputs=1 / gains))
        return Grid(scale, zero, grid.qmin, grid.qmax, None)

    def _note(self, layer: Match, rescaling: Rescaling) -> None:
        self.rescalings[layer.name] = self.rescalings[layer.name].then(rescaling)

    def _producer(self, node: Node) -> tuple[Match | None, float | None]:
        """Also the ceiling of any ReLU between, which the range must then imply."""
        ceiling = None
        while node not in self._producers:
            low, high = ops.clip_bounds(node) or (None, None)
            if not (ops.is_identity(node) or low == 0) or not self._is_private(node):
                return None, ceiling
            ceiling, node = min(ceiling or math.inf, high) if high else ceiling, node.args[0]
        match = self._producers[node]
        is_plain = all(map(ops.is_identity, match.steps)) and all(
            map(chain.is_batch_norm, match.norm)
        )
        is_private = all(map(self._is_private, (match.node, *match.chain)))
        fits = is_plain and is_private and self._owns_weight(match)
        fits = fits and (not match.norm or match.can_fold)
        return (match if fits else None), ceiling

    def _is_private(self, node: Node) -> bool:
        return len(self.tape.readers(node)) == 1 and node not in self.tape.outputs

    def _consumers(self, node: Node) -> list[Match | None]:
        """Through copies and zero padding."""
        found: list[Match | None] = [None] * (node in self.tape.outputs)
        for reader in self.tape.readers(node):
            if ops.is_identity(reader) or (reader.kind == "pad" and not reader.kwargs["value"]):
                found += self._consumers(reader)
            else:
                found.append(self.program.matches.get(self.program.layer_names.get(reader, "")))
        return found

    def _has_axis(self, layer: Match, grid: Grid) -> bool:
        return grid.axis == len(layer.node.shape or ()) + layer.op.channel_axis

    def _is_depthwise(self, layer: Any) -> bool:
        is_convolution = layer is not None and layer.node.kind in ops.CONVOLUTIONS
        return is_convolution and layer.op.weight_shape[1] == 1 and self._owns_weight(layer)

    def _owns_weight(self, layer: Match) -> bool:
        name = f"{layer.name}.weight"
        is_single = name in self.weights and len(self.program.quantizers[name].uses) == 1
        return is_single and not layer.op.transposed

    def _bias_steps(self, layer: Match) -> Tensor:
        """A kernel rounds the bias to these. A nearly dead channel must not get a finer step."""
        grid, inputs = layer.layer.grid, layer.layer.input_grid
        if grid is None or inputs is None or inputs.axis is not None:
            return torch.zeros(())
        gain = foldable_steps(bare_block(layer, "frozen", layer.layer)).gain
        return (grid.scale * inputs.scale * gain).abs().float()

    def _amplify(self, layer: Match, gains: Tensor) -> None:
        node = layer.norm[0] if layer.norm else layer.node
        if layer.norm:
            self._multiply(node, "weight", gains, otherwise=1.0)
        else:
            self._scale_weight(layer, gains)
        if (bias := self.weights.get(f"{layer.name}.bias")) and not layer.norm:
            self.weights[bias.name] = bias._replace(value=bias.value * gains)  # type: ignore[operator]
        elif node.kwargs["bias"] is not None:
            self._multiply(node, "bias", gains)

    def _multiply(self, node: Node, key: str, gains: Tensor, otherwise: float = 0.0) -> None:
        old = evaluate(node.kwargs[key])
        self.tensors[node.name, key] = otherwise * gains if old is None else (old * gains).to(old)

    def _scale_weight(self, layer: Match, gains: Tensor) -> None:
        entry = self.weights[name := f"{layer.name}.weight"]
        grid, value = entry.grid, entry.value
        assert grid is not None and value is not None
        scale, zero = grid.scale * gains, grid.zero_point.expand(len(gains)).clone()
        grid = dataclasses.replace(grid, scale=scale, zero_point=zero, axis=0)
        self.weights[name] = entry._replace(grid=grid, value=value * layer.op.spread(gains))
