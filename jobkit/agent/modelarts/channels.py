"""The bucket as seen through the platform's channels, which need neither keys nor a library.

Writes go to the output channel, which the platform uploads. Reads try that first, then the input channels,
one of which holds the run's history as it was when this pod was made. What was downloaded never enters the
output channel, so a stale copy cannot be uploaded over a newer one.

A channel brings a whole folder. So what a new pod needs is written a second time, into the run's carried/,
which `pruning` keeps small. That folder is the history.

A sweep's worker writes for many runs. Its output channel is the bucket's runs/, and its carried/ has a folder
for each trial.
"""

from __future__ import annotations

import copy
import heapq
import itertools
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

from jobkit.agent.modelarts.launch import (
    CARRIED_FOLDER,
    HISTORY_CHANNEL,
    OUTPUT_CHANNEL,
    RECORDS_FOLDER,
    Channel,
    Launch,
)
from jobkit.errors import NotFoundError, StorageError
from jobkit.staging.cache.datasets import cache_root
from jobkit.storage import disk
from jobkit.storage.api import Storage
from jobkit.storage.bucket import Bucket
from jobkit.storage.digest import Digest
from jobkit.storage.drivers.file import FileStore
from jobkit.storage.faults import disk_errors
from jobkit.storage.location import Location, parse
from jobkit.storage.store import Body, Data, Head, ObjectInfo, Store

NOT_CARRIED = re.compile(r"attempts/\d+/[^/]+/|stacks\.json")  # logs, metrics and the like


class Layer(NamedTuple):
    """A local folder that holds a part of the bucket."""

    prefix: str  # of the keys that the folder holds
    folder: str  # ends in a slash


class Channels:
    """Finds the job's channels on this node's disk."""

    def __init__(self, launch: Launch, boot_folder: Path, arguments: Sequence[str]) -> None:
        self._launch = launch
        self._records = boot_folder / RECORDS_FOLDER
        self._arguments = arguments
        self._worker = launch.run.rpartition("/")[2] if launch.is_worker else ""
        self._run = self._worker  # the folder of the run in question inside the channels, if it has one
        self.deleted: list[str] = []  # the checkpoints' files that the bucket has yet to lose

    def of(self, run_id: str) -> Channels:
        """Return the channels as one run sees them, which may be a worker's trial."""
        view = copy.copy(self)
        view._run = self._worker and run_id
        return view

    def output(self) -> Path:
        """Return the folder that the platform uploads into the run's."""
        return self._folder(OUTPUT_CHANNEL) / self._run

    def history(self) -> Path:
        """Return the folder that holds the run as it was when this pod was made."""
        return self._folder(HISTORY_CHANNEL) / self._run

    @property
    def carried(self) -> str:
        """The path from `output` to the run's second copies."""
        return f"../{self._worker}/{CARRIED_FOLDER}/{self._run}" if self._worker else CARRIED_FOLDER

    def came_empty(self, path: str) -> bool:
        """Whether this file of the run had been emptied before the pod downloaded it."""
        file = self.history() / path
        return file.exists() and not file.stat().st_size

    def upload_carried_saves(self) -> None:
        """Send the checkpoints that this pod came with again: the last pod may have stored only their second copy."""
        if Channel(HISTORY_CHANNEL, f"{self._launch.run}/{CARRIED_FOLDER}/") not in self._launch.channels:
            return
        history = self.history()
        for file in history.glob("checkpoints/**/*"):
            target = self.output() / file.relative_to(history)
            if file.is_file() and file.stat().st_size and not target.exists():
                _link(str(file), str(target))

    def storage(self, patience: float) -> Storage:
        """Return a Storage that reads and writes the run's bucket through the channels."""
        run = parse(self._launch.run)
        runs = self._launch.run.rpartition("/")[0] + "/"
        prefix = parse(runs).prefix if self._worker else run.prefix
        layers = [Layer(prefix, f"{self._folder(OUTPUT_CHANNEL)}/"), Layer("", f"{self._records}/")]
        for channel in self._launch.channels:
            if channel.name == HISTORY_CHANNEL:
                layers.append(Layer(prefix, f"{self._folder(channel.name)}/"))
            elif channel.url.startswith(runs) and channel.url.endswith("/"):
                layers.append(Layer(parse(channel.url).key, f"{self._folder(channel.name)}/"))
        scratch = cache_root() / "jobkit" / "channels"
        root = f"{run.scheme}://{run.bucket}/"
        store = ChannelStore(root, layers, str(scratch), self.deleted.append, self._worker)
        return _ChannelStorage(run, store, patience)

    def path_of(self, source: str) -> Path | None:
        """Return where the platform has put this folder or object, if a channel brings it."""
        parent, _, name = source.rpartition("/")
        for channel in self._launch.channels:
            if channel.url == source.rstrip("/") + "/":
                return self._folder(channel.name)
            if channel.url in (source, parent + "/"):
                path = self._folder(channel.name)
                if path.is_file() or (path / name).exists():
                    return path if path.is_file() else path / name
                raise StorageError(
                    f"ModelArts did not download {source}: {path} does not hold it. "
                    "Check that it exists in ModelArts' region and is open to its agency."
                )
        return None

    def _folder(self, name: str) -> Path:
        """Find a channel's folder: in its variable, as we ask, or else in an argument or the platform's JSON."""
        found = [os.environ.get(name)]
        found += [word.partition("=")[2] for word in self._arguments if word.startswith(f"--{name}=")]
        for variable, key in (("MA_INPUTS", "inputs"), ("MA_OUTPUTS", "outputs")):
            with suppress(KeyError, TypeError, ValueError):
                found += [
                    item["local_dir"]
                    for item in json.loads(os.environ[variable])[key]
                    if item["name"] == name
                ]
        folder = next(filter(None, found), None)
        if not folder:
            raise StorageError(f"ModelArts did not say where the channel '{name}' is.")
        return Path(folder)


