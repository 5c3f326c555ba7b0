"""Folders of files as dicts, and archives of them."""

import io
import os
import random
import tarfile
import warnings
import zipfile
from pathlib import Path

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 1234567\n" % (b"ab" * 32)


def write_tree(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return str(folder)


def read_tree(folder):
    """Every file, hidden ones too."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def noise(size, seed=0):
    return random.Random(seed).getrandbits(8 * size).to_bytes(size, "little") if size else b""


def dataset(files, size=100, seed=0):
    return {f"class{n % 4}/{n:05d}.bin": noise(size, f"{seed}-{n}") for n in range(files)}


def rewrite_keeping_times(path, content):
    before = os.stat(path)
    assert len(content) == before.st_size
    while os.stat(path).st_ctime_ns == before.st_ctime_ns:  # the kernel's clock moves in ticks
        Path(path).write_bytes(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def tar_bytes(members, compression="", **options):
    """Members are (name, content), or (name, link type, target)."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:" + compression, **options) as archive:
        for name, *rest in members:
            member = tarfile.TarInfo(name)
            if len(rest) == 2:
                member.type, member.linkname = rest
                archive.addfile(member)
            else:
                member.size = len(rest[0])
                archive.addfile(member, io.BytesIO(rest[0]))
    return buffer.getvalue()


def zip_bytes(members):
    """Members are (name, content) or (name, content, mode). A name in bytes is stored with no UTF-8 flag."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about duplicate names
        for name, content, *mode in members:
            member = _RawName(name.decode("cp437")) if isinstance(name, bytes) else zipfile.ZipInfo(name)
            member.create_system = 3 if mode or not isinstance(name, bytes) else 0  # Unix, or Windows
            member.external_attr = mode[0] << 16 if mode else 0
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


class _RawName(zipfile.ZipInfo):
    def _encodeFilenameFlags(self):
        return self.filename.encode("cp437"), self.flag_bits & ~0x800  # Python 3.15 presets the UTF-8 flag
