"""Measures each layer's quantization error."""

from __future__ import annotations

import torch
from torch import Tensor

from ..extract.block import folded
from ..extract.extraction import source_of
from ..ir.interpreter import Cursor
from ..report import Report, Row
from ..support.data import Transform, batches, labelled
from ..support.files import PathLike
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from . import page
from .agreement import warn_if_few
from .layer_pair import LayerPair
from .model_pair import ModelPair, TraceCache
from .outputs import OutputMeter
from .positions import MaskFunction, mask_of
from .sqnr import SQNRMeter


class Comparison(Report):
    def to_html(self, sensitivity: Report | None = None) -> str:
        """One self-contained page. With a report of `sensitivity`, it says what to mend."""
        return page.render(sensitivity, self)

    def save_html(self, path: PathLike, sensitivity: Report | None = None) -> None:
        page.save(self.to_html(sensitivity), path)


@on_out_of_memory("the size of each batch")
@measuring
def compare(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    transform: Transform = None,
    mask: MaskFunction = None,
) -> Comparison:
    """A row for each layer, with signal-to-noise ratios in decibels.

    `isolated_sqnr` is that of the quantized block on the float model's input, and
    `accumulated_sqnr` that of the layer inside the quantized model. `mean_shift` is the root mean
    square, over channels, of the accumulated error's mean. `mask` gives the positions of a batch
    that count; by default, its `attention_mask`.
    """
    reference, quantized = source_of(float_model), source_of(quantized_model)
    traces, outputs = TraceCache(reference, quantized), OutputMeter()
    meters: dict[str, _LayerMeter] = {}
    for label, batch in labelled(batches(reference, data, transform)):
        models, counting = traces(batch), mask_of(batch, mask)
        models.measure(batch, label, outputs, counting)
        cursors = models.start(batch)
        for name, pair in models.pairs.items():
            if name not in meters:
                meters[name] = _LayerMeter(pair)
            meters[name].add(models, pair, cursors, counting)
    rows = [
        {"name": name, "depth": depth, **meter.row()}
        for depth, (name, meter) in enumerate(meters.items())
    ]
    warn_if_few(summary := outputs.summary(), "data")
    return Comparison(rows, models.skipped, **summary)


class _LayerMeter:
    def __init__(self, pair: LayerPair) -> None:
        self.pair, (self.reference, self.block) = pair, pair.blocks()
        self.weight, self.isolated, self.accumulated = SQNRMeter(), SQNRMeter(), SQNRMeter()
        self.weight.add(folded(self.block).weight, folded(self.reference).weight)
        self.total, self.count = torch.zeros((), dtype=torch.float64), 0

    def add(
        self,
        models: ModelPair,
        pair: LayerPair,
        cursors: tuple[Cursor, Cursor],
        mask: Tensor | None,
    ) -> None:
        block, weight = self.block, self.block.weight
        x = models.reference.input(cursors[0], pair.reference.node)
        y = models.reference.output(cursors[0], pair.reference.node)
        actual = models.quantized.output(cursors[1], pair.quantized.node)
        if x is None or y is None or actual is None or not y.numel():
            return
        expected = pair.counted(self.reference.after_layer(y.to(weight.device)), mask)
        alone = block.op(pair.rescaled_input(x.to(weight)), weight, block.bias)
        self.isolated.add(pair.counted(block.after_layer(alone), mask), expected)
        if not pair.routed and actual.shape == y.shape:
            error = self.accumulated.add(pair.counted(block.after_layer(actual), mask), expected)
            self.total = self.total + error.sum(0).cpu().double()
            self.count += len(error)

    def row(self) -> Row:
        layer, notes = self.block.layer, []
        if any(scales is not None for scales in self.pair.rescaling):
            notes.append("its channels are rescaled, which is allowed for")
        if not self.count:
            notes.append("not comparable in place: each model sends it other rows, or none")
        ran = self.isolated.signal or self.isolated.noise or self.count
        return {
            "kind": layer.kind,
            "bits": layer.grid and layer.grid.bits,
            "weight_sqnr": self.weight.sqnr,
            "isolated_sqnr": self.isolated.sqnr if ran else None,
            "accumulated_sqnr": self.accumulated.sqnr if self.count else None,
            "mean_shift": float((self.total / self.count).square().mean().sqrt())
            if self.count
            else None,
            "note": "; ".join(notes),
        }
