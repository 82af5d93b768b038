"""Nodes, module calls, and the tape that lists them in execution order."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

import torch

from ..released import Versioned, stamped, upgraded


class Depends(IntEnum):
    """What of the model's inputs a value depends on."""

    NOTHING = 0
    SIZES = 1
    DATA = 2


@dataclass(eq=False, repr=False)
class Node:
    """One value. Nodes only point backwards, so a list of them pickles without deep recursion."""

    index: int
    name: str
    kind: str
    """The operation's bare name ("conv2d", "mul"), or "input" or "constant"."""
    op: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    inputs: tuple[Node, ...] = ()
    depends: Depends = Depends.NOTHING
    call: str = ""
    """The innermost module call that was running."""
    shape: tuple[int, ...] | None = None
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    value: Any = None
    """Kept for constants and sizes. Never an activation."""
    base: int = -1
    """The index of the node that owns the memory: its own, unless it is a view or a write."""
    writes: tuple[int, ...] = ()
    """The bases that it overwrites."""
    parameter: bool = False
    names_device: bool = False
    """Whether its arguments name a device or a dtype."""
    gradient: str = ""
    """"stopped" under `no_grad`, "custom" in an `autograd.Function`."""
    opaque: str = ""
    """Why it cannot be replayed."""

    def __repr__(self) -> str:
        return f"<{self.kind} {self.name}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {f.name: getattr(self, f.name) for f in fields(self)}
        return stamped({**state, "op": _address(self.op) or self.op})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded(self, state))
        if isinstance(state["op"], tuple):
            module, path = state["op"]
            self.op = functools.reduce(getattr, path.split("."), importlib.import_module(module))  # type: ignore[assignment]


@dataclass(eq=False)
class Call(Versioned):
    """One call of a module: the nodes from `start` up to `stop`."""

    name: str
    path: str
    parent: str | None
    builtin: bool
    """Torch's own modules pass no sizes off as fixed numbers."""
    start: int
    stop: int = sys.maxsize
    inputs: list[Node] | None = None
    outputs: list[Node] | None = None
    input_names: list[str] | None = None
    """The source's argument names and keys, where it has them."""
    output_names: list[str] | None = None
    sized_inputs: dict[str, Node] | None = None
    """The tensors that it was given which depend only on sizes, such as rotary tables."""

    def set_boundary(self, entering: dict[str, Node], leaving: dict[str, Node]) -> None:
        given = {name: node for name, node in entering.items() if node.depends is Depends.DATA}
        self.input_names, self.inputs = list(given), list(given.values())
        self.output_names, self.outputs = list(leaving), list(leaving.values())
        self.sized_inputs = {
            k: node for k, node in entering.items() if node.depends is Depends.SIZES
        }

    def __contains__(self, node: Node) -> bool:
        return self.start <= node.index < self.stop


