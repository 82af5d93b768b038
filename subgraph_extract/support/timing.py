"""Times calls against each other, and measures their memory."""

import math
import statistics
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .trees import leaves

Work = Callable[[], Any]
_LEAST_SECONDS = 1e-3
_SPIN_SECONDS = 0.02
"""How long a pool's threads may go on spinning after its last call."""


class Timing(NamedTuple):
    """Seconds for one call."""

    median: float
    spread: float
    """The interquartile range."""


def race(
    works: Mapping[str, Work],
    device: torch.device,
    rounds: int = 7,
    patience: float = 0.5,
    settle: bool = False,
) -> dict[str, Timing]:
    """Warm each up, then time them in turns, so that a busy moment slows them all alike.

    After three rounds, no more are started once `patience` seconds have gone by. Works with thread
    pools of their own must `settle`: each then runs untimed until the last one's threads rest.
    """
    repeats, untimed = {}, {}
    for name, work in works.items():
        if (taken := seconds(work, device)) < 0.05:  # A first call may have had work to do.
            taken = max(seconds(work, device), 1e-6)
        repeats[name] = min(int(_LEAST_SECONDS / taken) + 1, 100)
        is_disturbed = settle and taken < 10 * _SPIN_SECONDS
        untimed[name] = math.ceil(_SPIN_SECONDS / taken) if is_disturbed else 0
    samples: dict[str, list[float]] = {name: [] for name in works}
    deadline = time.perf_counter() + patience
    for done in range(max(rounds, 2)):
        if done >= 3 and time.perf_counter() > deadline:
            break
        for name, work in works.items():
            for _ in range(untimed[name]):
                work()
            samples[name].append(seconds(work, device, repeats[name]))
    quartiles = {name: statistics.quantiles(s, method="inclusive") for name, s in samples.items()}
    return {name: Timing(middle, high - low) for name, (low, middle, high) in quartiles.items()}


def beside(work: Work, yardstick: Work, device: torch.device) -> tuple[float, float]:
    """The seconds of a call, and how many times as long the yardstick takes, call by call."""
    yardstick()
    calls = min(int(2 * _LEAST_SECONDS / max(seconds(work, device), 1e-6)) + 3, 40)
    ratios = [seconds(yardstick, device) / seconds(work, device) for _ in range(calls)]
    return seconds(work, device, calls), statistics.median(ratios)


def seconds(work: Work, device: torch.device, repeats: int = 1) -> float:
    if device.type != "cuda":
        begin = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - begin) / repeats
    with torch.cuda.device(device):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(repeats):
            work()
        stop.record()
        torch.cuda.synchronize()
    return start.elapsed_time(stop) / 1000 / repeats


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most that a call holds at once. On the CPU, kernels' own scratch space is not seen."""
    if device.type != "cuda":
        with _Allocations() as allocations:
            work()
        return allocations.peak
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self.live += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _release(self, size: int) -> None:
        self.live -= size


def _storages(values: Any) -> set[torch.UntypedStorage]:
    tensors = (x for x in leaves(values) if isinstance(x, Tensor) and x.layout is torch.strided)
    return {tensor.untyped_storage() for tensor in tensors}
