"""Bringing a folder in a bucket up to date with a local folder or another bucket."""

from __future__ import annotations

import os
import time
from typing import Iterable, Iterator

from jobkit import system
from jobkit.staging.cache.space import DiskSpace
from jobkit.staging.deleting import Confirm, guard_deletion
from jobkit.staging.destination import LAST_STORED
from jobkit.staging.disk_names import DiskNames
from jobkit.staging.ledger import Ledger
from jobkit.staging.listing import Listing, Row, Rows, groups
from jobkit.staging.options import Outcome, Selection, SyncResult, short_digest
from jobkit.staging.packs.index import INDEX
from jobkit.storage import disk
from jobkit.storage.location import parse
from jobkit.storage.pool import Pool
from jobkit.storage.store import EXECUTABLE, PRIVATE, ObjectInfo, Stored, is_private, marks_for
from jobkit.storage.transfer import has_content, upload_many

RELAY_BYTES = 1 << 30
RELAY_FILES = 20_000
_MARKS = (PRIVATE, EXECUTABLE)
CLOCK_TICK = 2.0  # a file written this recently can change again and keep its times


class SyncUp:
    """One pass that makes a folder in a bucket match a listing.

    Its ledger holds pairs of versions that were found to have the same content, so that each pair is compared
    once. An upload is noted there with no version of ours, which makes the object jobkit's to delete.
    """

    def __init__(self, listing: Listing, dest: str, state: str, root: str, confirm: Confirm = None) -> None:
        self._confirm = confirm
        self._listing = listing
        self._storage, self._options, self._meter = listing.storage, listing.options, listing.meter
        self._is_local = parse(listing.source).is_local
        self._scratch = os.path.join(state, "scratch")
        self._space = DiskSpace(self._scratch, root, self._meter)
        self._ledger = Ledger(os.path.join(state, f"{short_digest(listing.base)}.pairs"))
        self._base = dest if dest.endswith("/") else dest + "/"
        if listing.name and dest != self._base and not self._storage.is_folder(dest):
            self._base, name = dest[: dest.rfind("/") + 1], dest.rpartition("/")[2]
            listing.rename(name)
        self._send = Rows()
        self._extras: list[str] = []
        self._foreign: list[str] = []  # those of the extras that no sync has put there
        self._equal: dict[str, str] = {}
        self._may_differ_in_mode: set[str] = set()

    def preview(self) -> SyncResult:
        """Say what `run` would change, without changing anything."""
        self._compare(self._ledger.load())
        guard_deletion(self._storage, self._base, self._foreign, None)
        changes = [("copy", row[0]) for row in self._send] + [("delete", key) for key in self._extras]
        return SyncResult(**vars(self._outcome(0, 0, 0)), changes=changes)

    def run(self) -> Outcome:
        """Send what differs and, with --delete, remove what the source lacks."""
        pairs = self._ledger.load()
        self._ledger.tidy(pairs)
        self._compare(pairs)
        guard_deletion(self._storage, self._base, self._foreign, self._confirm)
        self._ledger.record_all(self._equal.items())
        self._meter.begin("uploading", self._send.files, self._send.bytes)
        # A pack is whole once it has its index.
        self._transfer(row for row in self._send if row[0] != INDEX)
        self._transfer(row for row in self._send if row[0] == INDEX)
        self._ledger.flush()
        with Pool(16) as pool:
            for key in self._extras:
                pool.submit(self._storage.delete, self._base + key)
        if self._send.files and not self._is_local:
            sent = {path: version for path, _, version in self._send}
            stored = (info for info in self._stored() if info.key in sent)
            self._ledger.record_all((info.key, f"{sent[info.key]} {info.version}") for info in stored)
        if not self._is_local:
            self._ledger.record_all([(LAST_STORED, str(self._listing.last_stored))])
        return self._outcome(self._send.files, self._send.bytes, len(self._extras))

    def _stored(self) -> Iterator[ObjectInfo]:
        if not self._listing.name:
            yield from self._storage.list(self._base)
            return
        name = next(iter(self._listing.rows))[0]
        info = self._storage.stat(self._base + name)
        if info is not None:
            yield info._replace(key=name)

    def _compare(self, pairs: dict[str, str]) -> None:
        self._find_differences(pairs)
        if self._is_local and not self._options.allow_placeholders:
            self._listing.refuse_pointers(self._send)

    def _find_differences(self, pairs: dict[str, str]) -> None:
        self._listing.finish()
        self._may_differ_in_mode = self._listing.stored_since(float(pairs.pop(LAST_STORED, "inf")))
        stored = {}
        for info in self._stored():
            # Keeping only what is needed of each object halves the memory for a large folder.
            paired, _, version = pairs.pop(info.key, "").rpartition(" ")
            trusted = version == info.version
            stored[info.key] = f"{info.size}\0{info.version}\0{paired if trusted else ''}"
        unproven = Rows()
        for row in self._listing.rows:
            size, version, paired = stored.pop(row[0], "\0\0").split("\0")
            if size != str(row[1]):
                self._send.append(row)
            elif paired != row[2] or self._options.verify or row[0] in self._may_differ_in_mode:
                unproven.append((row[0], row[1], f"{row[2]}\0{version}"))
                if system.HAS_MODES and (row[2].endswith(_MARKS) or paired.endswith(_MARKS)):
                    self._may_differ_in_mode.add(row[0])
        if self._options.delete:
            self._extras = list(filter(Selection(self._options).matches, stored))
            self._foreign = [key for key in self._extras if stored[key].endswith("\0")]
        if not unproven.files:
            return
        different: list[Row] = []
        self._meter.begin("verifying", unproven.files, unproven.bytes)
        with Pool(8) as pool:
            for path, length, versions in unproven:
                pool.submit(self._check, path, length, *versions.split("\0"), different)
        for row in sorted(different):
            self._send.append(row)

    def _check(self, path: str, size: int, ours: str, theirs: str, different: list[Row]) -> None:
        source, url = parse(self._listing.url_of(path)), self._base + path
        if self._is_local:
            is_settled = time.time() - system.changed_ns(os.stat(source.key)) / 1e9 > CLOCK_TICK
            is_equal = has_content(self._storage, source.key, url, theirs)
        else:
            is_settled = True
            is_equal = bool(ours == theirs and disk.MAYBE_MD5.match(ours)) or self._same_digest(
                source.url, url
            )
        if is_equal and path in self._may_differ_in_mode:
            is_equal = self._has_mode(url, self._marks_to_send(path, ours))
        if not is_equal:
            different.append((path, size, ours))
        elif is_settled:
            self._equal[path] = f"{ours} {theirs}"
        self._meter.add(size, 1)

    def _marks_to_send(self, path: str, version: str) -> str:
        if not self._is_local:
            return self._listing.ask_marks(path)
        private = is_private(version) or self._listing.in_closed_folder(path)
        return marks_for(private, version.endswith(EXECUTABLE))

    def _has_mode(self, url: str, marks: str) -> bool:
        """An object from another tool has no mode, and is not sent again only to make it private."""
        head = self._storage.bucket(parse(url)).head(parse(url).key)
        if head is None or head.digest is None:
            return not marks.endswith(EXECUTABLE)
        return marks == marks_for(head.digest.private, head.digest.executable)

    def _same_digest(self, first: str, second: str) -> bool:
        heads = [self._storage.bucket(end).head(end.key) for end in (parse(first), parse(second))]
        digests = {head.digest if head else None for head in heads}
        return len(digests) == 1 and None not in digests

    def _transfer(self, rows: Iterable[Row]) -> None:
        listing = self._listing
        if self._is_local and listing.layout.renamed:
            for path, _, version in rows:
                source = parse(listing.url_of(path)).key
                self._storage.upload_file(
                    source,
                    self._base + path,
                    on_bytes=self._meter.add,
                    private=is_private(version) or listing.in_closed_folder(path),
                )
                self._meter.add(files=1)
        elif self._is_local:
            self._send_files(parse(listing.base).key, rows)
        else:
            for group in groups(rows, RELAY_BYTES, RELAY_FILES):
                try:
                    self._relay(group)
                finally:
                    disk.remove_tree(self._scratch)

    def _relay(self, rows: Rows) -> None:
        if DiskNames.of(self._scratch).is_plain:
            self._listing.fetch_group(rows, self._scratch, self._space)
            self._send_files(self._scratch, rows)
            return

        def send(path: str, file: str, marks: str) -> None:
            self._storage.upload_file(
                file,
                self._base + path,
                on_bytes=self._meter.add,
                private=is_private(marks),
                executable=marks.endswith(EXECUTABLE),
            )
            self._meter.add(files=1)

        with Pool(8) as pool:
            for path, copy in self._listing.fetch_numbered(rows, self._scratch, self._space).items():
                pool.submit(send, path, *copy)

    def _send_files(self, folder: str, rows: Iterable[Row]) -> None:
        meter, marks = self._meter, {}

        def keys() -> Iterator[str]:
            for path, _, version in rows:
                if version.endswith(_MARKS):
                    marks[path] = _marks_of(version)
                yield path

        def sent(key: str, stored: Stored) -> None:
            self._ledger.record(key, f"{marks.get(key, '-')} {stored.version}")
            meter.add(files=1)

        upload_many(self._storage, folder, keys(), self._base, on_bytes=meter.add, on_file=sent)

    def _outcome(self, files: int, size: int, deleted: int) -> Outcome:
        rows = self._listing.rows
        path = self._base + next(iter(rows))[0] if self._listing.name else self._base
        return Outcome(path, rows.files, rows.bytes, self._listing.fingerprint, files, size, deleted)


def _marks_of(version: str) -> str:
    return marks_for(is_private(version), version.endswith(EXECUTABLE))
