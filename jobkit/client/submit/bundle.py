"""Packs a code folder and jobkit's in-container modules into an archive that is named by its content.

The wheels of `packages` go into a second one, so that an edit of the code does not store them again.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import io
import os
import stat
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from jobkit import system
from jobkit.client.config.folders import PACKAGE
from jobkit.client.jobfile.checks import SHORTEST_SECRET
from jobkit.client.jobfile.code_files import KEY_FILE, Git, code_files, is_environment
from jobkit.client.submit.scripts import Scripts
from jobkit.errors import UsageError
from jobkit.model import records
from jobkit.model.packages import NOTE_FILE, WHEEL_FOLDER, PackagesNote
from jobkit.model.resolved_job import ResolvedJob
from jobkit.storage.disk import is_private_file
from jobkit.storage.privacy import ClosedFolders
from jobkit.units import count, format_size

MAX_SIZE = 256 * 1024 * 1024  # before compression
MAX_FILES = 20_000
LARGE_SIZE = 50 * 1024 * 1024


_RUNTIME_PACKAGES = ("agent", "compat", "model", "runstore", "staging", "storage")
_MODIFIED = 946_684_800  # a fixed time, and one that zip and so pip can represent
_ADVICE = "List what the job does not need in .jobkitignore, and pass data and weights as inputs."


@dataclass(frozen=True)
class Bundle:
    """A packed archive on this machine, and what the user should know about it."""

    path: Path
    digest: str
    size: int  # of the archive
    files: int  # from the code folder, or wheels
    warnings: list[str]
    packages: Bundle | None = None


@dataclass(frozen=True)
class _Member:
    name: str
    path: Path
    kind: bytes = tarfile.REGTYPE
    size: int = 0
    executable: bool = False
    link: str = ""
    private: bool = False


@contextlib.contextmanager
def build_bundle(
    code: Path | None,
    *,
    job: ResolvedJob | None = None,
    secrets: Sequence[str] = (),
    exclude: Sequence[Path] = (),
    wheels: Mapping[str, bytes] | None = None,
) -> Iterator[Bundle]:
    """Pack the code folder with the runtime, and apart from them `wheels`, which are members by name.

    The archives exist until the block ends. No file may hold one of the values in `secrets`.
    The job tells which files are scripts, where their names and first lines do not.
    """
    warnings: list[str] = []
    members = _code_members(code.resolve(), exclude, warnings) if code else []
    scripts = _scripts(members, job or ResolvedJob("", []))
    warnings += [
        f"{name}:{line} is not UTF-8, so the node will not find a file that it names. Save it as UTF-8."
        for name, line in scripts.not_utf8.items()
    ]
    needles = [os.fsencode(secret) for secret in secrets if len(secret) >= SHORTEST_SECRET]
    with tempfile.TemporaryDirectory(prefix="jobkit-bundle-") as folder:
        path = Path(folder, "code.tar.gz")
        packages = _pack_wheels(wheels, Path(folder, "packages.tar.gz")) if wheels else None
        in_code = {}
        with path.open("wb") as file, _Archive(file) as archive:
            archive.add(_Member("code", Path(), tarfile.DIRTYPE))
            for member in members:
                name = member.name.removeprefix("code/")
                content = scripts.for_linux(name, _read(member))
                _refuse_secrets(member, content, needles)
                wheel = f"{WHEEL_FOLDER}/{name.rpartition('/')[2]}"
                if wheels and wheels.get(wheel) == content:
                    in_code[name] = wheel
                else:
                    archive.add(
                        replace(member, executable=True) if scripts.is_program(name) else member, content
                    )
            if packages:
                archive.add(_Member(NOTE_FILE, Path()), records.dump(PackagesNote(packages.digest, in_code)))
            _add_runtime(archive)
        closed = ClosedFolders(code or Path())
        if any(member.private or closed.hold(member.name.removeprefix("code/")) for member in members):
            path.chmod(0o600)
            # Another user with this code needs a copy to read.
            archive.digest.update(b"%d" % system.user_id())
        files = sum(member.kind != tarfile.DIRTYPE for member in members)
        yield Bundle(path, archive.digest.hexdigest(), path.stat().st_size, files, warnings, packages)


def runtime_archive() -> bytes:
    """Pack jobkit's in-container modules alone, for the boot file to unpack."""
    buffer = io.BytesIO()
    with _Archive(buffer) as archive:
        _add_runtime(archive)
    return buffer.getvalue()


