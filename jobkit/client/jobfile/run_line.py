"""Splits `run` into words, refusing what only a shell would understand, and finds its script."""

from __future__ import annotations

import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path

from jobkit.client.jobfile.code_files import Git, why_left_out
from jobkit.client.jobfile.layers import Draft
from jobkit.client.jobfile.node_paths import ON_A_DRIVE, in_code_folder
from jobkit.client.jobfile.shell_scripts import SHEBANG, as_utf8, read_script, shell_source
from jobkit.errors import did_you_mean
from jobkit.model.command import PLACEHOLDER, placeholders, places_start_args
from jobkit.model.resolved_job import ResolvedJob

START_KEYS = ("on_fresh_start", "on_resume")

_PIECE = re.compile(
    r"""(?P<placeholder>\$\{\{[^{}]*\}\})|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|"""
    r"""(?P<gap>\\[ ]*\n|(?<!\S)\\(?=\s|$)|(?<!\S)\#[ ].*|\s)|\\(?P<escaped>[ "'$;&|<>()])|(?P<bare>.)"""
)
_OPERATOR = re.compile(r"&&|\|\||^[|&]$|^\d?>>?|^&>|^<$|;$|\$\(|`")
_SHELL_WORDS = ("cd", "source", ".", "export", "set", "ulimit", "for", "if")
_READS_ARGUMENTS = re.compile(
    r"\$\{?[@*#1-9]|\bgetopts\b|^\s*(source|\.)\s|\bfor \w+\s*(;|$|do\b)", re.MULTILINE
)
_INTERPRETER = re.compile(r"python[\d.]*|bash|sh")
_WINDOWS_PROGRAM = re.compile(r"(?i)[^/].*(\.(exe|bat|cmd|ps1)|\\python[\d.]*)|py")
_USE_A_SHELL = "Put the commands in a script and write `run: bash train.sh`, or use `bash -c '...'`."


def resolve_words(draft: Draft, key: str) -> list[str]:
    """Return the words of `run`, or of a key that adds to it."""
    words = list(getattr(draft.spec, key))
    try:
        if isinstance(draft.tree.get(key), str):
            words = _split(words[0], key, draft)
        elif key == "run":
            _check_list(words)
        if key == "run":
            _check_program(words)
    except ValueError as error:
        raise draft.at(key).error(f"'{key}' {error}") from None
    return words


def check_start_args_arrive(job: ResolvedJob, code: Path | None, draft: Draft) -> None:
    """Refuse start arguments that a shell would drop."""
    key = next((key for key in START_KEYS if getattr(job, key)), None)
    if key is None or places_start_args(job):
        return
    inline, path = shell_source(job.run)
    script = read_script(code, path) if code and path else inline
    if inline == job.run[-1] or (script is not None and not _READS_ARGUMENTS.search(script)):
        raise draft.at(key).error(
            f"'{key}' is added to the end of 'run', where the shell would not pass it on. "
            "Hand \"$@\" to the trainer (after `bash -c '...'`, also add the word -), "
            "or write ${{start_args}} where the arguments belong, in 'run' or 'env'."
        )


def with_checked_script(words: list[str], code: Path | None, draft: Draft) -> list[str]:
    """Refuse a script that will not be on the node, and spell the command so that Linux starts it."""
    index = script_index(words)
    if index is None:
        return words
    script, origin = words[index], draft.at("run")
    if code is None:
        raise origin.error(f"'{script}' will not be on the node, since 'code' is null. Set 'code: .'.")
    script = in_code_folder(script, code)
    if posixpath.normpath(script).startswith("../") or ON_A_DRIVE.fullmatch(script):
        raise origin.error(
            f"'{script}' is outside the code folder {code}. Set 'code' to a folder that holds it."
        )
    path = Git().resolve(code / script)
    if not os.path.exists(path):
        raise origin.error(
            f"'{script}' is not in the code folder {code}.{_suggest(script, code, origin.folder)}"
        )
    if reason := why_left_out(code, Path(os.path.normpath(script))):
        raise origin.error(f"'{script}' would not be shipped: {reason}")
    if index == 0 and "/" not in script:
        program = "python" if script.endswith(".py") else "bash"
        raise origin.error(f"'{script}' is not a program on the PATH. Write `{program} {script}`.")
    return [*(words[:index] or _interpreter(path, script)), script, *words[index + 1 :]]


