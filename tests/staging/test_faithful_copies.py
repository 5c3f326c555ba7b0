"""Modes, shares, placeholders and the guard of --delete."""

import os
import stat
import subprocess
from pathlib import Path

import pytest

from jobkit.errors import UsageError
from jobkit.staging.cache import datasets
from jobkit.staging.pack import pack
from jobkit.staging.packs.reader import PIECE
from jobkit.staging.sync import SyncOptions, sync
from tests.support.cli import JOBKIT, jobkit
from tests.support.staging import POINTER, dataset, read_tree, write_tree, zip_bytes
from tests.support.waiting import wait_until

FILES = dataset(12)
DELETE = SyncOptions(delete=True)


@pytest.fixture
def source(tmp_path):
    return write_tree(tmp_path / "source", FILES)


def executables(folder):
    return {name for name in read_tree(folder) if Path(folder, name).stat().st_mode & stat.S_IXUSR}


def test_the_execute_bit_survives_a_sync_a_bucket_and_a_pack(bucket, tmp_path):
    tools = {"tool": b"#!/bin/sh\n", "empty": b"", "large": bytes(PIECE + 1)}
    source = write_tree(tmp_path / "source", {**tools, "plain": b"1"})
    sync(source, str(tmp_path / "earlier"))
    sync(source, bucket.url)
    for name in tools:
        Path(source, name).chmod(0o755)
    sync(source, bucket.url)
    packs = [pack(origin, str(tmp_path / f"pack{n}")).path for n, origin in enumerate([source, bucket.url])]
    for origin in (source, bucket.url, *packs):
        assert executables(sync(origin).path) == set(tools)
    assert executables(sync(source, str(tmp_path / "earlier")).path) == set(tools)


def test_a_cache_follows_the_mode_in_a_bucket(bucket, tmp_path):
    source = write_tree(tmp_path / "source", {"tool": b"1", "plain": b"2"})
    Path(source, "tool").chmod(0o755)
    sync(source, bucket.url)
    first = sync(bucket.url)
    Path(first.path, "tool").chmod(0o644)
    Path(first.path, "plain").chmod(0o755)
    first.release()
    second = sync(bucket.url)
    assert executables(second.path) == {"tool"}
    second.release()
    Path(source, "tool").chmod(0o644)
    assert sync(source, bucket.url).copied_files == 1
    assert not executables(sync(bucket.url).path)


def test_a_change_of_the_mode_alone_reaches_every_copy(s3_bucket, tmp_path):
    source, url = write_tree(tmp_path / "source", {"tool": b"1", "own": b"2"}), f"s3://{s3_bucket}"

    def copies():
        sync(source, f"{url}/first")
        sync(f"{url}/first", f"{url}/second")
        origins = [source, f"{url}/first", f"{url}/second"]
        return [sync(origin, str(tmp_path / f"copy{n}")).path for n, origin in enumerate(origins)]

    for copy in copies():
        Path(copy, "own").chmod(0o755)
    for mode, executable, secret in [
        (0o755, {"tool"}, set()),
        (0o644, set(), set()),
        (0o600, set(), {"tool"}),
    ]:
        Path(source, "tool").chmod(mode)
        assert [(executables(copy), private(copy)) for copy in copies()] == [
            ({"own", *executable}, secret)
        ] * 3


def test_a_git_lfs_pointer_is_not_uploaded(bucket, tmp_path):
    source = write_tree(tmp_path / "source", {"config.json": b"{}", "model.bin": POINTER})
    for options in (SyncOptions(), SyncOptions(dry_run=True)):
        with pytest.raises(UsageError, match=r"model\.bin is a git-lfs pointer"):
            sync(source, bucket.url, options)
    assert sync(source, bucket.url, SyncOptions(exclude=["*.bin"])).copied_files == 1


def private(folder):
    return {name for name in read_tree(folder) if not Path(folder, name).stat().st_mode & 0o077}


def test_a_private_file_stays_private_in_a_copy_a_bucket_and_a_pack(bucket, tmp_path):
    secret = {"key": b"1", "large": bytes(PIECE + 1)}
    source = write_tree(tmp_path / "source", {**secret, "plain": b"1"})
    sync(source, str(tmp_path / "earlier"))
    for name in secret:
        Path(source, name).chmod(0o600)
    assert private(sync(source, str(tmp_path / "earlier")).path) == set(secret)
    packed = pack(source, str(tmp_path / "pack")).path
    assert private(packed) == set(read_tree(packed))
    for number, origin in enumerate([source, sync(source, bucket.url).path, packed]):
        assert private(sync(origin, str(tmp_path / f"out{number}")).path) == set(secret)


@pytest.mark.parametrize("before", [(1, 2), None])
def test_another_number_of_shares_leaves_nothing_of_the_old_one(source, tmp_path, before):
    for split in (before, (1, 4)):
        path = sync(source, str(tmp_path / "node"), SyncOptions(split=split)).path
    assert sorted(read_tree(path)) == sorted(FILES)[1::4]


