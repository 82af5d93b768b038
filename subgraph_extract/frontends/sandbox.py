"""Records a model's own code while the model is isolated, with each module's call on the tape."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..ir.node import Call, Depends, Node, Tape
from ..support import state
from ..support.models import is_builtin
from ..support.trees import leaves, named_tensors
from . import modes
from .isolation import Isolation
from .recorder import Recorder
from .symbols import Symbol


@dataclass(frozen=True)
class Conditions:
    """What can differ between two runs on the same inputs."""

    grad_enabled: bool = True
    """Nothing needs it, but `no_grad` in the model then shows."""
    requires_grad: bool = False
    locate_draws: bool = False
    """Whether to find the calls before which Python code draws a random number. It is slow."""
    other_draws: bool = False


def run(
    recorder: Recorder, body: Callable[[Sandbox], Any], conditions: Conditions | None = None
) -> Tape:
    """Record `body`, which `admit`s modules, runs them, and returns the outputs."""

    def work(undo: state.Undo) -> Tape:
        sandbox = Sandbox(recorder, conditions or Conditions(), undo)
        return sandbox.finish(body(sandbox))

    try:
        return state.undoing(work)
    finally:
        recorder.close()


class Sandbox(Isolation):
    def __init__(self, recorder: Recorder, conditions: Conditions, undo: state.Undo) -> None:
        super().__init__(undo, conditions.grad_enabled)
        self.recorder, self.conditions = recorder, conditions
        undo.append(recorder.memory.undo_writes)
        if conditions.locate_draws:
            recorder.has_drawn = self.snapshot.drew
        modes.push(undo, recorder, recorder.watcher)

    def admit(self, root: nn.Module, prefix: str = "") -> None:
        super().admit(root, prefix)
        if self.conditions.other_draws:
            self.snapshot.shift_draws()

    def isolate_all(self, found: list[tuple[str, nn.Module]]) -> None:
        with self.recorder.paused():
            self.recorder.watcher.without(super().isolate_all, found)

    def call_of(self, module: nn.Module, path: str) -> Any:
        return functools.partial(self._call, module, path)

    def on_stand_in(self, tensor: Tensor, name: str, twin: Tensor) -> None:
        self.recorder.add_constant(tensor, name, None if twin is tensor else twin)

    def finish(self, outputs: Any) -> Tape:
        builder = self.recorder.builder
        named = self._results(outputs, "")
        builder.tape.outputs = list(named.values())
        builder.tape.calls[""].output_names = list(named)
        numbers = enumerate(named_tensors(outputs, (int, float)).values())
        builder.tape.numbers = {n: x.source for n, x in numbers if isinstance(x, Symbol)}
        self.recorder.drew = self.snapshot.drew()
        return builder.finish()

    def _call(self, module: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
        builder = self.recorder.builder
        arguments = named_arguments(module, args, kwargs)
        entering = self.recorder.boundary(arguments, builder.next_call(path), "inputs")
        call = builder.enter(path, is_builtin(type(module)))
        try:
            result = module._call_impl(*args, **kwargs)
            leaving = self._results(result, call.name)
            call.set_boundary(self._needed(entering, arguments, call), leaving)
            return result
        finally:
            builder.leave()

    def _needed(self, entering: dict[str, Node], arguments: Any, call: Call) -> dict[str, Node]:
        """Without the tensors that an object, such as a cache, carried through the call unused."""
        if "." not in "".join(entering):
            return entering
        direct = {id(x) for x in leaves(arguments)}
        carried = {k for k, x in named_tensors(arguments).items() if id(x) not in direct}
        inside = self.recorder.builder.tape.nodes[call.start :] if carried else []
        used = {source for node in inside for source in node.inputs}
        return {k: node for k, node in entering.items() if k not in carried or node in used}

    def _results(self, result: Any, call: str) -> dict[str, Node]:
        """Every tensor counts, even one that only depends on sizes. Constants alone are none."""
        nodes = self.recorder.boundary(result, call, "outputs")
        return nodes if any(node.depends is Depends.DATA for node in nodes.values()) else {}


def named_arguments(module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments under the names that `forward` has for them."""
    names = positional_names(type(module).forward)
    return {names[i] if i < len(names) else str(i): x for i, x in enumerate(args)} | kwargs


@functools.lru_cache(maxsize=1024)
def positional_names(forward: Callable[..., Any]) -> list[str]:
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
