"""Describes a sweep's input so that a pod, which cannot ask the bucket, can check the platform's download of it.

A download has lost the objects' versions. So the client lists each object with the start of its MD5 where the ETag
is that, and otherwise with a checksum of three stretches of it.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import zlib
from typing import Callable, Iterator

from jobkit.staging.contents import BATCH, LiveContents, base_of
from jobkit.storage import disk
from jobkit.storage.api import Storage
from jobkit.storage.pool import map_in_threads
from jobkit.storage.store import ObjectInfo

FOR_PODS = "for-pods"  # this kind of listing
_STRETCH = 1 << 16
_DIGITS = 8  # as many as a CRC-32 has, which keeps the listing within ModelArts' limit for code
_PARALLEL_READS = 16


class CheckableContents(LiveContents):
    """What the bucket holds now, with versions that `version_like` can work out from a file."""

    def __init__(self, storage: Storage, source: str) -> None:
        super().__init__(storage, source)
        self._base = base_of(source, self.name)
        self._has_md5: bool | None = None  # an encrypted object's ETag only looks like one

    def objects(self) -> Iterator[ObjectInfo]:
        objects = super().objects()
        for batch in iter(lambda: list(itertools.islice(objects, BATCH)), []):
            plain = [info for info in batch if info.size and disk.MAYBE_MD5.fullmatch(info.version)]
            if plain and self._has_md5 is None:
                self._has_md5 = self._is_md5(min(plain, key=lambda info: info.size))
            yield from map_in_threads(self._describe, batch, _PARALLEL_READS)

    def pack_index(self, listed: ObjectInfo) -> Iterator[bytes]:
        return iter(())  # the download holds it

    def _is_md5(self, info: ObjectInfo) -> bool:
        digest = hashlib.md5()
        with self._storage.open(self._base + info.key, info) as stream:
            for chunk in iter(lambda: stream.read(disk.CHUNK), b""):
                digest.update(chunk)
        return digest.hexdigest() == info.version

    def _describe(self, info: ObjectInfo) -> ObjectInfo:
        def read(start: int, length: int) -> bytes:
            return self._storage.read_range(self._base + info.key, start, length, info.version)

        is_md5 = info.size and self._has_md5 and disk.MAYBE_MD5.fullmatch(info.version)
        return info._replace(version=f"md5:{info.version[:_DIGITS]}" if is_md5 else _sampled(read, info.size))


def version_like(listed: str, descriptor: int, size: int) -> str:
    """A file's version, of the same kind as the listed one."""
    if listed.startswith("md5:"):
        return f"md5:{disk.hash_file(descriptor, size, hashlib.md5())[:_DIGITS]}"
    return _sampled(lambda start, length: os.pread(descriptor, length, start), size)


def _sampled(read: Callable[[int, int], bytes], size: int) -> str:
    starts = (0, size // 2, size - _STRETCH)
    stretches = [(start, _STRETCH) for start in starts] if size > 3 * _STRETCH else [(0, size)]
    return f"sampled:{zlib.crc32(b''.join(read(*stretch) for stretch in stretches))}"
