"""Reads a compressed range of a file, and compresses other bytes in the way that it was compressed."""

from __future__ import annotations

import io
import os
import struct
import zlib
from contextlib import suppress
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from jobkit.staging.archives import zstd
from jobkit.storage import disk

_INPUT_BYTES = 1 << 17
_SAMPLE_BYTES = 2 << 20
USUAL_LEVELS = (6, 9, 1, 3, 5, 4, 2, 7, 8, 0)


class Codec(NamedTuple):
    """A way to compress, with objects like those of zlib, bz2 and lzma."""

    decoder: Callable[[], Any]
    encoder: Callable[[int], Any]  # takes a level
    levels: Sequence[int] = USUAL_LEVELS  # the likeliest first
    error: type[Exception] = OSError


def deflate(window_bits: int = -15, levels: Sequence[int] = USUAL_LEVELS) -> Codec:
    """As in gzip and zip, or with positive `window_bits` as zlib and joblib write it."""
    return Codec(
        lambda: zlib.decompressobj(window_bits),
        lambda level: zlib.compressobj(level, zlib.DEFLATED, window_bits),
        levels,
        zlib.error,
    )


def bzip2(head: bytes) -> Codec:
    """`head` is the start of the stream, which states its level."""
    import bz2

    return Codec(bz2.BZ2Decompressor, bz2.BZ2Compressor, [head[3] - ord("0")])


def xz(head: bytes) -> Codec:
    """The formats .xz and .lzma. `head` is the start of the stream, which names its checksum."""
    import lzma

    form, check = (lzma.FORMAT_XZ, head[7]) if head[0] == 0xFD else (lzma.FORMAT_ALONE, -1)
    return Codec(
        lzma.LZMADecompressor, lambda level: lzma.LZMACompressor(form, check, level), error=lzma.LZMAError
    )


def zipped_lzma(head: bytes) -> Codec:
    """A zip's member states its settings in nine bytes before the stream."""
    import lzma

    bits, size = struct.unpack("<BI", head[4:9])
    own = {"id": lzma.FILTER_LZMA1, "lc": bits % 9, "lp": bits // 9 % 5, "pb": bits // 45, "dict_size": size}
    return Codec(
        lambda: lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=[own]),
        lambda level: lzma.LZMACompressor(lzma.FORMAT_RAW, filters=[own]),
        [0],
        lzma.LZMAError,
    )


class Stream:
    """A range of a file that holds another file as it is."""

    def __init__(self, fd: int, start: int, limit: int) -> None:
        self.fd, self.start, self.limit = fd, start, limit
        self.end = limit  # a compressed stream knows this and the next only once it has been read
        self.is_cut = False
        self.was_read = False

    def read(self) -> Iterator[bytes]:
        """Yield the content, as far as it can be read."""
        return disk.read_chunks(self.fd, self.start, self.limit - self.start)

    def level(self) -> int:
        """The level at which `pack` gives this stream's bytes again, if there is one."""
        return 0

    def pack(self, chunks: Iterable[bytes], size: int, level: int) -> Iterator[bytes]:
        """Yield a stream like this one with other content. One that was cut short does not come out whole."""
        return iter(chunks)


class Compressed(Stream):
    """A stream that Python's own modules can read."""

    def __init__(self, fd: int, start: int, limit: int, codec: Codec) -> None:
        super().__init__(fd, start, limit)
        self._codec = codec

    def read(self) -> Iterator[bytes]:
        given = 0
        try:
            for chunk in self._decode(self.limit):
                given += len(chunk)
                yield chunk
        except self._codec.error:  # the failed call has swallowed what came just before the damage
            with suppress(self._codec.error):
                for chunk in self._decode(self.end):
                    yield chunk[given:]
                    given = max(0, given - len(chunk))
        self.was_read = True

    def level(self) -> int:
        sample = b""
        for chunk in Compressed(self.fd, self.start, self.limit, self._codec).read():
            sample += chunk
            if len(sample) >= _SAMPLE_BYTES:
                break
        for level in self._codec.levels:
            encoder = self._codec.encoder(level)
            packed = encoder.compress(sample)
            if len(sample) < _SAMPLE_BYTES and not self.is_cut:
                packed += encoder.flush()
            if packed == b"".join(disk.read_chunks(self.fd, self.start, len(packed))):
                return level
        return self._codec.levels[0]

    def pack(self, chunks: Iterable[bytes], size: int, level: int) -> Iterator[bytes]:
        encoder = self._codec.encoder(level)
        yield from map(encoder.compress, chunks)
        if self.is_cut and self._codec.error is zlib.error:
            yield encoder.flush(zlib.Z_SYNC_FLUSH)
        else:
            yield encoder.flush()[: -1 if self.is_cut else None]

    def _decode(self, bytewise_from: int) -> Iterator[bytes]:
        decoder, self.end, self.is_cut = self._codec.decoder(), self.start, True
        while not decoder.eof:
            wanted = min(_INPUT_BYTES, max(1, bytewise_from - self.end), self.limit - self.end)
            data = rest = os.pread(self.fd, wanted, self.end)
            if not data:
                return
            while not decoder.eof:
                chunk = decoder.decompress(rest, disk.CHUNK)
                if chunk:
                    yield chunk
                rest = getattr(decoder, "unconsumed_tail", b"")
                if not rest and len(chunk) < disk.CHUNK:
                    break
            self.end += len(data) - len(decoder.unused_data)
        self.is_cut = False


class Zstandard(Stream):
    """All the frames of a file."""

    def read(self) -> Iterator[bytes]:
        self.is_cut = True
        with suppress(OSError, EOFError), io.FileIO(self.fd, closefd=False) as file:
            file.seek(self.start)
            yield from zstd.decompress(file, "")
            self.is_cut = False

    def pack(self, chunks: Iterable[bytes], size: int, level: int) -> Iterator[bytes]:
        held = b""
        for packed in filter(None, zstd.compress(chunks, size)):
            yield held
            held = packed
        yield held[: -1 if self.is_cut else None]
