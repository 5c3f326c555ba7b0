"""File locks. The kernel drops them when their holder dies, so none is ever stale."""

from __future__ import annotations

import errno
import os
from contextlib import contextmanager, nullcontext, suppress
from typing import Iterator

from jobkit import system
from jobkit.errors import StagingError
from jobkit.staging.names import refuse_broken_link

UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    """A lock that is held until `release`, the end of a `with` block, or the end of the process."""

    def __init__(self, descriptor: int, shared: bool) -> None:
        self._descriptor: int | None = descriptor
        self._shared = shared

    def release(self) -> None:
        """Give the lock up. A second call does nothing."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is None:
            return
        # Closing alone leaves the lock with forked children: right for readers, wrong for a writer.
        if not self._shared:
            with suppress(OSError):
                system.unlock(descriptor)
        os.close(descriptor)

    def __enter__(self) -> Lock:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def try_lock(path: str, *, shared: bool = False, make_folder: bool = False) -> Lock | None:
    """Lock `path`, or return None if someone else has it. A holder may delete the file."""
    try:
        if make_folder:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = system.open_to_lock(path)
    except (FileNotFoundError, FileExistsError):
        if os.path.isfile(os.path.dirname(path)):
            raise
        refuse_broken_link(os.path.dirname(path))
        return None  # its folder is being evicted
    try:
        system.lock(descriptor, shared)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return Lock(descriptor, shared)
    except (BlockingIOError, PermissionError, FileNotFoundError):
        pass
    except OSError as error:
        os.close(descriptor)
        if error.errno in UNSUPPORTED:
            raise StagingError(
                f"The file system of {path} has no file locks. Set JOBKIT_CACHE to a folder on a local disk."
            ) from error
        raise
    os.close(descriptor)
    return None


@contextmanager
def lock_if_free(path: str) -> Iterator[bool]:
    """Hold the lock on `path` during the block unless someone else has it. Yield whether it is held."""
    lock = try_lock(path)
    with lock or nullcontext():
        yield lock is not None


def try_lock_folder(folder: str) -> Lock | None:
    """Lock a folder without putting a file in it, or return None if someone else has it."""
    descriptor = system.open_to_read(folder)
    try:
        system.lock(descriptor)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # on a file system that cannot lock folders, everyone goes ahead
    return Lock(descriptor, shared=False)
