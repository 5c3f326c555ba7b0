"""The one copy behind every stand-in. It adds to what the destination holds, and raises if it fails."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from typing import Iterator, Sequence

from jobkit.compat.job_facts import COPIED, FAILED, Notes, job_facts, notes, turn
from jobkit.compat.script_paths import (
    BucketPath,
    LocalPath,
    ScriptPath,
    Stat,
    copy_file,
    is_being_written,
    job_storage,
)
from jobkit.compat.urls import OutputPath, Url, below, resolve
from jobkit.errors import ChangedError, JobkitError, NotFoundError, UsageError
from jobkit.model.file_names import is_plain
from jobkit.staging.listing import require_source
from jobkit.staging.options import literal
from jobkit.staging.sync import SyncOptions, sync
from jobkit.storage.api import Storage
from jobkit.storage.location import parse
from jobkit.storage.pool import Pool
from jobkit.storage.transfer import same_content

_THREADS = 8
_UNFINISHED = re.compile(r"[._](tmp|temp|part|partial)(\.[^/]*)?$")


def copy(
    source_url: Url, dest_url: Url, names: Sequence[str] | None = None, *, may_be_new: bool = False
) -> None:
    """Copy a folder's content into `dest_url`. A file becomes `dest_url`, or goes into it if that is a folder.

    `names` picks from a folder. With `may_be_new`, an output prefix that holds nothing is an empty folder.
    """
    source, dest = _real_ends(resolve(source_url), resolve(dest_url))
    began = time.time()
    with noting_failure(source, dest):
        status = source.stat()
        if status is None:
            _handle_missing(source, dest, may_be_new and _is_output(source, os.fsdecode(source_url)))
        elif status.is_directory:
            _copy_folder(source, dest, names)
        else:
            into = os.fsdecode(dest_url).endswith("/") or os.path.isdir(dest.written_at)
            _copy_one(source, dest.child(os.path.basename(source.url)) if into else dest)
    if isinstance(dest, OutputPath):
        dest.drop_rotated()
    if source.is_remote != dest.is_remote:
        local, when = (dest, time.time()) if source.is_remote else (source, began)
        if names is None or source.is_remote:
            notes(COPIED).put(local.url, {"path": local.url, "time": when})


def extract(source_url: Url, folder: str) -> None:
    """Unpack an archive into `folder`, once for all ranks of the node."""
    source = resolve(source_url)
    with noting_failure(source, LocalPath(folder)):
        sync(source.url, folder + "/", SyncOptions(extract=True), copier=True, on_notice=warn)
    notes(COPIED).put(folder, {"path": os.path.abspath(folder), "time": time.time()})


@contextmanager
def noting_failure(source: ScriptPath, dest: ScriptPath) -> Iterator[None]:
    """Leave a note of a failed copy, so that the agent can fail a run whose script ignores the error.

    A missing source does not count, since the script may only be checking whether it exists.
    """
    failures = Notes(job_facts().folder if source.is_remote or dest.is_remote else "", FAILED)
    try:
        yield
    except NotFoundError:
        raise
    except (JobkitError, OSError) as error:
        failures.put(dest.url, f"{source.url} was not copied to {dest.url}: {error}")
        raise
    failures.remove(dest.url)


def warn(message: str) -> None:
    """Tell the user something, in the rank's log."""
    sys.stderr.write(f"jobkit: {message}\n")


def _real_ends(source: ScriptPath, dest: ScriptPath) -> tuple[ScriptPath, ScriptPath]:
    """Swap in the staged copy of an input, and treat the node's output folder as the output URL."""
    facts = job_facts()
    staged = {parse(url).url.rstrip("/"): path for url, path in facts.inputs.items() if path}
    whole = staged.get(parse(source.url).url.rstrip("/"))
    if whole and isinstance(dest, LocalPath):
        source = LocalPath(whole, is_remote=True)  # the agent has fetched it already
    if not facts.output:
        return source, dest
    # A script that was given ${{output}} for a URL copies to and from it in just the same way.
    name = below(dest.url, facts.output)
    if name is not None:
        dest = OutputPath(facts, name)
    if source.url == facts.output and isinstance(dest, LocalPath):
        source = OutputPath(facts, "", node_only=True)
    if isinstance(source, OutputPath) and _is_shipped(dest) and source.on_node().stat():
        source = source.on_node()  # or the agent would commit old checkpoints again, as the newest
    return source, dest


