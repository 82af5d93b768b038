"""Checks a file's weights, biases, grids and tables against the source's. No input plays a part."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from ..extract.block import foldable_steps
from ..extract.build import bare_block
from ..ir import chain, ops
from ..ir.grid import Grid
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.node import Depends, Node
from ..ir.quantizer_call import QuantizerCall
from ..ir.rounding import steps_of
from .onnx_fusing import past_faint_bias
from .onnx_graph import add_initializer, is_constant, only_user, op_of
from .onnx_kernels import GATE_SLOPE
from .proof_file import File, Seen, is_tiled, parameters_of, tensor_of

_CLAMPS = {"relu", "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max", "maximum", "minimum"}


class Stage(NamedTuple):
    """A place after a layer, in the source and in the file, up to which their constants agree."""

    node: Node
    value: ir.Value
    fault: str


def biases_of(layer: ir.Node, file: File) -> dict[ir.Value, list[ir.Value]]:
    """The layer's output, and that after an `Add` of a constant: each with what was added."""
    own: list[Any] = list(filter(None, layer.inputs[2:]))
    scaling = file.token_quantizer(layer) and only_user(past_faint_bias(layer))
    last = scaling or layer
    found = {last.outputs[0]: own}
    if (user := only_user(last)) and user.op_type in ("Add", "Sum"):
        added = [x for x in user.inputs if x in file.constants]
        found |= {user.outputs[0]: own + added} if added else {}
    return found


def check_layer(match: Match, layer: ir.Node, file: File, seen: Seen) -> Stage:
    """The file may have folded any of the steps that follow the layer into it."""
    weight = seen[layer.inputs[1]].float()  # type: ignore[index]
    if match.node.kind == "linear" and not layer.attributes.get_int("transB", 0):
        weight = weight.mT
    if taps := is_tiled(layer, match) * match.op.taps:
        weight = weight.reshape(taps, match.op.channels, -1).permute(2, 1, 0)
    weight, best = weight.reshape(match.op.weight_shape), None
    for node, allowed in _foldings(match):
        wrong_weights = allowed.wrong_weights(weight)
        for value, added in reversed(biases_of(layer, file).items()):
            if len({seen[x].numel() for x in added} - {1}) > 1:
                continue  # One of them is no bias. It may be a position embedding.
            bias = sum((seen[x].float().flatten() for x in added), torch.zeros(()))
            copies = bias.chunk(taps) if taps and added else [bias]
            wrong = wrong_weights, sum(allowed.wrong_biases(x, bias_step(added)) for x in copies)
            if best is None or wrong < best[0]:
                best = wrong, node, value
        if best and not any(best[0]):
            break
    assert best is not None
    counts = zip(best[0], ("weights", "biases"), strict=True)
    fault = " and ".join(f"{count:,} of its {what}" for count, what in counts if count)
    return Stage(*best[1:], fault and f"{fault} differ from the source's")


class _Folding:
    """The weight and bias that a file has if it folds some steps, and how exactly."""

    def __init__(
        self, match: Match, weight: Tensor, bias: Tensor, gain: Tensor, shift: Tensor
    ) -> None:
        grid, inputs = match.layer.grid, match.layer.input_grid
        self.eps = max(4 * torch.finfo(weight.dtype).eps, 4 * grid.eps if grid else 0, 1e-5)
        weight, bias, gain, shift = (t.float().cpu() for t in (weight, bias, gain, shift))
        self.weight = weight * match.op.spread(gain)
        self.bias, self.size = bias * gain + shift, (bias * gain).abs() + shift.abs()
        # A faint channel gets a larger scale, so that its bias fits the accumulator.
        room = self.bias.abs() / float(inputs.scale.min()) / 2**30 if inputs else 0 * self.bias
        self.room = match.op.spread(room + 1e-20)

    def wrong_weights(self, weight: Tensor) -> int:
        excess = (
            (weight - self.weight).abs_().sub_(self.room).sub_(self.weight.abs(), alpha=self.eps)
        )
        return 0 if excess.max() <= 0 else int((~(excess <= 0)).sum())

    def wrong_biases(self, bias: Tensor, step: Tensor) -> int:
        if bias.numel() not in (1, len(self.bias)):
            return len(self.bias)
        allowed = self.eps * (self.size + self.size.mean()) + step + 1e-20
        return len(self.bias) - int(((bias - self.bias).abs() <= allowed).sum())


def _foldings(match: Match) -> Iterator[tuple[Node, _Folding]]:
    """With all the steps, as is usual, and then with fewer and fewer."""
    steps = list(match.chain if not match.unfoldable else match.steps)
    end = match.output()
    while not match.norm and len(readers := match.tape.readers(end)) == 1:
        if not (readers[0].kind in ops.CASTS or chain.is_batch_norm(readers[0])):
            break
        steps.append(end := readers[0])  # An exporter also folds a batch norm after a cast.
        if chain.is_batch_norm(end):
            break
    for count in range(len(steps), -1, -1):
        block = bare_block(
            Match(match.tape, match.name, match.node, [], steps[:count]), "frozen", match.layer
        )
        bias = torch.zeros(match.op.channels) if block.bias is None else block.bias.data
        folding = _Folding(match, block.weight.data, bias, *foldable_steps(block))
        yield [match.node, *steps][count], folding


def bias_step(added: list[ir.Value]) -> Tensor:
    """Other exporters store a bias as integers."""
    stored: Any = next((x.producer() for x in added if op_of(x) == "DequantizeLinear"), None)
    return parameters_of(stored)[0] if stored and is_constant(stored.inputs[1]) else torch.zeros(())


