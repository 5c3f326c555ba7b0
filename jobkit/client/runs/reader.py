"""`RunReader`: looks at one run again and again, and asks its scheduler no more often than it allows."""

from __future__ import annotations

import dataclasses
import math
import threading
import time

from jobkit.backends.base import Backend, BackendStatus, SchedulerState
from jobkit.client.config.session import Session
from jobkit.client.runs.curves import Curve, curves_of
from jobkit.client.runs.event_files import last_event_values, read_event_tables
from jobkit.client.runs.points import read_tables
from jobkit.client.runs.state import Detail, Recap, RunStatus, read_status, update_status
from jobkit.client.runs.usage import bill_for
from jobkit.errors import JobkitError
from jobkit.model.manifest import Manifest
from jobkit.model.run import Run
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.runstore.history import load_neighbour, load_run

PARALLEL_RUNS = 20  # how many runs are read or changed at a time
OUTAGE_SECONDS = 3600.0  # how long a waiting client puts up with a bucket or scheduler that does not answer
LIVE_POLL_SECONDS = 1.25  # with the nodes' own pauses, this shows a line of the log within 5 s
PATIENT_POLL_SECONDS = 5.0  # for one who only waits for the end
_FASTEST_POLL_SECONDS = 0.03
_FORGET_SECONDS = 15.0  # a status that is older says too little of which attempt is under way


