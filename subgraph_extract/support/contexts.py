"""Changes to the process's global state, each undone afterwards."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch


def forked_rng() -> contextlib.AbstractContextManager[None]:
    """Puts torch's random state back afterwards, without waking a GPU that is not in use."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices=gpus)


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextlib.contextmanager
def exact_float32(precision: str = "ieee") -> Iterator[None]:
    """Turn autocast off, and TF32, which costs three digits. `precision="tf32"` turns that on."""
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    with contextlib.ExitStack() as stack:
        for switch in (*switches, backends.mkldnn.matmul):
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # Torch raises when code reads its older switches, unless they agree with the newer ones.
        with contextlib.suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            backends.cudnn.allow_tf32 = precision == "tf32"
            torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        for switch in switches:
            switch.fp32_precision = precision
        stack.enter_context(without_autocast())
        yield


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Nearly all that a recording allocates stays alive, so collecting only costs time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
