"""Torch's recurrent layers as ONNX's, which hold for any length. The exporter would unroll them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ir.node import Node

_OPERATORS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2], {}),
    "gru": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "rnn_tanh": ("RNN", [0], {"activations": ["Tanh"]}),
    "rnn_relu": ("RNN", [0], {"activations": ["Relu"]}),
}
"""ONNX's operator, torch's gates in ONNX's order, and the attributes for one direction."""


def is_plain_recurrence(node: Node) -> bool:
    """ONNX has neither packed sequences nor projections."""
    if node.kind not in _OPERATORS or len(node.args) != 9 or not isinstance(node.args[3], bool):
        return False
    _, _, weights, has_biases, layers, _, _, is_bidirectional, _ = node.args
    return len(weights) == layers * (1 + is_bidirectional) * (4 if has_biases else 2)


def recur(
    kind: str,
    x: Tensor,
    start: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    _dropout: float,
    _training: bool,
    is_bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """After `kind`, the arguments and results are those of `torch.lstm` and its kin."""
    name, gates, settings = _OPERATORS[kind]
    states = [start] if isinstance(start, Tensor) else start
    ways, each, width = 1 + is_bidirectional, 4 if has_biases else 2, states[0].shape[-1]
    attributes: dict[str, Any] = {
        key: value * ways if isinstance(value, list) else value for key, value in settings.items()
    }
    attributes |= {"hidden_size": width, "direction": "bidirectional" if ways > 1 else "forward"}

    def stacked(layer: int, part: int) -> Tensor:
        own = weights[layer * ways * each + part :: each][:ways]
        return torch.stack(
            [torch.cat([w[n * width : (n + 1) * width] for n in gates]) for w in own]
        )

    x, ends = x.transpose(0, 1) if batch_first else x, []
    for layer in range(layers):
        bias = torch.cat([stacked(layer, 2), stacked(layer, 3)], 1) if has_biases else None
        first = [state[layer * ways : (layer + 1) * ways] for state in states]
        y, *last = torch.onnx.ops.symbolic_multi_out(
            name,
            [x, stacked(layer, 0), stacked(layer, 1), bias, None, *first],
            attributes,
            dtypes=[x.dtype] * (1 + len(first)),
            shapes=[(x.shape[0], ways, x.shape[1], width), *(state.shape for state in first)],
        )
        x = y.transpose(1, 2).flatten(2)
        ends.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*ends, strict=True))
