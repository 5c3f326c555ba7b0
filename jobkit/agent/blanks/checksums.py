"""Renews the checksums inside a file whose strings have changed, so that it still loads."""

from __future__ import annotations

import bisect
import os
import re
import struct
import zipfile
from contextlib import suppress
from typing import BinaryIO, Callable, Sequence

from jobkit.agent.blanks.containers import HEAD_BYTES, is_tar, zip_data_offset
from jobkit.storage import disk

PICKLE = re.compile(rb"\x80[\x02-\x05]")
# NumPy's files, safetensors, UTF-16 and UTF-32.
_NO_CHECKSUM = re.compile(rb'\x93NUMPY|.{8}\{"|\xff\xfe|(\0\0)?\xfe\xff', re.DOTALL)
_EVENT_HEADER_BYTES = 12  # TensorBoard's: the length of a record, and that length's checksum
_ZIP_ENTRY_BYTES = 46

Mend = Callable[[BinaryIO, Sequence[int]], None]  # takes an open file and the offsets at which it was changed


def mend(path: str, offsets: Sequence[int]) -> None:
    """Make the checksums inside a file right again."""
    repair = offsets and mender(path)
    if repair:
        with open(path, "r+b") as file:
            repair(file, sorted(offsets))


def mender(path: str) -> Mend | None:
    """What repairs this file after its strings have changed. None for a format that is unknown to us."""
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    if head.startswith(b"PK\x03\x04"):
        with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path):
            return _mend_zip
    if len(head) > _EVENT_HEADER_BYTES and head[8:12] == _event_checksum(head[:8]):
        return _mend_events
    has_no_checksum = PICKLE.match(head) or _NO_CHECKSUM.match(head) or is_tar(head)
    return (lambda file, offsets: None) if has_no_checksum else None


def _mend_zip(file: BinaryIO, offsets: Sequence[int]) -> None:
    """A zip has each member's CRC in its directory, and again before or after the member."""
    with zipfile.ZipFile(file) as archive:
        members, entry = archive.infolist(), archive.start_dir
    fd = file.fileno()
    for member in members:
        start = zip_data_offset(fd, member.header_offset)
        end = start + member.compress_size
        if member.compress_type == zipfile.ZIP_STORED and _any_between(offsets, start, end):
            crc = struct.pack("<I", disk.crc32_of(fd, start, member.compress_size))
            after = end + 4 * (os.pread(fd, 4, end) == b"PK\x07\x08")
            for place in (entry + 16, after if member.flag_bits & 8 else member.header_offset + 14):
                disk.write_at(fd, crc, place)
        entry += _ZIP_ENTRY_BYTES + sum(struct.unpack("<HHH", os.pread(fd, 6, entry + 28)))


def _mend_events(file: BinaryIO, offsets: Sequence[int]) -> None:
    """TensorBoard's files are records, each followed by its checksum."""
    fd, end = file.fileno(), 0
    size = os.fstat(fd).st_size
    while offsets and end <= offsets[-1]:
        start = end + _EVENT_HEADER_BYTES
        length = int.from_bytes(os.pread(fd, 8, end), "little")
        end = start + length + 4
        if end <= size and _any_between(offsets, start, end):
            disk.write_at(fd, _event_checksum(os.pread(fd, length, start)), start + length)


def _any_between(offsets: Sequence[int], start: int, end: int) -> bool:
    return bisect.bisect_left(offsets, start) < bisect.bisect_left(offsets, end)


def _event_checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and shifted as TensorBoard does it."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
