"""The process tree below this process. Needs Linux's /proc; elsewhere only process groups are ended."""

from __future__ import annotations

import ctypes
import os
import re
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from typing import Callable, Container, Iterable, Iterator, NamedTuple, Sequence

from jobkit import system

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if system.LINUX else None
_EXITING = 4  # a flag in /proc/PID/stat
_CLOCK_BOOTTIME = 7
TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK") if system.LINUX else 0.0  # backends import this anywhere
# The programs that the agent runs for itself, which are no part of the job.
_own: set[int] = set()
_starting = threading.Lock()


class Process(NamedTuple):
    """One living process."""

    pid: int
    parent: int
    began: float  # by `uptime`
    command: list[str]


class Activity(NamedTuple):
    """A process's counters. The first five are bytes, and `io` is read plus written."""

    written: int
    io: int
    main_written: int  # by its main thread alone
    main_io: int
    memory: int
    faults: int
    main_cpu: float  # in seconds
    cpu: float


def adopt_orphans() -> None:
    """Keep daemonised grandchildren in our tree, as they would be if we were PID 1."""
    if _prctl:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def dying_with_parent(number: int) -> Callable[[], None]:
    """A `preexec_fn` that signals the child when the thread that started it ends."""
    parent = os.getpid()

    def arrange() -> None:
        if _prctl:
            _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return arrange


@contextmanager
def own_program(command: Sequence[str], stdin: int, stdout: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program of the agent's own, which `tree` and `reap_children` pass over, for the length of a block."""
    with _starting:
        process = subprocess.Popen(
            command, stdin=stdin, stdout=stdout, stderr=subprocess.DEVNULL, start_new_session=True
        )
        _own.add(process.pid)
    try:
        with process:
            try:
                yield process
            finally:
                process.kill()
    finally:
        _own.discard(process.pid)


def output_of(command: Sequence[str], seconds: float) -> str:
    """Run a program of the agent's own, and return its output."""
    with own_program(command, subprocess.DEVNULL, subprocess.PIPE) as process:
        try:
            return process.communicate(timeout=seconds)[0].decode("utf-8", "replace")
        except subprocess.TimeoutExpired:
            return ""


def exit_status(wait_status: int) -> int:
    """Turn a wait status into the exit code, or minus the signal."""
    return -os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)


def tree() -> dict[int, Process]:
    """Every living process below this one, parents before their children."""
    below: dict[int, list[tuple[int, int]]] = {}
    for pid in _all_pids():
        fields = _stat(pid)
        if fields and not _is_own(pid):
            below.setdefault(int(fields[1]), []).append((pid, int(fields[19])))
    found, parents = {}, [os.getpid()]
    for parent in parents:
        for pid, ticks in below.pop(parent, []):
            found[pid] = Process(pid, parent, ticks * TICK_SECONDS, command_of(pid))
            parents.append(pid)
    return found


def descendants() -> list[int]:
    """The ids of every living process below this one."""
    return list(tree())


def children(pid: int) -> list[int]:
    """The processes that this one's main thread started or adopted. It is far quicker than `tree`."""
    if os.path.exists("/proc/thread-self/children"):
        return [int(word) for word in _read(f"/proc/{pid}/task/{pid}/children").split()]
    return [other for other in _all_pids() if _stat(other)[1:2] == [b"%d" % pid]]


def newest_pid() -> bytes:
    """Something that changes whenever a process is started."""
    return _read("/proc/loadavg").rpartition(b" ")[2]


def uptime() -> float:
    """The clock by which processes are dated."""
    return time.clock_gettime(_CLOCK_BOOTTIME)


def words(command_line: bytes) -> list[str]:
    """Split a command line as /proc gives it."""
    return [os.fsdecode(word) for word in command_line.rstrip(b"\0").split(b"\0")]


def variables(environment: bytes) -> dict[str, str]:
    """Split an environment as /proc gives it."""
    return {name: value for name, _, value in (entry.partition("=") for entry in words(environment))}


def command_of(pid: int) -> list[str]:
    """A process's command line."""
    return words(_read(f"/proc/{pid}/cmdline"))


def environment_of(pid: int) -> dict[str, str]:
    """The environment that a process was started with."""
    return variables(_read(f"/proc/{pid}/environ"))


def is_alive(pid: int) -> bool:
    """Whether a process exists and has not begun to exit."""
    fields = _stat(pid)
    return bool(fields) and not int(fields[6]) & _EXITING


