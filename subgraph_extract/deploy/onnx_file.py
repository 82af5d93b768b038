"""ONNX files in which quantized weights are integers, and quantizers are Q/DQ pairs."""

import contextlib
import itertools
import json
import logging
import operator
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
from onnxscript import opset18

from ..errors import ExtractionError, check_choice, check_names, suggest
from ..extract.build import BATCHNORM_MODES
from ..extract.extraction import source_of
from ..extract.placement import History
from ..ir.node import Depends
from ..support.files import PathLike, replacing
from ..support.inputs import Inputs
from ..support.memory import on_out_of_memory
from ..support.state import full_precision, grad_mode, keep_rng, under
from ..support.trees import tensors_in
from . import runtimes, size_checks, tidying
from .export_checks import check_for, warn_of_float8
from .onnx_rewrites import is_signed_quantizer
from .processors import PROCESSOR, check_processor
from .qdq import Converter, converted
from .runtime import KnownBug, Pass, Runtime
from .subject import Subject, subject_of
from .torch_export import capture_program, check_still_free, place_of

OPSET = 21  # The first with 4-bit integers and groups.
_OPSET_FOR_SIGNED = 19  # See `runtimes.onnxruntime.unsign_beside_moves`.
INPUTS = "subgraph_extract.inputs"
"""The key in a file's metadata for what the model calls its inputs, in the file's order."""
LARGEST_FILE = 2**31 - 2**26
"""Protobuf's limit, less room for the graph."""
_DEFAULT_RUNTIMES = ("openvino", "onnxruntime")
"""A file for no runtime in particular gets the workarounds of both."""


DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]


@on_out_of_memory("the example's batch size")
@under(grad_mode(False), keep_rng, full_precision)
def export_onnx(
    module: Any,
    example_inputs: Inputs,
    path: PathLike,
    *,
    batchnorm: str | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    int4: bool | None = None,
    signed: bool | None = None,
    runtime: str | None = None,
    processor: str = "any",
) -> None:
    """Write a block, a region or a whole model. The batch is dynamic where the module allows.

    A whole model's batch norms are folded unless `batchnorm` says otherwise. The names and
    `dynamic_axes` are as in `torch.onnx.export`. Without `int4`, narrower weights are stored as
    8-bit integers, for which the runtimes have kernels. Symmetric activations are unsigned, with
    a zero point of 128, unless they are to be `signed`. A `runtime` chooses both, unless they are
    given, and the file is checked against it. `processor` is where the file will be served: "any",
    or just "vnni" or "arm", where 8-bit weights can stay in their fastest form.
    """
    check_processor(processor)
    if batchnorm is not None:
        check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    names = [
        [] if x is None else check_names(key, x)
        for key, x in (("input_names", input_names), ("output_names", output_names))
    ]
    target = None if runtime is None else runtimes.named(runtime)
    with replacing(path) as scratch:
        subject = subject_of(module, example_inputs, batchnorm)
        converter = converter_for(target, int4, signed)
        model = to_onnx(
            subject, converter, batchnorm, names[0], names[1], dynamic_axes, target, processor
        )
        save(model, scratch)
        warn_of_float8(subject)
        if target is not None:
            check_for(target, model, scratch, History.of(source_of(module)), processor)


def converter_for(runtime: Runtime | None, int4: bool | None, signed: bool | None) -> Converter:
    wants_signed = runtime is not None and runtime.signed
    signed = wants_signed if signed is None else signed
    only_groups = runtime is not None and int4 is None
    return Converter(4 if int4 or int4 is None else 8, signed, only_groups, signed and wants_signed)


def to_onnx(
    subject: Subject,
    converter: Converter,
    batchnorm: str | None = None,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    dynamic_axes: DynamicAxes | None = None,
    runtime: Runtime | None = None,
    processor: str = "any",
) -> ir.Model:
    axes = _numbered(dynamic_axes or {}, subject, input_names, output_names)
    stand_in = converted(subject, converter, batchnorm)
    program = capture_program(
        subject.module,
        subject.inputs,
        stand_in,
        axes,
        lambda x: converter.narrowed(x).clone(),
        size_checks.unchecked_guards(subject),
    )
    older = converter.has_signed_activations and not converter.needs_opset_21
    try:
        with _quietly():
            exported = torch.onnx.export(
                program,
                opset_version=_OPSET_FOR_SIGNED if older else OPSET,
                custom_translation_table={operator.floordiv: _floor_divide},
                verbose=False,
            )
    except Exception as error:
        raise _refusal(error, subject) from error
    assert exported is not None
    check_still_free(program, axes)
    graph = exported.model.graph
    size_checks.wire(graph)
    signed = list(filter(is_signed_quantizer, graph))
    for edit in _passes_for(runtime, processor):
        edit(graph)
    if not all(map(is_signed_quantizer, signed)):
        raise ExtractionError(
            "onnxruntime cannot load signed activations beside a pool or a reshape, in a file that "
            'has 4 or 16 bits or groups. Leave `signed` out, or pass runtime="tensorrt".'
        )
    tidying.keep_port_types(graph, *_port_types(subject, converter))
    _name(
        graph, input_names or ["x"] * subject.is_one_layer, output_names, dynamic_axes or {}, axes
    )
    tidying.tidy(exported.model, converter.layers)
    exported.model.metadata_props[PROCESSOR] = processor
    exported.model.metadata_props[INPUTS] = json.dumps(subject.input_names)
    return exported.model


