"""Judges a calibrated model by calling it, on the samples that were held out."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torch import nn

from ..analysis import wiring
from ..analysis.outputs import OutputMeter
from ..analysis.samples import Samples
from ..analysis.sqnr import SQNRMeter
from ..support import ranks


class Judgement(NamedTuple):
    before: OutputMeter
    after: OutputMeter
    helps: bool


def judge(samples: Samples, result: nn.Module) -> Judgement:
    """`result` beside the quantized model that it came from."""
    meters = OutputMeter(), OutputMeter()
    for batch in samples.judges():
        inputs = samples.inputs(batch)
        expected = batch.models.float_outputs(inputs, batch.label)
        for meter, model in zip(meters, (None, result), strict=True):
            actual = batch.models.quantized_outputs(inputs, model)
            meter.add(batch.models.reference.outputs, actual, expected, batch.mask)
    before, after = (OutputMeter(ranks.gather(meter)) for meter in meters)
    chooses_rows = any(
        output.node in models.routed
        for models in samples.examples
        for output in models.quantized.outputs.values()
    )
    if any(ranks.gather(chooses_rows)) or before.sqnr is None or after.sqnr is None:
        helps = _last_layers_noise(samples, True) <= _last_layers_noise(samples, False)
        return Judgement(before, after, helps)
    return Judgement(before, after, not after.is_worse_than(before))


def _last_layers_noise(samples: Samples, edited: bool) -> float:
    """Where the outputs cannot be compared, as a detector's often cannot, its heads can."""
    meters: dict[str, SQNRMeter] = defaultdict(SQNRMeter)
    for batch in samples.judges():
        models = batch.models
        replay = models.quantized if edited else models.quantized.overridden()
        first, second = models.start(samples.inputs(batch))
        pairs = {pair.quantized.node: pair for pair in models.pairs.values() if not pair.routed}
        for node in wiring.last_layers(replay.tape, pairs):
            reference, block = pairs[node].blocks()
            y = models.reference.output(first, pairs[node].reference.node)
            actual = replay.output(second, node)
            if y is not None and actual is not None and y.shape == actual.shape:
                expected = reference.after_layer(y.to(actual))
                meters[node.name].add(block.after_layer(actual), expected)
    return sum(ranks.gather(sum(x.noise / (x.signal or 1.0) for x in meters.values())))
