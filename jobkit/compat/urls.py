"""What a URL in a script stands for, after the job's `url_map`: a bucket, a folder, or the run's output."""

from __future__ import annotations

import dataclasses
import functools
import os
import time
from contextlib import suppress
from typing import Any, BinaryIO, Iterable, Iterator, NamedTuple, Union

from jobkit.compat.job_facts import JobFacts, Notes, job_facts
from jobkit.compat.script_paths import (
    FOLDER,
    BucketPath,
    LocalPath,
    ScriptPath,
    Stat,
    copy_file,
    is_copy,
    job_storage,
    size_and_time,
    stat_of,
    with_folders,
)
from jobkit.errors import JobkitError, NotFoundError
from jobkit.model.file_names import read_name
from jobkit.model.run import IN_NODE_FOLDER, RunPaths
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.runstore.history import load_run
from jobkit.storage.api import Storage
from jobkit.storage.aws import is_aws
from jobkit.storage.location import join, parse
from jobkit.storage.settings import StorageSettings

Url = Union[str, bytes, "os.PathLike[str]"]

_script_storage: list[Storage] = []


def resolve(url: Url) -> ScriptPath:
    """Find what a URL or a local path in a script stands for."""
    facts, typed = job_facts(), os.fsdecode(url)
    prefix = _longest_prefix(typed, facts.url_map)
    text = typed if prefix is None else join(facts.url_map[prefix], below(typed, prefix) or "")
    location = parse(text)
    is_input = _longest_prefix(location.url, (parse(source).url for source in facts.inputs)) is not None
    is_remote = prefix is not None or is_input or is_url(typed)
    if facts.run_url:
        name = below(location.url, RunPaths(facts.run_url).output)
        if name is None and is_remote:
            name = below(location.url, parse(facts.output).url)
        if name is not None:
            return OutputPath(facts, name)
    if location.is_local:
        return LocalPath(location.key, is_remote)
    is_scripts_own = prefix is None and not is_input and _script_storage
    storage = _script_storage[0] if is_scripts_own else job_storage()
    if prefix is None and not is_input:
        _require_keys(storage, location.scheme)
    return BucketPath(text, storage)


@functools.lru_cache(maxsize=8)
def _require_keys(storage: Storage, scheme: str) -> None:
    """A script's s3:// means OBS. Without keys, it would read a stranger's bucket of that name on AWS."""
    settings = storage.settings
    if scheme == "s3" and settings.chosen_driver() != "moxing" and is_aws(settings.locate(scheme).host):
        settings.access(scheme)


def use_keys(**settings: Any) -> None:
    """Set the keys for URLs that the job file does not name. An empty setting stays as it was."""
    before = _script_storage[0].settings if _script_storage else StorageSettings()
    given = {name: value for name, value in settings.items() if value}
    _script_storage[:] = [Storage(dataclasses.replace(before, **given))]


def is_url(value: object) -> bool:
    """Tell whether a value is a URL that the stand-ins handle, and not a local path."""
    return isinstance(value, str) and value[:7].lower().startswith(("obs://", "s3://", "file://"))


def below(url: str, prefix: str) -> str | None:
    """Return the rest of `url` after `prefix`, or None if it lies elsewhere. obs:// and s3:// are one store."""
    url, prefix = (_one_scheme(text) for text in (url, prefix.rstrip("/")))
    return url[len(prefix) :].lstrip("/") if f"{url}/".startswith(f"{prefix}/") else None


def _longest_prefix(url: str, prefixes: Iterable[str]) -> str | None:
    matching = (prefix for prefix in prefixes if below(url, prefix) is not None)
    return max(matching, key=lambda prefix: len(_one_scheme(prefix)), default=None)


def _one_scheme(url: str) -> str:
    scheme, colon, rest = url.partition(":")
    return "obs:" + rest if colon and scheme.lower() in ("s3", "obs") else url


class _File(NamedTuple):
    url: str
    stat: Stat
    on_node: bool
    sha256: str | None = None

    @property
    def identity(self) -> str:
        return f"{self.url} {self.stat.length} {self.stat.mtime_nsec}"


