"""Finds the tests of a size in a model's code that make no difference, by trying both branches."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..frontends import result_of
from ..ir.node import Depends, Node
from ..ir.program import Program
from ..ir.selection import select
from ..support.data import inputs_for
from ..support.inputs import Inputs
from ..support.memory import raise_if_out_of_memory
from ..support.state import measuring
from ..support.tolerances import is_close
from ..support.trees import keyed_leaves, map_tensors, tensors_in
from .region import Region

_AFFORDABLE = 160
"""A size up to this, or up to four times the example's, is tried."""


@measuring
def idle_size_tests(
    program: Program, example: Inputs, record: Callable[[Any], Program]
) -> set[Node]:
    """The guards that only ever failed where the program still gave what the model gives."""
    guards = [guard for guard in program.tape.guards if _compares_sizes(guard)]
    probes = sorted({probe for guard in guards for probe in _probes(guard, program)})
    if not probes or (source := program.source) is None:
        return set()
    unguarded, idle, needed = _region(program, guards), set[Node](), set[Node]()
    for axis, old, new in probes:
        resize = functools.partial(_resized, axis=axis, old=old, new=new)
        probe = map_tensors(example, resize)
        results = _attempt(unguarded, *map(Tensor.clone, inputs_for(source, probe))) or ()
        outputs, answers = results[: -len(guards)], results[-len(guards) :]
        if failed := {x for x, answer in zip(guards, answers, strict=False) if answer != x.args[1]}:
            other = _attempt(record, probe)
            truth = other and _attempt(_region(other, []), *inputs_for(source, probe))
            # Beyond a size of 1, the other branch could branch again.
            is_known = truth is not None and (new == 1 or _tests(other) <= _tests(program))
            is_idle = is_known and _is_same(outputs, truth)
            is_idle = is_idle and _fixed_values(program, probe) == _fixed_values(program, example)
            (idle if is_idle else needed).update(failed)
    return idle - needed


def _compares_sizes(guard: Node) -> bool:
    test = guard.args[0]
    is_comparison = test.kind == "arithmetic" and isinstance(guard.args[1], bool)
    return is_comparison and guard.depends is Depends.SIZES and not guard.opaque


def _probes(guard: Node, program: Program) -> Iterator[tuple[int, int, int]]:
    """An axis of the inputs, its size in the example, and one at which the guard would fail."""
    test, expected, _ = guard.args
    sizes = [x for x in test.args if isinstance(x, Node)]
    limits = [x for x in test.args if isinstance(x, int)]
    values, has_ones = (
        [x.value for x in sizes],
        any(1 in (x.shape or ()) for x in program.tape.inputs),
    )
    if values == [1, 1] or (len(values) == 2 and 1 in values and not has_ones):
        sizes, limits = [max(sizes, key=lambda x: x.value)], [1]  # A 1 that is broadcast to it.
    if len(sizes) != 1 or len(limits) != 1:
        return
    old, limit = sizes[0].value, limits[0]
    axes = {n for x in program.tape.inputs for n, size in enumerate(x.shape or ()) if size == old}
    for new in (1, limit - 1, limit, limit + 1, 2 * limit + 1) if axes else ():
        fails = test.op(*(new if x is sizes[0] else limit for x in test.args)) != expected
        if fails and 0 < new <= max(_AFFORDABLE, 4 * old):
            yield from ((axis, old, new) for axis in axes)


def _resized(x: Tensor, axis: int, old: int, new: int) -> Tensor:
    """Floats get noise, so that no two rows are alike."""
    if x.shape[axis : axis + 1] != (old,):
        return x
    x = x.index_select(axis, torch.arange(new, device=x.device) % old)
    if not x.is_floating_point():
        return x
    return x + 0.1 * torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)


def _region(program: Program, unguarded: list[Node]) -> Region:
    """The whole model. In place of these guards, it gives their tests' answers as outputs."""
    cut = select(program, [""], [""]).cuts()[0]
    nodes = [node for node in cut.nodes if node not in unguarded]
    outputs = [*cut.outputs, *(guard.args[0] for guard in unguarded)]
    return Region(dataclasses.replace(cut, nodes=nodes, outputs=outputs, output_names=[]))


def _tests(program: Program) -> set[Any]:
    tests = ((guard.call, guard.args[0]) for guard in program.tape.guards)
    return {(call, x.op, *(n for n in x.args if isinstance(n, int))) for call, x in tests}


def _is_same(actual: Any, truth: Any) -> bool:
    ours, theirs = tensors_in(actual), tensors_in(truth)
    return [x.shape for x in ours] == [x.shape for x in theirs] and all(map(is_close, ours, theirs))


def _fixed_values(program: Program, inputs: Inputs) -> list[Any]:
    """The Python values in the model's result that a graph would not compute anew."""
    assert program.source is not None
    found = [x for _, x in keyed_leaves(result_of(program.source, inputs, program.tape))]
    numbers = enumerate(x for x in found if isinstance(x, int | float))
    texts = [x for x in found if isinstance(x, str)]
    return [x for position, x in numbers if position not in program.tape.numbers] + texts


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """`None` if the model does not take that size."""
    try:
        return function(*args)
    except Exception as error:
        raise_if_out_of_memory(error)
        return None
