"""onnxruntime and OpenVINO behind one interface. All that we assume of them is in this file."""

from __future__ import annotations

import contextlib
import functools
import importlib
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from ..errors import ExtractionError

_INTEGER_OPS = {"QLinearConv", "QLinearConvTranspose", "ConvInteger", "QGemm", "QLinearMatMul"}
_INTEGER_OPS |= {"MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
_OPENVINO_LAYERS = {"Convolution", "Deconvolution", "FullyConnected"}


class Session:
    """A file loaded with the runtime's default options.

    By default a runtime may compute in 16 bits, or quantize a float input on the fly.
    `full_precision` stops that.

    With `threads`, it is a guest in torch's process instead: it uses so many, at full precision,
    and leaves no thread spinning. `shapes` are then those of the only inputs that it will get.
    """

    package = ""
    fixes_shapes = False
    """Whether it is faster when it knows the shapes."""

    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        shapes: Sequence[Any] = (),
        *,
        full_precision: bool = False,
    ) -> None:
        self.library, self.path = self.imported(), path
        self.full_precision = full_precision or threads is not None
        with self._errors("load"):
            self.inputs: list[tuple[str, Any]] = self._load(threads, shapes)
            """Each one's name and NumPy type."""

    @classmethod
    def imported(cls) -> Any:
        try:
            return importlib.import_module(cls.package)
        except ImportError as error:
            raise ExtractionError(
                f"{cls.package} is not installed. It is in the `runtimes` extra: "
                'pip install ".[runtimes]".'
            ) from error

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if len(inputs) != len(self.inputs):
            raise ExtractionError(f"The file takes {len(self.inputs)} inputs, not {len(inputs)}.")
        feed = {
            name: _array(x, dtype) for (name, dtype), x in zip(self.inputs, inputs, strict=True)
        }
        with self._errors("run"):
            return [torch.from_numpy(np.asarray(y)) for y in self._run(feed)]

    def integer_layers(self) -> int:
        """How many convolutions and matrix products run as integer kernels."""
        raise NotImplementedError

    def _load(self, threads: int | None, shapes: Sequence[Any]) -> list[tuple[str, Any]]:
        raise NotImplementedError

    def _run(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        raise NotImplementedError

    @contextlib.contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            raise ExtractionError(f"{self.package} cannot {verb} the file: {cause}") from error


class OnnxRuntime(Session):
    package = "onnxruntime"
    optimized = True

    def integer_layers(self) -> int:
        options = self._options()
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "data"
            )
            self.library.InferenceSession(self.path, options, ["CPUExecutionProvider"])
            graph = onnx.load(options.optimized_model_filepath, load_external_data=False).graph
        return sum(node.op_type in _INTEGER_OPS for node in graph.node)

    def _options(self) -> Any:
        options = self.library.SessionOptions()
        options.log_severity_level = 4
        if self.full_precision:
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if not self.optimized:
            options.graph_optimization_level = self.library.GraphOptimizationLevel.ORT_DISABLE_ALL
        return options

    def _load(self, threads: int | None, shapes: Sequence[Any]) -> list[tuple[str, Any]]:
        options = self._options()
        if threads is not None:
            options.intra_op_num_threads = threads
            options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = self.library.InferenceSession(self.path, options, ["CPUExecutionProvider"])
        types = {"float": "float32", "double": "float64"}
        kinds = [
            (x.name, x.type.removeprefix("tensor(").rstrip(")")) for x in self._session.get_inputs()
        ]
        return [(name, np.dtype(types.get(kind, kind))) for name, kind in kinds]

    def _run(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        return self._session.run(None, feed)


class Unoptimized(OnnxRuntime):
    """Computes what the file says, operator by operator."""

    optimized = False


class OpenVINO(Session):
    package, fixes_shapes = "openvino", True

    def integer_layers(self) -> int:
        facts = [node.get_rt_info() for node in self._compiled.get_runtime_model().get_ops()]
        layers = (x for x in facts if x["layerType"].astype(str) in _OPENVINO_LAYERS)
        return sum(x["runtimePrecision"].astype(str) in ("u8", "i8") for x in layers)

    def _load(self, threads: int | None, shapes: Sequence[Any]) -> list[tuple[str, Any]]:
        core, settings = _openvino_core(), dict[str, Any]()
        model = core.read_model(self.path)
        if self.full_precision:
            settings |= {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        if threads is not None:
            settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
            model.reshape({number: list(shape) for number, shape in enumerate(shapes)})
        self._compiled = core.compile_model(model, "CPU", settings)
        self._requests = threading.local()
        return [(x.any_name, x.element_type.to_dtype()) for x in self._compiled.inputs]

    def _run(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        if not hasattr(self._requests, "own"):  # A request serves one thread at a time.
            self._requests.own = self._compiled.create_infer_request()
        self._requests.own.infer(feed, share_inputs=True, share_outputs=True)
        return [tensor.data.copy() for tensor in self._requests.own.output_tensors]


RUNTIMES: dict[str, type[Session]] = {"onnxruntime": OnnxRuntime, "openvino": OpenVINO}


@functools.cache
def _openvino_core() -> Any:
    """One for the process, because each swaps the stack that signal handlers run on.

    Two that are freed out of order leave that stack unmapped, and Ctrl-C then crashes Python.
    """
    return OpenVINO.imported().Core()


def _array(x: Tensor, dtype: Any) -> np.ndarray:
    x = x.detach().cpu()
    x = x.float() if x.dtype == torch.bfloat16 else x
    return x.contiguous().numpy().astype(dtype, copy=False)
