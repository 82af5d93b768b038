"""The front end for FX graphs, symbolic or exported: walks their nodes."""

import inspect
import operator
import sys
from typing import Any

import torch
from torch import Tensor, fx

from ..errors import ExtractionError
from ..ir import ops
from ..ir.node import Call, Depends, Node, Tape
from ..support.inputs import Arguments, Spec, sample
from ..support.models import device_of, is_builtin, plain_path
from ..support.trees import leaves, map_leaves
from . import decomposed, fx_leaves, sandbox
from .eager import feed
from .recorder import Recorder

_CHECKS = ("_assert_", "sym_constrain_range", "_guards_fn")


def walk(
    model: fx.GraphModule,
    arguments: Arguments | None,
    recorder: Recorder,
    conditions: sandbox.Conditions | None = None,
) -> Tape:
    """With no inputs given or stored, activations are nodes, and only constants are computed."""

    def body(box: sandbox.Sandbox) -> Any:
        box.admit(model)
        walker = _Walker(model, box)
        walker.start(arguments)
        return walker.run()

    training, sized = model.training, arguments is not None or stored_inputs(model) is not None
    tape = sandbox.run(recorder, body, conditions)
    _name_ends(model, tape)
    if is_exported(model):
        if tape.baked_from == sys.maxsize:  # Every size that the graph reads was followed.
            tape.free_axes = _dynamic_axes(model, tape)
        tape.baked_from = 0
    if training or is_exported(model):
        _refuse_training_mode(tape)
    if not sized:
        for node in tape.nodes:
            if node.depends:  # What is there comes from the synthetic inputs of leaf modules.
                node.shape = node.dtype = node.device = node.value = None
        tape.rank_reads.clear()
    return tape


def _name_ends(model: fx.GraphModule, tape: Tape) -> None:
    holders = model.graph.find_nodes(op="placeholder")
    names = {tape.aliases.get(holder.name): str(holder.target) for holder in holders}
    if len({names.get(node) for node in tape.inputs} - {None}) == len(tape.inputs):
        tape.calls[""].input_names = [names[node] for node in tape.inputs]


def _dynamic_axes(model: fx.GraphModule, tape: Tape) -> list[list[int]]:
    """A size that the export fixed prints as a number, even where its type is symbolic."""
    holders = model.graph.find_nodes(op="placeholder")
    shapes = {tape.aliases.get(x.name): getattr(x.meta.get("val"), "shape", ()) for x in holders}
    return [
        [axis for axis, size in enumerate(shapes.get(node, ())) if not str(size).isdigit()]
        for node in tape.inputs
    ]


def is_exported(model: Any) -> bool:
    nodes = model.graph.nodes if isinstance(model, fx.GraphModule) else ()
    return any(type(node.target).__name__ == "OpOverload" for node in nodes)


def stored_inputs(model: fx.GraphModule) -> list[Any] | None:
    """The input shapes that an exported graph remembers."""
    nodes = model.graph.find_nodes(op="placeholder")
    if not all("val" in node.meta for node in nodes):
        return None
    values = [node.meta["val"] for node in nodes]
    return [
        Spec(tuple(map(_hint, x.shape)), x.dtype) if isinstance(x, Tensor) else _hint(x)
        for x in values
    ]


def _hint(size: Any) -> Any:
    return size.node.hint if isinstance(size, torch.SymInt) else size


