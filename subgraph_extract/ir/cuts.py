"""Cuts a tape between tensors: which nodes a region needs, and when they hold."""

import bisect
from collections.abc import Sequence

from ..errors import ExtractionError, quoted
from ..support.trees import leaves
from . import chain, ops
from .cut import Cut
from .layers import Match, obstacle, pads_of
from .node import Call, Depends, Node, Tape, ancestors

# Calls in which a plain number is never a size of the input.
_SIZE_FREE = ops.LAYERS | ops.QUANTIZERS | ops.CASTS | ops.COPIES | ops.DROPOUTS
_SIZE_FREE |= {"batch_norm", "layer_norm", "group_norm", "instance_norm", "native_layer_norm"}
_SIZE_FREE |= {"cat", "stack", "flatten", "permute", "transpose", "squeeze", "unsqueeze", "chunk"}
_SIZE_FREE |= {"softmax", "mean", "sum", "amax", "flip", "unbind", "pixel_shuffle", "clamp", "pow"}
_SIZE_FREE |= {"leaky_relu", "hardtanh", "elu", "size", "guard", "arithmetic", "upsample_scale"}
# Calls whose numbers are sizes even inside torch's own modules, once a graph is decomposed.
_SHAPING = {"view", "unsafe_view", "expand", "slice", "slice_scatter", "arange", "empty"}
_SPATIAL = ("pad", "interpolate", "upsample", "pool")


def ends(starts: Sequence[Call], stops: Sequence[Call]) -> tuple[list[Node], list[Node]]:
    """The tensors that enter `starts` from outside the region, and those that leave `stops`."""
    entering = [(node, call) for call in starts for node in call.inputs or ()]
    first = min(call.start for call in starts)
    inputs: dict[Node, None] = {}
    for node, call in entering:
        before = ancestors([node], lambda source: source.index < first)
        others = [other for other in starts if other is not call]
        if not any(source in other for source in before for other in others):
            inputs[node] = None
    for call in (*starts, *stops):
        if not (call.outputs if call in stops else call.inputs):
            raise ExtractionError(
                f"No activation passes through {call.name!r}: it works on constants alone. "
                "Name a node that depends on the model's inputs."
            )
    return list(inputs), [node for call in stops for node in call.outputs or ()]


def cut(
    tape: Tape,
    inputs: list[Node],
    outputs: list[Node],
    start: int,
    stop: int,
    sizes_only: bool = False,
) -> Cut:
    """The region between tensors, with the guards that were met from `start` up to `stop`."""
    given = set(inputs)
    reached = _reached(tape, given, stop)
    for output in outputs:
        if output not in reached and output.depends is Depends.DATA:
            raise ExtractionError(
                f"The output {output.name!r} is not reached from the inputs "
                f"{quoted(node.name for node in inputs)}. Name inputs that come before it."
            )
    guards = _guards(tape, reached, start, stop)
    if sizes_only:
        guards = [guard for guard in guards if _measures_only(guard, given)]

    def outside(node: Node) -> bool:
        if node in reached or node.depends is Depends.NOTHING:
            return False
        return not ops.is_random(node) or node.index < start

    found = ancestors([*outputs, *guards], lambda node: node in given or outside(node))
    found = [node for node in found if node not in given]
    for node in found:
        if reason := node.opaque or (node in reached and tape.disputed.get(node.index)):
            raise ExtractionError(f"{node.name!r} cannot be extracted: {reason}.")
    pinned = [node for node in found if outside(node) and node.depends is Depends.SIZES]
    if missing := [n for n in found if outside(n) and n.value is None]:
        raise ExtractionError(_missing(tape, missing, set(found)))
    nodes = [_pinned(node) if node in pinned else node for node in found]
    reads = bisect.bisect_right(tape.rank_reads, start), bisect.bisect_left(tape.rank_reads, stop)
    ranked = reads[0] < reads[1] or any(node.kind == "size" for node in nodes)
    has_every_guard = len(guards) == bisect.bisect_left(tape.guards, stop, key=_index)
    is_guarded = tape.follows_sizes and has_every_guard and not pinned
    sizes = {} if is_guarded else _fixed_sizes(tape, inputs, nodes, bool(pinned))
    return Cut(nodes, inputs, outputs, sizes, ranked, source_inputs=tape.example)


