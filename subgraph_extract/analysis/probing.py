"""The output error that each of many small changes to a model would cause alone.

Backpropagate a random vector `v` from the outputs. Where a change adds `e` to a tensor, the
gradient there, dotted with `e`, is `v . J e`, whose square estimates `|J e|^2` without bias
(Hutchinson, 1989). One backward pass serves all the changes, and each sample counts apart.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ir.find_quantizer import unrounded
from ..ir.interpreter import evaluate
from ..ir.node import Node
from ..ir.quantizer_call import QuantizerCall
from ..support.memory import raise_if_out_of_memory
from .layer_pair import float_layer_for
from .model_pair import ModelPair
from .outputs import Output
from .parts import parts_of
from .replay import Arguments, OnActivation
from .sqnr import SQNRMeter, energy

PROBES = 4
Observer = Callable[[Hashable, Tensor, Tensor], None]
"""Gets a change's key, the tensor that it changes, and what it adds to that."""


class Probe:
    """A quantized model with all its quantizers off, and the changes to try on it.

    A change is an activation's quantizer, under its name, or other constants for some calls.
    """

    def __init__(self, models: ModelPair, float_weights: bool = True) -> None:
        self.replay = models.quantized
        self.floats: dict[Node, Arguments] = defaultdict(dict)
        self.changes: dict[Node, dict[Hashable, Arguments]] = defaultdict(dict)
        if float_weights:
            self._find_floats(models)

    def _find_floats(self, models: ModelPair) -> None:
        for pair in models.pairs.values():
            reference, block = pair.blocks()
            target, dtype = float_layer_for(reference, block), block.weight.dtype
            weight, bias = target.weight.to(dtype), target.bias.to(dtype)
            self.floats[pair.quantized.node] = {"weight": weight, "bias": bias}
        twins = {node.name: node for node in models.reference.tape.nodes}
        for match in models.quantized.program.quantizers.values():
            for (user, used), site in zip(match.uses, match.sites, strict=False):
                key = key_of(user, used)
                if key is not None and key not in self.floats[user]:
                    value = _float_value(site, used, twins.get(user.name), key)
                    self.floats[user] |= {} if value is None else {key: value}

    def run(
        self,
        inputs: list[Tensor],
        on: Collection[Hashable] = (),
        on_activation: OnActivation | None = None,
    ) -> list[Tensor]:
        """The outputs with only these changes, or else with activations treated as given."""

        def only_those(name: str, x: Tensor, quantize: Callable[[], Tensor]) -> Tensor:
            return quantize() if name in on else x.clone()

        arguments = {node: dict(x) for node, x in self.floats.items()}
        for node, given in arguments.items():
            for key in filter(on.__contains__, self.changes[node]):
                given |= self.changes[node][key]
        return self.replay.overridden(arguments, on_activation or only_those)(inputs)

    def toggled(
        self,
        keys: list[Hashable],
        inputs: list[Tensor],
        outputs: list[Tensor],
        mask: Tensor | None,
        negligible: float = 0.0,
    ) -> dict[Hashable, float]:
        """Each change's error, from a run with it. `outputs` are those without.

        Where gradients have vanished, so has the error. So many are tried at once, and halved
        only if their error is not `negligible`.
        """
        if not keys[1:] or negligible:
            noise = self.noise(self.run(inputs, set(keys)), outputs, mask) if keys else 0.0
            if not keys[1:] or noise <= negligible:
                return {key: noise / len(keys) for key in keys}
        halves = keys[: len(keys) // 2], keys[len(keys) // 2 :]
        first, second = (self.toggled(x, inputs, outputs, mask, negligible) for x in halves)
        return first | second

    def noise(self, changed: list[Tensor], outputs: list[Tensor], mask: Tensor | None) -> float:
        noise = 0.0
        for piece in self._pieces(outputs, mask):
            y, truth = changed[piece.number], outputs[piece.number]
            meter = SQNRMeter()
            if y.shape != truth.shape:  # All of both is noise.
                meter.noise = sum(energy(x.float().nan_to_num(0, 0, 0)) for x in (y, truth))
            elif truth.is_floating_point():
                meter.add(piece.of(y), piece.of(truth))
            else:
                meter.noise = float(piece.of(y != truth).sum())
            noise += piece.weight * meter.noise
        return noise

    def signal(self, outputs: list[Tensor], mask: Tensor | None) -> float:
        return next((x.energy for x in self._pieces(outputs, mask) if x.energy), 0.0)

    def estimate(
        self,
        inputs: list[Tensor],
        mask: Tensor | None,
        seed: int,
        activations: bool,
        observe: Observer | None = None,
    ) -> tuple[list[Tensor], dict[Hashable, float | None]]:
        """The outputs, and each change's error. It is `None` where no gradient passes."""
        dots = _Dots(len(inputs[0]) if inputs[0].dim() else 1, observe)

        def on_activation(name: str, x: Tensor, quantize: Callable[[], Tensor]) -> Tensor:
            if not activations:
                return x.clone()
            with torch.no_grad():
                error = quantize().to(x.dtype).reshape(x.shape) - x
            return dots.tap(x.clone(), {name: error})

        def on_call(node: Node, call: Callable[[Arguments], Tensor], _: Any) -> Tensor:
            y = call({})
            with torch.no_grad():
                errors = {key: call(x).sub_(y) for key, x in self.changes[node].items()}
            return dots.tap(y, errors)

        replay = self.replay.overridden(self.floats, on_activation, on_call, keeps_gradients=True)
        with torch.enable_grad():
            outputs = replay(inputs)
            for _ in self.backward_passes(outputs, dots.anchors, mask, seed, PROBES):
                dots.end_probe()
        return [y.detach() for y in outputs], dots.errors()

    def backward_passes(
        self,
        outputs: list[Tensor],
        anchors: list[Tensor],
        mask: Tensor | None,
        seed: int,
        count: int,
    ) -> Iterator[None]:
        """Yields after each, which starts from another random vector."""
        pieces = ((outputs[piece.number], piece) for piece in self._pieces(outputs, mask))
        ends = [(piece.of(y), piece.weight) for y, piece in pieces if y.requires_grad and y.numel()]
        generator = torch.Generator().manual_seed(seed)
        for number in range(1, 1 + count * bool(ends and anchors)):
            vectors = []
            for y, weight in ends:
                signs = 2 * torch.randint(2, y.shape, generator=generator).to(y) - 1
                vectors.append(signs * y.isfinite() * weight**0.5)
            try:
                tensors = [y for y, _ in ends]
                torch.autograd.grad(tensors, anchors, vectors, number < count, allow_unused=True)
            except RuntimeError as error:  # A call has no derivative, or overwrote what that needs.
                raise_if_out_of_memory(error)
                return
            yield

    def _pieces(self, outputs: list[Tensor], mask: Tensor | None) -> list[_Piece]:
        """Each output, or part of one, counts as much as the first, however small its values."""
        pieces = []
        for number, (output, y) in enumerate(
            zip(self.replay.outputs.values(), outputs, strict=True)
        ):
            for part in parts_of(y) or [None]:  # type: ignore[list-item]
                of = functools.partial(_counted_part, output, part, mask)
                kept = of(y.detach())
                size = energy(kept.nan_to_num(0, 0, 0)) if y.is_floating_point() else kept.numel()
                pieces.append(_Piece(number, of, size))
        signal = next((piece.energy for piece in pieces if piece.energy), 0.0)
        return [x._replace(weight=signal / x.energy) if x.energy else x for x in pieces]


class _Piece(NamedTuple):
    number: int
    """Of its output."""
    of: Callable[[Tensor], Tensor]
    """The values of such an output that count."""
    energy: float
    """Element count, for integer outputs."""
    weight: float = 0.0


def _counted_part(output: Output, part: Tensor | None, mask: Tensor | None, y: Tensor) -> Tensor:
    return output.counted(y if part is None else y.where(part, 0), mask) if y.numel() else y


class _Dots:
    """Collects, during backward passes, each change's error dotted with the gradient there."""

    def __init__(self, samples: int, observe: Observer | None) -> None:
        self.samples, self.observe = samples, observe
        self.anchors: list[Tensor] = []
        self.squares: dict[Hashable, float] = defaultdict(float)
        self._changes_anything: dict[Hashable, bool] = defaultdict(bool)
        self._parts: dict[Hashable, list[Tensor]] = defaultdict(list)

    def tap(self, y: Tensor, errors: dict[Hashable, Tensor]) -> Tensor:
        for key, error in errors.items():
            self._changes_anything[key] |= bool(error.any())
            if self.observe:
                self.observe(key, y.detach(), error)
        if not errors or not y.is_floating_point():
            return y
        y = tracked(y, self.anchors)
        y.register_hook(functools.partial(self._on_gradient, self._parts, self.samples, errors))
        return y

    @staticmethod
    def _on_gradient(
        parts: Any, samples: int, errors: dict[Hashable, Tensor], gradient: Tensor
    ) -> None:
        for key, error in errors.items():
            rows = samples if error.shape[:1] == (samples,) else 1
            if gradient is not None and error.numel():
                parts[key].append((gradient.float() * error).reshape(rows, -1).nansum(1))

    def end_probe(self) -> None:
        for key, parts in self._parts.items():
            if len({len(part) for part in parts}) > 1:
                parts = [part.sum(0, keepdim=True) for part in parts]
            self.squares[key] += energy(torch.stack(parts).sum(0))
        self._parts.clear()

    def errors(self) -> dict[Hashable, float | None]:
        changing = self._changes_anything.items()
        return {
            k: (self.squares[k] / PROBES or None) if changes else 0.0 for k, changes in changing
        }


def tracked(y: Tensor, anchors: list[Tensor]) -> Tensor:
    """`y`, such that backward passes to the `anchors` reach it."""
    if y.requires_grad:
        return y
    anchors.append(y.detach().requires_grad_())
    return anchors[-1].clone()


def key_of(user: Node, used: Node) -> int | str | None:
    given: dict[Any, Any] = dict(enumerate(user.args)) | user.kwargs
    return next((key for key, x in given.items() if x is used), None)


def _float_value(
    site: QuantizerCall, used: Node, twin: Node | None, key: int | str
) -> Tensor | None:
    """Of a constant that is no layer's: what the float model has there, or what was quantized."""
    given: dict[Any, Any] = {} if twin is None else dict(enumerate(twin.args)) | twin.kwargs
    theirs = given.get(key)
    if isinstance(theirs, Node) and not theirs.depends and theirs.shape == used.shape:
        return evaluate(theirs).to(used.device, used.dtype)
    return None if site.source is None else unrounded(used)
