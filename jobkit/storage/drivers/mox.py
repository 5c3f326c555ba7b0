"""OBS through the moxing of a ModelArts image, which uses the job's own credentials.

moxing shows no ETag and no metadata: a version is the size and time, and a listing costs a request per object.
Times are whole seconds, so a version is given out only once its second is over: see `_settled`.
Only its calls' first two arguments and documented keywords are used.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import tempfile
import time
from typing import Iterable, Iterator, Sequence

from jobkit.errors import JobkitError, NotFoundError, StorageError, UsageError
from jobkit.storage import disk
from jobkit.storage.digest import Digest
from jobkit.storage.faults import TransientError, changed, disk_errors, http_error
from jobkit.storage.pool import map_in_threads
from jobkit.storage.store import Body, Data, Head, ObjectInfo, Store

_CALLS = ("File", "copy", "list_directory", "read", "remove", "stat", "write")
_WHOLE = 8 << 20  # up to here, an object is read in one call
_BLOCK = 16 << 20
_STAT_THREADS = 32
_STAT_BATCH = 1000
_SETTLING_ROUNDS = 4
_LARGEST_CLOCK_ERROR = 16 * 60  # OBS refuses a machine whose clock is further off
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))


def why_unusable() -> str:
    """Say why the platform's own moxing cannot be used here, or return nothing if it can."""
    try:
        module = importlib.import_module("moxing")
    except Exception as error:  # it imports frameworks that may be broken in a custom image
        return f"moxing cannot be imported ({error})."
    origin = os.path.realpath(getattr(module, "__file__", None) or _PACKAGE)
    complete = all(hasattr(getattr(module, "file", None), name) for name in _CALLS)
    if not complete or origin.startswith(_PACKAGE + os.sep):
        return "the module named moxing here is not the platform's."
    return ""


class MoxingStore(Store):
    """A bucket reached through `moxing.file`."""

    def __init__(self, access: None, scheme: str, bucket: str, timeout: float) -> None:
        problem = why_unusable()
        if problem:
            raise UsageError(f"The moxing storage driver works only in a ModelArts image: {problem}")
        self.root = f"{scheme}://{bucket}/"
        file = importlib.import_module("moxing").file
        self._file = getattr(file, "__wrapped__", file)  # in a rank, the stand-in is in front of it
        self._least_lead = float("-inf")  # the store's clock is at least this far ahead of the monotonic one

    def list(self, prefix: str, start_after: str = "") -> Iterator[ObjectInfo]:
        names = self._names(prefix, recursive=True)
        parents = {name.rpartition("/")[0] for name in names}
        after = os.fsencode(start_after)
        leaves = (name for name in names if name not in parents and os.fsencode(name) > after)
        return (entry for entry in self._entries(prefix, leaves) if isinstance(entry, ObjectInfo))

    def list_level(self, prefix: str) -> Iterator[ObjectInfo | str]:
        return self._entries(prefix, self._names(prefix, recursive=False))

    def head(self, key: str) -> Head | None:
        (found,) = self._settled([key])
        return Head(found, None) if isinstance(found, ObjectInfo) else None

    def get(self, key: str, start: int = 0, length: int | None = None, version: str | None = None) -> Body:
        found = self._look(key)
        if isinstance(found, ObjectInfo) and not version and (start or length or found.size > _WHOLE):
            (found,) = self._settled([key])  # several requests must be held to one version
        if not isinstance(found, ObjectInfo):
            raise NotFoundError(f"{self.root}{key} does not exist.")
        return _Body(self, found, start, length)

    def put(self, key: str, data: Data, digest: Digest) -> str:
        with _translated(self.root + key):
            self._file.write(self.root + key, bytes(data), binary=True)
        return self._confirm(key, len(data))

    def delete(self, key: str) -> None:
        with _translated(self.root + key):
            self._file.remove(self.root + key, recursive=False)

    def begin_upload(self, key: str, digest: Digest) -> str:
        """Gather the parts in one file on the large disk, because moxing sends only whole files."""
        roots = (os.environ.get("JOBKIT_CACHE"), "/cache")
        folder = next((root for root in roots if root and os.access(root, os.W_OK)), tempfile.gettempdir())
        spool = disk.temporary_name(folder)
        with disk_errors("write", spool):
            os.close(disk.create(spool))
        return spool

    def put_part(self, key: str, upload: str, number: int, offset: int, data: Data) -> str:
        with disk_errors("write", upload), open(upload, "r+b", buffering=0) as file:
            disk.write_at(file.fileno(), data, offset)
        return ""

    def complete_upload(self, key: str, upload: str, tags: tuple[str, ...]) -> None:
        with _translated(self.root + key):
            self._file.copy(upload, self.root + key)
        self._confirm(key, os.path.getsize(upload))
        disk.discard(upload)

    def abort_upload(self, key: str, upload: str) -> None:
        disk.discard(upload)

    def _confirm(self, key: str, size: int) -> str:
        found = self._look(key)
        if not isinstance(found, ObjectInfo) or found.size != size:
            raise TransientError(f"{self.root}{key}: moxing reported success, but the object is not whole.")
        return found.version

    def _names(self, prefix: str, recursive: bool) -> Iterable[str]:
        try:
            with _translated(self.root + prefix):
                names = self._file.list_directory(self.root + prefix, recursive=recursive)
                return sorted({name.rstrip("/") for name in names} - {""}, key=os.fsencode)
        except NotFoundError:
            return []
        except TransientError as error:
            # What a missing folder raises is not documented. A fault of the store must not pass for one.
            if not hasattr(error.__cause__, "resp") and self._look(prefix.rstrip("/")) is None:
                return []
            raise

    def _entries(self, prefix: str, names: Iterable[str]) -> Iterator[ObjectInfo | str]:
        listed = [*names]
        for start in range(0, len(listed), _STAT_BATCH):
            batch = listed[start : start + _STAT_BATCH]
            for name, found in zip(batch, self._settled([prefix + name for name in batch])):
                if found:
                    yield found._replace(key=name) if isinstance(found, ObjectInfo) else name

    def _settled(self, keys: Sequence[str]) -> Iterable[ObjectInfo | str | None]:
        """Look at keys, and again at those that a write of the same size and second could still replace."""
        found: dict[str, ObjectInfo | str | None] = {}
        for _ in range(_SETTLING_ROUNDS):
            asked = time.monotonic()
            found.update(zip(keys, map_in_threads(self._look, keys, _STAT_THREADS)))
            infos = [info for info in map(found.get, keys) if isinstance(info, ObjectInfo)]
            store_time = max(asked + self._least_lead, time.time() - _LARGEST_CLOCK_ERROR)
            fresh = [info for info in infos if info.modified + 1 > store_time]
            if not fresh:
                return found.values()
            keys = [info.key for info in fresh]
            over = max(info.modified for info in fresh) + 1.01 - self._least_lead
            time.sleep(max(0.0, over - time.monotonic()))
        # These are rewritten all the time, and get a version that no later look will match.
        found.update((info.key, info._replace(version=os.urandom(8).hex())) for info in fresh)
        return found.values()

    def _look(self, key: str) -> ObjectInfo | str | None:
        """Describe an object. A folder gives its key, and a missing one None."""
        try:
            with _translated(self.root + key):
                status = self._file.stat(self.root + key)
        except NotFoundError:
            return None
        if status.is_directory:
            return key
        size, written = int(status.length), int(status.mtime_nsec)
        self._least_lead = max(self._least_lead, written / 1e9 - time.monotonic())
        return ObjectInfo(key, size, f"{size:x}-{written:x}", written / 1e9)