def _interpreter(path: Path, script: str) -> list[str]:
    """Windows and shells start a script that has no #! line, and Linux itself does not."""
    with suppress(OSError), path.open("rb") as file:  # packing the code reports what cannot be read
        head = as_utf8(file.read(1024))
        if not (SHEBANG.match(head) or b"\0" in head):
            return ["python" if script.endswith(".py") else "bash"]
    return []


def script_index(words: list[str]) -> int | None:
    """Find the position of the word that certainly names a file of the code folder."""
    index = 0
    if _INTERPRETER.fullmatch(os.path.basename(words[0])):
        index = 1
        while index < len(words) and re.fullmatch(r"-[uBOEsIex]+", words[index]):
            index += 1
    word = words[index] if index < len(words) else "-"
    if word.startswith(("-", "/", "~")) or placeholders(word):
        return None
    return index if word.lower().endswith((".py", ".sh")) or word.startswith(("./", ".\\")) else None


def _split(line: str, key: str, draft: Draft) -> list[str]:
    """Quotes work as in a shell. A backslash is text unless it escapes something, so paths survive."""
    words: list[str] = []
    word: str | None = None
    bare = ""  # the word as a shell would see it, with what is quoted blanked out
    new_line = False
    for piece in _PIECE.finditer(line.strip() + " "):
        kind = piece.lastgroup or ""
        if piece["escaped"] == " " and "\\" in bare:  # Tab ends a folder with a backslash, as in .\data\
            word, kind = f"{word}\\", "gap"
        if kind != "gap":
            text = re.sub(r'\\(["\\$])', r"\1", piece[kind]) if kind == "double" else piece[kind]
            word = (word or "") + text
            bare += text if kind == "bare" else "\0"
            continue
        if word is not None:
            if new_line and words and not (word.startswith("-") or PLACEHOLDER.match(word)):
                raise ValueError(f"holds several commands. End a continued line with \\. {_USE_A_SHELL}")
            _check_bare(bare, key, draft)
            words.append(word)
            word, bare, new_line = None, "", False
        new_line = new_line or piece[kind] == "\n"
    return words


def _check_bare(bare: str, key: str, draft: Draft) -> None:
    if quote := re.search("[\"']", bare):
        raise ValueError(f"has a {quote[0]} that is never closed.")
    if curly := re.search("(?:^|=)([“”‘’])", bare):
        raise ValueError(f'has the curly quote {curly[1]}. Type " instead.')
    if re.match("[–—−－]+[A-Za-z]", bare):
        raise ValueError(f"has the long dash {bare[0]} before an option. Type -- instead.")
    if operator := _OPERATOR.search(bare):
        raise ValueError(f"is started with no shell, so '{operator[0]}' would not work. {_USE_A_SHELL}")
    # ${a.b} and ${now:%H} are OmegaConf's, and no shell's.
    if variable := re.search(r"\$(?!\{\w+(\.|:[^-=+?]))\{?[A-Za-z_]\w*\}?|^~(?=/)", bare):
        draft.warn(
            draft.at(key),
            f"'{key}' is started with no shell, so the script gets '{variable[0]}' as it is. "
            "Placeholders look like ${{output}}.",
        )


def _check_list(words: list[str]) -> None:
    if words and re.match(r"(python[\d.]*|bash|sh|pip|cd) ", words[0]):
        raise ValueError(
            "as a list holds the words of one command. Write it as a string, or one word an item."
        )
    if "&&" in words:
        raise ValueError(f"is started with no shell, so '&&' would not work. {_USE_A_SHELL}")


def _check_program(words: list[str]) -> None:
    if not words or not words[0]:
        raise ValueError("is required. Add a line such as `run: python train.py`.")
    if assignment := re.match(r"([A-Za-z_]\w*)=", words[0]):
        raise ValueError(f"is started with no shell. Set {assignment[1]} under 'env:' instead.")
    if _WINDOWS_PROGRAM.fullmatch(words[0]):
        raise ValueError(
            f"starts '{words[0]}', a program for Windows, and the nodes run Linux. "
            "Write a command such as `python train.py` or `bash train.sh`."
        )
    if words[0] in _SHELL_WORDS:
        raise ValueError(f"is started with no shell, so '{words[0]}' would not work. {_USE_A_SHELL}")


def _suggest(script: str, code: Path, folder: Path) -> str:
    if os.path.exists(folder / script):
        return " It is beside the job file: add `code: .`."
    nearby = [*code.glob("*.py"), *code.glob("*.sh"), *code.glob("*/*.py"), *code.glob("*/*.sh")]
    names = [path.relative_to(code).as_posix() for path in nearby]
    return did_you_mean(script, names) or " Set 'code' to the folder that holds it."
