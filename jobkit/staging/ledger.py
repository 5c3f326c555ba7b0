"""The record of which files jobkit put in a destination, and which version of the source each one is.

A ledger is JSON lines: a header, then batches of {path: entry or null}. It is only appended to, so a kill
loses the last batch at most. An entry is one string, because a million tuples would not fit in memory.
"""

from __future__ import annotations

import itertools
import json
import os
import threading
import time
from contextlib import suppress
from typing import Iterable, Mapping

from jobkit import system
from jobkit.model.records import FORMAT, refuse_newer

BATCH = 2000
FLUSH_EVERY = 0.2
FOUND = "~"  # starts the entry of a file that was already there, and so is never jobkit's to remove
FOLDER = "0 0 0 folder"  # the entry of "path/"
SHARED = "shared\0"  # the key that says other nodes put their shares in this folder too
ARCHIVE = "\0"  # starts the key of an archive that was extracted whole; its entry counts the members


def entry_for(status: os.stat_result, version: str) -> str:
    """Write the entry that says a file, as it is now, holds this version."""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {version}"


def version_of(entry: str) -> str:
    """Return the version that an entry names."""
    return entry.split(" ", 3)[3]


def is_same_file(entry: str, status: os.stat_result) -> bool:
    """Say whether size and modification time are as jobkit left them. chmod and hard links change neither."""
    return entry.startswith(f"{status.st_size} {status.st_mtime_ns} ")


class Ledger:
    """Reads and appends to one ledger file. Any thread may record entries."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._intents_path = path + ".intents"
        self._batch: dict[str, str | None] = {}
        self._lock = threading.Lock()
        self._due = 0.0
        self._rows = 0

    def load(self, folder: str | None = None) -> dict[str, str]:
        """Return all entries. A file in `folder` that arrived just before a kill gets one with no version."""
        entries: dict[str, str] = {}
        self._rows = 0
        for batch in _batches(self.path):
            entries.update(batch)
            self._rows += len(batch)
            if None in batch.values():
                for path in [path for path, entry in batch.items() if entry is None]:
                    del entries[path]
        if folder is not None:
            for path in itertools.chain.from_iterable(_batches(self._intents_path)):
                if path not in entries:
                    with suppress(OSError):
                        entries[path] = entry_for(os.lstat(os.path.join(folder, path)), "")
        return entries

    def tidy(self, entries: Mapping[str, str]) -> None:
        """Rewrite the file with what `load` returned, if a sync was interrupted or most rows are outdated."""
        if self._rows > 2 * len(entries) + BATCH or os.path.exists(self._intents_path):
            self.rewrite(entries.items())

    def rewrite(self, entries: Iterable[tuple[str, str]]) -> None:
        """Replace the whole ledger in one step."""
        temporary = self.path + ".new"
        with suppress(FileNotFoundError):
            system.unlink(temporary)
        _append(temporary, entries)
        system.replace(temporary, self.path)
        self.settle()

    def intend(self, paths: Iterable[str]) -> None:
        """Name files that do not exist yet, so that they are known to be jobkit's after a kill."""
        _append(self._intents_path, zip(paths, itertools.repeat("")))

    def settle(self) -> None:
        """Drop the list of intended files, now that each has been recorded."""
        self.flush()
        with suppress(FileNotFoundError):
            system.unlink(self._intents_path)

    def record(self, path: str, entry: str | None) -> None:
        """Set a path's entry, or remove it with None. It is written with the next batch."""
        with self._lock:
            self._batch[path] = entry
        if len(self._batch) >= BATCH or time.monotonic() >= self._due:
            self.flush()

    def record_all(self, entries: Iterable[tuple[str, str]]) -> None:
        """Set many entries, and write them at once."""
        with self._lock:
            self._batch.update(entries)
        self.flush()

    def flush(self) -> None:
        """Write the entries that are still in memory."""
        with self._lock:
            self._due = time.monotonic() + FLUSH_EVERY
            batch, self._batch = self._batch, {}
            if batch:
                _append(self.path, batch.items())


def _append(path: str, rows: Iterable[tuple[str, str | None]]) -> None:
    rows = iter(rows)
    with open(path, "a", encoding="ascii") as file:
        if not file.tell():
            file.write(json.dumps({"format": FORMAT}))
        while True:
            batch = dict(itertools.islice(rows, BATCH))
            if not batch:
                return
            file.write("\n" + json.dumps(batch))  # the newline comes first, to end a line that a kill cut


def _batches(path: str) -> Iterable[dict[str, str]]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        for number, line in enumerate(file):
            try:
                document = json.loads(line)
            except ValueError:
                continue
            if not isinstance(document, dict):
                continue
            if number:
                yield document
            else:
                refuse_newer(document.get("format", FORMAT), path)
