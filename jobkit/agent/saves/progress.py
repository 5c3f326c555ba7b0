"""Follows the ranks' steps and scores, as evidence that they went on after a save and of how good it is."""

from __future__ import annotations

import re
import threading
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, NamedTuple

from jobkit.agent.file_events import Change, Event
from jobkit.agent.saves.parts import Part
from jobkit.agent.shipping.log_formats import Values, read_trainer
from jobkit.model.file_names import is_plain

_COUNTER = re.compile(
    r"(?<![a-z])(epoch|step|iter(?:ation)?|batch|update)['\"]?[\s:=#\[(']*(\d+(?:\.\d+)?)", re.IGNORECASE
)
_BAR = re.compile(r"(?<![\d.])([1-9]\d*)/\d+ \[")
_TRAINING = re.compile(r"loss|epoch|train|step|iter", re.IGNORECASE)
_EVALUATING = re.compile(r"(?<![a-z])(e?val|validat|test|sanity|predict)\w*(?![\w=])", re.IGNORECASE)
# A script may print these between two files of one save.
_SAVING = re.compile(r"sav(e|ing)|checkpoint|ckpt|wr[io]t|dump|load|resum|restor", re.IGNORECASE)
_LONGEST_LINE = 4096
_SOON_SECONDS = 2.0


class Line(NamedTuple):
    """What one line of a log, or one call of `jobkit.job`, says."""

    rank: int
    position: dict[str, object]  # such as {"epoch": "3"}
    values: Values
    commit: dict[str, Any] | None = None
    from_trainer: bool = False  # Hugging Face's, which evaluates before it saves, never after
    is_evaluation: bool = False  # one of Trainer's
    is_unfinished: bool = False  # it comes again once it has ended
    may_be_earlier: bool = False  # than the files that the same look has put before it


class LineQueue:
    """A stream's lines that wait to be put in order with the file events. Those that say nothing are None."""

    def __init__(self) -> None:
        self._lines: list[Line | None] = []
        self._lock = threading.Lock()

    def put(self, lines: list[Line | None]) -> None:
        """Add lines, from any thread."""
        with self._lock:
            self._lines += lines

    def take(self) -> list[Line | None]:
        """Remove and return all lines."""
        with self._lock:
            lines, self._lines = self._lines, []
        return lines


def merge_lines(changes: list[Change], drained: dict[str, list[Line | None]]) -> Iterator[Change | Line]:
    """Put the lines of each stream among the file events of one look.

    An OUTPUT event stands for one line or more, so only a stream's last lines have a known place, and the rest
    come as early as they can. It may also stand for a piece of a line, so lines are marked unless there is
    only one to each *stretch*: the stream's events between two files that may belong to a save.
    """
    events: Counter[str] = Counter()
    stretches: Counter[str] = Counter()
    begun: set[str] = set()
    stretch_of = []
    for change in changes:
        if change.event is Event.OUTPUT:
            events[change.path] += 1
            stretches[change.path] += change.path not in begun
            begun.add(change.path)
            stretch_of.append(stretches[change.path])
        elif not is_plain(change.path):
            begun.clear()
    waiting = {
        name: deque([line for line in lines[:-1] if not (line and line.is_unfinished)] + lines[-1:])
        for name, lines in drained.items()
    }
    has_long_line = {name for name, lines in waiting.items() if len(lines) < stretches[name]}
    for name in waiting.keys() - events.keys():
        yield from filter(None, waiting[name])
    numbers = iter(stretch_of)
    for change in changes:
        if change.event is not Event.OUTPUT:
            yield change
            continue
        name, stretch = change.path, next(numbers)
        events[name] -= 1
        while len(waiting[name]) > events[name]:
            line = waiting[name].popleft()
            is_crowded = len(waiting[name]) > stretches[name] - stretch
            if line:
                yield line._replace(may_be_earlier=stretch > 1 and (is_crowded or name in has_long_line))


class LogReader:
    """Reads steps and scores from what a rank prints, every redraw of a progress bar included."""

    def __init__(self, rank: int, values_in: Callable[[str], tuple[Values, int | None]]) -> None:
        self.queue = LineQueue()
        self._rank = rank
        self._values_in = values_in
        self._partial = ""
        self._in_bar = False
        self._shown: Values = {}

    def feed(self, data: bytes) -> None:
        """Take more of the rank's output."""
        *pieces, self._partial = re.split(r"(\r?\n|\r)", self._partial + data.decode("utf-8", "replace"))
        lines = []
        for text, end in zip(pieces[::2], pieces[1::2]):
            if text or end != "\r":
                lines.append(self._read(text[:_LONGEST_LINE], redrawn=self._in_bar or end == "\r"))
            self._in_bar = end == "\r"
        if self._in_bar and self._partial.rstrip().endswith("]"):  # a bar ends only when it is redrawn
            lines.append(self._read(self._partial, redrawn=True))
            self._partial = ""
        self._partial = self._partial[:_LONGEST_LINE]
        if self._partial or not lines:
            lines.append(Line(self._rank, _position_in(self._partial, None), {}, is_unfinished=True))
        self.queue.put(lines)

    def _read(self, text: str, redrawn: bool) -> Line | None:
        values, step = self._values_in(text)
        from_trainer = bool(values and read_trainer(text))
        if redrawn and not from_trainer:  # a bar repeats a score until the next one is measured
            values = {name: value for name, value in values.items() if self._shown.get(name, "") != value}
        self._shown.update(values)
        position = _position_in(text, step)
        if not (position or values):
            return None
        return Line(self._rank, position, values, None, from_trainer, from_trainer and "'eval_" in text)


