"""Writing a dataset as a pack: plain tar shards, then the index that makes them count."""

from __future__ import annotations

import hashlib
import os
import tarfile
import zlib
from typing import IO, Callable, NamedTuple

from jobkit.errors import ChangedError, UsageError
from jobkit.staging.cache import datasets
from jobkit.staging.cache.space import DiskSpace
from jobkit.staging.disk_names import DiskNames
from jobkit.staging.listing import Listing, Rows, groups
from jobkit.staging.names import is_within
from jobkit.staging.options import Outcome, SyncOptions, short_digest
from jobkit.staging.packs.index import INDEX, SHARD, Shard, encode
from jobkit.staging.placeholders import POINTER_SIZES, refuse_pointer
from jobkit.staging.sync import EVERYTHING, resolved, upload_once, without_cache
from jobkit.staging.sync_down import explaining
from jobkit.storage.api import Storage
from jobkit.storage.disk import CHUNK, remove_tree
from jobkit.storage.location import parse
from jobkit.storage.pool import Pool, check_cancelled
from jobkit.storage.progress import Meter, Progress
from jobkit.storage.store import EXECUTABLE, is_private, marks_of_mode
from jobkit.storage.transfer import same_content

SHARD_SIZE = 256 << 20
SHARD_FILES = 50_000
MEMBER_TIME = 946_684_800  # one fixed time, so that the same files always give the same shard


class PackResult(NamedTuple):
    """Where a finished pack is, and what it holds."""

    path: str
    files: int
    bytes: int
    shards: int


def pack(
    source: str,
    dest: str,
    options: SyncOptions = EVERYTHING,
    *,
    shard_size: int = SHARD_SIZE,
    storage: Storage | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_notice: Callable[[str], None] | None = None,
) -> PackResult:
    """Write the files of `source` as a pack in the folder `dest`.

    Shards are named by their content, so a repeated run keeps the finished ones, and an old pack stays
    readable until the new index is there.
    """
    origin, goal = parse(source), parse(dest)
    if is_within(resolved(goal), resolved(origin)):
        raise UsageError(f"{dest} is inside the source. Put the pack beside it.")
    if shard_size < 1:
        raise UsageError("The shard size must be more than 0.")
    store = storage or Storage(on_notice=on_notice)
    meter, root = Meter(source, on_progress, on_notice), str(datasets.cache_root())
    state, base = datasets.state_folder(root, resolved(goal)), resolved(goal) + "/"

    def write() -> Outcome:
        listing = Listing(store, source, without_cache(options, origin, root), meter)
        _Writer(listing, base, os.path.join(state, "packing"), root).write(shard_size)
        return Outcome(base, listing.rows.files, listing.rows.bytes, listing.fingerprint)

    request = short_digest("pack", origin.url, options.describe(), shard_size)
    with explaining(source):
        datasets.make_private(root)
        outcome = upload_once(state, request, meter, write)
    shards = sum(bool(SHARD.fullmatch(info.key)) for info in store.list(base))
    return PackResult(outcome.path, outcome.files, outcome.bytes, shards)


