"""Says in which files a stored bundle differs from another, or from the folder that it was made of."""

from __future__ import annotations

import hashlib
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jobkit.client.submit.scripts import shipped_forms
from jobkit.errors import StorageError
from jobkit.model.packages import NOTE_FILE
from jobkit.model.run import Run
from jobkit.storage.api import Storage
from jobkit.units import some

_CODE = "code/"


class CodeChanges(NamedTuple):
    """What sets one bundle apart from an older one."""

    text: str  # a part of a sentence
    changed: list[str]  # the files that both have


def compare_code(storage: Storage, run: Run, older: str) -> CodeChanges:
    """Compare the run's code with the bundle that has the digest `older`."""
    old, new = _contents(storage, run, older), _contents(storage, run, run.code)
    if not (old and new):
        return CodeChanges("the files can no longer be compared", [])
    differing = sorted(name for name in old | new if old.get(name) != new.get(name))
    files = {name.removeprefix(_CODE): name for name in differing if name.startswith(_CODE)}
    kinds = {
        "changed": [file for file, name in files.items() if name in old and name in new],
        "added": [file for file, name in files.items() if name not in old],
        "removed": [file for file, name in files.items() if name not in new],
    }
    news = [f"{kind} {some(names)}" for kind, names in kinds.items() if names]
    news += ["other wheels for 'packages'"] if NOTE_FILE in differing else []
    news += ["another release of jobkit"] if any(name.startswith("runtime/") for name in differing) else []
    return CodeChanges("; ".join(news) or "only empty folders, or who may read the files", kinds["changed"])


def edited_since(storage: Storage, run: Run) -> list[str]:
    """List the files of the run's code that hold something else in its code folder today."""
    edited = []
    if run.code_folder and Path(run.code_folder).is_dir():
        for name, (digest, _, link) in _contents(storage, run, run.code).items():
            path = Path(run.code_folder, name.removeprefix(_CODE))
            with suppress(OSError):
                is_file = name.startswith(_CODE) and not link and path.is_file()
                if is_file and digest not in map(_digest, shipped_forms(path.read_bytes())):
                    edited.append(name.removeprefix(_CODE))
    return edited


def _contents(storage: Storage, run: Run, digest: str) -> dict[str, tuple[str, int, str]]:
    """Each file's digest, mode and link. Empty if the bundle cannot be read, since this only informs."""
    with suppress(StorageError, OSError, EOFError, tarfile.TarError), tempfile.TemporaryDirectory() as folder:
        storage.download_file(run.paths.code(digest), Path(folder, "bundle"))
        with tarfile.open(Path(folder, "bundle"), encoding="utf-8") as tar:
            files = ((member, tar.extractfile(member) if member.isfile() else None) for member in tar)
            return {
                member.name: (_digest(file.read()) if file else "", member.mode, member.linkname)
                for member, file in files
                if not member.isdir()
            }
    return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
