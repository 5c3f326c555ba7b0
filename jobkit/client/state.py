"""Works out a run's state: from the bucket, and from the scheduler where the bucket cannot know."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from jobkit.backends.base import BackendStatus
from jobkit.checkpoints import CheckpointStore
from jobkit.client.holds import Hold, read_hold
from jobkit.client.state_names import FINAL_STATES
from jobkit.history import History
from jobkit.manifest import Manifest
from jobkit.run import AttemptResult, Cause, NodeStatus, Run
from jobkit.storage.api import Storage
from jobkit.units import format_duration

LOST_AFTER_SECONDS = 600  # with no heartbeat and no scheduler to ask
_WORTH_SAYING_SECONDS = 300


@dataclass(frozen=True)
class RunStatus:
    run: Run
    state: str  # queued, staging, running, succeeded, failed or cancelled
    attempt: int  # 0 before the first
    message: str = ""
    metrics: dict[str, float | None] = field(default_factory=dict)
    checkpoint: Manifest | None = None  # the newest committed
    cause: Cause | None = None
    ended: float | None = None
    nodes: list[NodeStatus] = field(default_factory=list)
    hold: Hold | None = None  # set while a machine keeps the run from its scheduler
    awaited: list[Run] = field(default_factory=list)  # the earlier runs that have yet to succeed

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def url(self) -> str:
        return self.run.url

    @property
    def done(self) -> bool:
        return self.state in FINAL_STATES

    @property
    def exit_code(self) -> int | None:
        """The first failed rank's; 1 for another failure; None while running and when cancelled."""
        if self.state == "failed":
            return (self.cause.exit_code if self.cause else None) or 1
        return 0 if self.state == "succeeded" else None

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.run.job.name,
            "state": self.state,
            "attempt": self.attempt,
            "exit_code": self.exit_code,
            "message": self.message,
            "url": self.url,
            "backend": self.run.backend,
            "created": self.run.created,
            "ended": self.ended,
            "after": self.run.after,
            "labels": self.run.labels,
            "params": self.run.job.params,
            "metrics": self.metrics,
            "checkpoint": checkpoint_json(self.run, self.checkpoint) if self.checkpoint else None,
        }


def checkpoint_json(run: Run, manifest: Manifest) -> dict[str, Any]:
    files = [
        {
            "path": file.path,
            "url": f"{run.paths.checkpoints}/{file.key}",
            "bytes": file.size,
            "sha256": file.sha256,
        }
        for file in manifest.files
    ]
    fields = ("id", "name", "step", "attempt", "created", "bytes", "metrics")
    return {**{name: getattr(manifest, name) for name in fields}, "files": files}


def read_status(
    storage: Storage,
    run: Run,
    ask_backend: Callable[[], BackendStatus],
    nodes: bool = True,
    ask_earlier: Callable[[], Mapping[str, RunStatus | None]] = dict,
    shares_bucket: bool = True,
) -> RunStatus:
    """`nodes=False` spares the nodes' own statuses where the result makes them needless."""
    history = History(storage, run)
    status = _from_bucket(history, run, nodes)
    if status.attempt < run.submission.first_attempt:
        status = _before_start(status, history, read_hold(storage, run), ask_earlier())
    if not (status.done or status.hold):
        scheduler = ask_backend()
        if scheduler.state == "ended":
            status = _from_bucket(history, run, nodes)  # the result may have come meanwhile
            if status.attempt < run.submission.first_attempt:  # or the failure of an earlier run
                status = _before_start(status, history, None, ask_earlier())
        if not status.done:
            status = _with_scheduler(status, scheduler, history)
    if not shares_bucket and status.done and history.final_result():
        status = _with_uploader(status, ask_backend(), history)
    return dataclasses.replace(
        status, checkpoint=CheckpointStore(storage, run).newest() if status.attempt else None
    )


def _from_bucket(history: History, run: Run, with_nodes: bool) -> RunStatus:
    attempt = history.last_attempt()
    if attempt < run.submission.first_attempt:
        return RunStatus(run, "queued", attempt)
    result = history.result(attempt)
    nodes = history.statuses(attempt) if with_nodes or not result else []
    if result:
        ended = result.time if result.final else None
        return RunStatus(
            run, result.state, attempt, _describe(result), result.metrics, None, result.cause, ended, nodes
        )
    metrics = {name: value for node in reversed(nodes) for name, value in node.metrics.items()}
    started = any(phase.name == "running" for node in nodes for phase in node.phases)
    quiet = min((node.quiet_for for node in nodes), default=0)
    message = f"No progress for {format_duration(quiet)}." if quiet > _WORTH_SAYING_SECONDS else ""
    return RunStatus(run, "running" if started else "staging", attempt, message, metrics, nodes=nodes)


