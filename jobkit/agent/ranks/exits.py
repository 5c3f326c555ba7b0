"""Asks the kernel how a process ended whose parent is not the agent."""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import select
import signal
import socket
import struct
import sys
import threading
from contextlib import ExitStack, suppress
from typing import Callable, Iterator

from jobkit.agent import processes
from jobkit.agent.ranks.hook import shell_tracer

_SO_PEERPIDFD = 77
_PIDFD_OPEN = 434
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8
_PR_SET_PTRACER = 0x59616D61
_ATTACHING_SECONDS = 30.0


def kernel_tells() -> bool:
    """Whether a handle on a process gives its exit status afterwards, as from Linux 6.16."""
    if [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] < [6, 16]:
        return False
    handle = handle_on(os.getpid())
    if handle is None:
        return False
    try:
        status_of(handle)
    except OSError:
        return False
    finally:
        os.close(handle)
    return True


def handle_on(pid: int) -> int | None:
    """A descriptor that stands for a living process."""
    handle: int = ctypes.CDLL(None).syscall(_PIDFD_OPEN, pid, 0)
    return handle if handle >= 0 else None


def handle_on_peer(connection: socket.socket) -> int:
    """A descriptor that stands for the process that connected, even if it has ended since."""
    return connection.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)


def status_of(handle: int) -> int | None:
    """The exit code, or minus the signal, once the process's parent has collected it."""
    info = bytearray(struct.pack("Q56x", _PIDFD_INFO_EXIT))
    with suppress(ProcessLookupError):  # it is being collected just now
        fcntl.ioctl(handle, _PIDFD_GET_INFO, info)
        known, status = struct.unpack("Q52xi", info)
        if known & _PIDFD_INFO_EXIT:
            return processes.exit_status(status)
    return None


def trace(pid: int, on_end: Callable[[int | None], None]) -> None:
    """Attach to a descendant only to be told of its end. `on_end` gets None if the system forbids that."""

    def follow() -> int | None:
        if shell_tracer.ptrace(shell_tracer.PTRACE_SEIZE, pid):
            return processes.dying_status(pid)
        while True:
            status = os.waitpid(pid, shell_tracer.WAIT_ALL)[1]
            if not os.WIFSTOPPED(status):
                return processes.exit_status(status)
            shell_tracer.resume(pid, status)

    def report() -> None:
        code = None
        with suppress(ChildProcessError):
            code = follow()
        on_end(code)

    threading.Thread(target=report, daemon=True).start()


class Tracer:
    """The agent's end of `hook/shell_tracer.py`, which holds each new program of one rank until it has been seen."""

    def __init__(self) -> None:
        self.connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._running = ExitStack()
        command = [sys.executable, "-I", "-S", shell_tracer.__file__]
        with theirs:
            program = processes.own_program(command, theirs.fileno(), theirs.fileno())
            self.pid = self._running.enter_context(program).pid
        self.is_attached = False  # the system may forbid it
        self.failed_starts: set[int] = set()  # the exit codes of forks and wrappers that became no script

    def attach(self) -> None:
        """Have this process traced. It is called between the fork and the exec of a rank."""
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(self.pid), 0, 0, 0)
        with suppress(OSError):
            self.connection.send(shell_tracer.REPORT.pack(os.getpid(), 0), socket.MSG_NOSIGNAL)
            if not select.select([self.connection], [], [], _ATTACHING_SECONDS)[0]:
                os.kill(self.pid, signal.SIGKILL)
            self.connection.recv(1)

    def reports(self) -> Iterator[tuple[int, int]]:
        """Yield what has come so far. Raises EOFError once no process is left to trace."""
        with suppress(BlockingIOError):
            while True:
                try:
                    report = self.connection.recv(shell_tracer.REPORT.size, socket.MSG_DONTWAIT)
                except ConnectionError:
                    report = b""
                if not report:
                    raise EOFError
                self.is_attached = True
                pid, status = shell_tracer.REPORT.unpack(report)
                yield pid, status

    def answer(self, answer: bytes) -> None:
        """Let the program that was reported last go on."""
        with suppress(OSError):
            self.connection.send(answer)

    def close(self) -> None:
        """End the tracer. What it still traces goes on without it."""
        self._running.close()
        self.connection.close()
