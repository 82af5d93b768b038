"""Chooses each weight's number of bits, under a budget.

Error before calibration is a poor guide to error after it. So each layer is solved at each
number of bits, and the output error of those results is estimated on samples that were held out.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from scipy import optimize, sparse

from ..analysis.layer_pair import LayerPair, float_layer_for
from ..analysis.positions import MaskFunction
from ..analysis.probing import Probe
from ..analysis.replay import unquantized
from ..analysis.samples import Side
from ..analysis.sqnr import SQNRMeter
from ..analysis.workspace import MEMORY_BUDGET, Workspace
from ..errors import ExtractionError, first_sentence
from ..extract.block import Block
from ..extract.grid_edits import check_storable
from ..extract.placement import Edit, Placement
from ..report import Report, Row
from ..support import ranks
from ..support.data import Transform
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from .calibrate import LAYER_STEPS
from .gptq import USUAL_DAMPING
from .pipeline import Pipeline, check_is_quantized
from .problem import Candidate
from .step_scales import Scales


@on_out_of_memory("memory_budget or the size of each batch")
@measuring
def allocate_bits(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    average_bits: float,
    choices: Sequence[int] = (2, 3, 4, 5, 6, 8),
    transform: Transform = None,
    mask: MaskFunction = None,
    memory_budget: int = MEMORY_BUDGET,
    progress: bool = True,
) -> Any:
    """A copy of the quantized model with other bits, and an `allocation_report`. Calibrate it next.

    `average_bits` is over all the quantized weights of layers, each element counting once.
    """
    choices = _checked(choices, average_bits)
    workspace = Workspace(float_model, quantized_model, mask, memory_budget)
    with workspace.loaded(data, None, transform, [Side.CHOOSE]):
        check_is_quantized(workspace)
        placement, report = allocated(workspace, workspace.start, average_bits, choices, progress)
        result = workspace.model(placement, keeps_kind=True)
    vars(result)["allocation_report"] = report
    return result


def allocated(
    workspace: Workspace, placement: Placement, average: float, choices: list[int], progress: bool
) -> tuple[Placement, Report]:
    pipeline = Pipeline(workspace, placement, None)
    sizes, bits, fixed = _weights(pipeline, choices)
    free = [name for name in sizes if name not in fixed]
    spare = _spare_bits(sizes, bits, fixed, choices, average)
    for models in pipeline.pairs.values():
        models.quantized.overrides.on_activation = unquantized
    with workspace.store.reserving(pipeline.bytes_needed):
        solving = ranks.with_progress(free, "Solving", progress)
        options = {name: _options(pipeline, name, choices) for name in solving}
    signal, noise = _output_errors(pipeline, options)
    costs = [[noise[name, width] for width in choices] for name in free]
    chosen = dict(
        zip(free, _knapsack(costs, [sizes[x] for x in free], choices, spare), strict=True)
    )
    blocks = {
        call.quantized.name: _block(call, options[name][width][name].layer.grid)
        for name, width in chosen.items()
        for call in pipeline.layers[name][1]
    }
    rows: list[Row] = [
        {
            "name": name,
            "weights": size,
            "bits_before": bits[name],
            "bits": chosen.get(name, bits[name]),
            **{
                f"sqnr_at_{n}": SQNRMeter(signal, noise[name, n]).sqnr if name in chosen else None
                for n in choices
            },
            "note": fixed.get(name, ""),
        }
        for name, size in sizes.items()
    ]
    average = sum(row["bits"] * row["weights"] for row in rows) / sum(sizes.values())
    report = Report(rows, workspace.routes[0].skipped, average_bits=average)
    return placement.then(Edit(layers=blocks)), report


def _checked(choices: Any, average_bits: Any) -> list[int]:
    if not isinstance(average_bits, int | float) or not 0 < average_bits < math.inf:
        raise ExtractionError(f"average_bits must be a positive number, not {average_bits!r}.")
    listed = list(choices) if isinstance(choices, Iterable) else []
    if not listed or not all(isinstance(n, int) and 2 <= n <= 16 for n in listed):
        raise ExtractionError(f"choices must list whole numbers from 2 to 16, not {choices!r}.")
    return sorted(set(listed))


def _weights(
    pipeline: Pipeline, choices: list[int]
) -> tuple[dict[str, int], dict[str, int], dict[str, str]]:
    """By layer: the number of weights, their bits, and why those cannot change."""
    sizes, bits, fixed = {}, {}, {}
    for name in pipeline.names:
        program, (pair, *_) = pipeline.layers[name]
        if (grid := pair.quantized.layer.grid) is None:
            continue
        quantizer = program.weight_quantizer(pair.quantized)
        is_whole = quantizer.uses[0][1].shape == quantizer.sites[0].node.shape
        if is_whole and quantizer.layers[0] != name:
            continue  # Another call of a layer that was counted.
        sizes[name], bits[name] = math.prod(pair.quantized.op.weight_shape), grid.bits
        try:
            if not (problem := pipeline.problem(name, [Scales])).steps:
                raise ExtractionError(problem.notes[0].removeprefix("scales: "))
            for width in choices:
                check_storable(program, quantizer, grid.replace(bits=width))
        except ExtractionError as error:
            fixed[name] = first_sentence(error)
    if len(fixed) == len(sizes):
        why = next(iter(fixed.values()), "none has a grid")
        raise ExtractionError(f"No weight of this model can take other bits: {why}.")
    return sizes, bits, fixed


def _spare_bits(
    sizes: dict[str, int],
    bits: dict[str, int],
    fixed: dict[str, str],
    choices: list[int],
    average: float,
) -> float:
    """What the budget leaves for the weights that can change."""
    total, spent = sum(sizes.values()), sum(sizes[name] * bits[name] for name in fixed)
    least = (spent + choices[0] * sum(n for name, n in sizes.items() if name not in fixed)) / total
    if average < least:
        raise ExtractionError(f"With these choices, average_bits must be at least {least:.3g}.")
    return average * total - spent


def _options(pipeline: Pipeline, name: str, choices: list[int]) -> dict[int, dict[str, Block]]:
    """A layer's calls as calibration would leave them at each number of bits, in a float model."""
    problem = pipeline.problem(name, list(LAYER_STEPS.values()))
    goal, grid = problem.goal, problem.current.grid
    assert grid is not None
    grids, dtype = [grid.replace(bits=width) for width in choices], goal.block.weight.dtype
    ran = goal.fit(pipeline.examples(name, pipeline.fitted, shortcuts=False))
    floats = {x.block.layer.name: x.target for x in goal.calls}
    pipeline.override(name, {k: (x.weight.to(dtype), x.bias.to(dtype)) for k, x in floats.items()})
    if solver := ran and problem.equations.solver(USUAL_DAMPING):
        grids = [problem.grid_for(x, solver.ideal, solver) for x in grids]
        matrices = solver.round(problem.storable.stacked(grids)).chunk(len(grids), 1)
        biases = [problem.bias_for(matrix) for matrix in matrices]
    else:
        matrices = tuple(goal.op.matrix(x.snap(goal.target.weight)) for x in grids)
        biases = [goal.bias] * len(grids)
    options = map(problem.blocks_for, map(Candidate, matrices, grids, biases))
    return dict(zip(choices, options, strict=True))


