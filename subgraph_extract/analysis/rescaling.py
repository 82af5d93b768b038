"""Finds the channel scales by which SmoothQuant, AWQ and equalization change a layer.

They multiply a weight's columns by `s` and its input by `1/s`, which may be the rows of the layer
before. The model computes the same, but its tensors no longer compare with the float model's.
"""

import math

import torch
from torch import Tensor

from ..extract.placement import Rescaling
from ..ir.linear_op import LinearOp
from .sqnr import energy

_AS_GOOD = 1.2
"""A simpler explanation wins unless its error is this many times larger."""
_EXACT, _CLEAR = 1e-5, 0.1
"""Shares of the energy: float32's own error, and the most that a convincing fit leaves."""


class WeightPair:
    """Two weights, reduced to the sums from which the error of any rescaling follows."""

    def __init__(self, op: LinearOp, reference: Tensor, quantized: Tensor) -> None:
        self.op = op
        shape = -1, op.input_channels // op.groups
        a, b = (op.matrix(w.float()).unflatten(2, shape) for w in (reference, quantized))
        self.squares, self.products = a.square().sum(2), (a * b).sum(2)
        """(groups, outputs, inputs)."""
        self.total = energy(b)

    def is_rescaled(self) -> bool:
        """Whether the weights alone suggest it."""
        return not self._as_good(self._error(Rescaling()), self._error(self._both(3)))

    def best(self, reference_input: Tensor, quantized_input: Tensor) -> Rescaling:
        """The simplest rescaling that explains the weights, and these (positions, channels) too."""
        x, x_q = reference_input.float(), quantized_input.float()
        both = self._both(20)
        assert both.inputs is not None and both.outputs is not None
        # The weights cannot tell a group's rows from its columns, but the inputs can.
        sizes = [
            t.square().sum(0).view(self.op.groups, -1).sum(1, True) for t in (x, x_q * both.inputs)
        ]
        share = _ratio(*sizes).sqrt()
        inputs, outputs = (t.view(self.op.groups, -1) for t in (both.inputs, both.outputs))
        candidates = [
            Rescaling(),
            Rescaling(inputs=self._columns(None)),
            Rescaling(outputs=self._rows(None)),
            Rescaling((inputs * share).flatten(), (outputs / share).flatten()),
        ]
        weight_errors = [self._error(candidate) for candidate in candidates]
        input_errors = [energy(x - x_q * (1 if c.inputs is None else c.inputs)) for c in candidates]
        if min(weight_errors) > _EXACT * self.total:
            # Coarse rounding also shrinks channels. Only inputs that clearly fit better tell.
            bar = min(input_errors[0] / _AS_GOOD, _CLEAR * energy(x))
            weight_errors = [
                error if candidate.inputs is None or in_input < bar else math.inf
                for candidate, error, in_input in zip(
                    candidates, weight_errors, input_errors, strict=True
                )
            ]
        fitting = [
            n for n, error in enumerate(weight_errors) if self._as_good(error, min(weight_errors))
        ]
        bar = _AS_GOOD * min(input_errors[n] for n in fitting) + _EXACT * energy(x)
        return candidates[next((n for n in fitting if input_errors[n] <= bar), fitting[0])]

    def _as_good(self, error: float, least: float) -> bool:
        return error <= _AS_GOOD * least + _EXACT * self.total

    def _both(self, rounds: int) -> Rescaling:
        """By alternating least squares."""
        outputs = None
        for _ in range(rounds):
            inputs = self._columns(outputs)
            outputs = self._rows(inputs)
        return Rescaling(inputs, outputs)

    def _columns(self, outputs: Tensor | None) -> Tensor:
        rows = self._shaped(outputs, 1).mT
        return _ratio(rows @ self.products, rows.square() @ self.squares).flatten()

    def _rows(self, inputs: Tensor | None) -> Tensor:
        columns = self._shaped(inputs, 2)
        return _ratio(self.products @ columns, self.squares @ columns.square()).flatten()

    def _shaped(self, scales: Tensor | None, axis: int) -> Tensor:
        shape = self.op.groups, self.squares.shape[axis], 1
        return self.squares.new_ones(shape) if scales is None else scales.view(shape)

    def _error(self, rescaling: Rescaling) -> float:
        rows, columns = self._shaped(rescaling.outputs, 1), self._shaped(rescaling.inputs, 2)
        explained = 2 * rows * (self.products @ columns) - rows.square() * (
            self.squares @ columns.square()
        )
        return max(self.total - float(explained.sum()), 0.0)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """1 for a channel that says nothing."""
    ratio = top / bottom
    return torch.where(ratio.isfinite() & (ratio > 0), ratio, 1)
