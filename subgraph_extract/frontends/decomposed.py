"""Puts back together the calls that `run_decompositions()` broke apart."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from ..ir import ops
from ..ir.node import Depends
from ..support.trees import map_leaves
from .recorder import Recorder
from .symbols import plain

_PRODUCTS = ("addmm", "mm", "bmm")


def call(target: Any, args: Any, kwargs: Any, recorder: Recorder) -> Any:
    """Call a graph's function. The batch norm with three results counts as the plain one."""
    if ops.raw_name(target) != "_native_batch_norm_legit_no_training":
        return target(*args, **kwargs)
    x, weight, bias, mean, variance, _, eps = args
    with recorder.paused():
        results = target(*args)
        normalized = x, mean, variance, weight, bias
        recorder.record(F.batch_norm, normalized, {"eps": eps}, lambda: results[0])
    return results


def find_groups(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """The runs of nodes that were one call of `linear` or `pad`, by each of their members."""
    groups = {}
    calls = (node for node in graph.nodes if node.op == "call_function")
    for origin, run in itertools.groupby(calls, lambda node: node.meta.get("torch_fn")):
        nodes = list(run)
        kind, names = origin and origin[1].rpartition(".")[2], {_name(node) for node in nodes}
        closed = all(user in nodes for node in nodes[:-1] for user in node.users)
        linear = kind == "linear" and sum(_name(node) in _PRODUCTS for node in nodes) == 1
        if closed and (linear or (kind == "pad" and len(nodes) > 1 and "pad" not in names)):
            groups.update(dict.fromkeys(nodes, nodes))
    return groups


def record(group: list[fx.Node], values: dict[fx.Node, Any], recorder: Recorder) -> Tensor:
    """Run a group's own nodes, and record them as the one call that they were."""
    is_linear = any(_name(node) in _PRODUCTS for node in group)
    with recorder.paused():
        whole = _linear(group, values) if is_linear else _pad(group, values, recorder)
        if whole:
            result = _run(group, map_leaves(values, plain))
            return recorder.record(*whole, {}, lambda: result)
    return _run(group, values)


def _name(node: fx.Node) -> str:
    return ops.raw_name(node.target)


def _run(group: list[fx.Node], values: dict[fx.Node, Any]) -> Tensor:
    values = dict(values)
    for node in group:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values[group[-1]]


def _linear(group: list[fx.Node], values: dict[fx.Node, Any]) -> tuple[Any, Any] | None:
    def origin(node: Any) -> Any:
        while node in group:
            node = node.args[0]
        return values[node]

    if any(_name(node) in ops.QUANTIZERS or "quantize" in _name(node) for node in group):
        return None
    product = next(node for node in group if _name(node) in _PRODUCTS)
    biases = [*product.args[:-2], *(node.args[1] for node in group if _name(node) == "add")]
    x, weight = map(origin, product.args[-2:])
    return F.linear, (x, weight, *map(origin, biases[:1]))


def _pad(group: list[fx.Node], values: Any, recorder: Recorder) -> tuple[Any, Any] | None:
    """Find the mode and amounts by padding a tensor whose elements are all different."""
    tensors = [node for node, value in values.items() if isinstance(value, Tensor)]
    if len(tensors) != 1 or recorder.node_of(values[tensors[0]]).depends is not Depends.DATA:
        return None
    x = values[tensors[0]]
    probe = torch.randperm(x.numel(), device=x.device).view(x.shape).to(x.dtype)
    padded = _run(group, {**map_leaves(values, plain), tensors[0]: probe})
    totals = [padded.size(axis) - x.size(axis) for axis in range(x.dim() - 1, 0, -1)]
    totals = totals[:-1] if len(totals) > 1 and not totals[-1] else totals
    for mode in ("reflect", "replicate", "circular"):
        splits = [sorted(range(n + 1), key=lambda left: abs(2 * left - n)) for n in totals]
        for lefts in itertools.product(*splits):
            amounts = [
                n for left, total in zip(lefts, totals, strict=True) for n in (left, total - left)
            ]
            try:
                if torch.equal(F.pad(probe, amounts, mode), padded):
                    return F.pad, (x, amounts, mode)
            except (RuntimeError, NotImplementedError):  # More than this mode can pad.
                continue
    return None
