"""The difference between a source and a local folder. Making a plan changes nothing."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from jobkit.staging.cache.space import on_disk
from jobkit.staging.destination import LAST_STORED, Destination
from jobkit.staging.ledger import ARCHIVE, FOLDER, FOUND, SHARED, entry_for, is_same_file, version_of
from jobkit.staging.listing import Listing, Row, Rows
from jobkit.staging.packs.index import version_for
from jobkit.storage import disk
from jobkit.storage.pool import Pool
from jobkit.storage.transfer import has_content

if TYPE_CHECKING:
    from jobkit.staging.extract import Archive


@dataclass
class SyncPlan:
    """What must be fetched, extracted and removed to make a local folder match its source."""

    loose: Rows = field(default_factory=Rows)  # all that is copied as it is, up to date or not
    fetch: Rows = field(default_factory=Rows)
    replaced: set[str] = field(default_factory=set)  # those of `fetch` whose path is taken
    freed: int = 0  # by replacing them
    archives: list[Archive] = field(default_factory=list)  # to extract
    extracted: dict[str, str] = field(default_factory=dict)  # the entries of archives whose content is there
    members: dict[str, int] = field(default_factory=dict)  # sizes of the extracted files that stay
    member_folders: set[str] = field(default_factory=set)
    confirmed: dict[str, str] = field(default_factory=dict)  # new entries for files found to be right
    stale: dict[str, str] = field(default_factory=dict)  # entries that the source no longer has
    missing_folders: bool = False

    @property
    def changes_nothing(self) -> bool:
        return not (self.fetch.files or self.archives or self.stale or self.missing_folders)


class _Unproven(NamedTuple):
    """The files whose content must be compared."""

    rows: Rows
    found: set[str]  # not put there by jobkit
    untouched: set[str]  # as jobkit left them, so only the source can have changed


def make_plan(listing: Listing, dest: Destination, entries: dict[str, str]) -> SyncPlan:
    """Compare a finished listing with the folder. This empties `entries`, the ledger's content, to save memory."""
    plan, options = SyncPlan(loose=listing.rows, stale=entries), listing.options
    compared = entries.pop(LAST_STORED, "")
    stored_again = listing.stored_since(float(version_of(compared))) if compared else set()
    archives: list[Archive] = []
    of_other_shares: list[Archive] = []
    if options.extract:
        from jobkit.staging.extract import sort_out

        archives, plan.loose, of_other_shares = sort_out(listing)
    if listing.is_share and not dest.in_cache and not dest.is_empty():
        _spare_other_shares(listing, dest, plan, {archive.tag for archive in of_other_shares})
    if archives:
        listing.refuse_pointers(row for archive in archives for row in archive.parts)
        _review_archives(archives, dest, plan, options.verify)
    if dest.is_empty():
        plan.fetch = plan.loose
        for path, _, _ in plan.loose if entries else ():
            entries.pop(path, None)
    else:
        # A link that is about to go takes away the files seen through it.
        links = dest.inward_links(listing.layout.folders)
        lost_folders = tuple(
            link + "/" for link in links if options.delete or dest.in_cache or link in entries
        )
        unproven = _review_files(dest, plan, options.verify, lost_folders, stored_again)
        if unproven.rows.files:
            _compare_content(listing, dest, plan, unproven)
        if stored_again or not compared:
            plan.confirmed[LAST_STORED] = f"0 0 0 {listing.last_stored}"
    for folder in listing.markers:
        entries.pop(folder + "/", None)
        plan.missing_folders = plan.missing_folders or not os.path.isdir(dest.root + folder)
    keeps_lost_files = options.merge and not dest.in_cache
    plan.stale = {path: entry for path, entry in entries.items() if not keeps_lost_files or ARCHIVE in path}
    entries.clear()
    return plan


def _spare_other_shares(listing: Listing, dest: Destination, plan: SyncPlan, tags: set[str]) -> None:
    """Keep the files of other nodes' shares, if those nodes use this folder too.

    One new file moves most others to another share, whose node may be counting on the copy that is here.
    """
    entries, others = plan.stale, listing.other_shares
    if entries.pop(SHARED, None) is None:
        theirs = dest.walk() if tags else (path for path, _, _ in others)
        if not any(path not in entries and not path.endswith("/") and dest.status(path) for path in theirs):
            return
        plan.confirmed[SHARED] = FOLDER
    for path, _, _ in others:
        entries.pop(path, None)
    for path in [path for path, entry in entries.items() if version_of(entry) in tags] if tags else ():
        del entries[path]


