"""Free space: checks that data fits before it is written, and evicts unused datasets to make room."""

from __future__ import annotations

import os
import re

from jobkit import system
from jobkit.errors import StagingError, UsageError
from jobkit.staging.cache.datasets import (
    data_folder,
    disk_usage,
    drop_versions,
    evict,
    list_datasets,
    nearest_existing,
    versions,
)
from jobkit.staging.locks import lock_if_free
from jobkit.storage.progress import Meter
from jobkit.units import count, format_size

BLOCK = 4096
MOST_KEPT_FREE = 1 << 30
RECHECK_AFTER = 256 << 20  # others write to the same disk


class DiskSpace:
    """Makes sure of space and inodes in a folder before anything is written there."""

    def __init__(self, folder: str, root: str, meter: Meter) -> None:
        self._folder = folder
        self._root = root
        self._meter = meter
        self._spare_bytes = self._spare_inodes = 0

    def take(self, size: int, what: str) -> None:
        """Account for one more file of a stream whose total is unknown."""
        size = on_disk(size)
        if size > self._spare_bytes or self._spare_inodes < 1:
            self.require(size, 1, what)
        self._spare_bytes -= size
        self._spare_inodes -= 1

    def require(self, size: int, inodes: int, what: str) -> None:
        """Check that this much fits, evicting unused datasets if that is enough. Raise otherwise."""
        free_bytes, free_inodes = self._free()
        if size > free_bytes or inodes > free_inodes:
            self._evict(size, inodes)
            free_bytes, free_inodes = self._free()
        where = nearest_existing(self._folder)
        advice = "Free some (see `jobkit cache list`), or use another disk (DEST or JOBKIT_CACHE)."
        if size > free_bytes:
            kept = format_size(_kept_free(system.disk_free(where)))
            raise StagingError(
                f"Not enough space in {where}: {what} needs {format_size(size)}, and there is "
                f"{format_size(free_bytes)} beyond the {kept} kept for outputs (JOBKIT_KEEP_FREE). {advice}"
            )
        if inodes > free_inodes:
            raise StagingError(
                f"Not enough inodes in {where}: {what} needs space for {count(inodes, 'file')}, and the "
                f"disk can take {free_inodes:,} more. {advice}"
            )
        self._spare_bytes = min(free_bytes, size + RECHECK_AFTER)
        self._spare_inodes = free_inodes

    def _free(self) -> tuple[int, int]:
        disk = system.disk_free(nearest_existing(self._folder))
        unlimited = 1 << 62  # some file systems report no totals
        return (
            max(disk.free - _kept_free(disk), 0) if disk.size else unlimited,
            unlimited if disk.inodes is None else max(disk.inodes - 8, 0),  # less jobkit's own records
        )

    def _evict(self, size: int, inodes: int) -> None:
        device = os.stat(nearest_existing(self._folder)).st_dev
        if device != os.stat(nearest_existing(data_folder(self._root))).st_dev:
            return
        datasets = list_datasets(self._root)
        for dataset in datasets:
            with lock_if_free(os.path.join(dataset.folder, "lock")) as is_held:
                if is_held:
                    drop_versions(dataset.folder, versions(dataset.folder)[:-1])
        free_bytes, free_inodes = self._free()
        victims = []
        for dataset in datasets:
            if size <= free_bytes and inodes <= free_inodes:
                break
            if not dataset.in_use:
                used_bytes, used_inodes = disk_usage(dataset.folder)
                free_bytes, free_inodes = free_bytes + used_bytes, free_inodes + used_inodes
                victims.append((dataset, used_bytes))
        if size > free_bytes or inodes > free_inodes:
            return  # emptying the cache would not help
        for dataset, used_bytes in victims:
            if evict(dataset.folder):
                self._meter.notice(
                    f"jobkit removed {dataset.about.source} ({format_size(used_bytes)}) from the cache to make room."
                )


def on_disk(size: int) -> int:
    """Round a file's size up to whole blocks."""
    return -(-size // BLOCK) * BLOCK


def parse_size(text: str, name: str) -> int:
    """Read "500M" or "1.5GiB"; units are powers of 1024."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    if not match:
        raise UsageError(f"{name} must be a size such as 500M or 20G, not '{text}'.")
    return int(float(match.group(1)) * 1024 ** " KMGT".index(match.group(2) or " "))


def _kept_free(disk: system.DiskFree) -> int:
    if os.environ.get("JOBKIT_KEEP_FREE"):
        return parse_size(os.environ["JOBKIT_KEEP_FREE"], "JOBKIT_KEEP_FREE")
    if "MA_JOB_DIR" in os.environ:
        return disk.size // 10  # ModelArts evicts a pod whose /cache is 90% full
    return min(disk.size // 50, MOST_KEPT_FREE)
