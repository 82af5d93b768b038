"""The `subgraph-extract` command. Torch is imported only after the arguments are checked."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import ExtractionError
from .arguments import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 on a parity failure and 2 on bad input."""
    try:
        options = parse(argv)
        os.environ.setdefault("NNCF_CI", "1")  # No telemetry.
        os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "900")
        # Whatever NNCF or the model's code prints must not end up inside the report.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.showwarning = _show_warning
            from .commands import run

            report = run(options)
        if report is not None:
            print(report.to_json() if options.json else report, flush=True)
        return 0 if report is None or report.summary.get("ok", True) else 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ExtractionError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
