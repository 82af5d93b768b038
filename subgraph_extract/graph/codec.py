"""A tape as JSON and named tensors. Reading it runs no code but torch's operators and ours."""

from __future__ import annotations

import functools
import importlib
import math
import operator
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ExtractionError
from ..support.inputs import Spec
from . import fake_quant, primitives
from .node import Call, Depends, Node, Tape

Json = Any

_NODE_FIELDS = ("name", "kind", "call", "base", "parameter", "names_device", "gradient")
_CALL_FIELDS = ("name", "path", "parent", "builtin", "start", "stop", "input_names", "output_names")
_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs lt le eq ne ge gt and_ or_ xor not_"
_OPERATORS += " invert lshift rshift matmul getitem setitem index truth"
_LIBRARIES = {
    "aten": "torch",
    "prims": "torch._prims",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchvision": "torchvision",
}
_UNSAFE = re.compile(r"file|save|load|print|register|hook|apply_|map2?_|state|reduce_ex|storage")
_SYMBOLS = (torch.dtype, torch.layout, torch.memory_format)
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "Size": torch.Size}


def encode(tape: Tape) -> tuple[Json, dict[str, Tensor]]:
    """The tensors go by their constants' names. A node's shape is found again by running it."""
    tensors = {x.name: x.value for x in tape.nodes if x.op is None and isinstance(x.value, Tensor)}
    nodes = [
        {
            **{key: getattr(node, key) for key in _NODE_FIELDS},
            "op": node.op and _name_of(node),
            "depends": int(node.depends),
            "parts": encode_value([node.args, node.kwargs, node.inputs, node.writes]),
            "value": None if node.op or node.name in tensors else encode_value(node.value),
        }
        for node in tape.nodes
    ]
    calls = [
        {key: getattr(call, key) for key in _CALL_FIELDS}
        | {"ends": encode_value([call.inputs, call.outputs, call.sized_inputs])}
        for call in tape.calls.values()
    ]
    return {
        "nodes": nodes,
        "calls": calls,
        "ends": encode_value([tape.inputs, tape.outputs, tape.guards]),
        "rank_reads": tape.rank_reads,
        "baked_from": None if tape.baked_from == sys.maxsize else tape.baked_from,
        "same_padded": sorted(tape.same_padded),
    }, tensors


def decode(spec: Json) -> Tape:
    """Its constants have no tensors yet."""
    tape = Tape(rank_reads=list(spec["rank_reads"]), same_padded=set(spec["same_padded"]))
    value_of = functools.partial(decode_value, nodes=tape.nodes)
    for index, entry in enumerate(spec["nodes"]):
        node = Node(index, **{key: entry[key] for key in _NODE_FIELDS})
        node.args, node.kwargs, node.inputs, node.writes = value_of(entry["parts"])
        node.op = entry["op"] and _named(entry["op"])
        node.depends, node.value = Depends(entry["depends"]), value_of(entry["value"])
        if node.op is getattr and str(node.args[1]).startswith("_"):
            raise ExtractionError(f"A graph may not read the attribute {node.args[1]!r}.")
        tape.nodes.append(node)
    for entry in spec["calls"]:
        call = tape.calls[entry["name"]] = Call(**{key: entry[key] for key in _CALL_FIELDS})
        call.inputs, call.outputs, call.sized_inputs = value_of(entry["ends"])
    tape.inputs, tape.outputs, tape.guards = value_of(spec["ends"])
    tape.baked_from = sys.maxsize if spec["baked_from"] is None else spec["baked_from"]
    tape.audited = True
    return tape


def encode_value(value: Any) -> Json:
    """Anything that is not plain becomes a list: a tag, and then its parts."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Node):
        return ["node", value.index]
    if isinstance(value, list | tuple):
        kind = (
            "Size"
            if isinstance(value, torch.Size)
            else "list"
            if isinstance(value, list)
            else "tuple"
        )
        return [kind, *map(encode_value, value)]
    if isinstance(value, dict):
        return ["dict", *map(encode_value, value.items())]
    if isinstance(value, slice):
        return ["slice", *map(encode_value, (value.start, value.stop, value.step))]
    if isinstance(value, Spec):
        return ["spec", encode_value(value.shape), encode_value(value.dtype)]
    if isinstance(value, _SYMBOLS):
        return ["torch", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device"]  # It follows the inputs.
    if value is Ellipsis:
        return ["..."]
    raise ExtractionError(
        f"The model passes torch a {type(value).__name__}, which cannot be stored."
    )


def decode_value(value: Json, nodes: list[Node] | None = None) -> Any:
    if not isinstance(value, list):
        return value
    tag, *given = value
    parts = [decode_value(part, nodes) for part in given]
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](parts)
    if tag == "torch" and isinstance(symbol := getattr(torch, parts[0]), _SYMBOLS):
        return symbol
    makers: Mapping[str, Callable[[], Any]] = {
        "node": lambda: (nodes or [])[parts[0]],
        "dict": lambda: dict(parts),
        "slice": lambda: slice(*parts),
        "spec": lambda: Spec(*parts),
        "device": lambda: torch.device("cpu"),
        "...": lambda: Ellipsis,
    }
    return makers[tag]()


def _name_of(node: Node) -> str:
    op: Any = node.op
    if type(op).__module__ == "torch._ops" and str(op).partition(".")[0] in _LIBRARIES:
        return f"ops.{op}"
    if (name := _names().get(id(op))) is None:
        raise ExtractionError(f"{node.name!r} calls {op!r}, which is not one of torch's operators.")
    return name


def _named(name: str) -> Callable[..., Any]:
    space, *path = name.split(".")
    if space == "ops" and path[0] in _LIBRARIES and len(path) <= 3 and not _UNSAFE.search(name):
        importlib.import_module(_LIBRARIES[path[0]])  # That defines its operators.
        return functools.reduce(getattr, path, torch.ops)  # type: ignore[return-value]
    if name not in _functions():
        raise ExtractionError(
            f"The graph calls {name!r}, which this release of torch does not have."
        )
    return _functions()[name]


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    """All that a stored graph may call, by name."""
    _C: Any = torch._C
    overridable = torch.overrides.get_overridable_functions()
    in_python = {id(f) for functions in overridable.values() for f in functions}
    found: dict[str, Any] = {}
    spaces = {"Tensor": Tensor, "F": torch.nn.functional, "functional": torch.functional}
    for prefix, space in {"torch": torch, **spaces}.items():
        for name in dir(space):
            member = getattr(space, name, None)
            is_native = prefix == "Tensor" and member is getattr(_C.TensorBase, name, None)
            found |= {f"{prefix}.{name}": member} if id(member) in in_python or is_native else {}
    for prefix in ("VariableFunctions", "nn", "linalg", "fft", "special"):
        space = getattr(_C, f"_{prefix}")
        found |= {f"{prefix}.{x}": getattr(space, x) for x in dir(space) if not x.startswith("__")}
    found |= {f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()}
    found |= {f"math.{name}": member for name, member in vars(math).items()}
    found |= {f.__name__: f for f in (getattr, len, int, float, bool, abs, round, min, max, divmod)}
    for module in (fake_quant, primitives):
        own = (f for f in vars(module).values() if getattr(f, "__module__", "") == module.__name__)
        found |= {f"ours.{f.__name__}": f for f in own}
    return {name: f for name, f in found.items() if callable(f) and not _UNSAFE.search(name)}


@functools.cache
def _names() -> dict[int, str]:
    return {id(function): name for name, function in reversed(_functions().items())}