def dying_status(pid: int) -> int | None:
    """The exit code, or minus the signal, of a process that has ended and that its parent has yet to collect."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    is_last_thread = fields[17:18] == [b"1"]
    return exit_status(int(fields[49])) if fields[49:] and fields[0] == b"Z" and is_last_thread else None


def tracer_of(pid: int) -> int:
    """The process that traces this one, or 0."""
    found = re.search(rb"TracerPid:\s*(\d+)", _read(f"/proc/{pid}/status"))
    return int(found.group(1)) if found else 0


def blocks(pid: int, number: int) -> bool:
    """Whether a process's main thread blocks this signal."""
    mask = re.search(rb"SigBlk:\s*(\w+)", _read(f"/proc/{pid}/status"))
    return bool(mask and int(mask.group(1), 16) >> (number - 1) & 1)


def counts_io() -> bool:
    """Whether this kernel counts what processes read and write."""
    return bool(_io(f"/proc/{os.getpid()}")[1])


def activity_of(pid: int) -> Activity:
    """A process's counters, which are 0 where the kernel keeps none."""
    fields = _stat(pid) or [b"0"] * 22
    memory, faults = int(fields[21]) * os.sysconf("SC_PAGE_SIZE"), int(fields[7]) + int(fields[9])
    main_fields = _read(f"/proc/{pid}/task/{pid}/stat").rpartition(b")")[2].split()
    main_cpu, cpu = (sum(map(int, own[11:13])) * TICK_SECONDS for own in (main_fields, fields))
    return Activity(*_io(f"/proc/{pid}"), *_io(f"/proc/{pid}/task/{pid}"), memory, faults, main_cpu, cpu)


def reap_children(except_for: Container[int]) -> Iterator[tuple[int, int]]:
    """Collect adopted orphans that have ended, as PID 1 must, and yield each one's id and exit status."""
    with suppress(ChildProcessError):
        while _prctl:
            child = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if child is None or child.si_pid in except_for or _is_own(child.si_pid):
                break
            yield child.si_pid, exit_status(os.waitpid(child.si_pid, 0)[1])


def started_with(variable: str, prefix: str) -> list[int]:
    """Processes that inherited a value of `variable` that begins with `prefix`."""
    wanted = os.fsencode(f"\0{variable}={prefix}")
    return [
        pid for pid in _all_pids() if pid != os.getpid() and wanted in b"\0" + _read(f"/proc/{pid}/environ")
    ]


def identity(pid: int) -> str | None:
    """Names a living process in a way that a reused pid or another machine's does not share."""
    fields = _stat(pid)
    boot = _read("/proc/sys/kernel/random/boot_id").decode().strip()
    return f"{pid} {int(fields[19])} {boot}" if fields else None


def send(pids: Iterable[int], number: int) -> None:
    """Signal processes that may already be gone. A negative pid names a process group."""
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def kill_all(find: Callable[[], list[int]], seconds: float = 30) -> list[int]:
    """Kill until none is found, since they may fork meanwhile. Returns those that would not die."""
    deadline = time.monotonic() + seconds
    pids = find()
    while pids and time.monotonic() < deadline:
        send(pids, signal.SIGKILL)
        time.sleep(0.01)
        pids = find()
    return pids


def files_being_written() -> set[tuple[int, int]]:
    """Device and inode of each file that a descendant has open for writing."""
    found = set()
    for pid in descendants():
        for link in _list(f"/proc/{pid}/fd"):
            with suppress(OSError):
                path = f"/proc/{pid}/fd/{link}"
                if os.lstat(path).st_mode & 0o200:  # the link's own mode shows how the file was opened
                    status = os.stat(path)
                    found.add((status.st_dev, status.st_ino))
    return found


def _is_own(pid: int) -> bool:
    with _starting:
        return pid in _own


def _all_pids() -> Iterator[int]:
    return (int(name) for name in _list("/proc") if name.isdigit())


def _stat(pid: int) -> list[bytes]:
    """The fields after the program's name; none for a process that is gone or a zombie."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return [] if fields[:1] == [b"Z"] else fields


def _io(folder: str) -> tuple[int, int]:
    """The bytes written, and those read or written."""
    read, written = map(int, re.findall(rb"[rw]char: (\d+)", _read(f"{folder}/io")) or (0, 0))
    return written, read + written


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
