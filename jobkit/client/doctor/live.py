"""`jobkit doctor --live`: runs `probe_job` on the real scheduler, stops it, and collects what it has observed."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from jobkit.backends.base import SchedulerState, merge_native
from jobkit.client.config.destination import choose_backend
from jobkit.client.config.session import Session
from jobkit.client.doctor import probe_job
from jobkit.client.doctor.assumptions import Observations
from jobkit.client.runs.logs import LogReader
from jobkit.client.runs.reader import RunReader
from jobkit.client.schedule import control, lifecycle
from jobkit.client.submit.submission import JobFlags, Order, order_job
from jobkit.errors import JobkitError, WaitTimeoutError
from jobkit.model.resolved_job import ResolvedJob
from jobkit.units import format_duration

_FACTS = re.compile(re.escape(probe_job.PREFIX) + r"(\{.*?\})")
_NODES = 2


@dataclass(frozen=True)
class Patience:
    """How long the probe waits for each thing, in seconds."""

    start: float = 1800  # in the queue and for the image, and again after the restart
    join: float = 300  # for the other nodes and the rank table
    upload: float = 120  # for a channel's first upload
    grace: float = 20  # what a save and its upload should be given after a stop
    last_lines: float = 35  # for the rest of the log, once the scheduler calls the job ended


PATIENCE = Patience()


@contextmanager
def probe_order(session: Session, job: ResolvedJob | None, flags: JobFlags) -> Iterator[Order]:
    """Make the probe's order. It runs where `job` or the profile would, but on the smallest such machines."""
    patience = PATIENCE
    spec = {
        "name": "doctor",
        "run": f"python probe_job.py {patience.grace}",
        "resources": {"nodes": _NODES, "max_time": f"{patience.upload + 600:.0f}s"},
        "restart": {"times": 1},
        "timeouts": {"save": f"{patience.grace + 10:.0f}s", "join": f"{patience.join:.0f}s", "flush": "2m"},
    }
    if job:
        place = {"image": job.image, "options": job.options, "native": job.native}
        resources = {"device_type": job.resources.device_type, "flavor": job.resources.flavor}
        spec = merge_native(spec, {**place, "resources": resources})
    with tempfile.TemporaryDirectory(prefix="jobkit-doctor-") as folder:
        shutil.copy(probe_job.__file__, folder)
        Path(folder, "job.yaml").write_text(json.dumps(spec))
        # With a job, `--set` was about that job.
        order = order_job(session, folder, dataclasses.replace(flags, sets=(), inputs=()) if job else flags)
        backend = session.backend(choose_backend(order.backend, session.profile, order.job))
        options = backend.merge_options(
            session.profile.options.get(backend.name, {}), order.job.options.get(backend.name, {})
        )
        probe = dataclasses.replace(order.job, options={backend.name: options})
        keeps_flavor = any(assignment.partition("=")[0].endswith("flavor") for assignment in flags.sets)
        yield dataclasses.replace(order, job=backend.fit_probe(probe, keeps_flavor), backend=backend.name)


def run_probe(session: Session, order: Order) -> Observations:
    """Take the probe through a restart and a stop. However this ends, the scheduler is told to end the job."""
    probe = _Probe(RunReader(session, lifecycle.start(session, order)))
    try:
        return probe.observe()
    finally:
        probe.end()


class _Probe:
    def __init__(self, reader: RunReader) -> None:
        self._reader = reader
        self._session = reader.session
        self._patience = PATIENCE
        self._seen = Observations(reader.run, PATIENCE.grace)

    def observe(self) -> Observations:
        seen, notify = self._seen, self._session.notify
        notify(f"Submitted {seen.run.id}. Waiting for it to start, fail on purpose and start again.")
        seen.restarted = self._await_second_start()
        if not seen.restarted and seen.facts.get("saved"):
            notify("The scheduler did not start it again. Resuming it, to try the rest.")
            lifecycle.resume(self._reader, None)
            self._await_second_start()
        if "resumed" not in seen.facts:
            seen.failure = self._reader.status().message
            return seen
        if seen.facts["has_channel"]:
            notify("Waiting for the platform to upload a file of the output channel.")
            seen.uploads_while_running = self._wait(
                lambda: self._has(probe_job.RUNNING_MARK), self._patience.upload
            )
        notify("Having the scheduler stop it.")
        # Not through the bucket, or the agents would stop first.
        self._reader.backend.cancel(self._reader.run)
        self._require(self._has_ended, "end")
        control.request_cancel(self._reader)
        # Kubernetes forgets a deleted job while its Pods are still in their grace period.
        self._wait(
            lambda: seen.facts.get("seconds_after_signal") == int(seen.grace), self._patience.last_lines
        )
        seen.stopped = True
        seen.uploads_after_stop = self._has(probe_job.PARTING_MARK)
        return seen

    def end(self) -> None:
        try:
            if not self._has_ended():
                self._reader.backend.cancel(self._reader.run)
                control.request_cancel(self._reader)
            control.supervise(self._reader)
        except JobkitError as error:
            self._session.notify(
                f"The probe may still be running: {error} Run: jobkit cancel {self._seen.run.id}"
            )

    def _await_second_start(self) -> bool:
        self._require(lambda: "python" in self._seen.facts or self._has_ended(), "start")
        self._require(lambda: "resumed" in self._seen.facts or self._has_ended(), "start again")
        self._read_logs()
        return "resumed" in self._seen.facts

    def _has_ended(self) -> bool:
        return self._reader.ask_scheduler().state is SchedulerState.ENDED

    def _has(self, name: str) -> bool:
        return self._session.storage.stat(f"{self._seen.run.url}/{name}") is not None

    def _require(self, is_done: Callable[[], bool], what: str) -> None:
        if not self._wait(is_done, self._patience.start):
            raise WaitTimeoutError(
                f"The probe did not {what} within {format_duration(self._patience.start)}, so it is cancelled. "
                f"{self._reader.scheduler.message} See: jobkit logs --platform {self._seen.run.id}"
            )

    def _wait(self, is_done: Callable[[], bool], limit: float) -> bool:
        deadline = time.monotonic() + limit
        while True:
            self._read_logs()
            if is_done():
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(max(0.3, self._reader.backend.poll_seconds))

    def _read_logs(self) -> None:
        """Read both logs: the bucket's may come late or never, and the scheduler's may go with the job."""
        texts = []
        with suppress(JobkitError):
            logs = LogReader(self._session.storage, self._reader.run, ranks=[0])  # a few lines in all
            texts += [chunk.text for chunk in logs.read_new()]
        with suppress(JobkitError):
            self._seen.platform_log = self._reader.backend.logs(self._reader.run)
            texts.append(self._seen.platform_log)
        for text in _FACTS.findall("".join(texts)):
            with suppress(ValueError):
                self._seen.note(json.loads(text))
