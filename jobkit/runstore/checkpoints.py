"""A run's checkpoints in the bucket: list, fetch, verify, publish and remove. `choosing` picks among them."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import os
import re
from pathlib import Path, PurePath
from typing import Callable, Sequence

from jobkit.errors import CorruptError, NotFoundError
from jobkit.model import records
from jobkit.model.file_names import UNCONFIRMED_SUFFIX, is_plain, read_name, shown
from jobkit.model.manifest import Manifest, StoredFile
from jobkit.model.run import NODE_FOLDER_PREFIX, Run
from jobkit.runstore import choosing
from jobkit.runstore.history import read_record
from jobkit.storage.api import Storage
from jobkit.storage.pool import map_in_threads
from jobkit.storage.privacy import keep_private
from jobkit.units import some

PARALLEL_FILES = 8
_SEARCHED_OUTPUTS = 1000
_MANIFEST_NAME = re.compile(rf"(\d{{4,}}-\d{{11,}}-\d+(?:{re.escape(UNCONFIRMED_SUFFIX)})?)\.json")


class CheckpointStore:
    """The folder checkpoints/ of one run. An unconfirmed save's manifest has a name of its own."""

    def __init__(self, storage: Storage, run: Run) -> None:
        self._storage = storage
        self._run = run
        self.url = run.paths.checkpoints
        self._versions: dict[str, str] = {}  # of each manifest, by the last listing
        self._known: dict[tuple[str, str | None], Manifest | None] = {}

    def ids(self, since: str = "") -> list[str]:
        """The ids of the committed checkpoints, newest first: all, or those from the id `since` on."""
        return [name for name in self._names(since) if not name.endswith(UNCONFIRMED_SUFFIX)]

    def manifests(
        self, on_damaged: Callable[[str], None] = lambda problem: None, *, unconfirmed: bool = False
    ) -> list[Manifest]:
        """Every readable committed checkpoint, newest first, and on request the unconfirmed saves too."""
        names = self._names() if unconfirmed else self.ids()
        listed = set(names)  # a save may be confirmed a moment before its older manifest is removed
        names = [name for name in names if name.rpartition(UNCONFIRMED_SUFFIX)[0] not in listed]
        found = map_in_threads(functools.partial(self._read, on_damaged=on_damaged), names, PARALLEL_FILES)
        saves = self._upgraded([manifest for manifest in found if manifest])
        return [save for save in saves if save.whole or unconfirmed]

    def newest(self, since: str = "") -> Manifest | None:
        """What `latest` means, reading no more than it must. Saves before `since` are listed only if need be."""
        ids = self.ids(since)
        found: list[Manifest] = []
        for checkpoint in ids:
            manifest = self._read(checkpoint)
            if manifest is None:
                continue
            if _is_one_file_of_a_folder(manifest):
                return next(iter(choosing.latest(self.manifests())), None)
            found.append(manifest)
            if manifest.final or manifest.leads or not manifest.depth:
                return next(iter(choosing.latest(found)), None)
        return self.newest() if since else next(iter(choosing.latest(found)), None)

    def holds(self, url: str) -> bool:
        """Whether any save has a file at this URL."""
        manifests = self.manifests(unconfirmed=True)
        return any(url == self.file_url(file) for manifest in manifests for file in manifest.objects)

    def choose(self, selector: str) -> list[Manifest]:
        """What `latest`, `best`, a name or an id means, then what may stand in if that is damaged."""
        manifests = self.manifests(unconfirmed=True)
        if not manifests:
            raise NotFoundError(self.why_none())
        return choosing.choose(manifests, selector, self._run)

    def why_none(self) -> str:
        """Say that the run has no checkpoint, and which of its outputs were not taken for one."""
        news = f"Run {self._run.id} has no committed checkpoint."
        if not self._run.job.checkpoints.watch:
            return f"{news} 'checkpoints.watch' is off, so only jobkit.job.commit makes one."
        outputs = itertools.islice(self._storage.list(self._run.paths.output), _SEARCHED_OUTPUTS)
        files = [
            shown(info.key) for info in sorted(outputs, key=lambda info: -info.size) if not is_plain(info.key)
        ]
        if not files:
            return news
        return (
            f"{news} These outputs were not taken for saves: {some(files)}. "
            "If they are, name them in 'checkpoints.patterns'."
        )

    def fetch(self, manifest: Manifest, folder: Path, on_bytes: Callable[[int], None] | None = None) -> Path:
        """Download and verify a whole save under `folder`, and return the path of its entry there."""
        placed = places_of(manifest)
        self.download(placed, folder, on_bytes)
        entries = (place for place, file in placed.items() if file.path == manifest.entry)
        return inside(folder, next(entries, shown(manifest.entry)))

    def download(
        self, placed: dict[str, StoredFile], folder: Path, on_bytes: Callable[[int], None] | None = None
    ) -> None:
        """Download and verify each file to its place under `folder`. Links are made last."""

        def download(place: str) -> None:
            file = placed[place]
            target = inside(folder, place)
            self._storage.download_file(self.file_url(file), target, sha256=file.sha256, on_bytes=on_bytes)
            keep_private(target, file.private)

        map_in_threads(download, [place for place in placed if placed[place].link is None], PARALLEL_FILES)
        for place, file in placed.items():
            if file.link is not None:
                make_link(folder, place, file.link)

    def verify(self, manifest: Manifest) -> str:
        """Read every file without storing it, and return what is wrong, or nothing."""
        try:
            for file in manifest.objects:
                digest = hashlib.sha256()
                with self._storage.open(self.file_url(file)) as stream:
                    for block in iter(functools.partial(stream.read, 1 << 20), b""):
                        digest.update(block)
                if digest.hexdigest() != file.sha256:
                    return f"{file.path} does not match its digest."
        except (CorruptError, NotFoundError) as error:
            return str(error)
        return ""

    def publish(self, manifest: Manifest) -> None:
        """Write the manifest of files that are already stored."""
        self._storage.write_bytes(self.manifest_url(manifest), records.dump(manifest))

    def retract(self, manifest: Manifest) -> None:
        """Delete a manifest. Do this before deleting its files, so that no manifest outlives them."""
        self._storage.delete(self.manifest_url(manifest))

    def manifest_url(self, manifest: Manifest) -> str:
        """Where a manifest lies."""
        return f"{self.url}/{manifest.id}{'' if manifest.whole else UNCONFIRMED_SUFFIX}.json"

    def file_url(self, file: StoredFile) -> str:
        """Where a member's bytes lie."""
        return f"{self.url}/{file.key}"

    def _names(self, since: str = "") -> list[str]:
        objects = [*self._storage.list(self.url, since)] if since else self._storage.list_folder(self.url)[1]
        objects = [info for info in objects if info.size]  # a node that cannot delete empties the manifest
        matches = (_MANIFEST_NAME.fullmatch(info.key) for info in objects)
        self._versions = {match[1]: info.version for match, info in zip(matches, objects) if match}
        return sorted(self._versions, reverse=True)

    def _read(self, name: str, on_damaged: Callable[[str], None] = lambda problem: None) -> Manifest | None:
        """None if it is damaged, or if retention has just removed it."""
        version = name, self._versions.get(name)
        if version not in self._known:
            try:
                self._known[version] = read_record(self._storage, Manifest, f"{self.url}/{name}.json")
            except CorruptError as error:
                on_damaged(str(error))
        return self._known.get(version)

    def _upgraded(self, manifests: list[Manifest]) -> list[Manifest]:
        """Join the manifests that release 0.1.0 wrote for each file of a folder such as checkpoint-500."""
        folders: dict[str, list[Manifest]] = {}
        for manifest in filter(_is_one_file_of_a_folder, manifests):
            folders.setdefault(read_name(manifest.entry).folder, []).append(manifest)
        joined = [_joined(folder, parts) for folder, parts in folders.items()]
        families = {save.id: {read_name(file.path).family for file in save.files} for save in joined}
        joined = [
            dataclasses.replace(save, whole=not any(families[save.id] < other for other in families.values()))
            for save in joined
        ]
        others = [manifest for manifest in manifests if not _is_one_file_of_a_folder(manifest)]
        return sorted([*joined, *others], key=lambda manifest: manifest.id, reverse=True)


