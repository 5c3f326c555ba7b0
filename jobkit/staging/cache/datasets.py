"""The datasets that a node keeps between runs: where they are, and how they are listed and evicted.

<root>/jobkit/data/<name>/v1/     a copy of a dataset; a run that finds it lent gets v2 (see `cache_target`)
<root>/jobkit/targets/<digest>/   records about a destination outside the cache
"""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Sequence

from jobkit import system
from jobkit.errors import CorruptError, NewerFormatError, UsageError, did_you_mean
from jobkit.model import records
from jobkit.staging.cache import loans
from jobkit.staging.locks import lock_if_free
from jobkit.staging.names import refuse_broken_link
from jobkit.staging.options import short_digest
from jobkit.storage.disk import make_private_folder, remove_tree
from jobkit.storage.location import parse

PLATFORM_CACHE = "/cache"
RECORD = "about.json"


@dataclass(frozen=True)
class CacheRecord:
    """Describes a dataset in the cache, or a destination outside it. Its file's time is the last use."""

    source: str
    selection: str = ""
    path: str = ""
    files: int = 0
    bytes: int = 0
    complete: bool = False


class CachedDataset(NamedTuple):
    """One dataset, as `jobkit cache list` shows it."""

    folder: str
    about: CacheRecord
    size: int
    last_used: float
    in_use: bool


def cache_root() -> Path:
    """Return JOBKIT_CACHE, else /cache where it is writable, else the user's cache folder."""
    if os.environ.get("JOBKIT_CACHE"):
        return _own_part(os.path.abspath(os.path.expanduser(os.environ["JOBKIT_CACHE"])))
    if (
        system.LINUX
        and os.path.isdir(PLATFORM_CACHE)
        and _can_write(os.path.join(_own_part(PLATFORM_CACHE), "jobkit"))
    ):
        return _own_part(PLATFORM_CACHE)
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(user_cache) and _can_write(os.path.join(user_cache, "jobkit")):
        return Path(user_cache)
    # A container may have no home.
    temporary = Path(os.environ.get("TMPDIR") or "/tmp", f"jobkit-cache-{system.user_id()}")
    make_private_folder(temporary)
    return temporary


def _own_part(root: str) -> Path:
    """Return `root` or, if another user was there first, a folder of this user's inside it."""
    with suppress(OSError):
        if os.stat(os.path.join(root, "jobkit")).st_uid != system.user_id():
            own = Path(root, f"jobkit-user-{system.user_id()}")
            make_private_folder(own)
            return own
    return Path(root)


def make_private(root: str) -> None:
    """Keep other users out of the datasets and the unfinished files, which may be copies of private ones."""
    for folder in (data_folder(root), targets_folder(root)):
        refuse_broken_link(folder)
        make_private_folder(folder)


def copy_holding(dataset: str, path: str) -> str:
    """Return the copy of a dataset that is or holds `path`."""
    return os.path.join(dataset, os.path.relpath(path, dataset).partition(os.sep)[0])


def files_folder(copy: str) -> str:
    """Return the folder in a copy that holds the files. It has the dataset's name."""
    return os.path.join(copy, os.path.basename(os.path.dirname(copy)))


def data_folder(root: str) -> str:
    """Return the folder that holds the cached datasets."""
    return os.path.join(root, "jobkit", "data")


def targets_folder(root: str) -> str:
    """Return the folder that holds the records of destinations outside the cache."""
    return os.path.join(root, "jobkit", "targets")


def target_name(dest: str) -> str:
    """Name a destination's records. The sandbox counts too, since two sandboxes can use the same path."""
    return short_digest(dest.rstrip("/"), os.environ.get("JOBKIT_SANDBOX", ""))


def state_folder(root: str, dest: str) -> str:
    """Return the folder for the lock and records of a destination outside the cache: a real path or a URL."""
    return os.path.join(targets_folder(root), target_name(dest))


def list_datasets(root: str) -> list[CachedDataset]:
    """Return the datasets in the cache, least recently used first."""
    found = []
    for folder in _dataset_folders(root):
        with suppress(FileNotFoundError, NewerFormatError):
            record = os.path.join(folder, RECORD)
            last_used = os.stat(record if os.path.exists(record) else folder).st_mtime
            about = read_record(folder)
            if about is None and not versions(folder):
                continue  # all that a request for a missing source leaves is its error
            size = about.bytes * len(versions(folder)) if about and about.complete else disk_usage(folder)[0]
            found.append(CachedDataset(folder, about or CacheRecord("?"), size, last_used, _in_use(folder)))
    return sorted(found, key=lambda dataset: dataset.last_used)


def evict(folder: str) -> bool:
    """Remove a dataset, and say whether it is gone. Versions that are being read stay."""
    with lock_if_free(os.path.join(folder, "lock")) as is_held:
        if not is_held or drop_versions(folder, versions(folder)):
            return False
        _remove_state(folder)
        return True


def drop_versions(folder: str, numbers: list[int]) -> list[int]:
    """With the dataset's lock held, remove these versions. Return those that are being read."""
    kept = []
    for number in numbers:
        path = os.path.join(folder, f"v{number}")
        with lock_if_free(path + ".lock") as is_held:
            if not is_held or loans.outlasts_its_process(path):
                kept.append(number)
                continue
            trash = os.path.join(folder, "trash")
            remove_tree(trash)
            os.rename(path, trash)  # so that a kill leaves no half of a version
            for suffix in (".ledger", ".ledger.intents", ".loan", ".lock"):
                remove_tree(path + suffix)
            remove_tree(trash)
    return kept


