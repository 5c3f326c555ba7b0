"""Where a sync writes on this machine: a path that the user chose or, with `cache_target`, a dataset in the cache.

A `Target` decides which folder that is. A `Destination` is the folder itself, with its ledger and scratch space.
"""

from __future__ import annotations

import dataclasses
import errno
import glob
import json
import os
import shutil
import stat
import time
from contextlib import contextmanager, nullcontext, suppress
from typing import Collection, Container, Iterable, Iterator

from jobkit import system
from jobkit.errors import StagingError, UsageError
from jobkit.staging.cache import datasets
from jobkit.staging.disk_names import DiskNames
from jobkit.staging.ledger import FOLDER, FOUND, SHARED, Ledger, entry_for, is_same_file
from jobkit.staging.listing import Listing
from jobkit.staging.locks import try_lock_folder
from jobkit.staging.names import is_within, refuse_broken_link
from jobkit.staging.options import Outcome, SyncOptions, short_digest
from jobkit.storage.disk import TEMPORARY_PREFIX, remove_tree
from jobkit.storage.store import EXECUTABLE, is_private

OTHER_CACHE_WAIT = 600.0
# The ledger's key for the time of the newest object that the folder has been compared with.
LAST_STORED = "\0stored"


class Destination:
    """A local folder that a sync writes to. It may also hold the user's files, and those of other sources.

    `state` is the folder with its lock and records. With `delete`, whatever is in the way is removed.
    """

    def __init__(self, folder: str, ledger: str, state: str, *, in_cache: bool, delete: bool) -> None:
        self.folder = folder
        self.root = system.slashed_folder(folder)
        self.ledger = Ledger(ledger)
        self.in_cache = in_cache
        self.is_lent = self.is_lent_to_another = False  # a copy in the cache that is in use must not change
        self.outdated_ledgers: list[str] = []  # of this source when it was split in another way
        self._state = state
        self._delete = delete
        self._scratch: str | None = None

    def entries(self) -> dict[str, str]:
        """Return the ledger's entries, together with those of the ledgers that it replaces."""
        entries = self.ledger.load(self.folder)
        for ledger in self.outdated_ledgers:
            entries = {**Ledger(ledger).load(self.folder), **entries}
        if len(self.outdated_ledgers) > 1:
            entries[SHARED] = FOLDER
        return entries

    def tidy_ledger(self, entries: dict[str, str]) -> None:
        """Make the ledger the one record of what `entries` returned."""
        if self.outdated_ledgers:
            self.ledger.rewrite(entries.items())
        else:
            self.ledger.tidy(entries)
        for ledger in self.outdated_ledgers:
            for suffix in ("", ".intents", ".share"):
                remove_tree(ledger + suffix)

    def is_empty(self) -> bool:
        """Say whether the folder is empty or missing."""
        try:
            with os.scandir(self.folder) as entries:
                return next(entries, None) is None
        except FileNotFoundError:
            return True

    def status(self, path: str) -> os.stat_result | None:
        """Return the status of a path in the folder without following a link, or None if it is missing."""
        try:
            return os.lstat(self.root + path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def is_intact(self, entry: str, status: os.stat_result, version: str) -> bool:
        """Say whether a ledger entry proves that a file is this version and has not been touched since."""
        return bool(version) and entry.lstrip(FOUND) == entry_for(status, version)

    def mend_mode(self, path: str, status: os.stat_result, marks: str, is_untouched: bool) -> os.stat_result:
        """Give a file whose content is right the mode that `marks`, the end of a version, tell.

        It loses its execute bits only if the user cannot have set them.
        """
        mode = wanted = stat.S_IMODE(status.st_mode)
        if self.in_cache or is_untouched:
            wanted = mode & ~0o111 | 0o600
        if is_private(marks):
            wanted &= 0o700
        if marks.endswith(EXECUTABLE):
            wanted |= (wanted & 0o444) >> 2
        if wanted == mode or self.is_lent or not system.HAS_MODES:
            return status
        with suppress(PermissionError):  # some disks have no modes
            os.chmod(self.root + path, wanted)
        return os.lstat(self.root + path)

    def record(self, path: str, version: str) -> os.stat_result:
        """Note in the ledger that a file is now this version, and return its status."""
        status = os.lstat(self.root + path)
        self.ledger.record(path, entry_for(status, version))
        return status

    def make_folders(self, paths: Iterable[str]) -> None:
        """Create folders, which are given parents first, without going through any link."""
        for path in paths:
            try:
                os.mkdir(self.root + path)
            except FileExistsError:
                if not os.path.isdir(self.root + path):
                    self.clear_way(path)
                    os.mkdir(self.root + path)
                elif os.path.islink(self.root + path) and not self._holds(path):
                    raise StagingError(
                        f"{self.root}{path} links out of {self.folder}, and jobkit "
                        "writes nothing outside its destination. Remove the link, or sync that folder by itself."
                    ) from None
                elif os.path.islink(self.root + path):  # two of the source's folders could land in one
                    self.clear_way(path)
                    os.mkdir(self.root + path)

    def inward_links(self, paths: Iterable[str]) -> list[str]:
        """Return those of `paths` that are links to somewhere else in this folder."""
        return [path for path in paths if os.path.islink(self.root + path) and self._holds(path)]

    def record_listing(self, listing: Listing) -> None:
        """Note in the ledger the source's folders, and how new its objects were."""
        self.record_folders(listing.markers)
        self.ledger.record_all([(LAST_STORED, f"0 0 0 {listing.last_stored}")])

    def record_folders(self, paths: Iterable[str]) -> None:
        """Note in the ledger that these folders came from the source."""
        self.ledger.record_all((path + "/", FOLDER) for path in paths)

    def clear_way(self, path: str) -> None:
        """Remove a file or link where the source has a folder, or the reverse. Refuse without --delete."""
        if not (self._delete or self.in_cache):
            kind = "link" if os.path.islink(self.root + path) else "file"
            raise StagingError(
                f"{self.root}{path} is in the way: one side has a {kind} there and the other a folder. "
                "Move it, or pass --delete."
            )
        remove_tree(self.root + path)

    def removable(self, stale: dict[str, str], *, is_share: bool) -> list[str]:
        """Return the files that left the source and may go: nobody edited them, and no other source has them."""
        # A file that left the source is gone under every pattern, but one that left a share may be in another.
        same_source = self.ledger.path.rpartition("-")[0] + "-"
        claimed = {
            path
            for ledger, path, _ in self.recorded_by_others(stale)
            if is_share or not ledger.startswith(same_source)
        }
        paths = []
        for path, entry in stale.items():
            status = None if path in claimed or "\0" in path else self.status(path)
            if status and (path.endswith("/") or self.in_cache or is_same_file(entry, status)):
                paths.append(path)
        return paths

    def remove(self, paths: Iterable[str], keep_folders: Container[str]) -> int:
        """Remove files, "folders/" if they are empty, and the folders that this empties. Count the files."""
        removed, folders = 0, set()
        for path in paths:
            folder, _, name = path.rpartition("/")
            if folder not in folders and not self._holds(folder):
                continue
            folders.add(folder)
            if name:
                with suppress(FileNotFoundError, IsADirectoryError):
                    system.unlink(self.root + path)
                    removed += 1
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):
                while folder and folder not in keep_folders:
                    os.rmdir(self.root + folder)
                    folder = folder.rpartition("/")[0]
        return removed

    def walk(self, folder: str = "") -> Iterator[str]:
        """Yield the files, links and "folders/" below `folder`, without following links."""
        with suppress(FileNotFoundError):
            for entry in list(os.scandir(self.root + folder)):
                if entry.name.startswith(TEMPORARY_PREFIX):
                    continue
                if entry.is_dir(follow_symlinks=False):
                    yield f"{folder}{entry.name}/"
                    yield from self.walk(f"{folder}{entry.name}/")
                else:
                    yield folder + entry.name

    def recorded_by_others(self, paths: Collection[str]) -> Iterator[tuple[str, str, str]]:
        """Yield (ledger, path, entry) for each of `paths` that another sync put here, even from a nested DEST."""
        here = system.slashed_folder(os.path.realpath(self.folder))
        for state in [] if self.in_cache or not paths else datasets.subfolders(os.path.dirname(self._state)):
            about = datasets.read_record(state)
            if about is None or os.path.basename(state) != datasets.target_name(about.path):
                continue
            if not (is_within(about.path, here[:-1]) or is_within(here, about.path)):
                continue
            there = system.slashed_folder(
                about.path if os.path.isdir(about.path) else os.path.dirname(about.path)
            )
            for name in os.listdir(state):
                ledger = os.path.join(state, name)
                if name.endswith(".ledger") and ledger not in (self.ledger.path, *self.outdated_ledgers):
                    for path, entry in Ledger(ledger).load(there).items():
                        full = there + path
                        if full.startswith(here) and full[len(here) :] in paths:
                            yield ledger, full[len(here) :], entry

    def adopt_tree(self, tree: str, folder: str) -> None:
        """Move a private tree in, whole folders at a time where they are new. Links are never followed."""
        for entry in list(os.scandir(tree)):
            path, is_folder = folder + entry.name, entry.is_dir(follow_symlinks=False)
            status = self.status(path)
            if status is not None and is_folder != stat.S_ISDIR(status.st_mode):
                self.clear_way(path)
            elif status is not None and is_folder:
                self.adopt_tree(entry.path, path + "/")
                continue
            system.replace(entry.path, self.root + path)

    def scratch(self, name: str) -> str:
        """Return a folder for unfinished files on this file system, outside this folder if possible."""
        if self._scratch is None:
            self._scratch = self._choose_scratch()
        path = os.path.join(self._scratch, name)
        os.makedirs(path, exist_ok=True)
        return path

    def empty_scratch(self, name: str) -> str:
        """Return a scratch folder with nothing left in it from an earlier try."""
        remove_tree(self.scratch(name))
        return self.scratch(name)

    def resumable_bytes(self) -> int:
        """Return the space that the parts of an interrupted download take already."""
        return datasets.disk_usage(self.scratch("parts"))[0]

    def clean_up(self, keep: str | None = None) -> None:
        """Remove the scratch folders, an earlier try's too, except `keep` if it holds something."""
        if keep is None:
            remove_tree(os.path.join(self._state, "scratch"))
        with suppress(FileNotFoundError):
            scratch = self._scratch or self._inner_scratch()
            for name in os.listdir(scratch):
                if name != keep:
                    shutil.rmtree(os.path.join(scratch, name), ignore_errors=True)
            for folder in (os.path.join(scratch, keep or ""), scratch):
                with suppress(OSError):
                    os.rmdir(folder)

    def _choose_scratch(self) -> str:
        outer = os.path.join(self._state, "scratch")
        if self.in_cache:
            return outer
        status = os.stat(self.folder)
        # Files take their group from a set-gid folder only if they are born in it.
        if status.st_dev != os.stat(self._state).st_dev or status.st_mode & stat.S_ISGID:
            return self._inner_scratch()
        try:
            os.rename(os.path.join(self._state, "nothing"), self.root + TEMPORARY_PREFIX)
        except OSError as error:
            if error.errno == errno.EXDEV:  # one device, mounted twice
                return self._inner_scratch()
        return outer

    def _inner_scratch(self) -> str:
        # Nodes that share this folder have the same cache path, but not the same host name.
        return self.root + TEMPORARY_PREFIX + short_digest(self._state, system.host_name())

    def _holds(self, path: str) -> bool:
        return is_within(os.path.realpath(self.root + path), os.path.realpath(self.folder))


