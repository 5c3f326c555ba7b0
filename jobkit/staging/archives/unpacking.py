"""Unpacks one archive or compressed file, and with `nested` the archives inside it."""

from __future__ import annotations

import copy
import dataclasses
import errno
import functools
import os
import struct
import tarfile
import zipfile
import zlib
from contextlib import ExitStack, contextmanager
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from jobkit.errors import CorruptError, StagingError
from jobkit.staging.archives import formats, parts, tars, zips, zstd
from jobkit.staging.archives.encoding import NameDecoder, NotUtf8Error
from jobkit.staging.archives.streams import Kind, Member, Packed, Part, chunks_of, counted, peek, stream_of
from jobkit.staging.archives.tree import Tree
from jobkit.staging.cache.space import DiskSpace, on_disk
from jobkit.staging.disk_names import DiskNames
from jobkit.staging.names import is_litter, relative_path
from jobkit.staging.options import Selection, SyncOptions
from jobkit.storage.progress import Meter

DEEPEST = 8  # a zip can be made to hold itself
LARGEST_INSPECTED_DIRECTORY = 16 << 20  # of a zip; about 150,000 members

T = TypeVar("T")


@dataclasses.dataclass
class Findings:
    """What the user should hear about an archive, each time that its content is staged."""

    litter: int = 0
    devices: int = 0
    overridden: int = 0  # members that gave way to a loose file
    gb2312_example: str = ""
    inner_archives: int = 0  # that are still packed
    inner_example: str = ""
    is_left_whole: bool = False
    tagged: int = 0  # members whose name the disk cannot hold
    tagged_examples: Sequence[Sequence[str]] = ()


class Unpacked(NamedTuple):
    """The content of an archive, in a private folder."""

    tree: Tree
    findings: Findings
    is_flat: bool  # it was an archive whose own members lie in no folder


class Unpacker:
    """Unpacks archives into `scratch`. Each result lasts until the next is asked for.

    `names` are those of a disk that cannot hold every name.
    """

    def __init__(
        self, scratch: str, options: SyncOptions, space: DiskSpace, meter: Meter, names: DiskNames | None
    ) -> None:
        self._names = names
        self._scratch = scratch
        self._options = options
        self._space = space
        self._meter = meter

    def unpack(self, packed: Packed) -> Unpacked:
        """Unpack the members that the patterns and the share select. Raise unless all could be read.

        The caller has the tree make its links.
        """
        return self._unpack(packed, _Choice(self._options), depth=0)

    def _unpack(self, packed: Packed, choice: _Choice, depth: int) -> Unpacked:
        fill = functools.partial(self._fill, packed, choice, os.path.join(self._scratch, str(depth)))
        unpacked = _with_one_encoding(packed, self._options.encoding, fill)
        if unpacked.findings.is_left_whole:
            return unpacked
        tree, findings = unpacked.tree, unpacked.findings
        inner = sorted(path for path in tree.files if path not in tree.links and _looks_packed(path))
        if not self._options.nested:
            inner = [path for path in inner if formats.starts_archive(_head(tree.root + path))]
            findings.inner_archives, findings.inner_example = len(inner), inner[0] if inner else ""
        elif inner and depth == DEEPEST:
            raise StagingError(
                f"{packed.source} lies {DEEPEST} archives deep and holds still more of them. "
                "Extract it without --nested."
            )
        else:
            self._unpack_inner(packed.source, unpacked, inner, choice, depth + 1)
        return unpacked

    def _fill(self, packed: Packed, choice: _Choice, folder: str, decoder: NameDecoder) -> Unpacked:
        names = DiskNames(self._names.ignores_case) if self._names else None
        tree, findings = Tree(folder, packed.source, self._space, names), Findings()
        with _open(packed, decoder, self._scratch, self._meter.add) as content:
            if content.files is not None and choice.is_everything:
                size = sum(map(on_disk, content.files))
                self._space.require(size, len(content.files), f"the content of {packed.source}")
            findings.is_left_whole = content.is_left_whole
            for member in content.members:
                path = _path(member.name, packed.source)
                if member.kind is Kind.FOLDER:
                    if "/__MACOSX/" not in f"/{path}/" and choice.keeps_folder(path):
                        tree.add(path, member, "")
                elif is_litter(path):
                    findings.litter += 1
                elif member.kind is Kind.DEVICE:
                    findings.devices += 1
                elif choice.wants(
                    path, may_be_packed=member.kind is not Kind.LINK and not content.is_left_whole
                ):
                    is_hard_link = member.kind not in (Kind.FILE, Kind.LINK)
                    tree.add(
                        path, member, _path(member.target, packed.source) if is_hard_link else member.target
                    )
                    self._meter.add(files=1)
        findings.gb2312_example = decoder.gb2312_example
        return Unpacked(tree, findings, is_flat=tree.folders == {""} and not content.is_one_file)

    def _unpack_inner(
        self, source: str, outer: Unpacked, paths: list[str], choice: _Choice, depth: int
    ) -> None:
        """Replace each inner archive with its content, one by one, so that the disk never holds all of both."""
        tree, findings, others = outer.tree, outer.findings, set(paths)
        sizes = {path: os.path.getsize(tree.root + path) for path in paths}
        for whole, pieces in parts.find_archives(sizes.items(), source + "/", lambda p: _head(tree.root + p)):
            files = [local_part(os.path.basename(path), tree.root + path) for path in pieces]
            packed = Packed(f"{source}/{whole}", os.path.basename(whole), files)
            self._meter.begin("extracting", 0, packed.size)
            beside = whole[: whole.rfind("/") + 1]
            prefix = beside if _is_one_file(packed, self._scratch) else formats.stem(whole) + "/"
            inner = self._unpack(packed, choice.inside(whole, prefix), depth)
            for path in pieces:
                tree.remove(path)
            others.difference_update(pieces)
            tree.adopt(inner.tree, prefix)
            findings.litter += inner.findings.litter
            findings.devices += inner.findings.devices
            findings.gb2312_example = findings.gb2312_example or inner.findings.gb2312_example
        for path in sorted(others):
            if not choice.wants(path, may_be_packed=False):
                tree.remove(path)


