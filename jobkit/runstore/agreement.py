"""Lets the trials of a sweep settle on one file among those that they propose, with no lock and no conditional PUT.

Proposals are stored under their digests, and votes are empty objects named ROUND-DIGEST, so whoever writes a name
writes the same bytes. A voter joins a vote that its round has already. Its choice is final if, after it has voted,
the round before holds no other: whoever still wants another must then find this vote. This is Aspnes's lean consensus.
Nobody waits for anybody, so a voter may die at any point.
"""

from __future__ import annotations

import hashlib
import tempfile
from pathlib import Path
from typing import Callable

from jobkit.errors import StorageError
from jobkit.model import records
from jobkit.model.manifest import Manifest
from jobkit.runstore.checkpoints import CheckpointStore
from jobkit.storage import disk
from jobkit.storage.api import Storage

_MOST_ROUNDS = 100


def fetch_agreed(storage: Storage, folder: str, path: Path, make: Callable[[], object]) -> bool:
    """Put at `path` the file that all callers get for `folder`, and return whether this caller made it.

    If none is proposed yet, `make` writes one at `path`.
    """
    own, proposed = "", _votes(storage, folder).get(1)
    if not proposed:
        make()
        with open(path, "rb") as file:
            own = disk.hash_file(file.fileno(), path.stat().st_size, hashlib.sha256())
        if not storage.stat(f"{folder}/{own}"):
            storage.upload_file(path, f"{folder}/{own}")
    agreed = _vote(storage, folder, min(proposed or [own]))
    if agreed != own:
        storage.download_file(f"{folder}/{agreed}", path, sha256=agreed)
    return agreed == own


def agreed_checkpoint(storage: Storage, folder: str, store: CheckpointStore, selector: str) -> Manifest:
    """The checkpoint that a name such as "latest" means to all callers."""
    with tempfile.TemporaryDirectory(prefix="jobkit-manifest-") as scratch:
        path = Path(scratch, "manifest.json")
        fetch_agreed(storage, folder, path, lambda: path.write_bytes(records.dump(store.choose(selector)[0])))
        return records.load(Manifest, path.read_bytes(), folder)


def _vote(storage: Storage, folder: str, choice: str) -> str:
    for number in range(1, _MOST_ROUNDS):
        cast = _votes(storage, folder).get(number)
        if cast:
            choice = min(cast)
        else:
            storage.write_bytes(f"{folder}/votes/{number}-{choice}", b"")
        votes = _votes(storage, folder)
        if votes.get(number - 1) == {choice}:
            return choice
        choice = min(votes.get(number, [choice]))
    raise StorageError(f"The votes in {folder} do not settle. Does this bucket list new objects at once?")


def _votes(storage: Storage, folder: str) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {}
    for info in storage.list(f"{folder}/votes"):
        number, _, choice = info.key.partition("-")
        found.setdefault(int(number), set()).add(choice)
    return found
