"""Which objects a source has: as the store says now, or as a saved listing says. Neither fetches any data.

A saved listing is gzipped JSON lines: a header, batches of [key, size, version, time], and a pack's index in pieces.
It is written and read as a stream, so its size does not show in memory.
"""

from __future__ import annotations

import gzip
import hashlib
import itertools
import json
import os
import zlib
from typing import Any, Callable, Iterator

from jobkit.errors import CorruptError
from jobkit.model.records import FORMAT, refuse_newer
from jobkit.staging.packs.index import INDEX
from jobkit.storage.api import Storage
from jobkit.storage.disk import CHUNK
from jobkit.storage.location import join, parse
from jobkit.storage.store import ObjectInfo

BATCH = 1000


class Contents:
    """The objects of one source, before patterns and shares choose among them."""

    name: str | None  # of a source that is one file; None for a folder

    def objects(self) -> Iterator[ObjectInfo]:
        """Yield the objects and folder markers in byte order. Keys start at the source's folder."""
        raise NotImplementedError

    def pack_index(self, listed: ObjectInfo) -> Iterator[bytes]:
        """Yield, in pieces, the index that `objects` has listed."""
        raise NotImplementedError


class LiveContents(Contents):
    """What the store holds at this moment. With `extract`, one part of an archive brings the other parts."""

    def __init__(self, storage: Storage, source: str, extract: bool = False) -> None:
        self._storage, self._source, self._extract = storage, source, extract
        self._file = single_file(storage, source)
        self.name = self._file.key.rpartition("/")[2] if self._file else None

    def objects(self) -> Iterator[ObjectInfo]:
        if self._file is None:
            return self._storage.list(self._source, markers=True)
        file = self._file._replace(key=self.name or "")
        if not self._extract:
            return iter([file])
        from jobkit.staging.archives.parts import with_other_parts

        return iter(with_other_parts(self._storage, base_of(self._source, self.name), file))

    def pack_index(self, listed: ObjectInfo) -> Iterator[bytes]:
        with self._storage.open(join(self._source, INDEX), listed) as stream:
            yield from iter(lambda: stream.read(CHUNK), b"")


class SavedContents(Contents):
    """What a source held when `save` wrote the file at `path`. `origin` names that file in errors."""

    def __init__(self, path: str | os.PathLike[str], origin: str) -> None:
        self._path, self._origin = path, origin
        header = next(self._documents())
        refuse_newer(header["format"], origin)
        self.name = header["name"]

    def digest(self) -> str:
        """Return a name that two saved listings share only if they are equal."""
        digest = hashlib.sha256()
        with open(self._path, "rb") as file:
            for chunk in iter(lambda: file.read(CHUNK), b""):
                digest.update(chunk)
        return digest.hexdigest()

    def objects(self) -> Iterator[ObjectInfo]:
        for document in self._documents():
            yield from map(ObjectInfo._make, document.get("objects", ()))

    def pack_index(self, listed: ObjectInfo) -> Iterator[bytes]:
        return (document["index"].encode("latin-1") for document in self._documents() if "index" in document)

    def _documents(self) -> Iterator[dict[str, Any]]:
        try:
            with gzip.open(self._path, "rb") as file:
                yield json.loads(file.readline())
                yield from map(json.loads, file)
        except (OSError, EOFError, ValueError, zlib.error) as error:
            raise CorruptError(
                f"The listing {self._origin} is damaged ({error}). "
                "To list the inputs anew, resume the run with --refresh-inputs."
            ) from error


def save(contents: Contents, path: str | os.PathLike[str], on_objects: Callable[[int], None]) -> None:
    """Write a listing to a file. A pack's index goes with it, since packing again replaces that."""
    objects, index = contents.objects(), None
    # With no name or time in the gzip header, equal listings are equal files.
    with open(path, "wb") as raw, gzip.GzipFile("", "wb", 1, raw, mtime=0) as file:

        def write(**document: object) -> None:
            file.write(json.dumps(document, separators=(",", ":")).encode() + b"\n")

        write(format=FORMAT, name=contents.name)
        for batch in iter(lambda: list(itertools.islice(objects, BATCH)), []):
            write(objects=batch)
            index = next((info for info in batch if info.key == INDEX), index)
            on_objects(len(batch))
        for piece in contents.pack_index(index) if index and contents.name is None else ():
            write(index=piece.decode("latin-1"))


def base_of(source: str, name: str | None) -> str:
    """Return the URL that the keys of a source start from. It ends in a slash."""
    url = parse(source).url
    return url[: -len(name)] if name else url if url.endswith("/") else url + "/"


def single_file(storage: Storage, source: str) -> ObjectInfo | None:
    """Describe `source` if it is a file. Return None for a folder, or if nothing is there."""
    info = storage.stat(source)
    # Some tools mark a folder with an empty object of the same name.
    if info is not None and not info.size and next(storage.list(source), None) is not None:
        return None
    return info
