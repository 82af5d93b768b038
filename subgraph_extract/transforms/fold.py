"""Folds the batch norms of a whole model."""

from __future__ import annotations

import warnings
from typing import Any

from torch import fx, nn

from ..errors import ExtractionError
from ..extraction import Graph, source_of, view
from ..frontends.models import NNCF_HOOKS, clone, is_a, named_modules, unwrap
from ..matching.layers import Match
from ..report import Report
from . import fold_eager, fold_fx
from .refit import Unfoldable, check_wiring


def fold_batchnorm(model: Any, example_inputs: Any = None) -> nn.Module:
    """A copy of the model, in eval mode, with each foldable batch norm inside its layer.

    The copy's `fold_report` has a row for each batch norm. A warning names those that are left.
    """
    source = source_of(model)
    barred: dict[str, str] = {}
    result, graph, folded = _fold(source, example_inputs, barred)
    rows = [{"name": name, "folded": True, "note": ""} for name in folded]
    left = _left(result, graph, barred)
    rows += [{"name": name, "folded": False, "note": note} for name, note in left.items()]
    vars(result)["fold_report"] = Report(rows)
    if left:
        lines = "".join(f"\n  {name}: {note}" for name, note in left.items())
        warnings.warn(f"These batch norms were not folded:{lines}", stacklevel=2)
    return result


def _fold(
    source: nn.Module, inputs: Any, barred: dict[str, str]
) -> tuple[nn.Module, Graph, list[str]]:
    """Fold in rounds, as a batch norm may follow another. `barred` collects the refusals."""
    model, folded = _copy(source), []
    graph = view(model, inputs)
    while names := [n for n, match in graph._matches.items() if match.norm and n not in barred]:
        try:
            model, graph, done = _attempt(model, graph, names, inputs, barred)
        except ExtractionError:  # The model's code needs something that is gone. Find out what.
            done = []
            for name in names:
                try:
                    model, graph, one = _attempt(model, graph, [name], inputs, barred)
                    done += one
                except ExtractionError as error:
                    barred[name] = f"the model needs it: {str(error).splitlines()[0]}"
        folded += done
        if not done:
            break
    return model, graph, folded


def _attempt(
    model: nn.Module, graph: Graph, names: list[str], inputs: Any, barred: dict[str, str]
) -> tuple[nn.Module, Graph, list[str]]:
    """Fold these layers in a copy, and read the copy again to see that it took."""
    result = _copy(model)
    root = unwrap(result)
    folder = fold_fx.Folder if isinstance(root, fx.GraphModule) else fold_eager.Folder
    editor, expected, done = folder(root, graph), {}, []  # type: ignore[arg-type]
    for match in (graph._matches[name] for name in names):
        try:
            if NNCF_HOOKS in root._modules or is_a(root, "NNCFNetwork"):
                raise Unfoldable("NNCF's hooks are tied to these nodes; fold before you quantize")
            check_wiring(match)
            expected[match.node] = editor.fold(match)
            done.append(_norm_name(match))
        except Unfoldable as reason:
            barred[match.name] = str(reason)
    if not done:
        return model, graph, []
    editor.finish()
    after = view(result, inputs)
    if len(after._matches) != len(graph._matches):
        raise ExtractionError("other layers run without it")
    for old, new in zip(graph._matches.values(), after._matches.values(), strict=True):
        if old.node in expected and not expected[old.node].is_in(new):
            raise ExtractionError(f"{old.name!r} does not use the tensors that it was given")
        if old.name in barred:
            barred[new.name] = barred[old.name]
    return result, after, done


def _copy(model: nn.Module) -> nn.Module:
    result = clone(model)
    for module in result.modules():
        module.training = False
    return result


def _norm_name(match: Match) -> str:
    return match.norm[0].call or match.norm[0].name


def _left(model: nn.Module, graph: Graph, barred: dict[str, str]) -> dict[str, str]:
    left = {_norm_name(m): barred[name] for name, m in graph._matches.items() if m.norm}
    for node in graph._tape.nodes:
        if "batch_norm" in node.kind:
            note = "it does not follow a layer directly and alone, or has no running statistics"
            left.setdefault(node.call or node.name, note)
    for path, module in named_modules(model):
        if is_a(module, "_BatchNorm") and path not in graph._tape.calls:
            left[path] = "it did not run on the example inputs"
    return left
