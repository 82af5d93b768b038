"""For each format of quantizer: how it computes its grid, and how it stores another."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from . import fake_quant, ops
from .interpreter import evaluate
from .node import Node, constants_of
from .primitives import after
from .quantizer_call import Parameters, QuantizerCall, Setting
from .quantizer_kinds import FORMATS, Format, is_float8
from .rounding import skips_integers

DYNAMIC = "its range follows its input, because it is dynamic or its observer is on"


def known_site(node: Node) -> QuantizerCall | None:
    """`None` for any other call, and for a quantizer that is switched off."""
    if node.op is None or not node.args:
        return None
    if node.kind in ops.CASTS:
        return _float8(node)
    if (read := _READERS.get(FORMATS.get(node.kind, Format.TO_INTEGERS))) is None:
        return None
    if (first := _earlier_call(node)) and (same := known_site(first)) and same.parameters:
        return dataclasses.replace(same, node=node, source=node.args[0])
    if any(source.depends for source in node.inputs if source is not node.args[0]):
        return QuantizerCall(node, _float_source(node), None, DYNAMIC, identity=node)
    site = read(node)
    if site is not None and site.identity is None:
        site.identity = identity_of(node, [x for x in node.inputs if x is not node.args[0]])
    return site


def _earlier_call(node: Node) -> Node | None:
    """Of the same observing quantizer. It writes its scale again, even if its observer is off."""
    scale = node.kwargs.get("scale") if FORMATS[node.kind] is Format.OBSERVING else None
    writer = scale.args[1] if scale is not None and scale.kind == "after" else None
    return writer if writer is not None and writer.kind == node.kind else None


def identity_of(node: Node, parameters: list[Any]) -> Hashable:
    """The tensors that hold a quantizer's parameters, or else the module that it is."""
    held = frozenset(c for x in parameters if isinstance(x, Node) for c in constants_of(x))
    numbers = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float)]
    module = node.call.partition("@")[0]
    return held or ((module, *numbers) if module else node)


def _float_source(node: Node) -> Node | None:
    source = node.args[0]
    if not node.kind.startswith("dequantize"):
        return source
    return source.args[0] if source.kind.startswith("quantize") and source.op else None


def _listed(values: Any, axis: int | None, node: Node) -> Tensor:
    """A flat list along `axis`, shaped to broadcast."""
    values = torch.as_tensor(0 if values is None else values)
    if axis is None or values.numel() == 1:
        return values.reshape(())
    rank = len(node.shape) if node.shape else axis + 1
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank))


def _plain(node: Node, keys: tuple[Any, ...], axis: int | None, given: Any) -> QuantizerCall:
    """A call that takes scale, zero point and limits as they are, under these keys."""
    scale, zero, qmin, qmax = (given[key] for key in keys)
    parameters = Parameters(_listed(scale, axis, node), _listed(zero, axis, node), qmin, qmax)

    def settings(new: Parameters) -> list[Setting]:
        return [Setting(node, key, value) for key, value in zip(keys, new, strict=True)]

    return QuantizerCall(node, _float_source(node), parameters, settings=settings)


def _placed(node: Node) -> QuantizerCall | None:
    given = evaluate(node.kwargs)
    if given["name"] is None:
        return None
    axis, size = given["axis"], given["group_size"]
    scale, zero = (
        given[key] if size else _listed(given[key], axis, node) for key in ("scale", "zero_point")
    )

    def settings(new: Parameters) -> list[Setting]:
        values = {"scale": new.scale, "zero_point": new.zero, "limits": torch.tensor(new[2:])}
        return [Setting(node, key, value) for key, value in values.items()]

    blocks = size and tuple(size if n == axis else 1 for n in range(scale.dim()))
    parameters = Parameters(scale, zero, *given["limits"].tolist())
    return QuantizerCall(
        node, node.args[0], parameters, settings=settings, blocks=blocks, name=given["name"]
    )


def _nncf(node: Node) -> QuantizerCall:
    given = evaluate(node.kwargs)
    qmin, qmax, eps = given["level_low"], given["level_low"] + given["levels"] - 1, given["eps"]
    if node.kind == "signed_scale_quantize":
        low, span = fake_quant.signed_scale_range(given["scale"], qmin, given["level_high"], eps)
    elif "scale" in given:
        low, span = fake_quant.symmetric_range(
            given["scale"].abs() + eps, qmin, given["level_high"]
        )
    else:
        width = given["input_range"].abs() + eps
        low, span = fake_quant.asymmetric_range(given["input_low"], width, given["levels"])
    step = span / (qmax - qmin)
    parameters = Parameters(step, qmin + torch.round(-low / step), qmin, qmax)

    def settings(new: Parameters) -> list[Setting]:
        values: dict[str, Any] = {"levels": new.qmax - new.qmin + 1}
        if node.kind == "signed_scale_quantize":
            values["scale"] = new.scale * -new.qmin * torch.where(new.zero == 0, 1, -1)
        elif "scale" in given:
            values["scale"] = new.scale * new.qmax - eps
        else:
            values["input_low"] = new.scale * (new.qmin - new.zero)
            values["input_range"] = new.scale * (new.qmax - new.qmin) - eps
        return [Setting(node, key, value) for key, value in values.items()]

    counts_in = torch.float32 if node.kind == "signed_scale_quantize" else node.dtype
    skips = skips_integers(torch.finfo(counts_in or torch.float32).eps, given["levels"])
    return QuantizerCall(node, node.args[0], parameters, settings=settings, skips=skips)


def _fake_quantize(node: Node) -> QuantizerCall:
    given = evaluate(node.kwargs)
    return _plain(node, ("scale", "zero_point", "quant_min", "quant_max"), given.get("axis"), given)


