"""Reads and writes Zstandard through the system's libzstd, on which apt, dnf and conda themselves depend."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import suppress
from typing import IO, Any, Iterable, Iterator

from jobkit.errors import StagingError
from jobkit.staging.archives.streams import CHUNK, chunks_of

_LIBRARIES = (
    "libzstd.so.1",
    os.path.join(sys.base_prefix, "lib", "libzstd.so.1"),
    os.path.join(sys.base_prefix, "..", "..", "lib", "libzstd.so.1"),  # conda's own, above an environment
    "libzstd.1.dylib",
    "/opt/homebrew/lib/libzstd.1.dylib",
    os.path.join(sys.base_prefix, "Library", "bin", "zstd.dll"),  # conda's on Windows
)
_WINDOW_LOG_MAX = 100  # the number of the parameter that limits `zstd --long`
_CHECKSUM = 201  # and of the one that ends a frame with a checksum


def decompress(stream: IO[bytes], source: str) -> Iterator[bytes]:
    """Yield the content of all the frames of a stream. Damage raises OSError or EOFError, as with gzip."""
    library = _library()
    if library is None:
        raise StagingError(
            f"{source} is compressed with Zstandard, and this machine has no libzstd. Install zstd here, "
            "or convert the file elsewhere: zstd -dc FILE.zst | gzip > FILE.gz"
        )
    import ctypes

    words = ctypes.c_size_t * 3  # libzstd's buffers are an address, a size and a position
    content = ctypes.create_string_buffer(CHUNK)
    context = ctypes.c_void_p(library.ZSTD_createDStream())
    try:
        library.ZSTD_initDStream(context)
        if hasattr(library, "ZSTD_DCtx_setParameter"):  # since 1.4
            library.ZSTD_DCtx_setParameter(context, _WINDOW_LOG_MAX, 31)
        awaited = 1
        for chunk in chunks_of(stream):
            taken = words(ctypes.cast(ctypes.c_char_p(chunk), ctypes.c_void_p).value or 0, len(chunk), 0)
            is_full = False
            while taken[2] < len(chunk) or (is_full and awaited):
                given = words(ctypes.addressof(content), CHUNK, 0)
                awaited = library.ZSTD_decompressStream(context, given, taken)
                if library.ZSTD_isError(ctypes.c_size_t(awaited)):
                    raise OSError(library.ZSTD_getErrorName(ctypes.c_size_t(awaited)).decode())
                is_full = given[2] == CHUNK
                yield ctypes.string_at(content, given[2])
        if awaited:
            raise EOFError("it ends in the middle of a frame")
    finally:
        library.ZSTD_freeDStream(context)


def compress(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yield one frame for `size` bytes, as the zstd command writes it. Ask `is_available` first."""
    import ctypes

    library, words, packed = _library(), ctypes.c_size_t * 3, ctypes.create_string_buffer(CHUNK)
    context = ctypes.c_void_p(library.ZSTD_createCStream())

    def step(function: Any, *more: Any) -> tuple[bytes, int]:
        given = words(ctypes.addressof(packed), CHUNK, 0)
        left = function(context, given, *more)
        if library.ZSTD_isError(ctypes.c_size_t(left)):
            raise OSError(library.ZSTD_getErrorName(ctypes.c_size_t(left)).decode())
        return ctypes.string_at(packed, given[2]), left

    try:
        library.ZSTD_initCStream(context, 3)
        if hasattr(library, "ZSTD_CCtx_setParameter"):  # since 1.4
            library.ZSTD_CCtx_setParameter(context, _CHECKSUM, 1)
            library.ZSTD_CCtx_setPledgedSrcSize(context, ctypes.c_ulonglong(size))
        for chunk in chunks:
            taken = words(ctypes.cast(ctypes.c_char_p(chunk), ctypes.c_void_p).value or 0, len(chunk), 0)
            while taken[2] < len(chunk):
                yield step(library.ZSTD_compressStream, taken)[0]
        left = 1
        while left:
            data, left = step(library.ZSTD_endStream)
            yield data
    finally:
        library.ZSTD_freeCStream(context)


def is_available() -> bool:
    """Say whether this machine can read Zstandard."""
    return _library() is not None


@functools.lru_cache(maxsize=None)
def _library() -> Any:
    for name in _LIBRARIES:
        with suppress(ImportError, OSError):
            import ctypes

            library = ctypes.CDLL(name)
            library.ZSTD_createDStream.restype = library.ZSTD_createCStream.restype = ctypes.c_void_p
            library.ZSTD_compressStream.restype = library.ZSTD_endStream.restype = ctypes.c_size_t
            library.ZSTD_decompressStream.restype = ctypes.c_size_t
            library.ZSTD_getErrorName.restype = ctypes.c_char_p
            return library
    return None
