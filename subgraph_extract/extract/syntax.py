"""Reads in a function's source what it can do with a module, on any way through it."""

import ast
import inspect
import math
import textwrap
import types

_SETTINGS = {"stride", "kernel_size", "dilation", "padding", "groups"}
"""Of a convolution. Folding leaves them as they are."""


class Syntax:
    """Without its source, a function may do anything."""

    def __init__(self, function: types.FunctionType) -> None:
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
        except (OSError, SyntaxError):
            tree = ast.parse("")
        self.function = function
        self.parents = {x: node for node in ast.walk(tree) for x in ast.iter_child_nodes(node)}
        shared = (x for x in self.parents if isinstance(x, ast.Global | ast.Nonlocal))
        self.outer_names = {name for statement in shared for name in statement.names}

    def depth_in(self, container: str) -> float:
        """1 for `self.heads[i](x)`. Infinite if it does more with what it finds than to call it."""
        return max(map(self._depth, self._mentions(container)), default=math.inf)

    def keeps_together(self, layer: str, norm: str) -> bool:
        """Whether these attributes are only called as a pair, with nothing kept from between."""
        mentions = {*self._mentions(layer), *self._mentions(norm)}
        for first in self._mentions(layer):
            if second := self._only_reader(self.parents[first], layer, norm):
                mentions -= {first, second}
        return bool(self.parents) and all(map(self._is_only_looked_at, mentions))

    def _mentions(self, attribute: str) -> list[ast.AST]:
        return [x for x in self.parents if isinstance(x, ast.Attribute) and x.attr == attribute]

    def _reads(self, variable: str) -> list[ast.AST]:
        names = (x for x in self.parents if isinstance(x, ast.Name))
        return [x for x in names if x.id == variable and _is_read(x)]

    def _only_reader(self, call: ast.AST, layer: str, norm: str) -> ast.AST | None:
        """The norm in `self.bn(self.conv(x))`, or in `x = self.conv(x)` and `x = self.bn(x)`."""
        if not ast.unparse(call).startswith(f"self.{layer}("):
            return None
        match parent := self.parents[call]:
            case ast.Call(func=reader, args=[_], keywords=[]):
                return reader if ast.unparse(reader) == f"self.{norm}" else None
            case ast.Assign(targets=[ast.Name(x)]) if following := self._following(parent):
                is_there = f"self.{norm}", f"self.{norm} is not None"
                if isinstance(following, ast.If) and ast.unparse(following.test) in is_there:
                    following = following.body[0]
                if ast.unparse(following) == f"{x} = self.{norm}({x})":
                    return next(y for y in ast.walk(following) if isinstance(y, ast.Attribute))
        return None

    def _following(self, statement: ast.AST) -> ast.AST | None:
        blocks = (x for _, x in ast.iter_fields(self.parents[statement]) if isinstance(x, list))
        block = next(x for x in blocks if statement in x)
        return next(iter(block[block.index(statement) + 1 :]), None)

    def _is_only_looked_at(self, node: ast.AST, may_pass_on: bool = True) -> bool:
        match self.parents[node]:
            case ast.If() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return True
            case ast.Attribute(attr=name):
                return name in _SETTINGS
            case ast.Call(func=ast.Name(name), args=given) if may_pass_on and node in given:
                helper = self.function.__globals__.get(name)
                is_plain = not any(isinstance(x, ast.Starred) for x in given)
                if is_plain and isinstance(helper, types.FunctionType):
                    return Syntax(helper)._only_looks_at(given.index(node))
        return False

    def _only_looks_at(self, position: int) -> bool:
        code = self.function.__code__
        reads = self._reads(code.co_varnames[position]) if position < code.co_argcount else []
        return bool(reads) and all(self._is_only_looked_at(x, may_pass_on=False) for x in reads)

    def _depth(self, node: ast.AST, through: frozenset[str] = frozenset()) -> float:
        """Below this expression's value, which came `through` some variables."""
        match parent := self.parents[node]:
            case ast.Call(func=called) if called is node:
                return 0
            case ast.Call(func=ast.Name("len")) | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return 0
            case ast.Subscript(value=container) if container is node and _is_read(parent):
                return 1 + self._depth(parent, through)
            case ast.Assign(targets=[variable]):
                return self._depth_from(variable, through)
        return 1 + self._depth_from(self._loop_variable(node), through)

    def _depth_from(self, variable: ast.AST | None, through: frozenset[str]) -> float:
        if not isinstance(variable, ast.Name) or variable.id in through | self.outer_names:
            return math.inf
        reads = self._reads(variable.id)
        return max((self._depth(x, through | {variable.id}) for x in reads), default=0)

    def _loop_variable(self, node: ast.AST) -> ast.AST | None:
        """The one that takes this expression's items."""
        match parent := self.parents[node]:
            case ast.For() | ast.comprehension() if parent.iter is node:
                return parent.target
            case ast.Call(func=ast.Name("enumerate" | "zip" as name)):
                items: list[ast.AST | None] = [*parent.args] if name == "zip" else [None, node]
                targets = getattr(self._loop_variable(parent), "elts", [])
                is_plain = not any(isinstance(x, ast.Starred) for x in (*items, *targets))
                if is_plain and len(targets) == len(items) and node in items:
                    return targets[items.index(node)]
        return None


def _is_read(node: ast.Name | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Load)
