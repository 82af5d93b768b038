"""Runs a subject as our own ONNX export, in a runtime."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..deploy import runtimes
from ..deploy.subject import Subject
from ..errors import GuardError
from ..extract.block import Snap
from ..support.trees import tensors_in


class InRuntime:
    """It follows `torch.set_num_threads`."""

    def __init__(self, name: str, subject: Subject) -> None:
        runtime = runtimes.named(name)
        self._kind = runtime.session
        self._kind.imported()
        self._folder, self._sizes = _export(subject, runtime)
        results = tensors_in(subject.module(*map(Tensor.clone, subject.inputs)))
        self._types = [y.dtype for y in results]
        self._session = functools.lru_cache(maxsize=2)(
            functools.partial(_load, self._kind, self._folder)
        )
        self._last: tuple[Any, Any] = None, None

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        outputs = self.session(torch.get_num_threads(), [x.shape for x in inputs]).run(inputs)
        return [y if y.dtype is t else y.to(t) for y, t in zip(outputs, self._types, strict=True)]

    def session(self, threads: int, shapes: Sequence[torch.Size]) -> Any:
        key, session = self._last
        if key != (threads, shapes):
            if not all(map(_fits, shapes, self._sizes)):
                raise GuardError("The file was exported for other sizes.")
            session = self._session(threads, tuple(shapes) if self._kind.fixes_shapes else ())
            self._last = (threads, shapes), session
        return session


def _export(subject: Subject, runtime: Any) -> tuple[Any, list[list[int | None]]]:
    """The file's folder, and the sizes that it fixes for each input."""
    from ..deploy import onnx_file, qdq
    from ..deploy.processors import this_processor

    # Integer weights only pay where integer kernels can run.
    snaps = any(isinstance(part, Snap) for part in subject.module.modules())
    integers = snaps or (subject.cut and subject.cut.rounds())
    converter = qdq.Converter(8 if integers else None, runtime.signed)
    model = onnx_file.to_onnx(
        subject, converter, "folded", runtime=runtime, processor=this_processor()
    )
    folder = tempfile.TemporaryDirectory()
    onnx_file.save(model, Path(folder.name, "model.onnx"))
    shapes = (x.shape or () for x in model.graph.inputs)
    return folder, [[n if isinstance(n, int) else None for n in shape] for shape in shapes]


def _fits(shape: torch.Size, sizes: list[int | None]) -> bool:
    if len(shape) != len(sizes) or not shape.numel():
        return False
    return all(fixed in (None, size) for fixed, size in zip(sizes, shape, strict=True))


def _load(kind: Any, folder: Any, threads: int, shapes: tuple[torch.Size, ...]) -> Any:
    return kind(Path(folder.name, "model.onnx"), threads, shapes, full_precision=True)
