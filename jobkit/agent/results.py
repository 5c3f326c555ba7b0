"""Everything that goes from a node to the bucket while its ranks run, and the flush after them."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from contextlib import suppress
from typing import Any, Callable

from jobkit.agent.context import AttemptContext
from jobkit.agent.masking import Masker
from jobkit.agent.output_tree import OutputTree
from jobkit.agent.saves import formats
from jobkit.agent.saves.parts import Form
from jobkit.agent.saves.progress import Line, LineQueue, LogReader
from jobkit.agent.saves.restore import Restored
from jobkit.agent.saves.unsent import Unsent
from jobkit.agent.saves.uploads import HeldFile
from jobkit.agent.saves.watcher import Watcher
from jobkit.agent.shipping.courier import ROUND_SECONDS, Courier
from jobkit.agent.shipping.log_formats import Point, TrainerLog
from jobkit.agent.shipping.metrics import Metrics
from jobkit.agent.shipping.outputs import Outputs
from jobkit.agent.shipping.rank_output import RankOutput
from jobkit.agent.shipping.script_events import ScriptEvents
from jobkit.agent.uploader import Uploader
from jobkit.agent.usage import UsageSampler
from jobkit.model.file_names import UNCONFIRMED_SUFFIX, holds_weights, shown
from jobkit.model.run import log_stream, metric_stream
from jobkit.storage.progress import Progress

_SAVE_SECONDS = 1.0
_OUTPUT_SECONDS = 0.25
_SECOND_FLUSH_SECONDS = 5.0  # for a bucket that has already used up the job's patience


class Shipping:
    """Owns the node's logs, metrics, saves and plain outputs, and one uploading thread for each kind."""

    def __init__(self, context: AttemptContext, tree: OutputTree, restored: Restored) -> None:
        self._context = context
        self._tree = tree
        self._moved_bytes = 0
        self._gave_up = False
        self._courier = Courier(context, self._count)
        self._calls = LineQueue()
        points = self._courier.open(metric_stream(context.node), "metrics.jsonl")

        def write_point(line: bytes) -> None:
            points.write(line)
            context.on_point(line)

        self.metrics = Metrics(context.run.job.metric_patterns, write_point, context.status.metrics)
        self.events = ScriptEvents(context.workspace.control, self.metrics, self._note_call, context.masked)
        self._outputs = Outputs(context, tree, restored.outputs, restored.links, self._count)
        self._watcher = Watcher(context, tree, restored, self._outputs, self._wake, self._note_row)
        self._trainer_logs: list[TrainerLog] = []
        self._usage = UsageSampler(context)
        self._watcher.follow("calls", str(self.events.path), self._calls, self.events.read)
        self._uploaders = {
            "checkpoints": Uploader(self._upload_saves, _SAVE_SECONDS, self._delayed),
            "logs": Uploader(self._courier.send, ROUND_SECONDS, self._delayed),
            "outputs": Uploader(self._outputs.upload, _OUTPUT_SECONDS, self._delayed),
        }
        if self._watcher.publisher:
            self._uploaders["manifests"] = Uploader(
                self._watcher.publisher.publish, _SAVE_SECONDS, self._delayed
            )

    @property
    def last_change(self) -> float:
        """When a file in the output tree last changed."""
        return self._watcher.last_change

    def capture(self, name: str, rank: int | None) -> RankOutput:
        """A pipe for one process, whose lines go to the log `name` and, for a rank, to the metrics."""
        context = self._context
        stream = self._courier.open(log_stream(name), f"{name}.log")
        echo = context.platform.echoes_logs()

        def on_lines(lines: bytes) -> None:
            if rank is not None:
                self.metrics.read_lines(rank, lines)
            if echo:
                _echo(name, lines)

        if rank is None:
            return RankOutput(Masker(context.secrets), stream.write, on_lines)
        # A launcher's one log speaks for the node's first device.
        speaker = context.node * context.run.job.resources.devices + rank % context.run.job.ranks_per_node
        reader = LogReader(speaker, self.metrics.values_in)
        trainer_log = self.metrics.trainer_log(rank)
        self._trainer_logs.append(trainer_log)

        def on_text(text: bytes) -> None:
            reader.feed(text)
            trainer_log.feed(text)

        output = RankOutput(Masker(context.secrets), stream.write, on_lines, on_text)
        self._watcher.follow(name, output.place, reader.queue, output.drain)
        return output

    def watch(self, ranks_live: Callable[[float], bool]) -> None:
        """Begin to watch the output tree. `ranks_live` says whether the writers of a given time lived on."""
        self._watcher.start(ranks_live)

    def note_stop(self) -> None:
        """Call this just before the ranks are told to stop."""
        self._watcher.note_stop()

    def flush(self, well: bool, in_order: bool) -> list[str]:
        """Upload all that the ranks left, checkpoints first, and return what could not be."""
        context, watcher = self._context, self._watcher
        self._usage.close()
        for trainer_log in self._trainer_logs:
            trainer_log.finish()
        self._courier.ending = True
        watcher.finish(well, in_order)
        for path in watcher.finish_outputs(lambda path: not well and self._may_be_cut_short(path)):
            context.notify(
                f"{shown(path)} may be cut short, so it is kept as {shown(path)}{UNCONFIRMED_SUFFIX}."
            )
        left_out = sorted(shown(path) for path in watcher.events.left_out if not path.endswith("__pycache__"))
        if left_out:
            more = f" and {len(left_out) - 5:,} more" if left_out[5:] else ""
            context.notify(
                f"These files were not shipped, because they are caches or match 'ignore_outputs': "
                f"{', '.join(left_out[:5])}{more}."
            )
        problems = self._drain("checkpoints", "logs")
        watcher.catch_up()
        problems += self._drain("outputs")
        return problems + [
            f"The folder {shown(path)} cannot be read. Let the script make it readable to its own user."
            for path in watcher.events.unreadable
        ]

    def conclude(self, completed: bool) -> list[str]:
        """On node 0, once every node has flushed: return what is wrong with the script's own commits."""
        return self._watcher.conclude(completed)

    def flush_rest(self) -> list[str]:
        """Publish the last manifests, and upload what node 0's conclusion has made a plain output."""
        self._watcher.catch_up()
        late = ["manifests"] * ("manifests" in self._uploaders) + ["outputs"] * (not self._gave_up)
        return self._drain(*late) + [self._watcher.problem] * bool(self._watcher.problem)

    def unsent(self, completed: bool) -> Unsent:
        """All that has not reached the bucket, for the next attempt to send."""
        context, watcher = self._context, self._watcher
        files = {
            f"{context.run.paths.checkpoints}/{key}": held for key, held in dict(watcher.held.waiting).items()
        }
        for url, place in self._outputs.unsent().items():
            status = os.stat(place)
            private = self._tree.is_private(self._tree.relative(place) or "")
            files[url] = HeldFile(place, status.st_size, status.st_mtime_ns, private=private)
        streams = [stream.unsent() for stream in self._courier.writers]
        manifests = watcher.publisher.unpublished() if watcher.publisher else []
        is_all = not watcher.problem and not watcher.events.unreadable
        return Unsent(context.attempt, completed and is_all, files, streams, manifests)

    def close(self) -> None:
        """End the threads."""
        self._usage.close()
        self._watcher.close()
        for uploader in self._uploaders.values():
            uploader.close()
        if sum(stream.close() for stream in self._courier.writers):
            self._context.notify("Part of the log was lost, because the disk was full.")

    def _upload_saves(self) -> None:
        self._watcher.held.upload(self._count)

    def _wake(self) -> None:
        for name in self._uploaders.keys() & {"checkpoints", "manifests"}:
            self._uploaders[name].wake()

    def _note_row(self, point: Point) -> None:
        rank = self._context.node * self._context.run.job.ranks_per_node
        self.metrics.record(rank, point.values, point.step, source="table")

    def _note_call(self, event: dict[str, Any]) -> None:
        if event["kind"] == "metrics":
            position: dict[str, object] = {} if event["step"] is None else {"call": event["step"]}
            self._calls.put([Line(event["rank"], position, event["values"])])
        else:
            self._calls.put([Line(event["rank"], {}, {}, event) if event["kind"] == "commit" else None])

    def _may_be_cut_short(self, path: str) -> bool:
        """Whether the ranks' death may have hit a plain output that a script could read back."""
        if self._watcher.withholds(path) or self._outputs.is_unfinished(path):
            return True
        try:
            with self._tree.locate(path).open("rb") as file:
                form = formats.examine(file.fileno()).form
        except OSError:
            return False
        is_weights = holds_weights(path, self._context.run.job.checkpoints.patterns)
        return form is Form.TORN or (
            form is Form.UNKNOWN and is_weights and path == self._watcher.last_written
        )

    def _drain(self, *names: str) -> list[str]:
        """Wait for these uploaders, for as long as they make progress."""
        uploaders = [self._uploaders[name] for name in names]
        for uploader in uploaders:
            uploader.begin_flush()
        first = most = self._moved_bytes
        total = self._outputs.bytes_due() if "outputs" in names else self._watcher.held.bytes_due()
        patience = self._context.run.job.timeouts.flush
        deadline = time.monotonic() + (min(patience, _SECOND_FLUSH_SECONDS) if self._gave_up else patience)
        while any(uploader.busy for uploader in uploaders) and time.monotonic() < deadline:
            time.sleep(0.005)
            busy = [uploader for uploader in uploaders if uploader.busy]
            if self._context.peers.was_signalled and all(u.is_refused and u.failures > 2 for u in busy):
                break  # a cancel must not wait for the bucket to change its mind
            # Bytes of an upload that keeps failing and starting over are no progress.
            if self._moved_bytes > most and not any(uploader.failures > 2 for uploader in uploaders):
                most, deadline = self._moved_bytes, time.monotonic() + patience
                progress = Progress(names[0], "uploading", min(most - first, total), total)
                self._context.status.progress = dataclasses.asdict(progress) if total else None
        problems = [
            f"The {name} could not be uploaded: {uploader.problem or 'the bucket did not answer.'}"
            for name, uploader in zip(names, uploaders)
            if not uploader.flushed
        ]
        self._gave_up |= bool(problems)
        return problems

    def _count(self, size: int) -> None:
        self._moved_bytes += size

    def _delayed(self, problem: str) -> None:
        self._context.notify(f"An upload failed and will be tried again: {problem}")


def _echo(name: str, lines: bytes) -> None:
    prefix = f"[{name}] ".encode()
    with suppress(OSError):
        os.write(sys.stdout.fileno(), prefix + lines[:-1].replace(b"\n", b"\n" + prefix) + b"\n")
