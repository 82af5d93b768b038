"""Plans the changes to a model's tensors that make one of its layers compute what a block does."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ..errors import ExtractionError, quoted
from ..ir import chain
from ..ir.find_quantizer import constant_grid
from ..ir.grid import dequantized, with_integers
from ..ir.interpreter import evaluate
from ..ir.layers import Match, consumers
from ..ir.node import Node, constants_of
from ..ir.quantizer_call import size_of
from ..support.devices import widened
from .block import Block, foldable_steps
from .build import build_block
from .grid_edits import are_named
from .invert import Edits, invert


def plan(match: Match, block: Block) -> Edits:
    """Nothing when the layer already computes it. An error when no stored values would."""
    source = build_block(match, "frozen")
    _check(source, block)
    weight, shift, gain = _wanted(match, source, block)
    edits = _weight_edits(match, source, weight)
    return edits if shift is None else edits | _shift_edits(match, source, shift, gain)


def plan_together(blocks: Mapping[Match, Block]) -> list[Edits]:
    """A tensor that layers share may only change if it is in the plan of each."""
    plans = {match: plan(match, block) for match, block in blocks.items()}
    planned = {node: plans[match] for match in plans for node in (match.node, *match.chain)}
    for match, edits in plans.items():
        for constant, user in sharers(match, edits):
            if constant not in planned.get(user, {}):
                raise ExtractionError(
                    f"{match.name!r} shares {constant.name!r} with {user.call or user.name!r}, "
                    "which would change too. Give both the same edit, or untie them."
                )
    return list(plans.values())


def sharers(match: Match, edits: Edits) -> Iterator[tuple[Node, Node]]:
    """Each edited tensor, with each call outside the layer that uses it."""
    for constant, value in edits.items():
        for user in consumers(match.tape, constant):
            if user is not match.node and user not in match.chain:
                held = [x for x in user.inputs if not x.depends and constant in constants_of(x)]
                is_part = [x for x in held if size_of(x) < size_of(constant)]
                if held != is_part or not all(_stays(x, {constant: value}) for x in is_part):
                    yield constant, user


def _stays(node: Node, edits: Edits) -> bool:
    """Attention's projections are parts of one tensor."""
    return torch.equal(evaluate(node), evaluate(node, edits))


def _check(source: Block, block: Block) -> None:
    name = source.layer.name
    ours, theirs = ((b.layer.kind, b.weight.shape, b.geometry) for b in (source, block))
    if ours != theirs:
        raise ExtractionError(f"The block for {name!r} has another shape or kind than that layer.")
    if not all(tensor.isfinite().all() for tensor in block.state_dict().values()):
        raise ExtractionError(f"The block for {name!r} holds NaN or infinity.")
    if not source.foldable and block.batchnorm is not None and source.batchnorm is not None:
        pairs = zip(source.batchnorm.coefficients(), block.batchnorm.coefficients(), strict=True)
        if not all(torch.allclose(old, new.to(old.device)) for old, new in pairs):
            raise ExtractionError(f"The batch norm of {name!r} was edited. Edit only its layer.")


def _wanted(match: Match, source: Block, block: Block) -> tuple[Tensor, Tensor | None, Tensor]:
    """The source's new weight, any change to each channel's output, and each channel's gain."""
    name = source.layer.name
    gain, shift = foldable_steps(source)
    device = gain.device
    steps = foldable_steps(block).to(device)
    # The steps that the block left out still follow it in the source.
    if source.affine is not None and block.affine is None and block.folded_gain is None:
        steps = steps.then(source.affine.coefficients())
    if source.batchnorm is not None and source.foldable and not block.holds_norm:
        steps = steps.then(source.batchnorm.coefficients())
    new_gain, new_shift = steps
    # An edit to a channel that both multiply by zero is kept as it is.
    if block.folded_gain is None:
        muted = (gain == 0) & (new_gain == 0) & (shift == new_shift)
        gain, new_gain = gain + muted, new_gain + muted
    weight = widened(block.weight.detach().to(device)) * source.op.spread(new_gain)
    dead = source.op.spread(gain == 0)
    if (dead & (weight != 0)).any():
        raise ExtractionError(
            f"The batch norm of {name!r} multiplies a channel by zero, so no weight can have an "
            "effect there. Keep that channel's folded weights at zero."
        )
    weight = torch.where(dead, source.weight, weight / source.op.spread(gain)).to(source.weight)
    sides = (source.bias, gain), (block.bias, new_gain)
    terms = [0 * gain if bias is None else bias.detach().to(device) * g for bias, g in sides]
    change = terms[1] + new_shift - terms[0] - shift
    sizes = [*terms, shift, *_cancelling(match, source)]
    noise = 2 * torch.finfo(weight.dtype).eps * sum(size.abs() for size in sizes)
    return weight, change if (change.abs() > noise).any() else None, gain


