"""`Storage`, the front door of this package: it reads, writes and lists objects by URL."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import threading
from typing import Any, BinaryIO, Callable, Iterator, Union

from jobkit.errors import NotFoundError, UsageError
from jobkit.storage import disk, upload
from jobkit.storage.bucket import Bucket, ObjectReader
from jobkit.storage.digest import digest_of
from jobkit.storage.download import Download
from jobkit.storage.faults import disk_errors
from jobkit.storage.location import Location, parse
from jobkit.storage.pool import Pool
from jobkit.storage.relay import Extent, Fetched, Relay
from jobkit.storage.settings import StorageSettings
from jobkit.storage.store import BROKEN_LINK, ObjectInfo, Stored

__all__ = ["ObjectInfo", "PathLike", "Storage", "Stored", "one_at_a_time"]

PathLike = Union[str, "os.PathLike[str]"]


class Storage:
    """Reads and writes objects in any bucket or folder. It may be shared by threads and used after a fork.

    A transient fault is retried until `patience` seconds have passed without progress. With a `relay`,
    reads of a known version go through that.
    """

    def __init__(
        self,
        settings: StorageSettings | None = None,
        *,
        patience: float = 60.0,
        on_notice: Callable[[str], None] | None = None,
        relay: Relay | None = None,
    ) -> None:
        self.relay = relay
        self.settings = settings or StorageSettings()
        self.patience = patience
        self._on_notice = on_notice
        self._buckets: dict[tuple[int, str, str], Bucket] = {}
        self._opening: dict[tuple[int, str, str], threading.Lock] = {}

    def through(self, relay: Relay | None) -> Storage:
        """Return a storage like this one, with this relay."""
        return Storage(self.settings, patience=self.patience, on_notice=self._on_notice, relay=relay)

    def read_bytes(self, url: str) -> bytes:
        """Return one whole version of an object, even while it is being replaced."""
        bucket, key = self._object(url)

        def read(_store: object) -> bytes:
            with ObjectReader(bucket, key) as reader:
                return reader.readall()

        return bucket.call(read, any_version=True)

    def write_bytes(self, url: str, data: bytes, *, private: bool = False) -> None:
        """Store `data` as an object, which appears whole or not at all."""
        bucket, key = self._object(url)
        digest = digest_of(data)._replace(private=private)
        bucket.call(lambda store: store.put(key, data, digest))

    def stat(self, url: str) -> ObjectInfo | None:
        """Describe an object under its whole key. Return None if it is missing or is a folder."""
        location = parse(url)
        bucket = self.bucket(location)
        head = None if location.key == location.prefix else bucket.head(location.key)
        return head.info if head else None

    def age(self, url: str) -> float | None:
        """Return the seconds since an object was written, whatever its writer's clock said. None if it is missing."""
        info = self.stat(url)
        return None if info is None else self.bucket(parse(url)).store.now() - info.modified

    def is_folder(self, url: str) -> bool:
        """Say whether anything lies under `url`, be it only the folder's own marker."""
        location = parse(url)
        return next(self.bucket(location).list(location.prefix), None) is not None

    def list(self, url: str, start_after: str = "", markers: bool = False) -> Iterator[ObjectInfo]:
        """Yield everything under a folder in byte order, with relative keys. Folder markers end in a slash."""
        location = parse(url)
        for info in self.bucket(location).list(location.prefix, start_after):
            if info.key and (markers or info.size or (info.key[-1] != "/" and info.version != BROKEN_LINK)):
                yield info

    def list_folder(self, url: str) -> tuple[builtins.list[str], builtins.list[ObjectInfo]]:
        """Return the names of the folders, and the objects, that lie directly under `url`."""
        location = parse(url)
        entries = self.bucket(location).call(lambda store: [*store.list_level(location.prefix)])
        folders = sorted({entry for entry in entries if entry and isinstance(entry, str)})
        return folders, [entry for entry in entries if isinstance(entry, ObjectInfo) and entry.key]

    def delete(self, url: str) -> None:
        """Delete one object, if it exists."""
        _delete(*self._object(url))

    def delete_folder(self, url: str) -> int:
        """Delete everything under the folder `url`, and return the number of objects."""
        location = parse(url)
        bucket, prefix, deleted = self.bucket(location), location.prefix, 0
        if location.is_local:
            return _remove_local_folder(str(location.path))
        with Pool(16) as pool:
            for key, *_ in bucket.list(prefix):
                pool.submit(_delete, bucket, prefix + key)
                deleted += bool(key) and not key.endswith("/")
        return deleted

    def read_range(self, url: str, start: int, length: int, version: str | None = None) -> bytes:
        """Return `length` bytes from `start`, or fewer if the object ends first."""
        if length <= 0:
            return b""
        with self.open_range(url, start, length, version) as reader:
            return reader.readall()

    def read_extent(self, extent: Extent) -> Fetched:
        """Return a range of one version, with the object's size and digest."""
        with self.open_range(extent.url, extent.start, extent.length, extent.version) as reader:
            data = memoryview(bytearray(max(0, min(extent.length, reader.size - extent.start))))
            reader.fill(data)
            return Fetched(data, reader.size, reader.digest)

    def open_range(self, url: str, start: int, length: int, version: str | None = None) -> ObjectReader:
        """Open an unbuffered stream over a range of at least one byte. It costs one request unless it is cut."""
        return ObjectReader(*self._object(url), version, start, length)

    def open(self, url: str, info: ObjectInfo | None = None) -> BinaryIO:
        """Open a seekable stream over one version of an object. It resumes after a cut."""
        return io.BufferedReader(ObjectReader(*self._object(url), info.version if info else None), 1 << 18)

    def upload_file(
        self,
        path: PathLike,
        url: str,
        *,
        before_publish: Callable[[], None] | None = None,
        on_bytes: Callable[[int], None] | None = None,
        parts: upload.Parts | None = None,
        private: bool = False,
        executable: bool = False,
    ) -> Stored:
        """Store a file as an object. Nothing is published if the file changes or `before_publish` raises.

        With `private`, only its owner can read it in a folder bucket, or any copy that is made of it.
        `executable` is for a file on a disk that has no modes.
        """
        bucket, key = self._object(url)
        (report,) = one_at_a_time(on_bytes)
        return upload.send_file(
            bucket, os.fspath(path), key, before_publish or (lambda: None), report, parts, private, executable
        )

    def download_file(
        self,
        url: str,
        path: PathLike,
        *,
        sha256: str | None = None,
        on_bytes: Callable[[int], None] | None = None,
        work_dir: PathLike | None = None,
        verify: bool = False,
        listed: ObjectInfo | None = None,
    ) -> None:
        """Copy an object to a file, which gets its name only once it is whole and checked.

        With `work_dir`, partial files are kept there, and the next call resumes a large one.
        With `listed`, exactly that version of the object is fetched.
        """
        bucket, key = self._object(url)
        info = listed or self.stat(url)
        if info is None:
            raise NotFoundError(f"{url} does not exist.")
        target = os.path.abspath(path)
        work = os.path.abspath(work_dir) if work_dir else None
        for folder in filter(None, (os.path.dirname(target), work)):
            with disk_errors("create", folder):
                os.makedirs(folder, exist_ok=True)
        Download(bucket, key, info, target, work, verify, sha256).run(*one_at_a_time(on_bytes))

    def abort_uploads(self, url: str) -> int:
        """Drop the unfinished uploads under the folder `url`, and return their number."""
        location = parse(url)
        bucket = self.bucket(location)
        uploads = bucket.call(lambda store: [*store.list_uploads(location.prefix)])
        for key, identifier in uploads:
            _abort(bucket, key, identifier)
        return len(uploads)

    def bucket(self, location: Location) -> Bucket:
        """Return the location's bucket, which is opened on first use."""
        # Keyed by process: a forked child must share neither connections nor locks with its parent.
        name = (os.getpid(), location.scheme, location.bucket)
        if name not in self._buckets:
            with self._opening.setdefault(name, threading.Lock()):
                if name not in self._buckets:
                    self._buckets[name] = Bucket(
                        self.settings, *name[1:], self.patience, self._on_notice, self.relay
                    )
        return self._buckets[name]

    def _object(self, url: str) -> tuple[Bucket, str]:
        location = parse(url)
        if not location.key:
            raise UsageError(f"{url} is a whole bucket, and the name of an object is needed here.")
        return self.bucket(location), location.key


def one_at_a_time(*callbacks: Callable[..., None] | None) -> list[Callable[..., None]]:
    """Wrap callbacks so that no two run at once; a missing one does nothing."""
    lock = threading.Lock()

    def wrap(callback: Callable[..., None] | None) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            if callback:
                with lock:
                    callback(*arguments)

        return call

    return [wrap(callback) for callback in callbacks]


def _delete(bucket: Bucket, key: str) -> None:
    with contextlib.suppress(NotFoundError):
        bucket.call(lambda store: store.delete(key))


def _abort(bucket: Bucket, key: str, upload_id: str) -> None:
    with contextlib.suppress(NotFoundError):
        bucket.call(lambda store: store.abort_upload(key, upload_id))


def _remove_local_folder(folder: str) -> int:
    if not os.path.isdir(folder):
        return 0
    names = [name for _, _, names in os.walk(folder) for name in names]
    with disk_errors("delete", folder):
        disk.remove_tree(folder)
    return sum(not name.startswith(disk.TEMPORARY_PREFIX) for name in names)
