"""Puts a model's activation quantizers where a runtime fuses them."""

from typing import Any

from torch import nn

from ..analysis.positions import MaskFunction
from ..analysis.samples import Side
from ..analysis.workspace import Run, Workspace
from ..deploy import runtimes
from ..deploy.against_float import speed_of
from ..deploy.processors import check_processor
from ..extract.placement import Placement
from ..ir.fusion import Fusion
from ..report import Report, Row
from ..support.data import Transform
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring, under, young_gc_only
from .activations import ActivationPlan


@on_out_of_memory("the size of each batch")
@measuring
@under(young_gc_only)
def retarget(
    float_model: Model,
    quantized_model: Model,
    data: Data,
    *,
    runtime: str,
    processor: str = "any",
    transform: Transform = None,
    mask: MaskFunction = None,
    progress: bool = True,
    timed: bool = True,
) -> nn.Module:
    """A model whose quantizers are where the runtime fuses them, with a `retarget_report`.

    It keeps the weights' integers where the runtime can take them on that `processor`. New ranges
    come from `data`, of which some is held out to measure the accuracy. With `timed`, its file is
    also timed beside the float one.
    """
    check_processor(processor)
    target = runtimes.named(runtime)
    workspace = Workspace(float_model, quantized_model, mask, without_branches=True)
    with workspace.loaded(data, None, transform, [Side.JUDGE]):
        workspace.samples.check_varied()
        fusion = target.fusion_on(processor)
        placement, rows = retargeted(workspace, workspace.start, runtime, fusion, progress)
        result = workspace.model(placement)
        runs = workspace.calling(quantized_model), workspace.calling(result)
        report = report_of(workspace, rows, *runs, runtime=runtime, processor=processor)
    if timed:
        report.summary |= speed_of(workspace, result, target, processor)
    vars(result)["retarget_report"] = report
    return result


def retargeted(
    workspace: Workspace, placement: Placement, runtime: str, fusion: Fusion, progress: bool
) -> tuple[Placement, list[Row]]:
    """First all activation quantizers go, and the weights are adapted. Then the new ones come."""
    plan = ActivationPlan(workspace, placement, runtime, fusion)
    return plan.run(progress), list(plan.rows.values())


def report_of(workspace: Workspace, rows: list[Row], old: Run, new: Run, **facts: Any) -> Report:
    before, after = (workspace.score(x, workspace.samples.validation_batches()) for x in (old, new))
    facts |= before.summary("_before") | after.summary("_after") | workspace.samples.measured_on()
    return Report(rows, workspace.routes[0].skipped, **facts)