class ChannelStore(Store):
    """A bucket made of layers of local folders. The first is the output channel, and takes the writes."""

    def __init__(
        self,
        root: str,
        layers: Sequence[Layer],
        scratch: str,
        on_delete: Callable[[str], None],
        worker: str = "",
    ) -> None:
        self._worker = worker
        self._on_delete = on_delete
        self.root = root
        self._layers = layers
        self._scratch = scratch
        self._files = FileStore()

    def list(self, prefix: str, start_after: str = "") -> Iterator[ObjectInfo]:
        listings = [self._files.list(path, start_after) for path in self._paths(prefix)]
        # The merge is stable, so the first layer wins.
        merged = heapq.merge(*listings, key=lambda info: os.fsencode(info.key))
        return (next(group) for _, group in itertools.groupby(merged, lambda info: info.key))

    def list_level(self, prefix: str) -> Iterator[ObjectInfo | str]:
        entries: dict[str, ObjectInfo | str] = {}
        for path in self._paths(prefix):
            for entry in self._files.list_level(path):
                entries.setdefault(entry + "/" if isinstance(entry, str) else entry.key, entry)
        return (entries[name] for name in sorted(entries))

    def head(self, key: str) -> Head | None:
        head = next(filter(None, map(self._files.head, self._paths(key))), None)
        return head and Head(head.info._replace(key=key), None)

    def get(self, key: str, start: int = 0, length: int | None = None, version: str | None = None) -> Body:
        for path in self._paths(key):
            with suppress(NotFoundError):
                return self._files.get(path, start, length)
        raise NotFoundError(f"{self.root}{key} is in none of this node's channels.")

    def delete(self, key: str) -> None:
        """Delete the object on this node only, since a channel carries no deletion to the bucket."""
        inner = self._inside_run(key)
        for path in [*self._paths(key), self._carried(key)]:
            disk.discard(path)
        if inner.startswith("checkpoints/"):
            self._on_delete(inner)

    def begin_upload(self, key: str, digest: Digest) -> str:
        # Outside the channel, where the platform would upload the unfinished file.
        return self._files.begin_upload(
            os.path.join(self._scratch, os.path.basename(self._target(key))), digest
        )

    def put_part(self, key: str, upload: str, number: int, offset: int, data: Data) -> str:
        return self._files.put_part(self._target(key), upload, number, offset, data)

    def complete_upload(self, key: str, upload: str, tags: tuple[str, ...]) -> None:
        target = self._target(key)
        with disk_errors("write", target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            disk.publish(upload, target)
            if not NOT_CARRIED.match(self._inside_run(key)):
                _link(target, self._carried(key))

    def abort_upload(self, key: str, upload: str) -> None:
        disk.discard(upload)

    def _paths(self, key: str) -> Sequence[str]:
        return [folder + key[len(prefix) :] for prefix, folder in self._layers if key.startswith(prefix)]

    def _target(self, key: str) -> str:
        return self._layers[0].folder + self._inside_channel(key)

    def _carried(self, key: str) -> str:
        return os.path.join(self._layers[0].folder, self._worker, CARRIED_FOLDER, self._inside_channel(key))

    def _inside_run(self, key: str) -> str:
        path = self._inside_channel(key)
        return path.partition("/")[2] if self._worker else path

    def _inside_channel(self, key: str) -> str:
        prefix = self._layers[0].prefix
        if not key.startswith(prefix):
            raise StorageError(
                f"{self.root}{key} is outside the run's folder, which is all that channels write."
            )
        return key[len(prefix) :]


class _ChannelStorage(Storage):
    def __init__(self, run: Location, store: Store, patience: float) -> None:
        super().__init__(patience=patience)
        self._run = run
        self._bucket = Bucket(self.settings, "file", "", patience)
        self._bucket.store = store

    def bucket(self, location: Location) -> Bucket:
        if location.is_local:
            return super().bucket(location)
        if location.bucket != self._run.bucket:
            raise StorageError(
                f"{location.url} is not one of the job's inputs, so no channel brings it. "
                "Add it under 'inputs'."
            )
        return self._bucket


def _link(file: str, twin: str) -> None:
    """Give a file a second name in the output channel."""
    os.makedirs(os.path.dirname(twin), exist_ok=True)
    disk.discard(twin)
    try:
        os.link(file, twin)
    except OSError:  # another file system, or one without links
        scratch = disk.temporary_name(str(cache_root()))
        shutil.copyfile(file, scratch)
        disk.publish(scratch, twin)
