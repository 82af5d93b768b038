"""A tape as JSON and named tensors. Reading it gives no call that is not `allowed`."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import ExtractionError
from ..support.inputs import Spec
from . import allowed
from .node import Call, Depends, Node, Tape

Json = Any

_NODE_FIELDS = ("name", "kind", "call", "base", "parameter", "names_device", "gradient")
_CALL_FIELDS = ("name", "path", "parent", "builtin", "start", "stop", "input_names", "output_names")
_SYMBOLS = (torch.dtype, torch.layout, torch.memory_format)
_CONTAINERS: dict[str, Any] = {"Size": torch.Size, "tuple": tuple, "list": list}


def encode(tape: Tape) -> Json:
    """Of a tape that holds no tensors. A node's shape is found again by running it."""
    for node in tape.nodes:
        allowed.check_name(node.name)
        allowed.check_arguments(node)
    nodes = [
        {
            **{key: getattr(node, key) for key in _NODE_FIELDS},
            "op": node.op and allowed.name_of(node),
            "depends": int(node.depends),
            "parts": encode_value([node.args, node.kwargs, node.inputs, node.writes]),
            "value": encode_value(node.value),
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
        **({"numbers": encode_value(tape.numbers)} if tape.numbers else {}),
        **({"free_axes": tape.free_axes} if any(tape.free_axes) else {}),
    }


def decode(spec: Json) -> Tape:
    tape = Tape(rank_reads=list(spec["rank_reads"]), same_padded=set(spec["same_padded"]))
    value_of = functools.partial(decode_value, nodes=tape.nodes)
    for index, entry in enumerate(spec["nodes"]):
        node = Node(index, **{key: entry[key] for key in _NODE_FIELDS})
        node.args, node.kwargs, node.inputs, node.writes = value_of(entry["parts"])
        node.op = None if entry["op"] is None else allowed.function_named(entry["op"])
        node.depends, node.value = Depends(entry["depends"]), value_of(entry["value"])
        allowed.check_name(node.name)
        allowed.check_arguments(node)
        tape.nodes.append(node)
    for entry in spec["calls"]:
        call = tape.calls[entry["name"]] = Call(**{key: entry[key] for key in _CALL_FIELDS})
        allowed.check_name(call.path)
        call.inputs, call.outputs, call.sized_inputs = value_of(entry["ends"])
    tape.inputs, tape.outputs, tape.guards = value_of(spec["ends"])
    tape.baked_from = sys.maxsize if spec["baked_from"] is None else spec["baked_from"]
    tape.numbers, tape.audited = value_of(spec.get("numbers", ["dict"])), True
    tape.free_axes = [list(map(int, axes)) for axes in spec.get("free_axes", [])]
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
        kind = next(name for name, x in _CONTAINERS.items() if isinstance(value, x))
        return [kind, *map(encode_value, value)]
    if isinstance(value, dict):
        return ["dict", *map(encode_value, value.items())]
    if isinstance(value, slice):
        return ["slice", *map(encode_value, (value.start, value.stop, value.step))]
    if isinstance(value, complex):
        return ["complex", value.real, value.imag]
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


def decode_value(value: Json, nodes: Sequence[Node] = ()) -> Any:
    if not isinstance(value, list):
        return value
    tag, *given = value
    parts = [decode_value(part, nodes) for part in given]
    if tag in _CONTAINERS:
        return _CONTAINERS[tag](parts)
    if tag == "torch" and isinstance(symbol := vars(torch)[parts[0]], _SYMBOLS):
        return symbol
    makers: Mapping[str, Callable[[], Any]] = {
        "node": lambda: nodes[parts[0]],
        "dict": lambda: dict(parts),
        "slice": lambda: slice(*parts),
        "complex": lambda: complex(*parts),
        "spec": lambda: Spec(*parts),
        "device": lambda: torch.device("cpu"),
        "...": lambda: Ellipsis,
    }
    return makers[tag]()
