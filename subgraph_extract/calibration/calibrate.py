"""Mends a quantized model, layer after layer, against its float twin."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm

from ..analysis.pairing import ModelPair, TraceCache
from ..analysis.sqnr import SQNRMeter
from ..editing.write_back import write_back
from ..errors import ExtractionError, check_choice, check_names
from ..extraction import source_of
from ..graph.interpreter import Cursor
from ..modules.block import Block
from ..report import Report
from ..support import ranks
from ..support.data import Transform, batches, tensors_of
from ..support.models import clone, device_of
from ..support.state import measuring
from ..support.trees import map_tensors
from .layer import LayerCalibrator
from .store import Store


class _Batch(NamedTuple):
    key: str
    twins: ModelPair
    size: int
    seed: int
    """From its content, so that results do not depend on which rank gets it."""


@measuring
def calibrate(
    float_model: Any,
    quantized_model: Any,
    data: Any,
    *,
    steps: Sequence[str] = ("rounding", "bias"),
    transform: Transform = None,
    memory_budget: int = 2**31,
    progress: bool = True,
) -> Any:
    """A copy of the quantized model with better weights and biases, and a `calibration_report`.

    Activations beyond `memory_budget` bytes wait on disk. Under `torch.distributed`, every rank
    must call this, and each gets the same model.
    """
    steps = check_names("steps", steps)
    for step in steps:
        check_choice("Each of steps", step, ("rounding", "bias"))
    reference, quantized = source_of(float_model), source_of(quantized_model)
    with ranks.together(device_of(quantized)), Store(memory_budget) as store:
        run = _Run(TraceCache(reference, quantized), store)
        run.load(batches(reference, data, transform))
        names = tqdm(
            run.names(), "Calibrating", unit="layer", disable=not progress or ranks.rank() > 0
        )
        rows = [run.mend(name, steps) for name in names]
        before, after = run.judge()
        result = _copy(quantized_model, quantized)
        if kept := after >= before:
            run.write(result)
        else:
            undone = {
                "steps": "none",
                "changed": 0.0,
                "note": "undone: the model's output got worse",
            }
            rows = [row | undone for row in rows]
    skipped = next(iter(run.examples)).skipped
    summary = {"output_sqnr_before": before, "output_sqnr_after": after if kept else before}
    vars(result)["calibration_report"] = Report(rows, skipped, **summary)
    return result


def _copy(model: Any, module: nn.Module) -> Any:
    return (
        copy.deepcopy(model) if isinstance(model, torch.export.ExportedProgram) else clone(module)
    )


def _describe(inputs: Any) -> tuple[int, int]:
    """A batch's number of samples, and a checksum of its content."""
    tensors, checksum = tensors_of(inputs), 0
    for tensor in tensors:
        content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
        checksum = zlib.crc32(content.numpy().data, checksum)
    return max(1, sum(tensors[0].shape[:1])), checksum


class _Run:
    """All the batches go through both models together, and wait at each layer."""

    def __init__(self, routes: TraceCache, store: Store) -> None:
        self.routes, self.store = routes, store
        self.batches: list[_Batch] = []
        self.examples: dict[ModelPair, Any] = {}
        self.blocks: dict[str, Block] = {}
        self.samples = 0

    def load(self, data: Iterator[Any]) -> None:
        """Ranks that all start with the same batch have the same data, and divide it."""
        same = None
        for number, inputs in enumerate(data):
            size, seed = _describe(inputs)
            if same is None:
                same = len(set(ranks.gather(seed))) == 1
            mine = not same or number % ranks.size() == ranks.rank()
            if mine or not number:
                self.examples.setdefault(twins := self.routes(inputs), inputs)
            if mine:
                self._admit(_Batch(str(number), twins, size, seed), inputs)
        self.samples = sum(ranks.gather(sum(batch.size for batch in self.batches)))

    def names(self) -> list[str]:
        pairs = {name: pair for twins in self.examples for name, pair in twins.pairs.items()}
        swapped = any(p.reference.layer.grid and not p.quantized.layer.grid for p in pairs.values())
        if swapped or not any(pair.is_quantized() for pair in pairs.values()):
            raise ExtractionError(
                "Nothing is quantized in the second model. Pass the float model first, then the "
                "one that nncf.quantize or convert_pt2e returned."
            )
        lists = ranks.gather(list(pairs))
        return [name for name in lists[0] if all(name in others for others in lists)]

    def mend(self, name: str, steps: Sequence[str]) -> dict[str, Any]:
        routes = [twins for twins in self.examples if name in twins.pairs]
        calibrator = LayerCalibrator(routes[0].pairs[name], steps, self.samples)
        for batch, reference, quantized in self._waiting():
            if pair := batch.twins.pairs.get(name):
                y = batch.twins.reference.output(reference, pair.reference.node)
                x = batch.twins.quantized.input(quantized, pair.quantized.node)
                if x is not None and y is not None and y.numel():
                    calibrator.objective.add(x, y, batch.seed, batch.size)
        block, row = calibrator.solve()
        if block is not None:
            self.blocks[name] = block
            for twins in routes:
                edited = {"weight": block.weight, "bias": block.bias}
                twins.quantized.edited[twins.pairs[name].quantized.node] = edited
        return row

    def judge(self) -> tuple[float, float]:
        """The SQNR of the model's outputs, as it came and as it is now."""
        before, after = SQNRMeter(), SQNRMeter()
        for batch in self.batches:
            reference, quantized = self._take(batch)
            expected, replay = batch.twins.reference.finish(reference), batch.twins.quantized
            after.add_all(replay.finish(quantized), expected)
            edited, replay.edited = replay.edited, {}
            before.add_all(replay.finish(Cursor(self.store.take(f"{batch.key}.input"))), expected)
            replay.edited = edited
        parts = ranks.gather((before.signal, before.noise, after.noise))
        signal, *noises = map(sum, zip(*parts, strict=True))
        return SQNRMeter(signal, noises[0]).sqnr, SQNRMeter(signal, noises[1]).sqnr

    def write(self, model: Any) -> None:
        left = dict(self.blocks)
        for twins, inputs in self.examples.items():
            blocks = {name: left.pop(name) for name in twins.pairs if name in left}
            write_back(model, blocks, example_inputs=inputs)

    def _admit(self, batch: _Batch, inputs: Any) -> None:
        self.batches.append(batch)
        cursors = batch.twins.start(inputs)
        self.store.put(batch.key, [vars(cursor) for cursor in cursors])
        self.store.put(f"{batch.key}.input", map_tensors(cursors[1].values, torch.clone))

    def _take(self, batch: _Batch) -> list[Cursor]:
        return [Cursor(**state) for state in self.store.take(batch.key)]

    def _waiting(self) -> Iterator[tuple[_Batch, Cursor, Cursor]]:
        for batch in self.batches:
            reference, quantized = self._take(batch)
            yield batch, reference, quantized
            self.store.put(batch.key, [vars(reference), vars(quantized)])
