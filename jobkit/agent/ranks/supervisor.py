"""Starts a node's ranks, names the first to fail, and leaves no process behind."""

from __future__ import annotations

import dataclasses
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Callable

from jobkit.agent import processes
from jobkit.agent.context import AttemptContext
from jobkit.agent.ranks import causes
from jobkit.agent.ranks.blame import Blame
from jobkit.agent.ranks.failures import Failure, Failures
from jobkit.agent.ranks.helpers import Helpers, Roles
from jobkit.agent.ranks.leftovers import HELPERS_END_SECONDS, Leftovers
from jobkit.agent.ranks.programs import Program
from jobkit.agent.ranks.scripts import Script, Scripts
from jobkit.agent.ranks.setup import Launch
from jobkit.agent.ranks.stacks import Stacks
from jobkit.agent.ranks.starts import Starts
from jobkit.agent.shipping.rank_output import RankOutput
from jobkit.model.run import Cause
from jobkit.model.states import FailureKind

_TREE_SECONDS = 0.2
_STOPPING_SECONDS = 0.02
_LAST_WRITES_SECONDS = 1.0  # by which the news of a file may lag behind that of its writer's death
_PIPE_SECONDS = 0.03  # for `tee` to pass on a script's last words
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


class Ranks:
    """The user's processes on this node."""

    def __init__(self, context: AttemptContext, capture: Callable[[str, int | None], RankOutput]) -> None:
        """`capture` makes the pipe for a log's name and its rank."""
        self._context = context
        self._capture = capture
        self._processes: list[tuple[Launch, subprocess.Popen[bytes]]] = []
        self._pids: set[int] = set()
        self._outputs: dict[str, RankOutput] = {}
        self._exits: dict[str, int] = {}
        self._signalled = self._concluded = self._in_order = False
        self._leftover_codes: list[int] = []
        self._looked_at = float("-inf")
        self._orphan_ends: list[int] = []
        self._suspects: dict[Script, Cause] = {}
        self._starts: dict[str, Starts] = {}  # by the name of the launch
        self._launched_by: dict[int | None, Launch] = {}  # by the rank that a launcher gave its worker
        self._memory = causes.MemoryKills()
        self._helpers = Helpers(context.run.job.processes)
        self._failures = Failures(
            context.run.job.processes, self._pids, self._script_failed, self._script_repeated
        )
        self.plog_folders: set[Path] = set()
        self.scripts = Scripts(self._script_started, self._script_ended)
        self.leftovers = Leftovers(context, self.scripts, self._helpers)
        self.stacks = Stacks(context, self.scripts, self.leftovers.names)
        self.blame = Blame(context, self.stacks)

    def start(self, launches: list[Launch]) -> None:
        """Start the processes. The first to fail stops the attempt on every node."""
        for launch in launches:
            self._start(launch)
        for launch, process in self._processes:
            threading.Thread(target=self._await_exit, args=(launch, process), daemon=True).start()

    def last_active(self) -> float:
        """When a rank last printed anything. MindSpore's scheduler prints whatever the ranks do."""
        names = [launch.name for launch, _ in self._processes if launch.rank is not None]
        return max((self._outputs[name].last_active for name in names), default=0.0)

    def undisturbed(self, since: float = float("inf")) -> bool:
        """Whether whatever wrote a file at the time `since` has neither failed nor been told to stop.

        A command that is being run again is as good as new, but not for the files of its earlier try.
        """
        self.scripts.update()
        codes = [*self._exits.values(), *self._leftover_codes]
        failed = since < self._failures.last_seen_at + _LAST_WRITES_SECONDS or any(
            failure.rerun is None for failure in self._failures.standing
        )
        return not (self._signalled or any(codes) or failed)

    @property
    def ended_by_themselves(self) -> bool:
        return self.leftovers.since is not None

    def exit_codes(self) -> list[int]:
        """How the ranks, their failed scripts and their leftovers ended. One that still runs counts as killed."""
        scripts = [failure.script.code or -signal.SIGKILL for failure in self._failures.standing]
        return self._rank_codes() + scripts + self._leftover_codes

    def roles(self) -> Roles:
        """The job's living processes, by what they are for."""
        return self._helpers.sort(processes.tree())

    def finished(self) -> bool:
        """True once every rank has exited 0, every script has ended well, and only helpers are left."""
        self._reap_orphans()
        now = time.monotonic()
        if self.leftovers.since is None and not any(self._rank_codes()):
            self.leftovers.since, self._looked_at = now, float("-inf")
        if now - self._looked_at < _TREE_SECONDS:
            return False
        self._looked_at = now
        failure = None if self._concluded else self._failures.settled()
        if failure:
            self._conclude(failure)
        if (
            not self.ended_by_themselves
            or not self.leftovers.are_done(self._reap_orphans)
            or any(self.exit_codes())
        ):
            return False
        self._judge_what_shells_dropped()
        return not self._leftover_codes

    def stop(self) -> None:
        """Send SIGTERM, give the ranks a bounded time to save, then kill them."""
        deadline = time.monotonic() + self._context.run.job.timeouts.save
        earlier = list(self._exits.values())
        with suppress(OSError):
            (self._context.workspace.control / "stop").touch()
        self._signalled = True
        roles = self.roles()
        self.leftovers.excuse(roles)
        # Without its `tee`, a script that prints while it saves would die of a broken pipe.
        filters = {process.pid for process in roles.plumbing if Program(process.command).is_filter}
        groups = [] if filters else self._groups()
        processes.send([-group for group in groups], signal.SIGTERM)
        processes.send([pid for pid in self._outside(groups) if pid not in filters], signal.SIGTERM)
        while (self._running() or processes.descendants()) and time.monotonic() < deadline:
            self._reap_orphans()
            time.sleep(_STOPPING_SECONDS)
        in_time = time.monotonic() < deadline
        self.kill()
        codes = Counter(self.exit_codes() + self._orphan_ends) - Counter(earlier)
        self._in_order = in_time and set(codes) <= {0, -signal.SIGTERM, 128 + signal.SIGTERM}

    def stopped_in_order(self) -> bool:
        """Whether every process that was told to stop did so in time, and none with an error."""
        return self._in_order

    def kill(self) -> None:
        """End every process now, and take the rest of their output."""
        self._signalled = True
        roles = self.leftovers.roles()
        self.leftovers.excuse(roles)
        if 0 in self._exits.values() and roles.workers:
            self._leftover_codes.append(-signal.SIGKILL)  # one of them may have been writing a checkpoint
        processes.send([-group for group in self._groups()], signal.SIGKILL)
        if processes.kill_all(processes.descendants):
            self._context.notify(
                "Some processes survived SIGKILL; a device driver or a mount may be stuck. "
                "If it happens again, tell whoever runs this node."
            )
        deadline = time.monotonic() + 1
        while (self._running() or self.scripts.running()) and time.monotonic() < deadline:
            self._reap_orphans()
            time.sleep(0.005)
        self._reap_orphans()
        self.scripts.close()
        for output in self._outputs.values():
            output.close()

    def _start(self, launch: Launch) -> None:
        output = self._outputs[launch.name] = self._capture(launch.name, launch.rank)
        starts = self._starts[launch.name] = Starts(launch, self._context.run.job.processes)
        tracer = starts.tracer = self.scripts.new_tracer() if starts.needs_tracer() else None
        die_with_agent = processes.dying_with_parent(signal.SIGKILL)

        def prepare() -> None:
            die_with_agent()
            if tracer:
                tracer.attach()

        def spawn(env: dict[str, str]) -> int:
            process = subprocess.Popen(
                [*launch.sandbox, *launch.command],
                env=env,
                cwd=self._context.workspace.code,
                stdin=subprocess.DEVNULL,
                stdout=output.write_end,
                stderr=output.write_end,
                start_new_session=True,
                preexec_fn=prepare,
            )
            self._processes.append((launch, process))
            self._pids.add(process.pid)
            if launch.rank is None:
                self.leftovers.schedulers.add(process.pid)
            return process.pid

        try:
            self.scripts.start(launch, self._context.workspace.control, spawn, tracer)
        except OSError as error:
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE
            reason = f"Cannot start '{launch.command[0]}': {error.strerror}."
            self._fail(f"{reason} Is it installed, and executable?", launch, code)
        finally:
            os.close(output.write_end)

    def _await_exit(self, launch: Launch, process: subprocess.Popen[bytes]) -> None:
        code = self._exits[launch.name] = process.wait()
        self._context.peers.wake()
        if code and not self._signalled:
            with self.scripts.lock:
                self.scripts.update()  # a script's own death says more than the exit of its shell or launcher
                if not self._has_suspect(launch):
                    cause = self._explain(_title(launch.rank), code, launch.rank, self._lines_of(launch))
                    self.blame.suspect(process.pid, cause)
            self._concluded = True
            self.blame.conclude()

    def _script_started(self, script: Script) -> None:
        self.plog_folders.add(script.plogs)
        self._failures.note_start(script)
        self._starts[script.launch.name].seen.add(script.program.name)
        if script.counts and script.owner and script.owner.program.is_launcher:
            self._refuse_second_world(script)

    def _refuse_second_world(self, worker: Script) -> None:
        """The client cannot see a launcher that Python starts, so each of the node's ranks has started one."""
        job = self._context.run.job
        is_meant = job.written and job.written.launch == "per-device"
        first = self._launched_by.setdefault(worker.rank, worker.launch)
        if first is not worker.launch and worker.owner and not (is_meant or worker.program.is_launcher):
            self._fail(
                f"Each rank started {worker.owner.program.name}, so the job would train {job.ranks_per_node} "
                "times over. Write `launch: per-node`, or `launch: per-device` if that is what you want.",
                worker.launch,
                1,
            )

    def _script_ended(self, script: Script) -> None:
        program = script.program
        if script.missed and script.counts and program.is_python:  # what it printed is all there is to go by
            time.sleep(_PIPE_SECONDS)
            lines = causes.tail_of(script.stderr) or self._lines_of(script.launch)
            script.code = int(causes.has_traceback(lines))
        is_rank = script.pid in self._pids
        if (script.counts or is_rank) and not script.missed:
            self._starts[script.launch.name].trained |= script.code == 0 or program.is_python or is_rank
            if script.code == 0 and not script.replaced:
                self.leftovers.last_success = script
        self._failures.note_end(script)

    def _judge_what_shells_dropped(self) -> None:
        """Every shell has exited 0, but perhaps after a program failed, or without having trained."""
        failed = self._failures.failed_main_program()
        if failed:
            self._leftover_codes.append(failed.code or 1)
            self._conclude(Failure(failed, processes.uptime()))
            return
        for launch, _ in self._processes:
            starts, who = self._starts[launch.name], _title(launch.rank)
            complaint, unseen = starts.complaint(self._lines_of(launch)), starts.unseen()
            if complaint:
                message = f"{who} could not start a command, and its shell went on after: {complaint}"
                self._fail(message, launch, _NOT_FOUND)
            elif unseen:
                message = (
                    f"{who} was to run `{unseen}`, which ended at once or never ran, and its shell drops its "
                    f"exit code. If that is harmless, name {unseen.name} in 'processes.may_fail'."
                )
                self._fail(message, launch, 1)

    def _fail(self, message: str, launch: Launch, code: int) -> None:
        context, lines = self._context, self._lines_of(launch)
        self._leftover_codes.append(code)
        context.peers.stop(
            Cause(FailureKind.ERROR, context.masked(message), context.node, launch.rank, code, lines)
        )

    def _script_failed(self, failure: Failure) -> None:
        script = failure.script
        if self._signalled:
            return
        if self._has_suspect(script.launch):
            if script.program.is_launcher or script.program.is_shell:
                return
            if script.owner and (script.code == -signal.SIGTERM or script.guessed):
                self.stacks.casualties.append(script)
                return
        elif script.owner:
            self.stacks.note_now()
        if not os.path.isfile(script.stderr):
            time.sleep(_PIPE_SECONDS)
        self._suspect(script)

    def _script_repeated(self, failure: Failure) -> None:
        self.stacks.casualties.clear()
        cause = self._suspects.pop(failure.script, None)
        if cause:
            self.blame.suspect(failure.script.pid, None)
            self._context.notify(f"{cause.message} The same command was run again.")

    def _suspect(self, script: Script) -> None:
        who = f"{_title(script.rank)} ({script.program.name})"
        lines = self._context.masked("\n".join(causes.tail_of(script.stderr))).splitlines()
        if script.code is None:
            advice = (
                "Add to PYTHONPATH instead of replacing it, and start Python without -E, -I and -S."
                if script.program.is_python
                else "Start it in the foreground, with no pipe after it."
            )
            message = f"This system forbids tracing {who}, so its exit code is unknown. {advice}"
            cause = Cause(FailureKind.ERROR, message, self._context.node, script.rank)
        else:
            cause = self._explain(who, script.code, script.rank, lines or self._lines_of(script.launch))
        if script.guessed:
            cause = dataclasses.replace(
                cause, message=cause.message.replace("SIGKILL", "SIGKILL or SIGTERM", 1)
            )
        self._suspects[script] = cause
        self.blame.suspect(script.pid, cause)

    def _conclude(self, failure: Failure) -> None:
        script = failure.script
        with self.scripts.lock:
            self.scripts.update()  # a quick rerun may have come and gone
            if failure.rerun:
                return
            self._concluded = True
            known = self._suspects.get(script)
            # A pipe may have been slow.
            if not known or not (script.owner or causes.has_traceback(known.last_lines)):
                self._suspect(script)
        if not script.owner and not self._exits.get(script.launch.name):
            self._context.notify(
                f"The shell went on after `{script.program}` failed. If that is harmless, name "
                f"{script.program.name} in 'processes.may_fail', or a monitor in 'processes.helpers'."
            )
        self.blame.conclude()

    def _has_suspect(self, launch: Launch) -> bool:
        return any(script.launch is launch for script in self._suspects)

    def _explain(self, who: str, code: int, rank: int | None, lines: list[str]) -> Cause:
        return causes.explain(who, code, self._context.node, rank, lines, self._memory)

    def _lines_of(self, launch: Launch) -> list[str]:
        return self._outputs[launch.name].last_lines()

    def _rank_codes(self) -> list[int]:
        ranks = (launch for launch, _ in self._processes if launch.rank is not None)
        return [self._exits.get(launch.name, -signal.SIGKILL) for launch in ranks]

    def _running(self) -> bool:
        return len(self._exits) < len(self._processes)

    def _groups(self) -> list[int]:
        """The ranks' process groups. The number of one whose leader was collected may be another's by now."""
        return [process.pid for _, process in self._processes if process.returncode is None]

    def _outside(self, groups: list[int]) -> list[int]:
        found = []
        for pid in processes.descendants():
            with suppress(ProcessLookupError):
                if os.getpgid(pid) not in groups:
                    found.append(pid)
        return found

    def _reap_orphans(self) -> None:
        with self.scripts.lock:
            for pid, code in processes.reap_children(except_for={*self._groups(), *self.scripts.traced}):
                script = self.scripts.note_reaped(pid, code)
                judged = script and (
                    script.counts or script.program.may_fail(self._context.run.job.processes)
                )
                if self._signalled:
                    self._orphan_ends.append(code)
                elif code and not judged and pid not in self.leftovers.dismissed:
                    self._orphan_failed(code)

    def _orphan_failed(self, code: int) -> None:
        """After the ranks have gone it may be the trainer itself; before, it is more likely some monitor."""
        launch = self._processes[-1][0]
        cause = self._explain("A process that the script left running", code, None, self._lines_of(launch))
        waited = None if self.leftovers.since is None else time.monotonic() - self.leftovers.since
        interrupted = cause.kind is FailureKind.INTERRUPTION
        if self._failures.standing:  # it is probably the shell of that script
            return
        # Scripts kill their helpers as they exit.
        if waited is not None and (not interrupted or waited > HELPERS_END_SECONDS):
            self._leftover_codes.append(code)
            self._context.peers.stop(cause)
        elif not interrupted:
            self._context.notify(cause.message)


def _title(rank: int | None) -> str:
    return "MindSpore's scheduler process" if rank is None else f"Rank {rank}"
