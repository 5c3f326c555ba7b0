"""Each call of mox.file, on a bucket, on a folder that stands for one, and on the run's output URL."""

import glob
import os
import pickle
import shutil

import pytest

from jobkit.compat.moxing import file as mox
from jobkit.compat.urls import resolve
from jobkit.errors import UsageError
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.stores import new_bucket_url, read_tree, write_tree

pytestmark = pytest.mark.container

TREE = {"a.txt": b"one", "d/b.txt": b"two", "d/e/数据 1.bin": b"\0\1"}


@pytest.fixture
def filled(remote, tmp_path):
    write_tree(tmp_path / "tree", TREE)
    mox.copy_parallel(src_url=str(tmp_path / "tree"), dst_url=remote, threads=4, is_processing=False)
    return remote


def test_without_keys_a_scripts_own_s3_url_is_not_looked_for_on_aws():
    with pytest.raises(UsageError, match="No keys were found for s3://"):
        resolve("s3://old-lab/data")  # sends no request


def test_copies_merge_and_take_either_shape(filled, tmp_path):
    write_tree(tmp_path / "back", {"own": b"kept", "a.txt": b"old"})
    mox.copy_parallel(filled, tmp_path / "back")
    assert read_tree(tmp_path / "back") == {**TREE, "own": b"kept"}

    mox.copy_parallel(filled + "/a.txt", tmp_path / "out/renamed")
    mox.copy(filled + "/d", tmp_path / "out/d")
    mox.copy(src_url=filled + "/a.txt", dst_url=filled + "/copy.txt")
    mox.copy_parallel(filled, tmp_path / "out/some", file_list=["copy.txt"])
    expected = {"renamed": b"one", "d/b.txt": b"two", "d/e/数据 1.bin": b"\0\1", "some/copy.txt": b"one"}
    assert read_tree(tmp_path / "out") == expected


def test_no_copy_deletes_what_its_source_has_lost(filled, tmp_path):
    mox.copy_parallel(filled, tmp_path / "back")
    (tmp_path / "tree/a.txt").unlink()
    mox.copy_parallel(tmp_path / "tree", filled)
    assert mox.exists(filled + "/a.txt")
    mox.remove(filled + "/a.txt")
    mox.copy_parallel(filled, tmp_path / "back")
    assert read_tree(tmp_path / "back") == TREE


def test_listing(filled):
    assert mox.list_directory(filled) == ["a.txt", "d"]
    assert mox.list_directory(filled + "/", remove_sep=False, skip_file=True) == ["d/"]
    assert mox.list_directory(filled, recursive=True) == ["a.txt", "d", "d/b.txt", "d/e", "d/e/数据 1.bin"]
    assert mox.list_directory(filled, recursive=True, skip_dir=True) == sorted(TREE)
    assert list(mox.walk(filled + "/d")) == [
        (filled + "/d", ["e"], ["b.txt"]),
        (filled + "/d/e", [], ["数据 1.bin"]),
    ]
    assert [(entry.name, entry.is_dir()) for entry in mox.scan_dir(filled)] == [("a.txt", False), ("d", True)]
    assert mox.glob(filled + "/*/*.txt") == [filled + "/d/b.txt"]
    assert (mox.get_size(filled), mox.get_size(filled, recursive=True)) == (0, 8)
    status = mox.stat(filled + "/a.txt")
    assert (status.length, status.is_directory, status.mtime_nsec > 1e18) == (3, False, True)
    assert [mox.exists(filled + name) for name in ("/d", "/d/", "/a.txt", "/a")] == [True, True, True, False]
    assert (mox.is_directory(filled + "/d"), mox.is_directory(filled + "/a.txt")) == (True, False)


def test_folders_are_made_renamed_and_removed(filled, tmp_path):
    mox.make_dirs(filled + "/x/y")
    mox.mk_dir(filled + "/x/y/z")
    assert mox.list_directory(filled + "/x", recursive=True) == ["y", "y/z"]
    with pytest.raises(OSError, match="parent"):
        mox.mk_dir(filled + "/no/parent")
    with pytest.raises(mox.MoxFileNameDuplicateException):
        mox.make_dirs(filled + "/a.txt")

    mox.remove(filled + "/d")
    mox.rename(filled + "/d", filled + "/moved")
    mox.rename(src_url=filled + "/a.txt", dst_url=tmp_path / "a")
    mox.remove(filled + "/x", recursive=True)
    assert mox.list_directory(filled) == ["moved"]
    assert (mox.read(filled + "/moved/b.txt"), (tmp_path / "a").read_bytes()) == ("two", b"one")
    with pytest.raises(OSError, match="inside"):
        mox.rename(filled + "/moved", filled + "/moved/deeper")


