"""Finds a checkpoint's files among what earlier attempts left on this node. Only their digests are trusted."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from pathlib import Path

from jobkit.agent.blanks.files import blanked_copy
from jobkit.agent.context import AttemptContext
from jobkit.errors import ChangedError
from jobkit.model.manifest import StoredFile
from jobkit.staging.names import is_within
from jobkit.storage.disk import discard, sha256_of


def take_from_disk(context: AttemptContext, file: StoredFile, place: Path, target: Path) -> bool:
    """Put the file's stored bytes at `target`, if a version that was at `place` has them."""
    for version in context.workspace.earlier_versions(place):
        with suppress(OSError, ChangedError):  # another source then has to serve
            if version.is_file() and version.stat().st_size == file.size:
                with blanked_copy(context, str(version), file.blanks) as (source, _):
                    _bring(context, source, target)
                if sha256_of(target) == file.sha256:
                    return True
        discard(str(target))
    return False


def _bring(context: AttemptContext, source: str, target: Path) -> None:
    """A link is free, but then the script could write into a file that has another use."""
    target.parent.mkdir(parents=True, exist_ok=True)
    source = os.path.realpath(source)
    if is_within(source, os.path.realpath(context.workspace.folder)) and os.stat(source).st_nlink == 1:
        with suppress(OSError):  # some disks have no links
            os.link(source, target)
            return
    shutil.copyfile(source, target)