def _forget_vanished(root: str) -> None:
    """Drop the records of destinations that no longer exist, and of requests that brought no data."""
    for folder in _dataset_folders(root):
        if not versions(folder):
            evict(folder)
    for folder in subfolders(targets_folder(root)):
        with suppress(NewerFormatError):
            about = read_record(folder)
            if about is None or "://" in about.path or os.path.lexists(about.path):
                continue
            with lock_if_free(os.path.join(folder, "lock")) as is_held:
                if is_held:
                    _remove_state(folder)


def _remove_state(folder: str) -> None:
    """Remove a folder of records. Its lock goes last, since from then on another process may use the folder."""
    for name in os.listdir(folder):
        if name != "lock":
            remove_tree(os.path.join(folder, name))
    os.unlink(os.path.join(folder, "lock"))
    with suppress(OSError):
        os.rmdir(folder)


def versions(folder: str) -> list[int]:
    """Return the numbers of a dataset's versions, oldest first."""
    names = map(os.path.basename, subfolders(folder))
    return sorted(int(name[1:]) for name in names if re.fullmatch(r"v[0-9]+", name))


def read_record(folder: str) -> CacheRecord | None:
    """Read the record in `folder`, or return None if it is missing or damaged."""
    path = os.path.join(folder, RECORD)
    try:
        return records.load(CacheRecord, Path(path).read_bytes(), path)
    except (FileNotFoundError, CorruptError):
        return None


def write_record(folder: str, about: CacheRecord) -> None:
    """Replace the record in `folder` in one step."""
    path = os.path.join(folder, RECORD)
    Path(path + ".new").write_bytes(records.dump(about))
    system.replace(path + ".new", path)


def disk_usage(folder: str) -> tuple[int, int]:
    """Return the bytes and inodes used below `folder`, counting hard links once."""
    seen: dict[int, int] = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                status = os.lstat(os.path.join(parent, name))
                seen[status.st_ino] = system.used_bytes(status)
    return sum(seen.values()), len(seen)


def subfolders(folder: str) -> list[str]:
    """Return the paths of the folders in `folder`, which may be missing."""
    try:
        return [entry.path for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def nearest_existing(path: str) -> str:
    """Return `path` if it exists, or else its closest parent that does."""
    while not os.path.exists(path) and path != os.path.dirname(path):  # a drive may be missing
        path = os.path.dirname(path)
    return path


def _dataset_folders(root: str) -> list[str]:
    """List the datasets' folders. They are known by their names, since a user may keep others in jobkit/data."""
    return [folder for folder in subfolders(data_folder(root)) if re.search(r"-[0-9a-f]{12}\Z", folder)]


def _can_write(path: str) -> bool:
    return os.access(nearest_existing(path), os.W_OK | os.X_OK)


def _in_use(folder: str) -> bool:
    with lock_if_free(os.path.join(folder, "lock")) as is_held:
        return not is_held or any(loans.is_lent(f"{folder}/v{number}") for number in versions(folder))


class Pruned(NamedTuple):
    """The datasets that `prune` removed, and those that it left because they are in use."""

    removed: list[CachedDataset]
    in_use: list[CachedDataset]

    @property
    def freed_bytes(self) -> int:
        return sum(dataset.size for dataset in self.removed)


def prune(
    root: str,
    *,
    sources: Sequence[str] = (),
    unused_for: float | None = None,
    max_size: int | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Evict datasets, least recently used first: all that are not in use, or those that the limits select."""
    for dataset in _named(list_datasets(root), sources) if sources and not dry_run else ():
        give_back(dataset.folder)
    datasets, pruned = list_datasets(root), Pruned([], [])
    total = sum(dataset.size for dataset in datasets)
    for dataset in _named(datasets, sources):
        if max_size is not None and total - pruned.freed_bytes <= max_size:
            break
        if unused_for is not None and time.time() - dataset.last_used < unused_for:
            break
        is_removed = not dataset.in_use if dry_run else evict(dataset.folder)
        (pruned.removed if is_removed else pruned.in_use).append(dataset)
    if not dry_run:
        _forget_vanished(root)
    return pruned


def give_back(folder: str) -> None:
    """End the loans of a dataset that `sync-data` took out for whoever runs this command."""
    if system.LINUX:
        from jobkit.staging.cache.holder import end_holds_of_caller

        end_holds_of_caller(folder)
    borrower = loans.current_borrower()
    for copy in (f"{folder}/v{number}" for number in versions(folder) if borrower.lock):
        if loans.last_borrower(copy) == borrower:
            loans.lend(copy, loans.Borrower(borrower.name))


def _named(datasets: list[CachedDataset], sources: Sequence[str]) -> list[CachedDataset]:
    cached = [dataset.about.source.rstrip("/") for dataset in datasets]
    wanted = [parse(source).address.rstrip("/") for source in sources]
    for source in wanted:
        if source not in cached:
            raise UsageError(f"{source} is not in the cache.{did_you_mean(source, cached)}")
    return [dataset for dataset, source in zip(datasets, cached) if source in wanted or not wanted]