class Target:
    """Decides which folder a sync writes to, and who may use it meanwhile and afterwards."""

    state: str

    def names(self) -> DiskNames:
        """Return the names that the folder can hold."""
        raise NotImplementedError

    def open(self, listing: Listing) -> Destination:
        """Return the folder as it is, without writing anything."""
        raise NotImplementedError

    def instead_of(self, lent: Destination, listing: Listing) -> Destination:
        """Return a folder that may be changed, since `lent` is in use."""
        raise NotImplementedError

    def remove_leftovers(self, dest: Destination, entries: Container[str]) -> None:
        """Remove what the folder's last user has added, where that must not reach the next."""

    def for_writing(self, dest: Destination) -> None:
        """Prepare the folder to be changed."""
        os.makedirs(dest.folder, exist_ok=True)

    def complete(self, dest: Destination, outcome: Outcome) -> None:
        """Note that the folder now matches its source."""

    @contextmanager
    def exclusive(self, dest: Destination, listing: Listing) -> Iterator[None]:
        """Keep out writers that the barrier cannot see."""
        yield

    def claim(self, outcome: Outcome) -> bool:
        """Take hold of a finished copy for this process. Return False if it is gone."""
        return os.path.exists(outcome.path)

    def release(self) -> None:
        """Give up what `claim` took."""


