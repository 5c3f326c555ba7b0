"""Finds the secrets in a file, and writes a copy of it with other bytes in their places."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import os
import re
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, Callable, Iterable, Iterator, Mapping, Sequence

from jobkit.agent.blanks import checksums
from jobkit.agent.blanks.compression import Stream
from jobkit.agent.blanks.containers import HEAD_BYTES, Content, is_container, open_container
from jobkit.agent.context import AttemptContext
from jobkit.agent.masking import MASK, WIDE_FORM
from jobkit.model.manifest import Blank, Layer
from jobkit.storage import disk
from jobkit.storage.faults import changed
from jobkit.storage.pool import check_cancelled

_TEXT_HEAD_BYTES = 8192
_EDGE_BYTES = 8 << 20  # settings lie before or after the tensors
_DEEPEST = 8  # a zip can be made to contain itself
_FEW = 4  # so many searches take less time than one that rules them all out
_RARE_RUN = 12  # weights hardly ever hold this many of the secrets' characters in a row
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")

OnBytes = Callable[[int], None]
Replace = Callable[[Blank, bytes, bool], bytes]  # takes the old bytes, and whether the file is text


def find_blanks(
    context: AttemptContext, path: str, name: str, on_bytes: OnBytes | None = None
) -> list[Blank]:
    """Say where the file at `path` holds secrets. `name` is what the user calls the file."""
    return _Search(context, name, on_bytes).in_file(path) if context.file_secrets else []


@contextmanager
def blanked_copy(
    context: AttemptContext,
    path: str,
    blanks: Sequence[Blank],
    *,
    stars: bool = False,
    on_bytes: OnBytes | None = None,
) -> Iterator[tuple[str, list[Blank]]]:
    """Give a file that is safe to store, and the blanks as they lie in it.

    Each secret gives way to a placeholder of its length, or with `stars` to *** if the file is text.
    """
    if not blanks:
        yield path, []
        return

    def hide(blank: Blank, secret: bytes, is_text: bool) -> bytes:
        return MASK if stars and is_text else _stand_in(blank, secret)

    with _scratch(context) as copy:
        yield copy, _Rewrite(context, hide, on_bytes).copy(path, copy, blanks)


def fill_blanks(context: AttemptContext, path: Path, blanks: Sequence[Blank], name: str) -> None:
    """Put this attempt's values of the secrets into a file that was stored with blanks."""
    if not blanks:
        return

    def fill(blank: Blank, placeholder: bytes, is_text: bool) -> bytes:
        value = context.file_secrets.get(blank.secret)
        if value and (is_text or len(value) == blank.length):
            return value
        context.notify(
            f"{name} was restored with a placeholder for {blank.secret}, which is no longer set or has "
            "another length now."
        )
        return placeholder

    filled = disk.temporary_name(str(path.parent))
    _Rewrite(context, fill, None).copy(str(path), filled, blanks)
    shutil.copymode(path, filled)
    os.replace(filled, path)


def scratch_file(context: AttemptContext) -> str:
    """A new path in the node's private folder."""
    context.workspace.control.mkdir(exist_ok=True)
    return disk.temporary_name(str(context.workspace.control))


class _Search:
    """Looks through all of a file if the script has been given a secret, and else only where that is cheap."""

    def __init__(self, context: AttemptContext, name: str, on_bytes: OnBytes | None) -> None:
        self._context, self._name, self._on_bytes = context, name, on_bytes
        self._finder = _Finder(context.file_secrets)

    def in_file(self, path: str, depth: int = 0) -> list[Blank]:
        thorough, inner, rewritten = self._context.script_has_secrets, [], []
        with open(path, "rb") as file:
            head, size = os.pread(file.fileno(), _TEXT_HEAD_BYTES, 0), os.fstat(file.fileno()).st_size
            is_text = _is_text(head) or _is_text_with_gaps(head)
            whole = thorough or is_text or size <= 2 * _EDGE_BYTES
            own = []
            for start, length in (
                [(0, size)] if whole else [(0, _EDGE_BYTES), (size - _EDGE_BYTES, _EDGE_BYTES)]
            ):
                chunks = _watched(disk.read_chunks(file.fileno(), start, length), self._on_bytes)
                own += self._finder.search(chunks, start)
            for number, stream in open_container(file).streams() if thorough and depth < _DEEPEST else ():
                found = self._in_stream(stream, depth)
                if found:
                    inner += _inside(Layer(number, stream.level()), found)
                    rewritten += [stream.start, stream.end]
        rewritten.sort()  # an offset inside a stream has an odd number of these bounds before it
        own = _moved(own, lambda at: None if bisect.bisect(rewritten, at) % 2 else at)
        if own and not is_text and not checksums.mender(path):
            self._context.notify(
                f"{self._name} holds the value of {own[0].secret}, which is stored as a placeholder. "
                "If its format has checksums, the stored file fails them until a restart fills it in. "
                "Keep the secret out of that file."
            )
        return own + inner

    def _in_stream(self, stream: Stream, depth: int) -> list[Blank]:
        chunks, head = _watched(stream.read(), self._on_bytes), b""
        for chunk in chunks:
            head += chunk
            if len(head) >= HEAD_BYTES:
                break
        content = itertools.chain([head], chunks)
        if not is_container(head):
            return self._finder.search(content)
        with _scratch(self._context, content) as path:
            return self.in_file(path, depth + 1)


