"""Downloading one object to one file: it is written under a temporary name, checked, then renamed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
import zlib
from typing import Callable, NamedTuple, Optional

from jobkit.errors import CorruptError
from jobkit.storage import disk
from jobkit.storage.bucket import Bucket, ObjectReader, damaged, get_pinned
from jobkit.storage.digest import Digest, combine_crc32
from jobkit.storage.faults import TransientError, changed, disk_error, disk_errors
from jobkit.storage.pool import Pool, check_cancelled
from jobkit.storage.relay import Fetched, RelayedBody
from jobkit.storage.store import Head, ObjectInfo, Store, marks_for, mode_for

SMALL = 8 << 20  # up to here, an object is one request
PART = 32 << 20
PART_THREADS = 8
PARTIAL_PREFIX = ".jobkit-part-"


class Download(NamedTuple):
    """The version of an object that `info` describes, and the file that it is to become.

    Its size and jobkit's own digest are always checked. `verify` and `sha256` ask for more.
    """

    bucket: Bucket
    key: str
    info: ObjectInfo
    path: str
    work_dir: Optional[str]
    verify: bool
    sha256: Optional[str] = None
    fetched: Optional[Fetched] = None  # its content, if the relay has brought that with other objects

    @property
    def url(self) -> str:
        return self.bucket.store.root + self.key

    def run(self, on_bytes: Callable[[int], None]) -> None:
        """Download the object, whatever its size."""
        if self.info.size > SMALL:
            with disk_errors("write", self.path):
                self._run_large(on_bytes)
        else:
            self.run_small()
            on_bytes(self.info.size)

    def run_small(self) -> None:
        """Download the object in one request."""
        temporary = disk.temporary_name(self.work_dir or os.path.dirname(self.path))

        def attempt(store: Store) -> None:
            try:
                fd = disk.create(temporary, mode_for(self.info.version))
                try:
                    digest = self._receive(store, fd)
                finally:
                    os.close(fd)
                self._check_content(digest, temporary)
                self._publish(digest, temporary)
            except BaseException:
                disk.discard(temporary)
                raise

        try:
            self.bucket.call(attempt)
        except OSError as error:
            raise disk_error("write", self.path, error) from error

    def check_size(self, size: int) -> None:
        """Raise unless the store sends as many bytes as it listed."""
        if size != self.info.size:
            raise CorruptError(
                f"{self.url} was listed with {self.info.size:,} bytes, but the store sends {size:,}. "
                "Try again, and upload it anew if that stays so."
            )

    def _run_large(self, on_bytes: Callable[[int], None]) -> None:
        """Fetch by parallel ranges. With `work_dir`, finished ranges outlive a kill or a lost connection."""
        head = self.bucket.head(self.key)
        if head is None or head.info.version != self.info.version:
            raise changed(self.url)
        self.check_size(head.info.size)
        if self.work_dir:
            name = hashlib.sha256(os.fsencode(f"{self.url}\0{self.path}")).hexdigest()[:32]
            partial = _Partial(os.path.join(self.work_dir, PARTIAL_PREFIX + name), head)
        else:
            partial = _Partial(disk.temporary_name(os.path.dirname(self.path)), head)
        try:
            partial.prepare()
            with Pool(PART_THREADS) as pool:
                for start in partial.ranges:
                    pool.submit(partial.fetch, self, start, on_bytes)
            if head.digest and partial.crc32() != head.digest.crc32:
                raise damaged(self.url)
            self._check_content(head.digest, partial.path)
            self._publish(head.digest, partial.path)
            partial.discard()
        except BaseException as error:
            if not self.work_dir or isinstance(error, (CorruptError, OSError)):
                partial.discard()
            raise

    def _receive(self, store: Store, fd: int) -> Digest | None:
        size = self.info.size
        if not size:  # there is nothing to read, but it has a mode
            head = store.head(self.key)
            return head.digest if head else None
        relay, version = self.bucket.relay, self.info.version
        body = (
            RelayedBody(relay, self.url, version, 0, size, self.fetched)
            if relay
            else get_pinned(store, self.key, 0, None, version)
        )
        try:
            self.check_size(body.size)
            digest, done, crc = body.digest, 0, 0
            while done < size:
                if done:
                    check_cancelled()
                chunk = body.read(disk.CHUNK)
                if not chunk:
                    raise TransientError(f"{self.url}: the connection closed early.")
                if digest:
                    crc = zlib.crc32(chunk, crc)
                disk.write_at(fd, chunk, done)
                done += len(chunk)
        finally:
            body.close()
        if digest and crc != digest.crc32:
            raise damaged(self.url)
        return digest

    def _publish(self, digest: Digest | None, copy: str) -> None:
        if digest and (digest.private or digest.executable):
            disk.give_mode(copy, marks_for(digest.private, digest.executable))
        disk.publish(copy, self.path)

    def _check_content(self, digest: Digest | None, copy: str) -> None:
        if self.sha256:
            with open(copy, "rb", buffering=0) as file:
                if disk.hash_file(file.fileno(), self.info.size, hashlib.sha256()) != self.sha256:
                    raise damaged(self.url)
        elif (
            self.verify
            and self.info.size
            and not matches(self.bucket, self.key, Head(self.info, digest), copy)
        ):
            raise CorruptError(
                f"{self.url} failed verification: the copy differs from the object. "
                "Check the disk, and try again."
            )


def matches(bucket: Bucket, key: str, head: Head, path: str) -> bool:
    """Say whether a local file holds the same bytes as an object. Sizes and clocks alone never say yes."""
    size, version = head.info.size, head.info.version
    with open(path, "rb", buffering=0) as file:
        fd = file.fileno()
        if os.fstat(fd).st_size != size:
            return False
        if head.digest:
            return disk.hash_file(fd, size, hashlib.sha256()) == head.digest.sha256
        if disk.has_md5(fd, size, version):
            return True
        with ObjectReader(bucket, key, version) as reader:
            for chunk in disk.read_chunks(fd, 0, size):
                stored = bytearray(len(chunk))
                reader.fill(memoryview(stored))
                if stored != chunk:
                    return False
            return reader.tell() == size


class _Partial:
    """A file that is being filled. A journal beside it names the object, then lists each finished range."""

    def __init__(self, path: str, head: Head) -> None:
        info = head.info
        self.path = path
        # After a power cut the journal can be ahead of the data. Where CRCs are computed anyway, kept
        # ranges are read back; otherwise they count only until the machine restarts.
        self._boot = "" if head.digest else _boot_id()
        self.ranges = {start: min(PART, info.size - start) for start in range(0, info.size, PART)}
        self._info = info
        self._journal = path + ".ranges"
        self._crcs: dict[int, int] = {}
        self._lock = threading.Lock()

    def prepare(self) -> None:
        title = f"format 1 {PART} {self._info.size} {self._info.version} {self._boot}"
        with contextlib.suppress(OSError, ValueError), open(self._journal, encoding="utf-8") as journal:
            first, *lines, _torn = journal.read().split("\n")
            if first == title and os.path.getsize(self.path) == self._info.size:
                self._crcs = {int(start): int(crc) for start, crc in map(str.split, lines)}
        if not self._crcs:
            self.discard()
            with open(disk.create(self.path, mode_for(self._info.version)), "wb") as file:
                file.truncate(self._info.size)
        with open(self._journal, "w", encoding="utf-8") as journal:
            journal.writelines([title + "\n", *(f"{start} {crc}\n" for start, crc in self._crcs.items())])

    def fetch(self, download: Download, start: int, on_bytes: Callable[[int], None]) -> None:
        length, crc = self.ranges[start], 0
        with open(self.path, "r+b", buffering=0) as file:
            fd = file.fileno()
            if start in self._crcs and (self._boot or disk.crc32_of(fd, start, length) == self._crcs[start]):
                on_bytes(length)
                return
            buffer = memoryview(bytearray(disk.CHUNK))
            with ObjectReader(download.bucket, download.key, self._info.version, start, length) as reader:
                download.check_size(reader.size)
                for count in iter(lambda: reader.readinto(buffer), 0):
                    if not self._boot:
                        crc = zlib.crc32(buffer[:count], crc)
                    disk.write_at(fd, buffer[:count], reader.tell() - count)
                    on_bytes(count)
        with self._lock, open(self._journal, "r+", encoding="utf-8") as journal:
            self._crcs[start] = crc
            journal.seek(0, os.SEEK_END)
            journal.write(f"{start} {crc}\n")

    def crc32(self) -> int:
        return combine_crc32((self._crcs[start], length) for start, length in self.ranges.items())

    def discard(self) -> None:
        disk.discard(self._journal)
        disk.discard(self.path)


def _boot_id() -> str:
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        return file.read().strip()
    return ""