class _Writer:
    def __init__(self, listing: Listing, base: str, scratch: str, root: str) -> None:
        self._listing, self._base, self._scratch = listing, base, scratch
        self._storage, self._meter = listing.storage, listing.meter
        self._space = DiskSpace(scratch, root, listing.meter)
        self._lines: dict[int, bytes] = {}
        self._names: set[str] = set()
        self._existing: set[str] = set()
        self._is_private = False

    def write(self, shard_size: int) -> None:
        listing = self._listing
        if listing.pack is not None:
            raise UsageError(f"{listing.source} is a pack already. Copy it with `jobkit sync-data`.")
        self._check_destination()
        listing.finish()
        self._meter.begin("packing", listing.rows.files, listing.rows.bytes)
        remove_tree(self._scratch)
        try:
            with Pool(2) as pool:  # one shard is built while another is stored
                for number, rows in enumerate(groups(listing.rows, shard_size, SHARD_FILES)):
                    rows.seal()
                    pool.submit(self._add_shard, number, rows)
        finally:
            remove_tree(self._scratch)
        lines = [self._lines[number] for number in sorted(self._lines)]
        index = encode(lines, listing.markers, listing.rows.files, listing.rows.bytes)
        self._storage.write_bytes(self._base + INDEX, index, private=self._is_private)
        for name in self._existing - self._names:
            self._storage.delete(self._base + name)

    def _check_destination(self) -> None:
        if self._storage.stat(self._base[:-1]) is not None:
            raise UsageError(f"{self._base[:-1]} is a file, and a pack is a folder. Choose another DEST.")
        for info in self._storage.list(self._base):
            if SHARD.fullmatch(info.key):
                self._existing.add(info.key)
            elif info.key != INDEX:
                raise UsageError(
                    f"{self._base} holds {info.key!r}, and a pack needs a folder of its own. "
                    "Choose an empty DEST."
                )

    def _add_shard(self, number: int, rows: Rows) -> None:
        folder, origin = os.path.join(self._scratch, str(number)), parse(self._listing.base)
        os.makedirs(folder)
        files = origin.key if origin.is_local else os.path.join(folder, "files")
        copies: dict[str, tuple[str, str]] = {}
        if not (origin.is_local or DiskNames.of(folder).is_plain):
            copies = self._listing.fetch_numbered(rows, files, self._space)
        elif not origin.is_local:
            self._listing.fetch_group(rows, files, self._space)
        self._space.require(rows.disk_bytes, 1, f"a shard of {self._listing.source}")
        path = os.path.join(folder, "shard.tar")
        with open(path, "wb", buffering=CHUNK) as file:
            shard = self._write_tar(number, rows, files, copies, file)
        url = self._base + shard.name
        if shard.name not in self._existing or not same_content(self._storage, path, url):
            self._storage.upload_file(path, url, private=bool(shard.private))
        if shard.private:
            self._is_private = True
        remove_tree(folder)
        self._lines[number] = shard.line()
        self._names.add(shard.name)

    def _write_tar(
        self, number: int, rows: Rows, folder: str, copies: dict[str, tuple[str, str]], tar: IO[bytes]
    ) -> Shard:
        shard, digest = Shard("", 0, [], [], [], [], [], []), hashlib.sha256()

        def write(data: bytes) -> None:
            tar.write(data)
            digest.update(data)

        for path, size, _ in rows:
            check_cancelled()
            copy, marks = copies.get(path) or (os.path.join(folder, path), "")
            with open(copy, "rb", buffering=0) as file:
                status, header = os.fstat(file.fileno()), tarfile.TarInfo(path)
                marks = marks or marks_of_mode(status.st_mode)
                header.size, header.mtime = size, MEMBER_TIME
                if marks.endswith(EXECUTABLE):
                    header.mode = 0o755
                    shard.executable.append(len(shard.paths))
                if is_private(marks) or self._listing.in_closed_folder(path):
                    header.mode &= 0o700
                    shard.private.append(len(shard.paths))
                write(header.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape"))
                offset, crc, written = tar.tell(), 0, status.st_mtime_ns
                for chunk in iter(lambda: file.read(CHUNK), b""):
                    if size in POINTER_SIZES:
                        refuse_pointer(chunk, parse(self._listing.url_of(path)).address)
                    write(chunk)
                    crc = zlib.crc32(chunk, crc)
                    self._meter.add(len(chunk))
                if tar.tell() - offset != size or os.fstat(file.fileno()).st_mtime_ns != written:
                    raise ChangedError(
                        f"{self._listing.url_of(path)} changed while it was being packed. "
                        "Pack again once it is no longer written."
                    )
            write(bytes(-size % tarfile.BLOCKSIZE))
            shard.paths.append(path)
            shard.offsets.append(offset)
            shard.sizes.append(size)
            shard.crc32.append(crc)
            self._meter.add(files=1)
        write(bytes(2 * tarfile.BLOCKSIZE))
        return shard._replace(name=f"shard-{number:05d}-{digest.hexdigest()[:16]}.tar", size=tar.tell())
