"""A folder that ignores case, as on macOS or in WSL's /mnt/c. tests/windows/ has a real one."""

import os
import tarfile
from pathlib import Path

import pytest

from jobkit.staging import disk_names
from jobkit.staging.pack import pack
from jobkit.staging.sync import SyncOptions, sync
from tests.support.staging import read_tree, tar_bytes, write_tree

pytestmark = pytest.mark.container

TWINS = {name: name.encode() for name in ("A.txt", "a.txt", "Cat/1", "cat/1", "e\u0301", "\u00e9")}


@pytest.fixture
def ignoring_case(monkeypatch):
    monkeypatch.setattr(disk_names, "ignores_case", lambda folder: True)


@pytest.mark.parametrize("names", [[], ["1"], ["a"], ["a", "A"]])
def test_a_folder_of_linux_tells_case_and_is_left_as_it_was(tmp_path, names):
    write_tree(tmp_path, dict.fromkeys(names, b""))
    assert not disk_names.ignores_case(str(tmp_path / "missing"))
    assert sorted(os.listdir(tmp_path)) == sorted(names)


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_later_of_two_spellings_gets_a_tag(ignoring_case, tmp_path, is_packed):
    source, notices = write_tree(tmp_path / "source", TWINS), []
    source = pack(source, str(tmp_path / "pack")).path if is_packed else source
    found = read_tree(sync(source, str(tmp_path / "dest"), on_notice=notices.append).path)
    assert {content.decode(): path for path, content in found.items()} == {
        "A.txt": "A.txt",
        "a.txt": "a~ca978112.txt",
        "Cat/1": "Cat/1",
        "cat/1": "cat~77af778b/1",
        "e\u0301": "e\u0301",
        "\u00e9": "\u00e9~4a99557e",
    }
    (notice,) = notices
    assert "Renamed 3 files" in notice and "'a.txt' is 'a~ca978112.txt'" in notice
    assert sync(source, str(tmp_path / "dest")).copied_files == 0


def test_a_file_has_the_same_name_under_any_pattern(ignoring_case, tmp_path):
    source = write_tree(tmp_path / "source", TWINS)
    path = sync(source, str(tmp_path / "dest"), SyncOptions(include=["a.txt"])).path
    assert list(read_tree(path)) == ["a~ca978112.txt"]


def test_a_link_follows_its_renamed_target(ignoring_case, tmp_path):
    members = [*TWINS.items(), ("cat/link", tarfile.SYMTYPE, "../a.txt"), ("dir", tarfile.SYMTYPE, "cat")]
    source = write_tree(tmp_path / "source", {"x.tar": tar_bytes(members), "DIR": b"loose"})
    path = sync(source, str(tmp_path / "dest"), SyncOptions(extract=True)).path
    (link,) = Path(path).glob("dir~*")
    assert (link / "link").read_bytes() == b"a.txt"


def test_a_source_that_holds_a_tagged_name_itself_loses_nothing(ignoring_case, tmp_path):
    files = {name: name.encode() for name in ("A", "a", "a~ca978112")}
    path = sync(write_tree(tmp_path / "source", files), str(tmp_path / "dest")).path
    assert sorted(read_tree(path).values()) == sorted(files.values())
