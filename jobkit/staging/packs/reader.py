"""Getting files out of a pack: ranges of its shards are fetched in parallel and written out as they arrive.

Worker processes import this module, so it imports little.
"""

from __future__ import annotations

import os
import threading
import zlib
from typing import Iterator, NamedTuple

from jobkit import system
from jobkit.errors import CorruptError
from jobkit.staging.ledger import Ledger, entry_for
from jobkit.staging.packs.index import Pack, version_for
from jobkit.storage import disk
from jobkit.storage.api import Storage
from jobkit.storage.bucket import ObjectReader
from jobkit.storage.digest import combine_crc32
from jobkit.storage.disk import remove_tree
from jobkit.storage.location import parse
from jobkit.storage.progress import Meter
from jobkit.storage.store import mode_for
from jobkit.storage.workers import Workers

RANGE = 32 << 20
RANGE_FILES = 500
GAP = 256 << 10  # reading past this many unwanted bytes costs less than another request
THREADS = 4
WHILE_WORKERS_START = 8  # this many spans are fetched by the calling process

PIECE = 8 << 20  # a larger file is fetched in pieces of this size
BATCH = 1 << 20  # checked and written while it is still in the processor's cache

# Threads that take turns at short system calls spend their time passing the interpreter's lock around.
_writing = threading.Lock()
_buffers = threading.local()


