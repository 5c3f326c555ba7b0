"""Ends an attempt that has run too long or in which nothing moves, and shows the stacks on request."""

from __future__ import annotations

import os
import random
import time

from jobkit.agent.context import AttemptContext
from jobkit.agent.peers.hub import Message
from jobkit.agent.ranks.motion import Motion
from jobkit.agent.ranks.supervisor import Ranks
from jobkit.agent.uploader import Uploader
from jobkit.model import records
from jobkit.model.run import Cause
from jobkit.model.stacks import StackReport, group_stacks, odd_one_out, summarize
from jobkit.model.states import FailureKind
from jobkit.runstore.history import read_record
from jobkit.units import format_duration

_SHORTEST_LIMIT = 30 * 60.0
_SHORTEST_LIMIT_AT_START = 60 * 60.0
_LONGEST_PAUSE_FACTOR = 5
_COMPUTING_FACTOR = 4  # a compiler may use the CPU and move nothing else, but so does a rank that spins
_LOOKS_TO_START = 30  # a job that logs no metric is past its start after progress at so many looks
_LOOKS_TO_SETTLE = 30
_LOOK_SECONDS = 10.0
_LOOKS_IN_A_LIMIT = 20
_STACKS_AFTER_SECONDS = 300.0
_UNASKED_STACKS_SECONDS = 30.0
_REQUEST_POLL_SECONDS = 4.0


class Rhythm:
    """Learns from the pauses in a run's progress how long a pause may last."""

    def __init__(self, fixed: float | None, now: float) -> None:
        self.progress_at = now
        self._fixed = fixed
        self._scale = float(os.environ.get("JOBKIT_HANG_SCALE", 1))  # for tests and benchmarks
        self._start_pauses: list[float] = [0.0]
        self._longest_step = 0.0
        self._step_looks = 0

    @property
    def limit(self) -> float:
        """How long nothing may move before it is a hang."""
        # A step or two show no rhythm yet, so until then the pauses of the start count too.
        settled = self._step_looks >= _LOOKS_TO_SETTLE
        shortest = (_SHORTEST_LIMIT if self._step_looks > 1 else _SHORTEST_LIMIT_AT_START) * self._scale
        longest_pause = max([self._longest_step, *([] if settled else self._start_pauses)])
        return self._fixed or max(shortest, _LONGEST_PAUSE_FACTOR * longest_pause)

    @property
    def look_seconds(self) -> float:
        """How often to look at the processes."""
        return min(_LOOK_SECONDS, (self._fixed or _SHORTEST_LIMIT * self._scale) / _LOOKS_IN_A_LIMIT)

    def note_progress(self, now: float, stepping: bool) -> None:
        """Take in a sign of progress. `stepping` says that the script has logged a metric."""
        pause, self.progress_at = now - self.progress_at, now
        if self._step_looks:
            self._longest_step = max(self._longest_step, pause)
        else:
            self._start_pauses.append(pause)
        if self._step_looks or stepping or len(self._start_pauses) > _LOOKS_TO_START:
            self._step_looks += 1


