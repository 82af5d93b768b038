"""Charts as inline SVG, for the page."""

import html
import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 380, 70, 12, 120
_MOST_LABELS, _LABEL_LENGTH = 48, 22


class Series(NamedTuple):
    colour: str
    decibels: list[float | None]
    """One for each name. A value that is missing or infinite has no point."""
    joined: bool = True


def along_depth(title: str, names: list[str], series: Mapping[str, Series]) -> str:
    points = {
        label: [(i, v) for i, v in enumerate(line.decibels) if v is not None and math.isfinite(v)]
        for label, line in series.items()
    }
    values = [value for line in points.values() for _, value in line] or [0]
    tick = 5 * max(1, math.ceil((max(values) - min(values)) / 40))
    low, high = math.floor(min(values) / tick) * tick, (math.floor(max(values) / tick) + 1) * tick
    floor, radius = _HEIGHT - _BOTTOM, 3.5 if len(names) < 100 else 2.2

    def x(position: int) -> str:
        return f"{_LEFT + (position + 0.5) * (_WIDTH - _LEFT) / len(names):.1f}"

    def y(value: float) -> str:
        return f"{floor - (value - low) / (high - low) * (floor - _TOP):.1f}"

    parts = []
    for level in range(low, high + 1, tick):
        parts.append(f'<path d="M{_LEFT} {y(level)}H{_WIDTH}" stroke="#e4e4e4"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(level)}" dy="4" text-anchor="end">{level} dB</text>'
        )
    for position in range(0, len(names), math.ceil(len(names) / _MOST_LABELS) or 1):
        name = _telling_part(names[position])
        short = name if len(name) <= _LABEL_LENGTH else f"…{name[1 - _LABEL_LENGTH :]}"
        place = f"translate({x(position)} {floor + 12}) rotate(-55)"
        parts.append(f'<text transform="{place}" text-anchor="end">{html.escape(short)}</text>')
    for label, (colour, _, joined) in series.items():
        if joined:
            path = " ".join(f"{x(i)},{y(value)}" for i, value in points[label])
            parts.append(
                f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
            )
        for i, value in points[label]:
            hint = f"<title>{html.escape(names[i])}: {value:.1f} dB</title>"
            point = f'cx="{x(i)}" cy="{y(value)}" r="{radius}" fill="{colour}"'
            parts.append(f"<circle {point}>{hint}</circle>")
    keys = (f'<b style="color:{x.colour}">&#9679; {k}</b>' for k, x in series.items() if points[k])
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}"'
    return f"<p>{' &emsp; '.join(keys)}</p><svg {frame}>{''.join(parts)}</svg>"


class Point(NamedTuple):
    title: str
    speedup: float
    score: float
    is_counted: bool
    is_chosen: bool


def against_speed(points: list[Point], goal: float, target: str) -> str:
    """Scores over speeds, with lines for the target and for the float file's speed."""
    speeds, scores = [1.0, *(x.speedup for x in points)], [goal, *(x.score for x in points)]
    floor = _HEIGHT - 44
    x, y = _axis(speeds, _LEFT, _WIDTH - 150), _axis(scores, floor, _TOP)
    caption = "speed, as a multiple of the float file's"
    parts = [f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 4}" text-anchor="middle">{caption}</text>']
    for tick in _ticks(scores):
        parts.append(f'<path d="M{_LEFT} {y(tick)}H{_WIDTH}" stroke="#e4e4e4"/>')
        parts.append(
            f'<text x="{_LEFT - 6}" y="{y(tick)}" dy="4" text-anchor="end">{tick:g}</text>'
        )
    for tick in _ticks(speeds):
        parts.append(f'<text x="{x(tick)}" y="{floor + 16}" text-anchor="middle">{tick:g}</text>')
    parts.append(f'<path d="M{x(1)} {_TOP}V{floor}" stroke="#bbb"/>')
    parts.append(f'<path d="M{_LEFT} {y(goal)}H{_WIDTH}" stroke="#d55e00" stroke-dasharray="6 4"/>')
    parts.append(
        f'<text x="{_WIDTH}" y="{y(goal)}" dy="-5" text-anchor="end">{html.escape(target)}</text>'
    )
    for title, speedup, score, is_counted, is_chosen in points:
        colour, centre = "#009e73" if is_chosen else "#0072b2", f'cx="{x(speedup)}" cy="{y(score)}"'
        look = f'stroke="{colour}" stroke-width="2" fill="{colour if is_counted else "#fff"}"'
        parts.append(f'<circle {centre} r="{7 if is_chosen else 5}" {look}/>')
        said = html.escape(title) + " (chosen)" * is_chosen
        parts.append(f'<text x="{x(speedup)}" y="{y(score)}" dx="11" dy="4">{said}</text>')
    key = "<p>A filled point was counted on the samples that judge. An open one is as expected.</p>"
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Accuracy against speed"'
    return f"{key}<svg {frame}>{''.join(parts)}</svg>"


def _span(values: list[float]) -> tuple[float, float]:
    margin = 0.1 * (max(values) - min(values)) or 0.01
    return min(values) - margin, max(values) + margin


def _axis(values: list[float], start: float, stop: float) -> Callable[[float], str]:
    low, high = _span(values)
    return lambda value: f"{start + (value - low) / (high - low) * (stop - start):.1f}"


def _ticks(values: list[float]) -> list[float]:
    low, high = _span(values)
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * x for x in (1, 2, 5, 10) if (high - low) / (unit * x) <= 8)
    return [round(n * step, 12) for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _telling_part(name: str) -> str:
    """An activation's quantizer is known by the place that its node's name starts with."""
    place = re.sub(r"/[^/]+/\d+$", "", name)
    hook = r"(pre|post)_hook__([^/]*?)__\d.*"
    return re.sub(hook, lambda found: "" if found.start() else found[2], place).strip("/") or name
