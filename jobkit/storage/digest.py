"""The checksums that jobkit stores with an object, as its user metadata.

SHA-256 says whether two files are the same. CRC-32 guards each download: it is cheaper, and the CRCs of
ranges that arrive in any order combine into that of the whole.
"""

from __future__ import annotations

import functools
import hashlib
import zlib
from typing import Iterable, Mapping, NamedTuple

SHA256_FIELD = "jobkit-sha256"
CRC32_FIELD = "jobkit-crc32"
EXECUTABLE_FIELD = "jobkit-executable"
PRIVATE_FIELD = "jobkit-private"

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 keeps its polynomials bit-reversed


class Digest(NamedTuple):
    """Both checksums of one object, and the mode of the file that it was."""

    sha256: str
    crc32: int
    executable: bool = False
    private: bool = False  # only its owner could read it


def digest_of(data: bytes | bytearray | memoryview) -> Digest:
    """Compute the checksums of bytes in memory."""
    return Digest(hashlib.sha256(data).hexdigest(), zlib.crc32(data))


def to_metadata(digest: Digest) -> dict[str, str]:
    """Turn a digest into the metadata fields of an object."""
    fields = {SHA256_FIELD: digest.sha256, CRC32_FIELD: f"{digest.crc32:08x}"}
    flags = {EXECUTABLE_FIELD: digest.executable, PRIVATE_FIELD: digest.private}
    return {**fields, **{name: "1" for name, is_set in flags.items() if is_set}}


def from_metadata(fields: Mapping[str, str], prefix: str = "") -> Digest | None:
    """Read the digest in an object's metadata, or return None if it has none."""
    if prefix + SHA256_FIELD not in fields:
        return None
    try:
        flags = (prefix + name in fields for name in (EXECUTABLE_FIELD, PRIVATE_FIELD))
        return Digest(fields[prefix + SHA256_FIELD], int(fields[prefix + CRC32_FIELD], 16), *flags)
    except (KeyError, ValueError):
        return None


def combine_crc32(pieces: Iterable[tuple[int, int]]) -> int:
    """Return the CRC-32 of consecutive pieces, given the CRC-32 and length of each."""
    total = 0
    for crc, length in pieces:
        total = _multiply(total, _power_of_x(8 * length)) ^ crc
    return total


@functools.lru_cache(maxsize=64)
def _power_of_x(exponent: int) -> int:
    result, square = _ONE, _ONE >> 1
    while exponent:
        if exponent & 1:
            result = _multiply(result, square)
        square = _multiply(square, square)
        exponent >>= 1
    return result


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return product
