"""One process copies; all others that ask for the same thing get its result or its error.

The copier holds a lock, so its death is seen at once, and writes a heartbeat, so waiters can tell slow from
frozen. Its verdict counts only for processes that were waiting when it was given. Anyone who comes later
checks the data against the source, so no marker left on a disk can open the barrier.
"""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Callable, Optional, TypeVar

from jobkit import errors, system
from jobkit.errors import CorruptError, JobkitError, StagingError, UsageError
from jobkit.model import records
from jobkit.staging.locks import try_lock
from jobkit.staging.options import Outcome
from jobkit.staging.ranks import RankInfo
from jobkit.storage.progress import Meter, Progress
from jobkit.units import format_duration

HEARTBEAT = 0.5
POLL = 0.05
LEADER_WAIT = 20.0  # for a rank 0 that has not shown up
RETURN_WAIT = 5.0  # for a rank 0 of this job that failed or died before we came
SCHEDULER_PATIENCE = 6  # times the wait for rank 0; the scheduler cannot fall back on copying
FROZEN_AFTER = 120.0  # without a heartbeat
STUCK_AFTER = 1800.0  # with a heartbeat and no progress
BLOCK = 4096

T = TypeVar("T")
Work = Callable[[bool], Optional[Outcome]]


@dataclass(frozen=True)
class Status:
    """What became of the last try at a request, as written for the processes that wait."""

    token: str  # new for each try
    job: str
    copier: str
    state: str = "running"  # then ready, failed, or needed (a waiter looked, and left the copy to rank 0)
    outcome: Optional[Outcome] = None
    error: str = ""
    error_kind: str = ""


@dataclass(frozen=True)
class Heartbeat:
    """The copier's sign of life, with its progress."""

    copier: str
    time: float
    progress: Progress