class _Finder:
    """Searches bytes for all secrets at once."""

    def __init__(self, secrets: Mapping[str, bytes]) -> None:
        self._names = {value: name for name, value in reversed(list(secrets.items()))}
        self._values = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._values)))
        self._narrow = {value.replace(b"\0", b"") for value in self._values}
        self._is_wide = self._narrow != set(self._values)
        long = [value for value in self._narrow if len(value) >= _RARE_RUN]
        self._short, alphabet = self._narrow.difference(long), set(b"".join(long))
        self._classes = bytes(byte in alphabet for byte in range(256))
        self._run = b"\1" * min(map(len, long)) if len(long) > _FEW else b""

    def search(self, chunks: Iterable[bytes], start: int = 0) -> list[Blank]:
        offsets: dict[bytes, list[int]] = {}
        data = b""
        for chunk in itertools.chain(filter(None, chunks), [b""]):
            data += chunk
            settled = max(0, len(data) - len(self._values[0])) if chunk else len(data)
            done = settled
            for match in self._pattern.finditer(data) if self._holds_any(data) else ():
                if match.start() < settled:
                    offsets.setdefault(match.group(), []).append(start + match.start())
                    done = max(done, match.end())
            data, start = data[done:], start + done
        return [Blank(self._names[value], len(value), places) for value, places in offsets.items()]

    def _holds_any(self, data: bytes) -> bool:
        """Much quicker than the pattern. Without its zeros, a wide form is the narrow one."""
        data = data.translate(None, b"\0") if self._is_wide else data
        is_ruled_out = self._run and self._run not in data.translate(self._classes)
        return any(value in data for value in (self._short if is_ruled_out else self._narrow))


