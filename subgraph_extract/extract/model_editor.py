"""Changes a model's tensors and settings, and lists how to change them back."""

import copy
import functools
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..errors import ExtractionError
from ..frontends.fx_graph import is_exported
from ..ir.graph_model import GraphModel
from ..ir.node import Call, Node, Tape
from ..ir.quantizer_call import Setting
from ..support.models import is_a, named_modules, unwrap
from ..support.state import Undo, assign
from .invert import Edits

_FX_NAMES = {
    "scale": "scales",
    "zero_point": "zero_points",
    "qmin": "quant_min",
    "qmax": "quant_max",
}


class ModelEditor:
    def __init__(self, model: Any, undo: Undo) -> None:
        self.model, self.undo = model, undo
        self.is_program = isinstance(model, torch.export.ExportedProgram)
        self.graph_changed: fx.GraphModule | None = None
        self._origins: tuple[Tape | None, dict[int, list[fx.Node]]] = None, {}
        # Inside a wrapper, the inner one.
        self.modules = {} if self.is_program else dict(named_modules(model))

    def tensors(self, edits: Edits) -> None:
        """An exported model shares memory with the one it came from, so it gets new tensors."""
        replace = self.is_program or is_exported(self.model)
        for constant, value in edits.items():
            holder, name = self._holder(constant.name)
            old = holder[name]
            if replace:
                self.undo.append(functools.partial(holder.__setitem__, name, old))
                is_parameter = isinstance(old, nn.Parameter)
                holder[name] = nn.Parameter(value, old.requires_grad) if is_parameter else value
            else:
                self.undo.append(functools.partial(old.data.copy_, old.data.clone()))
                old.data.copy_(value)

    def number(self, tape: Tape, setting: Setting) -> bool:
        """Change an argument that is a plain number, if it is saved with the model."""
        node, key, value = setting
        module = self.modules.get(tape.calls[node.call].path)
        if isinstance(graph := self.modules.get(""), GraphModel):
            self.undo.append(graph.set_argument(node, key, value))
            return key != "levels"
        if key == "levels" and is_a(module, "BaseQuantizer"):
            self._nncf_bits(module, (value - 1).bit_length())
            return True
        if node.kind == "dequantize_blocks" and key in ("qmin", "qmax"):
            holder, name = self._holder(node.args[0].name.removesuffix(".qdata"))
            bits = (value if key == "qmax" else -value - 1).bit_length() + 1
            if not hasattr(holder[name], "target_dtype") or bits > 8:
                return False
            assign(self.undo, holder[name], "target_dtype", getattr(torch, f"int{bits}"))
            return True
        return self._graph_argument(tape, setting)

    def graph(self) -> fx.GraphModule | None:
        module = self.model.graph_module if self.is_program else unwrap(self.model)
        return module if isinstance(module, fx.GraphModule) else None

    def calls_of(self, tape: Tape, node: Node) -> list[fx.Node]:
        """The calls of functions in the model's FX graph, if any, that made a tape's node."""
        if self._origins[0] is not tape:
            self._origins, module = (tape, defaultdict(list)), self.graph()
            for call in module.graph.nodes if module else ():
                if call.op == "call_function" and isinstance(
                    span := tape.aliases.get(call.name), Call
                ):
                    for index in range(span.start, span.stop):
                        self._origins[1][index].append(call)
        return self._origins[1][node.index]

    def swap(self, old: nn.Module, new: nn.Module) -> None:
        for parent, name in self._places[old]:
            self.undo.append(functools.partial(parent._modules.__setitem__, name, old))
            parent._modules[name] = new

    @functools.cached_property
    def _places(self) -> dict[Any, list[tuple[nn.Module, str]]]:
        places = defaultdict(list)
        for parent in self.modules.values():
            for name, child in parent._modules.items():
                places[child].append((parent, name))
        return places

    def edit_graph(self) -> None:
        """Before each change to it."""
        if self.graph_changed is None and (module := self.graph()) is not None:
            self.undo.append(module.recompile)
            self.graph_changed = module

    def _nncf_bits(self, quantizer: Any, bits: int) -> None:
        bits += quantizer.is_half_range
        assign(self.undo, quantizer, "num_bits", bits)
        spec = copy.copy(quantizer._qspec)  # `get_config` saves this.
        spec.num_bits = bits
        assign(self.undo, quantizer, "_qspec", spec)

    def _graph_argument(self, tape: Tape, setting: Setting) -> bool:
        done = False
        for call in self.calls_of(tape, setting.node):
            if (schema := getattr(call.target, "_schema", None)) is not None:
                names = [argument.name for argument in schema.arguments]
                key = setting.key if setting.key in names else _FX_NAMES.get(str(setting.key))
                if key in names and names.index(key) < len(call.args):
                    self.edit_graph()
                    self.undo.append(functools.partial(setattr, call, "args", call.args))
                    call.update_arg(names.index(key), setting.value)
                    if key in ("quant_min", "quant_max") and setting.node.depends:
                        _widen_type(call, names, setting.value)
                    done = True
        return done

    def finish(self) -> None:
        self._origins = None, {}
        if self.graph_changed is not None:
            self.graph_changed.recompile()

    def _holder(self, path: str) -> tuple[Any, str]:
        """The dict that has the tensor at `path`, and its key. It may be in a tensor subclass."""
        parent, _, name = path.rpartition(".")
        holders: list[Any] = []
        if self.is_program:
            holders, name = [self.model.state_dict, self.model.constants], path
        elif parent in self.modules:
            owner = self.modules[parent]
            holders = [owner._parameters, owner._buffers, vars(owner)]
        elif parent:
            outer, key = self._holder(parent)
            holders = [vars(outer[key])]
        for holder in holders:
            if isinstance(holder.get(name), Tensor):
                return holder, name
        raise ExtractionError(f"The model does not keep {path!r} where it can be changed.")


def _widen_type(call: fx.Node, names: list[str], limit: int) -> None:
    """An activation's integers are not stored, so they can have any type."""
    if "dtype" in names[: len(call.args)]:
        kind = torch.iinfo(call.args[names.index("dtype")])  # type: ignore[arg-type]
        if not kind.min <= limit <= kind.max:
            call.update_arg(names.index("dtype"), torch.int32)
