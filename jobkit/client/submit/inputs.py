"""Puts inputs where the nodes can reach them, since containers have no internet and no view of this disk.

An upload lives at `<bucket>/inputs/<id>/<name>`. It counts once `<bucket>/inputs/<id>.json` is written.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from jobkit import system
from jobkit.client.config.folders import data_dir
from jobkit.client.jobfile import hub
from jobkit.client.jobfile.code_files import KEY_FILE
from jobkit.client.jobfile.samples import load_sample
from jobkit.errors import ChangedError, CorruptError, NotFoundError, UsageError
from jobkit.model import records
from jobkit.model.resolved_job import Input, ResolvedJob
from jobkit.staging.contents import LiveContents, base_of
from jobkit.staging.extract import check_archives
from jobkit.staging.listing import require_source
from jobkit.staging.options import Selection, SyncOptions
from jobkit.staging.placeholders import POINTER_SIZES, broken_link, refuse_pointer
from jobkit.storage.api import Storage
from jobkit.storage.location import join, parse
from jobkit.storage.privacy import ClosedFolders
from jobkit.storage.progress import Progress
from jobkit.storage.store import BROKEN_LINK, PRIVATE, is_private, marks_of_mode
from jobkit.storage.transfer import upload_many
from jobkit.units import count, format_size

OnProgress = Callable[[Progress], None]
Reserve = Callable[[Iterable[str]], None]  # keeps gc from these paths in the bucket

# A file written this recently could change again within one tick of the file system's clock.
_SETTLED_NS = 2_000_000_000
# A bucket is only sampled for git-lfs pointers here. The nodes check the rest.
_SAMPLED_KEYS = 5000
_SAMPLES_OF_A_SUFFIX = 4
_NO_TARGET = -1  # the size of a link to nothing


class _LocalFile(NamedTuple):
    """One file of a local input, with all that would show a change to it."""

    key: str  # relative to _LocalData.folder
    size: int
    inode: int
    modified: int
    changed: int
    marks: str  # its mode, as the end of a version tells it


@dataclass(frozen=True)
class _LocalData:
    """A local file or folder that is about to become an input."""

    folder: Path
    files: list[_LocalFile]
    broken_links: Sequence[str] = ()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


@dataclass(frozen=True)
class UploadedInput:
    """The record that marks an upload as whole."""

    source: str
    files: int
    bytes: int


def prepare_inputs(
    job: ResolvedJob,
    bucket: str,
    storage: Storage,
    *,
    nodes_see_local_files: bool,
    dry_run: bool,
    on_progress: OnProgress | None = None,
    on_notice: Callable[[str], None] | None = None,
    reserve: Reserve | None = None,
) -> ResolvedJob:
    """Return the job with sources that a node can read. A dry run downloads and writes nothing."""
    preparer = _Preparer(
        bucket,
        storage,
        nodes_see_local_files and parse(bucket).is_local,
        dry_run,
        on_progress or (lambda progress: None),
        on_notice or (lambda notice: None),
        reserve or (lambda names: None),
    )
    sources: dict[str, str] = {}
    # Bucket URLs come first, so that a typo in one is found before a long upload.
    for name, item in sorted(job.inputs.items(), key=lambda pair: not _is_in_a_bucket(pair[1].source)):
        try:
            sources[name] = preparer.prepare(name, item)
        except UsageError as error:
            raise UsageError(f"Input '{name}': {error}") from error
    inputs = {name: dataclasses.replace(item, source=sources[name]) for name, item in job.inputs.items()}
    return dataclasses.replace(job, inputs=inputs)


def _is_in_a_bucket(source: str) -> bool:
    return source.startswith(("obs://", "s3://"))


def _refuse_placeholders(storage: Storage, item: Input, base: str, files: Iterable[tuple[str, int]]) -> None:
    """Raise for a link to nothing or a git-lfs pointer among those of these keys and sizes that are selected."""
    selection = Selection(SyncOptions(include=item.include, exclude=item.exclude))
    sampled: Counter[str] = Counter()
    for key, size in files:
        is_suspect = size == _NO_TARGET or size in POINTER_SIZES
        if not is_suspect or "/.git/" in f"/{key}" or not selection.matches(key):
            continue
        if size == _NO_TARGET:
            raise broken_link(base + key)
        suffix = os.path.splitext(key)[1]
        sampled[suffix] += 1
        if not _is_in_a_bucket(base) or sampled[suffix] <= _SAMPLES_OF_A_SUFFIX:
            refuse_pointer(storage.read_bytes(base + key), base + key)


@dataclass(frozen=True)
class _Preparer:
    """Gives one input at a time a source that a node can read."""

    bucket: str
    storage: Storage
    keeps_local_paths: bool
    dry_run: bool
    on_progress: OnProgress
    on_notice: Callable[[str], None]
    reserve: Reserve

    def prepare(self, name: str, item: Input) -> str:
        source = item.source
        if item.mode == "in-place" or source.startswith("run://"):
            return source
        if source.startswith("sample://"):
            return self._sample(name, source)
        if source.startswith("hf://"):
            return self._hub(name, item)
        if _is_in_a_bucket(source) or self.keeps_local_paths:
            self._check_where_it_lies(item)
            return source
        return self._by_content(name, item, parse(source).path)

    def _check_where_it_lies(self, item: Input) -> None:
        contents = LiveContents(self.storage, item.source)
        objects = itertools.islice(
            contents.objects(), _SAMPLED_KEYS if _is_in_a_bucket(item.source) else None
        )
        files = ((key, _NO_TARGET if version == BROKEN_LINK else size) for key, size, version, _ in objects)
        _refuse_placeholders(self.storage, item, parse(base_of(item.source, contents.name)).address, files)
        require_source(self.storage, item.source)
        check_archives(self.storage, item.source, item, is_uploaded=False)

    def _sample(self, name: str, source: str) -> str:
        sample_name = source.removeprefix("sample://").rstrip("/")
        sample = load_sample(sample_name)
        folder = self._reserved_folder(f"sample-{sample_name}-v{sample.version}")
        url = join(folder, f"{sample_name}/")
        if self._is_whole(folder):
            return url
        for module in sample.needs:
            if not find_spec(module):
                raise UsageError(
                    f"making {source} needs the module '{module}'. Run: pip install scikit-learn pillow. To train "
                    'on this machine too, run this instead: pip install "modelarts-jobkit[train]"'
                )
        if self.dry_run:
            self.on_notice(f"Input '{name}': {source} would be made and stored in the bucket.")
            return url
        self.on_notice(f"Making {source}. Later runs reuse it.")
        with tempfile.TemporaryDirectory(prefix="jobkit-sample-") as scratch:
            files = Path(scratch, "files")  # what lies right in a temporary folder would be stored as private
            files.mkdir()
            sample.write(files)
            data = _scan(files)
            self._upload(name, data, url)
        self._publish(folder, source, data)
        return url

    def _hub(self, name: str, item: Input) -> str:
        source = item.source
        if self.dry_run:
            hub.check(source)
            self.on_notice(f"Input '{name}': {source} would be downloaded and stored in the bucket.")
            return source
        path = hub.fetch(source, lambda done, total: self.on_progress(Progress(name, "copying", done, total)))
        return self._by_content(name, item, path)

    def _by_content(self, name: str, item: Input, path: Path) -> str:
        source, bucket = item.source, parse(self.bucket)
        skip = bucket.path if bucket.is_local else None
        data = _scan(path, skip)
        sizes = [(file.key, file.size) for file in data.files] + [
            (key, _NO_TARGET) for key in data.broken_links
        ]
        _refuse_placeholders(self.storage, item, os.path.join(data.folder, ""), sizes)
        if not data.files:
            raise UsageError(f"{path} {'holds no files' if path.exists() else 'does not exist'}.")
        check_archives(self.storage, str(path), item, is_uploaded=True)
        reading = Progress(name, "verifying", total_bytes=data.size)
        digest = _content_digest(
            data, lambda size: self._advance(reading, size, 0), remember=not self.dry_run
        )
        # A folder that holds one file differs from that file; a folder's own name does not matter.
        is_folder = path.is_dir()
        folder = self._reserved_folder(digest[:32] + ("" if is_folder else "-file"))
        url = join(folder, "data/" if is_folder else path.name)
        if self._is_whole(folder):
            return url
        if self.dry_run:
            amount = f"{count(len(data.files), 'file')}, {format_size(data.size)}"
            self.on_notice(f"Input '{name}': {source} ({amount}) would be stored in the bucket.")
            return url
        self._upload(name, data, url if is_folder else folder)
        if _scan(path, skip) != data:
            raise ChangedError(
                f"Input '{name}': {path} changed during its upload. Submit again once it is whole."
            )
        self._publish(folder, source, data)
        return url

    def _reserved_folder(self, upload_id: str) -> str:
        self.reserve([f"inputs/{upload_id}"])
        return join(self.bucket, "inputs", upload_id)

    def _upload(self, name: str, data: _LocalData, url: str) -> None:
        progress = Progress(name, "uploading", total_bytes=data.size, total_files=len(data.files))
        upload_many(
            self.storage,
            data.folder,
            [file.key for file in data.files],
            url,
            on_bytes=lambda size: self._advance(progress, size, 0),
            on_file=lambda key, stored: self._advance(progress, 0, 1),
        )

    def _publish(self, folder: str, source: str, data: _LocalData) -> None:
        self.storage.write_bytes(
            f"{folder}.json", records.dump(UploadedInput(source, len(data.files), data.size))
        )

    def _is_whole(self, folder: str) -> bool:
        """Whether an earlier upload can be reused. A bucket's expiry rule may have removed some of its files."""
        try:
            record = records.load(UploadedInput, self.storage.read_bytes(f"{folder}.json"), f"{folder}.json")
        except (NotFoundError, CorruptError):
            return False
        sizes = [info.size for info in self.storage.list(folder)]
        return (len(sizes), sum(sizes)) == (record.files, record.bytes)

    def _advance(self, progress: Progress, size: int, files: int) -> None:
        progress.done_bytes += size
        progress.done_files += files
        self.on_progress(progress)


