"""The comparison as one HTML page. It has no script, and loads nothing."""

from __future__ import annotations

import html
import math

from ..report import Report, Row

_SERIES = {"weight_sqnr": "#767676", "isolated_sqnr": "#0072b2", "accumulated_sqnr": "#d55e00"}
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 440, 60, 16, 130
_STYLE = """
body { font: 15px system-ui, sans-serif; color: #222 }
body { max-width: 1000px; margin: 2em auto; padding: 0 1em }
svg { width: 100% } svg text { font-size: 12px; fill: #444 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
"""


def render(report: Report) -> str:
    legend = " &emsp; ".join(
        f'<b style="color:{colour}">&#9679; {key}</b>' for key, colour in _SERIES.items()
    )
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Quantization error by layer</title><style>{_STYLE}</style></head><body>
<h1>Quantization error by layer</h1>
<p>Signal-to-noise ratios in decibels: higher is better. <i>Isolated</i> is the quantized layer on
the float model's input. <i>Accumulated</i> is the layer inside the quantized model. A layer without
any error has no point.</p>
<p>{legend}</p>
{_chart(sorted(report.rows, key=lambda row: row["depth"]))}
{report.html_table()}
</body></html>
"""


def _chart(rows: list[Row]) -> str:
    values = [row[key] for row in rows for key in _SERIES if math.isfinite(row[key])] or [0]
    tick = 5 * max(1, math.ceil((max(values) - min(values)) / 40))
    low, high = math.floor(min(values) / tick) * tick, (math.floor(max(values) / tick) + 1) * tick
    floor = _HEIGHT - _BOTTOM

    def x(position: int) -> str:
        return f"{_LEFT + (position + 0.5) * (_WIDTH - _LEFT) / len(rows):.1f}"

    def y(value: float) -> str:
        return f"{floor - (value - low) / (high - low) * (floor - _TOP):.1f}"

    parts = []
    for level in range(low, high + 1, tick):
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_WIDTH}" stroke="#e4e4e4"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(level)}" dy="4" text-anchor="end">{level} dB</text>'
        )
    for position in range(0, len(rows), math.ceil(len(rows) / 55) or 1):
        place = f"translate({x(position)} {floor + 12}) rotate(-55)"
        name = html.escape(rows[position]["name"][-22:])
        parts.append(f'<text transform="{place}" text-anchor="end">{name}</text>')
    for key, colour in _SERIES.items():
        shown = [(x(i), y(row[key]), row) for i, row in enumerate(rows) if math.isfinite(row[key])]
        points = " ".join(f"{across},{down}" for across, down, _ in shown)
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        for across, down, row in shown:
            title = f"<title>{html.escape(row['name'])}: {row[key]:.1f} dB</title>"
            parts.append(
                f'<circle cx="{across}" cy="{down}" r="3.5" fill="{colour}">{title}</circle>'
            )
    label = 'role="img" aria-label="Signal-to-noise ratio by layer"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{"".join(parts)}</svg>'
