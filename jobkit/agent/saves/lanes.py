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


class Lanes:
    """In model_1.pt the number may be a rank or a counter. What the script writes next decides."""

    def __init__(self, ranks: range, world: int, steps: Steps) -> None:
        self.ranks = ranks  # this node's
        self.first = ranks[0]
        self._world = world
        self._steps = steps
        self._is_rank: dict[_Slot, bool] = {}
        self._sightings: dict[_Slot, _Sighting] = {}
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
        return any(slot in self._sightings and slot not in self._is_rank for slot in slots)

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
        first = self._sightings.setdefault(slot, _Sighting(number, now, self._steps.counts.copy()))
        if rank is None:
            self._is_rank[slot] = False
        elif slot not in self._is_rank and number != first.number:
            self._is_rank[slot] = self._is_same_step(first, rank, now)
        elif self.is_rewritten(name.path) and self._is_rank.get(slot) is None:
            self._is_rank[slot] = True
        return self._is_rank.get(slot)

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


def _tag(numbers: tuple[int, ...], version: int) -> str:
    return f"{'.'.join(map(str, numbers))} {version}"
