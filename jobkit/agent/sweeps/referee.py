"""Stops a sweep's trial that is behind the others, by the rule in `model.rungs`.

Each worker keeps its trials' scores in one object, which only its node 0 writes.
"""

from __future__ import annotations

import copy
import json
import posixpath
import re
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from jobkit.agent.context import AttemptContext
from jobkit.agent.uploader import Uploader
from jobkit.errors import CorruptError, JobkitError
from jobkit.model import records
from jobkit.model.ranking import is_judged
from jobkit.model.run import AttemptResult, Cause, Run, RunPaths, StopEarly
from jobkit.model.rungs import Scoreboard, Scores, why_stop
from jobkit.model.states import FailureKind
from jobkit.model.sweep import worker_ids
from jobkit.runstore.event_records import Scalar, is_named
from jobkit.runstore.history import read_record
from jobkit.storage.pool import map_in_threads

_TICK_SECONDS = 0.05
# These bound the reads at a rung. A sample of this size places a trial well enough.
_MOST_WORKERS = 64
_MOST_TRIALS = 200
_PARALLEL_READS = 8
_SPLIT = re.compile(r"(train|e?val|test)[a-z]*")


class Referee:
    """Watches one attempt of a trial. Every node passes its metrics to node 0, which judges them."""

    def __init__(self, context: AttemptContext, worker: Run, rule: StopEarly) -> None:
        self._context, self._worker, self._rule = context, worker, rule
        self._by = rule.by or context.run.job.checkpoints.best
        policy = context.run.job.checkpoints
        self._goal = rule.goal or (policy.goal if self._by == policy.best else None)
        self._points: deque[dict[str, Any]] = deque()
        self._lock = threading.Lock()
        self._board: Scoreboard | None = None
        self._earlier = Scores()  # what earlier attempts have counted
        self._speakers: dict[str, object] = {}
        self._arrived: list[str] = []
        context.on_point = lambda line: context.peers.tell_node_0("point", point=json.loads(line))
        context.on_scalars = self._pass_on
        context.peers.listen("point", lambda message: self._points.append(message["point"]))
        self._thread = None if context.node else Uploader(self._judge, _TICK_SECONDS, lambda problem: None)

    def close(self, result: AttemptResult) -> None:
        """Store how far the trial got. Without that the others are only stopped later, so a failure is passed over."""
        if self._thread is None:
            return
        self._thread.close()
        with self._lock, suppress(JobkitError):
            board, own = self._count()
            own.finished = result.cause is None
            if not self._context.superseded:
                self._store(board)

    def _pass_on(self, folder: str, scalars: list[Scalar]) -> None:
        """Send an event file's scores to node 0. Keras tells training from validation only by the folder."""
        split, speaker = posixpath.basename(folder), f"{self._context.node} {folder}"
        for _, step, tag, value in scalars:
            if is_named(self._by, folder, tag) if self._by else is_judged(tag):
                name = self._by or self._context.masked(f"{split}/{tag}" if _SPLIT.fullmatch(split) else tag)
                point = {"rank": speaker, "step": step, "values": {name: value}}
                self._context.peers.tell_node_0("point", point=point)

    def _judge(self) -> None:
        with self._lock:
            board, own = self._count()
            if not self._arrived:
                return
            self._store(board)
            others = [scores for one in (board, *self._other_boards()) for scores in one.trials.values()]
            others = [scores for scores in others if scores is not own]
            reason = why_stop(own, self._arrived, others, self._by, self._goal)
            self._arrived = []
            if reason:
                self._context.peers.stop(Cause(FailureKind.BEHIND, reason))

    def _count(self) -> tuple[Scoreboard, Scores]:
        """Take in the new points. Return this worker's scores, and among them this trial's."""
        trial = self._context.run.id
        if self._board is None:
            self._board = self._read(self._worker.id)
            self._earlier = copy.deepcopy(self._board.trials.setdefault(trial, Scores()))
        own = self._board.trials[trial]
        while self._points:
            point = self._points.popleft()
            values = {name: value for name, value in point["values"].items() if self._counts(name, point)}
            self._arrived += own.add(values, point["step"], self._by)
        return self._board, own

    def _counts(self, name: str, point: dict[str, Any]) -> bool:
        """A metric is heard from the first rank or folder that logs it, and not again for steps that may be redone."""
        earlier, step = self._earlier.metrics.get(name), point["step"]
        is_redone = earlier and (earlier.step is None or step is None or step <= earlier.step)
        return bool(self._speakers.setdefault(name, point["rank"]) == point["rank"] and not is_redone)

    def _store(self, board: Scoreboard) -> None:
        # The first trials stay, since they are the likeliest to have finished.
        for run_id in list(board.trials)[_MOST_TRIALS:-1]:
            if run_id != self._context.run.id:
                del board.trials[run_id]
        self._context.background_storage.write_bytes(self._worker.paths.scoreboard, records.dump(board))

    def _other_boards(self) -> list[Scoreboard]:
        names = worker_ids(self._worker.labels["sweep"], min(self._rule.workers, _MOST_WORKERS))
        return map_in_threads(
            self._read, [name for name in names if name != self._worker.id], _PARALLEL_READS
        )

    def _read(self, worker_id: str) -> Scoreboard:
        url = RunPaths.in_bucket(self._worker.paths.bucket, worker_id).scoreboard
        with suppress(CorruptError):
            return read_record(self._context.background_storage, Scoreboard, url) or Scoreboard()
        return Scoreboard()
