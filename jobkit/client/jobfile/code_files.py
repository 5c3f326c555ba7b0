"""Decides which files of a code folder are shipped, by git's rules, .jobkitignore and a few fixed ones.

As in git, each entry is judged by the patterns that name it, and not by those that name a folder above it.
pathspec matches both, and so gives other answers once a pattern starts with "!".
"""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from jobkit.client.config.folders import slashed_pattern
from jobkit.errors import UsageError
from jobkit.staging.options import glob_to_regex
from jobkit.storage.text_files import read_text, require_decoded

_CLUTTER = re.compile(r"\.(git|hg|svn|DS_Store|ipynb_checkpoints|(mypy|pytest|ruff)_cache)|__pycache__")
KEY_FILE = re.compile(
    r"\.env(\.(?!example$|sample$|template$).+)?|\.envrc|credentials([ _-].*)?\.csv|.*accesskeys\.csv"
    r"|id_(rsa|dsa|ecdsa|ed25519)|\.(netrc|pypirc|git-credentials|obsutilconfig|s3cfg|aws|ssh|kube)",
    re.IGNORECASE,
)
_OWN_IGNORE_FILE = ".jobkitignore"
_GIT_TIMEOUT = 60
_LONGEST_LINK = 1024
_MOST_LINKS = 40  # in one path, as Linux allows


class _Pattern(NamedTuple):
    text: str  # without the "!" and the last slash
    regex: re.Pattern[str]
    ignores: bool
    folders_only: bool


class _IgnoreFile:
    """The patterns of one file. A file that does not exist has none."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self._folder = folder  # where its patterns start
        self.patterns: list[_Pattern] = []
        lines = read_text(path).split("\n") if os.path.isfile(path) else []
        # On a disk that ignores case, git does so too.
        flags = re.IGNORECASE if lines and os.path.exists(path.with_name(path.name.upper())) else 0
        for number, line in enumerate(lines, 1):
            if not line.startswith("#"):
                require_decoded(line, f"{path}:{number}")
                with suppress(re.error):  # git too passes over a malformed line
                    is_own = path.name == _OWN_IGNORE_FILE
                    self.patterns.append(_pattern(slashed_pattern(line) if is_own else line, flags))

    def ignores(self, path: Path, is_folder: bool) -> bool | None:
        """Give the verdict of the last pattern that names `path`, or None if none does."""
        name = self._relative(path)
        for pattern in reversed(self.patterns):
            if (is_folder or not pattern.folders_only) and pattern.regex.fullmatch(name):
                return pattern.ignores
        return None

    def reaches_into(self, folder: Path) -> bool:
        """Tell whether a "!" pattern spells out a path below `folder`."""
        prefix = self._relative(folder) + "/"
        return any(not one.ignores and one.text.lstrip("/").startswith(prefix) for one in self.patterns)

    def _relative(self, path: Path) -> str:
        return "/".join(path.parts[len(self._folder.parts) :])


def _pattern(line: str, flags: int) -> _Pattern:
    line = re.sub(r"(?<!\\) +$", "", line)
    text = line.removeprefix("!").removesuffix("/")
    glob = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", text)  # "**" is special only as a whole segment
    regex = re.compile(
        glob_to_regex(glob.removeprefix("/") if "/" in glob else f"**/{glob}"), re.DOTALL | flags
    )
    return _Pattern(text, regex, ignores=not line.startswith("!"), folders_only=line.endswith("/"))


class _Checkout:
    """What git tracks and excludes in one repository or submodule."""

    def __init__(self, top: Path) -> None:
        self._top = top

    def tracks(self, path: Path) -> bool:
        """Tell whether `path` is a tracked file or a submodule."""
        return path.relative_to(self._top).as_posix() in self._files

    def tracks_inside(self, folder: Path) -> bool:
        return folder.relative_to(self._top).as_posix() in self._folders

    def recorded(self, path: Path) -> tuple[str, str]:
        """Return the mode and the object's id that git has for a file, or blanks."""
        with suppress(UsageError):  # git is not needed to submit a checkout
            return self._files.get(path.relative_to(self._top).as_posix(), ("", ""))
        self._files = {}
        return "", ""

    def exclude_files(self) -> tuple[_IgnoreFile, ...]:
        """Return the repository's info/exclude and the user's global ignore file, in git's order."""
        settings = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
        paths = (
            self._path("rev-parse", "--git-path", "info/exclude") or ".git/info/exclude",
            self._path("config", "--path", "core.excludesFile") or settings / "git/ignore",
        )
        return tuple(_IgnoreFile(self._top / path, self._top) for path in paths)

    def _path(self, *question: str) -> str:
        """Git is not needed to submit a checkout, so its defaults apply where it gives no answer."""
        with suppress(OSError, subprocess.TimeoutExpired):
            return os.fsdecode(self._git(*question).stdout).removesuffix("\n")
        return ""

    def _git(self, *words: str) -> subprocess.CompletedProcess[bytes]:
        # Inside a git hook, these variables would point every call at the hook's own repository.
        pinned = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
        environment = {name: value for name, value in os.environ.items() if name not in pinned}
        return subprocess.run(
            ["git", *words],
            cwd=self._top,
            env={**environment, "LC_ALL": "C", "GIT_CEILING_DIRECTORIES": str(self._top.parent)},
            capture_output=True,
            timeout=_GIT_TIMEOUT,
            check=False,
        )

    @cached_property
    def _folders(self) -> set[str]:
        return {name[: slash.start()] for name in self._files for slash in re.finditer("/", name)}

    @cached_property
    def _files(self) -> dict[str, tuple[str, str]]:
        problem = f"Cannot ask git which files it tracks in {self._top}, so some might not be shipped"
        try:
            answer = self._git("ls-files", "--stage", "-z")
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UsageError(f"{problem}: {error}. Make sure that `git ls-files` works there.") from error
        if answer.returncode and b"not a git repository" not in answer.stderr:  # as in a copied submodule
            raise UsageError(f"{problem}. It says: {answer.stderr.decode(errors='replace').strip()}")
        entries = re.findall(r"(\d+) (\w+) \d\t([^\0]+)", os.fsdecode(answer.stdout))
        return {name: (mode, blob) for mode, blob, name in entries}


