"""Secrets leave a file on its way to the bucket and return with it, and the file stays valid in between."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import struct
import subprocess
import tarfile
import zipfile
import zlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from jobkit.agent.blanks.files import blanked_copy, fill_blanks, find_blanks
from jobkit.agent.masking import script_has_secrets, secrets_in_files
from jobkit.staging.archives import zstd
from jobkit.storage.disk import CHUNK

pytestmark = pytest.mark.container

TOKEN = "tok_0123456789"
SETTINGS = {"token": TOKEN, "rate": 0.1}


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    monkeypatch.setenv("PIN", "7654321")
    notices = []
    return SimpleNamespace(
        file_secrets=secrets_in_files(["TOKEN", "PIN"]),
        script_has_secrets=True,
        workspace=SimpleNamespace(control=tmp_path / "control"),
        notices=notices,
        notify=notices.append,
        file=tmp_path / "file",
    )


def store(node, content, stars=False):
    node.file.write_bytes(content)
    found = find_blanks(node, str(node.file), "file")
    with blanked_copy(node, str(node.file), found, stars=stars) as (copy, blanks):
        stored = Path(copy).read_bytes()
    assert node.file.read_bytes() == content
    return stored, blanks


def restore(node, stored, blanks):
    node.file.write_bytes(stored)
    fill_blanks(node, node.file, blanks, "file")
    return node.file.read_bytes()


class Unseekable(io.BytesIO):
    """Makes zipfile put each CRC after its member, as PyTorch does."""

    def seek(self, *_):
        raise OSError


def zipped(stream, compression=zipfile.ZIP_STORED, first=None, zip64=False):
    with zipfile.ZipFile(stream, "w", compression) as archive:
        with archive.open("model/data.pkl", "w", force_zip64=zip64) as member:
            member.write(first or pickle.dumps(SETTINGS, 2))
        archive.writestr("model/data/0", bytes(range(256)))
        archive.writestr("model/note", bytes(1) + TOKEN.encode(), zipfile.ZIP_STORED)
    return stream.getvalue()


def unzipped(content, load=pickle.loads):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert archive.testzip() is None and TOKEN.encode() not in archive.read("model/note")
        return load(archive.read("model/data.pkl"))


def tarred(*contents):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for number, content in enumerate(contents):
            member = tarfile.TarInfo(str(number))
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def untarred(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        first, second = (archive.extractfile(member).read() for member in archive)
    assert unzipped(first) == json.loads(second)
    return json.loads(second)


def compressed(compress, decompress):
    return compress(PICKLED), lambda content: pickle.loads(decompress(content))


def wide(encoding):
    return ("\ufeff" + json.dumps(SETTINGS)).encode(encoding), json.loads


def safetensors():
    header = json.dumps({"__metadata__": SETTINGS}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(range(256))


PICKLED = (
    pickle.dumps(SETTINGS, 2) + " ".join(str(n * n) for n in range(3000)).encode()
)  # levels differ on it
DEFLATED = zipfile.ZIP_DEFLATED
FORMATS = {
    **{encoding: wide(encoding) for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")},
    **{
        f"gzip -{n}": compressed(lambda data, n=n: gzip.compress(data, n), gzip.decompress)
        for n in (0, 1, 6, 9)
    },
    "two gzips": compressed(lambda data: gzip.compress(data) * 2, gzip.decompress),
    "zlib": compressed(lambda data: zlib.compress(data, 3), zlib.decompress),
    "bzip2": compressed(bz2.compress, bz2.decompress),
    "xz": compressed(lambda data: lzma.compress(data, preset=1), lzma.decompress),
    "lzma": compressed(lambda data: lzma.compress(data, lzma.FORMAT_ALONE), lzma.decompress),
    "deflated zip": (zipped(io.BytesIO(), DEFLATED), unzipped),
    "deflated zip64": (zipped(io.BytesIO(), DEFLATED, zip64=True), unzipped),
    "deflated streamed zip": (zipped(Unseekable(), DEFLATED), unzipped),
    "deflated streamed zip64": (zipped(Unseekable(), DEFLATED, zip64=True), unzipped),
    "zip of bzip2": (zipped(io.BytesIO(), zipfile.ZIP_BZIP2), unzipped),
    "zip of lzma": (zipped(io.BytesIO(), zipfile.ZIP_LZMA), unzipped),
    "gzip in a zip": (
        zipped(io.BytesIO(), first=gzip.compress(PICKLED)),
        lambda content: unzipped(content, lambda inner: pickle.loads(gzip.decompress(inner))),
    ),
    "zip in a tar.gz": (
        gzip.compress(tarred(zipped(io.BytesIO(), DEFLATED), json.dumps(SETTINGS).encode())),
        untarred,
    ),
    "json": (json.dumps(SETTINGS).encode(), json.loads),
    "pickle": (pickle.dumps(SETTINGS, 4), pickle.loads),
    "zip": (zipped(io.BytesIO()), unzipped),
    "streamed zip": (zipped(Unseekable()), unzipped),
    "safetensors": (safetensors(), lambda content: json.loads(content[8:-256])["__metadata__"]),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_stored_file_still_loads_and_comes_back_byte_for_byte(node, kind):
    content, load = FORMATS[kind]
    stored, blanks = store(node, content)
    assert load(stored) == {"token": "SECRET_TOKEN__", "rate": 0.1}
    assert (restore(node, stored, blanks), node.notices) == (content, [])


def test_a_tensorboard_file_gets_the_checksum_that_tensorboard_would_write(node):
    header = bytes.fromhex("0e00000000000000c5e5693f")  # these checksums are from tensorboardX's writer
    content = header + TOKEN.encode() + bytes.fromhex("2a41e44c")
    expected = header + b"SECRET_TOKEN__" + bytes.fromhex("cd813aeb")
    stored, blanks = store(node, content * 2, stars=True)
    assert (stored, restore(node, stored, blanks)) == (expected * 2, content * 2)


def test_a_number_stays_a_number(node):
    assert json.loads(store(node, b'{"pin": 7654321}')[0]) == {"pin": 1111111}


@pytest.mark.parametrize("gap", [0, 1, 7, len(TOKEN)])
def test_a_secret_across_two_chunks_of_a_large_text_is_found(node, gap):
    content = b"x" * (CHUNK - gap) + f"{TOKEN}{TOKEN} 7654321\n".encode()
    stored, blanks = store(node, content, stars=True)
    assert stored == b"x" * (CHUNK - gap) + b"****** ***\n"
    assert restore(node, stored, blanks) == content


def test_variables_that_are_separated_by_zero_bytes_are_text_that_keeps_its_length(node):
    stored, _ = store(
        node, f"PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin\0TOKEN={TOKEN}\0".encode(), stars=True
    )
    assert stored.endswith(b"TOKEN=SECRET_TOKEN__\0")


def test_a_zip_past_its_old_limits_keeps_its_directory(node, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    content = zipped(io.BytesIO(), DEFLATED, zip64=True)
    stored, blanks = store(node, content)
    assert len(stored) != len(content) and b"PK\x06\x06" in stored
    assert (unzipped(stored)["token"], restore(node, stored, blanks)) == ("SECRET_TOKEN__", content)


def test_a_zip_that_lacks_its_directory_loses_its_secret(node):
    content = zipped(io.BytesIO(), DEFLATED).partition(b"PK\x01\x02")[0]
    stored, blanks = store(node, content)
    assert pickle.loads(zlib.decompressobj(-15).decompress(stored[44:]))["token"] == "SECRET_TOKEN__"
    assert TOKEN.encode() not in stored and restore(node, stored, blanks) == content


@pytest.mark.parametrize("appended", [b"", gzip.compress(TOKEN.encode())], ids=["growing", "continued"])
def test_a_compressed_log_that_was_never_closed_loses_its_secret_and_nothing_else(node, appended):
    writer = zlib.compressobj(wbits=31)
    content = writer.compress(f"key {TOKEN}\n".encode()) + writer.flush(zlib.Z_SYNC_FLUSH) + appended
    stored, blanks = store(node, content, stars=True)
    cut, start, rest = stored.partition(b"\0\0\xff\xff")
    reader = zlib.decompressobj(31)
    assert (reader.decompress(cut + start), reader.eof) == (b"key ***\n", False)
    assert gzip.decompress(rest) == b"***" * bool(appended)
    assert restore(node, stored, blanks) == content


def test_what_another_compressor_wrote_comes_back_with_the_same_content(node, tmp_path):
    (tmp_path / "args.pkl").write_bytes(PICKLED)
    stored, blanks = store(node, subprocess.check_output(["gzip", "-c", str(tmp_path / "args.pkl")]))
    assert pickle.loads(gzip.decompress(stored))["token"] == "SECRET_TOKEN__"
    assert gzip.decompress(restore(node, stored, blanks)) == PICKLED


@pytest.mark.skipif(not zstd.is_available(), reason="this machine has no libzstd")
def test_zstandard_loses_its_secret(node):
    content = b"".join(zstd.compress([PICKLED], len(PICKLED)))
    stored, blanks = store(node, content)
    assert pickle.loads(b"".join(zstd.decompress(io.BytesIO(stored), "")))["token"] == "SECRET_TOKEN__"
    assert restore(node, stored, blanks) == content


def test_the_middle_of_a_large_file_is_searched_if_the_script_has_a_secret(node):
    content = bytes(10 * CHUNK) + TOKEN.encode() + bytes(10 * CHUNK)
    assert store(node, content)[0].strip(b"\0") == b"SECRET_TOKEN__"
    node.script_has_secrets = False
    assert find_blanks(node, str(node.file), "file") == []


def test_storage_keys_count_as_the_scripts_secrets_only_if_it_gets_them(monkeypatch):
    keys = {"AWS_ACCESS_KEY_ID": "AKIA0123456789ABCDEF", "AWS_SECRET_ACCESS_KEY": "abcdef0123456789abcdef"}
    monkeypatch.setattr(os, "environ", keys)
    assert (script_has_secrets([]), script_has_secrets(["AWS_ACCESS_KEY_ID"])) == (False, True)
    keys["WANDB_API_KEY"] = "0123456789abcdef0123"
    assert script_has_secrets([])


def test_an_array_that_counts_upwards_holds_no_secret(node, monkeypatch):
    monkeypatch.setenv("PIN", "12345678")
    node.file_secrets = secrets_in_files(["PIN"])
    assert store(node, struct.pack("<512i", *range(512)))[1] == []


def test_an_unknown_format_loses_its_secret_too_and_comes_back_whole(node):
    content = bytes(range(8)) + TOKEN.encode()
    stored, blanks = store(node, content, stars=True)
    assert stored == content.replace(TOKEN.encode(), b"SECRET_TOKEN__")
    assert restore(node, stored, blanks) == content
    assert "holds the value of TOKEN" in node.notices[0]


def test_a_renewed_secret_fills_text_but_only_a_binary_blank_of_its_length(node):
    text, binary = store(node, FORMATS["json"][0]), store(node, FORMATS["pickle"][0])
    node.file_secrets["TOKEN"] = b"renewed"
    assert json.loads(restore(node, *text))["token"] == "renewed"
    assert restore(node, *binary) == binary[0]
    assert "placeholder for TOKEN" in node.notices[0]
