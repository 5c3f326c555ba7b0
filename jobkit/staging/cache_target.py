"""A dataset in the cache as the target of a sync: which copy a run gets, and how that is made clean.

A lone run borrows the one copy, and the next sync mends what it did there. A run that comes meanwhile gets
a copy of its own, made from the files that are still untouched.

The files lie one folder down in the copy, so that what a script writes beside them, such as "$DATA.index" or
"$DATA/../meta", is in the copy too.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from contextlib import suppress
from typing import Container

from jobkit import system
from jobkit.staging.cache import datasets, loans
from jobkit.staging.cache.space import DiskSpace, on_disk
from jobkit.staging.destination import LAST_STORED, Destination, Target
from jobkit.staging.disk_names import DiskNames
from jobkit.staging.ledger import ARCHIVE, entry_for, is_same_file, version_of
from jobkit.staging.listing import Listing
from jobkit.staging.locks import Lock, try_lock
from jobkit.staging.options import Outcome, SyncOptions, short_digest
from jobkit.storage.disk import remove_tree
from jobkit.storage.pool import Pool

_OWN_NAME = re.compile(
    r"lock|heartbeat|scratch|trash|about\.json(\.new)?|[0-9a-f]{12}\.status"
    r"|v[0-9]+(\.(lock|loan|ledger(\.intents|\.new)?|caller-.*))?"
)


def dataset_folder(root: str, source: str, options: SyncOptions) -> str:
    """Return the folder that holds the copies of a dataset, with their records."""
    last_name = source.rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^\w.-]+", "_", last_name, flags=re.ASCII)[:40].lstrip(".")
    return os.path.join(
        datasets.data_folder(root), f"{name}-{short_digest(source.rstrip('/'), options.describe())}"
    )


class CacheTarget(Target):
    """Lends a copy of a dataset to one borrower."""

    def __init__(self, root: str, source: str, options: SyncOptions, borrower: loans.Borrower) -> None:
        self._root, self._source, self._options, self._borrower = root, source, options, borrower
        self.state = dataset_folder(root, source, options)
        self._reading: Lock | None = None

    def names(self) -> DiskNames:
        return DiskNames.of(self.state, list(map(datasets.files_folder, self._copies())))

    def open(self, listing: Listing) -> Destination:
        copies = self._copies() or [self._new_copy()]
        lent = [copy for copy in copies if os.path.isdir(copy) and loans.is_lent(copy)]
        own = [copy for copy in lent if self._is_ours(copy)]
        copy = (own or [copy for copy in copies if copy not in lent] or lent)[-1]
        dest = self._destination(copy)
        dest.is_lent, dest.is_lent_to_another = copy in lent, copy in lent and not own
        return dest

    def instead_of(self, lent: Destination, listing: Listing) -> Destination:
        idle = [copy for copy in self._copies() if not loans.is_lent(copy)]
        return self._destination(idle[-1]) if idle else self._duplicate(lent, listing)

    def remove_leftovers(self, dest: Destination, entries: Container[str]) -> None:
        if _clear_around(dest):
            _remove_unrecorded(dest.root, "", entries)
        strays = [name for name in os.listdir(self.state) if not _OWN_NAME.fullmatch(name)]
        if strays and not any(map(loans.is_lent, self._copies())):
            for name in strays:
                remove_tree(os.path.join(self.state, name))

    def for_writing(self, dest: Destination) -> None:
        self._drop_idle_copies(dest)
        loans.lend(_copy_of(dest), loans.Borrower(""))
        datasets.write_record(
            self.state, datasets.CacheRecord(self._source, self._options.describe(), dest.folder)
        )
        super().for_writing(dest)

    def complete(self, dest: Destination, outcome: Outcome) -> None:
        self._drop_idle_copies(dest)
        if not dest.is_lent or (self._borrower.lock and not loans.outlasts_its_process(_copy_of(dest))):
            loans.lend(_copy_of(dest), self._borrower)
        selection = self._options.describe()
        about = datasets.CacheRecord(
            self._source, selection, outcome.path, outcome.files, outcome.bytes, complete=True
        )
        if about != datasets.read_record(self.state):
            datasets.write_record(self.state, about)

    def claim(self, outcome: Outcome) -> bool:
        copy = datasets.copy_holding(self.state, outcome.path)
        if not (self._is_ours(copy) and super().claim(outcome)):
            return False
        self._reading = try_lock(copy + ".lock", shared=True)
        os.utime(os.path.join(self.state, datasets.RECORD))
        return self._reading is not None

    def release(self) -> None:
        if self._reading is not None:
            self._reading.release()

    def _is_ours(self, copy: str) -> bool:
        return loans.last_borrower(copy).is_with(self._borrower)

    def _copies(self) -> list[str]:
        return [os.path.join(self.state, f"v{number}") for number in datasets.versions(self.state)]

    def _new_copy(self) -> str:
        """Name a copy to come. A borrower that has deleted or moved its own still has that name."""
        number = max(datasets.versions(self.state), default=0) + 1
        while os.path.exists(f"{self.state}/v{number}.lock") and loans.is_lent(f"{self.state}/v{number}"):
            number += 1
        return f"{self.state}/v{number}"

    def _destination(self, copy: str) -> Destination:
        return Destination(
            datasets.files_folder(copy), copy + ".ledger", self.state, in_cache=True, delete=False
        )

    def _drop_idle_copies(self, keep: Destination) -> None:
        others = [n for n in datasets.versions(self.state) if f"v{n}" != os.path.basename(_copy_of(keep))]
        datasets.drop_versions(self.state, others)

    def _duplicate(self, lent: Destination, listing: Listing) -> Destination:
        """Copy what is still wanted and untouched. Hard links would carry one run's writes to the other."""
        listing.finish()
        recorded = lent.ledger.load()
        entries = {
            path: entry
            for path, entry in recorded.items()
            if path == LAST_STORED or version_of(entry).startswith("archive:")
        }
        for path, _, version in listing.rows:
            if path in recorded and version_of(recorded[path]) == version:
                entries[path] = recorded.pop(path)
        files = [path for path in entries if not path.startswith(ARCHIVE) and not path.endswith("/")]
        size = sum(on_disk(int(entries[path].split()[0])) for path in files)
        DiskSpace(self.state, self._root, listing.meter).require(
            size, len(files), f"a second copy of {self._source}, while another run has the first,"
        )
        tree = os.path.join(lent.empty_scratch("copy"), "")
        for folder in {path.rpartition("/")[0] for path in entries if not path.startswith(ARCHIVE)}:
            os.makedirs(tree + folder, exist_ok=True)

        def copy_file(path: str) -> None:
            entry, status = entries[path], lent.status(path)
            if status is None or not is_same_file(entry, status):
                return
            with suppress(FileNotFoundError, PermissionError):
                shutil.copy(lent.root + path, tree + path, follow_symlinks=False)
                # Otherwise the old entry stays. It does not fit the new file, whose content is then checked.
                if lent.is_intact(entry, os.lstat(lent.root + path), version_of(entry)):
                    entries[path] = entry_for(os.lstat(tree + path), version_of(entry))
            listing.meter.add(status.st_size, 1)

        listing.meter.begin("copying", len(files), size)
        with Pool(4) as pool:
            for path in files:
                pool.submit(copy_file, path)
        copy = self._destination(self._new_copy())
        copy.ledger.rewrite(entries.items())
        remove_tree(_copy_of(copy))
        os.mkdir(_copy_of(copy))
        os.rename(tree, copy.folder)
        return copy


