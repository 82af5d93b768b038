"""What `ship` returns: a verdict of a few lines, and a page."""

from collections import defaultdict
from html import escape
from pathlib import Path
from typing import Any

from torch import nn

from ..analysis import page
from ..analysis.chart import Point, against_speed
from ..deploy.processors import why_not_here
from ..errors import quoted
from ..report import Report, Row
from ..support.data import size_of
from ..support.files import PathLike
from .candidates import Candidate
from .search import Search

_GRADES = {"reached": "good", "likely": "fair", "missed": "poor"}


class Shipment(Report):
    """It prints as a short verdict. Its rows are the changes that were made."""

    def __repr__(self) -> str:
        return "\n".join(f"{key + ':':<10}{line}" for key, line in self._lines().items())

    def to_html(self) -> str:
        """One self-contained page: the verdict, the candidates, and the changes by reason."""
        facts, rows = self.summary, self.summary["candidates"]
        parts = [self._repr_html_(), "<h2>Candidates</h2>"]
        scored = (x for x in rows if x["speedup"] and (x["counted"], x["expected"]) != (None, None))
        if points := list(map(self._point, scored)):
            parts.append(against_speed(points, facts["goal"], facts["target"]))
        parts += [page.table(rows), "<h2>Changes</h2>", _by_reason(self.rows)]
        if proof := facts["steps"]["proof"]["layers"]:
            parts.append(f"<h2>Proof</h2><details><summary>{len(proof)} layers</summary>")
            parts.append(f"{page.table(proof)}</details>")
        return page.document("Shipped model", parts)

    def save_html(self, path: PathLike) -> None:
        page.save(self.to_html(), path)

    def _repr_html_(self) -> str:
        lines = (f"<b>{key.capitalize()}:</b> {escape(x)}" for key, x in self._lines().items())
        grade = _GRADES[self.summary["verdict"]] if self.summary["proved"] else "poor"
        return f'<p class="verdict {grade}">{"<br>".join(lines)}</p>'

    def _lines(self) -> dict[str, str]:
        facts, word = self.summary, self.summary["verdict"]
        target = facts["target"] + (f" in {facts['task']}" if facts["task"] else "")
        said = ": ".join(
            filter(None, [word.upper() if word == "missed" else word, facts["obstacle"]])
        )
        accuracy, counted = self._shown(facts["score_after"]), "by your metric, on the file"
        if "float_metric" not in facts:
            accuracy += f", and at least {self._shown(facts['score_at_least'])} with 95% confidence"
            counted = f"on the file, with {facts['samples_scored']:,} of {facts['measured_on']}"
        if ignored := facts.get("outputs_not_scored"):
            counted += f". Not scored: {ignored}"
        if (plain := facts.get("float_metric", facts.get("float_accuracy"))) is not None:
            accuracy += f". The model has {self._shown(plain)}"
        if (drop := facts.get("drop_at_most")) is not None:
            accuracy += f", and the drop is at most {100 * drop:.1f} points"
        size, float_size = facts["bytes"] / 1e6, facts["float_bytes"] / 1e6
        proof = f"proved in {facts['runtime']}" if facts["proved"] else f"FAILED: {facts['cause']}"
        only = f", which only takes a batch of {facts['batch']}, as the model's code fixes it"
        return {
            "file": facts["file"] + (only if facts["batch"] else ""),
            "target": f"{target}, {said}",
            "accuracy": accuracy,
            "counted": counted.replace(" of samples", " samples"),
            "speed": facts["speed"],
            "size": f"{size:.3g} MB, against {float_size:.3g} MB of float weights",
            "proof": proof,
        }

    def _shown(self, score: float) -> str:
        facts = self.summary
        if facts["target"].startswith("output_sqnr"):
            return f"{score:.1f} dB"
        return f"{score:.1%}" if facts["task"] in ("classes", "labels") else f"{score:.4g}"

    def _point(self, row: Row) -> Point:
        is_judged = row["counted"] is not None
        score = row["counted"] if is_judged else row["expected"]
        title = f"{row['name']}, {row['runtime']}"
        return Point(title, row["speedup"], score, is_judged, row["outcome"] == "chosen")


