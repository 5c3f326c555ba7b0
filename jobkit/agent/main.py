"""The agent: runs attempts on one node until the run ends or the scheduler takes the node away."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Sequence

from jobkit.agent import processes
from jobkit.agent.attempt import Attempt
from jobkit.agent.context import AttemptContext, log
from jobkit.agent.peers.group import JoinError, Peers
from jobkit.agent.platform import Platform, detect
from jobkit.agent.shipping.webhook import announce
from jobkit.agent.sweeps.referee import Referee
from jobkit.agent.sweeps.worker import STOP_SIGNALS, Elsewhere, Worker
from jobkit.agent.verdict import agent_exit_code, decide_restart, judge_attempt, wants_other_nodes
from jobkit.agent.workspace import Workspace
from jobkit.errors import CorruptError, JobkitError, NewerFormatError, NotFoundError
from jobkit.model import records
from jobkit.model.run import CANCELLED_EXIT_CODE, RESTART_EXIT_CODE, AttemptResult, AttemptStart, Cause, Run
from jobkit.model.states import FailureKind
from jobkit.runstore.history import History, load_neighbour, load_run

_FIRST_READ_PATIENCE = 600.0
_END_POLL_SECONDS = 1.0
_SLOWEST_END_POLL_SECONDS = 60.0


class _Leave(BaseException):
    """Ends the agent between attempts, when there is nothing to save."""

    def __init__(self, code: int) -> None:
        self.code = code


def main(arguments: Sequence[str], boot_folder: str) -> None:
    """Run the agent on this node and exit with its code. The boot file calls this."""
    logging.basicConfig(level=logging.INFO, format="jobkit: %(message)s")
    try:
        platform = detect(arguments, Path(boot_folder))
        code = platform.run(lambda: _serve(platform))
    except (JobkitError, OSError) as error:
        log.error("%s", error)
        code = 1
    sys.stdout.flush()
    os._exit(code)  # a thread may still be stuck on a dead connection


def _serve(platform: Platform) -> int:
    """Carry out what the scheduler's job is for: one run, or a worker's share of a sweep."""

    def leave(_number: int, _frame: object) -> None:
        raise _Leave(RESTART_EXIT_CODE)

    processes.adopt_orphans()
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, leave)
        run = load_run(platform.storage(_FIRST_READ_PATIENCE), platform.run_url())
        if platform.submission() not in (None, run.submission.number):
            log.warning("This node stops, because the run has been submitted again.")
            return CANCELLED_EXIT_CODE
        if run.trials:
            return Worker(platform, run, functools.partial(_run_trial, platform, run)).run()
        return Agent(platform, run).run()
    except _Leave as left:
        return left.code


def _run_trial(platform: Platform, worker: Run, trial: str, is_named: bool) -> int:
    """Return 0 if the worker may go on to its next trial, and otherwise the code with which it exits."""
    processes.adopt_orphans()
    try:
        run = load_neighbour(platform.storage(_FIRST_READ_PATIENCE), worker, trial)
        if run.submission.worker != worker.id:  # it has been resumed or retried since
            return 0
        log.info("trial %s", trial)
        agent = Agent(platform, run, worker, is_named)
        code = agent.run()
    except (NotFoundError, CorruptError, NewerFormatError) as error:  # no concern of the other trials
        log.error("%s", error)
        return 0
    except (JobkitError, OSError) as error:  # without its bucket or its nodes, every trial would fail
        log.error("%s", error)
        return 1
    if agent.is_superseded or code in (RESTART_EXIT_CODE, _requeue_code()):
        return code
    return 0 if platform.restarts_in_place() or trial == worker.trials[-1] else _requeue_code()


def _requeue_code() -> int:
    return int(os.environ.get("JOBKIT_REQUEUE_CODE", RESTART_EXIT_CODE))


class Agent:
    """Joins the other nodes for one attempt after another."""

    def __init__(
        self, platform: Platform, run: Run, worker: Run | None = None, is_named: bool = False
    ) -> None:
        self.is_superseded = False
        self._platform = platform
        self._run = run
        self._worker = worker
        # Where another node has named the trial, its word counts for more than this node's copy of the bucket.
        self._trusts_results = not is_named or platform.shares_bucket()
        self._node = platform.node()
        self._peers: Peers | None = None
        self._terminated = False
        self._polled_at = self._joining_since = time.monotonic()

    def run(self) -> int:
        """Run attempts until the run ends or this node must go, and return the exit code."""
        try:
            for number in STOP_SIGNALS:
                signal.signal(number, self._on_signal)
            return self._run_attempts()
        except _Leave as leave:
            return leave.code

    def _run_attempts(self) -> int:
        self._storage = self._platform.storage(self._run.job.timeouts.flush)
        self._history = History(self._storage, self._run)
        workspace = Workspace(self._run, self._node)
        workspace.take_over()
        may_return = True
        try:
            while True:
                result = self._attempt(workspace)
                if result:
                    _log_result(result)
                    if result.final:
                        may_return = False
                        return agent_exit_code(result)
                    if wants_other_nodes(result) or not self._platform.restarts_in_place():
                        return _requeue_code()
                if self._terminated:
                    return RESTART_EXIT_CODE
        except _Leave as leave:
            may_return = leave.code == RESTART_EXIT_CODE
            raise
        finally:
            workspace.leave(may_return=may_return)

    def _attempt(self, workspace: Workspace) -> AttemptResult | None:
        """None if a node was lost before the attempt could begin."""
        self._leave_if_ended()
        last = max(self._history.last_attempt(), self._run.submission.first_attempt - 1)
        if self._node == 0:
            self._close_abandoned(last)
        # A worker's nodes always meet in the same place, whichever trial each has in mind.
        meeting = dataclasses.replace(self._run, submissions=(self._worker or self._run).submissions)
        self._polled_at = self._joining_since = time.monotonic()
        try:
            peers = Peers.join(meeting, self._node, self._platform.master_address(), self._poll_for_end)
        except JoinError as error:
            if self._node:
                raise
            return self._write(judge_attempt(self._run, last + 1, Cause(FailureKind.SETUP, str(error))))
        try:
            if self._worker and not self._agree_on_trial(peers, self._worker):
                return None
            # Restart counters differ between nodes, so the number comes from what they see in the bucket.
            attempt = max(peers.gather("last attempt", last).values()) + 1
            if peers.cause:
                return None
            self._peers = peers
            if self._node == 0:
                self._storage.write_bytes(
                    self._run.paths.start(attempt), records.dump(AttemptStart(attempt, time.time()))
                )
            peers.gather("started", None)
            context = AttemptContext(self._run, attempt, self._platform, peers, workspace)
            worker = self._worker
            referee = Referee(context, worker, worker.stop_early) if worker and worker.stop_early else None
            with self._platform.attending(context):
                result = Attempt(context).run()
            if referee:
                referee.close(result)
            if context.superseded and not result.final:
                self.is_superseded = True
                log.warning("This node stops, because a later attempt has begun without it.")
                raise _Leave(CANCELLED_EXIT_CODE)
            return result
        finally:
            self._peers = None
            peers.close()

    def _agree_on_trial(self, peers: Peers, worker: Run) -> bool:
        """Whether all nodes are at this trial. If not, they move to one trial and meet again."""
        trials = peers.gather("trial", self._run.id)
        if set(trials.values()) == {self._run.id}:
            return True
        peers.gather("heard", None)
        agreed = trials.get(0, self._run.id)
        # A new pod may have lost files of a trial that the others ended.
        if not self._platform.shares_bucket():
            agreed = min(trials.values(), key=worker.trials.index)
        if agreed != self._run.id:
            raise Elsewhere(agreed)
        return False

    def _close_abandoned(self, attempt: int) -> None:
        """An attempt with no result lost its node 0."""
        if attempt < self._run.submission.first_attempt or self._history.result(attempt):
            return
        statuses = self._history.statuses(attempt)
        reported = (
            status.cause
            for status in statuses
            if status.cause and status.cause.kind is FailureKind.INTERRUPTION
        )
        cause = next(reported, Cause(FailureKind.INTERRUPTION, "Node 0 was lost.", node=0))
        _log_result(
            self._write(judge_attempt(self._run, attempt, cause, statuses[0].metrics if statuses else {}))
        )
        self._leave_if_ended()

    def _write(self, result: AttemptResult) -> AttemptResult:
        result = decide_restart(self._storage, self._run, result)
        self._storage.write_bytes(self._run.paths.result(result.attempt), records.dump(result))
        announce(self._run, result)
        return result

    def _leave_if_ended(self) -> None:
        """A platform may start the boot file again after any failure, also a final one."""
        result = self._history.final_result() if self._trusts_results else None
        if result:
            raise _Leave(agent_exit_code(result))
        if self._history.cancel_requested():
            raise _Leave(CANCELLED_EXIT_CODE)

    def _poll_for_end(self) -> None:
        """All nodes may wait long for a late one, so all but node 0 look less and less often."""
        waited = self._polled_at - self._joining_since if self._node else 0
        pause = min(max(waited, _END_POLL_SECONDS), _SLOWEST_END_POLL_SECONDS)
        if time.monotonic() - self._polled_at > pause:
            self._leave_if_ended()
            self._polled_at = time.monotonic()

    def _on_signal(self, number: int, _frame: object) -> None:
        self._terminated = True
        if self._peers is None:
            raise _Leave(RESTART_EXIT_CODE)
        cause = Cause(
            FailureKind.INTERRUPTION, f"Node {self._node} received {signal.Signals(number).name}.", self._node
        )
        self._peers.stop_soon(cause)


def _log_result(result: AttemptResult) -> None:
    outcome = result.state if result.final else "ended, and another follows"
    reasons = [result.cause.message] if result.cause else []
    log.info("attempt %d %s. %s", result.attempt, outcome, " ".join([*reasons, *result.flush_problems]))
