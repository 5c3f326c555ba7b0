"""Works out a run's state: from the bucket, and from the scheduler where the bucket cannot know."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from jobkit.backends.base import BackendStatus, SchedulerState
from jobkit.client.runs.holds import Hold, read_hold
from jobkit.client.runs.local_copies import unsent_cancel
from jobkit.client.runs.usage import Bill, held_seconds
from jobkit.model.manifest import Manifest
from jobkit.model.run import AttemptResult, AttemptSummary, Cause, NodeStatus, Run
from jobkit.model.states import FailureKind, RunState
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.runstore.history import History
from jobkit.storage.api import Storage
from jobkit.units import format_duration

LOST_AFTER_SECONDS = 600  # with no heartbeat and no scheduler to ask
UNHEARD_SECONDS = 45.0  # several missed heartbeats
_WORTH_SAYING_SECONDS = 300


class Recap(NamedTuple):
    """What a run's status needs of an attempt that is over."""

    notices: list[str]
    resumed_from: str | None
    leading_save: str
    held_seconds: float


class Detail(Enum):
    """How much of a run is read."""

    FULL = auto()
    SUMMARY = auto()  # the same, but a final result is trusted without a look for later attempts
    OUTLINE = auto()  # a summary that lacks `notices`, `resumed_from` and the bill


@dataclass(frozen=True)
class RunStatus:
    """A run's state at one moment, with its last metrics and its newest checkpoint."""

    run: Run
    state: RunState
    attempt: int  # 0 before the first
    message: str = ""
    metrics: dict[str, float | None] = field(default_factory=dict)
    checkpoint: Manifest | None = None  # the newest committed
    cause: Cause | None = None
    ended: float | None = None
    nodes: list[NodeStatus] = field(default_factory=list)
    hold: Hold | None = None  # set while a machine keeps the run from its scheduler
    awaited: list[Run] = field(default_factory=list)  # the earlier runs that have yet to succeed
    notices: list[str] = field(default_factory=list)  # of all attempts and nodes, each once
    resumed_from: str | None = None  # the checkpoint that the last attempt read
    summary: AttemptSummary | None = field(default=None, repr=False)  # of `attempt`, for reading its logs
    held_seconds: float = 0.0  # how long all attempts together had their nodes
    bill: Bill = field(default_factory=Bill)

    @property
    def id(self) -> str:
        return self.run.id

    @property
    def url(self) -> str:
        return self.run.url

    @property
    def done(self) -> bool:
        return self.state.is_final

    @property
    def stopped_short(self) -> bool:
        """Whether the run has failed, been cancelled or been stopped early."""
        return self.done and self.state is not RunState.SUCCEEDED

    @property
    def has_started(self) -> bool:
        """Whether the latest submission has had an attempt."""
        return self.attempt >= self.run.submission.first_attempt

    @property
    def is_due(self) -> bool:
        """Whether the run waits for nothing but its hand-over to the scheduler."""
        submission = self.run.submission
        if self.done or self.has_started or self.awaited or submission.handle or submission.problem:
            return False
        if submission.worker:
            return False
        return self.hold is None or self.hold.group == self.id

    @property
    def exit_code(self) -> int | None:
        """The first failed rank's exit code, or 1 for another failure. None while running and if cancelled."""
        if self.state is RunState.FAILED:
            return (self.cause.exit_code if self.cause else None) or 1
        return 0 if self.state is RunState.SUCCEEDED else None

    @property
    def live_nodes(self) -> list[NodeStatus]:
        """The nodes of the attempt that is under way, if one is."""
        return self.nodes if self.state in (RunState.STAGING, RunState.RUNNING) else []

    def to_json(self) -> dict[str, Any]:
        """What `jobkit status --json` prints."""
        return {
            "id": self.id,
            "name": self.run.job.name,
            "state": self.state.value,
            "attempt": self.attempt,
            "exit_code": self.exit_code,
            "message": self.message,
            "url": self.url,
            "backend": self.run.backend,
            "created": self.run.created,
            "ended": self.ended,
            "after": self.run.after,
            "labels": self.run.labels,
            "user": self.run.user or None,
            "git": dataclasses.asdict(self.run.git) if self.run.git else None,
            "params": self.run.job.params,
            "changes": [
                {**dataclasses.asdict(change), "attempt": submission.first_attempt}
                for submission in self.run.submissions
                for change in submission.changes
            ],
            "metrics": self.metrics,
            "checkpoint": checkpoint_json(self.run, self.checkpoint) if self.checkpoint else None,
            "resumed_from": self.resumed_from,
            "notices": self.notices,
            **self.bill.to_json(),
            "usage": [
                {"node": node.node, "totals": use.totals, "last": use.last, "overall": use.overall}
                for node in self.nodes
                if (use := node.usage)
            ],
            "nodes": [
                {"node": node.node, "host": node.host, "heard": node.time, "silent_for": silent_for(node)}
                for node in self.live_nodes
            ],
        }


