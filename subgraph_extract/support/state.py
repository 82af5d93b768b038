"""Changes to the process's global state, which are undone whatever happens.

A change is a function that first lists its own undoing, and only then acts. Undoing twice does no
harm. So Ctrl-C can come between any two lines, which a `with` statement does not survive.
"""

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")
Undo = list[Callable[[], Any]]
Change = Callable[[Undo], None]


def undoing(work: Callable[[Undo], T]) -> T:
    """Do the work, and then all that it put on the list, last first."""
    undo: Undo = []
    try:
        try:
            return work(undo)
        finally:
            unwind(undo)
    finally:
        unwind(undo)  # In case the first was interrupted.


def unwind(undo: Undo) -> None:
    while undo:
        try:
            undo[-1]()
        except Exception:  # The rest must still be undone.
            undo.pop()
            raise
        undo.pop()


def under(*changes: Change) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function run with these changes."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def changed(*args: P.args, **kwargs: P.kwargs) -> T:
            def work(undo: Undo) -> T:
                for change in changes:
                    change(undo)
                return function(*args, **kwargs)

            return undoing(work)

        return changed

    return decorate


class _Shared:
    """A change that holds for the whole process: made by its first user, undone by its last."""

    def __init__(self, change: Change) -> None:
        self._change, self._lock = change, threading.RLock()
        self._users: set[object] = set()
        self._undo: Undo = []

    def __call__(self, undo: Undo) -> None:
        user = object()
        undo.append(functools.partial(self._release, user))
        with self._lock:
            self._users.add(user)
            if not self._undo:
                self._change(self._undo)

    def _release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                unwind(self._undo)


def assign(undo: Undo, owner: Any, name: str, value: Any) -> None:
    undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def keep_rng(undo: Undo) -> None:
    """Puts torch's random state back, without waking a GPU that is not in use."""
    undo.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
    if torch.cuda.is_initialized():
        undo.append(functools.partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))


def no_autocast(undo: Undo) -> None:
    for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        undo.append(functools.partial(torch.set_autocast_enabled, device, True))
        torch.set_autocast_enabled(device, False)


def grad_mode(enabled: bool) -> Change:
    """It also leaves inference mode, whose tensors can be neither trained nor watched."""

    def change(undo: Undo) -> None:
        undo.append(functools.partial(torch.set_grad_enabled, torch.is_grad_enabled()))
        if torch.is_inference_mode_enabled():
            stack = contextlib.ExitStack()
            undo.append(stack.close)
            stack.enter_context(torch.inference_mode(False))
        torch.set_grad_enabled(enabled)

    return change


@_Shared
def eager_compiler(undo: Undo) -> None:
    """Makes compiled code run as it was written."""
    if frames := sys.modules.get("torch._dynamo.eval_frame"):
        undo.append(functools.partial(frames._set_stance, frames._stance))
        torch.compiler.set_stance("force_eager")


@_Shared
def pause_gc(undo: Undo) -> None:
    """Nearly all that a recording allocates stays alive, so collecting only costs time."""
    if gc.isenabled():
        undo.append(gc.enable)
        gc.disable()


@_Shared
def young_gc_only(undo: Undo) -> None:
    """For work that keeps the tapes that it makes. A full collection would walk them all again."""
    undo.append(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(*gc.get_threshold()[:2], 2**30)


@_Shared
def full_precision(undo: Undo) -> None:
    """Turns off TF32 and the like, which cost three digits.

    Torch raises when one of its older switches is read and the newer ones disagree with it, so the
    older ones are used where they can be. A newer one that was never set follows its parent, and
    setting it would end that for good. So parents go first.
    """
    backends: Any = torch.backends
    switches = [backends, backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    on_gpu = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    # This also puts back what the model itself sets.
    for switch in reversed(switches + on_gpu):
        _keep(undo, *_attribute(switch, "fp32_precision"))
    if backends.fp32_precision != "none":
        backends.fp32_precision = "none"
    matmul = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    if _keep(undo, *matmul) not in (None, "highest"):
        torch.set_float32_matmul_precision("highest")
    uses_gpu = torch.cuda.is_initialized()
    allows_tf32 = _keep(undo, *_attribute(backends.cudnn, "allow_tf32"))
    if allows_tf32 is None or (allows_tf32 and uses_gpu):  # `torch.export` must be able to read it.
        backends.cudnn.allow_tf32 = False
    for switch in switches + on_gpu * uses_gpu:
        if switch.fp32_precision not in ("ieee", "none"):
            switch.fp32_precision = "ieee"


@_Shared
def as_if_exporting(undo: Undo) -> None:
    """Libraries ask this before they branch on a tensor's value."""
    assign(undo, torch.compiler, "_is_compiling_flag", True)


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _keep(undo: Undo, get: Callable[[], Any], put: Callable[[Any], None]) -> Any:
    """A switch's value, which is put back if it changes. `None` if torch refuses to tell."""

    def read() -> Any:
        with contextlib.suppress(RuntimeError):
            return get()

    if (before := read()) is not None:
        undo.append(lambda: put(before) if read() != before else None)
    return before


measuring = under(grad_mode(False), keep_rng, no_autocast, full_precision)
"""For calls that compare results."""
