"""Whether code that did not run could use a layer, or its batch norm, without the other.

An eager model keeps its code when it is folded, and a recording shows only one way through that.
So the code around the pair is read too. A module is *open* if its way depends on the inputs: it
branched on one, or takes a flag that the caller can set.
"""

import dis
import functools
import inspect
import itertools
import re
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..ir.layers import Match
from ..ir.node import Call, Tape
from ..support.models import is_builtin, plain_path, unwrap, wrappers_in
from ..support.trees import leaves
from .syntax import Syntax


class Code:
    """What a module's `forward` mentions, with the methods and functions that it names."""

    def __init__(self, module: nn.Module, tree_methods: dict[str, set[Any]]) -> None:
        self.mentions: Counter[str] = Counter()
        self._users: dict[str, set[types.FunctionType]] = defaultdict(set)
        self._handled: set[str] = set()
        """The attributes that it takes hold of, rather than calls at once."""
        self.branches, self._syntax = False, functools.cache(Syntax)
        self._absent = {name for name, x in (vars(module) | module._modules).items() if x is None}
        seen, inner = set[Any](), set().union(*tree_methods.values())
        pending: list[Any] = [module.forward, *module._forward_hooks.values()]
        while pending:
            function = inspect.unwrap(pending.pop())
            function = getattr(function, "func", getattr(function, "__func__", function))
            if not isinstance(function, types.FunctionType) or function in seen:
                continue
            seen.add(function)
            if (function.__module__ or "").startswith("torch."):
                continue
            for name in self._read(function, function not in inner):
                pending += [vars(module).get(name), function.__globals__.get(name)]
                member = getattr(type(module), name, None)
                pending += [getattr(member, "fget", member), *tree_methods.get(name, ())]
            pending += inspect.getclosurevars(function).nonlocals.values()
            pending = [x for x in pending if callable(x) and not isinstance(x, nn.Module | type)]

    def goes_deeper(self, container: str, depth: int) -> bool:
        """Whether it may take hold of something more than `depth` levels inside an attribute."""
        users = self._users[container] if container in self._handled else ()
        return any(self._syntax(x).depth_in(container) > depth for x in users)

    def keeps_together(self, layer: str, norm: str) -> bool:
        users = self._users[layer] | self._users[norm]
        is_named = bool(self._users[layer] and self._users[norm])
        return is_named and all(self._syntax(x).keeps_together(layer, norm) for x in users)

    def _read(self, function: types.FunctionType, is_own: bool) -> Iterator[str]:
        """`self.bn` reaches nothing where that is `None`, whatever its children's are."""
        for before, step in itertools.pairwise(_instructions(function.__code__)):
            if is_own and before.argval == "self" and str(step.argval) in self._absent:
                continue
            self.branches |= "JUMP" in step.opname and "IF" in step.opname
            if isinstance(step.argval, str) and step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
                self.mentions[step.argval] += 1
                self._users[step.argval].add(function)
                if step.opname == "LOAD_ATTR" and "NULL|self" not in step.argrepr:
                    self._handled.add(step.argval)
                yield step.argval
            elif step.opname == "LOAD_GLOBAL":
                yield step.argval


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """Without the tests of whether an optional module is there, as in `if self.bn is not None`."""
    steps = list(dis.get_instructions(code))
    following = [*steps[1:], steps[-1]]
    found = [
        step
        for step, after in zip(steps, following, strict=True)
        if not (step.opname == "LOAD_ATTR" and "_IF_" in after.opname)
    ]
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return found + [step for nested in inner for step in _instructions(nested)]