def inspect(packed: Packed, encoding: str | None) -> None:
    """Raise for what an archive's first bytes, or a zip's directory, show that unpacking would refuse."""

    def read_directory(decoder: NameDecoder) -> None:
        with _open(packed, decoder) as content:
            for member in content.members if content.files is not None else ():
                _path(member.name, packed.source)

    head = packed.head()
    if formats.compression_of(head) == "zstd" and not zstd.is_available():
        return  # the nodes may have what this machine lacks
    if not zips.is_zip(packed, head) or zips.directory_size(packed) <= LARGEST_INSPECTED_DIRECTORY:
        _with_one_encoding(packed, encoding, read_directory)


def local_part(name: str, path: str) -> Part:
    """Describe a file on this machine as a part."""
    return Part(name, os.path.getsize(path), lambda: open(path, "rb"))


class _Choice:
    """Applies the patterns and the share to the paths that files have in the end, at any depth."""

    def __init__(self, options: SyncOptions) -> None:
        self.is_everything = Selection(options).is_everything
        self._nested = options.nested
        self._patterns = Selection(SyncOptions(include=options.include, exclude=options.exclude))
        self._exclusions = Selection(SyncOptions(exclude=options.exclude))
        self._share = Selection(SyncOptions(split=options.split))
        self._dealt: dict[str, bool] = {}  # `tar -r` stores a second copy, which must go to the same node
        self._prefix = ""

    def wants(self, path: str, *, may_be_packed: bool) -> bool:
        if self.is_everything:
            return True
        path = self._prefix + path
        if self._nested and may_be_packed and _looks_packed(path):
            return self._exclusions.matches(path)
        if path not in self._dealt:
            self._dealt[path] = self._patterns.matches(path) and self._share.takes(path)
        return self._dealt[path]

    def keeps_folder(self, path: str) -> bool:
        return self._patterns.matches(f"{self._prefix}{path}/")

    def inside(self, archive: str, prefix: str) -> _Choice:
        """Return the choice for an inner archive's members. To include the archive is to include them all."""
        inner = copy.copy(self)
        inner._prefix += prefix
        if self._patterns.matches(self._prefix + archive):
            inner._patterns = self._exclusions
        return inner


