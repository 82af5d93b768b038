"""One module for each runtime, whose `RUNTIME` says all that we assume of it.

To add one, add its file. Nothing is imported until it is asked for.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import TYPE_CHECKING

from ...errors import check_choice

if TYPE_CHECKING:
    from ..runtime import Runtime

PROCESSORS = ("any", "vnni", "arm")
NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)


def named(name: str) -> Runtime:
    check_choice("runtime", name, NAMES)
    return importlib.import_module(f".{name}", __name__).RUNTIME
