"""The vocabulary: one spelling for each call that matching reads, and facts about the rest."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from . import fake_quant
from .node import Node
from .quantizer_kinds import FORMATS

CONVOLUTIONS = {f"conv{rank}d" for rank in (1, 2, 3)}
TRANSPOSED = {f"conv_transpose{rank}d" for rank in (1, 2, 3)}
LAYERS = CONVOLUTIONS | TRANSPOSED | {"linear"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "native_dropout"}
DROPOUTS |= {"feature_dropout", "feature_alpha_dropout"}
CASTS = {"to", "type", "type_as", "to_copy", "float", "double", "half", "bfloat16", "cpu", "cuda"}
COPIES = {"clone", "contiguous", "alias", "detach", "lift_fresh_copy", "as_subclass"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "t"}
RESHAPES |= {"transpose", "unsafe_view", "view_as", "reshape_as"}
SELECTIONS = {"getitem", "slice", "select", "narrow", "split", "split_with_sizes", "chunk", "flip"}
PRODUCTS = {"matmul", "rmatmul", "mm", "addmm"}
"""These are recorded as layers, where one side is a constant matrix."""
GATES: dict[str, Callable[..., Any]] = {"silu": torch.sigmoid, "hardswish": F.hardsigmoid}
"""These activations are their input times a gate."""
HELPER = "as_"
"""Starts the label of a node that the recorder added."""
QUANTIZERS = set(FORMATS)
KNOWN = LAYERS | QUANTIZERS | DROPOUTS | {"batch_norm", "embedding", "pad"}
"""Python functions that write nothing but what `written` says."""

_RANDOM = {"rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"}
_RANDOM |= {"bernoulli", "multinomial", "normal", "poisson", "uniform", "exponential", "random"}
_RANDOM |= {"gumbel_softmax", "cauchy", "geometric", "log_normal", "standard_gamma", "binomial"}
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift matmul"
_IN_PLACE = {f"i{name}": name for name in _AUGMENTED.split()}
_SYNONYMS = {"multiply": "mul", "truediv": "div", "divide": "div", "true_divide": "div"}
_SYNONYMS |= {"subtract": "sub", "radd": "add", "rmul": "mul", "clip": "clamp", "sym_size": "size"}
_STANDALONE = ("torch", "_operator", "operator", "builtins", "math", __name__.partition(".")[0])
_STATE = ("running_min", "running_max", "scale", "zero_point")


class NormalizedCall(NamedTuple):
    """A call in our vocabulary. The tensor that it acts on is `args[0]`."""

    kind: str
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def raw_name(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__).partition(".")[0]


@functools.cache
def _kind(name: str) -> tuple[str, bool]:
    """A name without its underscores, and whether they said that it works in place."""
    bare = name.strip("_")
    suffixed = name.endswith("_") and not name.endswith("__")
    in_place = suffixed or bare in _IN_PLACE or bare == "setitem"
    bare = _IN_PLACE.get(bare, bare)
    return _SYNONYMS.get(bare, bare), in_place and name not in ("requires_grad_", "and_", "or_")


def normalize_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> NormalizedCall:
    """Rewrite a call, however it was made, in the form that later stages expect."""
    if isinstance(function, torch.nn.Module):
        return NormalizedCall("module", function, args, kwargs)
    name = raw_name(function)
    if name == "__get__":
        return NormalizedCall("getattr", getattr, (args[0], function.__self__.__name__), {})  # type: ignore[attr-defined]
    kind, _ = _kind(name)
    if name in ("__getitem__", "__setitem__"):
        return NormalizedCall(kind, getattr(operator, kind), args, kwargs)
    if kind in _NORMALIZERS and (normalized := _NORMALIZERS[kind](function, kind, args, kwargs)):
        return normalized
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
    return NormalizedCall(kind, function, args, kwargs)


def written(call: NormalizedCall) -> list[Any]:
    """The arguments that a call overwrites."""
    kind, op, args, kwargs = call
    if kind == "batch_norm":
        return [kwargs["running_mean"], kwargs["running_var"]] if kwargs.get("training") else []
    if kind == "fused_moving_avg_obs_fake_quant":
        return [kwargs[name] for name in _STATE]
    if op is F.embedding and kwargs.get("max_norm") is not None:
        return [args[1]]
    if schema := getattr(op, "_schema", None):
        pairs = enumerate(schema.arguments)
        changed = [(i, a.name) for i, a in pairs if a.alias_info and a.alias_info.is_write]
        return [args[i] if i < len(args) else kwargs.get(name) for i, name in changed]
    if kwargs.get("out") is not None:
        return [kwargs["out"]]
    if kind in DROPOUTS and not _drops(args, kwargs):
        return []
    in_place = _kind(raw_name(op))[1] or kwargs.get("inplace") or getattr(op, "inplace", False)
    return list(args[:1]) if in_place else []


@functools.cache
def may_alias(kind: str) -> bool:
    """Whether a call that was not run might return a view of its first argument."""
    if kind in {"getitem", "getattr", "module"} | CASTS | DROPOUTS:
        return True
    packet: Any = getattr(torch.ops.aten, kind, None)
    overloads = [getattr(packet, name) for name in getattr(packet, "overloads", list)()]
    return any(
        r.alias_info and not r.alias_info.is_write for o in overloads for r in o._schema.returns
    )


def is_normalized(node: Node) -> bool:
    """Whether a layer or batch norm is the float one. The int8 kernels have the same names."""
    return "weight" in node.kwargs


def label_of(node: Node) -> str:
    """The name of the call that the source made."""
    return node.name.split("/")[-2].strip("_")


def describes(node: Node) -> bool:
    """Whether a call that was not run gives a fact about a tensor, not values from it."""
    if node.kind == "getattr":
        return node.args[1] in ("shape", "ndim", "dtype", "device")
    return node.kind in ("size", "dim", "numel", "len")


def is_random(call: NormalizedCall | Node) -> bool:
    return call.kind in _RANDOM or (call.kind in DROPOUTS and _drops(call.args, call.kwargs))


def is_identity(node: Node) -> bool:
    """Whether a node has the very values of its first argument."""
    if node.kind in CASTS:
        return node.dtype is not None and node.dtype == node.args[0].dtype
    return node.kind in COPIES or (node.kind in DROPOUTS and not is_random(node))


def clip_bounds(node: Node) -> tuple[float, float] | None:
    """Of a ReLU, or of a clamp to plain numbers."""
    defaults = {"relu": (0, None), "relu6": (0, 6), "hardtanh": (-1, 1), "clamp": (None, None)}
    if node.kind not in defaults:
        return None
    bounds = list(defaults[node.kind])
    if node.kind in ("hardtanh", "clamp"):
        bounds[: len(node.args[1:3])] = node.args[1:3]
        keys = ("min_val", "max_val") if node.kind == "hardtanh" else ("min", "max")
        bounds = [node.kwargs.get(key, x) for key, x in zip(keys, bounds, strict=True)]
    if not all(isinstance(x, int | float | None) for x in bounds):
        return None
    return (
        -math.inf if bounds[0] is None else bounds[0],
        math.inf if bounds[1] is None else bounds[1],
    )


def is_foreign(node: Node) -> bool:
    """Whether a call is a toolkit's own, and would not run without that."""
    module = getattr(node.op, "__module__", None) or "torch"
    return module.partition(".")[0] not in _STANDALONE or module.endswith(".torchao")


