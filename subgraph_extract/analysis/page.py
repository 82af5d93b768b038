"""Reports as one HTML page that loads nothing: the verdict, what to mend, charts, and tables."""

import math
import re
from html import escape
from typing import Any

from ..report import Report, Row, shown_columns, text_of
from ..support.files import PathLike, replacing
from .chart import Series, along_depth

_GREY, _BLUE, _ORANGE = "#767676", "#0072b2", "#d55e00"
_SHOWN = 5
LEAST_GAIN = 0.1
"""In decibels. Less is chance."""
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222 }
body { max-width: 1000px; margin: 2em auto; padding: 0 1em }
h1 { margin-bottom: .2em } h2 { margin: 1.6em 0 .4em } li { margin-bottom: .7em }
.verdict { font-size: 18px; border-left: 5px solid; padding: .3em .8em; background: #f6f6f6 }
.good { border-color: #009e73 } .fair { border-color: #e69f00 } .poor { border-color: #d55e00 }
code { background: #f0f0f0; padding: 1px 4px; overflow-wrap: anywhere } meter { width: 8em }
svg { width: 100% } svg text { font-size: 11px; fill: #444 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 3px 10px; text-align: right; border-bottom: 1px solid #ddd }
.text { text-align: left } td:first-child { overflow-wrap: anywhere; width: 34% }
th { position: sticky; top: 0; background: #fff; white-space: nowrap; cursor: pointer }
th button { all: unset } th button:focus-visible { outline: 2px solid }
[aria-sort=ascending]::after { content: " \\25B2" }
[aria-sort=descending]::after { content: " \\25BC" }
"""
# Each cell has its rank in its column, so that this needs to know nothing of values.
_SORT = """
const head = event.target.closest('th'), body = this.parentNode.tBodies[0];
const sign = head.getAttribute('aria-sort') == 'ascending' ? -1 : 1;
const rank = row => row.cells[head.cellIndex].dataset.rank;
const empty = row => rank(row) === undefined;
body.append(...[...body.rows].sort((a, b) => empty(a) - empty(b) || sign * (rank(a) - rank(b))));
for (const other of head.parentNode.cells) other.removeAttribute('aria-sort');
head.setAttribute('aria-sort', sign > 0 ? 'ascending' : 'descending');
"""


def render(quantizers: Report | None, layers: Report | None) -> str:
    """From the reports of `sensitivity` and `compare`, of which one may be missing."""
    reports = [report for report in (layers, quantizers) if report is not None]
    parts = [_verdict(reports[0].summary)]
    parts.append(_worst_layers(reports[0]) if quantizers is None else _culprits(quantizers))
    if quantizers is not None:
        parts.append(_quantizer_chart(sorted(quantizers, key=lambda row: row["depth"])))
    if layers is not None:
        parts.append(_layer_chart(sorted(layers, key=lambda row: row["depth"])))
    for title, report in (("All quantizers", quantizers), ("All layers", layers)):
        if report is not None and report.rows:
            parts.append(f"<h2>{title}</h2><p>Click a column to sort.</p>{table(report.rows)}")
    parts += [
        f"<p>Skipped {escape(name)}: {escape(why)}</p>" for name, why in reports[0].skipped.items()
    ]
    return document("Quantization error", parts)


def document(title: str, parts: list[str]) -> str:
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1>
{"".join(parts)}
</body></html>
"""


def save(page: str, path: PathLike) -> None:
    with replacing(path) as scratch:
        scratch.write_text(page, encoding="utf-8")


def _verdict(summary: dict[str, Any]) -> str:
    """Agreement decides where there is one, because logits share an offset that flatters SQNR."""
    sqnr, agreement = summary.get("output_sqnr"), summary.get("agreement")
    least = summary.get("worst_part_sqnr", sqnr)
    grades = [] if least is None else [0 if least >= 30 else 1 if least >= 15 else 2]
    grades += (
        [] if agreement is None else [0 if agreement >= 0.97 else 1 if agreement >= 0.85 else 2]
    )
    grade = max(grades, default=2)
    words = ("is close to", "differs noticeably from", "is far from")[grade]
    lead = f"The quantized model {words} the float one."
    lead = lead if grades else "The outputs are not comparable."
    lines = []
    for name, figures in summary.get("outputs", {"output": {"sqnr": sqnr}}).items():
        said = [figures["note"]] if "note" in figures else []
        if figures.get("agreement") is not None:
            what = "the top class agrees" if "kl" in figures else "values agree"
            said.append(f"{what} in {figures['agreement']:.1%} of cases{_certainty(figures)}")
        if figures.get("kl") is not None:
            said.append(f"KL divergence {figures['kl']:.3g}")
        if figures["sqnr"] is not None:
            said.append(f"SQNR {figures['sqnr']:.1f} dB")
        if "worst_part_sqnr" in figures:
            said.append(f"{figures['worst_part_sqnr']:.1f} dB in its worst part")
        lines.append(
            (figures["sqnr"] or -math.inf, f"<br><code>{escape(name)}</code>: {', '.join(said)}.")
        )
    worst = "".join(line for _, line in sorted(lines)[:_SHOWN])
    worst += f"<br>{escape(summary['warning'])}" if "warning" in summary else ""
    return f'<p class="verdict {("good", "fair", "poor")[grade]}"><b>{lead}</b>{worst}</p>'


def _certainty(figures: dict[str, Any]) -> str:
    if "agreement_count" not in figures:  # A released report has none.
        return ""
    low, high = figures["agreement_interval"]
    return f" (of {figures['agreement_count']:,}; 95% interval {low:.0%} to {high:.0%})"


def _culprits(report: Report) -> str:
    rows = sorted((row for row in report if row["cause"]), key=lambda row: -row["share"])[:_SHOWN]
    if not rows:
        return "<h2>What to mend</h2><p>No quantizer changes the outputs.</p>"
    items = [
        f"<li><meter value={row['share']:.3f}></meter> <b>{row['share']:.0%}</b> "
        f"{_named(row)}, {row['role']}{f', {bits} bits' if bits else ''}: "
        f"<b>{row['cause']}</b><br>{_advice(row)}</li>"
        for row in rows
        for bits in [row["bits"]]
    ]
    share = sum(row["share"] for row in rows)
    lead = f"{len(rows)} of {len(report)} quantizers account for {share:.0%} of the error."
    note = escape(report.summary.get("note", ""))
    return (
        f"<h2>What to mend</h2><p>{lead} {note}</p><ol>{''.join(items)}</ol><p>Each gain was "
        "measured alone, on the first samples. <code>recover</code> combines such changes, and "
        "calibrates after them.</p>"
    )


def _advice(row: Row) -> str:
    if (gain := row.get("gain")) is None:
        return "No change to it was tried."
    if gain < LEAST_GAIN:
        return f"Leave it: switching it off was tried, and gave {gain:+.1f} dB."
    call = f"place(model, example, {{{_label(row)!r}: None}})"
    return f"Switching it off gained {gain:.1f} dB: <code>{escape(call)}</code>"


def _label(row: Row) -> str:
    return row.get("label") or row["name"]


def _named(row: Row) -> str:
    return re.sub("`(.*?)`", r"<code>\1</code>", escape(_label(row)))


def _worst_layers(report: Report) -> str:
    rows = [row for row in report.sorted("isolated_sqnr") if _is_finite(row["isolated_sqnr"])]
    items = [
        f"<li><code>{escape(r['name'])}</code>: {r['isolated_sqnr']:.1f} dB</li>" for r in rows[:3]
    ]
    return (
        "<h2>What to mend</h2><p>These layers' weights have the largest error of their own."
        f"</p><ol>{''.join(items)}</ol><p>They need not be those "
        "that hurt the outputs. <code>sensitivity</code> names the quantizers that do, and their "
        "remedies: pass its report to <code>save_html</code>.</p>"
    )


def _quantizer_chart(rows: list[Row]) -> str:
    colours = {"weight": _BLUE, "activation": _ORANGE, "bias": _GREY}
    series = {
        role: Series(
            colour, [row["output_sqnr"] if row["role"] == role else None for row in rows], False
        )
        for role, colour in colours.items()
    }
    title = "Each quantizer alone"
    lead = "<p>The model's SQNR if only this quantizer were on. The lowest points hurt most.</p>"
    return f"<h2>{title}</h2>{lead}{along_depth(title, list(map(_label, rows)), series)}"


def _layer_chart(rows: list[Row]) -> str:
    colours = {"weight_sqnr": _GREY, "isolated_sqnr": _BLUE, "accumulated_sqnr": _ORANGE}
    series = {key: Series(colour, [row[key] for row in rows]) for key, colour in colours.items()}
    title = "Error along the model"
    lead = (
        "<p>Higher is better. <i>Isolated</i> is the quantized layer on the float model's input, "
        "and <i>accumulated</i> is the layer inside the quantized model. A layer without error "
        "has no point.</p>"
    )
    return f"<h2>{title}</h2>{lead}{along_depth(title, [row['name'] for row in rows], series)}"


def table(rows: list[Row]) -> str:
    filled = {key for row in rows for key, value in row.items() if value not in (None, "")}
    keys = [key for key in shown_columns(rows[0]) if key in filled - {"remedy"}]
    head, cells = [], [list[str]() for _ in rows]
    for key in keys:
        values = sorted({row[key] for row in rows if row[key] is not None})
        ranks = {value: f' data-rank="{rank}"' for rank, value in enumerate(values)}
        style = ' class="text"' if isinstance(values[0], str) else ""
        head.append(f"<th{style}><button>{escape(key)}</button></th>")
        for line, row in zip(cells, rows, strict=True):
            shown = f"{row[key]:.1%}" if key == "share" else text_of(row[key])
            line.append(f"<td{style}{ranks.get(row[key], '')}>{escape(shown)}</td>")
    body = "".join(f"<tr>{''.join(line)}</tr>" for line in cells)
    header = f'<thead onclick="{escape(_SORT)}"><tr>{"".join(head)}</tr></thead>'
    return f"<table>{header}<tbody>{body}</tbody></table>"


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)
