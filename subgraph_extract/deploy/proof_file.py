"""The file's side of a proof: where its layers and quantizers are, and runs that show values."""

import functools
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import IdentityEliminationPass
from torch import Tensor

from ..errors import ExtractionError
from ..ir.fake_quant import along
from ..ir.find_quantizer import site_at
from ..ir.layers import Match
from ..support.inputs import Inputs
from .onnx_file import INPUTS, save
from .onnx_fusing import REPEATED, past_faint_bias
from .onnx_graph import (
    LAYER_OPS,
    SEEN_THROUGH,
    array_of,
    constants_in,
    dequantizer_of,
    grid_of,
    is_constant,
    only_user,
    op_of,
)
from .qdq import LAYER
from .runtimes.onnxruntime import Unoptimized
from .session import Session

Seen = dict[ir.Value, Tensor]
Load = Callable[[Path], Session]

_KINDS = {"Conv": "conv", "ConvTranspose": "conv_transpose", "Gemm": "linear", "MatMul": "linear"}


class File:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.model = ir.load(path, format="protobuf")
        except Exception as error:
            why = error.strerror if isinstance(error, OSError) else "it is truncated, or not ONNX"
            raise ExtractionError(f"Cannot read {str(path)!r}: {why}.") from error
        for value in self.model.graph.initializers.values():
            tensor = value.const_value
            if isinstance(tensor, ir.ExternalTensor) and not Path(tensor.path).exists():
                raise ExtractionError(f"{path} needs its weights beside it, in {tensor.location}.")
        IdentityEliminationPass()(self.model)  # Some exporters share constants by these.
        self.graph = self.model.graph
        self.outputs = list(self.graph.outputs)
        self.constants = constants_in(self.graph)
        live = [node for node in self.graph if not self.constants.issuperset(node.inputs)]
        self.layers = [x for x in live if x.op_type in LAYER_OPS and x.inputs[1] in self.constants]
        self.quantizers = [x for x in live if x.op_type == "QuantizeLinear" and _is_static(x)]
        self.selections = [x for x in live if x.op_type in ("TopK", "ArgMax", "ArgMin")]

    def in_order(self, example: Inputs) -> Inputs:
        """Keyword inputs, as the file takes them."""
        if not isinstance(example, Mapping):
            return example
        names = json.loads(self.model.metadata_props.get(INPUTS, "[]"))
        names = [x.partition(".")[0] for x in names or (str(x.name) for x in self.graph.inputs)]
        if not set(names) <= set(example):
            return example
        return {name: example[name] for name in (*names, *example)}

    def locate(self, matches: Mapping[str, Match]) -> dict[str, ir.Node]:
        """By the names that `export_onnx` left, or else in order, by kind and size."""
        named = {node.metadata_props.get(LAYER): node for node in self.layers}
        unnamed = [node for node in self.layers if node.metadata_props.get(LAYER) not in matches]
        found: dict[str, ir.Node] = {}
        for name, match in matches.items():
            known = found | {x: node for x, node in named.items() if x in matches}
            twins = (node for x, node in known.items() if x and _is_same_call(matches[x], match))
            alike = (node for node in unnamed if _could_be(node, match))
            is_merged = len(self.layers) < len(matches)
            node = named.get(name) or (is_merged and next(twins, None)) or next(alike, None)
            if node in unnamed:
                unnamed.remove(node)
            if node and _could_be(node, match):
                found[name] = node
        return found

    def token_quantizer(self, layer: ir.Node) -> ir.Node | None:
        """Of a layer's input, if each token was divided by a scale that its output gets back."""
        entering: Any = dequantizer_of(layer.inputs[0], SEEN_THROUGH)
        quantizer = entering and entering.inputs[0].producer()
        user = only_user(past_faint_bias(layer))
        is_undone = user and user.op_type == "Mul" and self.constants.isdisjoint(user.inputs)
        is_divided = quantizer and op_of(quantizer.inputs[0]) == "Div" and grid_of(entering)[0] == 1
        return quantizer if is_divided and is_undone else None

    def probed(self, values: Iterable[ir.Value], load: Load) -> Callable[[list[Tensor]], Seen]:
        """A way to run a copy that also gives these values. Its inputs are seen too."""
        wanted = list(dict.fromkeys([*self.outputs, *values]))
        wanted = [x for x in wanted if x in self.outputs or not x.is_graph_input()]
        self.graph.outputs[:] = wanted
        try:
            folder = tempfile.TemporaryDirectory()
            save(self.model, path := Path(folder.name, "probed.onnx"), check=False)
        finally:
            self.graph.outputs[:] = self.outputs
        return functools.partial(_run, load(path), folder, list(self.graph.inputs), wanted)