def _drops(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    bound = {"p": 0.5, "training": True, **dict(zip(("p", "training"), args[1:], strict=False))}
    bound.update(kwargs)
    return bool(bound["p"] and bound.get("train", bound["training"]))


def _bind(names: str, args: tuple[Any, ...], kwargs: dict[str, Any], **defaults: Any) -> Any:
    """Name the arguments. The first is returned apart."""
    first = names.split()[0]
    bound = {**defaults, **dict(zip(names.split(), args, strict=False)), **kwargs}
    return bound.pop(first), bound


def _layer(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall | None:
    if str(function).startswith(("quantized.", "onednn.")):
        return None
    names, defaults = "input weight bias", dict[str, Any](bias=None)
    geometry = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
    if kind in CONVOLUTIONS:
        names, defaults = f"{names} stride padding dilation groups", defaults | geometry
    elif kind in TRANSPOSED:
        names += " stride padding output_padding groups dilation"
        defaults = defaults | geometry | {"output_padding": 0}
    x, bound = _bind(names, args, kwargs, **defaults)
    for key in ("stride", "padding", "dilation", "output_padding"):
        if key in bound and not isinstance(bound[key], str | Node):
            sizes = tuple(bound[key]) if isinstance(bound[key], list | tuple) else (bound[key],)
            bound[key] = sizes * int(kind[-2]) if len(sizes) == 1 else sizes
    return NormalizedCall(kind, getattr(F, kind), (x,), bound)


def _convolution(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall | None:
    names = "input weight bias stride padding dilation transposed output_padding groups"
    x, bound = _bind(names, args[:9], kwargs)
    if bound["weight"].shape is None:
        return None
    rank = len(bound["weight"].shape) - 2
    if bound.pop("transposed"):
        return _layer(function, f"conv_transpose{rank}d", (x,), bound)
    del bound["output_padding"]
    return _layer(function, f"conv{rank}d", (x,), bound)


def _batch_norm(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall | None:
    if str(function).startswith("quantized."):
        return None
    names = "input weight bias running_mean running_var training momentum eps"
    if getattr(function, "__module__", None) == F.__name__:
        names = "input running_mean running_var weight bias training momentum eps"
    defaults = {"weight": None, "bias": None, "training": False, "momentum": 0.1, "eps": 1e-5}
    x, bound = _bind(names, args, kwargs, **defaults)
    bound.pop("cudnn_enabled", None)
    return NormalizedCall(kind, F.batch_norm, (x,), bound)


def _pad(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall:
    names = "input pad value" if kind == "constant_pad_nd" else "input pad mode value"
    mode = {"reflection": "reflect", "replication": "replicate"}.get(kind.split("_")[0], "constant")
    x, bound = _bind(names, args, kwargs, mode=mode, value=None)
    return NormalizedCall("pad", F.pad, (x,), bound)


def _nncf_quantizer(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall | None:
    if not function.__module__.startswith("nncf."):
        return None
    learned = "scale" if kind == "symmetric_quantize" else "input_low input_range"
    x, bound = _bind(f"input levels level_low level_high {learned} eps skip", args, kwargs)
    if bound.pop("skip", False):
        return NormalizedCall("clone", torch.clone, (x,), {})
    return NormalizedCall(kind, getattr(fake_quant, kind), (x,), bound)


def _torch_quantizer(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall | None:
    axis = "axis" if "channel" in kind else ""
    if str(function).startswith("quantized_decomposed."):
        kind = kind.partition("_")[0]
        x, bound = _bind(f"input scale zero_point {axis} qmin qmax dtype", args, kwargs)
        return NormalizedCall(kind, getattr(fake_quant, kind), (x,), bound)
    if kind.startswith("fake"):
        x, bound = _bind(f"input scale zero_point {axis} quant_min quant_max", args, kwargs)
        return NormalizedCall(kind, getattr(torch, kind), (x,), bound)
    return None


def _torchao_dequantize(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall | None:
    names = "input block_size scale zero_point input_dtype quant_min quant_max output_dtype"
    x, bound = _bind(
        names, args, kwargs, quant_min=None, quant_max=None, output_dtype=torch.float32
    )
    if bound["input_dtype"] not in (torch.int8, torch.uint8) or x.depends:
        return None
    limits = torch.iinfo(bound.pop("input_dtype"))
    qmin, qmax = bound.pop("quant_min"), bound.pop("quant_max")
    bound["qmin"], bound["qmax"] = (limits.min, limits.max) if qmin is None else (qmin, qmax)
    bound["dtype"] = bound.pop("output_dtype")
    return NormalizedCall("dequantize_blocks", fake_quant.dequantize_blocks, (x,), bound)


def _observing_quantizer(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall:
    names = f"input observer_on fake_quant_on {' '.join(_STATE)} averaging_const"
    names += " quant_min quant_max ch_axis per_row_fake_quant symmetric_quant"
    x, bound = _bind(names, args, kwargs, per_row_fake_quant=False)
    return NormalizedCall(kind, torch.fused_moving_avg_obs_fake_quant, (x,), bound)


def _cast_like(function: Any, kind: str, args: Any, kwargs: Any) -> NormalizedCall | None:
    """`weight.type_as(x)` reads nothing of `x` but its type and device."""
    if len(args) == 2 and isinstance(args[1], Node) and args[1].dtype and not args[0].depends:
        place = (args[1].device, args[1].dtype) if args[1].device else (args[1].dtype,)
        return NormalizedCall("to", torch.Tensor.to, (args[0], *place), {})
    return None


_NORMALIZERS: dict[str, Callable[[Any, str, Any, Any], NormalizedCall | None]] = {
    **dict.fromkeys(LAYERS, _layer),
    "convolution": _convolution,
    "batch_norm": _batch_norm,
    **dict.fromkeys(["pad", "constant_pad_nd"], _pad),
    **{f"{mode}_pad{rank}d": _pad for mode in ("reflection", "replication") for rank in (1, 2, 3)},
    **dict.fromkeys(["symmetric_quantize", "asymmetric_quantize"], _nncf_quantizer),
    **{
        template.format(scope): _torch_quantizer
        for template in ("quantize_per_{}", "dequantize_per_{}", "fake_quantize_per_{}_affine")
        for scope in ("tensor", "channel")
    },
    "dequantize_affine": _torchao_dequantize,
    "fused_moving_avg_obs_fake_quant": _observing_quantizer,
    **dict.fromkeys(["to", "type_as"], _cast_like),
}
