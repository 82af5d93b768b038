"""Tells a quantized twin of a float model from one that training has taken elsewhere."""

import statistics

from ..analysis.layer_pair import LayerPair, float_layer_for
from ..analysis.model_pair import OWN_TRUTH
from ..analysis.sensitivity import Study
from ..analysis.workspace import Workspace
from ..errors import ExtractionError
from ..ir.find_quantizer import unrounded
from ..ir.interpreter import evaluate
from ..ir.quantizer_kinds import FORMATS, Format
from ..support import ranks
from .pipeline import check_is_quantized

_SAMPLES, _NEGLIGIBLE, _UNEXPLAINED, _RUINED, _MOVED = 16, 1e-3, 4, 0.25, 0.05


def check_has_fixed_ranges(workspace: Workspace) -> None:
    for match in workspace.routes[0].quantized.program.quantizers.values():
        if (
            match.quantizer.grid is None
            and FORMATS.get(match.sites[0].node.kind) is Format.OBSERVING
        ):
            raise ExtractionError(
                f"The observer on {match.label} is still on, so its range moves with each call. "
                "Apply disable_observer to the model, or convert_pt2e."
            )


def check_is_a_twin(workspace: Workspace) -> None:
    """It is not, if it is much further from the float model than its quantizers explain. If they
    would ruin the float model in any case, the weights under them have to tell.
    """
    models = workspace.routes[0]
    if models.reference.program.quantizers:
        raise ExtractionError(f"The model has quantizers already, so it takes no twin. {OWN_TRUTH}")
    check_is_quantized(workspace)
    probe, sums = Study(uncalibrated=True).probe(models), [0.0] * 3
    for batch in workspace.first_to_fit(_SAMPLES, models):
        inputs, truth = models.quantized.inputs(batch.load()), workspace.expected(batch)
        given, rounded = (
            models.quantized(inputs),
            probe.run(inputs, models.quantized.program.quantizers),
        )
        truth = [x.to(y.device) for x, y in zip(truth, given, strict=True)]
        found = (
            probe.signal(truth, batch.mask),
            *(probe.noise(y, truth, batch.mask) for y in (given, rounded)),
        )
        sums = [total + x for total, x in zip(sums, found, strict=True)]
    signal, noise, explained = map(sum, zip(*ranks.gather(sums), strict=True))
    has_moved = statistics.median(map(_distance, models.pairs.values())) > _MOVED
    if noise > max(_NEGLIGIBLE * signal, _UNEXPLAINED * explained) or (
        has_moved and noise > _RUINED * signal
    ):
        raise ExtractionError(f"The quantized model has left the float one behind. {OWN_TRUTH}")


def _distance(pair: LayerPair) -> float:
    """Of the weight under the quantizer from the float one. Calibration leaves it on the grid."""
    latent, rounded = unrounded(pair.quantized.weight).float(), evaluate(pair.quantized.weight)
    if latent.allclose(rounded.float(), 1e-3, 1e-8):
        return 0.0
    return float((latent - float_layer_for(*pair.blocks()).weight).norm() / latent.norm())
