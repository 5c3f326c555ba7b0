"""What Linux, macOS and Windows do differently. On POSIX, most names here are the system's own calls."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any, NamedTuple

WINDOWS = sys.platform == "win32"
LINUX = sys.platform == "linux"
MACOS = sys.platform == "darwin"
SET_VARIABLE = '$env:{0}="..." in PowerShell, or set {0}=... in cmd' if WINDOWS else "export {}=..."
HAS_MODES = not WINDOWS  # Windows makes up a file's permissions from its name

# Without this flag for `os.open`, Windows changes line ends and takes Ctrl-Z for the end of the file.
BINARY: int = getattr(os, "O_BINARY", 0)


class DiskFree(NamedTuple):
    """The room on a file system. One that reports no totals has 0 for `size`, or None for `inodes`."""

    size: int
    free: int
    inodes: int | None


def slashed(path: str) -> str:
    """Spell a local path with "/", as keys and URLs are spelled. Windows accepts that too."""
    return path.replace(os.sep, "/")


def slashed_folder(folder: str | os.PathLike[str]) -> str:
    """Spell a folder in the same way and with a final "/", so that a key can be added to it."""
    return slashed(os.path.join(folder, ""))


if sys.platform != "win32":
    import fcntl

    # Keywords for `subprocess`: the child gets no Ctrl-C from the terminal, and outlives it.
    DETACHED: dict[str, Any] = {"start_new_session": True}

    END_SIGNALS = (signal.SIGTERM, signal.SIGHUP)  # what asks a process to end, besides Ctrl-C

    pread, pwrite = os.pread, os.pwrite
    replace, unlink = os.replace, os.unlink
    process_group = os.getpgrp

    def user_id() -> int:
        return os.geteuid()

    def open_to_read(path: str) -> int:
        """Open a file that others may delete or rename meanwhile. A pipe does not make it hang."""
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK)

    def open_to_lock(path: str) -> int:
        """Open or create a file that its holder may delete."""
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)

    def lock(descriptor: int, shared: bool = False) -> None:
        """Lock an open file until it is closed, or raise BlockingIOError."""
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)

    def unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)

    def flush(path: str) -> None:
        """Make a file, or the names in a folder, survive a power cut."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def changed_ns(status: os.stat_result) -> int:
        """Return when a file last changed in any way, as far as the system tells."""
        return status.st_ctime_ns

    def used_bytes(status: os.stat_result) -> int:
        return status.st_blocks * 512

    def disk_free(folder: str) -> DiskFree:
        disk = os.statvfs(folder)
        inodes = disk.f_favail if disk.f_files else None
        return DiskFree(disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize, inodes)

    def host_name() -> str:
        return os.uname().nodename

    def make_private(path: str) -> None:
        """Let no other user open a file."""
        os.chmod(path, 0o600)

    def quote(word: str) -> str:
        """Spell a word of a suggested command so that the user's shell takes it as it is."""
        import shlex

        return shlex.quote(word)

    def home_folders() -> list[str]:
        """Return the home folders of the people who use this machine."""
        import pwd

        first = 501 if MACOS else 1000
        return [os.path.expanduser("~"), *(user.pw_dir for user in pwd.getpwall() if user.pw_uid >= first)]

    def is_alive(pid: int) -> bool:
        """Say whether a process exists, whoever owns it."""
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
        return True