def test_a_missing_source_raises_and_an_empty_prefix_makes_the_folder(filled, tmp_path):
    for call in (
        mox.stat,
        mox.read,
        mox.list_directory,
        lambda url: mox.copy_parallel(url, tmp_path / "new"),
    ):
        with pytest.raises(mox.MoxFileNotExistsException):
            call(filled + "/missing")
    assert not (tmp_path / "new").exists()
    if "/run/output/" not in filled:  # anywhere else, it may be a mistyped folder of weights
        with pytest.raises(mox.MoxFileNotExistsException, match="make it first"):
            mox.copy_parallel(filled + "/fresh/", tmp_path / "new")
        mox.make_dirs(filled + "/fresh/")
    mox.copy_parallel(filled + "/fresh/", tmp_path / "new")
    assert os.listdir(tmp_path / "new") == []


def test_the_output_may_be_empty_and_the_data_may_not(remote, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "sys.argv", ["train.py", f"--train_url={remote}/out", "--data_url", f"{remote}/typo/"]
    )
    mox.copy_parallel(remote + "/out", tmp_path / "train")
    assert os.listdir(tmp_path / "train") == []
    with pytest.raises(mox.MoxFileNotExistsException):
        mox.copy_parallel(remote + "/typo/", tmp_path / "data")


def test_file_objects(remote):
    url = remote + "/notes.txt"
    mox.write(url, "你好\r\n")
    mox.append(url, b"two\n", binary=True)
    with mox.File(url, "a") as file:
        file.write("three\n")
        assert mox.read(url) == "你好\r\ntwo\n"
        file.flush()
        assert mox.read(url).endswith("three\n")
    with mox.File(url, "rb+") as file:
        file.seek(8)
        file.write(b"TWO")
        assert (file.tell(), file.size()) == (11, 18)
    with mox.File(url, "r") as file:
        assert (file.readline(), list(file), file.size()) == ("你好\n", ["TWO\n", "three\n"], 18)
    mox.write(url, b"", binary=True)
    assert mox.read(url, binary=True) == b""


def test_a_save_that_fails_midway_leaves_the_old_checkpoint(remote):
    mox.write(remote + "/best.ckpt", "whole")
    with pytest.raises(MemoryError), mox.File(remote + "/best.ckpt", "wb") as file:
        file.write(b"ha")
        file.flush()
        raise MemoryError
    with pytest.raises(MemoryError), mox.File(remote + "/log", "w") as file:
        file.write("last words")
        raise MemoryError
    assert (mox.read(remote + "/best.ckpt"), mox.read(remote + "/log")) == ("whole", "last words")


def test_shift(filled, tmp_path):
    mox.shift("os", "mox")
    os.makedirs(filled + "/p/q")
    os.mkdir(filled + "/p/r")
    with open(filled + "/p/state", "wb") as file:
        pickle.dump([1, 2], file)
    os.rename(filled + "/p/state", filled + "/p/q/state")
    with open(filled + "/p/q/state", "rb") as file:
        assert pickle.load(file) == [1, 2]
    assert os.listdir(filled + "/p") == ["q", "r"]
    assert os.stat(filled + "/a.txt").st_size == os.path.getsize(filled + "/a.txt") == 3
    assert (os.path.isdir(filled), os.path.isfile(filled), os.path.exists(filled + "/no")) == (
        True,
        False,
        False,
    )
    assert glob.glob(filled + "/**/*.txt", recursive=True) == [filled + "/a.txt", filled + "/d/b.txt"]
    with os.scandir(filled + "/d") as entries:
        assert [entry.name for entry in entries] == ["b.txt", "e"]
    assert next(os.walk(filled)) == (filled, ["d", "p"], ["a.txt"])
    shutil.copytree(filled + "/d", str(tmp_path / "d"), ignore=shutil.ignore_patterns("e"))
    shutil.copyfile(filled + "/a.txt", str(tmp_path / "d/a"))
    shutil.copytree(str(tmp_path / "d"), str(tmp_path / "local"))
    assert read_tree(tmp_path / "local") == {"b.txt": b"two", "a": b"one"}
    shutil.rmtree(filled + "/p")
    os.remove(filled + "/a.txt")
    assert os.listdir(filled) == ["d"]
    with pytest.raises(FileNotFoundError):
        os.stat(filled + "/a.txt")
    mox.shift("mox", "os")
    assert not os.path.exists(filled)


def test_set_auth_opens_a_store_and_wrong_keys_give_its_answer(minio):
    url = new_bucket_url(minio, "obs") + "/a"
    with pytest.raises(mox.MoxFileException, match="url_map"):
        mox.exists(url)
    mox.set_auth(ak=ACCESS_KEY, sk=SECRET_KEY, server="127.0.0.1", port=minio.port, is_secure=False)
    mox.set_auth(retry=3, path_style=True)
    mox.write(url, "text")
    assert mox.read(url) == "text"
    mox.set_auth(sk="a-wrong-dummy-key")
    with pytest.raises(mox.MoxFileRespException) as refusal:
        mox.write(url, "other")
    assert refusal.value.resp.status == 403


def test_url_map_takes_the_longest_whole_prefix_of_either_scheme(in_job, tmp_path):
    write_tree(tmp_path, {"all/data-2/x": b"general", "special/x": b"special"})
    in_job(url_map={"obs://lab": str(tmp_path / "all"), "s3://lab/data": str(tmp_path / "special")})
    assert (mox.read("obs://lab/data/x"), mox.read("s3://lab/data-2/x")) == ("special", "general")
