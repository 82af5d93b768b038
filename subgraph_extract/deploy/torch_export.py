"""Captures an extracted module with `torch.export`, for any batch size that it holds for."""

import re
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..extract.region import Region, cut_of
from ..ir.cut import tests_batch
from ..ir.node import Node
from ..support.memory import ignoring, raise_if_out_of_memory
from ..support.models import device_of
from ..support.state import grad_mode, keep_rng, under
from ..support.trees import map_tensors, tensors_in

Axes = Mapping[int, Mapping[int, str]]
"""By the number of an input, the names of its axes that must be free."""


@under(grad_mode(False), keep_rng)
def capture_program(
    module: nn.Module,
    inputs: tuple[Any, ...],
    stand_in: nn.Module | None = None,
    axes: Axes | None = None,
    prepare: Callable[[Tensor], Tensor] = Tensor.clone,
    unchecked: Sequence[Node] = (),
) -> torch.export.ExportedProgram:
    """With `stand_in`, that is exported instead, on inputs that `prepare` has made fit it.

    A stand-in checks for itself the sizes that its code compares, but for the `unchecked` guards.
    """
    axes, unchecked = axes or {}, list(unchecked)
    if axes and unchecked:
        raise ExtractionError(
            f"The code of {unchecked[0].call or 'the module'!r} compares sizes, and a file would "
            "keep the example's branch at every size. Leave dynamic_axes out, or export the whole "
            "model instead of a module that holds its blocks or regions."
        )
    inputs = map_tensors(inputs, lambda x: x.detach().to(device_of(module) or "cpu", copy=True))
    ranks = [y.dim() for y in tensors_in(check_runs(module, inputs))]
    batch = next((x.shape[:1] for x in inputs if isinstance(x, Tensor)), ())
    choices = _batch_axes(inputs, sum(batch))
    free = {(n, axis): torch.export.Dim.DYNAMIC for n, named in axes.items() for axis in named}
    if stand_in is None:
        regions = (part for part in module.modules() if isinstance(part, Region))
        unchecked += [guard for part in regions for guard in cut_of(part, len(inputs)).guards]
    if not any(axis == 0 for _, axis in free):
        for batched in () if tests_batch(unchecked) else filter(None, choices):
            with ignoring(ExtractionError):
                result = check_runs(module, larger := _grown(inputs, batched))
                if ranks == [y.dim() for y in tensors_in(result)]:
                    inputs, free = larger, dict.fromkeys(batched, torch.export.Dim.AUTO) | free
                    break
        if choices[0] and not any(axis == 0 for _, axis in free):
            message = f"The module only holds for a batch of {sum(batch)}, and is exported so."
            warnings.warn(message, stacklevel=2)
    # Torch takes a size of 1 for a constant.
    inputs = map_tensors(
        _grown(inputs, [(n, a) for n, a in free if inputs[n].shape[a] == 1]), prepare
    )
    shapes = torch.export.ShapesCollection()
    for number in {n for n, _ in free}:
        shapes[inputs[number]] = {axis: dim for (n, axis), dim in free.items() if n == number}
    try:
        program = torch.export.export(
            stand_in or module, inputs, dynamic_shapes=shapes, strict=False
        )
    except Exception as error:
        raise _refusal(error, bool(axes)) from error
    program.graph.eliminate_dead_code()  # An unused call could still fix a size.
    program.graph_module.recompile()
    return program


def check_still_free(program: torch.export.ExportedProgram, axes: Axes) -> None:
    """Lowering an operator can fix a size, and the file would not say so."""
    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    for number, named in axes.items():
        for axis in named:
            if (size := str(inputs[number].shape[axis])).isdigit():
                raise ExtractionError(
                    f"torch's exporter can only write this model if axis {axis} of input {number} "
                    f"is {size}. Leave that axis out of dynamic_axes."
                )


@under(grad_mode(False), keep_rng)
def check_runs(module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    try:
        return module(*map_tensors(inputs, Tensor.clone))
    except Exception as error:
        raise_if_out_of_memory(error)
        raise ExtractionError(
            f"The module raised {type(error).__name__} on its example inputs: {error}\n"
            "Pass the tensors that enter it, not those of the whole model."
        ) from error


def place_of(node: Node) -> str:
    return f"{node.name!r}, a call of {node.kind} in {node.call or 'the model'!r}"


def _refusal(error: Exception, has_axes: bool) -> ExtractionError:
    lines = [line.strip(" -") for line in str(error).strip().splitlines()] or [repr(error)]
    if has_axes and "Constraints violated" in lines[0]:
        fixed = re.search(r"\[(\d+)\]\.size\(\)\[(\d+)\].* constant \((\d+)\)", lines[1])
        detail = "axis {1} of input {0} must be {2}".format(*fixed.groups()) if fixed else lines[1]
        return ExtractionError(
            "The model's code, or its graph, fixes a size that dynamic_axes frees: "
            f"{detail.partition('. ')[0]}. Leave that axis out."
        )
    frames = (frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__))
    nodes = [node for node in frames if isinstance(node, Node)]
    what = place_of(nodes[0]) if nodes else "this module"
    return ExtractionError(
        f"torch.export cannot capture {what}: {lines[0]}\nExport a region without that call."
    )


def _batch_axes(inputs: tuple[Any, ...], size: int) -> list[list[tuple[int, int]]]:
    """Guesses at which axis of which inputs is the batch, the likeliest first.

    A vector may be as long by chance, and a recurrent layer's state has it second.
    """
    shapes = {n: x.shape for n, x in enumerate(inputs) if isinstance(x, Tensor)}
    found = [(n, shape.index(size)) for n, shape in shapes.items() if size in shape[:2]]
    first = [(n, 0) for n, axis in found if not axis]
    return [[(n, 0) for n, _ in first if shapes[n][1:]], first, found]


def _grown(inputs: tuple[Any, ...], places: list[tuple[int, int]]) -> tuple[Any, ...]:
    """One longer along each of these axes of these inputs."""
    grown = list(inputs)
    for number, axis in places:
        grown[number] = torch.cat([grown[number], grown[number].narrow(axis, 0, 1)], axis)
    return tuple(grown)