def _copy_of(dest: Destination) -> str:
    return os.path.dirname(dest.folder)


def _clear_around(dest: Destination) -> bool:
    """Leave nothing in a copy but the folder of its files, and say whether there is one."""
    copy = _copy_of(dest)
    if not _is_real_folder(copy):
        remove_tree(copy)
        return False
    os.chmod(copy, os.stat(copy).st_mode | stat.S_IRWXU)
    if not os.path.lexists(dest.folder):  # release 0.1.0 put the files in the copy itself
        aside = dest.empty_scratch("aside")
        os.rename(copy, aside)
        os.mkdir(copy)
        os.rename(aside, dest.folder)
    for path in [os.path.join(copy, name) for name in os.listdir(copy)]:
        if path != dest.folder or not _is_real_folder(path):
            remove_tree(path)
    return os.path.isdir(dest.folder)


def _is_real_folder(path: str) -> bool:
    """A script may have left a link in a folder's place, and what that leads to is not the cache's."""
    return os.path.isdir(path) and not os.path.islink(path)


def _remove_unrecorded(root: str, folder: str, entries: Container[str]) -> bool:
    """Remove all below `folder` that jobkit did not put there, and say whether anything is left."""
    mode = os.stat(root + folder).st_mode
    if mode & stat.S_IRWXU != stat.S_IRWXU:
        os.chmod(root + folder, mode | stat.S_IRWXU)
    is_needed = folder in entries
    for entry in list(os.scandir(root + folder)):
        path = folder + entry.name
        if not entry.is_dir(follow_symlinks=False):
            is_ours, remove = path in entries, system.unlink
        else:
            is_ours, remove = _remove_unrecorded(root, path + "/", entries), os.rmdir
        if not is_ours:
            remove(root + path)
        is_needed = is_needed or is_ours
    return is_needed
