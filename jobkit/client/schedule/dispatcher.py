"""Submits held runs when their turn comes, from a process that outlives the terminal.

It keeps no state of its own: any number of dispatchers may come and go for one group of runs.
"""

from __future__ import annotations

import logging
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from jobkit import system
from jobkit.client.config.folders import PACKAGE
from jobkit.client.config.session import Session
from jobkit.client.runs.holds import GroupLocks, Hold
from jobkit.client.runs.reader import RunReader
from jobkit.client.runs.state import RunStatus
from jobkit.client.runs.sweeps import RunGroup, SweepReader, read_sweep
from jobkit.client.schedule import control, workers
from jobkit.client.submit import submission
from jobkit.client.submit.job_secrets import secret_values
from jobkit.errors import JobkitError, NotFoundError, UsageError
from jobkit.model.run import Run
from jobkit.runstore.history import History

CHECK_SECONDS = 60.0  # how often a waiting client makes sure that a dispatcher is still there

_FASTEST_POLL = 0.1
_SLOWEST_POLL = 5.0
_PAUSE_AFTER_ERROR = 60.0  # so that a scheduler's short outage fails one run and not the whole sweep
_GIVE_UP_SECONDS = 24 * 3600.0
_START_SECONDS = 300.0

# The working folder is the user's, with modules of any name. The lock is taken while the submitter still
# has its own, so that the runs never look abandoned. The line on stdout tells it so.
_PROGRAM = """
import os, sys
sys.path = [*filter(None, sys.path), sys.argv[1]]
from jobkit.staging.locks import try_lock
lock = try_lock(sys.argv[2], shared=True)
print("locked", flush=True)
os.dup2(2, 1)
from jobkit.client.schedule.dispatcher import main
main(*sys.argv[3:])
"""


def ensure_dispatcher(reader: RunReader) -> None:
    """Restart the background submitter of this run, or of one that it follows, if it died on this machine."""
    if reader.run.submission.handle and not reader.run.submission.waits_for:
        return
    status = reader.status()
    for earlier in status.awaited:
        ensure_dispatcher(reader.earlier[earlier.id])
    if status.hold and status.hold.is_abandoned:
        dispatch(reader.session, status.hold.group)


def pick_up(session: Session, hold: Hold) -> None:
    """See to it that this machine submits the held runs, whichever machine has held them so far."""
    if hold.is_abandoned or not hold.is_here:
        dispatch(session, hold.group, take_over=True)


def dispatch(session: Session, group: str, take_over: bool = False) -> None:
    """Submit what can start now, and leave the rest to a process in the background."""
    with GroupLocks(group).dispatching():
        dispatcher = Dispatcher(session, group)
        if take_over:
            dispatcher.take_over()
        held = dispatcher.step()
        if held:
            dispatcher.continue_in_background()
            runs = "the waiting run" if held == 1 else f"the {held} waiting runs"
            session.notify(
                f"This machine ({socket.gethostname()}) must stay on until it has submitted {runs}; the "
                f"terminal may close. After a restart, repeat this command or run: jobkit wait {group}"
            )


