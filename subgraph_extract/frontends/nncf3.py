"""The front end for NNCF 3: walks an NNCFGraph, and runs the model's hooks between its nodes.

All that this library assumes about NNCF 3's graphs and hook storage is in this file.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ExtractionError
from ..ir import ops
from ..ir.node import Call, Depends, Tape
from ..support.inputs import Spec
from ..support.models import NNCF_HOOKS, device_of, is_a, is_builtin, plain_path, wrappers_in
from ..support.trees import leaves
from . import sandbox
from .recorder import Recorder

_HOOK_NODE = re.compile(rf"(^|/)(pre|post)_hook__|^{NNCF_HOOKS}\.")
_INPUT, _OUTPUT, _CONSTANT = (f"nncf_model_{role}" for role in ("input", "output", "const"))
_NO_EDGE = "it uses a tensor that the NNCF graph does not track; pass example_inputs instead"


def walk(model: nn.Module, graph: Any, between: tuple[Sequence[str], ...] | None = None) -> Tape:
    """Lower the graph, or only what lies `between` some input and output nodes."""
    if not is_a(graph, "NNCFGraph") or NNCF_HOOKS not in model._modules:
        raise ExtractionError(
            "nncf_graph needs a model that NNCF has wrapped, and the graph that "
            "build_nncf_graph(model, example_input) makes of it. Or pass example_inputs alone."
        )
    nodes = (between and _span(graph, *between)) or graph.get_all_nodes()

    def body(box: sandbox.Sandbox) -> Any:
        walker = _Walker(model, graph, box)
        walker.run([node for node in nodes if not _HOOK_NODE.search(node.node_name)])
        return walker.outputs

    tape = sandbox.run(Recorder(symbolic=False), body)
    tape.baked_from = 0
    if not between:
        tape.example = tuple(Spec(x.shape, x.dtype) for x in tape.inputs), {}  # type: ignore[arg-type]
    return tape


def _span(graph: Any, inputs: Sequence[str], outputs: Sequence[str]) -> list[Any] | None:
    """What follows the inputs up to the last output, with the constants that it needs."""
    try:
        starts = [graph.get_node_by_name(name) for name in inputs]
        ends = [graph.get_node_by_name(name) for name in outputs]
    except Exception:  # Not a node's name. The whole graph knows paths and near names too.
        return None
    if any(_HOOK_NODE.search(name) for name in (*inputs, *outputs)):
        return None
    last = max(node.node_id for node in ends)
    found = {node.node_id: node for node in (*starts, *ends)}
    pending = list(starts)
    while pending:
        for node in graph.get_next_nodes(pending.pop()):
            if node.node_id <= last and node.node_id not in found:
                pending.append(found.setdefault(node.node_id, node))
    for node in list(found.values()):
        for edge in graph.get_input_edges(node):
            entering = node in starts and edge.input_port_id == 0 and len(_metas(node)) > 0
            if edge.from_node.node_id not in found and not entering:
                found.update(_constant_ancestors(graph, edge.from_node))
    return [found[key] for key in sorted(found)]


def _constant_ancestors(graph: Any, node: Any) -> dict[int, Any]:
    found, pending = {node.node_id: node}, [node]
    while pending:
        node = pending.pop()
        if node.node_type == _INPUT:
            return {}
        for source in graph.get_previous_nodes(node):
            if source.node_id not in found:
                pending.append(found.setdefault(source.node_id, source))
    return found


def _metas(node: Any) -> list[Any]:
    call = node.layer_attributes
    found = leaves((getattr(call, "op_args", ()), getattr(call, "op_kwargs", {})))
    return [x for x in found if is_a(x, "TensorMeta")]


def _stale(name: str, cause: str) -> ExtractionError:
    return ExtractionError(
        f"The NNCF graph is stale at {name!r}: {cause}. Build it again with build_nncf_graph."
    )


class _Walker:
    def __init__(self, model: nn.Module, graph: Any, box: sandbox.Sandbox) -> None:
        self.model, self.graph, self.box = model, graph, box
        self.recorder, self.builder = box.recorder, box.recorder.builder
        self.hooks: Any = model._modules[NNCF_HOOKS]
        self.wrappers = wrappers_in(model)
        self.values: dict[int, Any] = {}
        self.hooked: dict[tuple[int, int], Any] = {}
        self.outputs: list[Any] = []
        self.wrote = False
        self.kinds_in_call: set[str] = set()
        with self.recorder.paused():
            self.device = device_of(model)

    def run(self, nodes: list[Any]) -> None:
        edges = {node.node_id: self._edges(node) for node in nodes}
        last_use = {source.node_id: key for key in edges for source, *_ in edges[key].values()}
        for node in nodes:
            if node.node_type == _OUTPUT:
                self.outputs += [
                    self._argument(node, 0, None, e) for e in edges[node.node_id].values()
                ]
            elif node.node_type not in (_INPUT, _CONSTANT):
                self._call(node, edges[node.node_id])
            for source, port, _ in edges[node.node_id].values():
                if last_use[source.node_id] == node.node_id:
                    self.values.pop(source.node_id, None)
                    self.hooked.pop((source.node_id, port), None)
            if node.node_type not in (_OUTPUT, _CONSTANT):
                self._hand_over(node)

    def _hand_over(self, node: Any) -> None:
        """Run a node's post-hooks, and note its writes, while its module call is still open."""
        for edge in self.graph.get_output_edges(node):
            users = _metas(edge.to_node)
            meta = next((x for x in users if tuple(x.shape) == tuple(edge.tensor_shape)), None)
            self._produced(node, edge.output_port_id, meta or _meta_of(edge))
        if self.wrote:
            self.recorder.activations([self.values, self.hooked])

    def _produced(self, node: Any, port: int, meta: Any) -> tuple[Tensor, Tensor]:
        """A node's result, before and after its post-hooks."""
        made = self.values.setdefault(node.node_id, {})
        if isinstance(made, dict) and port not in made:  # An input, a constant, or out of the span.
            made[port] = self._load(node, meta)
        raw = made if isinstance(made, Tensor) else made[port]
        if (node.node_id, port) not in self.hooked:
            self.hooked[node.node_id, port] = self._hook("post", node, port, raw)
        return raw, self.hooked[node.node_id, port]

    def _edges(self, node: Any) -> dict[int, tuple[Any, int, Any]]:
        """By port: the producer, its port, and the edge. Hooks in between are passed over."""
        found = {}
        for edge in self.graph.get_input_edges(node):
            pending = [edge]
            while pending and _HOOK_NODE.search(pending[-1].from_node.node_name):
                pending += reversed(self.graph.get_input_edges(pending.pop().from_node))
            if pending:
                found[edge.input_port_id] = pending[-1].from_node, pending[-1].output_port_id, edge
        return found

    def _call(self, node: Any, edges: dict[int, Any]) -> None:
        call, ports, tape = node.layer_attributes, itertools.count(), self.builder.tape

        def fill(value: Any) -> Any:
            is_list = isinstance(value, list | tuple) and value
            if is_list and all(is_a(x, "TensorMeta") for x in value):
                return type(value)(map(fill, value))
            port = next(ports)
            if is_a(value, "TensorMeta"):
                return self._argument(node, port, value, edges.get(port))
            return value

        self._follow_scope(node, [source for source, *_ in edges.values()])
        args = [fill(value) for value in call.op_args]
        kwargs = {key: fill(value) for key, value in call.op_kwargs.items()}
        inputs, start = self.recorder.activations((args, kwargs)), len(tape.nodes)
        try:
            result = self.values[node.node_id] = call.func(*args, **kwargs)
        except Exception as error:
            raise _stale(node.node_name, f"the call raised {error!r}") from error
        for made in tape.nodes[start:]:
            if made.kind == "batch_norm" and made.writes:
                raise _stale(node.node_name, "it was built in training mode; call .eval() first")
            if made.kind == "constant":  # A tensor inside an index, which has no port.
                made.depends, made.opaque = Depends.DATA, _NO_EDGE
            elif made.inputs and made.inputs[-1].opaque:
                made.depends = Depends.DATA
        own = [n for n in tape.nodes[start:] if n.kind not in ("after", "constant")]
        if first := next((n for n in own if not ops.label_of(n).startswith(ops.HELPER)), None):
            first.name = node.node_name
        self.wrote = any(made.writes for made in tape.nodes[start:])
        outputs = self.recorder.activations(result)
        alias = Call(node.node_name, "", None, False, start, len(tape.nodes), inputs, outputs)
        tape.aliases[node.node_name] = alias

    def _argument(self, node: Any, port: int, meta: Any, edge: Any) -> Tensor:
        if edge is None:
            return self._made_up(meta, opaque=_NO_EDGE)
        source, source_port, link = edge
        raw, hooked = self._produced(source, source_port, meta or _meta_of(link))
        value = self._hook("pre", node, port, hooked)
        with self.recorder.paused():
            if (value is not raw) != (link.from_node.node_id != source.node_id):
                raise _stale(node.node_name, "a hook was added or removed since")
            if source.node_type == _CONSTANT and tuple(value.shape) != tuple(link.tensor_shape):
                raise _stale(source.node_name, "the tensor has another shape now")
        return value

    def _load(self, source: Any, meta: Any) -> Tensor:
        if source.node_type != _CONSTANT:
            return self._made_up(meta, source.node_name)
        path, _, attribute = source.node_name.rpartition(".")
        try:
            tensor = getattr(self.model.get_submodule(path), attribute)
        except AttributeError as error:
            raise _stale(source.node_name, "the model has no such tensor") from error
        with self.recorder.paused():
            return self.box.stand_in(tensor, plain_path(source.node_name, self.wrappers))

    def _made_up(self, meta: Any, name: str = "", opaque: str = "") -> Tensor:
        with self.recorder.paused():
            tensor = torch.zeros(meta.shape, dtype=meta.dtype, device=self.device)
            node = self.recorder.add_input(tensor, name)
        node.opaque = opaque
        if opaque:
            self.builder.tape.inputs.remove(node)
        return tensor

    def _hook(self, when: str, node: Any, port: int, value: Tensor) -> Tensor:
        key = f"{node.node_name.replace('.', ':')}__{port}"
        storage = getattr(self.hooks, f"{when}_hooks")
        is_buffer = node.node_type == _CONSTANT and not isinstance(value, nn.Parameter)
        if key in storage and not is_buffer:
            self.box.admit(storage[key], f"{NNCF_HOOKS}.{when}_hooks.{key}")
            for hook in storage[key].values():
                value = hook(value)
        return value

    def _follow_scope(self, node: Any, sources: list[Any]) -> None:
        """Enter the modules that a node's name gives. It leaves out those held in lists."""
        owners = [s.node_name.rpartition(".")[0] for s in sources if s.node_type == _CONSTANT]
        scopes: list[tuple[str, nn.Module]] = [("", self.model)]
        for part in node.node_name.split("/")[:-2]:
            path, child = f"{scopes[-1][0]}.{part}".lstrip("."), scopes[-1][1]._modules.get(part)
            listed = any(o.endswith(f".{part}") and not o.startswith(path) for o in owners)
            if child is None or listed:
                break
            scopes.append((path, child))
        scopes = list({plain_path(path, self.wrappers): module for path, module in scopes}.items())
        stack, paths = self.builder.stack, [path for path, _ in scopes]
        if is_builtin(type(scopes[-1][1])) and node.node_type in self.kinds_in_call:
            paths = paths[:-1] or paths  # A second call of the same module, straight after.
        while [call.path for call, _ in stack] != paths[: len(stack)]:
            self.builder.leave()
        for path, module in scopes[len(stack) :]:
            self.builder.enter(path, is_builtin(type(module)))
            self.kinds_in_call.clear()
        if scopes[-1][1].__class__.__module__.startswith("torch.nn.modules."):
            self.kinds_in_call.add(node.node_type)


def _meta_of(edge: Any) -> Spec:
    return Spec(
        tuple(edge.tensor_shape), torch.float32 if edge.dtype.value == "float" else torch.int64
    )
