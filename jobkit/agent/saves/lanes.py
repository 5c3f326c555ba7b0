"""Works out from its name whose file each is, and which other ranks' files belong to the same save."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from jobkit.agent.saves.drafts import TOGETHER_SECONDS
from jobkit.agent.saves.progress import Steps
from jobkit.model.file_names import FileName

_SAME_STEP_SECONDS = 60.0


class Origin(NamedTuple):
    """Whose a file is."""

    lane: int | None  # the rank whose own sequence of saves it continues, if it is one rank's
    rank: int | None  # this may be known even in a folder that all ranks share
    tags: list[str]  # its twins on other ranks get one of these too


class _Slot(NamedTuple):
    """One bare number in the names of a family of files."""

    family: str
    position: int


class _Sighting(NamedTuple):
    number: int
    time: float
    steps: Counter[int]
    unit: FileName
    reports: int  # of the node's first rank
    reached: int  # how many steps that rank has logged, with its first


class Lanes:
    """In model_1.pt the number may be a rank or a counter. What the script writes next decides.

    In doubt it is a rank, since that keeps the files together. Later evidence may part them again.
    """

    def __init__(self, ranks: range, world: int, steps: Steps) -> None:
        self.ranks = ranks  # this node's
        self.first = ranks[0]
        self._world = world
        self._steps = steps
        self._is_rank: dict[_Slot, bool] = {}
        self._sightings: dict[_Slot, _Sighting] = {}
        self._rising: dict[_Slot, list[_Sighting]] = {}  # empty once the numbers cannot be a counter's
        self._mistaken: dict[str, str] = {}
        self._versions: Counter[str] = Counter()

    def read(self, name: FileName, now: float) -> Origin:
        """Count a new version of a file, and say whose it is."""
        self._versions[name.path] += 1
        version, unit = self._versions[name.path], name.unit
        writer, readings = self._rank_in(unit, name, now)
        tags = [_tag(numbers, version) if numbers else f"{unit.twin} {version}" for numbers in readings]
        stated = name.rank if self._world > 1 and name.rank in self.ranks else None
        return Origin(
            writer,
            stated if writer is None else writer,
            [_tag(unit.counters, version)] if unit.counters else tags,
        )

    def uncount(self, name: FileName) -> None:
        """The last version of this file replaced the one before it within one save."""
        self._versions[name.path] -= 1

    def is_rewritten(self, path: str) -> bool:
        """Whether this attempt has written the path before, so that no number in it counts saves."""
        return self._versions[path] > 1

    def counts_saves(self, name: FileName) -> bool:
        """Whether the first bare number in this name, which may have passed for a rank, is a counter."""
        return self._is_rank.get(_Slot(name.unit.family, 0)) is False

    def is_undecided(self, name: FileName) -> bool:
        """Whether a bare number in this name passes for a rank only until the script writes more."""
        slots = (_Slot(name.unit.family, position) for position in range(len(name.unit.bare_numbers)))
        return any(
            (slot in self._sightings and slot not in self._is_rank)
            or (self._is_rank.get(slot) and _has_reports_between(self._rising[slot]))
            for slot in slots
        )

    def end_well(self) -> None:
        """No rank will write any more, so numbers that leave some rank out may show as a counter's."""
        for slot, rising in self._rising.items():
            if len(rising) < len(self.ranks) and _has_reports_between(rising):
                self._take_as_counter(slot, rising)

    def take_mistaken(self) -> dict[str, str]:
        """The files and folders that passed for ranks' and turned out to be saves, each with its true tag."""
        mistaken, self._mistaken = self._mistaken, {}
        return mistaken

    def tag_of_pointer(self, text: str) -> str:
        """The tag of the save that a pointer names."""
        return _tag(tuple(map(int, re.findall(r"\d+", text)[-1:])), 1)

    def _rank_in(
        self, unit: FileName, name: FileName, now: float
    ) -> tuple[int | None, list[tuple[int, ...]]]:
        """The rank, and each way to read the other bare numbers."""
        numbers = unit.bare_numbers
        if self._world == 1 or unit.rank is not None or not numbers:
            return (unit.rank if self._world > 1 and unit.rank in self.ranks else None), [numbers]
        for position, number in enumerate(numbers):
            slot = _Slot(unit.family, position)
            if self._decide(slot, number, name, now) is not False:
                others = numbers[:position] + numbers[position + 1 :]
                return self._as_rank(number), [others] if self._is_rank.get(slot) else [others, numbers]
        return None, [numbers]

    def _decide(self, slot: _Slot, number: int, name: FileName, now: float) -> bool | None:
        rank = self._as_rank(number)
        steps = self._steps
        reached = steps.counts[self.first] + steps.logs(self.first)
        seen = _Sighting(number, now, steps.counts.copy(), name.unit, steps.reports[self.first], reached)
        first = self._sightings.setdefault(slot, seen)
        rising = self._follow(slot, seen, name)
        if self._is_rank.get(slot) and len(rising) > 2 and self._is_one_writer(rising):
            self._take_as_counter(slot, rising[:-1])
        elif rank is None:
            self._is_rank[slot] = False
        elif slot not in self._is_rank and number != first.number:
            self._is_rank[slot] = self._is_same_step(first, rank, now)
        elif self.is_rewritten(name.path) and self._is_rank.get(slot) is None:
            self._is_rank[slot] = True
        return self._is_rank.get(slot)

    def _follow(self, slot: _Slot, seen: _Sighting, name: FileName) -> list[_Sighting]:
        """The slot's numbers so far, as long as each came once and they rise evenly."""
        rising = self._rising.setdefault(slot, [seen])
        if self._is_rank.get(slot) is False or self.is_rewritten(name.path):
            rising.clear()
        elif rising and seen.unit != rising[-1].unit:
            rising.append(seen)
            if not 0 < seen.number - rising[-2].number == rising[1].number - rising[0].number:
                rising.clear()
        return rising

    def _is_one_writer(self, rising: list[_Sighting]) -> bool:
        """Whether the numbers have run past the ranks, or keep pace with the first rank's steps."""
        earlier = [rank for rank in (self._as_rank(seen.number) for seen in rising[:-1]) if rank is not None]
        rank = self._as_rank(rising[-1].number)
        if rank is None or rank in earlier:
            return True
        if rising[-1].reached == rising[-2].reached or not _has_reports_between(rising):
            return False
        counts, began = self._steps.counts, rising[0]
        is_same_step = self._steps.logs(rank) and counts[rank] == began.steps[earlier[0]]
        if self.first in (*earlier, rank):
            return not is_same_step and all(
                seen.reached == began.reached + n for n, seen in enumerate(rising)
            )
        # A first rank that lags behind the others may yet come to the step at which they saved.
        return not is_same_step or counts[self.first] > counts[rank]

    def _take_as_counter(self, slot: _Slot, earlier: list[_Sighting]) -> None:
        for unit in (seen.unit for seen in earlier if self._is_rank.get(slot)):
            self._mistaken[unit.path] = _tag(unit.counters or unit.bare_numbers, 1)
        self._is_rank[slot] = False

    def _is_same_step(self, first: _Sighting, rank: int, now: float) -> bool:
        counts, first_rank = self._steps.counts, self._as_rank(first.number)
        if counts == first.steps:
            return now - first.time < (_SAME_STEP_SECONDS if self._steps.has_begun else TOGETHER_SECONDS)
        if first_rank is None or not self._steps.logs(rank) or now - first.time >= TOGETHER_SECONDS:
            return False
        if rank < first_rank and not self._steps.logs(first_rank):
            # A silent rank may write its file before the one that logs has printed the step.
            return counts[rank] - first.steps[rank] <= 1
        return counts[rank] == first.steps[first_rank]

    def _as_rank(self, number: int) -> int | None:
        """A script may number by the rank in the job, or by the device on the node."""
        if number in self.ranks:
            return number
        return self.ranks[number] if number < len(self.ranks) > 1 else None


def _has_reports_between(rising: list[_Sighting]) -> bool:
    """Whether the first rank logged a step or a score between each file and the next."""
    return len(rising) > 1 and all(one.reports < later.reports for one, later in zip(rising, rising[1:]))


def _tag(numbers: tuple[int, ...], version: int) -> str:
    return f"{'.'.join(map(str, numbers))} {version}"