def silent_for(node: NodeStatus) -> float:
    """The seconds since the node's script last showed life. A node that is no longer heard shows none."""
    unheard = time.time() - node.time
    return round(node.quiet_for + (unheard if unheard > UNHEARD_SECONDS else 0), 1)


def notices_of(nodes: list[NodeStatus], result: AttemptResult | None) -> list[str]:
    """All that the agents of one attempt had to tell the user, each once."""
    told = [notice for node in nodes for notice in node.notices]
    return list(dict.fromkeys([*told, *(result.flush_problems if result else [])]))


def resumed_from(nodes: list[NodeStatus]) -> str | None:
    """The checkpoint that an attempt read, by node 0's word."""
    return next((node.resumed_from for node in nodes if node.node == 0), None)


def checkpoint_json(run: Run, manifest: Manifest) -> dict[str, Any]:
    """Describe a checkpoint as the commands' JSON does."""
    files = [
        {
            "path": file.path,
            "url": f"{run.paths.checkpoints}/{file.key}",
            "bytes": file.size,
            "sha256": file.sha256,
        }
        for file in manifest.objects
    ]
    fields = ("id", "name", "step", "attempt", "created", "bytes", "metrics")
    return {**{name: getattr(manifest, name) for name in fields}, "files": files}


def read_status(
    storage: Storage,
    run: Run,
    ask_backend: Callable[[], BackendStatus],
    ask_earlier: Callable[[], Mapping[str, RunStatus | None]] = dict,
    shares_bucket: bool = True,
    *,
    detail: Detail = Detail.FULL,
    recaps: dict[int, Recap] | None = None,
) -> RunStatus:
    """Work out a run's state. `recaps` keeps what was read of past attempts, for the next call."""
    history = _HistoryHere(storage, run)
    status = _from_bucket(storage, history, run, detail)
    if not status.has_started:
        status = _before_start(status, history, read_hold(storage, run), ask_earlier())
    if not (status.done or status.hold):
        scheduler = ask_backend()
        if scheduler.state is SchedulerState.ENDED:
            status = _from_bucket(storage, history, run, detail)  # the result may have come meanwhile
            if not status.has_started:  # or the failure of an earlier run
                status = _before_start(status, history, None, ask_earlier())
        if not status.done:
            status = _with_scheduler(status, scheduler, history)
    if not shares_bucket and status.done and history.final_result():
        status = _with_uploader(status, ask_backend())
    interrupted = status.done and status.cause and status.cause.kind is FailureKind.INTERRUPTION
    if interrupted and history.cancel_requested():  # the scheduler's SIGTERM was the user's
        status = _cancelled(status, status.ended)
    recaps = {} if recaps is None else recaps
    if detail is not Detail.OUTLINE:
        status = _with_past_attempts(status, history, recaps)
    return _with_checkpoint(storage, status, recaps) if status.attempt else status


def update_status(
    storage: Storage, known: RunStatus, scheduler: BackendStatus, recaps: dict[int, Recap]
) -> RunStatus | None:
    """Bring the status of an attempt under way up to date from its summary. None if more than that is needed."""
    run, attempt = known.run, known.attempt
    history = _HistoryHere(storage, run)
    goes_on = known.live_nodes and scheduler.state in (SchedulerState.RUNNING, SchedulerState.UNKNOWN)
    summary = history.summary(attempt) if goes_on and known.summary else None
    if summary is None or summary.closed:
        return None
    # If node 0 was lost, the one that replaces it writes the result before it begins another attempt.
    if summary == known.summary and storage.stat(run.paths.result(attempt)):
        return None
    nodes = _by_our_clock(storage, run, attempt, summary, summary.nodes)
    if time.time() - nodes[0].time > UNHEARD_SECONDS:
        return None
    status = _with_words(_under_way(run, attempt, nodes), summary, None)
    status = _with_past_attempts(_with_scheduler(status, scheduler, history), history, recaps)
    if _leading_save(nodes) == _leading_save(known.nodes):
        return dataclasses.replace(status, checkpoint=known.checkpoint)
    return _with_checkpoint(storage, status, recaps)


class _HistoryHere(History):
    """Also knows of a request to cancel that this machine could not store in the bucket."""

    def cancel_requested(self) -> bool:
        return unsent_cancel(self._run).exists() or super().cancel_requested()


