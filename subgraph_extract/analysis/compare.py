"""Measures each layer's quantization error."""

from __future__ import annotations

from typing import Any

import torch

from ..extraction import source_of
from ..files import PathLike, replacing
from ..graph.interpreter import Cursor
from ..modules.block import folded
from ..report import Report
from ..support.data import Transform, batches
from ..support.state import measuring
from . import page
from .pairing import LayerPair, ModelPair, TraceCache
from .sqnr import SQNRMeter


class Comparison(Report):
    def to_html(self) -> str:
        """One self-contained page, with a chart along the model's depth."""
        return page.render(self)

    def save_html(self, path: PathLike) -> None:
        with replacing(path) as scratch:
            scratch.write_text(self.to_html(), encoding="utf-8")


@measuring
def compare(
    float_model: Any, quantized_model: Any, data: Any, *, transform: Transform = None
) -> Comparison:
    """A row for each layer, with signal-to-noise ratios in decibels.

    `isolated_sqnr` is that of the quantized block on the float model's input, and
    `accumulated_sqnr` that of the layer inside the quantized model. `mean_shift` is the root mean
    square, over channels, of the accumulated error's mean.
    """
    reference, quantized = source_of(float_model), source_of(quantized_model)
    routes, output = TraceCache(reference, quantized), SQNRMeter()
    meters: dict[str, _Meter] = {}
    for batch in batches(reference, data, transform):
        twins = routes(batch)
        cursors = twins.start(batch)
        for name, pair in twins.pairs.items():
            if name not in meters:
                meters[name] = _Meter(pair)
            meters[name].add(twins, pair, *cursors)
        output.add_all(twins.quantized.finish(cursors[1]), twins.reference.finish(cursors[0]))
    rows = [
        {"name": name, "depth": depth, **meter.row()}
        for depth, (name, meter) in enumerate(meters.items())
    ]
    return Comparison(rows, twins.skipped, output_sqnr=output.sqnr)


class _Meter:
    def __init__(self, pair: LayerPair) -> None:
        self.reference, self.block = pair.blocks()
        self.weight, self.isolated, self.accumulated = SQNRMeter(), SQNRMeter(), SQNRMeter()
        self.weight.add(folded(self.block).weight, folded(self.reference).weight)
        self.total, self.count = torch.zeros((), dtype=torch.float64), 0

    def add(self, twins: ModelPair, pair: LayerPair, reference: Cursor, quantized: Cursor) -> None:
        block, weight = self.block, self.block.weight
        x, y = (
            twins.reference.input(reference, pair.reference.node),
            twins.reference.output(reference, pair.reference.node),
        )
        actual = twins.quantized.output(quantized, pair.quantized.node)
        if x is not None and y is not None and actual is not None:
            expected = self.reference.after_layer(y.to(weight.device))
            self.isolated.add(
                block.after_layer(block.op(x.to(weight), weight, block.bias)), expected
            )
            error = self.accumulated.add(block.after_layer(actual), expected)
            error = error.movedim(1 - weight.dim(), 0).reshape(error.size(1 - weight.dim()), -1)
            self.total, self.count = (
                self.total + error.sum(1).cpu().double(),
                self.count + error.size(1),
            )

    def row(self) -> dict[str, Any]:
        layer = self.block.layer
        return {
            "kind": layer.kind,
            "bits": layer.grid and layer.grid.bits,
            "weight_sqnr": self.weight.sqnr,
            "isolated_sqnr": self.isolated.sqnr,
            "accumulated_sqnr": self.accumulated.sqnr,
            "mean_shift": float((self.total / self.count).square().mean().sqrt()),
        }
