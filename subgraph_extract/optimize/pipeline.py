"""Takes the samples through a model's layers, and collects the edits."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from ..analysis.layer_pair import LayerPair
from ..analysis.outputs import check_finite
from ..analysis.samples import Batch, Samples
from ..errors import ExtractionError, check_names
from ..extract.block import Block
from ..extract.write_back import write_edits
from ..ir.grid import Grid
from ..ir.interpreter import Cursor
from ..ir.names import pick_layers
from ..report import Row
from ..support import ranks
from ..support.inputs import Model
from .hessian import Blocking
from .journal import Journal
from .objective import Example
from .problem import LayerProblem, LayerStep
from .ranges import on_grids


class Pipeline:
    """A layer that is called several times goes by the name of its first call."""

    def __init__(self, samples: Samples, patterns: Sequence[str] | None, budget: int) -> None:
        self.samples, self.routes = samples, list(samples.examples)
        found = {n: (m.programs[1], x) for m in self.routes[::-1] for n, x in m.calls.items()}
        self.layers = {name: found[name] for name in _merged([m.calls for m in self.routes])}
        self._check_order()
        self.names = ranks.common(self.layers)
        if patterns is not None:
            calls = {x.quantized.name: name for name in self.names for x in self.layers[name][1]}
            chosen = {calls[x] for x in pick_layers(calls, check_names("layers", patterns))}
            self.names = [name for name in self.names if name in chosen]
        ops = {name: self.layers[name][1][0].quantized.op for name in self.names}
        self.blockings = {name: Blocking.within(budget, name, op) for name, op in ops.items()}
        needs = [blocking.bytes_needed(ops[name]) for name, blocking in self.blockings.items()]
        samples.store.reserve(max(needs, default=0))
        self.edits: dict[str, Block | Grid] = {}

    def problem(self, name: str, steps: Sequence[type[LayerStep]]) -> LayerProblem:
        return LayerProblem(*self.layers[name], steps, self.blockings[name])

    def fit_layer(self, name: str, steps: Sequence[type[LayerStep]], journal: Journal) -> list[Row]:
        """A row for each of its calls."""
        samples, shortcuts = self.samples, any(step.follows_shortcuts for step in steps)
        fitted = functools.partial(self.examples, name, samples.chosen(False), shortcuts)
        holdout = functools.partial(self.examples, name, samples.chosen(True), shortcuts)
        problem = self.problem(name, steps)
        solve = functools.partial(
            problem.solve, fitted, holdout if samples.held_out_count else None
        )
        changes, row = journal.keep(name, solve)
        self.take_blocks(name, {} if changes is None else problem.blocks_with(changes))
        note = row["note"] or f"calibrated together with {name!r}"
        return [row, *(row | {"name": x.name, "note": note} for x in problem.matches[1:])]

    def labelled(self, row: Row) -> Row:
        """A layer's name is in the model's own words already."""
        found = (x.programs[1].quantizers.get(row["name"]) for x in self.routes)
        label = next((match.label for match in found if match), row["name"])
        return {"name": row["name"], "label": label} | row

    def take_blocks(self, name: str, blocks: dict[str, Block]) -> None:
        self.edits |= blocks
        self.override(name, {call: (x.weight, x.bias) for call, x in blocks.items()})

    def take_grids(self, grids: dict[str, Grid]) -> None:
        self.edits |= grids
        for models in self.routes:
            models.quantized.overrides.on_activation = on_grids(grids)

    def override(self, name: str, tensors: dict[str, tuple[Tensor, Tensor | None]]) -> None:
        """Later layers get their inputs from this one with these weights and biases, by call."""
        for models in self.routes if tensors else ():
            for match in (pair.quantized for pair in models.calls.get(name, ())):
                weight, bias = tensors.get(match.name, tensors[name])
                models.quantized.overrides.arguments[match.node] = {"weight": weight, "bias": bias}

    def examples(self, name: str, batches: list[Batch], shortcuts: bool) -> Iterator[Example]:
        """The batches at each call of a layer. They stay before it, so this can be asked again."""
        for batch in batches:
            calls = batch.models.calls.get(name, [])
            sizes = [math.prod(pair.quantized.node.shape or ()) for pair in calls]
            waiting = self.samples.waiting(batch, len(calls))
            for cursors, pair, size in zip(waiting, calls, sizes, strict=True):
                share = batch.size / self.samples.fitted_count * (size / (sum(sizes) or 1) or 1)
                if example := _example(batch, pair, cursors, shortcuts, share):
                    yield example

    def write(self, model: Model) -> None:
        """Into a fresh copy of the quantized model."""
        left = dict(self.edits)
        for models, inputs in self.samples.examples.items():
            known = models.programs[1] if len(left) == len(self.edits) else None
            names = [*models.pairs, *models.programs[1].quantizers]
            if edits := {name: left.pop(name) for name in names if name in left}:
                write_edits(model, edits, inputs, known)

    def _check_order(self) -> None:
        pairs = [calls[0] for _, calls in self.layers.values()]
        swapped = any(p.reference.layer.grid and not p.quantized.layer.grid for p in pairs)
        has_quantizers = any(models.programs[1].quantizers for models in self.routes)
        if swapped or not (has_quantizers or any(pair.is_quantized() for pair in pairs)):
            raise ExtractionError(
                "Nothing is quantized in the second model. Pass the float model first, then the "
                "one that nncf.quantize or convert_pt2e returned."
            )


def _example(
    batch: Batch, pair: LayerPair, cursors: tuple[Cursor, Cursor], shortcuts: bool, share: float
) -> Example | None:
    models, (first, second) = batch.models, cursors
    x = models.quantized.input(second, pair.quantized.node)
    if x is None or not x.numel():
        return None
    y = drift = None
    x_float = models.reference.input(first, pair.reference.node)
    if x_float is not None and not pair.routed and x_float.shape == x.shape:
        y = models.reference.peek(first, pair.reference.node)
        if shortcuts and (ends := pair.shortcuts):
            drift = first.values[ends[0].index].to(x) - second.values[ends[1].index]
    for tensor in (x, y):  # Padding may hold anything.
        if tensor is not None and (
            batch.mask is None or not pair.counted(tensor, batch.mask).isfinite().all()
        ):
            check_finite(tensor, batch.label, f"at {pair.quantized.name!r}")
    return Example(pair.quantized.name, x, y, drift, batch.mask, batch.seed, share)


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
