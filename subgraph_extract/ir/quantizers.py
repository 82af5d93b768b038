"""Lists a model's quantizers, each with the places where it acts and the layers that it feeds."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from ..released import Versioned
from . import ops, quantizer_kinds
from .find_quantizer import constant_grid, constant_site, site_at
from .grid import Grid
from .layers import Match
from .names import label_of
from .node import Depends, Node, Tape, constants_of
from .quantizer_call import QuantizerCall, size_of

_NOT_CONFIRMED = "its scales vary in a way that no grid can, or its values do not lie on them"
_REACH = 256
"""How many nodes are searched. A residual stream would lead through the whole model."""


@dataclass(frozen=True, eq=False)
class Quantizer(Versioned):
    """One quantizer, as the source has it, however many places it acts in."""

    name: str
    role: str
    """"weight", "bias" or "activation"."""
    grid: Grid | None = field(repr=False)
    note: str
    """Why it has no grid."""
    layers: list[str]
    """Those whose weight or bias it quantizes, or that an activation goes on to."""
    label: str = ""
    """Where it sits, in the model's own words."""


@dataclass(eq=False)
class QuantizerMatch:
    tape: Tape
    name: str
    role: str
    sites: list[QuantizerCall] = field(default_factory=list)
    uses: list[tuple[Node, Node]] = field(default_factory=list)
    """For a weight or a bias: each call that takes it, with the argument."""
    layers: list[str] = field(default_factory=list)
    label: str = ""

    @property
    def tensor(self) -> Node | None:
        """The constant that its grid describes: the one that is used, or the whole of its parts."""
        if not self.uses:
            return None
        used, whole = self.uses[0][1], self.sites[0].node
        return whole if size_of(used) < size_of(whole) else used

    @property
    def is_trainable(self) -> bool:
        """Whether its range comes from a parameter."""
        site = self.sites[0]
        if site.settings is None or site.parameters is None:
            return False
        held = (x.argument for x in site.settings(site.parameters) if x.key != "levels")
        return any(
            x.parameter for node in held if isinstance(node, Node) for x in constants_of(node)
        )

    @property
    def is_per_token(self) -> bool:
        return self.sites[0].node.kind == "token_quantize"

    @property
    def has_free_zero_point(self) -> bool:
        """A symmetric grid stays symmetric, even where its toolkit could store another."""
        grid = self.quantizer.grid
        kinds = "symmetric_quantize", "signed_scale_quantize"
        if grid is None or self.sites[0].node.kind in kinds:
            return False
        middle = (grid.qmin + grid.qmax + 1) // 2
        return bool(grid.zero_point.any() and (grid.zero_point != middle).any())

    @functools.cached_property
    def quantizer(self) -> Quantizer:
        site, tensor = self.sites[0], self.tensor
        grid = site.grid() if tensor is None else constant_grid(tensor, site)
        grid = grid and dataclasses.replace(grid, source_inputs=self.tape.example)
        note = "" if grid else site.note or _NOT_CONFIRMED
        return Quantizer(self.name, self.role, grid, note, self.layers, self.label)


def find_quantizers(tape: Tape, matches: Mapping[str, Match]) -> dict[str, QuantizerMatch]:
    """By name, in execution order."""
    layers = {match.node: name for name, match in matches.items()}
    found: dict[Hashable, QuantizerMatch] = {}
    for node in tape.nodes:
        if node.depends is not Depends.DATA:
            continue
        if site := site_at(node):
            if not tape.users[node.index] and node not in tape.outputs and tape.aliases:
                continue  # It was switched off in an FX graph.
            key = "activation", site.identity or node
            match = found.setdefault(
                key, QuantizerMatch(tape, site.name or node.name, "activation")
            )
            match.sites.append(site)
            match.layers += [x for x in _fed_layers(tape, node, layers) if x not in match.layers]
            continue
        for name, role, used in _constants(tape, node, layers):
            if site := constant_site(used):
                match = found.setdefault(
                    (role, site.identity or used), QuantizerMatch(tape, name, role)
                )
                match.sites.append(site)
                match.uses.append((node, used))
                match.layers += [layers[node]] if node in layers else []
    named: dict[str, QuantizerMatch] = {}
    counts: Counter[str] = Counter()
    for match in found.values():
        while match.name in named:
            match.name += "'"
        named[match.name] = match
        label = _label(match)
        counts[label] += 1
        match.label = label + f" ({counts[label]})" * (counts[label] > 1)
    return named


def _label(match: QuantizerMatch) -> str:
    if match.role != "activation":
        return f"{match.role} of `{match.name.rpartition('.')[0]}`"
    site = match.sites[0]
    return label_of(match.tape, site.source or site.node)


def _constants(
    tape: Tape, node: Node, layers: Mapping[Node, str]
) -> Iterator[tuple[str, str, Node]]:
    """The name, role and node of each constant of a call that could be quantized."""
    if node in layers:
        for role in ("weight", "bias"):
            if node.kwargs[role] is not None:
                yield f"{layers[node]}.{role}", role, node.kwargs[role]
    elif node.kind not in ops.QUANTIZERS:  # An embedding's table, or a weight that is no layer's.
        for source in node.inputs:
            computed = not source.depends and source.op is not None and size_of(source) > 1
            if computed and _is_quantized(source):
                yield f"{tape.calls[node.call].path or node.kind}.weight", "weight", source


def _is_quantized(used: Node) -> bool:
    """A zero point or a table of indices is rounded too, and is no quantizer."""
    site = constant_site(used)
    if site is None or site.parameters is not None:
        return site is not None
    return site.node.kind in ops.QUANTIZERS or "float8" in site.note


def _fed_layers(tape: Tape, start: Node, layers: Mapping[Node, str]) -> list[str]:
    """The layers that a value reaches before another layer or quantizer."""
    reached, seen, pending = [], {start}, [start]
    while pending:
        for user in tape.readers(pending.pop()):
            if user in layers and user not in seen:
                reached.append(user)
            elif user not in seen and not quantizer_kinds.rounds(user):
                pending.append(user)
            seen.add(user)
            if len(seen) > _REACH:
                pending.clear()
    return [layers[node] for node in sorted(reached, key=lambda node: node.index)]
