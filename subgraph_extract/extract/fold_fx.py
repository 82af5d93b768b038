"""Folds by rewriting an FX graph. Each call of a shared layer gets tensors of its own."""

import copy
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..frontends.fx_graph import is_exported
from ..ir import ops
from ..ir.find_quantizer import unrounded
from ..ir.interpreter import evaluate
from ..ir.layers import Match
from ..ir.node import Call, Depends, Node
from ..ir.program import Program
from ..support.models import is_a, owner_of
from .block import folded
from .build import build_block
from .fold_layer import (
    FoldedTensors,
    Unfoldable,
    as_block,
    folded_tensors,
    give,
    holds_plainly,
    remainder,
)


class Folder:
    def __init__(self, model: fx.GraphModule, program: Program) -> None:
        self.model, self.graph, self.tape = model, model.graph, program.tape
        self.origins: dict[int, fx.Node] = {}
        """The graph's node for each index on the tape."""
        self.renamed: Counter[str] = Counter()
        self.readers: dict[str, set[fx.Node]] = defaultdict(set)
        """The nodes that use the attribute at a path, or anything inside it."""
        for node in self.graph.nodes:
            parts = str(node.target).split(".") if node.op in ("call_module", "get_attr") else []
            for length in range(1, len(parts) + 1):
                self.readers[".".join(parts[:length])].add(node)
            if isinstance(span := self.tape.aliases.get(node.name), Call):
                self.origins.update(dict.fromkeys(range(span.start, span.stop), node))

    def fold(self, match: Match) -> FoldedTensors:
        layer, first, last = (
            self.origins[n.index] for n in (match.node, match.norm[0], match.norm[-1])
        )
        if layer is first:
            raise Unfoldable("it is inside the layer's own module; fold the exported model")
        if (quantizer := self._prepared_quantizer(layer)) is not None:
            return self._fold_prepared(match, layer, quantizer)
        tensors = folded_tensors(match)
        rest = remainder(match, self._call(match.norm[0])) if last.op == "call_module" else None
        if layer.op == "call_module":
            self._fold_into_module(layer, match, tensors)
        else:
            self._fold_into_function(layer, match, tensors)
        if rest is None or isinstance(rest, nn.Identity):
            self._bypass(first, last)
        else:
            last.target = self._store(f"{match.norm[0].call}_rest", rest)
        return tensors

    def finish(self) -> None:
        for node in self.graph.find_nodes(op="get_attr"):
            if not node.users:
                self.graph.erase_node(node)
        self.model.delete_all_unused_submodules()
        self.model.recompile()

    def _call(self, node: Node) -> Call:
        """The call of the graph's leaf module in which a node ran."""
        target = self.origins[node.index].target
        return next(call for call in self.tape.enclosing(node) if call.path == target)

    def _prepared_quantizer(self, layer: fx.Node) -> fx.Node | None:
        """The one on a layer's weight, which `convert_pt2e` has yet to find there."""
        weight = layer.args[1] if layer.op == "call_function" and layer.args[1:] else None
        if isinstance(weight, fx.Node) and weight.op == "call_module" and is_exported(self.model):
            module = self.model.get_submodule(str(weight.target))
            return weight if is_a(module, "FakeQuantizeBase") else None
        return None

    def _fold_prepared(self, match: Match, layer: fx.Node, quantizer: fx.Node) -> FoldedTensors:
        """In training, PT2E quantizes the folded weight already, and then undoes the gain."""
        block, weight = folded(build_block(match, "frozen")), evaluate(match.weight)
        given = [x for x in layer.all_input_nodes[2:] if x.op == "call_module"]
        if given or len(quantizer.users) > 1 or not block.weight.allclose(weight, 1e-4, 0):
            raise Unfoldable("its layer's quantizers would be lost; convert_pt2e folds it")
        assert block.bias is not None
        name, old = match.name.replace("@", "_"), quantizer.all_input_nodes + layer.all_input_nodes
        value = unrounded(match.weight).detach().clone()
        quantizer.args = (self._attribute(quantizer, f"{name}.weight", value, old),)
        bias = self._attribute(layer, f"{name}.bias", block.bias.data, old)
        layer.args = (*layer.args[:2], bias, *layer.args[3:])
        self._bypass(*(self.origins[node.index] for node in (match.chain[0], match.chain[-1])))
        self._drop_unused(old)
        return FoldedTensors(weight, block.bias.data)

    def _fold_into_module(self, node: fx.Node, match: Match, tensors: FoldedTensors) -> None:
        path = str(node.target)
        module = self.model.get_submodule(path)
        if holds_plainly(module, match):
            module = give(copy.deepcopy(module), tensors)
        else:
            module = as_block(module, match, self._call(match.node), tensors)
        self.readers[path].remove(node)
        node.target = self._store(path, module, replace=not self.readers[path])

    def _fold_into_function(self, node: fx.Node, match: Match, tensors: FoldedTensors) -> None:
        old, name = node.all_input_nodes, ops.raw_name(node.target)
        if name in ("addmm", "mm"):
            node.target, node.args = torch.ops.aten.linear.default, (node.args[-2],)
        elif name not in ops.LAYERS | {"convolution"} or node.op != "call_function":
            raise Unfoldable(f"the layer is inside a call of {name}; fold the exported model")
        args, kwargs = list(node.args), dict(node.kwargs)
        for position, (key, tensor) in enumerate(tensors._asdict().items(), 1):
            value = self._attribute(node, f"{match.name.replace('@', '_')}.{key}", tensor, old)
            if key in kwargs or position > len(args):
                kwargs[key] = value
            else:
                args[position : position + 1] = [value]
        node.args, node.kwargs = tuple(args), kwargs
        self._drop_unused(old)

    def _attribute(self, user: fx.Node, path: str, tensor: Tensor, old: list[fx.Node]) -> fx.Node:
        private = all(reader in old and len(reader.users) <= 1 for reader in self.readers[path])
        path = self._store(path, nn.Parameter(tensor), replace=private)
        with self.graph.inserting_before(user):
            node = self.graph.create_node("get_attr", path)
        self.readers[path].add(node)
        if fake_mode := getattr(user.meta.get("val"), "fake_mode", None):
            node.meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True)
        return node

    def _store(self, path: str, value: Any, replace: bool = False) -> str:
        """Put a module or a parameter at `path`, or at a free path like it."""
        owner, name = owner_of(self.model, path)
        stem = name
        while hasattr(owner, name) and not replace:
            self.renamed[path] += 1
            name = f"{stem}_folded" + (f"_{self.renamed[path]}" if self.renamed[path] > 1 else "")
        if hasattr(owner, name):
            delattr(owner, name)
        setattr(owner, name, value)
        return ".".join([*path.split(".")[:-1], name])

    def _bypass(self, first: fx.Node, last: fx.Node) -> None:
        source = next(node for node in first.all_input_nodes if self._is_activation(node))
        several = isinstance(last.meta.get("val"), tuple | list)
        results = list(last.users) if several else [last]
        for result in results:
            result.replace_all_uses_with(source)
        self._drop_unused(results)

    def _is_activation(self, node: fx.Node) -> bool:
        span = self.tape.aliases.get(node.name)
        return isinstance(span, Call) and any(n.depends is Depends.DATA for n in span.outputs or ())

    def _drop_unused(self, nodes: list[fx.Node]) -> None:
        """FX's own pass would also drop in-place calls, whose results nothing uses."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if not node.users and not node._erased and node.op != "placeholder":
                pending += node.all_input_nodes
                self.graph.erase_node(node)
