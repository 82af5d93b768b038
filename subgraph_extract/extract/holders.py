"""Switches a quantizer off, or replaces it, in the module or the FX node that holds it."""

import functools
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..errors import ExtractionError
from ..ir import fake_quant, ops
from ..ir.graph_model import GraphModel
from ..ir.grid import Grid
from ..ir.node import Tape
from ..ir.quantizer_call import QuantizerCall
from ..ir.quantizers import QuantizerMatch
from ..support.models import is_a, unwrap
from .model_editor import ModelEditor
from .placing import quantizer_tensors


class FakeQuantizer(nn.Module):
    """Takes the place of a module that cannot hold a grid, and keeps its quantizer's name."""

    def __init__(self, name: str, grid: Grid, is_trainable: bool) -> None:
        super().__init__()
        self.given: Any = {"axis": grid.axis, "group_size": grid.group_size, "name": name}
        for key, tensor in quantizer_tensors(grid).items():
            self.register_buffer(key, tensor)
        if is_trainable:
            self.scale: Tensor = nn.Parameter(self.scale)
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        tensors: Any = {key: getattr(self, key) for key in ("scale", "zero_point", "limits")}
        return fake_quant.placed_quantize(x, **tensors, **self.given)


def replace(
    editor: ModelEditor, match: QuantizerMatch, grid: Grid | None, swaps_modules: bool
) -> None:
    """At each of its sites. Unless it `swaps_modules`, the `state_dict` keeps its keys."""
    for site in dict.fromkeys(match.sites):
        if site.source is None:
            raise _not_held(match, "only its integers are stored")
        if grid is None and (
            _turn_off(editor, match.tape, site) or _bypass(editor, match.tape, site)
        ):
            continue
        module = _module_of(editor, match.tape, site)
        if module is None or not swaps_modules:
            raise _not_held(match, "no module of its own holds it")
        new = nn.Identity() if grid is None else FakeQuantizer(match.name, grid, match.is_trainable)
        editor.swap(module, new.eval())


def _turn_off(editor: ModelEditor, tape: Tape, site: QuantizerCall) -> bool:
    """By a switch that the toolkit saves with the model."""
    model, module = unwrap(editor.model), editor.modules.get(tape.calls[site.node.call].path)
    if isinstance(model, GraphModel) and site.node.kind in ("placed_quantize", "token_quantize"):
        editor.undo.append(model.set_argument(site.node, "name", None))
        return True
    for kind, name in (("BaseQuantizer", "enabled"), ("FakeQuantizeBase", "fake_quant_enabled")):
        if is_a(module, kind):
            switch = getattr(module, name)
            editor.undo.append(functools.partial(switch.copy_, switch.clone()))
            switch.zero_()
            return True
    return False


def _bypass(editor: ModelEditor, tape: Tape, site: QuantizerCall) -> bool:
    """Its nodes stay in the graph, unread, so that those after them keep their numbers."""
    names = {node: ops.raw_name(node.target) for node in editor.calls_of(tape, site.node)}
    found = [node for node, name in names.items() if "quantize" in name or "fake_quant" in name]
    for node in found:
        source: Any = node.args[0]
        if ops.raw_name(node.target).startswith("dequantize"):
            source = source.args[0]
        copy = _copy_after(editor, node, source)
        for user in list(node.users):
            editor.undo.append(functools.partial(user.replace_input_with, copy, node))
            user.replace_input_with(node, copy)
    return bool(found)


def _copy_after(editor: ModelEditor, node: fx.Node, source: fx.Node) -> fx.Node:
    """A reader may overwrite what it gets."""
    editor.edit_graph()
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(torch.ops.aten.clone.default, (source,))
    copy.meta = dict(node.meta)
    editor.undo.append(functools.partial(node.graph.erase_node, copy))
    return copy


def _module_of(editor: ModelEditor, tape: Tape, site: QuantizerCall) -> nn.Module | None:
    """The module whose whole work this site is."""
    call = tape.calls[site.node.call]
    inside = [x for x in tape.nodes[call.start : call.stop] if x.depends == site.node.depends]
    is_whole = site.source not in call and (not site.node.depends or inside[-1] is site.node)  # type: ignore[operator]
    module = editor.modules.get(call.path) if call.path and is_whole else None
    is_graph = isinstance(unwrap(editor.model), GraphModel)
    return (
        None if is_graph or module is None or any(x.kind in ops.LAYERS for x in inside) else module
    )


def _not_held(match: QuantizerMatch, reason: str) -> ExtractionError:
    return ExtractionError(
        f"{match.name!r} cannot be changed so in the model itself: {reason}. "
        f"place(model, example_inputs, {{{match.name!r}: ...}}) returns a model in which it is."
    )