def unpack(
    storage: Storage, pack: Pack, wanted: dict[str, str], folders: Folders, ledger: Ledger, meter: Meter
) -> None:
    """Fetch the wanted files of a pack into `folders.dest`, and record them in that folder's ledger.

    `wanted` maps their names in the pack to their paths.
    """
    pieces: dict[str, dict[int, tuple[int, int]]] = {}

    def finish_piece(span: Span, crc: int) -> None:
        path, _, size, expected, marks = span.members[0]
        done = pieces.setdefault(path, {})
        done[span.start] = (crc, span.end - span.start)
        meter.add(span.end - span.start)
        if len(done) < -(-size // PIECE):
            return
        partial = _partial_folder(folders, span)
        if combine_crc32(done[start] for start in sorted(done)) != expected:
            remove_tree(partial)
            raise _damaged(folders.source + span.shard, path)
        if marks:
            disk.give_mode(os.path.join(partial, "file"), marks)
        final = os.path.join(folders.dest, path)
        system.replace(os.path.join(partial, "file"), final)
        remove_tree(partial)
        ledger.record(path, entry_for(os.lstat(final), version_for(expected, marks)))
        meter.add(files=1)

    def finish(span: Span, result: int | list[str]) -> None:
        if isinstance(result, int):
            finish_piece(span, result)
            return
        paths, _, sizes, _, _ = zip(*span.members)
        ledger.record_all(zip(paths, result))
        meter.add(sum(sizes), len(result))

    with Workers(
        storage,
        fetch_span,
        folders,
        finish,
        threads=THREADS,
        batch=1,
        warm_up=WHILE_WORKERS_START,
        joins_in=True,
    ) as workers:
        for span in _spans(pack, wanted):
            workers.submit(span)


def _spans(pack: Pack, wanted: dict[str, str]) -> Iterator[Span]:
    for shard in pack.shards():
        version = pack.stored[shard.name].version
        members: list[tuple[str, int, int, int, str]] = []
        start = end = 0
        for key, offset, size, crc, marks in zip(
            shard.paths, shard.offsets, shard.sizes, shard.crc32, shard.marks()
        ):
            path = wanted.get(key)
            if path is None:
                continue
            is_near = end <= offset <= end + GAP and offset + size - start <= RANGE
            if members and not (is_near and size <= PIECE and len(members) < RANGE_FILES):
                yield Span(shard.name, version, start, end, members)
                members = []
            if size > PIECE:
                for piece in range(offset, offset + size, PIECE):
                    stop = min(piece + PIECE, offset + size)
                    yield Span(shard.name, version, piece, stop, [(path, offset, size, crc, marks)])
                continue
            if not members:
                start = offset
            members.append((path, offset, size, crc, marks))
            end = offset + size
        if members:
            yield Span(shard.name, version, start, end, members)


class Span(NamedTuple):
    """One request: whole files as (path, offset in the shard, size, CRC, marks), or a piece of one."""

    shard: str
    version: str
    start: int
    end: int
    members: list[tuple[str, int, int, int, str]]

    @property
    def is_piece(self) -> bool:
        return self.members[0][2] > PIECE


class Folders(NamedTuple):
    """Where the workers of one `unpack` read and write."""

    source: str
    dest: str
    scratch: str
    parts: str  # outlives a kill


def fetch_span(storage: Storage, folders: Folders, span: Span) -> int | list[str]:
    """Fetch one span in a worker. Return the CRC of a piece, or the ledger entries of whole files."""
    if span.is_piece:
        return _fetch_piece(storage, folders, span)
    if span.start == span.end:
        return _write_batch(storage, folders, span, memoryview(b""))
    url, entries = folders.source + span.shard, []
    with storage.open_range(url, span.start, span.end - span.start, span.version) as stream:
        for batch in _batches(span):
            entries += _write_batch(storage, folders, batch, _fill(stream, folders.source, batch))
    return entries


def _partial_folder(folders: Folders, span: Span) -> str:
    """Return the folder of a large file under way. It holds "file", and a receipt for each finished piece."""
    path, _, size, crc, _ = span.members[0]
    return os.path.join(folders.parts, f"{zlib.crc32(os.fsencode(path))}-{size}-{crc}")


def _damaged(url: str, path: str) -> CorruptError:
    return CorruptError(f"{path!r} in {url} does not match its checksum. Run `jobkit pack` again.")


def _batches(span: Span) -> Iterator[Span]:
    start, first = span.start, 0
    for count, (_, offset, size, _, _) in enumerate(span.members, 1):
        if offset + size - start >= BATCH or count == len(span.members):
            yield Span(span.shard, span.version, start, offset + size, span.members[first:count])
            start, first = offset + size, count


def _write_batch(storage: Storage, folders: Folders, batch: Span, data: memoryview) -> list[str]:
    try:
        return _write_checked(batch, data, folders)
    except CorruptError:  # the damage may have happened on the way
        bucket = storage.bucket(parse(folders.source))
        return bucket.call(lambda _: _write_checked(batch, _read(storage, folders.source, batch), folders))


def _fill(stream: ObjectReader, source: str, span: Span) -> memoryview:
    """Read a span from the stream into this thread's buffer, which the next call reuses."""
    length = span.end - span.start
    if len(getattr(_buffers, "buffer", b"")) <= length:
        _buffers.buffer = memoryview(bytearray(length + length // 8 + 1))
    data: memoryview = _buffers.buffer[:length]
    if stream.fill(data) != length:
        raise _damaged(source + span.shard, span.members[-1][0])
    return data


def _read(storage: Storage, source: str, span: Span) -> memoryview:
    if span.start == span.end:
        return memoryview(b"")
    with storage.open_range(source + span.shard, span.start, span.end - span.start, span.version) as stream:
        return _fill(stream, source, span)


def _write_checked(span: Span, data: memoryview, folders: Folders) -> list[str]:
    with _writing:
        for path, offset, size, crc, _ in span.members:
            offset -= span.start
            if zlib.crc32(data[offset : offset + size]) != crc:
                raise _damaged(folders.source + span.shard, path)
        return _write_files(span, data, folders)


def _write_files(span: Span, data: memoryview, folders: Folders) -> list[str]:
    # Creating a file locks its folder, so each process has its own. Open folders save walking long paths.
    private = os.path.join(folders.scratch, str(os.getpid()))
    os.makedirs(private, exist_ok=True)
    if system.WINDOWS:  # which cannot work relative to an open folder
        return list(_write_by_path(span, data, f"{private}/file", folders.dest))
    scratch, dest, entries = os.open(private, os.O_RDONLY), os.open(folders.dest, os.O_RDONLY), []
    try:
        for path, offset, size, crc, marks in span.members:
            offset -= span.start
            mode = mode_for(marks) if marks else 0o666
            descriptor = os.open("file", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode, dir_fd=scratch)
            try:
                disk.write_at(descriptor, data[offset : offset + size], 0)
            finally:
                os.close(descriptor)
            os.replace("file", path, src_dir_fd=scratch, dst_dir_fd=dest)
            entries.append(entry_for(os.stat(path, dir_fd=dest), version_for(crc, marks)))
    finally:
        os.close(scratch)
        os.close(dest)
    return entries


def _write_by_path(span: Span, data: memoryview, temporary: str, dest: str) -> Iterator[str]:
    for path, offset, size, crc, marks in span.members:
        with open(temporary, "wb") as file:
            file.write(data[offset - span.start :][:size])
        system.replace(temporary, f"{dest}/{path}")
        yield entry_for(os.lstat(f"{dest}/{path}"), version_for(crc, marks))


def _fetch_piece(storage: Storage, folders: Folders, span: Span) -> int:
    folder, position = _partial_folder(folders, span), span.start - span.members[0][1]
    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(
        os.path.join(folder, "file"), os.O_RDWR | os.O_CREAT | system.BINARY, mode_for(span.members[0][4])
    )
    try:
        with open(os.path.join(folder, str(position)), "a+", encoding="ascii") as receipt:
            receipt.seek(0)
            noted = receipt.read().split()
            if noted and noted[-1] == str(disk.crc32_of(descriptor, position, span.end - span.start)):
                return int(noted[-1])
            data = _read(storage, folders.source, span)
            disk.write_at(descriptor, data, position)
            crc = zlib.crc32(data)
            receipt.write(f" {crc}")
            return crc
    finally:
        os.close(descriptor)
