"""Finds the scripts among a job's files, and makes the copies that are shipped run on Linux.

An editor on Windows ends lines with CRLF and may start with a byte-order mark, and its disk has no execute bit.
Only a file that is known to be a script changes: by its ending, its #! line, or because a shell is told to run it.
"""

from __future__ import annotations

import codecs
import fnmatch
import itertools
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from jobkit.client.jobfile.shell_scripts import (
    KEYWORDS,
    MAX_COMMANDS,
    MAX_DEPTH,
    MAX_SCRIPT_BYTES,
    SHEBANG,
    as_utf8,
    runs_shell_text,
    shell_argument,
    simple_commands,
)
from jobkit.model.launchers import ASSIGNMENT, program_index

_HEAD = 4096
_SHELL_ENDINGS = (".sh", ".bash", ".zsh", ".ksh", ".sbatch", ".slurm")
_SHELL_SHEBANG = re.compile(rb"#![^\n]*\b(ba|da|k|z)?sh\b")
_BEGINS_AS_SHELL = re.compile(
    rb"(?:\s|#[^\n]*\n)*(?:\w+=|\w+ *\(\)|\.{0,2}/|\$|(?:export|source|\.|set|unset|declare|readonly"
    rb"|function|alias|if|for|case|cd|echo|mkdir|ulimit|module|conda|bash|python[\d.]*|pip3?|torchrun|msrun) )"
)
_UNKNOWN = re.compile(r"\$\{\{[^{}]*\}\}|\$\(.{,200}\)|`[^`]*`|\$\{[^{}]*\}|\$[\w@*]+")
_HERE_DOCUMENT = re.compile(rb"""(?<!<)<<-? *['"\\]?([A-Za-z_]\w*)""")
# An `exit` that closes no branch: what follows it is a payload, as in a self-extracting installer.
_LAST_COMMAND = re.compile(rb"^exit\b[^\n]*\n(?!\s*(?:(?:fi|else|elif|done|esac)\b|;;|\}))", re.MULTILINE)