def _cancelling(match: Match, source: Block) -> Iterator[Tensor]:
    """The terms of the source's shift. Its rounding error follows them, however small their sum."""
    norm = source.batchnorm if source.foldable else None
    if norm is not None and norm.bias is not None:
        yield norm.bias
    if source.affine is not None:
        yield source.affine.bias * (1 if norm is None else norm.coefficients().gain)
    for shift in (chain.operand(step) for step in match.chain if step.kind in ("add", "sub")):
        if isinstance(shift, Node) and shift.kind in ("add", "sub"):
            yield from (evaluate(term).flatten().to(source.weight.device) for term in shift.inputs)


def _same_weight(source: Block, actual: Tensor, wanted: Tensor) -> bool:
    grid = source.layer.grid
    coarse = grid is not None and wanted.dtype.itemsize < 4  # There a step can look like noise.
    if torch.equal(actual, wanted) or (not coarse and _close(actual, wanted)):
        return True
    first, second = (grid and with_integers(grid, weight) for weight in (actual, wanted))
    return bool(first and second and torch.equal(first.integers(), second.integers()))


def _weight_edits(match: Match, source: Block, weight: Tensor) -> Edits:
    if _same_weight(source, source.weight, weight):
        return {}
    grid = source.layer.grid and with_integers(source.layer.grid, weight)
    if source.layer.grid and not grid:
        raise ExtractionError(
            f"The weight of {match.name!r} is off its quantizer's grid, so the model would compute "
            "something else. Round it first, on a block that is not folded: "
            "block.weight.copy_(block.layer.grid.snap(block.weight))."
        )
    edits = invert(match.weight, dequantized(grid) if grid else weight)
    if not are_named(edits) or not _same_weight(source, evaluate(match.weight, edits), weight):
        stored = quoted(constant.name for constant in constants_of(match.weight)[:3])
        raise ExtractionError(
            f"The weight of {match.name!r} is computed from {stored or 'no stored tensor'}, in a "
            "way that cannot give these values. Keep pruned weights at zero, turn observers off, "
            "or remove the parametrization."
        )
    return edits


def _shift_edits(match: Match, source: Block, change: Tensor, gain: Tensor) -> Edits:
    found: list[Edits] = []
    # A batch norm that is written out computes its shift from the tensors of its gain too.
    gains = [chain.operand(step) for step in match.chain if step.kind in ("mul", "div")]
    fixed = {x for y in (match.weight, *gains) if isinstance(y, Node) for x in constants_of(y)}
    for node, effect in _offsets(match, source, gain):
        old = evaluate(node)
        if old.numel() == change.numel() and not ((effect == 0) & (change != 0)).any():
            new = (old.flatten() + (change / effect).nan_to_num()).view(old.shape).to(old.dtype)
            edits = invert(node, new, fixed)
            if are_named(edits) and _close(evaluate(node, edits), new) and not edits.keys() & fixed:
                found.append(edits)
    if not found and match.bias is not None and constant_grid(match.bias):
        raise ExtractionError(
            f"The bias of {match.name!r} is off its quantizer's grid. Round it first, with "
            f"graph.quantizers['{match.name}.bias'].grid.snap(block.bias)."
        )
    if not found:
        raise ExtractionError(
            f"{match.name!r} has no bias or batch norm that can take a shift, and adding one would "
            "change the model's state_dict. Build the model with bias=True there."
        )
    return next((edits for edits in found if not any(sharers(match, edits))), found[0])


def _offsets(match: Match, source: Block, gain: Tensor) -> Iterator[tuple[Node, Tensor]]:
    """The constants that are added to the channels, each with its effect on the output."""
    if match.node.kwargs["bias"] is not None:
        yield match.node.kwargs["bias"], gain
    steps = match.chain if source.foldable else match.steps
    for position, step in enumerate(steps):
        if chain.is_batch_norm(step) and source.batchnorm is not None:
            if step.kwargs["bias"] is not None:
                yield step.kwargs["bias"], torch.ones_like(gain)
            yield step.kwargs["running_mean"], -source.batchnorm.coefficients().gain
        elif step.kind in ("add", "sub") and isinstance(operand := chain.operand(step), Node):
            before = chain.coefficients(steps[:position], match.op).to(gain.device).gain
            yield operand, (gain / before).nan_to_num() * (1 if step.kind == "add" else -1)


def _close(actual: Tensor, wanted: Tensor) -> bool:
    """To within the rounding of folding and unfolding."""
    eps = torch.finfo(wanted.dtype).eps
    return torch.allclose(actual, wanted, eps, min(4 * eps, 1e-6) * float(wanted.abs().max()))