def _scan(path: Path, skip: Path | None = None) -> _LocalData:
    """List a file or folder, following links. Key files, .git and the folder `skip` are left out."""
    try:
        if path.is_symlink() and not path.exists():
            raise broken_link(str(path))
        if not path.is_dir():
            files = [_describe(path.name, path.stat())] if path.is_file() else []
            return _LocalData(path.parent, _as_reached(path.parent, files))
        skipped = [skip.stat()] if skip and skip.is_dir() else []
        found = sorted(_walk(str(path), "", [*skipped, path.stat()]))
        broken = [file.key for file in found if file.size == _NO_TARGET]
        return _LocalData(
            path, _as_reached(path, [file for file in found if file.size != _NO_TARGET]), broken
        )
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _content_digest(data: _LocalData, on_bytes: Callable[[int], None], *, remember: bool) -> str:
    """Hash the files' names and bytes. The digest is remembered, so that unchanged data is read only once."""
    state = hashlib.sha256(ascii((str(data.folder), data.files)).encode()).hexdigest()
    note = data_dir() / "input-digests" / state
    with contextlib.suppress(OSError, ValueError):
        if len(known := bytes.fromhex(note.read_text("ascii"))) == hashlib.sha256().digest_size:
            return known.hex()
    settled = all(file.changed < time.time_ns() - _SETTLED_NS for file in data.files)
    digest = hashlib.sha256()
    for file in data.files:
        digest.update((ascii((file.key, file.size)) + file.marks).encode())
        if is_private(file.marks):  # no other user could read this upload, so none may count on it
            digest.update(b"%d" % system.user_id())
        try:
            with open(data.folder / file.key, "rb", buffering=0) as stream:
                while block := stream.read(1 << 20):
                    digest.update(block)
                    on_bytes(len(block))
        except OSError as error:
            raise UsageError(f"Cannot read {data.folder / file.key}: {error.strerror}.") from error
    if remember and settled and not system.WINDOWS:  # there, a file can be replaced without a trace
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest.hexdigest(), "ascii")
    return digest.hexdigest()


def _walk(folder: str, prefix: str, visited: list[os.stat_result]) -> Iterator[_LocalFile]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name != ".git" and not KEY_FILE.fullmatch(entry.name)]
    for entry in entries:
        if entry.is_symlink() and not os.path.exists(entry.path):
            yield _LocalFile(prefix + entry.name, _NO_TARGET, 0, 0, 0, "")
            continue
        status = os.stat(entry.path)  # on Windows, the entry's own has no inode
        if entry.is_file():
            yield _describe(prefix + entry.name, status)
        elif entry.is_dir() and not (status.st_ino and any(os.path.samestat(status, one) for one in visited)):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", [*visited, status])


def _as_reached(folder: Path, files: list[_LocalFile]) -> list[_LocalFile]:
    """Mark the files in closed folders as private, as their upload will."""
    closed = ClosedFolders(folder)
    return [
        file._replace(marks=PRIVATE + file.marks)
        if closed.hold(file.key) and not is_private(file.marks)
        else file
        for file in files
    ]


def _describe(key: str, status: os.stat_result) -> _LocalFile:
    marks = marks_of_mode(status.st_mode)
    return _LocalFile(
        key, status.st_size, status.st_ino, status.st_mtime_ns, system.changed_ns(status), marks
    )
