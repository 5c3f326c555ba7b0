"""The guard of --delete: files that jobkit did not put in DEST go only if the user agrees, and some never."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import Callable, Collection, Optional, Sequence

from jobkit import system
from jobkit.errors import UsageError
from jobkit.staging.names import is_within
from jobkit.storage.api import Storage
from jobkit.storage.location import parse
from jobkit.units import count

Confirm = Optional[Callable[[str], None]]  # is told what would be lost, and raises to prevent that

_RUN_RECORD = re.compile(r"/runs/[a-z0-9-]+-[a-z0-9]{6}(-[0-9]+)?/run\.json\Z")
_PART_OF_A_BUCKET = re.compile(r"/(?=(runs|code|index|sweeps|claims)/|inputs/\Z)")


def guard_deletion(storage: Storage, dest: str, foreign: Sequence[str], confirm: Confirm) -> None:
    """Raise unless the `foreign` files, which are given by their paths below `dest`, may be deleted."""
    if not foreign:
        return
    location = parse(dest)
    address = system.slashed(os.path.realpath(location.key)) if location.is_local else location.url
    folder = address.rstrip("/") + "/"
    loss = (
        f"--delete would remove {count(len(foreign), 'file')} that jobkit did not put in {folder}, "
        f"such as {min(foreign)!r}."
    )
    reason = (location.is_local and _home_or_checkout(folder, foreign)) or _runs(storage, folder, foreign)
    if reason:
        raise UsageError(f"{loss} {reason}, so jobkit refuses. Choose another DEST, or leave out --delete.")
    if confirm is not None:
        confirm(loss)


def refuse_tracked(folder: str, doomed: Collection[str]) -> None:
    """Raise if git tracks one of the `doomed` files, which are given by their paths below a local `folder`."""
    real = Path(os.path.realpath(folder))
    if not doomed or not any(os.path.lexists(top / ".git") for top in (real, *real.parents)):
        return
    # Inside a git hook, its variables would point the call at the hook's own repository.
    pinned = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {**{name: value for name, value in os.environ.items() if name not in pinned}, "LC_ALL": "C"}
    unknown = f"{folder} is in a git checkout, and --delete must know what git tracks. Make `git ls-files` work there"
    try:
        answer = subprocess.run(
            ["git", "ls-files", "-z"], cwd=real, env=env, capture_output=True, timeout=120
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"{unknown}: {error}.") from error
    if answer.returncode and b"not a git repository" not in answer.stderr:
        raise UsageError(f"{unknown}: {answer.stderr.decode(errors='replace').strip()}")
    tracked = set(os.fsdecode(answer.stdout).split("\0")).intersection(doomed)
    if tracked:
        raise UsageError(
            f"--delete would remove {count(len(tracked), 'file')} that the git checkout tracks in {folder}, "
            f"such as {min(tracked)!r}. Choose another DEST, spare them with --exclude, or `git rm` them first."
        )


def _home_or_checkout(folder: str, foreign: Sequence[str]) -> str:
    if any(is_within(os.path.join(os.path.realpath(home), ""), folder) for home in system.home_folders()):
        return "It is or holds a home folder"
    if os.path.lexists(folder + ".git") or any("/.git/" in f"{folder}{path}/" for path in foreign):
        return "It is or holds a git checkout"
    return ""


def _runs(storage: Storage, folder: str, foreign: Sequence[str]) -> str:
    if any(_RUN_RECORD.search(folder + path) for path in foreign):
        return "It holds jobkit's runs"
    for bucket in (folder[: match.end()] for match in _PART_OF_A_BUCKET.finditer(folder)):
        if not bucket.endswith("//") and all(storage.is_folder(bucket + name) for name in ("index", "runs")):
            return "It is part of a bucket of jobkit's runs"
    return ""