def _before_start(
    status: RunStatus, history: History, hold: Hold | None, earlier: Mapping[str, RunStatus | None]
) -> RunStatus:
    if (hold or earlier) and history.cancel_requested():
        return _cancelled(status, None) if hold else status
    for run_id, other in earlier.items():
        if obstacle := _obstacle(status.run, other):
            return _lost(status, f"It never started, because run {run_id} {obstacle}.", None)
    awaited = [other.run for other in earlier.values() if other and not other.done]
    notes = [f"Waiting for {', '.join(run.id for run in awaited)}."] if awaited else []
    if hold and hold.is_abandoned:
        notes.append(f"Nothing is there to submit it. Run: jobkit wait {hold.group}")
    elif hold:
        turn = "" if awaited or hold.group == status.id else " in its turn"
        notes.append(f"{hold.host} will submit it{turn}, and must stay on.")
    return dataclasses.replace(status, message=" ".join(notes), hold=hold, awaited=awaited)


def _obstacle(run: Run, earlier: RunStatus | None) -> str | None:
    if earlier is None:
        return "is no longer in the bucket"
    if earlier.run.submission.number > 1 and earlier.run.submission.created > run.submission.created:
        # Whatever waited for it gave up when it ended, so the follower's state must not turn back.
        return "ended early and was resumed only later. Resume this run too"
    return {"failed": "failed", "cancelled": "was cancelled"}.get(earlier.state)


def _describe(result: AttemptResult) -> str:
    reasons = [result.cause.message] if result.cause else []
    return " ".join([*reasons, *result.flush_problems, *([] if result.final else ["Restarting."])])


def _with_scheduler(status: RunStatus, scheduler: BackendStatus, history: History) -> RunStatus:
    heard = max((node.time for node in status.nodes), default=None)
    silence = time.time() - heard if heard and status.state != "queued" else 0
    refused = status.run.submission.problem if status.attempt < status.run.submission.first_attempt else None
    idle = scheduler.state == "ended" or (scheduler.state == "unknown" and status.state == "queued")
    if idle and history.cancel_requested():
        return _cancelled(status, heard)
    if refused and scheduler.state in ("ended", "unknown"):
        return _lost(status, f"It could not be submitted: {refused}", heard)
    if scheduler.state == "ended":
        when = (
            "before the job began"
            if status.attempt < status.run.submission.first_attempt
            else "without a result"
        )
        return _lost(status, f"Its nodes ended {when}. {scheduler.message}", heard)
    if scheduler.state == "unknown" and silence > LOST_AFTER_SECONDS:
        return _lost(status, f"No node has been heard from for {format_duration(silence)}.", heard)
    if scheduler.state == "queued":  # every node is gone, and the scheduler will bring new ones
        return dataclasses.replace(
            status, state="queued", message=f"{status.message} {scheduler.message}".strip()
        )
    notes = [status.message]
    if silence > _WORTH_SAYING_SECONDS:
        notes = [f"No node has been heard from for {format_duration(silence)}."]
    if scheduler.state == "unknown":
        notes.append(scheduler.message)  # an expired key, say
    return dataclasses.replace(status, message=" ".join(filter(None, notes)))


def _with_uploader(status: RunStatus, scheduler: BackendStatus, history: History) -> RunStatus:
    """Where the platform uploads for the nodes, the result may arrive before the files that it vouches for."""
    if scheduler.state in ("queued", "running"):
        message = "The platform is uploading the last files."
        return dataclasses.replace(status, state="running", message=message, cause=None, ended=None)
    if status.cause and status.cause.kind == "interruption" and history.cancel_requested():
        return _cancelled(status, status.ended)
    if scheduler.failed and status.state == "succeeded":
        message = (
            f"The ranks succeeded, but the platform failed, so outputs may be missing. {scheduler.message}"
        )
        cause = Cause("flush", message.strip())
        return dataclasses.replace(status, state="failed", message=cause.message, cause=cause)
    return status


def _cancelled(status: RunStatus, heard: float | None) -> RunStatus:
    return dataclasses.replace(status, state="cancelled", message="Cancelled on request.", ended=heard)


def _lost(status: RunStatus, message: str, heard: float | None) -> RunStatus:
    cause = Cause("interruption" if status.nodes else "setup", message.strip())
    return dataclasses.replace(status, state="failed", message=cause.message, cause=cause, ended=heard)