class _Rewrite:
    """Copies a file with other bytes in its blanks. A compressed stream that has some is compressed anew."""

    def __init__(self, context: AttemptContext, replace: Replace, on_bytes: OnBytes | None) -> None:
        self._context, self._replace, self._on_bytes = context, replace, on_bytes

    def copy(self, source: str, target: str, blanks: Sequence[Blank]) -> list[Blank]:
        """Return the blanks as they lie in the copy."""
        own = [blank for blank in blanks if not blank.within]
        inner = [blank for blank in blanks if blank.within]
        if not inner:
            return self._splice(source, target, own)
        if not own:
            return self._repack(source, target, inner, [])
        with _scratch(self._context) as spliced:
            return self._repack(spliced, target, inner, self._splice(source, spliced, own))

    def _splice(self, source: str, target: str, blanks: Sequence[Blank]) -> list[Blank]:
        moved: dict[str, Blank] = {}
        with open(source, "rb") as old, open(target, "wb") as new:
            is_text = _is_text(os.pread(old.fileno(), _TEXT_HEAD_BYTES, 0))
            for offset, index in sorted((at, n) for n, blank in enumerate(blanks) for at in blank.offsets):
                blank = blanks[index]
                _copy_up_to(old, new, offset)
                data = self._replace(blank, old.read(blank.length), is_text)
                moved.setdefault(blank.secret, Blank(blank.secret, len(data), [])).offsets.append(new.tell())
                new.write(data)
            shutil.copyfileobj(old, new, disk.CHUNK)
        checksums.mend(target, [offset for blank in moved.values() for offset in blank.offsets])
        return list(moved.values())

    def _repack(self, source: str, target: str, inner: Sequence[Blank], own: Sequence[Blank]) -> list[Blank]:
        by_stream: dict[int, list[Blank]] = {}
        for blank in inner:
            by_stream.setdefault(blank.within[0].number, []).append(blank)
        with open(source, "rb") as old, open(target, "wb") as new, ExitStack() as stack:
            packed = stack.enter_context(open(stack.enter_context(_scratch(self._context)), "w+b"))
            container, moved, renewed = open_container(old), [], {}
            edits: list[tuple[int, int, Iterable[bytes]]] = []
            for number, stream in container.streams():
                if number in by_stream:
                    start = packed.tell()
                    content, blanks = self._pack(stream, by_stream[number], packed)
                    renewed[number] = stream, content
                    moved += blanks
                    chunks = disk.read_chunks(packed.fileno(), start, content.packed_size)
                    edits.append((stream.start, stream.end, chunks))
            edits += [(edit.start, edit.end, [edit.data]) for edit in container.edits(renewed)]
            old.seek(0)
            ends, shifts = [0], [0]
            for start, end, data in sorted(edits, key=lambda edit: edit[:2]):
                _copy_up_to(old, new, start)
                new.writelines(data)
                ends.append(old.seek(end))
                shifts.append(new.tell() - end)
            shutil.copyfileobj(old, new, disk.CHUNK)
        return _moved(own, lambda at: at + shifts[bisect.bisect(ends, at) - 1]) + moved

    def _pack(self, stream: Stream, blanks: Sequence[Blank], packed: BinaryIO) -> tuple[Content, list[Blank]]:
        """Add a stream like this one, with its blanks replaced, to `packed`."""
        layer, start = blanks[0].within[0], packed.tell()
        content = _watched(stream.read(), self._on_bytes)
        with _scratch(self._context, content) as old, _scratch(self._context) as new:
            moved = self.copy(
                old, new, [dataclasses.replace(blank, within=blank.within[1:]) for blank in blanks]
            )
            with open(new, "rb") as file:
                size = os.path.getsize(new)
                chunks = _watched(disk.read_chunks(file.fileno(), 0, size), self._on_bytes)
                packed.writelines(stream.pack(chunks, size, layer.level))
                packed.flush()
                crc32 = disk.crc32_of(file.fileno(), 0, size)
                return Content(crc32, size, packed.tell() - start), _inside(layer, moved)


@contextmanager
def _scratch(context: AttemptContext, chunks: Iterable[bytes] = ()) -> Iterator[str]:
    path = scratch_file(context)
    try:
        with open(path, "wb") as file:
            file.writelines(chunks)
        yield path
    finally:
        disk.discard(path)


def _watched(chunks: Iterable[bytes], on_bytes: OnBytes | None) -> Iterator[bytes]:
    """Count a byte for each chunk, so that a flush does not take long work for a bucket that is silent."""
    for chunk in chunks:
        check_cancelled()
        if on_bytes and len(chunk) > disk.CHUNK // 16:
            on_bytes(1)
        yield chunk


def _copy_up_to(source: BinaryIO, target: BinaryIO, offset: int) -> None:
    while source.tell() < offset:
        if not target.write(source.read(min(disk.CHUNK, offset - source.tell()))):
            raise changed(source.name)


def _inside(layer: Layer, blanks: Sequence[Blank]) -> list[Blank]:
    return [dataclasses.replace(blank, within=[layer, *blank.within]) for blank in blanks]


def _moved(blanks: Sequence[Blank], move: Callable[[int], int | None]) -> list[Blank]:
    """The blanks at other offsets, less those that have none."""
    offsets = ([at for at in map(move, blank.offsets) if at is not None] for blank in blanks)
    return [dataclasses.replace(blank, offsets=places) for blank, places in zip(blanks, offsets) if places]


def _is_text(head: bytes) -> bool:
    return not (_CONTROL.search(head) or checksums.PICKLE.match(head) or head.startswith(b"%PDF"))


def _is_text_with_gaps(head: bytes) -> bool:
    """Whether this is like the output of `env -0`, or a log with a few stray bytes."""
    return 25 * len(_CONTROL.findall(head)) < len(head) and "\ufffd" not in head.decode(errors="replace")[:-1]


def _stand_in(blank: Blank, secret: bytes) -> bytes:
    """A placeholder is a plain word or number, so that JSON and YAML still parse."""
    name, is_wide, _ = blank.secret.partition(WIDE_FORM)
    word = re.sub(r"\W", "_", f"SECRET_{name}", flags=re.ASCII).encode().ljust(blank.length, b"_")
    if secret.replace(b"\0", b"").isdigit():
        word = b"1" * blank.length
    letters = iter(word)
    # The high bytes of wide characters stay, so that each is still a character.
    return bytes(byte if is_wide and byte <= 0x10 else next(letters) for byte in secret)
