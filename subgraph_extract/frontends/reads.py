"""Calls that take something out of a tensor and into Python.

Sizes are followed, and a few facts are harmless. Anything else is guarded if it is a plain value,
and refused if not.
"""

from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.node import Depends, Node
from ..support.trees import leaves
from .builder import Builder
from .symbols import Symbol, symbol

# What a region takes from its own inputs, or what cannot change a result.
HARMLESS = {"dtype", "device", "layout", "element_size", "itemsize", "get_device", "hash", "names"}
HARMLESS |= {"is_floating_point", "is_complex", "is_signed", "is_quantized", "is_nested"}
HARMLESS |= {"is_cuda", "is_cpu", "is_meta", "is_mps", "is_xpu", "is_xla", "is_sparse", "is_mkldnn"}
HARMLESS |= {"result_type", "register_hook", "retain_grad", "record_stream", "is_inference"}
GRADIENT_FACTS = {"requires_grad", "grad_fn", "is_leaf"}
EXPORTS = {"numpy", "array", "dlpack", "untyped_storage", "storage", "data_ptr"}
"""These hand over the memory itself."""

_SIZES = {"size", "shape", "numel", "nelement", "len", "sym_numel", "sym_size"}
_RANKS = {"dim", "ndim", "ndimension"}
_NUMBERS = {"item", "local_scalar_dense"}
_LAYOUT = {"stride", "sym_stride", "storage_offset", "is_contiguous", "nbytes", "is_same_size"}
_PLAIN = (bool, int, float, complex, str)


class Reads:
    def __init__(self, builder: Builder, symbolic: bool) -> None:
        self.builder = builder
        self.symbolic = symbolic
        """Whether sizes are followed through Python code. If not, they are guarded."""

    def follow(self, name: str, call: ops.NormalizedCall, result: Any) -> Any:
        """What the model's code gets in place of `result`."""
        nodes = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Node) and x.depends]
        if not nodes or (name == "type" and isinstance(result, str)):
            return result
        source, tape = nodes[0], self.builder.tape
        if name in _RANKS or isinstance(result, torch.Size):
            tape.rank_reads.append(len(tape.nodes))
        if name in _RANKS:
            return result
        if name in _SIZES:
            return self._sizes(name, call, source, result)
        if name in _NUMBERS and not isinstance(result, bool):
            return self._number(self.builder.add(call), result)
        if name in EXPORTS or not all(isinstance(x, _PLAIN) for x in leaves(result)):
            reason = f"Python code reads {source.name!r} with {name}(); use torch calls there"
            self.builder.refuse_after(source, reason)
        elif name in _LAYOUT:
            node = self.builder.add(call)
            node.depends = Depends.SIZES
            self.builder.require(node, result, f"{name}() of {source.name!r}")
            if not isinstance(result, bool):
                self.builder.bake()
            return result
        else:
            # The tensor itself is compared where it can be, which `torch.export` can follow.
            is_cast = name in ("bool", "is_nonzero")
            read = ops.NormalizedCall("to", Tensor.bool, (source,), {}) if is_cast else call
            self.builder.require(
                self.builder.add(read, name), result, f"the value of {source.name!r}"
            )
        tape.untraced_values |= not isinstance(result, bool)
        return result

    def _sizes(self, name: str, call: ops.NormalizedCall, source: Node, result: Any) -> Any:
        if isinstance(result, torch.Size):
            return torch.Size([self._size(source, axis, size) for axis, size in enumerate(result)])
        if name == "len":  # Python takes nothing but a real integer for a length.
            size = self._size(source, 0, result)
            return size.pin() if isinstance(size, Symbol) else size
        axes = [*call.args[1:], *call.kwargs.values()]
        return self._size(source, axes[0] if axes else None, result)

    def _size(self, source: Node, axis: int | None, size: int) -> Any:
        op, args = (Tensor.numel, (source,)) if axis is None else (Tensor.size, (source, axis))
        node = self.builder.add(ops.NormalizedCall("size", op, args, {}))
        node.depends = Depends.SIZES
        return self._number(node, size)

    def _number(self, node: Node, value: Any) -> Any:
        number = symbol(self.builder, node, value)
        return number if self.symbolic else number.pin()
