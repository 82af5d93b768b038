"""Results with one row per layer: a table in a terminal or a notebook, and JSON."""

import copy
import html
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from .errors import ExtractionError, suggest
from .released import Versioned
from .support.files import PathLike

FORMAT_VERSION = 1
Row = dict[str, Any]


class Report(Versioned):
    """`rows` are dicts with the same keys; `skipped` maps what has no row to the reason."""

    def __init__(
        self, rows: Iterable[Row], skipped: dict[str, str] | None = None, **summary: Any
    ) -> None:
        self.rows = list(rows)
        self.skipped = dict(skipped or {})
        self.summary = summary

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads what `to_json` gave."""
        try:
            data = json.loads(Path(path).expanduser().read_bytes())
            version, rows, skipped = (data.pop(key) for key in ("version", "layers", "skipped"))
        except OSError as error:
            raise ExtractionError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ExtractionError(
                f"{path} is not a report. Write one by to_json, or --json."
            ) from error
        if version != FORMAT_VERSION:
            raise ExtractionError(f"{path} is from a later release. Upgrade subgraph-extract.")
        return cls(rows, skipped, **data)

    @property
    def ok(self) -> bool:
        """Of a check: whether something was checked, and all of it passed."""
        return bool(self.summary["ok"])

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        """Of a check, whether it passed. Of any other report, whether it has rows."""
        return bool(self.summary.get("ok", self.rows))

    def __getitem__(self, name: str) -> Row:
        for row in self.rows:
            if name in (row["name"], row.get("label")):
                return row
        raise ExtractionError(f"No row {name!r}. {suggest(name, (r['name'] for r in self.rows))}")

    def sorted(self, by: str, *, descending: bool = False) -> Self:
        """A copy ordered by one column. Rows without a value there come last."""
        if self.rows and by not in self.rows[0]:
            raise ExtractionError(f"No column {by!r}. {suggest(by, self.rows[0])}")
        result = copy.copy(self)
        filled = [row for row in self.rows if row[by] is not None]
        result.rows = sorted(filled, key=lambda row: row[by], reverse=descending)
        result.rows += [row for row in self.rows if row[by] is None]
        return result

    def to_dict(self) -> dict[str, Any]:
        """Plain data that is valid JSON: a number that is not finite becomes `None`."""
        data = {**self.summary, "layers": self.rows, "skipped": self.skipped}
        return {"version": FORMAT_VERSION, **_plain(data)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]
        return "\n".join(lines + self._footer())

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line)
            for number, line in enumerate(self._cells())
            for tag in ["td" if number else "th"]
        ]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        footer = "".join(f"<p>{html.escape(line)}</p>" for line in self._footer())
        return f"<table>{table}</table>{footer}"

    def _cells(self) -> list[list[str]]:
        header = shown_columns(self.rows[0]) if self.rows else ["no layers"]
        return [header, *([text_of(row[key]) for key in header] for row in self.rows)]

    def _footer(self) -> list[str]:
        skipped = [f"skipped {name}: {reason}" for name, reason in self.skipped.items()]
        lines = []
        for key, value in self.summary.items():
            if not isinstance(value, dict):
                lines.append(f"{key}: {text_of(value)}")
            elif len(value) > 1 or any("note" in figures for figures in value.values()):
                lines += [f"{key}, {name}: {text_of(figures)}" for name, figures in value.items()]
        return skipped + lines


def shown_columns(row: Row) -> list[str]:
    """A label is shown in place of the name, which a toolkit may have made very long."""
    return [key for key in row if key != "name" or "label" not in row]


def text_of(value: Any) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}"
        case dict():
            return ", ".join(f"{key} {text_of(item)}" for key, item in value.items())
        case [float(low), float(high)]:
            return f"{low:.3g} to {high:.3g}"
        case tuple():
            return "x".join(map(str, value))
    return str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
