"""`jobkit resume --set` and `--code`: what a run may change between two submissions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jobkit.client.jobfile import override_job
from jobkit.errors import UsageError
from jobkit.model.resolved_job import ResolvedJob
from jobkit.model.run import Change, Run

# The run's stored listings, logs and checkpoints hold only for these as they are.
_FIXED = ("name", "inputs", "launch", "resources.nodes", "resources.devices")


def changed_job(run: Run, sets: Sequence[str], code: Path | None = None) -> ResolvedJob:
    """Apply --set to the job of a run that is to be resumed, and check it against its new code."""
    if code and not code.is_dir():
        raise UsageError(f"--code takes the folder that holds the code, and {code} is no folder.")
    job = override_job(run.job, sets=sets, code=code) if sets or code else run.job
    anew = "Submit it anew." if code else f"Start a new run with the same --set: jobkit rerun {run.id}"
    for change in changes_between(run.job, job):
        if change.key == "packages" and code:
            continue
        if change.key == "packages":
            raise UsageError("The wheels of 'packages' travel with the code. Add --code FOLDER.")
        if any(f"{change.key}.".startswith(f"{fixed}.") for fixed in _FIXED):
            raise UsageError(f"This would change '{change.key}', which a run keeps for life. {anew}")
    return job


def changes_between(old: ResolvedJob, new: ResolvedJob) -> list[Change]:
    """The settings that differ, by their dotted names."""
    before, after = (dataclasses.asdict(dataclasses.replace(job, written=None)) for job in (old, new))
    return list(_differences(before, after, ""))


def code_changes_between(old: Run, new: Run) -> list[Change]:
    """What differs in the code: the digests of its archives, and its commit."""
    before, after = (
        {"code": run.code, "wheels": run.packages or None, "git": run.git and dataclasses.asdict(run.git)}
        for run in (old, new)
    )
    return list(_differences(before, after, ""))


def _differences(before: dict[str, Any], after: dict[str, Any], prefix: str) -> Iterator[Change]:
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if isinstance(old or new, dict) and all(isinstance(one, dict | None) for one in (old, new)):
            yield from _differences(old or {}, new or {}, f"{prefix}{key}.")
        elif old != new:
            yield Change(prefix + key, old, new)
