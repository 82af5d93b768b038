"""TensorRT's explicit quantization, on a GPU.

Its rules are read from the comment on `IDequantizeLayer` in `NvInfer.h`, and from the list of
operators of its ONNX parser, for release 10. Neither they nor the session have run in TensorRT.
"""

import json
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ...ir.fusion import INT8, Fusion, QuantizerSpec
from ..onnx_graph import KEEP_GRID, LAYER_OPS, array_of, dequantizer_of, is_constant
from ..runtime import Runtime
from ..session import Session

_OPSETS, _BLOCK_SIZES = range(9, 25), (64, 128)


class TensorRT(Session):
    """It builds an engine for each set of shapes that it meets."""

    package, device = "tensorrt", "cuda"

    def load(self) -> list[tuple[str, Any]]:
        trt = self.library
        self._logger = trt.Logger(trt.Logger.ERROR)
        self._builder, self._engines = trt.Builder(self._logger), dict[Any, Any]()
        typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self._network = self._builder.create_network(typed)
        self._allocator = _allocator(trt)
        self._parser = trt.OnnxParser(self._network, self._logger)
        if not self._parser.parse_from_file(str(self.path)):
            raise RuntimeError(self._parser.get_error(0))
        inputs = map(self._network.get_input, range(self._network.num_inputs))
        return [(x.name, trt.nptype(x.dtype)) for x in inputs]

    def infer(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        shapes = tuple((name, x.shape) for name, x in feed.items())
        if shapes not in self._engines:
            self._engines[shapes] = self._built(shapes)
        engine, context = self._engines[shapes]
        tensors = {name: torch.from_numpy(x).cuda() for name, x in feed.items()}
        for name, shape in shapes:
            context.set_input_shape(name, shape)
        names = [self._network.get_output(n).name for n in range(self._network.num_outputs)]
        for name in names:
            context.set_output_allocator(name, self._allocator)
        for name, tensor in tensors.items():
            context.set_tensor_address(name, tensor.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("the engine did not start")
        kinds = (self.library.nptype(engine.get_tensor_dtype(name)) for name in names)
        return list(map(self._allocator.array, names, kinds))

    def integer_layers(self, layers: Collection[ir.Node]) -> set[ir.Node]:
        inspector = next(iter(self._engines.values()))[0].create_engine_inspector()
        text = inspector.get_engine_information(self.library.LayerInformationFormat.JSON)
        fused = [x for x in json.loads(text)["Layers"] if "Int8" in str(x.get("Inputs"))]
        metadata = " ".join(x.get("Metadata", "") for x in fused)
        return {layer for layer in layers if f"[ONNX Layer: {layer.name}]" in metadata}

    def _built(self, shapes: Any) -> tuple[Any, Any]:
        trt, config = self.library, self._builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        if self.full_precision:
            config.clear_flag(trt.BuilderFlag.TF32)
        profile = self._builder.create_optimization_profile()
        for name, shape in shapes:
            profile.set_shape(name, shape, shape, shape)
        config.add_optimization_profile(profile)
        if (plan := self._builder.build_serialized_network(self._network, config)) is None:
            raise RuntimeError("it found no way to build an engine")
        self._runtime = trt.Runtime(self._logger)
        engine = self._runtime.deserialize_cuda_engine(plan)
        return engine, engine.create_execution_context()


def _allocator(trt: Any) -> Any:
    """It makes room on the GPU for each output, whose size may depend on the data."""

    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.buffers, self.shapes = dict[str, torch.Tensor](), dict[str, tuple[int, ...]]()

        def reallocate_output(self, name: str, _memory: int, size: int, _alignment: int) -> int:
            self.buffers[name] = torch.empty(max(size, 1), dtype=torch.uint8, device="cuda")
            return self.buffers[name].data_ptr()

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, _stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.shapes[name] = tuple(shape)

        def array(self, name: str, kind: Any) -> np.ndarray:
            size = math.prod(self.shapes[name]) * np.dtype(kind).itemsize
            return self.buffers[name][:size].cpu().numpy().view(kind).reshape(self.shapes[name])

    return Allocator()


def objections(model: ir.Model) -> list[str]:
    opset = model.graph.opset_imports.get("", 0)
    found = [] if opset in _OPSETS else [f"it does not know opset {opset}"]
    for node in model.graph:
        if node.op_type.startswith(("QLinear", "DynamicQuantize")) or "Integer" in node.op_type:
            found.append(f"{node.name}: it has no {node.op_type}")
        elif node.op_type == "DequantizeLinear":
            found += [f"{node.name}: {rule}" for rule in _broken_rules(node)]
        elif node.op_type != "QuantizeLinear" and any(map(_is_constant_bytes, node.inputs)):
            found.append(f"{node.name}: only a DequantizeLinear may read constant bytes")
    return found


def _is_constant_bytes(value: Any) -> bool:
    return is_constant(value) and value.dtype in (ir.DataType.INT8, ir.DataType.INT4)


def _broken_rules(node: ir.Node) -> Iterator[str]:
    """Each `QuantizeLinear` has the parameters of the `DequantizeLinear` after it."""
    x: Any
    x, scale, zero = [*node.inputs, None][:3]
    is_weight = is_constant(x.producer().inputs[0] if x.producer() else x)
    kind, block = (zero or x).dtype, node.attributes.get_int("block_size", 0)
    if kind not in (ir.DataType.INT8, *[ir.DataType.INT4] * is_weight):
        yield f"{'a weight' if is_weight else 'an activation'} cannot be {str(kind).lower()}"
    if zero is not None and (not is_constant(zero) or array_of(zero).astype(int).any()):
        yield "a zero point must be 0"
    if not is_constant(scale) or not (array_of(scale) > 0).all():
        yield "a scale must be a positive constant"
    elif array_of(scale).size > 1 and not is_weight:
        yield "an activation must have one scale"
    elif block:
        if kind != ir.DataType.INT4 or len(x.shape) != 2 or block not in _BLOCK_SIZES:
            yield f"groups need a matrix of int4, and a size in {_BLOCK_SIZES}"
    elif array_of(scale).size > 1:
        axis = node.attributes.get_int("axis", 1) % len(x.shape)
        if any(axis != _output_axis(y) for y in node.successors() if y.op_type in LAYER_OPS):
            yield "a weight's scales must be along its output channels"


def _output_axis(layer: ir.Node) -> int:
    is_transposed = layer.op_type != "Conv" and not layer.attributes.get_int("transB", 0)
    return int(is_transposed)


def why_float(layer: ir.Node) -> str:
    weight: Any = layer.inputs[1].producer()  # type: ignore[union-attr]
    if weight.op_type != "DequantizeLinear":
        return "its weight is multiplied by a gain after it is dequantized"
    if weight.inputs[0].dtype != ir.DataType.INT8:
        return "4-bit weights are only stored so, and are multiplied as floats"
    return "" if dequantizer_of(layer.inputs[0], KEEP_GRID) else "its input is not quantized"


_FUSION = Fusion(
    activations=INT8,
    grouped_weights=QuantizerSpec(-7, 7, symmetric=True),
    group_sizes=_BLOCK_SIZES,
    shortcuts=True,
)
RUNTIME = Runtime("tensorrt", TensorRT, _FUSION, why_float, objections=objections)
