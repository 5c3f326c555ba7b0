"""Brings a run's output folder, or one checkpoint, to this machine."""

from __future__ import annotations

import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from jobkit import system
from jobkit.errors import CorruptError, NotFoundError, UsageError
from jobkit.model.file_names import UNCONFIRMED_SUFFIX, read_name, shown
from jobkit.model.manifest import SHARDED_SERIES, Manifest
from jobkit.model.run import IN_NODE_FOLDER, NODE_FOLDER_PREFIX, OutputLinks, Run
from jobkit.runstore.checkpoints import CheckpointStore, inside, make_link, places_of
from jobkit.runstore.history import History, read_record
from jobkit.staging.disk_names import DiskNames, describe_renamed, fit_link, link_end, stand_in_for_links
from jobkit.staging.options import Selection, SyncOptions
from jobkit.storage.api import Storage, one_at_a_time
from jobkit.storage.pool import map_in_threads
from jobkit.storage.privacy import keep_private
from jobkit.storage.progress import Progress

_PARALLEL_FILES = 16


@dataclass(frozen=True)
class Pulled:
    """What a pull has brought, and where it is."""

    path: Path  # the folder, or the checkpoint's file or folder within it
    files: int
    bytes: int
    checkpoint: Manifest | None = None
    names: tuple[str, ...] = dataclasses.field(default=(), repr=False)  # of the files, within the folder


@dataclass(frozen=True)
class _Source:
    node: int
    path: str
    url: str
    size: int
    sha256: str | None = None  # known only for a member of a save
    link: str | None = None
    private: bool = False


