"""The second half of a proof: the runtime computes what a right file says.

The file is run as it is, because looking inside can change how it is fused. Only if its outputs
are in doubt is a copy probed, to find the place, and known bugs are tried, to find the cause.
"""

import functools
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from ..analysis.spread import Allowance, distance
from ..errors import ExtractionError
from ..extract.block import foldable_steps
from ..extract.build import bare_block
from ..ir.layers import Match
from ..support.devices import may_saturate
from ..support.memory import ignoring
from ..support.tolerances import TIES_TOLERANCE, is_identical
from .onnx_file import save
from .proof_file import File, as_written
from .proof_stretches import Finding
from .proof_written import Written
from .runtime import KnownBug, Runtime

LOWERED = (
    "the file is right, but the runtime lowers its precision too far. Set OpenVINO's "
    "INFERENCE_PRECISION_HINT=f32 and DYNAMIC_QUANTIZATION_GROUP_SIZE=0, or onnxruntime's "
    "session.qdq_matmulnbits_accuracy_level=1"
)
_UNKNOWN = "the file is right, but the runtime computes something else, for no known reason"
_LOWERED_STEPS = 5
"""What a runtime's own lower precision may cost a layer: bfloat16's tolerance, in 8-bit steps."""


class Running:
    """`cause` is empty if the runtime is right. `findings` are from a probed copy, if one ran."""

    def __init__(self, written: Written, runtime: Runtime, outputs: list[Tensor]) -> None:
        self.written, self.source, self.file = written, written.source, written.file
        self.runtime, self.outputs = runtime, outputs
        self.allowance = Allowance(self.source.program, self.source.inputs)
        # Ties spread through the file as it is written, too.
        self.allowance.widen(2 * distance(written.outputs, self.source.outputs))
        self.findings: list[Finding] = []
        self.lowered: set[str] = set()
        """The places that are only right at full precision."""
        self.cause = self._judge()

    def _judge(self) -> str:
        truth = self.source.outputs
        if self.allowance.is_met_at_once(self.outputs, truth) and not may_saturate():
            return ""
        findings, is_faithful = self._probe(full_precision=False)
        is_right = self.allowance.excess(self.outputs, truth) is None
        if all(x.ok for x in findings) and (is_faithful or is_right):
            self.findings = findings
            return ""
        precise = self._run(self.file.path, full_precision=True)
        if not all(map(is_identical, precise, self.outputs)) and self._is_right(precise):
            return self._judge_lowered(findings)
        if is_right and not is_faithful:  # A fault that only the probed copy has is no fault.
            return ""
        self.findings = findings
        confirmed = filter(self._confirms, self.runtime.known_bugs)
        cause = next((f"{bug.cause}: {bug.remedy}" for bug in confirmed), "")
        if is_right and not cause:  # Nothing that a user could do would bring it closer.
            self.findings = [x._replace(ok=True) for x in findings]
            return ""
        return cause or _UNKNOWN

    def _judge_lowered(self, findings: list[Finding]) -> str:
        """The runtime rounds activations, so it is held to what a quantized model is."""
        self.allowance.widen(TIES_TOLERANCE, even_floats=True)
        self.allowance.allow_rounded_inputs()
        self.lowered = {x.layer or x.name for x in findings if not x.ok}
        is_right = self._is_right(self.outputs)
        self.findings = [
            x._replace(ok=x.ok or is_right or x.steps <= _LOWERED_STEPS) for x in findings
        ]
        return "" if is_right else LOWERED

    def _is_right(self, outputs: list[Tensor]) -> bool:
        return self.allowance.excess(outputs, self.source.outputs) is None

    def _probe(self, full_precision: bool) -> tuple[list[Finding], bool]:
        """Also whether the copy gave the very outputs that the file does."""
        stretches, file = self.written.stretches, self.file
        quantized = {name for name, x in self.source.program.matches.items() if x.layer.input_grid}
        skipped = {self.source.program.matches[name].input for name in quantized}
        places = {k: x for k, x in self.written.entries().items() if k not in skipped}
        quantizers = (*stretches.quantizers.values(), *stretches.per_token.values())
        nodes = (*filter(None, quantizers), *file.selections)
        stretches.bias_steps = {x: _bias_step(self.source.program.matches[x]) for x in quantized}
        with ignoring(ExtractionError):  # It may not load the copy.
            load = functools.partial(self.runtime.session, full_precision=full_precision)
            seen = file.probed([*places.values(), *(x.outputs[-1] for x in nodes)], load)(
                self.source.inputs
            )
            is_faithful = distance([seen[x] for x in file.outputs], self.outputs) < 1e-5
            return stretches.check(self.source.inputs, seen, places, fused=True), is_faithful
        return [], False

    def _confirms(self, bug: KnownBug) -> bool:
        """Whether its experiment brings the runtime much closer to what the file says."""
        model = File(self.file.path).model
        if not bug.workaround(model.graph):
            return False
        with tempfile.TemporaryDirectory() as folder, ignoring(ExtractionError):
            save(model, path := Path(folder, "edited.onnx"), check=False)
            said = as_written(path).run(self.source.inputs)
            mended = distance(self._run(path), said)
            return mended < distance(self.outputs, self.written.outputs) / 2
        return False

    def _run(self, path: Path, **options: Any) -> list[Tensor]:
        return self.runtime.session(path, **options).run(self.source.inputs)


def _bias_step(match: Match) -> float:
    grid, inputs = match.layer.grid, match.layer.input_grid
    if grid is None or inputs is None:
        return 0.0
    gain = float(foldable_steps(bare_block(match, "frozen", match.layer)).gain.abs().max())
    return float(grid.scale.abs().max() * inputs.scale.max()) * max(gain, 1.0)
