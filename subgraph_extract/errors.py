"""The errors that this library raises."""

import difflib
from collections.abc import Iterable


class ExtractionError(Exception):
    """Base of every error here. The message names the cause and the remedy."""


class GuardError(ExtractionError):
    """An extracted module got an input that its recording does not cover."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence offering the known names that are nearest to a mistyped one."""
    names = list(known)
    near = difflib.get_close_matches(name, names, n=5, cutoff=0.5)
    return f"Did you mean {quoted(near)}?" if near else f"Known names include {quoted(names[:8])}."


def quoted(names: Iterable[object]) -> str:
    return ", ".join(repr(name) for name in names)


def check_choice(argument: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ExtractionError(f"{argument} must be one of {quoted(choices)}, not {value!r}.")


def check_names(argument: str, names: object) -> list[str]:
    """Return `names` as a list. A bare string would otherwise be read letter by letter."""
    if isinstance(names, str):
        raise ExtractionError(f"{argument} must be a list, not a string: pass [{names!r}].")
    listed = list(names) if isinstance(names, Iterable) else []
    if not listed or not all(isinstance(name, str) for name in listed):
        raise ExtractionError(f"{argument} must be a list of one or more names, not {names!r}.")
    return listed


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def first_sentence(error: Exception) -> str:
    return str(error).partition(". ")[0].rstrip(".")
