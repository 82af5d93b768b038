"""Turns the torch calls that Python code makes into nodes. Every front end runs under it.

It trusts nothing that it has not seen. A write is found by the tensor's version, whatever the
call's name. An operator that ran without a call being seen gives a node that cannot be extracted.
"""

import operator
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..ir import ops
from ..ir.node import Depends, Node, constants_of
from ..support.trees import leaves, map_leaves, named_tensors
from . import modes, reads, rewrites, subclasses
from .builder import Builder
from .memory import Memory
from .symbols import Symbol, plain, replace_survivors

_UNSEEN = (
    "it comes from code that torch cannot record, such as TorchScript, vmap, a C++ extension or "
    "another thread; use plain torch calls there"
)
_DRAWN = "Python code draws a random number here; draw it with torch, or take it out of eval mode"
_COUNTED = {"unbind", "split", "chunk", "tensor_split", "unsafe_chunk", "unsafe_split"}
_COUNTED |= {"hsplit", "vsplit", "dsplit"}
_OPENED = (F.multi_head_attention_forward, F.triplet_margin_with_distance_loss)
"""The first has layers inside, and the second calls the user's function."""
_NUMBERS = frozenset({int, float, bool, type(None)})
Operands = list[tuple[Node, Tensor]]


class Recorder(TorchFunctionMode):
    def __init__(self, symbolic: bool = True, keeps_dequantized: bool = True) -> None:
        """Keeping the floats of weights that are stored as integers saves time, at 4 to 8 times
        their memory.
        """
        super().__init__()
        self._keeps_dequantized = keeps_dequantized
        self.builder, self.memory = Builder(), Memory()
        self.reads, self.watcher = reads.Reads(self.builder, symbolic), modes.Watcher(self._unseen)
        self.unowned_constants: list[Node] = []
        """Those that belong to no module, and that no recorded call made."""
        self.read_gradient_facts = False
        self.drew = False
        """Whether Python code drew from a generator of Python's or NumPy's."""
        self.has_drawn: Callable[[], bool] | None = None
        """If set, it is asked before each call whether Python code drew a random number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(kind, Tensor) for kind in types):
            return NotImplemented  # A toolkit's wrapper: it unpacks itself and calls again.
        if modes.inside_transform():
            return func(*args, **kwargs or {})
        if func in _OPENED:
            with self:
                return rewrites.opened(func)(*args, **kwargs or {})
        return self.watcher.without(self.record, func, args, kwargs or {})

    def paused(self) -> modes.Paused:
        return modes.Paused(self.watcher)

    def close(self) -> None:
        del self.watcher, self.has_drawn  # They refer back here, and would keep the tape alive.
        self.builder.close()
        replace_survivors(self.builder)

    def on_value(self, node: Node, tensor: Tensor) -> None:
        """For subclasses: called with a node's value when it is made, and when it is used."""

    def on_boundary(self, call: str, side: str, tensors: dict[str, Tensor]) -> None:
        """For subclasses: called with what enters or leaves a module call."""

    def add_input(self, tensor: Tensor, name: str = "") -> Node:
        node = self.builder.append("input", name, depends=Depends.DATA)
        self.builder.tape.inputs.append(node)
        return self.bind(tensor, node)

    def add_constant(self, tensor: Tensor, name: str = "", stand_in: Tensor | None = None) -> Node:
        """Code that gets a `stand_in` may still reach the tensor itself, by a closure."""
        if subclasses.is_wrapper(tensor):
            return self.bind(tensor, subclasses.lower_weight(self.builder, tensor, name))
        parameter = isinstance(tensor, torch.nn.Parameter)
        node = self.builder.append("constant", name, value=tensor.data, parameter=parameter)
        if stand_in is None:
            return self.bind(tensor, node)
        self.memory.point(tensor, node, node.index)
        return self.bind(stand_in, node)

    def bind(self, tensor: Tensor, node: Node) -> Node:
        """From now on, this tensor object stands for `node`."""
        self.memory.point(tensor, node, len(self.builder.tape.nodes))
        self.memory.add_view(tensor, node)
        if not tensor.is_nested:
            node.shape, node.dtype, node.device = tuple(tensor.shape), tensor.dtype, tensor.device
        self.on_value(node, tensor)
        return node

    def node_of(self, value: Any) -> Any:
        """The node for a tensor or symbol as it is now. Other values stand for themselves."""
        if not isinstance(value, Tensor):
            return value.source if isinstance(value, Symbol) else value
        if (binding := self.memory.look_up(value)) is None:
            node = self._adopt(value)
        else:
            _, node, version, position = binding
            if version != modes.version_of(value):
                if not self.builder.written_since(node, position):
                    self.builder.add_opaque([node], _UNSEEN, writes=(node.base,))
                self.memory.point(value, node, len(self.builder.tape.nodes))
        node = self.builder.current(node)
        self.on_value(node, value)
        return node

    def boundary(self, values: Any, call: str | None = None, side: str = "") -> dict[str, Node]:
        """The nodes of the tensors in `values`, by name. `call` says whose `side` they are."""
        if modes.inside_transform():
            return {}
        with self.paused():
            found, nodes = named_tensors(values, (Tensor, Node)), {}
            for name, x in found.items():
                nodes[name] = self.builder.current(x) if isinstance(x, Node) else self.node_of(x)
                if nodes[name].depends is Depends.SIZES:
                    self._keep_value(nodes[name], x)
            if call is not None:
                self.on_boundary(call, side, found)
        return nodes

    def activations(self, values: Any) -> list[Node]:
        """The nodes of the tensors in `values` that depend on the inputs' data."""
        return [node for node in self.boundary(values).values() if node.depends is Depends.DATA]

    def record(
        self, function: Any, args: Any, kwargs: Any, run: Any = None, label: str = ""
    ) -> Any:
        """Make a call and record it. With `run`, that computes the result instead."""
        name = ops.raw_name(function)
        if name == "__set__":
            return self._assign(function, *args)
        name = function.__self__.__name__ if name == "__get__" else name.strip("_")
        if name in reads.HARMLESS or name in reads.GRADIENT_FACTS:
            self.read_gradient_facts |= name in reads.GRADIENT_FACTS
            return function(*args, **kwargs)
        if function is torch._assert:
            self.builder.forgive_texts(str(args[1] if len(args) > 1 else kwargs["message"]))
            if isinstance(args[0], Tensor):
                return function(self.record(Tensor.__bool__, args[:1], {}), *args[1:], **kwargs)
            return function(*args, **kwargs)
        last = None
        if name in rewrites.REWRITES and not ops.raw_name(function).removesuffix("__").endswith(
            "_"
        ):
            last = rewrites.REWRITES[name](name, self._helper, self._depends, *args, **kwargs)
        call, operands = self._normalized(*(last or (function, args, kwargs)))
        if self.builder.symbols:
            args, kwargs = map_leaves((args, kwargs), plain)
        declared = [node for node in leaves(ops.written(call)) if isinstance(node, Node)]
        if declared or name in reads.EXPORTS:
            self._back_up(declared or [node for node, _ in operands])
        run = run or (lambda: function(*args, **kwargs))
        result, writes, is_random = self._watch(run, call, operands)
        gives_tensors = isinstance(result, Tensor) or any(
            isinstance(y, Tensor) for y in leaves(result)
        )
        if not (declared or writes or gives_tensors):
            return self.reads.follow(name, call, result)
        node = self.builder.add(call, label or _label(function, kwargs), declared + writes)
        if is_random:
            node.depends = Depends.DATA
        self._annotate(node, operands)
        if any(subclasses.is_wrapper(tensor) for _, tensor in operands):
            subclasses.confirm(node, operands, result)
        if isinstance(result, Tensor):
            self.bind(result, node)
        elif isinstance(result, tuple | list):
            self._unpack(node, result)
        return result

    def _helper(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """It has a label of its own, so that the source's calls keep their numbers."""
        return self.record(function, args, kwargs, label=ops.HELPER + ops.raw_name(function))

    def _depends(self, tensor: Tensor) -> Depends:
        return self.node_of(tensor).depends

    def _normalized(self, function: Any, *arguments: Any) -> tuple[ops.NormalizedCall, Operands]:
        operands: Operands = []

        def to_node(value: Any) -> Any:
            if type(value) in _NUMBERS:
                return value
            node = self.node_of(value)
            if isinstance(value, Tensor):
                operands.append((node, value))
            return node

        call = ops.normalize_call(function, *map_leaves(arguments, to_node))
        if self.has_drawn and any(node.depends for node, _ in operands) and self.has_drawn():
            self.builder.refuse_after(
                max((n for n, _ in operands), key=lambda n: n.depends), _DRAWN
            )
        return call, operands

    def _watch(
        self, run: Callable[[], Any], call: ops.NormalizedCall, operands: Operands
    ) -> tuple[Any, list[Node], bool]:
        """A call's result, what it overwrote, and whether it made constants random.

        A Python function can do either without its name saying so.
        """
        unknown = isinstance(call.op, types.FunctionType) and call.kind not in ops.KNOWN
        copied = self._back_up([node for node, _ in operands]) if unknown else []
        on_constants = unknown and not any(node.depends is Depends.DATA for node, _ in operands)
        generator = torch.get_rng_state() if on_constants else None
        versions = [modes.version_of(tensor) for _, tensor in operands]
        result = run()
        for constant in copied:
            self.memory.release_unchanged(constant)
        pairs = zip(operands, versions, strict=True)
        writes = [node for (node, tensor), old in pairs if modes.version_of(tensor) != old]
        drew = generator is not None and not torch.equal(generator, torch.get_rng_state())
        return result, writes, drew

    def _unseen(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An operator that no recorded call accounts for. On constants, it makes a constant."""
        if getattr(func, "is_view", False) or ops.raw_name(func).startswith(("empty", "lift")):
            return func(*args, **kwargs)
        if self._reads_only_constants(func, args):
            return func(*args, **kwargs)
        call = ops.NormalizedCall(
            ops.raw_name(func), func, *map_leaves((args, kwargs), self.node_of)
        )
        sources = [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Node)]
        written = [x for x in leaves(ops.written(call)) if isinstance(x, Node)]
        self._back_up(written)
        result = func(*args, **kwargs)
        tensors = [y for y in leaves(result) if isinstance(y, Tensor)]
        node = self.builder.add_opaque(sources, _UNSEEN, tuple(x.base for x in written))
        for number, tensor in enumerate(tensors):
            self.bind(tensor, self.builder.add_opaque([node], _UNSEEN) if number else node)
        if not tensors and sources:
            self.builder.refuse_after(node, _UNSEEN)
            self.builder.tape.untraced_values = True
        return result

    def _reads_only_constants(self, func: Any, args: Any) -> bool:
        tensors = [x for x in leaves(args) if isinstance(x, Tensor)]
        if not tensors or getattr(getattr(func, "_schema", None), "is_mutable", False):
            return False
        return not any(node.depends for x in tensors for _, node in self.memory.sharers(x)[:1])

    def _annotate(self, node: Node, operands: Operands) -> None:
        if modes.inside_autograd_function():
            node.gradient = "custom"
        elif not torch.is_grad_enabled():
            node.gradient = "stopped"
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            node.opaque = "it runs under autocast; turn that off in the model"
        if isinstance(node.kwargs.get("generator"), torch.Generator):
            node.opaque = "it draws from a generator of the model's own; use torch's default one"
            node.depends, node.kwargs["generator"] = Depends.DATA, None
        if node.depends is Depends.DATA:
            for source, tensor in operands:
                self._keep_value(source, tensor)

    def _keep_value(self, node: Node, tensor: Any) -> None:
        """Spare a later evaluation of a computed constant."""
        if node.depends is not Depends.DATA and node.op is not None and isinstance(tensor, Tensor):
            skipped = subclasses.is_wrapper(tensor) or (
                not self._keeps_dequantized and _is_dequantized(node)
            )
            node.value = None if skipped else tensor.detach()

    def _unpack(self, node: Node, results: Any) -> None:
        for position, result in enumerate(results):
            if isinstance(result, Tensor | tuple | list):
                item = ops.NormalizedCall("getitem", operator.getitem, (node, position), {})
                child = self.builder.add(item, label="result")
                if isinstance(result, Tensor):
                    self.bind(result, child)
                else:
                    self._unpack(child, result)
        follows_sizes = any(x.depends is Depends.SIZES and x.shape is None for x in node.inputs)
        if node.depends and (node.kind in _COUNTED or follows_sizes or node.kind == "where"):
            count = self.builder.add(ops.NormalizedCall("len", len, (node,), {}))
            count.depends = Depends.SIZES
            self.builder.require(count, len(results), f"the number of parts of {node.name!r}")

    def _assign(self, setter: Any, tensor: Tensor, value: Any) -> None:
        """`tensor.data = value` makes the object stand for another node."""
        node = self.node_of(value) if setter.__self__.__name__ == "data" else None
        setter(tensor, value)
        if node:
            self.memory.point(tensor, node, len(self.builder.tape.nodes))

    def _adopt(self, tensor: Tensor) -> Node:
        """Account for a tensor object that no recorded call returned."""
        sharers = self.memory.sharers(tensor)
        for is_same_view, node in sharers:
            if is_same_view:
                self.memory.point(tensor, node, len(self.builder.tape.nodes))
                return node
        if sharers and sharers[0][1].depends:
            return self.bind(tensor, self.builder.add_opaque([sharers[0][1]], _UNSEEN))
        self.unowned_constants.append(self.add_constant(tensor))
        return self.unowned_constants[-1]

    def _back_up(self, nodes: list[Node]) -> list[Node]:
        """Copy the model's own memory behind these nodes. Returns what had no copy yet."""
        bases = (self.builder.tape.nodes[node.base] for node in nodes)
        return [base for base in bases if base.kind == "constant" and self.memory.back_up(base)]


def _label(function: Any, kwargs: dict[str, Any]) -> str:
    """The operation's part of a node's name."""
    name = ops.raw_name(function)
    return "relu_" if name == "relu" and kwargs.get("inplace") else name


def _is_dequantized(node: Node) -> bool:
    largest = [] if node.depends else constants_of(node)[:1]
    return any(constant.value.dtype in (torch.int8, torch.uint8) for constant in largest)