else:
    import ctypes
    import errno
    import msvcrt
    import shutil
    import socket
    import stat
    import subprocess
    import threading
    import time
    from contextlib import contextmanager, suppress
    from ctypes.wintypes import DWORD, HANDLE
    from typing import Callable, Iterator

    # A hidden console of its own, or each program that the child starts would open a window.
    DETACHED = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}

    END_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)

    _READ, _WRITE, _SHARE_ALL, _OPEN_EXISTING, _OPEN_ALWAYS = 1 << 31, 1 << 30, 7, 3, 4
    _FOLDERS_TOO, _FAIL_AT_ONCE, _EXCLUSIVE, _SYNCHRONIZE = 1 << 25, 1, 2, 1 << 20
    _ACCESS_DENIED, _LOCK_VIOLATION, _STILL_RUNNING = 5, 33, 258
    _BUSY_SECONDS = 5.0
    _ACCESS_RULES, _OWNER_AND_SYSTEM = 4, "D:P(A;;FA;;;OW)(A;;FA;;;SY)"  # and nothing from the folder

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = _kernel.OpenProcess.restype = HANDLE
    _positions = [threading.Lock() for _ in range(256)]

    class _LockedByte(ctypes.Structure):
        """Windows keeps readers out of a locked range, so the range lies far beyond the content."""

        _fields_ = (("internal", HANDLE * 2), ("low", DWORD), ("high", DWORD), ("event", HANDLE))

        def __init__(self) -> None:
            super().__init__(high=1 << 30)

    @contextmanager
    def _at(descriptor: int, offset: int) -> Iterator[None]:
        with _positions[descriptor % len(_positions)]:
            before = os.lseek(descriptor, 0, os.SEEK_CUR)
            os.lseek(descriptor, offset, os.SEEK_SET)
            try:
                yield
            finally:
                os.lseek(descriptor, before, os.SEEK_SET)

    def pread(descriptor: int, length: int, offset: int) -> bytes:
        with _at(descriptor, offset):
            return os.read(descriptor, length)

    def pwrite(descriptor: int, data: Any, offset: int) -> int:
        with _at(descriptor, offset):
            return os.write(descriptor, data)

    def _insist(change: Callable[[], None], path: Any) -> None:
        """Windows refuses to drop a file that is read-only, or that a reader or a virus scanner has open."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                return change()
            except PermissionError:
                if os.path.isdir(path):
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path) from None
                if time.monotonic() > deadline:
                    raise
            with suppress(OSError):
                os.chmod(path, stat.S_IWRITE)
            time.sleep(0.02)

    def replace(source: Any, path: Any) -> None:
        _insist(lambda: os.replace(source, path), path)

    def unlink(path: Any) -> None:
        _insist(lambda: os.unlink(path), path)

    def user_id() -> int:
        return 0  # the owner that `os.stat` gives every file

    def process_group() -> int:
        return os.getpid()

    def _open(path: str, access: int, creation: int, flags: int) -> int:
        handle = _kernel.CreateFileW(path, DWORD(access), _SHARE_ALL, None, creation, _FOLDERS_TOO, None)
        if handle == HANDLE(-1).value:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), path, code)
        return msvcrt.open_osfhandle(handle, flags | os.O_NOINHERIT)

    def open_to_read(path: str) -> int:
        return _open(path, _READ, _OPEN_EXISTING, os.O_RDONLY)

    def open_to_lock(path: str) -> int:
        return _open(path, _READ | _WRITE, _OPEN_ALWAYS, os.O_RDWR)

    def lock(descriptor: int, shared: bool = False) -> None:
        handle, flags = HANDLE(msvcrt.get_osfhandle(descriptor)), _FAIL_AT_ONCE | _EXCLUSIVE * (not shared)
        if not _kernel.LockFileEx(handle, flags, 0, 1, 0, ctypes.byref(_LockedByte())):
            code = ctypes.get_last_error()
            raise OSError(errno.EAGAIN if code == _LOCK_VIOLATION else errno.ENOLCK, ctypes.FormatError(code))

    def unlock(descriptor: int) -> None:
        _kernel.UnlockFileEx(HANDLE(msvcrt.get_osfhandle(descriptor)), 0, 1, 0, ctypes.byref(_LockedByte()))

    def flush(path: str) -> None:
        if not os.path.isdir(path):
            with open(path, "r+b") as file:
                os.fsync(file.fileno())

    def changed_ns(status: os.stat_result) -> int:
        return status.st_mtime_ns  # st_ctime is the file's birth, and `stat` and `fstat` disagree on it

    def used_bytes(status: os.stat_result) -> int:
        return status.st_size

    def disk_free(folder: str) -> DiskFree:
        disk = shutil.disk_usage(folder)
        return DiskFree(disk.total, disk.free, None)

    def host_name() -> str:
        return socket.gethostname()

    def make_private(path: str) -> None:
        security, rules = ctypes.WinDLL("advapi32", use_last_error=True), HANDLE()
        parse = security.ConvertStringSecurityDescriptorToSecurityDescriptorW
        if not parse(_OWNER_AND_SYSTEM, 1, ctypes.byref(rules), None):
            raise ctypes.WinError(ctypes.get_last_error())
        security.SetFileSecurityW(path, _ACCESS_RULES, rules)  # some disks have no permissions
        _kernel.LocalFree(rules)

    def quote(word: str) -> str:
        return word if all(one.isalnum() or one in "_./:-" for one in word) else f'"{word}"'

    def home_folders() -> list[str]:
        return [os.path.expanduser("~")]

    def is_alive(pid: int) -> bool:
        handle = HANDLE(_kernel.OpenProcess(_SYNCHRONIZE, False, pid))
        if not handle:
            return ctypes.get_last_error() == _ACCESS_DENIED
        try:
            return bool(_kernel.WaitForSingleObject(handle, 0) == _STILL_RUNNING)
        finally:
            _kernel.CloseHandle(handle)

    def _allow_long_paths() -> None:
        """Lift the limit of 260 characters for this process, which otherwise takes an administrator.

        This sets the flag that Windows 10 itself sets from the registry, as every program written in Go does.
        """
        block = ctypes.WinDLL("ntdll").RtlGetCurrentPeb
        block.restype = ctypes.POINTER(ctypes.c_ubyte)
        block()[3] |= 0x80

    _allow_long_paths()