def check_quantizer(grid: Grid, site: QuantizerCall, quantizer: ir.Node) -> str:
    """The integers' type plays no part: only the values that they stand for."""
    expected = grid.scale.cpu().flatten().float()
    scale, zero = parameters_of(quantizer)
    for node in (quantizer, *quantizer.successors()):
        its_scale, its_zero = parameters_of(node)
        if node is quantizer and _is_an_add_for_a_gate(site, quantizer):
            its_scale = its_scale / GATE_SLOPE
        fits = its_scale.numel() in (1, len(expected))
        if not fits or not torch.allclose(its_scale.flatten(), expected, max(grid.eps, 1e-5), 0):
            return f"its scale is {_some(its_scale)}, and the source's {_some(expected)}"
        if not torch.equal(its_zero, zero):
            return "it is quantized with one zero point, and dequantized with another"
    found = _file_range(quantizer, scale.flatten(), zero.flatten())
    wanted = _source_range(grid, site)
    if (found != wanted).any():
        ends = [" to ".join(_some(end * expected) for end in x) for x in (found, wanted)]
        return f"its zero point or clipping gives a range of {ends[0]}; the source's is {ends[1]}"
    return ""


def _is_an_add_for_a_gate(site: QuantizerCall, quantizer: ir.Node) -> bool:
    """See `add_for_hardsigmoids`. What is added is checked by running it."""
    source: Any = site.source
    while ops.is_identity(source):
        source = source.args[0]
    return source.kind == "hardsigmoid" and op_of(quantizer.inputs[0]) == "Add"


def _file_range(quantizer: ir.Node, scale: Tensor, zero: Tensor) -> Tensor:
    """The least and the greatest steps from zero, as (2, scales), after any clips before it."""
    kind: Any = ([*quantizer.inputs, None][2] or quantizer.outputs[0]).dtype or ir.DataType.UINT8
    clips, node = list[ir.Node](), quantizer.inputs[0].producer()  # type: ignore[union-attr]
    while node and node.op_type in ("Relu", "Clip", "Max", "Min", "Cast"):
        if not all(map(is_constant, filter(None, node.inputs[1:]))):
            break
        clips.insert(0, node)
        node = node.inputs[0].producer()  # type: ignore[union-attr]
    ends = torch.tensor([[-math.inf], [math.inf]])
    for clip in clips:
        bounds: Any = [x and tensor_of(x).flatten() for x in clip.inputs[1:]]
        bounds = {"Relu": [torch.zeros(1)], "Min": [None, *bounds]}.get(clip.op_type, bounds)
        low, high = [*bounds, None, None][:2]
        ends = ends if low is None and high is None else torch.clamp(ends, low, high)
    return steps_of(ends, scale, kind.min - zero, kind.max - zero)


def _source_range(grid: Grid, site: QuantizerCall) -> Tensor:
    start: Any = site.source
    while start.op and (start.kind in _CLAMPS | ops.CASTS or ops.is_identity(start)):
        if any(source.depends for source in start.inputs[1:]) or not start.args[0].depends:
            break
        start = start.args[0]
    shape = [n if axis == grid.axis else 1 for axis, n in enumerate(site.node.shape or ())]
    ends = []
    for far in (-math.inf, math.inf):
        x = torch.full(
            shape,
            far,
            dtype=start.dtype if start.dtype.is_floating_point else None,
            device=start.device,
        )
        x = evaluate(site.source, {start: x}).float()
        ends.append((grid.snap(x) / grid.broadcast(x)[0]).round().flatten().cpu())
    return torch.stack(ends)


def _some(values: Tensor) -> str:
    first = f"{float(values.flatten()[0]):.6g}"
    return first if values.numel() == 1 else f"{first}, ..."


def whole_tables(file: File) -> list[ir.Value]:
    """For each look-up of a matrix's rows, a value that has them all. It may add nodes."""
    tables = []
    for gather in [
        x for x in file.graph if x.op_type == "Gather" and x.inputs[0] in file.constants
    ]:
        table: Any = gather.inputs[0]
        if len(table.shape or ()) != 2 or gather.attributes.get_int("axis", 0) != 0:
            continue
        if table.dtype.is_floating_point():
            tables.append(table)
        elif (cast := only_user(gather)) and cast.op_type == "Cast":
            tables.append(_dequantized_whole(file, gather, cast))
    return tables


def _dequantized_whole(file: File, gather: ir.Node, cast: ir.Node) -> ir.Value:
    """`gather_integers` dequantizes the rows that were looked up, by a `Sub` and a `Mul`."""

    def whole(value: Any) -> Any:
        looked_up = op_of(value) == "Gather" and value.producer().inputs[1] is gather.inputs[1]
        return value.producer().inputs[0] if looked_up else value

    values, node = tensor_of(gather.inputs[0]), cast
    while node.op_type != "Mul" and (user := only_user(node)) and user.op_type in ("Sub", "Mul"):
        if not is_constant(operand := whole(user.inputs[1])):
            break
        values, node = getattr(values, user.op_type.lower())(tensor_of(operand)), user
    name = f"{gather.outputs[0].name}.whole"
    return add_initializer(file.graph, name, values.numpy(), ir.DataType.FLOAT)


def check_tables(nodes: list[Node], tables: list[Tensor]) -> Iterator[tuple[Node, str]]:
    """Each embedding of the source whose table the file does not have."""
    for node in nodes:
        if node.kind == "embedding" and node.depends is Depends.DATA and len(node.args) > 1:
            stored = (x for x in node.args[:2] if isinstance(x, Node) and not x.depends)
            for table in (evaluate(x).cpu() for x in stored):
                eps = max(torch.finfo(table.dtype).eps, 2e-3)  # Scales may be in float16.
                alike = [x.float() for x in tables if x.shape == table.shape]
                if alike and not any(torch.allclose(x, table.float(), eps, 0) for x in alike):
                    yield node, "its table differs from the source's"