class Barrier:
    """Lets one process at a time write to a destination, and shares its result with those that wait.

    `folder` holds the lock of the destination, and `request` names what is asked for.
    """

    def __init__(self, folder: str, request: str, rank: RankInfo, meter: Meter) -> None:
        self._lock_path = os.path.join(folder, "lock")
        self._heartbeat_path = os.path.join(folder, "heartbeat")
        self._status_path = os.path.join(folder, f"{request}.status")
        self._rank = rank
        self._meter = meter
        self._name = f"rank {rank.rank}, process {os.getpid()} on {system.host_name()}"
        self._leader_wait = _leader_wait()
        self._arrival = _read(Status, self._status_path)
        self._heartbeat = _read(Heartbeat, self._heartbeat_path)
        self._saw_copier = False
        self._has_looked = False
        # Seconds are counted in polls, so that time spent suspended or starved is not held against anyone.
        self._idle = self._silent = self._stuck = 0.0

    def cross(self, work: Work, claim: Callable[[Outcome], bool]) -> Outcome:
        """Return the outcome of `work`, run here or by another process.

        `work(False)` may only look, and returns None if something must be copied. `claim` takes hold of a
        result before anyone can change it, and returns False if it is gone.
        """
        while True:
            lock = try_lock(self._lock_path, make_folder=True)
            if lock is None:
                self._watch_copier()
            else:
                with lock:
                    self._silent = self._stuck = 0.0
                    outcome = self._take_turn(work, claim)
                    if outcome is not None:
                        return outcome
                self._meter.show_waiting(None)
            time.sleep(POLL)
            self._idle += POLL

    def _take_turn(self, work: Work, claim: Callable[[Outcome], bool]) -> Outcome | None:
        status = _read(Status, self._status_path)
        if status is not None and status != self._arrival:
            if status.outcome is not None and self._is_current(status) and claim(status.outcome):
                return dataclasses.replace(status.outcome, copied_files=0, copied_bytes=0, deleted_files=0)
            if status.state == "failed" and not self._is_from_another_job(status):
                raise _shared_error(status)
        if self._should_copy(status):
            outcome = self._run_and_share(work, True)
        elif status is not None and status.state in ("ready", "failed") and not self._has_looked:
            self._has_looked = True
            # A failure stays on record for the waiters that have not read it yet.
            outcome = self._run_and_share(work, False) if status.state == "ready" else self._run(work, False)
        else:
            return None
        if outcome is not None and not claim(outcome):
            raise StagingError(f"{outcome.path} is gone, just after {self._meter.label} was copied there.")
        return outcome

    def _is_current(self, status: Status) -> bool:
        """Say whether we may use this result. A try that began before we came counts only within its own job."""
        began_later = self._arrival is None or status.token != self._arrival.token
        return began_later or (bool(status.job) and status.job == self._rank.job)

    def _is_from_another_job(self, status: Status) -> bool:
        return bool(status.job and self._rank.job) and status.job != self._rank.job

    def _should_copy(self, status: Status | None) -> bool:
        if self._rank.leads_node:
            return True
        wait = self._leader_wait
        if status is not None and status.state in ("running", "failed") and status.job == self._rank.job:
            wait = min(wait, RETURN_WAIT)
        if self._rank.scheduler:
            if self._idle < wait * SCHEDULER_PATIENCE:
                return False
            if status is not None and status.state == "failed" and status.job == self._rank.job:
                raise _shared_error(status)
            raise StagingError(
                f"No worker has staged {self._meter.label} after {format_duration(self._idle)}, and "
                "MindSpore's scheduler process (MS_ROLE=MS_SCHED) never copies. See the workers' logs."
            )
        if status is not None and status.state == "running" and (self._saw_copier or status != self._arrival):
            self._meter.notice(
                f"The process copying {self._meter.label} ({status.copier}) died, so this one takes over."
            )
            return True
        if self._idle < wait:
            return False
        self._meter.notice(
            f"This node's rank 0 has not asked for {self._meter.label}, so rank {self._rank.rank} copies it."
        )
        return True

    def _run_and_share(self, work: Work, may_copy: bool) -> Outcome | None:
        """Run `work`, and record its start and its result for the processes that wait."""
        status = Status(os.urandom(8).hex(), self._rank.job, self._name)
        _write(self._status_path, status)
        try:
            outcome = self._run(work, may_copy)
        except JobkitError as error:  # after anything else, such as Ctrl-C, a waiter takes over
            state = "failed" if may_copy else "needed"
            failure = dataclasses.replace(
                status, state=state, error=str(error), error_kind=type(error).__name__
            )
            with suppress(OSError):
                _write(self._status_path, failure)
            raise
        state = "needed" if outcome is None else "ready"
        _write(self._status_path, dataclasses.replace(status, state=state, outcome=outcome))
        return outcome

    def _run(self, work: Work, may_copy: bool) -> Outcome | None:
        """Run `work` while a thread writes the heartbeat."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT):
                with suppress(OSError):
                    _write(self._heartbeat_path, Heartbeat(self._name, time.time(), self._meter.snapshot()))

        _write(self._heartbeat_path, Heartbeat(self._name, time.time(), self._meter.snapshot()))
        thread = threading.Thread(target=beat, name="jobkit-heartbeat", daemon=True)
        thread.start()
        try:
            return work(may_copy)
        finally:
            done.set()
            thread.join()

    def _watch_copier(self) -> None:
        last, heartbeat = self._heartbeat, _read(Heartbeat, self._heartbeat_path)
        self._silent += POLL
        self._stuck += POLL
        if heartbeat is not None and heartbeat != last:
            self._heartbeat, self._saw_copier = heartbeat, True
            self._idle = self._silent = 0.0
            if last is None or heartbeat.progress != last.progress:
                self._stuck = 0.0
            self._meter.show_waiting(heartbeat.progress)
        if self._silent > FROZEN_AFTER or self._stuck > STUCK_AFTER:
            who = self._heartbeat.copier if self._heartbeat else "unknown"
            raise StagingError(
                f"The process copying {self._meter.label} ({who}) has made no progress for "
                f"{format_duration(self._stuck)}. End it, and the next request goes on from where it stopped."
            )


def _leader_wait() -> float:
    text = os.environ.get("JOBKIT_LEADER_WAIT") or str(LEADER_WAIT)
    if not text.replace(".", "", 1).isdecimal():
        raise UsageError(f"JOBKIT_LEADER_WAIT must be a number of seconds, not '{text}'.")
    return float(text)


def _shared_error(status: Status) -> JobkitError:
    kind = getattr(errors, status.error_kind, StagingError)
    error: JobkitError = kind(f"{status.error}\n(Reported by the copier: {status.copier}.)")
    return error


def _read(kind: type[T], path: str) -> T | None:
    try:
        with open(path, "rb") as file:
            return records.load(kind, file.read(), path)
    except (FileNotFoundError, CorruptError):
        return None


def _write(path: str, record: object) -> None:
    """Overwrite a record in place, padded to a block, so that even a full disk takes the news that it is full."""
    data = records.dump(record).ljust(BLOCK)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | system.BINARY, 0o666)
    try:
        os.ftruncate(descriptor, os.write(descriptor, data))
    finally:
        os.close(descriptor)