class _Archive(contextlib.ExitStack):
    """A tar.gz without times or owners. The digest covers the content, so zlib's version has no say in it."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        compressed = self.enter_context(gzip.GzipFile("", "wb", 3, file, mtime=0))
        self.tar = self.enter_context(tarfile.TarFile(mode="w", fileobj=compressed, encoding="utf-8"))
        self.digest = hashlib.sha256()

    def add(self, member: _Member, content: bytes = b"") -> None:
        info = tarfile.TarInfo(member.name)
        info.type, info.linkname, info.size, info.mtime = member.kind, member.link, len(content), _MODIFIED
        info.mode = 0o755 if member.executable or member.kind != tarfile.REGTYPE else 0o644
        self.digest.update(ascii((info.name, info.type, info.mode, info.linkname, info.size)).encode())
        self.digest.update(content)
        self.tar.addfile(info, io.BytesIO(content))


def _pack_wheels(wheels: Mapping[str, bytes], path: Path) -> Bundle:
    with path.open("wb") as file, _Archive(file) as archive:
        for name, content in sorted(wheels.items()):
            archive.add(_Member(name, Path()), content)
    return Bundle(path, archive.digest.hexdigest(), path.stat().st_size, len(wheels), [])


def _add_runtime(archive: _Archive) -> None:
    paths = [path for path in PACKAGE.glob("*.py") if path.name != "__main__.py"]
    paths += [path for package in _RUNTIME_PACKAGES for path in (PACKAGE / package).rglob("*.py")]
    for path in sorted(paths, key=lambda path: path.parts):  # Windows would sort them without regard to case
        archive.add(
            _Member(f"runtime/jobkit/{path.relative_to(PACKAGE).as_posix()}", path), path.read_bytes()
        )


def _code_members(root: Path, exclude: Sequence[Path], warnings: list[str]) -> list[_Member]:
    """Sizes come from the listing, so an oversized folder is refused before any file is read."""
    excluded = {path.resolve() for path in exclude}
    members, git = [], Git()
    for path in code_files(root, excluded, warnings.append):
        member = _member(path, root, excluded, git, warnings)
        if member:
            members.append(member)
        if len(members) > MAX_FILES:
            fullest = Counter(map(_top_item, members)).most_common(5)
            lines = "".join(f"\n  {count(number, 'file'):>14}  {name}" for name, number in fullest)
            raise UsageError(
                f"The code folder {root} has over {MAX_FILES:,} files. So far:{lines}\n{_ADVICE}"
            )
    sizes: Counter[str] = Counter()
    for member in members:
        sizes[_top_item(member)] += member.size
    if sizes.total() > LARGE_SIZE:
        lines = "".join(f"\n  {format_size(size):>10}  {name}" for name, size in sizes.most_common(5))
        summary = f"The code folder {root} holds {format_size(sizes.total())}"
        if sizes.total() > MAX_SIZE:
            raise UsageError(f"{summary}, over the limit of {format_size(MAX_SIZE)}:{lines}\n{_ADVICE}")
        warnings.append(f"{summary}, sent again after every edit:{lines}\n{_ADVICE}")
    return members


def _member(path: Path, root: Path, excluded: set[Path], git: Git, warnings: list[str]) -> _Member | None:
    relative = path.relative_to(root).as_posix()
    name = f"code/{relative}"
    target = git.resolve(path)
    try:
        status = target.stat()
    except OSError:
        warnings.append(f"{relative} is left out of the code: it is a broken link, or cannot be read.")
        return None
    if target != path:
        if target in excluded or KEY_FILE.fullmatch(target.name):
            return None
        if target.is_relative_to(root):
            return _Member(
                name, path, tarfile.SYMTYPE, link=Path(os.path.relpath(target, path.parent)).as_posix()
            )
        if stat.S_ISDIR(status.st_mode):
            if is_environment(target) or not excluded.isdisjoint(target.parents):
                return None
            raise UsageError(
                f"{relative} links to a folder outside the code, so the job would run without it. Make "
                f"{target} an input, move it inside, or add the line /{relative} to .jobkitignore."
            )
    if stat.S_ISDIR(status.st_mode):
        return _Member(name, path, tarfile.DIRTYPE)
    if not stat.S_ISREG(status.st_mode):
        return None  # a socket or a pipe
    executable = bool(status.st_mode & stat.S_IXUSR) if system.HAS_MODES else git.is_executable(target)
    return _Member(name, target, size=status.st_size, executable=executable, private=is_private_file(target))


def _scripts(members: list[_Member], job: ResolvedJob) -> Scripts:
    files = {one.name.removeprefix("code/"): one for one in members if one.kind == tarfile.REGTYPE}
    values = [value for value in [*job.params.values(), *job.env.values()] if isinstance(value, str)]
    values += [*job.on_fresh_start, *job.on_resume]
    return Scripts(files, lambda name, size: _read(files[name], size), job.run, values)


def _read(member: _Member, size: int = -1) -> bytes:
    if member.kind != tarfile.REGTYPE:
        return b""
    try:
        with member.path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise UsageError(f"Cannot read {member.path}: {error.strerror}. List it in .jobkitignore.") from error


def _refuse_secrets(member: _Member, content: bytes, secrets: list[bytes]) -> None:
    for secret in secrets:
        if (offset := content.find(secret)) >= 0:
            line = content.count(b"\n", 0, offset) + 1
            raise UsageError(
                f"{member.path}:{line} holds one of your secrets, and the code is stored in the bucket. "
                "Read the value from the environment, or list the file in .jobkitignore."
            )


def _top_item(member: _Member) -> str:
    first, slash, _ = member.name.removeprefix("code/").partition("/")
    return first + slash