class _Body(Body):
    """Each block is checked against the object's version, since moxing cannot pin a read to one."""

    def __init__(self, store: MoxingStore, info: ObjectInfo, start: int, length: int | None) -> None:
        self._store, self._file, self._key = store, store._file, info.key
        self.size, self.version = info.size, info.version
        self._position = start
        self._end = info.size if length is None else min(info.size, start + length)
        self._block = memoryview(b"")

    def read(self, limit: int) -> Data:
        if not self._block and self._position < self._end:
            self._block = memoryview(self._fetch(min(_BLOCK, self._end - self._position)))
            self._position += len(self._block)
        chunk, self._block = self._block[:limit], self._block[limit:]
        return chunk

    def close(self) -> None:
        self._block = memoryview(b"")

    def _fetch(self, length: int) -> bytes:
        url = self._store.root + self._key
        with _translated(url):
            if length == self.size <= _WHOLE:
                data = bytes(self._file.read(url, binary=True))
                if len(data) == length:  # one request, so one version
                    return data
            else:
                with self._file.File(url, "rb") as file:
                    file.seek(self._position)
                    data = bytes(file.read(length))
        found = self._store._look(self._key)
        if not isinstance(found, ObjectInfo) or found.version != self.version or len(data) > length:
            raise changed(url)
        return data


@contextlib.contextmanager
def _translated(url: str) -> Iterator[None]:
    try:
        yield
    except JobkitError:
        raise
    except Exception as error:
        raise _as_storage_error(url, error) from error


def _as_storage_error(url: str, error: Exception) -> StorageError:
    if type(error).__name__ == "MoxFileNotExistsException":
        return NotFoundError(f"{url} does not exist.")
    reply = getattr(error, "resp", None)
    status = getattr(reply, "status", None)
    if isinstance(status, int) and status >= 300:  # a stream that broke has the status 200
        return http_error(url, status, getattr(reply, "errorCode", None) or "", "through moxing")
    return TransientError(f"{url}: moxing failed with {type(error).__name__}: {error}.")
