"""Draws the summed latencies."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

import subgraph_extract as se


def draw(reports: dict[str, se.Report], path: Path) -> None:
    shown = {title: report for title, report in reports.items() if title.startswith("latency")}
    figure = Figure(figsize=(8, 2.2 * len(shown)), layout="constrained")
    for axes, (title, report) in zip(
        figure.subplots(len(shown), squeeze=False)[:, 0], shown.items(), strict=True
    ):
        names, times, spreads = (
            [row[key] for row in report] for key in ("name", "ms", "spread_ms")
        )
        colours = [
            "#999999" if name.startswith(("NNCF", "onnx", "openvino")) else "#0072b2"
            for name in names
        ]
        bars = axes.barh(names, times, xerr=[spread / 2 for spread in spreads], color=colours)
        axes.bar_label(bars, [f"{row['speedup']:.2f}x" for row in report], padding=4)
        axes.set(title=title, xlabel="milliseconds, summed over the blocks")
        axes.margins(x=0.12)
        axes.invert_yaxis()
    figure.savefig(path, dpi=110)
