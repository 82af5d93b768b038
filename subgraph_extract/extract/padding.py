"""The padding inside a block."""

import bisect
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..ir.cut import Cut
from ..ir.cuts import cut
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.node import Depends, Node, ancestors
from ..ir.primitives import same_padding
from .region import Region


class SamePad(nn.Module):
    """TensorFlow's "same" padding, at any input size."""

    def __init__(self, kernel: Any, stride: Any, dilation: Any) -> None:
        super().__init__()
        self.geometry = tuple(kernel), tuple(stride), tuple(dilation)

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, same_padding(x.shape, *self.geometry))


def padding_of(match: Match) -> nn.Module | None:
    """All that a block does to its input before the layer: pads, and checks on its size."""
    tape, layer, x = match.tape, match.node, match.input
    if layer.index in tape.same_padded and x.kind != "pad":
        given = evaluate({key: layer.kwargs[key] for key in ("stride", "dilation")})
        return SamePad((match.weight.shape or ())[2:], **given)
    first = tape.calls[match.first.call]
    start = max(first.start, x.index + 1)
    at = bisect.bisect_left(tape.guards, start, key=lambda guard: guard.index)
    checked = at < len(tape.guards) and tape.guards[at].index < layer.index
    measured = [source for source in layer.inputs[1:] if source.depends is Depends.SIZES]
    if not (match.pads or measured or (checked and not first.builtin)):
        return None
    region = cut(tape, [x], [layer.args[0]], start, layer.index, sizes_only=True)
    _pin(region, x, measured)
    needed = match.pads or region.sizes or any(node.kind == "guard" for node in region.nodes)
    return Region(region) if needed else None


def _pin(region: Cut, x: Node, measured: list[Node]) -> None:
    """A weight, stride or padding that was computed from sizes holds only at those sizes."""
    shape = x.shape or ()
    for node in ancestors(measured, lambda source: source.kind == "size"):
        if node.kind == "size":
            axis: Any = node.args[1] if len(node.args) > 1 else None
            exact = node.args[0] is x and isinstance(axis, int)
            first_axis = 1 if axis else 0  # Only a batch size, or a count, depends on the batch.
            axes = [axis % len(shape)] if exact else range(first_axis, len(shape))
            region.sizes.setdefault(x, {}).update({axis: shape[axis] for axis in axes})
