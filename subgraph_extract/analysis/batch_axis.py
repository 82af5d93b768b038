"""Samples are taken to lie along the first axis. These runs of a model show where that fails."""

import torch
from torch import Tensor

from ..errors import ExtractionError
from ..ir.program import Program
from ..support.data import tensors_of
from ..support.inputs import Inputs
from ..support.memory import ignoring
from ..support.tolerances import relative_error
from ..support.trees import map_tensors
from .replay import Replay

_UNMOVED = 1e-4


def check_is_batch_first(program: Program, batch: Inputs) -> None:
    """Otherwise steps of time would be split up, timed and counted as samples."""
    is_second = False
    with ignoring(Exception):  # The model need not take the changed batch.
        is_second = not _holds_samples(program, batch, 0) and _holds_samples(program, batch, 1)
    if is_second:
        raise ExtractionError(
            "The model's samples lie along its second axis, as with batch_first=False. Wrap it in "
            "a module that takes and gives them along the first, and pass the data so."
        )


def keeps_ranks(program: Program, part: Inputs) -> bool:
    """Of the outputs. With a bare `squeeze()`, one sample alone loses its batch axis."""
    replay = Replay(program)
    recorded = [len(x.node.shape or ()) for x in replay.outputs.values()]
    return recorded == [y.dim() for y in replay.run(part)]


def _holds_samples(program: Program, batch: Inputs, axis: int) -> bool:
    """Whether a change of the first slice on that axis moves its result, and not the last's."""
    if (size := sum(tensors_of(batch)[0].shape[axis : axis + 1])) < 2:
        return False

    def changed(x: Tensor) -> Tensor:
        order = x.new_tensor([size - 1, *range(1, size)], dtype=torch.int64)
        return x.index_select(axis, order) if x.shape[axis : axis + 1] == (size,) else x

    replay = Replay(program)
    before, after = (replay.run(x)[0].double() for x in (batch, map_tensors(batch, changed)))

    def moves(side: int, index: int) -> bool:
        return relative_error(after.select(side, index), before.select(side, index)) > _UNMOVED

    sides = [n for n in range(axis + 1) if before.shape[n : n + 1] == (size,)]
    return before.shape == after.shape and any(moves(n, 0) and not moves(n, -1) for n in sides)
