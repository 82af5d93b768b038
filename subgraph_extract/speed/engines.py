"""Ways to run a whole subject. Each is built from it, and takes and gives lists of tensors."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import GuardError
from ..export.subject import Subject
from ..modules.region import Region
from ..modules.snap import Snap
from ..support.trees import tensors_in
from . import fusion
from .cuda_graph import CapturedGraph

Engine = Callable[..., Any]
"""Raises `GuardError` for inputs that it was not made for."""


@dataclass
class Recipe:
    """All that it takes to build an engine again, after a pickle or a change of weights."""

    backend: str
    kernels: dict[Any, str] = field(default_factory=dict)
    """The fastest for each kind of block."""
    notes: list[str] = field(default_factory=list)

    def build(self, subject: Subject) -> Engine:
        if self.backend in ("onnxruntime", "openvino"):
            return _InRuntime(self.backend, subject)
        assert subject.cut is not None
        if self.backend == "kernels":
            return Region(fusion.with_kernels(subject.cut, self.kernels, self.notes))
        region = Region(fusion.frozen(subject.cut))
        if self.backend == "cuda_graph":
            return _only_for(subject.inputs, CapturedGraph(region))
        if self.backend == "compiled":
            compiled = torch.compile(region, dynamic=False, options={"freezing": True})
            return _only_for(subject.inputs, compiled)
        return region


def _only_for(example: Sequence[Tensor], engine: Engine) -> Engine:
    shapes = [x.shape for x in example]

    def run(*inputs: Tensor) -> Any:
        if [x.shape for x in inputs] != shapes:
            raise GuardError("It was made for the example's shapes.")
        return engine(*inputs)

    return run


class _InRuntime:
    """Our own export, in onnxruntime or OpenVINO."""

    def __init__(self, name: str, subject: Subject) -> None:
        from ..export import onnx_file, qdq, runtimes

        self._kind = runtimes.RUNTIMES[name]
        self._kind.imported()
        if "onnx" not in subject.cache:
            # Integer weights only pay where integer kernels can run.
            snaps = any(isinstance(part, Snap) for part in subject.module.modules())
            integers = snaps or (subject.cut and subject.cut.rounds())
            converter = qdq.Converter(8 if integers else None, signed=False)
            model, folder = (
                onnx_file.to_onnx(subject, converter, "folded"),
                tempfile.TemporaryDirectory(),
            )
            onnx_file.save(model, Path(folder.name, "model.onnx"))
            sizes = [
                [n if isinstance(n, int) else None for n in x.shape or ()]
                for x in model.graph.inputs
            ]
            subject.cache["onnx"] = folder, sizes
        self._folder, self._sizes = subject.cache["onnx"]
        self._types = [
            y.dtype for y in tensors_in(subject.module(*map(Tensor.clone, subject.inputs)))
        ]
        self._session = functools.lru_cache(maxsize=2)(
            functools.partial(_load, self._kind, self._folder)
        )

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        session = self._session(torch.get_num_threads(), tuple(self._fitting(inputs)))
        return [y.to(dtype) for y, dtype in zip(session.run(inputs), self._types, strict=True)]

    def _fitting(self, inputs: Sequence[Tensor]) -> Iterator[torch.Size]:
        for x, sizes in zip(inputs, self._sizes, strict=True):
            if (
                x.dim() != len(sizes)
                or not x.numel()
                or any(n not in (None, m) for n, m in zip(sizes, x.shape, strict=True))
            ):
                raise GuardError("The file was exported for other sizes.")
            yield x.shape if self._kind.fixes_shapes else torch.Size()


def _load(kind: Any, folder: Any, threads: int, shapes: tuple[torch.Size, ...]) -> Any:
    return kind(Path(folder.name, "model.onnx"), threads, shapes)
