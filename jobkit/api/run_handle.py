"""`RunHandle`: what a program can do with a run. The work is done in `client.runs` and `client.schedule`."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from jobkit.client.config.assignments import Assignments, as_flags
from jobkit.client.config.session import Session
from jobkit.client.runs.curves import Curve
from jobkit.client.runs.logs import LogChunk, LogReader
from jobkit.client.runs.points import MetricPoint, read_metrics
from jobkit.client.runs.pull import Pulled, Puller
from jobkit.client.runs.reader import PATIENT_POLL_SECONDS, RunReader
from jobkit.client.runs.state import RunStatus
from jobkit.client.runs.usage import read_usage, usage_curves
from jobkit.client.schedule import lifecycle, sweep_control
from jobkit.client.schedule.stacks import ask_for_stacks
from jobkit.client.submit.inputs import OnProgress
from jobkit.client.submit.own_results import first_missing, note_pull
from jobkit.client.submit.rerun import order_rerun
from jobkit.client.submit.submission import JobFlags
from jobkit.errors import StorageError, UsageError
from jobkit.model.manifest import Manifest
from jobkit.model.run import Run
from jobkit.model.stacks import StackReport
from jobkit.runstore.history import History
from jobkit.staging.options import Selection, SyncOptions


class RunHandle:
    """A submitted run. Get one from `jobkit.submit` or `jobkit.get_run`."""

    def __init__(self, session: Session, run: Run) -> None:
        self.session = session
        self.id = run.id
        self.url = run.url
        self._reader = RunReader(session, run)

    def __repr__(self) -> str:
        return f"<run {self.id} at {self.url}>"

    @property
    def run(self) -> Run:
        """The run's record, as it was last read."""
        return self._reader.run

    def status(self) -> RunStatus:
        """Read the run's state now. This changes nothing."""
        return self._reader.status()

    def watch(self, timeout: float | None = None) -> Iterator[RunStatus]:
        """Yield the state again and again, ending with a final one. This outlasts a bucket outage of an hour."""
        return lifecycle.watch(self._reader, timeout)

    def wait(self, timeout: float | None = None) -> RunStatus:
        """Wait for the final state, which may be a failure. Raises WaitTimeoutError after `timeout` seconds."""
        return deque(lifecycle.watch(self._reader, timeout, PATIENT_POLL_SECONDS), maxlen=1).pop()

    def logs(
        self,
        *,
        ranks: Sequence[int] | None = None,
        attempt: int | None = None,
        tail: int | None = None,
        follow: bool = False,
        on_unfinished: Callable[[LogChunk], None] | None = None,
    ) -> Iterator[LogChunk]:
        """Yield what the ranks printed; with `follow`, until the run ends.

        A follower gets a line once it has ended. Until then, `on_unfinished` gets its beginning at each look.
        """
        storage = self.session.storage
        reader = LogReader(storage, self.run, ranks, attempt or 1, attempt, tail)
        if attempt is not None and not follow and attempt not in History(storage, self.run).attempts():
            raise UsageError(
                f"Run {self.id} has had no attempt {attempt}. `jobkit status` lists its attempts."
            )
        for status in self.watch() if follow else [None]:
            if status is None or status.done:
                yield from reader.read_new()
                return
            with suppress(StorageError):  # the next look catches up
                yield from reader.read_new(status)
            if on_unfinished:
                for chunk in reader.unfinished():
                    on_unfinished(chunk)

    def stacks(self, timeout: float = 60) -> StackReport:
        """Ask the running job for the Python stack of every rank."""
        return ask_for_stacks(self._reader, timeout)

    def platform_log(self) -> str:
        """Read the backend's own log, which explains failures before the ranks start."""
        status = self.status()
        return status.message if status.hold else self._reader.backend.logs(self._reader.job.run)

    def metrics(self) -> list[MetricPoint]:
        """Read every point logged so far, from all attempts and ranks."""
        return read_metrics(self.session.storage, self.run)

    def curves(self) -> dict[str, Curve]:
        """Read each metric over the whole run, less the steps that a later attempt went back on."""
        return self._reader.curves()

    def usage(self) -> dict[str, Curve]:
        """Read each node's use of its cards, CPU, memory and disk, in percent, by second since submission."""
        return usage_curves(self.run, read_usage(self.session.storage, self.run))

    def checkpoints(self) -> list[Manifest]:
        """List the committed checkpoints, newest first."""
        return self._reader.checkpoints()

    def pull(
        self,
        dest: str | os.PathLike[str],
        checkpoint: str | None = None,
        on_progress: OnProgress | None = None,
        *,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
    ) -> Pulled:
        """Download the output folder, or one checkpoint: "latest", "best", a name or an id.

        `include` and `exclude` choose files by patterns, as in .gitignore.
        """
        if "://" in os.fspath(dest):
            raise UsageError(f"{dest} is a URL. Pull into a folder, then copy that with `jobkit sync-data`.")
        include, exclude = ([one] if isinstance(one, str) else one for one in (include, exclude))
        selection = Selection(SyncOptions(include=include, exclude=exclude))
        puller = Puller(self.session.storage, self.run, self.session.notify, on_progress, selection)
        folder = Path(dest).expanduser().absolute()
        made = first_missing(folder)
        pulled = puller.output(folder) if checkpoint is None else puller.checkpoint(checkpoint, folder)
        note_pull(folder, made, pulled.names)
        return pulled

    def cancel(self, wait: bool = True) -> RunStatus:
        """Stop the run. Its ranks may save first, and what they saved is uploaded."""
        return sweep_control.cancel_run(self._reader, wait)

    def rerun(
        self,
        *,
        set: Assignments = (),
        inputs: Assignments = (),
        nodes: int | None = None,
        devices: int | None = None,
        backend: str | None = None,
        after: Runs = (),
        on_progress: OnProgress | None = None,
    ) -> RunHandle:
        """Start a new run from this one's recorded code and settings, with these changes."""
        flags = job_flags(set, inputs, nodes, devices, backend, after)
        order = order_rerun(self.session, self.run, flags)
        return RunHandle(self.session, lifecycle.start(self.session, order, on_progress))

    def resume(
        self,
        checkpoint: str | None = None,
        *,
        set: Assignments = (),
        refresh_inputs: bool = False,
        code: str | os.PathLike[str] | None = None,
    ) -> RunHandle:
        """Continue a failed or cancelled run from its newest checkpoint, or from "best", a name or an id.

        With `set` or the folder `code`, it goes on with other settings or code, and may be one that has succeeded.
        It reads the data that it began with, or with `refresh_inputs` its inputs as they are now.
        A run whose submission was interrupted, or that another machine is holding back, is taken over by this one.
        """
        folder = None if code is None else Path(code).expanduser().resolve()
        lifecycle.resume(self._reader, checkpoint, refresh_inputs, as_flags(set), folder)
        return self


Runs = str | RunHandle | Sequence[str | RunHandle]


def as_list(runs: Runs) -> list[str | RunHandle]:
    """Turn an argument that takes one run or several into a list."""
    return [runs] if isinstance(runs, str | RunHandle) else list(runs or ())


def job_flags(
    sets: Assignments,
    inputs: Assignments,
    nodes: int | None,
    devices: int | None,
    backend: str | None,
    after: Runs,
) -> JobFlags:
    """Turn the arguments that `submit`, `sweep` and `rerun` share into the commands' flags."""
    return JobFlags(as_flags(sets), as_flags(inputs), nodes, devices, backend, references(after))


def references(runs: Runs) -> list[str]:
    """Name each run as it would be typed in a command."""
    return [run if isinstance(run, str) else run.url for run in as_list(runs)]
