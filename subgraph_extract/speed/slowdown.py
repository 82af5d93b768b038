"""Times layers so that they compare with those of another run, on a machine that others share.

There, a layer's time moves by half from one minute to the next, and each layer's in its own way.
So each is timed in turns with a yardstick that is like it: torch's bare call of the same sizes.
"""

import functools
import statistics
from collections.abc import Mapping

import torch
from torch import Tensor

from ..extract.block import Block
from ..ir.linear_op import LinearOp
from ..report import Row, text_of
from ..support.timing import beside

Rows = Mapping[str, Row]
Pass = tuple[float, float]
"""A layer's seconds, and how many times as long its bare call takes."""
NOISE = 1.25
"""By how much runs may differ."""
_PASSES, _MOST_PASSES = 10, 30
_MOST_LOAD = 2
"""A bare call that slowed down or sped up by more than this is not just on a busy machine."""
_HEAP_BYTES = 31 * 2**20
"""Once it has freed so large a block, glibc keeps smaller ones. Until then, each call of a layer
may wait for new pages, and take ten times as long.
"""


def timed(blocks: Mapping[str, Block], inputs: Mapping[str, Tensor], earlier: Rows) -> Rows:
    """The passes go on while a layer seems slower than it was `earlier`."""
    full, passes = functools.cache(torch.full), {name: list[Pass]() for name in blocks}
    torch.empty(_HEAP_BYTES, dtype=torch.uint8)
    for count in range(1, _MOST_PASSES + 1):
        for name, block in blocks.items():
            x, shapes = inputs[name], (block.op.weight_shape, (block.op.channels,))
            weight, bias = (full(shape, 0.01, dtype=x.dtype, device=x.device) for shape in shapes)
            bare = functools.partial(block.op, block.before_layer(x), weight, bias)
            passes[name].append(beside(functools.partial(block, x), bare, x.device))
        rows = {name: _row(blocks[name], inputs[name], each) for name, each in passes.items()}
        each, total = slowdowns(rows, earlier)
        if count >= _PASSES and max([total, *each.values()]) <= NOISE:
            break
    return rows


def slowdowns(rows: Rows, earlier: Rows) -> tuple[dict[str, float], float]:
    """Of each layer that had this input `earlier`, and of all together, new ones too.

    A layer whose call has changed is taken to bear the same load as most others.
    """
    old = {k: x for k, x in earlier.items() if k in rows and tuple(x["input"]) == rows[k]["input"]}
    if not old:
        return {}, 0.0
    same = (k for k in old if rows[k]["call"] == old[k]["call"])
    ratios = {k: rows[k]["bare_ms"] / old[k]["bare_ms"] for k in same}
    loads = {k: min(max(x, 1 / _MOST_LOAD), _MOST_LOAD) for k, x in ratios.items()}
    usual = statistics.median(loads.values() or [1.0])
    times = {k: row["forward_ms"] / loads.get(k, usual) for k, row in rows.items()}
    total = sum(times.values()) / sum(row["forward_ms"] for row in earlier.values())
    return {k: times[k] / row["forward_ms"] for k, row in old.items()}, total


def _row(block: Block, x: Tensor, passes: list[Pass]) -> Row:
    """The best time, as a busy moment only adds to it, and the yardstick's in its usual ratio."""
    seconds, ratios = zip(*passes, strict=True)
    best = 1e3 * min(seconds)
    bare = best * statistics.median(ratios)
    return {"input": tuple(x.shape), "forward_ms": best, "bare_ms": bare, "call": _text(block.op)}


def _text(op: LinearOp) -> str:
    """Such as "conv2d 64x3x7x7 s2x2 p3x3 d1x1 g1", for stride, padding, dilation and groups."""
    settings = (f"{key[0]}{text_of(x)}" for key, x in op.geometry.items())
    return " ".join([op.kind, text_of(op.weight_shape), *settings])
