"""Measures each layer's quantization error."""

import torch
from torch import Tensor

from ..extract.block import folded
from ..ir.interpreter import Cursor
from ..report import Report, Row
from ..support.data import Transform
from ..support.files import PathLike
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from . import page
from .layer_pair import LayerPair
from .model_pair import ModelPair
from .outputs import OutputMeter, warn_if_few
from .positions import MaskFunction
from .sqnr import SQNRMeter
from .workspace import Workspace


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
    workspace, outputs = Workspace(float_model, quantized_model, mask), list[OutputMeter]()
    run, meters = workspace.calling(quantized_model), dict[str, _LayerMeter]()
    for batch in workspace.stream(data, transform):
        outputs.append(workspace.score(run, [batch]))
        cursors = (models := workspace.route(batch)).start(batch.load())
        for name, pair in models.pairs.items():
            if name not in meters:
                meters[name] = _LayerMeter(pair)
            meters[name].add(models, pair, cursors, batch.mask)
    rows = [{"name": k, "depth": n, **x.row()} for n, (k, x) in enumerate(meters.items())]
    warn_if_few(summary := OutputMeter(outputs).summary(), "data")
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
