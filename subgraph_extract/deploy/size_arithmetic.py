"""Python's arithmetic on dynamic sizes, where the exporter's own translation differs from it."""

import operator
from typing import Any

import onnx_ir as ir
from onnxscript import opset18 as op


def _floor_divide(a: Any, b: Any) -> Any:
    """ONNX's `Div` of integers rounds towards zero, which is wrong for `-(-size // 8)`."""
    if _is_whole(a) and _is_whole(b):
        return op.Div(op.Sub(a, op.Mod(a, b)), b)
    return op.Floor(op.Div(*(op.Cast(x, to=ir.DataType.FLOAT) for x in (a, b))))


def _is_whole(number: Any) -> bool:
    return isinstance(number, int) or getattr(number, "dtype", None) == ir.DataType.INT64


TRANSLATIONS: dict[Any, Any] = {operator.floordiv: _floor_divide}
