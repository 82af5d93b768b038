"""What an engine is built from and checked against: a module as it is now, and its example."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..analysis.noise import gain_that_fills, noise_like, reach_of, with_noise
from ..analysis.replay import Replay
from ..analysis.spread import Allowance
from ..deploy.subject import Subject, subject_of
from ..errors import ExtractionError, GuardError
from ..extract.block import Block, OnItsGrid
from ..extract.region import Region, bound_inputs
from ..extract.whole import program_of_region
from ..ir.graph_model import GraphModel
from ..ir.grid import SAFE_PEAK, peak_integer
from ..ir.program import Program
from ..support.devices import may_saturate
from ..support.inputs import Arguments, Inputs, as_arguments
from ..support.memory import ignoring
from ..support.models import clone
from ..support.state import measuring
from ..support.tolerances import relative_error, tolerance
from ..support.trees import map_tensors, tensors_in
from .effects import find_effects

INT8_TOLERANCE = 1e-3
SATURATION = "its integer kernels saturate, as 8-bit weights do on x86 without VNNI"


class Mismatch(ExtractionError):
    """An engine differs from its reference."""


class Trial(NamedTuple):
    inputs: list[Tensor]
    excess: Callable[[list[Tensor]], float | None]
    """The error of these outputs, if it is beyond what is allowed."""


class Reference:
    """Of a region or a model. `source` is run for the truth, where that is another module."""

    def __init__(self, module: nn.Module, example: Inputs, source: nn.Module | None = None) -> None:
        self.module, self.example = module, example
        self.source = source or clone(module)  # Running a model may change it.

    @functools.cached_property
    def _effects(self) -> tuple[Any, str]:
        return find_effects(self.source, self.example)

    @property
    def result(self) -> Any:
        """What the module gives for its example."""
        return self._effects[0]

    @property
    def obstacle(self) -> str:
        """Why no engine can stand in for it, if none can."""
        return self._effects[1]

    @functools.cached_property
    def subject(self) -> Subject:
        """A model of the user's that holds blocks is read like any other."""
        module = self.module if isinstance(self.module, GraphModel) else self.source
        return subject_of(module, self.example, "folded", as_model=True)

    @measuring
    def check(self, run: Callable[..., Any]) -> None:
        for number, trial in enumerate(self._trials):
            try:
                error = trial.excess(tensors_in(run(*trial.inputs)))
            except GuardError:
                if not number:
                    raise
                continue  # The noise takes another branch.
            if error is not None:
                why = f": {SATURATION}" if self._may_saturate() else ""
                raise Mismatch(f"it differs from the source by {error:.1e}{why}")

    @functools.cached_property
    def _program(self) -> Program:
        assert isinstance(self.subject.module, Region)
        return program_of_region(self.subject.module, len(self.subject.inputs))[0]

    @functools.cached_property
    def _trials(self) -> list[Trial]:
        """The example alone would hide a wrong weight if it is zeros, and saturation if dark."""
        example = as_arguments(self.example)
        trials = [self._trial(example)]
        for arguments in self._noise(example):
            with ignoring(Exception):  # The model may refuse such input.
                trials.append(self._trial(arguments))
        return trials

    def _noise(self, example: Arguments) -> Iterator[Arguments]:
        yield with_noise(example, 0.5)
        inputs = engine_inputs(self.module, *noise_like(example))
        if gain := gain_that_fills(Replay(self._program), inputs):
            yield noise_like(example, gain)

    def _trial(self, arguments: Arguments) -> Trial:
        inputs = engine_inputs(self.module, *arguments)
        args, kwargs = map_tensors(arguments, Tensor.clone)
        expected = tensors_in(self.source._call_impl(*args, **kwargs))
        allowance = Allowance(self._program, inputs)
        return Trial(inputs, functools.partial(allowance.excess, expected=expected))

    def _may_saturate(self) -> bool:
        blocks = [part for part in self.subject.module.modules() if isinstance(part, Block)]
        grids = [block.layer.grid for block in blocks if block.layer.input_grid]
        return may_saturate() and any(grid and peak_integer(grid) > SAFE_PEAK for grid in grids)


class BlockReference(Reference):
    """Of a block, alone or behind the quantizer of its input."""

    @property
    def block(self) -> Block:
        source: Any = self.source
        return source.block if isinstance(source, OnItsGrid) else source

    @functools.cached_property
    def on_its_grid(self) -> BlockReference:
        if self.block.layer.input_grid is None:
            raise ExtractionError("int8 needs a layer whose input has a grid.")
        return BlockReference(module := OnItsGrid(self.block).eval(), self.example, module)

    @functools.cached_property
    def subject(self) -> Subject:
        return subject_of(self.source, self.example, "folded")

    @functools.cached_property
    def _trials(self) -> list[Trial]:
        (x,) = self.subject.inputs
        if not isinstance(self.source, OnItsGrid):
            return block_trials(self.block, [x, noise_like(x)], tolerance(x.dtype))
        grid = self.source.snap.grid
        inputs = [grid.snap(x), grid.snap(noise_like(x, reach_of(grid)))]
        return block_trials(self.block, inputs, INT8_TOLERANCE)


def block_trials(block: Block, inputs: list[Tensor], limit: float) -> list[Trial]:
    def excess(expected: Tensor, actual: list[Tensor]) -> float | None:
        return error if (error := relative_error(actual[0], expected)) > limit else None

    return [Trial([x], functools.partial(excess, block.forward(x))) for x in inputs]


def reference_for(module: nn.Module, example: Inputs) -> Reference:
    return (BlockReference if isinstance(module, Block | OnItsGrid) else Reference)(module, example)


def engine_inputs(module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    return tensors_in(bound_inputs(module, args, kwargs))
