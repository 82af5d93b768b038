"""Records a function's CUDA kernels once, and replays them. All use of streams is in this file."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import first_line
from ..support.trees import map_tensors

_capturing = threading.Lock()
"""Torch allows one capture at a time in a process."""


class CudaGraphs:
    """Replays `function` for inputs of the example's shapes, and calls it for any others.

    A graph fixes the TF32 switches, so there is one for each setting. If a capture fails,
    `on_failure` hears why, and the function runs as it is from then on.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        example: Sequence[Tensor],
        on_failure: Callable[[str], None],
    ) -> None:
        self._function, self._on_failure = function, on_failure
        self._shapes = [x.shape for x in example]
        self._graphs: dict[tuple[str, str], Callable[..., Any]] = {}

    def __call__(self, *inputs: Tensor) -> Any:
        if [x.shape for x in inputs] != self._shapes or torch.cuda.is_current_stream_capturing():
            return self._function(*inputs)
        backends: Any = torch.backends
        precision = backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision
        if precision not in self._graphs:
            with _capturing:
                if precision not in self._graphs:
                    self._graphs[precision] = self._captured(inputs)
        return self._graphs[precision](*inputs)

    def _captured(self, inputs: Sequence[Tensor]) -> Callable[..., Any]:
        try:
            return _Graph(self._function, inputs)
        except RuntimeError as error:
            self._on_failure(f"it runs without a graph, as the capture failed: {first_line(error)}")
            return self._function


class _Graph:
    """It has one set of buffers, so calls take turns: on the host by a lock, and on the device
    by an event.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> None:
        self._device = inputs[0].device
        self._entries = [x.clone() for x in inputs]
        self._lock, self._done = threading.Lock(), torch.cuda.Event()
        caller, side = torch.cuda.current_stream(self._device), torch.cuda.Stream(self._device)
        side.wait_stream(caller)
        try:
            with torch.cuda.stream(side):
                function(*self._entries)  # cuDNN chooses its algorithm, which cannot be recorded.
                self._graph, self._results = _capture(function, self._entries)
        finally:
            caller.wait_stream(side)
        self._done.record(caller)
        # A replay may still be running when the engine is dropped.
        weakref.finalize(self, _release, self._done, function, dict(vars(self))).atexit = False

    def __call__(self, *inputs: Tensor) -> Any:
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self._done)
            try:
                for entry, x in zip(self._entries, inputs, strict=True):
                    entry.copy_(x)
                self._graph.replay()
                return map_tensors(self._results, Tensor.clone)
            finally:
                self._done.record(stream)


def _capture(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Any, Any]:
    """Not by `torch.cuda.graph`, which keeps its stream current if the capture fails."""
    graph = torch.cuda.CUDAGraph()
    _drop_cublas_workspaces()
    graph.capture_begin(capture_error_mode="thread_local")  # Other threads go on serving.
    try:
        results = function(*inputs)
        graph.capture_end()
    except BaseException:
        _abandon(graph)
        raise
    finally:
        _drop_cublas_workspaces()
    return graph, results


def _drop_cublas_workspaces() -> None:
    """So a capture allocates its own, in the graph's pool, and no other work uses or frees that."""
    torch._C._cuda_clearCublasWorkspaces()


def _abandon(graph: Any) -> None:
    """Torch's random generator stays in capture mode until some capture ends well."""
    with contextlib.suppress(RuntimeError):
        graph.capture_end()
    with contextlib.suppress(RuntimeError):
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()


def _release(done: Any, *read_by_the_graph: Any) -> None:
    done.synchronize()