def _output_errors(
    pipeline: Pipeline, options: dict[str, dict[int, dict[str, Block]]]
) -> tuple[float, dict[Hashable, float]]:
    signal, noise = 0.0, defaultdict[Hashable, float](float)
    probes = {models: Probe(models) for models in pipeline.pairs.values()}
    for models, probe in probes.items():
        for name in options.keys() & models.calls:
            for match in (pair.quantized for pair in models.calls[name]):
                for width, blocks in options[name].items():
                    block = blocks.get(match.name, blocks[name])
                    tensors: Any = {"weight": block.weight, "bias": block.bias}
                    probe.changes[match.node][name, width] = tensors
    for batch in pipeline.workspace.samples.validation_batches(Side.CHOOSE):
        probe = probes[pipeline.pairs[pipeline.workspace.route(batch)]]
        inputs = probe.replay.inputs(batch.load())
        outputs, errors = probe.estimate(inputs, batch.mask, batch.seed, activations=False)
        signal += probe.signal(outputs, batch.mask)
        silent = [key for key, error in errors.items() if error is None]
        for key, error in (errors | probe.toggled(silent, inputs, outputs, batch.mask)).items():
            noise[key] += error or 0.0
    parts = ranks.gather((signal, dict(noise)))
    keys = [(name, width) for name in options for width in options[name]]
    return sum(x for x, _ in parts), {key: sum(x.get(key, 0.0) for _, x in parts) for key in keys}


def _knapsack(
    costs: list[list[float]], sizes: list[int], choices: list[int], spare: float
) -> list[int]:
    """One choice for each layer, with the least summed error."""
    errors = np.minimum.accumulate(np.nan_to_num(costs, posinf=1e30), axis=1)  # More never hurts.
    # The solver's tolerances are absolute, and the errors span many powers of ten.
    affordable = max(bisect.bisect(choices, spare / sum(sizes)) - 1, 0)
    errors = np.minimum(errors * 1e3 / (errors[:, affordable].sum() or 1.0), 1e6)
    of_each_layer = sparse.kron(sparse.eye(len(sizes)), np.ones(len(choices)))
    one_each = optimize.LinearConstraint(of_each_layer, 1, 1)
    bits = np.outer(sizes, choices).ravel()
    limits = [one_each, optimize.LinearConstraint(bits, 0, math.floor(spare + 1e-6))]
    found = optimize.milp(errors.ravel(), constraints=limits, integrality=1, bounds=(0, 1))
    return [choices[column] for column in found.x.reshape(errors.shape).argmax(1)]


def _block(pair: LayerPair, grid: Any) -> Block:
    """The float weight, rounded to its new grid."""
    reference, block = pair.blocks()
    block.weight.copy_(float_layer_for(reference, block).weight)
    return block.requantize(grid)
