"""Notices training that never began, as `torchrun ... | tee log` is with no torchrun."""

from __future__ import annotations

import os
import re
import shutil
import stat
from typing import Sequence

from jobkit.agent.ranks import shell_text
from jobkit.agent.ranks.exits import Tracer
from jobkit.agent.ranks.programs import Program
from jobkit.agent.ranks.setup import Launch
from jobkit.agent.ranks.shell_text import Command, Handling
from jobkit.model.resolved_job import Processes

_COMPLAINT = re.compile(
    r"([^\s:'\u2018\u2019]+)['\u2019]?: ((command )?not found|No such file or directory|Permission denied"
    r"|cannot execute|Exec format error|\S+: bad interpreter|error while loading shared|symbol lookup error)"
)
_CANNOT_START = {126, 127}  # a shell's exit codes
_EXITS_BADLY = re.compile(r"\bexit\s+-?[1-9]")


class Starts:
    """Compares the commands in one rank's scripts with what was seen to run."""

    def __init__(self, launch: Launch, named: Processes) -> None:
        self.trained = False  # whether anything was seen that could be the training
        self.seen: set[str] = set()  # the names of the scripts and programs that began
        self.tracer: Tracer | None = None
        self._launch, self._named = launch, named
        self._folder = launch.env.get("PWD", "")
        self._texts = shell_text.with_inner_scripts(Program(launch.command), self._folder)
        self._commands = [(command, text) for text in self._texts for command in shell_text.commands_in(text)]
        self._hidden = [
            (command, text)
            for command, text in self._commands
            if command.handling is Handling.HIDDEN and command.program.may_train(named)
        ]

    def needs_tracer(self) -> bool:
        """Whether a command that counts could come and go unseen, and tracing would rob none of its rights."""
        counting = [
            (one, text)
            for one, text in self._commands
            if one.handling is not Handling.WAIVED and one.program.may_train(self._named)
        ]
        can_slip = any(
            one.program.name.startswith("$") or self._can_slip_by(one, text) for one, text in counting
        )
        return can_slip and not (os.geteuid() and self._may_raise_rights())

    def complaint(self, lines: Sequence[str]) -> str | None:
        """The line, at the end of the rank's log, which says that the training could not be started."""
        hidden = {command.program.command[0] for command, _ in self._hidden}
        for line in lines:
            found = _COMPLAINT.search(line)
            program = Program([found.group(1) if found else ""])
            no_python = program.is_python or program.is_launcher or line.startswith("Fatal Python error")
            was_meant = program.command[0] in hidden and ("/" in program.command[0] or no_python)
            if was_meant or (not self.trained and (no_python or program.command[0] in hidden)):
                return line.strip()
        return None

    def unseen(self) -> Program | None:
        """A command whose exit code the shell dropped, and that must be taken to have failed at its start."""
        failed_starts = self.tracer.failed_starts if self.tracer and self.tracer.is_attached else None
        unseen = [one.program for one, text in self._hidden if self._can_slip_by(one, text)]
        if failed_starts and failed_starts & _CANNOT_START:
            missing = next(filter(self._is_missing, unseen), None)
            if missing:
                return missing
        is_idle = not self.trained and self._launch.rank == 0  # a script may well leave the other ranks idle
        return unseen[0] if unseen and is_idle and failed_starts != set() else None

    def _may_raise_rights(self) -> bool:
        """Whether the shells may start a setuid program. A script that cannot be read may well call sudo."""
        texts = list(self._texts)
        for text in texts:
            for command in shell_text.commands_in(text):
                first, *rest = command.program.command
                script = Program(["sh", *rest]) if first in ("source", ".") else command.program
                if script.is_shell or first.endswith(".sh"):
                    inner = shell_text.text_of(script, self._folder) or "sudo"
                    texts += [] if inner in texts else [inner]
        words = {word for text in texts for word in re.findall(r"[\w./-]+", text)}
        words.update(["bwrap"] if "bubblewrap" in self._launch.sandbox else [])
        files = filter(None, map(self._file_of, words))
        return any(os.stat(file).st_mode & (stat.S_ISUID | stat.S_ISGID) for file in files)

    def _is_missing(self, program: Program) -> bool:
        """Whether it never began and cannot be run, in scripts that neither test for it nor change their folder."""
        word, text = program.command[0], "\n".join(self._texts)
        is_plain = "/" in word and not re.search(r"[$~*]", word) and text.count(word) == 1
        moves = not os.path.isabs(word) and re.search(r"\b(cd|pushd)\b", text)
        return is_plain and not (moves or program.name in self.seen or self._file_of(word))

    def _file_of(self, word: str) -> str | None:
        """The executable file that a command's first word names."""
        name = os.path.join(self._folder, word) if "/" in word else word
        return shutil.which(name, path=self._launch.env.get("PATH"))

    def _can_slip_by(self, command: Command, text: str) -> bool:
        """Whether it is a program that could fail at once without greeting the agent."""
        program, word = command.program, command.program.command[0]
        script = shell_text.text_of(program, self._folder)
        if script or program.is_shell:
            return may_hold_training(script)
        is_there = "/" in word or shutil.which(word, path=self._launch.env.get("PATH"))
        if not (program.is_python or program.is_launcher) or program.name.startswith("mpi"):
            return bool(is_there)  # or it is one of the shell's own words, or a function
        loses_hook = set(program.options) & set("EIS") or re.search(r"\benv -|PYTHONPATH", command.prefix)
        replaces_path = "PYTHONPATH=" in text and Program(self._launch.command).executable != "bash"
        return bool(loses_hook or replaces_path or not is_there)


def may_hold_training(script: str) -> bool:
    """Whether a shell script's exit code can mean more than that of whichever tool came last."""
    programs = [command.program for command in shell_text.commands_in(script)]
    trains = any(one.is_interpreter or one.is_launcher or one.command[0].startswith("./") for one in programs)
    return trains or bool(_EXITS_BADLY.search(script))
