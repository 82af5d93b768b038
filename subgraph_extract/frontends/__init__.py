"""Lowers any source to a tape. Nothing after this package knows where a tape came from."""

import contextlib
import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..errors import ExtractionError, first_line
from ..ir.graph_model import GraphModel
from ..ir.node import Node, Tape
from ..support.inputs import Arguments, Inputs, as_arguments, portable_specs
from ..support.memory import ignoring, raise_if_out_of_memory
from ..support.models import device_of, is_a, unwrap
from ..support.state import Undo, undoing
from ..support.trees import map_tensors, named_tensors
from . import audit, eager, fx_graph, nncf2, nncf3, untraced
from .isolation import Isolation
from .padding import find_same_padding
from .recorder import Recorder
from .sandbox import Conditions


def lower(
    model: nn.Module, example_inputs: Any = None, nncf_graph: Any = None, audited: bool = False
) -> Tape:
    """With `audited`, the tape is checked against a second run, as regions and replays need."""
    if nncf_graph is not None:
        return nncf3.walk(unwrap(model), nncf_graph)
    legacy = is_a(unwrap(model), "NNCFNetwork")
    arguments = None if example_inputs is None else as_arguments(example_inputs)
    if isinstance(graph := unwrap(model), GraphModel):
        with _blaming_the_model():
            return graph.recorded(arguments)
    if legacy and arguments is None:
        arguments = nncf2.stored_inputs(unwrap(model))
    is_own_source = arguments is None or fx_graph.is_exported(unwrap(model))
    audited = audited and not is_own_source
    try:
        tape = _record(model, arguments, symbolic=True, audited=audited)
    except ExtractionError as error:  # Some code takes only real numbers for sizes.
        raise_if_out_of_memory(error)
        tape = _record(model, arguments, symbolic=False, audited=audited)
    else:
        if tape.disputed:  # The code may have told a symbol from a number.
            with ignoring(ExtractionError):
                plain = _record(model, arguments, symbolic=False, audited=audited)
                tape = plain if len(plain.disputed) < len(tape.disputed) else tape
    tape.example, tape.audited = portable_specs(arguments), audited or is_own_source
    find_same_padding(model, tape)
    if legacy:
        nncf2.add_names(unwrap(model), tape)
    return tape


def observe(
    model: nn.Module, inputs: Any, names: Collection[str]
) -> tuple[dict[str, Tensor], Tape]:
    """Run the source itself, and copy out the values of the named nodes as they are made."""
    observer = _Observer(names)
    if isinstance(graph := unwrap(model), GraphModel):
        with _blaming_the_model():
            return observer.seen, graph.recorded(as_arguments(inputs), observer.on_value)
    return observer.seen, _run(model, as_arguments(inputs), observer)


def call(model: nn.Module, inputs: Inputs, tape: Tape) -> list[Tensor]:
    """The tensors that the model itself gives."""
    return list(named_tensors(result_of(model, inputs, tape)).values())


def result_of(model: nn.Module, inputs: Inputs, tape: Tape) -> Any:
    """From a call in eval mode, without gradients, which leaves the model as it was.

    `tape` is of it or of its like, and says whether its writes need a recorder to undo them. An
    exported graph needs one too, to get past its checks of the batch size.
    """
    arguments, inner = as_arguments(inputs), unwrap(model)
    if isinstance(inner, GraphModel):  # It keeps no state, and writes only to copies.
        with torch.no_grad(), _blaming_the_model():
            args, kwargs = map_tensors(arguments, lambda x: x.to(device_of(inner)))
            return inner.forward(*args, **kwargs)
    writes = any(tape.nodes[base].kind == "constant" for n in tape.nodes for base in n.writes)
    if writes or fx_graph.is_exported(inner):
        _run(model, arguments, results := _Results(), Conditions(grad_enabled=False))
        is_graph = isinstance(inner, fx.GraphModule)
        return inner.graph.process_outputs(results.result) if is_graph else results.result  # type: ignore[union-attr,operator]

    def work(undo: Undo) -> Any:
        isolation, device = Isolation(undo, grad_enabled=False), device_of(model)
        isolation.admit(model)
        isolation.snapshot.take(arguments)
        args, kwargs = map_tensors(arguments, lambda x: x.detach().to(device, copy=True))
        with _blaming_the_model():
            return model(*args, **kwargs)

    return undoing(work)


