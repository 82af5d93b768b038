"""Weights that are tensor subclasses, such as torchao's, as nodes on plain tensors."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import fake_quant, ops
from ..ir.interpreter import evaluate, run_node
from ..ir.node import Depends, Node
from ..support.memory import ignoring, raise_if_out_of_memory
from ..support.tolerances import is_close
from .builder import Builder

_PLAIN = (Tensor, torch.nn.Parameter)


def is_wrapper(tensor: Any) -> bool:
    """Whether a tensor's values are kept in other tensors, in a format of its own."""
    is_subclass = type(tensor) not in _PLAIN and not tensor.is_nested
    return is_subclass and hasattr(tensor, "__tensor_flatten__")


def plain_parts(tensor: Any) -> list[Tensor]:
    """The tensors that hold a tensor's values: for most, itself."""
    if not is_wrapper(tensor):
        return [tensor]
    keys = tensor.__tensor_flatten__()[0]
    return [part for key in keys for part in plain_parts(getattr(tensor, key))]


def lower_weight(builder: Builder, weight: Any, name: str) -> Node:
    """The node of its dequantized value."""

    def part(key: str, value: Tensor | None) -> Node | None:
        if value is None:
            return None
        facts: Any = {"shape": tuple(value.shape), "dtype": value.dtype, "device": value.device}
        path = name and f"{name}{key}"
        return builder.append("constant", path, value=value.detach(), parameter=False, **facts)

    integers, kind = getattr(weight, "qdata", None), type(weight).__name__
    if integers is not None and integers.dtype == torch.int8 and integers.shape == weight.shape:
        bits = int(str(getattr(weight, "target_dtype", torch.int8)).rpartition("int")[2])
        bits -= bool(getattr(weight, "reduce_range", False))
        given = {key: part(f".{key}", getattr(weight, key)) for key in ("scale", "zero_point")}
        limits = {"qmin": -(2 ** (bits - 1)), "qmax": 2 ** (bits - 1) - 1}
        kwargs = {**given, **limits, "block_size": tuple(weight.block_size), "dtype": weight.dtype}
        call = (
            "dequantize_blocks",
            fake_quant.dequantize_blocks,
            (part(".qdata", integers),),
            kwargs,
        )
        return builder.add(ops.NormalizedCall(*call))
    if (values := _dequantized(weight)) is None:
        return builder.add_opaque([], f"it is a {kind}, which only its own kernels can read")
    copy = "dequantized_copy", fake_quant.dequantized_copy, (part("", values),), {"origin": kind}
    return builder.add(ops.NormalizedCall(*copy))


def _dequantized(weight: Any) -> Tensor | None:
    """A format that is packed for one kernel may show its values only in a product."""

    def by_product() -> Tensor:
        identity = torch.eye(weight.shape[-1], dtype=weight.dtype, device=weight.device)
        # Overrides are switched off while a model's tensors are read.
        return weight.__torch_function__(F.linear, (type(weight),), (identity, weight)).T

    for read in (getattr(weight, "get_original_weight", weight.dequantize), by_product):
        with ignoring(Exception):  # It has no such method, or none for this device.
            if not is_wrapper(values := read().to(weight.dtype)):
                return values.contiguous()
    return None


def confirm(node: Node, operands: list[tuple[Node, Tensor]], result: Any) -> None:
    """A subclass may compute anything. Refuse the call unless plain tensors give its result."""
    if not isinstance(result, Tensor) or is_wrapper(result) or node.opaque:
        return
    kind = next(type(tensor).__name__ for _, tensor in operands if is_wrapper(tensor))
    try:
        values = {n.index: evaluate(n) if is_wrapper(x) else x for n, x in operands}
        values |= {n.index: n.value for n in node.inputs if n.index not in values}
        rounds = any(source.depends and source.kind in ops.QUANTIZERS for source in node.inputs)
        with torch.no_grad():
            agrees = not node.writes and is_close(run_node(node, values), result, rounds)
    except Exception as error:
        raise_if_out_of_memory(error)
        agrees = False
    if not agrees:
        node.opaque = f"its {kind} computes something else than the dequantized weight would"
        node.depends = Depends.DATA