class OutputPath(ScriptPath):
    """A path under the run's output URL.

    Only the agent writes there, so a write goes to the node's output folder, from which the agent commits
    checkpoints and ships the rest. A read finds, in this order: that folder, the content of each folder in the
    job's `outputs`, and what the bucket has from other nodes and earlier checkpoints.
    """

    def __init__(self, facts: JobFacts, name: str, *, node_only: bool = False) -> None:
        self.name = os.path.normpath("/" + name).strip("/")
        self.url = join(RunPaths(facts.run_url).output, self.name)
        self._facts = facts
        self._node_only = node_only
        self._known: dict[str, _File] = {}  # by the last listing, which children then need not repeat
        self._placed = Notes(facts.folder, "placed")  # our copies in the output folder, with their sources
        self._pulled = Notes(facts.folder, "pulled")  # files that the script fetched from the bucket
        self._removed = Notes(facts.folder, "removed")  # files that are hidden from the script
        self._made = Notes(facts.folder, "made")  # folders that the script made, which may be empty

    @property
    def written_at(self) -> str:
        return join(self._facts.output, self.name)

    def child(self, name: str) -> OutputPath:
        child = OutputPath(self._facts, f"{self.name}/{name}", node_only=self._node_only)
        child._known = self._known
        return child

    def on_node(self) -> OutputPath:
        """Return this path without what only the bucket has."""
        return OutputPath(self._facts, self.name, node_only=True)

    def is_served_by(self, path: str) -> bool:
        """Tell whether a read of this path finds the very file `path`."""
        return any(os.path.exists(own) and os.path.samefile(own, path) for own in self._paths())

    def stat(self) -> Stat | None:
        if not self.name:
            return FOLDER
        for name, file in self._files():
            return file.stat if name == self.name else FOLDER
        return FOLDER if any(map(self._holds, self._made.all())) else None

    def entries(self, recursive: bool) -> dict[str, Stat]:
        self._known = dict(reversed(list(self._files())))
        start = len(self.name) + bool(self.name)
        files = {name[start:]: file.stat for name, file in self._known.items()}
        made = {f"{name}/"[start:]: FOLDER for name in self._made.all() if self._holds(name)}
        found = with_folders({**made, **files})
        return found if recursive else {name: status for name, status in found.items() if "/" not in name}

    def open(self) -> BinaryIO:
        file = self._file()
        return open(file.url, "rb") if file.on_node else job_storage().open(file.url)

    def fetch(self, path: str) -> None:
        file = self._file()
        if file.on_node:
            LocalPath(path).store(file.url)
            return
        if LocalPath(path).stat() != file.stat:
            job_storage().download_file(file.url, path, sha256=file.sha256)
            os.utime(path, ns=(file.stat.mtime_nsec, file.stat.mtime_nsec))
        # If it is pushed back, it must not become the newest checkpoint.
        self._pulled.put(self.name, size_and_time(os.stat(path)))

    def store(self, path: str) -> None:
        self._removed.remove(self.name)
        if any(is_copy(path, shipped) for shipped in self._paths()):
            return
        if self._pulled.get(self.name) == size_and_time(os.stat(path)):
            return
        is_checkpoint = self._facts.is_checkpoint(self.name)
        copy_file(path, self.written_at, whole=is_checkpoint, drafts=self._facts.folder)
        self._placed.put(self.name, {"name": self.name, "source": path, "time": time.time()})

    def make_dirs(self) -> None:
        self._made.put(self.name, self.name)

    def remove(self) -> None:
        """Hide the files. Only our own copies are deleted: any other may be the script's original."""
        for name, file in list(self._files()):
            self._removed.put(name, [*(self._removed.get(name) or []), file.identity])
            if self._placed.get(name):
                self._drop_copy(name)
        for name in filter(self._holds, self._made.all()):
            self._made.remove(name)

    def drop_rotated(self) -> None:
        """Free the disk of our copies of checkpoints that the script has deleted, once the agent has them."""
        rotated = [
            note
            for note in self._placed.all()
            if self._facts.is_checkpoint(note["name"]) and not os.path.exists(note["source"])
        ]
        if not rotated:
            return
        with suppress(JobkitError):  # the next copy tries again
            manifests = _checkpoints(self._facts.run_url, os.getpid()).manifests()
            # The agent holds every save of a kind that it saw before the last one that it committed.
            files = ((m, f) for m in manifests for f in m.files if not m.exact)
            seen = {read_name(file.path).family: m.created for m, file in reversed(list(files))}
            for note in rotated:
                if note["time"] < seen.get(read_name(note["name"]).family, 0.0) - 1:
                    self._drop_copy(note["name"])

    def _drop_copy(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(join(self._facts.output, name))
        self._placed.remove(name)

    def _file(self) -> _File:
        file = self._known.get(self.name) or next((f for name, f in self._files() if name == self.name), None)
        if file is None:
            raise NotFoundError(f"{self.url} does not exist.")
        return file

    def _files(self) -> Iterator[tuple[str, _File]]:
        """List the files at or under this name. Where a name comes twice, the first counts."""
        for layer in [self._on_node] if self._node_only else [self._on_node, self._in_bucket]:
            for name, file in layer():
                if self._holds(name) and file.identity not in (self._removed.get(name) or ()):
                    yield name, file

    def _on_node(self) -> Iterator[tuple[str, _File]]:
        links = {os.path.basename(folder) for folder in self._facts.shipped}
        for target in map(LocalPath, self._paths()):
            status = target.stat()
            if status is not None and not status.is_directory:
                yield self.name, _File(target.url, status, True)
            for name, status in target.entries(recursive=True).items():
                is_twice = target.url == self._facts.output and name.partition("/")[0] in links
                if not status.is_directory and not is_twice:
                    yield f"{self.name}/{name}".lstrip("/"), _File(join(target.url, name), status, True)

    def _in_bucket(self) -> Iterator[tuple[str, _File]]:
        store, output = _checkpoints(self._facts.run_url, os.getpid()), RunPaths(self._facts.run_url).output
        for manifest in store.manifests():
            for file in (file for file in manifest.files_for(self._facts.node) if file.link is None):
                status = Stat(file.size, int(manifest.created * 1e9), False)
                yield self._unlinked(file.path), _File(f"{store.url}/{file.key}", status, False, file.sha256)
        for info in job_storage().list(output):
            match = IN_NODE_FOLDER.fullmatch(info.key)
            node, name = (int(match[1]), match[2]) if match else (0, info.key)
            if node != self._facts.node:
                yield self._unlinked(name), _File(f"{output}/{info.key}", stat_of(info), False)

    def _unlinked(self, name: str) -> str:
        """Drop the first segment of `name` where it is that of a folder in `outputs`, which the agent adds."""
        first, _, rest = name.partition("/")
        asked_for = first == self.name.partition("/")[0]
        return rest if first in map(os.path.basename, self._facts.shipped) and not asked_for else name

    def _paths(self) -> list[str]:
        return [join(folder, self.name) for folder in (self._facts.output, *self._facts.shipped)]

    def _holds(self, name: str) -> bool:
        return not self.name or f"{name}/".startswith(f"{self.name}/")


@functools.lru_cache(maxsize=None)
def _checkpoints(run_url: str, _process: int) -> CheckpointStore:
    return CheckpointStore(job_storage(), load_run(job_storage(), run_url))
