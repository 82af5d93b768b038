"""Runs a model's own code in eval mode without changing the model.

Each module gets a throwaway `__dict__` for the duration, and a snapshot restores what its
attributes hold. A deep copy would double the memory, fail on pruned modules, and miss a closure
that reaches the original.
"""

import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..support import state
from ..support.models import inner_module, is_a, named_modules, set_eval
from ..support.snapshot import Snapshot
from .subclasses import is_wrapper

_COPIED_ELEMENTS = 4096
"""Larger parameters share memory with the source. Only a recorder undoes writes to them."""
_SLOTS = ("_parameters", "_buffers")

_readers: dict[nn.Module, int] = {}
"""For each module that is isolated, the thread that did it."""
_released = threading.Condition()


class Isolation:
    """All that it changes goes on `undo`."""

    def __init__(self, undo: state.Undo, grad_enabled: bool) -> None:
        self._saved: dict[nn.Module, dict[str, Any]] = {}
        self._held: list[nn.Module] = []
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        for change in (state.keep_rng, state.no_autocast, state.eager_compiler):
            change(undo)
        state.grad_mode(grad_enabled)(undo)
        undo.append(self._release)
        restores: state.Undo = []
        undo.append(functools.partial(state.unwind, restores))
        self.snapshot = Snapshot(restores)
        undo.append(self._restore)

    def admit(self, root: nn.Module, prefix: str = "") -> None:
        """Isolate `root` and all inside it, and put them in eval mode."""
        found = [(p, m) for p, m in named_modules(root, prefix) if m not in self._saved]
        modules = [module for _, module in found]
        self._hold(modules)
        self.snapshot.skip(modules)
        self.isolate_all(found)
        set_eval(modules)

    def isolate_all(self, found: list[tuple[str, nn.Module]]) -> None:
        observing = {c for _, m in found if is_a(m, "FakeQuantizeBase") for c in m.children()}
        for path, module in found:
            attributes = self._isolate(module, path)
            if inner := inner_module(module):
                attributes["forward"] = inner
            elif is_a(module, "ObserverBase") and module not in observing:
                attributes["forward"] = _unchanged
            attributes["_compiled_call_impl"] = (
                self.call_of(module, path) if path and not inner else None
            )

    def call_of(self, module: nn.Module, path: str) -> Any:
        """For subclasses: what a call of the module runs, if not the module's own code."""
        return None

    def on_stand_in(self, tensor: Tensor, name: str, twin: Tensor) -> None:
        """For subclasses: called once for each of the model's tensors."""

    def stand_in(self, tensor: Tensor, name: str) -> Tensor:
        """The tensor that the model's code gets in place of one of its own."""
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
            if extras := vars(tensor):
                vars(twin).update(extras)
        self.on_stand_in(tensor, name, twin)
        self._stand_ins[id(tensor)] = tensor, twin
        return twin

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

    def _isolate(self, module: nn.Module, path: str) -> dict[str, Any]:
        if isinstance(module, torch.jit.ScriptModule):
            raise ExtractionError(
                f"{path or 'The model'!r} is TorchScript, whose calls cannot be seen. "
                "Pass the module that it was made from."
            )
        attributes, prefix = dict(vars(module)), f"{path}." if path else ""
        for key in _SLOTS:
            attributes[key] = {
                name: tensor if tensor is None else self.stand_in(tensor, prefix + name)
                for name, tensor in attributes[key].items()
            }
        for key, value in self.snapshot.take_attributes(attributes, _SLOTS):
            attributes[key] = self.stand_in(value, prefix + key)
        self._saved[module] = vars(module)
        object.__setattr__(module, "__dict__", attributes)
        return attributes

    def _restore(self) -> None:
        for module, attributes in self._saved.items():
            object.__setattr__(module, "__dict__", attributes)


def _unchanged(x: Tensor) -> Tensor:
    return x
