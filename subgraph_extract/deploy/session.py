"""A file that is loaded in a runtime."""

import contextlib
import importlib
import importlib.util
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ..errors import ExtractionError


class Session:
    """With the runtime's default options.

    By default a runtime may compute in 16 bits, or quantize a float input on the fly.
    `full_precision` stops that.

    With `threads`, it is a guest in torch's process instead: it uses so many, and leaves none
    spinning. `shapes` are those of the only inputs that it will get.
    With `inspected`, it can tell its `integer_layers`, and with `profiled` its `costs`.
    """

    package = ""
    device = "cpu"
    fixes_shapes = False
    """Whether it is faster when it knows the shapes."""

    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        shapes: Sequence[Sequence[int]] = (),
        *,
        full_precision: bool = False,
        inspected: bool = False,
        profiled: bool = False,
    ) -> None:
        self.library, self.path = self.imported(), path
        self.threads, self.shapes, self.full_precision = threads, shapes, full_precision
        self.inspected, self.profiled = inspected, profiled
        try:
            self.inputs: list[tuple[str, Any]] = self.load()
            """Each one's name and NumPy type."""
        except Exception as error:
            raise self._error("load", error) from error

    @classmethod
    def imported(cls) -> Any:
        try:
            return importlib.import_module(cls.package)
        except ImportError as error:
            raise ExtractionError(
                f"{cls.package} is not installed. It is in the `runtimes` extra: "
                'pip install ".[runtimes]".'
            ) from error

    @classmethod
    def is_available(cls) -> bool:
        with contextlib.suppress(ExtractionError):
            return bool(cls.imported()) and (cls.device == "cpu" or torch.cuda.is_available())
        return False

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if len(inputs) != len(self.inputs):
            raise ExtractionError(f"The file takes {len(self.inputs)} inputs, not {len(inputs)}.")
        feed = {
            name: _array(x, dtype) for (name, dtype), x in zip(self.inputs, inputs, strict=True)
        }
        try:
            return [torch.from_numpy(np.asarray(y)) for y in self.infer(feed)]
        except Exception as error:
            raise self._error("run", error) from error

    def load(self) -> list[tuple[str, Any]]:
        raise NotImplementedError

    def infer(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        raise NotImplementedError

    def integer_layers(self, layers: Collection[ir.Node]) -> set[ir.Node]:
        """Those of the file's convolutions and matrix products that run as integer kernels."""
        raise NotImplementedError

    def costs(self) -> dict[str, float]:
        """The time that its runs have spent in each kind of operator."""
        return {}

    def _error(self, verb: str, error: Exception) -> ExtractionError:
        cause = " ".join(str(error).split())[:400]
        return ExtractionError(f"{self.package} cannot {verb} the file: {cause}")


def _array(x: Tensor, dtype: Any) -> np.ndarray:
    x = x.float() if x.dtype == torch.bfloat16 else x
    return np.asarray(x.numpy(force=True), dtype, order="C")
