"""Looks for the fastest file that meets a target, from all integers to all float."""

import functools
import math
import sys
from collections.abc import Iterator

from tqdm.auto import tqdm

from ..deploy import runtimes
from ..deploy.proof_file import File
from ..deploy.proof_source import Source
from ..deploy.runtime import Runtime
from ..deploy.verify_onnx import prove
from ..errors import ExtractionError, first_line
from ..extract.placement import Edit, Entry, Placement
from ..ir.interpreter import evaluate
from ..report import Report, Row
from ..support import ranks
from ..support.memory import ignoring, raise_if_out_of_memory
from .calibrate import calibrated_if_better
from .candidates import Candidate, Files
from .journal import Journal
from .ladder import Ladder
from .quantize import Quantization
from .retarget import retargeted
from .stretches import Stretches
from .targets import Metric, Target

_CLEARLY_FASTER = 1.03
"""Times differ by this much from run to run, so integers must gain more to be preferred."""
_MOST_RUNGS, _MOST_FILES = 4, 7
"""For one runtime, and in all. Each costs a calibration, and a call of any metric."""


class Search:
    def __init__(self, files: Files, target: Target, journal: Journal, shown: bool) -> None:
        self.files, self.workspace, self.target = files, files.workspace, target
        self.journal, self.shown = journal, shown and ranks.rank() == 0
        self.is_own_truth = bool(self.workspace.routes[0].reference.program.quantizers)
        self.floats: dict[str, Candidate] = {}
        """By runtime."""
        self.obstacles: dict[str, str] = {}
        """Why a runtime has no integer candidate."""
        self.advisers: list[Candidate] = []
        """Those of runtimes that were not asked for. They are never chosen."""

    def run(self, chosen: list[Runtime]) -> Candidate:
        """Where no file meets the target, the one that comes nearest."""
        chosen = self._with_float_files(chosen)
        self.files.time(self.files.candidates)
        climbs = list(filter(None, map(self._climb, chosen)))
        for climb in climbs:
            climb.try_rung(0)
        for runtime in chosen if self.is_own_truth else ():
            self.add("as given", runtime, self.workspace.start)
        while True:
            for climb in climbs:
                climb.go_on()
            if (best := self._fastest()) is None:
                return self._nearest()
            self._judge(best)
            if not best.has_failed:
                return best

    def try_other_runtimes(self) -> None:
        """Once float has won, for advice that was tried."""
        for runtime in (x for x in installed_runtimes() if x.name not in self.floats):
            with ignoring(ExtractionError):  # It may not take this model.
                self.advisers += [climb.try_rung(0)] if (climb := self._climb(runtime)) else []

    def add(self, title: str, runtime: Runtime, placement: Placement) -> Candidate:
        candidate = self.files.write(title, runtime, placement)
        candidate.expected = self.target.expect(candidate.subject)
        self.files.time([next(iter(self.floats.values())), candidate], keeps_first=True)
        speed = f", at {self.speedup(candidate):.2f} of float's speed" if candidate.ms else ""
        self.say(f"{title} in {runtime.name}: expect {candidate.expected:.4g}{speed}")
        return candidate

    def speedup(self, candidate: Candidate) -> float:
        """Over the float file in its own runtime, or else in the one that was asked for."""
        plain = self.floats.get(candidate.runtime.name) or next(iter(self.floats.values()))
        return (plain.ms or 1.0) / (candidate.ms or 1.0)

    def promising(self) -> list[Candidate]:
        """Those that are expected to meet the target, and have not been judged to miss it."""
        left = (x for x in self.files.candidates if not x.has_failed and x not in self.advisers)
        return [x for x in left if x.expected is None or x.expected >= self.target.aim]

    def is_beaten(self, candidate: Candidate) -> bool:
        """Whether one that is accurate enough is as fast. Then no safer one of its kind can win."""
        return any(not self.is_faster(candidate, x) for x in self.promising())

    def is_faster(self, candidate: Candidate, other: Candidate) -> bool:
        return _cost(candidate) < _cost(other)

    def say(self, line: str) -> None:
        if self.shown:
            tqdm.write(line, sys.stderr)

    def _with_float_files(self, chosen: list[Runtime]) -> list[Runtime]:
        """The runtimes that take the model at all. It raises if none does."""
        for runtime in chosen:
            try:
                self.floats[runtime.name] = self._float_file(runtime)
            except ExtractionError as error:
                if runtime is chosen[-1] and not self.floats:
                    raise
                self.say(f"{runtime.name} does not compete: {first_line(error)}")
        for plain in () if isinstance(self.target, Metric) else self.floats.values():
            plain.expected = self.target.expect(plain.subject)
        return [runtime for runtime in chosen if runtime.name in self.floats]

    def _float_file(self, runtime: Runtime) -> Candidate:
        """A model that is its own truth keeps its weights' values, and loses its quantizers."""
        if not self.is_own_truth:
            return self.files.write("float", runtime, None)
        matches = self.workspace.program(self.workspace.start).quantizers.values()
        whole = (x for x in matches if all(used is x.tensor for _, used in x.uses[:1]))
        entries = [Entry(x.name, None, value=evaluate(x.tensor)) for x in whole]
        return self.files.write("float", runtime, self.workspace.start.then(Edit(entries)))

    def _climb(self, runtime: Runtime) -> "_Climb | None":
        workspace, fusion = self.workspace, runtime.fusion_on(self.files.processor)
        self.say(f"Placing the quantizers for {runtime.name}")
        program = workspace.program(workspace.start)
        if not any(map(fusion.takes, program.matches.values())) and program.quantizers:
            return _Climb(self, runtime, workspace.start, [], "retarget")
        if program.quantizers:
            placed = retargeted(workspace, workspace.start, runtime.name, fusion, self.shown)
            return _Climb(self, runtime, *placed, "retarget")
        try:
            quantization = Quantization(workspace, runtime.name, fusion, 8)
        except ExtractionError as error:
            raise_if_out_of_memory(error)
            self.obstacles[runtime.name] = str(error)
            return None
        placement = quantization.run(self.shown)
        return _Climb(self, runtime, placement, list(quantization.changes(placement)), "quantize")

    def _fastest(self) -> Candidate | None:
        self.files.time(self.files.candidates)
        return min(self.promising(), key=_cost, default=None)

    def _judge(self, candidate: Candidate) -> None:
        self.say(f"Judging {candidate.title} in {candidate.runtime.name}")
        candidate.verdict = self.target.judge(candidate.subject)
        if not candidate.has_failed:
            self._prove(candidate)

    def _prove(self, candidate: Candidate) -> None:
        source = Source(self.workspace.graph(candidate.placement), self.files.example)
        file, processor = File(candidate.path), self.files.processor
        candidate.proof = prove(source, file, candidate.runtime, processor, None)

    def _nearest(self) -> Candidate:
        """The files of the model as it is are judged too, whatever was expected of them."""
        for candidate in self.files.candidates:
            is_exact = candidate.placement is (self.workspace.start if self.is_own_truth else None)
            if is_exact and candidate.verdict is None:
                self._judge(candidate)
        judged = {x: x.verdict.value for x in self.files.candidates if x.verdict}
        passed = (x for x in judged if not x.has_failed)
        best = min(passed, key=_cost, default=max(judged, key=judged.__getitem__))
        if best.proof is None:
            self._prove(best)
        return best


