"""Reads the scalars in a run's TensorBoard event files and MindSpore summary files in the bucket."""

from __future__ import annotations

import bisect
import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from jobkit.client.runs.curves import curves_of
from jobkit.client.runs.points import PointTable, finite
from jobkit.errors import ChangedError, NotFoundError
from jobkit.model.ranking import other_spellings
from jobkit.model.run import NODE_FOLDER_PREFIX, Run
from jobkit.runstore.event_records import Scalar, is_event_file, read_scalars
from jobkit.runstore.history import History
from jobkit.storage.api import Storage
from jobkit.storage.store import ObjectInfo

_NODE_FOLDER = re.compile(rf"{NODE_FOLDER_PREFIX}(\d+)/")
_Steps = dict[int, tuple[float, float | None]]  # each step's time and value


def list_event_files(storage: Storage, run: Run) -> list[ObjectInfo]:
    """List the files of both kinds among the run's outputs."""
    outputs = storage.list(run.paths.output)
    return [info for info in outputs if is_event_file(info.key)]


def read_event_tables(storage: Storage, run: Run, known: Collection[str]) -> list[PointTable]:
    """Read the scalars into a table for each attempt, less those that the run has logged as one of `known`."""
    files = list_event_files(storage, run)
    if not files:
        return []
    history = History(storage, run)
    starts = [start for start in map(history.start, history.attempts()) if start]
    later_starts = [start.time for start in starts[1:]]
    # By attempt, tag and folder.
    found: dict[int, dict[str, dict[str, _Steps]]] = defaultdict(
        lambda: defaultdict(lambda: defaultdict(dict))
    )
    is_new = functools.cache(lambda tag: {tag, *other_spellings(tag)}.isdisjoint(known))
    for info in files:
        folder = posixpath.dirname(info.key)
        for time, step, tag, value in _read_file(storage, f"{run.paths.output}/{info.key}"):
            if is_new(tag):
                attempt = starts[bisect.bisect(later_starts, time)].attempt if starts else 1
                found[attempt][tag][folder][step] = time, value
    return [_table(attempt, found[attempt]) for attempt in sorted(found)]


def last_event_values(storage: Storage, run: Run, known: Collection[str]) -> dict[str, float | None]:
    """The last value of each metric that `read_event_tables` finds."""
    curves = curves_of(read_event_tables(storage, run, known))
    return {name: finite(curve.values[-1]) for name, curve in curves.items()}


def _read_file(storage: Storage, url: str) -> Iterator[Scalar]:
    # A run that is going may just have removed the file, or sent a longer one.
    with suppress(NotFoundError, ChangedError), storage.open(url) as file:
        yield from read_scalars(file, url)


def _table(attempt: int, tags: dict[str, dict[str, _Steps]]) -> PointTable:
    table = PointTable(attempt)
    for tag, folders in tags.items():
        for name, folder in _series_of(tag, folders).items():
            table.extend(
                [
                    {"rank": 0, "time": time, "step": step, "values": {name: value}}
                    for step, (time, value) in sorted(folders[folder].items())
                ]
            )
    return table


def _series_of(tag: str, folders: Collection[str]) -> dict[str, str]:
    """Name the curves of a tag, and give the folder of each.

    Folders that differ only in numbers are ranks, and the lowest speaks for the run. Others, as Keras's
    train and validation, are put before the tag.
    """

    def node_first(folder: str) -> tuple[int, str]:
        node = _NODE_FOLDER.match(f"{folder}/")
        return int(node[1]) if node else 0, folder

    kinds: dict[str, tuple[str, str]] = {}
    for folder in sorted(folders, key=node_first):
        own = _NODE_FOLDER.sub("", f"{folder}/").rstrip("/")
        kinds.setdefault(re.sub(r"\d+", "", own), (own, folder))
    shared = posixpath.commonpath([own for own, _ in kinds.values()])
    return {posixpath.join(own[len(shared) :].lstrip("/"), tag): folder for own, folder in kinds.values()}
