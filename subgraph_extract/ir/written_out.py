"""Recognises `(integers - zero_point) * scale`, written out in any toolkit's own code."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import ops
from .interpreter import evaluate
from .node import Depends, Node
from .quantizer_call import Parameters, QuantizerCall, Setting, size_of
from .toolkits import DYNAMIC, identity_of

_INTEGER_TYPES = (torch.int8, torch.uint8, torch.int16)
_TRANSPARENT = ops.CASTS | ops.COPIES | ops.RESHAPES


class _Step(NamedTuple):
    """An arithmetic call, split into the tensor that it works on and its other operand."""

    node: Node
    tensor: Any
    key: int

    @property
    def operand(self) -> Any:
        return self.node.args[self.key]

    def value(self) -> Tensor:
        return torch.as_tensor(evaluate(self.operand))

    def is_live(self) -> bool:
        return isinstance(self.operand, Node) and self.operand.depends is not Depends.NOTHING


def _step(node: Any, *kinds: str) -> _Step | None:
    if not isinstance(node, Node) or node.kind not in kinds or len(node.args) != 2:
        return None
    first, second = node.args

    def weight(x: Any) -> tuple[bool, int]:
        return isinstance(x, Node) and x.depends is Depends.DATA, size_of(x)

    swapped = node.kind in ("add", "mul") and weight(second) > weight(first)
    return _Step(node, second, 0) if swapped else _Step(node, first, 1)


def arithmetic_site(node: Node) -> QuantizerCall | None:
    product = _step(node, "mul", "div")
    if product is None:
        return None
    shift = _step(product.tensor, "add", "sub")
    if shift is not None and shift.node.dtype in _INTEGER_TYPES and is_unpacked(shift.tensor):
        shift = None  # That only restores the sign of packed integers.
    integers = shift.tensor if shift else product.tensor
    origin, limits = _trace_integers(integers)
    if origin is None:
        return None
    division = _division(origin) if origin.kind == "round" else None
    source = division.tensor if division else None
    if node.depends and source is None:
        return None
    if product.is_live() or (shift and shift.is_live()):
        return QuantizerCall(node, source, None, DYNAMIC, identity=node)
    scale = product.value() if node.kind == "mul" else 1 / product.value()
    sign = -1 if shift and shift.node.kind == "add" else 1
    zero = sign * shift.value().float() if shift else torch.zeros(())
    if not scale.is_floating_point():
        return None
    identity = identity_of(node, [product.operand])
    if limits is None and node.depends:
        return QuantizerCall(node, source, None, "it has no fixed limits", identity=identity)
    if division and node.depends and not _undoes(division, scale):
        return QuantizerCall(
            node, source, None, "it divides by another scale than it multiplies by"
        )

    def settings(new: Parameters) -> list[Setting]:
        found = [Setting(node, product.key, new.scale if node.kind == "mul" else 1 / new.scale)]
        return found + ([Setting(shift.node, shift.key, sign * new.zero)] if shift else [])

    parameters = Parameters(scale.to(node.device), zero, *(limits or _occupied_range(integers)))
    return QuantizerCall(
        node,
        source,
        parameters,
        settings=settings,
        integers=integers,
        has_limits=False,
        identity=identity,
    )


def is_unpacked(node: Any) -> bool:
    """Whether a node is the two halves of some bytes, as `stack([b & 15, b >> 4], -1)`."""
    while isinstance(node, Node) and node.kind in _TRANSPARENT:
        node = node.args[0]
    if not isinstance(node, Node) or node.kind != "stack":
        return False
    halves = [(half.kind, *half.args[1:]) for half in node.args[0]]
    return halves == [("bitwise_and", 15), ("bitwise_right_shift", 4)]


def _trace_integers(node: Any) -> tuple[Node | None, tuple[int, int] | None]:
    """The rounding or the stored tensor that makes a value integers, and their limits if known."""
    low = high = None
    while isinstance(node, Node):
        if is_unpacked(node):
            return node, (0, 15)
        step = _step(node, "add", "sub")
        if step and is_unpacked(step.tensor) and isinstance(step.operand, int):
            offset = step.operand if node.kind == "add" else -step.operand
            return node, (offset, 15 + offset)
        if node.kind == "round" or (node.dtype in _INTEGER_TYPES and node.kind not in _TRANSPARENT):
            if node.kind == "round" and node.args[0].kind == "clamp":
                low, high = _clamp_bounds(node.args[0])
            elif node.kind == "constant" and (low is None or high is None):
                low, high = torch.iinfo(node.value.dtype).min, torch.iinfo(node.value.dtype).max
            known = low is not None and high is not None
            return node, ((round(float(low)), round(float(high))) if known else None)  # type: ignore[arg-type]
        if node.kind == "clamp":
            low, high = _clamp_bounds(node)
        elif node.kind == "where" and len(node.args) == 3:  # A clamp, one side at a time.
            if node.args[0].kind in ("gt", "ge"):
                high = _number(node.args[1])
            else:
                low = _number(node.args[1])
            node = node.args[2]
            continue
        elif step and (low is not None or high is not None):  # The zero point, inside the clamp.
            node = step.tensor
            continue
        elif node.kind not in _TRANSPARENT:
            break
        node = node.args[0]
    return None, None


def _division(rounding: Node) -> _Step | None:
    """The step that counts the float tensor in units of the scale."""
    node = rounding.args[0]
    while isinstance(node, Node):
        if step := _step(node, "mul", "div"):
            return step
        if step := _step(node, "add", "sub"):
            node = step.tensor
        elif node.kind in ops.CASTS | ops.COPIES | {"clamp"}:
            node = node.args[0]
        else:
            break
    return None


def _undoes(division: _Step, scale: Tensor) -> bool:
    if division.is_live():
        return False
    divisor = division.value() if division.node.kind == "div" else 1 / division.value()
    return torch.allclose(divisor.to(scale), scale, rtol=1e-3, atol=0)


def _occupied_range(integers: Node) -> tuple[int, int]:
    """The narrowest usual range that holds them."""
    low, high = (int(end) for end in evaluate(integers).aminmax())
    if low >= 0:
        return 0, 2 ** high.bit_length() - 1
    half = 2 ** max(-low - 1, high).bit_length()
    return -half, half - 1


def _clamp_bounds(node: Node) -> tuple[Any, Any]:
    given = dict(zip(("min", "max"), node.args[1:], strict=False)) | node.kwargs
    return _number(given.get("min")), _number(given.get("max"))


def _number(argument: Any) -> Any:
    if isinstance(argument, Node) and argument.depends is Depends.DATA:
        return None
    value = evaluate(argument)
    return None if isinstance(value, Tensor) and value.numel() > 1 else value
