"""Where a file is served, and the weights that are right there.

Without VNNI, x86 adds pairs of products of a uint8 and an int8 in 16 bits, which saturate.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..errors import check_choice
from ..ir.grid import SAFE_PEAK
from ..support.devices import may_saturate
from .onnx_graph import activation_quantizers, add_initializer, array_of, is_constant
from .runtime import Runtime
from .runtimes import PROCESSORS

PROCESSOR = "subgraph_extract.processor"
"""The key of the choice in a file's metadata."""


def check_processor(processor: str) -> None:
    check_choice("processor", processor, PROCESSORS)


def this_processor() -> str:
    """The narrowest choice whose files are right on this machine."""
    if may_saturate():
        return "any"
    return "vnni" if torch.cpu.get_capabilities()["architecture"] == "x86_64" else "arm"


def why_not_here(runtime: Runtime, processor: str) -> str:
    """Why this machine cannot stand for one that serves such a file, if it cannot."""
    if not runtime.session.is_available():
        return f"{runtime.name} cannot run here"
    if runtime.session.device == "cpu" and processor not in ("any", this_processor()):
        return f"this machine's processor is not {processor!r}"
    return ""


def unsign_weights(graph: ir.Graph) -> bool:
    """Stores the weights that would saturate as uint8, whose kernels add in 32 bits."""
    if not activation_quantizers(graph):
        return False
    weights = list(filter(_would_saturate, graph))
    unsigned: dict[ir.Value, ir.Value] = {}
    for weight in weights:
        integers: Any
        integers, scale, zero = [*weight.inputs, None][:3]
        name = f"{weight.outputs[0].name}.unsigned"
        if integers not in unsigned:
            unsigned[integers] = _shifted(graph, name, array_of(integers))
        zeros = np.zeros_like(array_of(scale)) if zero is None else array_of(zero)
        weight.resize_inputs(3)
        weight.replace_input_with(0, unsigned[integers])
        weight.replace_input_with(2, _shifted(graph, f"{name}.zero", zeros))
    return bool(weights)


def _would_saturate(weight: ir.Node) -> bool:
    if weight.op_type != "DequantizeLinear" or not is_constant(weight.inputs[0]):
        return False
    integers = array_of(weight.inputs[0])
    is_wide = integers.dtype == np.int8 and np.abs(integers.astype(np.int16)).max() > SAFE_PEAK
    return is_wide and any(_adds_pairs(reader, integers.shape) for reader in weight.successors())


def _adds_pairs(reader: ir.Node, weight_shape: tuple[int, ...]) -> bool:
    """A look-up and a depthwise kernel add none. Any other reader may lead to a product."""
    groups = reader.attributes.get_int("group", 1)
    is_depthwise = reader.op_type == "Conv" and groups > 1 and weight_shape[:2] == (groups, 1)
    return reader.op_type != "Gather" and not is_depthwise


def _shifted(graph: ir.Graph, name: str, signed: np.ndarray) -> ir.Value:
    return add_initializer(graph, name, signed.astype(np.int16) + 128, ir.DataType.UINT8)
