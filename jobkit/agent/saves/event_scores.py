"""Gives saves the metric of `checkpoints.best` from event files, and passes their scalars on to a sweep.

A writer may hold its records back for minutes. So they are put in order with the saves by the times that they
carry, and a save *awaits* its score, safe from `keep`, until the file has got past it.
"""

from __future__ import annotations

import posixpath
import re
from collections import deque
from contextlib import suppress
from typing import Callable, NamedTuple

from jobkit.agent.context import AttemptContext
from jobkit.agent.file_events import Change, Event, FileEvents
from jobkit.agent.output_tree import OutputTree
from jobkit.agent.saves.parts import Part
from jobkit.agent.saves.progress import Line, Scores, Steps
from jobkit.runstore.event_records import Scalar, is_event_file, is_named, read_scalars

_MOST_AWAITING = 32  # a file that is never written again must not make every save stay


class _Save(NamedTuple):
    lane: object
    part: Part
    time: float


class EventScores:
    """In each look at the output tree, call `read` before taking its changes, and `update` after noting them."""

    def __init__(
        self,
        context: AttemptContext,
        tree: OutputTree,
        events: FileEvents,
        is_logged: Callable[[str], bool],
        changed: Callable[[Part], None],
    ) -> None:
        """A metric that `is_logged` in another way is left to that."""
        self._context = context
        self._tree = tree
        self._metric = context.run.job.checkpoints.best or ""
        self._is_logged = is_logged
        self._changed = changed
        # What a file held at the start is an earlier attempt's, or came with the code.
        self._offsets = {path: state.size for path, state in events.files.items() if is_event_file(path)}
        self._grown: set[str] = set()
        self._fresh: dict[str, list[Scalar]] = {}
        self._timelines: dict[str, _Timeline] = {}
        self._saves: deque[_Save] = deque()
        self._has_news = False

    def note(self, change: Change) -> None:
        """Take in what happened to a file."""
        if (self._metric or self._context.on_scalars) and is_event_file(change.path):
            if change.event is Event.DELETED:
                self._offsets.pop(change.path, None)
            else:
                self._grown.add(change.path)

    def saved(self, lane: object, part: Part, path: str) -> None:
        """A save has begun with this file."""
        if not self._metric:
            return
        time = part.created
        with suppress(OSError):  # we may have heard of it late
            time = min(time, self._tree.locate(path).lstat().st_ctime)
        self._saves.append(_Save(lane, part, time))
        self._has_news = True
        for timeline in self._timelines.values():
            timeline.ahead.append(self._saves[-1])

    def read(self) -> None:
        """Read the new records. Every save that began before them is among the changes that are taken next."""
        grown, self._grown = self._grown, set()
        for path in grown:
            with suppress(OSError), self._tree.locate(path).open("rb") as file:
                file.seek(self._offsets.get(path, 0))
                self._fresh[path] = list(read_scalars(file, path))
                self._offsets[path] = file.tell()

    def update(self, at_end: bool) -> None:
        """Give the saves what the records say."""
        fresh, self._fresh = self._fresh, {}
        for path, scalars in fresh.items():
            if self._context.on_scalars:
                self._context.on_scalars(posixpath.dirname(path), scalars)
            if self._metric:
                if path not in self._timelines:
                    self._timelines[path] = _Timeline(posixpath.dirname(path), self._metric, self._saves)
                for scalar in scalars:
                    self._timelines[path].add(scalar)
        if fresh or self._has_news or at_end:
            self._has_news = False
            self._score_saves(at_end)

    def _score_saves(self, at_end: bool) -> None:
        is_logged = self._is_logged(self._metric)
        sources = [line for _, line in sorted(self._timelines.items()) if line.has_metric and not is_logged]
        # Folders that differ only in numbers are those of ranks, or of one fit after another.
        kinds = {re.sub(r"\d+", "", line.folder): line.folder for line in sources}
        if len(kinds) > 1:
            names = " or ".join(f"'{folder}/{self._metric}'" for folder in kinds.values())
            self._context.notify(
                f"Several folders log '{self._metric}' (checkpoints.best). Name one: {names}."
            )
        surplus = len(self._saves) - _MOST_AWAITING
        for index, save in enumerate(self._saves):
            is_last_chance = at_end or index < surplus
            for line in self._timelines.values() if is_last_chance else ():
                line.reach(save.time)
            part, before = save.part, (dict(save.part.metrics), save.part.awaits_score)
            if sources:
                scores = [line.score_of(save) for line in reversed(sources)] if len(kinds) == 1 else []
                part.metrics.pop(self._metric, None)
                for score in scores:
                    part.metrics.update(score)
            may_come = bool(self._timelines) and not any(line.is_past(save) for line in sources)
            part.awaits_score = may_come and not (is_logged or is_last_chance)
            if before != (part.metrics, part.awaits_score):
                self._changed(part)
        for save in (self._saves.popleft() for _ in range(surplus)):
            for line in self._timelines.values():
                line.reached.pop(save.part.id, None)


class _Timeline:
    """The records of one file and the saves, in the order of their times, as `Scores` takes a log."""

    def __init__(self, folder: str, metric: str, saves: deque[_Save]) -> None:
        self.folder = folder
        self.has_metric = False
        self.ahead = deque(saves)  # they began after the last record
        # A stand-in for each other save, and the steps before it.
        self.reached: dict[str, tuple[Part, int]] = {}
        self._metric = metric
        self._steps = Steps()
        self._scores = Scores(self._steps, lambda part: None)
        self._tags: set[str] = set()  # since the last step
        self._last_step: int | None = None

    def add(self, scalar: Scalar) -> None:
        self.reach(scalar.time)
        steps_before = self._steps.total
        # Tags count in batches or in epochs, so training has gone on only when one of them comes again.
        if scalar.step != self._last_step and scalar.tag in self._tags:
            self._steps.counts[0] += 1
            self._tags.clear()
        self._tags.add(scalar.tag)
        self._last_step = scalar.step
        if is_named(self._metric, self.folder, scalar.tag):
            self.has_metric = True
            self._scores.measured(Line(0, {}, {self._metric: scalar.value}), steps_before, scalar.time)

    def reach(self, time: float) -> None:
        while self.ahead and self.ahead[0].time <= time:
            lane, part, began = self.ahead.popleft()
            self.reached[part.id] = Part(part.id, part.node, part.rank, began), self._steps.total
            self._scores.saved(lane, self.reached[part.id][0], began)

    def is_past(self, save: _Save) -> bool:
        return save.part.id in self.reached and self.reached[save.part.id][1] < self._steps.total

    def score_of(self, save: _Save) -> dict[str, float | None]:
        """Until a later record comes, a save has what it would get if none were held back."""
        if save.part.id in self.reached:
            return self.reached[save.part.id][0].metrics
        is_next = next((other for other in self.ahead if other.lane == save.lane), None) is save
        return self._scores.unclaimed(save.lane) if is_next else {}
