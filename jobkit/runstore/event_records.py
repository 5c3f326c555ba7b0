"""Reads the scalars in TensorBoard's event files and MindSpore's summary files, on a node or from the bucket.

Both hold length-prefixed protobuf messages. A container may have no protobuf, and few fields are needed.
"""

from __future__ import annotations

import math
import os
import posixpath
import struct
from typing import Any, BinaryIO, Dict, Iterator, List, NamedTuple

_HEADER = struct.Struct("<QI")  # a record's length and that length's checksum
_CHECKSUM_BYTES = 4
_LARGEST_RECORD = 1 << 20  # larger ones hold graphs and pictures
# The numbers of the fields of Event, Summary, Summary.Value, SummaryMetadata, its PluginData, and TensorProto.
_WALL_TIME, _STEP, _SUMMARY = 1, 2, 5
_VALUE = 1
_TAG, _SIMPLE_VALUE, _TENSOR, _METADATA = 1, 2, 8, 9
_MINDSPORE_VALUE = 3
_PLUGIN_DATA = _PLUGIN_NAME = 1
_TYPE, _SHAPE, _CONTENT = 1, 2, 4
# By a tensor's type: the format of its raw content, and the field that holds the number otherwise.
_TENSOR_TYPES = {1: ("<f", 5), 2: ("<d", 6), 3: ("<i", 7), 9: ("<q", 10), 10: ("<?", 11), 19: ("<e", 13)}

_Message = Dict[int, List[Any]]


class Scalar(NamedTuple):
    """One value in an event file."""

    time: float
    step: int
    tag: str
    value: float | None  # None stands for NaN or infinity


def is_tensorboard_file(path: str) -> bool:
    """Whether TensorBoard would read a file of this name."""
    return "tfevents" in posixpath.basename(path) and not path.endswith(".profile-empty")


def is_event_file(path: str) -> bool:
    """Whether it is TensorBoard's, or that of MindSpore's SummaryCollector or SummaryRecord."""
    return is_tensorboard_file(path) or _is_summary_file(path)


def is_named(metric: str, folder: str, tag: str) -> bool:
    """Whether a metric's name means this tag: by itself, or after the last of the folders that its file is in."""
    return metric.endswith(tag) and f"/{folder}/{tag}".endswith(f"/{metric}")


def read_scalars(file: BinaryIO, name: str) -> Iterator[Scalar]:
    """Read on to the last whole record and leave the file there, since it may still be growing."""
    from_mindspore = _is_summary_file(name)
    for record in _records(file):
        try:
            scalars = list(_scalars_in(record, from_mindspore))
        except (IndexError, ValueError, TypeError, AttributeError, struct.error):  # a damaged record
            continue
        yield from scalars


def _is_summary_file(path: str) -> bool:
    return ".out.events.summary." in posixpath.basename(path) and not path.endswith(("_lineage", "_explain"))


def _records(file: BinaryIO) -> Iterator[bytes]:
    """Checksums are not checked: in pure Python, and with the pictures, that takes minutes."""
    start = file.tell()
    while True:
        header = file.read(_HEADER.size)
        length = _HEADER.unpack(header)[0] if len(header) == _HEADER.size else 0
        if not 0 < length < 1 << 31:  # the end, or damage, since no message is that large
            break
        if length > _LARGEST_RECORD:
            file.seek(length + _CHECKSUM_BYTES, os.SEEK_CUR)
        else:
            record = file.read(length + _CHECKSUM_BYTES)
            if len(record) < length + _CHECKSUM_BYTES:
                break
            yield record[:length]
        start += _HEADER.size + length + _CHECKSUM_BYTES
    file.seek(start)


def _scalars_in(record: bytes, from_mindspore: bool) -> Iterator[Scalar]:
    event = _parse(record)
    time = struct.unpack("<d", _last(event, _WALL_TIME, bytes(8)))[0]
    step = _signed(_last(event, _STEP, 0))
    simple = _MINDSPORE_VALUE if from_mindspore else _SIMPLE_VALUE
    for entry in map(_parse, _parse(_last(event, _SUMMARY)).get(_VALUE, ())):
        if simple in entry:
            value = struct.unpack("<f", entry[simple][-1])[0]
        else:
            value = None if from_mindspore else _tensor_scalar(entry)
        if value is not None:
            tag = _last(entry, _TAG).decode("utf-8", "replace")
            tag = tag[: -len("/auto")] if from_mindspore and tag.endswith("/auto") else tag
            if (tag, value) != ("hp_metric", -1):  # Lightning's placeholder
                # All the digits that 32 bits hold.
                yield Scalar(time, step, tag, float(f"{value:.7g}") if math.isfinite(value) else None)


def _tensor_scalar(entry: _Message) -> float | None:
    """TensorFlow 2 and Keras write a scalar as a tensor with no dimensions."""
    tensor = _parse(_last(entry, _TENSOR))
    plugin = _last(_parse(_last(_parse(_last(entry, _METADATA)), _PLUGIN_DATA)), _PLUGIN_NAME)
    if (
        _last(tensor, _TYPE, 0) not in _TENSOR_TYPES
        or _last(tensor, _SHAPE)
        or plugin not in (b"", b"scalars")
    ):
        return None
    form, field = _TENSOR_TYPES[_last(tensor, _TYPE)]
    data = _last(tensor, _CONTENT) or _last(tensor, field, bytes(8))
    if not _last(tensor, _CONTENT) and form not in ("<f", "<d"):
        data = _varint(data, 0)[0].to_bytes(8, "little")
    return float(struct.unpack_from(form, data)[0])


def _parse(data: bytes) -> _Message:
    """Each field's values by its number: an int for a varint, and else its bytes."""
    message: _Message = {}
    offset = 0
    while offset < len(data):
        key, offset = _varint(data, offset)
        value: int | bytes
        if key & 7 == 0:
            value, offset = _varint(data, offset)
        else:
            length, offset = _varint(data, offset) if key & 7 == 2 else (8 if key & 7 == 1 else 4, offset)
            value, offset = data[offset : offset + length], offset + length
        message.setdefault(key >> 3, []).append(value)
    if offset > len(data):
        raise ValueError("a field is cut short")
    return message


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    if data[offset] < 0x80:
        return data[offset], offset + 1
    number = 0
    for place, byte in enumerate(data[offset : offset + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number & (1 << 64) - 1, offset + place + 1
    raise ValueError("a number has no end")


def _last(message: _Message, field: int, default: Any = b"") -> Any:
    return message[field][-1] if field in message else default


def _signed(number: int) -> int:
    return number - (number >> 63 << 64)
