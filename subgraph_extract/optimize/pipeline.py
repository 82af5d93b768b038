"""Takes the samples through a model's layers together, so that each layer runs about once."""

import copy
import functools
import math
from collections.abc import Collection, Iterator, Sequence

import torch.nn.functional as F
from torch import Tensor

from ..analysis.layer_pair import LayerPair
from ..analysis.model_pair import ModelPair
from ..analysis.outputs import check_finite
from ..analysis.samples import Batch, Side
from ..analysis.workspace import Workspace
from ..errors import ExtractionError, check_names
from ..extract.block import Block
from ..extract.placement import Placement
from ..ir.interpreter import Cursor
from ..ir.names import pick_layers
from ..report import Row
from ..support import ranks
from ..support.data import tensors_of
from ..support.trees import map_tensors
from .hessian import Blocking
from .journal import Journal
from .objective import LEAST_ROWS, Example
from .problem import LayerProblem, LayerStep


class Pipeline:
    """A layer that is called several times goes by the name of its first call."""

    def __init__(
        self, workspace: Workspace, placement: Placement, patterns: Sequence[str] | None
    ) -> None:
        self.workspace, self.fitted = workspace, workspace.samples.on(Side.FIT)
        self.pairs = {x: copy.copy(workspace.pair(placement, x)) for x in workspace.routes}
        for models in self.pairs.values():
            models.quantized = models.quantized.overridden()
        routes = list(self.pairs.values())
        found = {n: (m.quantized.program, x) for m in routes[::-1] for n, x in m.calls.items()}
        self.layers = {name: found[name] for name in _merged([m.calls for m in routes])}
        self.names = ranks.common(self.layers)
        if patterns is not None:
            calls = {x.quantized.name: name for name in self.names for x in self.layers[name][1]}
            chosen = {calls[x] for x in pick_layers(calls, check_names("layers", patterns))}
            self.names = [name for name in self.names if name in chosen]
        ops = {name: self.layers[name][1][0].quantized.op for name in self.names}
        self.blockings = {k: Blocking.within(workspace.memory_budget, k, x) for k, x in ops.items()}
        self.bytes_needed = max(
            (self.blockings[k].bytes_needed(x) for k, x in ops.items()), default=0
        )
        self.blocks: dict[str, Block] = {}
        self._fitted_count, self._forks = workspace.samples.count(Side.FIT), dict[Batch, int]()

    def augment(self) -> None:
        """Where a layer gets few positions, colour images are also fitted flipped and enlarged."""
        if not any(ranks.gather(any(map(self._has_few_rows, self.pairs.values())))):
            return
        for batch in [x for x in self.fitted if x.mask is None and _is_images(x)]:
            for change in (lambda images: images.flip(3), _enlarged):
                inputs = map_tensors(batch.load(), change)
                self.fitted.append(self.workspace.samples.add(inputs, batch.label))
        self._fitted_count = sum(ranks.gather(sum(batch.size for batch in self.fitted)))

    def problem(self, name: str, steps: Sequence[type[LayerStep]]) -> LayerProblem:
        return LayerProblem(*self.layers[name], steps, self.blockings[name])

    def fit_layer(self, name: str, steps: Sequence[type[LayerStep]], journal: Journal) -> list[Row]:
        """A row for each of its calls."""
        samples, shortcuts = self.workspace.samples, any(x.follows_shortcuts for x in steps)
        fitted = functools.partial(self.examples, name, self.fitted, shortcuts)
        holdout = functools.partial(self.examples, name, samples.on(Side.CHOOSE), shortcuts)
        problem = self.problem(name, steps)
        solve = functools.partial(
            problem.solve, fitted, holdout if samples.count(Side.CHOOSE) else None
        )
        changes, row = journal.keep(name, solve)
        blocks = {} if changes is None else problem.blocks_with(changes)
        self.blocks |= blocks
        self.override(name, {call: (x.weight, x.bias) for call, x in blocks.items()})
        note = row["note"] or f"calibrated together with {name!r}"
        others = ({"name": x.name, "label": x.name, "note": note} for x in problem.matches[1:])
        return [row, *(row | other for other in others)]

    def override(self, name: str, tensors: dict[str, tuple[Tensor, Tensor | None]]) -> None:
        """Later layers get their inputs from this one with these weights and biases, by call."""
        for models in self.pairs.values() if tensors else ():
            for match in (pair.quantized for pair in models.calls.get(name, ())):
                weight, bias = tensors.get(match.name, tensors[name])
                models.quantized.overrides.arguments[match.node] = {"weight": weight, "bias": bias}

    def examples(self, name: str, batches: list[Batch], shortcuts: bool) -> Iterator[Example]:
        """The batches at each call of a layer. They stay before it, so this can be asked again."""
        for batch in batches:
            models = self.pairs[self.workspace.route(batch)]
            calls = models.calls.get(name, [])
            sizes = [math.prod(pair.quantized.node.shape or ()) for pair in calls]
            waiting = self._waiting(batch, models, len(calls))
            for cursors, pair, size in zip(waiting, calls, sizes, strict=True):
                share = batch.size / self._fitted_count * (size / (sum(sizes) or 1) or 1)
                if example := _example(batch, models, pair, cursors, shortcuts, share):
                    yield example

    def _waiting(self, batch: Batch, models: ModelPair, calls: int) -> Iterator[Sequence[Cursor]]:
        """A batch where it stopped in the float model and in the quantized one, for each call.

        The first call's cursors must stay before it. So each later call has its own, forked from
        those of the call before, which go on to the next layer if that is called as often.
        """
        store, earlier = self.workspace.store, None
        for number in range(max(calls, 1), self._forks.get(batch, 1)):
            store.drop((batch, number))
        self._forks[batch] = max(calls, 1)
        for key in ((batch, number) for number in range(calls)):
            cursors: Sequence[Cursor] = (
                [Cursor(**x) for x in store.peek(key)] if key in store else ()
            )
            if earlier is None:
                cursors = cursors or models.start(batch.load())
            elif not cursors or cursors[1].position <= earlier[1].position:
                cursors = copy.deepcopy(earlier)
            yield (earlier := cursors)
            store.put(key, [vars(cursor) for cursor in cursors])

    def _has_few_rows(self, models: ModelPair) -> bool:
        """As a CNN's last layers have. One that gets one for each sample does not count."""
        samples = (models.quantized.tape.inputs[0].shape or (1,))[0]
        layers = (pair.quantized for pair in models.pairs.values())
        rows = (math.prod(x.node.shape or ()) / x.op.channels / samples for x in layers)
        return any(1 < count < LEAST_ROWS / self._fitted_count for count in rows)


def check_is_quantized(workspace: Workspace) -> None:
    pairs = [pair for route in workspace.routes for pair in route.pairs.values()]
    swapped = any(p.reference.layer.grid and not p.quantized.layer.grid for p in pairs)
    has_quantizers = any(route.quantized.program.quantizers for route in workspace.routes)
    if swapped or not (has_quantizers or any(pair.is_quantized() for pair in pairs)):
        raise ExtractionError(
            "Nothing is quantized in the second model. Pass the float model first, then the "
            "one that nncf.quantize or convert_pt2e returned."
        )


def _example(
    batch: Batch,
    models: ModelPair,
    pair: LayerPair,
    cursors: Sequence[Cursor],
    shortcuts: bool,
    share: float,
) -> Example | None:
    first, second = cursors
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


def _is_images(batch: Batch) -> bool:
    first, *others = tensors_of(batch.load())
    return not others and first.dim() == 4 and first.is_floating_point() and first.shape[1] == 3


def _enlarged(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    middle = images[..., height // 12 : height - height // 12, width // 12 : width - width // 12]
    return F.interpolate(middle.float(), (height, width), mode="bicubic").to(images.dtype)
