"""Runs a model's own code in eval mode without changing the model.

Each module gets a throwaway `__dict__` for the duration. A deep copy would double the memory,
fail on pruned modules, and miss a closure that reaches the original.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..graph.node import Node, Tape
from ..support.contexts import forked_rng, without_autocast
from ..support.models import inner_module, is_a, is_builtin, named_modules
from ..support.trees import map_leaves
from .recorder import Recorder
from .symbols import Symbol

# Parameters above this size share memory with the source; the recorder undoes writes to them.
_COPIED_ELEMENTS = 4096


class Sandbox:
    """A context in which the modules that were `admit`ted can be run, and are recorded."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._saved: dict[nn.Module, dict[str, Any]] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._contexts = contextlib.ExitStack()

    def __enter__(self) -> Sandbox:
        enter = self._contexts.enter_context
        enter(forked_rng())
        enter(torch.inference_mode(False))
        enter(torch.enable_grad())  # Nothing requires it, but `no_grad` in the model then shows.
        enter(without_autocast())
        if "torch._dynamo" in sys.modules:
            enter(torch.compiler.set_stance("force_eager"))
        self._contexts.callback(self._restore)
        enter(self.recorder)
        return self

    def __exit__(self, *error: Any) -> None:
        self._contexts.close()

    def admit(self, root: nn.Module, prefix: str = "") -> None:
        """Isolate `root` and all inside it, and put them in eval mode."""
        found = [(p, m) for p, m in named_modules(root, prefix) if m not in self._saved]
        training = [module for _, module in found if module.training]
        observing = {c for _, m in found if is_a(m, "FakeQuantizeBase") for c in m.children()}
        with self.recorder.paused():
            for path, module in found:
                state = self._isolate(module, path)
                if inner := inner_module(module):
                    state["forward"] = inner
                elif is_a(module, "ObserverBase") and module not in observing:
                    state["forward"] = _unchanged
                scoped = functools.partial(self._call, module, path)
                state["_compiled_call_impl"] = scoped if path and not inner else None
        for module in training:
            if type(module).train is not nn.Module.train and not inner_module(module):
                with contextlib.suppress(NotImplementedError):  # Exported modules raise it.
                    type(module).train(module, False)  # It may merge weights, as LoRA's does.
        for module in training:
            vars(module)["training"] = False

    def stand_in(self, tensor: Tensor, name: str) -> Tensor:
        """The tensor that the recorded code gets in place of one of the model's."""
        if id(tensor) in self._stand_ins:
            return self._stand_ins[id(tensor)]
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ExtractionError(
                f"{name!r} is on the meta device or uninitialised, so it has no values. "
                "Load the weights, or run a lazy model once, and then extract."
            )
        node, twin = self.recorder.add_constant(tensor, name), tensor
        if type(tensor) is Tensor or issubclass(type(tensor), nn.Parameter):
            shared = node.parameter and tensor.numel() > _COPIED_ELEMENTS
            twin = node.value.data if shared else node.value.clone()
            if node.parameter:
                twin = Tensor._make_subclass(type(tensor), twin, False)
            vars(twin).update(vars(tensor))
            self.recorder.bind(twin, node)
        self._stand_ins[id(tensor)] = twin
        return twin

    def finish(self, outputs: Any) -> Tape:
        tape = self.recorder.builder.tape
        tape.outputs = self.recorder.activations(map_leaves(outputs, _opened))
        return self.recorder.builder.finish()

    def _isolate(self, module: nn.Module, path: str) -> dict[str, Any]:
        if isinstance(module, torch.jit.ScriptModule):
            raise ExtractionError(
                f"{path or 'The model'!r} is TorchScript, whose calls cannot be seen. "
                "Pass the module that it was made from."
            )
        state, prefix = dict(vars(module)), f"{path}." if path else ""
        for key, value in state.items():
            if key in ("_parameters", "_buffers"):
                state[key] = {
                    name: tensor if tensor is None else self.stand_in(tensor, prefix + name)
                    for name, tensor in value.items()
                }
            elif isinstance(value, dict | list | set):
                state[key] = value.copy() if not value else copy.copy(value)
            elif isinstance(value, Tensor):
                state[key] = self.stand_in(value, prefix + key)
        self._saved[module] = vars(module)
        object.__setattr__(module, "__dict__", state)
        return state

    def _call(self, module: nn.Module, path: str, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self.recorder.activations((args, kwargs))
        call = self.recorder.builder.enter(path, is_builtin(type(module)))
        try:
            result = module._call_impl(*args, **kwargs)
            call.inputs, call.outputs = inputs, self.recorder.activations(result)
            return result
        finally:
            self.recorder.builder.leave()

    def _restore(self) -> None:
        for module, state in self._saved.items():
            object.__setattr__(module, "__dict__", state)
        self.recorder.undo_writes()


def _opened(result: Any) -> Any:
    """The fields of a result that is an object, such as a dataclass."""
    if isinstance(result, Tensor | nn.Module | Node | Symbol) or not hasattr(result, "__dict__"):
        return result
    return vars(result)


def _unchanged(x: Tensor) -> Tensor:
    return x
