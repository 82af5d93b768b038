"""The rows of a calibration report."""

from __future__ import annotations

from collections.abc import Iterable

from ..report import Row


def report_row(
    name: str,
    steps: str,
    notes: Iterable[str],
    changed: float | None = None,
    damping: float | None = None,
    sqnr_before: float | None = None,
    sqnr_after: float | None = None,
) -> Row:
    return {
        "name": name,
        "label": name,
        "steps": steps or "none",
        "changed": changed,
        "damping": damping,
        "sqnr_before": sqnr_before,
        "sqnr_after": sqnr_after,
        "note": "; ".join(notes),
    }


def undone(row: Row) -> Row:
    if row["steps"] == "none":
        return row
    figures = {"changed": row["changed"] and 0.0, "damping": None, "sqnr_after": row["sqnr_before"]}
    note = "; ".join(filter(None, ["undone: the model's output got worse", row["note"]]))
    return row | figures | {"steps": "none", "note": note}