class _Content(NamedTuple):
    """What an opened file holds."""

    members: Iterable[Member]
    files: list[int] | None = None  # their sizes, where a directory gives them beforehand
    is_one_file: bool = False
    is_left_whole: bool = False


@contextmanager
def _open(
    packed: Packed, decoder: NameDecoder, scratch: str = "", on_bytes: Callable[[int], None] = lambda _: None
) -> Iterator[_Content]:
    """Decide what a file is. Its content has the last word, unless its name is that of a model or document."""
    name = packed.name
    with _explaining(packed), ExitStack() as stack:
        head, stream = peek(stream_of(counted(chunks_of(stack.enter_context(packed.open())), on_bytes)))
        whole = _Content([Member(name, Kind.FILE, chunks_of(stream), packed.size)], None, True, True)
        if formats.is_read_whole(name) or formats.TORCH_PICKLE in head[:32]:
            yield whole
            return
        formats.refuse_foreign(packed, head)
        if zips.is_zip(packed, head):
            archive = stack.enter_context(zips.open_zip(packed))
            members = zips.members(archive, packed, decoder, scratch, on_bytes)
            sizes = [entry.file_size for entry in archive.infolist()]
            yield whole if zips.is_model_or_document(archive, name) else _Content(members, sizes)
            return
        says_archive, says_tar = formats.has_archive_name(name), bool(formats.TAR_SUFFIX.search(name))
        compression = formats.compression_of(head)
        if compression:
            head, stream = peek(formats.decompress(stream, compression, packed.source))
        if says_tar and formats.compression_of(head) == "gzip":  # some web servers compress it once more
            head, stream = peek(formats.decompress(stream, "gzip", packed.source))
        if formats.is_tar(head) or (says_tar and head == bytes(tarfile.BLOCKSIZE)):
            needs_end = not compression or parts.next_part(packed.parts[-1].name) is not None
            yield _Content(tars.members(stream, decoder, needs_end=needs_end))
        elif compression and (not says_tar or formats.TORCH_PICKLE in head[:32]):
            yield _Content(
                [Member(formats.decompressed_name(name), Kind.FILE, chunks_of(stream))], None, True
            )
        elif says_archive or "." not in name:
            raise tarfile.ReadError(f"it starts with {head[:48]!r}" if head else "it is empty")
        else:
            yield whole


def _is_one_file(packed: Packed, scratch: str) -> bool:
    with _open(packed, NameDecoder(packed.source, None), scratch) as content:
        return content.is_one_file


def _with_one_encoding(packed: Packed, stated: str | None, read: Callable[[NameDecoder], T]) -> T:
    try:
        return read(NameDecoder(packed.source, stated))
    except NotUtf8Error:
        return read(NameDecoder(packed.source, None, as_gb2312=True))


def _path(name: str, source: str) -> str:
    if name.startswith("/") and name.strip("/"):
        raise StagingError(
            f"{source} holds {name!r}, an absolute path outside the destination. "
            "Repack it with relative paths."
        )
    return relative_path(name, source)


def _looks_packed(path: str) -> bool:
    return formats.has_archive_name(path) or parts.whole_of(path) is not None


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(tarfile.BLOCKSIZE)


@contextmanager
def _explaining(packed: Packed) -> Iterator[None]:
    """Turn the many ways in which libraries report bad data into one error that names the file."""
    try:
        yield
    except Exception as error:
        known = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, UnicodeDecodeError, struct.error)
        # gzip and bz2 report bad data as an OSError with no number; a bad offset in a zip gives EINVAL.
        bad_data = isinstance(error, OSError) and error.errno in (None, errno.EINVAL)
        if not (
            isinstance(error, (*known, NotImplementedError))
            or bad_data
            or type(error).__name__ == "LZMAError"
        ):
            raise
        following = parts.next_part(packed.parts[-1].name) if packed.parts[-1].name != packed.name else None
        if following:
            raise CorruptError(
                f"{packed.source} is split into parts, and either {following} is missing or a part is "
                f"damaged: {error}. Put all the parts in one folder, and name that."
            ) from error
        raise CorruptError(
            f"{packed.source} is damaged, or is not the archive that its name says: {error}. "
            "Fetch it again, or leave it out."
        ) from error
