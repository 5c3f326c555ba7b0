"""Brings a run's output folder, or one checkpoint, to this machine."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from jobkit.checkpoints import CheckpointStore, inside
from jobkit.errors import CorruptError, NotFoundError, UsageError
from jobkit.manifest import SHARDED_SERIES, Manifest
from jobkit.run import NODE_FOLDER_PREFIX, Run
from jobkit.storage.api import Storage, one_at_a_time
from jobkit.storage.pool import Pool
from jobkit.storage.progress import Progress

_NODE_FOLDER = re.compile(rf"{NODE_FOLDER_PREFIX}(\d+)/(.+)", re.DOTALL)
_PARALLEL_FILES = 16


@dataclass(frozen=True)
class Pulled:
    path: Path  # the folder, or the checkpoint's file or folder within it
    files: int
    bytes: int
    checkpoint: Manifest | None = None


@dataclass(frozen=True)
class _Source:
    node: int
    path: str
    url: str
    size: int
    sha256: str | None = None


class Puller:
    def __init__(
        self,
        storage: Storage,
        run: Run,
        notify: Callable[[str], None],
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self._storage = storage
        self._run = run
        self._store = CheckpointStore(storage, run)
        self._notify = notify
        self._on_progress = on_progress or (lambda progress: None)

    def output(self, dest: Path) -> Pulled:
        """The folder as the script wrote it: every node's outputs, and the checkpoints that are kept."""
        _require_folder(dest)
        placed = self._place(self._sources())
        count = self._counter(sum(source.size for source in placed.values()))

        damaged: list[str] = []

        def download(path: str, source: _Source) -> None:
            try:
                self._storage.download_file(
                    source.url, inside(dest, path), sha256=source.sha256, on_bytes=count
                )
            except CorruptError:
                damaged.append(path)
            except NotFoundError:
                if source.sha256 is None or self._store.holds(
                    source.url
                ):  # else retention has just removed it
                    damaged.append(path)

        with Pool(_PARALLEL_FILES) as pool:
            for path, source in placed.items():
                pool.submit(download, path, source)
        if damaged:
            raise CorruptError(
                f"Damaged or missing in the bucket: {', '.join(sorted(damaged))}. All else is in {dest}."
            )
        return Pulled(dest, len(placed), sum(source.size for source in placed.values()))

    def checkpoint(self, selector: str, dest: Path) -> Pulled:
        *candidates, last = self._store.choose(selector)
        _require_folder(dest)
        for manifest in candidates:
            try:
                return self._fetch(manifest, dest)
            except (CorruptError, NotFoundError) as error:
                self._notify(f"Passed over a damaged checkpoint, '{manifest.name}': {error}")
        return self._fetch(last, dest)

    def _fetch(self, manifest: Manifest, dest: Path) -> Pulled:
        """No file reaches `dest` until all have been verified."""
        with tempfile.TemporaryDirectory(prefix=".jobkit-", dir=dest) as folder:
            self._store.fetch(manifest, Path(folder), self._counter(manifest.bytes))
            for file in manifest.files:
                (dest / file.path).parent.mkdir(parents=True, exist_ok=True)
                os.replace(Path(folder, file.path), dest / file.path)
        return Pulled(inside(dest, manifest.entry), len(manifest.files), manifest.bytes, manifest)

    def _sources(self) -> Iterable[_Source]:
        """For each node and path, whichever was stored last."""
        published = {info.key: info.modified for info in self._storage.list_folder(self._store.url)[1]}
        latest: dict[tuple[int, str], tuple[float, _Source]] = {}
        for manifest in reversed(self._store.manifests(self._notify)):
            node = 0 if manifest.series == SHARDED_SERIES else manifest.node
            for file in manifest.files:
                source = _Source(node, file.path, f"{self._store.url}/{file.key}", file.size, file.sha256)
                latest[node, file.path] = published.get(f"{manifest.id}.json", 0), source
        for info in self._storage.list(self._run.paths.output):
            match = _NODE_FOLDER.fullmatch(info.key)
            node, path = (int(match[1]), match[2]) if match else (0, info.key)
            if (node, path) not in latest or latest[node, path][0] <= info.modified:
                latest[node, path] = (
                    info.modified,
                    _Source(node, path, f"{self._run.paths.output}/{info.key}", info.size),
                )
        return (source for _, (_, source) in sorted(latest.items()))

    def _place(self, sources: Iterable[_Source]) -> dict[str, _Source]:
        """The lowest node keeps a contested name, and the others' files go to folders of their own."""
        placed: dict[str, _Source] = {}
        folders: set[str] = set()
        moved = []
        for source in sources:
            path = source.path
            parents = [parent.as_posix() for parent in Path(path).parents]
            if path in placed or path in folders or any(parent in placed for parent in parents):
                if source.sha256 and path in placed and placed[path].sha256 == source.sha256:
                    continue
                path = f"{NODE_FOLDER_PREFIX}{source.node}/{path}"
                moved.append(path)
            else:
                folders.update(parents)
            placed[path] = source
        if moved:
            self._notify(
                f"Several nodes wrote the same name; see {', '.join(moved[:3])}{' and more' if moved[3:] else ''}."
            )
        return placed

    def _counter(self, total: int) -> Callable[[int], None]:
        progress = Progress(self._run.id, "copying", total_bytes=total)

        def count(size: int) -> None:
            progress.done_bytes += size
            self._on_progress(progress)

        return one_at_a_time(count)[0]


def _require_folder(dest: Path) -> None:
    if dest.exists() and not dest.is_dir():
        raise UsageError(f"{dest} is a file. Give a folder to pull into.")
    dest.mkdir(parents=True, exist_ok=True)
