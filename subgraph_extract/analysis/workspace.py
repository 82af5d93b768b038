"""What every step works on: both models' tapes, their pairing, the data and the float outputs."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..extract.extraction import source_of
from ..extract.place import as_graph, placed, written_back
from ..extract.placement import Edit, History, Placement, Rescaling
from ..extract.placing import edited
from ..frontends import result_of
from ..ir.graph_model import GraphModel
from ..ir.node import Tape
from ..ir.program import Program
from ..support import ranks
from ..support.data import Transform, batches, labelled, size_of
from ..support.inputs import Data, Inputs, Model
from ..support.memory import ignoring
from ..support.models import device_of
from ..support.store import Store
from ..support.trees import map_tensors
from .batch_axis import keeps_ranks
from .model_pair import ModelPair
from .outputs import OutputMeter
from .positions import MaskFunction, mask_of
from .recordings import Recordings
from .samples import Batch, Samples, Side, batch_of, first_samples

Run = Callable[[Batch], list[Tensor]]
"""Gives some model's outputs for a batch."""
MEMORY_BUDGET = 2**31


class Workspace:
    """A route is one way through both models, as they were given.

    With `without_branches`, it records them as for export, so that one route serves all batches.
    """

    def __init__(
        self,
        float_model: Model,
        quantized_model: Model,
        mask: MaskFunction = None,
        memory_budget: int = MEMORY_BUDGET,
        without_branches: bool = False,
    ) -> None:
        self.memory_budget, self._mask = memory_budget, mask
        self._without_branches = without_branches
        self.store = Store(memory_budget)
        self.samples = Samples(self.store, mask)
        self.float_model = float_model
        self.reference = Recordings(source_of(float_model), without_branches)
        self._recordings, self.start = [self.reference], Placement(History())
        self._routes: dict[tuple[Program, Program], ModelPair] = {}
        self._route_of = weakref.WeakKeyDictionary[Batch, ModelPair]()
        self._results: dict[Tape, Any] = {}
        self._rescalings: dict[str, Rescaling] = {}
        self._programs = weakref.WeakKeyDictionary[Edit, dict[Program, Program]]()
        self._last: tuple[Placement, dict[ModelPair, ModelPair]] = self.start, {}
        if quantized_model is not None:
            self.adopt(quantized_model)

    def adopt(self, quantized_model: Model) -> None:
        """It may come after the data, if it is made from the samples to fit. It may be the float
        model itself, which placements then quantize.
        """
        self.source, self.quantized = quantized_model, self.reference
        if quantized_model is not self.float_model:
            self.quantized = Recordings(source_of(quantized_model), self._without_branches)
        module = self.quantized.model
        self._recordings.append(self.quantized)
        is_exported = isinstance(quantized_model, torch.export.ExportedProgram)
        self.start = Placement(history := History.of(quantized_model if is_exported else module))
        self._rescalings = {k: x.to(device_of(module)) for k, x in history.rescalings.items()}

    def stream(self, data: Data, transform: Transform) -> Iterator[Batch]:
        """For calls that only measure. Nothing is kept, and no other rank takes part."""
        for label, inputs in labelled(batches(self.reference.model, data, transform)):
            yield batch_of(inputs, label, mask_of(inputs, self._mask))

    @contextlib.contextmanager
    def loaded(
        self,
        data: Data,
        validation_data: Data,
        transform: Transform,
        sides: list[Side],
        for_a_verdict: bool = False,
    ) -> Iterator[None]:
        """`sides` are those to hold out. All ranks must do the same in this block."""
        self.samples.is_for_a_verdict = for_a_verdict
        read = functools.partial(batches, self.reference.model, transform=transform)
        given = read(data), None if validation_data is None else read(validation_data)
        with ranks.together(device_of(self._recordings[-1].model)), self.store:
            self.samples.load(*given, sides, self.start.history.fitted_on, self.accepts)
            yield

    @functools.cached_property
    def routes(self) -> list[ModelPair]:
        """Of the loaded batches. The first is that of the first batch."""
        first = self._route(self.samples.first)
        # What the ranks found on different batches may differ in the last digits.
        found = ranks.gather(
            {name: x.to(torch.device("cpu")) for name, x in self._rescalings.items()}
        )
        self._rescalings |= {k: x.to(device_of(self.quantized.model)) for k, x in found[0].items()}
        first.find_rescalings(self.samples.first, self._rescalings)
        return list(dict.fromkeys([first, *map(self.route, self.samples.batches)]))

    def route(self, batch: Batch) -> ModelPair:
        if batch not in self._route_of:
            self._route_of[batch] = self._route(batch.load())
        return self._route_of[batch]

    def first_to_fit(self, count: int, route: ModelPair) -> Iterator[Batch]:
        """Batches to fit that take this route, as many as it takes to have so many samples."""
        return first_samples(
            (x for x in self.samples.on(Side.FIT) if self.route(x) is route), count
        )

    def program(self, placement: Placement, route: ModelPair | None = None) -> Program:
        """The quantized model's, with the placement applied. By default, on the first route."""
        program = (route or self.routes[0]).quantized.program
        for edit in placement.edits:
            known = self._programs.setdefault(edit, {})
            program = known.get(program) or known.setdefault(program, edited(program, edit))
        return program

    def pair(self, placement: Placement, route: ModelPair) -> ModelPair:
        if not placement.edits:
            return route
        if self._last[0] is not placement:
            self._last = placement, {}
        if route not in (pairs := self._last[1]):
            pairs[route] = ModelPair(route.reference.program, self.program(placement, route))
            for name, pair in pairs[route].pairs.items():
                known = placement.history.rescalings.get(name) or self._rescalings[name]
                pair.rescaling = known.to(device_of(self.quantized.model))
        return pairs[route]

    def expected(self, batch: Batch) -> list[Tensor]:
        """The float model's outputs. They are kept for the batches that will be asked again."""
        if (key := (batch, "expected")) in self.store:
            return self.store.peek(key)
        outputs = self.route(batch).float_outputs(batch.load(), batch.label)
        if batch.side is not Side.FIT:
            self.store.put(key, outputs)
        return outputs

    def result(self, batch: Batch, outputs: list[Tensor]) -> Any:
        """The outputs on the CPU, in the float model's kind of result."""
        replay, outputs = self.route(batch).reference, [y.cpu() for y in outputs]
        if len(outputs) != len(replay.outputs):
            return outputs
        if replay.tape not in self._results:
            self._results[replay.tape] = result_of(self.reference.model, batch.load(), replay.tape)
        given = {x.position: y for x, y in zip(replay.outputs.values(), outputs, strict=True)}
        positions = itertools.count()
        return map_tensors(self._results[replay.tape], lambda y: given.get(next(positions), y))

    def replaying(self, placement: Placement) -> Run:
        return lambda batch: self.pair(placement, self.route(batch)).quantized.run(batch.load())

    def calling(self, model: Model) -> Run:
        """The quantized model itself, or one that was made from it."""
        module = source_of(model)
        return lambda batch: self.route(batch).quantized.call(batch.load(), module)

    def score(self, run: Run, batches: Iterable[Batch]) -> OutputMeter:
        """Against the float model, on these batches of every rank."""
        meter = OutputMeter()
        for batch in batches:
            meter.add(
                self.route(batch).reference.outputs, run(batch), self.expected(batch), batch.mask
            )
        return OutputMeter(ranks.gather(meter)) if self.samples.first is not None else meter

    def model(self, placement: Placement, keeps_kind: bool = False) -> Any:
        """The one way out. With `keeps_kind`, it raises what the toolkit cannot store."""
        programs = (route.quantized.program for route in self.routes)
        recordings = {program: self.quantized.examples[program] for program in programs}
        return (written_back if keeps_kind else placed)(self.source, recordings, placement)

    def graph(self, placement: Placement | None) -> GraphModel:
        """On the first route. Without a placement, the float model's."""
        recordings = self.reference if placement is None else self.quantized
        program = recordings(self.samples.first)
        return as_graph(program, recordings.examples[program], placement)

    def _route(self, inputs: Inputs) -> ModelPair:
        if (key := (self.reference(inputs), self.quantized(inputs))) not in self._routes:
            self._routes[key] = ModelPair(*key)
            self._routes[key].find_rescalings(inputs, self._rescalings)
        return self._routes[key]

    def accepts(self, part: Inputs) -> bool:
        """Whether the models take a part of a batch, as they did the first batch."""
        for recordings in self._recordings:
            recordings(self.samples.first)
        with ignoring(ExtractionError):
            is_known = [x(part) is x(self.samples.first) for x in self._recordings]
            if all(is_known) and size_of(part) == 1:
                return keeps_ranks(self.reference(part), part)
            return all(is_known) or not self._without_branches
        return False