def places_of(manifest: Manifest) -> dict[str, StoredFile]:
    """Where each file of a pulled save goes. Under a contested path, higher nodes' go to @node1/ and so on."""
    placed: dict[str, StoredFile] = {}
    for file in sorted(manifest.files, key=lambda file: file.node):
        choices = [shown(file.path), file.path, f"{NODE_FOLDER_PREFIX}{file.node}/{file.path}"]
        placed[next(place for place in choices if place not in placed)] = file
    return placed


def make_link(folder: Path, place: str, target: str) -> None:
    """Make a stored link under `folder`. One that leads out of it means nothing on this machine."""
    link = inside(folder, place)
    root = os.path.realpath(folder)
    if f"{os.path.realpath(link.parent / target)}/".startswith(f"{root}/") and (
        f"{os.path.realpath(link.parent)}/".startswith(f"{root}/")
    ):
        link.parent.mkdir(parents=True, exist_ok=True)
        if link.is_symlink():
            link.unlink()
        if not link.exists():
            link.symlink_to(target)


def inside(folder: Path, relative: str) -> Path:
    """Join a path that came from the bucket, refusing one that would leave `folder`."""
    if PurePath(relative).anchor or ".." in PurePath(relative).parts:
        raise CorruptError(f"The stored path '{relative}' leads outside its folder.")
    return folder / relative


def split_run_url(url: str) -> tuple[str, str]:
    """The run and the checkpoint selector of run://RUN/SELECTOR."""
    run_id, _, selector = url[len("run://") :].partition("/")
    return run_id, selector.strip("/") or "latest"


def _is_one_file_of_a_folder(manifest: Manifest) -> bool:
    return not manifest.depth and not manifest.exact and bool(read_name(manifest.entry).folder)


def _joined(folder: str, newest_first: Sequence[Manifest]) -> Manifest:
    files = {
        (part.node, file.path): dataclasses.replace(file, node=part.node)
        for part in reversed(newest_first)
        for file in part.files
    }
    return dataclasses.replace(
        newest_first[0],
        name=folder,
        entry=folder,
        step=read_name(f"{folder}/").step,
        metrics={name: value for part in newest_first for name, value in part.metrics.items()},
        files=list(files.values()),
        has_state=any(read_name(path).is_optimizer for _, path in files),
    )
