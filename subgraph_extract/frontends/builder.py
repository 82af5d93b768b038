"""Appends nodes to a tape: names them, and gives every in-place write an edge."""

import re
import reprlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.node import Call, Depends, Node, Tape
from ..ir.primitives import after, guard
from ..support.models import NNCF_HOOKS
from ..support.trees import leaves, map_leaves

_HOOK = re.compile(rf"{NNCF_HOOKS}\.(\w+_hook)s\.([^.]+)\.(\d+)")
_PLACES = frozenset({torch.device, torch.dtype})


class Builder:
    def __init__(self) -> None:
        self.tape = Tape(calls={"": Call("", "", None, builtin=False, start=0)})
        self.stack = [(self.tape.calls[""], "")]
        """The running module calls, each with the prefix of its nodes' names."""
        self.symbols: list[weakref.ref[Any]] = []
        self._texts: list[tuple[str, Callable[[], Any]]] = []
        self._counts: Counter[tuple[str, str]] = Counter()
        self._last_write: dict[int, Node] = {}
        self._refreshed: dict[Node, Node] = {}

    def enter(self, path: str, builtin: bool) -> Call:
        """Start a module call. Its nodes are named as NNCF would name them."""
        parent, prefix = self.stack[-1]
        owner, _, child = path.rpartition(".")
        if owner == parent.path:
            prefix += f"{child}/"
        elif hook := _HOOK.fullmatch(path):
            prefix += f"{hook[1]}__{hook[2].replace('/', '-')}[{hook[3]}]/"
        name = self.next_call(path)
        self._next("call", path)
        call = self.tape.calls[name] = Call(name, path, parent.name, builtin, len(self.tape.nodes))
        self.stack.append((call, prefix))
        return call

    def next_call(self, path: str) -> str:
        repeat = self._counts["call", path]
        return f"{path}@{repeat}" if repeat or not path else path

    def leave(self) -> None:
        self._pin_texts()
        self.stack.pop()[0].stop = len(self.tape.nodes)

    def append(self, kind: str, name: str = "", label: str = "", **fields: Any) -> Node:
        call, prefix = self.stack[-1]
        if not name:
            name = (prefix or "/") + (label or kind)
            name = f"{name}/{self._next('node', name)}"
        index = len(self.tape.nodes)
        node = Node(index, name, kind, call=call.name, base=index, **fields)
        self.tape.nodes.append(node)
        return node

    def add(self, call: ops.NormalizedCall, label: str = "", written: Iterable[Node] = ()) -> Node:
        """Append a call whose tensors are given as nodes. It overwrites the `written` ones."""
        if self._texts and call.kind not in ("size", "arithmetic", "guard"):
            self._pin_texts()
        found = leaves((call.args, call.kwargs))
        inputs = tuple({leaf: None for leaf in found if isinstance(leaf, Node)})
        depends = max((source.depends for source in inputs), default=Depends.NOTHING)
        node = self.append(
            call.kind,
            label=label,
            op=call.op,
            args=call.args,
            kwargs=call.kwargs,
            inputs=inputs,
            names_device=call.kind not in ops.QUANTIZERS
            and not _PLACES.isdisjoint(map(type, found)),
            depends=Depends.DATA if ops.is_random(call) else depends,
            writes=tuple({x.base: None for x in written}),
        )
        self._last_write.update(dict.fromkeys(node.writes, node))
        return node

    def add_opaque(self, sources: list[Node], reason: str, writes: tuple[int, ...] = ()) -> Node:
        """Append a value that cannot be computed again."""
        inputs = tuple(dict.fromkeys(sources))
        node = self.append(
            "unseen", args=inputs, inputs=inputs, depends=Depends.DATA, writes=writes, opaque=reason
        )
        self._last_write.update(dict.fromkeys(writes, node))
        return node

    def written_since(self, node: Node, position: int) -> bool:
        write = self._last_write.get(node.base)
        return write is not None and write.index >= position - 1

    def add_unrun(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Node:
        """Append a call on values that are not known, judging by its name what it returns."""
        args, kwargs = map_leaves(
            (args, kwargs), lambda x: self.current(x) if isinstance(x, Node) else x
        )
        call = ops.normalize_call(function, args, kwargs)
        node = self.add(call, "", [x for x in leaves(ops.written(call)) if isinstance(x, Node)])
        first = node.args[0] if node.args else None
        if ops.describes(node):
            node.depends = min(node.depends, Depends.SIZES)
        elif isinstance(first, Node) and (first.base in node.writes or ops.may_alias(node.kind)):
            node.base = first.base
        return node

    def current(self, node: Node) -> Node:
        """The node for a tensor as it is now, after any writes to its memory."""
        if not self._last_write:
            return node
        stale, node = node, self._refreshed.get(node, node)
        write = self._last_write.get(node.base)
        if write is None or write.index <= node.index:
            return node
        fresh = self._refreshed[stale] = self.add(
            ops.NormalizedCall("after", after, (node, write), {})
        )
        fresh.base, fresh.shape = node.base, node.shape
        fresh.dtype, fresh.device = node.dtype, node.device
        return fresh

    def require(self, node: Node, value: Any, what: str) -> Node:
        """Note that the rest of the recording holds only while `node` has this value."""
        place = self.stack[-1][0].name or "the model"
        message = (
            f"The code in {place!r} depends on {what}, which was {reprlib.repr(value)} when it "
            "was recorded and differs now. Extract again with example inputs like this one."
        )
        check = self.add(ops.NormalizedCall("guard", guard, (node, value, message), {}))
        self.tape.guards.append(check)
        return check

    def refuse_after(self, node: Node, reason: str) -> None:
        """Note that the rest of the recording rests on something that cannot be checked."""
        self.require(node, None, "").opaque = reason

    def note_text(self, text: str, pin: Callable[[], Any]) -> None:
        """A number became text. It is pinned, unless that was only an assertion's message."""
        self._texts.append((text, pin))

    def forgive_texts(self, message: str) -> None:
        while self._texts and self._texts[-1][0] in message:
            before, _, after = message.rpartition(self._texts.pop()[0])
            message = before + after

    def _pin_texts(self) -> None:
        while self._texts:
            self._texts.pop()[1]()

    def bake(self) -> None:
        """Note that a size has reached Python code as a plain number."""
        self.tape.baked_from = min(self.tape.baked_from, len(self.tape.nodes))

    def finish(self) -> Tape:
        while self.stack:
            self.leave()
        for node in self.tape.nodes:
            if node.op and node.base in self._last_write and isinstance(node.value, Tensor):
                node.value = None  # Overwritten since, perhaps. It is computed again on demand.
        return self.tape

    def close(self) -> None:
        """After this, a symbol that is still alive is only a number."""
        self.stack.clear()
        self._texts.clear()

    def _next(self, *key: Any) -> int:
        self._counts[key] += 1
        return self._counts[key] - 1
