"""`jobkit du`: what takes the space in a bucket."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from jobkit.client.cleanup.garbage import SHARED_KINDS, list_shared
from jobkit.client.cleanup.uploads import list_unfinished
from jobkit.client.config.session import Session
from jobkit.client.runs.needs import needs_of, read_records
from jobkit.client.runs.reader import PARALLEL_RUNS
from jobkit.storage.pool import map_in_threads

RUN_PARTS = ("checkpoints", "outputs", "logs", "other")
_PART_IN = {"checkpoints": "checkpoints", "output": "outputs", "attempts": "logs"}


@dataclass(frozen=True)
class RunUsage:
    """The bytes in one run's folder, or in that of a sweep's listings."""

    id: str
    sweep: str | None
    user: str
    has_record: bool  # false for a run whose removal was interrupted, or whose record cannot be read
    parts: Counter[str]


@dataclass(frozen=True)
class Usage:
    """The bytes in a bucket, of the things that jobkit has put there."""

    runs: list[RunUsage]  # largest first
    shared: Counter[str]  # by kind
    unneeded: Counter[str]  # the part of those that no run needs
    unfinished_uploads: int  # their size is not known

    @property
    def kinds(self) -> dict[str, int]:
        """The bytes of each kind of thing."""
        of_runs = {part: sum(run.parts[part] for run in self.runs) for part in RUN_PARTS}
        return of_runs | {kind: self.shared[kind] for kind in SHARED_KINDS}

    def to_json(self) -> dict[str, Any]:
        """What `jobkit du --json` prints."""
        runs = [
            {"id": run.id, "sweep": run.sweep, "user": run.user, "bytes": run.parts.total()}
            | {part: run.parts[part] for part in RUN_PARTS}
            for run in self.runs
        ]
        return {
            "bytes": sum(self.kinds.values()),
            "kinds": self.kinds,
            "unneeded": {kind: self.unneeded[kind] for kind in SHARED_KINDS},
            "unfinished_uploads": self.unfinished_uploads,
            "runs": runs,
        }


def measure(session: Session) -> Usage:
    """Add up the bucket's objects."""
    things, records = list_shared(session), read_records(session)

    def measure_one(run_id: str) -> RunUsage:
        run, parts = records.runs.get(run_id), measure_run(session, run_id)
        return RunUsage(
            run_id, run.labels.get("sweep") if run else None, run.user if run else "", bool(run), parts
        )

    ids = sorted({*records.runs, *records.unreadable, *session.run_ids()})
    runs = [run for run in map_in_threads(measure_one, ids, PARALLEL_RUNS) if run.parts.total()]
    for sweep, user in {run.sweep: run.user for run in runs if run.sweep}.items():
        if listings := measure_run(session, sweep):
            runs.append(RunUsage(sweep, sweep, user, True, listings))
    needed = set[str]().union(*map(needs_of, records.runs.values()))
    shared, unneeded = Counter[str](), Counter[str]()
    for thing in things:
        shared[thing.kind] += thing.bytes
        unneeded[thing.kind] += 0 if thing.name in needed else thing.bytes
    own = [one for one in list_unfinished(session) if one.path.partition("/")[0] in ("runs", *SHARED_KINDS)]
    return Usage(sorted(runs, key=lambda run: -run.parts.total()), shared, unneeded, len(own))


def measure_run(session: Session, run_id: str) -> Counter[str]:
    """The bytes of each of `RUN_PARTS` in a run's folder."""
    parts = Counter[str]()
    for info in session.storage.list(f"{session.bucket}/runs/{run_id}"):
        parts[_PART_IN.get(info.key.partition("/")[0], "other")] += info.size
    return parts
