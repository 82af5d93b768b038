"""`trace`, and the calls that cut modules out of what it returns."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..errors import ExtractionError, check_choice, check_names
from ..frontends import lower
from ..ir.interpreter import evaluate
from ..ir.layers import Layer, Match
from ..ir.node import Depends, Tape
from ..ir.program import Program
from ..ir.quantizers import Quantizer
from ..ir.selection import select
from ..released import stamped, upgraded
from ..report import Report
from ..support.data import inputs_for
from ..support.inputs import Arguments, Inputs, Model
from ..support.memory import ignoring, on_out_of_memory
from ..support.models import as_module, is_a
from ..support.state import as_if_exporting, pause_gc, under
from ..support.tolerances import is_close
from ..support.trees import tensors_in
from .block import Block
from .build import BATCHNORM_MODES, build_block, build_region
from .region import Region
from .size_tests import idle_size_tests

if TYPE_CHECKING:
    import networkx


_last_shapes: weakref.WeakKeyDictionary[nn.Module, Arguments] = weakref.WeakKeyDictionary()


class Graph:
    """A snapshot of what a model computes. Make one with `trace`, and pass it as the model."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.skipped = program.skipped
        """The reason for each call that has weights but is not a layer."""

    @property
    def layers(self) -> list[Layer]:
        """In execution order."""
        return [match.layer for match in self._program.matches.values()]

    @property
    def quantizers(self) -> dict[str, Quantizer]:
        """Of weights, biases and activations, by name, in execution order."""
        return {name: match.quantizer for name, match in self._program.quantizers.items()}

    def to_networkx(self) -> networkx.DiGraph[str]:
        """The nodes by name, with `kind`, `module`, `shape` and `constant`, and their edges."""
        import networkx

        graph: networkx.DiGraph[str] = networkx.DiGraph()
        for node in self._program.tape.nodes:
            if node.op is not None or node.depends or self._program.tape.users[node.index]:
                constant = node.depends is not Depends.DATA
                facts = {"kind": node.kind, "module": node.call, "shape": node.shape}
                graph.add_node(node.name, constant=constant, **facts)
                graph.add_edges_from((source.name, node.name) for source in node.inputs)
        return graph

    def to_dict(self) -> dict[str, Any]:
        return layer_report(self._program).to_dict()

    def __repr__(self) -> str:
        return repr(layer_report(self._program))

    def _repr_html_(self) -> str:
        return layer_report(self._program)._repr_html_()

    def __getstate__(self) -> dict[str, Any]:
        return stamped({"tape": self._program.tape})

    def __setstate__(self, state: dict[str, Any]) -> None:
        Graph.__init__(self, Program.of(upgraded(self, state)["tape"], None))


@on_out_of_memory("the example's batch size")
def trace(model: Model, example_inputs: Inputs = None, *, nncf_graph: Any = None) -> Graph:
    """Read a model once, as it computes in eval mode. Later changes to it do not show."""
    if isinstance(model, Graph):
        return model
    program = program_of(model, example_inputs, nncf_graph, audited=True)
    _own_values(program.tape)
    return Graph(program)


@on_out_of_memory("the example's batch size")
@under(pause_gc)
def extract_layers(
    model: Model, example_inputs: Inputs = None, *, batchnorm: str = "frozen"
) -> dict[str, Block]:
    """A standalone block for each layer, by name, in execution order."""
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    program = program_of(model, example_inputs)
    consume = not isinstance(model, Graph | Program)
    return {name: build_block(match, batchnorm, consume) for name, match in program.matches.items()}


@on_out_of_memory("the example's batch size")
def extract_model(
    model: Model,
    input_nodes: list[str],
    output_nodes: list[str],
    *,
    example_inputs: Inputs = None,
    batchnorm: str = "frozen",
) -> nn.Module:
    """The module from the tensors entering `input_nodes` to those leaving `output_nodes`.

    It is a `Block` when that is one layer. Several outputs come out as a tuple.
    """
    check_choice("batchnorm", batchnorm, BATCHNORM_MODES)
    names = check_names("input_nodes", input_nodes), check_names("output_nodes", output_nodes)
    program = program_of(model, example_inputs, audited=True)
    selection = select(program, *names)
    if match := selection.single_layer():
        return build_block(match, batchnorm)
    return build_region(selection.cuts(), program.matches.values(), batchnorm)


