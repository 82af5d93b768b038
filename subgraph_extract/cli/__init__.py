"""The `subgraph-extract` command. Torch is imported only after the arguments are checked."""

import contextlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import ExtractionError
from .arguments import parse

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 on a failed proof or a missed target, and 2 on bad input."""
    try:
        return _main(argv)
    except _Terminated:
        return 128 + signal.SIGTERM
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As under `| head`.
        return 141
    except (ExtractionError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def _main(argv: Sequence[str] | None) -> int:
    options = parse(argv)
    os.environ.setdefault("NNCF_CI", "1")  # No telemetry.
    os.environ.setdefault("NNCF_EXTENSION_LOAD_TIMEOUT", "900")
    # Whatever NNCF or the model's code prints must not end up inside the report.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(), _unwinding_on_sigterm():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.showwarning = _show_warning
        from .commands import run

        report = run(options)
    if report is None:
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        print(report.to_json() if options.json else report, flush=True)
    except OSError:  # Or Python would try to write it again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
    return 0 if report.summary.get("ok", True) else 1


class _Terminated(BaseException):
    """SIGTERM as an exception, so that partial files are removed on the way out."""


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    def terminate(*_: Any) -> None:
        raise _Terminated

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
