"""Uploading one file to one object, which appears whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import zlib
from typing import Callable, NamedTuple

from jobkit import system
from jobkit.errors import CorruptError, NotFoundError, StorageError
from jobkit.storage import disk
from jobkit.storage.bucket import Bucket
from jobkit.storage.digest import Digest, combine_crc32, digest_of
from jobkit.storage.faults import changed, disk_error
from jobkit.storage.pool import Pool, check_cancelled
from jobkit.storage.store import Store, Stored, is_private, marks_of_mode

PART = 8 << 20  # up to here, a file is one request
MOST_PARTS = 10_000
_BUFFERED = 64 << 20


class Piece(NamedTuple):
    """A range of a file."""

    start: int
    length: int
    crc32: int


class Parts:
    """Cuts a file into parts and sends each. `blocks.ReusedParts` has the store copy some instead."""

    def block_size(self, size: int) -> int:
        """Return the length of the blocks that get a CRC-32 each."""
        return max(PART, -(-size // MOST_PARTS))

    def is_stored(self, bucket: Bucket, digest: Digest) -> bool:
        """Say whether the bucket holds the whole file under another key."""
        return False

    def plan(self, bucket: Bucket, digest: Digest, blocks: list[Piece]) -> list[Piece]:
        """Make the parts from the blocks."""
        return blocks

    def send(self, bucket: Bucket, key: str, upload: str, number: int, start: int, data: bytes) -> str:
        """Store one part, and return its tag."""
        return bucket.call(lambda store: store.put_part(key, upload, number, start, data))


def send_file(
    bucket: Bucket,
    path: str,
    key: str,
    before_publish: Callable[[], None],
    on_bytes: Callable[[int], None],
    parts: Parts | None = None,
    private: bool | None = None,
    executable: bool = False,
) -> Stored:
    """Upload a file, in parts if it is large. It is opened once, so it may be deleted or renamed meanwhile.

    Unless `private` says otherwise, the object is as private as the file.
    It is executable if the file is, or with `executable`.
    """
    try:
        fd = system.open_to_read(path)
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"{path} does not exist.") from None
    except OSError as error:
        raise disk_error("read", path, error) from error
    try:
        source = _Source(path, fd, before_publish, private)
        source.executable |= executable
        send = _send_whole if source.size <= PART else _send_parts
        return send(bucket, source, key, on_bytes, parts or Parts())
    except OSError as error:
        raise disk_error("read", path, error) from error
    finally:
        os.close(fd)


class _Source:
    def __init__(self, path: str, fd: int, before_publish: Callable[[], None], private: bool | None) -> None:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{path} is not a file.")
        self.path, self.fd, self.size, self._written = path, fd, status.st_size, status.st_mtime_ns
        self.executable = bool(status.st_mode & stat.S_IXUSR)
        self.private = is_private(marks_of_mode(status.st_mode)) if private is None else private
        self.before_publish = before_publish

    def read(self, start: int, length: int) -> bytes:
        data = system.pread(self.fd, length, start)
        if len(data) < length:
            data += b"".join(disk.read_chunks(self.fd, start + len(data), length - len(data)))
        if len(data) < length:
            raise changed(self.path)
        return data

    def check_unchanged(self) -> None:
        status = os.fstat(self.fd)
        if (status.st_size, status.st_mtime_ns) != (self.size, self._written):
            raise changed(self.path)


def _send_whole(
    bucket: Bucket, source: _Source, key: str, on_bytes: Callable[[int], None], parts: Parts
) -> Stored:
    data = source.read(0, source.size)
    digest = digest_of(data)._replace(executable=source.executable, private=source.private)
    if parts.is_stored(bucket, digest):
        return _send_parts(bucket, source, key, on_bytes, parts)

    def publish(store: Store) -> str:
        source.before_publish()
        source.check_unchanged()
        return store.put(key, data, digest)

    version = bucket.call(publish)
    on_bytes(source.size)
    return Stored(source.size, digest.sha256, version)


def _send_parts(
    bucket: Bucket, source: _Source, key: str, on_bytes: Callable[[int], None], parts: Parts
) -> Stored:
    # A store takes metadata only when an upload begins, so the file is read once for its digest.
    digest, blocks = _checksums(source, parts.block_size(source.size))
    pieces = parts.plan(bucket, digest, blocks)
    upload = bucket.call(lambda store: store.begin_upload(key, digest))
    tags = [""] * len(pieces)

    def send(index: int, start: int, length: int, crc: int) -> None:
        data = source.read(start, length)
        if zlib.crc32(data) != crc:
            raise changed(source.path)
        tags[index] = parts.send(bucket, key, upload, index + 1, start, data)
        on_bytes(length)

    def publish(store: Store) -> None:
        source.before_publish()
        source.check_unchanged()
        try:
            store.complete_upload(key, upload, tuple(tags))
        except NotFoundError:  # an earlier try may have succeeded and lost its answer
            head = store.head(key)
            if head is None or head.digest != digest:
                raise

    try:
        with Pool(max(2, _BUFFERED // max(piece.length for piece in pieces))) as pool:
            for index, piece in enumerate(pieces):
                pool.submit(send, index, *piece)
        bucket.call(publish)
    except BaseException:
        with contextlib.suppress(StorageError):  # one try: the store may be what failed
            bucket.store.abort_upload(key, upload)
        raise
    head = bucket.head(key)
    if head and head.digest == digest and head.info.size != source.size:
        raise CorruptError(
            f"{bucket.store.root}{key} holds {head.info.size:,} bytes of {source.size:,} sent."
        )
    ours = head and head.digest in (None, digest)
    return Stored(source.size, digest.sha256, head.info.version if head and ours else "")


def _checksums(source: _Source, step: int) -> tuple[Digest, list[Piece]]:
    sha256, blocks = hashlib.sha256(), []
    for start in range(0, source.size, step):
        check_cancelled()
        length, crc = min(step, source.size - start), 0
        for chunk in disk.read_chunks(source.fd, start, length):
            sha256.update(chunk)
            crc = zlib.crc32(chunk, crc)
        blocks.append(Piece(start, length, crc))
    source.check_unchanged()
    whole = combine_crc32((crc, length) for _, length, crc in blocks)
    return Digest(sha256.hexdigest(), whole, source.executable, source.private), blocks
