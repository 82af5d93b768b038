"""One layer in a float model and in its quantized copy."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..extract.affine import Affine
from ..extract.block import Block, foldable_steps, folded
from ..extract.build import build_block
from ..extract.placement import Rescaling
from ..ir import ops
from ..ir.channel_affine import ChannelAffine
from ..ir.layers import Match
from ..ir.node import Node
from ..support.devices import at_least_float32, widened
from ..support.tolerances import relative_error, tolerance
from . import wiring
from .positions import counted

_NEAR = 8
"""A quantizer between a layer and its batch norm is at most so many calls."""


class FloatLayer(NamedTuple):
    """The float layer in the quantized layer's units, before that one's batch norm."""

    weight: Tensor
    bias: Tensor
    conversion: ChannelAffine
    """From the result of the float layer's call."""


@dataclass
class LayerPair:
    reference: Match
    quantized: Match
    reference_mode: str
    quantized_mode: str
    """The batch-norm modes in which the two outputs compare."""
    rescaling: Rescaling = field(default_factory=Rescaling)
    routed: bool = False
    """Whether each model chooses for itself which rows the layer gets."""
    time_major: bool = False

    @staticmethod
    def of(reference: Match, quantized: Match) -> LayerPair:
        if reference.unfoldable or quantized.unfoldable:
            return LayerPair(reference, quantized, "omitted", "omitted")
        mode = "frozen"
        if reference.norm and not quantized.norm:  # It is folded there, or behind a quantizer.
            weight = _effective_weight(quantized, "folded")
            ours = (_effective_weight(reference, x).to(weight) for x in ("omitted", "folded"))
            gaps = [(x - weight).norm() for x in ours]
            mode = "omitted" if gaps[0] < gaps[1] and not _feeds_no_norm(quantized) else mode
        return LayerPair(reference, quantized, mode, "frozen")

    @functools.cached_property
    def shortcuts(self) -> tuple[Node, Node] | None:
        """In each model, the tensor that the layer's output is added to."""
        first, second = wiring.shortcut(self.reference), wiring.shortcut(self.quantized)
        plain = self.rescaling.outputs is None and "omitted" not in (
            self.reference_mode,
            self.quantized_mode,
        )
        return (first, second) if first and second and plain else None

    def blocks(self) -> tuple[Block, Block]:
        """The float block, rescaled as the quantized one is, and that. Both are on its device."""
        block = build_block(self.quantized, self.quantized_mode)
        reference = build_block(self.reference, self.reference_mode).to(block.weight.device)
        op, (inputs, outputs) = block.op, self.rescaling
        if inputs is not None:
            columns = inputs.view(op.groups, 1, -1).repeat(1, 1, op.taps)
            reference.weight.data = op.weight(op.matrix(reference.weight) * columns).to(
                reference.weight
            )
        if outputs is not None:
            steps = foldable_steps(reference).then(ChannelAffine(widened(outputs), 0 * outputs))
            gain, shift = (t.to(reference.weight) for t in steps)
            reference.affine = Affine(gain, shift, len(op.kernel))
            reference.batchnorm = None
        return reference, block

    def rescaled_input(self, x: Tensor) -> Tensor:
        """The float layer's input as the quantized layer would get it."""
        if (inputs := self.rescaling.inputs) is None:
            return x
        return (x / inputs.view(-1, *[1] * len(self.quantized.op.kernel))).to(x.dtype)

    def counted(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """An input or output of the layer, as (positions, channels)."""
        return counted(
            x, None if self.routed else mask, self.quantized.op.channel_axis, self.time_major
        )

    def is_quantized(self) -> bool:
        """Also true of a quantizer that we do not know, if it changes the weight."""
        layer = self.quantized.layer
        if layer.grid or layer.input_grid:
            return True
        reference, weight = (folded(block).weight for block in self.blocks())
        return relative_error(weight, reference) > tolerance(weight.dtype)


def float_layer_for(reference: Block, block: Block) -> FloatLayer:
    conversion = foldable_steps(reference).then(foldable_steps(block).inverse())
    weight = reference.weight.to(at_least_float32(block.weight.dtype))
    if not torch.equal(conversion.gain, torch.ones_like(conversion.gain)):
        weight = weight * block.op.spread(conversion.gain).to(weight)
    gain, shift = conversion
    bias = shift if reference.bias is None else reference.bias * gain + shift
    return FloatLayer(weight.data, bias.to(weight), conversion)


def _effective_weight(match: Match, mode: str) -> Tensor:
    return folded(build_block(match, mode)).weight.data


def _feeds_no_norm(match: Match) -> bool:
    """If no batch norm is left near a layer, it was folded in, whatever else changed the weight."""
    near = {match.output()}
    for _ in range(_NEAR):
        users = {user for node in near for user in match.tape.readers(node)}
        near |= {user for user in users if user.kind not in ops.LAYERS}
    return not any("batch_norm" in node.kind for node in near)