class UnrunCode:
    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self.tape, wrappers = tape, wrappers_in(model)
        self.modules: dict[str, nn.Module] = {}
        self.paths: dict[nn.Module, set[str]] = defaultdict(set)
        for path, module in model.named_modules(remove_duplicate=False):
            self.modules[plain_path(path, wrappers)] = unwrap(module)
            self.paths[module].add(plain_path(path, wrappers))
        self.branching = {g.call for g in tape.guards if g.args[0].kind != "len"}
        self._codes: dict[nn.Module, Code] = {}

    def objection(self, match: Match, pair: tuple[str, str]) -> str | None:
        """`pair` has the paths of the modules that folding would change."""
        for path in pair:
            if self._is_open and (shared := self._shared(self.modules[path])):
                return f"{shared} is held by several modules, and one may use it in another branch"
        norm_calls = list(self.tape.enclosing(match.norm[0]))
        around = [call for call in self.tape.enclosing(match.node) if call in norm_calls]
        joining, outer_is_open = around[0], True
        for call in reversed(around):
            place = f"the code of {call.name or 'the model'!r}"
            has_flags = outer_is_open and self._takes_flags(call)
            is_open = has_flags or call.name in self.branching
            outer_is_open = is_open or (outer_is_open and bool(call.name))
            if call is joining and is_open:
                if self._keeps_together(call, pair):
                    continue
                return f"{place} {'takes a flag' if has_flags else 'branches on its input'}"
            if any(self._may_reach(call, path, joining, is_open) for path in pair):
                return f"{place} branches, and may use it or its layer in another way"
        return None

    def _keeps_together(self, call: Call, pair: tuple[str, str]) -> bool:
        """Of two children that have no other name."""
        parents, _, names = zip(*(path.rpartition(".") for path in pair), strict=True)
        is_plain = all(len(self.paths[self.modules[path]]) == 1 for path in pair)
        code = self._code(self.modules[call.path])
        return is_plain and set(parents) == {call.path} and code.keeps_together(*names)

    def _shared(self, module: nn.Module) -> str | None:
        """The path of the module, or of one around it, if that has more than one parent."""
        while len(parents := self._parents[module]) == 1:
            (module,) = parents
        return repr(min(self.paths[module], default="")) if parents else None

    @functools.cached_property
    def _parents(self) -> dict[nn.Module, set[nn.Module]]:
        """A plain list or dict can hold a child too."""
        found: dict[nn.Module, set[nn.Module]] = defaultdict(set)
        for parent in self.paths:
            for child in leaves(list(vars(parent).values())):
                if isinstance(child, nn.Module) and parent not in child.modules():
                    found[child].add(parent)
        return found

    @functools.cached_property
    def _is_open(self) -> bool:
        return bool(self.branching) or self._takes_flags(self.tape.calls[""])

    def _takes_flags(self, call: Call) -> bool:
        module = self.modules[call.path]
        if is_builtin(type(module)):
            return False
        tensors = {name.partition(".")[0] for name in call.input_names or ()}
        parameters = inspect.signature(module.forward).parameters.values()
        named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters)
        return bool(named - tensors) or (passes_on and self._code(module).branches)

    def _may_reach(self, call: Call, target: str, joining: Call, is_open: bool) -> bool:
        """`joining` is the innermost call that holds the whole pair."""
        joins = call is joining
        code, prefix = self._code(self.modules[call.path]), f"{call.path}." if call.path else ""
        if not (code.branches or is_open):
            return False
        for path in self.paths[self.modules[target]]:
            if not path.startswith(prefix) or path == call.path:
                continue
            parts = path.removeprefix(prefix).split(".")
            if is_open and not code.mentions[parts[0]]:  # It finds its children by other means.
                return True
            if parts[-1].isdigit():  # To index a container, it must first take hold of that.
                if not joins and _may_index(code, path, prefix, joining.path):
                    return True
            elif code.mentions[parts[-1]] > self._own_uses(
                call, parts[-1], target if joins else None
            ):
                return True
        return False

    def _own_uses(self, call: Call, name: str, joined: str | None) -> int:
        """How many mentions of a name the recording explains: the calls of children so named."""
        return max(self._children[call.name][name], 0 if joined is None else 1)

    @functools.cached_property
    def _children(self) -> dict[str | None, Counter[str]]:
        found: dict[str | None, Counter[str]] = defaultdict(Counter)
        for call in self.tape.calls.values():
            found[call.parent][call.path.rpartition(".")[2]] += 1
        return found

    def _code(self, module: nn.Module) -> Code:
        if module not in self._codes:
            self._codes[module] = Code(module, _methods_below(module))
        return self._codes[module]


def _may_index(code: Code, path: str, prefix: str, whole: str) -> bool:
    """Whether the code at `prefix` may get past the module `whole`, on its way to `path`."""
    container = re.sub(r"(\.\d+)+$", "", path)
    is_inside = path.startswith(f"{whole}.")
    harmless = whole.count(".") - container.count(".") if is_inside else -1
    return container.startswith(prefix) and code.goes_deeper(container.rpartition(".")[2], harmless)


def _methods_below(module: nn.Module) -> dict[str, set[Any]]:
    """By name, the methods of its descendants' own classes that it could call past `forward`."""
    found: dict[str, set[Any]] = defaultdict(set)
    for kind in {type(inner) for inner in module.modules() if inner is not module}:
        for name, method in vars(kind).items():
            if name != "forward" and isinstance(method, types.FunctionType):
                found[name].add(method)
    return found