class Git:
    """What only git knows of a checkout made on Windows: execute bits, and links that became small files."""

    def __init__(self) -> None:
        self._checkouts: dict[Path, _Checkout | None] = {}

    def is_executable(self, path: Path) -> bool:
        return self._recorded(path)[0] == "100755"

    def resolve(self, path: Path) -> Path:
        """Follow the links in a path, those that are files here too."""
        path = Path(os.path.realpath(path))
        for _ in range(_MOST_LINKS):
            found = next((one for one in (path, *path.parents) if os.path.exists(one)), path)
            target = self._link_in(found)
            if target is None:
                break
            path = Path(os.path.realpath(found.parent / target / path.relative_to(found)))
        return path

    def _link_in(self, path: Path) -> str | None:
        with suppress(OSError):
            if path.is_file() and 0 < path.stat().st_size < _LONGEST_LINK:
                text = path.read_bytes()
                mode, blob = ("", "") if b"\n" in text else self._recorded(path)
                digest = hashlib.sha1 if len(blob) == 40 else hashlib.sha256
                if mode == "120000" and digest(b"blob %d\0%b" % (len(text), text)).hexdigest() == blob:
                    return os.fsdecode(text)
        return None

    def _recorded(self, path: Path) -> tuple[str, str]:
        checkout = self._checkout_of(path.parent)
        return checkout.recorded(path) if checkout else ("", "")

    def _checkout_of(self, folder: Path) -> _Checkout | None:
        if folder not in self._checkouts:
            if os.path.exists(folder / ".git"):
                self._checkouts[folder] = _Checkout(folder)
            else:
                self._checkouts[folder] = (
                    None if folder == folder.parent else self._checkout_of(folder.parent)
                )
        return self._checkouts[folder]


@dataclass(frozen=True)
class _Rules:
    """The ignore files that bear on one folder, the nearest first."""

    own: tuple[_IgnoreFile, ...] = ()
    git: tuple[_IgnoreFile, ...] = ()
    checkout: _Checkout | None = None
    ignored_by: Path | None = None  # set inside an ignored folder of which a part is shipped

    def entering(self, folder: Path, ignored_by: Path | None = None) -> _Rules:
        own = _IgnoreFile(folder / _OWN_IGNORE_FILE, folder)
        git = _IgnoreFile(folder / ".gitignore", folder)
        checkout = _Checkout(folder) if os.path.exists(folder / ".git") else None
        above = checkout.exclude_files() if checkout else self.git  # a submodule obeys only its own
        return _Rules(
            (own, *self.own) if own.patterns else self.own,
            (git, *above) if git.patterns else above,
            # A clone inside an ignored folder stays ignored, whatever it tracks.
            checkout if checkout and not ignored_by else self.checkout,
            ignored_by,
        )

    def ignoring(self, path: Path, is_folder: bool) -> Path | None:
        """Return the ignore file that leaves `path` out, if one does. Git's own spare what it tracks."""
        file = self._naming(path, is_folder)
        return None if file and file.name != _OWN_IGNORE_FILE and self.tracks(path) else file

    def tracks(self, path: Path) -> bool:
        return bool(self.checkout and self.checkout.tracks(path))

    def reach_into(self, folder: Path, ignored_by: Path) -> bool:
        """Tell whether something inside an ignored folder may be shipped all the same."""
        if any(file.reaches_into(folder) for file in self.own):
            return True
        return bool(
            ignored_by.name != _OWN_IGNORE_FILE and self.checkout and self.checkout.tracks_inside(folder)
        )

    def _naming(self, path: Path, is_folder: bool) -> Path | None:
        for file in self.own if self.ignored_by else self.own + self.git:
            verdict = file.ignores(path, is_folder)
            if verdict is not None:
                return file.path if verdict else None
        return self.ignored_by


