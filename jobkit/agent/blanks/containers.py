"""Finds the files inside a compressed file, a zip or a tar, and says how to put others in their places."""

from __future__ import annotations

import bisect
import functools
import itertools
import os
import re
import struct
import tarfile
import zipfile
from contextlib import suppress
from typing import BinaryIO, Iterator, Mapping, NamedTuple

from jobkit.agent.blanks import compression
from jobkit.agent.blanks.compression import Compressed, Stream, Zstandard
from jobkit.staging.archives import zstd

HEAD_BYTES = 512
_GZIP, _ZIP, _ZSTD = b"\x1f\x8b\x08", b"PK\x03\x04", b"\x28\xb5\x2f\xfd"
_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")
_BZIP2 = re.compile(rb"BZh[1-9]1AY&SY")
_XZ = re.compile(rb"\xfd7zXZ\x00\x00[\x00\x01\x04\x0a]|\x5d\x00\x00..\xff{8}", re.DOTALL)
_LONGEST_HEADER = 1 << 17
_IN_ZIP64 = 0xFFFFFFFF  # in place of a number that the record's zip64 field holds


class Content(NamedTuple):
    """What the records around a stream say about it."""

    crc32: int
    size: int
    packed_size: int


class Edit(NamedTuple):
    """Bytes that take the place of a range of a file."""

    start: int
    end: int
    data: bytes


def is_container(head: bytes) -> bool:
    """Say whether a file that begins like this has files inside."""
    patterns = (_ZLIB, _BZIP2, _XZ)
    return head.startswith((_GZIP, _ZIP, _ZSTD)) or is_tar(head) or any(p.match(head) for p in patterns)


def is_tar(head: bytes) -> bool:
    """Say whether a file begins like a tar."""
    return head[257:262] == b"ustar"


def open_container(file: BinaryIO) -> Container:
    """Choose by the file's content. A file of any other kind has no streams."""
    head = os.pread(file.fileno(), HEAD_BYTES, 0)
    if head.startswith(_ZIP):
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
            return _Zip(file)
    return _Tar(file) if is_tar(head) else Container(file)


class Container:
    """Compressed streams that follow one another, as in a gzip file or a zip that lacks its directory."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._fd = file, file.fileno()
        self._size = os.fstat(self._fd).st_size
        self._trailers: dict[int, int] = {}  # where each of gzip's lies, by the number of its stream

    def streams(self) -> Iterator[tuple[int, Stream]]:
        """Yield what a search of the file's own bytes cannot see into, under numbers that a rewrite keeps."""
        start = 0
        for number in itertools.count():
            head, stream = os.pread(self._fd, HEAD_BYTES, start), None
            with suppress(ImportError, ValueError, struct.error):  # a Python without lzma, or a cut header
                stream = self._stream_at(start, head)
            if stream is None:
                return
            yield number, stream
            if isinstance(stream, Compressed) and not stream.was_read:
                for _ in stream.read():
                    pass
            start = max(stream.end, start + 1)
            if head.startswith(_GZIP) and not stream.is_cut:
                self._trailers[number] = start
                start += 8
            elif head.startswith(_ZIP):  # past the record that may follow a member
                start += max(0, os.pread(self._fd, 28, start).find(_ZIP))

    def edits(self, changed: Mapping[int, tuple[Stream, Content]]) -> Iterator[Edit]:
        """Say what else must change when these streams get other content. Call it after `streams` has ended."""
        for number in changed.keys() & self._trailers.keys():
            at, content = self._trailers[number], changed[number][1]
            trailer = struct.pack("<II", content.crc32, content.size & 0xFFFFFFFF)[: self._size - at]
            yield Edit(at, at + len(trailer), trailer)

    def _stream_at(self, start: int, head: bytes) -> Stream | None:
        compressed = functools.partial(Compressed, self._fd, limit=self._size)
        if head.startswith(_GZIP):
            length = _gzip_header_bytes(
                os.pread(self._fd, _LONGEST_HEADER, start) if head[3:4] != b"\0" else head
            )
            levels = [9] * (head[8:9] == b"\x02") + [*compression.USUAL_LEVELS]
            return compressed(min(start + length, self._size), codec=compression.deflate(levels=levels))
        if head.startswith(_ZIP):
            method, packed_size = struct.unpack("<H8xI", head[8:22])
            first = min(zip_data_offset(self._fd, start), self._size)
            if method == zipfile.ZIP_DEFLATED:
                return compressed(first, codec=compression.deflate())
            return Stream(self._fd, first, min(first + packed_size, self._size))
        if _ZLIB.match(head):
            return compressed(start, codec=compression.deflate(15))
        if _BZIP2.match(head):
            return compressed(start, codec=compression.bzip2(head))
        if _XZ.match(head):
            return compressed(start, codec=compression.xz(head))
        if head.startswith(_ZSTD) and zstd.is_available():
            return Zstandard(self._fd, start, self._size)
        return None


class _Tar(Container):
    def streams(self) -> Iterator[tuple[int, Stream]]:
        self._file.seek(0)
        with suppress(tarfile.TarError), tarfile.open(fileobj=self._file, mode="r:") as archive:
            for number, member in enumerate(archive):
                start, end = member.offset_data, member.offset_data + member.size
                if member.isfile() and is_container(os.pread(self._fd, min(HEAD_BYTES, member.size), start)):
                    yield number, Stream(self._fd, start, min(end, self._size))

    def edits(self, changed: Mapping[int, tuple[Stream, Content]]) -> Iterator[Edit]:
        block = tarfile.BLOCKSIZE
        for stream, content in changed.values():
            padded_end = stream.end + -stream.end % block
            if content.size != stream.end - stream.start and padded_end < self._size:
                header = bytearray(os.pread(self._fd, block, stream.start - block))
                header[124:136], header[148:156] = b"%011o\0" % content.size, b" " * 8
                header[148:155] = b"%06o\0" % sum(header)
                yield Edit(stream.start - block, stream.start, bytes(header))
                yield Edit(stream.end, padded_end, bytes(-content.size % block))


