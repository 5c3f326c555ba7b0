"""Runs a node's part in saving: one thread puts file events, log lines and commits in order, and acts on them."""

from __future__ import annotations

import dataclasses
import os
import queue
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable

from jobkit.agent.context import AttemptContext, log
from jobkit.agent.file_events import Change, FileEvents
from jobkit.agent.output_tree import OutputTree, storable
from jobkit.agent.peers.hub import Message
from jobkit.agent.saves import formats
from jobkit.agent.saves.collector import Collector
from jobkit.agent.saves.describing import common_entry
from jobkit.agent.saves.event_scores import EventScores
from jobkit.agent.saves.lanes import Lanes
from jobkit.agent.saves.layouts import is_pointer
from jobkit.agent.saves.parts import Commit, Content, Form, Member, Orders, Part, Report
from jobkit.agent.saves.progress import Line, LineQueue, Steps, merge_lines
from jobkit.agent.saves.publisher import Publisher
from jobkit.agent.saves.restore import Restored
from jobkit.agent.saves.unchanged import Sender
from jobkit.agent.saves.uploads import HeldFile, HeldFiles
from jobkit.agent.shipping.log_formats import Point
from jobkit.agent.shipping.metric_tables import MetricTables
from jobkit.agent.shipping.outputs import Outputs
from jobkit.model import records
from jobkit.model.manifest import Role, checkpoint_id
from jobkit.model.run import Cause
from jobkit.model.states import FailureKind
from jobkit.staging.names import is_within
from jobkit.storage.disk import remove_tree

_ROUND_SECONDS = 0.04
_IDLE_ROUND_SECONDS = 0.25  # a file event or a line of output ends the wait at once
_BUSY_SECONDS = 5.0  # after the last sign of a save, longer than any wait for its evidence


