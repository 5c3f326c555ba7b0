"""`jobkit rm`: removes whole runs and sweeps.

The records go first, so that a run is never seen with half its files. The index entries and the sweeps'
records go last, so that a removal that was interrupted finds its runs again.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from jobkit.client.cleanup.selection import Selection, note_removal, refusal, require_unused
from jobkit.client.cleanup.uploads import abort, list_unfinished
from jobkit.client.cleanup.usage import measure_run
from jobkit.client.config.session import Session
from jobkit.client.runs.needs import Records, has_ended, job_text, read_records
from jobkit.client.runs.reader import PARALLEL_RUNS
from jobkit.client.runs.sweeps import read_sweep
from jobkit.client.schedule.chains import Claim
from jobkit.client.submit.tickets import Deletion, reserved
from jobkit.errors import CorruptError, NewerFormatError
from jobkit.model.run import Run, RunPaths
from jobkit.model.sweep import SWEEP_MARK, sweep_url
from jobkit.runstore.history import read_record
from jobkit.storage.pool import map_in_threads


@dataclass(frozen=True)
class Removal:
    """What `jobkit rm` is to remove."""

    selection: Selection
    runs: dict[str, Run]  # those that still have a record
    sizes: dict[str, Counter[str]]  # of those of which anything is left
    warnings: list[str]

    @property
    def bytes(self) -> int:
        return sum(parts.total() for parts in self.sizes.values())


def plan_removal(selection: Selection) -> Removal:
    """Check that the runs may go, and measure them."""
    session, ids = selection.session, selection.run_ids
    records = _checked_records(selection, reserved(session))
    sizes = map_in_threads(lambda run_id: measure_run(session, run_id), ids, PARALLEL_RUNS)
    warnings = [
        f"Run {run.id} has an input from {needed}. It keeps its results, but cannot be resumed or rerun without that."
        for run, needed in records.needing(set(ids))
        if run.id not in ids and needed in job_text(run)
    ]
    warnings += [
        f"The record of {run_id} is damaged, so jobkit cannot tell whether it has ended."
        for run_id in ids
        if run_id in records.unreadable
    ]
    runs = {run_id: records.runs[run_id] for run_id in ids if run_id in records.runs}
    left = {run_id: parts for run_id, parts in zip(ids, sizes, strict=True) if parts}
    return Removal(selection, runs, left, warnings)


def remove(plan: Removal) -> None:
    """Remove the runs and sweeps, unless one of them has come into use since the plan was made."""
    selection, session = plan.selection, plan.selection.session
    ids, storage = set(selection.run_ids), session.storage
    folders = [RunPaths.in_bucket(session.bucket, run_id) for run_id in selection.run_ids]
    names = {f"runs/{run_id}" for run_id in ids}
    with Deletion(session) as ticket:

        def delete_record(folder: RunPaths) -> None:
            ticket.confirm()
            storage.delete(folder.record)

        records = _checked_records(selection, ticket.announce(names))
        for run_id, run in plan.runs.items():
            if records.runs.get(run_id, run).submission.number != run.submission.number:
                raise refusal(f"run {run_id} has been resumed meanwhile. Look at it, and try again.")
        sweeps = {*selection.sweep_ids, *_emptied_sweeps(session, ids, records)}
        for name in ids | sweeps:
            note_removal(name)
        _drop_claims(session, ids | sweeps)
        map_in_threads(delete_record, folders, PARALLEL_RUNS)
        for upload in list_unfinished(session):
            if upload.owner in names:
                abort(session, upload)
        map_in_threads(lambda folder: storage.delete_folder(folder.url), folders, PARALLEL_RUNS // 4)
    entries = [entry.url for entry in session.index() if entry.run_id in ids]
    map_in_threads(storage.delete, entries, PARALLEL_RUNS)
    for sweep_id in sweeps:
        for name in storage.list_folder(f"{session.bucket}/runs")[0]:
            if re.fullmatch(rf"{re.escape(sweep_id)}(-w\d+)?", name):  # its listings and its workers
                storage.delete_folder(RunPaths.in_bucket(session.bucket, name).url)
        storage.delete(sweep_url(session.bucket, sweep_id))
    for name in ids | sweeps:
        session.drop_bookmark(name)


def _checked_records(selection: Selection, in_use: set[str]) -> Records:
    session, ids = selection.session, set(selection.run_ids)
    records = read_records(session)
    for error in records.unreadable.values():
        if isinstance(error, NewerFormatError):  # that run may be going, and may need these
            raise error
    require_unused(selection, records, in_use)
    sweeps = {records.runs[run_id].labels.get("sweep") for run_id in ids if run_id in records.runs} - {None}
    rest = [run for run in records.runs.values() if run.id not in ids and run.labels.get("sweep") in sweeps]
    ended = map_in_threads(lambda run: has_ended(session, run), rest, PARALLEL_RUNS)
    if not all(ended):
        sweep = rest[ended.index(False)].labels["sweep"]
        raise refusal(
            f"sweep {sweep} has not ended, and needs its runs. Wait for it, or run: jobkit cancel {sweep}"
        )
    return records


def _emptied_sweeps(session: Session, ids: set[str], records: Records) -> list[str]:
    """The sweeps that lose their last run."""
    kept = {*records.runs, *records.unreadable} - ids
    owners = {run_id.rpartition("-")[0] for run_id in ids if SWEEP_MARK in run_id}
    sweeps = filter(None, (read_sweep(session, sweep_id) for sweep_id in owners))
    return [sweep.id for sweep in sweeps if kept.isdisjoint(sweep.runs)]


def _drop_claims(session: Session, names: set[str]) -> None:
    """The command that made a removed sweep or follower makes a new one when it is repeated."""

    def drop(url: str) -> None:
        try:
            claim = read_record(session.storage, Claim, url)
        except CorruptError:  # not one of jobkit's
            return
        if claim and claim.id in names:
            session.storage.delete(url)

    folder = f"{session.bucket}/claims"
    claims = [f"{folder}/{info.key}" for info in session.storage.list_folder(folder)[1]]
    map_in_threads(drop, [url for url in claims if url.endswith(".json")], PARALLEL_RUNS)
