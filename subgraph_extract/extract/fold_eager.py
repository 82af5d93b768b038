"""Folds by swapping tensors and modules, so that a model keeps its class and its code."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from torch import nn

from ..errors import ExtractionError
from ..ir.layers import Match, consumers
from ..ir.node import Call, Node, constants_of
from ..ir.program import Program
from ..support.memory import ignoring
from ..support.models import modules_by_path
from .fold_layer import (
    FoldedTensors,
    Unfoldable,
    as_block,
    check_wiring,
    folded_tensors,
    give,
    holds_plainly,
    remainder,
)
from .unrun_code import UnrunCode


class Folder:
    def __init__(self, model: nn.Module, program: Program) -> None:
        self.tape, self.modules = program.tape, modules_by_path(model)
        self.swaps: dict[nn.Module, nn.Module] = {}
        self.calls: dict[str, list[Call]] = defaultdict(list)
        for call in self.tape.calls.values():
            self.calls[call.path].append(call)
        self.pairs: dict[tuple[str, str], list[Match]] = defaultdict(list)
        for match in program.matches.values():
            if match.norm:
                self.pairs[self._paths(match)].append(match)
        self.unrun = UnrunCode(model, self.tape)
        self.norms: dict[nn.Module, str] = {}
        """The batch norms that go, each with its layer's name."""
        self._outcomes: dict[tuple[str, str], FoldedTensors | Unfoldable] = {}

    def fold(self, match: Match) -> FoldedTensors:
        """All the calls of a shared pair are folded by its first."""
        paths = self._paths(match)
        if paths not in self._outcomes:
            try:
                self._outcomes[paths] = self._fold_pair(match)
            except Unfoldable as reason:
                self._outcomes[paths] = reason
        if isinstance(outcome := self._outcomes[paths], Unfoldable):
            raise Unfoldable(str(outcome))
        return outcome

    def finish(self) -> None:
        for parent in self.modules.values():
            for name, child in parent._modules.items():
                parent._modules[name] = self.swaps.get(child, child)  # type: ignore[arg-type]

    def attribute_readers(self, run: Callable[[], Any]) -> dict[str, str]:
        """By layer, an attribute of its vanished batch norm that the model's code reads in `run`.

        That uses the folded model up.
        """
        found: dict[str, str] = {}

        def watch(rest: nn.Module, norm: nn.Module, layer: str) -> None:
            def look_up(self: nn.Module, name: str) -> Any:
                try:
                    return nn.Module.__getattr__(self, name)
                except AttributeError:
                    value = getattr(norm, name)
                    found[layer] = name
                    return value

            rest.__class__ = type("Watched", (type(rest),), {"__getattr__": look_up})

        for norm, layer in self.norms.items():
            watch(self.swaps[norm], norm, layer)
        with ignoring(ExtractionError):
            run()
        return found

    def _fold_pair(self, match: Match) -> FoldedTensors:
        owner, norm = (self.modules[path] for path in self._paths(match))
        self._check_exclusive(match)
        if norm._forward_hooks or norm._forward_pre_hooks:
            raise Unfoldable("it has hooks")
        tensors, call = folded_tensors(match), self.tape.calls[match.norm[0].call]
        rest = self._children(match, call) or remainder(match, call)
        if holds_plainly(owner, match):
            give(owner, tensors)
        else:
            self.swaps[owner] = as_block(owner, match, self.tape.calls[match.node.call], tensors)
        self.swaps[norm], self.norms[norm] = rest, match.name
        return tensors

    def _paths(self, match: Match) -> tuple[str, str]:
        """The modules that hold the layer's weight and the batch norm."""
        call = self.tape.calls[match.node.call]
        borrowed = match.weight.kind == "constant" and not call.builtin
        owner = match.weight.name.rpartition(".")[0] if borrowed else call.path
        norm = self.tape.calls[match.norm[0].call].path
        return (owner if owner in self.modules else call.path), norm

    def _check_exclusive(self, match: Match) -> None:
        """The layer and the batch norm must only ever be used together."""
        owner, norm = self._paths(match)
        group = self.pairs[owner, norm]
        if len(self.calls[norm]) > len(group):
            raise Unfoldable("it is also used after something else")
        nodes = {node for member in group for node in (member.node, *member.norm)}
        held = [n for node in nodes for n in node.inputs if not n.depends and n.shape is not None]
        for constant in {c for node in set(held) for c in constants_of(node)}:
            for user in set(consumers(self.tape, constant)) - nodes:
                if not self._has_own_reference(user, (owner, norm)):
                    raise Unfoldable(f"{constant.name!r} is also used by {user.name!r}")
        for member in group:
            check_wiring(member)
            if objection := self.unrun.objection(member, (owner, norm)):
                raise Unfoldable(objection)

    def _has_own_reference(self, user: Node, paths: tuple[str, str]) -> bool:
        """Whether a tied tensor is read through another module, which will keep the old one."""
        call = self.tape.calls[user.call]
        return call.builtin and call.path not in paths

    def _children(self, match: Match, call: Call) -> nn.Module | None:
        """The modules that the batch norm's own calls next, if that is all that it does."""
        children = self.modules[call.path].named_children()
        calls = ((name, x) for name, _ in children for x in self.calls[f"{call.path}.{name}"])
        runs = {name: x for name, x in calls if x.parent == call.name}
        value, names = [match.chain[-1]], sorted(runs, key=lambda name: runs[name].start)
        for name in names:
            if runs[name].inputs != value:
                return None
            value = runs[name].outputs or []
        if not names or call.outputs != value or call.inputs != [match.norm[0].args[0]]:
            return None
        parts = OrderedDict((name, self.modules[call.path].get_submodule(name)) for name in names)
        return nn.Sequential(parts).eval()
