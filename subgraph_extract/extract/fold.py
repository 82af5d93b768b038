"""Folds the batch norms of a whole model."""

import warnings
from typing import Any

from torch import fx, nn

from ..errors import ExtractionError, first_line
from ..ir.graph_model import GraphModel
from ..ir.layers import Match
from ..ir.program import Program
from ..report import Report
from ..support.inputs import Inputs, Model
from ..support.memory import on_out_of_memory, raise_if_out_of_memory
from ..support.models import clone, is_a, is_wrapped_by_nncf, named_modules, set_eval, unwrap
from . import fold_eager, fold_fx
from .extraction import program_of, source_of
from .fold_layer import Unfoldable, check_wiring


@on_out_of_memory("the example's batch size")
def fold_batchnorm(model: Model, example_inputs: Inputs = None) -> nn.Module:
    """A copy of the model, in eval mode, with each foldable batch norm inside its layer.

    The copy's `fold_report` has a row for each batch norm. A warning names those that are left.
    """
    source = source_of(model)
    barred: dict[str, str] = {}
    result, program, folded = _fold(source, example_inputs, barred)
    rows = [{"name": name, "folded": True, "note": ""} for name in folded]
    left = _left(result, program, barred)
    rows += [{"name": name, "folded": False, "note": note} for name, note in left.items()]
    vars(result)["fold_report"] = Report(rows)
    if left:
        lines = "".join(f"\n  {name}: {note}" for name, note in left.items())
        warnings.warn(f"These batch norms were not folded:{lines}", stacklevel=3)
    return result


def _fold(
    source: nn.Module, inputs: Any, barred: dict[str, str]
) -> tuple[nn.Module, Program, list[str]]:
    """Fold in rounds, as a batch norm may follow another. `barred` collects the refusals."""
    model, folded = _copy(source), []
    program = program_of(model, inputs)
    while names := [n for n, match in program.matches.items() if match.norm and n not in barred]:
        model, program, done = _fold_what_works(model, program, names, inputs, barred)
        folded += done
        if not done:
            break
    return model, program, folded


def _fold_what_works(
    model: nn.Module, program: Program, names: list[str], inputs: Any, barred: dict[str, str]
) -> tuple[nn.Module, Program, list[str]]:
    """If the model's code needs something that is gone, find out what by halving."""
    try:
        return _attempt(model, program, names, inputs, barred)
    except ExtractionError as error:
        raise_if_out_of_memory(error)
        rest = [name for name in names if name not in barred]
        if len(rest) == 1 and rest == names:
            barred[rest[0]] = f"the model needs it: {first_line(error)}"
            return model, program, []
    parts = [rest] if rest != names else [rest[: len(rest) // 2], rest[len(rest) // 2 :]]
    done: list[str] = []
    for part in filter(None, parts):
        model, program, more = _fold_what_works(model, program, part, inputs, barred)
        done += more
    return model, program, done


def _attempt(
    model: nn.Module, program: Program, names: list[str], inputs: Any, barred: dict[str, str]
) -> tuple[nn.Module, Program, list[str]]:
    """Fold these layers in a copy, and read the copy again to see that it took."""
    result = _copy(model)
    root = unwrap(result)
    if isinstance(root, GraphModel):
        barred |= dict.fromkeys(
            names, "the model is a fixed graph; export_onnx and accelerate fold it"
        )
        return model, program, []
    folder = fold_fx.Folder if isinstance(root, fx.GraphModule) else fold_eager.Folder
    editor, expected, done = folder(root, program), {}, []  # type: ignore[arg-type]
    for match in (program.matches[name] for name in names):
        try:
            if is_wrapped_by_nncf(root):
                raise Unfoldable("NNCF's hooks are tied to these nodes; fold before you quantize")
            check_wiring(match)
            expected[match.node] = editor.fold(match)
            done.append(_norm_name(match))
        except Unfoldable as reason:
            barred[match.name] = str(reason)
    if not done:
        return model, program, []
    editor.finish()
    try:
        after = program_of(result, inputs)
    except ExtractionError as error:
        raise_if_out_of_memory(error)
        if isinstance(editor, fold_eager.Folder):
            read = editor.attribute_readers(lambda: program_of(result, inputs))
            barred |= {
                name: f"the model needs it: its code reads .{key}" for name, key in read.items()
            }
        raise
    if len(after.matches) != len(program.matches):
        raise ExtractionError("other layers run without it")
    for old, new in zip(program.matches.values(), after.matches.values(), strict=True):
        if old.node in expected and not expected[old.node].is_in(new):
            raise ExtractionError(f"{old.name!r} does not use the tensors that it was given")
        if old.name in barred:
            barred[new.name] = barred[old.name]
    return result, after, done


def _copy(model: nn.Module) -> nn.Module:
    result = clone(model)
    set_eval(list(result.modules()))
    return result


def _norm_name(match: Match) -> str:
    return match.norm[0].call or match.norm[0].name


def _left(model: nn.Module, program: Program, barred: dict[str, str]) -> dict[str, str]:
    left = {_norm_name(m): barred[name] for name, m in program.matches.items() if m.norm}
    for node in program.tape.nodes:
        if "batch_norm" in node.kind and node.depends:  # Else it standardises a weight.
            note = "it does not follow a layer directly and alone, or has no running statistics"
            left.setdefault(node.call or node.name, note)
    for path, module in named_modules(model):
        if is_a(module, "_BatchNorm") and path not in program.tape.calls:
            left[path] = "it did not run on the example inputs"
    return left