def test_shares_in_one_folder_make_the_whole_after_their_number_changes(source, tmp_path):
    for split in [(0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]:
        path = sync(source, str(tmp_path / "all"), SyncOptions(split=split)).path
    assert read_tree(path) == FILES


def test_placeholders_are_refused_by_name(source, tmp_path):
    Path(source, "weights").symlink_to("../blobs/1")
    with pytest.raises(UsageError, match=r"weights is a link to \.\./blobs/1"):
        sync(source)
    assert read_tree(sync(source, None, SyncOptions(exclude=["weights"])).path) == FILES
    clone = write_tree(tmp_path / "clone", {"data.zip": POINTER})
    with pytest.raises(UsageError, match=r"data\.zip is a git-lfs pointer"):
        sync(clone + "/data.zip", None, SyncOptions(extract=True))
    with pytest.raises(UsageError, match="git lfs pull"):
        pack(clone, str(tmp_path / "pack"))
    download = write_tree(tmp_path / "download", {"main.zip?dl=1": zip_bytes([("model.bin", POINTER)])})
    with pytest.raises(UsageError, match=r"'model\.bin' in .*main\.zip.* is a git-lfs pointer"):
        sync(download, None, SyncOptions(extract=True))


@pytest.mark.parametrize(
    ("files", "dest", "reason"),
    [
        (["me/notes"], "me", "home folder"),
        (["me/notes"], ".", "home folder"),
        (["project/.git/HEAD", "project/a.py"], "project", "git checkout"),
        (["work/project/.git", "work/project/a.py"], "work", "git checkout"),
        (["b/runs/job-abc234/run.json"], "b", "runs"),
        (["b/index/1", "b/runs/job-abc234/output/a"], "b/runs/job-abc234/output", "runs"),
    ],
)
def test_some_folders_are_never_emptied(source, tmp_path, monkeypatch, files, dest, reason):
    top = Path(write_tree(tmp_path / "top", dict.fromkeys(files, b"mine")))
    monkeypatch.setenv("HOME", str(top / "me"))
    with pytest.raises(UsageError, match=reason):
        sync(source, str(top / dest), DELETE)
    assert sorted(read_tree(top)) == sorted(files)


def test_inside_a_checkout_only_untracked_files_are_deleted(source, tmp_path):
    top = Path(write_tree(tmp_path / "top", {"src/kä.py": b"code", "data/.gitkeep": b"", "data/old": b"1"}))
    subprocess.run("git init -q && git add src data/.gitkeep", shell=True, cwd=top, check=True)
    with pytest.raises(UsageError, match=r"1 file that the git checkout tracks.*'kä\.py'"):
        sync(source, str(top / "src"), DELETE)
    assert read_tree(top / "src") == {"kä.py": b"code"}
    sync(source, str(top / "data"), SyncOptions(delete=True, exclude=(".gitkeep",)))
    assert read_tree(top / "data") == {**FILES, ".gitkeep": b""}


def test_a_file_beside_a_pack_is_refused_unless_it_is_litter_or_excluded(source, tmp_path):
    packed = str(tmp_path / "pack")
    pack(source, packed)
    write_tree(packed, {".DS_Store": b"", "labels.csv": b"1"})
    with pytest.raises(UsageError, match=r"'labels\.csv' lies beside it"):
        sync(packed, str(tmp_path / "out"))
    sync(packed, str(tmp_path / "out"), SyncOptions(exclude=("labels.csv",)))
    assert read_tree(tmp_path / "out") == FILES


def test_only_files_that_jobkit_did_not_put_there_need_a_confirmation(source, bucket, tmp_path):
    folder, asked = str(tmp_path / "out"), []
    for dest in (folder, bucket.url):
        sync(source, dest)
    os.unlink(os.path.join(source, min(FILES)))
    write_tree(folder, bucket.put({"mine": b"1", "too": b"2"}))
    for dest in (folder, bucket.url):
        assert sync(source, dest, DELETE, confirm=asked.append).deleted_files == 3
    assert ["2 files" in question for question in asked] == [True, True]


@pytest.mark.slow
def test_without_a_terminal_deleting_needs_yes(source, tmp_path):
    dest = write_tree(tmp_path / "out", {"mine": b"1"})
    refused = jobkit("sync-data", source, dest, "--delete", code=2, stdin=subprocess.DEVNULL)
    assert ("1 file" in refused.stderr, read_tree(dest)) == (True, {"mine": b"1"})
    jobkit("sync-data", source, dest, "--delete", "--yes")
    assert read_tree(dest) == FILES


@pytest.mark.slow
def test_a_dataset_is_held_for_the_shell_that_caught_its_path_and_for_what_that_started(source):
    script = 'DATA=$("$@" | tail -1); echo "$DATA"; read _; exec 3<&0; cat - "$DATA/x" <&3 2>&- &'
    command, root = ["bash", "-c", script, "bash", *JOBKIT, "sync-data", source], str(datasets.cache_root())
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        path = shell.stdout.readline().decode().strip()
        assert not datasets.prune(root).removed
        shell.stdin.write(b"go on\n")
        shell.wait()
        wait_until(lambda: not list(Path(path).parents[1].glob("*.caller-*")))
        assert not datasets.prune(root).removed
        assert read_tree(path) == FILES
    wait_until(lambda: datasets.prune(root).removed)
