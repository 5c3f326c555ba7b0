"""A program that follows one rank's shells with ptrace, so that nothing which they start can end unseen.

It is a process of its own, because any thread of the agent that waits for a child would take its events.
The other end is `jobkit.agent.ranks.exits.Tracer`, on standard input and output. It first sends the rank's pid.
"""

from __future__ import annotations

import ctypes
import os
import signal
import struct
from contextlib import suppress

# A process, and its wait status or BECAME_PROGRAM. It then stands still until one of the three answers comes.
REPORT = struct.Struct("ii")
BECAME_PROGRAM = -1
FOLLOW_CHILDREN, REPORT_END, LET_GO = b"c", b"e", b"g"

PTRACE_SEIZE, WAIT_ALL = 0x4206, 0x40000000
_CONT, _DETACH, _SET_OPTIONS, _LISTEN = 7, 17, 0x4200, 0x4208
_EVENT_EXEC, _EVENT_STOP = 4, 128
_FORKS_AND_EXECS = 0x16
_libc = ctypes.CDLL(None)


def ptrace(request: int, pid: int, data: int = 0) -> int:
    """Make one request, and return 0 if it was granted."""
    return int(_libc.ptrace(request, pid, None, ctypes.c_void_p(data)))


def resume(pid: int, status: int) -> None:
    """Let a process that has stopped for its tracer do what it would have done without one."""
    number, event = os.WSTOPSIG(status), status >> 16
    if event == _EVENT_STOP and number != signal.SIGTRAP:
        ptrace(_LISTEN, pid)
    else:
        ptrace(_CONT, pid, 0 if event else number)


def _follow() -> None:
    refused = ptrace(PTRACE_SEIZE, REPORT.unpack(os.read(0, REPORT.size))[0], _FORKS_AND_EXECS)
    os.write(1, b"\0")
    while not refused:
        pid, status = os.waitpid(-1, WAIT_ALL)
        if not os.WIFSTOPPED(status):
            os.write(1, REPORT.pack(pid, status))
        elif status >> 16 != _EVENT_EXEC:
            resume(pid, status)
        else:
            os.write(1, REPORT.pack(pid, BECAME_PROGRAM))
            answer = os.read(0, 1)
            if answer == REPORT_END:
                ptrace(_SET_OPTIONS, pid, 0)
            ptrace(_CONT if answer in (FOLLOW_CHILDREN, REPORT_END) else _DETACH, pid)


if __name__ == "__main__":
    with suppress(OSError, struct.error):  # no process is left, or the agent has gone
        _follow()
