"""What a user calls a place in the model: resolves such names, and makes labels."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping

from ..errors import ExtractionError, suggest
from ..support.models import NNCF_HOOKS, plain_path
from . import ops, quantizer_kinds
from .layers import Match
from .node import Call, Depends, Node, Tape


class Names:
    """Module paths, layer names, and the names that FX and NNCF give to nodes."""

    def __init__(self, tape: Tape, matches: Mapping[str, Match]) -> None:
        self.tape = tape
        self.known: dict[str, Node | Call] = {
            **{node.name: node for node in tape.nodes if node.depends is Depends.DATA},
            **{name: _span(name, match) for name, match in matches.items()},
            **tape.aliases,
            **tape.calls,
        }

    def find(self, name: str) -> Node | Call | None:
        first_call = name.removesuffix("@0")
        spellings = [name, first_call, plain_path(first_call) or name]
        return next((self.known[key] for key in spellings if key in self.known), None)

    def matching(self, pattern: str) -> list[str]:
        """A glob stands for the outermost modules that it matches; a name, for itself."""
        paths = [] if self.find(pattern) else fnmatch.filter(self.tape.calls, pattern)
        prefixes = tuple(f"{path}." for path in paths)
        return [path for path in paths if path and not path.startswith(prefixes)] or [pattern]

    def resolve(self, name: str) -> Call:
        """The span of nodes that a name stands for, with what enters and leaves it."""
        if (found := self.find(name)) is None:
            raise ExtractionError(self._unknown(name))
        if isinstance(found, Node):
            inputs = [source for source in found.inputs if source.depends is Depends.DATA]
            outputs = [found] if found.shape or found.kind == "input" else self._results(found)
            stop = outputs[-1].index + 1
            return Call(name, "", None, False, found.index, stop, inputs or [found], outputs)
        inputs, outputs = self.tape.boundary(found)
        rival = self.tape.aliases.get(name, found)
        if (
            isinstance(rival, Call)
            and rival is not found
            and rival.start not in range(found.start, found.stop)
        ):
            raise ExtractionError(
                f"{name!r} is ambiguous: it is a module's path and also the name of a node outside "
                f"that module. Say {name + '@0'!r} for the module, or "
                f"{self.tape.nodes[rival.start].name!r} for the node."
            )
        return dataclasses.replace(found, name=name, inputs=inputs, outputs=outputs)

    def _results(self, node: Node) -> list[Node]:
        """The tensors of a call that returns several."""
        users = self.tape.users[node.index]
        return [user for user in users if "/result/" in user.name] or [node]

    def _unknown(self, name: str) -> str:
        inside = [known for known in self.tape.calls if known.startswith(f"{name}.")]
        ending = [known for known in self.known if known.endswith(f".{name}")]
        if inside:
            return f"{name!r} is never called itself. Name a module in it: {suggest(name, inside)}"
        if len(ending) > 1:
            return f"{name!r} is ambiguous. Give the whole path: {suggest(name, ending)}"
        near = suggest(name, ending or filter(None, self.known))
        return f"No module call or node is named {name!r}. {near} trace(...) lists the layers."


def _span(name: str, match: Match) -> Call:
    start = match.first.index
    return Call(name, "", None, False, start, match.node.index + 1, [match.input], [match.node])


def pick_layers(
    names: Collection[str], patterns: list[str], skipped: Mapping[str, str] | None = None
) -> set[str]:
    """A pattern is a layer's name, a glob, or the path of a module, for the layers inside it."""
    chosen: set[str] = set()
    for pattern in patterns:
        found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
        found = found or [name for name in names if name.startswith(f"{pattern}.")]
        if not found:
            hint = (skipped or {}).get(pattern) or suggest(pattern, names)
            raise ExtractionError(f"No layer matches {pattern!r}. {hint}")
        chosen.update(found)
    return chosen


def label_of(tape: Tape, node: Node) -> str:
    """Such as "output of `layer1.0.bn2`", or "`add` in `layer1.0`"."""
    while node.args and isinstance(node.args[0], Node) and _adds_nothing(node):
        node = node.args[0]
    if node in tape.inputs:
        names = tape.calls[""].input_names or []
        name = names[tape.inputs.index(node)] if len(names) == len(tape.inputs) else "0"
        return "the input" if name[0].isdigit() and not tape.inputs[1:] else f"input `{name}`"
    call = tape.calls[node.call]
    later = tape.nodes[node.index + 1 : call.stop]
    if call.path and all(x.depends is not Depends.DATA or _adds_nothing(x) for x in later):
        return f"output of `{call.name}`"
    return f"`{node.kind}` in " + (f"`{call.name}`" if call.name else "the model")


def _adds_nothing(node: Node) -> bool:
    """A copy, or a toolkit's own work."""
    is_hook = NNCF_HOOKS in node.call
    return is_hook or node.kind == "after" or ops.is_identity(node) or quantizer_kinds.rounds(node)
