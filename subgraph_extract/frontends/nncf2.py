"""What NNCF 2's `NNCFNetwork` adds to an eager recording: its input shapes and its node names."""

import re
import sys
from collections import defaultdict
from typing import Any

from ..ir import ops
from ..ir.node import Node, Tape
from ..support.inputs import Arguments, sample, specs_of
from ..support.models import device_of
from ..support.state import Undo


def stored_inputs(network: Any) -> Arguments:
    args, kwargs = network.nncf.input_infos.get_forward_inputs()
    return sample(specs_of((tuple(args), kwargs)), device_of(network))


def add_names(network: Any, tape: Tape) -> None:
    """`Net/Conv2d[conv]/conv2d_1` is the second `conv2d` that the module `conv` calls."""
    made: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in tape.nodes:
        if node.op is not None:
            made[tape.calls[node.call].path, ops.label_of(node)].append(node)
    for legacy in network.nncf.get_graph().get_all_nodes():
        scope, _, call = legacy.node_name.rpartition("/")
        operation, _, count = call.rpartition("_")
        path = ".".join(re.findall(r"\[([^]/]+)\](?=/|$)", scope))
        nodes = tape.inputs if operation == "nncf_model_input" else made[path, operation.strip("_")]
        if count.isdigit() and int(count) < len(nodes):
            tape.aliases[legacy.node_name] = nodes[int(count)]


def unhooked(undo: Undo) -> None:
    """While a network runs, NNCF 2 would count our calls as its own, and quantize their results."""
    module: Any = sys.modules.get("nncf.torch.dynamic_graph.context")
    context = getattr(module, "get_current_context", lambda: None)()
    if context is not None and context.is_tracing:
        undo.append(context.enable_tracing)
        context.disable_tracing()