class Watcher:
    """Tells node 0 what this node's ranks have saved, and passes every other file on to the plain outputs."""

    def __init__(
        self,
        context: AttemptContext,
        tree: OutputTree,
        restored: Restored,
        outputs: Outputs,
        on_work: Callable[[], None],
        on_row: Callable[[Point], None],
    ) -> None:
        """`on_work` is called when there is something new to upload or to publish, `on_row` with metrics."""
        job, devices = context.run.job, context.run.job.resources.devices
        self.events = FileEvents(tree)
        self.held = HeldFiles(context, tree, Sender(context, context.background_storage, restored.placed))
        self.publisher = Publisher(context, restored) if context.node == 0 else None
        self.last_change = time.monotonic()
        self.last_written = ""
        self.problem = ""
        self._talked_at = self.last_change
        self._context = context
        self._tree = tree
        self._outputs = outputs
        self._on_work = on_work
        self._tables = MetricTables(tree, self.events.files, context.masked, on_row)
        self._first_rank = context.node * devices
        self._steps = Steps()
        lanes = Lanes(
            range(context.node * devices, (context.node + 1) * devices),
            job.resources.nodes * devices,
            self._steps,
        )
        self._event_scores: EventScores = EventScores(
            context,
            tree,
            self.events,
            lambda name: self._collector.scores.knows(name),
            lambda part: self._collector.changed.update({part.id: part}),
        )
        self._collector: Collector = Collector(
            lanes,
            self._steps,
            job.checkpoints.patterns,
            self.held,
            self._new_part,
            outputs.note_changed,
            self._event_scores.saved,
        )
        self._collector.continue_from(restored.placed, context.node)
        # A script that commits knows best, in this attempt as in the last.
        self._collector.watching = job.checkpoints.watch and not (restored.chosen and restored.chosen.exact)
        self._restored_in = {
            file.path: save.id
            for save in reversed(restored.placed)
            for file in save.objects
            if file.role is not Role.EXTRA and not is_pointer(file.path)
        }
        self._streams: dict[str, tuple[LineQueue, Callable[[], None]]] = {}
        self._drained: dict[str, list[Line | None]] = {}
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._ranks_live: Callable[[float], bool] = lambda since: False
        self._began, self._last_id = time.monotonic(), 0
        self._look = self._answered = 0
        self._told_read: set[str] = set()
        self._commits: Counter[tuple[int, str]] = Counter()
        self._committed: dict[str, tuple[int, int]] = {}  # the size and time of each committed file
        self._commit_folders: dict[str, tuple[Path, bool]] = {}
        restored_states = ((path, self.events.files.get(path)) for path in self._collector.claimed)
        self._committed.update(
            (path, (state.size, state.mtime_ns)) for path, state in restored_states if state
        )
        for path in self._restored_in:
            self.events.watch_reads(path)
        outputs.begin_with(self.events.files, self._collector.claimed)
        for kind in ("report", "orders"):
            context.peers.listen(kind, self._inbox.put)

    def follow(self, name: str, place: str, lines: LineQueue, drain: Callable[[], None]) -> None:
        """Put the lines of a pipe or file in order with the file events. `drain` reads what is waiting."""
        with self._lock:
            self._streams[name] = lines, drain
            self.events.watch_stream(name, place)

    def start(self, ranks_live: Callable[[float], bool]) -> None:
        """Watch in the background. `ranks_live` says whether the writers of a given time lived on."""
        self._ranks_live = ranks_live
        threading.Thread(target=self._watch, daemon=True).start()

    def note_stop(self) -> None:
        """Call this just before the ranks are told to stop, since no signal can cut a later save short."""
        self._guarded(self._round)
        self._collector.stopping = True

    def finish(self, well: bool, in_order: bool) -> None:
        """Take what the ranks left. They ended `well` by themselves, or `in_order` after a stop, or neither."""

        def finish() -> None:
            self._round(scan=True)
            self._round()
            self._collector.end(well, in_order)
            self._round(at_end=True)

        self._guarded(finish)

    def finish_outputs(self, is_doubtful: Callable[[str], bool]) -> list[str]:
        """Make every plain output due, and return those that are stored as unconfirmed."""
        with self._lock:
            return self._outputs.finish(self.owns, is_doubtful)

    def catch_up(self) -> None:
        """Send this node's news and obey node 0's, without waiting for the thread."""
        self._guarded(self._round)

    def conclude(self, completed: bool) -> list[str]:
        """On node 0, once every node has reported: judge for the last time, and return what is wrong."""
        problems = []

        def conclude() -> None:
            assert self.publisher
            self._round()
            self._send(self.publisher.plan(time.monotonic(), ended=True, completed=completed))
            problems.extend(self.publisher.conclude(completed))

        self._guarded(conclude)
        return problems

    def owns(self, path: str) -> bool:
        """Whether a save holds this file as it is now, so that it is no plain output."""
        state = self.events.files.get(path)
        if (
            state
            and path in self._collector.claimed
            and self._committed.get(path) == (state.size, state.mtime_ns)
        ):
            return True
        return self._collector.owns(path)

    def withholds(self, path: str) -> bool:
        """Whether a file may be the beginning of a save that is still under way."""
        return self._collector.withholds(path)

    def close(self) -> None:
        """Stop watching."""
        with self._lock:
            self._closed = True
            self.events.close()

    def _watch(self) -> None:
        while not self._closed and not self.problem:
            with suppress(OSError, ValueError):  # the queue was closed meanwhile
                is_idle = time.monotonic() - max(self.last_change, self._talked_at) > _BUSY_SECONDS
                self.events.wait(_IDLE_ROUND_SECONDS if is_idle and self.events.are_heard else _ROUND_SECONDS)
            self._guarded(self._round)
            time.sleep(0.001)  # lets another thread have the lock

    def _guarded(self, work: Callable[[], None]) -> None:
        """If watching fails, saves would go missing without a word, so the attempt fails with it."""
        with self._lock:
            if self._closed or self.problem:
                return
            try:
                work()
            except Exception as error:
                log.exception("watching the output folder failed")
                self.problem = f"Node {self._context.node} could not watch its output folder: {error!r}."
                self._context.peers.stop(Cause(FailureKind.FLUSH, self.problem, self._context.node))

    def _round(self, scan: bool = False, at_end: bool = False) -> None:
        self._read_inbox()
        self._event_scores.read()
        changes = self.events.take(self._drain, scan)
        now = time.monotonic()
        self._tables.read(changes)
        drained, self._drained = self._drained, {}
        for item in merge_lines(changes, drained):
            if isinstance(item, Change):
                self.last_change, self.last_written = now, item.path
                self._collector.note(item, now)
                self._outputs.note(item)
                self._event_scores.note(item)
                for values, step in self._tables.rows_at(item):
                    self._collector.read(Line(self._first_rank, {"row": step}, values), now)
            elif item.commit:
                self._take_commit(item.rank, item.commit, now)
            else:
                self._collector.read(item, now)
        self._event_scores.update(at_end)
        self._collector.weigh(now, self._ranks_live)
        self._outputs.choose_due(self.owns, self.withholds)
        self._report(at_end)
        if self.publisher:
            self._send(self.publisher.plan(now))
        if self.held.waiting or (self.publisher and self.publisher.is_behind):
            self._on_work()

    def _drain(self) -> None:
        for name, (lines, drain) in self._streams.items():
            drain()
            self._drained.setdefault(name, []).extend(lines.take())

    def _take_commit(self, rank: int, event: dict[str, Any], now: float) -> None:
        roots = {root: self._tree.relative(root) or os.path.basename(root) for root in event["roots"]}
        part = self._new_part(rank)
        entry = common_entry(roots.values())
        part.commit = Commit(event["name"], entry, event["shards"], event["step"], bool(event["metrics"]))
        if event["shards"] > 1:
            self._commits[rank, event["name"]] += 1  # a name may be used again, as "last" is
            part.tags = [f"commit {event['name']} {self._commits[rank, event['name']]}"]
        files = {}
        for file in event["files"]:
            root = next(root for root in roots if is_within(file["path"], root))
            files[os.path.normpath(roots[root] + file["path"][len(root) :])] = file
        self._collector.stop_watching(set(files))
        for path, file in files.items():
            key = f"{part.id}/{storable(path)}"
            part.members.append(Member(path, key, Role.WEIGHTS, _look_into(file)))
            self.held.add(key, HeldFile(file["link"], file["size"], file["mtime_ns"]))
            self._collector.claimed[path] = key
            self._committed[path] = file["size"], file["mtime_ns"]
            self._outputs.note_changed(path)
        if event["metrics"]:
            part.metrics = event["metrics"]
        else:
            self._collector.scores.saved(("commit", rank), part, now)
            self._event_scores.saved(("commit", rank), part, next(iter(files), entry))
        self._collector.changed[part.id] = part
        self._commit_folders[part.id] = Path(event["folder"]), event["wait"]

    def _new_part(self, rank: int) -> Part:
        self._last_id = max(self._last_id + 1, int((time.monotonic() - self._began) * 1000))
        node = self._context.node
        return Part(checkpoint_id(self._context.attempt, self._last_id, node), node, rank, time.time())

    def _report(self, at_end: bool) -> None:
        collector = self._collector
        stored, lost = self.held.take_news()
        parts = list(collector.changed.values())
        collector.release(
            lost + [m.key for part in parts for m in part.members if m.content.form is Form.LOST]
        )
        read = {self._restored_in[path] for path in self.events.files_read(at_end)} - self._told_read
        if parts or stored or lost or read or collector.deleted or self._look > self._answered:
            steps = min(self._steps.counts.values(), default=None)
            report = Report(self._look, steps, parts, stored, lost, collector.deleted, sorted(read))
            self._context.peers.broadcast("report", to=0, report=dataclasses.asdict(report))
            collector.changed, collector.deleted, self._answered = {}, [], self._look
            self._told_read |= read
            self._talked_at = time.monotonic()

    def _send(self, orders: Orders) -> None:
        if orders != Orders():
            self._context.peers.broadcast("orders", orders=dataclasses.asdict(orders))

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            message, self._talked_at = self._inbox.get(), time.monotonic()
            if message["kind"] == "orders":
                self._obey(records.from_dict(Orders, message["orders"]))
            elif self.publisher:
                self.publisher.hear(
                    message["node"], records.from_dict(Report, message["report"]), time.monotonic()
                )

    def _obey(self, orders: Orders) -> None:
        self._look = max(self._look, orders.look)
        self.held.first = set(orders.first) or self.held.first
        self.held.drop(orders.drop)
        self._collector.release(orders.keep_as_outputs)
        for part in orders.receipts.keys() & self._commit_folders.keys():
            folder, is_awaited = self._commit_folders.pop(part)
            with suppress(OSError):
                remove_tree(folder)
                if is_awaited:
                    folder.with_suffix(".draft").write_text(orders.receipts[part], "utf-8", "replace")
                    folder.with_suffix(".draft").rename(folder.with_suffix(".receipt"))


def _look_into(file: dict[str, Any]) -> Content:
    """The script vouches for a committed file, so only what it holds is of interest."""
    with suppress(OSError), open(file["link"], "rb") as stream:
        return dataclasses.replace(formats.examine(stream.fileno()), form=Form.WHOLE, size=file["size"])
    return Content(Form.WHOLE, file["size"])
