"""Keeps what `jobkit pull` and `jobkit report` wrote into a code folder from counting as code.

This machine notes each pull. A file that has been edited since is the user's, and so is one that the job names.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from jobkit import system
from jobkit.client.config.folders import data_dir
from jobkit.client.jobfile.code_files import asked_for, code_files
from jobkit.client.submit.bundle import MAX_FILES
from jobkit.errors import JobkitError
from jobkit.model import records
from jobkit.model.file_names import CONFIG_SUFFIXES, SCRIPT_SUFFIXES
from jobkit.model.resolved_job import ResolvedJob
from jobkit.units import some

REPORT_SIGNATURE = '<meta name="generator" content="jobkit">'

_SOURCES = (*SCRIPT_SUFFIXES, *CONFIG_SUFFIXES)
_SEARCHED_BYTES = 1 << 20
_REPORT_HEAD_BYTES = 1024
_PATH = re.compile(r"[\w./-]{1,300}")
_JOINT = re.compile(r"""/?["']\)? ?[,/+] ?f?["']|\\+""")  # as in join("a", "b") and Path("a") / "b"


@dataclass
class _Pulls:
    """What has been pulled into one folder."""

    made: str = ""  # the outermost folder that had to be made for it
    files: dict[str, list[int]] = field(default_factory=dict)  # the size and time of each


def first_missing(folder: Path) -> Path | None:
    """The outermost folder that a pull into `folder` would have to make."""
    folder = folder.resolve()
    return next((one for one in reversed([folder, *folder.parents]) if not os.path.exists(one)), None)


def note_pull(folder: Path, made: Path | None, names: Iterable[str]) -> None:
    """Remember the files that a pull has written. If this fails, they count as code."""
    folder = folder.resolve()
    pulls = _Pulls(str(made)) if made else _read_pulls(folder)
    pulls.files |= {name: stamp for name in names if (stamp := _stamp(folder / name))}
    with suppress(OSError):
        note = _note(folder)
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = note.with_suffix(f".{os.getpid()}.draft")
        draft.write_bytes(records.dump(pulls))
        system.replace(draft, note)


def results_to_leave_out(
    code: Path, jobs: Sequence[ResolvedJob], exclude: Collection[Path], notify: Callable[[str], None]
) -> list[Path]:
    """List the pulled files and reports in `code` that none of `jobs` names, and tell the user of the pulled."""
    root, read_pulls = code.resolve(), functools.cache(_read_pulls)
    pulled: dict[Path, Path] = {}  # each with the innermost folder that was there before
    reports: dict[Path, Path] = {}
    own: list[Path] = []
    for path in code_files(root, {path.resolve() for path in exclude}, lambda warning: None):
        if older_folder := _pulled_below(path, root, read_pulls):
            pulled[path] = older_folder
        elif _is_report(path):
            reports[path] = path.parent
        else:
            own.append(path)
        if len(own) > MAX_FILES:  # the bundle will refuse it
            break
    results = pulled | reports
    for path in asked_for(root, results):
        own.append(path)
        del results[path]
    named = _named(root, results, own, jobs) if results else set()
    left_out = [path for path in results if path not in named]
    if shipped := _shown(root, named):
        notify(f"Shipped with the code, because the job or its code names it: {shipped}, which jobkit wrote.")
    if first := next((path for path in left_out if path in pulled), None):
        notify(
            f"Left out of the code: {_shown(root, pulled.keys() - named - set(own))}, which jobkit pulled. "
            f"If the job needs it, add the line !/{first.relative_to(root).parts[0]} to .jobkitignore."
        )
    in_use = {root, *(folder for path in [*own, *named] for folder in path.parents)}
    # A folder that a pull made goes whole, or it would be shipped empty. A link would stand for its target.
    places = {_outermost(path, results[path], in_use) for path in left_out}
    return [place for place in places if not place.is_symlink()]


def _pulled_below(path: Path, root: Path, read_pulls: Callable[[Path], _Pulls]) -> Path | None:
    for folder in itertools.islice(path.parents, len(path.parts) - len(root.parts)):
        pulls = read_pulls(folder)
        stamp = pulls.files and pulls.files.get(path.relative_to(folder).as_posix())
        # Where the pulled folder is the code folder itself, its scripts are what is to run.
        if stamp and stamp == _stamp(path) and not (folder == root and path.suffix in SCRIPT_SUFFIXES):
            return Path(pulls.made).parent if pulls.made else folder
    return None


def _outermost(path: Path, older_folder: Path, in_use: Collection[Path]) -> Path:
    while path.parent != older_folder and path.parent not in in_use:
        path = path.parent
    return path


def _named(
    root: Path, results: Iterable[Path], own: Sequence[Path], jobs: Sequence[ResolvedJob]
) -> set[Path]:
    """A top folder's name alone counts only in the job: in a script, "out" or "weights" may mean anything."""
    in_jobs = _paths_in(word for job in jobs for word in _words(job))
    in_code = _paths_in(_head(path, _SEARCHED_BYTES) for path in own if path.suffix in _SOURCES)
    linked = {path.resolve() for path in own if path.is_symlink()}

    def is_named(path: Path) -> bool:
        parts = path.relative_to(root).parts
        starts = [_PATH.match("/".join(parts[:depth])) for depth in range(1, len(parts) + 1)]
        names = [start[0].strip("./") for start in starts if start]
        by_name = not in_jobs.isdisjoint(names) or not in_code.isdisjoint(names[1:] or names)
        return by_name or not linked.isdisjoint([path, *path.parents])

    named = set(filter(is_named, results))
    linked |= {path.resolve() for path in named if path.is_symlink()}
    return set(filter(is_named, results))


def _words(job: ResolvedJob) -> Iterator[str]:
    yield from (*job.run, *job.on_fresh_start, *job.on_resume, *job.env.values(), *job.packages)
    yield from map(str, job.params.values())


def _paths_in(texts: Iterable[str]) -> set[str]:
    """All that looks like a path, with each of its endings, since it may begin with a variable."""
    words = {word for text in texts for form in (text, _JOINT.sub("/", text)) for word in _PATH.findall(form)}
    paths = (word.strip("./").split("/") for word in words)
    return {"/".join(parts[start:]) for parts in paths for start in range(len(parts))}


def _is_report(path: Path) -> bool:
    return path.suffix in (".html", ".htm") and REPORT_SIGNATURE in _head(path, _REPORT_HEAD_BYTES)


def _head(path: Path, size: int) -> str:
    with suppress(OSError):  # the bundle says what cannot be read
        if path.is_file():
            with path.open("rb") as file:
                return file.read(size).decode(errors="replace")
    return ""


def _shown(root: Path, paths: Iterable[Path]) -> str:
    return some(sorted(path.relative_to(root).as_posix() for path in paths))


def _stamp(path: Path) -> list[int] | None:
    try:
        status = path.lstat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _read_pulls(folder: Path) -> _Pulls:
    try:
        return records.load(_Pulls, _note(folder).read_bytes(), str(folder))
    except (OSError, JobkitError):
        return _Pulls()


def _note(folder: Path) -> Path:
    return data_dir() / "pulls" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:32]}.json"