def _learnable(node: Node) -> QuantizerCall:
    given = dict(enumerate(evaluate(node.args[1:]), 1))
    keys, axis = ((1, 2, 4, 5), given[3]) if "channel" in node.kind else ((1, 2, 3, 4), None)
    given[2] = given[2].round().clamp(given[keys[2]], given[keys[3]])
    return _plain(node, keys, axis, given)


def _observing(node: Node) -> QuantizerCall | None:
    given = evaluate(node.kwargs)
    if not given["fake_quant_on"]:
        return None
    if given["observer_on"] and node.depends:
        return QuantizerCall(node, node.args[0], None, DYNAMIC)
    axis = given["ch_axis"] if given["per_row_fake_quant"] else None
    # It computes its parameters from the running range at every call, even with its observer off.
    source = node.args[0]
    if node.depends:
        sizes = (
            [1] if axis is None else [n if i == axis else 1 for i, n in enumerate(node.shape or ())]
        )
        x = given["scale"].new_zeros(sizes)
    else:
        x = evaluate(source)
    for key in ("scale", "zero_point"):
        pair = node.kwargs[key], node
        written = Node(node.index + 1, key, "after", after, pair, inputs=pair)
        given[key] = evaluate(written, {source: x})
    site = _plain(node, ("scale", "zero_point", "quant_min", "quant_max"), axis, given)
    parameters: Any = site.settings

    def settings(new: Parameters) -> list[Setting]:
        ends = {"running_min": new.qmin, "running_max": new.qmax}
        running = [Setting(node, key, (end - new.zero) * new.scale) for key, end in ends.items()]
        return parameters(new) + running

    site.settings = None if given["observer_on"] else settings
    return site


def _dequantize(node: Node) -> QuantizerCall | None:
    """PT2E's pair of calls, of which the first may have been folded into stored integers."""
    if node.op is not fake_quant.dequantize:
        return _quantized_tensor(node)
    given, keys = evaluate(node.kwargs), ("scale", "zero_point", "qmin", "qmax")
    site = _plain(node, keys, given.get("axis"), given)
    site.integers = node.args[0]
    calls = [node] if site.source is None else [node, node.args[0]]
    site.settings = lambda new: [
        Setting(call, key, value) for call in calls for key, value in zip(keys, new, strict=True)
    ]
    if node.depends and not isinstance(given["scale"], Tensor):
        # Converting leaves no trace of a shared observer but the numbers themselves.
        site.identity = tuple(given[key] for key in keys)
    elif not isinstance(given["scale"], Tensor):
        site.identity = site.source or site.integers
    return site


def _quantized_tensor(node: Node) -> QuantizerCall | None:
    """A reference model's `quantize_per_tensor(...).dequantize()`."""
    source = node.args[0]
    if source.kind not in ("quantize_per_tensor", "quantize_per_channel") or source.kwargs:
        return None
    if any(x.depends for x in source.inputs[1:]):
        return QuantizerCall(node, source.args[0], None, DYNAMIC, identity=node)
    scale, zero, *axis, dtype = evaluate(source.args[1:])
    scale, zero = (_listed(x, axis[0] if axis else None, node) for x in (scale, zero))
    parameters = Parameters(scale, zero, torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return QuantizerCall(
        node,
        source.args[0],
        parameters,
        settings=lambda new: [Setting(source, 1, new.scale), Setting(source, 2, new.zero)],
        has_limits=False,
        identity=identity_of(source, list(source.inputs[1:])),
    )


def _blocks(node: Node) -> QuantizerCall:
    """torchao's tensors."""
    given, keys = evaluate(node.kwargs), ("scale", "zero_point", "qmin", "qmax")
    counts = [n // size for n, size in zip(node.shape or (), given["block_size"], strict=True)]
    zero = torch.zeros(()) if given["zero_point"] is None else given["zero_point"].reshape(counts)
    parameters = Parameters(given["scale"].reshape(counts), zero, given["qmin"], given["qmax"])
    return QuantizerCall(
        node,
        None,
        parameters,
        settings=lambda new: [Setting(node, *pair) for pair in zip(keys, new, strict=True)],
        integers=node.args[0],
        blocks=tuple(given["block_size"]),
    )


def _dynamic(node: Node) -> QuantizerCall:
    return QuantizerCall(node, node.args[0], None, DYNAMIC, identity=node)


def _per_token(node: Node) -> QuantizerCall | None:
    name = node.kwargs["name"]
    return name and QuantizerCall(node, node.args[0], None, DYNAMIC, identity=name, name=name)


def _float8(node: Node) -> QuantizerCall | None:
    """A cast from float8, of a stored tensor or of one that was just cast to it."""
    narrow = node.args[0]
    if not is_float8(getattr(narrow, "dtype", None)) or is_float8(node.dtype):
        return None
    source = narrow.args[0] if narrow.kind in ops.CASTS else None
    note = f"it is in {str(narrow.dtype).removeprefix('torch.')}, whose values are on no even grid"
    return QuantizerCall(node, source, None, note, identity=node if node.depends else narrow)


def _unknown_format(node: Node) -> QuantizerCall:
    note = f"it is stored as a {node.kwargs['origin']}, whose values are not integers on a grid"
    return QuantizerCall(node, None, None, note, identity=node.args[0])


_READERS: dict[Format, Callable[[Node], QuantizerCall | None]] = {
    Format.PLACED: _placed,
    Format.PER_TOKEN: _per_token,
    Format.NNCF: _nncf,
    Format.FAKE_QUANTIZE: _fake_quantize,
    Format.LEARNABLE: _learnable,
    Format.OBSERVING: _observing,
    Format.DYNAMIC: _dynamic,
    Format.FROM_INTEGERS: _dequantize,
    Format.BLOCKS: _blocks,
    Format.UNKNOWN: _unknown_format,
}
