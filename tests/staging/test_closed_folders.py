"""A readable file in a folder that only its owner may enter is private wherever it is copied."""

import os

import pytest

from jobkit.client.submit.bundle import build_bundle
from jobkit.staging.sync import SyncOptions, sync
from jobkit.storage.api import Storage
from jobkit.storage.transfer import upload_many
from tests.support.cli import jobkit
from tests.support.stores import write_tree

NAMES = ["closed/deep/key", "open/file"]


@pytest.fixture
def data(tmp_path):
    before = os.umask(0o022)
    write_tree(tmp_path / "data", dict.fromkeys(NAMES, b"text"))
    (tmp_path / "data/closed").chmod(0o700)
    yield tmp_path / "data"
    os.umask(before)


def readable(folder):
    return [bool((folder / name).stat().st_mode & 0o044) for name in NAMES]


@pytest.mark.parametrize("root_mode, expected", [(0o755, [False, True]), (0o700, [False, False])])
def test_in_a_folder_bucket(data, tmp_path, root_mode, expected):
    data.chmod(root_mode)
    upload_many(Storage(), data, NAMES, str(tmp_path / "uploaded"))
    sync(f"{data}/", f"{tmp_path}/synced/", SyncOptions())
    assert readable(tmp_path / "uploaded") == readable(tmp_path / "synced") == expected


def test_a_program_in_one_is_uploaded_once(data, s3_bucket):
    (data / NAMES[0]).chmod(0o755)
    copied = [sync(f"{data}/", f"s3://{s3_bucket}/data/", SyncOptions()).copied_files for _ in range(3)]
    assert copied == [2, 0, 0]


def test_in_a_pack(data, tmp_path):
    jobkit("pack", str(data), str(tmp_path / "pack"))
    assert {file.stat().st_mode & 0o044 for file in (tmp_path / "pack").iterdir()} == {0}
    sync(f"{tmp_path}/pack/", f"{tmp_path}/copy/", SyncOptions())
    assert readable(tmp_path / "copy") == [False, True]


@pytest.mark.parametrize("mode", [0o700, 0o755])
def test_in_a_bundle(data, mode):
    (data / "closed").chmod(mode)
    with build_bundle(data) as bundle:
        assert bundle.path.stat().st_mode & 0o044 == mode & 0o044