class RunReader:
    """Reads one run. It remembers the run's record and the scheduler's last answer."""

    def __init__(self, session: Session, run: Run, earlier: dict[str, RunReader] | None = None) -> None:
        self.session = session
        self.run = run
        # The runs that this one follows, and its worker, by id. A sweep's runs share them.
        self.earlier = {} if earlier is None else earlier
        self.scheduler = BackendStatus(SchedulerState.UNKNOWN)  # its last answer
        self._asked_at = self._answered_at = -math.inf
        self._asking = threading.Lock()
        self._shares_bucket = False
        self._recaps: dict[int, Recap] = {}
        self._event_values: dict[int, dict[str, float | None]] = {}  # by the attempt that ended the run
        self._known: RunStatus | None = None
        self._known_at = self._changed_at = -math.inf

    @property
    def backend(self) -> Backend:
        return self.session.backend(self.run.backend)

    @property
    def job(self) -> RunReader:
        """The reader of what the scheduler runs for this run: its worker, or else the run itself."""
        worker = self.run.submission.worker
        if worker and worker not in self.earlier:
            record = load_neighbour(self.session.storage, self.run, worker)
            self.earlier.setdefault(worker, RunReader(self.session, record))
        job = self.earlier[worker] if worker else self
        if worker and not (job.run.submission.handle or job.run.submission.problem):
            job._reload()
        return job

    def status(self) -> RunStatus:
        """Read the run's record anew, and work out its state."""
        self._reload()
        return self._remember(self._read(Detail.FULL))

    def poll(self) -> RunStatus:
        """Like `status`, for a follower: while an attempt simply goes on, this reads only its summary."""
        known, status = self._known, None
        is_recent = time.monotonic() - self._known_at < _FORGET_SECONDS
        if known and known.live_nodes and known.run is self.run and is_recent:
            status = update_status(self.session.storage, known, self.ask_scheduler(), self._recaps)
        return self._remember(self._billed(status)) if status else self.status()

    def pause(self, longest: float) -> None:
        """Sleep between two polls: a tenth of the time since the run last moved on, or until its job ends."""
        now = time.monotonic()
        seconds = max(_FASTEST_POLL_SECONDS, min(longest, (now - self._changed_at) / 10))
        wake, running = now + seconds, self.scheduler.state is SchedulerState.RUNNING
        while time.monotonic() < wake:
            time.sleep(max(_FASTEST_POLL_SECONDS, seconds / 20))
            if running and self.ask_scheduler().state is not SchedulerState.RUNNING:
                return

    def summary(self) -> RunStatus:
        """Work out the state with as few requests as can be, for a list of runs."""
        return self._read(Detail.SUMMARY)

    def outline(self) -> RunStatus:
        """Like `summary`, where `notices` and `resumed_from` are not needed."""
        return self._read(Detail.OUTLINE)

    def curves(self) -> dict[str, Curve]:
        """Read one curve for each metric that the run has logged, also those in its event files."""
        curves = curves_of(read_tables(self.session.storage, self.run))
        return curves | curves_of(read_event_tables(self.session.storage, self.run, curves))

    def scored(self, status: RunStatus | None = None) -> RunStatus:
        """A status, by default the `summary`, with the last value of each metric in the run's event files too."""
        status = status or self.summary()
        found = self._event_values.get(status.attempt) if status.attempt else {}
        if found is None:
            found = last_event_values(self.session.storage, self.run, status.metrics)
        if status.done:
            self._event_values[status.attempt] = found
        return dataclasses.replace(status, metrics=status.metrics | found)

    def checkpoints(self) -> list[Manifest]:
        """Read the committed checkpoints, newest first."""
        return CheckpointStore(self.session.storage, self.run).manifests(self.session.notify)

    def shares_bucket(self) -> bool:
        """Whether the nodes reach the bucket themselves, and not through the platform."""
        try:
            job = self.job
            job._shares_bucket = job._shares_bucket or self.backend.shares_bucket(job.run)
            return job._shares_bucket
        except JobkitError:  # a backend that is not installed here
            return True

    def ask_scheduler(self) -> BackendStatus:
        """What the scheduler knows of the run's job. If it cannot be asked, the message says why."""
        job = self.job
        with job._asking:  # a worker's trials share its answer
            self.scheduler = job._ask()
        problem = job is not self and job.run.submission.problem
        if problem and self.scheduler.state in (SchedulerState.ENDED, SchedulerState.UNKNOWN):
            self.scheduler = BackendStatus(
                SchedulerState.ENDED, f"Its worker could not be submitted: {problem}"
            )
        return self.scheduler

    def _ask(self) -> BackendStatus:
        try:
            backend = self.backend
            if time.monotonic() - self._asked_at >= backend.poll_seconds:
                self._asked_at = time.monotonic()
                self.scheduler = backend.status(self.run)
                self._answered_at = self._asked_at
        except JobkitError as error:  # the bucket alone must do, as on a machine that has only its keys
            # A queued job's nodes are silent, so one failed question must not make it look lost.
            waiting = (
                self.scheduler.state is SchedulerState.QUEUED
                and time.monotonic() - self._answered_at < OUTAGE_SECONDS
            )
            self.scheduler = BackendStatus(
                SchedulerState.QUEUED if waiting else SchedulerState.UNKNOWN, str(error)
            )
        return self.scheduler

    def expire_answer(self) -> None:
        """Make the next question go to the scheduler, however recent its last answer is."""
        self._asked_at = -math.inf

    def _remember(self, status: RunStatus) -> RunStatus:
        now = time.monotonic()
        if self._known is None:
            phases = status.nodes[0].phases if status.live_nodes else []
            since = phases[-1].start if phases else status.run.submission.created
            self._changed_at = now - max(0.0, time.time() - since)
        elif _stage(status) != _stage(self._known):
            self._changed_at = now
        self._known, self._known_at = status, now
        return status

    def _read(self, detail: Detail) -> RunStatus:
        status = read_status(
            self.session.storage,
            self.run,
            self.ask_scheduler,
            self._ask_earlier,
            self._is_result_whole(),
            detail=detail,
            recaps=self._recaps,
        )
        wanted = {self.run.labels.get("by"), self.run.job.checkpoints.best} - {None, ""}
        lacks_metric = not status.metrics or not wanted.issubset(status.metrics)
        if status.done and lacks_metric and detail is Detail.FULL:  # it may be in event files alone
            status = self.scored(status)
        return self._billed(status)

    def _billed(self, status: RunStatus) -> RunStatus:
        return dataclasses.replace(status, bill=bill_for(self.run, status.held_seconds, self.session.profile))

    def _is_result_whole(self) -> bool:
        """Whether a result in the bucket vouches for the run's files, even while its job goes on."""
        if self.shares_bucket():
            return True
        return bool(self.run.submission.worker) and self.backend.has_uploaded(self.job.run, self.run.id)

    def _reload(self) -> None:
        known, self.run = self.run.submission, load_run(self.session.storage, self.run.url)
        if self.run.submission != known:  # what the scheduler said was about another job
            self.expire_answer()
            self._shares_bucket = False

    def _ask_earlier(self) -> dict[str, RunStatus | None]:
        found: dict[str, RunStatus | None] = dict.fromkeys(self.run.after)
        for run_id in self.run.after:
            if run := self.session.load(run_id):
                earlier = self.earlier.setdefault(run_id, RunReader(self.session, run))
                earlier._reload()
                found[run_id] = earlier.outline()
        return found


def _stage(status: RunStatus) -> object:
    phases = len(status.nodes[0].phases) if status.nodes else 0
    closed = bool(status.summary and status.summary.closed)
    return status.run.submission, status.state, status.attempt, phases, closed


def read_earlier(session: Session, run: Run) -> list[RunStatus]:
    """The states of the runs that `run` follows, as far as they are still in the bucket."""
    return [RunReader(session, earlier).outline() for earlier in map(session.load, run.after) if earlier]
