"""Turns the torch calls that Python code makes into nodes. Every front end runs under it."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..graph import ops
from ..graph.node import Depends, Node
from ..support.trees import leaves, map_leaves
from .builder import Builder
from .symbols import Symbol, plain, symbol

_SIZES = {"size", "shape", "numel", "nelement", "len", "sym_numel"}
_RANKS = {"dim", "ndim", "ndimension"}
_VALUES = {"bool", "int", "float", "index", "item", "local_scalar_dense"}
_VALUES |= {"equal", "allclose", "is_nonzero", "contains"}
_EXPORTS = {"numpy", "array", "tolist", "dlpack", "complex"}
_FACTS = {"dtype", "device", "requires_grad", "is_cuda", "is_contiguous", "is_floating_point"}


class Recorder(TorchFunctionMode):
    def __init__(self, symbolic: bool = True, wanted: Collection[str] = ()) -> None:
        super().__init__()
        self.builder = Builder()
        self.symbolic = symbolic
        """Whether sizes are followed through Python code. If not, they are guarded."""
        self.wanted = wanted
        self.seen: dict[str, Tensor] = {}
        """Copies of the values of the `wanted` nodes."""
        self.unowned_constants: list[Node] = []
        """Constants that belong to no module, and that no recorded call made."""
        self._nodes: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._memory: weakref.WeakKeyDictionary[Any, list[tuple[Any, Node]]] = (
            weakref.WeakKeyDictionary()
        )
        self._journal: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # A toolkit's wrapper: it unpacks itself and calls again.
        return self.record(func, args, kwargs or {})

    def paused(self) -> AbstractContextManager[None]:
        """Calls made in this context are not recorded."""
        return torch._C.DisableTorchFunction()

    def add_input(self, tensor: Tensor, name: str = "") -> Node:
        node = self.builder.append("input", name, depends=Depends.DATA)
        self.builder.tape.inputs.append(node)
        return self.bind(tensor, node)

    def add_constant(self, tensor: Tensor, name: str = "") -> Node:
        parameter = isinstance(tensor, torch.nn.Parameter)
        node = self.builder.append("constant", name, value=tensor.data, parameter=parameter)
        return self.bind(tensor, node)

    def bind(self, tensor: Tensor, node: Node) -> Node:
        """From now on, this tensor object stands for `node`."""
        self._nodes[id(tensor)] = weakref.ref(tensor), node
        if not tensor.is_nested:
            node.shape, node.dtype = tuple(tensor.shape), tensor.dtype
        if _is_dense(tensor):
            sharers = self._memory.setdefault(tensor.untyped_storage(), [])
            node.base = sharers[0][1].base if sharers else node.base
            sharers.append((_geometry(tensor), node))
        self._observe(node, tensor)
        return node

    def node_of(self, value: Any) -> Any:
        """The node for a tensor or symbol as it is now. Other values stand for themselves."""
        if isinstance(value, Symbol):
            return value.source
        if not isinstance(value, Tensor):
            return value
        reference, node = self._nodes.get(id(value), (None, None))
        if node is None or reference is None or reference() is not value:
            node = self._adopt(value)
        node = self.builder.current(node)
        self._observe(node, value)
        return node

    def activations(self, values: Any) -> list[Node]:
        """The nodes of the tensors in `values` that depend on the inputs."""
        with self.paused():
            nodes = [self.node_of(x) for x in leaves(values) if isinstance(x, Tensor | Node)]
        return [self.builder.current(node) for node in nodes if node.depends is Depends.DATA]

    def record(self, function: Any, args: Any, kwargs: Any, run: Any = None) -> Any:
        """Make a call and record it. With `run`, that computes the result instead."""
        name = ops.raw_name(function)
        name = function.__self__.__name__ if name == "__get__" else name.strip("_")
        if name in _FACTS:
            return function(*args, **kwargs)
        if name == "set" and function.__name__ == "__set__":
            return self._assign(function, *args)
        tensors: list[tuple[Node, Tensor]] = []

        def to_node(value: Any) -> Any:
            node = self.node_of(value)
            if isinstance(value, Tensor):
                tensors.append((node, value))
            return node

        call = ops.normalize_call(function, *map_leaves((args, kwargs), to_node))
        if any(isinstance(leaf, Symbol) for leaf in leaves((args, kwargs))):
            args, kwargs = map_leaves((args, kwargs), plain)
        written = leaves(ops.written(call))
        for node in call.args[:1] if name in _EXPORTS else written:
            if isinstance(node, Node):
                self._back_up(node.base)
        result = run() if run else function(*args, **kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        if not written and not any(isinstance(output, Tensor) for output in outputs):
            return self._read(name.replace("sym_size", "size"), call, result, tensors)
        node = self.builder.add(call, label=_label(function, kwargs))
        self._annotate(node, tensors)
        if isinstance(result, Tensor):
            self.bind(result, node)
        elif isinstance(result, tuple | list):
            self._unpack(node, result)
        return result

    def undo_writes(self) -> None:
        """Restore every constant that the recorded code overwrote."""
        for tensor, saved in self._journal.values():
            if not torch.equal(tensor, saved):
                tensor.copy_(saved)
        self._journal.clear()

    def _annotate(self, node: Node, tensors: list[tuple[Node, Tensor]]) -> None:
        if not torch.is_grad_enabled():
            node.gradient = "stopped" if torch._C._is_fwd_grad_enabled() else "custom"
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            node.opaque = "it runs under autocast; turn that off in the model"
        for source, tensor in tensors if node.depends is Depends.DATA else ():
            if source.depends is not Depends.DATA and source.op is not None:
                source.value = tensor.detach()

    def _unpack(self, node: Node, results: Any) -> None:
        for position, result in enumerate(results):
            if isinstance(result, Tensor | tuple | list):
                item = ops.NormalizedCall("getitem", operator.getitem, (node, position), {})
                child = self.builder.add(item, label="result")
                if isinstance(result, Tensor):
                    self.bind(result, child)
                else:
                    self._unpack(child, result)
        if node.kind in ("unbind", "split", "chunk") and node.depends:
            count = self.builder.add(ops.NormalizedCall("len", len, (node,), {}))
            count.depends = Depends.SIZES
            self.builder.require(count, len(results), f"the number of parts of {node.name!r}")

    def _read(self, name: str, call: ops.NormalizedCall, result: Any, tensors: Any) -> Any:
        """Follow a call that takes something out of tensors and into Python."""
        depends = max((node.depends for node, _ in tensors), default=Depends.NOTHING)
        if depends is Depends.NOTHING:
            return result
        builder, source = self.builder, tensors[0][0]
        if name in _RANKS or isinstance(result, torch.Size):
            builder.tape.rank_reads.append(len(builder.tape.nodes))
        if name in _SIZES and isinstance(result, torch.Size):
            return torch.Size([self._size(source, axis, size) for axis, size in enumerate(result)])
        if name in _SIZES:
            axes = [*call.args[1:], *call.kwargs.values()]
            size = self._size(source, 0 if name == "len" else next(iter(axes), None), result)
            return size.pin() if name == "len" and isinstance(size, Symbol) else size
        if name in _VALUES:
            node = builder.add(call)
            if name in ("item", "local_scalar_dense") and not isinstance(result, bool):
                return self._number(node, result)
            builder.require(node, result, f"the value of {source.name!r}")
            builder.tape.untraced_values |= not isinstance(result, bool)
        elif name in _EXPORTS:
            check = builder.require(source, None, "")
            check.opaque = f"Python code reads {source.name!r} with {name}(); use torch calls there"
            builder.tape.untraced_values = True
        return result

    def _size(self, source: Node, axis: int | None, size: int) -> Any:
        op, args = (Tensor.numel, (source,)) if axis is None else (Tensor.size, (source, axis))
        node = self.builder.add(ops.NormalizedCall("size", op, args, {}))
        node.depends = Depends.SIZES
        return self._number(node, size)

    def _number(self, node: Node, value: Any) -> Any:
        number = symbol(self.builder, node, value)
        return number if self.symbolic else number.pin()

    def _assign(self, setter: Callable[..., Any], tensor: Tensor, value: Any) -> None:
        """`tensor.data = value` makes the object stand for another node."""
        node = self.node_of(value) if setter.__self__.__name__ == "data" else None  # type: ignore[attr-defined]
        setter(tensor, value)
        if node:
            self._nodes[id(tensor)] = weakref.ref(tensor), node

    def _adopt(self, tensor: Tensor) -> Node:
        """Account for a tensor object that no recorded call returned."""
        sharers = self._memory.get(tensor.untyped_storage(), []) if _is_dense(tensor) else []
        for geometry, node in reversed(sharers):
            if geometry == _geometry(tensor):
                self._nodes[id(tensor)] = weakref.ref(tensor), node
                return node
        self.unowned_constants.append(self.add_constant(tensor))
        return self.unowned_constants[-1]

    def _back_up(self, base: int) -> None:
        for node in self.builder.tape.nodes[base : base + 1]:
            if node.kind == "constant" and base not in self._journal:
                self._journal[base] = node.value, node.value.clone()

    def _observe(self, node: Node, tensor: Tensor) -> None:
        if node.name in self.wanted and node.name not in self.seen:
            self.seen[node.name] = tensor.detach().as_subclass(Tensor).clone()


def _label(function: Any, kwargs: dict[str, Any]) -> str:
    """The operation's part of a node's name."""
    name = ops.raw_name(function)
    return "relu_" if name == "relu" and kwargs.get("inplace") else name


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _geometry(tensor: Tensor) -> Any:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
