"""Bringing a local folder up to date with its source. The caller holds the target's lock."""

from __future__ import annotations

import errno
import os
import time
from contextlib import contextmanager, suppress
from typing import Iterable, Iterator

from jobkit import system
from jobkit.errors import StagingError
from jobkit.staging.cache.space import DiskSpace, on_disk
from jobkit.staging.deleting import Confirm, guard_deletion, refuse_tracked
from jobkit.staging.destination import Target
from jobkit.staging.ledger import is_same_file
from jobkit.staging.listing import Listing, Row
from jobkit.staging.options import Outcome, Selection, SyncResult, short_digest
from jobkit.staging.plan import SyncPlan, make_plan
from jobkit.storage.store import ObjectInfo
from jobkit.units import count, format_duration

# Packing pays where requests, not bytes, take the time.
HINT_FILES = 2000
HINT_AVERAGE_SIZE = 512 << 10
HINT_SECONDS = 3.0


class SyncDown:
    """One pass that makes a local folder match a listing."""

    def __init__(self, listing: Listing, target: Target, root: str, confirm: Confirm = None) -> None:
        self._listing, self._target, self._root = listing, target, root
        self._storage, self._options, self._meter = listing.storage, listing.options, listing.meter
        self._confirm = confirm
        self._dest = target.open(listing)
        self._space = DiskSpace(self._dest.folder, root, self._meter)
        self._plan = SyncPlan()
        self._copied_files = self._copied_bytes = self._deleted_files = 0

    def preview(self) -> SyncResult:
        """Say what `run` would change, without changing anything."""
        self._make_plan(self._dest.entries())
        self._guard_deletion(None)
        plan = self._plan
        changes = [("copy", row[0]) for row in plan.fetch] + [("extract", row[0]) for row in plan.archives]
        if not plan.archives:  # what they hold is not known yet
            to_delete = {*self._dest.removable(plan.stale, is_share=self._listing.is_share), *self._extras()}
            changes += [("delete", path) for path in sorted(to_delete) if not path.endswith("/")]
        return SyncResult(**vars(self._outcome()), changes=changes)

    def run(self, may_copy: bool) -> Outcome | None:
        """Update the folder. If it needs changes and `may_copy` is false, leave it alone and return None."""
        with self._target.exclusive(self._dest, self._listing):
            try:
                if not self._update(may_copy):
                    return None
            except BaseException as error:
                self._dest.clean_up(keep=None if _is_disk_full(error) else "parts")
                with suppress(OSError):
                    self._dest.ledger.flush()
                raise
            self._dest.clean_up()
            self._dest.ledger.settle()
        outcome = self._outcome()
        self._target.complete(self._dest, outcome)
        if self._options.extract:
            from jobkit.staging.extract import report

            report(self._listing, self._plan.extracted)
        return outcome

    def _update(self, may_copy: bool) -> bool:
        listing, started = self._listing, time.monotonic()
        if self._dest.is_lent:
            if not self._dest.is_lent_to_another:
                self._make_plan(self._dest.entries())
                if self._plan.changes_nothing:
                    return True
            if not may_copy:
                return False
            self._dest = self._target.instead_of(self._dest, listing)
        entries = self._dest.entries()
        self._dest.tidy_ledger(entries)
        self._target.remove_leftovers(self._dest, entries)
        can_stream = not (listing.done or listing.pack or self._options.extract)
        if may_copy and can_stream and not entries and self._dest.is_empty():
            self._target.for_writing(self._dest)
            self._plan = SyncPlan(loose=listing.rows, fetch=listing.rows)
            self._meter.begin("copying")
            self._fetch_objects(self._while_listing())
        else:
            self._make_plan(entries)
            self._dest.ledger.record_all(self._plan.confirmed.items())
            if self._plan.changes_nothing and not self._extras():
                return True
            if not may_copy:
                return False
            self._guard_deletion(self._confirm)
            self._apply_plan()
        self._dest.make_folders(listing.layout.folders)
        self._dest.record_listing(listing)
        self._remove(self._extras())
        self._copied_files += self._plan.fetch.files
        self._copied_bytes += self._plan.fetch.bytes
        self._suggest_packing(time.monotonic() - started)
        return True

    def _make_plan(self, entries: dict[str, str]) -> None:
        self._listing.finish()
        self._plan = make_plan(self._listing, self._dest, entries)

    def _apply_plan(self) -> None:
        listing, plan, dest = self._listing, self._plan, self._dest
        self._target.for_writing(dest)
        if plan.archives:
            self._extract_archives()
        self._remove_stale(set())
        if not plan.fetch.files:
            return
        # An old file goes only when its replacement is whole, so the largest needs room twice.
        largest = max(size for _, size, _ in plan.fetch) if plan.replaced else 0
        freed = max(plan.freed - on_disk(largest), 0)
        self._space.require(
            max(plan.fetch.disk_bytes - freed - dest.resumable_bytes(), 0),
            plan.fetch.files - len(plan.replaced) + self._missing_folders(),
            listing.source,
        )
        dest.make_folders(listing.layout.folders)
        for path in plan.replaced:
            if os.path.isdir(dest.root + path) and not os.path.islink(dest.root + path):
                dest.clear_way(path)
        dest.ledger.intend(path for path, _, _ in plan.fetch if path not in plan.replaced)
        self._meter.begin("copying", plan.fetch.files, plan.fetch.bytes)
        if listing.pack is None:
            self._fetch_objects(plan.fetch)
        else:
            from jobkit.staging.packs.reader import Folders, unpack

            folders = Folders(listing.base, dest.folder, dest.empty_scratch("unpack"), dest.scratch("parts"))
            wanted = {listing.layout.renamed.get(path, path): path for path, _, _ in plan.fetch}
            unpack(self._storage, listing.pack, wanted, folders, dest.ledger, self._meter)

    def _while_listing(self) -> Iterator[Row]:
        """Yield rows while the listing goes on, checking the space as the totals grow. The folder must be empty."""
        listed, files, size = self._listing.rows, 0, 0
        for batch in self._listing.stream():
            if self._listing.done:
                self._meter.expect(listed.files, listed.bytes)
            self._space.require(
                max(listed.disk_bytes - size - self._dest.resumable_bytes(), 0),
                listed.files - files,
                self._listing.source,
            )
            self._dest.ledger.intend(path for path, _, _ in batch)
            files, size = files + len(batch), size + sum(on_disk(row[1]) for row in batch)
            yield from batch

    def _fetch_objects(self, rows: Iterable[Row]) -> None:
        dest, meter = self._dest, self._meter

        def arrived(info: ObjectInfo) -> None:
            dest.record(info.key, info.version)
            meter.add(files=1)

        self._listing.fetch_many(rows, dest.folder, dest.scratch("parts"), meter.add, arrived)

    def _extract_archives(self) -> None:
        from jobkit.staging.extract import extract, publish

        plan, dest = self._plan, self._dest
        loose = {path for path, _, _ in plan.loose}
        for extracted in extract(self._listing, plan.archives, dest, self._space):
            self._remove_stale(extracted.files)
            sizes, plan.extracted[extracted.archive.path] = publish(extracted, dest, loose, plan.members)
            plan.members.update(sizes)
            plan.member_folders.update(extracted.folders)
            self._copied_files += len(sizes)
            self._copied_bytes += sum(sizes.values())

    def _remove_stale(self, returning: set[str]) -> None:
        stale = {path: entry for path, entry in self._plan.stale.items() if path not in returning}
        self._plan.stale = {}
        self._remove(self._dest.removable(stale, is_share=self._listing.is_share))
        for path in stale:
            self._dest.ledger.record(path, None)
        self._dest.ledger.flush()

    def _remove(self, paths: list[str]) -> None:
        if paths:
            self._deleted_files += self._dest.remove(paths, self._folders())

    def _extras(self) -> list[str]:
        """Return what --delete removes: all that the source lacks, except what the patterns leave out."""
        is_file = self._listing.name and not self._options.extract
        if not self._options.delete or self._dest.in_cache or is_file:
            return []
        wanted = {*(path for path, _, _ in self._plan.loose), *self._plan.members, *self._folders()}
        selection = Selection(self._options)
        extras = {
            path for path in self._dest.walk() if path.rstrip("/") not in wanted and selection.matches(path)
        }
        return sorted(extras)

    def _guard_deletion(self, confirm: Confirm) -> None:
        """Before anything changes, check the files that --delete would take and that no sync has put there."""
        dest = self._dest
        if not self._options.delete or dest.in_cache:
            return
        in_the_way = [path for path in self._folders() if os.path.isfile(dest.root + path)]
        for path in self._plan.replaced:
            if os.path.isdir(dest.root + path) and not os.path.islink(dest.root + path):
                in_the_way += dest.walk(path + "/")
        foreign = {path for path in (*self._extras(), *in_the_way) if not path.endswith("/")}
        refuse_tracked(dest.folder, foreign)
        own = dest.entries().items() if foreign else ()
        for path, entry in [*own, *(found[1:] for found in dest.recorded_by_others(foreign))]:
            status = dest.status(path) if path in foreign else None
            if status is not None and is_same_file(entry, status):
                foreign.remove(path)
        guard_deletion(self._storage, dest.folder, sorted(foreign), confirm)

    def _folders(self) -> set[str]:
        return {*self._listing.layout.folders, *self._plan.member_folders}

    def _missing_folders(self) -> int:
        return sum(self._dest.status(folder) is None for folder in self._listing.layout.folders)

    def _outcome(self) -> Outcome:
        listing, plan = self._listing, self._plan
        is_file = listing.name and not self._options.extract
        pending = plan.archives if self._options.dry_run else []
        return Outcome(
            path=self._dest.root + next(iter(listing.rows))[0] if is_file else self._dest.folder,
            files=plan.loose.files + len(plan.members) + len(pending),
            bytes=plan.loose.bytes + sum(plan.members.values()) + sum(row[1] for row in pending),
            fingerprint=listing.fingerprint,
            copied_files=self._copied_files,
            copied_bytes=self._copied_bytes,
            deleted_files=self._deleted_files,
        )

    def _suggest_packing(self, seconds: float) -> None:
        fetched, source = self._plan.fetch, self._listing.source.rstrip("/")
        if self._listing.pack or fetched.files < HINT_FILES or seconds < HINT_SECONDS:
            return
        if fetched.bytes > fetched.files * HINT_AVERAGE_SIZE or "://" not in source:
            return
        packed = system.quote(source + "-packed") if source.count("/") > 2 else "DEST"
        with suppress(OSError):  # the folder exists if the hint has been given before
            os.makedirs(os.path.join(self._root, "jobkit", "hints", short_digest(source)))
            self._meter.notice(
                f"Copying {count(fetched.files, 'small file')} took {format_duration(seconds)}. A packed "
                f"copy stages several times faster: jobkit pack {system.quote(source)} {packed}"
            )


@contextmanager
def explaining(source: str) -> Iterator[None]:
    """Raise any OSError of the block as a StagingError that names the source."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename2 or error.filename})" if error.filename else ""
        advice = " Free some space (see `jobkit cache list`) and try again." if _is_disk_full(error) else ""
        raise StagingError(f"Cannot copy {source}: {error.strerror or error}{where}.{advice}") from error


def _is_disk_full(error: BaseException) -> bool:
    cause = error.__cause__ or error
    return getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