@under(pause_gc)
def program_of(
    model: Model, example_inputs: Inputs = None, nncf_graph: Any = None, audited: bool = False
) -> Program:
    """A graph's program, or a new one that still shares its constants' memory with the model."""
    if isinstance(model, Graph | Program):
        return model._program if isinstance(model, Graph) else model
    if is_a(model, "GraphModelWrapper") and example_inputs is None and nncf_graph is None:
        nncf_graph = model.get_graph()
    module = as_module(model)
    tape = lower(module, example_inputs, nncf_graph, audited)
    if tape.example is not None:
        _last_shapes[module] = tape.example
    return Program.of(tape, module)


def shapes_last_seen(module: nn.Module) -> Arguments | None:
    """Of the inputs that it was last read with, for calls that are given none."""
    return _last_shapes.get(module)


def program_without_branches(model: Model, example_inputs: Inputs) -> Program:
    """Audited, and without the guards that make no difference to what it gives.

    Code that skips work by looking at values, as for a mask, may not on export.
    """

    def record(inputs: Inputs) -> Program:
        source = source_of(model)
        return Program.of(lower(source, inputs, None, True), source)

    def branches(program: Program) -> bool:
        return any(guard.depends is Depends.DATA for guard in program.tape.guards)

    def outputs(program: Program) -> list[Tensor]:
        inputs = inputs_for(source_of(model), example_inputs)
        return tensors_in(Region(*select(program, [""], [""]).cuts())(*inputs))

    program = program_of(model, example_inputs, audited=True)
    if program.is_without_branches:
        return program
    recorder: Callable[[Inputs], Program] = record
    if branches(program):
        with ignoring(ExtractionError, ValueError):
            record_plainly = under(as_if_exporting)(record)
            plain = record_plainly(example_inputs)
            if not branches(plain):
                pairs = zip(outputs(plain), outputs(program), strict=True)
                if all(is_close(y, truth, rounds=bool(program.quantizers)) for y, truth in pairs):
                    program, recorder = plain, record_plainly
    idle = idle_size_tests(program, example_inputs, recorder)
    if idle:
        guards = [guard for guard in program.tape.guards if guard not in idle]
        program = Program.of(dataclasses.replace(program.tape, guards=guards), program.source)
    return dataclasses.replace(program, is_without_branches=True)


def source_of(model: Model) -> nn.Module:
    """The module to run for a model, or for the graph that was traced from it."""
    if not isinstance(model, Graph | Program):
        return as_module(model)
    source = program_of(model).source
    if source is None:
        raise ExtractionError("A copied or unpickled Graph has no model to run. Pass the model.")
    return source


def layer_report(program: Program) -> Report:
    return Report(map(_row, program.matches.values()), program.skipped)


def _own_values(tape: Tape) -> None:
    for node in tape.nodes:
        if isinstance(node.value, Tensor) and tape.nodes[node.base].kind == "constant":
            used = tape.users[node.index] and node.op is None
            node.value = node.value.clone() if used else None


def _row(match: Match) -> dict[str, Any]:
    layer = match.layer
    weight, bias = evaluate([match.weight, match.node.kwargs["bias"]])
    return {
        "name": layer.name,
        "kind": layer.kind,
        "input": layer.input_shape,
        "output": layer.output_shape,
        "parameters": weight.numel() + (0 if bias is None else bias.numel()),
        "flops": layer.flops,
        "sparsity": 1 - int(weight.count_nonzero()) / max(weight.numel(), 1),
        "bits": layer.grid and layer.grid.bits,
        "batchnorm": layer.has_batchnorm,
        "note": layer.note,
    }
