"""Goes through a model stage by stage, and carries the activations along, for a script to train."""

import dataclasses
import inspect
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..analysis.model_pair import ModelPair
from ..analysis.positions import MaskFunction
from ..analysis.replay import Replay
from ..analysis.workspace import MEMORY_BUDGET, Workspace
from ..errors import ExtractionError, check_names
from ..extract.extraction import program_without_branches, source_of
from ..extract.model_editor import ModelEditor
from ..extract.place import as_graph
from ..extract.placement import Edit, Entry, History, Placement
from ..extract.region import Region
from ..extract.region_edits import region_edits
from ..ir.cut import Cut
from ..ir.interpreter import Cursor, evaluate
from ..ir.layers import consumers
from ..ir.node import Node
from ..ir.program import Program
from ..support import ranks
from ..support.data import Transform, batches
from ..support.inputs import Data, Inputs, Model, form_of
from ..support.memory import on_out_of_memory
from ..support.models import copy_of
from ..support.state import measuring
from ..support.store import Store
from .stages import Span, for_all_sizes, named_spans, natural_spans


class Stage(NamedTuple):
    name: str
    region: nn.Module
    """It has the stage's quantizers. Changes to its tensors are kept."""
    batches: Sequence[tuple[tuple[Tensor, ...], Any]]
    """Each has what the edited stages before it give, and what the float model has after it."""
    masks: Sequence[Tensor | None]
    """For each batch: true where a position is no padding, or `None` if all count."""


@on_out_of_memory("memory_budget or the size of each batch")
@measuring
def blockwise(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    names: Sequence[str] | None = None,
    transform: Transform = None,
    mask: MaskFunction = None,
    memory_budget: int = MEMORY_BUDGET,
    progress: bool = True,
) -> "Blockwise":
    """The stages to iterate over. Afterwards, its `model` is an edited copy of the quantized one.

    By default a stage ends where one tensor carries all the data. `names` are modules, or globs
    of them, to take as the stages instead. Activations beyond `memory_budget` bytes wait on disk.
    """
    names = None if names is None else check_names("names", names)
    items = batches(source_of(float_model), data, transform)
    workspace = Workspace(
        float_model, _trainable(quantized_model, first := next(items)), mask, 0, True
    )
    store, forms, routes = Store(memory_budget), set[str](), list[ModelPair]()
    masks: list[Tensor | None] = []
    for number, batch in enumerate(workspace.stream(itertools.chain([first], items), None)):
        routes.append(workspace.route(batch))
        if (models := routes[0]) is not routes[-1] and _calls(models) != _calls(routes[-1]):
            raise ExtractionError(
                f"The model takes another way for {batch.label} than for the first, so they have "
                "no stages in common. Give all batches one size, and one branch."
            )
        masks.append(batch.mask)
        forms.add(form_of(batch.load()))
        for side, cursor in enumerate(models.start(batch.load())):
            store.put((number, side), vars(cursor))
    spans = named_spans(models, names) if names else list(natural_spans(models, len(forms) > 1))
    if len(forms) > 1:
        tapes = [x.quantized.tape for x in dict.fromkeys(routes)]
        spans = [for_all_sizes(span, tapes) for span in spans]
    return Blockwise(models, spans, store, masks, progress)