class _Climb:
    """One runtime's candidates. Each takes more stretches of the placement back to float."""

    def __init__(
        self, search: Search, runtime: Runtime, start: Placement, rows: list[Row], step: str
    ) -> None:
        self.search, self.runtime, self.start = search, runtime, start
        self.rows, self.step = [{"step": step} | row for row in rows], step
        self.tried: dict[int, Candidate] = {}

    @functools.cached_property
    def stretches(self) -> Stretches:
        fusion = self.runtime.fusion_on(self.search.files.processor)
        return Stretches(self.search.workspace, self.start, fusion)

    def go_on(self) -> None:
        for rung in self._rungs():
            self.try_rung(rung)

    def try_rung(self, rung: int) -> Candidate:
        search, floats = self.search, self.stretches.rungs[rung] if rung else frozenset[str]()
        placement, steps = self.stretches.placement(floats) if rung else self.start, {}
        steps[self.step] = Report(self.rows)
        if not search.is_own_truth:
            given = search.workspace, placement, search.journal, search.shown
            placement, steps["calibrate"] = calibrated_if_better(*given)
        title = f"{len(floats)} layer{'s' * (len(floats) > 1)} in float" if rung else "integers"
        self.tried[rung] = candidate = search.add(title, self.runtime, placement)
        names = (x for x in search.workspace.program(self.start).matches if x in floats)
        change = {"change": "back to float", "reason": "the target needs its precision"}
        candidate.rows = self.rows + [
            {"step": "search", "name": x, "label": x} | change for x in names
        ]
        candidate.steps = steps
        return candidate

    def _rungs(self) -> Iterator[int]:
        """A model that is its own truth would only move away from it."""
        while not self.search.is_own_truth:
            if len(self.tried) >= _MOST_RUNGS or len(self.search.files.candidates) >= _MOST_FILES:
                return
            short = [n for n, x in self.tried.items() if x not in self.search.promising()]
            if not short or self.search.is_beaten(self.tried[max(short)]):
                return
            ladder = Ladder(list(map(self.stretches.noise, self.stretches.rungs)))
            for rung, candidate in self.tried.items():
                ladder.excesses[rung] = self.search.target.excess(candidate.expected or 0.0)
                if candidate.has_failed:
                    ladder.note_miss(rung)
            if (following := ladder.next_rung()) is None:
                return
            yield following


def installed_runtimes() -> list[Runtime]:
    found = map(runtimes.named, runtimes.NAMES)
    return [x for x in found if x.session.device == "cpu" and x.session.is_available()]


def _cost(candidate: Candidate) -> float:
    """Where it cannot be timed, more integers count as faster."""
    if candidate.ms is None:
        return math.exp(-candidate.integers)
    return candidate.ms * (_CLEARLY_FASTER if candidate.integers else 1)