class _Results(Recorder):
    def __init__(self) -> None:
        super().__init__(symbolic=False, keeps_dequantized=False)
        self.result: Any = None

    def boundary(self, values: Any, call: str | None = None, side: str = "") -> dict[str, Node]:
        if (call, side) == ("", "outputs"):
            with self.paused():
                self.result = map_tensors(values, lambda y: y.detach().as_subclass(Tensor).clone())
        return super().boundary(values, call, side)


class _Observer(Recorder):
    def __init__(self, wanted: Collection[str]) -> None:
        super().__init__(symbolic=False, keeps_dequantized=False)
        self.wanted = wanted
        self.seen: dict[str, Tensor] = {}

    def on_value(self, node: Node, tensor: Tensor) -> None:
        if node.name in self.wanted and node.name not in self.seen:
            self.seen[node.name] = tensor.detach().as_subclass(Tensor).clone()


def _record(model: nn.Module, arguments: Arguments | None, symbolic: bool, audited: bool) -> Tape:
    new_recorder = functools.partial(Recorder, symbolic, keeps_dequantized=not audited)
    tape = _run(model, arguments, recorder := new_recorder())
    if arguments is None:
        return tape
    drew = recorder.drew
    if drew:
        tape = _run(model, arguments, recorder := new_recorder(), Conditions(locate_draws=True))
    if drew or tape.untraced_values or recorder.unowned_constants:
        second, others = None, map_tensors(arguments, untraced.perturb)
        with ignoring(ExtractionError):
            second = _run(model, others, new_recorder(), Conditions(other_draws=True))
        untraced.mark_untraced(tape, recorder.unowned_constants, second)
    if audited:
        # A model may need gradients. Then it has to agree with itself when it has them.
        run = functools.partial(_audit, model, arguments, tape)
        if run(Conditions(grad_enabled=False)) and (failure := run(Conditions())):
            reason = f"a second run of the model on the same inputs failed ({failure})"
            tape.disputed |= {node.index: reason for node in tape.nodes if node.depends}
        if recorder.read_gradient_facts:
            run(Conditions(requires_grad=True))  # It need not run so, but must agree if it does.
    return tape


def _audit(model: nn.Module, arguments: Arguments, tape: Tape, conditions: Conditions) -> str:
    """Marks what a second run disputes. Returns why that run failed, if it did."""
    check = audit.Audit(tape)
    try:
        _run(model, arguments, check, conditions)
    except ExtractionError as error:
        raise_if_out_of_memory(error)
        return first_line(error)
    finally:
        tape.disputed |= check.disputed
    return ""


@contextlib.contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except ExtractionError:
        raise
    except Exception as error:
        raise ExtractionError(
            f"The model raised {type(error).__name__} on its inputs: {error}\n"
            "Check that the example inputs have the number, shapes and dtypes that it takes."
        ) from error


def _run(
    model: nn.Module,
    arguments: Arguments | None,
    recorder: Recorder,
    conditions: Conditions | None = None,
) -> Tape:
    with _blaming_the_model():
        if isinstance(inner := unwrap(model), fx.GraphModule):
            return fx_graph.walk(inner, arguments, recorder, conditions)
        if arguments is not None:
            return eager.record(model, arguments, recorder, conditions)
    if is_a(model, "ScriptModule"):
        raise ExtractionError("The model is TorchScript. Pass the module that it was made from.")
    raise ExtractionError(
        f"A {type(model).__name__} has no graph to read, so it has to be run: pass example_inputs, "
        "or nncf_graph for a model that NNCF has wrapped."
    )