class Blockwise:
    """It can be gone through once."""

    def __init__(
        self,
        models: ModelPair,
        spans: list[Span],
        store: Store,
        masks: list[Tensor | None],
        shown: bool,
    ) -> None:
        self._spans, self._store, self._masks = spans, store, masks
        targets = {node: span.target_stop for span in spans for node in span.targets}
        inputs = {node: span.start for span in spans for node in span.cut.inputs}
        self._reference = _serving(models.reference.program, targets)
        self._quantized = _serving(models.quantized.program, inputs)
        self._nodes = {node.name: node for node in models.quantized.tape.nodes}
        self._result = copy_of(source_of(models.quantized.program))
        self._editor = ModelEditor(self._result, [])
        self._edits: dict[Node, Tensor] = {}
        self._open: Region | None = None
        self._stages = self._run(shown)

    def __len__(self) -> int:
        return len(self._spans)

    def __iter__(self) -> Iterator[Stage]:
        if inspect.getgeneratorstate(self._stages) == inspect.GEN_CLOSED:
            raise ExtractionError("The stages are used up. Call blockwise again, on their model.")
        return self._stages

    @property
    def model(self) -> nn.Module:
        """With all the changes so far."""
        self._keep_changes()
        return self._result

    def _run(self, shown: bool) -> Generator[Stage, None, None]:
        with self._store:
            for span in ranks.with_progress(self._spans, "Stages", shown, "stage"):
                self._advance(span)
                self._open = Region(self._current(span))
                served = _Batches(self._store, len(self._masks), span)
                yield Stage(span.name, self._open, served, self._masks)
                self._keep_changes()
                self._open, served.is_over = None, True

    def _current(self, span: Span) -> Cut:
        """A tensor that an earlier stage uses too has its value from there, and does not train."""

        def current(node: Node) -> Node:
            users = consumers(self._quantized.tape, node) if node.parameter else ()
            if node not in self._edits and all(x.index >= span.start for x in users):
                return node
            return dataclasses.replace(
                node, parameter=False, value=self._edits.get(node, node.value)
            )

        return dataclasses.replace(span.cut, nodes=list(map(current, span.cut.nodes)))

    @on_out_of_memory("memory_budget or the size of each batch")
    @measuring
    def _advance(self, span: Span) -> None:
        """The float model to the stage's end, and the quantized one to its start."""
        replays, stops = (self._reference, self._quantized), (span.target_stop, span.start)
        for number in range(len(self._masks)):
            for side, (replay, stop) in enumerate(zip(replays, stops, strict=True)):
                replay.run_to(cursor := Cursor(**self._store.peek((number, side))), stop)
                self._store.put((number, side), vars(cursor))

    @measuring
    def _keep_changes(self) -> None:
        if self._open is None:
            return
        edits = region_edits(self._nodes, self._open)
        self._edits |= edits
        self._editor.tensors(edits)
        self._editor.finish()
        self._editor.undo.clear()
        _refresh(self._quantized, edits, self._edits)


class _Batches(Sequence[Any]):
    def __init__(self, store: Store, count: int, span: Span) -> None:
        self._store, self._count, self._span, self.is_over = store, count, span, False

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(number := range(self._count)[index], range):
            return [self[each] for each in number]
        if self.is_over:
            raise ExtractionError(
                f"The activations have moved on from {self._span.name!r}. Use a stage's batches "
                "before you ask for the next stage."
            )
        theirs, ours = (self._store.peek((number, side))["values"] for side in (0, 1))
        inputs = tuple(torch.as_tensor(ours[x.index]).clone() for x in self._span.cut.inputs)
        targets = tuple(theirs[x.index].to(inputs[0].device, copy=True) for x in self._span.targets)
        return inputs, targets if targets[1:] else targets[0]


def _serving(program: Program, stops: dict[Node, int]) -> Replay:
    """It has each of these nodes at its stop, also one that a stage only passes on."""
    replay = Replay(program, stops)
    replay.interpreter.keep_until({node.index: stop for node, stop in stops.items()})
    return replay


def _refresh(replay: Replay, changed: dict[Node, Tensor], edits: dict[Node, Tensor]) -> None:
    """Computes anew the constants that come from those that have changed."""
    pending, seen = list(changed), set(changed)
    while pending:
        if (node := pending.pop()).index in replay.constants:
            replay.constants[node.index] = evaluate(node, edits)
        fresh = {x for x in replay.tape.users[node.index] if not x.depends} - seen
        pending, seen = pending + list(fresh), seen | fresh


def _calls(models: ModelPair) -> str:
    """An exported model is read again for each size, and mostly makes the same calls."""
    nodes = (*models.reference.tape.nodes, *models.quantized.tape.nodes)
    return repr([(x.name, x.args, x.kwargs, x.depends or x.shape) for x in nodes])


def _trainable(model: Model, example: Inputs) -> Model:
    """No gradient passes real integers, as a converted model has. It gets our own quantizers."""
    program = program_without_branches(model, example)
    matches = program.quantizers.values()
    if not any(x.sites[0].integers is not None for x in matches):
        return model
    grids = ((x, x.quantizer.grid) for x in matches if x.tensor is None or x.tensor is x.uses[0][1])
    entries = [Entry(x.name, grid, is_trainable=x.role != "bias") for x, grid in grids if grid]
    return as_graph(program, example, Placement(History.of(source_of(model)), (Edit(entries),)))