def _from_bucket(storage: Storage, history: History, run: Run, detail: Detail) -> RunStatus:
    attempt = run.submission.first_attempt
    # Most runs end in their first attempt. Trying that spares a list of runs a listing for each.
    result = None if detail is Detail.FULL else history.result(attempt)
    if not (result and result.final):
        attempt = history.last_attempt()
        if attempt < run.submission.first_attempt:
            return RunStatus(run, RunState.QUEUED, attempt)
        result = history.result(attempt)
    summary, nodes = None, []
    if not (result and detail is Detail.OUTLINE):
        summary = history.summary(attempt)
        nodes = history.complete(attempt, summary)
    if result:
        ended = result.time if result.final else None
        status = RunStatus(
            run, result.state, attempt, _describe(result), result.metrics, None, result.cause, ended, nodes
        )
    else:
        status = _under_way(run, attempt, _by_our_clock(storage, run, attempt, summary, nodes))
    return _with_words(status, summary, result)


def _with_words(status: RunStatus, summary: AttemptSummary | None, result: AttemptResult | None) -> RunStatus:
    """Add what the attempt's nodes have said."""
    notices, resumed = notices_of(status.nodes, result), resumed_from(status.nodes)
    return dataclasses.replace(status, notices=notices, resumed_from=resumed, summary=summary)


def _with_checkpoint(storage: Storage, status: RunStatus, recaps: dict[int, Recap]) -> RunStatus:
    since = max([_leading_save(status.nodes), *(recap.leading_save for recap in recaps.values())])
    return dataclasses.replace(status, checkpoint=CheckpointStore(storage, status.run).newest(since))


def _leading_save(nodes: list[NodeStatus]) -> str:
    return max((node.leading_save for node in nodes), default="")


def _under_way(run: Run, attempt: int, nodes: list[NodeStatus]) -> RunStatus:
    metrics = {name: value for node in reversed(nodes) for name, value in node.metrics.items()}
    started = any(phase.name == "running" for node in nodes for phase in node.phases)
    quiet = min((node.quiet_for for node in nodes), default=0)
    message = (
        f"It has made no progress for {format_duration(quiet)}." if quiet > _WORTH_SAYING_SECONDS else ""
    )
    state = RunState.RUNNING if started else RunState.STAGING
    return RunStatus(run, state, attempt, message, metrics, nodes=nodes)


def _by_our_clock(
    storage: Storage, run: Run, attempt: int, summary: AttemptSummary | None, nodes: list[NodeStatus]
) -> list[NodeStatus]:
    """A heartbeat that looks old may only come from a wrong clock. The store knows when it was written."""

    def lag(written: float, url: str) -> float:
        age = storage.age(url) if abs(time.time() - written) > UNHEARD_SECONDS else None
        return 0.0 if age is None else time.time() - age - written

    lags = {}
    if summary:
        lag_of_node_0 = lag(summary.time, run.paths.summary(attempt))
        lags = {(node.node, node.time): lag_of_node_0 for node in summary.nodes}
    for node in nodes:
        if (node.node, node.time) not in lags:  # it stored this status itself
            lags[node.node, node.time] = lag(node.time, run.paths.status(attempt, node.node))
    return [dataclasses.replace(node, time=node.time + lags[node.node, node.time]) for node in nodes]


def _with_past_attempts(status: RunStatus, history: History, recaps: dict[int, Recap]) -> RunStatus:
    past = range(1, status.attempt if status.has_started else status.attempt + 1)
    for attempt in past:
        if attempt not in recaps:
            nodes = history.statuses(attempt)
            told = notices_of(nodes, history.result(attempt))
            recaps[attempt] = Recap(told, resumed_from(nodes), _leading_save(nodes), held_seconds(nodes))
    notices = [*(notice for attempt in past for notice in recaps[attempt].notices), *status.notices]
    resumed = recaps[status.attempt].resumed_from if status.attempt in past else status.resumed_from
    held = held_seconds(status.nodes) + sum(recaps[attempt].held_seconds for attempt in past)
    notices = list(dict.fromkeys(notices))
    return dataclasses.replace(status, notices=notices, resumed_from=resumed, held_seconds=held)


def _before_start(
    status: RunStatus, history: History, hold: Hold | None, earlier: Mapping[str, RunStatus | None]
) -> RunStatus:
    if (hold or earlier) and history.cancel_requested():
        return _cancelled(status, None) if hold else status
    for run_id, other in earlier.items():
        if obstacle := _why_never_starts(status.run, other):
            return _failed(status, f"It never started, because run {run_id} {obstacle}.", None)
    awaited = [other.run for other in earlier.values() if other and not other.done]
    names = ", ".join(run.id for run in awaited[:3]) + (
        f" and {len(awaited) - 3:,} more" if awaited[3:] else ""
    )
    notes = [f"Waiting for {names}."] if awaited else []
    if hold and hold.group == status.id and not status.run.after:
        notes.append(_describe_hand_over(hold))
    elif hold and hold.is_abandoned:
        notes.append(f"Its background submitter is not running. To start it again: jobkit wait {hold.group}")
    elif hold:
        turn = "" if awaited or hold.group == status.id else " in its turn"
        notes.append(f"{hold.host} will submit it{turn}, and must stay on.")
    return dataclasses.replace(status, message=" ".join(notes), hold=hold, awaited=awaited)


