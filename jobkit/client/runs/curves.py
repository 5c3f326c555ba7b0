"""Turns the points that a run logged into one curve for each metric."""

from __future__ import annotations

import functools
import itertools
import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jobkit.client.runs.points import PointTable, finite


class Sample(NamedTuple):
    """One logged value of a metric."""

    step: int | None
    value: float | None  # None stands for NaN or infinity
    time: float
    attempt: int


@dataclass(frozen=True, eq=False, repr=False)
class Curve:
    """The values of one metric over a whole run, kept as a column for each field of a `Sample`."""

    name: str
    steps: list[int | None]
    values: array[float]  # NaN stands for any that is not finite
    times: array[float]
    attempts: array[int]

    def __repr__(self) -> str:
        return f"<curve {self.name} of {len(self.steps):,} samples>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Curve) and (self.name, self.samples) == (other.name, other.samples)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """Every value, with its step, time and attempt."""
        return list(map(Sample, self.steps, map(finite, self.values), self.times, self.attempts))

    @functools.cached_property
    def has_steps(self) -> bool:
        return None not in self.steps

    def points(self) -> list[tuple[int, float | None]]:
        """The pairs of step and value. Where the script gave no steps, the samples are counted from 1."""
        return list(map(self.point, range(len(self.steps))))

    def point(self, index: int) -> tuple[int, float | None]:
        """One of the `points`."""
        return (self.steps[index] or 0) if self.has_steps else index + 1, finite(self.values[index])

    def thinned(self, most: int) -> list[tuple[int, float | None]]:
        """About `most` of the `points`: the ends, and each stretch's extremes and first gap."""
        size, stretches = len(self.steps), most // 2
        if size <= most:
            return self.points()
        kept = {0, size - 1}
        for start, end in itertools.pairwise(size * n // stretches for n in range(stretches + 1)):
            stretch = self.values[start:end]
            numbers = list(itertools.filterfalse(math.isnan, stretch))
            if numbers:
                kept.update(start + stretch.index(extreme(numbers)) for extreme in (min, max))
            if len(numbers) < len(stretch):
                kept.add(start + list(map(math.isnan, stretch)).index(True))
        return list(map(self.point, sorted(kept)))


def curves_of(tables: Iterable[PointTable]) -> dict[str, Curve]:
    """Make a curve of each metric. Where several ranks log one name, the lowest speaks for the run."""
    # By name and attempt: that rank, and its parts.
    logged: dict[str, dict[int, tuple[int, list[Curve]]]] = {}
    for table in tables:
        for name in table.columns:
            rank, part = _lowest_rank(table, name)
            lowest, parts = logged.setdefault(name, {}).get(table.attempt, (rank, []))
            if rank <= lowest:
                logged[name][table.attempt] = rank, [*parts, part] if rank == lowest else [part]
    return {
        name: _joined(name, [parts for _, (_, parts) in sorted(logged.pop(name).items())])
        for name in list(logged)
    }


def round_ticks(low: float, high: float, most: int = 6) -> list[float]:
    """Choose evenly spaced round numbers between `low` and `high`, for an axis."""
    rough = high / most - low / most
    if rough <= max(abs(low), abs(high)) * 1e-14 or rough < 1e-300:
        return [low]
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power >= rough)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _lowest_rank(table: PointTable, name: str) -> tuple[int, Curve]:
    """The lowest rank that logged a metric in this table, and its curve."""
    rows, values = table.columns[name].rows, table.columns[name].values
    ranks = set(map(table.ranks.__getitem__, rows))
    rank = min(ranks)
    if len(ranks) > 1:
        own = [table.ranks[row] == rank for row in rows]
        rows, values = array("I", itertools.compress(rows, own)), array("d", itertools.compress(values, own))
    steps, times = table.steps, table.times  # shared by the metrics that are in every row
    if len(rows) < len(steps):
        steps, times = [steps[row] for row in rows], array("d", map(times.__getitem__, rows))
    return rank, Curve(name, steps, values, times, array("I", [table.attempt]) * len(rows))


def _joined(name: str, attempts: Sequence[list[Curve]]) -> Curve:
    """A resumed attempt goes back to its checkpoint, and what was logged past that did not lead anywhere."""
    if len(attempts) == len(attempts[0]) == 1:
        return attempts[0][0]
    kept_below, limits = math.inf, []
    for parts in reversed(attempts):
        limits.append(kept_below)
        steps = (step for part in parts for step in part.steps if step is not None)
        kept_below = min(kept_below, min(steps, default=math.inf))
    joined = Curve(name, [], array("d"), array("d"), array("I"))
    for parts, limit in zip(attempts, reversed(limits), strict=True):
        for part in parts:
            kept = [step is None or step < limit for step in part.steps]
            joined.steps.extend(itertools.compress(part.steps, kept))
            joined.values.extend(itertools.compress(part.values, kept))
            joined.times.extend(itertools.compress(part.times, kept))
            joined.attempts.extend(itertools.compress(part.attempts, kept))
    return joined
