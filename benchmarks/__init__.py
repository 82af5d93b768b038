"""Parity, speed and calibration figures. Run each with `python -m`, from the repository's root."""

import os

os.environ.setdefault("NNCF_CI", "1")  # No telemetry.
os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "900")