def _is_shipped(target: ScriptPath) -> bool:
    paths = [target.url, os.path.realpath(target.url)]
    folders = [os.path.realpath(folder) for folder in job_facts().shipped]
    sandbox = os.environ.get("JOBKIT_SANDBOX")
    paths += [os.path.realpath(sandbox + target.url)] if sandbox else []
    return any(below(path, folder) is not None for path in paths for folder in folders)


def _is_output(source: ScriptPath, url: str) -> bool:
    """Tell whether a prefix that holds nothing is meant as an empty folder, and is no typo.

    The model zoo's scripts pull their output folder before anything is in it.
    """
    words = [part for word in sys.argv for part in word.split("=", 1)]
    flags = {flag for flag, value in zip(words, words[1:]) if value == url}
    is_own_folder = isinstance(source, OutputPath) and url.endswith("/") and "--data_url" not in flags
    return is_own_folder or "--train_url" in flags


def _handle_missing(source: ScriptPath, dest: ScriptPath, may_be_new: bool) -> None:
    if source.is_remote and may_be_new:
        warn(f"There is nothing under {source.url}/, so nothing was copied to {dest.url}.")
        dest.make_dirs()
        return
    message = f"There is nothing at {source.url}."
    try:
        if not isinstance(source, OutputPath):
            require_source(source.storage if isinstance(source, BucketPath) else job_storage(), source.url)
    except UsageError as error:
        message = str(error)  # with the nearest names
    if source.is_remote:
        message += " If it is meant to be an empty folder, make it first, as mox.file.make_dirs does."
    raise NotFoundError(message)


def _copy_folder(source: ScriptPath, dest: ScriptPath, names: Sequence[str] | None) -> None:
    if source.url == dest.url:
        return
    if isinstance(dest, LocalPath):
        dest.make_dirs()
    if names is not None:
        _copy_files(source, dest, _picked(source, names), tolerant=False)
    elif _can_sync(source, dest):
        if next(_storage(source, dest).list(source.url), None) is not None:
            _sync(source, dest, "/")
    elif isinstance(source, LocalPath) and isinstance(dest, BucketPath):
        _upload_folder(source, dest)
    else:
        _copy_files(source, dest, source.entries(recursive=True))
    if isinstance(source, OutputPath) and not source.name and not dest.is_remote and not _is_shipped(dest):
        warn(
            f"If checkpoints are saved in {dest.url}, list it under 'outputs' to have each one stored at once."
        )


def _copy_one(source: ScriptPath, dest: ScriptPath) -> None:
    if source.url == dest.url:
        return
    if _can_sync(source, dest):
        _sync(source, dest, "")
        return
    with turn(dest.url):
        _transfer(source, dest)


def _can_sync(source: ScriptPath, dest: ScriptPath) -> bool:
    """Whether the source is at rest in a bucket, or in a folder that stands for one."""
    if isinstance(source, BucketPath):
        return not isinstance(dest, BucketPath) or dest.storage is source.storage
    return isinstance(source, LocalPath) and source.is_remote and not dest.is_remote


def _sync(source: ScriptPath, dest: ScriptPath, slash: str, exclude: Sequence[str] = ()) -> None:
    # The first copy drops what an earlier run brought and the source has lost. Later ones only add.
    synced, pair = notes("synced"), f"{source.url}\0{dest.url}"
    merge = dest.is_remote or not job_facts().folder or bool(synced.get(pair))
    sync(
        source.url + slash,
        dest.written_at + slash,
        SyncOptions(exclude=exclude, merge=merge, allow_placeholders=not isinstance(source, BucketPath)),
        storage=_storage(source, dest),
        copier=True,  # ranks may ask for different things, so whoever comes first copies
        on_notice=warn,
    )
    if slash:
        synced.put(pair, True)


