"""The one split of the data: samples to fit, to choose among candidates, and to judge the result.

Samples are ordered by their content. So every call splits the same data alike, on any number of
ranks, and the copies of a sample stay on one side.
"""

import functools
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch import Tensor

from ..errors import ExtractionError
from ..support import ranks
from ..support.data import bytes_of, digest, labelled, rows_of, size_of, tensors_of
from ..support.inputs import Inputs
from ..support.store import Store
from ..support.trees import map_tensors
from .positions import MaskFunction, mask_of


class Side(Enum):
    FIT, CHOOSE, JUDGE = range(3)


_ENOUGH = {Side.CHOOSE: 16, Side.JUDGE: 64}
"""A side gets a quarter of the samples that are left, or an eighth where that is so many."""
_FOR_CALIBRATION = 128
"""Where a verdict is to be given, only so many, or an eighth, do not judge. A quarter choose."""


@dataclass(eq=False)
class Batch:
    load: Callable[[], Inputs]
    label: str
    """What to call it in a message."""
    seed: int
    mask: Tensor | None
    digests: tuple[str, ...] = ()
    """One for each sample."""
    side: Side = Side.FIT

    @property
    def size(self) -> int:
        return len(self.digests)


class Samples:
    """This rank's batches. Those that outgrow the store's budget wait on disk."""

    def __init__(self, store: Store, mask: MaskFunction) -> None:
        self.store, self._mask = store, mask
        self.batches: list[Batch] = []
        self.first: Inputs = None
        """The first inputs that this rank saw, even if it left them to another."""
        self._counts = dict.fromkeys(Side, 0)
        self._origin, self._shortage = "samples held out", "there were too few"
        self.is_for_a_verdict = False
        """Whether nothing may be fitted or chosen on the samples that judge."""
        self.can_judge = False
        """Whether there are such samples, which no earlier call has fitted either."""
        self.also_fitted, self._fitted_sides = list[Batch](), set[Side]()

    def on(self, *sides: Side) -> list[Batch]:
        return [batch for batch in self.batches if batch.side in sides]

    def count(self, side: Side) -> int:
        """On all ranks."""
        return self._counts[side]

    def nearest(self, side: Side) -> Side:
        """It, or with too few samples the next best."""
        return next(x for x in (side, *self.spare_sides, Side.FIT) if self.count(x))

    @property
    def spare_sides(self) -> tuple[Side, ...]:
        """Those that are held out, and that a step may fall back on."""
        return (Side.CHOOSE,) if self.is_for_a_verdict else (Side.CHOOSE, Side.JUDGE)

    def validation_batches(self, side: Side = Side.JUDGE) -> list[Batch]:
        return self.on(self.nearest(side))

    def fitted(self) -> frozenset[str]:
        """The digests of all ranks' samples that are fitted."""
        mine = {x for batch in (*self.on(Side.FIT), *self.also_fitted) for x in batch.digests}
        return frozenset().union(*ranks.gather(mine))

    def check_varied(self) -> None:
        """Ranges that fit one value would clip all real data."""
        found = {
            (position, float(end))
            for batch in self.batches
            for position, x in enumerate(tensors_of(batch.load()))
            if x.numel() and not x.is_complex()
            for end in x.aminmax()
        }
        ends = found.union(*ranks.gather(found))
        if len(ends) == len(dict(ends)):
            raise ExtractionError(
                "The data is constant: each input has one value throughout. Ranges come from the "
                "data, so pass real samples."
            )

    def note_fitted(self, held_out: list[Batch]) -> None:
        """They stay on their sides, as they are the hardest, and reports say so."""
        self.also_fitted += held_out
        self._fitted_sides.update(*ranks.gather({batch.side for batch in held_out}))

    def measured_on(self, side: Side = Side.JUDGE) -> dict[str, Any]:
        """For a report's summary."""
        side = self.nearest(side)
        where = f"the fitted samples: {self._shortage}" if side is Side.FIT else self._origin
        where += ", of which some were unusual, and so were fitted too" * (
            side in self._fitted_sides
        )
        return {"measured_on": where, "samples_measured": self.count(side)}

    def load(
        self,
        data: Iterator[Inputs],
        validation: Iterator[Inputs] | None,
        sides: list[Side],
        fitted_before: Collection[str],
        accepts: Callable[[Inputs], bool],
    ) -> None:
        """`validation` is the first of the `sides` to hold out. A batch is only cut in parts if
        the models `accepts` those.
        """
        self._read(data, "batch")
        given = len(self.batches)
        if validation is not None:
            self._read(validation, "validation batch")
            self._origin = "validation_data"
        fitted, held_out = (_digests(x) for x in (self.batches[:given], self.batches[given:]))
        unseen = {x for row in held_out for x in row} - {x for row in fitted for x in row}
        known = dict.fromkeys(unseen - set(fitted_before) or unseen, sides[0])
        wanted = sides if validation is None else sides[1:]
        if validation is not None and not unseen:
            self.batches, wanted = self.batches[:given], []
            self._shortage = "validation_data has no others"
        divided = functools.partial(_divided, fitted, wanted, fitted_before, self.is_for_a_verdict)
        side_of = known | divided(in_parts=True)
        pieces = (rows_of(x.load(), rows) for x in self.batches for rows in _parts(x, side_of))
        if all(ranks.gather(all(map(accepts, pieces)))):
            self.batches = [part for batch in self.batches for part in self._cut(batch, side_of)]
        else:
            side_of = known | divided(in_parts=False)
            side_of = _whole(fitted + held_out, side_of)
        for batch in self.batches:
            batch.side = side_of.get(batch.digests[0], Side.FIT)
        self._drop_copies(accepts)
        for side in Side:
            self._counts[side] = sum(ranks.gather(sum(batch.size for batch in self.on(side))))
        judged = (x for x, side in side_of.items() if side is self.nearest(Side.JUDGE))
        if was_fitted := any(x in fitted_before for x in judged):
            self._origin += ", which an earlier call fitted"
        self.can_judge = bool(self.count(Side.JUDGE)) and not was_fitted

    def add(self, inputs: Inputs, label: str, mask: Tensor | None = None) -> Batch:
        inputs = map_tensors(inputs, lambda x: x.detach().clone())  # A loader may reuse its buffer.
        mask = mask_of(inputs, self._mask) if mask is None else mask
        batch = batch_of(inputs, label, mask)
        self.store.put(batch, inputs)
        batch.load = functools.partial(self.store.peek, batch)
        return batch

    def _read(self, data: Iterator[Inputs], name: str) -> None:
        """Ranks that all start with the same batch have the same data, and divide it."""
        is_shared = None
        for number, (label, inputs) in enumerate(labelled(data, name)):
            if is_shared is None:
                is_shared = len(set(ranks.gather(_checksum(inputs)))) == 1
            if self.first is None:
                self.first = map_tensors(inputs, lambda x: x.detach().clone())
            if not is_shared or number % ranks.size() == ranks.rank():
                self.batches.append(self.add(inputs, label))

    def _drop_copies(self, accepts: Callable[[Inputs], bool]) -> None:
        """Among the held-out samples, where they would count as more evidence."""
        held_out, self.batches = self.on(Side.CHOOSE, Side.JUDGE), self.on(Side.FIT)
        everyones = ranks.gather({x for batch in held_out for x in batch.digests})
        seen = set[str]().union(*everyones[: ranks.rank()])
        for batch in held_out:
            rows = sorted({x: n for n, x in enumerate(batch.digests) if x not in seen}.values())
            seen.update(batch.digests)
            if 0 < len(rows) < batch.size and accepts(rows_of(batch.load(), rows)):
                self.batches.append(self._part(batch, rows))
            elif rows:
                self.batches.append(batch)

    def _part(self, batch: Batch, rows: list[int]) -> Batch:
        label = f"{batch.label}, from its sample {rows[0]} on," if rows[0] else batch.label
        mask = None if batch.mask is None else batch.mask[rows]
        part = self.add(rows_of(batch.load(), rows), label, mask)
        part.side = batch.side
        return part

    def _cut(self, batch: Batch, side_of: dict[str, Side]) -> list[Batch]:
        if parts := [self._part(batch, rows) for rows in _parts(batch, side_of)]:
            self.store.drop(batch)
        return parts or [batch]


