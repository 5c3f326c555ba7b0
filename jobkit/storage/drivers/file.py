"""A folder as a bucket. Keys are absolute paths, and objects are plain files with nothing beside them."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from typing import Iterator

from jobkit import system
from jobkit.errors import NotFoundError, StorageError
from jobkit.storage import disk
from jobkit.storage.digest import Digest
from jobkit.storage.faults import changed, disk_error, disk_errors
from jobkit.storage.store import (
    BROKEN_LINK,
    Body,
    Data,
    Head,
    ObjectInfo,
    Store,
    marks_for,
    marks_of_mode,
    mode_for,
)

_MISSING = (FileNotFoundError, NotADirectoryError)


class FileStore(Store):
    """The local file system as a store. A file is written under a hidden name, flushed and renamed."""

    root = ""

    def list(self, prefix: str, start_after: str = "") -> Iterator[ObjectInfo]:
        return _walk(prefix, "", os.fsencode(start_after), ())

    def list_level(self, prefix: str) -> Iterator[ObjectInfo | str]:
        for _, name in _entries(prefix):
            if not name.endswith("/"):
                status = _status(prefix + name)
                if status and stat.S_ISREG(status.st_mode):
                    yield _info(name, status)
            elif any(not info.key.endswith("/") for info in self.list(prefix + name)):
                yield name[:-1]  # as in a bucket, a folder exists while it holds something

    def head(self, key: str) -> Head | None:
        status = _status(key)
        return Head(_info(key, status), None) if status and stat.S_ISREG(status.st_mode) else None

    def get(self, key: str, start: int = 0, length: int | None = None, version: str | None = None) -> Body:
        return _FileBody(key, start, length)

    def delete(self, key: str) -> None:
        with disk_errors("delete", key), contextlib.suppress(*_MISSING):
            if os.path.islink(key) or not os.path.isdir(key):
                system.unlink(key)

    def begin_upload(self, key: str, digest: Digest) -> str:
        folder = os.path.dirname(key)
        upload = disk.temporary_name(folder)
        with disk_errors("write", key):
            _make_folders(folder)
            os.close(disk.create(upload, mode_for(marks_for(digest.private, digest.executable))))
        return upload

    def put_part(self, key: str, upload: str, number: int, offset: int, data: Data) -> str:
        with disk_errors("write", key), open(upload, "r+b", buffering=0) as file:
            disk.write_at(file.fileno(), data, offset)
        return ""

    def complete_upload(self, key: str, upload: str, tags: tuple[str, ...]) -> None:
        with disk_errors("write", key):
            _flush(upload)
            system.replace(upload, key)
            _flush(os.path.dirname(key))

    def abort_upload(self, key: str, upload: str) -> None:
        disk.discard(upload)

    def list_uploads(self, prefix: str) -> Iterator[tuple[str, str]]:
        for folder, _, names in os.walk(prefix):
            for name in names:
                if name.startswith(disk.TEMPORARY_PREFIX):
                    yield system.slashed(folder), system.slashed(os.path.join(folder, name))


class _FileBody(Body):
    def __init__(self, path: str, start: int, length: int | None) -> None:
        try:
            self._fd = system.open_to_read(path)
        except _MISSING:
            raise NotFoundError(f"{path} does not exist.") from None
        except OSError as error:
            raise disk_error("read", path, error) from error
        status = os.fstat(self._fd)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise NotFoundError(f"{path} is not a file.")
        _, self.size, self.version, _ = _info(path, status)
        self._path, self._written, self._position = path, status.st_mtime_ns, start
        self._end = self.size if length is None else min(self.size, start + length)

    def read(self, limit: int) -> Data:
        if self._position >= self._end:
            return b""
        try:
            chunk = system.pread(self._fd, min(limit, self._end - self._position), self._position)
            rewritten = os.fstat(self._fd).st_mtime_ns != self._written
        except OSError as error:
            raise disk_error("read", self._path, error) from error
        if rewritten or not chunk:
            raise changed(self._path)
        self._position += len(chunk)
        return chunk

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def _walk(root: str, folder: str, after: bytes, above: tuple[tuple[int, int], ...]) -> Iterator[ObjectInfo]:
    status = _status(root + folder)
    if status is None:
        return
    identity = (status.st_dev, status.st_ino)
    if identity in above:
        raise StorageError(f"{root}{folder} links back to a folder that holds it. Remove the link.")
    entries, encoded = _entries(root + folder), os.fsencode(folder)
    if not entries and encoded > after:
        yield _info(folder, status)._replace(size=0, version="")
    for order, name in entries:
        key = encoded + order
        if name.endswith("/"):
            if key > after or after.startswith(key):
                yield from _walk(root, folder + name, after, (*above, identity))
        elif key > after:
            status = _status(root + folder + name)
            if status and stat.S_ISREG(status.st_mode):
                yield _info(folder + name, status)
            elif status is None and os.path.islink(root + folder + name):
                yield ObjectInfo(folder + name, 0, BROKEN_LINK, 0)


def _entries(folder: str) -> list[tuple[bytes, str]]:
    """List a folder in the order of its keys. The name of a subfolder ends in a slash."""
    with disk_errors("list", folder), contextlib.suppress(*_MISSING), os.scandir(folder) as scan:
        names = [entry.name + "/" if entry.is_dir() else entry.name for entry in scan]
        return sorted(
            (os.fsencode(name), name) for name in names if not name.startswith(disk.TEMPORARY_PREFIX)
        )
    return []


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except _MISSING:
        return None
    except OSError as error:
        raise disk_error("read", path, error) from error


def _info(key: str, status: os.stat_result) -> ObjectInfo:
    # The change time gives away a rewrite whose modification time was put back.
    version = f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}-{system.changed_ns(status):x}"
    return ObjectInfo(key, status.st_size, version + marks_of_mode(status.st_mode), status.st_mtime)


def _make_folders(folder: str) -> None:
    if os.path.isdir(folder):
        return
    parent = os.path.dirname(folder)
    if parent != folder:  # a drive may be missing
        _make_folders(parent)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
    _flush(parent)


def _flush(path: str) -> None:
    try:
        system.flush(path)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # some mounts cannot be flushed
            raise
