"""Looks into a saved file: whether it was written to its end, and what it holds. Nothing is unpickled."""

from __future__ import annotations

import json
import os
import re
import struct
import zipfile
import zlib
from contextlib import suppress

from jobkit.agent.saves.parts import Content, Form
from jobkit.agent.shipping.log_formats import numbers

_LONGEST_HEADER = 100 << 20
_LONGEST_TEXT = 16 << 20
LONGEST_POINTER = 512
_MOST_MENTIONS = 1000
_EDGE_BYTES = 4096
_MINDSPORE_CRC_TRAILER = 17  # "crc_num" and ten bytes
# A protobuf record that opens with a tensor's name.
_MINDSPORE_START = re.compile(rb"\x0a[\x80-\xff]{0,9}[\x00-\x7f]\x0a[\x01-\x7f][\w.\-/]+\x12")
_OPTIMIZER = re.compile(
    rb"param_groups|optimizer|exp_avg|moments?\d?\.|adam_[mv]\.|global_step|learning_rate"
)
_BARE_TENSOR = re.compile(rb"\x80.ctorch\._utils\n_rebuild_tensor", re.DOTALL)
_MENTION_END = re.compile(rb"\.(?:ckpt|pth?(?:\.tar)?|safetensors)|checkpoint[-_]\d+|global_step_?\d+")
_NAME_TAIL = re.compile(rb"[\w=.+\-]*\Z")
_STEP_KEYS = ("global_step", "step", "iteration", "iter")
_EPOCH_KEYS = ("epoch", "last_epoch")


def examine(file: int, was_renamed: bool = False) -> Content:
    """Look into an open file. The content decides the format, since frameworks share suffixes."""
    status = os.fstat(file)
    content = Content(Form.UNKNOWN, status.st_size)
    head = os.pread(file, LONGEST_POINTER + 1, 0)
    index = text = b""  # the index is the part of a binary file that names what it holds
    if head.startswith(b"PK\x03\x04"):
        index = _examine_zip(file, content)
    elif head[8:10] == b'{"' and struct.unpack("<Q", head[:8])[0] < _LONGEST_HEADER:
        index = _examine_safetensors(file, content)
    elif _MINDSPORE_START.match(head):
        # A cut between two tensors leaves valid records, but MindSpore makes a finished file read-only.
        index = _examine_mindspore(file, content, finished=not status.st_mode & 0o222)
    elif re.match(rb"\x80[\x02-\x05]", head):
        if os.pread(file, 1, content.size - 1) == b".":
            content.form = Form.PLAUSIBLE
        index = os.pread(file, 1 << 20, 0)
    elif content.size <= _LONGEST_TEXT and b"\0" not in head:
        text = _examine_text(file, content)
    if was_renamed and content.size and content.form is Form.UNKNOWN:
        content.form = Form.WHOLE  # a writer gives a file its name only once it has finished it
    content.has_state = bool(_OPTIMIZER.search(index)) if index else None
    content.mentions = _mentions(index or text)
    return content


def edges(file: int, size: int) -> int:
    """A checksum of both ends of a file's first `size` bytes. It stays the same while the file only grows."""
    length = min(size, _EDGE_BYTES)
    return zlib.crc32(os.pread(file, length, 0) + os.pread(file, length, size - length))


def _examine_zip(file: int, content: Content) -> bytes:
    """As PyTorch, Lightning and NumPy write. A writer closes a zip properly even after an exception."""
    tail = os.pread(file, 1024, max(0, content.size - 1024))
    end = tail.rfind(b"PK\x05\x06")
    if end < 0 or end + 22 + int.from_bytes(tail[end + 20 : end + 22], "little") != len(tail):
        content.form = Form.TORN
        return b""
    content.form = Form.PLAUSIBLE
    content.records = int.from_bytes(tail[end + 10 : end + 12], "little")
    unreadable = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)
    with suppress(*unreadable), open(file, "rb", closefd=False) as stream, zipfile.ZipFile(stream) as archive:
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                with archive.open(name) as member:
                    pickled = member.read(_LONGEST_TEXT)
                content.is_tensor = bool(_BARE_TENSOR.match(pickled))
                return pickled
    return b""


def _examine_safetensors(file: int, content: Content) -> bytes:
    header = os.pread(file, struct.unpack("<Q", os.pread(file, 8, 0))[0], 8)
    try:
        ends = [
            item["data_offsets"][1] for name, item in json.loads(header).items() if name != "__metadata__"
        ]
        fits = 8 + len(header) + max(ends, default=0) <= content.size
    except (ValueError, LookupError, TypeError):
        fits = False
    content.form = Form.WHOLE if fits else Form.TORN
    return header


def _examine_mindspore(file: int, content: Content, finished: bool) -> bytes:
    offset, names = 0, []
    while offset < content.size:
        head = os.pread(file, 140, offset)
        if head.startswith(b"crc_num"):
            offset += _MINDSPORE_CRC_TRAILER
            break
        digits = next((index for index in range(1, min(11, len(head))) if head[index] < 0x80), None)
        if head[:1] != b"\x0a" or digits is None:
            break
        names.append(head.partition(b"\x12")[0])
        length = sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(head[1 : digits + 1]))
        offset += 1 + digits + length
    content.form = Form.TORN if offset != content.size else Form.WHOLE if finished else Form.UNKNOWN
    return b" ".join(names)


def _examine_text(file: int, content: Content) -> bytes:
    text = os.pread(file, content.size, 0)
    if content.size <= LONGEST_POINTER:
        content.text = text.decode("utf-8", "replace").strip()
    with suppress(ValueError, RecursionError):
        document = json.loads(text) if text.lstrip()[:1] in (b"{", b"[") else None
        if document is not None:
            content.form = Form.WHOLE
        if isinstance(document, dict):
            whole = {key: int(value) for key, value in document.items() if _is_whole_number(value)}
            content.step = next((whole[key] for key in _STEP_KEYS if key in whole), None)
            content.epoch = next((whole[key] for key in _EPOCH_KEYS if key in whole), None)
            _examine_history(document.get("log_history"), content)
    return text


def _examine_history(history: object, content: Content) -> None:
    """Trainer's state lists every line that it has logged, with its step."""
    names: set[str] = set()
    for line in history if isinstance(history, list) else ():
        if isinstance(line, dict):
            names.update(line)
            if line.get("step") == content.step:
                content.measured.update(numbers({name: str(line[name]) for name in line if name != "step"}))
    content.not_measured = sorted(names - {"step", *content.measured})


def _is_whole_number(value: object) -> bool:
    return type(value) is int or (isinstance(value, float) and value.is_integer())


def _mentions(data: bytes) -> list[str]:
    found: dict[bytes, None] = {}
    for match in _MENTION_END.finditer(data):
        before = _NAME_TAIL.search(data[max(0, match.start() - 120) : match.start()])
        found[(before.group() if before else b"") + match.group()] = None
        if len(found) == _MOST_MENTIONS:
            break
    return [name.decode() for name in found]