@dataclass(eq=False)
class Tape(Versioned):
    """A lowered model."""

    nodes: list[Node] = field(default_factory=list)
    calls: dict[str, Call] = field(default_factory=dict)
    aliases: dict[str, Node | Call] = field(default_factory=dict)
    """Names that the source has for a node or a call, beside ours."""
    inputs: list[Node] = field(default_factory=list)
    outputs: list[Node] = field(default_factory=list)
    guards: list[Node] = field(default_factory=list)
    rank_reads: list[int] = field(default_factory=list)
    """The positions at which Python code asked for an activation's rank."""
    baked_from: int = sys.maxsize
    """From this position on, a plain number may be a size of the example in disguise."""
    free_axes: list[list[int]] = field(default_factory=list)
    """For each input, those that were exported as dynamic. No plain number is their size."""
    untraced_values: bool = False
    """Whether values of the inputs reached Python code as plain numbers or arrays."""
    numbers: dict[int, Node] = field(default_factory=dict)
    """The result's Python numbers that come from the inputs, by their place among all of them."""
    same_padded: set[int] = field(default_factory=set)
    """The convolutions whose padding was found to follow TensorFlow's formula."""
    disputed: dict[int, str] = field(default_factory=dict)
    """By index, the nodes that a second run of the source did not confirm."""
    audited: bool = False
    """Whether `disputed` was looked for. A graph that is its own source needs no second run."""
    example: Any = None
    """The shapes and types of the example inputs."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state.pop("returns_numbers", None)
        # Earlier versions lack these.
        super().__setstate__({"disputed": {}, "numbers": {}, "free_axes": []} | state)

    @property
    def follows_sizes(self) -> bool:
        """Whether each size that became a plain number has a guard, as after an eager run."""
        return self.baked_from > 0

    @functools.cached_property
    def users(self) -> list[list[Node]]:
        """Each node's consumers, by index."""
        users: list[list[Node]] = [[] for _ in self.nodes]
        for node in self.nodes:
            for source in node.inputs:
                users[source.index].append(node)
        return users

    @functools.cached_property
    def overwritten(self) -> set[int]:
        """The bases whose memory some node writes to."""
        return {base for node in self.nodes for base in node.writes}

    def readers(self, node: Node) -> list[Node]:
        """The consumers that read a node's values, not just its size."""
        return [user for user in self.users[node.index] if user.depends >= node.depends]

    def enclosing(self, node: Node) -> Iterator[Call]:
        """The module calls around a node, innermost first."""
        name: str | None = node.call
        while name is not None:
            yield self.calls[name]
            name = self.calls[name].parent

    def boundaries(self) -> Iterator[tuple[tuple[str, str], dict[str, Node]]]:
        """For each side of each module call that was seen to run, its tensors by name."""
        for call in self.calls.values():
            if call.output_names is not None:
                inputs, outputs = self.boundary(call)
                yield (call.name, "outputs"), dict(zip(call.output_names, outputs, strict=True))
                if call.name:
                    yield (
                        (call.name, "inputs"),
                        dict(zip(call.input_names or (), inputs, strict=True)),
                    )

    def boundary(self, call: Call) -> tuple[list[Node], list[Node]]:
        """The activations that enter a module call, and those that leave it."""
        if call is self.calls[""]:
            return self.inputs, self.outputs
        if call.inputs is not None and call.outputs is not None:
            return call.inputs, call.outputs
        inside = [n for n in self.nodes[call.start : call.stop] if n.depends is Depends.DATA]
        entering = {s: None for n in inside for s in n.inputs if s not in call or s.kind == "input"}
        leaving = [
            n
            for n in inside
            if n in self.outputs or any(user not in call for user in self.users[n.index])
        ]
        return [n for n in entering if n.depends is Depends.DATA], leaving or inside[-1:]


def ancestors(
    nodes: Iterable[Node], stop: Callable[[Node], bool], swaps: Mapping[int, Node] | None = None
) -> list[Node]:
    """`nodes` and all they need, in execution order. The walk includes a stop, and ends there.

    `swaps` holds nodes to take in place of those with the same index.
    """
    swap = (swaps or {}).get
    seen = {swap(node.index, node) for node in nodes}
    pending = list(seen)
    while pending:
        node = pending.pop()
        if not stop(node):
            fresh = {swap(source.index, source) for source in node.inputs} - seen
            seen.update(fresh)
            pending += fresh
    return sorted(seen, key=lambda node: node.index)


def constants_of(node: Node) -> list[Node]:
    """The model's tensors that a constant is computed from, largest first."""
    found = ancestors([node], lambda source: source.depends is Depends.DATA)
    held = [source for source in found if source.kind == "constant"]
    return sorted(held, key=lambda source: (-source.value.numel(), not source.parameter))


def aliased_storages(tape: Tape) -> set[int]:
    """The bases that are written through one tensor, and then read through another."""
    return {node.base for node in tape.nodes if node.kind == "after"}


def _address(op: Any) -> tuple[str, str] | None:
    """Where to import an operation from. Many of torch's do not pickle by themselves."""
    if type(op).__module__ == "torch._ops":
        return "torch", f"ops.{op}"
    return _torch_addresses().get(id(op))


@functools.cache
def _torch_addresses() -> dict[int, tuple[str, str]]:
    spaces = {"Tensor": torch.Tensor, "nn.functional": torch.nn.functional}
    spaces["functional"] = torch.functional
    return {
        id(member): ("torch", f"{path}.{name}")
        for path, space in spaces.items()
        for name in dir(space)
        if callable(member := getattr(space, name, None))
    }