def as_written(path: Path) -> Session:
    """Computes what a file says, operator by operator."""
    return (Unoptimized if Unoptimized.is_available() else _Reference)(path)


class _Reference(Session):
    package = "onnx.reference"

    def load(self) -> list[tuple[str, Any]]:
        self._evaluator = self.library.ReferenceEvaluator(str(self.path))
        return [(x.name or "", x.dtype.numpy()) for x in ir.load(self.path).graph.inputs]  # type: ignore[union-attr]

    def infer(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        return self._evaluator.run(None, feed)


def _run(session: Session, _folder: Any, entries: Any, wanted: Any, inputs: list[Tensor]) -> Seen:
    return dict(zip([*entries, *wanted], [*inputs, *session.run(inputs)], strict=True))


def is_repeated(quantizer: ir.Node) -> bool:
    return str(quantizer.outputs[0].name).endswith(REPEATED)


def parameters_of(quantizer: ir.Node) -> tuple[Tensor, Tensor]:
    """Its scale and zero point, as floats."""
    scale, zero = [*quantizer.inputs, None][1:3]
    return tensor_of(scale), torch.zeros(()) if zero is None else tensor_of(zero)


def tensor_of(constant: ir.Value | None) -> Tensor:
    return torch.tensor(array_of(constant).astype("float32"))


def dequantized(quantizer: ir.Node, seen: Seen) -> Tensor:
    """Its integers are read, because asking for floats would stop a runtime from fusing it."""
    x = seen[quantizer.outputs[0]]
    scale, zero = parameters_of(next(iter(quantizer.successors()), quantizer))
    axis = quantizer.attributes.get_int("axis", 1)
    scale, zero = (along(t, axis if t.numel() > 1 else None, x) for t in (scale, zero))
    return x.float().sub_(zero).mul_(scale)


def _is_static(quantizer: ir.Node) -> bool:
    pair = (quantizer, *quantizer.successors())
    is_plain = all(node.op_type.endswith("uantizeLinear") for node in pair)
    return is_plain and all(is_constant(x) for node in pair for x in node.inputs[1:] if x)


def _is_same_call(first: Match, second: Match) -> bool:
    """An exporter makes one node of two that have the same input and weight."""
    layers = {x.name.partition("@")[0] for x in (first, second)}
    inputs = {((site := site_at(x.input)) and site.source) or x.input for x in (first, second)}
    return first.node.inputs == second.node.inputs or len(layers) == len(inputs) == 1


def _could_be(node: ir.Node, match: Match) -> bool:
    shape: Any = node.inputs[1].shape  # type: ignore[union-attr]
    is_known = shape is not None and shape.is_static()
    same_size = not is_known or math.prod(shape) == math.prod(match.op.weight_shape)
    is_same_kind = _KINDS[node.op_type] == match.node.kind.rstrip("123d")
    return same_size and (is_same_kind or is_tiled(node, match))


def is_tiled(node: ir.Node, match: Match) -> bool:
    """Whether `tile_transposed` made it of that layer."""
    is_named = node.metadata_props.get(LAYER) == match.name
    return is_named and node.op_type == "Conv" and match.op.tiles
