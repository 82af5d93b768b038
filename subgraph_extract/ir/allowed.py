"""All that a stored graph may call and hold: pure operators, on tensors and numbers.

An operator may overwrite its tensors, and draw random numbers. What is not said here is refused.
"""

import builtins
import functools
import importlib
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import ExtractionError
from ..support.trees import leaves
from . import fake_quant, primitives
from .node import Node

Function = Callable[..., Any]

_C: Any = torch._C
_SPACES: dict[str, Any] = {
    "torch": torch,
    "Tensor": Tensor,
    "F": F,
    "functional": torch.functional,
    **{x: getattr(_C, f"_{x}") for x in ("VariableFunctions", "nn", "linalg", "fft", "special")},
}
"""Where Python has ATen's operators, under their own names."""
_LIBRARIES = {
    "aten": "torch",
    "prims": "torch._prims",
    "quantized_decomposed": "torch.ao.quantization.fx._decomposed",
    "torchvision": "torchvision",
}
"""The module that defines each one's operators."""
_SCHEMA_WORDS = {"Tensor", "bool", "int", "float", "complex", "number", "str", "Device"}
_SCHEMA_WORDS |= {"List", "Optional", "Generator"}  # A generator can only be `None`.

# What Python has beside those operators.
_TORCH = "tensor as_tensor asarray dsmm hsmm spmm saddmm sym_float sym_int sym_ite sym_max sym_min"
_TORCH += " sym_not sym_sqrt _sym_sqrt sym_sum numel"
_METHODS = "bool byte char short int long half bfloat16 float double cfloat cdouble type cpu cuda"
_METHODS += " new new_tensor tolist unique lu dim_order numel"
_BINARY = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_SPECIAL = "neg pos abs invert lt le eq ne ge gt bool int float complex index contains reversed"
_OPERATORS = "add sub mul truediv floordiv mod pow neg pos abs lt le eq ne ge gt and_ or_ xor not_"
_OPERATORS += " invert lshift rshift matmul getitem setitem index truth"
_BUILTINS = "getattr len int float bool abs round min max divmod"
_ATTRIBUTES = ("T", "mT", "H", "mH", "real", "imag", "data", "shape", "ndim", "nbytes")

_NUMBERS = (bool, int, float, complex, torch.SymBool, torch.SymInt, torch.SymFloat)
_OPTIONS = (
    str,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


def function_named(name: str) -> Function:
    if (function := _find(name)) is None:
        raise ExtractionError(
            f"The graph calls {name!r}, which is not a pure operator of this release of torch."
        )
    return function


def name_of(node: Node) -> str:
    """That under which its function is stored."""
    is_operator = type(node.op).__module__ == "torch._ops"
    for name in [f"ops.{node.op}"] if is_operator else _names().get(id(node.op), ()):
        if _find(name) is node.op:
            return name
    raise ExtractionError(
        f"{node.name!r} calls {node.op!r}, which is not one of torch's pure operators."
    )


def check_arguments(node: Node) -> None:
    check_value(node, [x for x in leaves((node.args, node.kwargs)) if not isinstance(x, Node)])
    if node.op is getattr and (len(node.args) != 2 or node.args[1] not in _ATTRIBUTES):
        raise ExtractionError(f"{node.name!r} reads {node.args[1:]}, which a graph may not.")
    if node.op is Tensor.new and node.kwargs.keys() - {"device"}:  # It can take an address.
        raise ExtractionError(f"{node.name!r} may pass new() no keyword but device.")


def check_value(node: Node, value: Any) -> None:
    """Nothing can be called back, because nothing callable is ever at hand."""
    for x in leaves(value):
        if not isinstance(x, (Tensor, *_NUMBERS, *_OPTIONS)):
            raise ExtractionError(
                f"{node.name!r} has a {type(x).__name__}. A graph holds only tensors and numbers."
            )


def check_name(name: str) -> None:
    """A tensor's path becomes attributes, which torch's exporter quotes in the code it writes."""
    if not name.isprintable() or re.search(r"""["'\\]|(^|\.)__\w+__($|\.)""", name):
        raise ExtractionError(f"A tensor or module cannot be stored under the name {name!r}.")


@functools.lru_cache(maxsize=4096)
def _find(name: str) -> Function | None:
    if name in _listed():
        return _listed()[name]
    match name.split("."):
        case ["ops", library, bare] if _pure_overloads(library, bare):
            return getattr(getattr(torch.ops, library), bare)
        case ["ops", library, bare, overload]:
            return _pure_overloads(library, bare).get(overload)
    member = _members().get(name)
    return member if callable(member) and any(map(_is_own_name, _names()[id(member)])) else None


def _is_own_name(name: str) -> bool:
    """Of an allowed function. That may have others, as `F.logsigmoid` is `nn.log_sigmoid`."""
    return name in _listed() or bool(_pure_overloads("aten", name.rpartition(".")[2]))


def _pure_overloads(library: str, name: str) -> dict[str, Function]:
    if library not in _LIBRARIES:
        return {}
    importlib.import_module(_LIBRARIES[library])
    packet = getattr(getattr(torch.ops, library), name, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        return {}
    return {key: op for key in packet.overloads() if _is_pure(op := getattr(packet, key))}


def _is_pure(op: Any) -> bool:
    """It has kernels, as TorchScript's builtins have not. It computes something from tensors, or
    makes tensors from numbers alone: so not from a file's name.
    """

    def words(parts: Any) -> set[str]:
        return {word for part in parts for word in re.findall(r"\w+", str(part.type))}

    schema = op._schema
    taken = words(x for x in schema.arguments if not x.is_out)
    given = words(schema.returns) | ({"Tensor"} if schema.is_mutable else set())
    computes = bool(given) if "Tensor" in taken else "Tensor" in given and "str" not in taken
    return computes and taken | given <= _SCHEMA_WORDS and _C._dispatch_has_kernel(op.name())


@functools.cache
def _listed() -> dict[str, Function]:
    """The functions that have no schema to judge them by."""
    special = [side + x for x in _BINARY.split() for side in ("", "r", "i")] + _SPECIAL.split()
    methods = _METHODS.split() + [f"__{x}__" for x in special]
    rows = [
        ("torch.", torch, _TORCH.split()),
        ("Tensor.", Tensor, methods),
        ("F.", F, _defined_in(F)),
        ("functional.", torch.functional, torch.functional.__all__),
        ("operator.", operator, _OPERATORS.split()),
        ("math.", math, _defined_in(math)),
        ("", builtins, _BUILTINS.split()),
        ("ours.", fake_quant, _defined_in(fake_quant)),
        ("ours.", primitives, _defined_in(primitives)),
    ]
    found = ((prefix + name, space, name) for prefix, space, names in rows for name in names)
    return {key: getattr(space, name) for key, space, name in found if hasattr(space, name)}


def _defined_in(module: Any) -> list[str]:
    """Its public functions."""
    return [
        name
        for name, x in vars(module).items()
        if getattr(x, "__module__", None) == module.__name__
        and not (name.startswith("_") or isinstance(x, type))
    ]


@functools.cache
def _names() -> dict[int, list[str]]:
    """By a function's `id`, all of its names."""
    names: dict[int, list[str]] = {}
    for name, function in (_members() | _listed()).items():
        names.setdefault(id(function), []).append(name)
    return names


@functools.cache
def _members() -> dict[str, Any]:
    return {
        f"{prefix}.{name}": getattr(space, name, None)
        for prefix, space in _SPACES.items()
        for name in dir(space)
    }