def single_layer(tape: Tape, source: Node, target: Node, names: dict[Node, str]) -> Match | None:
    """The layer that is all there is between two tensors, but for quantizers at its edges."""
    node: Node | None = target
    while node and node is not source and _is_edge(node):
        node = node.args[0]
    steps: list[Node] = []
    while node and node is not source and node.kind not in ops.LAYERS:
        steps.insert(0, node)
        node = chain.activation_of(node)
    if node is None or node is source or obstacle(node):
        return None
    if not all(chain.is_step(step, node) for step in steps) or any(
        map(chain.is_batch_norm, steps[:-1])
    ):
        return None
    pads = [pad for pad in pads_of(tape, node) if pad.index > source.index]
    match = Match(tape, names.get(node, node.name), node, pads, steps)
    entry = match.input
    while entry is not source and _is_edge(entry):
        entry = entry.args[0]
    return match if entry is source else None


def branches_around(match: Match, source: Node, start: int, stop: int) -> bool:
    """Whether there is a guard that the layer's block would lose. It keeps those of its padding."""
    tape, own = match.tape, match.tape.calls[match.first.call]
    guards = _guards(tape, _reached(tape, {source}, stop), start, stop) if tape.guards else []
    return any(
        g.depends is Depends.DATA or not own.start <= g.index < match.node.index for g in guards
    )


def _guards(tape: Tape, reached: set[Node], start: int, stop: int) -> list[Node]:
    first, last = (bisect.bisect_left(tape.guards, at, key=_index) for at in (start, stop))
    return [guard for guard in tape.guards[first:last] if guard in reached]


def _measures_only(guard: Node, inputs: set[Node]) -> bool:
    found = ancestors([guard], lambda node: node.depends is Depends.DATA)
    return all(node in inputs for node in found if node.depends is Depends.DATA)


def _is_edge(node: Node) -> bool:
    return node.kind in ops.QUANTIZERS or ops.is_identity(node)


def _index(node: Node) -> int:
    return node.index


def _reached(tape: Tape, inputs: set[Node], stop: int) -> set[Node]:
    reached, pending = set(inputs), list(inputs)
    while pending:
        users = tape.users[pending.pop().index]
        for user in users[: bisect.bisect_left(users, stop, key=_index)]:
            if user not in reached:
                reached.add(user)
                pending.append(user)
    return reached


def _missing(tape: Tape, missing: list[Node], found: set[Node]) -> str:
    lines = []
    for node in missing:
        user = next((user for user in tape.users[node.index] if user in found), node)
        lines.append(f"{node.name!r}, which {user.name!r} uses")
    return (
        f"The region also needs {'; and '.join(lines)}. Add each of these users to input_nodes, "
        "or start the region before the tensors are made."
    )


def _pinned(node: Node) -> Node:
    """A size that was measured outside the region, as the constant that it was."""
    return Node(node.index, node.name, "constant", value=node.value, base=node.index)


def _fixed_sizes(
    tape: Tape, inputs: list[Node], nodes: list[Node], pinned: bool
) -> dict[Node, dict[int, int]]:
    suspects = [node for node in nodes if _may_hold_size(tape, node)]
    if not suspects and not pinned:
        return {}
    only_spatial = not pinned and all(map(_is_spatial, suspects))
    first_axis = 1 if only_spatial else 0  # Padding and pooling hold for any batch.
    free = {} if pinned else dict(zip(tape.inputs, tape.free_axes, strict=False))
    return {
        node: {
            axis: size
            for axis, size in enumerate(node.shape or ())
            if axis >= first_axis and axis not in free.get(node, ())
        }
        for node in inputs
    }


def _is_spatial(node: Node) -> bool:
    return any(part in node.kind for part in _SPATIAL)


def _may_hold_size(tape: Tape, node: Node) -> bool:
    """Whether a number in a call may be a size of the example, where sizes were not followed."""
    if node.index < tape.baked_from or node.kind in _SIZE_FREE or node.op is None:
        return False
    call = tape.calls[node.call]
    if call.builtin and node.kind not in _SHAPING:
        return False
    if node.kind == "getitem" and node.args[0].shape is None:
        return False
    if not node.depends and node.inputs and node.kind in ops.RESHAPES | {"add", "mul", "div"}:
        return False
    if node.kind == "pad" and _keeps_size(tape, node):
        return False
    numbers = [x for x in leaves((node.args, node.kwargs)) if type(x) in (int, float)]
    return any(number not in (-1, 0) and abs(number) < 2**62 for number in numbers)


def _keeps_size(tape: Tape, pad: Node) -> bool:
    """Whether a pad gives a stride-1 convolution its input's size, as it then does any input's."""
    for conv in tape.readers(pad):
        if conv.kind in ops.CONVOLUTIONS and conv.shape and set(conv.kwargs["stride"]) == {1}:
            rank = len(conv.kwargs["stride"])
            return conv.shape[-rank:] == pad.args[0].shape[-rank:]
    return False