def _storage(*ends: ScriptPath) -> Storage:
    return next((end.storage for end in ends if isinstance(end, BucketPath)), job_storage())


def _upload_folder(source: LocalPath, dest: BucketPath) -> None:
    """Upload the files at rest in bulk, and growing logs and unfinished checkpoints one by one."""
    files = {
        name: status for name, status in source.entries(recursive=True).items() if not status.is_directory
    }
    left = {name: status for name, status in files.items() if is_being_written(source.child(name).url)}
    if len(left) < len(files):
        try:
            _sync(source, dest, "/", exclude=[literal(name) for name in left])
        except (ChangedError, NotFoundError):
            left = files
    _copy_files(source, dest, left)


def _picked(source: ScriptPath, names: Sequence[str]) -> dict[str, Stat]:
    picked = {}
    for name in (os.fsdecode(name).strip("/") for name in names):
        if ".." in name.split("/"):
            raise UsageError(f"'{name}' in file_list leads outside {source.url}.")
        status = source.child(name).stat()
        if status is None:
            raise NotFoundError(f"{source.child(name).url} does not exist.")
        picked[name] = status
        if status.is_directory:
            picked.update(
                {f"{name}/{key}": s for key, s in source.child(name).entries(recursive=True).items()}
            )
    return picked


def _copy_files(
    source: ScriptPath, dest: ScriptPath, entries: dict[str, Stat], tolerant: bool = True
) -> None:
    def transfer(name: str) -> None:
        origin = source.child(name)
        try:
            if not (tolerant and _UNFINISHED.search(name) and is_being_written(origin.url)):
                _transfer(origin, dest.child(name))
        except (FileNotFoundError, NotFoundError):
            if not tolerant or origin.stat() is not None:  # else it was rotated away meanwhile
                raise

    # A destination inside the source must not be copied into itself again at every call.
    inner = below(dest.written_at, source.url)
    entries = {name: status for name, status in entries.items() if not inner or below(name, inner) is None}
    files = sorted((status.mtime_nsec, name) for name, status in entries.items() if not status.is_directory)
    with turn(dest.url), Pool(_THREADS) as pool:
        for name in (name for name, status in entries.items() if status.is_directory):
            if isinstance(dest, LocalPath):
                dest.child(name).make_dirs()
        for _, name in files:
            if isinstance(dest, OutputPath) and not is_plain(name):
                transfer(name)  # oldest first, so that the agent sees the saves as the script wrote them
            else:
                pool.submit(transfer, name)


def _transfer(source: ScriptPath, dest: ScriptPath) -> None:
    if isinstance(dest, LocalPath):
        if not (isinstance(source, BucketPath) and same_content(source.storage, dest.url, source.url)):
            source.fetch(dest.url)
    elif isinstance(source, LocalPath) and isinstance(dest, BucketPath):
        _upload(source.url, dest)
    elif isinstance(source, LocalPath):
        dest.store(source.url)
    else:
        with tempfile.TemporaryDirectory(dir=job_facts().folder or None) as folder:
            source.fetch(f"{folder}/relayed")
            dest.store(f"{folder}/relayed")


def _upload(path: str, dest: BucketPath) -> None:
    if not is_being_written(path):
        try:
            if not same_content(dest.storage, path, dest.url):
                dest.store(path)
            return
        except ChangedError:
            pass
    with tempfile.TemporaryDirectory(dir=job_facts().folder or None) as folder:
        copy_file(path, f"{folder}/snapshot", whole=job_facts().is_checkpoint(path))
        dest.store(f"{folder}/snapshot")
