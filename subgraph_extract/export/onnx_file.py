"""ONNX files in which quantized weights are integers, and quantizers are Q/DQ pairs."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from ..errors import ExtractionError
from ..extraction import extract_model
from ..files import PathLike, replacing
from ..modules.block import Block
from ..modules.region import Region
from ..support.inputs import as_arguments
from ..support.models import as_module, clone, set_eval
from ..support.trees import tensors_in
from .program import capture_program
from .qdq import BITS, with_onnx_quantizers

OPSET = 21  # The first with 4-bit integers.


def export_onnx(module: Any, example_inputs: Any, path: PathLike) -> None:
    """Write a block, a region or a whole model. The batch is dynamic where the module allows."""
    args, kwargs = as_arguments(example_inputs)
    module, inputs = as_module(module), (*args, *kwargs.values())
    if not any(isinstance(part, Block | Region) for part in module.modules()):
        module = extract_model(module, [""], [""], example_inputs=example_inputs)
        inputs = tuple(tensors_in(inputs))
    module = clone(module).cpu()
    set_eval(list(module.modules()))
    with replacing(path) as scratch:
        program = capture_program(module, inputs, with_onnx_quantizers(clone(module)))
        try:
            with _quietly():
                exported = torch.onnx.export(program, opset_version=OPSET, verbose=False)
            assert exported is not None
            _pack_four_bits(exported.model.graph)
            _name_batch_axis(exported.model.graph)
            passes.RemoveUnusedNodesPass()(exported.model)
            passes.ClearMetadataAndDocStringPass()(exported.model)
            model = exported.model_proto
            onnx.checker.check_model(model, full_check=True)
        except Exception as error:
            cause = str(error.__cause__ or error).strip().splitlines()[0]
            raise ExtractionError(
                f"ONNX cannot express this module: {cause}\nExport a region without that call."
            ) from error
        onnx.save(model, scratch, format="protobuf")


def _pack_four_bits(graph: ir.Graph) -> None:
    """Torch has no 4-bit tensors to export, so they are narrowed here."""
    for node in graph:
        if int(node.metadata_props.get(BITS, 8)) <= 4:
            for position in (0, 2):
                wide: Any = node.inputs[position]
                kind = ir.DataType.INT4 if wide.dtype == ir.DataType.INT8 else ir.DataType.UINT4
                values = ir.tensor(wide.const_value.numpy().astype(kind.numpy()), kind)
                narrow = ir.val(f"{node.outputs[0].name}.{position}", const_value=values)
                graph.register_initializer(narrow)
                node.replace_input_with(position, narrow)


def _name_batch_axis(graph: ir.Graph) -> None:
    batch = next((x.shape[0] for x in graph.inputs if x.shape), None)
    for value in (*graph.inputs, *(y for node in graph for y in node.outputs)):
        if isinstance(batch, ir.SymbolicDim) and value.shape:
            value.shape = ir.Shape(["batch" if size == batch else size for size in value.shape])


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
