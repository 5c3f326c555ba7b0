"""Shows runs in the real TensorBoard, from a folder that is kept in step with the bucket."""

from __future__ import annotations

import shutil
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tensorboard import program
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from jobkit.client.runs.curves import Curve
from jobkit.client.runs.event_files import list_event_files
from jobkit.client.runs.reader import PARALLEL_RUNS, RunReader
from jobkit.errors import NotFoundError, StorageError, UsageError
from jobkit.runstore.checkpoints import inside
from jobkit.runstore.event_records import is_tensorboard_file
from jobkit.staging.disk_names import DiskNames
from jobkit.storage.pool import map_in_threads
from jobkit.storage.store import ObjectInfo

_OWN_FILE = "events.out.tfevents.0.jobkit"
_MOST_POINTS_AT_ONCE = 5000  # of one metric; TensorBoard itself keeps 1,000
_REFRESH_SECONDS = 15.0


class Board:
    """A folder with the event files of some runs, each run under its id."""

    def __init__(self, readers: Sequence[RunReader], folder: Path) -> None:
        self._folder = folder
        self._mirrors = [_Mirror(reader, folder / reader.run.id) for reader in readers]

    def refresh(self) -> None:
        """Fetch what is new."""
        map_in_threads(_Mirror.refresh, self._mirrors, PARALLEL_RUNS)

    def serve(self, port: int | None) -> str:
        """Start TensorBoard in a background thread, for this machine alone, and return its address."""
        board = program.TensorBoard()
        # Its faster loader is another process, which would outlive this one if that were killed.
        board.configure(
            logdir=str(self._folder), host="127.0.0.1", port=port, load_fast="false", reload_multifile=True
        )
        try:
            return str(board.launch())
        except program.TensorBoardServerException as error:
            raise UsageError(f"{error.msg}. Choose another with --port.") from error

    def keep_fresh(self) -> None:
        """Refresh until the process is interrupted."""
        while True:
            time.sleep(_REFRESH_SECONDS)
            with suppress(StorageError):  # the storage has told the user, and the next round catches up
                self.refresh()


class _Mirror:
    """One run's folder. Its files only grow, because TensorBoard keeps them open and reads on."""

    def __init__(self, reader: RunReader, folder: Path) -> None:
        self._reader = reader
        self._folder = folder
        self._written: Counter[tuple[str, int]] = Counter()  # samples, by metric and attempt
        self._is_complete = False
        folder.mkdir(parents=True, exist_ok=True)
        self._names = DiskNames.of(str(folder))

    def refresh(self) -> None:
        if self._is_complete:
            return
        reader = self._reader
        had_ended = reader.outline().done
        listed = list_event_files(reader.session.storage, reader.run)
        files = [info for info in listed if is_tensorboard_file(info.key)]
        for info in files:
            with suppress(NotFoundError):  # the script may just have removed it
                self._fetch(info)
        if not files:
            self._write(list(reader.curves().values()))
        self._is_complete = had_ended

    def _fetch(self, info: ObjectInfo) -> None:
        storage, url = self._reader.session.storage, f"{self._reader.run.paths.output}/{info.key}"
        copy = inside(self._folder, self._names.fit(info.key))
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("ab") as file:
            if (size := file.tell()) < info.size:
                with storage.open_range(url, size, info.size - size) as rest:
                    shutil.copyfileobj(rest, file)

    def _write(self, curves: Sequence[Curve]) -> None:
        with (self._folder / _OWN_FILE).open("ab") as file:
            writer = RecordWriter(file)
            for curve in curves:
                new = self._new_in(curve)
                for index in reversed(new[:: -(len(new) // _MOST_POINTS_AT_ONCE + 1)]):
                    value = Summary.Value(tag=curve.name, simple_value=curve.values[index])
                    step, _ = curve.point(index)
                    event = Event(wall_time=curve.times[index], step=step, summary=Summary(value=[value]))
                    writer.write(event.SerializeToString())

    def _new_in(self, curve: Curve) -> list[int]:
        seen: Counter[tuple[str, int]] = Counter()
        new = []
        for index, attempt in enumerate(curve.attempts):
            seen[curve.name, attempt] += 1
            if seen[curve.name, attempt] > self._written[curve.name, attempt]:
                new.append(index)
        self._written |= seen
        return new