class Scripts:
    """Knows which of a code folder's files are shell scripts, and which are programs."""

    def __init__(
        self,
        names: Iterable[str],
        read: Callable[[str, int], bytes],
        command: Sequence[str],
        values: Iterable[str],
    ) -> None:
        """`read` gives the start of a file. `values` are the job's other texts, which may name a script."""
        self.not_utf8: dict[str, int] = {}  # by shell script, the first such line that is no comment
        self._read = read
        self._shell: set[str] = set()
        self._programs: set[str] = set()
        self._unread: list[str] = []
        self._by_file_name: dict[str, list[str]] = defaultdict(list)  # files that nothing marks as scripts
        self._like_shell: set[str] = set()  # those of them that begin as one would
        self._mentioned = {*command, *values}
        self._runs_a_variable = False
        for name in names:
            self._sort(name, as_utf8(read(name, _HEAD)))
        self._follow(list(command), "", 0)
        self._follow_scripts()
        if self._runs_a_variable:  # as in `source "$1"`: any word may be the one that it holds
            for word in list(self._mentioned):
                self._note(word.rpartition("=")[2], ".", is_run=False)
            self._follow_scripts()

    def is_program(self, name: str) -> bool:
        """Tell whether a file needs the execute bit."""
        return name in self._programs

    def for_linux(self, name: str, content: bytes) -> bytes:
        """Return what to ship for a file."""
        if name in self._shell:
            return _shell_for_linux(as_utf8(content))
        return _program_for_linux(content) if name in self._programs else content

    def _sort(self, name: str, head: bytes) -> None:
        has_shebang = bool(SHEBANG.match(head))
        is_shell = _SHELL_SHEBANG.match(head) if has_shebang else name.lower().endswith(_SHELL_ENDINGS)
        if has_shebang or is_shell or head.startswith(b"\x7fELF"):
            self._programs.add(name)
            if is_shell:
                self._add_shell(name)
        elif b"\0" not in head and not name.endswith(".py"):
            self._by_file_name[posixpath.basename(name)].append(name)
            if _BEGINS_AS_SHELL.match(head):
                self._like_shell.add(name)

    def _add_shell(self, name: str) -> None:
        if name not in self._shell:
            self._shell.add(name)
            self._unread.append(name)

    def _follow_scripts(self) -> None:
        while self._unread:
            name = self._unread.pop()
            content = as_utf8(self._read(name, MAX_SCRIPT_BYTES))
            script = _without_payload(content) if b"\0" in content else content
            self._follow_text("" if b"\0" in script else script.decode(errors="replace"), name, 0)

    def _follow_text(self, text: str, name: str, depth: int) -> None:
        for line, _, written in itertools.islice(simple_commands(text), MAX_COMMANDS):
            words = [word[1:-1] if word[0] == word[-1] == "'" else word.replace('"', "") for word in written]
            if "\ufffd" in "".join(words):
                self.not_utf8.setdefault(name, line)
            self._mentioned.update(words)
            self._follow(list(itertools.dropwhile(KEYWORDS.__contains__, words)), name, depth)

    def _follow(self, words: list[str], caller: str, depth: int) -> None:
        """Note the file that one command runs."""
        folder = posixpath.dirname(caller)
        program, *rest = words[program_index(words) :] or [""]
        if not runs_shell_text(program):
            if "/" in program and not ASSIGNMENT.match(program):
                self._programs.update(self._note(program, folder, is_run=program.startswith((".", "$"))))
            return
        inline, script = shell_argument(rest)
        if inline is not None and depth < MAX_DEPTH:
            self._follow_text(inline, caller, depth + 1)
        if script is not None:
            self._runs_a_variable |= not posixpath.basename(_UNKNOWN.sub("*", script)).strip("*")
            self._note(script, folder, is_run=True)

    def _note(self, word: str, folder: str, is_run: bool) -> list[str]:
        """Take the files that a word may name for shell scripts. In doubt, they must also begin as one."""
        path = _UNKNOWN.sub("*", word)
        namesakes = self._by_file_name.get(posixpath.basename(path), [])
        places = {
            posixpath.normpath(posixpath.join(start, path.removeprefix("*/"))) for start in (folder, ".")
        }
        found = [name for name in namesakes if name in places] if is_run else []
        found = found or list(self._like_shell_matching(path, namesakes))
        for name in found:
            self._add_shell(name)
        return found

    def _like_shell_matching(self, path: str, namesakes: list[str]) -> Iterator[str]:
        parent, file_name = posixpath.split(path)
        if "*" not in file_name:
            yield from (name for name in namesakes if name in self._like_shell)
        elif (ending := f"{posixpath.basename(parent) or '*'}/{file_name}").strip("*/."):
            yield from (name for name in self._like_shell if fnmatch.fnmatchcase(f"/./{name}", f"*/{ending}"))


def shipped_forms(content: bytes) -> Iterator[bytes]:
    """Yield what `Scripts.for_linux` may make of a file, whichever kind it takes it for."""
    yield content
    yield _program_for_linux(content)
    yield _shell_for_linux(as_utf8(content))


def _program_for_linux(content: bytes) -> bytes:
    """Other languages read CRLF, and their strings may hold it. Only the kernel's line must change."""
    if b"\0" in content:
        return content
    first, newline, rest = content.removeprefix(codecs.BOM_UTF8).partition(b"\n")
    return first.rstrip(b"\r") + newline + rest


def _shell_for_linux(content: bytes) -> bytes:
    """Where only some lines end in CRLF, those of a payload or of a here-document in an LF script are data."""
    if b"\r" not in content:
        return content
    is_all_text = b"\0" not in content and content.count(b"\n") == content.count(b"\r\n")
    script = content if is_all_text else _without_payload(content)
    if b"\0" in script:
        return content
    lines = script.split(b"\n")
    closers = {line.strip() for line in lines}
    closer = None
    for index, line in enumerate(lines):
        if closer and line.strip() != closer:
            continue
        lines[index] = line.rstrip(b"\r")
        opener = None if line.endswith(b"\r") else _HERE_DOCUMENT.search(line)
        closer = opener[1] if opener and opener[1] in closers else None
    return b"\n".join(lines) + content[len(script) :]


def _without_payload(content: bytes) -> bytes:
    last = _LAST_COMMAND.search(content)
    return content[: last.end()] if last else content
