"""CUDA's graphs, streams and events, acted out on the CPU.

A graph records operators and replays them into the same buffers. Like a real one, it cannot record
a read of a tensor's value or a copy from the host. Streams only keep a log.
"""

import contextlib
import threading
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NOT_CAPTURABLE = ("_local_scalar_dense", "lift_fresh", "nonzero", "equal")


class Graph(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda, self.calls, self.is_spoilt = cuda, [], False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.cuda.refuses or func.__name__.startswith(NOT_CAPTURABLE):
            self.is_spoilt = True
            raise RuntimeError(f"{func} is not permitted when stream is capturing")
        result = func(*args, **kwargs or {})
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def capture_begin(self, capture_error_mode):
        assert self.cuda.current_stream() is not self.cuda.default and not self.cuda.capturing
        self.cuda.capturing = self.cuda.generator_is_stuck = True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        self.cuda.capturing = False
        if self.is_spoilt:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.cuda.generator_is_stuck = False

    def replay(self):
        self.cuda.log.append(("replay", self.cuda.current_stream()))
        for func, args, kwargs, result in self.calls:
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            for old, new in pairs:
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)
        time.sleep(1e-3)  # Another thread gets its chance to overwrite the buffers.


class Stream:
    def __init__(self, cuda):
        self.cuda = cuda

    def wait_stream(self, other):
        pass

    def wait_event(self, event):
        self.cuda.log.append(("wait", self, event.stream))


class Event:
    def __init__(self, cuda):
        self.cuda = cuda

    def record(self, stream):
        self.stream = stream

    def synchronize(self):
        self.cuda.log.append(("synchronize",))


class FakeCuda:
    def __init__(self, monkeypatch):
        self.default, self.local, self.log = Stream(self), threading.local(), []
        self.refuses = self.capturing = self.generator_is_stuck = False
        parts = {
            "CUDAGraph": lambda: Graph(self),
            "Stream": lambda device=None: Stream(self),
            "Event": lambda: Event(self),
            "device": contextlib.nullcontext,
            "stream": self.stream,
            "current_stream": self.current_stream,
            "is_current_stream_capturing": lambda: False,
        }
        for name, part in parts.items():
            monkeypatch.setattr(torch.cuda, name, part)
        self.workspaces_dropped = []
        monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", self.drop, raising=False)

    def drop(self):
        self.workspaces_dropped.append(self.capturing)

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = before