def _review_files(
    dest: Destination, plan: SyncPlan, verify: bool, lost_folders: tuple[str, ...], stored_again: set[str]
) -> _Unproven:
    """Plan the files that plainly differ, and return the doubtful ones."""
    unproven = _Unproven(Rows(), set(), set())
    found = unproven.found
    take_entry, status_of, is_intact = plan.stale.pop, dest.status, dest.is_intact
    for row in plan.loose:
        path, size, version = row
        entry, status = take_entry(path, ""), status_of(path)
        if status is None or (lost_folders and path.startswith(lost_folders)):
            plan.fetch.append(row)
        elif status.st_size != size or not stat.S_ISREG(status.st_mode):
            _replace(plan, row, status)
        elif verify or not is_intact(entry, status, version) or path in stored_again:
            unproven.rows.append(row)
            if entry and not entry.startswith(FOUND) and is_intact(entry, status, version_of(entry)):
                unproven.untouched.add(path)
            if not (dest.in_cache or is_same_file(entry, status)):
                found.add(path)
    for _, path, entry in dest.recorded_by_others(found):
        status = status_of(path)
        if status is not None and is_same_file(entry, status):
            found.discard(path)
    return unproven


def _compare_content(listing: Listing, dest: Destination, plan: SyncPlan, unproven: _Unproven) -> None:
    storage, meter, verify = listing.storage, listing.meter, listing.options.verify
    rows, found, untouched = unproven
    tells_modes = listing.tells_modes

    def check(path: str, size: int, version: str) -> None:
        status, full = os.lstat(dest.root + path), dest.root + path
        try:
            if listing.pack is not None:
                with open(full, "rb", buffering=0) as file:
                    crc = disk.crc32_of(file.fileno(), 0, size)
                is_right = version_for(crc) == version.partition("-")[0]
            else:
                is_right = has_content(storage, full, listing.url_of(path), version, thorough=verify)
        except PermissionError:
            is_right = False
        if is_right:
            if not listing.options.dry_run and (tells_modes or dest.in_cache or path in untouched):
                marks = version if tells_modes else listing.ask_marks(path)
                status = dest.mend_mode(path, status, marks, path in untouched)
            plan.confirmed[path] = (FOUND if path in found else "") + entry_for(status, version)
        meter.add(size, 1)

    meter.begin("verifying", rows.files, rows.bytes)
    with Pool(8) as pool:
        for row in rows:
            pool.submit(check, *row)
    for row in rows:
        if row[0] not in plan.confirmed:
            _replace(plan, row, os.lstat(dest.root + row[0]))


def _replace(plan: SyncPlan, row: Row, status: os.stat_result) -> None:
    plan.fetch.append(row)
    plan.replaced.add(row[0])
    if status.st_nlink == 1:
        plan.freed += on_disk(status.st_size)


def _review_archives(archives: list[Archive], dest: Destination, plan: SyncPlan, verify: bool) -> None:
    entries = plan.stale
    by_tag: dict[str, list[str]] = {}
    for path, entry in entries.items():
        by_tag.setdefault(version_of(entry), []).append(path)
    loose, intact = {path for path, _, _ in plan.loose}, {}
    for archive in archives:
        tag = archive.tag
        paths = [path for path in by_tag.get(tag, ()) if path != ARCHIVE + tag and path not in loose]
        if (
            ARCHIVE + tag in entries
            and not verify
            and all(_is_intact(dest, p, entries[p], tag) for p in paths)
        ):
            intact[tag] = paths
    needed = {ARCHIVE + tag for tag in intact}.union(loose, *intact.values())
    has_losses = any(path not in needed and not path.endswith("/") for path in entries)
    for archive in archives:
        tag = archive.tag
        # An archive that gave way to a loose file or another archive may now have to supply that name.
        files = sum(not path.endswith("/") for path in intact.get(tag, ()))
        if tag not in intact or (has_losses and files != int(entries[ARCHIVE + tag].split()[0])):
            plan.archives.append(archive)
            continue
        plan.extracted[archive.path] = entries.pop(ARCHIVE + tag)
        for path in intact[tag]:
            size = int(entries.pop(path).split()[0])
            if path.endswith("/"):
                plan.member_folders.add(path[:-1])
            else:
                plan.members[path] = size


def _is_intact(dest: Destination, path: str, entry: str, tag: str) -> bool:
    status = dest.status(path)
    return status is not None and (path.endswith("/") or dest.is_intact(entry, status, tag))
