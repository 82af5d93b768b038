"""Finds the activations whose tokens differ too much for one range, and gives each its own."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from ..analysis.probing import Probe
from ..analysis.workspace import Workspace
from ..extract.placement import Edge, Edit, Entry, Placement
from ..ir.program import Program
from ..support import ranks

_PROBED_SAMPLES = 16
_HARM, _HARM_OF_ALL = 1e-4, 1e-3
"""Shares of the outputs' energy: what a change must win to be worth its passes over a tensor, and
what the fixed ranges must cost together.
"""


def worth_dynamic(
    workspace: Workspace, bare: Placement, entries: Sequence[Entry], names: Collection[str]
) -> set[str]:
    """Those among `names` whose fixed range harms the outputs, three times as much as need be."""
    program = workspace.program(bare)
    able = [x for x in entries if x.name in names and can_be_dynamic(program, x.edges)]
    if not able:
        return set()
    fixed = _noises(workspace, bare.then(Edit(able)))
    harmful = [x for x in able if fixed[x.name] > _HARM]
    if not harmful or fixed.total() < _HARM_OF_ALL:
        return set()
    left = _noises(workspace, bare.then(Edit(list(map(made_dynamic, harmful)))))
    gains = {x.name: fixed[x.name] - left[x.name] for x in harmful}
    return {name for name, gain in gains.items() if gain > max(2 * left[name], _HARM)}


def can_be_dynamic(program: Program, edges: Sequence[Edge]) -> bool:
    """Only a linear layer passes a token's scale on to its output."""
    linear = {x.node.name for x in program.matches.values() if x.node.kind == "linear"}
    return len({x.source for x in edges}) == 1 and all(x.reader in linear for x in edges)


def made_dynamic(entry: Entry) -> Entry:
    return entry._replace(grid=None, is_dynamic=True)


def _noises(workspace: Workspace, placement: Placement) -> Counter[str]:
    """What each activation's quantizer alone adds to the outputs, as a share of their energy."""
    route, noises, signal = workspace.routes[0], Counter[Any](), 0.0
    probe = Probe(models := workspace.pair(placement, route))
    for batch in workspace.first_to_fit(_PROBED_SAMPLES, route):
        inputs = models.quantized.inputs(batch.load())
        outputs, errors = probe.estimate(inputs, batch.mask, batch.seed, activations=True)
        noises.update({name: error or 0.0 for name, error in errors.items()})
        signal += probe.signal(outputs, batch.mask)
    total, signal = sum(ranks.gather(noises), Counter[Any]()), sum(ranks.gather(signal)) or 1.0
    return Counter({name: noise / signal for name, noise in total.items()})