def shipment_of(search: Search, best: Candidate, path: Path, model: nn.Module) -> Shipment:
    assert best.verdict is not None and best.proof is not None
    verdict, proof, target = best.verdict, best.proof.summary, search.target
    summary = {
        "file": str(path),
        "batch": best.batch,
        "runtime": proof["runtime"],
        **target.facts(),
        "goal": target.goal,
    }
    summary |= (
        verdict.summary()
        | target.figures(verdict.value, verdict.meter)
        | search.workspace.samples.measured_on()
    )
    summary["obstacle"] = _NO_FILE if verdict.word == "missed" else verdict.doubt()
    plain, speed = search.floats[best.runtime.name], _speed(search, best)
    if obstacle := why_not_here(best.runtime, search.files.processor):
        summary["measured_on"] += f", as the file is written and not in {best.runtime.name}"
        speed = f"not measured: {obstacle}"
    summary |= {"ms": best.ms, "float_ms": plain.ms, "speedup": best.ms and search.speedup(best)}
    summary |= {"speed": speed, "integer_layers": proof["integer_layers"]}
    summary["bytes"] = sum(x.stat().st_size for x in best.path.parent.iterdir())
    summary["float_bytes"] = sum(x.nbytes for x in model.parameters())
    summary |= {"proved": proof["ok"], "cause": proof["cause"]}
    summary["candidates"] = [_row(search, x, best) for x in search.files.candidates]
    summary["steps"] = {k: x.to_dict() for k, x in (best.steps | {"proof": best.proof}).items()}
    return Shipment(best.rows, **summary, ok=not best.has_failed)


_NO_FILE = "no file meets it in the runtime, and this one comes nearest"


def _speed(search: Search, best: Candidate) -> str:
    if best.integers and (speedup := search.speedup(best)) < 1:
        return f"{speedup:.2f} of the float file's, which did not meet the target"
    if best.integers:
        gain = f"{search.speedup(best):.2f} times as fast as the float file"
        return f"{gain}, on one {_timed_on(search)} and thread"
    if best.has_failed:
        return "it is the float file"
    return f"FLOAT is the fastest file that meets the target. {_advice(search, best)}"


def _timed_on(search: Search) -> str:
    return "sample" if size_of(search.files.example) == 1 else "batch"


def _advice(search: Search, best: Candidate) -> str:
    """What would have allowed integers. All of it has been run."""
    gains = {x: (best.ms or 0) / x.ms for x in search.files.candidates if x.integers and x.ms}
    if not gains:
        return next(iter(search.obstacles.values()), "")
    faster = {x: _score(x) for x in gains if search.is_faster(x, best)}
    if not faster:
        names = " or ".join(dict.fromkeys(x.runtime.name for x in gains))
        left = quoted(list(search.workspace.routes[0].skipped)[:3])
        most = max(gains.values())
        said = f"On one {_timed_on(search)}, integers ran at {most:.2f} of its speed at best"
        said += f", in {names}"
        return f"{said}, with {left} still in float" if left else said
    elsewhere = [x for x in search.advisers if x in faster and faster[x] >= search.target.aim]
    other = max(elsewhere or faster, key=lambda x: (x not in search.advisers, faster[x]))
    ran = f"In {other.runtime.name}, integers ran {gains[other]:.2f} times as fast as this file"
    if other.proof is not None and not other.proof:
        return f"{ran}, but failed their proof: {other.proof.summary['cause']}"
    if elsewhere:
        return f"{ran}, and are expected to meet it"
    return f"{ran}, and {search.target.allowing(faster[other])} would allow them"


def _score(candidate: Candidate) -> float:
    scores = [candidate.expected, candidate.verdict and candidate.verdict.value]
    return min(x for x in scores if x is not None)


def _row(search: Search, candidate: Candidate, best: Candidate) -> Row:
    verdict, proof = candidate.verdict, candidate.proof
    outcomes: Any = {
        "chosen": candidate is best,
        "missed the target": verdict and verdict.word == "missed",
        "failed its proof": proof is not None and not proof,
        "not asked for": candidate in search.advisers,
        "expected to fall short": candidate not in search.promising(),
        "slower": True,
    }
    plain = search.floats[best.runtime.name].ms
    return {
        "name": candidate.title,
        "runtime": candidate.runtime.name,
        "ms": candidate.ms,
        "speedup": plain and candidate.ms and plain / candidate.ms,
        "expected": candidate.expected,
        "counted": verdict and verdict.value,
        "outcome": next(word for word, holds in outcomes.items() if holds),
    }


def _by_reason(rows: list[Row]) -> str:
    """A layer that went back to float shows only as that."""
    groups = defaultdict[tuple[str, str], list[str]](list)
    for row in {row["name"]: row for row in rows}.values():
        groups[row["change"], row["reason"]].append(f"<code>{escape(row['label'])}</code>")
    lines = (
        f"<details><summary><b>{len(names)} &times; {escape(change)}</b>: {escape(reason)}"
        f"</summary><p>{', '.join(names).replace('`', '')}</p></details>"
        for (change, reason), names in groups.items()
    )
    return "".join(lines) or "<p>None.</p>"