class Puller:
    """Downloads the files of one run."""

    def __init__(
        self,
        storage: Storage,
        run: Run,
        notify: Callable[[str], None],
        on_progress: Callable[[Progress], None] | None,
        selection: Selection | None = None,
    ) -> None:
        self._selection = selection or Selection(SyncOptions())
        self._storage = storage
        self._run = run
        self._store = CheckpointStore(storage, run)
        self._notify = notify
        self._on_progress = on_progress or (lambda progress: None)

    def output(self, dest: Path) -> Pulled:
        """Download the folder as the script wrote it: every node's outputs, and the checkpoints that are kept."""
        placed = self._place(self._sources())
        wanted = self._selected(list(placed))
        _require_folder(dest)
        fit = self._fit(dest, placed, wanted)
        links = {path: link for path in wanted if (link := placed[path].link) is not None}
        placed = {fit(path): placed[path] for path in wanted}
        count = self._counter(sum(source.size for source in placed.values()))

        damaged: list[str] = []

        def download(path: str) -> None:
            source = placed[path]
            try:
                self._storage.download_file(
                    source.url, inside(dest, path), sha256=source.sha256, on_bytes=count
                )
                keep_private(inside(dest, path), source.private)
            except CorruptError:
                damaged.append(path)
            except NotFoundError:  # the script or retention may just have removed it
                if source.sha256 and self._store.holds(source.url):
                    damaged.append(path)

        map_in_threads(download, [path for path in placed if placed[path].link is None], _PARALLEL_FILES)
        _make_links(dest, links, fit)
        if damaged:
            raise CorruptError(
                f"These files are damaged or missing in the bucket: {', '.join(sorted(damaged))}. "
                f"All the others are in {dest}."
            )
        return Pulled(dest, len(placed), sum(source.size for source in placed.values()), names=tuple(placed))

    def checkpoint(self, selector: str, dest: Path) -> Pulled:
        """Download the first undamaged checkpoint that `selector` names."""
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
        wanted = set(self._selected([shown(file.path) for file in manifest.files]))
        files = [file for file in manifest.files if shown(file.path) in wanted]
        every_place, manifest = places_of(manifest), dataclasses.replace(manifest, files=files)
        placed = places_of(manifest)
        fit = self._fit(dest, every_place, placed)
        stored = {fit(place): file for place, file in placed.items() if file.link is None}
        with tempfile.TemporaryDirectory(prefix=".jobkit-", dir=dest) as folder:
            self._store.download(stored, Path(folder), self._counter(manifest.bytes))
            for place in stored:
                (dest / place).parent.mkdir(parents=True, exist_ok=True)
                system.replace(Path(folder, place), dest / place)
        _make_links(dest, {place: file.link for place, file in placed.items() if file.link is not None}, fit)
        entries = (place for place, file in placed.items() if file.path == manifest.entry)
        entry = inside(dest, fit(next(entries, shown(manifest.entry))))
        if not manifest.whole:
            self._notify(f"'{manifest.name}' is unconfirmed: nothing showed that this save was finished.")
        path = entry if os.path.lexists(entry) else dest  # the patterns may have left it out
        return Pulled(path, len(manifest.files), manifest.bytes, manifest, tuple(map(fit, placed)))

    def _fit(self, dest: Path, paths: Iterable[str], wanted: Iterable[str]) -> Callable[[str], str]:
        """Give all `paths` places that `dest` can hold, and tell of the `wanted` ones that get another name."""
        fit = DiskNames.of(str(dest), [str(dest)]).fit
        for path in sorted(paths):
            fit(path)
        tagged = [(path, fit(path)) for path in sorted(wanted) if fit(path) != path]
        if tagged:
            self._notify(describe_renamed(f"run {self._run.id}", tagged, len(tagged)))
        return fit

    def _selected(self, paths: list[str]) -> list[str]:
        selected = list(filter(self._selection.matches, paths))
        if paths and not selected:
            raise UsageError(
                f"The patterns leave none of the files, such as {', '.join(sorted(paths)[:3])}. "
                "Write them as in .gitignore, in quotes."
            )
        return selected

    def _sources(self) -> Iterable[_Source]:
        """For each node and path, whichever version was stored last."""
        latest: dict[tuple[int, str], tuple[float, _Source]] = {}
        for modified, source in [*self._saved_files(), *self._plain_files()]:
            if source.sha256 is not None or latest.get((source.node, source.path), (0.0,))[0] <= modified:
                latest[source.node, source.path] = modified, source
        return (
            source for _, (_, source) in sorted(latest.items(), key=lambda item: _beside_code_last(*item[0]))
        )

    def _saved_files(self) -> Iterator[tuple[float, _Source]]:
        """The members of every save, oldest first. One that may be cut short says so in its name."""
        history = History(self._storage, self._run)
        finished = history.last_attempt() if history.succeeded() else None
        published = {info.key: info.modified for info in self._storage.list_folder(self._store.url)[1]}
        whole: set[str] = set()
        for manifest in reversed(self._store.manifests(self._notify, unconfirmed=True)):
            modified = published.get(self._store.manifest_url(manifest).rpartition("/")[2], 0.0)
            paths = {file.path for file in manifest.files}
            for file in manifest.files:
                path = file.path
                if not manifest.whole and (manifest.attempt != finished or path in whole):
                    unit = read_name(path).folder or path
                    path = f"{unit}{UNCONFIRMED_SUFFIX}{path[len(unit) :]}"
                node = 0 if manifest.series == SHARDED_SERIES else max(manifest.node, file.node)
                url = self._store.file_url(file)
                yield modified, _Source(node, path, url, file.size, file.sha256, file.link, file.private)
            whole.update(paths if manifest.whole else ())

    def _plain_files(self) -> Iterator[tuple[float, _Source]]:
        output = self._run.paths.output
        for info in self._storage.list(output):
            match = IN_NODE_FOLDER.fullmatch(info.key)
            node, path = (int(match[1]), match[2]) if match else (0, info.key)
            yield info.modified, _Source(node, path, f"{output}/{info.key}", info.size)
        links = read_record(self._storage, OutputLinks, self._run.paths.links(0))
        for path, target in links.targets.items() if links else ():
            if not target.startswith("/"):
                yield math.inf, _Source(0, path, "", 0, link=target)

    def _place(self, sources: Iterable[_Source]) -> dict[str, _Source]:
        """The lowest node keeps a contested name, and the others' files go to folders of their own."""
        placed: dict[str, _Source] = {}
        folders: set[str] = set()
        moved = []

        def is_taken(path: str) -> bool:
            return (
                path in placed
                or path in folders
                or any(str(p) in placed for p in PurePosixPath(path).parents)
            )

        for source in sources:
            path = shown(source.path)
            if source.sha256 and path in placed and placed[path].sha256 == source.sha256:
                continue
            if is_taken(path):
                is_first = not source.node and path != source.path
                path = source.path if is_first else f"{NODE_FOLDER_PREFIX}{source.node}/{source.path}"
                moved.append(path)
            folders.update(map(str, PurePosixPath(path).parents))
            placed[path] = source
        if moved:
            more = " and more" if moved[3:] else ""
            self._notify(f"Several files have the same name; see {', '.join(moved[:3])}{more}.")
        return placed

    def _counter(self, total: int) -> Callable[[int], None]:
        progress = Progress(self._run.id, "copying", total_bytes=total)

        def count(size: int) -> None:
            progress.done_bytes += size
            self._on_progress(progress)

        return one_at_a_time(count)[0]


def _make_links(dest: Path, links: dict[str, str], fit: Callable[[str], str]) -> None:
    """Make the links that stay inside `dest`. The others mean nothing on this machine."""
    fitted = {
        fit(path): fit_link(path, target, fit)
        for path, target in links.items()
        if link_end(path, target).split("/")[0] not in ("", "..")
    }
    if not system.WINDOWS:
        for path, target in fitted.items():
            make_link(dest, path, target)
        return
    stand_in_for_links(system.slashed_folder(dest), fitted)


def _require_folder(dest: Path) -> None:
    if dest.exists() and not dest.is_dir():
        raise UsageError(f"{dest} is a file. Give a folder to pull into.")
    dest.mkdir(parents=True, exist_ok=True)


def _beside_code_last(node: int, path: str) -> tuple[int, bool, str]:
    return node, shown(path) != path, path