class Watchdog:
    """Applies the time limit and the hang limit. Life on any node counts, since often only rank 0 prints."""

    def __init__(self, context: AttemptContext, ranks: Ranks) -> None:
        self._context = context
        self._ranks = ranks
        self._motion = Motion(ranks)
        self._began = self._next_look = self._own_progress_at = self._moved_at = time.monotonic()
        self._rhythm = Rhythm(context.run.job.timeouts.hang, self._began)
        self._first_metrics = self._last_metrics = dict(context.status.metrics)
        self._computed_at = float("-inf")
        self._sign: object = None
        self._heard: list[Message] = []
        self._answered: str | None = None
        context.peers.listen("alive", self._heard.append)
        context.peers.listen("computing", self._hear_computing)
        answers = context.node == 0
        self._requests = (
            Uploader(self._show_stacks, _REQUEST_POLL_SECONDS, lambda _: None) if answers else None
        )

    def check(self, sign_of_life: object) -> None:
        """Stop the attempt if a limit is past. `sign_of_life` changes with each line, metric or output."""
        context, now = self._context, time.monotonic()
        max_time = context.run.job.resources.max_time
        if max_time and now - self._began > max_time:
            message = f"It ran for {format_duration(max_time)} (resources.max_time)."
            context.peers.stop(Cause(FailureKind.TIMEOUT, message))
        elif now > self._next_look:
            self._look(sign_of_life, now)
            context.status.quiet_for = round(now - self._own_progress_at, 1)
            if context.node == 0 and now - self._moved_at > self._limit(now) and not context.peers.cause:
                self._end_as_hung()
            # At a fixed pace, every look could find a loop at the same line.
            self._next_look = time.monotonic() + self._rhythm.look_seconds * random.uniform(0.5, 1.5)

    def close(self) -> None:
        """Stop answering requests for stacks."""
        if self._requests:
            self._requests.close()

    def _limit(self, now: float) -> float:
        limit = self._rhythm.limit
        computing = now - self._computed_at < limit / 2 and not self._context.run.job.timeouts.hang
        return limit * _COMPUTING_FACTOR if computing else limit

    def _hear_computing(self, _: Message) -> None:
        self._computed_at = time.monotonic()

    def _look(self, sign_of_life: object, now: float) -> None:
        context, motion, rhythm = self._context, self._motion, self._rhythm
        metrics = dict(context.status.metrics)
        motion.look(new_metrics=metrics != self._last_metrics)
        self._last_metrics = metrics
        progress, self._sign = sign_of_life != self._sign and motion.workers_wrote, sign_of_life
        worried = now - rhythm.progress_at > min(_STACKS_AFTER_SECONDS, rhythm.limit / 5)
        news = [self._heard.pop() for _ in range(len(self._heard))]
        news = [message for message in news if message["node"] != context.node]
        if progress or motion.counters_moved or (worried and motion.stacks_moved()):
            own = {"progress": progress, "stepping": metrics != self._first_metrics}
            context.peers.broadcast("alive", can_wait=True, **own)
            news.append(own)
        elif motion.computes:
            context.peers.tell_node_0("computing")
        if progress:
            self._own_progress_at = now
        if news:
            self._moved_at = now
        if any(message["progress"] for message in news):
            rhythm.note_progress(now, any(message["stepping"] for message in news))

    def _end_as_hung(self) -> None:
        if self._ranks.blame.conclude():  # the others wait for a rank that has failed
            return
        survey = self._ranks.stacks.survey()
        stacks, odd = survey.stacks, odd_one_out(survey.stacks)
        limit = f"Nothing moved for {format_duration(self._limit(time.monotonic()))} (timeouts.hang)."
        if survey.leftovers and not survey.ranks_run and not any(g.collective for g in group_stacks(stacks)):
            message = (
                f"The ranks exited, but left `{survey.leftovers[0]}` running. {limit} "
                "If it is a monitor or a server, name it in 'processes.helpers'."
            )
            cause = Cause(FailureKind.LEFTOVER, self._context.masked(message), stacks=stacks)
        else:
            node, rank = (odd.node, odd.rank) if odd else (None, None)
            cause = Cause(FailureKind.HANG, f"{summarize(stacks)} {limit}", node, rank, stacks=stacks)
        self._context.peers.stop(cause)

    def _show_stacks(self) -> None:
        storage, paths = self._context.background_storage, self._context.run.paths
        if self._context.platform.shares_bucket():
            request = read_record(storage, StackReport, paths.stacks_request)
            token = request.token if request else self._answered
        else:  # nobody can ask, so send them once a minute during a silence
            silence = time.monotonic() - self._rhythm.progress_at
            is_due = silence > min(_UNASKED_STACKS_SECONDS, self._rhythm.limit / 5)
            token = f"{time.time() // 60}" if is_due else self._answered
        if token != self._answered and self._answered is None:  # an earlier attempt may have answered it
            earlier = read_record(storage, StackReport, paths.stacks)
            self._answered = earlier.token if earlier else ""
        if token and token != self._answered:
            survey = self._ranks.stacks.survey()
            report = StackReport(token, survey.stacks, survey.silent_nodes, time.time())
            storage.write_bytes(paths.stacks, records.dump(report))
            self._answered = token
