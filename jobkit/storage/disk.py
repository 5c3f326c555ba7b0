"""Reading, hashing, publishing and removing local files."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import itertools
import os
import re
import zlib
from typing import Any, Iterator

from jobkit import system
from jobkit.errors import StorageError
from jobkit.storage.pool import check_cancelled
from jobkit.storage.store import EXECUTABLE, Data, is_private, marks_of_mode

TEMPORARY_PREFIX = ".jobkit-tmp-"
CHUNK = 1 << 20
MAYBE_MD5 = re.compile("[0-9a-f]{32}")

_TOKEN = os.urandom(6).hex()  # process ids repeat across the machines that share a folder
_serial = itertools.count()


def temporary_name(folder: str) -> str:
    """Return a hidden path in `folder` that no other thread, process or machine will choose."""
    return f"{folder}/{TEMPORARY_PREFIX}{_TOKEN}-{os.getpid()}-{next(_serial)}"


def create(path: str, mode: int = 0o666) -> int:
    """Create a file that must not exist yet, and return its descriptor."""
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.BINARY, mode)


def give_mode(path: str, marks: str) -> None:
    """Make a file private, or executable by those who may read it, as the end of a version says."""
    mode = os.stat(path).st_mode & (0o700 if is_private(marks) else 0o777)
    with contextlib.suppress(PermissionError):  # some disks have no modes
        os.chmod(path, mode | (mode & 0o444) >> 2 if marks.endswith(EXECUTABLE) else mode)


def is_private_file(path: str | os.PathLike[str]) -> bool:
    """Say whether only its owner may read a file."""
    return is_private(marks_of_mode(os.stat(path).st_mode))


def make_private_folder(path: str | os.PathLike[str]) -> None:
    """Make a folder that only this user can enter. Refuse one that another user has put under its name."""
    import tempfile

    os.makedirs(path, 0o700, exist_ok=True)
    found = os.lstat(path)
    if found.st_uid != system.user_id():
        # Some network disks give this user's files another owner.
        with tempfile.TemporaryFile(dir=os.path.dirname(path)) as own:
            if found.st_uid != os.fstat(own.fileno()).st_uid:
                raise StorageError(
                    f"{path} belongs to another user, who could read or replace what jobkit puts there. "
                    "Have it removed, or set JOBKIT_CACHE to a folder of your own."
                )
    with contextlib.suppress(PermissionError):  # some disks have no modes
        os.chmod(path, 0o700)


def write_at(fd: int, data: Data, offset: int) -> None:
    """Write all of `data` at `offset`."""
    written = system.pwrite(fd, data, offset)
    while written < len(data):
        written += system.pwrite(fd, memoryview(data)[written:], offset + written)


def read_chunks(fd: int, start: int, length: int) -> Iterator[bytes]:
    """Yield a range of a file in chunks, and stop early if the file is shorter."""
    end = start + length
    while start < end:
        chunk = system.pread(fd, min(CHUNK, end - start), start)
        if not chunk:
            return
        start += len(chunk)
        yield chunk


def crc32_of(fd: int, start: int, length: int) -> int:
    """Return the CRC-32 of a range of a file."""
    crc = 0
    for chunk in read_chunks(fd, start, length):
        crc = zlib.crc32(chunk, crc)
    return crc


def hash_file(fd: int, size: int, hasher: Any) -> str:
    """Feed a file to one of hashlib's hashers, and return the digest in hex."""
    for chunk in read_chunks(fd, 0, size):
        check_cancelled()
        hasher.update(chunk)
    return str(hasher.hexdigest())


def sha256_of(path: str | os.PathLike[str]) -> str:
    """Return a file's SHA-256 in hex."""
    with open(path, "rb") as file:
        return hash_file(file.fileno(), os.fstat(file.fileno()).st_size, hashlib.sha256())


def has_md5(fd: int, size: int, etag: str) -> bool:
    """Say whether an ETag is the file's MD5. A no proves nothing: encryption and multipart give other ETags."""
    try:
        return bool(MAYBE_MD5.fullmatch(etag)) and hash_file(fd, size, hashlib.md5()) == etag
    except ValueError:  # a system in FIPS mode has no MD5
        return False


def publish(temporary: str, path: str) -> None:
    """Move a whole file into place, even from another file system."""
    try:
        system.replace(temporary, path)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    import shutil

    beside = temporary_name(os.path.dirname(path))
    try:
        os.close(create(beside, os.stat(temporary).st_mode & 0o777))
        shutil.copyfile(temporary, beside)
        system.replace(beside, path)
    finally:
        discard(beside)
    discard(temporary)


def discard(path: str) -> None:
    """Remove a file if that is possible, and never fail."""
    with contextlib.suppress(OSError):
        os.unlink(path)


def remove_tree(path: str | os.PathLike[str]) -> None:
    """Remove a file, a link or a folder, if it is there, even one that holds read-only folders."""
    import shutil

    with contextlib.suppress(FileNotFoundError):
        if os.path.islink(path) or not os.path.isdir(path):
            system.unlink(path)
            return
        shutil.rmtree(path, ignore_errors=True)  # someone else may be removing it too
        for parent, folders, files in os.walk(path):
            for name in () if system.HAS_MODES else files:  # there it is the file that is read-only
                system.unlink(os.path.join(parent, name))
            for folder in (parent, *(os.path.join(parent, name) for name in folders)):
                with contextlib.suppress(OSError):
                    if not os.path.islink(folder):
                        os.chmod(folder, os.stat(folder).st_mode | 0o700)
        shutil.rmtree(path)
