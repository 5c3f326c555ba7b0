"""Addresses, checksums, thread pools and what is particular to folders."""

import errno
import hashlib
import os
import subprocess
import sys
import threading
import time
import zlib

import pytest

from jobkit import system
from jobkit.errors import ChangedError, NotFoundError, StorageError, UsageError
from jobkit.storage.api import Storage
from jobkit.storage.digest import combine_crc32
from jobkit.storage.location import join, parse
from jobkit.storage.pool import Pool, check_cancelled
from jobkit.storage.store import ObjectInfo
from jobkit.storage.transfer import download_many
from tests.support.programs import ROOT
from tests.support.stores import MIB, noise, read_tree, write_tree

pytestmark = pytest.mark.container


def test_addresses_are_taken_literally(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse("OBS://lab/a b/q?x#y%20").url == "obs://lab/a b/q?x#y%20"
    assert parse("s3://lab").prefix == ""
    assert parse("data/").url == f"file://{tmp_path}/data/"
    assert parse("file:///a/b").path == parse("/a/b").path
    assert join("s3://lab/", "a/", "", "b") == "s3://lab/a/b"


@pytest.mark.parametrize("url", ["gs://lab/a", "s3://", "s3:///a", "obs://a b/c", ""])
def test_a_bad_address_is_a_usage_error(url):
    with pytest.raises(UsageError):
        parse(url)


def test_crcs_of_pieces_combine_into_that_of_the_whole():
    pieces = [noise(size, seed) for seed, size in enumerate([1, 0, 70_000, 3, MIB])]
    assert combine_crc32((zlib.crc32(piece), len(piece)) for piece in pieces) == zlib.crc32(b"".join(pieces))


def test_the_first_error_cancels_nested_tasks():
    started = threading.Event()

    def spin():
        started.set()
        while True:
            check_cancelled()
            time.sleep(0.01)

    def nest():
        with Pool(1) as inner:
            inner.submit(spin)

    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError), Pool(2) as pool:
        pool.submit(nest)
        pool.submit(lambda: started.wait() / 0)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_a_rewrite_with_the_same_size_and_time_is_a_new_version(tmp_path):
    path = tmp_path / "best.ckpt"
    path.write_bytes(b"old")
    status, before = path.stat(), Storage().stat(str(path))
    time.sleep(0.02)  # file times move in ticks
    path.write_bytes(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert Storage().stat(str(path)).version != before.version


def test_listing_follows_links_and_passes_over_what_is_no_file(tmp_path):
    write_tree(tmp_path, {"real/a": b"a", os.fsdecode(b"data/\xd5\x5c"): b"gbk"})
    data = tmp_path / "data"
    (data / "linked").symlink_to(tmp_path / "real")
    (data / "broken").symlink_to(tmp_path / "nowhere")
    (data / "empty").mkdir()
    os.mkfifo(data / "pipe")
    keys = [os.fsencode(info.key) for info in Storage().list(str(data), markers=True)]
    assert keys == [b"broken", b"empty/", b"linked/a", b"\xd5\x5c"]
    assert "broken" not in [info.key for info in Storage().list(str(data))]
    with pytest.raises(NotFoundError):
        Storage().read_bytes(str(data / "pipe"))
    (data / "loop").symlink_to(data)
    with pytest.raises(StorageError, match="loop"):
        list(Storage().list(str(data)))
    assert Storage().delete_folder(str(data))
    assert read_tree(tmp_path) == {"real/a": b"a"}


def test_a_reader_sees_only_whole_versions(tmp_path):
    storage, url, versions = Storage(), str(tmp_path / "status"), [b"a" * 300_000, b"b" * 200_000]
    storage.write_bytes(url, versions[0])
    writer = threading.Thread(target=lambda: [storage.write_bytes(url, data) for data in versions * 10])
    writer.start()
    while writer.is_alive():
        assert storage.read_bytes(url) in versions
        assert [info.key for info in storage.list(str(tmp_path))] == ["status"]


def test_an_upload_survives_the_deletion_of_its_file(tmp_path):
    source, data = tmp_path / "a", noise(17 * MIB)
    source.write_bytes(data)
    stored = Storage().upload_file(
        source, str(tmp_path / "b"), on_bytes=lambda _: source.exists() and source.unlink()
    )
    assert stored.sha256 == hashlib.sha256(data).hexdigest()
    assert read_tree(tmp_path) == {"b": data}


def test_before_publish_can_call_an_upload_off(tmp_path):
    write_tree(tmp_path, {"a": noise(9 * MIB)})
    with pytest.raises(ZeroDivisionError):
        Storage().upload_file(tmp_path / "a", str(tmp_path / "b"), before_publish=lambda: 1 / 0)
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize(
    "key", ["../x", "d/../../x", "/x", "d//x", "./x", "d/..", "a\0b", "", "out/x", "out/d/"]
)
def test_no_key_is_written_outside_the_destination(tmp_path, key):
    write_tree(tmp_path, {"source/out/x": b"", "x": b"", "source/d/x": b""})
    for name in ("dest", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "dest/out").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(StorageError, match=r"cannot be a file|outside"):
        download_many(Storage(), str(tmp_path / "source"), [ObjectInfo(key, 0, "", 0)], tmp_path / "dest")
    assert os.listdir(tmp_path / "elsewhere") == []
    assert os.listdir(tmp_path / "dest") == ["out"]


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_a_file_replaced_since_the_listing_is_refused(tmp_path, size):
    write_tree(tmp_path, {"source/a": noise(size)})
    storage, source = Storage(), str(tmp_path / "source")
    listed = list(storage.list(source))
    storage.write_bytes(f"{source}/a", noise(size, seed=1))
    with pytest.raises(ChangedError):
        download_many(storage, source, listed, tmp_path / "dest")
    assert os.listdir(tmp_path / "dest") == []


@pytest.mark.parametrize("size", [10, 9 * MIB])
def test_a_full_disk_stops_at_once_and_leaves_no_partial_file(tmp_path, monkeypatch, size):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_tree(tmp_path, {"source/a": noise(size)})
    storage, source = Storage(), str(tmp_path / "source")
    monkeypatch.setattr(system, "pwrite", full)
    with pytest.raises(StorageError, match=r"dest/a: No space left.*Free some"):
        download_many(storage, source, storage.list(source), tmp_path / "dest", work_dir=tmp_path / "work")
    assert list(read_tree(tmp_path)) == ["source/a"]


def test_importing_storage_loads_nothing_heavy():
    script = "import sys, jobkit.storage.transfer, jobkit.storage.drivers.direct; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-S", "-c", script], cwd=ROOT, text=True).split()
    assert not {"boto3", "obs", "ssl", "email", "http", "xml", "multiprocessing", "subprocess"} & set(loaded)
