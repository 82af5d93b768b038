"""Where a float model and its quantized twin can both be cut into consecutive stages."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..analysis.layer_pair import LayerPair
from ..analysis.model_pair import ModelPair
from ..errors import ExtractionError
from ..ir import chain, cuts, ops
from ..ir.cut import Cut
from ..ir.node import Depends, Node, Tape, ancestors
from ..ir.selection import select


class Span(NamedTuple):
    name: str
    cut: Cut
    """Of the quantized model."""
    start: int
    targets: list[Node]
    """What the float model has after it."""

    @property
    def target_stop(self) -> int:
        """On the float model's tape."""
        return max(node.index for node in self.targets) + 1


def named_spans(models: ModelPair, names: Collection[str]) -> list[Span]:
    """In the order in which they run."""
    spans, stop, program = [], 0, models.quantized.program
    names = [name for pattern in names for name in program.names.matching(pattern)]
    selections = {name: select(program, [name], [name]) for name in names}
    for name, selection in sorted(selections.items(), key=lambda item: item[1].start):
        if selection.start < stop:
            raise ExtractionError(f"{name!r} overlaps the stage before it. Name only one of them.")
        targets = select(models.reference.program, [name], [name]).outputs.values()
        spans.append(Span(name, selection.cuts()[-1], selection.start, list(targets)))
        stop = selection.stop
    return spans


def natural_spans(models: ModelPair, sizes_vary: bool) -> Iterator[Span]:
    """They end where one tensor carries all the data, so that residual units stay whole.

    A quantizer belongs to the stage whose input it rounds.
    """
    pairs, tape = list(models.pairs.values()), models.quantized.tape
    ours = _bottlenecks(tape, [x.quantized.node for x in pairs], sizes_vary)
    theirs = _bottlenecks(models.reference.tape, [x.reference.node for x in pairs], sizes_vary)
    inputs, start, first, taken = tape.inputs, 0, 0, set[str]()
    for count in sorted(ours.keys() & theirs.keys() - {0, len(pairs)}):
        live, (target, *_) = _before_quantizers(ours[count], pairs[count]), theirs[count][-1]
        if live and live[0].shape == target.shape and pairs[count - 1].rescaling.outputs is None:
            stop = live[0].index + 1
            cut = cuts.cut(tape, _used(tape, inputs, start, stop), live[:1], start, stop)
            yield Span(_name(pairs[first:count], taken), cut, start, [target])
            inputs, start, first = live, stop, count
    results = (x.outputs.values() for x in (models.quantized, models.reference))
    late = [(x.node, y.node) for x, y in zip(*results, strict=False) if x.node.index >= start - 1]
    outputs, targets = map(list, zip(*late, strict=True))
    cut = cuts.cut(
        tape, _used(tape, inputs, start, len(tape.nodes)), outputs, start, len(tape.nodes)
    )
    yield Span(_name(pairs[first:], taken), cut, start, targets)


def for_all_sizes(span: Span, tapes: list[Tape]) -> Span:
    """The `tapes` make the same calls on batches of different sizes. What was computed from those
    sizes before the stage becomes an input of it, and an axis that varies is free.
    """
    tape, old = tapes[0], span.cut
    used = ancestors(old.outputs, lambda x: x.index < span.start)
    early = (x for x in used if x.index < span.start and x not in old.inputs)
    inputs = old.inputs + [x for x in early if x.depends is Depends.SIZES and _can_pass(x)]
    cut = cuts.cut(tape, inputs, old.outputs, span.start, max(x.index for x in used) + 1)
    if not any(x.kind == "constant" and tape.nodes[x.index].depends for x in cut.nodes):
        for node, fixed in cut.sizes.items():
            sizes = list(zip(*(x.nodes[node.index].shape or () for x in tapes), strict=True))
            cut.sizes[node] = {axis: n for axis, n in fixed.items() if set(sizes[axis]) == {n}}
    return span._replace(cut=cut)


def _can_pass(node: Node) -> bool:
    """From stage to stage, as a tensor."""
    return node.shape is not None or type(node.value) is int


def _bottlenecks(tape: Tape, layers: list[Node], sizes_vary: bool) -> dict[int, list[list[Node]]]:
    """By the number of layers before: each such tensor, and then those that pass beside it.

    Those are made of the inputs alone, as a mask is. An output that the model also computes
    on, such as a key-value cache, need not pass. One that carries all the data is the last before
    the next layer, so that a stage aims at all of it, and not at the token that a pooler takes.
    """
    needed = ancestors(tape.outputs, lambda node: not node.depends)
    ends = {source: node.index for node in needed for source in node.inputs}
    passed_on = {x for node in needed if node.depends is Depends.DATA for x in node.inputs}
    ends |= dict.fromkeys(set(tape.outputs) - passed_on, len(tape.nodes))
    places = sorted(x.index for x in layers)
    computed = {
        *layers,
        *(x for x in tape.nodes if x.kind == "embedding" and x.depends is Depends.DATA),
    }
    found, live = defaultdict[int, list[list[Node]]](list), dict[Node, None]()
    for node in (x for x in needed if x.depends):
        if node.depends is Depends.DATA and not computed.isdisjoint(node.inputs):
            computed.add(node)
        live = {x: None for x in (*live, node) if ends.get(x, 0) > node.index}
        others = [x for x in live if x is not node]
        tensors = [x for x in others if x.shape is not None]
        is_alone = node in live and node in computed and computed.isdisjoint(others)
        if is_alone and node.shape is not None and (not sizes_vary or all(map(_can_pass, others))):
            rivals = found[bisect.bisect(places, node.index)]
            if not (rivals and rivals[-1][0] in tape.outputs):
                rivals.append([node, *tensors])
    return found


def _before_quantizers(places: list[list[Node]], following: LayerPair) -> list[Node] | None:
    """The last of these at which the tensor is still what the float model has."""
    by_node, node = {live[0]: live for live in places}, places[-1][0]
    is_rescaled = following.rescaling.inputs is not None
    while (
        node.kind in ops.QUANTIZERS or ops.is_identity(node) or (is_rescaled and node.kind == "mul")
    ):
        if (earlier := chain.activation_of(node)) is None:
            break
        is_rescaled, node = is_rescaled and node.kind != "mul", earlier
    return None if is_rescaled and node is following.quantized.input else by_node.get(node)


def _used(tape: Tape, nodes: list[Node], start: int, stop: int) -> list[Node]:
    def is_used(node: Node) -> bool:
        users = tape.users[node.index]
        first = bisect.bisect_left(users, start, key=lambda x: x.index)
        return any(x.index < stop for x in users[first : first + 1]) or node in tape.outputs

    return list(filter(is_used, nodes))


def _name(pairs: list[LayerPair], taken: set[str]) -> str:
    """The path that its layers share, or else the name of the first."""
    levels = map(set, zip(*(pair.quantized.name.split(".") for pair in pairs), strict=False))
    name = ".".join(x.pop() for x in itertools.takewhile(lambda x: len(x) == 1, levels))
    taken.add(name := name if name and name not in taken else pairs[0].quantized.name)
    return name