def batch_of(inputs: Inputs, label: str, mask: Tensor | None) -> Batch:
    """A sample is known by its values. Padding does not count, as it varies with the batch."""
    digests = []
    for row in range(size_of(inputs)):
        tensors = tensors_of(rows_of(inputs, [row]))
        if mask is not None and len(mask) == size_of(inputs):
            keep = mask[[row]]
            tensors = [
                x[keep.to(x.device)] if x.shape[: keep.dim()] == keep.shape else x for x in tensors
            ]
        digests.append(digest(tensors)[:16])
    return Batch(lambda: inputs, label, _checksum(inputs), mask, tuple(digests))


def first_samples(batches: Iterable[Batch], count: int) -> Iterator[Batch]:
    """As many batches as it takes to have so many."""
    for batch in batches:
        if count <= 0:
            return
        yield batch
        count -= batch.size


def _digests(batches: list[Batch]) -> list[tuple[str, ...]]:
    """Of all ranks' batches, in the order of their seeds."""
    everyones = ranks.gather([(batch.seed, batch.digests) for batch in batches])
    return [digests for _, digests in sorted(x for each in everyones for x in each)]


def _divided(
    batches: list[tuple[str, ...]],
    sides: list[Side],
    fitted_before: Collection[str],
    for_a_verdict: bool,
    in_parts: bool,
) -> dict[str, Side]:
    """The samples to hold out. What an earlier call fitted only judges if nothing else can."""
    left, side_of = {x for batch in batches for x in batch}, dict[str, Side]()
    for side in sides:
        total, barred = len(left), set(fitted_before if side is sides[0] else ())
        wanted = min(total // 4, max(_ENOUGH[side], total // 8))
        barred = set() if left <= barred else barred
        if for_a_verdict:
            rest = total - max(_FOR_CALIBRATION, total // 8) if side is Side.JUDGE else 0
            wanted = max(total // 4, rest)
        least = (total - wanted) // 4 * for_a_verdict  # Whole batches must not take all.
        for batch in batches:
            free = [x for x in dict.fromkeys(batch) if x in left and x not in barred]
            if in_parts and (for_a_verdict or len(free) > total // 4):
                free = free[: max(wanted, 0)]
            if wanted > 0 and len(left) - len(free) > least:
                side_of |= dict.fromkeys(free, side)
                left, wanted = left.difference(free), wanted - len(free)
    return side_of


def _parts(batch: Batch, side_of: dict[str, Side]) -> list[list[int]]:
    """Its rows on each side, if it is on several."""
    rows: dict[Side | None, list[int]] = {}
    for row, sample in enumerate(batch.digests):
        rows.setdefault(side_of.get(sample), []).append(row)
    return list(rows.values()) if len(rows) > 1 else []


def _whole(batches: list[tuple[str, ...]], side_of: dict[str, Side]) -> dict[str, Side]:
    """A batch that is on several sides is fitted, and so are the copies of its samples."""
    while mixed := {x for row in batches if len({side_of.get(y) for y in row}) > 1 for x in row}:
        side_of = {sample: side for sample, side in side_of.items() if sample not in mixed}
    return side_of


def _checksum(inputs: Inputs) -> int:
    return functools.reduce(lambda total, x: zlib.crc32(bytes_of(x), total), tensors_of(inputs), 0)
