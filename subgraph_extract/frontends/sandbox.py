"""Runs a model's own code in eval mode without changing the model.

Each module gets a throwaway `__dict__` for the duration, and a snapshot restores what its
attributes hold. A deep copy would double the memory, fail on pruned modules, and miss a closure
that reaches the original.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..graph.node import Call, Depends, Node, Tape
from ..support import state
from ..support.models import inner_module, is_a, is_builtin, named_modules, set_eval
from ..support.snapshot import Snapshot
from ..support.trees import leaves, named_tensors
from . import modes
from .recorder import Recorder
from .subclasses import is_wrapper
from .symbols import Symbol

# Parameters above this size share memory with the source; the recorder undoes writes to them.
_COPIED_ELEMENTS = 4096
_readers: dict[nn.Module, int] = {}
"""For each module that is in a sandbox, the thread that put it there."""
_released = threading.Condition()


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


class Sandbox:
    def __init__(self, recorder: Recorder, conditions: Conditions, undo: state.Undo) -> None:
        self.recorder, self.conditions = recorder, conditions
        self._saved: dict[nn.Module, dict[str, Any]] = {}
        self._held: list[nn.Module] = []
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        for change in (state.keep_rng, state.no_autocast, state.eager_compiler):
            change(undo)
        state.grad_mode(conditions.grad_enabled)(undo)
        undo.append(self._release)
        self._restores: state.Undo = []
        undo.append(functools.partial(state.unwind, self._restores))
        self.snapshot = Snapshot(self._restores)
        undo += [self._restore, recorder.memory.undo_writes]
        if conditions.locate_draws:
            recorder.has_drawn = self.snapshot.drew
        modes.push(undo, recorder, recorder.watcher)

    def admit(self, root: nn.Module, prefix: str = "") -> None:
        """Isolate `root` and all inside it, and put them in eval mode."""
        found = [(p, m) for p, m in named_modules(root, prefix) if m not in self._saved]
        modules = [module for _, module in found]
        self._hold(modules)
        self.snapshot.skip(modules)
        observing = {c for m in modules if is_a(m, "FakeQuantizeBase") for c in m.children()}
        with self.recorder.paused():
            self.recorder.watcher.without(self._isolate_all, found, observing)
        set_eval(modules)
        if self.conditions.other_draws:
            self.snapshot.shift_draws()

    def stand_in(self, tensor: Tensor, name: str) -> Tensor:
        """The tensor that the recorded code gets in place of one of the model's."""
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)][1]
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ExtractionError(
                f"{name!r} is on the meta device or uninitialised, so it has no values. "
                "Load the weights, or run a lazy model once, and then extract."
            )
        twin, is_parameter = tensor, issubclass(type(tensor), nn.Parameter)
        if type(tensor) is Tensor or (is_parameter and not is_wrapper(tensor)):
            shared = is_parameter and tensor.numel() > _COPIED_ELEMENTS
            twin = tensor.data if shared else tensor.data.clone()
            if is_parameter:
                twin = Tensor._make_subclass(type(tensor), twin, False)
            vars(twin).update(vars(tensor))
        self.recorder.add_constant(tensor, name, None if twin is tensor else twin)
        self._stand_ins[id(tensor)] = tensor, twin
        return twin

    def finish(self, outputs: Any) -> Tape:
        builder = self.recorder.builder
        named = self._results(outputs, "")
        builder.tape.outputs = list(named.values())
        builder.tape.calls[""].output_names = list(named)
        builder.tape.returns_numbers = bool(named_tensors(outputs, Symbol))
        self.recorder.drew = self.snapshot.drew()
        return builder.finish()

    def _hold(self, modules: list[nn.Module]) -> None:
        """Wait until no other thread is reading these modules."""
        thread = threading.get_ident()
        with _released:
            _released.wait_for(lambda: all(_readers.get(m, thread) == thread for m in modules))
            fresh = [module for module in modules if module not in _readers]
            self._held += fresh
            _readers.update(dict.fromkeys(fresh, thread))

    def _release(self) -> None:
        with _released:
            for module in self._held:
                _readers.pop(module, None)
            self._held.clear()
            _released.notify_all()

    def _isolate_all(self, found: list[tuple[str, nn.Module]], observing: set[nn.Module]) -> None:
        for path, module in found:
            attributes = self._isolate(module, path)
            if inner := inner_module(module):
                attributes["forward"] = inner
            elif is_a(module, "ObserverBase") and module not in observing:
                attributes["forward"] = _unchanged
            scoped = functools.partial(self._call, module, path)
            attributes["_compiled_call_impl"] = scoped if path and not inner else None

    def _isolate(self, module: nn.Module, path: str) -> dict[str, Any]:
        if isinstance(module, torch.jit.ScriptModule):
            raise ExtractionError(
                f"{path or 'The model'!r} is TorchScript, whose calls cannot be seen. "
                "Pass the module that it was made from."
            )
        attributes, prefix = dict(vars(module)), f"{path}." if path else ""
        for key in ("_parameters", "_buffers"):
            attributes[key] = {
                name: tensor if tensor is None else self.stand_in(tensor, prefix + name)
                for name, tensor in attributes[key].items()
            }
        for key, value in self.snapshot.take_attributes(attributes, ("_parameters", "_buffers")):
            attributes[key] = self.stand_in(value, prefix + key)
        self._saved[module] = vars(module)
        object.__setattr__(module, "__dict__", attributes)
        return attributes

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

    def _restore(self) -> None:
        for module, attributes in self._saved.items():
            object.__setattr__(module, "__dict__", attributes)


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


def _unchanged(x: Tensor) -> Tensor:
    return x
