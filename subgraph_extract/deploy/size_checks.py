"""Makes a file fail in the runtime on a size for which the model's code takes another branch.

ONNX has no assertion. So a `Gather` that is named after the condition gets an index that is in
range only while it holds. OpenVINO lets that pass, and there each output gets a mark, such as NaN.
It is not made to raise, as it may swallow the error and give the last request's outputs.
"""

import functools
import operator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ..extract.block import Block
from ..extract.extraction import program_without_branches
from ..extract.region import Region
from ..ir.cut import Cut
from ..ir.node import Node
from ..ir.rewriter import Rewriter
from .onnx_graph import add_initializer
from .reshaping import part_count, splits_evenly
from .subject import Subject

_DOMAIN = "subgraph_extract"
_ROUNDING = 4e-7
"""A few steps of float32, as a share of the value."""
_COMPARISONS: dict[Any, tuple[str, str]] = {
    operator.lt: ("<", ">="),
    operator.le: ("<=", ">"),
    operator.gt: (">", "<="),
    operator.ge: (">=", "<"),
    operator.eq: ("==", "!="),
    operator.ne: ("!=", "=="),
}
"""The sign of each, and of its opposite."""
_ARITHMETIC: dict[Any, str] = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.floordiv: "//",
    operator.mod: "%",
}


def check_sizes(rewriter: Rewriter, cut: Cut) -> None:
    """Passes each output through a check for each guard, which `wire` then makes real."""
    conditions, operands = [], []
    for guard in cut.guards:
        test, expected, _ = guard.args
        if is_comparison := _is_comparison(test):
            compare, pair = test.op, test.args
        else:
            compare, pair = operator.eq, (test, expected)
        holds = expected if is_comparison else True
        text = f" {_COMPARISONS[compare][not holds]} ".join(map(_text, pair))
        conditions.append((compare, holds, f"{guard.call or 'The model'} needs {text}"))
        operands += [_operand(rewriter, x) for x in pair]
    for y in dict.fromkeys(y for y in cut.outputs if y not in cut.inputs):
        rewriter[y] = rewriter.add_call(y, y, y.name, _checked, rewriter[y], conditions, *operands)


def fixes_a_size(guard: Node) -> bool:
    """Such a guard is also left for the exporter, which then knows the size."""
    test, expected, _ = guard.args
    if not _is_comparison(test):
        return True
    kinds = {x.kind if isinstance(x, Node) else "number" for x in test.args}
    is_equality = _COMPARISONS[test.op][not expected] == "=="
    return is_equality and kinds in ({"size", "number"}, {"len", "number"})


def unchecked_guards(subject: Subject) -> list[Node]:
    """Those of the user's code around blocks and regions, which is exported as it is written."""
    module = subject.module
    if subject.cut is not None or isinstance(module, Block):
        return []
    parts = tuple(f"{name}." for name, x in module.named_modules() if isinstance(x, Block | Region))
    guards = program_without_branches(module, subject.inputs).tape.guards
    return [x for x in guards if not (f"{x.call}.".startswith(parts) or fixes_a_size(x))]


def _operand(rewriter: Rewriter, value: Any) -> Any:
    if not (isinstance(value, Node) and value.kind == "len" and splits_evenly(value.args[0])):
        return rewriter.mapped(value)
    call = value.args[0]
    count = functools.partial(part_count, call.kind)
    args, kwargs = rewriter.mapped((call.args, call.kwargs))
    return rewriter.add_call(value, value, value.name, count, *args, **kwargs)


def _is_comparison(test: Node) -> bool:
    return test.kind == "arithmetic" and test.op in _COMPARISONS


def _checked(y: Tensor, conditions: list[Any], *operands: Any) -> Tensor:
    seen = set()
    for (compare, holds, text), a, b in zip(conditions, operands[::2], operands[1::2], strict=True):
        if not any(isinstance(x, torch.SymInt | torch.SymFloat) for x in (a, b)):
            continue
        if str(a) != str(b) and (key := (compare, holds, str(a), str(b))) not in seen:
            seen.add(key)
            answer = _compared(compare, a, b)
            y = torch.onnx.ops.symbolic(
                f"{_DOMAIN}::Check",
                (y, answer.logical_not() if holds else answer),
                {"condition": text},
                dtype=y.dtype,
                shape=y.shape,
                version=1,
            )
    return y


def _compared(compare: Any, a: Any, b: Any) -> Tensor:
    """A file works out `size * 0.7` in float32, so that is only nearly what Python had."""
    if all(isinstance(x, int | torch.SymInt) for x in (a, b)):
        return compare(*(torch.scalar_tensor(x, dtype=torch.int64) for x in (a, b)))
    a, b = (torch.scalar_tensor(x, dtype=torch.float32) for x in (a, b))
    if compare in (operator.eq, operator.ne):
        return compare((a - b).abs() <= _ROUNDING * b.abs(), True)
    return compare(a, b)


def wire(graph: ir.Graph) -> None:
    graph.opset_imports.pop(_DOMAIN, None)
    for number, check in enumerate([node for node in graph if node.domain == _DOMAIN]):
        y: Any = check.outputs[0]
        # Out of range, OpenVINO gathers a zero only from floats.
        zero = add_initializer(graph, f"check{number}.zero", np.zeros(1), ir.DataType.FLOAT)
        marks = add_initializer(graph, f"check{number}.marks", _marks(y.dtype), y.dtype)
        name = check.attributes.get_string("condition")
        steps = [failed := ir.node("Cast", check.inputs[1:], {"to": ir.DataType.INT64})]
        steps.append(ir.node("Gather", [zero, *failed.outputs], name=name))
        steps.append(ir.node("Cast", steps[-1].outputs, {"to": ir.DataType.INT64}))
        steps.append(ir.node("Add", [*failed.outputs, *steps[-1].outputs]))
        steps.append(ir.node("Gather", [marks, *steps[-1].outputs]))
        join = "Or" if y.dtype == ir.DataType.BOOL else "Add"
        steps.append(ir.node(join, [check.inputs[0], *steps[-1].outputs]))
        graph.insert_before(check, steps)
        result = steps[-1].outputs[0]
        result.name, result.dtype, result.shape = y.name, y.dtype, y.shape
        y.replace_all_uses_with(result, replace_graph_outputs=True)
        graph.remove(check, safe=True)


def _marks(dtype: ir.DataType) -> np.ndarray:
    """What to add to an output while a check holds, and when it fails."""
    return np.array([0, np.nan if dtype.is_floating_point() else -(2**30) - 2**7])


def _text(value: Any) -> str:
    if not isinstance(value, Node):
        return str(value)
    if value.op in _ARITHMETIC and len(value.args) == 2:
        return f"({f' {_ARITHMETIC[value.op]} '.join(map(_text, value.args))})"
    if value.kind == "len":
        return f"len({_text(value.args[0])})"
    if value.kind == "size":
        return f"size({', '.join(map(str, value.args[1:]))})"
    return value.name
