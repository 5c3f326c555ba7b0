"""A part of a save while it is being written, and the rules for which files still belong to it."""

from __future__ import annotations

import posixpath
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from jobkit.agent.file_events import Change
from jobkit.agent.saves.parts import Member, Part
from jobkit.agent.saves.progress import Line, Steps
from jobkit.model.file_names import FileName, read_name
from jobkit.model.manifest import Role

TOGETHER_SECONDS = 2.0  # without logged steps, files that are further apart than this are unrelated
AT_ONCE_SECONDS = 0.5
MOST_SMALL_FILES = 64  # outside a save's own folder


class Lane(NamedTuple):
    """One writer's sequence of saves. Saves that are named "best" or "final" have lanes of their own."""

    rank: int
    side: str


@dataclass
class Draft:
    """A part while it may still change."""

    part: Part
    lane: Lane
    steps: Steps
    first_steps: Counter[int]
    after_stop: bool
    earlier: list[str]  # the families of the lane's previous part, in their order
    last_steps: Counter[int] = field(default_factory=Counter)
    written_at: float = 0.0
    found_at: float | None = None  # the last look that found a file of it which was not heard of
    unfinished: dict[int, dict[str, object]] = field(
        default_factory=dict
    )  # lines begun before its last write
    doubtful_steps: Counter[int] = field(default_factory=Counter)  # they may have come before that write
    leads: dict[str, float] = field(default_factory=dict)  # how long before the weights each extra came
    has_rank: bool = False
    seen: set[str] = field(default_factory=set)  # every path that it has held

    def find(self, path: str) -> Member | None:
        """The member with this path, if there is one."""
        return next((member for member in reversed(self.part.members) if member.path == path), None)

    def names(self, role: Role | None = None) -> list[FileName]:
        """The members' names, or only those of one role."""
        return [read_name(member.path) for member in self.part.members if role in (None, member.role)]

    def has_family(self, family: str) -> bool:
        """Whether any member is of this family."""
        return any(name.family == family for name in self.names())

    def has_folder(self, folder: str) -> bool:
        """Whether any member lies in this numbered folder."""
        return any(name.folder == folder for name in self.names())

    def is_ended_by(self, name: FileName, change: Change, is_familiar: bool, now: float) -> bool:
        """Whether a small file belongs to this part, and does not open the next save."""
        steps, pause = self.steps_since(), now - self.written_at
        if name.path in self.leads:  # written at start-up, and again after the first weights
            return not steps and pause < self.leads[name.path]
        old = self.find(name.path)
        if old:
            return not old.content.size and not steps
        # Ranks may each write one of a family at the same step. Any other second one opens the next save.
        kin = [other for other in self.names() if other.family == name.family]
        if kin and (steps or not self.has_rank or kin[0].counters != name.counters):
            return False
        if name.family in self.earlier:
            return True
        in_folder = any(other.folder for other in self.names())
        if (name.is_companion and in_folder) or len(self.names(Role.STATE)) >= MOST_SMALL_FILES:
            return False
        if name.is_state or change.link:
            # Until the script's habit is known, it may log a step between its weights and its state.
            return steps <= (0 if self.earlier or is_familiar else 1)
        folders = {posixpath.dirname(other.folder or other.path) for other in self.names(Role.WEIGHTS)}
        return not steps and pause < TOGETHER_SECONDS and posixpath.dirname(name.path) in folders

    def is_continued_by(self, name: FileName, is_rewritten: bool, now: float) -> bool:
        """Whether a weights file belongs to this part, and does not begin the next save."""
        weights, steps = self.names(Role.WEIGHTS), self.steps_since()
        if self.find(name.path):
            return False
        if name.folder and self.has_folder(name.folder):
            return True
        at_once = not steps and now - self.written_at < AT_ONCE_SECONDS
        for other in weights:
            if other.unit.family == name.unit.family:
                same_step = bool(name.counters) and name.counters == other.counters
                return same_step or (at_once and not name.folder and is_rewritten)
        if name.family in self.earlier and all(other.family in self.earlier for other in weights):
            place = self.earlier.index(name.family)
            return not steps or all(self.earlier.index(other.family) < place for other in weights)
        if weights and bool(name.folder) != any(other.folder for other in weights):
            flat = [other for other in [name, *weights] if not other.folder]
            return not steps and all(other.is_state for other in flat)
        is_complete = bool(self.earlier) and set(self.earlier) <= {other.family for other in self.names()}
        if is_complete and not name.is_state:
            return False
        is_first_save = not self.earlier and now - self.written_at < 10 * TOGETHER_SECONDS
        return steps <= (1 if is_first_save else 0)

    def note_step(self, line: Line, left: dict[str, object], now: float) -> None:
        """Doubt a step that may have come before the last write. `left` holds its counters' old values."""
        begun = self.unfinished.pop(line.rank, {})
        was_begun = any(begun.get(word) == line.position[word] for word in left)
        is_unordered = now == self.found_at or (line.may_be_earlier and now == self.written_at)
        if was_begun or (is_unordered and not self._is_named_after(left)):
            self.doubtful_steps[line.rank] += 1

    def steps_since(self) -> int:
        """How many steps the part's writer has logged since its last write."""
        return self._steps_beyond(self.last_steps)

    def sure_steps_since(self) -> int:
        """The same, less those that may have come before that write."""
        return self._steps_beyond(self.last_steps + self.doubtful_steps)

    def steps_of_every_rank(self) -> int | None:
        """How many later steps, up to two, every rank that logs has reached. None if none logs."""
        counts = self.steps.counts
        if not counts:
            return None
        if self.has_rank and self.lane.rank in counts:
            return min(2, self.sure_steps_since())
        if not counts - self.last_steps - self.doubtful_steps:
            return 0
        return min(2, *(counts[rank] - self.first_steps[rank] - self.doubtful_steps[rank] for rank in counts))

    def _steps_beyond(self, earlier: Counter[int]) -> int:
        counts = self.steps.counts
        ranks = [self.lane.rank] if self.lane.rank in counts else counts
        return max((counts[rank] - earlier[rank] for rank in ranks), default=0)

    def _is_named_after(self, position: dict[str, object]) -> bool:
        """Whether the save's name holds this position, as checkpoint-2 holds step 2. Step 3 then follows it."""
        for unit in (name.unit for name in self.names(Role.WEIGHTS)[:1]):
            if unit.epoch is not None and unit.step is None:
                return _plain(position.get("epoch")) == _plain(unit.epoch)
            numbers = unit.counters[-1:] or (unit.bare_numbers[-1:] if unit.folder else ())
            return any(_plain(value) == _plain(number) for value in position.values() for number in numbers)
        return False


def _plain(number: object) -> str:
    return str(number).lstrip("0")
