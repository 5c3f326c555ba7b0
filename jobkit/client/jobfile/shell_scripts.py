"""Finds the launchers that a job's shell scripts start, with what the scripts certainly tell them.

No shell runs. The commands are read in order, and a variable counts as known only while its value is plain text
that no condition can change.
"""

from __future__ import annotations

import codecs
import dataclasses
import itertools
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from jobkit.client.jobfile.code_files import Git
from jobkit.model.launchers import ASSIGNMENT, SHELLS, VARIABLES, find_call, program_index
from jobkit.model.resolved_job import LauncherUse

MAX_SCRIPT_BYTES = 1 << 20  # only this much of a script is read, and only this much text is expanded
MAX_DEPTH = 4  # of scripts that start scripts
MAX_USES = 100
MAX_COMMANDS = 10_000  # of one script
MAX_WORDS = 500  # of one command

SHEBANG = re.compile(rb"#![ \t]*(/|python|(ba)?sh\b)")  # some data files start with #! too

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(
    rf"""(?P<gap>[ \t\r]+|\\\r?\n|\#[^\n]*)
    |<<-?[ ]*['"\\]?(?P<heredoc>[A-Za-z_]\w*)['"]?
    |(?P<redirection>[0-9&]?(?:<<<|[<>]+)&?[ ]*[^\s;&|()<>]*)
    |(?P<word>\w+\+?=\([^()]*\)
        |(?:{_QUOTED}|\$\((?:[^()]|\([^()]*\))*\)|\$\{{[^{{}}]*\}}|`[^`]*`|\\[^\r\n]|[^\s;&|()<>'"\\`])+)
    |(?P<operator>&&|\|\||.)""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:\[[@*]\])?\})")
_OWN_FOLDER = re.compile(r"""\$\(dirname "?\$\{?(0|BASH_SOURCE(\[0\])?)\}?"?\)""")
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until", "{"), ("fi", "esac", "done", "}")
_PREFIXES = ("then", "else", "elif", "do", "!", "eval", "export", "local", "readonly", "declare")
KEYWORDS = (*_OPENERS, *_CLOSERS, *_PREFIXES)
_CONSTANT = re.compile(r"[^$`]*")


def as_utf8(script: bytes) -> bytes:
    """Drop a script's byte-order mark. PowerShell writes UTF-16, which no shell reads."""
    if script.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return script.decode("utf-16", "replace").encode()
    return script.removeprefix(codecs.BOM_UTF8)


def read_script(code: Path, name: str) -> str | None:
    """Return the text of a shell script in the code folder, or None if there is no such script."""
    path = Git().resolve(code / name)
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            text = as_utf8(file.read(MAX_SCRIPT_BYTES)).decode(errors="replace")
    except OSError:
        return None  # packing the code reports it
    other_language = not re.match(r"#!.*\b(ba|da|z)?sh\b", text) and (text.startswith("#!") or "\0" in text)
    return None if other_language or name.endswith(".py") else text


def shell_source(words: list[str]) -> tuple[str | None, str | None]:
    """Return the text that a command gives to `bash -c`, and the script file that it starts. One at least is None."""
    program, *rest = words[program_index(words) :] or [""]
    if not runs_shell_text(program):
        return None, _in_code(program) if "/" in program else None
    inline, script = shell_argument(rest)
    return inline, None if script is None else _in_code(script)


def runs_shell_text(program: str) -> bool:
    """Whether a command's first word is a shell, or `source`."""
    return posixpath.basename(program) in (*SHELLS, "source", ".")


def shell_argument(arguments: list[str]) -> tuple[str | None, str | None]:
    """Return the text after a shell's -c, or else the word that names its script."""
    previous = ""
    for word in arguments:
        if re.fullmatch(r"-[a-z]*c[a-z]*", previous):
            return word, None
        if not (word.startswith("-") or re.fullmatch(r"-[a-z]*o", previous)):
            return None, word
        previous = word
    return None, None


def _in_code(path: str) -> str | None:
    path = posixpath.normpath(re.sub(r"^\$\{\{ *code *\}\}/", "", path.replace("\\", "/")))
    return None if posixpath.isabs(path) or path.startswith("..") or "$" in path else path


class ScriptReader:
    """Looks for launchers in a command, and in the scripts that it starts."""

    def __init__(self, read: Callable[[str], str | None], known: dict[str, list[LauncherUse]]) -> None:
        """`read` gives a script's text by its path. `known` is what was found earlier, for scripts that it cannot."""
        self.scripts = dict(known)
        self._read = read
        self._budget = MAX_SCRIPT_BYTES

    def uses_in(self, words: list[str], place: str = "", cwd: str = ".", depth: int = 0) -> list[LauncherUse]:
        """List the launchers that one command starts. `place` says where it is written, unless that is in `run`."""
        if call := find_call(words):
            hidden = any("$" in word and "${{" not in word for word in words[call.end : call.end + 1])
            return [LauncherUse(call.launcher, call.program, place, call.options, {}, False, hidden)]
        inline, path = shell_source(words)
        if depth >= MAX_DEPTH:
            return []
        if inline is not None:
            return self._uses_in_text(inline, lambda line: place or "'run'", cwd, depth + 1)
        # The working folder is only what the last plain `cd` suggests, so the code folder is tried too.
        for name in [posixpath.normpath(posixpath.join(cwd, path)), path] if path else []:
            if name in self.scripts or self._add_script(name, cwd, depth + 1):
                return self.scripts[name]
        return []

    def _add_script(self, name: str, cwd: str, depth: int) -> bool:
        text = self._read(name)
        if text is None:
            return False
        text = _OWN_FOLDER.sub(lambda _: posixpath.dirname(name) or ".", text)
        self.scripts[name] = []  # it may start itself
        self.scripts[name] = self._uses_in_text(text, lambda line: f"{name}:{line}", cwd, depth)
        return True

    def _uses_in_text(
        self, text: str, place: Callable[[int], str], cwd: str, depth: int
    ) -> list[LauncherUse]:
        uses: list[LauncherUse] = []
        known: dict[str, str] = {}
        possible: dict[str, str] = {}  # each variable's last value, even if a condition decides on it
        level = 0
        for line, operator, written in itertools.islice(simple_commands(text), MAX_COMMANDS):
            while written and written[0] in KEYWORDS:
                level = max(0, level + (written[0] in _OPENERS) - (written[0] in _CLOSERS))
                written = written[1:]
            if written[:1] == ["function"] and written[-1] == "{":
                level += 1
            assigned = {}
            while written and (match := ASSIGNMENT.fullmatch(written[0].replace("+=", "=$", 1))):
                assigned[match[1]] = self._expand(match[2].strip("()"), known)
                written = written[1:]
            if not written:
                possible |= assigned
                known |= dict.fromkeys(assigned, "$?") if level or operator in ("&&", "||") else assigned
                continue
            words = self._words(written[0].strip('"'), possible)
            words += [word for piece in written[1:] for word in self._words(piece, known)]
            values = {name: assigned.get(name, known.get(name, "$?")) for name in VARIABLES.values()}
            stated = {name: value for name, value in values.items() if _CONSTANT.fullmatch(value)}
            for use in self.uses_in(words, place(line), cwd, depth)[: MAX_USES - len(uses)]:
                variables, conditional = stated | use.variables, use.conditional or level > 0
                uses.append(dataclasses.replace(use, variables=variables, conditional=conditional))
            if words[:1] == ["cd"]:
                cwd = _in_code(posixpath.join(cwd, words[-1])) or "."
            elif words[:1] in (["source"], ["."]):
                known.clear()  # the other file may set any of them
            elif words[1:2] == ["in"] or words[:1] in (["read"], ["unset"]):  # `for` was taken off above
                known |= dict.fromkeys(words, "$?")
        return uses

    def _words(self, piece: str, variables: dict[str, str]) -> list[str]:
        text = self._expand(piece, variables)
        is_split = _VARIABLE.fullmatch(piece) or re.fullmatch(r'"\$\{\w+\[@\]\}"', piece)
        return text.split() if is_split else [text]

    def _expand(self, piece: str, variables: dict[str, str]) -> str:
        """Fill in the known variables and remove the quotes. What is unknown keeps its dollar."""

        def fill(match: re.Match[str]) -> str:
            value = variables.get(match[1] or match[2], match[0])
            self._budget -= len(value)
            return value if self._budget > 0 else "$?"

        unquoted = re.sub(_QUOTED, lambda match: match[0][1:-1], piece, flags=re.DOTALL)
        return _VARIABLE.sub(fill, unquoted.replace("\\\n", " "))


def simple_commands(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each simple command's line, the operator before it, and its words as written."""
    position, line, first_line = 0, 1, 1
    words: list[str] = []
    operator = heredoc = ""
    text += "\n"
    while token := _TOKEN.match(text, position):
        end = token.end()
        heredoc = token["heredoc"] or heredoc
        if token["word"]:
            first_line = first_line if words else line
            words += [token["word"]] if len(words) < MAX_WORDS else []
        elif token["operator"]:
            if words:
                yield first_line, operator, words
            if words or token["operator"] != "\n":
                words, operator = [], token["operator"]
            if heredoc and token["operator"] == "\n":
                closing = re.compile(rf"^[ \t]*{heredoc}\r?$", re.MULTILINE).search(text, end)
                end, heredoc = closing.end() if closing else len(text), ""
        line += text.count("\n", position, end)
        position = end
