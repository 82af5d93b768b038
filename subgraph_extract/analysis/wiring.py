"""What a layer's surroundings say about how to compare it."""

from collections.abc import Collection

from ..ir import chain, ops
from ..ir.layers import Match
from ..ir.node import Depends, Node, Tape

_SELECTING = {"getitem", "index", "index_select", "gather", "masked_select", "take_along_dim"}
_SCATTERING = {"index_add", "index_put", "index_copy", "scatter", "scatter_add", "setitem", "after"}
_RECTIFIERS = {"relu", "relu6", "hardtanh", "leaky_relu", "prelu", "elu"}
_RECTIFIERS |= {"gelu", "silu", "hardswish", "mish"}


def routed_nodes(tape: Tape) -> set[Node]:
    """The tensors whose rows the model chose, as a gate or a detector does.

    A quantized model may choose others, so these cannot be compared row by row.
    """
    computed: set[Node] = set()
    routed: set[Node] = set()
    for node in tape.nodes:
        data = [source for source in node.inputs if source.depends is Depends.DATA]
        if node.kind in ops.LAYERS or computed.intersection(data):
            computed.add(node)
        selects = node.kind in _SELECTING or "roi_" in node.kind
        chosen = selects and any(x in computed and x is not node.args[0] for x in data)
        inherits = data and routed.issuperset(data) and node.kind not in _SCATTERING
        if chosen or inherits:
            routed.add(node)
    return routed


def next_layers(tape: Tape, layers: Collection[Node]) -> dict[Node, set[Node]]:
    """For each layer, those that its output reaches within a few dozen calls, and first."""
    found: dict[Node, set[Node]] = {layer: set() for layer in layers}
    for layer in layers:
        front = {layer}
        for _ in range(48):
            front = {user for node in front for user in tape.readers(node)}
            found[layer] |= front & found.keys()
            front -= found.keys()
    return found


def last_layers(tape: Tape, layers: Collection[Node]) -> list[Node]:
    """Those that none of the others comes after."""
    feeding: set[Node] = set()
    for node in reversed(tape.nodes):
        if node in feeding or node in layers:
            feeding.update(node.inputs)
    return [layer for layer in layers if layer not in feeding]


def shortcut(match: Match) -> Node | None:
    """The tensor that a layer's output is added to, if that is ready before the layer runs."""
    tape, node = match.tape, match.output()
    while len(readers := tape.readers(node)) == 1:
        (reader,) = readers
        others = [x for x in reader.inputs if x is not node and x.depends is Depends.DATA]
        if reader.kind == "add" and len(others) == 1 and not reader.kwargs:
            other: Node | None = others[0]
            while other is not None and other.index > match.node.index and _passes_on(other):
                other = chain.activation_of(other)
            ready = other is not None and other.index < match.node.index
            return other if ready and others[0].shape == match.node.shape else None
        if not _passes_on(reader):
            break
        node = reader
    return None


def feeds_rectifier(match: Match) -> bool:
    """Whether a layer's output goes into a ReLU or the like, perhaps in a sum or beside others."""
    node = match.output()
    while len(readers := match.tape.readers(node)) == 1:
        (node,) = readers
        if not (_passes_on(node) or node.kind in ("add", "cat") or "max_pool" in node.kind):
            return node.kind in _RECTIFIERS
    return False


def _passes_on(node: Node) -> bool:
    return node.kind in ops.QUANTIZERS or ops.is_identity(node)