class PathTarget(Target):
    """A file or folder that the user chose. `path` is absolute, and keeps a final slash if it was typed."""

    def __init__(self, root: str, source: str, path: str, options: SyncOptions) -> None:
        self._source, self._path, self._options = source, path, options
        self._real_path = os.path.realpath(path)
        self.state = datasets.state_folder(root, self._real_path)
        self._share: list[object] = []  # the source, the patterns and the number of shares

    def names(self) -> DiskNames:
        return DiskNames.of(self._path, [self._path])

    def open(self, listing: Listing) -> Destination:
        folder = os.path.normpath(self._path)
        is_folder = self._path.endswith("/") or os.path.isdir(folder)
        if os.path.exists(folder) and not (os.path.isdir(folder) or os.path.isfile(folder)):
            raise UsageError(f"{folder} is a device or a pipe. DEST must be a file or a folder.")
        if listing.name and not self._options.extract and not is_folder:
            folder, name = os.path.split(folder)
            listing.rename(name)
        refuse_broken_link(folder)
        if not os.path.isdir(datasets.nearest_existing(folder)):
            raise UsageError(
                f"{datasets.nearest_existing(folder)} is a file, and {self._source} needs a folder there. "
                "Move that file, or choose another DEST."
            )
        source = short_digest(self._source.rstrip("/"), self._options.extract, bool(listing.name))
        # Unpacking the same archives in another way replaces what they gave before.
        chosen = dataclasses.replace(self._options, nested=False, encoding=None)
        ledger = os.path.join(self.state, f"{source}-{short_digest(chosen.describe())}.ledger")
        dest = Destination(folder, ledger, self.state, in_cache=False, delete=self._options.delete)
        self._share = [
            source,
            dataclasses.replace(chosen, split=None).describe(),
            (chosen.split or (0, 1))[1],
        ]
        for note in glob.glob(f"{glob.escape(self.state)}/{source}-*.share"):
            with suppress(ValueError), open(note, encoding="ascii") as file:
                *files, shares = json.load(file)
                if files == self._share[:2] and shares != self._share[2]:
                    dest.outdated_ledgers.append(note[: -len(".share")])
        return dest

    @contextmanager
    def exclusive(self, dest: Destination, listing: Listing) -> Iterator[None]:
        """Take turns with nodes that share the folder but not the cache.

        This saves a second copy and no more: two writers are safe, since every file arrives by rename.
        """
        datasets.write_record(self.state, datasets.CacheRecord(self._source, path=self._real_path))
        with open(dest.ledger.path + ".share", "w", encoding="ascii") as note:
            json.dump(self._share, note)
        os.makedirs(dest.folder, exist_ok=True)
        if self._options.split or (listing.name and not self._options.extract):
            yield
            return
        deadline = time.monotonic() + OTHER_CACHE_WAIT
        lock = try_lock_folder(dest.folder)
        while lock is None and time.monotonic() < deadline:
            listing.meter.show_waiting(None)
            time.sleep(0.05)
            lock = try_lock_folder(dest.folder)
        with lock or nullcontext():
            yield
