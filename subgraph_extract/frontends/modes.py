"""Torch's private switches for function modes and dispatch modes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..support.state import Undo

_C: Any = torch._C


class Watcher(TorchDispatchMode):
    """Sees the operators that no function mode does: those of TorchScript, C++ and `vmap`."""

    supports_higher_order_operators = True

    def __init__(self, on_operator: Callable[..., Any]) -> None:
        super().__init__()
        self.on_operator, self.pauses = on_operator, 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or its first call would import the compiler.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C.DisableTorchFunction():
            if not self.pauses:
                return self.on_operator(func, args, kwargs or {})
        with _C.DisableTorchFunction():
            return func(*args, **kwargs or {})

    def without(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do work that is being recorded already. A dispatch mode would slow it."""
        depth = _C._len_torch_dispatch_stack()
        on_top = depth and _C._get_dispatch_stack_at(depth - 1) is self
        self.pauses += 1
        if on_top:
            _C._pop_torch_dispatch_stack(None)
        try:
            return work(*args)
        finally:
            self.pauses -= 1
            if on_top:
                _C._push_on_torch_dispatch_stack(self)


class Paused:
    """A context whose calls neither mode records."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._functions = watcher, _C.DisableTorchFunction()

    def __enter__(self) -> None:
        self._watcher.pauses += 1
        self._functions.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._functions.__exit__(*error)
        self._watcher.pauses -= 1


def push(undo: Undo, mode: TorchFunctionMode, watcher: Watcher) -> None:
    """For this thread alone. Undoing it also drops any mode that interrupted code left on top."""
    functions, operators = _C._len_torch_function_stack(), _C._len_torch_dispatch_stack()
    state = _C._get_torch_function_state()

    def pop() -> None:
        _C._set_torch_function_state(state)
        while _C._len_torch_function_stack() > functions:
            _C._pop_torch_function_stack()
        while _C._len_torch_dispatch_stack() > operators:
            _C._pop_torch_dispatch_stack(None)

    undo.append(pop)
    _C._push_on_torch_function_stack(mode)
    _C._push_on_torch_dispatch_stack(watcher)


def inside_transform() -> bool:
    """Such as `vmap`, whose tensors have no memory of their own."""
    return _C._are_functorch_transforms_active()


def is_traced() -> bool:
    """Whether a compiler, TorchScript's tracer or a transform has to see the calls."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or inside_transform()


def inside_autograd_function() -> bool:
    return not _C._is_fwd_grad_enabled()


def version_of(tensor: Tensor) -> int:
    """A count of the writes to a tensor and its views."""
    try:
        return tensor._version
    except RuntimeError:  # An inference tensor has none.
        return 0
