"""Checks each stretch of a file on the inputs that it really got.

The source is replayed beside one run of the file. Wherever the file's value is known, the two are
compared, and the replay goes on from the file's. So a fault shows only where it is made, and
rounding ties do not spread.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from ..analysis.parts import split_parts
from ..ir import ops, quantizer_kinds
from ..ir.fake_quant import TOKEN_PEAK, token_scales
from ..ir.grid import Grid
from ..ir.interpreter import Values
from ..ir.layers import Match
from ..ir.node import Depends, Node, ancestors
from ..support.tolerances import TIES_TOLERANCE, relative_error, rms_error, tolerance
from .proof_file import File, Seen, dequantized, is_repeated
from .proof_source import Source

LEVELS = 127
"""What no quantizer follows is measured in the steps that 8 bits would have."""
_SELECTIONS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min"}
_ANY_CALLS = 1e-3
"""Of the peak. A softmax or a norm between layers may lose a digit more than a layer does."""


class Finding(NamedTuple):
    """At the end of one stretch."""

    name: str
    """Of the quantizer or the output there, or else of the node."""
    kind: str
    steps: float
    """The largest error."""
    ok: bool
    layer: str | None
    """The last in the stretch."""
    is_layer: bool = False
    """Whether it is that layer's own output."""


def _is_threshold(node: Node) -> bool:
    """Whether it makes whole numbers of floats, each by itself."""
    x = node.args[0] if node.op is not None and node.args else None
    if not isinstance(x, Node) or node.depends is not Depends.DATA or node.kind in _SELECTIONS:
        return False
    if x.dtype is None or node.dtype is None or not x.dtype.is_floating_point or node.writes:
        return False
    return not node.dtype.is_floating_point or node.kind in ("round", "floor", "ceil", "trunc")


