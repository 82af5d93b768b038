"""The last net: replays a tape beside a second run of its source, in which sizes are plain.

Wherever a tensor enters or leaves a module, the two must agree. The replay then goes on from the
source's own value, so that each stretch is judged alone, and rounding ties do not spread.
"""

import contextlib
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.interpreter import Cursor, Interpreter, Values, run_node
from ..ir.node import Depends, Node, Tape, ancestors
from ..support.memory import ignoring, raise_if_out_of_memory
from ..support.state import keep_rng, under
from ..support.tolerances import is_close
from .memory import is_dense
from .modes import version_of
from .nncf2 import unhooked
from .recorder import Recorder

_DIFFERS = (
    "a second run of the model on the same inputs gave other values here, so its code depends on "
    "something that cannot be recorded, such as the grad mode, the clock or a global variable"
)

_UNCHECKED = "it could not be compared with a second run of the model: {!r}"


class _Unknown:
    """Stands for a value that cannot be replayed."""


class Audit(Recorder):
    """Record the source under this. Then `disputed` has the reason for each node that differs."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(symbolic=False, keeps_dequantized=False)
        self.disputed: dict[int, str] = {}
        self._tape, self._cursor = tape, Cursor({})
        self._expected = {key: nodes for key, nodes in tape.boundaries() if nodes}
        kept = [node for nodes in self._expected.values() for node in nodes.values()]
        writes = [node for node in tape.nodes if node.writes and node.depends]
        needed = ancestors([*kept, *writes], self._is_given)
        self._interpreter = Interpreter([n for n in needed if n.kind != "input"], tape.outputs)
        self._judged: set[Node] = set(tape.inputs)
        self._boundaries_left = Counter(kept)
        self._seen: dict[Node, tuple[Tensor, int]] = {}

    def add_input(self, tensor: Tensor, name: str = "") -> Node:
        twin = self._tape.inputs[len(self.builder.tape.inputs)]
        self._cursor.values[twin.index] = tensor.detach().clone()
        self._seen[twin] = tensor, version_of(tensor)
        return super().add_input(tensor, name)

    @torch.no_grad()
    def on_boundary(self, call: str, side: str, tensors: dict[str, Tensor]) -> None:
        expected = self._expected.pop((call, side), {})
        judge = under(keep_rng, unhooked)(self._judge)
        if side == "outputs" and expected and tensors.keys() - expected.keys():
            self._dispute(list(expected.values()))
        for name, node in sorted(expected.items(), key=lambda item: item[1].index):
            truth = tensors.get(name)
            try:
                if node.depends and node not in self._judged:
                    self.watcher.without(judge, node, truth)
                elif not self.watcher.without(self._is_as_known, node, truth):
                    self._dispute(list(expected.values()))
            except Exception as error:  # It must not pass for an error of the model's.
                raise_if_out_of_memory(error)
                self.disputed[node.index] = _UNCHECKED.format(error)
            self._note(node, truth)

    def _note(self, node: Node, truth: Tensor | None) -> None:
        """A tensor is kept for as long as other boundaries should have the same."""
        self._boundaries_left[node] -= 1
        if self._boundaries_left[node] > 0 and isinstance(truth, Tensor):
            self._seen[node] = truth, version_of(truth)
        else:
            self._seen.pop(node, None)

    def _is_as_known(self, node: Node, truth: Tensor | None) -> bool:
        """For a constant, or a tensor that was judged where it left or entered another module."""
        if truth is None:
            return False
        known, version = self._seen.get(node, (None if node.depends else node.value, None))
        if not _is_plain(known, truth):
            return True
        assert known is not None
        is_unwritten = version in (None, version_of(known))
        return is_unwritten and (known is truth or is_close(known, truth))

    def _judge(self, node: Node, truth: Tensor | None) -> None:
        found = ancestors([node], lambda n: n in self._judged or n.depends is not Depends.DATA)
        stretch = [n for n in found if n.depends is Depends.DATA and n not in self._judged]
        value = self._replay(node)
        if value is None:
            return
        self._judged.add(node)
        if truth is None:
            self._dispute(stretch)
            return
        if value is not _Unknown:
            if not _is_plain(value, truth) or torch.equal(value, truth):
                return
            if not any(map(ops.is_random, stretch)) and not _agree(value, truth, stretch):
                self._dispute(stretch)
        if node.index in self._cursor.values:
            self._adopt_truth(node, truth)

    def _dispute(self, stretch: list[Node]) -> None:
        self.disputed |= {node.index: _DIFFERS for node in stretch}

    def _adopt_truth(self, node: Node, truth: Tensor) -> None:
        """In place if a later write to its memory has to show."""
        value = self._cursor.values[node.index]
        if node.base in self._interpreter.written and getattr(value, "shape", None) == truth.shape:
            with contextlib.suppress(RuntimeError):  # It is expanded.
                value.copy_(truth)
                return
        self._cursor.values[node.index] = truth.detach().as_subclass(Tensor).clone()

    def _replay(self, node: Node) -> Any:
        """`None` if it was passed and freed: then a later boundary judges it."""
        result = self._interpreter.run(self._cursor, self._compute, node.index + 1)
        just_made = self._interpreter.nodes[self._cursor.position - 1] is node
        return self._cursor.values.get(node.index, result if just_made else None)

    def _is_given(self, node: Node) -> bool:
        return not node.depends and node.value is not None

    def _compute(self, node: Node, values: Values) -> object:
        if self._is_given(node):
            return self._interpreter.private(node, node.value)
        if node.op is not None and not node.opaque:
            with ignoring(Exception):  # It got an unknown value.
                return run_node(node, values)
        return _Unknown


def _is_plain(*values: Any) -> bool:
    return all(isinstance(x, Tensor) and is_dense(x) and not x.is_quantized for x in values)


def _agree(value: Tensor, truth: Tensor, stretch: list[Node]) -> bool:
    rounds = any(node.kind in ops.QUANTIZERS for node in stretch)
    return value.dtype == truth.dtype and is_close(value, truth, rounds)
