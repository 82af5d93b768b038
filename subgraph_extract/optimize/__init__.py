"""The steps: each takes a workspace and a placement to a better placement.

A step of calibration that works on one layer is a file `step_NAME.py`, with its class as `STEP`.
"""

import pkgutil

_FOUND = [x.name[5:] for x in pkgutil.iter_modules(__path__) if x.name.startswith("step_")]
STEPS = ("ranges", *sorted(_FOUND, key=lambda name: (name == "bias", name != "scales", name)))
"""In the order in which reports list them. A bias comes last, as it suits the final weight."""