def _describe_hand_over(hold: Hold) -> str:
    if not hold.is_here:
        return f"{hold.host} is submitting it. If that was interrupted, run: jobkit resume {hold.group}"
    if hold.is_abandoned:
        return f"Its submission was interrupted. Run: jobkit resume {hold.group}"
    return "It is being submitted."


def _why_never_starts(run: Run, earlier: RunStatus | None) -> str | None:
    if earlier is None:
        return "is no longer in the bucket"
    if earlier.run.submission.number > 1 and earlier.run.submission.created > run.submission.created:
        # Whatever waited for it gave up when it ended, so the follower's state must not turn back.
        return "ended early and was resumed only later. Resume this run too"
    return {RunState.FAILED: "failed", RunState.CANCELLED: "was cancelled"}.get(earlier.state)


def _describe(result: AttemptResult) -> str:
    reasons = [result.cause.message] if result.cause else []
    return " ".join([*reasons, *result.flush_problems, *([] if result.final else ["Restarting."])])


def _with_scheduler(status: RunStatus, scheduler: BackendStatus, history: History) -> RunStatus:
    heard = max((node.time for node in status.nodes), default=None)
    silence = time.time() - heard if heard and status.state is not RunState.QUEUED else 0
    refused = None if status.has_started else status.run.submission.problem
    idle = scheduler.state is SchedulerState.ENDED or (
        scheduler.state is SchedulerState.UNKNOWN and status.state is RunState.QUEUED
    )
    worker = status.run.submission.worker
    if worker and (status.state is RunState.QUEUED or scheduler.state is SchedulerState.QUEUED):
        idle = True  # the worker will pass a cancelled trial over
    if idle and history.cancel_requested():
        return _cancelled(status, heard)
    if refused and scheduler.state in (SchedulerState.ENDED, SchedulerState.UNKNOWN):
        return _failed(status, f"It could not be submitted: {refused}", heard)
    if scheduler.state is SchedulerState.ENDED:
        when = "without a result" if status.has_started else "before the job began"
        return _failed(status, f"Its nodes ended {when}. {scheduler.message}", heard)
    if scheduler.state is SchedulerState.UNKNOWN and silence > LOST_AFTER_SECONDS:
        return _failed(status, f"No node has been heard from for {format_duration(silence)}.", heard)
    if scheduler.state is SchedulerState.QUEUED:  # every node is gone, and the scheduler will bring new ones
        return dataclasses.replace(
            status, state=RunState.QUEUED, message=f"{status.message} {scheduler.message}".strip()
        )
    notes = [status.message]
    if worker and not (status.has_started or status.awaited):
        notes = [f"It waits for its turn in worker {worker}."]
    if silence > _WORTH_SAYING_SECONDS:
        notes = [f"No node has been heard from for {format_duration(silence)}."]
    if scheduler.state is SchedulerState.UNKNOWN:
        notes.append(scheduler.message)  # an expired key, say
        if status.is_due:  # 0.1.0 wrote no hold for a hand-over
            notes.append(f"If its submission was interrupted, run: jobkit resume {status.id}")
    return dataclasses.replace(status, message=" ".join(filter(None, notes)))


def _with_uploader(status: RunStatus, scheduler: BackendStatus) -> RunStatus:
    """Where the platform uploads for the nodes, the result may arrive before the files that it vouches for."""
    if scheduler.state in (SchedulerState.QUEUED, SchedulerState.RUNNING):
        message = "The platform is uploading the last files."
        return dataclasses.replace(status, state=RunState.RUNNING, message=message, cause=None, ended=None)
    if scheduler.failed and status.state is RunState.SUCCEEDED:
        message = (
            f"The ranks succeeded, but the platform failed, so outputs may be missing. {scheduler.message}"
        )
        cause = Cause(FailureKind.FLUSH, message.strip())
        return dataclasses.replace(status, state=RunState.FAILED, message=cause.message, cause=cause)
    return status


def _cancelled(status: RunStatus, heard: float | None) -> RunStatus:
    return dataclasses.replace(status, state=RunState.CANCELLED, message="Cancelled on request.", ended=heard)


def _failed(status: RunStatus, message: str, heard: float | None) -> RunStatus:
    cause = Cause(FailureKind.INTERRUPTION if status.nodes else FailureKind.SETUP, message.strip())
    return dataclasses.replace(status, state=RunState.FAILED, message=cause.message, cause=cause, ended=heard)