class Dispatcher:
    """Submits the held runs of one group: a sweep, or a single follower."""

    def __init__(self, session: Session, group: str) -> None:
        self._session = session
        self._hold = Hold.here(group)
        self._locks = GroupLocks(group)
        sweep = read_sweep(session, group)
        if not sweep and not session.load(group):
            raise UsageError(f"The submission of {group} was interrupted. Repeat that command to finish it.")
        self._runs = SweepReader(session, sweep) if sweep else RunGroup(session, [group])

    def take_over(self) -> None:
        """Make this machine the one that submits the group's held runs."""
        statuses = self._runs.statuses()
        for reader, status in zip(self._runs.readers, statuses, strict=True):
            if status.hold and status.hold.group == self._hold.group and not status.hold.is_here:
                submission.write_hold(self._session.storage, reader.job.run, self._hold.group)
        self._runs.forget()

    def step(self) -> int:
        """Submit what may start now, and return how many runs are still held here."""
        with self._locks.turn():
            statuses = self._runs.statuses(control.supervise)
            needs_workers = False
            if isinstance(self._runs, SweepReader):
                needs_workers = workers.has_workers(self._runs.sweep)
                if workers.share_out(self._runs, statuses, self._hold):
                    self._runs.forget()
                    statuses = self._runs.statuses()
            runs = zip(self._runs.readers, statuses, strict=True)
            held = [reader for reader, status in runs if status.hold == self._hold]
            ready = [reader for reader in held if reader.run.submission.worker or not needs_workers]
            released = set()
            for job_id, reader in {_job_id(reader): reader for reader in ready}.items():
                status = self._runs.refresh(reader, control.supervise)
                if status.hold == self._hold:
                    if not self._release(reader, status):
                        break
                    released.add(job_id)
                    self._runs.forget()
            return sum(_job_id(reader) not in released for reader in held)

    def continue_in_background(self) -> None:
        """Start the process that submits the rest. The caller holds the `dispatching` lock."""
        for reader in self._runs.readers:
            secret_values(self._session, reader.run.job)  # a missing one is reported now, not in the log
        arguments = [self._hold.group, self._session.bucket, self._session.profile_name or ""]
        with self._locks.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, PACKAGE.parent, self._locks.dispatching_file, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                **system.DETACHED,
            )
        threading.Thread(target=process.wait, daemon=True).start()  # so that it leaves no zombie
        patience = threading.Timer(_START_SECONDS, process.kill)
        patience.start()
        try:
            assert process.stdout
            with process.stdout as said:
                has_started = any(line.rstrip().endswith(b"locked") for line in said)
        finally:
            patience.cancel()
        if not has_started:
            raise JobkitError(
                f"The process that submits the waiting runs did not start. See {self._locks.log}, "
                f"then run: jobkit wait {self._hold.group}"
            )

    def _release(self, reader: RunReader, status: RunStatus) -> bool:
        """Hand a held run or its worker to the scheduler. Return False if it must wait here for an earlier run."""
        job = reader.job
        run = with_dependencies(self._session, job.run, status.awaited)
        if run is None:
            return False
        submission.hand_over(self._session, run, self._session.backend(run.backend).render(run))
        if History(self._session.storage, run).cancel_requested():  # by someone who saw it still held
            control.cancel(job, wait=False)
        return True


def _job_id(reader: RunReader) -> str:
    return reader.run.submission.worker or reader.run.id


def with_dependencies(session: Session, run: Run, awaited: Sequence[Run]) -> Run | None:
    """Tell the run's scheduler to wait for `awaited`. Return None if that scheduler cannot."""
    backend = session.backend(run.backend)
    shared: dict[str, RunReader] = {}
    jobs = {job.id: job for job in (RunReader(session, other, shared).job.run for other in awaited)}.values()
    if not all(job.submission.handle and backend.can_wait_for(run, job) for job in jobs):
        return None
    return submission.with_submission(run, waits_for=[job.submission.handle for job in jobs])


def main(group: str, bucket: str, profile: str) -> None:
    """Run the background process, until the group has no held run left."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    session = Session(bucket, profile or None, logging.info)
    dispatcher = Dispatcher(session, group)
    held = 0
    changed = succeeded = time.monotonic()
    while time.monotonic() - succeeded < _GIVE_UP_SECONDS:
        try:
            before, held = held, dispatcher.step()
        except NotFoundError as error:  # the runs were deleted
            sys.exit(str(error))
        except (JobkitError, OSError) as error:
            logging.error("%s", error)
            time.sleep(_PAUSE_AFTER_ERROR)
            continue
        if not held:
            return
        succeeded = time.monotonic()
        changed = changed if held == before else succeeded
        control.pause(changed, _FASTEST_POLL, _SLOWEST_POLL)
    sys.exit(f"The background submitter stops after a day of errors. To go on: jobkit wait {group}")
