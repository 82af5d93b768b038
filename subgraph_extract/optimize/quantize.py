"""From a float model to one whose layers a runtime runs in integers."""

from collections.abc import Iterator

from torch import Tensor, nn

from ..analysis.positions import MaskFunction
from ..analysis.samples import Side
from ..analysis.workspace import Workspace
from ..deploy import runtimes
from ..deploy.processors import check_processor
from ..errors import ExtractionError, check_choice
from ..extract.placement import Edit, Entry, Placement, Rescaling
from ..ir.fusion import ACTIVATION_PRODUCTS, Fusion, dependent_layers, role_of
from ..ir.names import label_of
from ..report import Report, Row
from ..support.data import Transform
from ..support.inputs import Data, Model
from ..support.memory import on_out_of_memory
from ..support.state import measuring
from .activations import ActivationPlan
from .calibrate import calibrated_if_better
from .float_weights import FloatWeights
from .journal import Journal
from .smoothing import smoothing_gains

_STAY = dict.fromkeys(ACTIVATION_PRODUCTS, "a product of two activations gains no time in integers")
_STAY["embedding_bag"] = "no runtime sums rows of integers"


@on_out_of_memory("the size of each batch")
@measuring
def quantize(
    model: Model,
    data: Data,
    *,
    runtime: str,
    processor: str = "any",
    weight_bits: int = 8,
    transform: Transform = None,
    mask: MaskFunction = None,
    progress: bool = True,
) -> nn.Module:
    """A quantized and calibrated copy of a float model, with a `quantization_report`.

    Its quantizers are where the runtime fuses them, on that `processor`. With a `weight_bits` of 4,
    linear layers get weights in groups, and keep a float input. Some of `data` is held out to
    measure the accuracy.
    """
    check_processor(processor)
    check_choice("weight_bits", weight_bits, (8, 4))
    fusion = runtimes.named(runtime).fusion_on(processor)
    workspace = Workspace(model, model, mask, without_branches=True)
    with workspace.loaded(data, None, transform, [Side.JUDGE, Side.CHOOSE]):
        quantization = Quantization(workspace, runtime, fusion, weight_bits)
        rounded, journal = quantization.run(progress), Journal(None, workspace)
        kept, _ = calibrated_if_better(workspace, rounded, journal, progress)
        result = workspace.model(kept)
        meter = workspace.score(workspace.calling(result), workspace.samples.validation_batches())
        report = quantization.report(kept)
        report.summary |= {"processor": processor} | meter.summary()
        report.summary |= workspace.samples.measured_on()
    vars(result)["quantization_report"] = report
    return result


class Quantization:
    """The step that gives a float model its quantizers. Its weights are left to be calibrated."""

    def __init__(self, workspace: Workspace, runtime: str, fusion: Fusion, bits: int) -> None:
        self.workspace, self.runtime, self.fusion = workspace, runtime, fusion
        workspace.samples.check_varied()
        self.program = program = workspace.reference(workspace.samples.first)
        if program.quantizers:
            raise ExtractionError(
                "The model is quantized already. Pass the float one, or use retarget to move its "
                f"quantizers to where {runtime} fuses them."
            )
        if not program.matches:
            why = next(iter(program.skipped.values()), "it has no convolution or linear layer")
            raise ExtractionError(f"The model has nothing to quantize: {why}.")
        self.weights = FloatWeights(workspace.routes[0], runtime, fusion, bits)
        self.layers = [calls[0] for calls in self.weights.layers.values()]
        if not self.layers:
            why = next(iter(self.weights.reasons.values()))
            raise ExtractionError(f"The model has nothing to quantize: {why}.")
        if bits == 4 and not any(map(self.weights.group_size, self.layers)):
            raise ExtractionError(
                f"{runtime} has 4-bit kernels only for linear layers whose inputs are a "
                f"larger multiple of {min(fusion.group_sizes)}, and the model has none. "
                "Use weight_bits=8."
            )

    def run(self, progress: bool) -> Placement:
        """Smoothing harms some models, so it is only kept where it measures better."""
        workspace, weights = self.workspace, self.weights
        once = (calls[0] for calls in weights.layers.values() if not calls[1:])
        gains = smoothing_gains(
            workspace, (x for x in once if not weights.group_size(x)), self.fusion
        )
        plain = self._placed({}, progress)
        if not gains:
            return plain
        smoothed = self._placed(gains, progress)
        batches = workspace.samples.validation_batches(Side.CHOOSE)
        before, after = (
            workspace.score(workspace.replaying(x), batches) for x in (plain, smoothed)
        )
        return smoothed if before.is_worse_than(after) else plain

    def report(self, placement: Placement) -> Report:
        rows = list(self._rows(placement))
        integer_layers = sum(row["integer"] for row in rows)
        return Report(rows, runtime=self.runtime, integer_layers=integer_layers)

    def changes(self, placement: Placement) -> Iterator[Row]:
        """The report's rows, in the form that `retarget` has."""
        for row in self._rows(placement):
            kinds = [f"{row['bits']}-bit weights", f"{row['input']} input", "smoothed"]
            change = ", ".join(kinds[: 2 + row["smoothed"]]) if row["integer"] else "left float"
            reason = row["reason"] or f"{self.runtime} has an integer kernel for it"
            yield {"name": row["name"], "label": row["name"], "change": change, "reason": reason}

    def _placed(self, gains: dict[str, Tensor], progress: bool) -> Placement:
        workspace, rescalings = self.workspace, {k: Rescaling(1 / x) for k, x in gains.items()}
        edit = self.weights.edit(gains)
        placement = workspace.start.then(edit, rescalings=rescalings, runtime=self.runtime)
        if all(map(self.weights.group_size, self.layers)):
            return placement
        plan = ActivationPlan(workspace, placement, self.runtime, self.fusion, from_float=True)
        placement = plan.run(progress)
        # Where no integer kernel runs, integer weights would only cost time and accuracy.
        program = workspace.program(placement)
        fused = set[str]().union(*dependent_layers(program, self.fusion).values())
        taken = (x for x in program.matches.values() if self.fusion.takes(x))
        idle = (x for x in map(program.weight_quantizer, taken) if fused.isdisjoint(x.layers))
        return placement.then(Edit([Entry(x.name, None) for x in idle]))

    def _rows(self, placement: Placement) -> Iterator[Row]:
        program = self.workspace.program(placement)
        fused = set[str]().union(*dependent_layers(program, self.fusion).values())
        for name, match in program.matches.items():
            grid, reason = match.layer.grid, self.weights.reasons.get(name, "")
            entering = "dynamic" if match.node.args[0].kind == "token_quantize" else "static"
            is_integer = name in fused or bool(grid and grid.group_size)
            if not is_integer:
                reason = reason or "no one range can serve its output, which a kernel would need"
            facts = grid.bits if grid else None, entering if name in fused else "float"
            yield _row(name, match.node.kind, reason, *facts, name in placement.history.rescalings)
        for name, reason in program.skipped.items():
            yield _row(name, "skipped", reason)
        for node in (x for x in program.tape.nodes if role_of(x) in _STAY):
            yield _row(label_of(program.tape, node), node.kind, _STAY[node.kind])


def _row(
    name: str,
    kind: str,
    reason: str,
    bits: int | None = None,
    entering: str = "float",
    is_smoothed: bool = False,
) -> Row:
    facts = {"integer": not reason, "bits": bits, "input": entering, "smoothed": is_smoothed}
    return {"name": name, "kind": kind, **facts, "reason": reason}
