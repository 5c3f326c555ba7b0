"""The rule for what a shell hides: a script or program that a shell or a launcher started must end well."""

from __future__ import annotations

import dataclasses
import re
import signal
import time
from typing import Callable, Container, Mapping, NamedTuple

from jobkit.agent import processes
from jobkit.agent.ranks import shell_text
from jobkit.agent.ranks.programs import Program
from jobkit.agent.ranks.scripts import Script
from jobkit.agent.ranks.shell_text import Handling
from jobkit.agent.ranks.starts import may_hold_training
from jobkit.model.resolved_job import Processes

# How long a failed script may wait to be run again, by what its shell does meanwhile.
IDLE_SHELL_SECONDS = 5.0
_OTHER_SCRIPT_SECONDS = 60.0
_OTHER_COMMAND_SECONDS = 600.0
_NOTICING_SECONDS = 1.0  # between a process's end and the agent's seeing it, at most
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_KILLS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGKILL)
_RESTARTING_LAUNCHER = re.compile(r"--max[-_]restarts[= ][1-9]")


@dataclasses.dataclass(eq=False)
class Failure:
    """A script's bad end, which stands unless the same command is run again and ends well."""

    script: Script
    seen: float  # by `processes.uptime`
    rerun: Script | None = None
    shell_busy_at: float = dataclasses.field(default_factory=time.monotonic)


class _Other(NamedTuple):
    """What the shell's script says about a program that is not Python."""

    handling: Handling
    may_be_killed: bool


class Failures:
    """The bad ends of this node's scripts that nothing has made good."""

    def __init__(
        self,
        named: Processes,
        ranks: Container[int],
        on_failure: Callable[[Failure], None],
        on_rerun: Callable[[Failure], None],
    ) -> None:
        """`ranks` are the pids of the agent's own children, whose exit codes nothing hides."""
        self.standing: list[Failure] = []
        self.last_seen_at = float("-inf")  # of any failure, also one that was made good
        self._named = named
        self._others: dict[Script, _Other] = {}  # the running ones that are not Python
        # By the name of the launch: the longest good run, and the longest failure that the shell went on from.
        self._longest_good: dict[str, float] = {}
        self._passed_over: dict[str, Script] = {}
        self._ranks = ranks
        self._on_failure, self._on_rerun = on_failure, on_rerun

    def note_start(self, script: Script) -> None:
        """Decide whether a new script counts, and see whether it repeats one that failed."""
        script.counts = self._counts(script)
        if script.counts and not (script.program.is_python or script.program.is_launcher):
            self._others[script] = other = _read_about(script)
            script.counts = other.handling is not Handling.WAIVED
        for failure in self.standing:
            if failure.rerun is None and failure.script.identity == script.identity:
                failure.rerun = script
                self._on_rerun(failure)
                return

    def note_end(self, script: Script) -> None:
        """Let a script's end take the place of the failure that it repeated."""
        self.standing = [failure for failure in self.standing if failure.rerun is not script]
        other, name = self._others.pop(script, None), script.launch.name
        passed_over = self._passed_over.get(name)
        if script.code == 0 and not script.replaced and (script.counts or not script.ancestors):
            self._longest_good[name] = max(self._longest_good.get(name, 0.0), _life(script))
            if passed_over and passed_over.identity == script.identity:
                del self._passed_over[name]
        if script.code == 0 or not script.counts or (other and _was_cut_off(script, other)):
            return
        if not other or other.handling is Handling.HIDDEN or -(script.code or 0) in _CRASHES:
            self.last_seen_at = time.monotonic()
            self.standing = [*self.standing, Failure(script, processes.uptime())]
            self._on_failure(self.standing[-1])
        elif script.code and (not passed_over or _life(script) > _life(passed_over)):
            self._passed_over[name] = script

    def failed_main_program(self) -> Script | None:
        """A program that a shell saw fail and went on from, though nothing in its rank ran as long."""
        longest, failed = self._longest_good, self._passed_over.items()
        return next((script for name, script in failed if _life(script) > longest.get(name, 0.0)), None)

    def settled(self) -> Failure | None:
        """A failure whose command will not be run again, going by what its shell does."""
        waiting = [failure for failure in self.standing if failure.rerun is None]
        tree = processes.tree() if waiting else {}
        return next((failure for failure in waiting if self._is_given_up(failure, tree)), None)

    def _counts(self, script: Script) -> bool:
        program, owner = script.program, script.owner
        is_rank = script.pid in self._ranks and not script.ancestors
        if is_rank or not program.may_train(self._named):
            return False
        above = [Program(processes.command_of(pid)) for pid in script.ancestors]
        if any(not one.is_python and one.may_fail(self._named) for one in above):
            return False
        # A launcher and its workers are the training, even if a Python script started it.
        nearest = next((one for one in above if one.is_python or one.is_launcher), None)
        is_launched = program.is_launcher or any(
            one and one.is_launcher for one in (nearest, owner and owner.program)
        )
        while owner and (is_launched or owner.program.starts_for_the_job):
            if owner.program.may_fail(self._named):
                return False
            owner = owner.owner
        return owner is None

    def _is_given_up(self, failure: Failure, tree: Mapping[int, processes.Process]) -> bool:
        script, now = failure.script, time.monotonic()
        if not any(pid in tree for pid in script.ancestors):
            return True
        since = max(script.began, failure.seen - _NOTICING_SECONDS) - processes.TICK_SECONDS
        later = [
            Program(process.command)
            for process in tree.values()
            if process.parent in script.ancestors and process.began > since
        ]
        later = [one for one in later if not (one.is_filter or one.is_helper(self._named))]
        age = processes.uptime() - failure.seen
        launcher = " ".join(script.owner.program.command) if script.owner else ""
        if any(not program.is_python for program in later):  # such as the pause of a retry loop
            patience = _OTHER_COMMAND_SECONDS
        elif later or _RESTARTING_LAUNCHER.search(launcher):
            patience = _OTHER_SCRIPT_SECONDS
        else:
            patience = 0
        if age < patience:
            failure.shell_busy_at = now
        return now - failure.shell_busy_at > IDLE_SHELL_SECONDS


def _read_about(script: Script) -> _Other:
    program, folder = script.program, script.launch.env.get("PWD", "")
    above = ((pid, Program(processes.command_of(pid))) for pid in script.ancestors)
    texts = [shell_text.script_text(pid, one) for pid, one in above if one.is_shell]
    texts += shell_text.with_inner_scripts(Program(script.launch.command), folder)
    handling = shell_text.handling_of(program, texts)
    if program.is_shell:  # otherwise its commands speak for it
        matters = handling is Handling.HIDDEN and may_hold_training(shell_text.text_of(program, folder))
        handling = Handling.HIDDEN if matters else Handling.WAIVED
    elif handling is None and script.ancestors:
        handling = shell_text.handling_of_variables(texts[0])
    elif handling is None:  # an orphan that no script names may be some library's daemon
        is_hidden = script.from_shell and Handling.HIDDEN in map(shell_text.handling_of_variables, texts)
        handling = Handling.HIDDEN if is_hidden else Handling.WAIVED
    return _Other(handling, any(re.search(r"\bp?kill(all)?\b", text) for text in texts))


def _was_cut_off(script: Script, other: _Other) -> bool:
    """Whether `| head` or the script's own `kill` ended a program, or it was gone before it could be followed."""
    code = script.code or 0
    number = -code if code < 0 else code - 128
    return script.missed or number == signal.SIGPIPE or (other.may_be_killed and number in _KILLS)


def _life(script: Script) -> float:
    return (script.ended or script.began) - script.began
