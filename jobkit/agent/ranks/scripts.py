"""Knows every script and program below the ranks that could be the training, and how each ended.

Most Python processes greet the agent from `hook/sitecustomize.py`. The rest are found in the process tree,
and a tracer holds each new one until it has been, where a launch script names any.
"""

from __future__ import annotations

import dataclasses
import itertools
import marshal
import os
import re
import selectors
import signal
import socket
import struct
import threading
import time
import uuid
from pathlib import Path
from typing import Callable, Mapping

from jobkit import system
from jobkit.agent import processes
from jobkit.agent.ranks import exits
from jobkit.agent.ranks.hook import shell_tracer
from jobkit.agent.ranks.hook_setup import VARIABLE, loads_hook, with_hook
from jobkit.agent.ranks.plog import plog_folder
from jobkit.agent.ranks.programs import Program
from jobkit.agent.ranks.setup import Launch

_RANK_VARIABLES = ("RANK", "RANK_ID", "MS_NODE_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# These differ between two tries of one command.
_PASSING_VARIABLES = re.compile(r"_|OLDPWD|SHLVL|MASTER_PORT|TORCHELASTIC_\w+")
_FATAL = re.compile(rb"Fatal Python error: (Segm|Abor|Bus |Floa|Ille)")
_FATAL_SIGNALS = {
    b"Segm": signal.SIGSEGV,
    b"Abor": signal.SIGABRT,
    b"Bus ": signal.SIGBUS,
    b"Floa": signal.SIGFPE,
    b"Ille": signal.SIGILL,
}
_SEARCH_SECONDS = 0.005  # shorter than the life of a Python process
_IDLE_SECONDS = 0.25
_ALERT_SECONDS = 1.0
_GREETING_SECONDS = 5.0
_MOST_TEXT = 1 << 16
_MOST_REPORTS = 1000  # at a time, so that a shell's busy loop cannot keep the lock
_SEARCHES = 3  # the kernel's list of children can skip one while another is collected


@dataclasses.dataclass(eq=False)
class Script:
    """One Python process, or another program that a shell started."""

    pid: int
    program: Program
    launch: Launch
    rank: int | None  # None for MindSpore's scheduler
    identity: int  # equal for the same command line in the same environment
    ancestors: list[int]
    owner: Script | None  # the nearest Python process or launcher above it
    began: float  # by `processes.uptime`
    stderr: str
    plogs: Path
    counts: bool = False  # whether its bad end fails the run
    from_shell: bool = False  # a tracer has followed it here, so only shells and wrappers stood above it
    replaced: bool = False  # it became another program
    connection: socket.socket | None = None
    handle: int | None = None
    text: bytes = b""  # the end of what the hook wrote
    written: int = 0  # all that the hook wrote, in bytes
    ended: float | None = None  # when the agent saw it
    code: int | None = None  # or minus the signal; None after the end if nothing could tell
    missed: bool = False  # it lacked the hook, and was gone before the agent could attach to it
    guessed: bool = False  # it died without a word, and the code assumes SIGKILL


class Scripts:
    """Follows the scripts and programs of one attempt on this node."""

    def __init__(self, on_start: Callable[[Script], None], on_end: Callable[[Script], None]) -> None:
        """The callbacks are called in the order of events, with `lock` held."""
        self.lock = threading.RLock()
        self.traced: set[int] = set()  # another thread waits for these
        self._tracers: dict[int, exits.Tracer] = {}  # the running ones, by their pids
        self._held: set[int] = set()  # a tracer will report the end of these
        self._on_start, self._on_end = on_start, on_end
        self._address = f"jobkit-{uuid.uuid4().hex}"
        self._launches: list[Launch] = []
        self._roots: dict[int, Launch] = {}
        self._running: dict[int, Script] = {}
        self._latest: dict[int, Script] = {}
        self._reaped: dict[int, int] = {}
        self._awaited: dict[int, float] = {}  # when each was first seen that should greet and has not
        self._stirred_at = time.monotonic()
        self._selector = selectors.DefaultSelector()
        self._closed = not system.LINUX
        if not self._closed:
            self._kernel_tells = exits.kernel_tells()
            self._listener = socket.socket(socket.AF_UNIX)
            self._listener.bind(f"\0{self._address}")
            self._listener.listen(1024)
            self._listener.setblocking(False)
            self._selector.register(self._listener, selectors.EVENT_READ)
            threading.Thread(target=self._watch, daemon=True).start()

    def new_tracer(self) -> exits.Tracer | None:
        """Start a tracer for one launch, where there is ptrace."""
        return None if self._closed else exits.Tracer()

    def start(
        self,
        launch: Launch,
        folder: Path,
        spawn: Callable[[dict[str, str]], int],
        tracer: exits.Tracer | None,
    ) -> None:
        """Have `spawn` start a process with the hook in its environment, and return its pid."""
        env = dict(launch.env)
        if not self._closed:
            number = len(self._launches)
            setting = f"{self._address}:{os.getpid()}:{self._kernel_tells:d}:{number}"
            env = with_hook(env, setting, folder / f"bash-start-{number}")
        with self.lock:  # so that its greeting finds it known
            self._launches.append(launch)
            if tracer:
                self._tracers[tracer.pid] = tracer
                self._selector.register(tracer.connection, selectors.EVENT_READ, tracer)
            self._roots[spawn(env)] = launch

    def running(self) -> list[Script]:
        """Those that have not ended, as of now."""
        with self.lock:
            self.update()
            return list(self._running.values())

    def note_reaped(self, pid: int, code: int) -> Script | None:
        """Take the exit status of an orphan that the agent collected, and return its script if it is one."""
        with self.lock:
            self._reaped[pid] = code
            self.update()
            del self._reaped[pid]
            return self._latest.pop(pid, None)

    def ask_for_stack(self, script: Script) -> None:
        """Make a process that has the hook write its stack, which arrives in `text`."""
        with self.lock:
            if script.connection:
                processes.send([script.pid], signal.SIGURG)

    def update(self) -> None:
        """Take in all that has happened so far."""
        with self.lock:
            if self._closed:
                return
            events = [key.data for key, _ in self._selector.select(0)]
            for script in (one for one in events if isinstance(one, Script)):
                self._read(script)
            for script in list(self._running.values()):
                if not script.connection:
                    self._look_for_end(script)
            while None in events and self._accept():
                pass
            for tracer in (one for one in events if isinstance(one, exits.Tracer)):
                self._hear(tracer)

    def close(self) -> None:
        """Stop following, once every process has ended."""
        with self.lock:
            self.update()
            if not self._closed:
                self._closed = True
                self._listener.close()
                for tracer in self._tracers.values():
                    tracer.close()
                for script in self._running.values():
                    self._release(script)

    def _watch(self) -> None:
        newest, forked_at, searched_at = b"", 0.0, 0.0
        while not self._closed:
            alert = time.monotonic() - self._stirred_at < _ALERT_SECONDS
            self._selector.select(_SEARCH_SECONDS if alert else _IDLE_SECONDS)
            self.update()
            now, before, newest = time.monotonic(), newest, processes.newest_pid()
            if newest != before:
                forked_at = now
            # A new process becomes Python a moment after it is forked.
            if now - forked_at < _IDLE_SECONDS or now - searched_at > _IDLE_SECONDS:
                searched_at = now
                with self.lock:
                    if not self._closed and self._search():
                        self._stirred_at = now
        with self.lock:
            self._selector.close()

    def _hear(self, tracer: exits.Tracer) -> None:
        try:
            for pid, status in itertools.islice(tracer.reports(), _MOST_REPORTS):
                if status == shell_tracer.BECAME_PROGRAM:
                    tracer.answer(self._meet(pid))
                elif pid in self._held:
                    self._held.discard(pid)
                    if pid in self._running:
                        self._end(self._running[pid], processes.exit_status(status))
                elif status and pid not in self._latest:
                    tracer.failed_starts.add(processes.exit_status(status))
        except EOFError:
            self._selector.unregister(tracer.connection)
            self._tracers.pop(tracer.pid).close()

    def _meet(self, pid: int) -> bytes:
        """Take note of a program that stands at its first instruction, and say what its tracer is to do."""
        program = Program(processes.command_of(pid))
        for _ in range(0 if program.is_tool or program.is_wrapper else _SEARCHES):
            self._search()
            known = self._running.get(pid)
            if pid in self._awaited or (known and known.program.command == program.command):
                break
        if program.is_shell or program.is_wrapper:
            return shell_tracer.FOLLOW_CHILDREN
        return shell_tracer.REPORT_END if pid in self._held else shell_tracer.LET_GO

    def _accept(self) -> bool:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return False
        try:
            pid, user, _ = struct.unpack(
                "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )
            if user != os.geteuid() and pid not in processes.descendants():
                raise PermissionError
            connection.settimeout(_GREETING_SECONDS)
            facts = marshal.loads(_receive(connection, int.from_bytes(_receive(connection, 4), "big")))
            handle = exits.handle_on_peer(connection) if self._kernel_tells else None
        except (OSError, EOFError, ValueError):
            connection.close()
            return True
        connection.setblocking(False)
        script = self._add(
            pid,
            processes.words(facts["command"]),
            processes.variables(facts["environment"]),
            facts["ancestors"],
            facts["began"],
            os.fsdecode(facts["stderr"]),
        )
        script.connection, script.handle = connection, handle
        self._selector.register(connection, selectors.EVENT_READ, script)
        self._read(script)
        return True

    def _add(
        self,
        pid: int,
        command: list[str],
        env: Mapping[str, str],
        above: list[int],
        began: float,
        stderr: str,
    ) -> Script:
        number = env.get(VARIABLE, "").rpartition(":")[2]
        launch = (
            next((self._roots[one] for one in [pid, *above] if one in self._roots), None)
            or (self._launches[int(number) if number.isdigit() and int(number) < len(self._launches) else -1])
        )
        lasting = frozenset(item for item in env.items() if not _PASSING_VARIABLES.fullmatch(item[0]))
        known = (self._latest[one] for one in above if one in self._latest)
        owners = (one for one in known if one.program.is_python or one.program.is_launcher)
        owner = next((one for one in owners if not one.ended or one.ended > began), None)
        script = Script(
            pid,
            Program(command),
            launch,
            _rank_of(env, launch),
            hash((tuple(command), lasting)),
            above,
            owner,
            began,
            stderr,
            plog_folder(dict(env), Path(env.get("PWD", ""))),
        )
        script.from_shell = bool(self._tracers) and processes.tracer_of(pid) in self._tracers
        earlier = self._running.get(pid)
        if earlier:  # it has replaced itself with another program
            earlier.replaced = True
            self._end(earlier, 0)
        self._running[pid] = self._latest[pid] = script
        self._awaited.pop(pid, None)
        self._on_start(script)
        return script

    def _read(self, script: Script) -> None:
        while script.connection:
            try:
                data = script.connection.recv(_MOST_TEXT)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            script.text = (script.text + data)[-_MOST_TEXT:]
            script.written += len(data)
            if not data:
                self._hang_up(script)
                self._after_hanging_up(script)

    def _after_hanging_up(self, script: Script) -> None:
        if script.handle is not None:
            self._look_for_end(script)
            return
        last = script.text[-4:]
        fatal = _FATAL.search(script.text)
        if len(last) == 4 and len(set(last)) == 1:
            self._end(script, last[0])
        elif processes.is_alive(script.pid):  # it closed its descriptors, or became another program
            self._trace(script)
        elif processes.dying_status(script.pid) or script.pid in self._reaped:
            self._end(script, self._reaped.get(script.pid) or processes.dying_status(script.pid) or 1)
        elif script.text.endswith(b"\0exec"):
            self._end(script, 0)
        else:
            script.guessed = not fatal
            self._end(script, -(_FATAL_SIGNALS[fatal.group(1)] if fatal else signal.SIGKILL))

    def _look_for_end(self, script: Script) -> None:
        code = self._reaped.get(script.pid)
        is_followed = script.pid in self.traced or bool(self._tracers and script.pid in self._held)
        if code is None and script.handle is not None:
            # In this order, since its parent may collect it between the two.
            dying, collected = processes.dying_status(script.pid), exits.status_of(script.handle)
            code = dying if collected is None else collected
        if code is not None:
            self._end(script, code)
        elif script.handle is None and not is_followed and not processes.is_alive(script.pid):
            self._end(script, processes.dying_status(script.pid))

    def _trace(self, script: Script) -> None:
        def on_end(code: int | None) -> None:
            with self.lock:
                self.traced.discard(script.pid)
                current = self._running.get(script.pid)
                if current and code is not None:
                    self._end(current, code)
                elif current and not processes.is_alive(script.pid):
                    current.missed = True
                    self._end(current, None)

        if script.pid in self._roots or script.pid in self.traced:
            return
        if processes.tracer_of(script.pid) in self._tracers:
            self._held.add(script.pid)
        else:
            self.traced.add(script.pid)
            exits.trace(script.pid, on_end)

    def _end(self, script: Script, code: int | None) -> None:
        self._release(script)
        del self._running[script.pid]
        self._stirred_at = time.monotonic()
        script.ended, script.code = processes.uptime(), code
        recently = script.ended - _GREETING_SECONDS
        self._latest = {
            pid: one for pid, one in self._latest.items() if not one.ended or one.ended > recently
        }
        self._on_end(script)

    def _hang_up(self, script: Script) -> None:
        if script.connection:
            self._selector.unregister(script.connection)
            script.connection.close()
            script.connection = None

    def _release(self, script: Script) -> None:
        self._hang_up(script)
        if script.handle is not None:
            os.close(script.handle)
            script.handle = None

    def _search(self) -> bool:
        """Find the scripts and programs that do not greet. Returns whether a shell could start one now."""
        stirring = not self._roots
        # Each process, its ancestors, and whether its parent starts commands on the job's behalf.
        queue: list[tuple[int, list[int], bool]] = [
            (pid, [], True) for pid in processes.children(os.getpid())
        ]
        for pid, above, is_command in queue:
            known = self._running.get(pid)
            greeted = bool(known and known.connection)
            # A shell, or a launcher's stand-in, may have become another program since.
            is_settled = known and (greeted or (known.counts and known.program.is_python))
            program = known.program if known and is_settled else Program(processes.command_of(pid))
            is_new = not known or (
                program.command != known.program.command
                and (program.is_python or known.program.is_shell or known.program.is_question)
            )
            passes_on = program.is_shell or program.is_wrapper or program.starts_for_the_job
            if (
                is_new
                and not program.is_wrapper
                and (program.is_python or (is_command and not program.is_tool))
            ):
                self._follow_unannounced(pid, program, above)
            below = processes.children(pid) if passes_on or not program.is_python else []
            queue += [(child, [pid, *above], is_command and passes_on) for child in below]
            # A shell that waits for a process with the hook does nothing until the agent has heard of its end.
            stirring = stirring or not (below or program.is_filter or greeted)
        return stirring

    def _follow_unannounced(self, pid: int, program: Program, above: list[int]) -> None:
        is_fork = bool(above) and processes.command_of(above[0]) == program.command
        if is_fork or not program.name or (program.is_shell and pid in self._roots):
            return
        env = processes.environment_of(pid)
        ours = above or pid in self._roots or self._address in env.get(VARIABLE, "")
        if not ours or not self._launches or not processes.is_alive(pid):
            return
        if loads_hook(program, env, f"/proc/{pid}/cwd"):
            waited = time.monotonic() - self._awaited.setdefault(pid, time.monotonic())
            # An orphan may be a fork, which never greets; the agent collects its status anyway.
            if not above or waited < _GREETING_SECONDS:
                return
        handle = exits.handle_on(pid) if self._kernel_tells else None
        stderr = os.path.realpath(f"/proc/{pid}/fd/2")
        script = self._add(pid, program.command, env, above, processes.uptime(), stderr)
        script.handle = handle
        if handle is None and (script.counts or program.is_python):
            self._trace(script)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        piece = connection.recv(min(size - len(data), _MOST_TEXT))
        if not piece:
            raise EOFError
        data += piece
    return data


def _rank_of(env: Mapping[str, str], launch: Launch) -> int | None:
    """A launcher or a script that numbers its workers changes one of the variables that jobkit set."""
    if env.get("MS_ROLE") == "MS_SCHED":
        return None
    changed = (env.get(name, "") for name in _RANK_VARIABLES if env.get(name) != launch.env.get(name))
    return next((int(value) for value in changed if value.isdigit()), launch.rank)