class _Zip(Container):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        with zipfile.ZipFile(file) as archive:
            self._members, self._directory = archive.infolist(), archive.start_dir

    def streams(self) -> Iterator[tuple[int, Stream]]:
        for number, member in enumerate(self._members):
            with suppress(ImportError, struct.error):
                stream = self._stream_of(member)
                if stream:
                    yield number, stream

    def edits(self, changed: Mapping[int, tuple[Stream, Content]]) -> Iterator[Edit]:
        growth = {
            stream.start: new.packed_size - (stream.end - stream.start) for stream, new in changed.values()
        }
        starts, entry = sorted(growth), self._directory
        shifts = [0, *itertools.accumulate(growth[start] for start in starts)]
        for number, member in enumerate(self._members):
            lengths = struct.unpack("<HHH", os.pread(self._fd, 6, entry + 28))
            fields = self._fields([entry + 24, entry + 20, entry + 42], entry + 46 + lengths[0], lengths[1])
            yield self._add(*fields[2], shifts[bisect.bisect(starts, member.header_offset)])
            if number in changed:
                stream, new = changed[number]
                for crc_at, size, packed_size in [
                    (entry + 16, fields[0], fields[1]),
                    *self._own_records(member),
                ]:
                    yield Edit(crc_at, crc_at + 4, struct.pack("<I", new.crc32))
                    yield self._add(*size, new.size - member.file_size)
                    yield self._add(*packed_size, growth[stream.start])
            entry += 46 + sum(lengths)
        if os.pread(self._fd, 4, entry) == b"PK\x06\x06":  # zip64's end record, then the pointer to it
            yield self._add(entry + 48, 8, shifts[-1])
            entry += 12 + self._number(entry + 4, 8)
            yield self._add(entry + 8, 8, shifts[-1])
            entry += 20
        if self._number(entry + 16, 4) != _IN_ZIP64:
            yield self._add(entry + 16, 4, shifts[-1])

    def _stream_of(self, member: zipfile.ZipInfo) -> Stream | None:
        start = zip_data_offset(self._fd, member.header_offset)
        end, method = start + member.compress_size, member.compress_type
        head = os.pread(self._fd, min(HEAD_BYTES, member.compress_size), start)
        if member.flag_bits & 1:  # encrypted
            return None
        if method == zipfile.ZIP_DEFLATED:
            return Compressed(self._fd, start, end, compression.deflate())
        if method == zipfile.ZIP_BZIP2 and _BZIP2.match(head):
            return Compressed(self._fd, start, end, compression.bzip2(head))
        if method == zipfile.ZIP_LZMA:
            return Compressed(self._fd, start + 9, end, compression.zipped_lzma(head))
        return Stream(self._fd, start, end) if method == zipfile.ZIP_STORED and is_container(head) else None

    def _own_records(self, member: zipfile.ZipInfo) -> Iterator[tuple[int, tuple[int, int], tuple[int, int]]]:
        """The places of a member's CRC, size and packed size in the record before it, or the one after it."""
        at = member.header_offset
        name_bytes, extra_bytes = struct.unpack("<HH", os.pread(self._fd, 4, at + 26))
        if not member.flag_bits & 8:
            size, packed_size = self._fields([at + 22, at + 18], at + 30 + name_bytes, extra_bytes)
            yield at + 14, size, packed_size
            return
        after = zip_data_offset(self._fd, at) + member.compress_size
        after += 4 * (os.pread(self._fd, 4, after) == b"PK\x07\x08")
        wide = struct.pack("<QQ", member.compress_size, member.file_size)
        width = 8 if os.pread(self._fd, 16, after + 4) == wide else 4
        yield after, (after + 4 + width, width), (after + 4, width)

    def _fields(self, places: list[int], extra: int, extra_bytes: int) -> list[tuple[int, int]]:
        """The place and width of each number of a record, which may have moved to its zip64 field."""
        end = extra + extra_bytes
        while extra < end and self._number(extra, 2) != 1:
            extra += 4 + self._number(extra + 2, 2)
        wide = itertools.count(extra + 4, 8)
        return [(next(wide), 8) if self._number(at, 4) == _IN_ZIP64 else (at, 4) for at in places]

    def _add(self, at: int, width: int, amount: int) -> Edit:
        number = (self._number(at, width) + amount) % (1 << 8 * width)
        return Edit(at, at + width, number.to_bytes(width, "little"))

    def _number(self, at: int, width: int) -> int:
        return int.from_bytes(os.pread(self._fd, width, at), "little")


def zip_data_offset(fd: int, header: int) -> int:
    """Where the bytes of a zip's member begin."""
    return header + 30 + int(sum(struct.unpack("<HH", os.pread(fd, 4, header + 26))))


def _gzip_header_bytes(head: bytes) -> int:
    flags, length = struct.unpack("<3xB6x", head[:10])[0], 10
    if flags & 4:
        length += 2 + int.from_bytes(head[10:12], "little")
    for text in (8, 16):  # a name and a comment
        if flags & text:
            length = head.index(b"\0", length) + 1
    return length + int(flags & 2)