def _position_in(text: str, step: int | None) -> dict[str, object]:
    position: dict[str, object] = {word.lower(): number for word, number in _COUNTER.findall(text)}
    bar = _BAR.search(text)
    if bar and _TRAINING.search(text):
        position["bar"] = bar[1]
    if step is not None:
        position.setdefault("step", str(step))
    if position and _EVALUATING.search(text):
        position = {word: number for word, number in position.items() if word == "epoch"}
    return {} if position and _SAVING.search(text) else position


class Steps:
    """Counts how often each rank has logged that it is further on."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()  # only ranks that have moved at least once
        self.reports: Counter[int] = Counter()  # each rank's lines with a score or a new position
        self.unfinished: dict[int, dict[str, object]] = {}  # by rank, what a line that has yet to end says
        self._positions: dict[int, dict[str, object]] = {}

    @property
    def total(self) -> int:
        """The steps of all ranks together."""
        return sum(self.counts.values())

    @property
    def has_begun(self) -> bool:
        """Whether any rank has logged a step, even if only its first."""
        return any(self._positions.values())

    def logs(self, rank: int) -> bool:
        """Whether this rank has logged a step."""
        return bool(self._positions.get(rank))

    def note(self, line: Line) -> dict[str, object]:
        """Count a step if the line moves counters, and return their old values. A first value proves nothing."""
        if line.is_unfinished:
            self.unfinished[line.rank] = line.position
            return {}
        known = self._positions.setdefault(line.rank, {})
        left = {
            word: known[word] for word, number in line.position.items() if known.get(word, number) != number
        }
        if left:
            self.counts[line.rank] += 1
            self.unfinished.pop(line.rank, None)
        if line.values or line.position.items() - known.items():
            self.reports[line.rank] += 1
        known.update(line.position)
        return left


@dataclass
class _Score:
    value: float | None
    rank: int
    steps: int
    time: float
    is_first: bool
    owners: dict[object, tuple[Part, float | None]] = field(default_factory=dict)  # by lane; with the delay


@dataclass
class _Waiting:
    part: Part
    steps: Counter[int]
    time: float
    baselines: dict[str, float]  # scores from before training, and how long before the save they came


class Scores:
    """Gives each save the metrics that were measured on it, whether they were logged before or after it.

    A score belongs to a save if no step lies between them. If that holds for two saves, the earlier one takes
    it, unless it has a score already or the later one follows the score at once.
    """

    def __init__(self, steps: Steps, changed: Callable[[Part], None]) -> None:
        self._steps = steps
        self._changed = changed
        self._latest: dict[str, _Score] = {}
        self._waiting: dict[object, _Waiting] = {}
        self._evaluated: set[str] = set()

    def measured(self, line: Line, steps_before: int, now: float) -> None:
        """Take a line's values. `steps_before` is its rank's count without the line itself."""
        if line.from_trainer:
            steps_before = self._steps.counts[line.rank]
        if line.is_evaluation:
            self._evaluated.update(line.values)
        for name, value in line.values.items():
            earlier = self._latest.get(name)
            if earlier and earlier.rank < line.rank:
                continue  # where ranks log the same name, the lowest speaks for the node
            score = _Score(value, line.rank, self._steps.counts[line.rank], now, earlier is None)
            self._latest[name] = score
            for lane, waiting in self._waiting.items():
                delay = now - waiting.time
                is_open = name not in waiting.part.metrics or delay < waiting.baselines.pop(name, 0) / 2
                if waiting.steps[line.rank] == steps_before and is_open:
                    waiting.part.metrics[name] = value
                    # Of Trainer's lines, only the closing ones follow their save.
                    if line.from_trainer and not self.knows("train_runtime"):
                        waiting.part.evaluated.append(name)
                    score.owners[lane] = waiting.part, delay
                    self._changed(waiting.part)

    def knows(self, name: str) -> bool:
        """Whether a value of this name has been measured."""
        return name in self._latest

    def unclaimed(self, lane: object) -> Values:
        """The scores since the last step that no save of this lane has."""
        current = (item for item in self._latest.items() if item[1].steps == self._steps.counts[item[1].rank])
        return {name: score.value for name, score in current if lane not in score.owners}

    def saved(self, lane: object, part: Part, now: float) -> None:
        """A save has begun. Those of one `lane` follow each other, so they never share a score."""
        baselines = {}
        part.evaluated = sorted(self._evaluated)
        for name, score in self._latest.items():
            owner, delay = score.owners.get(lane, (None, None))
            since = now - score.time
            if score.steps != self._steps.counts[score.rank]:
                continue
            if owner and not (delay and since < min(_SOON_SECONDS, delay / 10)):
                continue
            if owner:
                del owner.metrics[name]
                self._changed(owner)
            part.metrics[name] = score.value
            score.owners[lane] = part, None
            if score.is_first:
                baselines[name] = since
        self._waiting[lane] = _Waiting(part, self._steps.counts.copy(), now, baselines)
