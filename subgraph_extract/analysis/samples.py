"""Divides the data between the ranks, and into what is fitted and what is held out."""

from __future__ import annotations

import copy
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ExtractionError
from ..extract.extraction import source_of
from ..ir.interpreter import Cursor
from ..optimize.objective import LEAST_ROWS
from ..support import ranks
from ..support.data import bytes_of, labelled, rows_of, size_of, tensors_of
from ..support.inputs import Inputs, Model
from ..support.memory import raise_if_out_of_memory
from ..support.models import EXAMPLE, copy_of
from ..support.store import Store
from ..support.trees import map_tensors
from .model_pair import ModelPair, TraceCache
from .positions import MaskFunction, mask_of

_ENOUGH_BATCHES = 4
"""With fewer, samples are held out from within a batch."""


@dataclass(eq=False)
class Batch:
    key: str
    label: str
    """What to call it in a message."""
    size: int
    seed: int
    """From its content, so that results do not depend on which rank gets it."""
    mask: Tensor | None
    models: ModelPair
    held_out: bool = False
    augmented: bool = False
    forks: int = 1
    """How many pairs of cursors it has waiting."""


class Samples:
    """All the batches go through both models together, and wait at each layer."""

    def __init__(self, traces: TraceCache, store: Store, mask: MaskFunction) -> None:
        self.traces, self.store, self._mask = traces, store, mask
        self.batches: list[Batch] = []
        self.examples: dict[ModelPair, Any] = {}
        """A batch for each route that was seen."""
        self.fitted_count = self.held_out_count = 0
        self._keys = map(str, itertools.count())

    def load(
        self,
        data: Iterator[Inputs],
        validation: Iterator[Inputs] | None,
        augment: bool,
        enough: int = 16,
    ) -> None:
        """With `augment`, images are also fitted flipped and enlarged, if they are too few."""
        self._read(data, held_out=False)
        self._has_validation = validation is not None
        if validation is None:
            self._hold_out(enough)
        else:
            self._read(validation, held_out=True)
        self._count()
        if augment and any(ranks.gather(self._are_few())):
            self._augment()
            self._count()

    def chosen(self, held_out: bool) -> list[Batch]:
        return [batch for batch in self.batches if batch.held_out == held_out]

    def judges(self) -> list[Batch]:
        """Those held out, or else the fitted ones."""
        return self.chosen(held_out=self.held_out_count > 0)

    def measured_on(self) -> dict[str, Any]:
        """For a report's summary."""
        where = "validation_data" if self._has_validation else "samples held out"
        return {
            "measured_on": where
            if self.held_out_count
            else "the fitted samples: there were too few",
            "samples_measured": self.held_out_count or self.fitted_count,
        }

    def copy_of(self, model: Model) -> Any:
        """It remembers the shapes of its inputs, so that it can be saved."""
        if isinstance(model, torch.export.ExportedProgram):
            return copy.deepcopy(model)
        result = copy_of(source_of(model))
        vars(result)[EXAMPLE] = next(iter(self.examples)).quantized.tape.example
        return result

    def inputs(self, batch: Batch) -> Any:
        return self.store.peek(f"{batch.key}.input")

    def waiting(self, batch: Batch, calls: int) -> Iterator[tuple[Cursor, Cursor]]:
        """A batch where it stopped in the float model and in the quantized one, for each call.

        The first call's cursors must stay before it. So each later call has its own, forked from
        those of the call before, which go on to the next layer if that is called as often.
        """
        keys = [f"{batch.key}.{number}" for number in range(calls)]
        for number in range(max(calls, 1), batch.forks):
            self.store.take(f"{batch.key}.{number}")
        batch.forks, earlier = max(calls, 1), None
        for key in keys:
            cursors = tuple(Cursor(**x) for x in self.store.take(key)) if key in self.store else ()
            if earlier is None:
                cursors = cursors or batch.models.start(self.inputs(batch))
            elif not cursors or cursors[1].position <= earlier[1].position:
                cursors = copy.deepcopy(earlier)
            yield (earlier := (cursors[0], cursors[1]))
            self.store.put(key, [vars(cursor) for cursor in cursors])

    def _read(self, data: Iterator[Inputs], held_out: bool) -> None:
        """Ranks that all start with the same batch have the same data, and divide it."""
        same = None
        for number, (label, inputs) in enumerate(
            labelled(data, "validation batch" if held_out else "batch")
        ):
            if same is None:
                same = len(set(ranks.gather(_checksum(inputs)))) == 1
                self.examples.setdefault(self.traces(inputs), inputs)
                # What the ranks found on different batches may differ in the last digits.
                self.traces.adopt(ranks.gather(self.traces.rescalings_on_cpu())[0])
            if not same or number % ranks.size() == ranks.rank():
                self._add(inputs, label, held_out)

    def _add(self, inputs: Inputs, label: str, held_out: bool, mask: Tensor | None = None) -> None:
        inputs = map_tensors(inputs, lambda x: x.detach().clone())  # A loader may reuse its buffer.
        models, key = self.traces(inputs), next(self._keys)
        self.examples.setdefault(models, inputs)
        mask = mask_of(inputs, self._mask) if mask is None else mask
        self.batches.append(
            Batch(key, label, size_of(inputs), _checksum(inputs), mask, models, held_out)
        )
        self.store.put(f"{key}.input", inputs)

    def _count(self) -> None:
        sizes = [sum(batch.size for batch in self.chosen(held_out)) for held_out in (False, True)]
        self.fitted_count, self.held_out_count = map(sum, zip(*ranks.gather(sizes), strict=True))

    def _are_few(self) -> bool:
        """Whether a layer gets fewer positions than it could use, as a CNN's last ones do.

        A layer that gets one for each sample never has enough, and does not count.
        """
        for models, inputs in self.examples.items():
            for layer in (pair.quantized for pair in models.pairs.values()):
                rows = math.prod(layer.node.shape or ()) / layer.op.channels / size_of(inputs)
                if rows > 1 and rows * self.fitted_count < LEAST_ROWS:
                    return True
        return False

    def _augment(self) -> None:
        for batch in self.chosen(held_out=False):
            if _is_images(inputs := self.inputs(batch)) and batch.mask is None:
                for change in (_flipped, _enlarged):
                    self._add(map_tensors(inputs, change), batch.label, held_out=False)
                    self.batches[-1].augmented = True

    def _hold_out(self, enough: int) -> None:
        """A quarter of the samples, or an eighth where that is `enough`."""
        mine = [(b.seed, ranks.rank(), number, b.size) for number, b in enumerate(self.batches)]
        everyones = sorted(entry for entries in ranks.gather(mine) for entry in entries)
        total = sum(entry[-1] for entry in everyones)
        wanted = min(total // 4, max(enough, total // 8))
        for _, rank, number, size in (
            everyones[:-1] if len(everyones) >= _ENOUGH_BATCHES else everyones[:1]
        ):
            if wanted > 0 and rank == ranks.rank():
                batch = self.batches[number]
                if (
                    len(everyones) >= _ENOUGH_BATCHES
                    or size <= wanted
                    or not self._split(batch, wanted)
                ):
                    batch.held_out = len(everyones) > 1
            wanted -= size

    def _split(self, batch: Batch, count: int) -> bool:
        """Returns whether the models take parts of a batch."""
        inputs = self.inputs(batch)
        parts = {True: slice(count), False: slice(count, None)}

        pieces = {held_out: rows_of(inputs, rows) for held_out, rows in parts.items()}
        try:
            for piece in pieces.values():
                self.traces(piece)
        except ExtractionError as error:
            raise_if_out_of_memory(error)
            return False
        self.batches.remove(batch)
        self.store.take(f"{batch.key}.input")
        for held_out, piece in pieces.items():
            label = batch.label if held_out else f"{batch.label}, after its first {count},"
            self._add(
                piece, label, held_out, None if batch.mask is None else batch.mask[parts[held_out]]
            )
        return True


def _checksum(inputs: Inputs) -> int:
    checksum = 0
    for tensor in tensors_of(inputs):
        checksum = zlib.crc32(bytes_of(tensor), checksum)
    return checksum


def _is_images(inputs: Inputs) -> bool:
    first, *others = tensors_of(inputs)
    return not others and first.dim() == 4 and first.is_floating_point() and first.shape[1] == 3


def _flipped(images: Tensor) -> Tensor:
    return images.flip(3)


def _enlarged(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    middle = images[..., height // 12 : height - height // 12, width // 12 : width - width // 12]
    return F.interpolate(middle.float(), (height, width), mode="bicubic").to(images.dtype)
