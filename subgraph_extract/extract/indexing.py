"""How deep a function goes into a container of modules, by index or by loop."""

import ast
import inspect
import math
import textwrap
import types


def depth_reached(function: types.FunctionType, attribute: str) -> float:
    """1 for `self.heads[i](x)`. Infinite if it does more with what it finds than to call it."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (OSError, SyntaxError):
        return math.inf
    starts = [x for x in ast.walk(tree) if isinstance(x, ast.Attribute) and x.attr == attribute]
    return max(map(_Uses(tree).depth, starts), default=math.inf)


class _Uses:
    def __init__(self, tree: ast.AST) -> None:
        self.parents = {
            x: parent for parent in ast.walk(tree) for x in ast.iter_child_nodes(parent)
        }
        self.reads = [x for x in self.parents if isinstance(x, ast.Name) and _is_read(x)]
        nested = (x for x in self.parents if isinstance(x, ast.Global | ast.Nonlocal))
        self.outer_names = {name for statement in nested for name in statement.names}

    def depth(self, node: ast.AST, through: frozenset[str] = frozenset()) -> float:
        """Below this expression's value, which came `through` some variables."""
        match parent := self.parents[node]:
            case ast.Call(func=called) if called is node:
                return 0
            case ast.Call(func=ast.Name("len")) | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return 0
            case ast.Subscript(value=container) if container is node and _is_read(parent):
                return 1 + self.depth(parent, through)
            case ast.Assign(targets=[variable]):
                return self._depth_from(variable, through)
        return 1 + self._depth_from(self._loop_variable(node), through)

    def _depth_from(self, variable: ast.AST | None, through: frozenset[str]) -> float:
        if not isinstance(variable, ast.Name) or variable.id in through | self.outer_names:
            return math.inf
        reads = (x for x in self.reads if x.id == variable.id)
        return max((self.depth(x, through | {variable.id}) for x in reads), default=0)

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
