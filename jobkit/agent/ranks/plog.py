"""Keeps the logs that Ascend's runtime wrote during a failed attempt, which Huawei's support asks for."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from jobkit.agent.context import AttemptContext
from jobkit.agent.masking import Masker
from jobkit.errors import StorageError
from jobkit.model.states import FailureKind
from jobkit.storage.pool import map_in_threads
from jobkit.units import count

_WORTH_KEEPING = (FailureKind.ERROR, FailureKind.DEVICE, FailureKind.HANG, FailureKind.LEFTOVER)
_MOST_FILES = 64
_MOST_BYTES = 4 << 20  # from the end of each


def keep_plogs(context: AttemptContext, folders: set[Path]) -> None:
    """Upload the plog files under `folders` that changed during this attempt."""
    if not context.peers.cause or context.peers.cause.kind not in _WORTH_KEEPING:
        return
    url = f"{context.run.paths.attempt(context.attempt)}/plog/node-{context.node}"
    found = []
    for folder in folders:
        for file in folder.rglob("plog-*.log"):
            with suppress(OSError):
                if file.stat().st_mtime >= context.status.phases[0].start:
                    found.append((file.stat().st_mtime, file, file.relative_to(folder).as_posix()))
    newest = sorted(found, reverse=True)[:_MOST_FILES]

    def upload(entry: tuple[float, Path, str]) -> None:
        with entry[1].open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _MOST_BYTES))
            data = Masker(context.secrets).mask_excerpt(file.read(_MOST_BYTES))
        context.background_storage.write_bytes(f"{url}/{entry[2]}", data)

    try:
        map_in_threads(upload, newest, 8)
    except (OSError, StorageError) as error:
        context.notify(f"Ascend's plog files could not be kept: {error}")
    else:
        if newest:
            context.notify(f"jobkit kept {count(len(newest), 'plog file')} of Ascend's runtime in {url}.")


def plog_folder(env: dict[str, str], code: Path) -> Path:
    """Where the runtime logs for a process with this environment."""
    work = env.get("ASCEND_WORK_PATH") or os.path.join(env.get("HOME") or os.path.expanduser("~"), "ascend")
    return code / (env.get("ASCEND_PROCESS_LOG_PATH") or os.path.join(work, "log"))