def code_files(root: Path, exclude: Collection[Path], warn: Callable[[str], None]) -> Iterator[Path]:
    """List the files, links and empty folders to ship, in a fixed order. Resolve links in the arguments first."""
    return _walk(root, _rules_of(root), exclude, warn)


def why_left_out(root: Path, relative: Path) -> str | None:
    """Say why a file would not be shipped, as the end of a sentence, or return None if it would be."""
    path = root.resolve()
    rules = _rules_of(path)
    for depth, part in enumerate(relative.parts, 1):
        path /= part
        is_folder = depth < len(relative.parts)
        if _never_shipped(path, is_folder):
            return f"{part} is always left out."
        if is_folder and (path.is_symlink() or path.is_file()):
            inside = Git().resolve(path).is_relative_to(root.resolve())
            return None if inside else f"{part} links to a folder outside the code. Move it inside."
        ignored_by = rules.ignoring(path, is_folder)
        if ignored_by and not (is_folder and rules.reach_into(path, ignored_by)):
            return f"{ignored_by} leaves it out. Add the line !{relative.as_posix()} to .jobkitignore."
        if is_folder:
            rules = rules.entering(path, ignored_by)
    return None


def asked_for(root: Path, paths: Collection[Path]) -> list[Path]:
    """List those of `paths` that git tracks, or that a "!" line of .jobkitignore names, or a folder above."""

    @cache
    def rules_in(folder: Path) -> _Rules:
        return _rules_of(root) if folder == root else rules_in(folder.parent).entering(folder)

    @cache
    def is_listed(path: Path, is_folder: bool) -> bool:
        return path != root and (
            any(file.ignores(path, is_folder) is False for file in rules_in(path.parent).own)
            or is_listed(path.parent, True)
        )

    return [path for path in paths if is_listed(path, False) or rules_in(path.parent).tracks(path)]


def _walk(
    folder: Path, rules: _Rules, exclude: Collection[Path], warn: Callable[[str], None]
) -> Iterator[Path]:
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in listing)
    except OSError as error:
        raise UsageError(f"Cannot read {folder}: {error.strerror}. List it in .jobkitignore.") from error
    if not entries and rules.tracks(folder):
        warn(f"{folder} is a submodule that is not checked out. Run: git submodule update --init --recursive")
    for name, is_folder in entries:
        path = folder / name
        if KEY_FILE.fullmatch(name) and rules.tracks(path) and not rules.ignoring(path, is_folder):
            warn(
                f"{path} is left out of the code although git tracks it, because such files hold keys. "
                "Pass its values with `env` or `secrets`, and list it in .jobkitignore."
            )
        if path in exclude or _never_shipped(path, is_folder):
            continue
        ignored_by = rules.ignoring(path, is_folder)
        if is_folder and (not ignored_by or rules.reach_into(path, ignored_by)):
            inner = _walk(path, rules.entering(path, ignored_by), exclude, warn)
            first = next(inner, None)
            if first or not ignored_by:
                yield first or path  # a script may count on an empty folder
            yield from inner
        elif not ignored_by:
            yield path


def _never_shipped(path: Path, is_folder: bool) -> bool:
    if _CLUTTER.fullmatch(path.name) or KEY_FILE.fullmatch(path.name):
        return True
    return is_folder and is_environment(path)


def is_environment(folder: Path) -> bool:
    """Tell whether a folder is a virtual or conda environment."""
    return os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")


def _rules_of(root: Path) -> _Rules:
    """A folder inside a git repository obeys the ignore files above it, unless they ignore it whole."""
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    rules = _Rules().entering(top)
    for part in root.relative_to(top).parts:
        top /= part
        if rules.ignoring(top, True):
            return _Rules(checkout=rules.checkout).entering(root)
        rules = rules.entering(top)
    return rules