class Stretches:
    """`places` has the file's values for some nodes. `quantizers` is filled in on the first run."""

    def __init__(self, source: Source, file: File) -> None:
        self.source, self.file = source, file
        self.quantizers: dict[Node, ir.Node | None] = {}
        self.per_token: dict[Node, ir.Node] = {}
        """For each dynamic quantizer of the source, the one that gives its integers."""
        tape = source.program.tape
        self._selections = [
            x for x in tape.nodes if x.kind in _SELECTIONS and x.depends is Depends.DATA
        ]
        self._thresholds = set(filter(_is_threshold, tape.nodes))
        self.bias_steps: dict[str, float] = {}
        """By layer, how far its bias may have been rounded."""

    def check(
        self, inputs: list[Tensor], seen: Seen, places: Mapping[Node, ir.Value], fused: bool = False
    ) -> list[Finding]:
        """`fused` kernels round a bias, and may be a step off anywhere."""
        self._seen, self._places, self._fused = seen, places, fused
        self._inputs = inputs
        results = self._replayed()
        for (name, output), y in zip(self.source.replay.outputs.items(), results, strict=True):
            ours = seen[self.file.outputs[output.position]]
            if y.is_floating_point() or ours.shape != y.shape:
                self._compare(name, "output", output.node, ours, y)
            else:
                self._compare_integers(name, output.node, ours.to(y.device), y)
        return self._findings

    def _replayed(self, nudge: int = 0) -> list[Tensor]:
        """With a `nudge` of 1 or -1, floats move by their error just before they become whole."""
        self._findings: list[Finding] = []
        self._known: set[Node] = set()
        self._unused, self._nudge = list(self.file.selections), nudge
        watched = (*self._places, *self.source.sites, *self._selections, *self._thresholds)
        nodes: dict[Node, Any] = {x: {} for x in (*watched, *self.per_token)}
        return self.source.replay.overridden(nodes, on_call=self._on_call)(self._inputs)

    def _compare_integers(self, name: str, node: Node, ours: Tensor, expected: Tensor) -> None:
        """Exactly, but for what a float's last digits decide."""
        wrong = ours != expected
        for nudge in (1, -1) if wrong.any() and self._thresholds else ():
            results = copy.copy(self)._replayed(nudge)
            other = dict(zip(self.source.replay.outputs, results, strict=True))[name]
            wrong &= other == expected if other.shape == expected.shape else True
        steps = (ours.double() - expected.double()).abs()[wrong]
        worst = float(steps.max()) if len(steps) else 0.0
        self._note(name, "output", worst, not worst, self._stretch(node))

    def _on_call(self, node: Node, call: Callable[[Any], Any], values: Values) -> Any:
        if node in self.source.sites:
            ours = self._quantizer(node, values)
            if ours is None:
                return call({})
        elif node in self.per_token:
            ours = self._token_quantizer(node, values[node.args[0].index])
        elif node in self._places:
            result = call({})
            ours = self._seen[self._places[node]]
            if not self._compare(node.name, "operator", node, ours, result):
                return result
            ours = ours.reshape(result.shape).to(result)
            if node.base in self.source.replay.interpreter.written:  # Its views must see it.
                ours = result.copy_(ours)
        elif node in self._thresholds:
            if not self._nudge:
                return call({})
            x, stretch = values[node.args[0].index], self._stretch(node.args[0])
            peak = x.abs().nan_to_num(0, 0).max() if x.numel() else 0
            error = self._precision(stretch, 1e-5) * peak + self._bias_step(stretch)
            return call({0: x + self._nudge * error})
        else:
            return self._selection(node, call({}), values[node.args[0].index])
        self._known.add(node)
        return ours

    def _quantizer(self, node: Node, values: Values) -> Tensor | None:
        match, site = self.source.sites[node]
        assert site.source is not None and match.quantizer.grid is not None
        grid = dataclasses.replace(match.quantizer.grid, eps=0.0)  # A file multiplies in float32.
        x = values[site.source.index]
        expected, stretch = grid.snap(x.float()), self._stretch(site.source)

        @functools.cache
        def judged(quantizer: ir.Node) -> tuple[Tensor, float, bool]:
            ours = dequantized(quantizer, self._seen).reshape(x.shape).to(x.device)
            return ours, *self._steps(grid, ours, expected, x, stretch)

        if node not in self.quantizers:
            self.quantizers[node] = self._pick(node, x.numel(), lambda other: judged(other)[2])
        if (quantizer := self.quantizers[node]) is None:
            return None
        if self._seen[quantizer.outputs[0]].numel() != x.numel():
            self._note(match.name, "quantizer", math.inf, False, stretch)
            return None
        ours, steps, ok = judged(quantizer)
        self._note(match.name, "quantizer", steps, ok, stretch)
        return ours.to(node.dtype or x.dtype)

    def _token_quantizer(self, node: Node, x: Tensor) -> Tensor:
        """The scales are the source's. The file's own show in the output of the layer after it."""
        rows, stretch = x.reshape(-1, x.shape[-1]).float(), self._stretch(node.args[0])
        scales = token_scales(rows)
        grid = Grid(scales[:, 0], torch.zeros_like(scales[:, 0]), -TOKEN_PEAK, TOKEN_PEAK, 0)
        ours = dequantized(self.per_token[node], self._seen).reshape(rows.shape).to(rows) * scales
        steps, ok = self._steps(grid, ours, grid.snap(rows), rows, stretch)
        self._note(node.kwargs["name"], "quantizer", steps, ok, stretch)
        return ours.reshape(x.shape).to(x.dtype)

    def _pick(self, node: Node, size: int, agrees: Callable[[ir.Node], bool]) -> ir.Node | None:
        """The next that agrees, or one that an exporter merged it with, or else just the next."""
        taken = set(self.quantizers.values())
        sized = [x for x in self.file.quantizers if self._seen[x.outputs[0]].numel() == size]
        free = [x for x in sized if x not in taken and not is_repeated(x)]
        merged = [x for x in reversed(sized) if x in taken]
        fallback = next(iter(free), None) if node.depends is Depends.DATA else None
        return next(filter(agrees, [*free, *merged]), fallback)

    def _steps(
        self, grid: Grid, ours: Tensor, expected: Tensor, x: Tensor, stretch: list[Node]
    ) -> tuple[float, bool]:
        """A value on a tie may be one step off. On a fine grid, float errors are steps too."""
        if not x.numel():
            return 0.0, True
        scale = grid.broadcast(expected)[0].abs()
        steps = ((ours - expected).abs_() / scale).masked_fill_(~x.isfinite(), 0)
        peak = float(x.abs().nan_to_num(0, 0).max())
        slack = (self._precision(stretch, 1e-5) * peak + self._bias_step(stretch)) / scale
        beyond = (steps - slack).clamp_(min=0)
        most_may_move = self._fused or x.numel() < 64
        return float(steps.max()), bool(
            beyond.max() <= 1.01 and (most_may_move or beyond.mean() < 0.25)
        )

    def _compare(self, name: str, kind: str, node: Node, ours: Tensor, expected: Tensor) -> bool:
        """Whether the two are of one size."""
        stretch = self._stretch(node)
        if ours.numel() != expected.numel() or (kind == "output" and ours.shape != expected.shape):
            self._note(name, kind, math.inf, False, stretch)
            return False
        ours = ours.reshape(expected.shape).to(expected.device)
        is_layer = kind != "output" and self._is_one_layer(stretch)
        limit = self._precision(stretch or [node], 1e-4 if is_layer else _ANY_CALLS)
        parts = split_parts(ours, expected) if kind == "output" else [(ours, expected)]
        errors = [relative_error(*pair) for pair in parts]
        ok = all(
            error <= limit + self._bias_step(stretch) / (float(y.abs().max()) or 1.0)
            or (any(map(quantizer_kinds.rounds, stretch)) and rms_error(x, y) <= TIES_TOLERANCE)
            for error, (x, y) in zip(errors, parts, strict=True)
            if error
        )
        self._note(name, kind, LEVELS * max(errors), ok, stretch, is_layer)
        return True

    def _selection(self, node: Node, result: Any, x: Tensor) -> Any:
        """Among equal values, any choice is right. So the file's is taken, if it is as good."""
        indices = result[1] if isinstance(result, tuple) else result
        if indices.is_floating_point() or not x.dim():
            return result
        for other in self._unused:
            ours = self._seen.get(other.outputs[-1])
            if ours is None or ours.numel() != indices.numel():
                continue
            axis = other.attributes.get_int("axis", -1 if other.op_type == "TopK" else 0)
            if not -x.dim() <= axis < x.dim() or not 0 <= ours.min() <= ours.max() < x.shape[axis]:
                continue
            shape = list(x.shape)
            shape[axis] = -1
            picks = [t.to(indices).reshape(shape) for t in (ours, indices)]
            if picks[0].shape[axis] * x.numel() != indices.numel() * x.shape[axis]:
                continue
            values = [x.gather(axis, pick) for pick in picks]
            if relative_error(*values) <= 1e-5:
                self._unused.remove(other)
                chosen = picks[0].reshape(indices.shape)
                if not isinstance(result, tuple):
                    return chosen
                return type(result)((values[0].reshape(indices.shape), chosen))
        return result

    def _stretch(self, end: Node) -> list[Node]:
        """The calls on activations since the last values that were the file's."""

        def is_given(node: Node) -> bool:
            return node in self._known or node.depends is not Depends.DATA or node.op is None

        return [node for node in ancestors([end], is_given) if not is_given(node)]

    def _layers(self, stretch: list[Node]) -> list[Match]:
        program = self.source.program
        return [
            program.matches[program.layer_names[x]] for x in stretch if x in program.layer_names
        ]

    def _is_one_layer(self, stretch: list[Node]) -> bool:
        layers = self._layers(stretch)
        own = {x for match in layers[-1:] for x in (*match.pads, match.node, *match.chain)}
        return bool(own) and all(x in own or x.kind in ops.CASTS | {"batch_norm"} for x in stretch)

    def _precision(self, stretch: list[Node], least: float) -> float:
        """A toolkit that multiplies by its scales in 16 bits rounds each weight again."""
        types = {x.dtype for node in stretch for x in (node, *node.inputs) if x.dtype}
        narrow = [tolerance(x) for x in types if x.is_floating_point and x.itemsize == 2]
        grids = [2 * x.layer.grid.eps for x in self._layers(stretch) if x.layer.grid]
        return max(least, *narrow, *grids) if narrow or grids else least

    def _bias_step(self, stretch: list[Node]) -> float:
        """An integer kernel rounds the bias to the product of the two scales."""
        return sum(self.bias_steps.get(match.name, 0.0) for match in self._layers(stretch))

    def _note(
        self,
        name: str,
        kind: str,
        steps: float,
        ok: bool,
        stretch: list[Node],
        is_layer: bool = False,
    ) -> None:
        last = next((match.name for match in reversed(self._layers(stretch))), None)
        self._findings.append(Finding(name, kind, steps, ok, last, is_layer))
