"""The steps of calibration, one class each. A new one needs a file, and a line here."""

from __future__ import annotations

from .problem import LayerStep
from .ranges import Ranges
from .step_bias import Bias
from .step_rounding import Rounding
from .step_scales import Scales

LAYER_STEPS: dict[str, type[LayerStep]] = {step.name: step for step in (Scales, Rounding, Bias)}
STEPS = (Ranges.name, *LAYER_STEPS)
"""In the order in which reports list them."""