class _Walker(fx.Interpreter):
    def __init__(self, model: fx.GraphModule, box: sandbox.Sandbox) -> None:
        super().__init__(model)
        self.extra_traceback = False
        self.model = model
        self.box, self.recorder, self.builder = box, box.recorder, box.recorder.builder
        self.groups = decomposed.find_groups(model.graph)
        self.given: dict[fx.Node, Any] = {}
        self.stacks, self.scopes = _module_stacks(model.graph), list[str]()

    def start(self, arguments: Arguments | None) -> None:
        holders = self.graph.find_nodes(op="placeholder")
        with self.recorder.paused():
            if arguments is not None:
                bound = inspect.signature(self.model.forward).bind(*arguments[0], **arguments[1])
                bound.apply_defaults()
                values = list(self.graph.process_inputs(*bound.arguments.values()))
                for holder, value in zip(holders, values, strict=True):
                    _check_fit(holder, value)
            elif (specs := stored_inputs(self.model)) is not None:
                values = sample(specs, device_of(self.model))
            else:
                values = [self.builder.append("input", depends=Depends.DATA) for _ in holders]
                self.builder.tape.inputs += values
        fed = feed(self.model, (tuple(values), {}), self.box)[0]
        self.given = dict(zip(holders, fed, strict=True))

    def run(self) -> Any:  # type: ignore[override]
        return super().run(enable_io_processing=False)

    def run_node(self, n: fx.Node) -> Any:
        if n.op == "placeholder":
            for node in self.recorder.activations(self.given[n]):
                self.builder.tape.aliases[n.name] = node
            return self.given.pop(n)
        if n.op == "get_attr":
            return super().run_node(n)
        if ops.raw_name(n.target).startswith(_CHECKS) or n.target in _CHECKS:
            return None
        if twin := self._live_twin(n):
            self.builder.tape.aliases[n.name] = self.builder.tape.aliases[twin.name]
            return self.env[twin]
        self._follow_scopes(n)
        group = self.groups.get(n)
        if group and n is not group[-1]:
            self.given.update({x: self.env[x] for x in n.all_input_nodes if x not in group})
            return None
        values = {x: self.env.get(x) for x in n.all_input_nodes if x not in (group or ())}
        if group:
            values, self.given = self.given | values, {}
        inputs = self.recorder.activations(list(values.values()))
        start = len(self.builder.tape.nodes)
        result = decomposed.record(group, values, self.recorder) if group else super().run_node(n)
        outputs, stop = self.recorder.activations(result), len(self.builder.tape.nodes)
        if any(node.writes for node in self.builder.tape.nodes[start:]):
            # What a write changed is a result of this module call, not of the next that reads it.
            dying = self.user_to_last_uses.get(n, [])
            self.recorder.activations([value for x, value in self.env.items() if x not in dying])
        alias = Call(n.name, "", None, False, start, stop, inputs, outputs)
        self.builder.tape.aliases.update({member.name: alias for member in group or [n]})
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if ops.raw_name(target) == "wrap_with_set_grad_enabled":
            with torch.set_grad_enabled(args[0]):
                return args[1](*args[2:])
        if not _has_nodes((args, kwargs)):
            return decomposed.call(target, args, kwargs, self.recorder)
        if target is operator.getitem and isinstance(args[0], tuple | list | dict):
            return target(*args)
        with self.recorder.paused():
            return self.builder.add_unrun(
                target, *map_leaves((args, kwargs), self.recorder.node_of)
            )

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not _has_nodes((args, kwargs)):
            return super().call_method(target, args, kwargs)
        if not hasattr(Tensor, target):
            raise ExtractionError(f"{target}() is not a tensor's method. Pass example_inputs.")
        return self.call_function(getattr(Tensor, target), args, kwargs)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not _has_nodes((args, kwargs)):
            return super().call_module(target, args, kwargs)
        return fx_leaves.call(self.fetch_attr(target), target, args, kwargs, self.recorder)

    def _live_twin(self, n: fx.Node) -> fx.Node | None:
        """PT2E dequantizes a tensor once for each user. To a region, it is still one tensor."""
        if ops.raw_name(n.target) != "dequantize_per_tensor" or _may_change(n):
            return None
        twins = (x for x in n.all_input_nodes[0].users if x.target is n.target and x.args == n.args)
        return next((x for x in twins if x in self.env and not _may_change(x)), None)

    def _follow_scopes(self, n: fx.Node) -> None:
        """Enter and leave the module calls that the graph flattened."""
        stack = self.stacks[n]
        scopes = {key: entry for key, entry in stack.items() if entry[0] not in ("", n.target)}
        while self.scopes != list(scopes)[: len(self.scopes)]:
            self.scopes.pop()
            self.builder.leave()
        for key, (path, kind) in list(scopes.items())[len(self.scopes) :]:
            self.scopes.append(key)
            self.builder.enter(plain_path(path, _wrappers_in(stack)), is_builtin(kind))


def _module_stacks(graph: fx.Graph) -> dict[fx.Node, dict[str, Any]]:
    """A node that has none, such as an inserted quantizer, is in what its neighbours share."""
    stacks: dict[fx.Node, dict[str, Any]] = {}
    previous: dict[str, Any] = {}
    waiting: list[fx.Node] = []
    for node in graph.nodes:
        stack = {} if node.op == "output" else _stack_of(node, previous)
        if stack is None or node.op in ("get_attr", "placeholder"):
            waiting.append(node)
            continue
        shared = {key: entry for key, entry in stack.items() if key in previous}
        stacks.update(dict.fromkeys(waiting, shared))
        stacks[node], previous, waiting = stack, stack, []
    return stacks


def _stack_of(node: fx.Node, previous: dict[str, Any]) -> dict[str, Any] | None:
    """For training, PT2E pastes a pattern over each convolution and batch norm, without paths."""
    stack, first = node.meta.get("nn_module_stack"), next(iter(node.all_input_nodes), node)
    if node.target in _CHECKS or str(first.target).endswith(".num_batches_tracked"):
        return None
    if not stack or not all("WrapperModule" in str(kind) for _, kind in stack.values()):
        return stack
    held = (str(x.target) for x in node.all_input_nodes if x.op == "get_attr")
    if "batch_norm" not in str(node.target) or not (path := next(held, "").rpartition(".")[0]):
        return None
    outer = {key: x for key, x in previous.items() if path.startswith(f"{x[0]}.") or not x[0]}
    return outer | {node.name: (path, "torch.nn.modules.batchnorm.BatchNorm")}


def _wrappers_in(stack: dict[str, Any]) -> set[str]:
    return {path for path, kind in stack.values() if "DataParallel" in str(kind)}


def _may_change(node: fx.Node) -> bool:
    names = [ops.raw_name(user.target) for user in node.users if user.args[:1] == (node,)]
    return any(name.endswith("_") or ops.may_alias(name) for name in names)


def _has_nodes(values: Any) -> bool:
    return any(isinstance(value, Node) for value in leaves(values))


def _check_fit(holder: fx.Node, value: Any) -> None:
    """An exported graph has its sizes written into it. Only the batch may differ."""
    stored = holder.meta.get("val")
    if isinstance(stored, Tensor) and isinstance(value, Tensor):
        pairs = zip(stored.shape[1:], value.shape[1:], strict=False)
        if stored.dim() != value.dim() or any(type(a) is int and a != b for a, b in pairs):
            raise ExtractionError(
                f"The graph was exported for {holder.name} of shape {tuple(stored.shape)}, not "
                f"{tuple(value.shape)}. Pass inputs of that shape, or export it again."
            )


def _refuse_training_mode(tape: Tape) -> None:
    for node in tape.nodes:
        learns = "batch_norm" in node.kind and (node.writes or node.kind.endswith("functional"))
        if learns or (node.kind in ops.DROPOUTS and ops.is_random(node)):
            raise ExtractionError(
                f"The graph was captured in training mode: {node.name!r} has training=True written "
                "into it. Call .eval() before you trace or export, or use torchao's "
                "move_exported_model_to_eval."
            )
