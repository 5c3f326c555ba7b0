"""What a driver provides: single attempts on one bucket. Retries and checks are built above it."""

from __future__ import annotations

import stat
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Iterator, NamedTuple, Optional, Union

from jobkit import system
from jobkit.errors import StorageError
from jobkit.storage.digest import Digest

Data = Union[bytes, bytearray, memoryview]


# The version of a local or packed file ends in these where they apply, so a listing tells modes for free.
PRIVATE, EXECUTABLE = "-p", "-x"
BROKEN_LINK = (
    "broken link"  # the version of a link to nothing, which is listed only along with folder markers
)


def marks_for(private: bool, executable: bool) -> str:
    """Return the end of a version that tells this mode."""
    return PRIVATE * private + EXECUTABLE * executable


def marks_of_mode(mode: int) -> str:
    """Return the end of a version that tells these permissions."""
    if not system.HAS_MODES:
        return ""
    return marks_for(not mode & (stat.S_IRGRP | stat.S_IROTH), bool(mode & stat.S_IXUSR))


def is_private(version: str) -> bool:
    """Say whether only its owner may read this version."""
    return version.endswith((PRIVATE, PRIVATE + EXECUTABLE))


def mode_for(version: str) -> int:
    """Return the permissions, before the umask, for a copy of this version."""
    mode = 0o777 if version.endswith(EXECUTABLE) else 0o666
    return mode & 0o700 if is_private(version) else mode


class ObjectInfo(NamedTuple):
    """What a listing says about one object."""

    key: str
    size: int
    version: str  # changes whenever the content does; not necessarily a checksum
    modified: float


class Head(NamedTuple):
    """What the store says when asked about one object."""

    info: ObjectInfo
    digest: Optional[Digest]  # None unless jobkit uploaded the object


class Stored(NamedTuple):
    """What an upload put in the store."""

    size: int
    sha256: str
    version: str = ""  # empty if someone else has already replaced the object


class Body(ABC):
    """One answer to a read. `size` is that of the whole object, whatever range was asked for."""

    size: int
    version: str
    digest: Digest | None = None

    @abstractmethod
    def read(self, limit: int) -> Data:
        """Return up to `limit` bytes, which stay valid until the next call. The result is empty at the end."""

    @abstractmethod
    def close(self) -> None:
        """Release the connection or file."""

    def read_into(self, buffer: memoryview) -> int:
        """Read into `buffer`, and return the number of bytes."""
        chunk = self.read(len(buffer))
        buffer[: len(chunk)] = chunk
        return len(chunk)


class Store(ABC):
    """One bucket as a driver offers it. A store is thread-safe, and tries each call once.

    It raises the errors of jobkit.errors and jobkit.storage.faults, and no others.
    """

    root: str  # root + key is the object's URL
    copies_parts = False  # whether it has `copy_part`

    def now(self) -> float:
        """Return the time by the store's clock, as far as that is known."""
        return time.time()

    @abstractmethod
    def list(self, prefix: str, start_after: str = "") -> Iterator[ObjectInfo]:
        """Yield objects and folder markers in byte order. Keys and `start_after` are relative to `prefix`."""

    @abstractmethod
    def list_level(self, prefix: str) -> Iterator[ObjectInfo | str]:
        """Yield the objects directly under `prefix`, and the names of its folders."""

    @abstractmethod
    def head(self, key: str) -> Head | None:
        """Describe an object, or return None if it is missing."""

    @abstractmethod
    def get(self, key: str, start: int = 0, length: int | None = None, version: str | None = None) -> Body:
        """Read from `start`. The caller compares the body's version, so a driver may ignore `version`."""

    def put(self, key: str, data: Data, digest: Digest) -> str:
        """Store a small object, and return its version. A driver overrides this if one request can do it."""
        upload = self.begin_upload(key, digest)
        try:
            self.complete_upload(key, upload, (self.put_part(key, upload, 1, 0, data),))
        except BaseException:
            with suppress(StorageError):
                self.abort_upload(key, upload)
            raise
        head = self.head(key)
        return head.info.version if head else ""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete an object. A missing one may raise NotFoundError."""

    @abstractmethod
    def begin_upload(self, key: str, digest: Digest) -> str:
        """Begin a multipart upload, and return its id."""

    @abstractmethod
    def put_part(self, key: str, upload: str, number: int, offset: int, data: Data) -> str:
        """Send one part, and return its tag. Numbers start at 1."""

    def copy_part(self, key: str, upload: str, number: int, source: str, start: int, length: int) -> str:
        """Have the store make a part from a range of the object `source`, and return its tag."""
        raise StorageError(f"{self.root} cannot copy a part.")

    @abstractmethod
    def complete_upload(self, key: str, upload: str, tags: tuple[str, ...]) -> None:
        """Join the parts, which makes the object appear."""

    @abstractmethod
    def abort_upload(self, key: str, upload: str) -> None:
        """Drop an unfinished upload. A missing one may raise NotFoundError."""

    def list_uploads(self, prefix: str) -> Iterator[tuple[str, str]]:
        """Yield the key and id of each unfinished upload, if the store keeps any."""
        return iter(())