def save(model: ir.Model, path: Path, check: bool = True) -> None:
    """Past protobuf's limit, the tensors go into a second file beside it."""
    size = sum(
        value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value
    )
    if size <= LARGEST_FILE:
        ir.external_data.load_to_model(model)
    ir.save(
        model,
        path,
        format="protobuf",
        external_data=f"{path.name}.data" if size > LARGEST_FILE else None,
    )
    try:
        if check:
            onnx.checker.check_model(path, full_check=size <= LARGEST_FILE)
    except Exception as error:
        raise ExtractionError(f"The exporter made a file that is not valid: {error}") from error


def _floor_divide(size: Any, divisor: Any) -> Any:
    """The exporter's own rounds towards zero, which is wrong for `-(-size // 8)`."""
    return opset18.Div(opset18.Sub(size, opset18.Mod(size, divisor)), divisor)


def _passes_for(runtime: Runtime | None, processor: str) -> list[Pass]:
    targets = [runtime] if runtime else list(map(runtimes.named, _DEFAULT_RUNTIMES))
    first = (bug for x in targets for bug in x.saturations(processor))
    own = runtime.own_passes if runtime else ()
    listed = (*first, *own, *(edit for x in targets for edit in x.passes))
    return list(dict.fromkeys(x.workaround if isinstance(x, KnownBug) else x for x in listed))


def _port_types(subject: Subject, converter: Converter) -> tuple[list[Any], Any]:
    """Of the inputs and the outputs, where the file keeps a type that it does not compute in."""
    kept = {torch.float64: ir.DataType.DOUBLE, torch.float16: ir.DataType.FLOAT16}
    kept = {dtype: kind for dtype, kind in kept.items() if dtype in converter.widened}
    inputs = [kept.get(x.dtype) for x in tensors_in(subject.inputs)]
    if subject.cut is not None:
        return inputs, [kept.get(node.dtype) for node in subject.cut.outputs]  # type: ignore[arg-type]
    return inputs, itertools.repeat(next(filter(None, inputs), None))


def _numbered(
    dynamic_axes: DynamicAxes, subject: Subject, inputs: Sequence[str], outputs: Sequence[str]
) -> dict[int, dict[int, str]]:
    """The inputs' axes. An input goes by the name that it is given, or by the source's."""
    if len({*inputs, *outputs}) < len(inputs) + len(outputs):
        raise ExtractionError("Each of input_names and output_names must differ from the others.")
    if not isinstance(dynamic_axes, Mapping):
        raise ExtractionError('dynamic_axes must be like {"image": {2: "height", 3: "width"}}.')
    defaults = [f"inputs_{number}" for number in range(len(subject.inputs))]
    spellings = ["x"], defaults, subject.input_names, inputs
    known = {name: n for names in spellings for n, name in enumerate(names)}
    found: dict[int, dict[int, str]] = {}
    for name, axes in dynamic_axes.items():
        if name in outputs or (name in subject.output_names and name not in known):
            continue
        if known.get(name, len(defaults)) >= len(defaults):
            raise ExtractionError(
                f"dynamic_axes has no input or output {name!r}. {suggest(name, [*known, *outputs])}"
            )
        rank = subject.inputs[known[name]].dim()
        if not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
            raise ExtractionError(f"{name!r} has {rank} axes, so dynamic_axes cannot free {axes}.")
        labels = {axis % rank: label for axis, label in _labels(name, axes).items()}
        found[known[name]] = found.get(known[name], {}) | labels
    return found


def _labels(name: str, axes: Mapping[int, str] | Sequence[int]) -> Mapping[int, str]:
    if isinstance(axes, Mapping):
        return axes
    return {axis: f"{name}_dynamic_axes_{number}" for number, axis in enumerate(axes, 1)}


def _name(
    graph: ir.Graph,
    inputs: Sequence[str],
    outputs: Sequence[str],
    given: DynamicAxes,
    axes: dict[int, dict[int, str]],
) -> None:
    for side, values, names in (
        ("input", graph.inputs, inputs),
        ("output", graph.outputs, outputs),
    ):
        if len(names) > len(values):
            raise ExtractionError(
                f"{side}_names has {len(names)} names, for {len(values)} {side}s."
            )
        tidying.name_ports(values, names)
    named: dict[ir.Value, Mapping[int, str]] = {
        graph.inputs[n]: labels for n, labels in axes.items()
    }
    if graph.inputs:
        named[graph.inputs[0]] = {0: "batch", **named.get(graph.inputs[0], {})}
    named |= {
        y: _labels(name, given[name]) for y in graph.outputs if (name := str(y.name)) in given
    }
    tidying.name_axes(graph, named)


def _refusal(error: BaseException, subject: Subject) -> ExtractionError:
    causes = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    cause = (str(causes[-1]).strip().splitlines() or [repr(error)])[0]
    said = " ".join(map(str, causes[::-1]))
    kinds = re.findall(r"(?:aten|prims|torchvision)[.:]+_*(\w+)", said)
    nodes = [x for x in (subject.cut.nodes if subject.cut else ()) if x.depends is Depends.DATA]
    guilty = (x for k in kinds for x in nodes if x.kind.startswith(k) or k.startswith(x.kind))
    what = next(map(place_of, guilty), "this module")
    return ExtractionError(
        f"ONNX cannot express {what}: {cause}\nExport a region without that call."
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports on its own internals, which the caller can do nothing about."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
