"""ONNX files in which quantized weights are integers, and quantizers are Q/DQ pairs."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import torch

from .errors import ExtractionError
from .extraction import extract_model
from .files import PathLike, replacing
from .frontends.inputs import as_arguments, tensors_in
from .frontends.models import as_module, clone
from .modules.block import Block
from .modules.onnx_ops import BITS, with_onnx_quantizers
from .modules.region import Region
from .portable import capture_program

OPSET = 21  # The first with 4-bit integers.


def export_onnx(module: Any, example_inputs: Any, path: PathLike) -> None:
    """Write a block, a region or a whole model. The batch is dynamic where the module allows."""
    args, kwargs = as_arguments(example_inputs)
    module, inputs = as_module(module), (*args, *kwargs.values())
    if not any(isinstance(part, Block | Region) for part in module.modules()):
        module = extract_model(module, [""], [""], example_inputs=example_inputs)
        inputs = tuple(tensors_in(inputs))
    with replacing(path) as scratch:
        program = capture_program(module, inputs, with_onnx_quantizers(clone(module)))
        try:
            with _quietly():
                exported = torch.onnx.export(program, opset_version=OPSET, verbose=False)
            assert exported is not None
            model = exported.model_proto
            _pack_four_bits(model.graph)
            _tidy(model.graph)
            onnx.checker.check_model(model, full_check=True)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise ExtractionError(
                f"ONNX cannot express this module: {cause}\nExport a region without that call."
            ) from error
        onnx.save(model, scratch, format="protobuf")


def _pack_four_bits(graph: onnx.GraphProto) -> None:
    """Torch has no 4-bit tensors to export, so they are narrowed here."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if any(entry.key == BITS and int(entry.value) <= 4 for entry in node.metadata_props):
            for position in (0, 2):
                wide = stored[node.input[position]]
                signed = wide.data_type == onnx.TensorProto.INT8
                kind = onnx.TensorProto.INT4 if signed else onnx.TensorProto.UINT4
                values = onnx.numpy_helper.to_array(wide).astype(
                    onnx.helper.tensor_dtype_to_np_dtype(kind)
                )
                node.input[position] = f"{node.output[0]}.{position}"
                graph.initializer.append(onnx.numpy_helper.from_array(values, node.input[position]))


def _tidy(graph: onnx.GraphProto) -> None:
    """Drop unused tensors and the exporter's stack traces, and name the batch axis."""
    used = {name for node in graph.node for name in node.input} | {x.name for x in graph.output}
    unused = {tensor.name for tensor in graph.initializer} - used
    entries: Any
    for entries in (graph.initializer, graph.value_info):
        for position in reversed(range(len(entries))):
            if entries[position].name in unused:
                del entries[position]
    for node in graph.node:
        del node.metadata_props[:]
    batch = [axis.dim_param for x in graph.input for axis in x.type.tensor_type.shape.dim[:1]]
    for value in (*graph.input, *graph.output, *graph.value_info):
        for axis in value.type.tensor_type.shape.dim:
            if axis.dim_param and axis.dim_param == batch[0]:
                axis.dim_param = "batch"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own internals, which the caller can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
