"""Takes the samples through a model's quantizers and layers, and collects the edits."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from ..editing.grids import check_storable
from ..editing.write_back import write_back
from ..errors import ExtractionError, check_names
from ..matching.names import pick_layers
from ..matching.program import Program
from ..matching.quantizers import QuantizerMatch
from ..modules.block import Block
from ..pairing import wiring
from ..pairing.model_pair import ModelPair
from ..pairing.outputs import OutputMeter
from ..pairing.probing import Probe
from ..pairing.replay import OnActivation, Replay
from ..pairing.sqnr import SQNRMeter
from ..quantizers.grid import Grid, is_same
from ..report import Row
from ..support import ranks
from .hessian import Blocking
from .layer import LayerCalibrator, first_sentence, report_row
from .objective import Example
from .ranges import Histogram, by_scale
from .samples import Batch, Samples


class Pipeline:
    def __init__(self, samples: Samples, patterns: Any, budget: int) -> None:
        self.samples, self.routes = samples, list(samples.examples)
        found = {n: (m.programs[1], x) for m in self.routes[::-1] for n, x in m.pairs.items()}
        self.pairs = {name: found[name] for name in _merged([m.pairs for m in self.routes])}
        self._check_order()
        lists = ranks.gather(list(self.pairs))
        everywhere = [name for name in lists[0] if all(name in others for others in lists)]
        self.picks_all = patterns is None
        self.names = everywhere if patterns is None else _picked(everywhere, patterns)
        self.blockings = {
            n: Blocking.within(budget, n, self.pairs[n][1].quantized.op) for n in self.names
        }
        needs = [
            x.bytes_needed(self.pairs[name][1].quantized.op) for name, x in self.blockings.items()
        ]
        samples.store.reserve(max(needs, default=0))
        self.blocks: dict[str, Block] = {}
        self.grids: dict[str, Grid] = {}

    def fit_ranges(self) -> list[Row]:
        """From the float model's activations. They are kept only if the outputs gain."""
        matches, rows = self._activation_quantizers(), {}
        grids: dict[str, Grid] = {}
        for name, (program, match) in matches.items():
            try:
                if (grid := match.quantizer.grid) is None:
                    raise ExtractionError(match.quantizer.note)
                check_storable(program, match, grid.replace(scale=grid.scale * 2))
                grids[name] = grid
            except ExtractionError as error:
                rows[name] = report_row(
                    name, [], None, None, (None, None), [f"ranges: {first_sentence(error)}"]
                )
        if not grids:
            return list(rows.values())
        probes = {models: Probe(models) for models in self.routes}
        fitted = self._histograms(
            probes, grids, [b for b in self.samples.chosen(False) if not b.augmented]
        )
        judged = self._histograms(probes, grids, self.samples.judges())
        new = {name: fitted[name].best_grid(matches[name][1].has_free_zero_point) for name in grids}
        new = {name: grid for name, grid in new.items() if not is_same(grid, grids[name])}
        before, after = self._output_sqnrs(probes, [{}, new])
        helps = before is None or after is None or after >= before
        self.grids = new if helps else {}
        for name, grid in grids.items():
            why = (
                "ranges: new ones made the outputs worse"
                if name in new
                else "ranges: it has the best one"
            )
            steps, notes = (["ranges"], []) if name in self.grids else ([], [why])
            sqnrs = judged[name].sqnr(grid), judged[name].sqnr(self.grids.get(name, grid))
            rows[name] = report_row(name, steps, None, None, sqnrs, notes)
        for models in self.routes:
            models.quantized.on_activation = _on(self.grids)
        return [rows[name] for name in matches]

    def calibrator(self, name: str, steps: Collection[str]) -> LayerCalibrator:
        return LayerCalibrator(*self.pairs[name], steps, self.blockings[name])

    def fit_layer(self, name: str, steps: Collection[str]) -> Row:
        samples, shortcuts = self.samples, "scales" in steps
        fitted = functools.partial(self.examples, name, samples.chosen(False), shortcuts)
        holdout = functools.partial(self.examples, name, samples.chosen(True), shortcuts)
        block, row = self.calibrator(name, steps).solve(
            fitted, holdout if samples.held_out_count else None
        )
        if block is not None:
            self.blocks[name] = block
            self.edit(name, block.weight, block.bias)
        return row

    def edit(self, name: str, weight: Tensor, bias: Tensor | None) -> None:
        """Later layers get their inputs from this one as it will be."""
        for models in self.routes:
            if pair := models.pairs.get(name):
                models.quantized.edited[pair.quantized.node] = {"weight": weight, "bias": bias}

    def examples(self, name: str, batches: list[Batch], shortcuts: bool) -> Iterator[Example]:
        """The batches at a layer. They stay before it, so that this can be asked again."""
        for batch, first, second in self.samples.waiting(batches):
            models = batch.models
            if (pair := models.pairs.get(name)) is None:
                continue
            x = models.quantized.input(second, pair.quantized.node)
            if x is None or not x.numel():
                continue
            y = drift = None
            x_float = models.reference.input(first, pair.reference.node)
            if x_float is not None and not pair.routed and x_float.shape == x.shape:
                y = models.reference.peek(first, pair.reference.node)
                if shortcuts and (ends := pair.shortcuts):
                    drift = first.values[ends[0].index].to(x) - second.values[ends[1].index]
            yield Example(
                x, y, drift, batch.mask, batch.seed, batch.size / self.samples.fitted_count
            )

    def judge(self) -> tuple[OutputMeter, OutputMeter, bool]:
        """The outputs' error as the model came and as it is now, and whether to keep the edits."""
        meters = OutputMeter(), OutputMeter()
        for batch in self.samples.judges():
            models, inputs = batch.models, self.samples.inputs(batch)
            # On one of several routes, a batch may have passed a layer before that was edited.
            first, second = models.start(inputs) if self.routes[1:] else self.samples.take(batch)
            expected, unedited = models.reference.finish(first), models.quantized.variant({}, None)
            results = _run(unedited, models.inputs(inputs)[1]), models.quantized.finish(second)
            for meter, actual in zip(meters, results, strict=True):
                meter.add(models.reference.outputs, actual, expected, batch.mask)
        before, after = (OutputMeter(ranks.gather(meter)) for meter in meters)
        chosen = any(
            o.node in models.routed
            for models in self.routes
            for o in models.quantized.outputs.values()
        )
        if any(ranks.gather(chosen)) or before.sqnr is None or after.sqnr is None:
            noises = [self._last_layers_noise(edited) for edited in (False, True)]
            return before, after, noises[1] <= noises[0]
        return before, after, after.sqnr >= before.sqnr

    def write(self, model: Any) -> None:
        left: dict[str, Any] = self.blocks | self.grids
        for models, inputs in self.samples.examples.items():
            names = [*models.pairs, *models.programs[1].quantizers]
            write_back(model, {x: left.pop(x) for x in names if x in left}, example_inputs=inputs)

    def _output_sqnrs(
        self, probes: dict[ModelPair, Probe], choices: list[dict[str, Grid]]
    ) -> list[float | None]:
        """With float weights, and each of these sets of new grids for the activations."""
        meters = [OutputMeter() for _ in choices]
        for batch in self.samples.judges():
            reference, probe = batch.models.reference, probes[batch.models]
            first, second = batch.models.inputs(self.samples.inputs(batch))
            expected = _run(reference, first)
            for meter, grids in zip(meters, choices, strict=True):
                actual = probe.run(second, on_activation=_on(grids))
                meter.add(reference.outputs, actual, expected, batch.mask)
        return [OutputMeter(ranks.gather(meter)).sqnr for meter in meters]

    def _last_layers_noise(self, edited: bool) -> float:
        """Where the outputs cannot be compared, as a detector's often cannot, its heads can."""
        meters: dict[str, SQNRMeter] = defaultdict(SQNRMeter)
        for batch in self.samples.judges():
            models = batch.models
            replay = models.quantized if edited else models.quantized.variant({}, None)
            first, second = models.start(self.samples.inputs(batch))
            pairs = {pair.quantized.node: pair for pair in models.pairs.values() if not pair.routed}
            for node in wiring.last_layers(replay.tape, pairs):
                reference, block = pairs[node].blocks()
                y, actual = (
                    models.reference.output(first, pairs[node].reference.node),
                    replay.output(second, node),
                )
                if y is not None and actual is not None and y.shape == actual.shape:
                    meters[node.name].add(
                        block.after_layer(actual), reference.after_layer(y.to(actual))
                    )
        return sum(ranks.gather(sum(x.noise / (x.signal or 1.0) for x in meters.values())))

    def _activation_quantizers(self) -> dict[str, tuple[Program, QuantizerMatch]]:
        found: dict[str, tuple[Program, QuantizerMatch]] = {}
        for _, program in (models.programs for models in self.routes):
            for name, match in program.quantizers.items():
                if match.role == "activation" and (
                    self.picks_all or set(match.layers) & set(self.names)
                ):
                    found.setdefault(name, (program, match))
        lists = ranks.gather(list(found))
        return {name: found[name] for name in lists[0] if all(name in others for others in lists)}

    def _histograms(
        self, probes: dict[ModelPair, Probe], grids: dict[str, Grid], batches: list[Batch]
    ) -> dict[str, Histogram]:
        histograms = {name: Histogram(grid) for name, grid in grids.items()}

        def observe(mask: Tensor | None, name: str, x: Tensor, run: Any) -> Tensor:
            if name in grids and x.numel():
                histograms[name].add(by_scale(grids[name], x, mask))
            return x.clone()

        for batch in batches:
            inputs = batch.models.inputs(self.samples.inputs(batch))[1]
            probes[batch.models].run(inputs, on_activation=functools.partial(observe, batch.mask))
        for histogram in histograms.values():
            histogram.close()
        return histograms

    def _check_order(self) -> None:
        pairs = [pair for _, pair in self.pairs.values()]
        swapped = any(p.reference.layer.grid and not p.quantized.layer.grid for p in pairs)
        has_quantizers = any(models.programs[1].quantizers for models in self.routes)
        if swapped or not (has_quantizers or any(pair.is_quantized() for pair in pairs)):
            raise ExtractionError(
                "Nothing is quantized in the second model. Pass the float model first, then the "
                "one that nncf.quantize or convert_pt2e returned."
            )


def _merged(orders: list[Collection[str]]) -> list[str]:
    """The layers of all routes, with those of a branch before the next one that routes share."""
    merged = list(orders[0])
    for order in orders[1:]:
        place = len(merged)
        for name in reversed(list(order)):
            if name in merged:
                place = merged.index(name)
            else:
                merged.insert(place, name)
    return merged


def _picked(names: list[str], patterns: Any) -> list[str]:
    chosen = pick_layers(names, check_names("layers", patterns))
    return [name for name in names if name in chosen]


def _on(grids: dict[str, Grid]) -> OnActivation:
    """These quantizers get their new grids, and the others stay as they are."""
    return lambda name, x, run: grids[name].snap(x) if name in grids else run()


def _run(replay: Replay, inputs: list[Tensor]) -> list[Tensor]:
    return replay.finish(replay.start(inputs))
